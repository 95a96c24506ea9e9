"""Works out what a table of triples means: its header, and its head, relation and tail columns.

It also refuses a table whose columns plainly hold something else, such as weights or dates.
"""

import collections
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions, Unit, decode, suffix
from tfrl.files.tables import WORKBOOK, csv_rows, detect_delimiter, table_rows
from tfrl.rules.config import TripleOptions
from tfrl.rules.graph import normalize_name

_log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # A line number, and cells without padding at the end.
ROLES = ("head", "relation", "tail")
HEADER_SEARCH_ROWS = 20
TAKEN_FOR_HEADER = "%s: %s is taken for a header. If it is a fact, give --header=no."
_USUAL_NAMES = (
    {"head", "subject", "source", "from", "src", "start", "entity1", "node1", "headentity"},
    {"relation", "predicate", "relationship", "rel", "edge", "type", "label", "property"},
    {"tail", "object", "target", "to", "dst", "end", "entity2", "node2", "tailentity"},
)
# Neo4j's own columns, in its exports and its imports. A node may have a property `type` too.
_NEO4J_NAMES = (r"_start|.*:START_ID(\(.*\))?", r"_type|.*:TYPE", r"_end|.*:END_ID(\(.*\))?")
_QUALIFIER = re.compile(r"(?<=.)(id|name|node|type)$")  # As in `source_id` and `edge_type`.
_INITIALS = (["h", "r", "t"], ["s", "p", "o"])
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?%?")
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4}|\d\d?/\d\d?/\d\d)([T ]\d\d?:\d\d.*)?"
)
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-", "?"}
_TRUTH_VALUES = {"yes", "no", "y", "n", "true", "false"}
_MANY_TIMES = 3
_FEW_ATTRIBUTES, _FEW_DATED_RELATIONS = 20, 10
_DECIMAL_SHARE = 0.1  # Of a column's distinct numbers, since many weights are whole.


class TableLayout(NamedTuple):
    """Where a table keeps its triples."""

    columns: list[int]  # The indices of the head, the relation and the tail.
    width: int
    header: list[str]  # It is empty if no header was recognised.
    skipped: int  # The number of rows before the first triple.
    is_guessed: bool  # Whether neither a flag nor the header names the relation's column.


def record_unit(path: Path) -> Unit:
    """Returns what the limit on a record's size applies to. A workbook has no lines."""
    return "" if suffix(path) == WORKBOOK else "line"


def read_rows(path: Path, data: bytes, options: FileOptions) -> Iterator[Row]:
    """Yields a table's filled rows. If most end in a full stop, as N-Triples do, it is left off."""
    found = _filled_rows(path, data, options)
    top = list(itertools.islice(found, HEADER_SEARCH_ROWS))
    ends = [cells[-1] for _, cells in top if len(cells) > 2]
    is_dotted = 2 * sum(map(_is_full_stop, ends)) > len(ends)
    for number, cells in itertools.chain(top, found):
        if is_dotted and len(cells) > 2 and _is_full_stop(cells[-1]):
            last = cells.pop()[:-1].rstrip()
            cells += [_unquoted(last)] if last else []
        yield number, cells


def _is_full_stop(cell: str) -> bool:
    return cell == "." or cell.endswith((" .", ">."))


