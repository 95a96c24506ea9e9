"""The rewards of summaries: a built-in overlap with the reference, or the user's own functions.

Self-critic, validation and `decode` call `Reward.score`. So does actor-critic, except
with the default reward, ROUGE-L's LCS: `critic_features.py` then calls `progress` inside the
compiled rollout, because that gives the exact reward of every candidate word.

The built-in rewards work on token ids, and lie in [0, 1]. STOP and PAD do not count, and a
reference's UNK counts but never matches. In shapes, B is the batch, N the summaries of an article,
T their steps, K the candidates of a step, and R the reference's padded length.
"""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.nn.ops import scan
from tfrl.summarizer.config import BUILT_IN_REWARDS, RewardConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.reward_functions import (
    Completion,
    Context,
    Function,
    RewardFunction,
    TrainerState,
)
from tfrl.text.examples import Example
from tfrl.text.vocabulary import PAD, STOP, UNK
from tfrl.training.compiling import compiled
from tfrl.training.processes import interruptible

Floats = NDArray[np.float64]
_BLEU_ORDER = 4


class Rewards(NamedTuple):
    """The rewards of a batch's summaries. NaN means that a function has returned None."""

    per_word: Floats  # [B, N, T] the weighted sum of the functions that apply.
    # Each function's own rewards [B, N] and time, unless there is only a built-in one.
    by_name: dict[str, Floats] = {}  # noqa: RUF012
    seconds: dict[str, float] = {}  # noqa: RUF012

    @property
    def totals(self) -> Floats:
        """Each summary's reward, [B, N]. It is NaN only if no function applies."""
        return np.asarray(self.per_word.sum(2, float))

    def by_metric(self) -> dict[str, Floats]:
        """Returns the totals as "reward", and each function's own rewards as "reward/NAME"."""
        return {"reward": self.totals} | {f"reward/{name}": x for name, x in self.by_name.items()}


class Reward:
    """Scores summaries by the weighted sum of the rewards that --reward_function names.

    A built-in reward gives each word the rise in the summary's score. A function of the user's
    gives its whole reward to the last word.

    Attributes:
        name: The name of the whole sum.
        context: What the user's functions are told of training, and have logged in this step.
    """

    def __init__(self, config: RewardConfig, functions: Mapping[str, Function] | None = None):
        """It imports each function of the user's that is not among `functions`."""
        self.config, self.name, self.context = config, config.name, Context(TrainerState())
        self._built_in = {name: compiled(SCORES[name]) for name in config.built_in}
        self._users = {
            name: RewardFunction(name, (functions or {}).get(name))
            for name in config.functions
            if name not in self._built_in
        }
        short = [name.rpartition(":")[2] for name in config.functions]
        self._labels = short if len(set(short)) == len(short) else config.functions

    def check_data(self, examples: Sequence[Example], origin: object) -> None:
        """Refuses examples that lack a reference or a column that a reward needs."""
        if self._built_in and examples[0].is_prompt:
            raise InputError(
                f"{origin} has no reference summaries, and the reward {self.config.built_in[0]}"
                " needs them. Give only rewards of your own as --reward_function."
            )
        columns = {name for row in examples for name in row.columns} if self._users else set()
        for function in self._users.values():
            function.check_columns(columns, examples[0])

    def begin_step(self, step: int, max_steps: int) -> None:
        self.context = Context(TrainerState(step, max_steps))

    def score(self, batch: TextBatch, words: NDArray[np.int32]) -> Rewards:
        """Returns the rewards of the summaries whose ids are `words` [B, N, T]."""
        completions = _completions(batch, words) if self._users else []
        total, by_name, seconds = np.zeros(words.shape), {}, {}
        terms = zip(self.config.functions, self._labels, self.config.weights, strict=True)
        for name, label, weight in terms:
            start = time.perf_counter()
            if name in self._built_in:
                per_word = self._gains(name, batch, words)
            else:
                totals = np.zeros(words.shape[:2])
                with interruptible(f"the reward {name}"):
                    values = self._users[name](completions, self.context)
                totals[: batch.size] = values.reshape(batch.size, -1)
                per_word = at_last_word(words, totals)
            by_name[label], seconds[label] = per_word.sum(2), time.perf_counter() - start
            total += weight * np.nan_to_num(per_word)
        total[np.isnan(list(by_name.values())).all(0)] = np.nan
        is_plain = self.name in BUILT_IN_REWARDS
        return Rewards(total) if is_plain else Rewards(total, by_name, seconds)

    def _gains(self, name: str, batch: TextBatch, words: NDArray[np.int32]) -> Floats:
        match_ids = batch.tokenizer.match_ids
        reference = np.repeat(match_ids(batch.tensors.target), words.shape[1], 0)
        scores = self._built_in[name](reference, match_ids(words.reshape(len(reference), -1)))
        return np.asarray(np.diff(np.reshape(scores, words.shape), prepend=0))


