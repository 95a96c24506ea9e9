"""Parses a command's flags, from a command line or from keywords, with its flag files and recipe.

The flags are the fields of a `Settings` class. A recipe is a file of flags that `--config` names,
either by its path or as one of those in `configs/COMMAND/`. A flag that is given directly overrides
a `--flagfile`, which overrides the recipe. `flags_for_mode` checks the result against a --mode.
"""

import dataclasses
import importlib.resources
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from tfrl.errors import InputError
from tfrl.files.reading import read_text
from tfrl.settings import Declaration, Settings
from tfrl.training.run_dir import RunDir, is_same_value

_VALUE_PARSERS = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
    tuple: flags.ArgumentParser(),  # A flag that is meant to repeat.
}
_MAX_NAME_LENGTH = 60


class Given(NamedTuple):
    """What the user gave a command. It holds no defaults, so that a run's settings can be those."""

    values: dict[str, Any]  # The flags that the command line, its flag files or its recipe set.
    arguments: list[str]  # The arguments that are not flags.
    json: bool
    recipe: str = ""  # The value of --config.
    only_in_recipe: frozenset[str] = frozenset()  # The names in `values` that only it sets.


@dataclasses.dataclass(frozen=True)
class FlagParser:
    """Parses the flags of one command.

    Attributes:
        command: The command's name, which messages use and which names its folder of recipes.
        options: The settings that the flags set.
        default_recipe: What applies without --config, in words. If it is empty, the command has
            no --config.
        takes_arguments: Whether the command line may hold more than flags.
    """

    command: str
    options: type[Settings]
    default_recipe: str = ""
    takes_arguments: bool = False

    def declarations(self) -> list[Declaration]:
        """Returns each flag once: --config if the command has it, the settings, and --json."""
        by_name: dict[str, Declaration] = {}
        for flag in self.options.declarations():
            by_name.setdefault(flag.name, flag)
        declarations = list(by_name.values())
        if self.default_recipe:
            names = ", ".join(recipes_of(self.command))
            description = f"A recipe ({names}) or a flag file; other flags override it."
            declarations.insert(0, Declaration("config", str, self.default_recipe, description))
        json = Declaration("json", bool, False, "End the output with one JSON object.")
        return [*declarations, json]

    def parse(self, arguments: Sequence[str]) -> Given:
        """Parses a command line, and refuses a flag that it gives two different values."""
        hint = f"See `tfrl {self.command} --help`."
        if not self.takes_arguments:
            arguments = self._join_boolean_values(arguments)
        values, rest = self._last_values(arguments, hint)
        if rest and not self.takes_arguments:
            raise InputError(
                f"{rest[0]!r} is not a flag. Write --flag=value, and quote globs. {hint}"
            )
        values |= self._single_values(_without_flag_files(arguments), hint)
        recipe = values.pop("config", "")
        preset = self.read_recipe(recipe) if recipe else {}
        only_in_recipe = frozenset(preset.keys() - values.keys())
        values = preset | values
        return Given(values, rest, values.pop("json", False), recipe, only_in_recipe)

    def parse_keywords(self, keywords: Mapping[str, object]) -> Given:
        """Parses each keyword as `--name=value`. A list or a tuple repeats its flag.

        A keyword whose value is None is left out.
        """
        arguments = []
        for name, value in keywords.items():
            values = value if isinstance(value, list | tuple) else [value]
            arguments += [f"--{name}={each}" for each in values if each is not None]
        return self.parse(arguments)

    def read_recipe(self, recipe: str) -> dict[str, Any]:
        """Returns the flags that a recipe sets. `recipe` is a shipped one's name, or a path."""
        shipped = recipes_of(self.command)
        path = shipped.get(recipe, Path(recipe))
        if not path.is_file():
            raise InputError(
                f"--config={recipe} is neither a file nor one of {', '.join(shipped)}."
            )
        lines = [line.strip() for line in read_text(path).splitlines()]
        lines = [line for line in lines if line and not line.startswith(("#", "//"))]
        values, stray = self._last_values(lines, f"It is set in {path}.")
        if stray:
            raise InputError(f"{path}: {stray[0]!r} is not a flag. Each line is one --flag=value.")
        return values

    def _last_values(self, arguments: Sequence[str], hint: str) -> tuple[dict[str, Any], list[str]]:
        """Returns each flag's last value, or all of a repeatable one's, and the other arguments."""
        found, rest = self._all_values(arguments, hint)
        values: dict[str, Any] = {}
        for flag, given in found.items():
            if flag.repeats:
                values[flag.name] = ",".join(given)
            else:
                values[flag.name] = tuple(given) if flag.kind is tuple else given[-1]
        return values, rest

    def _single_values(self, arguments: Sequence[str], hint: str) -> dict[str, Any]:
        """Returns the flags that take one value, and refuses any that has two different ones."""
        found, _ = self._all_values(arguments, hint)
        values = {}
        for flag, (first, *others) in found.items():
            if flag.kind is tuple:
                continue
            if flag.repeats:
                first = ",".join([first, *others])
            elif different := [value for value in others if value != first]:
                raise InputError(
                    f"--{flag.name} is given twice, as {first!r} and as {different[0]!r}, but takes"
                    " one value. Give it once."
                )
            values[flag.name] = first
        return values

    def _all_values(
        self, arguments: Sequence[str], hint: str
    ) -> tuple[dict[Declaration, list[Any]], list[str]]:
        """Returns the values of each flag that is given, in order, and the other arguments."""
        registry = flags.FlagValues()
        recorders = {flag: _RecordingFlag(flag) for flag in self.declarations()}
        for recorder in recorders.values():
            flags.DEFINE_flag(recorder, registry)
        # absl looks for a similar name by a recursion that is as deep as the unknown name is long.
        for argument in arguments:
            if re.match(rf"-[^=]{{{_MAX_NAME_LENGTH}}}", argument):
                raise InputError(f"No flag is named {argument[:_MAX_NAME_LENGTH]}… {hint}")
        try:
            rest = registry([self.command, *arguments])[1:]
        except (flags.Error, ValueError) as error:  # The second is a --flagfile that is not text.
            raise InputError(f"{str(error).rstrip('.')}. {hint}") from None
        return {flag: each.values for flag, each in recorders.items() if each.values}, rest

    def _join_boolean_values(self, arguments: Sequence[str]) -> list[str]:
        """Turns `--coverage True`, which TensorFlow 1's flags took, into `--coverage=True`."""
        booleans = {f"--{flag.name}" for flag in self.declarations() if flag.kind is bool}
        joined: list[str] = []
        for argument in arguments:
            is_value = argument.lower() in ("true", "false", "1", "0")
            if is_value and joined and joined[-1] in booleans:
                joined[-1] += f"={argument}"
            else:
                joined.append(argument)
        return joined


