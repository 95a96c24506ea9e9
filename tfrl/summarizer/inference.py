"""Summarizes articles with a trained model, a batch at a time.

`Summarizer` serves `tfrl summarize` and `tfrl.Summarizer`.
"""

import hashlib
import itertools
import json
import logging
import statistics
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import tensorflow as tf

from tfrl.errors import InputError
from tfrl.nn.dropout import Seeds, seeds_of
from tfrl.summarizer import networks
from tfrl.summarizer.chunks import chunks_of
from tfrl.summarizer.config import DecodingConfig, Lengths, OutputConfig, RewardConfig
from tfrl.summarizer.data import EVAL_BATCH_SIZE, DataLoader, TextBatch
from tfrl.summarizer.decoding import BeamResult, beam_search, n_best, sample_outputs
from tfrl.summarizer.encoding import encoding_ahead
from tfrl.summarizer.loading import LoadedModel
from tfrl.summarizer.rewards import Reward, with_stop
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.text.examples import Example
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import by_path
from tfrl.training.compiling import Compiler, compiled, traced
from tfrl.training.metrics import progress_bar

_log = logging.getLogger(__name__)

Search = Callable[[Batch], BeamResult]

# With more distinct articles than this per distinct summary, the model seems to ignore its input.
_MAX_ARTICLES_PER_SUMMARY = 4
_FEW_ARTICLES = 4  # Compiling takes longer than searching this many without XLA.
_PRETRAINED_ROWS, _PRETRAINED_WIDTHS = (1, 4, 8, 16), (128, 256, 512)


class Output(NamedTuple):
    """One of an article's summaries."""

    summary: str
    score: float  # Its log-probability over its length to the power `length_penalty`.
    reward: float | None = None  # None without a reward, or if none applies.


class SummaryResult(msgspec.Struct, omit_defaults=True):
    """One article's first summary. An unfinished output's progress file stores these."""

    summary: str
    score: float  # As `BeamResult.score`, or 0 for an empty article.
    is_article_truncated: bool  # Whether it has more than `max_enc_steps` tokens.
    is_summary_truncated: bool  # Whether it reached `max_dec_steps` tokens without ending.
    listed: list[Output] = []  # All its summaries, if there are several or they have rewards.

    @property
    def outputs(self) -> list[Output]:
        return self.listed or [Output(self.summary, self.score)]


class DecodedBatch(NamedTuple):
    """The summaries of one batch of articles."""

    results: list[SummaryResult]
    lines: list[str]  # The same summaries with a sentence per line, as ROUGE-L needs them.
    rewards: dict[str, list[float]]  # By the metric's name. Empty unless a reward was given.


def compile_beam_search(
    model: Seq2Seq, config: DecodingConfig, compiler: Compiler = compiled
) -> Search:
    """Returns encoding and beam search as one function, which compiles once per batch shape."""
    search = compiler(lambda batch: beam_search(model, model.encode(batch), config))
    return encoding_ahead(model, search)


def compile_search(model: Seq2Seq, config: DecodingConfig, outputs: OutputConfig) -> Search:
    """Returns what `compile_beam_search` does, or a function that gives --num_outputs summaries."""
    if not outputs.in_use():
        return compile_beam_search(model, config)
    if not outputs.samples:
        count = outputs.num_outputs
        search = compiled(lambda batch: n_best(model, model.encode(batch), config, count))
        return encoding_ahead(model, search)

    def sample(batch: Batch, seeds: Seeds) -> BeamResult:
        return sample_outputs(model, model.encode(batch), config, outputs, seeds)

    compiled_sample = encoding_ahead(model, compiled(sample))

    def with_seeds(batch: Batch) -> BeamResult:
        result: BeamResult = compiled_sample(batch, seeds_of_batch(batch, outputs.seed))
        return result

    return with_seeds


def seeds_of_batch(batch: Batch, seed: int) -> Seeds:
    """Returns seeds that depend on the batch's content, so a job that resumes draws the same."""
    return seeds_of((seed, zlib.crc32(batch.source.numpy().tobytes())), 0, 1)


def decode_batches(
    search: Search, loader: DataLoader, reward: Reward | None = None, start: int = 0
) -> Iterator[DecodedBatch]:
    """Yields the summaries of a corpus in order, from the batch that begins at example `start`.

    The batches and their padding do not depend on `start`, so neither do the summaries.
    """
    with progress_bar("decode", len(loader), "article", start) as bar:
        bar.set_postfix_str("Compiling")
        for batch in loader.in_order(start):
            yield decode_batch(search, batch, reward)
            bar.set_postfix_str("", refresh=False)
            bar.update(batch.size)


