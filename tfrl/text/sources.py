"""What a path names: which files, how each is read, and which split it belongs to."""

import collections
import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tfrl.errors import InputError
from tfrl.files import objects
from tfrl.files.limits import MAX_NESTING, too_deep
from tfrl.files.reading import refuse_pointer, suffix
from tfrl.files.tables import JSON_LINES, TABLES
from tfrl.files.workbooks import WORKBOOK
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, Wanted
from tfrl.text.formats import parallel, records, rows, stories

SPLITS = ("train", "valid", "test")
_SPLIT_OF_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development", "testa"), "valid"),
    **dict.fromkeys(("eval", "evaluation"), "valid"),
    **dict.fromkeys(("test", "testing", "testb", "heldout", "holdout"), "test"),
}
# Words that may stand beside a split's name without making it the name of something else.
_NEUTRAL_WORDS = {"data", "dataset", "set", "split", "part", "partial", "shard", "chunk", "of"}
_NEUTRAL_WORDS |= {"all", "full", "final", "clean", "cleaned", "new", "my", "small", "v"}
_TITLE_WORDS = {"the", "an", "and", "on", "from", "with"}
_BIN, _STORY, _JSON, _PARQUET = ".bin", ".story", ".json", ".parquet"
_TFRECORD = (".tfrecord", ".tfrecords")
_ENDINGS = (*JSON_LINES, _JSON, *TABLES, WORKBOOK, _PARQUET, *_TFRECORD, _BIN, _STORY)
_DESCRIPTION = re.compile(r"dataset_(infos?|dict)\.json")  # Hugging Face's and TFDS's.
_KNOWN = (
    f"A corpus file's name ends in {', '.join(_ENDINGS)}, or one of those and .gz. Two files of"
    " lines are named like train.src and train.tgt, or given to `prepare` with --abstract_file."
)


class Source(NamedTuple):
    path: Path
    split: str  # May be empty.
    read: Callable[[CorpusOptions, Wanted], Iterable[Example]]  # Rows with empty texts too.

    @property
    def is_tokenized(self) -> bool:
        return format_of(self.path) == _BIN


def format_of(file: Path) -> str:
    """One of the endings, or "". TFDS numbers its shards after the ending."""
    ending = re.sub(r"-\d+-of-\d+$", "", suffix(file))
    return ending if ending in _ENDINGS else ""


def find_sources(pattern: str, abstract_file: str = "", url_lists: str = "") -> list[Source]:
    """Of a file, a folder or a glob. There is at least one."""
    path = Path(pattern)
    if abstract_file:
        return [_pair(path, Path(abstract_file), split_of(path.name))]
    named = matches(pattern)
    files = [file for one in named for file in (_corpus_files(one) if one.is_dir() else [one])]
    if not files:
        raise InputError(f"{pattern}: no corpus file is here. {_KNOWN}")
    _check_names(files)
    has_folders = len({file.parent for file in files}) > 1

    def split(file: Path) -> str:
        return split_of(file.name) or _SPLIT_OF_NAME.get(file.parent.name.lower() * has_folders, "")

    found = [single(f, split(f)) for f in files if format_of(f) not in ("", _STORY)]
    found += [_pair(a, b, split(a)) for a, b in _pairs([f for f in files if not format_of(f)])]
    lists = Path(url_lists) if url_lists else path / "url_lists"
    found += _stories([f for f in files if format_of(f) == _STORY], split, lists, bool(url_lists))
    return found


def matches(pattern: str) -> list[Path]:
    """A file, a folder, or what a glob matches. There is at least one."""
    names = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
    if not names:
        raise InputError(f"{pattern}: no such file or folder. Check the path.")
    return [Path(name) for name in names]


def single(file: Path, split: str = "") -> Source:
    """For a file that has a format."""
    return Source(file, split, functools.partial(_read, file))


def visible_files(folder: Path, deep: bool, depth: int = 0) -> list[Path]:
    if depth > MAX_NESTING:
        raise too_deep(folder.parents[MAX_NESTING])
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    folders = [entry for entry in entries if deep and entry.is_dir() and not entry.is_symlink()]
    inner = [file for entry in folders for file in visible_files(entry, deep, depth + 1)]
    return [entry for entry in entries if entry.is_file()] + inner


def _read(file: Path, options: CorpusOptions, wanted: Wanted) -> Iterator[Example]:
    ending = format_of(file)
    if ending == _BIN:
        return records.from_bin(file)
    if ending == _STORY:
        return stories.from_stories([file], options, wanted)
    if ending in TABLES:
        return rows.from_table(file, options, wanted)
    if ending == WORKBOOK:
        return rows.from_workbook(file, options, wanted)
    if ending == _JSON:
        return rows.from_json(file, options, wanted)
    if ending == _PARQUET:
        found = objects.parquet_rows(file)
    elif ending in _TFRECORD:
        found = records.tfrecord_rows(file)
    else:
        found = objects.json_rows(file, options.files)
    return rows.from_objects(file, found, options, wanted)


def _corpus_files(folder: Path) -> list[Path]:
    """Its own if it has any, since its folders often hold the same again."""
    return _of_corpus(visible_files(folder, False)) or _of_corpus(visible_files(folder, True))


