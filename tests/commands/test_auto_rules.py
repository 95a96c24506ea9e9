"""`--config=auto`, and what an analyst does with its model, by commands and from Python."""

import contextlib
import json
import shutil
import signal
import tarfile
import threading
from pathlib import Path

import numpy as np
import pandas
import pytest

import tfrl as package
from tests.commands.test_rules import GRAPH, HOMES, PLANTED, UNLISTED, table
from tests.rules.graphs import QUICK, planted, write, write_folder
from tfrl.errors import InputError
from tfrl.rules import auto, dataset
from tfrl.rules.config import DataConfig
from tfrl.rules.train import RuleLearner

# A language follows from a town, and no path leads from a town to a language.
LANGUAGES = {person: f"language{int(town[4:]) % 3}" for person, town in HOMES.items()}
ROWS = GRAPH + [(p, "speaks", language) for p, language in LANGUAGES.items() if p != "person20"]
WRONG = "person30", "lives in", min(set(HOMES.values()) - {HOMES["person30"]})
FLAGS = {"relations": "lives in,speaks", "exp_name": "run", "max_epoch": 20, "valid_fraction": 0.15}


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    """A model from a DataFrame whose columns are in another order. Do not change its folder."""
    frame = pandas.DataFrame(ROWS, columns=["subject", "predicate", "object"]).iloc[:, ::-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "_TRIAL_STEPS", 5)
        patch.setattr(auto, "_SEARCH_SHARE", 0)  # Only the first settings are tried.
        return package.train_rules(frame, log_root=tmp_path_factory.mktemp("auto"), **FLAGS)


def stored(folder):
    return json.loads((folder / "settings.json").read_text())["flags"]


def test_it_learns_a_chain_rule_and_rules_with_constants(rules):
    # The unlisted people count as wrong answers, so no model can reach 1.
    assert rules.metrics["mrr"] > 0.8 > 0.4 > rules.metrics["frequency_mrr"]
    assert stored(rules.run_dir)["max_epoch"] == 20
    home, language = rules.ask_many([("person3", "lives in", None), ("person20", "speaks", "?")])
    assert (home[0].entity, home[0].rules[0].rule) == (HOMES["person3"], PLANTED)
    text = f"speaks(X, {LANGUAGES['person20']}) <- lives in(X, {HOMES['person20']})"
    assert language[0].entity == LANGUAGES["person20"]
    assert text in [found.rule for found in language[0].rules]
    rows = {row["rule"]: row for row in rules.rules()}
    assert min(row["support"] for row in rows.values()) > 0
    assert rows[text]["pca_confidence"] == rows[PLANTED]["pca_confidence"] == 1
    assert rows[PLANTED]["precision"] < 0.9 < rows[PLANTED]["head_coverage"]


def test_a_resume_does_not_search_again(tfrl, rules, tmp_path):
    folder = shutil.copytree(rules.run_dir, tmp_path / "run")
    given = {"log_root": tmp_path, "exp_name": "run", "config": "auto", "no_rules": True}
    outcome = tfrl("neural-lp", time_budget=5, max_epoch=21, min_epoch=21, **given)
    assert outcome.json["epochs"] == 21
    assert "Choosing" not in outcome.err and "\nfrequency baseline" in outcome.out
    assert stored(folder) == stored(rules.run_dir) | {"max_epoch": 21, "min_epoch": 21}


def test_a_run_that_stops_in_its_first_epoch_keeps_its_choices(tfrl, tmp_path, monkeypatch):
    original, stop = RuleLearner.step, threading.Event()

    def step(learner, number):
        if number == 1:
            stop.set()
        return original(learner, number)

    given = {"datadir": write(tmp_path / "g.tsv", GRAPH), "log_root": tmp_path, "exp_name": "run"}
    given |= {"max_epoch": 1, "epoch_triples": 0, "no_rules": True, "time_budget": 0.001}
    with monkeypatch.context() as patch:
        patch.setattr(RuleLearner, "step", step)
        patch.setattr("tfrl.rules.train.stop_requests", lambda _: contextlib.nullcontext(stop))
        tfrl("neural-lp", **given).refused("Stopped", status=1)
    chosen, outcome = stored(tmp_path / "run"), tfrl("neural-lp", **given)
    assert "within an epoch, after its batch 2" in outcome.err and "Choosing" not in outcome.err
    assert outcome.json["epochs"] == 1 and stored(tmp_path / "run") == chosen


def test_the_search_lengthens_the_rules_when_the_graph_needs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "_TRIAL_STEPS", 30)
    ends = [np.random.default_rng(seed).permutation(60) for seed in range(3)]
    rows = [(f"e{k}.{n}", f"r{k}", f"e{k + 1}.{ends[k][n]}") for k in range(3) for n in range(60)]
    rows += [(f"e0.{n}", "far", f"e3.{ends[2][ends[1][ends[0][n]]]}") for n in range(60)]
    data = dataset.load(DataConfig(str(write(tmp_path / "g.tsv", rows)), relations="far"))
    given = {"relations": "far", "learning_rate": 0.05, "irreflexive": True}
    config = auto.Search(given, 1e9, 0).choose(data)
    assert (config.model.num_step, config.training.learning_rate) == (4, 0.05)


