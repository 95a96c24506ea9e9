"""A trained model, from articles to summaries."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.nn.parallel import compiled
from tfrl.run.progress import progress_bar
from tfrl.summarizer.config import DecodingConfig, Lengths
from tfrl.summarizer.decoding.search import Found, beam_search
from tfrl.summarizer.model.pointer_generator import PointerGenerator
from tfrl.summarizer.pages import PAGE_SIZE, Page, Summary, Texts
from tfrl.summarizer.rewards.paying import Reward
from tfrl.summarizer.runs import Run
from tfrl.text.encoder import Batch
from tfrl.text.examples import Example
from tfrl.text.special import PAD
from tfrl.text.tokenized import Tokenized

_log = logging.getLogger(__name__)

_ALIKE = 4  # Distinct articles per distinct summary, beyond which the model seems not to read.
Search = Callable[[Batch], Found]


class Decoded(NamedTuple):
    summaries: list[Summary]
    scores: list[float]  # Log-probability per token, or 0 for an empty article.
    rewards: list[float]  # If a reward was given.
    truncated_articles: list[bool]  # Whether each has more than `max_enc_steps` tokens.
    truncated_summaries: list[bool]  # Whether each reached `max_dec_steps` without ending.


class Summarizer:
    """A run's model, for users' articles."""

    def __init__(
        self, path: Path, prefer_best: bool, overrides: Mapping[str, Any], is_reused: bool = False
    ) -> None:
        """One that `is_reused` pads to a few shapes, so that later calls need not compile."""
        self._run = Run(path)
        model = self._run.load_model(self._run.choose(prefer_best).checkpoint)
        config = self._run.config_with(overrides).decoding
        self.lengths, self._search = config.lengths, plain_search(model, config)
        if is_reused:
            self._search = _padded(self._search, config.lengths.max_enc_steps)

    def __call__(self, examples: Sequence[Example], pretokenized: bool = False) -> Decoded:
        tokens = Tokenized.from_examples(examples, pretokenized)
        decoded = summarize(self._search, Texts(self._run, tokens, self.lengths))
        warn_if_alike(examples, [summary.text for summary in decoded.summaries])
        return decoded


def warn_if_alike(examples: Sequence[Example], summaries: Sequence[str]) -> None:
    articles = len({example.article for example in examples} - {""})
    if 0 < _ALIKE * (distinct := len(set(summaries) - {""})) < articles:
        _log.warning(
            "The summaries are nearly all alike: %d distinct ones for %d articles. Check the"
            " column that is read, or train for longer on text like this.",
            distinct,
            articles,
        )


def truncation_notice(articles: int, summaries: int, total: int, lengths: Lengths) -> str:
    """Say how many of `total` articles and summaries were truncated, or nothing if none were."""
    notices = []
    if articles:
        notices.append(
            f"{articles:,} of {total:,} articles were truncated to their first"
            f" {lengths.max_enc_steps} tokens (max_enc_steps)."
        )
    if summaries:
        notices.append(
            f"{summaries:,} of {total:,} summaries were truncated at {lengths.max_dec_steps}"
            " tokens (max_dec_steps)."
        )
    return " ".join(notices)


def plain_search(model: PointerGenerator, config: DecodingConfig) -> Search:
    return compiled(lambda batch: beam_search(model, model.encode(batch), config))


def _padded(search: Search, width: int) -> Search:
    def run(batch: Batch) -> Found:
        rows, length = batch.source.shape
        padding = [0, 0 if rows == 1 else PAGE_SIZE - rows], [0, width - length]
        source = tf.pad(batch.source, padding, constant_values=PAD)
        found = search(Batch(source, source[:, :0], tf.pad(batch.spellings, [*padding, [0, 0]])))
        return Found(found.words[:rows], found.score[:rows])

    return run


def summarize(search: Search, texts: Texts) -> Decoded:
    whole = Decoded([], [], [], [], [])
    for page in by_page(search, texts):
        whole.summaries.extend(page.summaries)
        whole.scores.extend(page.scores)
        whole.truncated_articles.extend(page.truncated_articles)
        whole.truncated_summaries.extend(page.truncated_summaries)
    return whole


def by_page(
    search: Search, texts: Texts, reward: Reward | None = None, done: int = 0
) -> Iterator[Decoded]:
    """Without the first `done` articles, which are whole pages."""
    with progress_bar("decode", len(texts), "article", done) as bar:
        for page in texts.in_order(done):
            words, score = search(page.batch)
            scores = np.where(page.has_text, score[: page.real], 0).tolist()
            rewards = rewards_of(reward, page, words) if reward else []
            is_unfinished = page.has_text & (words.numpy()[: page.real, -1] != PAD)
            truncated = page.is_truncated.tolist(), is_unfinished.tolist()
            yield Decoded(page.written(words), scores, rewards, *truncated)
            bar.update(page.real)


def rewards_of(reward: Reward, page: Page, words: tf.Tensor) -> list[float]:
    """words: [B, T] -> each real row's total."""
    return list(reward.paid(page, words.numpy()[:, None]).sum((1, 2), float)[: page.real].tolist())
