"""Stored rule runs keep their splits, and are never tested on their training triples.

`formats-1.tar.xz` has a run that was split by a shuffle. `rules-1.tar.xz` has one that was split by
a hash, with checkpoints that list their training triples and predictions that list ties.
`constant-rules-2.tar.xz` has version 2 of `model.npz`. All were trained on the same `graph.tsv`,
with the flags in `store.py`.
"""

import json
import tarfile
from pathlib import Path

import pytest

from tests.rules.graphs import scored_triples

PLACE = {"log_root": ".", "exp_name": "rules"}
QUICKLY = {"no_train": True, "no_rules": True}


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """The run's test metrics. Its folder is `rules`."""
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("rules/results.json").read_text())["figures"]


@pytest.mark.parametrize("stored", ["rules-1", "constant-rules-2"], indirect=True)
def test_a_stored_model_gives_the_same_answers_and_proofs(tfrl, stored):
    answers = tfrl("ask", model="rules", relation="lives in", head="p0").json["answers"]
    for now, then in zip(answers, json.loads(Path("answers.json").read_text()), strict=True):
        for name in ("entity", "score", "confidence", "paths"):
            assert now[name] == pytest.approx(then[name])
        assert [x["path"] for x in now["proofs"]] == [x["path"] for x in then["proofs"]]


both = pytest.mark.parametrize("stored", ["formats-1", "rules-1"], indirect=True)


@pytest.mark.parametrize("stored", ["formats-1", "rules-1", "constant-rules-2"], indirect=True)
def test_a_stored_run_keeps_its_split_in_any_folder(tfrl, stored):
    then = scored_triples(Path("rules"))
    elsewhere = {"exp_name": "other", "from_model_ckpt": "rules", "datadir": "graph.tsv"}
    for given in (PLACE, PLACE | elsewhere):
        assert tfrl("neural-lp", **given, **QUICKLY).json["mrr"] == pytest.approx(stored["mrr"])
        assert scored_triples(Path(given["exp_name"])) == then


@pytest.mark.parametrize("stored", ["formats-1"], indirect=True)
def test_a_shuffled_run_keeps_its_split_through_new_checkpoints(tfrl, stored):
    then = scored_triples(Path("rules"))
    assert tfrl("neural-lp", max_epoch=3, no_rules=True, **PLACE).json["epochs"] == 3
    assert tfrl("neural-lp", **PLACE, **QUICKLY).json["epochs"] == 3
    assert scored_triples(Path("rules")) == then


@both
def test_a_stored_model_is_tested_only_on_triples_that_it_has_not_seen(tfrl, stored):
    then = scored_triples(Path("rules"))
    rows = Path("graph.tsv").read_text().splitlines(keepends=True)
    Path("graph.tsv").write_text("".join(rows[1:]))
    given = {"from_model_ckpt": "rules", "datadir": "graph.tsv", "test_fraction": 0.4}
    result = tfrl("neural-lp", log_root=".", exp_name="other", **given, **QUICKLY).json
    assert result["test"] <= 0.2 * len(rows)
    assert scored_triples(Path("other")) & then


@pytest.mark.parametrize(
    ("stored", "kind"), [("formats-1", "optimistic_mrr"), ("rules-1", "mrr")], indirect=["stored"]
)
def test_stored_predictions_give_their_runs_metrics(tfrl, stored, kind):
    result = tfrl("neural-lp", preds="rules/test_predictions.txt", truths="graph.tsv").json
    assert stored["mrr"] < stored["optimistic_mrr"]
    assert result["optimistic"] == (kind == "optimistic_mrr")
    assert result["mrr"] == pytest.approx(stored[kind])
