"""`make test-gpu`: each main model trains on the first GPU, and agrees with the CPU.

Every command is a process of its own, since the tests' process hides the GPUs.
"""

import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.critic import toy
from tests.pretrained.tiny import FAMILIES, MODELS
from tests.rules.graphs import QUICK, planted, write
from tests.support import TINY, logged, run, serving
from tfrl.critic.client import CriticClient

pytestmark = pytest.mark.gpu

DEVICE = "GPU:0"
# TF32 would keep only three digits of each product. The verbose log names each op's device.
TRACING = ["env", "NVIDIA_TF32_OVERRIDE=0", "TF_CPP_MIN_LOG_LEVEL=0", "TF_CPP_VMODULE=execute=1"]
STEPS = {"max_iter": 3, "optimizer": "adagrad", "lr": 0.01, "eval": False}
SUMMARIZERS = {
    "mle": TINY,
    "self_critic": TINY | {"rl_training": True},
    "actor_critic": TINY | {"ac_training": True, "critic_warmup_batches": 1, "dqn_lr": 1e-30},
    **{
        name: {"init_from": MODELS / name, "batch_size": 4, "length_buckets": 1}
        for name in FAMILIES
    },
}


@pytest.fixture(scope="module", autouse=True)
def card():
    listing = "import tensorflow as tf; print(tf.config.list_physical_devices())"
    found = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True)
    if DEVICE not in found.stdout:
        advice = "Check the driver with nvidia-smi, and check CUDA_VISIBLE_DEVICES."
        pytest.fail(f"TensorFlow sees no GPU. {advice}\n{found.stderr}", pytrace=False)


def devices_of(function, log):
    """The devices on which TensorFlow ran the graphs of the Python functions with this name."""
    return set(
        re.findall(rf"Executing op __inference_{function}_\d+ in device \S*device:(\S+)", log)
    )


def assert_agree(folder, names):
    rows = [[row for row in logged(folder / x) if names <= row.keys()] for x in ("cpu", "gpu")]
    assert rows[0]
    for on_cpu, on_gpu in zip(*rows, strict=True):
        for name in names:
            assert on_gpu[name] == pytest.approx(on_cpu[name], rel=1e-3, abs=1e-5), name


@pytest.mark.parametrize("kind", SUMMARIZERS)
def test_a_summarizer(tmp_path, data, kind):
    flags = SUMMARIZERS[kind] | STEPS | {"data_path": data, "log_root": tmp_path}
    assert run(tmp_path, "train", exp_name="cpu", gpu_num=-1, **flags).json["step"] == 3
    outcome = run(tmp_path, "train", exp_name="gpu", prefix=TRACING, **flags)
    assert outcome.json["step"] == 3 and devices_of("graph", outcome.err) == {DEVICE}
    assert_agree(tmp_path, {"loss", "total_loss", "gradient_norm"})


def test_beam_search(tmp_path, finished_run):
    flags = {"model": finished_run[0], "decode_from": "train"}
    on_cpu = run(tmp_path, "decode", decode_name="cpu", gpu_num=-1, **flags).json
    outcome = run(tmp_path, "decode", decode_name="gpu", prefix=TRACING, **flags)
    assert devices_of("graph", outcome.err) == {DEVICE}
    assert outcome.json["rougeL"] == pytest.approx(on_cpu["rougeL"], abs=1)


def test_the_critic(tmp_path):
    episodes, estimates = toy.episodes(32), []
    for gpu in (-1, 0):
        with serving(tmp_path / str(gpu), prefix=TRACING, dqn_gpu_num=gpu) as (server, address):
            client = CriticClient(address, toy.SCHEMA)
            client.open()
            client.add(episodes)
            server.until(lambda client=client: client.status().updates == 4)  # The replay ratio.
            estimates.append(client.estimate(episodes).q)
            client.close()
            log = server.finish(signal.SIGTERM).err
    assert devices_of("flat", log) == {DEVICE}
    np.testing.assert_allclose(*estimates, rtol=1e-3, atol=1e-4)


def test_the_rule_learner(tmp_path):
    flags = QUICK | {"datadir": write(tmp_path / "graph.tsv", planted()), "log_root": tmp_path}
    assert run(tmp_path, "neural-lp", exp_name="cpu", gpu=-1, **flags).json["epochs"]
    outcome = run(tmp_path, "neural-lp", exp_name="gpu", prefix=TRACING, **flags)
    assert outcome.json["epochs"] and devices_of("_update", outcome.err) == {DEVICE}
    assert_agree(tmp_path, {"train/loss", "valid/loss"})
