"""The hash split's properties on seeded random corpora, and the names that mark a split."""

import collections
import random
from pathlib import Path

import pytest

from tfrl.text.examples import Example
from tfrl.text.holdout import hash_position, hold_out, split_by_hash
from tfrl.text.splits import marked_splits

FRACTIONS = {"valid": 0.1, "test": 0.2}


def random_keys(rng, count):
    return [f"{rng.random()}" for _ in range(count)]


def assigned(keys, seed, fractions=FRACTIONS):
    return dict(zip(keys, split_by_hash(keys, fractions, seed), strict=True))


def test_the_hash_never_changes():
    # From `printf '7\0café' | sha256sum`.
    assert hash_position("café", 7) == pytest.approx(0x421E9B72 / 16**8, abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_adding_deleting_and_reordering_move_no_other_item(seed):
    rng = random.Random(seed)
    keys = random_keys(rng, 300)
    edited = rng.sample(keys, 200) + random_keys(rng, 100)
    before, after = assigned(keys, seed), assigned(edited, seed)
    assert all(before[key] == after[key] for key in edited[:200])
    assert before != assigned(keys, seed + 1)


def test_the_fractions_are_met_and_do_not_depend_on_each_other():
    keys = random_keys(random.Random(0), 5000)
    both = assigned(keys, 0)
    counts = collections.Counter(both.values())
    for split, fraction in FRACTIONS.items():
        assert counts[split] / len(keys) == pytest.approx(fraction, abs=0.02)
        alone = assigned(keys, 0, {split: fraction})
        assert all((alone[key] == split) == (both[key] == split) for key in keys)


def test_a_small_corpus_fills_each_split_and_keeps_it_when_a_training_item_goes():
    rng = random.Random(0)
    for seed in range(300):
        keys = random_keys(rng, rng.randint(1, 12))
        before = assigned(keys, seed)
        training = [key for key in keys if before[key] == "train"]
        assert training
        assert len(set(before.values())) == min(len(keys), 3)
        if len(training) > 1:
            keys.remove(rng.choice(training))
            assert assigned(keys, seed).items() <= before.items()


def test_a_group_that_is_most_of_the_corpus_trains():
    for seed in range(50):
        assert assigned(["big"] * 5 + ["a", "b", "c"], seed)["big"] == "train"


@pytest.mark.parametrize("seed", range(3))
def test_a_group_keeps_its_split_whichever_of_its_rows_is_deleted(seed):
    rng = random.Random(seed)
    rows = [Example(key, key, "s", (), f"g{rng.randrange(80)}") for key in random_keys(rng, 400)]
    before, after = (
        {split: [given[i] for i in at] for split, at in hold_out(given, FRACTIONS, seed).items()}
        for given in (rows, rng.sample(rows, 300))
    )
    assert all(set(after[split]) <= set(before[split]) for split in before)
    groups = [{row.group for row in examples} for examples in before.values()]
    assert sum(map(len, groups)) == len({row.group for row in rows})


@pytest.mark.parametrize(
    "expected",
    [
        {"the-night-train.txt": "", "emma.txt": "", "acid-test.txt": ""},
        {"night-train.txt": "", "emma.txt": ""},
        {"the-night-train.txt": "", "emma.txt": "", "test.txt": "test"},
        {"ptb.train.txt.gz": "train", "notes.txt": ""},
        {"news-train.txt": "train", "news-dev.txt": "valid", "notes.txt": ""},
        {"news_test.csv": "test", "news.csv": ""},
        {"wiki_train.csv": "train", "news_test.csv": "test"},
        {"TrainSet.csv": "train", "testdata.csv": "test", "latest.csv": "", "eval.csv": "valid"},
        {"partial-train/0.csv": "train", "test_data/a/0.csv": "test", "other/0.csv": ""},
        {"test/a.txt": "", "test/b.txt": ""},
    ],
    ids=" ".join,
)
def test_a_name_marks_a_split_only_where_it_plainly_means_one(expected):
    assert marked_splits(map(Path, expected)) == {Path(k): v for k, v in expected.items()}
