"""What a folder, an archive or one file holds, by the role of each file."""

import collections
import dataclasses
import logging
import re
from pathlib import Path

from tfrl.errors import InputError
from tfrl.files.archives import is_collection, read_collection
from tfrl.files.reading import decode, read_bytes, suffix
from tfrl.rules.config import TripleOptions
from tfrl.rules.data.columns import record_unit
from tfrl.rules.data.names import clean
from tfrl.rules.data.triples import OTHER_FORMATS, SUFFIXES, Triples, read_triples
from tfrl.text.splits import assign_splits, marked_splits, split_of

_log = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")
_TRIPLES = ("facts", "train", "valid", "test", "train_facts", "test_facts")
_LISTS = ("entities", "relations", "query_vocabs", "domains")
_NEUTRAL_ENDING = re.compile(r"(?<=.)[-_ ](data|set|triples)$")
_NAMES_LOGGED = 20
# Files like CoDEx's `test_negatives.txt` are about a split, and do not hold its triples.
_NO_SPLIT = re.compile(
    r"(?<![a-z])(neg|negative|false|pred|prediction|result|answer|score|log|stat|config|info"
    r"|metadata|fact|entitie|vocab|readme|licen[cs]e)s?(?![a-z])|2id",
    re.IGNORECASE,
)
_FIRST_SUFFIXES = (".txt", ".tsv", ".csv", ".nt", ".ntriples")  # Those that tfrl 0.1 read.
_SYNONYMS = {
    "val": "valid",
    "dev": "valid",
    "validation": "valid",
    "kb_entities": "entities",
    "kb_relations": "relations",
}


@dataclasses.dataclass(frozen=True)
class Source:
    paths: dict[str, Path]
    triples: dict[str, Triples]  # A lone file has the role "train".
    lists: dict[str, list[str]]  # Lines, empty ones included.

    def listed(self, role: str) -> list[str]:
        return [line for line in self.lists.get(role, []) if line]


def read_source(
    path: Path, options: TripleOptions, is_language: bool = False, exact_names: bool = False
) -> Source:
    """Read a graph, and log which files of a folder or an archive are read and which are not.

    With `exact_names`, only the files that tfrl 0.1 knew are read, so its runs keep their splits.
    """
    if is_collection(path):
        paths: dict[str, Path] = {}

        def choose(names: list[Path]) -> list[Path]:
            paths.update(_roles(path, names, exact_names))
            _log_choice(path, names, paths)
            return list(paths.values())

        files = read_collection(path, choose)
    else:
        files, paths = {path: read_bytes(path, record_unit(path))}, {"train": path}
    tables = {role: paths[role] for role in _TRIPLES if role in paths}
    questions = [file for role, file in tables.items() if is_language and role in SPLITS]
    if "query_vocabs" in paths and not is_language:  # Which is refused with a better message.
        questions = list(tables.values())
    triples = read_triples({file: files[file] for file in tables.values()}, options, questions)
    texts = {
        role: decode(files[file], str(file), options.files.encoding)
        for role, file in paths.items()
        if role in _LISTS
    }
    return Source(
        paths,
        {role: triples[file] for role, file in tables.items()},
        {role: [clean(line) for line in text.split("\n")] for role, text in texts.items()},
    )


def would_be_read(graph: Path, file: Path) -> bool:
    """Tell whether a file, existing or new, would be part of the graph in a folder or spoil it."""
    graph, file = graph.resolve(), file.resolve()
    if not graph.is_dir() or graph not in file.parents[:2]:
        return False
    names = {name for pattern in ("*", "*/*") for name in graph.glob(pattern) if name.is_file()}
    try:
        visible = sorted(name for name in names | {file} if not name.name.startswith("."))
        return file in _roles(graph, visible).values()
    except InputError:
        return True


def _role(path: Path, exact: bool = False) -> str:
    """Return the role that a file's plain name gives it: `test` for `Test_data.tsv.gz`."""
    stem = Path(path.name.lower().removesuffix(".gz")).stem
    stem = stem if exact else _NEUTRAL_ENDING.sub("", stem)
    return _SYNONYMS.get(stem, stem)


def _marked_by_home(path: Path, names: list[Path]) -> dict[Path, dict[Path, str]]:
    """Return the files that `prepare` would take for splits, by the folder of their graph.

    That is a file's own folder, or the one above a folder like `test/` that holds only that split.
    """
    tables = [name for name in names if suffix(name) in (*SUFFIXES, *OTHER_FORMATS)]
    tables = [name for name in tables if _role(name) not in _LISTS]
    marks = marked_splits(name for name in tables if not _NO_SPLIT.search(name.name))
    whole = {name.parent for name in tables if _role(name) in _TRIPLES and name not in marks}
    whole |= {name.parent for name, split in marks.items() if split != split_of(name.parent.name)}
    homes: dict[Path, dict[Path, str]] = collections.defaultdict(dict)
    for name, split in marks.items():
        if split:
            homes[name.parent if name.parent in (path, *whole) else name.parent.parent][name] = (
                split
            )
    return homes


