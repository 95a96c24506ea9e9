"""Datasets: reading the one that `--data_path` names, and writing a prepared one's files.

A *prepared* dataset is a folder with a JSON Lines file for each split, the vocabulary, the
orthography, the tokenized training split, and the manifest `dataset.json`. `Dataset` also reads a
corpus that is not prepared, and then tokenizes it at each start.
"""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tfrl.errors import InputError
from tfrl.files.documents import Damaged, Format
from tfrl.files.guards import check_links, check_output, locked
from tfrl.files.reading import FileOptions, format_paths
from tfrl.files.tables import Row, to_json_lines
from tfrl.files.writing import remove_leftovers, replacing
from tfrl.text import tokenizer
from tfrl.text.columns import Required
from tfrl.text.config import CorpusOptions
from tfrl.text.detokenizer import Orthography
from tfrl.text.examples import (
    Example,
)
from tfrl.text.holdout import rows_not_held_out
from tfrl.text.sources import (
    MAX_LISTED,
    Source,
    file_source,
    files_read,
    find_sources,
    is_dataset,
    read_pairs,
)
from tfrl.text.splits import SPLITS
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

_MANIFEST, _VOCAB, _ORTHOGRAPHY, _TOKENS = "dataset.json", "vocab", "orthography.json", "tokens"
WITH_COLUMNS = Required(other_columns=True)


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
        self.options = options  # As they were given. A prepared dataset needs few of them.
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
            return list(read_pairs(sources, options, WITH_COLUMNS, options.prompts_only)), []
        examples = list(read_pairs(sources, self._options, WITH_COLUMNS))
        is_first_read = split not in self._read_splits
        self._read_splits.add(split)
        if is_first_read and files_read(sources) != [self.path]:
            _log.info("Read the %s split from %s.", self.name_of(split), format_files(sources))
        others = [source for source in self._sources if source.split != split]
        if split != "train" or not self.has("train") or not others:
            return examples, []
        held_out = (x for s in others for x in s.read(self._options, Required(abstracts=False)))
        kept = [examples[row] for row in rows_not_held_out(examples, held_out, str(self.path))]
        articles = {example.article for example in kept}
        return kept, [example for example in examples if example.article not in articles]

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


def check_writable(folder: Path) -> None:
    """Refuses a folder in which a dataset would replace files that are not a dataset's."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --output_dir.")
    if is_dataset(folder):
        with contextlib.suppress(Damaged):  # Unlike a newer tfrl's, a damaged one is replaced.
            _FORMAT.read(folder / _MANIFEST)
        check_links(folder)
    elif existing := [path for path in _dataset_paths(folder) if path.exists()]:
        raise InputError(f"{existing[0]} would be overwritten. Choose another --output_dir.")


def check_inputs_survive(folder: Path, matches: Sequence[Path], read: Sequence[Path]) -> None:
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


def write_dataset(
    folder: Path,
    splits: Mapping[str, Sequence[Example]],
    tokens: TokenizedCorpus,
    vocabulary: Vocabulary,
) -> None:
    """Writes a dataset, whose training split is `tokens`. It counts as incomplete until the end."""
    check_writable(folder)
    with locked(folder, "`tfrl prepare`", "--output_dir"):
        remove_leftovers(folder / _TOKENS)
        _FORMAT.write(folder / _MANIFEST, _Manifest(complete=False))
        for split in SPLITS:
            with replacing(_split_file(folder, split)) as file:
                lines = (to_json_lines([_to_row(example)]) for example in splits[split])
                file.writelines(line.encode(errors="replace") for line in lines)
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


def format_files(sources: Iterable[Source]) -> str:
    return format_paths(files_read(sources), MAX_LISTED)
