"""What a folder, an archive or one file holds, by the role of each file."""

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

_log = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")
_TRIPLES = ("facts", "train", "valid", "test", "train_facts", "test_facts")
_LISTS = ("entities", "relations", "query_vocabs", "domains")
_NEUTRAL_ENDING = re.compile(r"(?<=.)[-_ ](data|set|triples)$")
_NAMES_LOGGED = 20
_SYNONYMS = {
    "val": "valid",
    "dev": "valid",
    "validation": "valid",
    "training": "train",
    "testing": "test",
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


def read_source(path: Path, options: TripleOptions, is_language: bool = False) -> Source:
    """Read a graph, and log which files of a folder or an archive are read and which are not."""
    if is_collection(path):
        paths: dict[str, Path] = {}

        def choose(names: list[Path]) -> list[Path]:
            paths.update(_roles(path, names))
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


def _role(path: Path) -> str:
    """Return the role that a file's name gives it: `test` for `Test_data.tsv.gz`."""
    stem = Path(path.name.lower().removesuffix(".gz")).stem
    stem = _NEUTRAL_ENDING.sub("", stem)
    return _SYNONYMS.get(stem, stem)


def _roles(path: Path, every_name: list[Path]) -> dict[str, Path]:
    names = [name for name in every_name if suffix(name) in SUFFIXES]
    homes = sorted({name.parent for name in names if _role(name) == "train"})
    if not homes and len(names) != 1:
        raise InputError(
            f"{path}: holds no train file. Name the splits train, valid and test, ending in one of"
            f" {', '.join(SUFFIXES)}, or give the path of one file."
        )
    if len(homes) > 1 and path not in homes:
        raise InputError(f"{path}: holds several graphs, {homes[0]} and {homes[1]}. Give one.")
    roles = {} if homes else {"train": names[0]}
    home = path if path in homes else (homes or [names[0].parent])[0]
    for name in names if homes else []:
        role = _role(name)
        wanted = name.parent == (home / "stats" if role == "domains" else home)
        if wanted and role in (*_TRIPLES, *_LISTS) and roles.setdefault(role, name) != name:
            raise InputError(f"Both {roles[role]} and {name} are the {role} file. Remove one.")
    for name in every_name:  # A split in a format that is not read is refused by its reader.
        if name.parent == home and _role(name) in _TRIPLES and suffix(name) in OTHER_FORMATS:
            roles.setdefault(_role(name), name)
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
