"""One play of a game, choice by choice."""

import functools
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import textworld

from tfrl.applications.text_games.config import Rules
from tfrl.applications.text_games.memory import INVENTORY, LOOK, Candidate, Memory
from tfrl.applications.text_games.reading import cleaned
from tfrl.errors import InputError

_VIEWS, _RECIPE, ADMISSIBLE = 1, 4, 5  # The levels of `hcp` that tell more.
_OPEN_GAMES = 200  # Opening one takes as long as 200 commands.


class Outcome(NamedTuple):
    game: str
    score: int
    maximum: int
    steps: int
    result: str  # Won, lost, or out of steps.


def requested(hcp: int) -> dict[str, Any]:
    infos: dict[str, Any] = dict.fromkeys(("max_score", "score", "won", "lost"), True)
    infos |= dict.fromkeys(("description", "inventory"), hcp >= _VIEWS)
    return infos | {
        "extras": ["recipe"] * (hcp >= _RECIPE),
        "admissible_commands": hcp >= ADMISSIBLE,
    }


class Episode:
    """A game has one interpreter, so only one of its episodes can go on at a time."""

    def __init__(self, path: Path, rules: Rules) -> None:
        self._path, self._rules, self._env = path, rules, _opened(path, rules.hcp)
        self.memory, self.steps, self.score = Memory(), 0, 0
        self._take_in(self._env.reset())
        self._maximum = self._state["max_score"]
        if rules.hcp >= _RECIPE:
            self.memory.read(self._state["extra.recipe"])

    @property
    def has_ended(self) -> bool:
        """Won or lost. Running out of steps is no end of the game."""
        return bool(self._state["won"] or self._state["lost"])

    @property
    def is_over(self) -> bool:
        return self.has_ended or self.steps >= self._rules.max_steps

    @property
    def admissible(self) -> list[str]:
        return list(self._state["admissible_commands"])

    def candidates(self) -> list[Candidate]:
        some = list(self.memory.candidates())
        if self._rules.hcp >= ADMISSIBLE:
            allowed = {command.partition(" from ")[0] for command in self.admissible}
            some = [x for x in some if x.commands[0] in allowed or x.text.startswith("drop")]
        return some or [Candidate(LOOK, (LOOK,))]

    def choose(self, candidate: Candidate) -> int:
        """Returns the score that it gains."""
        before, replies = self.score, []
        self.memory.choices.append(candidate.text)
        for number, command in enumerate(candidate.commands):
            is_refresh = number > 0 and command in (LOOK, INVENTORY)
            if not self.is_over and not (is_refresh and self._rules.hcp >= _VIEWS):
                self.memory.did(command)
                state, self.score, _ = self._env.step(command)
                self.steps += 1
                self._take_in(state)
                replies += [self.memory.reply] * (not is_refresh)
        self.memory.reply = "\n".join(replies)
        return self.score - before

    def outcome(self) -> Outcome:
        result = "won" if self._state["won"] else "lost" if self.has_ended else "out of steps"
        return Outcome(self._path.name, self.score, self._maximum, self.steps, result)

    def _take_in(self, state: Any) -> None:
        self._state, self.memory.reply = state, cleaned(state.feedback)
        if not self.steps:  # The game opens with TextWorld's logo, drawn in dollar signs.
            self.memory.reply = self.memory.reply.rpartition("$")[2].strip()
        self.memory.read(self.memory.reply)
        for view in ("description", "inventory") if self._rules.hcp >= _VIEWS else ():
            self.memory.read(state[view] or "")


@functools.lru_cache(_OPEN_GAMES)
def _opened(path: Path, hcp: int) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # Jericho warns of any game not its own.
            return textworld.start(str(path), textworld.EnvInfos(**requested(hcp)))
    except Exception as error:  # Its loader checks nothing.
        raise InputError(f"{path}: TextWorld cannot open it ({error!r}). Make it again.") from None