def decode_batch(search: Search, batch: TextBatch, reward: Reward | None = None) -> DecodedBatch:
    """Summarizes a batch. If the search gives several summaries, any reward ranks them."""
    ids, scores = map(np.asarray, search(batch.tensors))
    if ids.ndim == 2:
        ids, scores = ids[:, None], scores[:, None]
    summaries = batch.detokenize_all(ids)
    rewards = reward.score(batch, with_stop(ids)).by_metric() if reward else {}
    totals = rewards.get("reward", np.full(scores.shape, np.nan))
    decoded = DecodedBatch([], [], {name: [] for name in rewards})
    for row, has_text in enumerate(batch.has_text):
        # The sort is stable and puts NaN last. A beam may find fewer summaries than are asked for.
        order = [n for n in np.argsort(-totals[row], kind="stable") if scores[row, n] > -np.inf]
        outputs = [
            Output(
                summaries[row][n].text,
                float(scores[row, n]) if has_text else 0.0,
                None if np.isnan(totals[row, n]) else float(totals[row, n]),
            )
            for n in order or [0]
        ]
        best = order[0] if order else 0
        is_truncated = bool(batch.is_truncated[row]), bool(has_text and ids[row, best, -1] != PAD)
        listed = outputs if reward or ids.shape[1] > 1 else []
        decoded.results.append(SummaryResult(*outputs[0][:2], *is_truncated, listed))
        decoded.lines.append(summaries[row][best].lines)
        for name, values in rewards.items():
            decoded.rewards[name].append(float(values[row, best]))
    return decoded


def check_can_rank(reward: RewardConfig) -> None:
    """Refuses to choose among summaries by a reward that looks at the reference."""
    if reward.built_in:
        raise InputError(
            f"{reward.built_in[0]} compares a summary with its reference, so it cannot choose among"
            " summaries. Give only rewards of your own as --reward_function."
        )


class Summarizer:
    """A loaded model that summarizes any articles."""

    def __init__(
        self,
        model: LoadedModel,
        outputs: OutputConfig = OutputConfig(),  # noqa: B008
        reward: Reward | None = None,
        fixed_shapes: bool = False,
        by_chunks: bool = False,
    ) -> None:
        """With `fixed_shapes`, any number of calls compile the search only a few times.

        With `by_chunks`, a long article's summary is those of its chunks, one on each line.
        """
        self.config, self._model = model.decoding, model
        self._outputs, self._reward, self._by_chunks = outputs, reward, by_chunks
        if by_chunks and (reward or outputs.num_outputs > 1):
            raise InputError(
                "--by_chunks gives one summary of each article. Leave out --num_outputs and"
                " --reward_function."
            )
        if reward:
            check_can_rank(reward.config)
        self._search = compile_search(model.network, self.config, outputs)
        self._search_few: Search | None = None
        if fixed_shapes or by_chunks:
            is_pretrained = isinstance(model.network, networks.PretrainedModel)
            row_counts = [*(_PRETRAINED_ROWS if is_pretrained else [1]), EVAL_BATCH_SIZE]
            widths = padded_widths(model.network, self.config.lengths.max_enc_steps)
            self._search = with_fixed_shapes(self._search, row_counts, widths)
        elif not outputs.in_use():  # Sampling keeps XLA, so that a seed gives the same samples.
            self._search_few = compile_beam_search(model.network, self.config, traced)

    @property
    def columns(self) -> list[str]:
        """The columns of an output file. It has a row for each of an article's summaries."""
        ranks = ["rank"] if self._outputs.num_outputs > 1 else []
        return ["id", *ranks, "summary", *(["reward"] if self._reward else [])]

    def summarize(
        self, examples: Sequence[Example], pretokenized: bool = False, start: int = 0
    ) -> Iterator[list[SummaryResult]]:
        """Yields each batch's results in order, after the `start` that earlier batches held."""
        if self._by_chunks:
            yield from self._summarize_by_chunks(examples, pretokenized, start)
            return
        if self._reward:
            self._reward.check_data(examples, "The input")
        corpus = self._model.tokenizer.tokenize(examples, pretokenized)
        loader = DataLoader(self._model.tokenizer, corpus, self.config.lengths)
        search = self._search
        if self._search_few and len(examples) <= _FEW_ARTICLES:
            search = self._search_few
        for batch in decode_batches(search, loader, self._reward, start):
            yield batch.results

    def _summarize_by_chunks(
        self, examples: Sequence[Example], pretokenized: bool, start: int
    ) -> Iterator[list[SummaryResult]]:
        tokenizer, lengths = self._model.tokenizer, self.config.lengths
        with progress_bar("decode", len(examples), "article", start) as bar:
            for first in range(start, len(examples), EVAL_BATCH_SIZE):
                articles = [x.article for x in examples[first : first + EVAL_BATCH_SIZE]]
                chunks = chunks_of(articles, tokenizer, lengths.max_enc_steps, pretokenized)
                texts = [Example("", chunk) for chunk in itertools.chain(*chunks)]
                loader = DataLoader(tokenizer, tokenizer.tokenize(texts, pretokenized), lengths)
                batches = (decode_batch(self._search, batch) for batch in loader.in_order())
                yield joined_by_article([x for batch in batches for x in batch.results], chunks)
                bar.update(len(articles))

    def fingerprint(self, examples: Sequence[Example], pretokenized: bool) -> str:
        """Returns a digest of everything that decides these examples' summaries."""
        settings = self._model.settings, self.config.flat(), pretokenized, EVAL_BATCH_SIZE
        digest = hashlib.sha256(json.dumps(settings).encode())
        for option in [*self._outputs.in_use(), *([self._reward.name] if self._reward else [])]:
            digest.update(json.dumps(option).encode())
        digest.update(b"by chunks" * self._by_chunks)
        for file in self._model.tokenizer_files:
            digest.update(file.read_bytes())
        for _, variable in sorted(by_path(self._model.network.variables).items()):
            digest.update(variable.numpy().tobytes())
        for example in examples:
            digest.update(json.dumps(example.article).encode() + example.other_cells.encode())
        return digest.hexdigest()


