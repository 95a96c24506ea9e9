"""What the agent remembers of a game, and the choices that follow from it."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from tfrl.applications.text_games import reading
from tfrl.applications.text_games.reading import UTENSILS, Recipe, Step, mentions

LOOK, INVENTORY = "look", "inventory"
_REMEMBERED_CHOICES = 10


class Candidate(NamedTuple):
    text: str
    commands: tuple[str, ...]


class Fields(NamedTuple):
    """The texts that the network reads."""

    reply: str
    missing: str
    unneeded: str
    room: str
    description: str
    choices: str
    utensils: str
    rooms: str


@dataclasses.dataclass
class Memory:
    reply: str = ""
    room: str = ""
    description: str = ""
    held: list[str] = dataclasses.field(default_factory=list)
    recipe: Recipe | None = None
    choices: list[str] = dataclasses.field(default_factory=list)
    utensils: dict[str, str] = dataclasses.field(default_factory=dict)  # Their rooms.
    rooms: list[str] = dataclasses.field(default_factory=list)
    stale: set[str] = dataclasses.field(default_factory=lambda: {INVENTORY})
    is_fridge_open: bool = False

    def did(self, command: str) -> None:
        self.is_fridge_open |= command == "open fridge"
        if command.startswith(("take", "drop")):
            self.stale.add(LOOK)

    def read(self, text: str) -> None:
        if found := reading.room(text):
            self.room, self.description = found
            self.rooms += [self.room] * (self.room not in self.rooms)
            self.utensils |= {x: self.room for x in UTENSILS.values() if self._sees(x)}
            self.stale.discard(LOOK)
        elif (held := reading.inventory(text)) is not None:
            self.held = held
            self.stale.discard(INVENTORY)
        else:
            self.recipe = reading.recipe(text) or self.recipe

    def fields(self) -> Fields:
        steps, missing = self._pending(), self._missing()
        wanted = dict.fromkeys(missing + [step.ingredient for step in steps])
        tasks = [
            word
            for name in wanted
            for word in (
                *["take"] * (name in missing),
                *(s.verb for s in steps if s.ingredient == name),
                name,
            )
        ]
        return Fields(
            self.reply,
            " ".join(tasks) if self.recipe else "unknown",
            " ".join(self._unneeded()),
            self.room,
            self.description,
            " ".join(self.choices[::-1][:_REMEMBERED_CHOICES]),
            " ".join(f"{name} {room}" for name, room in self.utensils.items()),
            " ".join(self.rooms),
        )

    def candidates(self) -> Iterator[Candidate]:
        yield from (_single(f"go {way}") for way in reading.exits(self.description))
        yield from (
            _single(f"open {door}", LOOK) for door in reading.closed_doors(self.description)
        )
        yield from map(_single, sorted(self.stale))
        if self._sees("fridge") and not self.is_fridge_open:
            yield _single("open fridge", LOOK)
        if self.recipe:
            yield from self._cooking(self.recipe)
        elif self._sees("cookbook"):
            yield _single("examine cookbook")

    def _cooking(self, recipe: Recipe) -> Iterator[Candidate]:
        steps, missing, has_knife = self._pending(), self._missing(), "knife" in self.held
        if here := [f"take {name}" for name in missing if self._sees(name)]:
            yield Candidate("take the missing ingredients", (*here, INVENTORY))
        if drops := [f"drop {entry}" for entry in self._unneeded()]:
            yield Candidate("drop the unneeded items", (*drops, INVENTORY))
        yield from (_single(f"drop {x}", INVENTORY) for x in recipe.ingredients if self._entry(x))
        if has_knife:
            yield _single("drop knife", INVENTORY)
        elif self._sees("knife") and any(UTENSILS[step.verb] == "knife" for step in steps):
            yield _single("take knife", INVENTORY)
        for step in steps:
            utensil = UTENSILS[step.verb]
            if self._entry(step.ingredient) and (
                has_knife if utensil == "knife" else self._sees(utensil)
            ):
                yield _single(step.command, INVENTORY)
        if "meal" in self.held:
            yield _single("eat meal")
        elif self.room == "kitchen" and not steps and not missing:
            yield _single("prepare meal", INVENTORY)

    def _sees(self, name: str) -> bool:
        return mentions(self.description, name)

    def _entry(self, ingredient: str) -> str:
        return next((x for x in self.held if f" {x}".endswith(f" {ingredient}")), "")

    def _wanted(self) -> Recipe:
        return self.recipe if self.recipe and "meal" not in self.held else Recipe([], [])

    def _missing(self) -> list[str]:
        return [name for name in self._wanted().ingredients if not self._entry(name)]

    def _pending(self) -> list[Step]:
        return [s for s in self._wanted().steps if not s.is_done(self._entry(s.ingredient))]

    def _unneeded(self) -> list[str]:
        needed = {"knife", "meal", *map(self._entry, self._wanted().ingredients)}
        return [entry for entry in self.held if entry not in needed] if self.recipe else []


def _single(command: str, *after: str) -> Candidate:
    return Candidate(command, (command, *after))
