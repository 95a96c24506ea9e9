"""`train` with no --config: what it chooses from the corpus, and how it ends."""

import signal

import numpy as np
import pytest

from tests.support import Process, logged, toy_pairs, write_jsonl
from tfrl.summarizer import defaults, train
from tfrl.summarizer import defaults as sizing
from tfrl.summarizer.best_checkpoints import BestCheckpoints
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.run import SummarizerRun
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.checkpoints import CheckpointManager

SMALL = {"hidden_dim": 16, "emb_dim": 12, "length_buckets": 1}


def random_corpus(seed):
    """Only the lengths of its texts and the counts of its words mean anything."""
    random = np.random.default_rng(seed)
    count = int(np.exp(random.uniform(0, 10)))
    medians = np.exp(random.uniform([0, 0], [7, 5]))
    lengths = np.ceil(random.lognormal(np.log(medians), 0.5, (count, 2))).astype(int)
    offsets = np.cumsum([0, *lengths.ravel()])
    words = np.ceil(offsets[-1] / 10 / np.arange(1, random.integers(2, 3000))).astype(int)
    vocabulary = Vocabulary.from_counts({f"w{n}": int(x) for n, x in enumerate(words)})
    return TokenizedCorpus([""], np.zeros(0, np.int32), offsets, False), vocabulary, lengths.T


def assert_shortest_that_covers(limit, lengths, most):
    assert limit <= most
    assert limit == most or (lengths <= limit).mean() >= 0.95
    assert (lengths <= limit - 1).mean() < 0.95


@pytest.mark.parametrize("seed", range(25))
def test_default_sizes_fit_any_corpus(seed):
    tokens, vocabulary, (articles, summaries) = random_corpus(seed)
    given = {"accumulate_steps": 1 + seed % 5}
    flags = defaults.model_defaults(tokens, vocabulary)
    flags |= defaults.training_defaults(len(tokens), given, is_continuation=False)
    flags |= defaults.eval_defaults(RunConfig.from_flat(flags), 100, given)
    assert flags.keys() <= RunConfig.from_flat(flags).flat().keys()
    assert_shortest_that_covers(flags["max_enc_steps"], articles, 400)
    assert_shortest_that_covers(flags["max_dec_steps"], summaries + 1, 100)
    assert (summaries < flags["min_dec_steps"]).mean() <= 0.05
    assert flags["min_dec_steps"] < flags["max_dec_steps"]
    assert min(200, len(vocabulary)) <= flags["vocab_size"] <= len(vocabulary)
    assert flags["batch_size"] % given["accumulate_steps"] == 0
    assert flags["max_iter"] * flags["batch_size"] >= 2 * len(tokens)
    assert 0 < flags["early_stopping_patience"] * flags["checkpoint_steps"] < flags["max_iter"]


@pytest.mark.parametrize("seed", range(25))
def test_the_auto_recipes_lengths_cover_95_percent_too(seed):
    tokens, vocabulary, (articles, summaries) = random_corpus(seed)
    flags = sizing.model_sizes(tokens, vocabulary)
    assert_shortest_that_covers(flags["max_enc_steps"], articles, 160)
    assert_shortest_that_covers(flags["max_dec_steps"], summaries + 1, 64)


def padded(rows, words):
    return [row | {"article": "so " * words + row["article"]} for row in rows]


def test_data_without_validation_trains_and_says_what_is_truncated(tfrl, tmp_path, eager):
    rows = list(toy_pairs(40))
    corpus = write_jsonl(tmp_path / "pairs.jsonl", padded(rows[:1], 300) + padded(rows[1:], 60))
    flags = {"data_path": corpus, "log_root": tmp_path, "max_iter": 1, "dropout": 0.25, **SMALL}
    outcome, chosen = tfrl("train", **flags), SummarizerRun(tmp_path / "default").config.flat()
    assert (outcome.json["truncated_articles"], outcome.json["truncated_summaries"]) == (1, 0)
    assert "1 articles (2%) are truncated to --max_enc_steps=72" in outcome.err
    assert "no validation split" in outcome.err
    assert (chosen["max_dec_steps"], chosen["dropout"], chosen["word_features"]) == (4, 0.25, True)
    assert tfrl("train", **flags).json == outcome.json


