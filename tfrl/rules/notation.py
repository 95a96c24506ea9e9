"""Writes rules in tfrl's notation, in AnyBURL's and in Prolog, and reads the first two."""

import dataclasses
import functools
import json
import re
import string
import urllib.parse
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfrl.errors import InputError
from tfrl.interop import neural_lp
from tfrl.rules.graph import Names, normalize_name

Body = tuple[int, ...]  # Operators, in the order in which they are applied.
VARIABLE = -1  # It stands in the place of an entity's id.

_NAME = r'\s*("(?:\\.|[^"\\])*"|[^(),"]+)\s*'
_ATOM = re.compile(rf"{_NAME}\({_NAME},{_NAME}\)\s*")
_ARROW = re.compile(r"(<-|<=|:-)\s*")
_EXAMPLE = "lives_in(X, Y) <- works_at(X, A), based_in(A, Y)"
_MAX_LENGTH, _MAX_ATOMS = 4000, 12


class Rule(NamedTuple):
    """A rule that concludes `topic(head, tail)`. At most one of those two is an entity.

    If both are variables, this is a chain rule, and its body is a path from X to Y. Otherwise the
    body starts at the one variable, and leads to the entity `end`, or to any.
    """

    topic: int
    body: Body
    head: int = VARIABLE
    tail: int = VARIABLE
    end: int = VARIABLE

    @property
    def constant(self) -> int:
        """The entity in the conclusion, or `VARIABLE` for a chain rule."""
        return max(self.head, self.tail)


def inverted(body: Body, relations: int) -> Body:
    """Returns the same path, walked from its other end."""
    return tuple((operator + relations) % (2 * relations) for operator in reversed(body))


class DoesNotApply(InputError):
    """A well-formed rule that cannot fire on this graph, as when it names an entity of another."""


@dataclasses.dataclass(frozen=True)
class Notation:
    """Writes and reads rules.

    Query q < len(topics) asks for the head of topic q, and len(topics) + q for its tail.
    """

    topics: Names
    relations: Names
    entities: Names

    def chain(self, query: int, body: Body) -> Rule:
        """Returns the rule that a query follows by this body, from its start to its answer."""
        asks_tail, topic = divmod(query, len(self.topics))
        return Rule(topic, body if asks_tail else inverted(body, len(self.relations)))

    def readable(self, rule: Rule) -> str:
        """Returns a text like `uncle(X, Y) <- brother(X, A), father(A, Y)`."""
        head, *body = (f"{_shown(r)}({h}, {t})" for h, r, t in self._atoms(rule, _shown_constant))
        return f"{head} <- {', '.join(body) or ('X = Y' if rule.constant < 0 else 'true')}"

    def original_names(self) -> tuple[list[str], list[str]]:
        """Returns what the original's notation calls each query and each operator."""
        queries = neural_lp.with_inverses(self.topics, self.relations)
        operators = neural_lp.with_inverses(self.relations, self.relations)
        return list(map(_shown, queries)), list(map(_shown, operators))

    def prolog(self, rule: Rule, precision: float, irreflexive: bool) -> str:
        """Returns a clause whose names are data, since a relation may be called `shell` or `is`."""
        (head, topic, tail), *body = self._atoms(rule, _atom)
        goals = [f"fact({h}, {_atom(name)}, {t})" for h, name, t in body]
        goals = (goals or ["X = Y"]) + [f"{head} \\== {tail}"] * irreflexive
        return f"inferred({head}, {_atom(topic)}, {tail}, {precision:.4f}) :- {', '.join(goals)}."

    def anyburl(self, rule: Rule, pairs: int, support: int) -> str:
        """Returns a line of AnyBURL's rule files."""
        head, *body = (f"{_token(r)}({h},{t})" for h, r, t in self._atoms(rule, _token_constant))
        return f"{pairs}\t{support}\t{support / pairs:.6f}\t{head} <= {', '.join(body)}"

    def _atoms(self, rule: Rule, write: Callable[[str], str]) -> Iterator[tuple[str, str, str]]:
        """Yields the conclusion, and then the body's atoms. `write` spells an entity's name."""

        def term(entity: int, variable: str) -> str:
            return variable if entity == VARIABLE else write(self.entities[entity])

        yield term(rule.head, "X"), self.topics[rule.topic], term(rule.tail, "Y")
        terms = ["X" if rule.head == VARIABLE else "Y", *string.ascii_uppercase[: len(rule.body)]]
        terms[-1] = "Y" if rule.constant == VARIABLE else term(rule.end, terms[-1])
        for step, operator in enumerate(rule.body):
            forward, relation = divmod(operator, len(self.relations))
            head, tail = terms[step : step + 2][:: 1 if forward else -1]
            yield head, self.relations[relation], tail

    def parse(self, text: str, place: str) -> Rule:
        """Reads what `readable` or `anyburl` writes. The body's atoms may be in any order."""
        (topic, *ends), *atoms = _split(text, place)
        topic_id = self.topics.find(_spelling(topic, self.topics), place)
        variables = [term for term in ends if _is_variable(term)]
        if not variables or ends[0] == ends[1]:
            raise DoesNotApply(f"{place}: a conclusion needs a variable, and two different ends.")
        body, visited = [], variables[:1]
        while atoms:
            following = [atom for atom in atoms if visited[-1] in atom[1:]]
            if len(following) != 1 or not _is_variable(visited[-1]):
                raise _no_path(place)
            atoms.remove(following[0])
            name, first, second = following[0]
            relation = self.relations.find(_spelling(name, self.relations), place)
            body.append(relation + len(self.relations) * (first == visited[-1]))
            visited.append(second if first == visited[-1] else first)
        is_open_chain = len(variables) == 2 and visited[-1] != variables[1]
        if len(set(visited)) < len(visited) or (is_open_chain and (body or "=" not in text[-4:])):
            raise _no_path(place)
        head, tail, end = (self._entity(term, place) for term in (*ends, visited[-1]))
        return Rule(topic_id, tuple(body), head, tail, end)

    def _entity(self, term: str, place: str) -> int:
        if _is_variable(term):
            return VARIABLE
        name = _spelling(term, self.entities)
        if name not in self.entities.ids:
            raise DoesNotApply(f"{place}: no entity is named {name!r}.")
        return self.entities.ids[name]


