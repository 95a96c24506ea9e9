"""Answer questions with a `neural-lp` run, and show the paths behind each answer.

  One question:   --relation=uncle --head=alice     (or --tail; with both, that link is judged)
  A file of them: --queries=questions.csv           (rows like alice,uncle,? and ?,uncle,bob)
  All new links:  --relation=uncle --all --min_confidence=0.9

The last two write CSV, to --output or to standard output."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.errors import InputError
from tfrl.files.guards import check_output, may_be_moved_data, namesakes
from tfrl.files.tables import TABLES, to_csv
from tfrl.files.writing import write_text
from tfrl.flags import Given, require
from tfrl.rules.config import AnswerConfig, TripleOptions, read_flags
from tfrl.settings import Settings, setting
from tfrl.training.metrics import progress_bar

if TYPE_CHECKING:
    from tfrl.rules.ask import Answer, Answerer, Proof, QuestionFile
    from tfrl.rules.graph import Questions

_log = logging.getLogger(__name__)

_FOR_ALL = {"top_k": 0, "min_confidence": 0.5, "known": False}
_COLUMNS = ("head", "relation", "tail", "score", "confidence", "known", "rule", "proofs")
_QUESTION_COLUMNS = (*_COLUMNS, "question", "rank")
_NO_ANSWER = ("",) * (len(_COLUMNS) - 3)
_ERRORS_LOGGED = 5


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
    _check(options, given)
    from tfrl.rules.ask import Answerer, every_question, question, read_questions
    from tfrl.rules.reasoner import Reasoner

    model = Reasoner.read(Path(options.model))
    _log.info("Using epoch %d of %s.", model.epoch, options.model)
    if options.graph:
        model = model.on_graph(Path(options.graph), options.triples)
    if options.all:
        answerer = Answerer(model.sweeping(), AnswerConfig.from_flat(_FOR_ALL | given.values))
        return _sweep(answerer, every_question(model, options.relation), options)
    answerer = Answerer(model, options.answers)
    if options.queries:
        file = read_questions(Path(options.queries), model, options.relation, options.triples.files)
        return _answer_file(answerer, file, options)
    questions = question(model, options.head, options.relation, options.tail)
    [(_, answers)] = answerer.answer(questions)
    if options.output:
        _write(options, [_QUESTION_COLUMNS, *_ranked(_rows(answerer, questions, 0, answers), 1)])
    print("\n".join(_lines(answers)) or "No rule reaches an answer.")
    listed = [a._asdict() | {"proofs": [proof._asdict() for proof in a.proofs]} for a in answers]
    return {"answers": listed}


def _check(options: Options, given: Given) -> None:
    require(model=options.model)
    if options.all + bool(options.queries) + bool(options.head or options.tail) != 1:
        raise InputError("Give one of --head or --tail, --queries and --all.")
    if options.head or options.tail:
        require(relation=options.relation)
    unused = TripleOptions().flat().keys() & given.values.keys()
    if options.queries:
        unused -= options.triples.files.flat().keys()
    if unused and not options.graph:
        raise InputError(
            f"--{min(unused)} says how to read --graph, which is not given. Give --graph, or leave"
            f" --{min(unused)} out."
        )
    if options.output:
        _check_output(Path(options.output), options)


def _check_output(output: Path, options: Options) -> None:
    """Refuses an output that would replace or change the questions, a graph or the run."""
    from tfrl.rules.readers import would_be_read

    if output.suffix.lower() not in TABLES:
        raise InputError(f"--output must end in one of {', '.join(TABLES)}.")
    if output.is_dir():
        raise InputError(f"--output={output} is a folder. Give a file's name.")
    model = Path(options.model)
    run = model.parent if model.is_file() else model
    stored = ""
    with contextlib.suppress(InputError):  # A model that was copied has no settings beside it.
        stored = str(read_flags(run).get("datadir", ""))
    inputs = [Path(name) for name in (options.queries, options.graph, stored) if name]
    is_moved = bool(stored) and not Path(stored).exists()
    if is_moved:
        inputs += filter(Path.is_dir, namesakes(stored, output))
    for path in inputs:
        is_same = output.resolve() == path.resolve()
        if is_same or would_be_read(path, output):
            fate = "an input, and would be lost" if is_same else f"among the triples in {path}"
            raise InputError(f"{output} is {fate}. Change --output.")
    check_output(output, filter(Path.is_file, [*inputs, model, run / "rules.csv"]))
    if stored and (is_moved or output.name == Path(stored).name) and _holds_other_rows(output):
        raise may_be_moved_data(output, stored)


def _holds_other_rows(path: Path) -> bool:
    """Tells whether a file exists, and holds something other than an earlier `ask`'s answers."""
    if not path.is_file():
        return False
    header = ",".join(_COLUMNS).encode()
    with path.open("rb") as file:
        return file.read(len(header)).replace(b"\t", b",") not in (b"", header)


