import shutil
import signal
from pathlib import Path

import numpy as np

from tests.support import TINY, Process, logged, read_jsonl, record, toy_pairs, write_jsonl
from tfrl.summarizer.run import SummarizerRun
from tfrl.text.vocabulary import UNK
from tfrl.training.checkpoints import CheckpointManager


def test_training_learns_and_leaves_the_originals_files(finished_run):
    folder, result = finished_run
    rows = logged(folder)
    assert [row["step"] for row in rows] == list(range(1, 151))
    assert result["loss"] == rows[-1]["loss"] < 0.1 * rows[0]["loss"]
    assert (result["step"], result["critic_updates"]) == (150, 0)
    assert CheckpointManager(folder / "train").steps() == [100, 125, 150]
    assert "hidden_dim\t16\n" in (folder / "config.txt").read_text()
    assert list((folder / "train").glob("events.out.tfevents.*"))


def test_a_finished_run_prints_the_same_result_without_its_flags(tfrl, finished_run, model):
    again = tfrl("train", log_root=model.parent).json
    assert again == finished_run[1] | {"run_dir": str(model)}


def test_ctrl_c_saves_and_resuming_ends_with_the_same_weights(tfrl, tmp_path, data, model):
    folder, place = tmp_path / "run", {"log_root": tmp_path, "exp_name": "run"}
    with Process(tmp_path, "train", data_path=data, max_iter=10**6, **place, **TINY) as first:
        first.until(lambda: logged(folder))
        first.finish(signal.SIGINT).refused("is saved", status=1)
    step = CheckpointManager(folder / "train").steps()[-1]
    assert step == len(logged(folder))

    final = max(150, step + 1)  # The other run is at 150, unless the signal was slow to arrive.
    outcome = tfrl("train", max_iter=final, **place)
    assert f"Resuming from step {step}" in outcome.err
    assert outcome.json["loss"] == tfrl("train", log_root=tmp_path, max_iter=final).json["loss"]
    np.testing.assert_equal(
        *(CheckpointManager(f / "train").latest().arrays for f in (folder, model))
    )


def test_another_architecture_or_vocabulary_is_refused(tfrl, model, data):
    tfrl("train", log_root=model.parent, hidden_dim=32).refused("hidden_dim is 16, not 32")
    (vocab := model.parent / "vocab").write_text("other 1\n")
    outcome = tfrl("train", log_root=model.parent, vocab_path=vocab, max_iter=151)
    outcome.refused("is not the vocabulary of")


def test_init_from_carries_the_shared_words_over(tfrl, model, eager):
    rows = [{k: text.replace("boats", "yachts") for k, text in x.items()} for x in toy_pairs(50)]
    flags = {"data_path": write_jsonl(model.parent / "new.jsonl", rows), "init_from": model}
    flags |= {"log_root": model.parent, "max_iter": 1, "lr": 1e-12, "config": "small_finetune"}
    outcome = tfrl("train", exp_name="moved", **flags)
    old, new = SummarizerRun(model), SummarizerRun(model.parent / "moved")
    words = len(new.vocabulary.counts)
    assert set(new.vocabulary.words) - set(old.vocabulary.words) == {"yachts"}
    assert new.vocabulary.words[:-1] != old.vocabulary.words[:-1]
    assert f"{words - 1} of the new vocabulary's {words} words" in outcome.err
    before, after = (run.load_model(run.choose().checkpoint) for run in (old, new))
    for place, word in enumerate(new.vocabulary.words):
        known = old.vocabulary.words.index(word) if word != "yachts" else UNK
        np.testing.assert_allclose(after.embedding[place], before.embedding[known], atol=1e-9)
        if word != "yachts":
            found, expected = after.projection.kernel[:, place], before.projection.kernel[:, known]
            np.testing.assert_allclose(found, expected, atol=1e-9)

    assert tfrl("train", "--keep_vocabulary", exp_name="kept", **flags).status == 0
    assert SummarizerRun(model.parent / "kept").vocabulary == old.vocabulary


def test_training_ends_when_the_eval_job_stalls(tfrl, model, eager):
    assert tfrl("eval", "--once", log_root=model.parent).json["best_step"] == 150
    flags = {"log_root": model.parent, "early_stopping_patience": 2, "checkpoint_steps": 1}
    assert tfrl("train", max_iter=152, lr=50, **flags).json["step"] == 152  # This spoils it.
    assert tfrl("eval", "--once", log_root=model.parent).json["best_step"] == 150
    stopped = tfrl("train", max_iter=999, **flags).json
    assert (stopped["step"], stopped["stopped_early"]) == (153, True)
    assert tfrl("train", max_iter=999, **flags).json == stopped
    assert tfrl("train", max_iter=155, **flags | {"early_stopping_patience": 3}).json["step"] == 155


def test_other_scripts_go_through_training_summarizing_and_rouge(tfrl, tmp_path):
    names = [chr(0x4E00 + 7 * number) for number in range(300)]
    layouts = [
        ("今天我们看见{}买了书。", "{}有书。"),
        ("Вчера {} купил ёлку.", "У {} ёлка"),
        ("Hier, {} a bu un café.", "Café à {}"),
    ]
    rows = [
        dict(
            zip(
                ("article", "abstract"), (text.format(name) for text in layouts[n % 3]), strict=True
            )
        )
        for n, name in enumerate(names)
    ]
    flags = {"data_path": write_jsonl(tmp_path / "a.jsonl", rows[9:]), "log_root": tmp_path}
    folder = tfrl("train", max_iter=150, **flags, **TINY).json["run_dir"]
    held_out = write_jsonl(tmp_path / "b.jsonl", rows[:9])
    result = tfrl("decode", model=folder, data_path=held_out).json
    assert result["rouge2"] == 100 > result["lead"]["rouge2"]
    written = read_jsonl(Path(result["output_dir"], "decoded.jsonl"))
    assert [row["text"] for row in written] == [row["abstract"] for row in rows[:9]]


