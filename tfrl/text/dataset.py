"""Datasets: reading the one that `--data_path` names, and preparing one from files or from rows.

A *prepared* dataset is a folder with a JSON Lines file for each split, the vocabulary, the
orthography, the tokenized training split, and the manifest `dataset.json`. `Dataset` also reads a
corpus that is not prepared, and then tokenizes it at each start.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tfrl.errors import InputError
from tfrl.files.documents import Damaged, Format
from tfrl.files.guards import check_links, check_output, locked
from tfrl.files.reading import FileOptions, expand_glob, format_paths
from tfrl.files.tables import Row, to_json_lines
from tfrl.files.writing import remove_leftovers, write_text
from tfrl.text import tokenizer
from tfrl.text.columns import Required
from tfrl.text.config import CorpusOptions, PrepareConfig
from tfrl.text.detokenizer import Orthography
from tfrl.text.examples import (
    IN_MEMORY,
    Example,
    Pairs,
    from_rows,
    pairs_or_prompts,
    rows_in_memory,
    usable_pairs,
)
from tfrl.text.metrics import best_lead
from tfrl.text.sources import (
    MAX_LISTED,
    Source,
    file_source,
    files_read,
    find_sources,
    is_dataset,
    read_pairs,
)
from tfrl.text.splits import SPLITS, hold_out, text_key
from tfrl.text.tokenized import Integers, TokenizedCorpus
from tfrl.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

_MANIFEST, _VOCAB, _ORTHOGRAPHY, _TOKENS = "dataset.json", "vocab", "orthography.json", "tokens"
_WITH_COLUMNS = Required(other_columns=True)
Splits = dict[str, list[Example]]


class _Manifest(msgspec.Struct):
    """The content of `dataset.json`."""

    complete: bool  # It is false while the folder is being written.
    tokenizer: int = 0  # The version of the tokenizer that made `tokens/`.
    pretokenized: bool = False
    train_stamp: tuple[int, ...] = ()  # While size and time are unchanged, no digest is needed.
    train_sha256: str = ""
    valid_sha256: str = ""
    test_sha256: str = ""
    prompt_splits: tuple[str, ...] = ()  # The splits that have no references.


_FORMAT = Format("tfrl dataset", 1, _Manifest)


class Dataset:
    """The splits of a prepared dataset folder, of a folder of split files, or of a glob.

    Attributes:
        path: The `data_path` that was given.
        pretokenized: Whether the text came split into tokens, as in the originals' `.bin` files.
    """

    def __init__(self, data_path: str, options: CorpusOptions) -> None:
        if not data_path:
            raise InputError("Give --data_path: a folder made by `tfrl prepare`, or a glob.")
        self.path = Path(data_path)
        self._read_splits: set[str] = set()
        self._manifest = _FORMAT.read(self.path / _MANIFEST) if is_dataset(self.path) else None
        if self._manifest:
            if not self._manifest.complete:
                raise InputError(f"{data_path}: half written. Run `tfrl prepare` again.")
            self._options = CorpusOptions(FileOptions(encoding="utf-8"))
            self._options = self._options.overridden({"prompts_only": options.prompts_only})
            sources = (file_source(_split_file(self.path, split), split) for split in SPLITS)
            self._sources = [s for s in sources if s.path.exists() and s.path.stat().st_size]
            self.pretokenized = self._manifest.pretokenized
        else:
            self._options = options
            self._sources = find_sources(data_path, options=options)
            self.pretokenized = all(source.is_tokenized for source in self._sources)

    def has(self, split: str) -> bool:
        """Tells whether some file is named as this split."""
        return any(source.split == split for source in self._sources)

    def name_of(self, split: str) -> str:
        """Returns the split that the files are named as, of those that `examples(split)` reads."""
        return split if self.has(split) else self._sources[0].split or split

    def examples(self, split: str) -> list[Example]:
        """Returns a split's usable examples. A file or a glob of one split stands for any split.

        The training split lacks the articles that the other splits' files have, as after `prepare`.
        """
        return self._read(split)[0]

    def _read(self, split: str) -> tuple[list[Example], list[Example]]:
        """Returns a split's examples, and those that are dropped because they are held out."""
        if self.has(split):
            sources = [source for source in self._sources if source.split == split]
        elif not self.path.is_dir() and len({source.split for source in self._sources}) == 1:
            sources = self._sources
        else:
            raise InputError(
                f"{self.path}: no {split} split. Add a file with `{split}` in its name, or let"
                " `tfrl prepare` make the splits."
            )
        if self._manifest:
            options = self._options
            if options.prompts_only or split in self._manifest.prompt_splits:
                options = options.overridden({"prompts_only": True, "article_field": "article"})
            return read_pairs(sources, options, _WITH_COLUMNS, options.prompts_only).examples, []
        pairs = read_pairs(sources, self._options, _WITH_COLUMNS)
        is_first_read = split not in self._read_splits
        self._read_splits.add(split)
        if is_first_read and files_read(sources) != [self.path]:
            _log.info("Read the %s split from %s.", self.name_of(split), _format_files(sources))
        others = [source for source in self._sources if source.split != split]
        if split != "train" or not self.has("train") or not others:
            return pairs.examples, []
        held_out = (x for s in others for x in s.read(self._options, Required(abstracts=False)))
        kept = _drop_held_out(pairs, held_out, str(self.path)).examples
        articles = {example.article for example in kept}
        return kept, [example for example in pairs.examples if example.article not in articles]

    @functools.cached_property
    def training_tokens(self) -> TokenizedCorpus:
        """The tokenized training split."""
        tokens, count = self._tokens_with_dropped
        return tokens.first(count)

    @functools.cached_property
    def _tokens_with_dropped(self) -> tuple[TokenizedCorpus, int]:
        """The training split followed by the rows dropped from it, and the size of the split."""
        if self._manifest and self.has("train") and not self._options.prompts_only:
            cause = f"{self.path} has changed since `tfrl prepare`."
            try:
                if _tokens_are_current(self.path, self._manifest):
                    tokens = TokenizedCorpus.read(self.path / _TOKENS)
                    return tokens, len(tokens)
            except Damaged as error:
                cause = str(error)
            _log.warning("%s The training split is tokenized again.", cause)
        kept, dropped = self._read("train")
        return TokenizedCorpus.from_examples(kept + dropped, self.pretokenized), len(kept)

    @property
    def has_vocabulary(self) -> bool:
        """Whether `vocabulary` is available. Pretokenized text must bring a `vocab` file."""
        return (self.path / _VOCAB).is_file() or not self.pretokenized

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """The folder's `vocab` file, or else the words of the training files."""
        if (self.path / _VOCAB).is_file():
            return Vocabulary.read(self.path / _VOCAB, self._options.files.encoding)
        if self.pretokenized:
            raise InputError(f"{self.path}: .bin files need their vocabulary. Give --vocab_path.")
        # Dropped rows count, so that a change to the held-out files does not stop a run resuming.
        return self._tokens_with_dropped[0].vocabulary()

    def orthography(self, vocabulary: Vocabulary) -> Orthography:
        """Returns the stored orthography, or learns one for `vocabulary` if none is stored."""
        if self._manifest:
            return Orthography.read(self.path / _ORTHOGRAPHY)
        return Orthography.learn(self.training_tokens, vocabulary)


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
    _check_writable(folder)
    sources = find_sources(pattern, config.abstract_file, config.url_lists, config.reading)
    _check_inputs_survive(folder, expand_glob(pattern), [f for s in sources for f in s.files])
    grouped = _group_by_split(sources, pattern)
    required = _WITH_COLUMNS._replace(group_field=config.group_field)
    pairs = {"train": read_pairs(grouped["train"], config.reading, required)}
    is_prompts = pairs["train"].examples[0].is_prompt
    for split in list(grouped)[1:]:
        pairs[split] = read_pairs(grouped[split], config.reading, required, is_prompts)
    if held_out := [x for split in pairs if split != "train" for x in pairs[split].examples]:
        pairs["train"] = _drop_held_out(pairs["train"], held_out, pattern)
    skipped = sum((each.skipped for each in pairs.values()), collections.Counter[str]())
    splits = _with_missing_splits({split: pairs[split].examples for split in pairs}, config)

    tokens = TokenizedCorpus.from_examples(splits["train"], all(s.is_tokenized for s in sources))
    vocabulary = tokens.vocabulary()
    known_tokens = sum(vocabulary.truncate(limits.words).counts.values())
    _write_dataset(folder, splits, tokens, vocabulary)
    lead_scores: dict[str, Any] = {}
    if not (scored := splits["valid"] or splits["train"])[0].is_prompt:
        lead, scores = best_lead(scored)
        lead_scores = scores | {"rule": str(lead)}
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
        other_columns=sorted({name for x in splits["train"] for name in x.columns}),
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
    examples = pairs_or_prompts(lambda x: from_rows(IN_MEMORY, listed, x, _WITH_COLUMNS), options)
    pairs = usable_pairs(examples, str(IN_MEMORY))
    splits = _with_missing_splits({"train": pairs.examples}, PrepareConfig())
    tokens = TokenizedCorpus.from_examples(splits["train"])
    _write_dataset(folder, splits, tokens, tokens.vocabulary())


