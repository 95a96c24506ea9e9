"""Choosing among GPUs, which are stood in for: TensorFlow's list of them is replaced."""

import logging
import os

import pytest
import tensorflow as tf

import tfrl
from tfrl.errors import Error, InputError
from tfrl.training.devices import Placement, start_tensorflow


def nvidia_smi_prints(text, folder, monkeypatch):
    (tool := folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def cards(monkeypatch):
    """Three GPUs. Gives the numbers of those that are made visible, and made to grow."""
    present = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(3)]
    visible, growing = [], []
    stand_ins = {
        "list_physical_devices": lambda kind: present,
        "set_visible_devices": lambda gpus, kind: visible.extend(map(present.index, gpus)),
        "experimental.set_memory_growth": lambda gpu, on: on and growing.append(present.index(gpu)),
        "experimental.get_device_details": lambda gpu: {"device_name": "Card"},
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(f"tensorflow.config.{name}", function)
    return visible, growing


@pytest.mark.parametrize(
    ("flags", "taken"),
    [
        ({}, [0]),
        ({"gpu_num": 2}, [2]),
        ({"gpu_num": -1}, []),
        ({"strategy": "mirrored"}, [0, 1, 2]),
    ],
)
def test_the_chosen_gpus_are_named_and_grow_on_demand(cards, caplog, flags, taken):
    placement = Placement(**flags)
    with caplog.at_level(logging.INFO):
        start_tensorflow(placement.gpu_num, split=placement)
    assert cards == (taken, taken)
    assert [n for n in range(3) if f"GPU:{n} (Card)" in caplog.text] == taken


def test_a_gpu_that_is_not_there_is_refused(cards):
    with pytest.raises(InputError, match="no GPU 3: TensorFlow sees 3"):
        start_tensorflow(3)


@pytest.mark.parametrize(("hidden", "warns"), [("0", True), ("-1", False)])
def test_a_card_that_tensorflow_cannot_use_gets_a_warning(
    tmp_path, monkeypatch, caplog, hidden, warns
):
    nvidia_smi_prints("GPU 0: Card (UUID: GPU-0)", tmp_path, monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    start_tensorflow(0)
    assert ("cannot use" in caplog.text) == warns


@pytest.mark.parametrize(
    ("card", "causes"),
    [
        ("535.104.05, Default", ["555 or later"]),
        ("570.86.15, Exclusive_Process", ["exclusive mode"]),
        ("570.86.15, Default", []),
    ],
)
def test_a_failure_at_the_first_op_is_explained(cards, tmp_path, monkeypatch, card, causes):
    def fail(_):
        raise tf.errors.InternalError(None, None, "CUDA_ERROR_INVALID_HANDLE\nA stack trace")

    nvidia_smi_prints(card, tmp_path, monkeypatch)
    monkeypatch.setattr(tf, "tanh", fail)
    with pytest.raises(Error, match=r"first operation: CUDA_ERROR_INVALID_HANDLE\. ") as raised:
        start_tensorflow(0)
    assert [x for x in ("555 or later", "exclusive mode") if x in str(raised.value)] == causes


def test_a_summarizer_in_python_takes_gpu_memory_on_demand(cards, monkeypatch, finished_run):
    present = tf.config.list_physical_devices("GPU")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: present)
    tfrl.Summarizer(finished_run[0])
    assert cards[1] == [0, 1, 2]
