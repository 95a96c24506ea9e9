"""`summarize` destroys nothing and loses nothing when it is stopped, and Python gets the same."""

import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import Process, read_jsonl, toy_pairs, write_jsonl
from tfrl import InputError, Summarizer
from tfrl.summarizer.config import DecodingConfig, OutputConfig, RewardConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.run import SummarizerRun

ROWS = list(toy_pairs(70, seed=5))


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(
        SummarizerRun, "choose", lambda *_: pytest.fail("The model was loaded first.")
    )


@pytest.fixture
def interrupted(tfrl, monkeypatch):
    """Runs `summarize` with a Ctrl-C in its second batch."""
    detokenize = TextBatch.detokenize

    def first_only(batch, ids):
        if batch.rows[0]:
            raise KeyboardInterrupt
        return detokenize(batch, ids)

    def run(*arguments, **flags):
        with monkeypatch.context() as patch:
            patch.setattr(TextBatch, "detokenize", first_only)
            outcome = tfrl("summarize", *arguments, **flags)
        outcome.refused("Interrupted", status=1)
        return outcome

    return run


@pytest.mark.parametrize("data_path", ["data", "data/*.jsonl", "data/train.jsonl"])
def test_the_output_replaces_no_input_and_nothing_of_the_run(
    tfrl, tmp_path, model, no_model, data_path
):
    source, data = (write_jsonl(tmp_path / name, ROWS) for name in ("a.jsonl", "data/train.jsonl"))
    settings = json.loads((model / "settings.json").read_text())
    settings["data_path"] = str(tmp_path / data_path)
    (model / "settings.json").write_text(json.dumps(settings))
    (tmp_path / "link.jsonl").symlink_to(data)
    (tmp_path / "hard.jsonl").hardlink_to(source)
    own = ["metrics.jsonl", "config.txt", "train/vocab_metadata.tsv"]
    others = [source, data, tmp_path / "link.jsonl", tmp_path / "hard.jsonl"]
    for output in [*(model / name for name in own), *others]:
        before = output.read_bytes()
        tfrl("summarize", source, model=model, output=output).refused(output, "Change --output")
        assert output.read_bytes() == before
    assert not list(tmp_path.rglob("*.unfinished"))


@pytest.mark.parametrize("data_path", ["data", "data/*.jsonl", "data/news.jsonl"])
def test_the_output_replaces_no_data_that_has_moved(tfrl, tmp_path, model, no_model, data_path):
    data = write_jsonl(tmp_path / "new" / "data" / "news.jsonl", ROWS)
    settings = json.loads((model / "settings.json").read_text())
    settings["data_path"] = str(tmp_path / "old" / data_path)
    (model / "settings.json").write_text(json.dumps(settings))
    tfrl("summarize", model=model, output=data, stdin="We saw eggs.").refused("Change --output")
    assert read_jsonl(data) == ROWS


def test_the_output_replaces_no_split_of_a_prepared_dataset(tfrl, tmp_path, model, no_model):
    source = write_jsonl(tmp_path / "a.jsonl", ROWS)
    assert tfrl("prepare", input=source, output_dir=tmp_path / "other").status == 0
    output = tmp_path / "other" / "test.jsonl"
    tfrl("summarize", source, model=model, output=output).refused("Change --output")


def test_the_output_is_not_the_standard_input(tfrl, tmp_path, model, no_model):
    (text := tmp_path / "a.txt").write_text(ROWS[0]["article"])
    before = os.dup(0)
    try:
        with text.open() as file:
            os.dup2(file.fileno(), 0)
        outcome = tfrl("summarize", model=model, output=text, stdin=text.read_text())
    finally:
        os.dup2(before, 0)
        os.close(before)
    outcome.refused("standard input")


def test_an_output_that_cannot_be_written_is_refused_first(tfrl, tmp_path, model, no_model):
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "file").touch()
    for output in (tmp_path / "folder.csv", tmp_path / "file" / "out.csv"):
        tfrl("summarize", model=model, output=output, stdin="We saw eggs.").refused(output)


def test_an_interrupted_job_resumes_among_its_inputs(tfrl, tmp_path, model, interrupted, eager):
    rows = [{"id": "long", "article": ROWS[0]["article"] + " And so on, and on."}, *ROWS[1:33]]
    source, flags = write_jsonl(tmp_path / "in" / "a.jsonl", rows), {"model": model, "beam_size": 1}
    assert tfrl("summarize", source, output=tmp_path / "whole.csv", **flags).status == 0
    output = source.with_name("out.csv")
    interrupted(source.parent, output=output, **flags)
    for file in (output, output.with_name(".out.csv.unfinished")):
        with file.open("a") as torn:
            torn.write('{"half a r')

    outcome = tfrl("summarize", source.parent, output=output, **flags)
    assert "Resuming after 32" in outcome.err
    assert output.read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert "1 of 33 articles were truncated" in outcome.err
    assert sorted(path.name for path in source.parent.iterdir()) == ["a.jsonl", "out.csv"]


@pytest.mark.long
def test_a_killed_job_resumes_and_writes_what_an_undisturbed_one_does(tfrl, tmp_path, model):
    rows = [row | {"article": row["article"] + " And on." * (n == 3)} for n, row in enumerate(ROWS)]
    source = write_jsonl(tmp_path / "in" / "a.jsonl", rows * 30)
    whole = tfrl("summarize", source.parent, model=model, output=tmp_path / "whole.csv").json
    output = source.with_name("out.csv")  # Among the inputs, where it must not be read as one.
    with Process(tmp_path, "summarize", source.parent, model=model, output=output) as process:
        process.until(lambda: output.exists() and output.read_text().count("\n") > 64)
        process.popen.send_signal(signal.SIGSTOP)
        assert output.read_text().count("\n") < len(rows) * 30
        tfrl("summarize", source, model=model, output=output).refused("Another command")
        process.finish(signal.SIGKILL)

    outcome = tfrl("summarize", source.parent, model=model, output=output)
    assert int(re.search(r"Resuming after (\d+)", outcome.err)[1]) >= 64
    assert output.read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert outcome.json["truncated_articles"] == whole["truncated_articles"] >= 30
    assert f"{whole['truncated_articles']} of 2,100 articles were truncated" in outcome.err
    assert sorted(path.name for path in source.parent.iterdir()) == ["a.jsonl", "out.csv"]