def joined_by_article(
    results: Sequence[SummaryResult], chunks: Sequence[Sequence[str]]
) -> list[SummaryResult]:
    """Joins the results of chunks into one result for each article.

    `chunks` has each article's chunks, and `results` has one entry for each chunk, in that order.
    A summary that repeats an earlier chunk's is left out. The score is the chunks' mean.
    """
    rest = iter(results)
    return [
        SummaryResult(
            "\n".join(dict.fromkeys(part.summary for part in parts if part.summary)),
            statistics.fmean(part.score for part in parts),
            any(part.is_article_truncated for part in parts),
            any(part.is_summary_truncated for part in parts),
        )
        for parts in (list(itertools.islice(rest, len(each))) for each in chunks)
    ]


def padded_widths(network: Seq2Seq, longest: int) -> list[int]:
    """Returns the widths to pad articles to. Padding costs a pretrained model far more."""
    if not isinstance(network, networks.PretrainedModel):
        return [longest]
    return [*(width for width in _PRETRAINED_WIDTHS if width < longest), longest]


def with_fixed_shapes(search: Search, row_counts: list[int], widths: list[int]) -> Search:
    """Returns a search that pads its batch to the next of these ascending sizes."""

    def padded_search(batch: Batch) -> BeamResult:
        rows, length = batch.source.shape
        count = next(count for count in row_counts if count >= rows)
        width = next(width for width in widths if width >= length)
        return BeamResult(*(x.numpy()[:rows] for x in search(padded(batch, count, width))))

    return padded_search


def padded(batch: Batch, rows: int, width: int) -> Batch:
    """Returns a batch's articles, without their targets, padded to [rows, width]."""
    padding = [[0, rows - batch.source.shape[0]], [0, width - batch.source.shape[1]]]
    source = np.pad(batch.source, padding, constant_values=PAD)
    arrays = source, source[:, :0], np.pad(batch.spellings, [*padding, [0, 0]])
    return Batch(*map(tf.constant, arrays))


def count_truncated(results: Sequence[SummaryResult]) -> dict[str, int]:
    """Returns the numbers of `truncated_articles` and of `truncated_summaries`."""
    return {
        "truncated_articles": sum(result.is_article_truncated for result in results),
        "truncated_summaries": sum(result.is_summary_truncated for result in results),
    }


def truncation_notice(counts: Mapping[str, int], total: int, lengths: Lengths) -> str:
    """Returns sentences that give the `counts` of `count_truncated`, or "" if both are 0."""
    notices = []
    if articles := counts["truncated_articles"]:
        notices.append(
            f"{articles:,} of {total:,} articles were truncated to their first"
            f" {lengths.max_enc_steps} tokens (max_enc_steps)."
        )
    if summaries := counts["truncated_summaries"]:
        notices.append(
            f"{summaries:,} of {total:,} summaries were truncated at {lengths.max_dec_steps}"
            " tokens (max_dec_steps)."
        )
    return " ".join(notices)


def warn_if_alike(examples: Sequence[Example], summaries: Sequence[str]) -> None:
    """Logs a warning if many different articles got the same few summaries."""
    articles = len({example.article for example in examples} - {""})
    distinct = len(set(summaries) - {""})
    if distinct and articles > _MAX_ARTICLES_PER_SUMMARY * distinct:
        _log.warning(
            "The summaries are nearly all alike: %d distinct ones for %d articles. Check the"
            " column that is read, or train for longer on text like this.",
            distinct,
            articles,
        )