def test_slow_steps_are_saved_by_the_clock_too(tfrl, tmp_path, monkeypatch, eager):
    monkeypatch.setattr(train, "SAVE_SECONDS", 1e-9)
    corpus = write_jsonl(tmp_path / "pairs.jsonl", toy_pairs(20))
    assert tfrl("train", data_path=corpus, log_root=tmp_path, max_iter=2, **SMALL).status == 0
    assert SummarizerRun(tmp_path / "default").config.training.checkpoint_steps > 2
    assert CheckpointManager(tmp_path / "default" / "train").steps() == [1, 2]


def test_a_recipe_keeps_its_own_settings(tfrl, tmp_path, data, eager):
    assert tfrl("train", data_path=data, log_root=tmp_path, config="small", max_iter=1).status == 0
    assert SummarizerRun(tmp_path / "default").config == RunConfig.from_flat({"max_iter": 1})
    assert not (tmp_path / "default" / "eval").exists()


def test_fine_tuning_is_gentler_and_fits_the_new_corpus(tfrl, tmp_path, data, model, eager):
    flags = {"init_from": model, "log_root": tmp_path, "max_iter": 1, "eval": False}
    longer = write_jsonl(tmp_path / "longer.jsonl", padded(toy_pairs(40, seed=1), 30))
    for name, corpus, length in (("same", data, 12), ("other", longer, 42)):
        assert tfrl("train", exp_name=name, data_path=corpus, **flags).status == 0
        config = SummarizerRun(tmp_path / name).config
        assert config.optimization.lr < RunConfig().optimization.lr
        assert config.decoding.lengths.max_enc_steps == length
        assert config.model == SummarizerRun(model).config.model


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_stops_early_with_an_undisturbed_runs_best(
    tfrl, tmp_path, eager, number
):
    """Its validation summaries are unlike those of training, so their loss soon rises."""
    write_jsonl(tmp_path / "data" / "train.jsonl", toy_pairs(200))
    unlike = (row | {"abstract": "we saw"} for row in toy_pairs(8, seed=1))
    write_jsonl(tmp_path / "data" / "valid.jsonl", unlike)
    flags = {"data_path": tmp_path / "data", "log_root": tmp_path, "lr": 0.02, **SMALL}
    stopped, whole = tmp_path / "stopped", tmp_path / "whole"
    with Process(tmp_path, "train", exp_name="whole", **flags) as undisturbed:
        with Process(tmp_path, "train", exp_name="stopped", **flags) as first:
            first.until(CheckpointManager(stopped / "train").steps)
            assert first.finish(number).status in (1, -number)
        with Process(tmp_path, "train", exp_name="stopped", **flags) as second:
            resumed = second.finish().json
        result = undisturbed.finish().json
    assert result["stopped_early"]
    assert resumed["step"] == result["step"] < SummarizerRun(whole).config.training.max_iter
    assert logged(stopped / "eval") == logged(whole / "eval")
    best = BestCheckpoints(whole / "eval").ranking()[0]
    training = SummarizerRun(whole).config.training
    assert (
        result["step"] == best + (training.early_stopping_patience + 1) * training.checkpoint_steps
    )
    np.testing.assert_equal(
        *(SummarizerRun(x).choose().checkpoint.arrays for x in (stopped, whole))
    )

    # A given --max_iter is trained in full.
    final = result["step"] + 1
    assert (
        tfrl("train", "--noeval", exp_name="whole", max_iter=final, **flags).json["step"] == final
    )
    assert SummarizerRun(whole).config.training.early_stopping_patience == 0
    assert (
        SummarizerRun(whole).choose().checkpoint.step == final
    )  # No eval job ranked it, so it is used.


def test_a_failed_eval_job_stops_training_at_once(tfrl, model):
    (broken := model.parent / "valid.jsonl").write_text("{not json\n")
    flags = {"log_root": model.parent, "max_iter": 10**5, "eval_data_path": broken}
    tfrl("train", "--eval", **flags).refused("The eval job failed", "is saved")
    assert CheckpointManager(model / "train").steps()[-1] < 10**5
