"""Full disks, damaged files, and crashes between any two writes."""

import itertools
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tests.support import Process, logged, read_jsonl, run, toy_pairs, write_jsonl
from tfrl.summarizer.best_checkpoints import BestCheckpoints
from tfrl.training.checkpoints import Checkpoint, CheckpointManager
from tfrl.training.metrics import MetricsWriter, read_metrics


@pytest.fixture
def disk(tmp_path):
    """A file system of 4 MiB: its path in commands, their prefix, and its path from here."""
    (mount := tmp_path / "disk").mkdir()
    script = f"mount -t tmpfs -o size=4m none {mount} && echo up && exec cat"
    if not all(map(shutil.which, ("unshare", "nsenter"))):
        pytest.skip("It needs util-linux.")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("This system allows no private mount.")
        prefix = [
            "nsenter",
            f"--target={holder.pid}",
            "--user",
            "--mount",
            "--preserve-credentials",
        ]
        yield mount, prefix, Path(f"/proc/{holder.pid}/root{mount}")


def fill(folder, spare=0):
    with pytest.raises(OSError, match="No space"), (folder / "filler").open("ab", 0) as file:
        while True:
            file.write(bytes(4096))
    os.truncate(folder / "filler", (folder / "filler").stat().st_size - spare)


@pytest.mark.long
def test_a_full_disk_costs_the_steps_since_the_last_save(tfrl, tmp_path, model, disk):
    mount, prefix, seen = disk
    shutil.copytree(model, seen / "default")
    fill(seen, spare=120_000)  # For the logs, but not for a checkpoint.
    outcome = run(
        tmp_path, "train", prefix=prefix, log_root=mount, max_iter=10**6, checkpoint_steps=10**6
    )
    outcome.refused(
        "No space left", "Free some space", "could not be saved", "Step 150 is saved", status=1
    )
    assert len(logged(seen / "default")) > 150
    assert CheckpointManager(seen / "default" / "train").steps() == [100, 125, 150]
    assert not list(seen.rglob("*.partial"))

    shutil.copytree(seen / "default", tmp_path / "roomy")
    outcome = tfrl("train", log_root=tmp_path, exp_name="roomy", max_iter=151)
    assert "Resuming from step 150" in outcome.err
    assert [row["step"] for row in logged(tmp_path / "roomy")] == list(range(1, 152))


@pytest.mark.long
def test_what_a_full_disk_cuts_short_is_not_taken_for_whole(tfrl, tmp_path, model, disk):
    mount, prefix, seen = disk
    corpus = write_jsonl(tmp_path / "toy.jsonl", toy_pairs(800))
    fill(seen, spare=100_000)
    with Process(
        tmp_path, "export", prefix=prefix, model=model, output_dir=mount / "out"
    ) as export:
        export.finish().refused(mount / "out", "No space left", status=1)
    assert not list((seen / "out").iterdir())
    # With little room, it fails among its scratch files. With more, it fails within the dataset.
    filler = seen / "filler"
    while not (seen / "data" / "train.jsonl").exists():
        outcome = run(tmp_path, "prepare", prefix=prefix, input=corpus, output_dir=mount / "data")
        outcome.refused(mount / "data", "No space left", status=1)
        os.truncate(filler, filler.stat().st_size - 30_000)
    tfrl("train", data_path=seen / "data", log_root=tmp_path, exp_name="new").refused(
        "half written"
    )


