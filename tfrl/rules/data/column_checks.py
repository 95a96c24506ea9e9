"""Checks that a table's columns can be a head, a relation and a tail."""

import collections
import itertools
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfrl.errors import InputError
from tfrl.rules.data.columns import Layout

_log = logging.getLogger(__name__)

_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?%?")
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4}|\d\d?/\d\d?/\d\d)([T ]\d\d?:\d\d.*)?"
)
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-", "?"}
_TRUTH_VALUES = {"yes", "no", "y", "n", "true", "false"}
_MANY_TIMES = 3
_FEW_ATTRIBUTES, _FEW_DATED_RELATIONS = 20, 10
_DECIMAL_SHARE = 0.1  # Of a column's distinct numbers. Many scores and weights are whole.


def check_columns(path: Path, triples: Sequence[list[str]], layout: Layout) -> None:
    """Refuse a table that is plainly an edge list with weights or dates, or in another order.

    `triples` holds the head, relation and tail columns. If a header names the relation's column,
    only its values are checked.
    """
    heads, middles, tails = map(set, triples)
    head, middle, tail = (column + 1 for column in layout.columns)
    confirm = f"If column {middle} does hold the relations, give --relation_field={middle}."

    def no_relations(place: int, kind: str, alternative: str = "") -> InputError:
        return InputError(
            f"{path}: column {layout.columns[place] + 1} holds {kind} ({_shown(triples[place])}),"
            " so this looks like a list of edges without relations. Add a column that names each"
            f" row's relation, in place of those {kind}. {alternative}{confirm}"
        )

    kinds = [_measurements(column) for column in triples]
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
            f" {len(middles):,} names ({_shown(triples[1])}), and column {number} has"
            f" {len(names):,}. For that order give {flags}. {confirm}"
        )
    if has_weights:
        raise no_relations(1, "numbers")


def _measurements(column: list[str]) -> str:
    """Return "dates" or "numbers" if most rows hold those, or "". Integers alone may be ids."""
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
    """Tell whether an outer column's names look more like relations than the middle column's.

    Relations are usually fewer than entities, and the same entities are usually heads and tails.
    """
    if _mostly_in(middles | others, middles & others) and names.isdisjoint(middles | others):
        return True
    if _mostly_in(middles, others):
        return len(names) < len(middles)
    are_ends_alike = _mostly_in(names | others, names & others)
    return _MANY_TIMES * len(names) < len(middles) and not are_ends_alike


def _can_be_attributes(values: set[str], middles: set[str], owners: set[str], rows: int) -> bool:
    """Tell whether rows may be like `p1 smokes yes`, with fewer values than relations.

    Attributes are few, or most owners have most of them.
    """
    if all(value.casefold() in _TRUTH_VALUES for value in _present(values)):
        return True
    is_dense = 2 * rows >= len(owners) * len(middles)
    return len(values) > 1 and (len(middles) <= _FEW_ATTRIBUTES or is_dense)


def _are_weights(names: set[str], entities: set[str]) -> bool:
    """Tell whether names are integers, other than the ids of a graph that has nothing but ids."""
    return _are_integers(names) and not _are_integers(entities)


def _are_integers(names: set[str]) -> bool:
    present = _present(names)
    return bool(present) and all(map(_INTEGER.fullmatch, present))


def _present(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.casefold() not in _MISSING]


def _mostly_in(names: set[str], others: set[str]) -> bool:
    return 2 * len(names & others) >= len(names)


def _shown(column: list[str]) -> str:
    return ", ".join(map(repr, itertools.islice(dict.fromkeys(column), 3)))
