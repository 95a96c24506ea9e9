import numpy as np
import pytest
import tensorflow as tf

from tfrl.nn.dropout import draw, seeds_of, uniform


@pytest.mark.parametrize("compiled", [False, True])
def test_a_rows_draws_depend_on_its_place_and_not_on_its_share(compiled):
    @tf.function(jit_compile=compiled, autograph=False)
    def draw(seeds, stream):
        return uniform(seeds, stream, tf.constant([seeds.rows.shape[0], 3, 7]))

    def drawn(key=0, stream=0, first=0, rows=6):
        return draw(seeds_of([key], first, rows), tf.constant(stream)).numpy()

    shares = [drawn(first=first, rows=2) for first in (0, 2, 4)]
    np.testing.assert_array_equal(np.concatenate(shares), drawn())
    everything = np.ravel([drawn(), drawn(key=1), drawn(stream=1)])
    assert len(set(everything)) == len(everything)
    assert everything.mean() == pytest.approx(0.5, abs=0.05)


def test_indices_are_drawn_in_proportion_across_blocks():
    weights = np.zeros(150, np.float32)
    weights[[1, 63, 64, 100, 149]] = 1, 2, 3, 0.5, 3.5
    drawn = draw(seeds_of([0], 0, 10_000), 0, tf.broadcast_to(weights, [10_000, 2, 150])).numpy()
    shares = np.bincount(drawn.ravel(), minlength=150) / drawn.size
    np.testing.assert_allclose(shares, weights / 10, rtol=0.1)
    assert np.mean(drawn[:, 0] == drawn[:, 1]) == pytest.approx(np.sum(shares**2), abs=0.02)