def _of_corpus(files: Sequence[Path]) -> list[Path]:
    """JSON without a split's name mostly describes the corpus beside it."""
    plain = [file for file in files if not format_of(file)]
    halves = {file for pair in parallel.pair_up(plain, []) for file in pair}
    halves |= set(filter(parallel.side_of, plain))
    known = [file for file in files if format_of(file) and not _DESCRIPTION.fullmatch(file.name)]
    sure = [file for file in known if format_of(file) != _JSON or split_of(file.name)]
    return sorted([*sure, *halves]) or known


def _check_names(files: Sequence[Path]) -> None:
    """Versions of one corpus often lie side by side."""
    first: dict[tuple[str, str], Path] = {}
    for file in files:
        other = first.setdefault((file.name, split_of(file.parent.name)), file)
        if other != file and (split_of(file.name) or format_of(file) == _STORY):
            raise InputError(f"{other} and {file} look like the same examples. Give one folder.")


def _pairs(files: Sequence[Path]) -> list[tuple[Path, Path]]:
    folders = {file.parent for file in files}
    neighbours = [f for folder in folders for f in visible_files(folder, False) if not format_of(f)]
    pairs = parallel.pair_up(files, neighbours)
    paired = {file for pair in pairs for file in pair}
    for file in files:
        refuse_pointer(file)
        if file not in paired:
            cause = "its other half is missing" if parallel.side_of(file) else "unknown format"
            raise InputError(f"{file}: {cause}. {_KNOWN}")
    return pairs


def _pair(articles: Path, summaries: Path, split: str) -> Source:
    return Source(articles, split, functools.partial(parallel.from_parallel, articles, summaries))


def _stories(
    files: Sequence[Path], split: Callable[[Path], str], lists: Path, needs_lists: bool
) -> list[Source]:
    named = {f: s for f in lists.glob("*.txt") if (s := split_of(f.name))} if files else {}
    if needs_lists and not named:
        raise InputError(
            f"--url_lists={lists} is for .story files, and must be a folder with files like"
            " all_train.txt and all_test.txt."
        )
    groups: dict[str, list[Path]] = collections.defaultdict(list)
    for file in files:
        groups[split(file)].append(file)
    return [
        Source(some[0].parent, name, functools.partial(stories.from_stories, some))
        for name, some in (stories.by_split(files, named) if named else groups).items()
    ]


def split_of(name: str) -> str:
    """Returns the split that a whole word of a name mentions, the last if several do, or ""."""
    named = [_SPLIT_OF_NAME.get(word) for word in _words(name)]
    return next(filter(None, reversed(named)), "")


def marked_splits(files: Iterable[Path]) -> dict[Path, str]:
    """Returns the split that each file's name or folder plainly marks, or "" for none.

    The files are judged together, because a name can mention a split without meaning it. These
    names mark one:

    - `train.txt`, `train_data/`, `partial-train/`, `test_000.bin` and `ptb.train.txt`, always;
    - `news-train.txt`, beside `news.txt`, beside a name that marks a split, or if all the names
      mention one.

    So `the-night-train.txt` among other stories marks none. A file's own name comes first, then its
    folders from the inside out. The folder that holds all the files marks nothing.
    """
    places = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100
    if not places:
        return {}
    root = Path(os.path.commonpath([place.parent for place in places.values()]))
    parts = {file: place.relative_to(root).parts for file, place in places.items()}
    of_file = _marks({file.name for file in parts})
    of_folder = _marks({name for names in parts.values() for name in names[:-1]})
    marks = {}
    for file, (*folders, name) in parts.items():
        candidates = [of_file[name], *(of_folder[folder] for folder in reversed(folders))]
        marks[file] = next(filter(None, candidates), "")
    return marks


def _marks(names: set[str]) -> dict[str, str]:
    """Returns the split that each of some files' or folders' names marks among the others."""
    mentioned = {name: split_of(name) for name in names}
    subjects = {name: _subject(name) for name in names}
    splits_of_subject = collections.defaultdict(set)
    for name in names:
        splits_of_subject[subjects[name]].add(mentioned[name])
    marked = {
        name
        for name in names
        if mentioned[name]
        and (
            not subjects[name]
            or len(splits_of_subject[subjects[name]]) > 1
            or not _SPLIT_OF_NAME.keys().isdisjoint(name.lower().split("."))
        )
    }
    if marked or all(mentioned.values()):
        marked |= {name for name in names if _TITLE_WORDS.isdisjoint(subjects[name])}
    return {name: mentioned[name] if name in marked else "" for name in names}


def _subject(name: str) -> tuple[str, ...]:
    """Returns what a name says beside its split, its numbers and its ending."""
    words = _words(Path(name.removesuffix(".gz")).stem)
    return tuple(w for w in words if w not in _SPLIT_OF_NAME and w not in _NEUTRAL_WORDS)


def _words(name: str) -> list[str]:
    """Splits a name into lower-case words, also within `TrainData` and `testset`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()
    spaced = re.sub(r"(held|hold)[-_ ]out", r"\1out", spaced)
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=(data|set)(?![a-z]))", " ", spaced))
