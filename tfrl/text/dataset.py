"""What `--data_path` names: a prepared dataset folder, a folder of splits, or a glob.

From a user's corpus to a dataset folder.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfrl.errors import InputError
from tfrl.files.documents import Damaged, DictFormat
from tfrl.files.guards import check_links, check_output, locked
from tfrl.files.reading import FileOptions, expand_glob, format_paths
from tfrl.files.tables import to_json_lines
from tfrl.files.writing import remove_leftovers, write_text
from tfrl.text import tokenizer
from tfrl.text.config import CorpusOptions, PrepareConfig
from tfrl.text.detokenizer import Orthography
from tfrl.text.examples import Example, Wanted
from tfrl.text.metrics import best_lead
from tfrl.text.sources import (
    Source,
    file_source,
    files_read,
    find_sources,
    is_dataset,
    read_pairs,
    without_held_out,
)
from tfrl.text.splits import SPLITS, hold_out
from tfrl.text.tokenized import Integers, TokenizedCorpus
from tfrl.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

_FORMAT = DictFormat("tfrl dataset", 1, {"complete": bool})
_MANIFEST, _VOCAB, _ORTHOGRAPHY, _TOKENS = "dataset.json", "vocab", "orthography.json", "tokens"
_OWN_FILES = CorpusOptions(FileOptions(encoding="utf-8"))


class Dataset:
    def __init__(self, data_path: str, options: CorpusOptions) -> None:
        if not data_path:
            raise InputError("Give --data_path: a folder made by `tfrl prepare`, or a glob.")
        self.path = Path(data_path)
        self._manifest: dict[str, Any] = {}
        if is_dataset(self.path):
            self._manifest = _FORMAT.read(self.path / _MANIFEST)
            if not self._manifest["complete"]:
                raise InputError(f"{data_path}: half written. Run `tfrl prepare` again.")
            self._options = _OWN_FILES
            own = (file_source(_split_file(self.path, split), split) for split in SPLITS)
            self._sources = [s for s in own if s.path.exists() and s.path.stat().st_size]
            self.pretokenized = bool(self._manifest.get("pretokenized"))
        else:
            self._options = options
            self._sources = find_sources(data_path, options=options)
            self.pretokenized = all(source.is_tokenized for source in self._sources)

    def has(self, split: str) -> bool:
        """Whether some file is named as this split."""
        return any(source.split == split for source in self._sources)

    def name_of(self, split: str) -> str:
        """The name of the files that `examples` reads for it."""
        return split if self.has(split) else self._sources[0].split or split

    def examples(self, split: str) -> list[Example]:
        """Returns a split's usable pairs. A file or glob that is no set of splits stands for any.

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
        pairs = read_pairs(sources, self._options)
        if self._manifest:
            return pairs.examples, []
        if (files := files_read(sources)) != [self.path]:
            _log.info("Read the %s split from %s.", self.name_of(split), format_paths(files))
        others = [source for source in self._sources if source.split != split]
        if split != "train" or not self.has("train") or not others:
            return pairs.examples, []
        held_out = (x for s in others for x in s.read(self._options, Wanted(abstracts=False)))
        kept = without_held_out(pairs, held_out, str(self.path)).examples
        articles = {example.article for example in kept}
        return kept, [example for example in pairs.examples if example.article not in articles]

    @functools.cached_property
    def training_tokens(self) -> TokenizedCorpus:
        tokens, count = self._training_files_tokens
        return tokens.first(count)

    @functools.cached_property
    def _training_files_tokens(self) -> tuple[TokenizedCorpus, int]:
        """The training split followed by the rows dropped from it, and the size of the split."""
        if self._manifest and self.has("train"):
            cause = f"{self.path} has changed since `tfrl prepare`."
            try:
                if self._tokens_are_current():
                    tokens = TokenizedCorpus.read(self.path / _TOKENS)
                    return tokens, len(tokens)
            except Damaged as error:
                cause = str(error)
            _log.warning("%s The training split is tokenized again.", cause)
        kept, dropped = self._read("train")
        return TokenizedCorpus.from_examples(kept + dropped, self.pretokenized), len(kept)

    @property
    def has_vocabulary(self) -> bool:
        return (self.path / _VOCAB).is_file() or not self.pretokenized

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        if (self.path / _VOCAB).is_file():
            return Vocabulary.read(self.path / _VOCAB, self._options.files.encoding)
        if self.pretokenized:
            raise InputError(f"{self.path}: .bin files need their vocabulary. Give --vocab_path.")
        # Dropped rows count, so that a change to the held-out files does not stop a run resuming.
        return self._training_files_tokens[0].vocabulary()

    def orthography(self, vocabulary: Vocabulary) -> Orthography:
        if self._manifest:
            return Orthography.read(self.path / _ORTHOGRAPHY)
        return Orthography.learn(self.training_tokens, vocabulary)

    def _tokens_are_current(self) -> bool:
        file, then = _split_file(self.path, "train"), self._manifest
        if then.get("tokenizer") != tokenizer.VERSION or not (self.path / _TOKENS).is_dir():
            return False
        return then.get("train_stamp") == _stamp(file) or then.get("train_sha256") == _digest(file)


