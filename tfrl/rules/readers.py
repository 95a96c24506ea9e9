"""Reads a graph's triples as names, from a table, an RDF file, a folder or an archive.

Each file of a folder has a *role*, such as "train", "facts" or "entities", which its name tells.
"""

import collections
import dataclasses
import functools
import itertools
import logging
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import pyoxigraph

from tfrl.errors import InputError
from tfrl.files.reading import (
    MAX_NESTING,
    FileOptions,
    decode,
    is_collection,
    read_bytes,
    read_collection,
    suffix,
    too_deep,
)
from tfrl.files.tables import WORKBOOK
from tfrl.rules import columns
from tfrl.rules.config import TripleOptions
from tfrl.rules.graph import normalize_name
from tfrl.text.splits import assign_splits, marked_splits, split_of

_log = logging.getLogger(__name__)

_RDF_FORMATS = {
    ".nt": pyoxigraph.RdfFormat.N_TRIPLES,
    ".ntriples": pyoxigraph.RdfFormat.N_TRIPLES,
    ".ttl": pyoxigraph.RdfFormat.TURTLE,
}
_XSD_STRING = "http://www.w3.org/2001/XMLSchema#string"
_OPENING, _CLOSING = "<<(", ")>>"  # They enclose a triple within a triple.
# This matches those two, and the strings, IRIs and comments in which they mean nothing.
_TOKEN = re.compile(
    r"""<<\(|\)>>|\\.|("{3}|'{3}|"|')(?:\\.?|(?!\1)[^\\])*+(?:\1|\Z)|<[^<>\n]*+>|#[^\n]*+""",
    re.DOTALL,
)
_RANDOM_LABEL = re.compile(r"_:[0-9a-f]{20,32}\b")

_SUFFIXES = (".txt", ".tsv", ".csv", WORKBOOK, *_RDF_FORMATS)
_OTHER_FORMATS = (".rdf", ".owl", ".xml", ".json", ".jsonl", ".xls", ".ods", ".parquet")
_ID_SPACE = re.compile(r".*:(?:START|END)_ID\((.+)\)")

SPLITS = ("train", "valid", "test")
_TRIPLE_ROLES = ("facts", "train", "valid", "test", "train_facts", "test_facts")
_LIST_ROLES = ("entities", "relations", "query_vocabs", "domains")
_NEUTRAL_ENDING = re.compile(r"(?<=.)[-_ ](data|set|triples)$")
_NAMES_LOGGED = 20
# Files like CoDEx's `test_negatives.txt` are about a split, and do not hold its triples.
_NO_SPLIT = re.compile(
    r"(?<![a-z])(neg|negative|false|pred|prediction|result|answer|score|log|stat|config|info"
    r"|metadata|fact|entitie|vocab|readme|licen[cs]e)s?(?![a-z])|2id",
    re.IGNORECASE,
)
_RELEASED_SUFFIXES = (".txt", ".tsv", ".csv", ".nt", ".ntriples")  # Those that tfrl 0.1 read.
_SYNONYMS = {
    "val": "valid",
    "dev": "valid",
    "validation": "valid",
    "kb_entities": "entities",
    "kb_relations": "relations",
}


class Triples(NamedTuple):
    """The triples of one file, as three columns of names."""

    heads: list[str]
    relations: list[str]
    tails: list[str]


@dataclasses.dataclass(frozen=True)
class GraphFiles:
    """The files of one graph, by their roles."""

    paths: dict[str, Path]
    triples: dict[str, Triples]  # A lone file has the role "train".
    lists: dict[str, list[str]]  # The lines of each list of names, empty ones included.

    def listed(self, role: str) -> list[str]:
        """Returns the names in a list such as `entities.txt`, or nothing if there is none."""
        return [line for line in self.lists.get(role, []) if line]


def read_source(
    path: Path, options: TripleOptions, is_language: bool = False, exact_names: bool = False
) -> GraphFiles:
    """Reads a graph, and logs which files of a folder or an archive are read and which are not.

    With `exact_names`, only the files that tfrl 0.1 knew are read, so its runs keep their splits.
    """
    if is_collection(path):
        paths: dict[str, Path] = {}

        def choose(names: list[Path]) -> list[Path]:
            paths.update(_assign_roles(path, names, exact_names))
            _log_choice(path, names, paths)
            return list(paths.values())

        files = read_collection(path, choose)
    else:
        files, paths = {path: read_bytes(path, columns.record_unit(path))}, {"train": path}
    tables = {role: paths[role] for role in _TRIPLE_ROLES if role in paths}
    questions = [file for role, file in tables.items() if is_language and role in SPLITS]
    if "query_vocabs" in paths and not is_language:  # The caller refuses that more clearly.
        questions = list(tables.values())
    triples = _read_triples({file: files[file] for file in tables.values()}, options, questions)
    texts = {
        role: decode(files[file], str(file), options.files.encoding)
        for role, file in paths.items()
        if role in _LIST_ROLES
    }
    return GraphFiles(
        paths,
        {role: triples[file] for role, file in tables.items()},
        {role: [normalize_name(line) for line in text.split("\n")] for role, text in texts.items()},
    )


