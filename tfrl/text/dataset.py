"""What `--data_path` names: a prepared dataset folder, a folder of splits, or a glob."""

import contextlib
import functools
import hashlib
import logging
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.atomic import remove_leftovers, write_text
from tfrl.files.config import FileOptions
from tfrl.files.documents import Damaged, Format
from tfrl.files.tables import json_lines
from tfrl.run.folder import check_links, locked
from tfrl.text import tokenizer
from tfrl.text.config import CorpusOptions
from tfrl.text.corpus import read_pairs
from tfrl.text.examples import Example
from tfrl.text.orthography import Orthography
from tfrl.text.sources import SPLITS, find_sources, single
from tfrl.text.tokenized import Tokenized
from tfrl.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

_FORMAT = Format("tfrl dataset", 1, {"complete": bool})
_MANIFEST, _VOCAB, _ORTHOGRAPHY, _TOKENS = "dataset.json", "vocab", "orthography.json", "tokens"
_OWN_FILES = CorpusOptions(FileOptions(encoding="utf-8"))


class Dataset:
    def __init__(self, data_path: str, options: CorpusOptions) -> None:
        if not data_path:
            raise InputError("Give --data_path: a folder made by `tfrl prepare`, or a glob.")
        self.path = Path(data_path)
        self._manifest: dict[str, Any] = {}
        if (self.path / _MANIFEST).is_file():
            self._manifest = _FORMAT.read(self.path / _MANIFEST)
            if not self._manifest["complete"]:
                raise InputError(f"{data_path}: half written. Run `tfrl prepare` again.")
            self._options = _OWN_FILES
            own = (single(_split_file(self.path, split), split) for split in SPLITS)
            self._sources = [s for s in own if s.path.exists() and s.path.stat().st_size]
            self.pretokenized = bool(self._manifest.get("pretokenized"))
        else:
            self._options = options
            self._sources = find_sources(data_path)
            self.pretokenized = all(source.is_tokenized for source in self._sources)

    def has(self, split: str) -> bool:
        """Whether some file is named as this split."""
        return any(source.split == split for source in self._sources)

    def name_of(self, split: str) -> str:
        """The name of the files that `examples` reads for it."""
        return split if self.has(split) else self._sources[0].split or split

    def examples(self, split: str) -> list[Example]:
        """A split's usable pairs. A file or glob that is no set of splits stands for any one."""
        if self.has(split):
            sources = [source for source in self._sources if source.split == split]
        elif not self.path.is_dir() and len({source.split for source in self._sources}) == 1:
            sources = self._sources
        else:
            raise InputError(
                f"{self.path}: no {split} split. Add a file with `{split}` in its name, or let"
                " `tfrl prepare` make the splits."
            )
        return read_pairs(sources, self._options).examples

    @functools.cached_property
    def training_tokens(self) -> Tokenized:
        if self._manifest and self.has("train"):
            cause = f"{self.path} has changed since `tfrl prepare`."
            try:
                if self._tokens_are_current():
                    return Tokenized.read(self.path / _TOKENS)
            except Damaged as error:
                cause = str(error)
            _log.warning("%s The training split is tokenized again.", cause)
        return Tokenized.from_examples(self.examples("train"), self.pretokenized)

    @property
    def has_vocabulary(self) -> bool:
        return (self.path / _VOCAB).is_file() or not self.pretokenized

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        if (self.path / _VOCAB).is_file():
            return Vocabulary.read(self.path / _VOCAB, self._options.files.encoding)
        if self.pretokenized:
            raise InputError(f"{self.path}: .bin files need their vocabulary. Give --vocab_path.")
        return self.training_tokens.vocabulary()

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
    """Refuse a folder in which a dataset would replace files that are not a dataset's."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --output_dir.")
    if (folder / _MANIFEST).exists():
        with contextlib.suppress(Damaged):  # Unlike a newer tfrl's, a damaged one is replaced.
            _FORMAT.read(folder / _MANIFEST)
        check_links(folder)
    else:
        others = [folder / name for name in (_VOCAB, _ORTHOGRAPHY, _TOKENS)]
        for path in [*(_split_file(folder, split) for split in SPLITS), *others]:
            if path.exists():
                raise InputError(f"{path} would be overwritten. Choose another --output_dir.")


def write_dataset(
    folder: Path, splits: dict[str, list[Example]], tokens: Tokenized, vocabulary: Vocabulary
) -> None:
    """`tokens` is the training split. The manifest marks the folder unusable until the end."""
    check_writable(folder)
    with locked(folder, "`tfrl prepare`", "--output_dir"):
        remove_leftovers(folder / _TOKENS)
        _write(folder, splits, tokens, vocabulary)


def _write(
    folder: Path, splits: dict[str, list[Example]], tokens: Tokenized, vocabulary: Vocabulary
) -> None:
    _FORMAT.write(folder / _MANIFEST, {"complete": False})
    for split in SPLITS:
        write_text(_split_file(folder, split), json_lines(map(_row, splits[split])))
    vocabulary.write(folder / _VOCAB)
    Orthography.learn(tokens, vocabulary).write(folder / _ORTHOGRAPHY)
    tokens.write(folder / _TOKENS)
    manifest = {
        "complete": True,
        "tokenizer": tokenizer.VERSION,
        "pretokenized": tokens.pretokenized,
        "train_stamp": _stamp(_split_file(folder, "train")),
        "train_sha256": _digest(_split_file(folder, "train")),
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
