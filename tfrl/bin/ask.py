"""Answer questions with a `neural-lp` run, and show the paths behind each answer.

  One question:   --relation=uncle --head=alice     (or --tail; with both, that link is judged)
  A file of them: --queries=questions.csv           (rows like alice,uncle,? and ?,uncle,bob)
  All new links:  --relation=uncle --all --min_confidence=0.9
  Doubtful facts: --audit                           (the stated triples with the least support)

The last three write CSV, to --output or to standard output."""

import collections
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
from tfrl.rules.config import PATH_FLAGS, AnswerConfig, AnswerSources, TripleOptions, read_flags
from tfrl.settings import Settings, setting
from tfrl.training.metrics import progress_bar

if TYPE_CHECKING:
    from tfrl.rules.graph import Questions
    from tfrl.rules.loading import AnyAnswerer
    from tfrl.rules.proofs import Answer, Proof, RuleProof
    from tfrl.rules.questions import QuestionFile

_log = logging.getLogger(__name__)

Row = dict[str, str]  # A row of the output, by its columns' names.

_FOR_ALL = {"top_k": 0, "min_confidence": 0.5, "known": False}
_AUDITED = 100
_COLUMNS = ("head", "relation", "tail", "score", "confidence", "known", "rule", "proofs")
_ERRORS_LOGGED = 5


class Options(Settings):
    model: str = setting("", "A `neural-lp` run's folder.")
    relation: str = setting("", "The relation asked about.")
    head: str = setting("", "Ask for the tails of this entity.")
    tail: str = setting("", "Ask for the heads of this entity.")
    queries: str = setting("", "A table of questions: head, relation, tail, with one end empty.")
    all: bool = setting(False, "List every new link of --relation, or of every relation.")
    audit: bool = setting(False, "List the stated facts that the other facts support least.")
    output: str = setting("", "A .csv or .tsv file for the answers.")
    answers: AnswerConfig = AnswerConfig()
    sources: AnswerSources = AnswerSources()


def run(options: Options, given: Given) -> dict[str, Any]:
    _check(options, given)
    from tfrl.rules.loading import load_answerer
    from tfrl.rules.questions import every_question, question, read_questions

    config = AnswerConfig.from_flat(_FOR_ALL | given.values) if options.all else options.answers
    answerer = load_answerer(Path(options.model), options.sources, config, options.all)
    model = answerer.model
    if options.all:
        return _sweep(answerer, every_question(model, options.relation), options)
    if options.audit:
        return _audit(answerer, given.values.get("top_k", _AUDITED), options)
    if options.queries:
        files = options.sources.triples.files
        file = read_questions(Path(options.queries), model, options.relation, files)
        return _answer_file(answerer, file, options)
    questions = question(model, options.head, options.relation, options.tail)
    [(_, answers)] = answerer.answer(questions)
    if options.output:
        rows = _ranked(_rows(answerer, questions, 0, answers), 1)
        _write(options, rows, "question", "rank")
    shows_every_path = not options.answers.max_proofs
    print("\n".join(_lines(answers, shows_every_path)) or "No rule reaches an answer.")
    return {"answers": [_as_json(answer) for answer in answers]}


def _as_json(answer: "Answer") -> dict[str, Any]:
    proofs, rules = ([each._asdict() for each in some] for some in (answer.proofs, answer.rules))
    return answer._asdict() | {"proofs": proofs, "rules": rules}


def _check(options: Options, given: Given) -> None:
    require(model=options.model)
    if (
        options.all + options.audit + bool(options.queries) + bool(options.head or options.tail)
        != 1
    ):
        raise InputError("Give one of --head or --tail, --queries, --all and --audit.")
    if options.audit and (idle := given.values.keys() & {"known", "min_confidence"}):
        raise InputError(f"--audit would ignore --{min(idle)}. Give --top_k to limit its list.")
    if options.head or options.tail:
        require(relation=options.relation)
    sources, unused = options.sources, TripleOptions().flat().keys() & given.values.keys()
    if options.queries or sources.rules or sources.labels:
        unused -= sources.triples.files.flat().keys()
    if unused and not sources.graph:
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
    flags = {}
    with contextlib.suppress(InputError):  # A model that was copied has no settings beside it.
        flags = read_flags(run)
    stored, *negatives = (str(flags.get(name, "")) for name in PATH_FLAGS)
    sources = options.sources
    names = options.queries, sources.graph, sources.rules, sources.labels, stored, *negatives
    inputs = [Path(name) for name in names if name]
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


def _answered(
    answerer: "AnyAnswerer", questions: "Questions"
) -> Iterator[tuple[int, list["Answer"]]]:
    with progress_bar("asking", len(questions.starts), "question") as bar:
        for index, answers in answerer.answer(questions):
            yield index, answers
            bar.update()


def _sweep(answerer: "AnyAnswerer", questions: "Questions", options: Options) -> dict[str, Any]:
    """Writes the links that answer any of the questions, the most confident first."""
    found = {
        index: _rows(answerer, questions, index, answers)
        for index, answers in _answered(answerer, questions)
        if answers
    }
    rows = [row for index in sorted(found) for row in found[index]]
    rows.sort(key=lambda row: -float(row["confidence"]))
    _write(options, rows)
    _log.info("%d answers to %d questions.", len(rows), len(questions.starts))
    return {"questions": len(questions.starts), "links": len(rows), "output": options.output}


