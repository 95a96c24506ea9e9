"""A TextWorld cooking game as an environment whose actions are a few candidate commands.

Rules read the game's replies into a `GameMemory`, which proposes the candidates. They are exact on
generated games, and may fail on games with other wording.
"""

import dataclasses
import functools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import textworld

from tfrl.applications.text_games.config import EnvConfig
from tfrl.errors import InputError

_HCP_VIEWS, _HCP_RECIPE, HCP_ADMISSIBLE = 1, 4, 5  # The handicaps from which the game tells more.
_LOOK, _INVENTORY = "look", "inventory"
_DIRECTIONS = "north", "south", "east", "west"
_UTENSILS = {"fry": "stove", "roast": "oven", "grill": "BBQ"}
_UTENSILS |= {"slice": "knife", "dice": "knife", "chop": "knife"}
_PARTICIPLES = {"fry": "fried", "roast": "roasted", "grill": "grilled"}
_PARTICIPLES |= {"slice": "sliced", "dice": "diced", "chop": "chopped"}
_REMEMBERED_CHOICES = 10
_CACHED_GAMES = 200  # Opening a game takes as long as 200 commands.


class RecipeStep(NamedTuple):
    """One of a recipe's directions, such as to slice the red potato."""

    verb: str
    ingredient: str

    @property
    def command(self) -> str:
        """The command that carries out this step."""
        utensil = _UTENSILS[self.verb]
        return f"{self.verb if utensil == 'knife' else 'cook'} {self.ingredient} with {utensil}"

    def is_done(self, item: str) -> bool:
        """Tells by the ingredient's name in the inventory, like `sliced fried red potato`."""
        return _mentions(item.removesuffix(self.ingredient), _PARTICIPLES[self.verb])


class Recipe(NamedTuple):
    """A meal's ingredients and directions, as the cookbook lists them."""

    ingredients: list[str]
    steps: list[RecipeStep]


def strip_status_line(reply: str) -> str:
    """Removes the prompt and the status line, which looks like a room's heading."""
    return re.sub(r"(?:^|\n)>[^\n]*\s*\Z", "", reply).strip()


def parse_room(text: str) -> tuple[str, str] | None:
    """Returns the room's name and description, or None if the text describes no room."""
    match = re.search(r"^-= (.+?) =-$(.*)", text, re.MULTILINE | re.DOTALL)
    return (match[1].lower(), match[2].strip()) if match else None


def parse_inventory(text: str) -> list[str] | None:
    """Returns the carried items without their articles, or None if the text is no inventory."""
    if not (match := re.match(r"You are carrying(?: nothing|:(.*))", text, re.DOTALL)):
        return None
    items = re.split(r",|\n|\band\b", (match[1] or "").strip().removesuffix("."))
    return [re.sub(r"^(?:an?|the|some) ", "", item.strip()) for item in items if item.strip()]


def _parse_recipe(text: str) -> Recipe | None:
    if not (match := re.search(r"Ingredients:(.*)Directions:(.*)", text, re.DOTALL)):
        return None
    steps = re.findall(rf"^\s*({'|'.join(_UTENSILS)}) the (.+?)\s*$", match[2], re.MULTILINE)
    ingredients = [line.strip() for line in match[1].splitlines() if line.strip()]
    return Recipe(ingredients, [RecipeStep(*step) for step in steps])


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", text))


class Candidate(NamedTuple):
    """An action: the text that the network reads, and the commands that the game is sent."""

    text: str
    commands: tuple[str, ...]


def _command(command: str, *follow_ups: str) -> Candidate:
    return Candidate(command, (command, *follow_ups))


class TextFields(NamedTuple):
    """The texts that the network reads. Their names are also those of their GRUs' weights."""

    reply: str
    missing: str  # What the recipe still needs.
    unneeded: str  # What is carried, but not in the recipe.
    room: str
    description: str
    choices: str  # The latest ones, newest first.
    utensils: str  # Each one that was seen, with its room.
    rooms: str  # All that were visited.


