"""Rules as text: for people, for the original's scripts, for Prolog and for AnyBURL."""

import dataclasses
import functools
import json
import re
import string
import urllib.parse
from collections.abc import Iterator, Sequence

from tfrl.rules.outputs.measures import Rule, inverted
from tfrl.rules.outputs.weights import Body


@dataclasses.dataclass(frozen=True)
class Notation:
    """Query q < len(topics) asks for the head of topic q, and len(topics) + q for its tail."""

    topics: Sequence[str]
    relations: Sequence[str]

    def readable(self, topic: int, body: Body) -> str:
        """`uncle(X, Y) <- brother(X, A), father(A, Y)`, for a body that leads from X to Y."""
        atoms = [f"{_shown(name)}({head}, {tail})" for head, name, tail in self._atoms(body)]
        return f"{_shown(self.topics[topic])}(X, Y) <- {', '.join(atoms) or 'X = Y'}"

    def from_head(self, query: int, body: Body) -> tuple[int, Body]:
        """The topic, and a query's body as it leads from X to Y."""
        asks_tail, topic = divmod(query, len(self.topics))
        return topic, body if asks_tail else inverted(body, len(self.relations))

    def query_name(self, query: int) -> str:
        is_inverse, topic = divmod(query, len(self.topics))
        return self._inverse * is_inverse + self.topics[topic]

    def original(self, query: int, body: Body) -> str:
        """`uncle(C, A) <-- father(B, A), brother(C, B)`, where A is the start entity."""
        letters, atoms = string.ascii_uppercase, []
        for step, operator in enumerate(body):
            is_inverse, relation = divmod(operator, len(self.relations))
            name = _shown(self._inverse * is_inverse + self.relations[relation])
            atoms.append(f"{name}({letters[step + 1]}, {letters[step]})")
        head = f"{_shown(self.query_name(query))}({letters[len(body) or 1]}, A)"
        return f"{head} <-- {', '.join(atoms) or 'equal(B, A)'}"

    def prolog(self, rule: Rule, irreflexive: bool) -> str:
        """Names are data, never predicates: a relation may be called `shell` or `is`."""
        goals = [f"fact({h}, {_atom(name)}, {t})" for h, name, t in self._atoms(rule.body)]
        goals = (goals or ["X = Y"]) + ["X \\== Y"] * irreflexive
        head = f"inferred(X, {_atom(self.topics[rule.topic])}, Y, {rule.measure.precision:.4f})"
        return f"{head} :- {', '.join(goals)}."

    def anyburl(self, rule: Rule) -> str:
        atoms = ", ".join(f"{_token(name)}({h},{t})" for h, name, t in self._atoms(rule.body))
        figures = f"{rule.measure.pairs}\t{rule.measure.support}\t{rule.measure.precision:.6f}"
        return f"{figures}\t{_token(self.topics[rule.topic])}(X,Y) <= {atoms}"

    def _atoms(self, body: Body) -> Iterator[tuple[str, str, str]]:
        variables = ["X", *string.ascii_uppercase[: len(body) - 1], "Y"]
        for step, operator in enumerate(body):
            forward, relation = divmod(operator, len(self.relations))
            head, tail = variables[step : step + 2][:: 1 if forward else -1]
            yield head, self.relations[relation], tail

    @functools.cached_property
    def _inverse(self) -> str:
        """The original's prefix, made longer while some relation's name starts with it."""
        prefix = "inv_"
        while any(name.startswith(prefix) for name in self.relations):
            prefix += "_"
        return prefix


def _shown(name: str) -> str:
    plain = name.isprintable() and not re.search(r'[(),"]', name)
    return name if plain else json.dumps(name, ensure_ascii=False)


def _atom(name: str) -> str:
    escaped = re.sub(r"[\\']", r"\\\g<0>", name)
    return "'" + "".join(c if c.isprintable() else f"\\x{ord(c):x}\\" for c in escaped) + "'"


def _token(name: str) -> str:
    """AnyBURL's format has no quoting."""
    return re.sub(r"[\s(),]", lambda match: urllib.parse.quote(match[0]), name)
