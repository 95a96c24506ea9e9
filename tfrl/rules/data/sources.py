"""What a folder, an archive or one file holds, by the role of each file."""

import dataclasses
from pathlib import Path

from tfrl.errors import InputError
from tfrl.files.archives import is_collection, read_collection
from tfrl.files.reading import decode, read_bytes, suffix
from tfrl.rules.config import TripleOptions
from tfrl.rules.data.names import clean
from tfrl.rules.data.triples import SUFFIXES, Triples, read_triples

_TRIPLES = ("facts", "train", "valid", "test", "train_facts", "test_facts")
_LISTS = ("entities", "relations", "query_vocabs", "domains")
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
        """Only the original's layout is sure to have one name per line."""
        original = {"facts", "train_facts"} & self.triples.keys()
        return [line for line in self.lists.get(role, []) if line and original]


def read_source(path: Path, options: TripleOptions) -> Source:
    if is_collection(path):
        files = read_collection(path, lambda names: list(_roles(path, names).values()))
        paths = _roles(path, list(files))
    else:
        files, paths = {path: read_bytes(path)}, {"train": path}
    tables = {role: paths[role] for role in _TRIPLES if role in paths}
    triples = read_triples({file: files[file] for file in tables.values()}, options)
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


def _role(path: Path) -> str:
    stem = Path(path.name.lower().removesuffix(".gz")).stem
    return _SYNONYMS.get(stem, stem)


def _roles(path: Path, names: list[Path]) -> dict[str, Path]:
    names = [name for name in names if suffix(name) in SUFFIXES]
    homes = sorted({name.parent for name in names if _role(name) == "train"})
    if not homes and len(names) == 1:
        return {"train": names[0]}
    if not homes:
        raise InputError(
            f"{path}: holds no train file. Name the splits train, valid and test, ending in one of"
            f" {', '.join(SUFFIXES)}, or give the path of one file."
        )
    if len(homes) > 1 and path not in homes:
        raise InputError(f"{path}: holds several graphs, {homes[0]} and {homes[1]}. Give one.")
    roles: dict[str, Path] = {}
    for name in names:
        role = _role(name)
        wanted = name.parent == (homes[0] / "stats" if role == "domains" else homes[0])
        if wanted and role in (*_TRIPLES, *_LISTS) and roles.setdefault(role, name) != name:
            raise InputError(f"Both {roles[role]} and {name} are the {role} file. Remove one.")
    return roles
