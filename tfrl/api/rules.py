"""Asking a rule model."""

import os
from pathlib import Path

from tfrl.errors import InputError
from tfrl.rules.asking.answering import Answer, Answerer
from tfrl.rules.asking.questions import question
from tfrl.rules.asking.reasoner import Reasoner
from tfrl.rules.config import AnswerConfig, TripleOptions


class Rules:
    def __init__(
        self, run: str | os.PathLike[str], *, graph: str | os.PathLike[str] | None = None
    ) -> None:
        """Loads a `neural-lp` run. With `graph`, its rules apply to those triples instead."""
        self._model = Reasoner.read(Path(run))
        if graph is not None:
            self._model = self._model.on_graph(Path(graph), TripleOptions())

    def ask(
        self, relation: str, *, head: str = "", tail: str = "", top_k: int = 10
    ) -> list[Answer]:
        """The best entities for the end that is left out. With both ends, that link is judged."""
        if not (head or tail):
            raise InputError("Give a head, a tail, or both.")
        asked = question(self._model, head, relation, tail, "Rules.ask")
        [(_, answers)] = Answerer(self._model, AnswerConfig(top_k)).answer(asked)
        return answers
