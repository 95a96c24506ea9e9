"""Frozen dataclasses whose fields are also flags, so that each setting is declared once.

A `Settings` class may hold others. A name means one setting across such a tree, which makes it
interchangeable with one flat mapping: the command line's, or the one stored in a run folder.
"""

import dataclasses
import operator
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from tfrl.errors import InputError

_BOUNDS: dict[str, Any] = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}


def setting(
    default: Any,
    description: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    choices: Sequence[str] = (),
) -> Any:
    """Declare a field of a `Settings` class."""
    rules = {"at_least": at_least, "above": above, "at_most": at_most, "choices": choices}
    return dataclasses.field(default=default, metadata={"description": description, **rules})


def seed_setting() -> Any:
    return setting(0, "Seed of every random choice.", at_least=0, at_most=2**31 - 1)


class Declaration(NamedTuple):
    name: str
    kind: type
    default: Any
    description: str


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checks its fields' types and bounds on construction."""

    def __post_init__(self) -> None:
        for field, kind in _fields(type(self)):
            if not issubclass(kind, Settings):
                _check(field, kind, getattr(self, field.name))

    @classmethod
    def declarations(cls) -> Iterator[Declaration]:
        for field, kind in _fields(cls):
            if issubclass(kind, Settings):
                yield from kind.declarations()
            else:
                choices = "|".join(field.metadata["choices"])
                text = field.metadata["description"] + (f" One of {choices}." if choices else "")
                yield Declaration(field.name, kind, field.default, text)

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Self:
        """Take this class's fields from `values`, with defaults for those it lacks."""
        arguments: dict[str, Any] = {}
        for field, kind in _fields(cls):
            if issubclass(kind, Settings):
                arguments[field.name] = kind.from_flat(values)
            elif field.name in values:
                arguments[field.name] = values[field.name]
        return cls(**arguments)

    def flat(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            values |= value.flat() if isinstance(value, Settings) else {field.name: value}
        return values

    def overridden(self, values: Mapping[str, Any]) -> Self:
        return self.from_flat({**self.flat(), **values})


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Name the values that changed, or return nothing."""
    changed = [name for name in before if before[name] != after.get(name)]
    return "; ".join(f"{name} is {before[name]}, not {after.get(name)}" for name in changed)


def _fields(cls: type[Settings]) -> list[tuple[dataclasses.Field[Any], type]]:
    kinds = typing.get_type_hints(cls)
    kinds = {name: typing.get_origin(kind) or kind for name, kind in kinds.items()}
    return [(field, kinds[field.name]) for field in dataclasses.fields(cls)]


def _check(field: dataclasses.Field[Any], kind: type, value: Any) -> None:
    def refuse(rule: str) -> InputError:
        return InputError(f"--{field.name} must be {rule}, but is {value!r}.")

    if not isinstance(value, (int, float) if kind is float else kind):
        raise refuse(f"of type {kind.__name__}")
    for name, holds in _BOUNDS.items():
        bound = field.metadata[name]
        if bound is not None and not holds(value, bound):
            raise refuse(f"{name.replace('_', ' ')} {bound}")
    if (choices := field.metadata["choices"]) and value not in choices:
        raise refuse(f"one of {', '.join(choices)}")