def _audit(answerer: "AnyAnswerer", limit: int, options: Options) -> dict[str, Any]:
    """Writes the `limit` stated facts with the lowest confidence (0 for all), the lowest first."""
    from tfrl.rules.graph import Questions
    from tfrl.rules.questions import stated_facts

    facts = stated_facts(answerer.model, options.relation)
    lowest = answerer.judge(facts).argsort(kind="stable")[: limit or None]
    links = Questions.for_tails(facts[lowest], len(answerer.model.topics))
    found = {n: _rows(answerer, links, n, answers) for n, answers in _answered(answerer, links)}
    _write(options, [found[index][0] for index in sorted(found)])
    _log.info("These %d of %d facts have the least support.", len(found), len(facts))
    return {"facts": len(facts), "links": len(found), "output": options.output}


def _answer_file(answerer: "AnyAnswerer", file: "QuestionFile", options: Options) -> dict[str, Any]:
    """Writes at least one row for each row of the file, in its order."""
    links, found = 0, {}
    for index, answers in _answered(answerer, file.questions):
        rows = _ranked(_rows(answerer, file.questions, index, answers), file.numbers[index])
        found[file.numbers[index]] = rows
        links += len(answers)
    for number, (names, error) in file.bad_rows.items():
        found[number] = _ranked([dict(zip(_COLUMNS, names, strict=False), error=error)], number)
    rows = [row for number in sorted(found) for row in found[number]]
    _write(options, rows, "question", "rank", "error")
    _log.info("%d answers to %d questions.", links, len(found))
    if errors := [row.error for row in file.bad_rows.values()]:
        shown = "\n".join(errors[:_ERRORS_LOGGED])
        _log.warning("%d questions have an error instead of an answer:\n%s", len(errors), shown)
    counts = {"questions": len(found), "links": links, "errors": len(errors)}
    return counts | {"output": options.output}


def _write(options: Options, rows: Sequence[Row], *more_columns: str) -> None:
    header = [*_COLUMNS, *more_columns, "rules"]
    table = [header, *([row.get(column, "") for column in header] for row in rows)]
    text = to_csv(table, "\t" if options.output.lower().endswith(".tsv") else ",")
    if options.output:
        write_text(Path(options.output), text)
    else:
        print(text, end="")


def _rows(
    answerer: "AnyAnswerer", questions: "Questions", index: int, answers: list["Answer"]
) -> list[Row]:
    """Returns a row for each answer. A question without answers keeps a row, with empty cells."""
    model, (query, start, wanted) = answerer.model, (column[index] for column in questions)
    asks_tail, topic = divmod(query, len(model.topics))

    def link(answer: str) -> Row:
        names = [answer, model.topics[topic], model.entities[start]][:: -1 if asks_tail else 1]
        return dict(zip(_COLUMNS, names, strict=False))

    rows = [
        link(answer.entity)
        | {
            "score": f"{answer.score:.6g}",
            "confidence": f"{answer.confidence:.4f}",
            "known": str(answer.known).lower(),
            "rule": answer.proofs[0].rule if answer.proofs else "",
            "proofs": " | ".join(f"{p.contribution:.4g}: {_path(p)}" for p in answer.proofs),
            "rules": " | ".join(f"{r.contribution:.4g}: {_rule(r)}" for r in answer.rules),
        }
        for answer in answers
    ]
    return rows or [link(model.entities[wanted] if wanted >= 0 else "")]


def _ranked(rows: list[Row], question: int) -> list[Row]:
    """Adds the question's number to its rows, and their rank to those that hold an answer."""
    return [
        row | {"question": str(question), "rank": str(rank) if "score" in row else ""}
        for rank, row in enumerate(rows, 1)
    ]


def _lines(answers: list["Answer"], shows_every_path: bool) -> Iterator[str]:
    for rank, answer in enumerate(answers, 1):
        numbers = f"score {answer.score:.3g}, confidence {answer.confidence:.2f}"
        yield f"{rank}. {answer.entity}: {numbers}{' (known)' * answer.known}"
        proofs = collections.defaultdict[str, list["Proof"]](list)
        for proof in answer.proofs:
            proofs[proof.rule].append(proof)
        for rule in answer.rules:
            yield f"  {rule.contribution:8.3g}  {_rule(rule)}"
            shown = proofs[rule.rule] if shows_every_path else [rule]
            yield from (f"{'':12}{_path(each)}" for each in shown if each.path)
        if not answer.paths:
            yield f"{'':12}No rule derives it from the other facts."
        if unlisted := answer.paths - sum(rule.paths for rule in answer.rules):
            rest = max(answer.score - sum(rule.contribution for rule in answer.rules), 0)
            yield f"  {rest:8.3g}  from other rules, by {unlisted:,} path{'s' * (unlisted > 1)}"


def _rule(found: "RuleProof") -> str:
    notes = [] if found.precision is None else [f"precision {found.precision:.2f}"]
    notes += [f"{found.paths:,} paths"] * (found.paths > 1)
    return f"{found.rule}  [{', '.join(notes)}]" if notes else found.rule


def _path(proof: "Proof | RuleProof") -> str:
    triples = ", ".join(f"{relation}({head}, {tail})" for head, relation, tail in proof.path)
    return triples or ("itself" if proof.rule.endswith("X = Y") else "no condition")