def check_writable(folder: Path) -> None:
    """Refuses a folder in which a dataset would replace files that are not a dataset's."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --output_dir.")
    if is_dataset(folder):
        with contextlib.suppress(Damaged):  # Unlike a newer tfrl's, a damaged one is replaced.
            _FORMAT.read(folder / _MANIFEST)
        check_links(folder)
    else:
        for path in _written_paths(folder):
            if path.exists():
                raise InputError(f"{path} would be overwritten. Choose another --output_dir.")


def check_inputs_survive(folder: Path, named: Sequence[Path], read: Sequence[Path]) -> None:
    """Refuses to write a dataset over a file that it is made from.

    `named` is what --input matches, and `read` the files that are read. A dataset's own split files
    are not read, but one that the user has edited or replaced is an input all the same.
    """
    for path in _written_paths(folder):
        if path.is_file():
            check_output(path, read, "--output_dir")
    if not is_dataset(folder):
        return
    with contextlib.suppress(Damaged):
        manifest = _FORMAT.read(folder / _MANIFEST)
        for split in SPLITS:
            path, digest = _split_file(folder, split), manifest.get(f"{split}_sha256")
            is_named = any(path.resolve().is_relative_to(one.resolve()) for one in named)
            if is_named and digest and path.is_file() and digest != _digest(path):
                raise InputError(
                    f"{path} has changed since `tfrl prepare` wrote it, and would be overwritten."
                    " Move it, or choose another --output_dir."
                )


def _written_paths(folder: Path) -> list[Path]:
    others = [folder / name for name in (_MANIFEST, _VOCAB, _ORTHOGRAPHY, _TOKENS)]
    return [*(_split_file(folder, split) for split in SPLITS), *others]


def write_dataset(
    folder: Path, splits: dict[str, list[Example]], tokens: TokenizedCorpus, vocabulary: Vocabulary
) -> None:
    """`tokens` is the training split. The manifest marks the folder unusable until the end."""
    check_writable(folder)
    with locked(folder, "`tfrl prepare`", "--output_dir"):
        remove_leftovers(folder / _TOKENS)
        _write(folder, splits, tokens, vocabulary)


def _write(
    folder: Path, splits: dict[str, list[Example]], tokens: TokenizedCorpus, vocabulary: Vocabulary
) -> None:
    _FORMAT.write(folder / _MANIFEST, {"complete": False})
    for split in SPLITS:
        write_text(_split_file(folder, split), to_json_lines(map(_row, splits[split])))
    vocabulary.write(folder / _VOCAB)
    Orthography.learn(tokens, vocabulary).write(folder / _ORTHOGRAPHY)
    tokens.write(folder / _TOKENS)
    manifest = {
        "complete": True,
        "tokenizer": tokenizer.VERSION,
        "pretokenized": tokens.pretokenized,
        "train_stamp": _stamp(_split_file(folder, "train")),
        **{f"{split}_sha256": _digest(_split_file(folder, split)) for split in SPLITS},
    }
    _FORMAT.write(folder / _MANIFEST, manifest)


def _row(example: Example) -> dict[str, Any]:
    row = {"id": example.id, "article": example.article, "abstract": example.abstract}
    return {**row, "references": example.references} if example.references else row


def _split_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.jsonl"


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_PERCENTILES = (5, 50, 95)


class Limits(NamedTuple):
    """What a model would take in."""

    article_tokens: int
    abstract_tokens: int
    words: int


@dataclasses.dataclass(frozen=True)
class Account:
    examples: int
    skipped: int
    skipped_by_cause: dict[str, int]
    splits: dict[str, int]
    files: dict[str, list[str]]  # Read for each split. One that is held out of training has none.
    vocabulary: int
    # The rest describe the training split, and Lead the validation split.
    article_tokens: dict[str, int]  # Percentiles.
    abstract_tokens: dict[str, int]
    articles_cut: float  # Shares, under the limits.
    abstracts_cut: float
    oov_rate: float
    lead: dict[str, Any]


def prepare(pattern: str, output_dir: Path, config: PrepareConfig, limits: Limits) -> Account:
    """Writes a dataset folder. Named splits are kept, and a missing one is held out of training."""
    check_writable(output_dir)
    sources = find_sources(pattern, config.abstract_file, config.url_lists, config.reading)
    check_inputs_survive(output_dir, expand_glob(pattern), [f for s in sources for f in s.files])
    by_split = _by_split(sources, pattern)
    pairs = {
        split: read_pairs(some, config.reading, config.group_field)
        for split, some in by_split.items()
    }
    if held_out := [x for split in pairs if split != "train" for x in pairs[split].examples]:
        pairs["train"] = without_held_out(pairs["train"], held_out, pattern)
    splits = {split: some.examples for split, some in pairs.items()}
    skipped = sum((some.skipped for some in pairs.values()), collections.Counter[str]())
    fractions = {"valid": config.valid_fraction, "test": config.test_fraction}
    if missing := {split: share for split, share in fractions.items() if split not in splits}:
        splits |= hold_out(splits["train"], missing, config.seed)
    for split, share in missing.items():
        if share and not splits[split]:
            _log.warning("Too few distinct articles or groups for a %s split.", split)

    tokens = TokenizedCorpus.from_examples(splits["train"], all(s.is_tokenized for s in sources))
    vocabulary = tokens.vocabulary()
    known = sum(vocabulary.truncate(limits.words).counts.values())
    write_dataset(output_dir, splits, tokens, vocabulary)
    lead, figures = best_lead(splits["valid"] or splits["train"])
    return Account(
        examples=sum(map(len, splits.values())),
        skipped=skipped.total(),
        skipped_by_cause=dict(skipped),
        splits={split: len(splits[split]) for split in SPLITS},
        files={s: list(map(str, files_read(by_split.get(s, [])))) for s in SPLITS},
        vocabulary=len(vocabulary),
        article_tokens=_percentiles(tokens.article_lengths),
        abstract_tokens=_percentiles(tokens.abstract_lengths),
        articles_cut=float(np.mean(tokens.article_lengths > limits.article_tokens)),
        abstracts_cut=float(np.mean(tokens.abstract_lengths > limits.abstract_tokens)),
        oov_rate=1 - known / len(tokens.tokens),
        lead=figures | {"rule": str(lead)},
    )


def _by_split(sources: list[Source], pattern: str) -> dict[str, list[Source]]:
    """Groups sources by split. Files of only one split, even `test`, are a corpus to divide."""
    named = {split: [source for source in sources if source.split == split] for split in SPLITS}
    if len({source.split for source in sources}) == 1:
        return {"train": sources}
    if not named["train"]:
        raise InputError(
            f"{pattern}: {format_paths(files_read(sources))} are validation and test data, and"
            " there is no training file. Add one with `train` in its name, or give one file to"
            " divide."
        )
    if unmarked := [source for source in sources if not source.split]:
        raise InputError(
            f"{format_paths(files_read(unmarked))}: no split, beside stories that URL lists divide."
            " Move it away, or put `train`, `valid` or `test` in its name."
        )
    return {split: some for split, some in named.items() if some}


def _percentiles(lengths: Integers) -> dict[str, int]:
    return {f"p{p}": round(float(np.percentile(lengths, p))) for p in _PERCENTILES}
