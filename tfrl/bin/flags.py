"""A command's absl flags, derived from its `Options`, and the recipes that set them.

A command is a module with a docstring, a `Settings` class named `Options` and
`run(options, given)`, which returns what `--json` prints. It imports TensorFlow only inside `run`.
It may also have `DEFAULT_RECIPE`, if it takes `--config`; `ARGUMENTS`, if it takes more than flags;
`DEFAULTS`, which replace its settings' own; and `FROM_RUN`, the names of flags whose defaults are a
run's own settings.
"""

import importlib.resources
import re
import textwrap
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from absl import flags

from tfrl.errors import InputError
from tfrl.files.reading import read_text
from tfrl.settings import Declaration

_PARSERS: dict[type, Any] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
    tuple: flags.ArgumentParser(),  # A flag that is meant to repeat.
}
_LONGEST_NAME = 60


class Given(NamedTuple):
    values: dict[str, Any]  # Only what the command line or its recipe sets.
    arguments: list[str]
    json: bool
    recipe: str = ""
    only_in_recipe: frozenset[str] = frozenset()  # The names in `values` that only it sets.


class _RecordingFlag(flags.Flag):
    """An absl flag that keeps every value that it is given, and not only the last."""

    def __init__(self, declaration: Declaration) -> None:
        name, kind, description = declaration.name, declaration.kind, declaration.description
        super().__init__(_PARSERS[kind], None, name, None, description, boolean=kind is bool)
        self.values: list[Any] = []

    def parse(self, argument: Any) -> None:
        super().parse(argument)
        self.values.append(self.value)


def module_of(name: str) -> ModuleType:
    return importlib.import_module(f"tfrl.bin.{name.replace('-', '_')}")


def parse(name: str, command: ModuleType, arguments: list[str]) -> Given:
    """Reads a command line, which overrides its flag files, which override its recipe."""
    hint = f"See `tfrl {name} --help`."
    if not hasattr(command, "ARGUMENTS"):
        arguments = _joined(arguments, declared(name, command))
    values, rest = _parse(name, command, arguments, hint)
    if rest and not hasattr(command, "ARGUMENTS"):
        raise InputError(f"{rest[0]!r} is not a flag. Write --flag=value, and quote globs. {hint}")
    values |= _single_values(name, command, _without_flag_files(arguments), hint)
    recipe = values.pop("config", "")
    preset = _read_recipe(name, command, _recipe(name, recipe)) if recipe else {}
    only_in_recipe, values = frozenset(preset.keys() - values.keys()), preset | values
    return Given(values, rest, values.pop("json", False), recipe, only_in_recipe)


def shipped_recipe(name: str, recipe: str) -> dict[str, Any]:
    """What it sets, or nothing if the command has none of that name."""
    command = module_of(name)
    return _read_recipe(name, command, path) if (path := recipes_of(name).get(recipe)) else {}


def _read_recipe(name: str, command: ModuleType, path: Path) -> dict[str, Any]:
    lines = [line.strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if line and not line.startswith(("#", "//"))]
    values, stray = _parse(name, command, lines, f"It is set in {path}.")
    if stray:
        raise InputError(f"{path}: {stray[0]!r} is not a flag. Each line is one --flag=value.")
    return values


def usage(name: str, command: ModuleType) -> str:
    arguments = getattr(command, "ARGUMENTS", "")
    lines = [f"Usage: tfrl {name} [--flag=value ...] {arguments}".strip(), "", command.__doc__, ""]
    for flag in declared(name, command):
        spelling, default = shown(command, flag)
        text = flag.description + f" (default: {default})" * bool(default)
        lines += textwrap.wrap(f"  {spelling:28} {text}", 100, subsequent_indent=" " * 31)
    return "\n".join(map(str, lines))


def shown(command: ModuleType, flag: Declaration) -> tuple[str, str]:
    """Its spelling, and its default unless that is empty."""
    spelling = f"--[no]{flag.name}" if flag.kind is bool else f"--{flag.name}"
    if flag.name in getattr(command, "FROM_RUN", ()):
        return spelling, "the run's"
    return spelling, "" if flag.default in ("", ()) else str(flag.default)


