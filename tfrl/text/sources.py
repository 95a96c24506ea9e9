"""What a path names: which files, how each is read, and which split it belongs to.

A corpus's usable pairs, or just its articles.
"""

import collections
import contextlib
import dataclasses
import functools
import logging
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfrl.errors import InputError
from tfrl.files import tables
from tfrl.files.reading import (
    Unit,
    decode,
    expand_glob,
    format_paths,
    read_bytes,
    read_stream,
    refuse_pointer,
    suffix,
    visible_entries,
    visible_files,
)
from tfrl.files.tables import JSON_LINES, TABLES, WORKBOOK
from tfrl.text import examples as rows
from tfrl.text import formats as parallel
from tfrl.text import formats as records
from tfrl.text import formats as stories
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, Wanted
from tfrl.text.formats import side_of
from tfrl.text.patterns import clean_text, is_blank
from tfrl.text.splits import SPLITS, assign_splits, marked_splits, split_of, text_key

_log = logging.getLogger(__name__)

_BIN, _STORY, _JSON, _PARQUET = ".bin", ".story", ".json", ".parquet"
_TFRECORD = (".tfrecord", ".tfrecords")
_ENDINGS = (*JSON_LINES, _JSON, *TABLES, WORKBOOK, _PARQUET, *_TFRECORD, _BIN, _STORY)
# What Hugging Face, TFDS and Kaggle write about a corpus.
_DESCRIPTION = re.compile(r"(dataset_(infos?|dict)|(dataset-)?metadata|features|state)\.json")
_DATASET_SPLITS = tuple(f"{split}.jsonl" for split in SPLITS)
_DATASET_OTHERS = ("dataset.json", "orthography.json", "vocab", "tokens")
_KNOWN = (
    f"A corpus file's name ends in {', '.join(_ENDINGS)}, or one of those and .gz. Two files of"
    " lines are named like train.src and train.tgt, or given to `prepare` with --abstract_file."
)


class Source(NamedTuple):
    path: Path
    split: str  # May be empty.
    read: Callable[[CorpusOptions, Wanted], Iterable[Example]]  # Rows with empty texts too.
    files: tuple[Path, ...]  # All that `read` opens.

    @property
    def is_tokenized(self) -> bool:
        return format_of(self.path) == _BIN


def format_of(file: Path) -> str:
    """One of the endings, or "". TFDS numbers its shards after the ending."""
    ending = re.sub(r"-\d+-of-\d+$", "", suffix(file))
    return ending if ending in _ENDINGS else ""


def find_sources(
    pattern: str, abstract_file: str = "", url_lists: str = "", options: CorpusOptions | None = None
) -> list[Source]:
    """Returns the sources of a file, a folder or a glob. There is at least one.

    A warning names whatever else the pattern covers. What `prepare` wrote is read only if there is
    nothing else. `options` serve to tell a corpus's files from other tables in its folder.
    """
    path, options = Path(pattern), options or CorpusOptions()
    if abstract_file:
        return [_pair(path, Path(abstract_file), split_of(path.name))]
    named = expand_glob(pattern)
    files = _gathered(named, options, False) or _gathered(named, options, True)
    if not files:
        raise InputError(f"{pattern}: no corpus file is here. {_KNOWN}")
    singles = [file for file in files if format_of(file) not in ("", _STORY)]
    pairs = _pairs([file for file in files if not format_of(file)])
    tales = [file for file in files if format_of(file) == _STORY]
    _check_story_names(tales)
    # A story's own name is a title or a hash, so only its folder can mark its split.
    stand_ins = {
        folder: folder / f"*{_STORY}" for folder in sorted({file.parent for file in tales})
    }
    splits = assign_splits([*singles, *(articles for articles, _ in pairs), *stand_ins.values()])

    found = [file_source(file, splits[file]) for file in singles]
    found += [_pair(articles, summaries, splits[articles]) for articles, summaries in pairs]
    lists = Path(url_lists) if url_lists else path / "url_lists"
    story_splits = {file: splits[stand_ins[file.parent]] for file in tales}
    found += _stories(story_splits, lists, bool(url_lists))
    used = [*files, lists] if tales and lists.is_dir() else files
    if unread := _unread(named, used):
        _log.warning("No examples are read from %s.", format_paths(unread, limit=20))
    return found


