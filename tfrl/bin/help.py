"""Writes a command's `--help`, which shows its common flags, and `--helpfull`, which shows all."""

import textwrap
from typing import NamedTuple

from tfrl.bin.flags import module_of, parser_of

_WIDTH = 100
_DESCRIPTION_COLUMN = 31


class FlagHelp(NamedTuple):
    """How one flag is shown, in the help and in docs/flags.md."""

    name: str
    spelling: str
    default: str  # Empty if there is none to show.
    description: str


def flag_groups(command: str) -> dict[str, list[FlagHelp]]:
    """Returns all of a command's flags by their groups' titles, with the common groups first."""
    module = module_of(command)
    declarations = {flag.name: flag for flag in parser_of(command).declarations()}
    groups: dict[str, list[FlagHelp]] = {declarations[x].group: [] for x in common_flags(command)}
    for name, flag in declarations.items():
        spelling = f"--[no]{name}" if flag.kind is bool else f"--{name}"
        default = getattr(module, "DEFAULTS", {}).get(name, flag.default)
        if name in getattr(module, "FROM_RUN", ()):
            default = "the run's"
        shown = FlagHelp(name, spelling, "" if default == () else str(default), flag.description)
        groups.setdefault(flag.group, []).append(shown)
    return groups


def common_flags(command: str) -> list[str]:
    """Returns the names of a command's common flags, or nothing if it singles out none."""
    return str(getattr(module_of(command), "COMMON_FLAGS", "")).split()


def help_text(command: str, is_full: bool) -> str:
    """Returns a command's help: its usage, description and example, and then its flags.

    Unless `is_full` is set, a command that has common flags shows only those.
    """
    module, common = module_of(command), common_flags(command)
    usage = f"Usage: tfrl {command} [--flag=value ...] {getattr(module, 'ARGUMENTS', '')}"
    sections = [usage.strip(), str(module.__doc__).strip()]
    if hasattr(module, "EXAMPLE"):
        sections.append(f"Example:\n{textwrap.indent(module.EXAMPLE, '  ')}")
    hidden = 0
    for title, flags in flag_groups(command).items():
        shown = [flag for flag in flags if is_full or not common or flag.name in common]
        hidden += len(flags) - len(shown)
        if shown:
            sections.append("\n".join([f"{title}:", *map(_entry, shown)]))
    if hidden:
        sections.append(f"`tfrl {command} --helpfull` shows {hidden} more flags.")
    return "\n\n".join(sections)


def _entry(flag: FlagHelp) -> str:
    start = f"  {flag.spelling} ".ljust(_DESCRIPTION_COLUMN)
    default = f" (default: {flag.default})" if flag.default else ""
    return textwrap.fill(
        start + flag.description + default,
        _WIDTH,
        subsequent_indent=" " * _DESCRIPTION_COLUMN,
        break_on_hyphens=False,
    )
