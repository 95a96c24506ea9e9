"""Writing sentences, a word at a time."""

import numpy as np
from numpy.typing import NDArray

from tfrl.applications.language_model.config import Sampling
from tfrl.applications.language_model.model import LanguageModel
from tfrl.text.vocabulary import PAD, START, STOP, UNK


def continuations(
    model: LanguageModel, prompt: list[int], config: Sampling, longest: int, seed: int
) -> list[list[int]]:
    """The words after `prompt`, until STOP or a sentence of `longest`."""
    random, states = np.random.default_rng(seed), model.start(config.samples)
    for word in (START, *prompt):
        logits, states = model.step(np.full(config.samples, word), states)
    written, is_open = np.zeros((config.samples, 0), int), np.ones(config.samples, bool)
    while is_open.any() and len(prompt) + written.shape[1] < longest:
        words = choose(logits.numpy(), config, random)
        is_open &= words != STOP
        written = np.column_stack([written, np.where(is_open, words, PAD)])
        logits, states = model.step(words, states)
    return [row[row != PAD].tolist() for row in written]


def choose(
    logits: NDArray[np.float32], config: Sampling, random: np.random.Generator
) -> NDArray[np.int64]:
    """[B, V] -> [B], never a special word but STOP."""
    scores = logits.astype(float)
    scores[:, [UNK, PAD, START]] = -np.inf
    if 0 < config.top_k < scores.shape[1]:
        np.put_along_axis(scores, np.argsort(-scores)[:, config.top_k :], -np.inf, 1)
    return np.asarray(np.argmax(scores + config.temperature * random.gumbel(size=scores.shape), 1))
