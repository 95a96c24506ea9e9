"""A trained model, from articles to summaries."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfrl.nn.parallel import compiled
from tfrl.run.progress import StepTimer, progress_bar
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.model import PointerGenerator
from tfrl.summarizer.pages import PAGE_SIZE, Page, Summary, Texts
from tfrl.summarizer.rewards import Reward
from tfrl.summarizer.search import Found, beam_search

Search = Callable[[tf.Tensor], Found]  # From articles [B, S].


class Decoded(NamedTuple):
    summaries: list[Summary]
    rewards: list[float]  # If a reward was given.
    seconds_per_article: float


def plain_search(model: PointerGenerator, config: DecodingConfig) -> Search:
    return compiled(lambda source: beam_search(model, model.encode(source), config))


def summarize(search: Search, texts: Texts, reward: Reward | None = None) -> Decoded:
    summaries: list[Summary] = []
    rewards: list[float] = []
    timer = StepTimer()
    with progress_bar("decode", len(texts), "article") as bar:
        for page in texts.in_order():
            words = search(page.batch.source).words
            summaries += page.written(words)
            rewards += rewards_of(reward, page, words) if reward else []
            timer.lap()
            bar.update(page.real)
    return Decoded(summaries, rewards, timer.median() / min(PAGE_SIZE, len(texts)))


def rewards_of(reward: Reward, page: Page, words: tf.Tensor) -> list[float]:
    """words: [B, T] -> each real row's total."""
    return list(reward.paid(page, words.numpy()[:, None]).sum((1, 2), float)[: page.real].tolist())
