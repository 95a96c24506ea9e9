"""Answer questions with a `neural-lp` run, and show the paths behind each answer.

  One question:   --relation=uncle --head=alice     (or --tail; with both, that link is judged)
  A file of them: --queries=questions.csv           (rows like alice,uncle,? and ?,uncle,bob)
  All new links:  --relation=uncle --all --min_confidence=0.9

The last two write CSV, to --output or to standard output."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.bin.flags import Given, require
from tfrl.errors import InputError
from tfrl.files.atomic import write_text
from tfrl.files.tables import TABLES, table
from tfrl.rules.config import AnswerConfig, TripleOptions
from tfrl.run.progress import progress_bar
from tfrl.settings import Settings, setting

if TYPE_CHECKING:
    from tfrl.rules.asking.answering import Answer, Answerer, Proof
    from tfrl.rules.data.graph import Questions

_log = logging.getLogger(__name__)

_FOR_ALL = {"top_k": 0, "min_confidence": 0.5, "known": False}
_COLUMNS = ("head", "relation", "tail", "score", "confidence", "known", "rule", "proofs")


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    model: str = setting("", "A `neural-lp` run's folder.")
    relation: str = setting("", "The relation asked about.")
    head: str = setting("", "Ask for the tails of this entity.")
    tail: str = setting("", "Ask for the heads of this entity.")
    queries: str = setting("", "A table of questions: head, relation, tail, with one end empty.")
    all: bool = setting(False, "List every new link of --relation, or of every relation.")
    output: str = setting("", "A .csv or .tsv file for the answers.")
    answers: AnswerConfig = AnswerConfig()
    graph: str = setting("", "Apply the rules to this graph instead of the run's own.")
    triples: TripleOptions = TripleOptions()


def run(options: Options, given: Given) -> dict[str, Any]:
    _check(options)
    from tfrl.rules.asking.answering import Answerer
    from tfrl.rules.asking.questions import every_question, question, read_questions
    from tfrl.rules.asking.reasoner import Reasoner

    model, config = Reasoner.read(Path(options.model)), options.answers
    _log.info("Using epoch %d of %s.", model.epoch, options.model)
    if options.graph:
        model = model.on_graph(Path(options.graph), options.triples)
    if options.all:
        model, questions = model.sweeping(), every_question(model, options.relation)
        config = AnswerConfig.from_flat(_FOR_ALL | given.values)
    elif options.queries:
        files = options.triples.files
        questions = read_questions(Path(options.queries), model, options.relation, files)
    else:
        questions = question(model, options.head, options.relation, options.tail)
    answerer = Answerer(model, config)
    if options.all or options.queries:
        return _in_bulk(answerer, questions, options)
    [(_, answers)] = answerer.answer(questions)
    if options.output:
        _write(options, list(_rows(answerer, questions, 0, answers)))
    print("\n".join(_lines(answers)) or "No rule reaches an answer.")
    listed = [a._asdict() | {"proofs": [proof._asdict() for proof in a.proofs]} for a in answers]
    return {"answers": listed}


def _check(options: Options) -> None:
    require(model=options.model)
    if options.all + bool(options.queries) + bool(options.head or options.tail) != 1:
        raise InputError("Give one of --head or --tail, --queries and --all.")
    if options.head or options.tail:
        require(relation=options.relation)
    output = Path(options.output)
    if options.output and output.suffix.lower() not in TABLES:
        raise InputError(f"--output must end in one of {', '.join(TABLES)}.")
    inputs = (Path(name).resolve() for name in (options.queries, options.graph) if name)
    if options.output and output.resolve() in inputs:
        raise InputError(f"{output} is an input, and would be lost. Change --output.")


def _in_bulk(answerer: "Answerer", questions: "Questions", options: Options) -> dict[str, Any]:
    count, links, rows = len(questions.starts), 0, {}
    with progress_bar("asking", count, "question") as bar:
        for number, answers in answerer.answer(questions):
            if answers or not options.all:
                rows[number] = list(_rows(answerer, questions, number, answers))
            links += len(answers)
            bar.update()
    ordered = [row for number in sorted(rows) for row in rows[number]]
    if options.all:
        ordered.sort(key=lambda row: -float(row[_COLUMNS.index("confidence")]))
    _write(options, ordered)
    _log.info("%d answers to %d questions.", links, count)
    return {"questions": count, "links": links, "output": options.output}


def _write(options: Options, rows: list[list[str]]) -> None:
    width = len(_COLUMNS) if options.all else None
    rows = [row[:width] for row in ([*_COLUMNS, "question", "rank"], *rows)]
    text = table(rows, "\t" if options.output.lower().endswith(".tsv") else ",")
    if options.output:
        write_text(Path(options.output), text)
    else:
        print(text, end="")


def _rows(
    answerer: "Answerer", questions: "Questions", number: int, answers: list["Answer"]
) -> Iterator[list[str]]:
    """A question without answers keeps a row, with no figures."""
    model, (query, start, wanted) = answerer.model, (column[number] for column in questions)
    asks_tail, topic = divmod(query, len(model.topics))

    def link(answer: str) -> list[str]:
        return [answer, model.topics[topic], model.entities[start]][:: -1 if asks_tail else 1]

    for rank, answer in enumerate(answers, 1):
        figures = f"{answer.score:.6g}", f"{answer.confidence:.4f}", str(answer.known).lower()
        proofs = " | ".join(f"{p.contribution:.4g}: {_path(p)}" for p in answer.proofs)
        yield [
            *link(answer.entity),
            *figures,
            answer.proofs[0].rule,
            proofs,
            str(number + 1),
            str(rank),
        ]
    if not answers:
        yield [*link(model.entities[wanted] if wanted >= 0 else ""), *[""] * 5, str(number + 1), ""]


def _lines(answers: list["Answer"]) -> Iterator[str]:
    for rank, answer in enumerate(answers, 1):
        figures = f"score {answer.score:.3g}, confidence {answer.confidence:.2f}"
        yield f"{rank}. {answer.entity}: {figures}{' (known)' * answer.known}"
        for proof in answer.proofs:
            yield f"  {proof.contribution:8.3g}  {proof.rule}\n{'':12}{_path(proof)}"
        if unlisted := answer.paths - len(answer.proofs):
            yield f"  {answer.rest:8.3g}  from {unlisted:,} more"


def _path(proof: "Proof") -> str:
    return (
        ", ".join(f"{relation}({head}, {tail})" for head, relation, tail in proof.path) or "itself"
    )
