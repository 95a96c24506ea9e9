"""Turns users' names and files into questions."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions, read_bytes
from tfrl.rules import columns
from tfrl.rules.graph import Ints, Questions
from tfrl.rules.reasoner import Reasoner

OPEN = -1  # The answer of an open question. If an entity is given, only that link is scored.
_ERRORS_WITH_SUGGESTIONS = 20


class BadRow(NamedTuple):
    """A row of a file of questions that cannot be answered."""

    names: list[str]  # Head, relation and tail, as it gives them.
    error: str


class QuestionFile(NamedTuple):
    """A file's questions. Its rows are numbered from 1, without any title or header."""

    questions: Questions
    numbers: list[int]  # Each question's row.
    bad_rows: dict[int, BadRow]


def question(
    model: Reasoner, head: str, relation: str, tail: str, place: str = "", suggest: bool = True
) -> Questions:
    """Turns names into one question, which asks for the end that is empty.

    `place` is where the user wrote it, for error messages. Without one, they name the flags.
    """
    topic = _topic(model, relation, place or "--relation", suggest)
    if not (head or tail):
        raise InputError(f"{place}: neither a head nor a tail. Give one of them.")
    head_id = model.entities.find(head, place or "--head", suggest) if head else OPEN
    tail_id = model.entities.find(tail, place or "--tail", suggest) if tail else OPEN
    if tail and (model.is_language or not head):
        return Questions(*np.array([[topic], [tail_id], [head_id]]))
    if model.is_language:
        raise InputError(f"{place or '--head'}: a question in words takes its entity as the tail.")
    return Questions(*np.array([[len(model.topics) + topic], [head_id], [tail_id]]))


def every_question(model: Reasoner, relation: str) -> Questions:
    """Returns a question for the tails of every entity, for one relation or all learned ones."""
    topics = np.array([_topic(model, relation, "--relation")]) if relation else model.learnt
    starts = np.flatnonzero(np.diff(model.scorer.graph.offsets))
    queries = np.repeat(topics if model.is_language else topics + len(model.topics), len(starts))
    return Questions(queries, np.tile(starts, len(topics)), np.full(len(queries), OPEN))


def stated_facts(model: Reasoner, relation: str) -> Ints:
    """Returns the graph's triples, for one relation or all learned ones."""
    if model.is_language:
        raise InputError(
            "--audit needs a model of the graph's relations, not of questions in words."
        )
    topics = [_topic(model, relation, "--relation")] if relation else model.learnt
    return model.triples[np.isin(model.triples[:, 1], topics)]


def read_questions(
    path: Path, model: Reasoner, relation: str, options: FileOptions
) -> QuestionFile:
    """Reads rows of head, relation and tail, with one end empty or `?`.

    `relation` stands in where a row has none. A row that cannot be answered is set aside with its
    error, and the file is refused only if no row can be.
    """
    if relation:
        _topic(model, relation, "--relation")
    rows = list(columns.read_rows(path, read_bytes(path, columns.record_unit(path)), options))
    layout, skipped = _question_header(rows[: columns.HEADER_SEARCH_ROWS], model)
    asked, bad_rows = {}, dict[int, BadRow]()
    for number, (line, cells) in enumerate(rows[skipped:], 1):
        place = f"{path}, line {line}"
        # Without a header, two cells are a head and a relation, or a relation and a tail.
        shifted = (
            len(cells) == 2 and cells[0] in model.topics.ids and cells[1] not in model.topics.ids
        )
        picked = layout or ([None, 0, 1] if shifted else [0, 1, 2])
        names = [cells[c] if c is not None and c < len(cells) else "" for c in picked]
        head, named, tail = ("" if name == "?" else name for name in names)
        named = named or relation
        try:
            if not layout and len(cells) > 3:
                raise InputError(
                    f"{place}: {len(cells)} columns. Add a header: head, relation, tail."
                )
            if not named:
                raise InputError(
                    f"{place}: no relation. Write head, relation, tail, or give --relation."
                )
            suggest = len(bad_rows) < _ERRORS_WITH_SUGGESTIONS
            asked[number] = question(model, head, named, tail, place, suggest)
        except InputError as error:
            bad_rows[number] = BadRow([head, named, tail], str(error))
    if bad_rows and not asked:
        raise InputError(f"{bad_rows[1].error} No row of the file can be answered.")
    if not asked:
        raise InputError(f"{path}: no questions. Write a row like `alice,uncle,?` for each.")
    return QuestionFile(Questions.concatenate(asked.values()), list(asked), bad_rows)


def _question_header(top: Sequence[columns.Row], model: Reasoner) -> tuple[list[int | None], int]:
    """Returns the columns that a header names, and how many rows precede the questions."""
    for index, (_, cells) in enumerate(top):
        usual = columns.usual_columns(cells)
        # A column may be called `type`, and so may a relation. `start,antonym,end` is a question.
        if "?" in cells or (usual[1] is None and not model.topics.ids.keys().isdisjoint(cells)):
            break
        exact = {cell.casefold() for cell in cells} & set(columns.ROLES)
        if usual.count(None) < 2 or (index == 0 and exact):
            return usual, index + 1
    return [], 0


def _topic(model: Reasoner, relation: str, place: str, suggest: bool = True) -> int:
    """Returns the id of a relation, and refuses one that the model was not trained on."""
    topic = model.topics.find(relation, place, suggest)
    if topic not in model.learnt:
        learnt = ", ".join(repr(model.topics[t]) for t in itertools.islice(model.learnt, 10))
        raise InputError(
            f"{place}: the model learned no rules for {relation!r}. Ask about {learnt}."
        )
    return topic