def files_read(sources: Iterable[Source]) -> list[Path]:
    """Returns the sources' files, with a folder in place of the stories in it."""
    files = (file for source in sources for file in source.files)
    return list(dict.fromkeys(f.parent if format_of(f) == _STORY else f for f in files))


def file_source(file: Path, split: str = "") -> Source:
    """For a file that has a format."""
    return Source(file, split, functools.partial(_read, file), (file,))


def is_dataset(folder: Path) -> bool:
    """Tells whether `prepare` wrote this folder, even if its manifest has been damaged since."""
    manifest = folder / "dataset.json"
    return _is_ours(manifest) or (manifest.is_file() and _is_ours(folder / "tokens/pieces.json"))


def _is_ours(document: Path) -> bool:
    with contextlib.suppress(OSError), document.open("rb") as file:
        return bool(re.match(rb'{\s*"format": "tfrl ', file.read(100)))
    return False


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
        found = tables.parquet_rows(file)
    elif ending in _TFRECORD:
        found = records.tfrecord_rows(file)
    else:
        found = tables.json_rows(file, options.files)
    return rows.from_objects(file, found, options, wanted)


def _gathered(named: Sequence[Path], options: CorpusOptions, with_prepared: bool) -> list[Path]:
    """Returns the files to read. A run's are left out, unless they were named one by one."""
    holds_dataset = functools.cache(is_dataset)
    holds_run = functools.cache(lambda folder: _is_ours(folder / "settings.json"))
    prepared = _DATASET_OTHERS if with_prepared else (*_DATASET_OTHERS, *_DATASET_SPLITS)

    def is_prepared(file: Path) -> bool:
        return any(x.name in prepared and holds_dataset(x.parent) for x in (file, file.parent))

    def inputs(folder: Path, deep: bool) -> list[Path]:
        return [
            file
            for file in visible_files(folder, deep)
            if not is_prepared(file)
            and not any(map(holds_run, file.parents[: len(file.parts) - len(folder.parts) - 1]))
        ]

    files = []
    for one in named:
        if len(named) > 1 and holds_run(one):
            continue
        if not one.is_dir():
            files += [] if is_prepared(one) else [one]
        elif own := _of_corpus(inputs(one, False), options):
            # Its folders often hold the same examples again, so only another split is taken.
            folders = [entry for entry in visible_entries(one) if entry.is_dir()]
            marks = marked_splits([*own, *(folder / _STORY for folder in folders)])
            taken = {"", *(marks[file] for file in own)}
            others = [folder for folder in folders if marks[folder / _STORY] not in taken]
            files += own + [f for x in others for f in _of_corpus(inputs(x, True), options)]
        else:
            files += _of_corpus(inputs(one, True), options)
    return files


def _of_corpus(files: Sequence[Path], options: CorpusOptions) -> list[Path]:
    """Returns those of a folder's files that hold examples.

    JSON beside other formats, and any table beside named splits, may be something else, such as
    statistics or Kaggle's sample submission. Such a file counts if it has the corpus's columns.
    """
    plain = [file for file in files if not format_of(file)]
    halves = {file for pair in parallel.pair_up(plain, []) for file in pair}
    halves |= set(filter(parallel.side_of, plain))
    known = [file for file in files if format_of(file) and not _DESCRIPTION.fullmatch(file.name)]
    marks = marked_splits([file for file in (*known, *halves) if format_of(file) != _STORY])
    has_marks = any(marks.values())
    doubtful = {
        file
        for file in known
        if format_of(file) != _STORY and not marks[file] and (has_marks or format_of(file) == _JSON)
    }
    if len(doubtful) == len(known) and not halves:
        return known
    # Beside held-out files alone, an unmarked table is the training data, whatever its faults.
    if "train" not in marks.values():
        doubtful = {file for file in doubtful if format_of(file) == _JSON}
    return sorted([*(f for f in known if f not in doubtful or _has_examples(f, options)), *halves])


def _has_examples(file: Path, options: CorpusOptions) -> bool:
    with contextlib.suppress(InputError):
        return next(_read(file, options, Wanted()), None) is not None
    return False


def _unread(named: Iterable[Path], read: Collection[Path]) -> list[Path]:
    """Returns the files, and the whole folders, among or below `named` that gave nothing."""
    used = set(read)
    folders = {
        folder for parent in {file.parent for file in used} for folder in (parent, *parent.parents)
    }

    def below(paths: Iterable[Path]) -> Iterator[Path]:
        for path in paths:
            if path in folders:
                yield from below(visible_entries(path))
            elif path not in used:
                yield path

    return list(below(named))


