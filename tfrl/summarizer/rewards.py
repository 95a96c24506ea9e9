"""The rewards of summaries: a built-in overlap with the reference, or the user's own function.

Self-critic, validation and `decode` call `Reward.compute_rewards`. So does actor-critic, except
with the default reward, ROUGE-L's LCS: `critic_features.py` then calls `progress` inside the
compiled rollout, because that gives the exact reward of every candidate word.

The built-in rewards work on token ids, and lie in [0, 1]. STOP and PAD do not count, and a
reference's UNK counts but never matches. In shapes, B is the batch, N the summaries of an article,
T their steps, K the candidates of a step, and R the reference's padded length.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.errors import Error, InputError
from tfrl.nn.ops import scan
from tfrl.summarizer.config import BUILT_IN_REWARDS, RewardConfig
from tfrl.summarizer.data import TextBatch
from tfrl.text.vocabulary import PAD, STOP, UNK
from tfrl.training.distribute import compiled
from tfrl.training.imports import users_module
from tfrl.training.processes import interruptible

_BLEU_ORDER = 4
_SHOWN_CHARACTERS = 300


class Reward(Protocol):
    """Scores summaries for RL. `name` is its --reward_function."""

    name: str

    def compute_rewards(self, batch: TextBatch, words: NDArray[Any]) -> NDArray[Any]:
        """Returns each word's reward [B, N, T], given the summaries' ids [B, N, T]."""


def load_reward(config: RewardConfig, named: str | None = None) -> Reward | None:
    """Returns the reward that `config` asks for.

    A run folder must not run code, so a function of the user's is loaded only if the command line
    has `named` it too. Otherwise the result is None.
    """
    name = config.reward_function
    if not config.is_users:
        return _BuiltInReward(name)
    return _UsersReward(name) if named == name else None


def total_rewards(reward: Reward, batch: TextBatch, ids: tf.Tensor) -> list[float]:
    """Returns the reward of each example's one summary, given their ids [B, T]."""
    totals = reward.compute_rewards(batch, ids.numpy()[:, None]).sum((1, 2), float)
    return list(totals[: batch.size].tolist())


class _BuiltInReward:
    """Rewards each word with the rise in the summary's score."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._scores = compiled(SCORES[name])

    def compute_rewards(self, batch: TextBatch, words: NDArray[Any]) -> NDArray[Any]:
        match_ids = batch.tokenizer.match_ids
        reference = np.repeat(match_ids(batch.tensors.target), words.shape[1], 0)
        scores = self._scores(reference, match_ids(words.reshape(len(reference), -1))).numpy()
        return np.asarray(np.diff(scores.reshape(words.shape), prepend=0))


class _UsersReward:
    """Gives a summary's last word what `function(articles, summaries, references)` returns."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._function = _imported(name)

    def compute_rewards(self, batch: TextBatch, words: NDArray[Any]) -> NDArray[Any]:
        texts = [batch.detokenize(tf.constant(words[:, n])) for n in range(words.shape[1])]
        pairs = map(batch.corpus.pair, batch.rows[: batch.size])
        examples = [
            (article, summaries[row].text, reference)
            for row, (article, reference) in enumerate(pairs)
            for summaries in texts
        ]
        totals = np.zeros(words.shape[:2])
        with interruptible(f"the reward {self.name}"):
            totals[: batch.size] = self._checked(examples).reshape(batch.size, -1)
        last = np.maximum((words != PAD).sum(2, keepdims=True) - 1, 0)
        return np.where(np.arange(words.shape[2]) == last, totals[..., None], 0.0)

    def _checked(self, examples: list[tuple[str, str, str]]) -> NDArray[np.float64]:
        try:
            rewards = self._call(examples)
        except Exception as error:
            for example in examples:  # Find one that fails alone.
                try:
                    self._call([example])
                except Exception as own:
                    raise self._failure(f"raised {own!r}", example) from own
            raise self._failure(f"raised {error!r} on a batch that starts", examples[0]) from error
        if rewards.shape != (len(examples),):
            raise InputError(
                f"The reward {self.name} must return one number per summary, but gave the shape"
                f" {list(rewards.shape)} for {len(examples)}."
            )
        if len(bad := np.flatnonzero(~np.isfinite(rewards))):
            raise self._failure(f"gave {rewards[bad[0]]}", examples[bad[0]])
        return rewards

    def _call(self, examples: list[tuple[str, str, str]]) -> NDArray[np.float64]:
        return np.asarray(self._function(*map(list, zip(*examples, strict=True))), float)

    def _failure(self, what: str, example: tuple[str, str, str]) -> Error:
        labelled = zip(("article", "summary", "reference"), example, strict=True)
        shown = "".join(f"\n  {label}: {text[:_SHOWN_CHARACTERS]!r}" for label, text in labelled)
        return Error(f"The reward {self.name} {what} with{shown}\nFix it, and start again.")


def _imported(name: str) -> Callable[..., Any]:
    module, _, attribute = name.partition(":")
    try:
        function: Callable[..., Any] = operator.attrgetter(attribute)(users_module(module))
    except Exception as error:
        raise InputError(
            f"--reward_function={name} cannot be loaded: {error!r}. The module must be in the"
            " current folder, or on PYTHONPATH."
        ) from error
    if not callable(function):
        raise InputError(f"--reward_function={name} is not a function.")
    return function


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
