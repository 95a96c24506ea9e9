"""Prints flags.md from the commands' own declarations. `make docs` runs it."""

import re
import textwrap
from collections.abc import Iterator

from tfrl.bin.main import COMMANDS, FlagHelp, flag_groups, module_of

_INTRODUCTION = """# Commands and flags

<!-- `make docs` writes this page from the code. -->

`tfrl COMMAND --help` prints a command's common flags, and `--helpfull` prints all of them. A switch
is given as `--name`, `--noname` or `--name=True`. A flag that means the same in several
commands is described at the first. Every command takes `--json`, which ends its output with one
JSON object. Logs and progress go to stderr. The exit status is 0 when done, 2 for bad input or
usage, and 1 for any other failure, an interruption included. Set `TF_CPP_MIN_LOG_LEVEL=0` to see
TensorFlow's own messages.

| Command | Job |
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
