"""A trained model, from articles to summaries.

Summaries of users' articles, a batch at a time, for a job that can stop and resume.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tensorflow as tf

from tfrl.errors import InputError
from tfrl.files.appending import is_unfinished
from tfrl.files.guards import check_output, may_be_moved_data, namesakes
from tfrl.files.reading import expand_glob
from tfrl.summarizer.config import DecodingConfig, Lengths
from tfrl.summarizer.data import EVAL_BATCH_SIZE, DataLoader, Summary
from tfrl.summarizer.decoding import BeamResult, beam_search
from tfrl.summarizer.networks import WEIGHTS
from tfrl.summarizer.rewards import Reward, total_rewards
from tfrl.summarizer.run import SummarizerRun, config_of
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.text.examples import Example
from tfrl.text.sources import is_dataset
from tfrl.text.splits import SPLITS
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.distribute import compiled
from tfrl.training.metrics import progress_bar

_log = logging.getLogger(__name__)

_ALIKE = 4  # Distinct articles per distinct summary, beyond which the model seems not to read.
Search = Callable[[Batch], BeamResult]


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
        self._run = SummarizerRun(path)
        model = self._run.load_model(self._run.choose(prefer_best).checkpoint)
        config = self._run.config_with(overrides).decoding
        self.lengths, self._search = config.lengths, compile_beam_search(model, config)
        if is_reused:
            self._search = _padded(self._search, config.lengths.max_enc_steps)

    def __call__(self, examples: Sequence[Example], pretokenized: bool = False) -> Decoded:
        tokens = TokenizedCorpus.from_examples(examples, pretokenized)
        decoded = summarize(self._search, DataLoader(self._run.tokenizer, tokens, self.lengths))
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


def compile_beam_search(model: Seq2Seq, config: DecodingConfig) -> Search:
    return compiled(lambda batch: beam_search(model, model.encode(batch), config))


def _padded(search: Search, width: int) -> Search:
    def run(batch: Batch) -> BeamResult:
        rows, length = batch.source.shape
        padding = [0, 0 if rows == 1 else EVAL_BATCH_SIZE - rows], [0, width - length]
        source = tf.pad(batch.source, padding, constant_values=PAD)
        found = search(Batch(source, source[:, :0], tf.pad(batch.spellings, [*padding, [0, 0]])))
        return BeamResult(found.words[:rows], found.score[:rows])

    return run


def summarize(search: Search, texts: DataLoader) -> Decoded:
    whole = Decoded([], [], [], [], [])
    for page in decode_batches(search, texts):
        whole.summaries.extend(page.summaries)
        whole.scores.extend(page.scores)
        whole.truncated_articles.extend(page.truncated_articles)
        whole.truncated_summaries.extend(page.truncated_summaries)
    return whole


def decode_batches(
    search: Search, texts: DataLoader, reward: Reward | None = None, done: int = 0
) -> Iterator[Decoded]:
    """Without the first `done` articles, which are whole pages."""
    with progress_bar("decode", len(texts), "article", done) as bar:
        for page in texts.in_order(done):
            words, score = search(page.tensors)
            scores = np.where(page.has_text, score[: page.size], 0).tolist()
            rewards = total_rewards(reward, page, words) if reward else []
            is_unfinished = page.has_text & (words.numpy()[: page.size, -1] != PAD)
            truncated = page.is_truncated.tolist(), is_unfinished.tolist()
            yield Decoded(page.detokenize(words), scores, rewards, *truncated)
            bar.update(page.size)


_RUN_ENTRIES = ("config.txt", "metrics.jsonl", "train", "eval", "dqn", "decode", "decode_*")


class SummaryResult(msgspec.Struct):
    """What is made of one article."""

    summary: str
    score: float  # Log-probability per token, or 0 for an empty article.
    is_article_truncated: bool
    is_summary_truncated: bool


class SummaryStream:
    """A run's model with the articles that it is to summarize."""

    def __init__(
        self,
        run: SummarizerRun,
        checkpoint: Checkpoint,
        overrides: Mapping[str, Any],
        examples: Sequence[Example],
        pretokenized: bool,
    ) -> None:
        self._run, self._examples, self._pretokenized = run, examples, pretokenized
        self._checkpoint = checkpoint
        self.config = run.config_with(overrides).decoding

    def task(self) -> str:
        """Return a digest of everything that decides the summaries."""
        model = config_of(self._checkpoint).model
        settings = model.flat(), self.config.flat(), self._pretokenized, EVAL_BATCH_SIZE
        digest = hashlib.sha256(json.dumps(settings).encode())
        for name in ("vocab", "orthography.json"):
            digest.update((self._run.path / name).read_bytes())
        for name, array in sorted(self._checkpoint.arrays.items()):
            if name.startswith(WEIGHTS):
                digest.update(array.tobytes())
        for example in self._examples:
            digest.update(json.dumps(example.article).encode())
        return digest.hexdigest()

    def batches(self, done: int = 0) -> Iterator[list[SummaryResult]]:
        """Yield the results in order, after the `done` articles that earlier batches held.

        The batches and their padding do not depend on `done`, so neither do the results.
        """
        search = compile_beam_search(self._run.load_model(self._checkpoint), self.config)
        tokens = TokenizedCorpus.from_examples(self._examples, self._pretokenized)
        for page in decode_batches(
            search, DataLoader(self._run.tokenizer, tokens, self.config.lengths), done=done
        ):
            texts = [summary.text for summary in page.summaries]
            columns = texts, page.scores, page.truncated_articles, page.truncated_summaries
            yield [SummaryResult(*row) for row in zip(*columns, strict=True)]


def check_run_output(output: Path, run: SummarizerRun) -> None:
    """Refuse an output that would replace the run's own files, its data or a prepared dataset's.

    Other tables and text files in the run's folder are the user's, such as an earlier output. Data
    that is no longer where the run stored it is recognised by its name, its folder's or a split's.
    """
    paths = [path for pattern in _RUN_ENTRIES for path in run.path.glob(pattern)]
    if is_dataset(folder := output.resolve().parent):
        paths += [folder / f"{split}.jsonl" for split in SPLITS]
    target, gone = run.config.objective.transfer.target.partial_data_path, []
    for pattern in filter(None, (run.data_path, target, run.provenance.eval_data_path)):
        try:
            paths += expand_glob(pattern)
        except InputError:
            gone.append(pattern)  # A run can summarize without its data.
    check_output(output, paths)
    if output.is_file() and not is_unfinished(output):
        for pattern in gone:
            if namesakes(pattern, output) or output.stem.lower() in SPLITS:
                raise may_be_moved_data(output, pattern)
