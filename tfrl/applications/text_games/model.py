"""The text-game agent: its inputs, its network, and the actor that plays games with it.

The network follows LeDeepChef (Adolphs and Hofmann, arXiv:1909.01646).

Shapes: T decisions, B games, C candidates, W words, H units.
"""

import collections
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.applications.text_games.config import EnvConfig, ModelConfig
from tfrl.applications.text_games.env import Candidate, GameEpisode, GameResult, TextFields
from tfrl.nn.ops import dense, scan
from tfrl.nn.rnn import GRU, BidirectionalGRU
from tfrl.text.vocabulary import PAD, UNK, Vocabulary
from tfrl.training.compiling import compiled

# Each text is truncated or padded to this many words.
FIELD_LENGTHS = dict(zip(TextFields._fields, (24, 32, 12, 2, 128, 32, 8, 12), strict=True))
_MAX_CANDIDATES, _CANDIDATE_LENGTH = 24, 6
_GAMES_FOR_VOCABULARY = 100
_HEAD_UNITS = 16
_MASKED_LOGIT = -1e9


def build_vocabulary(games: Sequence[Path], config: EnvConfig, seed: int) -> Vocabulary:
    """Returns the words that a random player meets in these games."""
    counts, rng = collections.Counter(["prepare", "eat", "meal"]), np.random.default_rng(seed)
    for number in rng.permutation(len(games))[:_GAMES_FOR_VOCABULARY]:
        episode = GameEpisode(games[number], config)
        while not episode.done:
            candidates = episode.candidates()
            texts = [*episode.memory.fields(), *(candidate.text for candidate in candidates)]
            counts.update(_tokenize(" ".join(texts)))
            episode.step(candidates[rng.integers(len(candidates))])
    return Vocabulary.from_counts(counts)