def require(**values: str) -> None:
    for name, value in values.items():
        if not value:
            raise InputError(f"--{name} is required.")


def declared(name: str, command: ModuleType) -> list[Declaration]:
    defaults = getattr(command, "DEFAULTS", {})
    by_name = {flag.name: flag for flag in command.Options.declarations()}
    declarations = [f._replace(default=defaults.get(f.name, f.default)) for f in by_name.values()]
    if default := getattr(command, "DEFAULT_RECIPE", ""):
        text = f"A recipe ({', '.join(recipes_of(name))}) or a flag file; other flags override it."
        declarations.insert(0, Declaration("config", str, default, text))
    return [*declarations, Declaration("json", bool, False, "End the output with one JSON object.")]


def _parse(
    name: str, command: ModuleType, arguments: list[str], hint: str
) -> tuple[dict[str, Any], list[str]]:
    """Returns each flag's last value, or all of a repeatable flag's, and the other arguments."""
    found, rest = _occurrences(name, command, arguments, hint)
    values = {f.name: tuple(v) if f.kind is tuple else v[-1] for f, v in found.items()}
    return values, rest


def _single_values(
    name: str, command: ModuleType, arguments: list[str], hint: str
) -> dict[str, Any]:
    """Returns the flags that take one value, and refuses any that is given two different ones."""
    found, _ = _occurrences(name, command, arguments, hint)
    values: dict[str, Any] = {}
    for flag, (first, *others) in found.items():
        if flag.kind is tuple:
            continue
        if different := [value for value in others if value != first]:
            raise InputError(
                f"--{flag.name} is given twice, as {first!r} and as {different[0]!r}, but takes"
                " one value. Give it once."
            )
        values[flag.name] = first
    return values


def _occurrences(
    name: str, command: ModuleType, arguments: list[str], hint: str
) -> tuple[dict[Declaration, list[Any]], list[str]]:
    """Returns the values of each flag that is given, in order, and the other arguments."""
    registry = flags.FlagValues()
    recorders = {flag: _RecordingFlag(flag) for flag in declared(name, command)}
    for recorder in recorders.values():
        flags.DEFINE_flag(recorder, registry)
    for argument in arguments:  # absl seeks a like name by a recursion as deep as this one is long.
        if re.match(rf"-[^=]{{{_LONGEST_NAME}}}", argument):
            raise InputError(f"No flag is named {argument[:_LONGEST_NAME]}… {hint}")
    try:
        rest = registry([name, *arguments])[1:]
    except (flags.Error, ValueError) as error:  # The second is a --flagfile that is no text.
        raise InputError(f"{str(error).rstrip('.')}. {hint}") from None
    return {flag: recorder.values for flag, recorder in recorders.items() if recorder.values}, rest


def _without_flag_files(arguments: list[str]) -> list[str]:
    kept, remaining = [], iter(arguments)
    for argument in remaining:
        if re.fullmatch(r"--?flagfile", argument):
            next(remaining, None)
        elif not re.match(r"--?flagfile=", argument):
            kept.append(argument)
    return kept


def _joined(arguments: list[str], declarations: list[Declaration]) -> list[str]:
    """`--coverage True`, as TensorFlow 1's flags took it, becomes `--coverage=True`."""
    switches, joined = {f"--{flag.name}" for flag in declarations if flag.kind is bool}, [""]
    for argument in arguments:
        if joined[-1] in switches and argument.lower() in ("true", "false", "1", "0"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined[1:]


def recipes_of(name: str) -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("tfrl.configs").joinpath(name.replace("-", "_"))))
    return {path.stem: path for path in sorted(folder.glob("*.cfg"))}


def _recipe(name: str, recipe: str) -> Path:
    recipes = recipes_of(name)
    if recipe not in recipes and not Path(recipe).is_file():
        raise InputError(f"--config={recipe} is neither a file nor one of {', '.join(recipes)}.")
    return recipes.get(recipe, Path(recipe))