def _split_files(home: Path, marks: dict[Path, str]) -> list[tuple[str, Path]]:
    """Return the splits' files, without variants like `test_hard.txt` beside `test.txt`.

    A split that is only there in a format that is not read is kept, so that its reader refuses it.
    """
    readable = {split for name, split in marks.items() if suffix(name) in SUFFIXES}
    marks = {n: s for n, s in marks.items() if suffix(n) in SUFFIXES or s not in readable}
    plain = {_role(name, exact=True) for name in marks if name.parent == home} & set(SPLITS)
    kept = [
        name
        for name, split in marks.items()
        if _role(name) in SPLITS or split not in plain or split not in name.name.lower()
    ]
    return [(split or marks[name], name) for name, split in assign_splits(kept).items()]


def _check_deeper_splits(path: Path, home: Path, roles: dict[str, Path]) -> None:
    """Refuse to cut a split from the training triples if a folder too deep to read may hold it."""
    for folder in filter(Path.is_dir, path.glob("*/*")):
        if folder.is_relative_to(home) and folder != home:
            split = split_of(folder.relative_to(home).parts[0])
            if split and split not in roles:
                raise InputError(
                    f"{folder} may hold the {split} split, but lies too deep to be read. Move its"
                    f" file to {home}, and name it {split}."
                )


def _roles(path: Path, every_name: list[Path], exact: bool = False) -> dict[str, Path]:
    names = [n for n in every_name if suffix(n) in (_FIRST_SUFFIXES if exact else SUFFIXES)]
    marked = {} if exact else _marked_by_home(path, every_name)
    homes = sorted({name.parent for name in names if _role(name, exact) == "train"})
    if not exact:
        trained = [home for home, marks in marked.items() if "train" in marks.values()]
        homes = sorted([home for home in trained if home in homes] or trained)
    if not homes and len(names) != 1:
        raise InputError(
            f"{path}: holds no train file. Name the splits train, valid and test, ending in one of"
            f" {', '.join(SUFFIXES)}, or give the path of one file."
        )
    if len(homes) > 1 and path not in homes:
        raise InputError(f"{path}: holds several graphs, {homes[0]} and {homes[1]}. Give one.")
    home = path if path in homes else (homes or [names[0].parent])[0]
    found = _split_files(home, marked[home]) if homes and not exact else []
    for name in names if homes else []:
        role = _role(name, exact)
        wanted = name.parent == (home / "stats" if role == "domains" else home)
        if wanted and role in (*_TRIPLES, *_LISTS) and (exact or role not in SPLITS):
            found.append((role, name))
    roles = {} if homes else {"train": names[0]}
    for role, name in found:
        if roles.setdefault(role, name) != name:
            raise InputError(
                f"Both {roles[role]} and {name} are the {role} file. Join them, or move one away."
            )
    if not exact:
        for name in every_name:  # Triples in a format that is not read are refused by the reader.
            if name.parent == home and _role(name) in _TRIPLES and suffix(name) in OTHER_FORMATS:
                roles.setdefault(_role(name), name)
        _check_deeper_splits(path, home, roles)
    unused: tuple[str, ...] = ()
    if "facts" in roles:
        unused = ("train_facts", "test_facts")
    elif "train_facts" not in roles:  # Only the original's layout has lists of one name per line.
        unused = ("entities", "relations")
    return {role: name for role, name in roles.items() if role not in unused}


def _log_choice(path: Path, names: list[Path], roles: dict[str, Path]) -> None:
    read = ", ".join(f"{name.relative_to(path)} ({role})" for role, name in roles.items())
    _log.info("Reading %s from %s.", read, path)
    skipped = [str(name.relative_to(path)) for name in names if name not in roles.values()]
    deeper = (folder for folder in path.glob("*/*") if folder.is_dir())
    skipped += [f"{folder.relative_to(path)}/" for folder in deeper]
    if skipped:
        more = len(skipped) - _NAMES_LOGGED
        listing = ", ".join(skipped[:_NAMES_LOGGED]) + f" and {more:,} more" * (more > 0)
        _log.warning("Not read: %s. A split's file is named facts, train, valid or test.", listing)