def _tokenize(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


class Observation(NamedTuple):
    """The word ids that one decision is based on. With leading axes, it holds several."""

    fields: tuple[tf.Tensor, ...]  # [W] for each of the `TextFields`.
    candidates: tf.Tensor  # [C, W]

    @property
    def candidate_mask(self) -> tf.Tensor:
        """[C], false for the rows that only pad the candidates."""
        return self.candidates[..., 0] != PAD


def stack_observations(observations: Sequence[Observation]) -> Observation:
    """Returns the observations as one, with a new leading axis."""
    fields = zip(*(each.fields for each in observations), strict=True)
    candidates = np.stack([each.candidates for each in observations])
    return Observation(tuple(map(np.stack, fields)), candidates)


class AgentOutput(NamedTuple):
    """What a `TextGameNetwork` computes for T decisions in each of B games."""

    log_policy: tf.Tensor  # [T, B, C]
    values: tf.Tensor  # [T, B]
    state: tf.Tensor  # [B, H] after the last decision.


@keras.saving.register_keras_serializable("tfrl")
class TextGameNetwork(keras.Model):
    """Scores a decision's candidates, and estimates the value of its state.

    Each text has a bidirectional GRU of its own. Another GRU carries a state across decisions.
    """

    def __init__(self, config: ModelConfig, vocab_size: int, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config, self.vocab_size, self.seed = config, vocab_size, seed
        rng = keras.random.SeedGenerator(seed)
        glorot = keras.initializers.GlorotUniform(rng)
        vectors = keras.random.normal((vocab_size, config.emb_dim), stddev=0.5, seed=rng)
        self.embedding = keras.Variable(vectors, name="embedding")
        width, units, hidden = config.emb_dim, config.text_size, config.hidden_size
        self.field_encoders = [BidirectionalGRU(x, width, units, glorot) for x in FIELD_LENGTHS]
        self.candidate_encoder = BidirectionalGRU("candidate", width, units, glorot)
        self.core = GRU("across", 2 * units * len(FIELD_LENGTHS), hidden, glorot)
        options = {"kernel_initializer": glorot}
        self.value_hidden = dense("value_hidden", hidden, _HEAD_UNITS, **options)
        self.value_head = dense("value", _HEAD_UNITS, 1, **options)
        self.score_state = dense("score_state", hidden, _HEAD_UNITS, **options)
        self.score_candidate = dense("score_candidate", 2 * units, _HEAD_UNITS, **options)
        self.score_head = dense("score", _HEAD_UNITS, 1, **options)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        sizes = {"config": self.config.flat(), "vocab_size": self.vocab_size}
        return {**super().get_config(), **sizes, "seed": self.seed}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "config": ModelConfig.from_flat(config["config"])})

    def initial_state(self, batch_size: int) -> tf.Tensor:
        """Returns the state [B, H] before a game's first decision."""
        return tf.zeros([batch_size, self.config.hidden_size])

    def call(self, observations: Observation, state: tf.Tensor) -> AgentOutput:
        """Reads observations [T, B, ...], from the state [B, H] before the first of them."""
        observations.candidates.shape.assert_has_rank(4)
        texts = tf.concat(list(map(self._encode, self.field_encoders, observations.fields)), -1)

        def step(state: tf.Tensor, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            state = self.core.step(inputs, state)
            return state, state

        last_state, states = scan(step, state, texts)
        candidates = self._encode(self.candidate_encoder, observations.candidates)
        values = self.value_head(tf.nn.relu(self.value_hidden(states)))[..., 0]
        hidden = tf.nn.relu(self.score_state(states)[:, :, None] + self.score_candidate(candidates))
        logits = self.score_head(hidden)[..., 0]
        logits = tf.where(observations.candidate_mask, logits, _MASKED_LOGIT)
        return AgentOutput(tf.nn.log_softmax(logits), values, last_state)

    def _encode(self, gru: BidirectionalGRU, ids: tf.Tensor) -> tf.Tensor:
        """Maps ids [..., W] to final states [..., 2 × text_size], which are zero for no words."""
        time_major = tf.transpose(tf.reshape(ids, [-1, ids.shape[-1]]))
        lengths = tf.reduce_sum(tf.cast(time_major != PAD, tf.int32), 0)
        _, final = gru(tf.gather(self.embedding.value, time_major), lengths)
        return tf.reshape(final, [*ids.shape[:-1], final.shape[-1]])


class Decision(NamedTuple):
    """One choice in one game, with what came of it."""

    prompt: str  # The game's reply before it.
    candidates: list[Candidate]
    probs: NDArray[np.float64]
    action: int  # An index into `candidates`.
    reward: int
    reply: str
    terminated: bool


class Timestep(NamedTuple):
    """One decision in each game of a batch."""

    state: tf.Tensor  # [B, H], the network's state before it.
    observation: Observation  # [B, ...]
    decisions: list[Decision | None]  # None where the episode was already done.
    next_observation: Observation


class GameActor:
    """Plays `batch_size` games side by side, and samples each action from the network's policy."""

    def __init__(
        self, network: TextGameNetwork, vocabulary: Vocabulary, config: EnvConfig, batch_size: int
    ) -> None:
        self._config, self._batch_size = config, batch_size
        self._ids = {word: number for number, word in enumerate(vocabulary.words)}
        self._initial_state = network.initial_state(batch_size)
        self._policy = compiled(
            lambda inputs, state: network(tf.nest.map_structure(lambda x: x[None], inputs), state)
        )

    def rollout(self, games: Sequence[GameEpisode], rng: np.random.Generator) -> Iterator[Timestep]:
        """Plays until all games are done. Each timestep uses the network's current weights."""
        state = self._initial_state
        observation, candidates = self._observe(games)
        while not all(game.done for game in games):
            log_policy, _, next_state = self._policy(observation, state)
            decisions: list[Decision | None] = [None] * self._batch_size
            for n, row in enumerate(np.asarray(log_policy, float)[0, : len(games)]):
                if not games[n].done:
                    decisions[n] = _act(games[n], candidates[n], row[: len(candidates[n])], rng)
            next_observation, candidates = self._observe(games)
            yield Timestep(state, observation, decisions, next_observation)
            state, observation = next_state, next_observation

    def play(
        self, paths: Sequence[Path], plays: int, seed: Sequence[int]
    ) -> Iterator[tuple[GameResult, list[Decision]]]:
        """Plays all games once, `plays` times over, and yields each result with its decisions."""
        rng, size = np.random.default_rng(seed), self._batch_size
        for start in list(range(0, len(paths), size)) * plays:
            games = [GameEpisode(path, self._config) for path in paths[start : start + size]]
            by_game = zip(*(step.decisions for step in self.rollout(games, rng)), strict=True)
            for game, decisions in zip(games, by_game, strict=False):
                yield game.result(), [decision for decision in decisions if decision]

    def _observe(self, games: Sequence[GameEpisode]) -> tuple[Observation, list[list[Candidate]]]:
        """Returns the games' observations and candidates. Copies of the first fill a batch."""
        rows, candidates = [], [game.candidates()[-_MAX_CANDIDATES:] for game in games]
        for game, offered in zip(games, candidates, strict=True):
            texts = [each.text for each in offered] + [""] * (_MAX_CANDIDATES - len(offered))
            fields = tuple(map(self._to_ids, game.memory.fields(), FIELD_LENGTHS.values()))
            ids = np.stack([self._to_ids(text, _CANDIDATE_LENGTH) for text in texts])
            rows.append(Observation(fields, ids))
        return stack_observations(rows + rows[:1] * (self._batch_size - len(rows))), candidates

    def _to_ids(self, text: str, length: int) -> NDArray[np.int32]:
        ids = [self._ids.get(word, UNK) for word in _tokenize(text)[:length]]
        return np.array(ids + [PAD] * (length - len(ids)), np.int32)


def _act(
    game: GameEpisode,
    candidates: list[Candidate],
    log_policy: NDArray[np.float64],
    rng: np.random.Generator,
) -> Decision:
    action = int(np.argmax(log_policy + rng.gumbel(size=len(candidates))))
    prompt, probs = game.memory.reply, np.exp(log_policy)
    reward = game.step(candidates[action])
    return Decision(prompt, candidates, probs, action, reward, game.memory.reply, game.terminated)


def format_transcript(result: GameResult, decisions: Sequence[Decision]) -> str:
    """Returns a played game as text: each decision's candidates, and the game's reply."""
    lines = [result.game, "", _wrap(decisions[0].prompt), ""]
    for decision in decisions:
        for n in (-decision.probs).argsort(kind="stable"):
            mark = ">" if n == decision.action else " "
            lines.append(f"{mark} {decision.probs[n]:6.1%}  {decision.candidates[n].text}")
        lines += ["", _wrap(decision.reply), ""]
    ending = f"{result.result.capitalize()}: {result.score} of {result.max_score} points"
    return "\n".join([*lines, f"{ending} in {result.steps} commands.", ""])


def _wrap(text: str) -> str:
    return "\n".join(textwrap.fill(line.strip(), 100) for line in text.splitlines() if line.strip())