def _answered(answerer: "Answerer", questions: "Questions") -> Iterator[tuple[int, list["Answer"]]]:
    with progress_bar("asking", len(questions.starts), "question") as bar:
        for index, answers in answerer.answer(questions):
            yield index, answers
            bar.update()


def _sweep(answerer: "Answerer", questions: "Questions", options: Options) -> dict[str, Any]:
    """Writes the links that answer any of the questions, the most confident first."""
    found = {
        index: _rows(answerer, questions, index, answers)
        for index, answers in _answered(answerer, questions)
        if answers
    }
    rows = [row for index in sorted(found) for row in found[index]]
    rows.sort(key=lambda row: -float(row[_COLUMNS.index("confidence")]))
    _write(options, [_COLUMNS, *rows])
    _log.info("%d answers to %d questions.", len(rows), len(questions.starts))
    return {"questions": len(questions.starts), "links": len(rows), "output": options.output}


def _answer_file(answerer: "Answerer", file: "QuestionFile", options: Options) -> dict[str, Any]:
    """Writes at least one row for each row of the file, in its order."""
    links, found = 0, {}
    for index, answers in _answered(answerer, file.questions):
        rows = _ranked(_rows(answerer, file.questions, index, answers), file.numbers[index])
        found[file.numbers[index]] = [[*row, ""] for row in rows]
        links += len(answers)
    for number, (names, error) in file.bad_rows.items():
        found[number] = [[*names, *_NO_ANSWER, str(number), "", error]]
    rows = [row for number in sorted(found) for row in found[number]]
    _write(options, [[*_QUESTION_COLUMNS, "error"], *rows])
    _log.info("%d answers to %d questions.", links, len(found))
    if errors := [row.error for row in file.bad_rows.values()]:
        shown = "\n".join(errors[:_ERRORS_LOGGED])
        _log.warning("%d questions have an error instead of an answer:\n%s", len(errors), shown)
    counts = {"questions": len(found), "links": links, "errors": len(errors)}
    return counts | {"output": options.output}


def _write(options: Options, rows: Sequence[Sequence[str]]) -> None:
    text = to_csv(rows, "\t" if options.output.lower().endswith(".tsv") else ",")
    if options.output:
        write_text(Path(options.output), text)
    else:
        print(text, end="")


def _rows(
    answerer: "Answerer", questions: "Questions", index: int, answers: list["Answer"]
) -> list[list[str]]:
    """Returns a row for each answer. A question without answers keeps a row, with empty cells."""
    model, (query, start, wanted) = answerer.model, (column[index] for column in questions)
    asks_tail, topic = divmod(query, len(model.topics))

    def link(answer: str) -> list[str]:
        return [answer, model.topics[topic], model.entities[start]][:: -1 if asks_tail else 1]

    rows = []
    for answer in answers:
        numbers = f"{answer.score:.6g}", f"{answer.confidence:.4f}", str(answer.known).lower()
        rule = answer.proofs[0].rule if answer.proofs else ""
        proofs = " | ".join(f"{p.contribution:.4g}: {_path(p)}" for p in answer.proofs)
        rows.append([*link(answer.entity), *numbers, rule, proofs])
    return rows or [[*link(model.entities[wanted] if wanted >= 0 else ""), *_NO_ANSWER]]


def _ranked(rows: list[list[str]], question: int) -> list[list[str]]:
    """Adds the question's number to its rows, and their rank to those that hold an answer."""
    score = _COLUMNS.index("score")
    return [[*row, str(question), str(n) if row[score] else ""] for n, row in enumerate(rows, 1)]


def _lines(answers: list["Answer"]) -> Iterator[str]:
    for rank, answer in enumerate(answers, 1):
        numbers = f"score {answer.score:.3g}, confidence {answer.confidence:.2f}"
        yield f"{rank}. {answer.entity}: {numbers}{' (known)' * answer.known}"
        for proof in answer.proofs:
            yield f"  {proof.contribution:8.3g}  {proof.rule}\n{'':12}{_path(proof)}"
        if not answer.paths:
            yield f"{'':12}No rule derives it from the other facts."
        if unlisted := answer.paths - len(answer.proofs):
            yield f"  {answer.rest:8.3g}  from {unlisted:,} more"


def _path(proof: "Proof") -> str:
    return (
        ", ".join(f"{relation}({head}, {tail})" for head, relation, tail in proof.path) or "itself"
    )