def test_a_checkpoint_that_outgrows_the_quota_leaves_the_last_one(tmp_path):
    manager, limits = CheckpointManager(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    manager.save(Checkpoint(1, {"w": np.ones(3)}, {}))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large.*ckpt-2"):
            manager.save(Checkpoint(2, {"w": np.ones(2**22)}, {}))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert manager.latest().step == 1
    assert not list(tmp_path.rglob("*.partial"))


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("harm", [truncate, flip, lambda file: file.write_bytes(b"")])
@pytest.mark.parametrize("ending", ["index", "data-00000-of-00001"])
def test_a_damaged_newest_checkpoint_is_named_and_passed_over(tfrl, model, harm, ending):
    harm(model / "train" / f"model.ckpt-150.{ending}")
    outcome = tfrl("train", log_root=model.parent, max_iter=125)
    assert outcome.json["step"] == 125
    assert re.search(
        r"ckpt-150 cannot be read.*damaged, so model.ckpt-125 is used instead", outcome.err
    )


def test_a_run_with_only_damaged_checkpoints_is_left_as_it_is(tfrl, model):
    for file in (model / "train").glob("*.data-*"):
        truncate(file)
    tfrl("train", log_root=model.parent, max_iter=151).refused("No other checkpoint", "Restore")
    assert CheckpointManager(model / "train").steps() == [100, 125, 150]


def test_a_damaged_token_cache_is_made_again(tfrl, data, model, eager):
    copy = shutil.copytree(data, model.parent / "data")
    truncate(copy / "tokens" / "tokens.npy")
    outcome = tfrl("train", log_root=model.parent, data_path=copy, max_iter=151)
    assert outcome.json["loss"] < 0.1
    assert "tokenized again" in outcome.err


class Crash(BaseException):
    pass


def crashes(monkeypatch, folder, work):
    """Copies of `folder` after `work` died at each of its renames and removals."""
    for allowed in itertools.count():
        copy, calls = (
            shutil.copytree(folder, folder.with_name(f"crash{allowed}")),
            itertools.count(),
        )

        def mortal(function, calls=calls, allowed=allowed):
            def call(*arguments, **options):
                if next(calls) >= allowed:
                    raise Crash
                return function(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink", "rmdir"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                work(copy)
            except Crash:
                pass
            else:
                assert allowed > 3
                return
        yield copy


def numbered(step, value=None):
    return Checkpoint(step, {"w": np.float32([value or step])}, {"value": "x" * (value or step)})


@pytest.mark.parametrize("step", [3, 4], ids=["the same step", "a new step"])
def test_a_crash_anywhere_in_a_save_leaves_only_whole_checkpoints(monkeypatch, tmp_path, step):
    for earlier in (1, 2, 3):
        CheckpointManager(tmp_path / "run").save(numbered(earlier))
    for copy in crashes(
        monkeypatch, tmp_path / "run", lambda f: CheckpointManager(f).save(numbered(step, 9))
    ):
        manager = CheckpointManager(copy)
        found = [manager.read(number) for number in manager.steps()]
        assert all(len(c.metadata["value"]) == c.arrays["w"] for c in found)
        assert step - 1 in manager.steps()
        manager.save(numbered(5))
        assert len(list(copy.iterdir())) == 2 * len(manager.steps()) + 1  # And the pointer.


@pytest.mark.parametrize("objective", ["MLE", "actor-critic"])
def test_a_crash_anywhere_in_the_eval_jobs_bookkeeping_keeps_the_best(
    monkeypatch, tmp_path, objective
):
    best = BestCheckpoints(tmp_path / "eval")
    best.rank_by("loss")
    for step, loss in enumerate([3.0, 1.0, 2.0], 1):
        best.offer(numbered(step), "MLE", {"loss": loss})

    def offer(folder):
        BestCheckpoints(folder).offer(numbered(4), objective, {"loss": 0.5})

    for copy in crashes(monkeypatch, tmp_path / "eval", offer):
        after = BestCheckpoints(copy)
        kept = [after.checkpoints.read(step).step for step in after.ranking()]
        assert kept[0] in (2, 4)
        assert (
            2
            in after.checkpoints.steps() + CheckpointManager(copy / "earlier", "bestmodel").steps()
        )


def test_resumed_metrics_drop_lost_and_damaged_rows_also_in_tensorboard(tmp_path):
    first = MetricsWriter(tmp_path, tmp_path, 0)
    for step in (1, 2, 3, 4):
        first.write(step, {"loss": float(step), "odd": float("nan")})
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\xff}\n{"step": 1, "lo')
    MetricsWriter(tmp_path, tmp_path, 2).write(3, {"loss": 9.0})
    assert [row["loss"] for row in read_metrics(tmp_path)] == [1, 2, 9]
    events = EventAccumulator(str(tmp_path)).Reload().Tensors("loss")
    assert [(e.step, e.tensor_proto.float_val[0]) for e in events] == [(1, 1), (2, 2), (3, 9)]


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.long)]
)
def test_an_interrupted_decode_keeps_its_articles_and_goes_on(tfrl, tmp_path, model, ending):
    flags = {"model": model, "data_path": write_jsonl(tmp_path / "a.jsonl", toy_pairs(3000, 1))}
    with Process(tmp_path, "decode", **flags) as process:
        (folder,) = process.until(
            lambda: [x.parent.parent for x in model.glob("*/decoded/000070_*")]
        )
        outcome = process.finish(ending)
    if ending == signal.SIGTERM:
        outcome.refused("of 3,000 articles are kept", status=1)
    assert not (folder / "ROUGE_results.txt").exists()
    kept = [file.read_text() for file in sorted((folder / "decoded").iterdir())]

    outcome = tfrl("decode", **flags)
    assert 64 <= int(re.search(r"Resuming after (\d+)", outcome.err)[1]) <= len(kept) < 3000
    assert outcome.json["rouge2"] > 95  # Each summary has its own article's name.
    rows = read_jsonl(folder / "decoded.jsonl")
    assert [row["text"] for row in rows[: len(kept)]] == kept
    assert len(list((folder / "decoded").iterdir())) == 3000
