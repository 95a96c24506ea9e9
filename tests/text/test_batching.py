"""The order and the widths of batches."""

import numpy as np
import pytest

from tfrl.text.batching import BucketSampler, bucket_widths, in_order

LENGTHS = np.random.default_rng(0).integers(1, 101, 960)
TARGET_LENGTHS = np.random.default_rng(1).integers(1, 31, 960)


@pytest.mark.parametrize("buckets", [1, 3])
def test_an_epoch_has_each_example_once_in_batches_that_fit(buckets):
    sampler = BucketSampler(LENGTHS, TARGET_LENGTHS, 16, buckets, seed=0)
    epochs = [[sampler[60 * epoch + step] for step in range(60)] for epoch in (0, 1)]
    orders = [np.concatenate([rows.indices for rows in epoch]).tolist() for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(960))
    assert orders[0] != orders[1]
    assert all(LENGTHS[indices].max() <= width for indices, width in epochs[0])
    assert len({width for _, width in epochs[0]}) == buckets


def test_buckets_save_padding():
    sampler = BucketSampler(LENGTHS, TARGET_LENGTHS, 16, 4, seed=0)
    assert np.mean([sampler[step].width for step in range(60)]) < 66  # 100 with one width.
    assert bucket_widths(np.array([50] + [100] * 99), 4) == [100]


def test_a_batchs_targets_are_of_like_length_unless_sorting_is_off():
    def filled_share(window):
        sampler = BucketSampler(LENGTHS, TARGET_LENGTHS, 16, 2, seed=0, window=window)
        lengths = np.array([TARGET_LENGTHS[sampler[step].indices] for step in range(60)])
        return lengths.mean() / lengths.max(1).mean()

    assert filled_share(100) > 0.95
    assert filled_share(1) < 0.6


def test_a_steps_batch_depends_on_the_seed_alone():
    def sampler(seed):
        return BucketSampler(LENGTHS[:101], TARGET_LENGTHS[:101], 16, 2, seed=seed)

    sequential = sampler(3)
    expected = [sequential[step].indices.tolist() for step in range(50)]
    assert sampler(3)[37].indices.tolist() == expected[37]
    assert sampler(4)[37].indices.tolist() != expected[37]


def test_a_corpus_smaller_than_a_batch_fills_it():
    sampler = BucketSampler(LENGTHS[:3], TARGET_LENGTHS[:3], 9, 2, seed=0)
    assert np.bincount(sampler[4].indices).tolist() == [3, 3, 3]


def test_fixed_batches_have_one_shape_and_keep_their_order():
    batches = list(in_order(LENGTHS[:10], 4))
    assert {(len(rows.indices), rows.width) for rows, _ in batches} == {(4, LENGTHS[:10].max())}
    assert [i for rows, count in batches for i in rows.indices[:count]] == list(range(10))