def load_reward(
    config: RewardConfig, named: str | None = None, functions: Mapping[str, Function] | None = None
) -> Reward | None:
    """Returns the reward that `config` asks for.

    A run folder must not run code, so the user's functions are loaded only if the command line has
    `named` them too. Otherwise the result is None. `functions` need no importing.
    """
    if config.is_users and not (named and RewardConfig(named).functions == config.functions):
        return None
    return Reward(config, functions)


def rewards_by_metric(reward: Reward, batch: TextBatch, ids: tf.Tensor) -> dict[str, list[float]]:
    """Scores each example's one summary `ids` [B, T], under the names of `Rewards.by_metric`."""
    rewards = reward.score(batch, with_stop(ids.numpy()[:, None]))
    return {name: x[: batch.size, 0].tolist() for name, x in rewards.by_metric().items()}


def with_stop(words: NDArray[np.int32]) -> NDArray[np.int32]:
    """Returns a search's summaries as samples are: with STOP, unless they were truncated."""
    return np.where((words == PAD) & (np.cumsum(words == PAD, -1) == 1), STOP, words)


def at_last_word(words: NDArray[np.int32], totals: Floats) -> Floats:
    """Returns each word's reward [B, N, T], if the last word gets a summary's total [B, N]."""
    last = np.maximum((words != PAD).sum(2, keepdims=True) - 1, 0)
    return np.where(np.arange(words.shape[2]) == last, totals[..., None], 0.0)


def mean_of_scored(rewards: Floats | Sequence[float | None]) -> float:
    """Returns the mean of the rewards that are neither NaN nor None, or NaN if there are none."""
    values = np.asarray(rewards, float)
    scored = values[~np.isnan(values)]
    return float(scored.mean()) if scored.size else math.nan


def _completions(batch: TextBatch, words: NDArray[np.int32]) -> list[Completion]:
    """Returns the summaries as the user's functions get them, an article's after each other."""
    groups = zip(batch.examples, batch.detokenize_all(words), words, strict=False)
    return [
        Completion(example, summary.text, batch.tokenizer.public_ids(ids[ids != PAD].tolist()))
        for example, summaries, rows in groups
        for summary, ids in zip(summaries, rows, strict=True)
    ]


# The built-in rewards. Each takes references [B, R] and summaries [B, T], and scores a summary up
# to each of its steps, [B, T].


