"""`neural-lp` and `ask`, as users run them."""

import csv
import json
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.rules.graphs import QUICK, planted, scored_triples, write, write_folder
from tests.support import Process, run
from tfrl.bin.main import parser_of
from tfrl.rules.config import RuleConfig
from tfrl.rules.reasoner import Reasoner

PLANTED = "lives in(X, Y) <- works at(X, A), hosts(Y, A)"
ROWS = planted()
HOMES = {head: tail for head, relation, tail in ROWS if relation == "lives in"}
UNLISTED = [f"person{n}" for n in range(10)]  # The graph does not say where they live.
GRAPH = [row for row in ROWS if not (row[0] in UNLISTED and row[1] == "lives in")]


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run's folder, and what it reported. Do not change it."""
    root = tmp_path_factory.mktemp("rules")
    settings = {"datadir": write(root / "graph.tsv", GRAPH), "relations": "lives in,visits"}
    settings |= {"exps_dir": root, "exp_name": "run", "valid_fraction": 0.25, "get_phead": True}
    return root / "run", run(root, "neural-lp", **settings, **QUICK).json


@pytest.fixture
def copied(trained, tmp_path):
    """A copy of that run, which `learn` resumes."""
    return shutil.copytree(trained[0], tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def learn(tfrl, tmp_path):
    return lambda name="run", **given: tfrl(
        "neural-lp", exps_dir=tmp_path, exp_name=name, **QUICK | given
    )


@pytest.mark.parametrize(
    "given",
    [{}, {"architecture": "drum", "loss": "contrastive", "resplit": True, "type_check": True}],
    ids=["neural_lp", "drum"],
)
def test_a_planted_rule_comes_first_and_is_measured_on_the_training_triples(learn, tmp_path, given):
    graph = write(tmp_path / "graph.tsv", ROWS)
    result = learn(datadir=graph, relations="lives in", v=True, **given).json
    first = table(tmp_path / "run" / "rules.csv")[0]
    support = 120 - result["valid"] - result["test"]
    assert (first["rule"], first["support"], first["pairs"]) == (PLANTED, str(support), "120")
    assert result["mrr"] == result["per_relation"]["lives in"]["mrr"] == 1
    assert result["unreachable_share"] == 0
    exported = (tmp_path / "run" / "rules.anyburl").read_text()
    counts = f"120\t{support}\t{support / 120:.6f}"
    assert exported.startswith(f"{counts}\tlives%20in(X,Y) <= works%20at(X,A), hosts(Y,A)")


def test_the_originals_outputs_describe_the_best_epoch(trained):
    folder, result = trained
    epochs = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    epochs = [row for row in epochs if "valid/mrr" in row]
    best = max(epochs, key=lambda row: (row["valid/mrr"], -row["valid/loss"]))
    assert result["best_epoch"] == best["epoch"]
    assert result["mrr"] == pytest.approx(best["test/mrr"])
    assert "\tlives in(C, A) <-- inv_hosts(B, A), works at(C, B)\n" in (
        (folder / "rules.txt").read_text()
    )
    assert "num_step, 3\n" in (folder / "option.txt").read_text()
    losses, _ = pickle.loads((folder / "results.pckl").read_bytes())[2][best["epoch"] - 1]
    lines = (folder / "test_preds_and_probs.txt").read_text().splitlines()
    scores = [float(line.rpartition(",")[2]) for line in lines]
    assert len(scores) == 2 * result["test"]
    np.testing.assert_allclose(-np.log(np.maximum(scores, 1e-20)), losses, rtol=1e-5)
    operators, memories = pickle.loads((folder / "attentions.pckl").read_bytes())
    assert operators.keys() == pickle.loads((folder / "rules.pckl").read_bytes()).keys()
    assert operators[1].shape == (3, 8)
    assert [row.sum() for row in memories[1]] == pytest.approx([1, 1, 1])


@pytest.mark.parametrize(
    "given",
    [{}, {"max_preds": 1}, {"raw": True}, {"adv_rank": True}, {"rand_break": True, "max_preds": 9}],
    ids=str,
)
def test_the_predictions_file_scores_as_its_run_did(tfrl, learn, trained, copied, given):
    result = learn(no_train=True, no_rules=True, **given).json
    predictions = shutil.copy(copied / "test_predictions.txt", copied.parent / "copy.txt")
    truths = {"raw": True} if "raw" in given else {"truths": trained[0].parent / "graph.tsv"}
    scored = tfrl("neural-lp", preds=predictions, **truths).json
    assert result["mrr"] < result["optimistic_mrr"]
    for name in ("mrr", "hits@1", "hits@10"):
        assert scored[name] == pytest.approx(result[name], abs=1e-12)
    assert not scored["optimistic"]


def test_a_file_that_lists_no_ties_is_labelled_optimistic(tfrl, tmp_path):
    (tmp_path / "p.txt").write_text("r,a,b,a\nr,a,c,x,y,z,a\n")
    outcome = tfrl("neural-lp", preds=tmp_path / "p.txt", raw=True)
    assert "\noptimistic   0.6250" in outcome.out
    assert outcome.json["optimistic"] is True


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"preds": "p.txt", "raw": True, "max_epoch": 3}, "would ignore --max_epoch"),
        ({"preds": "p.txt", "raw": True, "config": "small"}, "would ignore --config"),
        ({"datadir": "a.tsv", "truths": "b.tsv"}, "give --datadir"),
        (
            {"datadir": "a.tsv", "architecture": "neural_lp", "rank": 8},
            "--rank needs --architecture=drum",
        ),
        ({"datadir": "a.tsv", "get_phead": True, "no_preds": True}, "exclude each other"),
    ],
)
def test_a_flag_that_would_be_ignored_exits_2(tfrl, tmp_path, monkeypatch, given, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("r,a,b,a\n")
    write(tmp_path / "a.tsv", ROWS)
    tfrl("neural-lp", **given).refused(cause)


@pytest.mark.parametrize(
    "given",
    [
        {"learning_rate": 0.5},
        {"seed": 1},
        {"irreflexive": True},
        {"max_epoch": 1},
        {"dropout": 0.5, "no_train": True},
        {"seed": 1, "max_epoch": 99, "min_epoch": 99},
        {"from_model_ckpt": "elsewhere", "max_epoch": 12, "min_epoch": 12},
    ],
    ids=str,
)
def test_a_change_that_a_run_cannot_use_is_refused_and_not_recorded(learn, copied, given):
    before = contents(copied)
    learn(**given).refused(f"--{next(iter(given))}=")
    assert contents(copied) == before


def test_a_change_is_recorded_only_if_training_uses_it(learn, trained, copied):
    def stored():
        return json.loads((copied / "settings.json").read_text())["flags"]

    assert learn(no_train=True, no_norm=True, no_rules=True).status == 0
    assert not stored()["no_norm"]
    last = trained[1]["epochs"] + 1
    assert learn(learning_rate=0.5, max_epoch=last, min_epoch=last).json["epochs"] == last
    assert stored()["learning_rate"] == 0.5


def test_another_kind_of_run_is_left_alone(learn, trained, tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / "settings.json").write_text('{"format": "tfrl solo run", "version": 1}')
    learn(datadir=trained[0].parent / "graph.tsv").refused("tfrl solo run", "--exp_name")
    assert list(contents(folder)) == [folder / "settings.json"]


def test_a_model_is_never_tested_on_its_training_triples(learn, trained, tmp_path):
    tested = scored_triples(trained[0])
    given = {"from_model_ckpt": trained[0], "no_train": True, "no_rules": True}
    others = [row for row in GRAPH if row[1] == "works at"][:20]
    folder = write_folder(tmp_path / "graph", train=GRAPH, test=[*tested, *others])
    assert learn(datadir=folder, **given).json["test"] == len(tested)
    assert scored_triples(tmp_path / "run") == tested
    write_folder(folder, test=others)
    learn(datadir=folder, **given).refused("trained on every test triple")


def test_no_file_lists_a_tautology(learn, trained, copied):
    assert learn(no_train=True, rule_thr=1e-30).status == 0
    assert "lives in(X, Y) <- visits(X, Y)" in {r["rule"] for r in table(copied / "rules.csv")}
    for name, rule in {
        "rules.csv": "visits(X, Y) <- visits(X, Y)",
        "rules.txt": "\tvisits(B, A) <-- visits(B, A)\n",
        "rules.anyburl": "visits(X,Y) <= visits(X,Y)\n",
        "rules.pl": "1.0000) :- fact(X, 'visits', Y).",
    }.items():
        assert rule not in (copied / name).read_text()


def test_an_interrupted_run_ends_as_an_undisturbed_one(learn, tmp_path):
    given = {"datadir": write(tmp_path / "graph.tsv", ROWS), "dropout": 0.1, "resplit": True}
    given |= {"min_epoch": 999, "max_epoch": 999}
    with Process(
        tmp_path, "neural-lp", exps_dir=tmp_path, exp_name="run", **QUICK | given
    ) as first:
        first.until((tmp_path / "run" / "log.txt").exists)
        place = f"--log_root={tmp_path} --exp_name=run"
        first.finish(signal.SIGINT).refused("is saved", place, status=1)
    last = len(list((tmp_path / "run" / "epochs").iterdir())) + 2
    assert "Resuming" in learn(max_epoch=last).err
    assert learn("whole", **given | {"max_epoch": last}).json["epochs"] == last
    assert (tmp_path / "run/log.txt").read_text() == (tmp_path / "whole/log.txt").read_text()


def test_a_checkpoint_serves_another_graph_but_not_another_model(learn, trained, tmp_path):
    other = write(tmp_path / "other.tsv", planted("new ", seed=1))
    given = {"from_model_ckpt": trained[0], "no_train": True, "relations": "lives in"}
    assert learn(datadir=other, **given).json["mrr"] == 1
    learn("b", datadir=other, num_step=4, **given).refused("num_step")
    shutil.copytree(trained[0], tmp_path / "c")
    learn("c", datadir=other).refused("trained on other triples")


def test_questions_in_words(tfrl, learn, tmp_path):
    asked = {"lives in": "where,do,they,live", "works at": "their,employer"}
    rows = [(tail, asked[relation], head) for head, relation, tail in ROWS if relation in asked]
    facts = [row for row in ROWS if row[1] != "lives in"]
    folder = write_folder(tmp_path / "movies", facts=facts, train=rows[40:], test=rows[:40])
    given = {"query_is_language": True, "vocab_embed_size": 8, "get_vocab_embed": True}
    assert learn(datadir=folder, max_epoch=3, **given).json["accuracy"] == 1
    assert len((tmp_path / "run" / "test_predictions.txt").read_text().splitlines()) == 40
    vocabulary = pickle.loads((tmp_path / "run" / "vocab_embed.pckl").read_bytes())
    assert (len(vocabulary["labels"]), vocabulary["embedding"].shape) == (6, (7, 8))
    result = tfrl("ask", model=tmp_path / "run", relation=asked["lives in"], tail="person3").json
    assert result["answers"][0]["entity"] == HOMES["person3"]


def test_an_answer_comes_with_the_graphs_own_triples_as_proof(tfrl, trained):
    given = {"model": trained[0], "relation": "lives in", "max_proofs": 0, "top_k": 0}
    answers = tfrl("ask", head="person3", **given).json["answers"]
    best = answers[0]
    assert (best["entity"], best["known"]) == (HOMES["person3"], False)
    assert best["proofs"][0]["rule"] == PLANTED
    assert best["confidence"] > 0.5 > answers[1]["confidence"]
    for answer in answers:
        assert sum(p["contribution"] for p in answer["proofs"]) == pytest.approx(answer["score"])
        assert {tuple(triple) for p in answer["proofs"] for triple in p["path"]} <= set(GRAPH)
    heads = {a["entity"]: a for a in tfrl("ask", tail=best["entity"], **given).json["answers"]}
    assert heads["person3"]["confidence"] == pytest.approx(best["confidence"])
    assert heads["person3"]["proofs"][0]["path"] == best["proofs"][0]["path"]
    stated = {h for h, relation, t in GRAPH if (relation, t) == ("lives in", best["entity"])}
    assert {name for name, answer in heads.items() if answer["known"]} == stated


def test_a_stated_fact_is_judged_as_if_the_graph_lacked_it(tfrl, trained, tmp_path):
    true = "person20", "lives in", HOMES["person20"]
    false = "person3", "lives in", min(set(HOMES.values()) - {HOMES["person3"]})
    unsupported = "person4", "lives in", "nowhere"
    rows = [*GRAPH, false, unsupported, ("nowhere", "hosts", "nothing")]

    def answers(kept, **question):
        graph = write(tmp_path / "graph.tsv", kept)
        given = {"model": trained[0], "graph": graph, "top_k": 0, "max_proofs": 0}
        return tfrl("ask", relation="lives in", **given, **question).json["answers"]

    for fact in (true, false, unsupported):
        head, _, tail = fact
        [stated] = answers(rows, head=head, tail=tail)
        missing = answers([row for row in rows if row != fact], head=head, tail=tail)
        assert stated["known"]
        assert (stated["confidence"] > 0.5) == (fact == true)
        assert not any(list(fact) in proof["path"] for proof in stated["proofs"])
        for name in ("score", "confidence", "paths"):
            assert stated[name] == pytest.approx(sum(answer[name] for answer in missing), rel=1e-9)
        for asked, entity in (({"head": head}, tail), ({"tail": tail}, head)):
            [listed] = [answer for answer in answers(rows, **asked) if answer["entity"] == entity]
            assert listed["confidence"] == pytest.approx(stated["confidence"])
            assert listed["paths"] == stated["paths"]


def test_a_hub_too_large_to_score_whole_is_shortlisted(tfrl, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("tfrl.rules.ask._KNOWN_ANSWER_EDGES", 0)
    rows = [(f"p{n}", "lives in", "city") for n in range(150)] + [("city", "hosts", "firm")]
    rows += [(f"p{n}", "works at", "firm") for n in (97, 98, 99)]
    given = {"model": trained[0], "graph": write(tmp_path / "hub.tsv", rows), "tail": "city"}
    best, every = (
        [a["entity"] for a in tfrl("ask", relation="lives in", top_k=k, **given).json["answers"]]
        for k in (5, 0)
    )
    assert best[:3] == ["p97", "p98", "p99"]
    assert {f"p{n}" for n in range(150)} <= set(every)
    assert best == every[:5]


def test_a_known_answers_own_edge_does_not_win_it_a_place(tfrl, trained, tmp_path):
    """A loop adds a path through the answer's own edge, which is no evidence."""
    rows = [(f"p{n}", "lives in", "city") for n in range(150)]
    rows += [(f"p{n}", r, f"p{n}") for n in range(140) for r in ("visits", "works at", "hosts")]
    rows += [("p149", "visits", "p148")]
    given = {"model": trained[0], "graph": write(tmp_path / "hub.tsv", rows), "tail": "city"}
    best, every = (
        [a["entity"] for a in tfrl("ask", relation="lives in", top_k=k, **given).json["answers"]]
        for k in (3, 0)
    )
    assert {"p148", "p149"} <= set(best)
    assert best == every[:3]


def test_a_bad_row_gets_an_error_and_the_others_their_answers(tfrl, trained, tmp_path):
    rows = ["person1,lives in,?", "start,visits,end", "person2,livs in,?", "person3,lives in,?"]
    (tmp_path / "q.csv").write_text("\n".join(rows))
    given = {"queries": tmp_path / "q.csv", "output": tmp_path / "a.csv", "top_k": 1}
    assert tfrl("ask", model=trained[0], **given).json["errors"] == 2
    found = table(tmp_path / "a.csv")
    assert [(row["question"], row["head"], row["tail"]) for row in found] == [
        ("1", "person1", HOMES["person1"]),
        ("2", "start", "end"),
        ("3", "person2", ""),
        ("4", "person3", HOMES["person3"]),
    ]
    assert "line 2: no entity is named 'start'" in found[1]["error"]
    assert "Did you mean 'lives in'" in found[2]["error"]
    assert found[0]["error"] == found[3]["error"] == ""


@pytest.mark.parametrize(
    ("datadir", "output"),
    [
        ("data/train.tsv", "link.tsv"),
        ("data", "data/train.tsv"),
        ("data", "data/test.csv"),
        ("data", "run/rules.csv"),
        ("data", "other/train.tsv"),
    ],
)
def test_answers_replace_no_graph_and_no_file_of_the_run(tfrl, copied, tmp_path, datadir, output):
    (tmp_path / "link.tsv").symlink_to(write(tmp_path / "data" / "train.tsv", GRAPH))
    settings = json.loads((copied / "settings.json").read_text())
    settings["flags"]["datadir"] = str(tmp_path / datadir)
    (copied / "settings.json").write_text(json.dumps(settings))
    given = {"model": copied, "graph": write(tmp_path / "other" / "train.tsv", GRAPH).parent}
    before = contents(tmp_path)
    tfrl("ask", all=True, output=tmp_path / output, **given).refused("Change --output")
    assert contents(tmp_path) == before
    for harmless in ("data/answers.csv", "run/answers.csv"):
        asked = {"relation": "visits", "head": "person1", "output": tmp_path / harmless}
        assert tfrl("ask", **given, **asked).status == 0


@pytest.mark.parametrize(
    ("datadir", "output"),
    [("graph.tsv", "graph.tsv"), ("data", "data/train.tsv"), ("", "train.tsv")],
)
def test_answers_replace_no_graph_that_has_moved(tfrl, copied, tmp_path, datadir, output):
    settings = json.loads((copied / "settings.json").read_text())
    settings["flags"]["datadir"] = str(tmp_path / "old" / datadir)
    (copied / "settings.json").write_text(json.dumps(settings))
    graph, given = write(tmp_path / output, GRAPH), {"relation": "visits", "head": "person1"}
    before = graph.read_bytes()
    tfrl("ask", model=copied, output=graph, **given).refused("Change --output")
    assert graph.read_bytes() == before
    for _ in range(2):
        assert tfrl("ask", model=copied, output=graph.with_name("out.tsv"), **given).status == 0


def test_answers_do_not_replace_the_standard_input(trained, tmp_path):
    (path := tmp_path / "q.csv").write_text("person1,lives in,?\n")
    command = [sys.executable, "-m", "tfrl", "ask", f"--model={trained[0]}", f"--output={path}"]
    with path.open() as stdin:
        done = subprocess.run([*command, "--all"], stdin=stdin, capture_output=True, text=True)
    assert (done.returncode, path.read_text()) == (2, "person1,lives in,?\n"), done.stderr
    assert "standard input" in done.stderr


def test_all_lists_just_the_missing_links(tfrl, trained, tmp_path):
    tfrl("ask", model=trained[0], relation="lives in", all=True, output=tmp_path / "new.csv")
    links = {(row["head"], row["tail"]) for row in table(tmp_path / "new.csv")}
    assert links == {(person, HOMES[person]) for person in UNLISTED}


def test_a_sweep_allows_for_the_many_entities_that_have_no_answer(tfrl, learn, tmp_path):
    robots = [(f"robot{n}", "works at", f"firm{n % 30}") for n in range(570)]
    graph = write(tmp_path / "graph.tsv", ROWS + robots)
    result = learn(datadir=graph, relations="lives in", valid_fraction=0.25).json
    given = {"model": tmp_path / "run", "relation": "lives in", "top_k": 1}
    tfrl("ask", all=True, min_confidence=0.001, output=tmp_path / "all.csv", **given)
    swept = [float(r["confidence"]) for r in table(tmp_path / "all.csv") if r["rule"] == PLANTED]
    assert np.mean(swept) == pytest.approx(result["valid"] / (result["valid"] + 570), abs=0.02)


def test_a_file_of_questions_about_another_graph(tfrl, trained, tmp_path):
    rows = [("=1+1", "works at", "A, B & Co"), ("007", "hosts", "A, B & Co"), ("7", "knows", "x")]
    (tmp_path / "q.csv").write_text("Head;Relation;Tail\n=1+1;lives in;?\n\n;lives in;007\nx;;\n")
    given = {"graph": write(tmp_path / "g.tsv", rows), "queries": tmp_path / "q.csv", "top_k": 1}
    outcome = tfrl("ask", model=trained[0], relation="visits", output=tmp_path / "a.csv", **given)
    assert "the model lacks 'knows'" in outcome.err
    found = [(r["head"], r["tail"], r["rule"], r["question"]) for r in table(tmp_path / "a.csv")]
    assert found[:2] == [("'=1+1", "007", PLANTED, "1"), ("'=1+1", "007", PLANTED, "2")]
    assert found[2][::3] == ("x", "3")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"relation": "lives in", "head": "Persn3"}, "Did you mean 'person3'"),
        ({"relation": "lives_in", "head": "person3"}, "Did you mean 'lives in'"),
        ({"relation": "hosts", "head": "town1"}, "learned no rules for 'hosts'"),
        ({"relation": "lives in"}, "Give one of"),
        ({"queries": "q.csv", "output": "q.csv"}, "would be lost"),
        ({"queries": "q.csv"}, "q.csv, line 1: no entity is named 'nobody'"),
        ({"queries": "q.csv", "head_field": "2"}, "--head_field says how to read --graph"),
    ],
)
def test_a_bad_question_exits_2(tfrl, trained, tmp_path, monkeypatch, given, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.csv").write_text("nobody,lives in,?\n")
    tfrl("ask", model=trained[0], **given).refused(cause)


def test_a_model_is_one_file_and_damage_to_it_is_named(tfrl, trained, tmp_path):
    copy = shutil.copy(trained[0] / "model.npz", tmp_path / "mine.npz")
    assert Reasoner.read(copy).epoch == trained[1]["best_epoch"]
    copy.write_bytes(copy.read_bytes()[:-100])
    tfrl("ask", model=copy, all=True).refused(copy, "damaged")


def test_the_original_recipe_is_the_default():
    given = parser_of("neural-lp").parse(["--config=original"])
    assert RuleConfig.from_flat(given.values) == RuleConfig()