def _filled_rows(path: Path, data: bytes, options: FileOptions) -> Iterator[Row]:
    if suffix(path) == WORKBOOK:
        found = table_rows(path, options, data)
    else:
        text = decode(data, str(path), options.encoding)
        tabbed = suffix(path) != ".csv" and "\t" in text and not options.delimiter
        delimiter = "\t" if tabbed else detect_delimiter(text, path, options)
        found = _tab_rows(text) if delimiter == "\t" else csv_rows(text, delimiter, path)
    for number, cells in found:
        cells = [normalize_name(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _tab_rows(text: str) -> Iterator[Row]:
    """Splits lines at tabs, and unquotes only whole cells, as spreadsheets write them.

    Graphs leave other quotes bare, as in `"Weird Al" Yankovic`.
    """
    for number, line in enumerate(text.split("\n"), 1):
        cells = line.split("\t")
        yield number, [_unquoted(cell) for cell in cells] if '"' in line else cells


def _unquoted(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def usual_columns(cells: Sequence[str]) -> list[int | None]:
    """Returns, for each role, the only column that has one of its usual names, or None."""
    names = [re.sub(r"[\s_:-]", "", cell.casefold()) for cell in cells]
    if names in _INITIALS:
        return [0, 1, 2]
    stems = [_QUALIFIER.sub("", name) for name in names]
    found = [
        [i for i, cell in enumerate(cells) if re.fullmatch(neo4j, cell)]
        or [i for i, name in enumerate(names) if name == role]
        or [i for i, name in enumerate(names) if name in usual]
        or [i for i, stem in enumerate(stems) if stem in usual]
        for role, usual, neo4j in zip(ROLES, _USUAL_NAMES, _NEO4J_NAMES, strict=True)
    ]
    return [columns[0] if len(columns) == 1 else None for columns in found]


def is_everyday_fact(cells: Sequence[str]) -> bool:
    """Tells whether a row is like `start antonym end`, whose ends are just two common words."""
    ends = [cell.casefold() for cell in cells[::2]]
    return len(cells) == 3 and ends == ["start", "end"] and usual_columns(cells)[1] is None


def _filled_columns(cells: Sequence[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell]


def find_layout(
    path: Path, top: Sequence[Row], options: TripleOptions, is_fact: Callable[[list[str]], bool]
) -> TableLayout:
    """Finds the header and the columns in a table's `top` rows.

    Leading rows of one cell are titles. `is_fact` tells whether the graph's other rows use a row's
    names. It reads them all, so it is called only in doubt.
    """
    fields = [options.head_field, options.relation_field, options.tail_field]
    wide = [index for index, (_, cells) in enumerate(top) if len(_filled_columns(cells)) > 1]
    if not wide:
        cause = f", line {top[0][0]}: one column, not three" if top else ": no triples"
        raise InputError(
            f"{path}{cause}. Each row must hold a head, a relation and a tail, separated by tabs,"
            " commas, semicolons or --delimiter."
        )
    header_row = None
    if options.header != "no":
        candidates = [top[index][1] for index in wide]
        found = _find_header(candidates, fields, is_fact)
        if found is not None:
            header_row = wide[found]
        elif options.header == "yes":
            header_row = wide[0]
    has_header = header_row is not None
    first = wide[0] if header_row is None else header_row
    number, cells = top[first]
    place = f"{path}, line {number}"
    if first:
        _log.info("%s: the text above line %d is skipped as a title.", path, number)

    listing = ", ".join(repr(cell[:40]) for cell in cells[:30])
    usual = usual_columns(cells) if has_header else [None] * 3
    given = [_find_column(field, cells) for field in fields]
    for role, field, column in zip(ROLES, fields, given, strict=True):
        if field and column is None:
            raise InputError(
                f"{place}: --{role}_field={field} is not one of its columns: {listing}."
            )
    chosen = [g if g is not None or u in given else u for g, u in zip(given, usual, strict=True)]
    spare = [column for column in _filled_columns(cells) if column not in chosen]
    open_roles = [role for role, column in zip(ROLES, chosen, strict=True) if column is None]
    if len(spare) < len(open_roles):
        raise InputError(f"{place}: needs a head, a relation and a tail, but holds {listing}.")
    if open_roles and len(spare) > len(open_roles):
        flags = ", ".join(f"--{role}_field" for role in open_roles)
        raise InputError(
            f"{place}: cannot tell which of {len(cells)} columns to read. Give {flags}, each a"
            f" name or a number from 1. The row holds {listing}."
        )
    columns = [spare.pop(0) if column is None else column for column in chosen]
    if len(set(columns)) < 3:
        raise InputError("--head_field, --relation_field and --tail_field must all differ.")
    header = cells if has_header else []
    if header and options.header == "auto":
        level = logging.WARNING if None in chosen else logging.INFO
        _log.log(level, TAKEN_FOR_HEADER, path, header)
    skipped = first + 1 if has_header else first
    return TableLayout(columns, len(cells), header, skipped, chosen[1] is None)


def _find_header(
    wide: Sequence[list[str]], fields: list[str], is_fact: Callable[[list[str]], bool]
) -> int | None:
    """Returns the index of the header among a table's first rows of several cells, if it has one.

    A row that `is_fact` is no header, unless it names all three columns. No header stands below a
    fact.
    """
    if named := [field for field in fields if field and not field.isdecimal()]:
        matches = (all(_find_column(field, cells) is not None for field in named) for cells in wide)
        return next((index for index, match in enumerate(matches) if match), None)
    for index, cells in enumerate(wide):
        head, relation, tail = usual_columns(cells)
        folded = {cell.casefold() for cell in cells}
        names_relation = index == 0 and folded & {"relation", "predicate"}
        if not (names_relation or None not in (head, tail)) or is_everyday_fact(cells):
            continue
        doubtful = wide[: index + 1] if None in (head, relation, tail) else wide[:index]
        if not any(map(is_fact, doubtful)):
            return index
    return None


def _find_column(field: str, cells: list[str]) -> int | None:
    """Returns the column that a flag gives by its name or by its number from 1, if there is one."""
    if field.isdecimal():
        return int(field) - 1 if 0 < int(field) <= len(cells) else None
    found = [
        i for i, cell in enumerate(cells) if cell.casefold() == normalize_name(field).casefold()
    ]
    return found[0] if field and len(found) == 1 else None


def check_columns(path: Path, triples: Sequence[list[str]], layout: TableLayout) -> None:
    """Refuses a table that is plainly an edge list with weights or dates, or in another order.

    `triples` holds the head, relation and tail columns. If a header names the relation's column,
    only its values are checked.
    """
    heads, middles, tails = map(set, triples)
    head, middle, tail = (column + 1 for column in layout.columns)
    confirm = f"If column {middle} does hold the relations, give --relation_field={middle}."

    def no_relations(place: int, kind: str, alternative: str = "") -> InputError:
        return InputError(
            f"{path}: column {layout.columns[place] + 1} holds {kind}"
            f" ({_examples(triples[place])}), so this looks like a list of edges without relations."
            f" Add a column that names each row's relation, in place of those {kind}."
            f" {alternative}{confirm}"
        )

    kinds = [_measurement_kind(column) for column in triples]
    if kinds[1]:
        raise no_relations(1, kinds[1])
    if not layout.is_guessed:
        return
    for place, others in ((2, heads), (0, tails)):
        if kinds[place] in ("", kinds[2 - place]):  # At both ends they are ids, like 1706.03762.
            continue
        can_be_dated = len(middles) <= _FEW_DATED_RELATIONS and not _mostly_in(middles, others)
        if kinds[place] == "numbers" or not can_be_dated:
            raise no_relations(place, kinds[place])

    has_weights = _are_weights(middles, heads | tails) or (layout.header and _are_integers(middles))
    outer = (2, tails, head, heads), (0, heads, tail, tails)
    for place, names, other, others in sorted(outer, key=lambda column: len(column[1])):
        number, (first, last) = layout.columns[place] + 1, sorted((middle, other))
        flags = f"--head_field={first} --relation_field={number} --tail_field={last}"
        if not _is_likelier_relation(names, middles, others):
            continue
        is_shared = _mostly_in(middles, others)
        if has_weights and not is_shared:
            raise no_relations(1, "numbers", f"If they are ids of entities, give {flags}. ")
        if not is_shared and _can_be_attributes(names, middles, others, len(triples[1])):
            message = "%s: column %d is read as the relations. If column %d holds them, give %s."
            _log.warning(message, path, middle, number, flags)
            return
        if _are_weights(names, middles | others):
            raise no_relations(place, "numbers")
        raise InputError(
            f"{path}: the columns do not look like head, relation and tail. Column {middle} has"
            f" {len(middles):,} names ({_examples(triples[1])}), and column {number} has"
            f" {len(names):,}. For that order give {flags}. {confirm}"
        )
    if has_weights:
        raise no_relations(1, "numbers")


def _measurement_kind(column: list[str]) -> str:
    """Returns "dates" or "numbers" if most rows hold those, or "". Integers alone may be ids."""
    counts = collections.Counter(column)
    present = _present(counts)
    half = sum(counts[name] for name in present) / 2
    if sum(counts[name] for name in filter(_DATE.fullmatch, present)) > half:
        return "dates"
    numbers = list(filter(_NUMBER.fullmatch, present))
    decimals = sum(not _INTEGER.fullmatch(name) for name in numbers)
    is_numeric = sum(counts[name] for name in numbers) > half
    return "numbers" if is_numeric and decimals >= _DECIMAL_SHARE * len(numbers) else ""


def _is_likelier_relation(names: set[str], middles: set[str], others: set[str]) -> bool:
    """Tells whether an outer column's names look more like relations than the middle column's.

    Relations are usually fewer than entities, and the same entities are usually heads and tails.
    """
    if _mostly_in(middles | others, middles & others) and names.isdisjoint(middles | others):
        return True
    if _mostly_in(middles, others):
        return len(names) < len(middles)
    are_ends_alike = _mostly_in(names | others, names & others)
    return _MANY_TIMES * len(names) < len(middles) and not are_ends_alike


def _can_be_attributes(values: set[str], middles: set[str], owners: set[str], rows: int) -> bool:
    """Tells whether rows may be like `p1 smokes yes`, with fewer values than relations.

    Attributes are few, or most owners have most of them.
    """
    if all(value.casefold() in _TRUTH_VALUES for value in _present(values)):
        return True
    is_dense = 2 * rows >= len(owners) * len(middles)
    return len(values) > 1 and (len(middles) <= _FEW_ATTRIBUTES or is_dense)


def _are_weights(names: set[str], entities: set[str]) -> bool:
    """Tells whether names are integers, other than the ids of a graph that has nothing but ids."""
    return _are_integers(names) and not _are_integers(entities)


def _are_integers(names: set[str]) -> bool:
    present = _present(names)
    return bool(present) and all(map(_INTEGER.fullmatch, present))


def _present(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.casefold() not in _MISSING]


def _mostly_in(names: set[str], others: set[str]) -> bool:
    return 2 * len(names & others) >= len(names)


def _examples(column: list[str]) -> str:
    return ", ".join(map(repr, itertools.islice(dict.fromkeys(column), 3)))