@dataclasses.dataclass
class GameMemory:
    """What the agent has learned of a game so far, and the candidates that follow from it."""

    reply: str = ""
    room: str = ""
    description: str = ""
    inventory: list[str] = dataclasses.field(default_factory=list)
    recipe: Recipe | None = None
    choices: list[str] = dataclasses.field(default_factory=list)
    utensil_rooms: dict[str, str] = dataclasses.field(default_factory=dict)
    rooms: list[str] = dataclasses.field(default_factory=list)
    # Which of `look` and `inventory` would tell something new.
    stale: set[str] = dataclasses.field(default_factory=lambda: {_INVENTORY})
    is_fridge_open: bool = False

    def record_command(self, command: str) -> None:
        """Remembers what a command is about to change."""
        if command == "open fridge":
            self.is_fridge_open = True
        elif command.startswith(("take", "drop")):
            self.stale.add(_LOOK)

    def read(self, text: str) -> None:
        """Remembers the room, the inventory or the recipe that a text describes."""
        if room := parse_room(text):
            self.room, self.description = room
            if self.room not in self.rooms:
                self.rooms.append(self.room)
            self.utensil_rooms |= {x: self.room for x in _UTENSILS.values() if self._sees(x)}
            self.stale.discard(_LOOK)
        elif (inventory := parse_inventory(text)) is not None:
            self.inventory = inventory
            self.stale.discard(_INVENTORY)
        else:
            self.recipe = _parse_recipe(text) or self.recipe

    def fields(self) -> TextFields:
        """Returns the memory as the texts that the network reads."""
        steps, missing, tasks = self._pending_steps(), self._missing_ingredients(), []
        for name in dict.fromkeys(missing + [step.ingredient for step in steps]):
            if name in missing:
                tasks.append("take")
            tasks += [*(step.verb for step in steps if step.ingredient == name), name]
        return TextFields(
            self.reply,
            " ".join(tasks) if self.recipe else "unknown",
            " ".join(self._unneeded_items()),
            self.room,
            self.description,
            " ".join(self.choices[::-1][:_REMEMBERED_CHOICES]),
            " ".join(f"{name} {room}" for name, room in self.utensil_rooms.items()),
            " ".join(self.rooms),
        )

    def candidates(self) -> Iterator[Candidate]:
        """Yields the ways to move, to look around and to cook that the memory suggests."""
        yield from (_command(f"go {way}") for way in _DIRECTIONS if self._sees(way))
        closed_door = rf"closed ([\w -]+?) leading (?:{'|'.join(_DIRECTIONS)})"
        yield from (_command(f"open {x}", _LOOK) for x in re.findall(closed_door, self.description))
        yield from map(_command, sorted(self.stale))
        if self._sees("fridge") and not self.is_fridge_open:
            yield _command("open fridge", _LOOK)
        if self.recipe:
            yield from self._cooking_candidates(self.recipe)
        elif self._sees("cookbook"):
            yield _command("examine cookbook")

    def _cooking_candidates(self, recipe: Recipe) -> Iterator[Candidate]:
        steps, missing = self._pending_steps(), self._missing_ingredients()
        has_knife = "knife" in self.inventory
        if takes := [f"take {name}" for name in missing if self._sees(name)]:
            yield Candidate("take the missing ingredients", (*takes, _INVENTORY))
        if drops := [f"drop {item}" for item in self._unneeded_items()]:
            yield Candidate("drop the unneeded items", (*drops, _INVENTORY))
        yield from (_command(f"drop {x}", _INVENTORY) for x in recipe.ingredients if self._item(x))
        if has_knife:
            yield _command("drop knife", _INVENTORY)
        elif self._sees("knife") and any(_UTENSILS[step.verb] == "knife" for step in steps):
            yield _command("take knife", _INVENTORY)
        for step in steps:
            utensil = _UTENSILS[step.verb]
            has_utensil = has_knife if utensil == "knife" else self._sees(utensil)
            if has_utensil and self._item(step.ingredient):
                yield _command(step.command, _INVENTORY)
        if "meal" in self.inventory:
            yield _command("eat meal")
        elif self.room == "kitchen" and not steps and not missing:
            yield _command("prepare meal", _INVENTORY)

    def _sees(self, name: str) -> bool:
        return _mentions(self.description, name)

    def _item(self, ingredient: str) -> str:
        """Returns an ingredient's full name in the inventory, or "" if it is not carried."""
        return next((x for x in self.inventory if f" {x}".endswith(f" {ingredient}")), "")

    def _goal(self) -> Recipe:
        """Returns the recipe, or an empty one if it is unknown or the meal is made."""
        return self.recipe if self.recipe and "meal" not in self.inventory else Recipe([], [])

    def _missing_ingredients(self) -> list[str]:
        return [name for name in self._goal().ingredients if not self._item(name)]

    def _pending_steps(self) -> list[RecipeStep]:
        return [x for x in self._goal().steps if not x.is_done(self._item(x.ingredient))]

    def _unneeded_items(self) -> list[str]:
        needed = {"knife", "meal", *map(self._item, self._goal().ingredients)}
        return [item for item in self.inventory if item not in needed] if self.recipe else []


