"""However a batch is shared out, training ends with one device's weights."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
import tensorflow as tf

from tests.support import TINY, Process, logged, run, serving
from tfrl.errors import Error
from tfrl.training.checkpoints import CheckpointManager

STEPS = {"max_iter": 3, "optimizer": "adagrad", "lr": 0.5, "batch_size": 8, "max_grad_norm": 0.5}
# The critic learns at its own pace, so these runs let it answer and take episodes, but not change.
STILL_CRITIC = {"dqn_lr": 1e-30}
OBJECTIVES = {
    "mle": {"scheduled_sampling": False},
    "sampled": {"scheduled_sampling": True, "sampling_probability": 0.4, "hard_argmax": False},
    "self_critic": {"rl_training": True, "k": 2},
    "actor_critic": {"ac_training": True, "k": 2, "critic_warmup_batches": 1, **STILL_CRITIC},
}


@pytest.fixture
def flags(data, tmp_path):
    return TINY | STEPS | {"data_path": data, "log_root": tmp_path}


@pytest.fixture
def network():
    """Runs a command where only loopback exists: workers listen on every interface."""
    start = ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("It needs util-linux and iproute2.")
    with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("This system allows no private network namespace.")
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


@contextlib.contextmanager
def workers(network, folder, flags, second=()):
    cluster = {"worker": ["localhost:23451", "localhost:23452"]}
    with contextlib.ExitStack() as stack:
        started = []
        for index, own in enumerate((flags, flags | dict(second))):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            prefix = [*network, "env", f"TF_CONFIG={config}", "https_proxy=http://localhost:9"]
            own = own | {"strategy": "multi_worker", "insecure": True}
            process = Process(folder, "train", prefix=prefix, **own)
            started.append(stack.enter_context(process))
        yield started


def assert_alike(one, other):
    first, second = (CheckpointManager(folder / "train").latest().arrays for folder in (one, other))
    for name, array in first.items():
        np.testing.assert_allclose(second[name], array, atol=2e-6, rtol=1e-5, err_msg=name)
    for row, other_row in zip(logged(one), logged(other), strict=True):
        for name in row.keys() - {"seconds", "critic_loss", "critic_updates"}:
            assert other_row[name] == pytest.approx(row[name], rel=1e-4, abs=1e-6), name


@pytest.mark.parametrize("objective", ["sampled", "self_critic"])
def test_accumulating_gives_the_whole_batchs_result(tfrl, tmp_path, flags, objective, eager):
    flags |= OBJECTIVES[objective] | {"max_iter": 2}
    for parts in (1, 4):
        assert tfrl("train", exp_name=parts, accumulate_steps=parts, **flags).json["step"] == 2
    assert_alike(tmp_path / "1", tmp_path / "4")
    tfrl("train", accumulate_steps=3, **flags).refused("a multiple of 3")


@pytest.mark.long
def test_two_devices_match_one_and_find_the_runs_server(tfrl, tmp_path, flags, eager):
    flags |= OBJECTIVES["actor_critic"]
    with serving(tmp_path, **STILL_CRITIC) as (_, address):
        assert tfrl("train", exp_name="one", critic_address=address, **flags).json["step"] == 3
        split = {"strategy": "mirrored", "cpu_devices": 2, "accumulate_steps": 2}
        outcome = run(tmp_path, "train", exp_name="run", **split, **flags)
    assert outcome.json["step"] == 3
    assert "among 2 devices" in outcome.err
    assert_alike(tmp_path / "one", tmp_path / "run")


@pytest.mark.long
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_two_devices_and_two_workers_match_one(tfrl, tmp_path, flags, network, objective):
    flags |= OBJECTIVES[objective]
    assert tfrl("train", exp_name="one", **flags).json["step"] == 3
    split = {"strategy": "mirrored", "cpu_devices": 2}
    assert run(tmp_path, "train", exp_name="devices", **split, **flags).json["step"] == 3
    assert_alike(tmp_path / "one", tmp_path / "devices")
    with workers(network, tmp_path, flags | {"exp_name": "workers"}) as both:
        assert [worker.finish().json["step"] for worker in both] == [3, 3]
    assert_alike(tmp_path / "one", tmp_path / "workers")


@pytest.mark.long
def test_workers_resume_after_one_is_killed_and_match_one_device(
    tfrl, tmp_path, flags, network, eager
):
    folder, endless = tmp_path / "default", flags | {"max_iter": 10**6, "lr": 0.01}
    with workers(network, tmp_path, endless) as (chief, other):
        chief.until(lambda: logged(folder))
        other.popen.send_signal(signal.SIGKILL)
        chief.finish().refused("Another worker is gone", "is saved", status=1)
    flags = endless | {"max_iter": CheckpointManager(folder / "train").steps()[-1] + 2}
    with workers(network, tmp_path, flags) as both:
        outcomes = [worker.finish() for worker in both]
    assert outcomes[0].json["loss"] == outcomes[1].json["loss"]
    assert "Resuming" in outcomes[1].err
    assert tfrl("train", exp_name="one", **flags).json["step"] == flags["max_iter"]
    assert_alike(tmp_path / "one", folder)


@pytest.mark.long
def test_workers_stop_together_and_must_agree(tmp_path, flags, network):
    flags |= {"max_iter": 10**6}
    with workers(network, tmp_path, flags) as (chief, other):
        chief.until(lambda: logged(tmp_path / "default"))
        other.finish(signal.SIGTERM).refused("Stopped", status=1)
        chief.finish().refused("Another worker has stopped", "is saved", status=1)
    with workers(network, tmp_path, flags, {"seed": 5}) as (chief, other):
        other.finish().refused("seed is 0, not 5")
        chief.finish().refused("Another worker is gone", status=1)
    with workers(network, tmp_path, flags) as (chief, other):
        steps = len(logged(tmp_path / "default"))
        chief.until(lambda: len(logged(tmp_path / "default")) > steps)
        chief.popen.send_signal(signal.SIGKILL)
        other.finish().refused("Another worker is gone", status=1)


@pytest.mark.parametrize("config", ["", "{", '{"cluster": {"worker": ["localhost:1"]}}'])
def test_a_wrong_cluster_is_refused(tfrl, monkeypatch, flags, config):
    monkeypatch.setenv("TF_CONFIG", config)
    tfrl("train", strategy="multi_worker", **flags).refused("needs TF_CONFIG", config)


def test_a_worker_opens_its_port_only_with_insecure(tfrl, monkeypatch, tmp_path, flags):
    def opens_the_port(**options):
        raise Error("The port would be open now.")

    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", opens_the_port)
    config = {"cluster": {"worker": ["localhost:23451"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    tfrl("train", strategy="multi_worker", **flags).refused("can run code", "--insecure")
    tfrl("train", "--insecure", strategy="multi_worker", **flags).refused("be open", status=1)
    assert not (tmp_path / "default").exists()


@pytest.fixture
def joining(tfrl, monkeypatch, flags):
    """Runs a worker as far as it would open its port, and returns its options and environment."""
    seen = {}

    def record(communication_options):
        seen.update(os.environ, implementation=communication_options.implementation.name)
        raise Error("The port would be open now.")

    def join(**variables):
        monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], **variables})
        tfrl("train", "--insecure", strategy="multi_worker", **flags).refused("be open", status=1)
        return seen

    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", record)
    monkeypatch.setattr("tfrl.training.distribute.wait_for_workers", lambda roster: None)
    return join


SRUN = {
    "SLURM_JOB_ID": "4207",
    "SLURM_STEP_NODELIST": "node[9-10]",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_TASKS_PER_NODE": "2,1",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
    "SLURMD_NODENAME": "node9",
}


def test_a_task_of_srun_finds_its_peers_and_itself_and_uses_no_proxy_for_them(joining):
    seen = joining(**SRUN, no_proxy="intranet")
    config = json.loads(seen["TF_CONFIG"])
    addresses = config["cluster"]["worker"]
    assert set(addresses) == {"node9:20700", "node9:20701", "node10:20700"}
    assert addresses[config["task"]["index"]] == "node9:20701"
    assert set(seen["no_grpc_proxy"].split(",")) == {"intranet", "node9", "node10"}


@pytest.mark.parametrize(("gpus", "implementation"), [([], "AUTO"), (["a card"], "NCCL")])
def test_workers_with_gpus_ask_for_nccl(joining, monkeypatch, gpus, implementation):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    assert joining(**SRUN)["implementation"] == implementation


@pytest.mark.parametrize("index", [0, 1])
def test_a_worker_obeys_sigterm_while_it_waits_for_the_others(tmp_path, flags, network, index):
    cluster = {"worker": ["localhost:23451", "localhost:23452"]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    prefix, flags = [*network, "env", f"TF_CONFIG={config}"], flags | {"strategy": "multi_worker"}
    with Process(tmp_path, "train", "--insecure", prefix=prefix, **flags) as worker:
        worker.until(lambda: "Waiting for all" in worker.log())
        time.sleep(1)  # By now, TensorFlow would have replaced the signal's handler.
        worker.finish(signal.SIGTERM).refused("Stopped while waiting", status=1)


@pytest.mark.parametrize(
    ("given", "expected"), [({}, 0), ({"gpu_num": -1}, -1), ({"gpu_num": 1, "eval_gpu_num": 0}, 0)]
)
def test_the_eval_job_takes_the_trainers_device_or_its_own(
    tfrl, monkeypatch, flags, given, expected
):
    def started(run, eval_flags):
        raise Error(f"It would take device {eval_flags['gpu_num']}.")

    monkeypatch.setattr("tfrl.summarizer.train.EvalProcess.started", started)
    tfrl("train", eval=True, **flags, **given).refused(f"device {expected}.", status=1)


def test_running_out_of_memory_names_the_flags(tmp_path, flags):
    limited = ["prlimit", f"--data={4 << 30}"]
    flags |= {"batch_size": 4096, "hidden_dim": 512, "max_dec_steps": 400}
    outcome = run(tmp_path, "train", prefix=limited, **flags)
    outcome.refused(status=1)
    assert outcome.err.splitlines()[-1].startswith("tfrl train: Out of memory. Raise --accumulate")