def _check_story_names(files: Sequence[Path]) -> None:
    """Refuses raw and tokenized stories side by side."""
    first: dict[tuple[str, str], Path] = {}
    for file in files:
        other = first.setdefault((file.name, split_of(file.parent.name)), file)
        if other != file:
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
    read = functools.partial(parallel.from_parallel, articles, summaries)
    return Source(articles, split, read, (articles, summaries))


def _stories(splits: Mapping[Path, str], lists: Path, needs_lists: bool) -> list[Source]:
    named = {f: s for f in lists.glob("*.txt") if (s := split_of(f.name))} if splits else {}
    if needs_lists and not named:
        raise InputError(
            f"--url_lists={lists} is for .story files, and must be a folder with files like"
            " all_train.txt and all_test.txt."
        )
    groups: dict[str, list[Path]] = collections.defaultdict(list)
    for file, split in splits.items():
        groups[split].append(file)
    return [
        Source(some[0].parent, name, functools.partial(stories.from_stories, some), tuple(some))
        for name, some in (stories.by_split(list(splits), named) if named else groups).items()
    ]


@dataclasses.dataclass(frozen=True)
class Pairs:
    examples: list[Example]
    skipped: collections.Counter[str]  # By cause.


def read_pairs(sources: Sequence[Source], options: CorpusOptions, group_field: str = "") -> Pairs:
    """The examples that have both texts. There is at least one."""
    pairs = Pairs([], collections.Counter())
    for source in sources:
        examples = list(source.read(options, Wanted(group_field=group_field)))
        if not examples and len(sources) > 1:
            _log.warning("%s is empty, and is skipped.", source.path)
        for example in examples:
            if is_blank(example.article):
                pairs.skipped["no article"] += 1
            elif is_blank(example.abstract):
                pairs.skipped["no reference summary"] += 1
            else:
                pairs.examples.append(example)
    place = f"{sources[0].path}" + f" and {len(sources) - 1} more files" * (len(sources) > 1)
    causes = describe_skipped(pairs.skipped)
    if not pairs.examples:
        found = f"no usable rows ({causes})" if causes else "empty"
        raise InputError(f"{place}: {found}. Each row needs an article and its summary.")
    if causes:
        _log.warning("%s: skipped %d rows: %s.", place, pairs.skipped.total(), causes)
    return pairs


def without_held_out(training: Pairs, held_out: Iterable[Example], place: str) -> Pairs:
    """Drops and counts the training examples whose article is also in a held-out split."""
    held = {text_key(example.article) for example in held_out}
    kept = [example for example in training.examples if text_key(example.article) not in held]
    if not kept:
        raise InputError(
            f"{place}: every training article is also in the valid or test split. Give each split"
            " its own rows, or give `tfrl prepare` one file to divide."
        )
    if dropped := len(training.examples) - len(kept):
        _log.warning("%s: dropped %d training rows that are also held out.", place, dropped)
    return Pairs(kept, training.skipped + collections.Counter({"a held-out article": dropped}))


def describe_skipped(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} with {cause}" for cause, count in skipped.items())


def article_files(path: Path) -> list[Path]:
    """A folder stands for all its files, except those of summaries."""
    if not path.is_dir():
        return [path]
    files = visible_files(path, True)
    if summaries := [file for file in files if not format_of(file) and side_of(file) == "tgt"]:
        _log.warning("Files of summaries are not read: %s.", format_paths(summaries, limit=20))
    return [file for file in files if file not in summaries]


def read_articles(file: Path, options: CorpusOptions, lines: bool | None) -> list[Example]:
    """Every row, the empty too. Plain text is one article, unless `lines` or its name say so."""
    if format_of(file):
        return list(file_source(file).read(options, Wanted(abstracts=False)))
    if lines is None and (lines := side_of(file) == "src"):
        _log.info("%s: reading an article from each line. --nolines changes that.", file)
    unit: Unit = "line" if lines else "text"
    if file == Path("-"):
        name, data = "stdin", read_stream(sys.stdin.buffer, Path("stdin"), unit)
    else:
        name, data = str(file), read_bytes(file, unit)
    text = decode(data, name, options.files.encoding)
    if not lines:
        return [Example(name, clean_text(text))]
    rows = enumerate(text.removesuffix("\n").split("\n"), 1)
    return [Example(f"{name}:{number}", clean_text(line)) for number, line in rows]
