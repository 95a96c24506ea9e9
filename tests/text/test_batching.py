import numpy as np
import pytest

from tfrl.text.batching import BucketSampler, bucket_widths, in_order

LENGTHS = np.random.default_rng(0).integers(1, 101, 960)
STEPS = np.random.default_rng(1).integers(1, 31, 960)


@pytest.mark.parametrize("buckets", [1, 3])
def test_an_epoch_has_each_example_once_in_batches_that_fit(buckets):
    shuffler = BucketSampler(LENGTHS, STEPS, 16, buckets, seed=0)
    epochs = [[shuffler[60 * epoch + step] for step in range(60)] for epoch in (0, 1)]
    orders = [np.concatenate([rows.indices for rows in epoch]).tolist() for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(960))
    assert orders[0] != orders[1]
    assert all(LENGTHS[indices].max() <= width for indices, width in epochs[0])
    assert len({width for _, width in epochs[0]}) == buckets


def test_buckets_save_padding():
    shuffler = BucketSampler(LENGTHS, STEPS, 16, 4, seed=0)
    assert np.mean([shuffler[step].width for step in range(60)]) < 66  # 100 with one width.
    assert bucket_widths(np.array([50] + [100] * 99), 4) == [100]


def test_a_batchs_targets_are_of_like_length_unless_sorting_is_off():
    def filled(window):
        shuffler = BucketSampler(LENGTHS, STEPS, 16, 2, seed=0, window=window)
        steps = np.array([STEPS[shuffler[step].indices] for step in range(60)])
        return steps.mean() / steps.max(1).mean()

    assert filled(100) > 0.95
    assert filled(1) < 0.6


def test_a_steps_batch_depends_on_the_seed_alone():
    walked = BucketSampler(LENGTHS[:101], STEPS[:101], 16, 2, seed=3)
    expected = [walked[step].indices.tolist() for step in range(50)]
    assert (
        BucketSampler(LENGTHS[:101], STEPS[:101], 16, 2, seed=3)[37].indices.tolist()
        == expected[37]
    )
    assert (
        BucketSampler(LENGTHS[:101], STEPS[:101], 16, 2, seed=4)[37].indices.tolist()
        != expected[37]
    )


def test_a_corpus_smaller_than_a_batch_fills_it():
    assert np.bincount(BucketSampler(LENGTHS[:3], STEPS[:3], 9, 2, seed=0)[4].indices).tolist() == [
        3,
        3,
        3,
    ]


def test_fixed_batches_have_one_shape_and_keep_their_order():
    batches = list(in_order(LENGTHS[:10], 4))
    assert {(len(rows.indices), rows.width) for rows, _ in batches} == {(4, LENGTHS[:10].max())}
    assert [i for rows, real in batches for i in rows.indices[:real]] == list(range(10))