def read_labels(path: Path, options: FileOptions) -> dict[str, str]:
    """Reads a table whose first column holds ids, and whose second holds their labels.

    A header needs no handling, since it labels an id that no graph has.
    """
    if suffix(path) in (*_OTHER_FORMATS, *_RDF_FORMATS):
        raise InputError(f"{path}: labels must be a table. Save ids and labels as TSV or CSV.")
    labels: dict[str, str] = {}
    for number, cells in columns.read_rows(
        path, read_bytes(path, columns.record_unit(path)), options
    ):
        if len(cells) > 1 and cells[1] and labels.setdefault(cells[0], cells[1]) != cells[1]:
            raise InputError(f"{path}, line {number}: {cells[0]!r} has a second label. Keep one.")
    if not labels:
        raise InputError(f"{path}: no labels. Write an id and its label in each row.")
    return labels


def would_be_read(graph: Path, file: Path) -> bool:
    """Tells whether a file, existing or new, would be part of the graph in a folder or spoil it."""
    graph, file = graph.resolve(), file.resolve()
    if not graph.is_dir() or graph not in file.parents[:2]:
        return False
    names = {name for pattern in ("*", "*/*") for name in graph.glob(pattern) if name.is_file()}
    try:
        visible = sorted(name for name in names | {file} if not name.name.startswith("."))
        return file in _assign_roles(graph, visible).values()
    except InputError:
        return True


def _role(path: Path, exact: bool = False) -> str:
    """Returns the role that a file's plain name gives it: `test` for `Test_data.tsv.gz`."""
    stem = Path(path.name.lower().removesuffix(".gz")).stem
    stem = stem if exact else _NEUTRAL_ENDING.sub("", stem)
    return _SYNONYMS.get(stem, stem)


def _splits_by_root(path: Path, names: list[Path]) -> dict[Path, dict[Path, str]]:
    """Returns the files that `prepare` would take for splits, by the root folder of their graph.

    That is a file's own folder, or the one above a folder like `test/` that holds only that split.
    """
    tables = [name for name in names if suffix(name) in (*_SUFFIXES, *_OTHER_FORMATS)]
    tables = [name for name in tables if _role(name) not in _LIST_ROLES]
    splits = marked_splits(name for name in tables if not _NO_SPLIT.search(name.name))
    whole = {name.parent for name in tables if _role(name) in _TRIPLE_ROLES and name not in splits}
    whole |= {name.parent for name, split in splits.items() if split != split_of(name.parent.name)}
    roots: dict[Path, dict[Path, str]] = collections.defaultdict(dict)
    for name, split in splits.items():
        if split:
            root = name.parent if name.parent in (path, *whole) else name.parent.parent
            roots[root][name] = split
    return roots


def _split_files(root: Path, splits: dict[Path, str]) -> list[tuple[str, Path]]:
    """Returns the splits' files, without variants like `test_hard.txt` beside `test.txt`.

    A split that is only there in a format that is not read is kept, so that its reader refuses it.
    """
    readable = {split for name, split in splits.items() if suffix(name) in _SUFFIXES}
    splits = {n: s for n, s in splits.items() if suffix(n) in _SUFFIXES or s not in readable}
    plain = {_role(name, exact=True) for name in splits if name.parent == root} & set(SPLITS)
    kept = [
        name
        for name, split in splits.items()
        if _role(name) in SPLITS or split not in plain or split not in name.name.lower()
    ]
    return [(split or splits[name], name) for name, split in assign_splits(kept).items()]


def _check_deeper_splits(path: Path, root: Path, roles: dict[str, Path]) -> None:
    """Refuses to hold out training triples for a split that a deeper folder may hold."""
    for folder in filter(Path.is_dir, path.glob("*/*")):
        if folder.is_relative_to(root) and folder != root:
            split = split_of(folder.relative_to(root).parts[0])
            if split and split not in roles:
                raise InputError(
                    f"{folder} may hold the {split} split, but lies too deep to be read. Move its"
                    f" file to {root}, and name it {split}."
                )


