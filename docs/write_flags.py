"""Prints flags.md from the commands' own declarations. `make docs` runs it."""

import re
import textwrap
from collections.abc import Iterator

from tfrl.bin import flags
from tfrl.bin.main import COMMANDS

_INTRODUCTION = """# Commands and flags

<!-- `make docs` writes this page from the code. -->

`tfrl COMMAND --help` prints the same. A switch is `--name`, `--noname` or `--name=True`. A flag
that means the same in several commands is described at the first. Every command takes `--json`,
which ends its output with one JSON object. Logs and progress go to stderr. The exit status is 0
when done, 2 for bad input or usage, and 1 for any other failure, an interruption included. Set
`TF_CPP_MIN_LOG_LEVEL=0` to see TensorFlow's own messages.

| Command | Job |
|---|---|"""

Row = tuple[str, str, str]  # Spelling, default and description.


def page() -> Iterator[str]:
    yield _INTRODUCTION
    yield from (f"| [`{name}`](#{name}) | {job} |" for name, job in COMMANDS.items())
    first_described: dict[Row, str] = {}
    for name in COMMANDS:
        yield from _section(name, first_described)


def _section(name: str, first_described: dict[Row, str]) -> Iterator[str]:
    command, rows = flags.module_of(name), {}
    for flag in flags.declared(name, command):
        if flag.name != "json":
            row = (*flags.shown(command, flag), flag.description)
            rows[row] = first_described.setdefault(row, name)
    yield f"\n## {name}\n"
    if arguments := getattr(command, "ARGUMENTS", ""):
        yield f"`tfrl {name} [--flag=value ...] {arguments}`\n"
    yield re.sub(r"(?m)^ +", "    ", str(command.__doc__))
    if own := [row for row, home in rows.items() if home == name]:
        yield "\n| Flag | Default | Meaning |\n|---|---|---|"
        yield from (f"| `{flag}` | {_cell(value)} | {_cell(text)} |" for flag, value, text in own)
    for other in COMMANDS:
        if same := [f"`{row[0]}`" for row, home in rows.items() if home == other != name]:
            text = f"As in [`{other}`](#{other}): {', '.join(same)}."
            yield "\n" + textwrap.fill(text, 100, break_on_hyphens=False)


def _cell(text: str) -> str:
    return re.sub(r"([|<*])", r"\\\1", text)


if __name__ == "__main__":
    print("\n".join(page()))
