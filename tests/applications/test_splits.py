"""Which of a user's files and rows each application trains on."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from tfrl.applications.active_learning.config import ActiveLearningConfig
from tfrl.applications.active_learning.data import read_corpus
from tfrl.applications.language_model.config import LanguageModelConfig
from tfrl.applications.language_model.data import lines_to_score, read_splits
from tfrl.applications.recursive_learner.config import RecursiveLearnerConfig
from tfrl.applications.recursive_learner.data import load_splits
from tfrl.errors import InputError


class Sentences:
    """Each kind writes numbered rows as its application's input, and reads back their splits."""

    def row(self, number):
        return f"This is line {number}\n"

    def splits(self, path, seed=0):
        found, _ = read_splits(LanguageModelConfig(path, seed=seed))
        return {name: {int(words[-1]) for words in part} for name, part in found.items()}


class Columns:
    def row(self, number):
        return f"row NOUN\n{number} NUM\n\n"

    def splits(self, path, seed=0):
        sentences, shares = read_corpus(ActiveLearningConfig(path, seed=seed))
        found = shares._asdict() | {"train": shares.train + shares.deployment}
        return {k: {int(sentences[n].tokens[1]) for n in part} for k, part in found.items()}


class Sums:
    def row(self, number):
        digits = f"{number:03}"
        return f"{'+'.join(digits)}={sum(map(int, digits)) % 10}\n"

    def splits(self, path, seed=0):
        found = load_splits(RecursiveLearnerConfig(path, seed=seed))
        return {k: {100 * r[0] + 10 * r[2] + r[4] for r in part[3]} for k, part in found.items()}


every_kind = pytest.mark.parametrize("kind", [Sentences(), Columns(), Sums()], ids=type)
TRAIN, HELD_OUT = range(100), range(100, 120)


def write(kind, files):
    for name, numbers in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text("".join(map(kind.row, numbers)))


@every_kind
@pytest.mark.parametrize(
    ("files", "split"),
    [
        ({"partial-train/a.txt": TRAIN, "test/a.txt": HELD_OUT}, "test"),
        ({"train_data/a.txt": TRAIN, "test_data/b.txt": HELD_OUT}, "test"),
        ({"train.txt": TRAIN, "eval.txt": HELD_OUT}, "valid"),
        ({"train.txt": TRAIN, "dev.txt": HELD_OUT}, "valid"),
        ({"train_from_web.txt": TRAIN, "test_from_experts.txt": HELD_OUT}, "test"),
        ({"a.train.txt": TRAIN, "a.test.txt": HELD_OUT, "a.txt": range(120)}, "test"),
        ({"corpus.txt": TRAIN, "test.txt": HELD_OUT}, "test"),
        ({"train.txt": range(120), "test.txt": HELD_OUT}, "test"),
        ({"train.txt": TRAIN, "test.txt": HELD_OUT, "all.txt": range(120)}, "test"),
    ],
)
def test_held_out_files_are_their_split_and_never_train(kind, files, split, caplog):
    write(kind, files)
    caplog.set_level("INFO")
    for path in ("data", "data/*"):
        splits = kind.splits(path)
        assert splits.pop(split) == set(HELD_OUT)
        assert set().union(*splits.values()) == set(TRAIN)
    assert all(f"data/{name}" in caplog.text for name in files)


@every_kind
def test_eval_is_the_test_beside_a_validation_file(kind):
    write(kind, {"train.txt": TRAIN, "valid.txt": HELD_OUT, "eval.txt": range(120, 140)})
    splits = kind.splits("data")
    assert (splits["valid"], splits["test"]) == ({*HELD_OUT}, {*range(120, 140)})
    assert sum(map(bool, lines_to_score("data", ""))) == 20 * len(kind.row(0).strip().split("\n"))


@every_kind
@pytest.mark.parametrize("title", ["the-night-train.txt", "the-acid-test.txt"])
def test_a_title_that_mentions_a_split_marks_none(kind, title):
    write(kind, {title: TRAIN, "wuthering-heights.txt": HELD_OUT})
    assert set().union(*kind.splits("data").values()) == set(range(120))


@every_kind
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"1.0.0/train.txt": TRAIN, "2.0.0/train.txt": TRAIN}, "versions of one corpus"),
        ({"train.txt": TRAIN, "all.txt": range(120)}, "all.txt may be more training data"),
        ({"a.txt": TRAIN, "night-train.txt": TRAIN, "test.txt": HELD_OUT}, "a.txt may be more"),
        ({"data.txt": TRAIN, "test_with_answers.txt": HELD_OUT}, "means the test split"),
        (dict.fromkeys(["train.txt", "dev.txt", "eval.txt", "test.txt"], HELD_OUT), "or test data"),
        ({"valid.txt": TRAIN, "test.txt": HELD_OUT}, "named as held-out data"),
    ],
)
def test_an_ambiguous_layout_is_refused(kind, files, cause):
    write(kind, files)
    with pytest.raises(InputError, match=cause):
        kind.splits("data/*")


def test_whatever_is_not_read_is_named(caplog):
    others = {
        "b.rtf": HELD_OUT,
        "more/c.txt": HELD_OUT,
        "README.txt": HELD_OUT,
        "train.py": HELD_OUT,
    }
    write(Sentences(), {"a.txt": TRAIN, **others})
    assert set().union(*Sentences().splits("data").values()) == set(TRAIN)
    assert all(name.partition("/")[0] in caplog.text for name in others)


@pytest.mark.parametrize("kind", [Columns(), Sums()], ids=type)
@pytest.mark.parametrize("seed", range(5))
def test_deleting_and_reordering_rows_moves_no_other(kind, seed):
    rng = np.random.default_rng(seed)
    rows = rng.choice(1000, rng.integers(400, 900), replace=False).tolist()
    write(kind, {"a.txt": rows})
    before = kind.splits("data", seed)
    assert before != kind.splits("data", seed + 1)
    kept = rng.permutation(rows)[rng.integers(1, 20) :].tolist()
    write(kind, {"a.txt": kept})
    assert kind.splits("data", seed) == {name: part & {*kept} for name, part in before.items()}


@pytest.mark.parametrize("seed", range(10))
def test_the_smallest_corpus_fills_every_share(seed):
    write(Columns(), {"a.txt": range(28)})
    _, shares = read_corpus(ActiveLearningConfig("data", seed=seed))
    assert [len(share) for share in shares] == [8, 8, 8, 4]
    assert sorted(itertools.chain(*shares)) == list(range(28))


def test_a_repeated_sequence_is_never_both_held_out_and_trained_on():
    write(Columns(), {"a.txt": [*TRAIN] * 3})
    splits = Columns().splits("data")
    assert len(splits["train"]) + len(splits["valid"]) + len(splits["test"]) == len(TRAIN)


def test_a_text_that_repeats_its_end_does_not_train_on_it_but_keeps_its_stock_phrases():
    lines = [f"It was on a dark and stormy night, number {n}\nYes.\n" for n in range(100)]
    Path("text.txt").write_text("".join(lines + lines[:20]))
    splits, _ = read_splits(LanguageModelConfig("text.txt"))
    train, valid, test = (set(map(" ".join, part)) for part in splits.values())
    assert train & (valid | test) == {"Yes ."}