def rouge_l(reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    common = common_lengths(reference, words)
    return _f1(tf.cast(common, tf.float32), *_lengths(reference, words))


def rouge_n(order: int, reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    counts = (tf.maximum(length - order + 1, 0) for length in _lengths(reference, words))
    return _f1(_matches(order, reference, words), *counts)


def bleu(reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """Returns sentence BLEU, with 1 added to the counts of longer n-grams (Lin and Och 2004)."""
    reference_words, summary_words = _lengths(reference, words)
    product = 1.0
    for order in range(1, _BLEU_ORDER + 1):
        added, total = float(order > 1), tf.maximum(summary_words - order + 1, 1)
        product *= (_matches(order, reference, words) + added) / (total + added)
    brevity = tf.exp(tf.minimum(1 - reference_words / tf.maximum(summary_words, 1), 0))
    return brevity * product ** (1 / _BLEU_ORDER)


def _lengths(reference: tf.Tensor, words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    reference_words = tf.cast(reference_length(reference)[:, None], tf.float32)
    return reference_words, tf.cumsum(tf.cast(words > STOP, tf.float32), 1)


def _f1(common: tf.Tensor, reference_words: tf.Tensor, summary_words: tf.Tensor) -> tf.Tensor:
    return 2 * common / tf.maximum(reference_words + summary_words, 1)


def _matches(order: int, reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """Counts the matching n-grams so far. Each matches at most as often as the reference has it."""

    def same(others: tf.Tensor) -> tf.Tensor:
        """Tells whether the n-grams that end at two places are equal, [B, T, R]."""
        ends = single = (words[:, :, None] == others[:, None]) & (words[:, :, None] > STOP)
        for _ in range(order - 1):
            ends = single & tf.pad(ends, [[0, 0], [1, 0], [1, 0]])[:, :-1, :-1]
        return tf.cast(ends, tf.float32)

    so_far = tf.reduce_sum(tf.linalg.band_part(same(words), -1, 0), 2)
    is_match = (so_far > 0) & (so_far <= tf.reduce_sum(same(reference), 2))
    return tf.cumsum(tf.cast(is_match, tf.float32), 1)


_FUNCTIONS = rouge_l, functools.partial(rouge_n, 1), functools.partial(rouge_n, 2), bleu
SCORES: dict[str, Callable[..., tf.Tensor]] = dict(zip(BUILT_IN_REWARDS, _FUNCTIONS, strict=True))


# The longest common subsequence (LCS). One row of its table is kept for each prefix of the summary.


class Progress(NamedTuple):
    """How much of the reference a summary has matched so far."""

    score: tf.Tensor  # F1 in [0, 1].
    matched_until: tf.Tensor  # The shortest start of the reference that attains the LCS.


def progress(
    reference: tf.Tensor, words: tf.Tensor, candidates: tf.Tensor
) -> tuple[Progress, Progress]:
    """Returns the progress before each step [B, T], and after each of its candidates [B, T, K].

    `reference` is [B, R], and `words` [B, T] is what was written.
    """
    rows = _rows(reference, words)
    # The running maximum would change neither a row's peak nor where it is first reached.
    after = _raised(rows[:, :, None], reference[:, None, None], candidates)

    total = reference_length(reference)[:, None] + tf.range(tf.shape(words)[1])
    return _read(rows, total), _read(
        after, total[..., None] + tf.cast(candidates != STOP, tf.int32)
    )


def common_lengths(reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """Returns the LCS's length after each word, [B, T]."""
    return tf.reduce_max(_raised(_rows(reference, words), reference[:, None], words), -1)


def reference_length(reference: tf.Tensor) -> tf.Tensor:
    return tf.math.count_nonzero(is_counted(reference), 1, dtype=tf.int32)


def is_counted(reference: tf.Tensor) -> tf.Tensor:
    return (reference > STOP) | (reference == UNK)


def _rows(reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """Returns the table's row before each word, [B, T, R + 1]."""
    reference.shape.assert_has_rank(2)
    width = tf.shape(reference)[1]
    up_to = tf.range(width + 1)[:, None] >= tf.range(width + 1)

    def append(row: tf.Tensor, word: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        raised = _raised(row, reference, word)
        return tf.reduce_max(tf.where(up_to, raised[:, None], 0), -1), row  # A running maximum.

    empty = tf.pad(tf.zeros_like(reference), [[0, 0], [1, 0]])
    return tf.transpose(scan(append, empty, tf.transpose(words))[1], [1, 0, 2])


def _raised(row: tf.Tensor, reference: tf.Tensor, word: tf.Tensor) -> tf.Tensor:
    """Raises row[j], the LCS with the reference's first j words, where `word` extends it."""
    matches = (reference == word[..., None]) & (reference > STOP)
    raised = tf.maximum(row[..., 1:], tf.where(matches, row[..., :-1] + 1, 0))
    return tf.concat([tf.zeros_like(raised[..., :1]), raised], -1)


def _read(rows: tf.Tensor, both_lengths: tf.Tensor) -> Progress:
    common = tf.reduce_max(rows, -1)
    score = 2 * tf.cast(common, tf.float32) / tf.cast(tf.maximum(both_lengths, 1), tf.float32)
    places = tf.range(tf.shape(rows)[-1])
    return Progress(
        score, tf.reduce_min(tf.where(rows == common[..., None], places, places[-1]), -1)
    )