def _split(text: str, place: str) -> list[tuple[str, ...]]:
    """Returns the relation and the two terms of the conclusion, and of each atom of the body."""
    unreadable = InputError(
        f"{place}: not a rule. Write it like `{_EXAMPLE}`, with double quotes around a name that"
        " holds a comma or a bracket."
    )
    if len(text) > _MAX_LENGTH:
        raise InputError(f"{place}: a rule has more than {_MAX_LENGTH:,} characters. Shorten it.")
    atom = _ATOM.match(text)
    if not atom or not (arrow := _ARROW.match(text, atom.end())):
        raise unreadable
    atoms, rest = [atom], text[arrow.end() :].strip()
    if rest not in ("", "true", "X = Y"):
        rest = "," + rest
        while rest not in ("", "."):
            if not rest.startswith(",") or not (atom := _ATOM.match(rest, 1)):
                raise unreadable
            atoms.append(atom)
            rest = rest[atom.end() :]
    if len(atoms) > _MAX_ATOMS + 1:
        raise InputError(f"{place}: a rule's body has more than {_MAX_ATOMS} atoms. Shorten it.")
    return [tuple(name.strip() for name in atom.groups()) for atom in atoms]


def _no_path(place: str) -> InputError:
    return InputError(
        f"{place}: the body must be one path from a variable of the conclusion, and must end at its"
        f" other variable if it has two. Write it like `{_EXAMPLE}`."
    )


def _is_variable(term: str) -> bool:
    return len(term) == 1 and term in string.ascii_uppercase


def _spelling(text: str, names: Names) -> str:
    """Undoes the quotes of `_shown`, the encoding of `_token`, or a CSV cell's apostrophe."""
    if text.startswith('"'):
        try:
            return normalize_name(json.loads(text))
        except ValueError:
            return text
    if text in names.ids:
        return text
    spellings = [normalize_name(x) for x in (text, urllib.parse.unquote(text), text[1:])]
    return next((x for x in spellings[: 2 + text.startswith("'")] if x in names.ids), text)


@functools.lru_cache(maxsize=2**16)  # A file of rules names few things, but very often.
def _shown(name: str) -> str:
    plain = name.isprintable() and not re.search(r'[(),"]', name)
    return name if plain else json.dumps(name, ensure_ascii=False)


def _shown_constant(name: str) -> str:
    return json.dumps(name) if _is_variable(name) else _shown(name)


@functools.lru_cache(maxsize=2**16)
def _atom(name: str) -> str:
    escaped = re.sub(r"[\\']", r"\\\g<0>", name)
    return "'" + "".join(c if c.isprintable() else f"\\x{ord(c):x}\\" for c in escaped) + "'"


@functools.lru_cache(maxsize=2**16)
def _token(name: str) -> str:
    """Percent-encodes a name's separators, since AnyBURL's format has no quoting."""
    return re.sub(r'[\s(),"]', lambda match: urllib.parse.quote(match[0]), name)


def _token_constant(name: str) -> str:
    """AnyBURL takes any name of one character for a variable."""
    return "".join(f"%{byte:02X}" for byte in name.encode()) if len(name) == 1 else _token(name)
