"""Finds the corpus that a path names: its files, each file's reader, and each file's split.

`find_sources` turns a file, a folder or a glob into `Source`s, and `read_pairs` reads those.
`article_files` and `read_articles` do the same for articles that come without summaries.
"""

import collections
import contextlib
import functools
import itertools
import logging
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfrl.errors import InputError
from tfrl.files import reading, tables
from tfrl.files.reading import format_paths, visible_entries, visible_files
from tfrl.files.tables import JSON_LINES, TABLES, WORKBOOK
from tfrl.text import formats
from tfrl.text.columns import Required
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, clean_text, from_rows, pairs_or_prompts, usable_pairs
from tfrl.text.splits import SPLITS, assign_splits, marked_splits, split_of

_log = logging.getLogger(__name__)

MAX_LISTED = 20  # The files of a corpus that a message names.
_BIN, _STORY, _JSON, _PARQUET = ".bin", ".story", ".json", ".parquet"
_TFRECORD = (".tfrecord", ".tfrecords")
_ENDINGS = (*JSON_LINES, _JSON, *TABLES, WORKBOOK, _PARQUET, *_TFRECORD, _BIN, _STORY)
# The files in which Hugging Face, TFDS and Kaggle describe a corpus.
_METADATA_FILE = re.compile(r"(dataset_(infos?|dict)|(dataset-)?metadata|features|state)\.json")
_DATASET_SPLITS = tuple(f"{split}.jsonl" for split in SPLITS)
_DATASET_OTHERS = ("dataset.json", "orthography.json", "vocab", "tokens")
_FORMATS_HINT = (
    f"A corpus file's name ends in {', '.join(_ENDINGS)}, or one of those and .gz. Two files of"
    " lines are named like train.src and train.tgt, or given to `prepare` with --abstract_file."
)


class Source(NamedTuple):
    """A part of a corpus: one file, a pair of parallel files, or a folder's stories."""

    path: Path
    split: str  # It is empty if no name gives one.
    read: Callable[[CorpusOptions, Required], Iterable[Example]]  # It keeps empty examples.
    files: tuple[Path, ...]  # Every file that `read` opens.

    @property
    def is_tokenized(self) -> bool:
        """Whether the text comes split into tokens, as in the originals' `.bin` files."""
        return format_of(self.path) == _BIN


def format_of(file: Path) -> str:
    """Returns the ending that gives a corpus file's format, or "" if no reader knows it."""
    ending = re.sub(r"-\d+-of-\d+$", "", reading.suffix(file))  # TFDS numbers its shards so.
    return ending if ending in _ENDINGS else ""


def file_source(file: Path, split: str = "") -> Source:
    """Returns the source that reads one file, whose format must be known."""
    return Source(file, split, functools.partial(_read, file), (file,))


def _read(file: Path, options: CorpusOptions, required: Required) -> Iterator[Example]:
    ending = format_of(file)
    if ending == _BIN:
        return formats.from_bin(file)
    if ending == _STORY:
        return formats.from_stories([file], options, required)
    if ending in TABLES:
        return formats.from_table(file, options, required)
    if ending == WORKBOOK:
        return formats.from_workbook(file, options, required)
    if ending == _JSON:
        return formats.from_json(file, options, required)
    if ending == _PARQUET:
        return from_rows(file, lambda: tables.parquet_rows(file), options, required)
    if ending in _TFRECORD:
        return from_rows(file, lambda: formats.tfrecord_rows(file), options, required)
    return from_rows(file, lambda: tables.json_rows(file, options.files), options, required)


def find_sources(
    pattern: str, abstract_file: str = "", url_lists: str = "", options: CorpusOptions | None = None
) -> list[Source]:
    """Returns the sources of a file, a folder or a glob. There is at least one.

    A warning names whatever else the pattern covers. What `prepare` wrote is read only if there is
    nothing else. `options` serve to tell a corpus's files from other tables in its folder.
    """
    path, options = Path(pattern), options or CorpusOptions()
    if abstract_file:
        return [_parallel_source(path, Path(abstract_file), split_of(path.name))]
    matches = reading.expand_glob(pattern)
    files = _find_files(matches, options, with_prepared=False)
    files = files or _find_files(matches, options, with_prepared=True)
    if not files:
        raise InputError(f"{pattern}: no corpus file is here. {_FORMATS_HINT}")
    singles = [file for file in files if format_of(file) not in ("", _STORY)]
    pairs = _parallel_pairs([file for file in files if not format_of(file)])
    stories = [file for file in files if format_of(file) == _STORY]
    _check_story_names(stories)
    # A story's own name is a title or a hash, so only its folder can mark its split.
    globs = {folder: folder / f"*{_STORY}" for folder in sorted({x.parent for x in stories})}
    splits = assign_splits([*singles, *(articles for articles, _ in pairs), *globs.values()])

    sources = [file_source(file, splits[file]) for file in singles]
    for articles, summaries in pairs:
        sources.append(_parallel_source(articles, summaries, splits[articles]))
    lists = Path(url_lists) if url_lists else path / "url_lists"
    story_splits = {file: splits[globs[file.parent]] for file in stories}
    sources += _story_sources(story_splits, lists, needs_lists=bool(url_lists))
    used = [*files, lists] if stories and lists.is_dir() else files
    if unread := _unread(matches, used):
        _log.warning("No examples are read from %s.", format_paths(unread, MAX_LISTED))
    return sources