def test_one_file_is_auto_by_default_and_a_folder_gets_the_command(tfrl, tmp_path):
    given = {"log_root": tmp_path, "max_epoch": 1, "no_rules": True, "time_budget": 0.001}
    file = write(tmp_path / "graph.tsv", GRAPH)
    outcome = tfrl("neural-lp", datadir=file, exp_name="file", loss="likelihood", **given)
    assert "Raise --time_budget" in outcome.err
    flags = stored(tmp_path / "file")
    assert (flags["architecture"], flags["loss"], flags["constants"]) == (
        "drum",
        "likelihood",
        False,
    )
    given |= {"datadir": write_folder(tmp_path / "graph", train=GRAPH), "exp_name": "folder"}
    tfrl("neural-lp", **given).refused("--time_budget is for training with --config=auto")
    del given["time_budget"]
    assert (
        f"tfrl neural-lp --datadir={given['datadir']} --config=auto"
        in tfrl("neural-lp", **given).err
    )
    assert stored(tmp_path / "folder")["architecture"] == "neural_lp"


def test_false_triples_calibrate_and_score_the_confidences(tfrl, rules, tmp_path):
    shutil.copytree(rules.run_dir, tmp_path / "run")
    false = [(p, "lives in", f"town{(int(town[4:]) + 1) % 15}") for p, town in HOMES.items()]
    given = {"log_root": tmp_path, "exp_name": "run", "no_train": True, "no_rules": True}
    given["valid_negatives"] = write(
        tmp_path / "a.tsv", [*false[:60], ("who", "lives in", "where")]
    )
    outcome = tfrl("neural-lp", test_negatives=write(tmp_path / "b.tsv", false[60:]), **given)
    assert outcome.json["auc"] > 0.95 and "are left out" in outcome.err
    before, after = (
        model.ask("lives in", head="person3")[0].confidence
        for model in (rules, package.Rules(tmp_path / "run"))
    )
    assert after > before
    true = write(tmp_path / "c.tsv", [row for row in GRAPH if row[1] == "lives in"])
    tfrl("neural-lp", test_negatives=true, **given).refused("c.tsv: all its triples are stated")


@pytest.mark.parametrize("by_file", [False, True])
def test_an_audit_lists_a_planted_error_first(tfrl, rules, tmp_path, by_file):
    given = {"model": rules.run_dir, "graph": write(tmp_path / "g.tsv", [*ROWS, WRONG])}
    given |= {"rules": rules.run_dir / "rules.anyburl"} if by_file else {}
    given |= {"relation": "lives in", "top_k": 5, "output": tmp_path / "a.csv"}
    assert tfrl("ask", audit=True, **given).json["facts"] == 111
    first, *others = table(tmp_path / "a.csv")
    assert (first["head"], first["relation"], first["tail"]) == WRONG
    assert len(others) == 4 and float(others[0]["confidence"]) > float(first["confidence"])


def test_a_rule_can_be_vetoed_or_added(tfrl, rules, tmp_path):
    frame, path = pandas.read_csv(rules.run_dir / "rules.csv"), tmp_path / "mine.csv"

    def best(edited):
        edited.to_csv(path, index=False)
        given = {"relation": "lives in", "head": "person3", "rules": path}
        return tfrl("ask", model=rules.run_dir, **given).json["answers"][0]["rules"][0]["rule"]

    added = pandas.DataFrame({"rule": ["lives in(X, Y) <- visits(X, Y)"]})
    assert best(frame) == PLANTED != best(frame[frame.rule != PLANTED])
    assert best(pandas.concat([frame, added])) == added.rule[0]
    tfrl("ask", model=rules.run_dir, rules=path, all=True, output=path).refused("would be lost")


def test_labels_are_shown_and_understood(tfrl, rules, tmp_path):
    labels = [
        ("id", "label"),
        ("person3", "Ann"),
        ("lives in", "home"),
        (HOMES["person3"], "<Oslo>"),
    ]
    labels += [("person4", "Bo"), ("person5", "Bo")]
    given = {"model": rules.run_dir, "labels": write(tmp_path / "labels.tsv", labels)}
    by_label = tfrl("ask", relation="home", head="Ann", **given).out
    assert by_label == tfrl("ask", relation="lives in", head="person3", **given).out
    assert by_label.startswith("1. <Oslo>") and "home(X, Y) <- works at(X, A)" in by_label
    assert "Bo [person4]" in tfrl("ask", relation="home", head="person4", **given).out
    assert tfrl("report", output=tmp_path / "page.html", **given).status == 0
    page = (tmp_path / "page.html").read_text()
    assert "home(X, Y)" in page and "lives in" not in page and "<Oslo>" not in page
    write(given["labels"], [row[::-1] for row in labels[:3]])
    tfrl("ask", all=True, **given).refused("Put the ids in the first column")


