"""Prepares a dataset from files or from rows: reads, splits, tokenizes and describes a corpus.

The texts and their tokens stay in scratch files throughout, so a corpus may be larger than memory.
"""

import array
import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, overload

import msgspec
import numpy as np

from tfrl.errors import InputError
from tfrl.files.reading import expand_glob
from tfrl.text.config import CorpusOptions, PrepareConfig
from tfrl.text.dataset import (
    WITH_COLUMNS,
    check_inputs_survive,
    check_writable,
    format_files,
    write_dataset,
)
from tfrl.text.examples import (
    IN_MEMORY,
    Example,
    from_rows,
    pairs_or_prompts,
    rows_in_memory,
    usable_pairs,
)
from tfrl.text.holdout import hold_out, rows_not_held_out
from tfrl.text.metrics import best_lead
from tfrl.text.sources import Source, files_read, find_sources, read_pairs
from tfrl.text.splits import SPLITS
from tfrl.text.tokenized import Integers, TokenizedCorpus

_log = logging.getLogger(__name__)

_READ_AT_ONCE = 100


class ModelLimits(NamedTuple):
    """The lengths and the vocabulary size against which `prepare` describes a corpus."""

    article_tokens: int
    abstract_tokens: int
    words: int


@dataclasses.dataclass(frozen=True)
class DatasetStats:
    """What `prepare` read and wrote. The fields are the keys of the command's JSON output.

    Lengths and shares describe the training split, and `lead` describes the validation split.
    """

    examples: int
    skipped: int
    skipped_by_cause: dict[str, int]
    splits: dict[str, int]
    files: dict[str, list[str]]  # By split. A split that is held out of training has none.
    vocabulary: int
    article_tokens: dict[str, int]  # Percentiles of the length.
    abstract_tokens: dict[str, int]
    articles_cut: float  # The share of articles that a model would truncate.
    abstracts_cut: float
    oov_rate: float
    lead: dict[str, Any]  # The Lead baseline's ROUGE scores, and its `rule`. Prompts have none.
    other_columns: list[str]  # The columns that are kept for rewards.


def prepare(pattern: str, folder: Path, config: PrepareConfig, limits: ModelLimits) -> DatasetStats:
    """Writes a dataset folder from the files that `pattern` names, and describes it.

    Splits that the files' names give are kept, and a missing one is held out of the training split.
    """
    check_writable(folder)
    sources = find_sources(pattern, config.abstract_file, config.url_lists, config.reading)
    check_inputs_survive(folder, expand_glob(pattern), [f for s in sources for f in s.files])
    grouped = _group_by_split(sources, pattern)
    with _scratch_files(folder) as scratch_file:
        splits, skipped = _read_splits(grouped, pattern, config, scratch_file)
        pretokenized = all(source.is_tokenized for source in sources)
        tokens = TokenizedCorpus.from_examples(splits["train"], pretokenized, scratch_file())
        vocabulary = tokens.vocabulary()
        write_dataset(folder, splits, tokens, vocabulary)
        lead_scores: dict[str, Any] = {}
        if not (scored := splits["valid"] or splits["train"])[0].is_prompt:
            lead, scores = best_lead(scored)
            lead_scores = scores | {"rule": str(lead)}
        other_columns = {name for x in splits["train"] if x.other_cells for name in x.columns}
    known_tokens = sum(vocabulary.truncate(limits.words).counts.values())
    return DatasetStats(
        examples=sum(map(len, splits.values())),
        skipped=skipped.total(),
        skipped_by_cause=dict(skipped),
        splits={split: len(splits[split]) for split in SPLITS},
        files={split: list(map(str, files_read(grouped.get(split, [])))) for split in SPLITS},
        vocabulary=len(vocabulary),
        article_tokens=_percentiles(tokens.article_lengths),
        abstract_tokens=_percentiles(tokens.abstract_lengths),
        articles_cut=float(np.mean(tokens.article_lengths > limits.article_tokens)),
        abstracts_cut=float(np.mean(tokens.abstract_lengths > limits.abstract_tokens)),
        oov_rate=1 - known_tokens / len(tokens.tokens),
        lead=lead_scores,
        other_columns=sorted(other_columns),
    )


def prepare_rows(rows: Iterable[Any], folder: Path, options: CorpusOptions) -> None:
    """Writes a dataset folder from rows in memory, as `prepare` does by default from one file.

    Args:
        rows: A pandas DataFrame, or an iterable of dicts or of (article, summary) pairs. It is read
            once. None and NaN are missing values.
        folder: The dataset folder, which must not hold other files of a dataset's names.
        options: The columns to read, where they cannot be detected.
    """
    listed = list(rows_in_memory(rows))
    read = functools.partial(from_rows, IN_MEMORY, lambda: listed, required=WITH_COLUMNS)
    examples = list(usable_pairs(pairs_or_prompts(read, options), str(IN_MEMORY)))
    held_out = _missing_splits(examples, ["train"], PrepareConfig())
    splits = {split: [examples[row] for row in held_out[split]] for split in SPLITS}
    tokens = TokenizedCorpus.from_examples(splits["train"])
    write_dataset(folder, splits, tokens, tokens.vocabulary())