def _assign_roles(path: Path, every_name: list[Path], exact: bool = False) -> dict[str, Path]:
    """Returns the file to read for each role, and refuses a folder that leaves that unclear."""
    names = [n for n in every_name if suffix(n) in (_RELEASED_SUFFIXES if exact else _SUFFIXES)]
    splits_by_root = {} if exact else _splits_by_root(path, every_name)
    roots = sorted({name.parent for name in names if _role(name, exact) == "train"})
    if not exact:
        with_train = [root for root, splits in splits_by_root.items() if "train" in splits.values()]
        roots = sorted([root for root in with_train if root in roots] or with_train)
    if not roots and len(names) != 1:
        raise InputError(
            f"{path}: holds no train file. Name the splits train, valid and test, ending in one of"
            f" {', '.join(_SUFFIXES)}, or give the path of one file."
        )
    if len(roots) > 1 and path not in roots:
        raise InputError(f"{path}: holds several graphs, {roots[0]} and {roots[1]}. Give one.")
    root = path if path in roots else (roots or [names[0].parent])[0]
    found = _split_files(root, splits_by_root[root]) if roots and not exact else []
    for name in names if roots else []:
        role = _role(name, exact)
        wanted = name.parent == (root / "stats" if role == "domains" else root)
        if wanted and role in (*_TRIPLE_ROLES, *_LIST_ROLES) and (exact or role not in SPLITS):
            found.append((role, name))
    roles = {} if roots else {"train": names[0]}
    for role, name in found:
        if roles.setdefault(role, name) != name:
            raise InputError(
                f"Both {roles[role]} and {name} are the {role} file. Join them, or move one away."
            )
    if not exact:
        for name in every_name:  # Triples in a format that is not read are refused by the reader.
            is_here = name.parent == root and _role(name) in _TRIPLE_ROLES
            if is_here and suffix(name) in _OTHER_FORMATS:
                roles.setdefault(_role(name), name)
        _check_deeper_splits(path, root, roles)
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
        listing = ", ".join(skipped[:_NAMES_LOGGED]) + (f" and {more:,} more" if more > 0 else "")
        _log.warning("Not read: %s. A split's file is named facts, train, valid or test.", listing)


def _read_triples(
    files: Mapping[Path, bytes], options: TripleOptions, questions: Collection[Path] = ()
) -> dict[Path, Triples]:
    """Reads the files together, since all of them tell what a first row or a column is.

    The middle column of the files in `questions` holds questions in words, and not relations.
    """
    for path in files:
        if suffix(path) in _OTHER_FORMATS:
            raise InputError(
                f"{path}: this format is not read. Save it as TSV, CSV, .xlsx, Turtle or N-Triples."
            )
    tables = [path for path in files if suffix(path) not in _RDF_FORMATS]

    def every_row() -> Iterator[list[str]]:
        for path in tables:
            yield from (cells for _, cells in columns.read_rows(path, files[path], options.files))

    recurring = functools.cache(lambda: _recurring_middles(every_row()))

    def is_fact(row: list[str]) -> bool:
        """Tells whether other rows use this row's relation, or an end of a `head ... tail`."""
        if len(row) > 2 and row[1] in recurring():
            return True
        if len(row) != 3 or columns.usual_columns(row) != [0, None, 2]:
            return False
        ends = set(row[::2])
        return any(cells != row and not ends.isdisjoint(cells[::2]) for cells in every_row())

    result, layouts = {}, {}
    for path, data in files.items():
        if path in tables:
            rows = columns.read_rows(path, data, options.files)
            top = list(itertools.islice(rows, columns.HEADER_SEARCH_ROWS))
            layouts[path] = layout = columns.find_layout(path, top, options, is_fact)
            names = _table_names(path, itertools.chain(top[layout.skipped :], rows), layout)
        else:
            names = _rdf_names(path, decode(data, str(path), options.files.encoding))
        flat = [sys.intern(name) for name in names]
        if not flat:
            raise InputError(f"{path}: no triples. Check the file.")
        result[path] = Triples(flat[0::3], flat[1::3], flat[2::3])

    doubtful = [path for path in tables if options.header == "auto" and not layouts[path].header]
    for path in [path for path in doubtful if _starts_with_header(result[path], result)]:
        header = [column.pop(0) for column in result[path]]
        _log.warning(columns.TAKEN_FOR_HEADER, path, header)
    unchecked = [] if options.relation_field else [p for p in tables if p not in questions]
    if unchecked:  # The largest file shows it best, and all are read alike.
        largest = max(unchecked, key=lambda path: len(result[path].heads))
        columns.check_columns(largest, result[largest], layouts[largest])
    for path, layout in layouts.items():
        result[path] = _in_id_spaces(result[path], layout)
    return result


