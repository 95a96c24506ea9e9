"""`compiled` computes what its function does, and later processes reuse its programs."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tfrl.errors import Error
from tfrl.training import program_cache
from tfrl.training.compiling import compiled

# XLA dumps each program that it compiles. The tensors shift the serial numbers in every name.
PROGRAM = """
import sys
from tfrl.training.devices import start_tensorflow
start_tensorflow()
import tensorflow as tf
from tfrl.nn.ops import scan
from tfrl.training.compiling import compiled

serial_numbers = [tf.constant(n) for n in range(int(sys.argv[1]))]
weight = tf.Variable(2.0)
print(float(compiled(lambda x: scan(lambda y, z: (y * weight + z, z), 0.0, x)[0])(tf.ones(3))))
import scipy.signal  # The quick import of TensorFlow has not hidden it for good.
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TFRL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "programs"


def counting(by, then=lambda x: x):
    """A new function with a variable of its own, and a loop and a branch that use `by`."""
    count = tf.Variable(0.0)

    def step(inputs):
        add = lambda total: [total + by * inputs["x"]]  # noqa: E731
        (total,) = tf.while_loop(lambda _: True, add, [count.value()], maximum_iterations=3)
        count.assign(tf.cond(total > 0, lambda: then(total), lambda: -total))
        return {"count": count.value(), "nothing": inputs["nothing"]}

    run = compiled(step)
    return lambda x=1.0: run({"x": np.float32(x), "nothing": None})


def test_equal_functions_share_a_program_but_not_their_variables(folder):
    first, second = counting(11.0), counting(11.0)
    assert [float(each()["count"]) for each in (first, first, second)] == [33, 66, 33]
    assert first()["nothing"] is None
    assert len(list(folder.iterdir())) == 1


def test_functions_that_differ_only_within_a_loop_or_a_branch_do_not(folder):
    functions = counting(12.0), counting(13.0), counting(12.0, tf.square)
    assert [float(each()["count"]) for each in functions] == [36, 39, 36**2]
    assert len(list(folder.iterdir())) == 3


def test_each_shape_and_python_value_gets_its_own_program():
    scaled = compiled(lambda x, factor: tf.reduce_sum(x) * factor)
    assert [float(scaled(tf.ones(n), k)) for n, k in ((2, 3), (4, 3), (2, 5))] == [6, 12, 10]


def test_a_later_process_compiles_nothing_unless_the_stored_program_is_damaged(folder, tmp_path):
    dumps = tmp_path / "dumps"

    def compiles(shift):
        environment = os.environ | {"XLA_FLAGS": f"--xla_dump_to={dumps}"}
        command = [sys.executable, "-c", PROGRAM, str(shift)]
        assert subprocess.check_output(command, env=environment) == b"7.0\n"
        dumped = list(dumps.glob("*before_optimizations*"))
        for path in dumped:
            path.unlink()
        return bool(dumped)

    assert compiles(0) and not compiles(50)
    (stored,) = folder.iterdir()
    damaged = bytearray(stored.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    stored.write_bytes(damaged)
    assert compiles(0) and stored.read_bytes() != damaged


@pytest.mark.parametrize("size", [0, 100, -1])
def test_a_truncated_program_is_removed(folder, size):
    counting(20.0 + size)()
    (stored,) = folder.iterdir()
    stored.write_bytes(stored.read_bytes()[:size])
    assert float(counting(20.0 + size)()["count"]) == 3 * (20 + size)
    assert not stored.exists()


def test_a_folder_that_others_can_write_to_or_that_cannot_be_made_is_not_used(folder, monkeypatch):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    assert float(counting(14.0)()["count"]) == 42 and not list(folder.iterdir())
    (folder / "file").touch()
    monkeypatch.setenv("TFRL_CACHE", str(folder / "file"))
    assert float(counting(15.0)()["count"]) == 45


def test_the_programs_that_ran_longest_ago_make_room(folder, monkeypatch):
    counting(16.0)()
    (first,) = folder.iterdir()
    counting(17.0)()
    (second,) = set(folder.iterdir()) - {first}
    for age, path in enumerate((first, second)):
        os.utime(path, (age, age))
    counting(16.0)()
    monkeypatch.setattr(program_cache, "_MAX_BYTES", 2.5 * first.stat().st_size)
    counting(18.0)()
    assert first.exists() and not second.exists() and len(list(folder.iterdir())) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="The limit is Linux's.")
def test_a_process_that_is_full_of_programs_refuses_another_and_runs_those(tmp_path, monkeypatch):
    double = compiled(lambda x: 2 * x)
    assert double(tf.ones(())) == 2
    (limit := tmp_path / "max_map_count").write_text("5100\n")
    monkeypatch.setattr("tfrl.training.compiling._MAX_MAPPINGS_FILE", limit)
    with pytest.raises(Error, match="in a new process"):
        double(tf.ones(3))
    assert double(tf.ones(())) == 2
