"""The shared loop and run folder, with a learner that only counts."""

import math
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import logged
from tfrl.errors import Error, InputError, Interrupted, OutOfMemory
from tfrl.settings import Settings, setting
from tfrl.training.devices import memory_advice
from tfrl.training.loop import Learner, LoopConfig, StepResult, train_loop
from tfrl.training.run_dir import RunDir, RunKind


class Summer(Learner):
    """Adds up its step numbers, so that a lost or repeated step shows in the total."""

    def __init__(self, on_step=lambda step: None, not_finite=()):
        self.total, self._on_step, self._not_finite = 0, on_step, not_finite

    def step(self, step):
        self._on_step(step)
        self.total += step
        norm = math.nan if step in self._not_finite else 1.0
        return StepResult({"loss": float(step), "gradient_norm": norm})

    def state(self):
        return {"total": np.array(self.total)}

    def restore(self, checkpoint):
        self.total = int(checkpoint.arrays["total"])


class Config(Settings):
    steps: int = setting(10, "Steps.", on_resume="free")
    width: int = setting(1, "Width.", on_resume="fixed")
    lr: float = setting(0.1, "Learning rate.")


@pytest.fixture
def run(tmp_path):
    return RunDir(tmp_path / "run", RunKind("sum", length_flag="steps"))


def train(run, learner=None, given=None, data="abc", schedule=None, **options):
    config = run.resolve(Config, given or {})
    with run.lock():
        run.check_data(data, "the data")
        run.save_config(config, config.steps)
        loop = LoopConfig(config.steps, **schedule or {})
        return train_loop(run, learner or Summer(), loop, **options)


def total(run):
    return int(run.latest().arrays["total"])


def test_means_are_logged_and_the_last_three_checkpoints_kept(run):
    assert train(run, schedule={"log_steps": 4, "save_steps": 3}).step == 10
    rows = [(row["step"], row["loss"]) for row in logged(run.path)]
    assert rows == [(4, 1.5), (8, 5.5), (10, 8.5)]
    assert (run.checkpoints.steps(), total(run)) == ([6, 9, 10], 45)


@pytest.mark.parametrize(
    "error",
    [
        tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor"),
        tf.errors.InternalError(None, None, "Failed copying input: Dst tensor is not initialized."),
        MemoryError(),
    ],
)
def test_running_out_of_memory_saves_and_gives_the_remedy(run, error):
    def fail(step):
        if step == 4:
            raise error

    with (
        pytest.raises(OutOfMemory, match=r"Use less\. Step 4 is saved"),
        memory_advice("Use less."),
    ):
        train(run, Summer(fail), schedule={"save_on_error": True})
    assert total(run) == 6


def test_another_internal_error_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(tf.errors.InternalError), memory_advice("Use less."):
        raise tf.errors.InternalError(None, None, "Blas launch failed")


def test_the_bar_says_compiling_until_the_first_step_ends(run, capsys):
    seen = []
    train(run, Summer(lambda step: seen.append(capsys.readouterr().err.rpartition("\r")[2])))
    assert "Compiling" in seen[0] and "1/10" in seen[1] and "Compiling" not in seen[1]


def test_a_stopped_run_saves_and_resumes_without_repeating_a_step(run):
    stop = threading.Event()
    with pytest.raises(Interrupted, match="Step 5 is saved"):
        train(run, Summer(lambda step: step == 4 and stop.set()), stop=stop)
    assert (train(run).step, total(run)) == (10, 45)
    assert train(run, Summer(lambda step: pytest.fail("It is finished."))).step == 10


@pytest.mark.parametrize(("save_on_error", "saved"), [(False, 4), (True, 6)])
def test_a_failed_step_is_saved_only_if_the_learner_stays_whole(run, save_on_error, saved):
    def fail(step):
        if step == 6:
            raise Error("Broken.")

    with pytest.raises(Error, match=f"Broken. Step {saved} is saved"):
        train(run, Summer(fail), schedule={"save_steps": 4, "save_on_error": save_on_error})
    assert (train(run).step, total(run)) == (10, 45)


@pytest.mark.parametrize(("lower_is_better", "best"), [(False, 4), (True, 2)])
def test_the_best_checkpoint_survives_a_resume(run, lower_is_better, best):
    scores = iter([1.0, 9.0, 3.0, 5.0, 2.0])
    schedule = {"eval_steps": 2, "monitor": "valid/x", "lower_is_better": lower_is_better}
    for steps in (6, 10):
        options = {"schedule": schedule, "evaluate": lambda: {"valid/x": next(scores)}}
        train(run, given={"steps": steps}, **options)
    assert (run.best().step, run.best().arrays["total"]) == (best, sum(range(best)))


def test_a_run_that_diverges_keeps_its_last_sound_checkpoint(run):
    with pytest.raises(Error, match=r"from step 5 to step 7\. .* lower --lr.* Step 4 is saved"):
        train(
            run,
            Summer(not_finite=range(4, 10)),
            schedule={"save_steps": 1, "max_skipped_steps": 3},
        )
    assert run.checkpoints.steps()[-1] == 4


def test_callbacks_get_the_events_in_keras_order_and_may_stop(run):
    events = []

    def end_batch(step, logs):
        events.append(logs["loss"])
        callback.model.stop_training = step == 2

    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: events.append("begin"),
        on_epoch_begin=lambda epoch, logs: events.append(f"({epoch}"),
        on_train_batch_end=end_batch,
        on_epoch_end=lambda epoch, logs: events.append(f"{epoch})"),
        on_train_end=lambda logs: events.append("end"),
    )
    callback.set_model(keras.Sequential())
    assert train(run, schedule={"save_steps": 2}, callbacks=[callback]).step == 3
    assert events == ["begin", "(0", 0, 1, "0)", "(1", 2, "1)", "end"]
    assert (train(run).step, total(run)) == (10, 45)


def test_a_resume_keeps_its_settings_and_refuses_what_it_cannot_take(run):
    train(run, given={"width": 3, "lr": 0.5})
    before = run.settings_file.read_bytes()
    for options, cause in [
        ({"given": {"width": 4, "steps": 20}}, "Leave out --width"),
        ({"given": {"lr": 0.2}}, "is finished.* Raise --steps"),
        ({"given": {"steps": 20}, "data": "other"}, "trained on other data"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(run, **options)
    with pytest.raises(InputError, match="is a run of `tfrl sum`"):
        train(RunDir(run.path, RunKind("other")))
    assert run.settings_file.read_bytes() == before
    train(run, given={"steps": 20, "lr": 0.2})
    assert (run.load_config(Config), total(run)) == (Config(20, 3, 0.2), 190)
