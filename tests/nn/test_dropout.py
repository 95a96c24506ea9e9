import numpy as np
import pytest
import tensorflow as tf

from tfrl.nn.dropout import Dropout, seeds_of

ONES = tf.ones([200, 3, 50])


def test_a_sequence_loses_the_same_units_throughout_and_the_mean_stays():
    dropout = Dropout(0.2, 0, seeds_of([1], 0, 200))
    kept = dropout.units(ONES, 0).numpy()
    assert set(np.unique(kept)) == {0, 1.25}
    assert (kept == kept[:, :1]).all()
    assert kept.mean() == pytest.approx(1, abs=0.02)
    assert (kept != dropout.units(ONES, 1).numpy()).mean() == pytest.approx(0.32, abs=0.02)


def test_words_become_unknown_at_their_own_rate():
    ids = Dropout(0.5, 0.1, seeds_of([1], 0, 200)).words(tf.fill([200, 50], 7), 0, 3).numpy()
    assert set(np.unique(ids)) == {3, 7}
    assert (ids == 3).mean() == pytest.approx(0.1, abs=0.01)


def test_a_share_of_a_batch_drops_what_the_whole_does():
    whole = Dropout(0.5, 0, seeds_of([1], 0, 200)).units(ONES, 0)
    share = Dropout(0.5, 0, seeds_of([1], 150, 50)).units(ONES[150:], 0)
    np.testing.assert_array_equal(share, whole[150:])