def test_only_the_same_job_resumes(tfrl, tmp_path, model, interrupted, eager):
    source, output = write_jsonl(tmp_path / "a.jsonl", ROWS[:33]), tmp_path / "out.jsonl"
    flags = {"model": model, "output": output, "beam_size": 1}
    interrupted(source, **flags)
    assert [row["summary"] for row in read_jsonl(output)] == [x["abstract"] for x in ROWS[:32]]

    earlier = shutil.copytree(model, tmp_path / "earlier")
    (earlier / "train" / "model.ckpt-150.index").unlink()
    for changes in ({"model": earlier}, {"length_penalty": 0.5}):
        assert "starts again" in interrupted(source, **flags | changes).err
    write_jsonl(source, ROWS[33:66])
    assert "starts again" in interrupted(source, **flags).err
    assert [row["summary"] for row in read_jsonl(output)] == [x["abstract"] for x in ROWS[33:65]]

    write_jsonl(source, ROWS[:33])
    assert "Resuming after 32" in tfrl("summarize", source, **flags).err
    assert read_jsonl(output) == [{"id": x["id"], "summary": x["abstract"]} for x in ROWS[:33]]


def test_finished_summaries_are_printed_before_an_interruption(tmp_path, model, interrupted, eager):
    outcome = interrupted(write_jsonl(tmp_path / "a.jsonl", ROWS[:33]), model=model, beam_size=1)
    assert outcome.out.splitlines() == [row["abstract"] for row in ROWS[:32]]


def test_python_takes_every_decoding_option(model):
    parameters = inspect.signature(Summarizer).parameters
    checked = {"decode_from", *DecodingConfig().flat(), *OutputConfig().flat()}
    assert parameters.keys() == checked | {"run", "prompt", "by_chunks", *RewardConfig().flat()}
    for name in checked:  # One that was dropped would not be checked.
        with pytest.raises(InputError, match=f"--{name} must be"):
            Summarizer(model, **{name: "wrong"})


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_python_gets_the_commands_summaries_and_scores(tfrl, tmp_path, model, eager):
    articles = [ROWS[0]["article"], "", ROWS[1]["article"]]
    source = write_jsonl(tmp_path / "a.jsonl", ({"article": text} for text in articles))
    options = {"beam_size": 2, "min_dec_steps": 4, "length_penalty": 0.0, "avoid_repeats": True}
    expected = tfrl("summarize", source, model=model, **options).json
    summarizer = Summarizer(model, **options)
    summaries, scores = summarizer.summarize(articles, return_scores=True)
    assert summaries == expected["summaries"] != [ROWS[0]["abstract"], "", ROWS[1]["abstract"]]
    assert scores == pytest.approx(expected["scores"], abs=1e-4)
    assert scores[0] < scores[1] == 0
    assert summarizer.summarize([], return_scores=True) == ([], [])


def test_python_chooses_the_best_checkpoint_or_the_latest(tfrl, model, eager):
    for file in (model / "train").glob("model.ckpt-150.*"):
        file.rename(model / file.name)
    assert tfrl("eval", "--once", log_root=model.parent, eval_examples=8).status == 0
    for file in model.glob("model.ckpt-150.*"):
        file.rename(model / "train" / file.name)

    article, scores = ROWS[0]["article"], {}
    for source in ("eval", "train"):
        summarizer = Summarizer(model, decode_from=source, beam_size=1)
        _, scores[source] = summarizer.summarize([article], return_scores=True)
        command = tfrl("summarize", model=model, decode_from=source, beam_size=1, stdin=article)
        assert scores[source] == pytest.approx(command.json["scores"], abs=1e-6)
    assert scores["eval"] != pytest.approx(scores["train"], abs=1e-5)


def test_python_summarizes_whatever_backend_keras_json_names(model, tmp_path, monkeypatch):
    (settings := tmp_path / "keras.json").write_text('{"backend": "jax"}')
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    script = """
import sys, tfrl
summarizer = tfrl.Summarizer(sys.argv[1], beam_size=1)
assert summarizer.summarize(["Later, we saw Zork buy eggs."]) == ["Zork has eggs"]
"""
    subprocess.run([sys.executable, "-c", script, model], check=True)
    assert settings.read_text() == '{"backend": "jax"}'


def test_python_gives_the_remedy_if_keras_has_another_backend(model, monkeypatch):
    monkeypatch.setattr("keras.backend.backend", lambda: "torch")
    with pytest.raises(InputError, match=r"its torch backend.*KERAS_BACKEND=tensorflow"):
        Summarizer(model)


def test_a_few_articles_need_no_compiling_and_get_the_same_summaries(
    tfrl, tmp_path, model, monkeypatch
):
    many = tfrl("summarize", write_jsonl(tmp_path / "many.jsonl", ROWS[:5]), model=model).json
    monkeypatch.setattr("tfrl.training.program_cache.offer", lambda _: pytest.fail("It compiled."))
    few = tfrl("summarize", write_jsonl(tmp_path / "few.jsonl", ROWS[:4]), model=model).json
    assert few["summaries"] == many["summaries"][:4]
    assert few["scores"] == pytest.approx(many["scores"][:4], abs=1e-5)
