"""What a summary is paid: a built-in overlap with the reference, or the user's own function."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.errors import Error, InputError
from tfrl.nn.parallel import compiled
from tfrl.run.imports import users_module
from tfrl.run.signals import interruptible
from tfrl.summarizer.objectives.config import RewardConfig
from tfrl.summarizer.pages import Page
from tfrl.summarizer.rewards import overlap
from tfrl.text.special import PAD

_SHOWN_CHARACTERS = 300


class Reward(Protocol):
    name: str

    def paid(self, page: Page, words: NDArray[Any]) -> NDArray[Any]:
        """words: N summaries of each article, [B, N, T] -> what each word is paid, [B, N, T]."""


def allowed_reward(config: RewardConfig, given: Mapping[str, Any]) -> Reward | None:
    """None for a user's function that only a run folder names: a folder must not run code."""
    if not config.is_users:
        return _Overlap(config.reward_function)
    is_given = given.get("reward_function") == config.reward_function
    return _UsersReward(config.reward_function) if is_given else None


class _Overlap:
    def __init__(self, name: str) -> None:
        self.name = name
        self._scores = compiled(overlap.SCORES[name])

    def paid(self, page: Page, words: NDArray[Any]) -> NDArray[Any]:
        reference = np.repeat(page.batch.target, words.shape[1], 0)
        scores = self._scores(reference, words.reshape(len(reference), -1)).numpy()
        return np.asarray(np.diff(scores.reshape(words.shape), prepend=0))


class _UsersReward:
    """`function(articles, summaries, references)` gives a number for each summary."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._function = _imported(name)

    def paid(self, page: Page, words: NDArray[Any]) -> NDArray[Any]:
        written = [page.written(tf.constant(words[:, n])) for n in range(words.shape[1])]
        pairs = map(page.texts.tokens.pair, page.rows[: page.real])
        examples = [
            (article, summaries[row].text, reference)
            for row, (article, reference) in enumerate(pairs)
            for summaries in written
        ]
        totals = np.zeros(words.shape[:2])
        with interruptible(f"the reward {self.name}"):
            totals[: page.real] = self._checked(examples).reshape(page.real, -1)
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
