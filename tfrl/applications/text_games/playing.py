"""Playing games side by side, each with a recurrent state of its own."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.applications.text_games.config import Rules
from tfrl.applications.text_games.episode import ADMISSIBLE, Episode, Outcome
from tfrl.applications.text_games.memory import Candidate
from tfrl.applications.text_games.network import Network
from tfrl.applications.text_games.observations import Observation, Observer
from tfrl.training.distribute import compiled


class Decision(NamedTuple):
    prompt: str  # The reply before it.
    candidates: list[Candidate]
    probabilities: Any
    choice: int
    reward: int
    reply: str
    has_ended: bool


class Turn(NamedTuple):
    state: Any  # [B, H] before it.
    seen: Observation  # [B, ...]
    decisions: list[Decision | None]  # Nothing where the episode was over.
    after: Observation


class Player:
    def __init__(self, network: Network, observer: Observer, rules: Rules, batch: int) -> None:
        self._observer, self.rules, self.batch = observer, rules, batch
        self._start = np.zeros((batch, network.width), np.float32)
        self._judge = compiled(lambda seen, state: network(stacked([seen], tf.stack), state))

    def turns(self, episodes: Sequence[Episode], random: np.random.Generator) -> Iterator[Turn]:
        """Until all are over. A short batch is filled with copies of the first observation."""
        state, (seen, offers) = self._start, self._observe(episodes)
        while not all(episode.is_over for episode in episodes):
            log_policy, _, following = self._judge(seen, state)
            decisions: list[Decision | None] = [None] * self.batch
            for n, row in enumerate(np.asarray(log_policy, float)[0, : len(episodes)]):
                if not episodes[n].is_over:
                    decisions[n] = _decide(episodes[n], offers[n], row[: len(offers[n])], random)
            after, offers = self._observe(episodes)
            yield Turn(state, seen, decisions, after)
            state, seen = following, after

    def outcomes(
        self, games: Sequence[Path], plays: int, key: Sequence[int]
    ) -> Iterator[tuple[Outcome, list[Decision]]]:
        random = np.random.default_rng(key)
        for first in [*range(0, len(games), self.batch)] * plays:
            episodes = [Episode(path, self.rules) for path in games[first : first + self.batch]]
            turns = [turn.decisions for turn in self.turns(episodes, random)]
            for n, episode in enumerate(episodes):
                yield episode.outcome(), [one for turn in turns if (one := turn[n])]

    def _observe(self, episodes: Sequence[Episode]) -> tuple[Observation, Any]:
        rows, offers = zip(*map(self._observer, episodes), strict=True)
        return stacked(rows + rows[:1] * (self.batch - len(rows))), offers


def stacked(some: Sequence[Observation], stack: Callable[..., Any] = np.stack) -> Observation:
    fields = zip(*(one.fields for one in some), strict=True)
    return Observation(tuple(map(stack, fields)), stack([one.candidates for one in some]))


def _decide(
    episode: Episode, offer: list[Candidate], log_policy: Any, random: np.random.Generator
) -> Decision:
    choice = int(np.argmax(log_policy + random.gumbel(size=len(offer))))
    prompt, reward = episode.memory.reply, episode.choose(offer[choice])
    return Decision(
        prompt, offer, np.exp(log_policy), choice, reward, episode.memory.reply, episode.has_ended
    )


def uniform_outcome(game: Path, rules: Rules, random: np.random.Generator) -> Outcome:
    """The baseline that has the agent's candidates, and has learnt nothing."""
    episode = Episode(game, rules)
    while not episode.is_over:
        offer = episode.candidates()
        episode.choose(offer[random.integers(len(offer))])
    return episode.outcome()


def admissible_outcome(game: Path, rules: Rules, random: np.random.Generator) -> Outcome:
    """The baseline that sends any command that the game would accept."""
    episode = Episode(game, Rules(ADMISSIBLE, rules.max_steps))
    while not episode.is_over:
        command = str(random.choice(episode.admissible))
        episode.choose(Candidate(command, (command,)))
    return episode.outcome()
