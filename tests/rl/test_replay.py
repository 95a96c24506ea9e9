import numpy as np
import pytest

from tfrl.rl.replay import ReplayBuffer


def filled(capacity, counts, exponent=0.0):
    replay = ReplayBuffer(capacity, exponent)
    for count in counts:
        replay.add({"x": replay.added + np.arange(count)})
    return replay


def drawn(replay, count=20_000):
    return replay.sample(count, np.random.default_rng(0))


@pytest.mark.parametrize("counts", [[2], [3, 3, 3], [1, 12], [5, 5]])
def test_it_holds_the_newest_items(counts):
    sample = drawn(filled(5, counts))
    assert set(sample.items["x"]) == set(range(sum(counts))[-5:])
    np.testing.assert_array_equal(sample.items["x"], sample.ids)


def test_priorities_follow_errors_and_weights_undo_them():
    replay = filled(3, [4], exponent=0.5)
    replay.update_priorities(np.array([1, 2, 3, 0]), np.array([1.0, -4.0, 49.0, 1e6]))  # 0 is gone.
    sample = drawn(replay)
    values = sample.items["x"]
    np.testing.assert_allclose(np.bincount(values) / len(values), [0, 0.1, 0.2, 0.7], atol=0.01)
    assert np.mean(sample.weights * values) == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize(
    ("capacity", "held"), [(5, [2, 3, 4, 5, 6]), (9, [2, 3, 4, 5, 6]), (2, [5, 6])]
)
def test_a_restored_buffer_keeps_the_newest_and_goes_on(capacity, held):
    restored = ReplayBuffer(capacity)
    restored.restore(filled(5, [4, 3]).state())
    assert (restored.added, sorted(set(drawn(restored).items["x"]))) == (7, held)
    restored.add({"x": np.array([7])})
    assert sorted(set(drawn(restored).items["x"])) == [*held, 7][-capacity:]


def test_a_restored_buffer_draws_as_the_original_does():
    replay, restored = filled(5, [4, 3], 1.0), ReplayBuffer(5, 1.0)
    replay.update_priorities(np.array([3, 6]), np.array([9.0, 0.1]))
    restored.restore(replay.state())
    np.testing.assert_array_equal(drawn(restored).items["x"], drawn(replay).items["x"])
