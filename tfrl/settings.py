"""Frozen dataclasses whose fields are also flags, so that each setting is declared once.

A `Settings` class may hold others. A name means one setting across such a tree, which makes it
interchangeable with one flat mapping: the command line's, or the one stored in a run folder.
"""

import dataclasses
import functools
import operator
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

from tfrl.errors import InputError

# What a run that is started again does with a new value of a setting:
# - "fixed": it refuses it.
# - "training": it trains on with it, but refuses it if the run is finished.
# - "free": it always accepts it, since training does not depend on it.
OnResume = Literal["fixed", "training", "free"]

GENERAL = "General"  # The title of the settings whose classes have none.

_Fields = list[tuple[dataclasses.Field[Any], type]]
_BOUNDS: dict[str, Any] = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}


def setting(
    default: Any,
    description: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    choices: Sequence[str] = (),
    on_resume: OnResume | None = None,
    group: str = "",
    repeats: bool = False,
) -> Any:
    """Declares a field of a `Settings` class, with its flag's help and the values that it takes.

    `on_resume` defaults to the class's `ON_RESUME`, and `group`, the flag's heading in the help, to
    the class's `TITLE`. A string that `repeats` is a list with commas, and its flag may also be
    given once for each item.
    """
    rules: dict[str, Any] = {"at_least": at_least, "above": above, "at_most": at_most}
    rules |= {"choices": choices, "on_resume": on_resume, "group": group, "repeats": repeats}
    return dataclasses.field(default=default, metadata={"description": description, **rules})


def seed_setting(on_resume: OnResume = "training") -> Any:
    """Declares a `seed` field."""
    description = "Seed of every random choice."
    return setting(0, description, at_least=0, at_most=2**31 - 1, on_resume=on_resume)


class Declaration(NamedTuple):
    """One setting, as the command line and the docs need it."""

    name: str
    kind: type
    default: Any
    description: str
    on_resume: OnResume = "training"
    group: str = GENERAL  # The title that it is listed under.
    repeats: bool = False  # Whether its values are joined by commas.


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True)
class Settings:
    """A group of settings, which checks its fields' types and bounds when it is constructed.

    Every subclass is a frozen dataclass, with no need for the decorator. `TITLE` is the heading of
    its flags in the help. A class without one takes the title of the class that holds it, and
    classes with the same title share one heading.
    """

    TITLE: ClassVar[str] = ""
    ON_RESUME: ClassVar[OnResume] = "training"

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for field, kind in _fields(type(self)):
            if not issubclass(kind, Settings):
                _check(field, kind, getattr(self, field.name))
        self.validate()

    def validate(self) -> None:
        """Refuses values that are within their bounds, but wrong. A subclass may override it."""

    @classmethod
    def declarations(cls, outer_title: str = GENERAL) -> Iterator[Declaration]:
        """Yields every setting of this group and the groups in it, in the order of the fields."""
        title = cls.TITLE or outer_title
        for field, kind in _fields(cls):
            if issubclass(kind, Settings):
                yield from kind.declarations(title)
            else:
                choices = "|".join(field.metadata["choices"])
                text = field.metadata["description"] + (f" One of {choices}." if choices else "")
                on_resume = field.metadata["on_resume"] or cls.ON_RESUME
                group = field.metadata["group"] or title
                repeats = field.metadata["repeats"]
                yield Declaration(field.name, kind, field.default, text, on_resume, group, repeats)

    @classmethod
    def names(cls, on_resume: OnResume) -> list[str]:
        """Returns the names of the settings that a resumed run treats in this way."""
        return [each.name for each in cls.declarations() if each.on_resume == on_resume]

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Self:
        """Takes this class's fields from `values`, with defaults for those it lacks."""
        arguments: dict[str, Any] = {}
        for field, kind in _fields(cls):
            if issubclass(kind, Settings):
                arguments[field.name] = kind.from_flat(values)
            elif field.name in values:
                arguments[field.name] = values[field.name]
        return cls(**arguments)

    def flat(self) -> dict[str, Any]:
        """Returns every setting of this group and the groups in it, by name."""
        values: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            values |= value.flat() if isinstance(value, Settings) else {field.name: value}
        return values

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy that has these values, in whichever group each belongs."""
        return self.from_flat({**self.flat(), **values})


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Describes the values that changed, for a message. It is empty if none did."""
    changed = [name for name in before if before[name] != after.get(name)]
    return "; ".join(f"{name} is {before[name]}, not {after.get(name)}" for name in changed)


def _read_fields(cls: type[Settings]) -> _Fields:
    kinds = typing.get_type_hints(cls)
    kinds = {name: typing.get_origin(kind) or kind for name, kind in kinds.items()}
    return [(field, kinds[field.name]) for field in dataclasses.fields(cls)]


# Reading type hints is slow, and a server makes settings for every request.
_fields: Callable[[Any], _Fields] = functools.cache(_read_fields)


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