def recipes_of(command: str) -> dict[str, Path]:
    """Returns the files of the recipes that ship with a command, by name."""
    folder = importlib.resources.files("tfrl.configs") / command.replace("-", "_")
    return {path.stem: path for path in sorted(Path(str(folder)).glob("*.cfg"))}


def require(**values: str) -> None:
    """Refuses the first of these flags that is empty."""
    for name, value in values.items():
        if not value:
            raise InputError(f"--{name} is required.")


def flags_for_mode(
    given: Given,
    mode: str,
    modes: Mapping[str, Collection[str]],
    folder: Path,
    suggestions: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Returns the given flags that `mode` uses, and refuses any that it would ignore.

    A recipe may hold the flags of all modes. A training flag may also repeat the run's own value,
    so that a mode can be added to the command that trained the run.

    Args:
        given: The command line.
        mode: The mode that it asks for.
        modes: The flags that each mode uses. A flag that none of them lists belongs to all.
        folder: The run's folder.
        suggestions: For a flag that is easily mistaken for one of this mode's, that one's name.
    """
    used, suggestions = {}, suggestions or {}
    for name, value in given.values.items():
        owners = [other for other, names in modes.items() if name in names]
        if not owners or mode in owners:
            used[name] = value
        elif name not in given.only_in_recipe:
            message = (
                f"--mode={mode} does not use --{name}: for that flag you need"
                f" --mode={' or --mode='.join(owners)}."
            )
            meant = suggestions.get(name)
            if meant in modes[mode] and meant not in given.values:
                raise InputError(f"{message} Did you mean --{meant}?")
            is_trained = "train" in owners and (folder / "settings.json").exists()
            stored = RunDir.open(folder).stored_flags() if is_trained else {}
            if name not in stored:
                raise InputError(f"{message} Change the mode, or leave the flag out.")
            if not is_same_value(stored[name], value):
                raise InputError(
                    f"{message} The run's {name} is {stored[name]}, not {value}. Change the mode,"
                    " or leave the flag out."
                )
    return used


class _RecordingFlag(flags.Flag):
    """An absl flag that keeps every value that it is given, and not only the last."""

    def __init__(self, flag: Declaration) -> None:
        parser = _VALUE_PARSERS[flag.kind]
        super().__init__(parser, None, flag.name, None, flag.description, boolean=flag.kind is bool)
        self.values: list[Any] = []

    def parse(self, argument: Any) -> None:
        super().parse(argument)
        self.values.append(self.value)


def _without_flag_files(arguments: Sequence[str]) -> list[str]:
    kept, remaining = [], iter(arguments)
    for argument in remaining:
        if re.fullmatch(r"--?flagfile", argument):
            next(remaining, None)
        elif not re.match(r"--?flagfile=", argument):
            kept.append(argument)
    return kept