def test_a_diverging_run_exits_1_and_saves_only_finite_weights(tfrl, model):
    outcome = tfrl("train", log_root=model.parent, lr=1e38, max_iter=200, checkpoint_steps=1)
    outcome.refused("Training diverged", "--lr", status=1)
    manager = CheckpointManager(model / "train")
    assert manager.steps()[-1] < 155
    assert all(np.isfinite(array).all() for array in manager.latest().arrays.values())


def test_the_papers_recipe_runs_on_bin_files_and_gains_coverage_midway(tfrl, tmp_path):
    texts = [(row["article"].lower()[:-1] + " .", row["abstract"].lower()) for row in toy_pairs(80)]
    for name, part in (("train_000.bin", texts[:40]), ("test_000.bin", texts[40:])):
        (tmp_path / name).write_bytes(b"".join(record(a, f"<s> {b} . </s>") for a, b in part))
    (vocab := tmp_path / "words").write_text("has 9\n. 8\nwe 7\nhas 1\n")
    flags = {"config": "paper", "data_path": tmp_path / "train_*", "log_root": tmp_path, **TINY}
    tfrl("train", max_iter=3, **flags).refused("--vocab_path")
    assert tfrl("train", max_iter=3, vocab_path=vocab, **flags).json["step"] == 3
    assert tfrl("train", "--coverage", max_iter=5, **flags).json["step"] == 5
    folder = tmp_path / "default"
    assert ["coverage_loss" in row for row in logged(folder)] == [False] * 3 + [True] * 2
    assert CheckpointManager(folder / "train").latest().arrays["adagrad/iteration"] == 5
    assert tfrl("decode", model=folder, data_path=tmp_path / "test_*").json["examples"] == 40


def test_eval_scores_each_checkpoint_and_remembers(tfrl, model):
    first = tfrl("eval", "--once", log_root=model.parent).json
    rows = logged(model / "eval")
    assert [row["step"] for row in rows] == [100, 125, 150]
    assert first == rows[-1] | {"best_step": min(rows, key=lambda row: row["loss"])["step"]}
    assert min(first["rougeL"], first["sampled_rougeL"]) > 90

    assert tfrl("eval", log_root=model.parent, wait_seconds=0).json == first
    assert logged(model / "eval") == rows
    shutil.rmtree(model / "train")
    chosen = SummarizerRun(model).choose()
    assert (chosen.folder, chosen.checkpoint.step) == ("eval", first["best_step"])
    tfrl("train", log_root=model.parent).refused("a new run would overwrite them")


def test_eval_on_other_data_only_scores_unless_it_is_told_to_rerank(tfrl, model, data, eager):
    place, best = (
        {"log_root": model.parent, "eval_examples": 8},
        CheckpointManager(model / "eval", "bestmodel"),
    )
    first = tfrl("eval", "--once", **place).json
    assert tfrl("train", log_root=model.parent, max_iter=153, checkpoint_steps=1, lr=50).status == 0
    assert tfrl("eval", "--once", **place).json["best_step"] == first["best_step"]

    # The model is sure of summaries that these rows do not have, so the spoiled steps lose least.
    rows = [row | {"abstract": "we saw we saw"} for row in toy_pairs(8, seed=3)]
    place["data_path"] = write_jsonl(model.parent / "other.jsonl", rows)
    before = {path: path.read_bytes() for path in (model / "eval").iterdir()}
    other = tfrl("eval", "--once", **place).json
    assert {path: path.read_bytes() for path in (model / "eval").iterdir()} == before
    assert list(other["scores"]) == ["100", "125", "150", "151", "152", "153"]
    assert other["best_step"] == first["best_step"]

    losses = {int(step): scores["loss"] for step, scores in other["scores"].items()}
    assert tfrl("eval", "--once", "--rerank", **place).status == 0
    assert best.steps() == sorted(sorted(losses, key=losses.get)[:3])
    assert CheckpointManager(model / "eval" / "earlier", "bestmodel").steps() == [100, 125, 150]


def test_a_run_reads_its_own_data_by_the_columns_that_it_was_given(tfrl, tmp_path, eager):
    rows = [row | {"title": "The title"} for row in toy_pairs(24)]
    for split, part in {"train": rows[:20], "test": rows[20:]}.items():
        write_jsonl(tmp_path / "pairs" / f"{split}.jsonl", part)
    place = {"log_root": tmp_path, "data_path": tmp_path / "pairs"}
    assert tfrl("train", abstract_field="title", max_iter=1, **place, **TINY).status == 0
    digest = SummarizerRun(tmp_path / "default").provenance.data_digest
    assert tfrl("train", max_iter=2, **place).status == 0
    assert SummarizerRun(tmp_path / "default").provenance.data_digest == digest
    assert tfrl("train", exp_name="next", init_from=tmp_path / "default", max_iter=1, **place).json
    assert SummarizerRun(tmp_path / "next").provenance.data_digest == digest

    def references(**flags):
        folder = tfrl("decode", log_root=tmp_path, beam_size=1, **flags).json["output_dir"]
        return [row["text"] for row in read_jsonl(Path(folder, "reference.jsonl"))]

    assert references() == ["The title"] * 4
    assert references(abstract_field="abstract") == [row["abstract"] for row in rows[20:]]
