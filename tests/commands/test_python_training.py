"""`tfrl.train`, which trains in the caller's process."""

import csv
import json
import os
import random
import signal
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest

import tfrl as package
from tests.support import TINY, logged, toy_pairs
from tfrl.summarizer.objectives import Objective
from tfrl.training.checkpoints import CheckpointManager

ROWS = list(toy_pairs(60))


@pytest.fixture
def flags(tmp_path):
    return TINY | {"log_root": tmp_path, "max_iter": 4, "batch_size": 4}


def weights(run_dir):
    return CheckpointManager(run_dir / "train").latest().arrays


def assert_same_weights(first, second):
    np.testing.assert_equal(weights(first), weights(second))


def test_it_trains_as_the_command_does_and_callbacks_see_every_step(tfrl, data, flags, eager):
    events, table = [], flags["log_root"] / "log.csv"
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: events.append("begin"),
            on_train_batch_end=lambda step, logs: events.append((step, logs["loss"])),
            on_train_end=lambda logs: events.append("end"),
        ),
        keras.callbacks.CSVLogger(table),
        keras.callbacks.TensorBoard(flags["log_root"] / "board", update_freq=1),
        keras.callbacks.ModelCheckpoint(flags["log_root"] / "saved.keras"),
    ]
    state, handler = random.getstate(), signal.getsignal(signal.SIGINT)
    trained = package.train(data, callbacks=callbacks, checkpoint_steps=2, **flags)
    assert (random.getstate(), signal.getsignal(signal.SIGINT)) == (state, handler)

    losses = [row["loss"] for row in logged(trained.run_dir)]
    assert events == ["begin", *enumerate(losses), "end"]
    assert (trained.step, trained.loss) == (4, losses[-1])
    with table.open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == losses[1::2]
    saved = keras.saving.load_model(flags["log_root"] / "saved.keras")
    assert isinstance(saved, package.models.PointerGenerator)
    assert tfrl("train", data_path=data, exp_name="command", **flags).json["step"] == 4
    assert_same_weights(trained.run_dir, flags["log_root"] / "command")


def test_dicts_pairs_and_a_data_frame_give_the_same_model(flags, eager):
    pairs = [(row["article"], row["abstract"]) for row in ROWS]
    frame = pd.DataFrame(pairs, columns=["Story", "Gist"])
    columns = {"article_field": "Story", "abstract_field": "Gist"}
    first = package.train(ROWS, **flags).run_dir
    assert_same_weights(first, package.train(iter(pairs), exp_name="pairs", **flags).run_dir)
    assert_same_weights(first, package.train(frame, exp_name="frame", **columns, **flags).run_dir)


def test_the_same_rows_resume_and_a_refused_call_leaves_the_runs_data(tfrl, flags, eager):
    def stop(step, logs):
        callback.model.stop_training = step == 1

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    assert package.train(ROWS, callbacks=[callback], **flags).step == 2
    resumed = package.train(ROWS, **flags).run_dir
    assert_same_weights(resumed, package.train(ROWS, exp_name="whole", **flags).run_dir)

    stored = list((resumed / "data").iterdir())
    with pytest.raises(package.InputError, match=r"another vocabulary|other pairs"):
        package.train(list(toy_pairs(60, seed=1)), **flags)
    assert list((resumed / "data").iterdir()) == stored
    assert tfrl("eval", "--once", log_root=flags["log_root"]).json["step"] == 4


@pytest.mark.parametrize("raised", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_and_a_callbacks_own_error_save_and_reach_the_caller(data, flags, eager, raised):
    def disturb(step, logs):
        if step == 1 and raised is KeyboardInterrupt:
            os.kill(os.getpid(), signal.SIGINT)
        elif step == 1:
            raise raised

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=disturb)
    with pytest.raises(raised):
        package.train(data, callbacks=[callback], **flags | {"max_iter": 50})
    run_dir = flags["log_root"] / "default"
    assert 2 <= CheckpointManager(run_dir / "train").steps()[-1] == len(logged(run_dir)) < 50


def test_misuse_is_refused_before_anything_is_written(data, flags):
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1)
    for corpus, options, cause in [
        ([], {}, "empty"),
        (["train.csv", "valid.csv"], {}, "neither a dict nor a pair"),
        (data, {"callbacks": [print]}, "keras.callbacks.Callback"),
        (data, {"callbacks": [schedule]}, "LearningRateScheduler would have no effect"),
    ]:
        with pytest.raises(package.InputError, match=cause):
            package.train(corpus, **options, **flags)
    assert not list(flags["log_root"].iterdir())


def test_device_flags_work_after_tensorflow_has_started(data, flags, capsys):
    flags |= {"strategy": "mirrored", "cpu_devices": 2, "gpu_num": -1, "max_iter": 1}
    assert package.train(data, **flags).step == 1
    assert "shared among 2 devices" in capsys.readouterr().err
    with pytest.raises(package.InputError, match="cannot take --cpu_devices"):
        package.train(data, callbacks=[keras.callbacks.History()], exp_name="other", **flags)


def test_it_works_whatever_backend_keras_json_names(data, flags, tmp_path, monkeypatch):
    (tmp_path / "keras.json").write_text(json.dumps({"backend": "jax"}))
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.delenv("KERAS_BACKEND")
    flags |= {"log_root": str(tmp_path)}
    script = f"""
import os, tfrl
trained = tfrl.train({str(data)!r}, **{flags!r})
assert len(tfrl.Summarizer(trained.run_dir).summarize(["We saw Zork buy eggs."])) == 1
assert "KERAS_BACKEND" not in os.environ
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_keras_with_another_backend_gets_the_remedy(data, model, monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    for call in (lambda: package.train(data), lambda: package.Summarizer(model)):
        with pytest.raises(package.InputError, match=r"torch backend.*KERAS_BACKEND=tensorflow"):
            call()


def test_an_objectives_own_state_survives_a_resume(data, flags, eager, monkeypatch):
    class Counting(Objective):
        def __init__(self, model, tokenizer, config, reward, critic, optimizer, parallel, **_):
            super().__init__(model, config, optimizer=optimizer, parallel=parallel)
            self.count = keras.Variable(0.0, trainable=False, name="count")
            self.variables.append(self.count)

        def step(self, batches, step):
            self.count.assign_add(1.0)
            return super().step(batches, step) | {"count": float(self.count)}

    monkeypatch.setattr("tfrl.summarizer.train.make_objective", Counting)
    package.train(data, **flags | {"max_iter": 2})
    assert [row["count"] for row in logged(package.train(data, **flags).run_dir)] == [1, 2, 3, 4]