def _group_by_split(sources: list[Source], pattern: str) -> dict[str, list[Source]]:
    """Groups sources by split. Files of only one split, even `test`, are a corpus to divide."""
    grouped = {split: [source for source in sources if source.split == split] for split in SPLITS}
    if len({source.split for source in sources}) == 1:
        return {"train": sources}
    if not grouped["train"]:
        raise InputError(
            f"{pattern}: {format_files(sources)} are validation and test data, and there is no"
            " training file. Add one with `train` in its name, or give one file to divide."
        )
    if unmarked := [source for source in sources if not source.split]:
        raise InputError(
            f"{format_files(unmarked)}: the name gives no split, and the other files are stories"
            " that URL lists assign to splits. Move it away, or put `train`, `valid` or `test` in"
            " its name."
        )
    return {split: group for split, group in grouped.items() if group}


def _read_splits(
    grouped: dict[str, list[Source]],
    pattern: str,
    config: PrepareConfig,
    scratch_file: Callable[[], IO[bytes]],
) -> tuple[dict[str, "_ExamplesOnDisk"], collections.Counter[str]]:
    """Returns all three splits, and counts of the rows that were left out, by cause."""
    required = WITH_COLUMNS._replace(group_field=config.group_field)
    splits: dict[str, _ExamplesOnDisk] = {}
    skipped = collections.Counter[str]()
    for split, sources in grouped.items():  # The training split is first.
        may_be_prompts = split == "train" or splits["train"][0].is_prompt
        examples = read_pairs(sources, config.reading, required, may_be_prompts, skipped)
        splits[split] = _ExamplesOnDisk.write(examples, scratch_file())
    training = splits["train"]
    if len(splits) > 1:
        held_out = (example for split in splits if split != "train" for example in splits[split])
        kept = rows_not_held_out(training, held_out, pattern)
        skipped += collections.Counter({"a held-out article": len(training) - len(kept)})
        splits["train"] = training = training.take(kept)
    for split, rows in _missing_splits(training, list(splits), config).items():
        splits[split] = training.take(rows)
    return splits, skipped


def _missing_splits(
    training: Sequence[Example], present: list[str], config: PrepareConfig
) -> dict[str, list[int]]:
    """Divides the training rows among "train" and the splits that are not `present`, if any."""
    fractions = {"valid": config.valid_fraction, "test": config.test_fraction}
    missing = {split: share for split, share in fractions.items() if split not in present}
    splits = hold_out(training, missing, config.seed) if missing else {}
    for split, share in missing.items():
        if share and not splits[split]:
            _log.warning("Too few distinct articles or groups for a %s split.", split)
    return splits


def _percentiles(lengths: Integers) -> dict[str, int]:
    return {f"p{p}": round(float(np.percentile(lengths, p))) for p in (5, 50, 95)}


@contextlib.contextmanager
def _scratch_files(folder: Path) -> Iterator[Callable[[], IO[bytes]]]:
    """Provides a function that opens a nameless file on the disk on which `folder` will be.

    The system's temporary folder would not do, since it is often small, or in memory.
    """
    place = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with contextlib.ExitStack() as stack:
            yield lambda: stack.enter_context(tempfile.TemporaryFile(dir=place))
    except OSError as error:
        error.filename = error.filename or str(folder)
        raise


class _ExamplesOnDisk(Sequence[Example]):
    """Examples in a scratch file. Only the start and the end of each, [N, 2], are in memory."""

    _DECODER = msgspec.msgpack.Decoder(Example)

    def __init__(self, file: IO[bytes], spans: Integers) -> None:
        self._file, self._spans = file, spans

    @classmethod
    def write(cls, examples: Iterable[Example], file: IO[bytes]) -> Self:
        ends = array.array("q", [0])
        for example in examples:
            # An id may hold a file's name, which need not be valid Unicode.
            fields = example.id.encode(errors="replace").decode(), *example[1:]
            ends.append(ends[-1] + file.write(msgspec.msgpack.encode(fields)))
        file.flush()
        return cls(file, np.stack([ends[:-1], ends[1:]], 1))

    def take(self, rows: list[int]) -> Self:
        """Returns the examples at these rows, which share the file."""
        return type(self)(self._file, self._spans[rows])

    def __len__(self) -> int:
        return len(self._spans)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return list(itertools.starmap(self._read, self._spans[index].tolist()))
        return self._read(*self._spans[index].tolist())

    def __iter__(self) -> Iterator[Example]:
        for start in range(0, len(self), _READ_AT_ONCE):
            yield from self[start : start + _READ_AT_ONCE]

    def _read(self, start: int, end: int) -> Example:
        return self._DECODER.decode(os.pread(self._file.fileno(), end - start, start))