def test_added_facts_and_another_graph_need_no_training(rules, tmp_path):
    firm = next(
        tail for head, relation, tail in ROWS if (head, relation) == ("person3", "works at")
    )
    extended = rules.with_facts([{"relation": "works at", "head": "Zoë", "tail": firm}])
    assert extended.ask("lives in", head="Zoë")[0].entity == HOMES[UNLISTED[3]]
    with pytest.raises(InputError, match="no entity is named 'Zoë'"):
        rules.ask("lives in", head="Zoë")
    with pytest.raises(InputError, match="Did you mean 'works at'"):
        rules.with_facts([("Zoë", "work at", firm)])

    rows = planted("new ", seed=1)
    test = [row for row in rows if row[1] == "lives in"][:20]
    other = write_folder(tmp_path / "other", train=[x for x in rows if x not in test], test=test)
    found = rules.score(other)
    assert found["mrr"] > 0.9 > 0.5 > found["frequency_mrr"]
    assert package.Rules(rules.run_dir, rules=rules.run_dir / "rules.csv").score(other)["mrr"] > 0.9
    with pytest.raises(InputError, match="trained on every test triple"):
        rules.score(write(tmp_path / "own.tsv", ROWS))


@pytest.mark.parametrize(
    ("rows", "cause"), [(["a b c"], "Give a DataFrame"), ([*ROWS, ("a", "b", None)], "no tail")]
)
def test_bad_rows_are_refused_and_not_stored(tmp_path, rows, cause):
    with pytest.raises(InputError, match=cause):
        package.train_rules(rows, log_root=tmp_path, **QUICK)
    assert not list(tmp_path.rglob("*.csv"))


def test_integer_ids_stay_the_same_entities_when_pandas_makes_them_floats(rules):
    frame = pandas.DataFrame({"head": [1, 2], "relation": "works at", "tail": [7, None]}).dropna()
    extended = rules.with_facts(frame).with_facts([(0, "hosts", 7)])
    assert extended.ask("lives in", head=1)[0].entity == "0"


def test_auto_starts_from_a_released_model(tfrl, tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "_TRIAL_STEPS", 2)
    with tarfile.open(Path(__file__).parents[1] / "compatibility" / "rules-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    given = {"datadir": tmp_path / "graph.tsv", "from_model_ckpt": tmp_path / "rules"}
    given |= {"log_root": tmp_path, "exp_name": "more", "config": "auto", "time_budget": 0.001}
    assert tfrl("neural-lp", max_epoch=1, no_rules=True, **given).json["epochs"] == 1
    assert not stored(tmp_path / "more")["constants"]


@pytest.mark.parametrize(
    "names", [("object", "verb", "subject"), ("target", "kind of tie", "source")]
)
def test_one_unusual_column_name_does_not_swap_the_ends(rules, names):
    asked = [dict(zip(names, (None, "lives in", "person3"), strict=True))]
    assert rules.ask_many(asked) == [rules.ask("lives in", head="person3")]


def test_python_reads_rules_and_labels_by_the_flags_of_ask(rules, tmp_path):
    (labels := tmp_path / "labels.csv").write_text("id,label\nperson3,Zoë\n", "cp1252")
    rule = "lives in(X, Y) <- works at(X, A), hosts(Y, A)"
    (edited := tmp_path / "rules.csv").write_text(f'rule,precision\n,0.5\n"{rule}",0.9\n')
    loaded = package.Rules(rules.run_dir, rules=edited, labels=labels, encoding="cp1252")
    assert loaded.ask("lives in", head="Zoë")[0].entity == HOMES["person3"]
    assert [row["rule"] for row in loaded.rules()] == [rule]


@pytest.mark.parametrize(
    ("lost", "cause"), [(["ckpt"], "overwrite"), (["ckpt", "*.json*"], "no run")]
)
def test_a_model_without_its_checkpoints_is_not_trained_over(tfrl, rules, tmp_path, lost, cause):
    folder = shutil.copytree(rules.run_dir, tmp_path / "run", ignore=shutil.ignore_patterns(*lost))
    graph = write(tmp_path / "g.tsv", GRAPH)
    tfrl("neural-lp", datadir=graph, log_root=tmp_path, exp_name="run").refused(cause)
    assert (folder / "model.npz").read_bytes() == (rules.run_dir / "model.npz").read_bytes()


def test_ctrl_c_reaches_the_program_that_trains(tmp_path, monkeypatch):
    original = RuleLearner.step

    def step(learner, number):
        if number == 1:
            signal.raise_signal(signal.SIGINT)
        return original(learner, number)

    monkeypatch.setattr(RuleLearner, "step", step)
    with pytest.raises(KeyboardInterrupt):
        package.train_rules(GRAPH, log_root=tmp_path, exp_name="run", gpu=None, **QUICK)
    assert list(tmp_path.glob("run/ckpt/**/*.index"))