def files_read(sources: Iterable[Source]) -> list[Path]:
    """Returns the sources' files, with a folder in place of the stories in it."""
    files = (file for source in sources for file in source.files)
    return list(dict.fromkeys(f.parent if format_of(f) == _STORY else f for f in files))


def is_dataset(folder: Path) -> bool:
    """Tells whether `prepare` wrote this folder, even if its manifest has been damaged since."""
    manifest, pieces = folder / "dataset.json", folder / "tokens/pieces.json"
    return _is_tfrl_document(manifest) or (manifest.is_file() and _is_tfrl_document(pieces))


def _is_tfrl_document(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return bool(re.match(rb'{\s*"format": "tfrl ', file.read(100)))
    return False


def _find_files(matches: Sequence[Path], options: CorpusOptions, with_prepared: bool) -> list[Path]:
    """Returns the files to read. Those in a run folder are left out, unless each is named itself.

    Of a prepared dataset only the split files count, and those only if `with_prepared`.
    """
    holds_dataset = functools.cache(is_dataset)
    holds_run = functools.cache(lambda folder: _is_tfrl_document(folder / "settings.json"))
    prepared = _DATASET_OTHERS if with_prepared else (*_DATASET_OTHERS, *_DATASET_SPLITS)

    def is_prepared(file: Path) -> bool:
        return any(x.name in prepared and holds_dataset(x.parent) for x in (file, file.parent))

    def corpus_files(folder: Path, deep: bool) -> list[Path]:
        found = []
        for file in visible_files(folder, deep):
            subfolders = file.parents[: len(file.parts) - len(folder.parts) - 1]
            if not is_prepared(file) and not any(map(holds_run, subfolders)):
                found.append(file)
        return _with_examples(found, options)

    files = []
    for match in matches:
        if len(matches) > 1 and holds_run(match):
            continue
        if not match.is_dir():
            files += [] if is_prepared(match) else [match]
        elif own := corpus_files(match, deep=False):
            # Subfolders often hold the same examples again, so only another split is taken.
            folders = [entry for entry in visible_entries(match) if entry.is_dir()]
            marks = marked_splits([*own, *(folder / _STORY for folder in folders)])
            taken = {"", *(marks[file] for file in own)}
            others = [folder for folder in folders if marks[folder / _STORY] not in taken]
            files += own + [file for folder in others for file in corpus_files(folder, deep=True)]
        else:
            files += corpus_files(match, deep=True)
    return files


def _with_examples(files: Sequence[Path], options: CorpusOptions) -> list[Path]:
    """Returns those of a folder's files that hold examples.

    JSON beside other formats, and any table beside named splits, may be something else, such as
    statistics or Kaggle's sample submission. Such a file counts if it has the corpus's columns.
    """
    plain = [file for file in files if not format_of(file)]
    parallel = {file for pair in formats.pair_files(plain, []) for file in pair}
    parallel |= set(filter(formats.side_of, plain))
    known = [f for f in files if format_of(f) and not _METADATA_FILE.fullmatch(f.name)]
    singles = [file for file in known if format_of(file) != _STORY]
    marks = marked_splits([*singles, *parallel])
    has_marks = any(marks.values())
    doubtful = {f for f in singles if not marks[f] and (has_marks or format_of(f) == _JSON)}
    if len(doubtful) == len(known) and not parallel:
        return known
    # Beside held-out files alone, an unmarked table is the training data, whatever its faults.
    if "train" not in marks.values():
        doubtful = {file for file in doubtful if format_of(file) == _JSON}
    kept = [file for file in known if file not in doubtful or _has_example(file, options)]
    return sorted([*kept, *parallel])


def _has_example(file: Path, options: CorpusOptions) -> bool:
    with contextlib.suppress(InputError):
        return next(_read(file, options, Required()), None) is not None
    return False


def _unread(matches: Iterable[Path], read: Collection[Path]) -> list[Path]:
    """Returns the files, and the whole folders, among or below `matches` that are not read."""
    used, parents = set(read), {file.parent for file in read}
    folders = {folder for parent in parents for folder in (parent, *parent.parents)}

    def below(paths: Iterable[Path]) -> Iterator[Path]:
        for path in paths:
            if path in folders:
                yield from below(visible_entries(path))
            elif path not in used:
                yield path

    return list(below(matches))


def _parallel_pairs(files: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Returns (articles, summaries) pairs, and refuses a file that has no partner in its folder."""
    folders = {file.parent for file in files}
    neighbours = [file for folder in folders for file in visible_files(folder, deep=False)]
    pairs = formats.pair_files(files, [file for file in neighbours if not format_of(file)])
    paired = {file for pair in pairs for file in pair}
    for file in files:
        reading.refuse_lfs_pointer(file)
        if file not in paired:
            cause = "its other half is missing" if formats.side_of(file) else "unknown format"
            raise InputError(f"{file}: {cause}. {_FORMATS_HINT}")
    return pairs


def _parallel_source(articles: Path, summaries: Path, split: str) -> Source:
    read = functools.partial(formats.from_parallel, articles, summaries)
    return Source(articles, split, read, (articles, summaries))


def _check_story_names(files: Sequence[Path]) -> None:
    """Refuses raw and tokenized stories side by side."""
    first: dict[tuple[str, str], Path] = {}
    for file in files:
        other = first.setdefault((file.name, split_of(file.parent.name)), file)
        if other != file:
            raise InputError(f"{other} and {file} look like the same examples. Give one folder.")


def _story_sources(splits: Mapping[Path, str], lists: Path, needs_lists: bool) -> list[Source]:
    """Returns a source for each split's stories. URL lists in `lists` override `splits`."""
    url_lists = {f: split_of(f.name) for f in lists.glob("*.txt") if splits and split_of(f.name)}
    if needs_lists and not url_lists:
        raise InputError(
            f"--url_lists={lists} is for .story files, and must be a folder with files like"
            " all_train.txt and all_test.txt."
        )
    groups: dict[str, list[Path]] = collections.defaultdict(list)
    for file, split in splits.items():
        groups[split].append(file)
    if url_lists:
        groups = formats.stories_by_split(list(splits), url_lists)
    return [
        Source(files[0].parent, split, functools.partial(formats.from_stories, files), tuple(files))
        for split, files in groups.items()
    ]


def read_pairs(
    sources: Sequence[Source],
    options: CorpusOptions,
    required: Required = Required(),  # noqa: B008
    may_be_prompts: bool = True,
    skipped: collections.Counter[str] | None = None,
) -> Iterator[Example]:
    """Yields the sources' usable examples, all pairs or all prompts. There is at least one.

    The others are counted by cause in `skipped`, if that is given.
    """

    def read(source: Source) -> Iterator[Example]:
        if may_be_prompts:
            examples = pairs_or_prompts(lambda options: source.read(options, required), options)
        else:
            examples = iter(source.read(options, required))
        if first := next(examples, None):
            yield first
            yield from examples
        elif len(sources) > 1:
            _log.warning("%s is empty, and is skipped.", source.path)

    others = f" and {len(sources) - 1} more files" if len(sources) > 1 else ""
    examples = itertools.chain.from_iterable(map(read, sources))
    return usable_pairs(examples, f"{sources[0].path}{others}", skipped)


def article_files(path: Path) -> list[Path]:
    """Returns a file itself, or all the files below a folder except those that hold summaries."""
    if not path.is_dir():
        return [path]
    files = visible_files(path, deep=True)
    if summaries := [f for f in files if not format_of(f) and formats.side_of(f) == "tgt"]:
        _log.warning("Files of summaries are not read: %s.", format_paths(summaries, MAX_LISTED))
    return [file for file in files if file not in summaries]


def read_articles(
    file: Path, options: CorpusOptions, lines: bool | None, other_columns: bool = False
) -> list[Example]:
    """Returns a file's articles, the empty ones too. The file "-" is standard input.

    Plain text is one article, or one on each line if `lines` is true. If `lines` is None, a name
    like `test.src` means one on each line.
    """
    if format_of(file):
        return list(_read(file, options, Required(abstracts=False, other_columns=other_columns)))
    if lines is None and formats.side_of(file) == "src":
        _log.info("%s: reading an article from each line. --nolines changes that.", file)
        lines = True
    unit: reading.Unit = "line" if lines else "text"
    if file == Path("-"):
        name, data = "stdin", reading.read_stream(sys.stdin.buffer, Path("stdin"), unit)
    else:
        name, data = str(file), reading.read_bytes(file, unit)
    text = reading.decode(data, name, options.files.encoding)
    if not lines:
        return [Example(name, clean_text(text))]
    rows = enumerate(text.removesuffix("\n").split("\n"), 1)
    return [Example(f"{name}:{number}", clean_text(line)) for number, line in rows]