def _group_by_split(sources: list[Source], pattern: str) -> dict[str, list[Source]]:
    """Groups sources by split. Files of only one split, even `test`, are a corpus to divide."""
    grouped = {split: [source for source in sources if source.split == split] for split in SPLITS}
    if len({source.split for source in sources}) == 1:
        return {"train": sources}
    if not grouped["train"]:
        raise InputError(
            f"{pattern}: {_format_files(sources)} are validation and test data, and there is no"
            " training file. Add one with `train` in its name, or give one file to divide."
        )
    if unmarked := [source for source in sources if not source.split]:
        raise InputError(
            f"{_format_files(unmarked)}: the name gives no split, and the other files are stories"
            " that URL lists assign to splits. Move it away, or put `train`, `valid` or `test` in"
            " its name."
        )
    return {split: group for split, group in grouped.items() if group}


def _drop_held_out(training: Pairs, held_out: Iterable[Example], origin: str) -> Pairs:
    """Drops and counts the training examples whose article is also in a held-out split."""
    held_keys = {text_key(example.article) for example in held_out}
    kept = [example for example in training.examples if text_key(example.article) not in held_keys]
    if not kept:
        raise InputError(
            f"{origin}: every training article is also in the valid or test split. Give each split"
            " its own rows, or give `tfrl prepare` one file to divide."
        )
    if dropped := len(training.examples) - len(kept):
        _log.warning("%s: dropped %d training rows that are also held out.", origin, dropped)
    return Pairs(kept, training.skipped + collections.Counter({"a held-out article": dropped}))