class GameResult(msgspec.Struct, frozen=True):
    """How an episode ended, as `plays.json` stores it."""

    game: str
    score: int
    max_score: int = msgspec.field(name="maximum")
    steps: int  # The commands that the game was sent.
    result: str  # "won", "lost" or "out of steps".


class GameEpisode:
    """One play of a game. A game has one interpreter, so its episodes must not overlap."""

    def __init__(self, path: Path, config: EnvConfig) -> None:
        self._path, self._config, self._env = path, config, _open_game(path, config.hcp)
        self.memory, self.steps, self.score = GameMemory(), 0, 0
        self._observe(self._env.reset())
        self._max_score = self._state["max_score"]
        if config.hcp >= _HCP_RECIPE:
            self.memory.read(self._state["extra.recipe"])

    @property
    def terminated(self) -> bool:
        """Whether the game is won or lost. Running out of steps only truncates it."""
        return bool(self._state["won"] or self._state["lost"])

    @property
    def done(self) -> bool:
        """Whether the game is won, lost or out of steps."""
        return self.terminated or self.steps >= self._config.max_steps

    @property
    def admissible_commands(self) -> list[str]:
        """The commands that the game would accept, which it tells only at the top handicap."""
        return list(self._state["admissible_commands"])

    def candidates(self) -> list[Candidate]:
        """Returns the actions to choose from. There is always at least one."""
        offered = list(self.memory.candidates())
        if self._config.hcp >= HCP_ADMISSIBLE:
            allowed = {command.partition(" from ")[0] for command in self.admissible_commands}
            offered = [x for x in offered if x.commands[0] in allowed or x.text.startswith("drop")]
        return offered or [_command(_LOOK)]

    def step(self, candidate: Candidate) -> int:
        """Sends a candidate's commands, and returns the reward, which is the score gained."""
        score_before, replies = self.score, []
        self.memory.choices.append(candidate.text)
        for number, command in enumerate(candidate.commands):
            is_refresh = number > 0 and command in (_LOOK, _INVENTORY)
            if self.done or (is_refresh and self._config.hcp >= _HCP_VIEWS):
                continue
            self.memory.record_command(command)
            state, self.score, _ = self._env.step(command)
            self.steps += 1
            self._observe(state)
            if not is_refresh:
                replies.append(self.memory.reply)
        self.memory.reply = "\n".join(replies)
        return self.score - score_before

    def result(self) -> GameResult:
        """Returns the score and the outcome of an episode that is done."""
        result = "won" if self._state["won"] else "lost" if self.terminated else "out of steps"
        return GameResult(self._path.name, self.score, self._max_score, self.steps, result)

    def _observe(self, state: textworld.GameState) -> None:
        self._state, self.memory.reply = state, strip_status_line(state.feedback)
        if not self.steps:  # The game opens with TextWorld's logo, drawn in dollar signs.
            self.memory.reply = self.memory.reply.rpartition("$")[2].strip()
        self.memory.read(self.memory.reply)
        if self._config.hcp >= _HCP_VIEWS:
            self.memory.read(state["description"] or "")
            self.memory.read(state["inventory"] or "")


def requested_infos(hcp: int) -> dict[str, Any]:
    """Returns the arguments of `textworld.EnvInfos` that ask only for what a handicap allows."""
    infos: dict[str, Any] = dict.fromkeys(("max_score", "score", "won", "lost"), True)
    infos |= dict.fromkeys(("description", "inventory"), hcp >= _HCP_VIEWS)
    infos["extras"] = ["recipe"] if hcp >= _HCP_RECIPE else []
    return infos | {"admissible_commands": hcp >= HCP_ADMISSIBLE}


@functools.lru_cache(_CACHED_GAMES)
def _open_game(path: Path, hcp: int) -> textworld.Environment:
    try:
        with warnings.catch_warnings(action="ignore"):  # Jericho warns of any game not its own.
            return textworld.start(str(path), textworld.EnvInfos(**requested_infos(hcp)))
    except Exception as error:  # Its loader checks nothing.
        raise InputError(f"{path}: TextWorld cannot open it ({error!r}). Make it again.") from None
