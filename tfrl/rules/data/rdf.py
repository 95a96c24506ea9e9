"""N-Triples and Turtle, as names."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyoxigraph

from tfrl.errors import InputError
from tfrl.files.reading import MAX_NESTING, suffix, too_deep
from tfrl.rules.data.names import clean

FORMATS = {
    ".nt": pyoxigraph.RdfFormat.N_TRIPLES,
    ".ntriples": pyoxigraph.RdfFormat.N_TRIPLES,
    ".ttl": pyoxigraph.RdfFormat.TURTLE,
}
_XSD_STRING = "http://www.w3.org/2001/XMLSchema#string"
_OPENING, _CLOSING = "<<(", ")>>"  # Of a triple within a triple.
# Those two, and the strings, IRIs and comments in which they mean nothing.
_TOKEN = re.compile(
    r"""<<\(|\)>>|\\.|("{3}|'{3}|"|')(?:\\.?|(?!\1)[^\\])*+(?:\1|\Z)|<[^<>\n]*+>|#[^\n]*+""",
    re.DOTALL,
)
_RANDOM_LABEL = re.compile(r"_:[0-9a-f]{20,32}\b")


def read_names(path: Path, text: str) -> Iterator[str]:
    """Yield the subject, the predicate and the object of each triple in turn."""
    _check_nesting(path, text)
    # The parser gives each `[]` a random label, but a run must find the same names on every read.
    written, labels = set(_RANDOM_LABEL.findall(text)), dict[str, str]()

    def lasting(label: re.Match[str]) -> str:
        if label[0] in written:
            return label[0]
        return labels.setdefault(label[0], f"_:{path.name.partition('.')[0]}#{len(labels) + 1}")

    syntax = FORMATS[suffix(path)]
    try:
        for quad in pyoxigraph.parse(text, syntax, lenient=True):
            for term in (quad.subject, quad.predicate, quad.object):
                yield _bare_name(term) or clean(_RANDOM_LABEL.sub(lasting, str(term)))
    except SyntaxError as error:
        cause = str(error.msg).partition(": ")[2] or error.msg
        raise InputError(
            f"{path}, line {error.lineno}: not {syntax.name} ({cause}). A triple is like"
            " `<a> <r> <b> .`"
        ) from None


def _bare_name(term: Any) -> str:
    """An IRI or a plain string is its own name. Anything else keeps its N-Triples spelling."""
    plain = isinstance(term, pyoxigraph.Literal) and term.datatype.value == _XSD_STRING
    return clean(term.value) if plain or isinstance(term, pyoxigraph.NamedNode) else ""


def _check_nesting(path: Path, text: str) -> None:
    """Refuse deeply nested triples, since thousands of levels would overflow the parser's stack."""
    if text.count(_OPENING) <= MAX_NESTING:
        return
    depth = 0
    for token in _TOKEN.finditer(text):
        depth = max(depth + (token[0] == _OPENING) - (token[0] == _CLOSING), 0)
        if depth > MAX_NESTING:
            line = text.count("\n", 0, token.start()) + 1
            raise too_deep(f"{path}, line {line}")