def _with_missing_splits(splits: Splits, config: PrepareConfig) -> Splits:
    """Returns all three splits, by holding those that are missing out of the training split."""
    fractions = {"valid": config.valid_fraction, "test": config.test_fraction}
    if missing := {split: share for split, share in fractions.items() if split not in splits}:
        splits = splits | hold_out(splits["train"], missing, config.seed)
    for split, share in missing.items():
        if share and not splits[split]:
            _log.warning("Too few distinct articles or groups for a %s split.", split)
    return splits


def _check_writable(folder: Path) -> None:
    """Refuses a folder in which a dataset would replace files that are not a dataset's."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --output_dir.")
    if is_dataset(folder):
        with contextlib.suppress(Damaged):  # Unlike a newer tfrl's, a damaged one is replaced.
            _FORMAT.read(folder / _MANIFEST)
        check_links(folder)
    elif existing := [path for path in _dataset_paths(folder) if path.exists()]:
        raise InputError(f"{existing[0]} would be overwritten. Choose another --output_dir.")


def _check_inputs_survive(folder: Path, matches: Sequence[Path], read: Sequence[Path]) -> None:
    """Refuses to write a dataset over a file that it is made from.

    `matches` is what --input matches, and `read` the files that are read. A dataset's own split
    files are not read, but one that the user has edited or replaced is an input all the same.
    """
    for path in filter(Path.is_file, _dataset_paths(folder)):
        check_output(path, read, "--output_dir")
    if not is_dataset(folder):
        return
    with contextlib.suppress(Damaged):
        manifest = _FORMAT.read(folder / _MANIFEST)
        for split in SPLITS:
            path, digest = _split_file(folder, split), getattr(manifest, f"{split}_sha256")
            is_input = any(path.resolve().is_relative_to(match.resolve()) for match in matches)
            if is_input and digest and path.is_file() and digest != _sha256(path):
                raise InputError(
                    f"{path} has changed since `tfrl prepare` wrote it, and would be overwritten."
                    " Move it, or choose another --output_dir."
                )


def _write_dataset(
    folder: Path, splits: Splits, tokens: TokenizedCorpus, vocabulary: Vocabulary
) -> None:
    """Writes a dataset, whose training split is `tokens`. It counts as incomplete until the end."""
    _check_writable(folder)
    with locked(folder, "`tfrl prepare`", "--output_dir"):
        remove_leftovers(folder / _TOKENS)
        _FORMAT.write(folder / _MANIFEST, _Manifest(complete=False))
        for split in SPLITS:
            write_text(_split_file(folder, split), to_json_lines(map(_to_row, splits[split])))
        vocabulary.write(folder / _VOCAB)
        Orthography.learn(tokens, vocabulary).write(folder / _ORTHOGRAPHY)
        tokens.write(folder / _TOKENS)
        stamp = _stamp(_split_file(folder, "train"))
        digests: dict[str, Any] = {
            f"{split}_sha256": _sha256(_split_file(folder, split)) for split in SPLITS
        }
        manifest = _Manifest(True, tokenizer.VERSION, tokens.pretokenized, stamp, **digests)
        manifest.prompt_splits = tuple(s for s in SPLITS if splits[s] and splits[s][0].is_prompt)
        _FORMAT.write(folder / _MANIFEST, manifest)


def _tokens_are_current(folder: Path, manifest: _Manifest) -> bool:
    """Tells whether this tokenizer made `tokens/`, and from the training file as it is now."""
    if manifest.tokenizer != tokenizer.VERSION or not (folder / _TOKENS).is_dir():
        return False
    file = _split_file(folder, "train")
    return manifest.train_stamp == _stamp(file) or manifest.train_sha256 == _sha256(file)


def _dataset_paths(folder: Path) -> list[Path]:
    others = [folder / name for name in (_MANIFEST, _VOCAB, _ORTHOGRAPHY, _TOKENS)]
    return [*(_split_file(folder, split) for split in SPLITS), *others]


def _split_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.jsonl"


def _to_row(example: Example) -> Row:
    row: Row = {"id": example.id, "article": example.article}
    if not example.is_prompt:
        row["abstract"] = example.abstract
    if example.references:
        row["references"] = example.references
    return row | example.columns


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _format_files(sources: Iterable[Source]) -> str:
    return format_paths(files_read(sources), MAX_LISTED)


def _percentiles(lengths: Integers) -> dict[str, int]:
    return {f"p{p}": round(float(np.percentile(lengths, p))) for p in (5, 50, 95)}
