import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrl.errors import Error, InputError
from tfrl.files.documents import Format
from tfrl.files.guards import is_locked, locked
from tfrl.training.checkpoints import Checkpoint, CheckpointManager
from tfrl.training.optimize import apply_gradients


def saved(folder, steps):
    manager = CheckpointManager(folder)
    for step in steps:
        manager.save(Checkpoint(step, {"w": np.full(3, step, np.float32)}, {"n": step}))
    return manager


def test_three_are_kept_and_tensorflow_can_read_them(tmp_path):
    assert saved(tmp_path, [5, 9, 10, 100]).steps() == [9, 10, 100]
    assert list(tf.train.load_variable(tf.train.latest_checkpoint(tmp_path), "w")) == [100] * 3


@pytest.mark.parametrize("name", ["lr[0.1]", "what?", "a b", "résumé*"])
def test_any_folder_name_works(tmp_path, name):
    assert saved(tmp_path / name, [1]).latest().metadata == {"n": 1}


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_weights_are_never_saved(tmp_path, value):
    manager = saved(tmp_path, [1])
    with pytest.raises(Error, match="w is not finite"):
        manager.save(Checkpoint(2, {"w": np.float32([0, value])}, {}))
    assert manager.steps() == [1]


@pytest.mark.parametrize("ending", ["index", "data-00000-of-00001"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(tmp_path, ending):
    manager = saved(tmp_path, [1, 2])
    file = tmp_path / f"model.ckpt-2.{ending}"
    file.write_bytes(file.read_bytes()[:-9])
    assert manager.latest().step == 1


def test_weights_of_another_shape_are_refused(tmp_path):
    with pytest.raises(InputError, match="has no w of shape"):
        saved(tmp_path, [1]).latest().restore({"w": keras.Variable(np.zeros(4))})


def test_a_newer_format_is_refused_by_name(tmp_path):
    Format("tfrl thing", 2, dict).write(tmp_path / "x.json", {})
    with pytest.raises(InputError, match="tfrl thing version 2 is newer"):
        Format("tfrl thing", 1, dict).read(tmp_path / "x.json")


def test_a_folder_has_one_owner(tmp_path):
    with locked(tmp_path, "trainer"):
        assert is_locked(tmp_path)
        with pytest.raises(InputError, match="Another trainer"), locked(tmp_path, "trainer"):
            pass
    assert not is_locked(tmp_path)


@pytest.mark.parametrize(
    ("scale", "norm", "expected"), [(1.0, 3.0, [-1.0, 1.0]), (np.inf, np.nan, [1.0, 1.0])]
)
def test_an_update_sums_repeated_rows_before_clipping_and_skips_what_is_not_finite(
    scale, norm, expected
):
    table, optimizer = keras.Variable(np.ones(2, np.float32)), keras.optimizers.SGD(1.0)
    optimizer.build([table])

    @tf.function(jit_compile=True, autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_sum(tf.gather(table, [0, 0, 0]))
        return apply_gradients(tape, loss, [table], optimizer, max_norm=2.0)

    np.testing.assert_allclose(step(), norm)
    np.testing.assert_allclose(table.numpy(), expected, rtol=1e-6)
