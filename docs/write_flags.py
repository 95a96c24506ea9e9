"""Prints flags.md from the commands' own declarations. `make docs` runs it."""

import re
import textwrap
from collections.abc import Iterator

from tfrl.bin.main import COMMANDS, FlagHelp, flag_groups, module_of

_INTRODUCTION = """# Commands and flags

<!-- `make docs` writes this page from the code. -->

`tfrl COMMAND --help` prints a command's common flags, and `--helpfull` prints all of them. Turn a
Boolean flag on with `--name` or `--name=True`, and off with `--noname`. On this page, a flag that
several commands share is described once, under the first of them. The [glossary](glossary.md)
defines the terms.

Every command takes `--json`, which makes the last line of its output a JSON object. Logs and
progress go to stderr. Set `TF_CPP_MIN_LOG_LEVEL=0` to see TensorFlow's own messages too.

The exit status is 0 for success, 2 for bad input or usage, and 1 for any other failure or an
interruption.

| Command | Purpose |
|---|---|"""


def page() -> Iterator[str]:
    """Yields the page, in pieces that each end a line."""
    yield _INTRODUCTION
    yield from (f"| [`{name}`](#{name}) | {purpose} |" for name, purpose in COMMANDS.items())
    described_at: dict[FlagHelp, str] = {}
    for name in COMMANDS:
        yield from _section(name, described_at)


def _section(name: str, described_at: dict[FlagHelp, str]) -> Iterator[str]:
    """Yields a command's section, and notes in `described_at` the flags that it describes first."""
    module = module_of(name)
    yield f"\n## {name}\n"
    if arguments := getattr(module, "ARGUMENTS", ""):
        yield f"`tfrl {name} [--flag=value ...] {arguments}`\n"
    yield re.sub(r"(?m)^ +", "    ", str(module.__doc__).strip())
    if hasattr(module, "EXAMPLE"):
        yield "\n" + textwrap.indent(module.EXAMPLE, "    ")
    for title, flags in flag_groups(name).items():
        by_command: dict[str, list[FlagHelp]] = {}
        for flag in flags:
            if flag.name != "json":
                by_command.setdefault(described_at.setdefault(flag, name), []).append(flag)
        if by_command:
            yield f"\n**{title}**"
        if own := by_command.pop(name, []):
            yield "\n| Flag | Default | Meaning |\n|---|---|---|"
            for flag in own:
                yield f"| `{flag.spelling}` | {_cell(flag.default)} | {_cell(flag.description)} |"
        for other, shared in by_command.items():
            spellings = ", ".join(f"`{flag.spelling}`" for flag in shared)
            text = f"As in [`{other}`](#{other}): {spellings}."
            yield "\n" + textwrap.fill(text, 100, break_on_hyphens=False)


def _cell(text: str) -> str:
    return re.sub(r"([|<*])", r"\\\1", text)


if __name__ == "__main__":
    print("\n".join(page()))
