"""Filling a template. Everything that goes in is escaped."""

import secrets
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tfrl.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **content: Any) -> str:
    """The page's policy lets it load nothing, and run only the script that has the nonce."""
    return _TEMPLATES.get_template(template).render(nonce=secrets.token_hex(), **content)