def _recurring_middles(rows: Iterable[list[str]]) -> set[str]:
    """Returns the names that stand second in two different rows, as a relation's name does."""
    first_rows: dict[str, list[str]] = {}
    recurring = set()
    for cells in rows:
        if len(cells) > 2 and first_rows.setdefault(cells[1], cells) != cells:
            recurring.add(cells[1])
    return recurring


def _starts_with_header(triples: Triples, files: Mapping[Path, Triples]) -> bool:
    """Tells whether the first row's names occur in no later row, though some relation recurs."""
    first = [column[0] for column in triples]
    later = (itertools.islice(column, 1, None) for other in files.values() for column in other)
    return (
        not columns.is_everyday_fact(first)
        and all(map(set(first).isdisjoint, later))
        and len(set(triples.relations)) < len(triples.heads)
    )


def _in_id_spaces(triples: Triples, layout: columns.TableLayout) -> Triples:
    """Keeps apart the ids of Neo4j's `:START_ID(Person)` and `:END_ID(Movie)`, if any are equal."""
    ends = [layout.header[column] for column in layout.columns[::2] if layout.header]
    spaces = [match[1] for match in map(_ID_SPACE.fullmatch, ends) if match]
    if len(set(spaces)) < 2 or set(triples.heads).isdisjoint(triples.tails):
        return triples
    heads = [f"{spaces[0]}:{name}" for name in triples.heads]
    return Triples(heads, triples.relations, [f"{spaces[1]}:{name}" for name in triples.tails])


def _table_names(
    path: Path, rows: Iterator[columns.Row], layout: columns.TableLayout
) -> Iterator[str]:
    """Yields the head, the relation and the tail of each row in turn."""
    nodes = 0
    for number, cells in rows:
        if cells == layout.header:  # Files were joined.
            continue
        if len(cells) > layout.width:
            raise InputError(
                f"{path}, line {number}: {len(cells)} columns, but the first row has"
                f" {layout.width}. Put a name that holds the separator in quotes."
            )
        names = [cells[column] if column < len(cells) else "" for column in layout.columns]
        if all(names):
            yield from names
        elif layout.header and not any(names):  # Neo4j exports nodes and edges as one table.
            nodes += 1
        else:
            missing = names.index("")
            raise InputError(
                f"{path}, line {number}: no {columns.ROLES[missing]} in column"
                f" {layout.columns[missing] + 1}. Complete the row, or remove it."
            )
    if nodes:
        _log.info("%s: %d node rows, with no head, relation or tail, are skipped.", path, nodes)


def _rdf_names(path: Path, text: str) -> Iterator[str]:
    """Yields the subject, the predicate and the object of each RDF triple in turn."""
    _check_nesting(path, text)
    # The parser gives each `[]` a random label, but a run must find the same names on every read.
    written, labels = set(_RANDOM_LABEL.findall(text)), dict[str, str]()

    def stable_label(label: re.Match[str]) -> str:
        if label[0] in written:
            return label[0]
        return labels.setdefault(label[0], f"_:{path.name.partition('.')[0]}#{len(labels) + 1}")

    syntax = _RDF_FORMATS[suffix(path)]
    try:
        for quad in pyoxigraph.parse(text, syntax, lenient=True):
            for term in (quad.subject, quad.predicate, quad.object):
                yield _bare_name(term) or normalize_name(_RANDOM_LABEL.sub(stable_label, str(term)))
    except SyntaxError as error:
        cause = str(error.msg).partition(": ")[2] or error.msg
        raise InputError(
            f"{path}, line {error.lineno}: not {syntax.name} ({cause}). A triple is like"
            " `<a> <r> <b> .`"
        ) from None


def _bare_name(term: object) -> str:
    """Returns the text of an IRI or a plain string, or "" if a term keeps its RDF spelling."""
    if isinstance(term, pyoxigraph.Literal) and term.datatype.value == _XSD_STRING:
        return normalize_name(term.value)
    return normalize_name(term.value) if isinstance(term, pyoxigraph.NamedNode) else ""


def _check_nesting(path: Path, text: str) -> None:
    """Refuses deeply nested triples, since thousands of levels overflow the parser's stack."""
    if text.count(_OPENING) <= MAX_NESTING:
        return
    depth = 0
    for token in _TOKEN.finditer(text):
        depth = max(depth + {_OPENING: 1, _CLOSING: -1}.get(token[0], 0), 0)
        if depth > MAX_NESTING:
            line = text.count("\n", 0, token.start()) + 1
            raise too_deep(f"{path}, line {line}")
