"""Folders as people lay them out: no held-out row trains, and no input is lost or passed over."""

import csv
import json
from pathlib import Path

import pytest

from tests.support import read_jsonl, toy_pairs, write_jsonl
from tfrl.errors import InputError
from tfrl.text.config import CorpusOptions
from tfrl.text.dataset import Dataset
from tfrl.text.sources import article_files

ROWS = list(toy_pairs(60))
TRAIN, VALID, TEST = ROWS[:40], ROWS[40:50], ROWS[50:]
NO_HOLDOUT = {"valid_fraction": 0, "test_fraction": 0}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lay_out(files, folder="in"):
    for name, rows in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(rows, str):
            path.write_text(rows)
        elif path.suffix == ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        else:
            write_jsonl(path, rows)


def prepared(folder="out"):
    return [read_jsonl(Path(folder, f"{split}.jsonl")) for split in ("train", "valid", "test")]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


CLEAR = {
    "partial": {"partial-train/0.csv": TRAIN, "validation/0.csv": VALID, "test/0.csv": TEST},
    "suffixed": {"train_data/a.csv": TRAIN, "val_data/b.csv": VALID, "test_data/c.csv": TEST},
    "eval_validates": {"train.csv": TRAIN, "eval.csv": VALID, "test.csv": TEST},
    "eval_tests": {"train.csv": TRAIN, "dev.csv": VALID, "eval.csv": TEST},
    "unnamed_training": {"all.csv": ROWS, "valid.csv": VALID, "test.csv": TEST},
    "files_and_folders": {"train.csv": TRAIN, "valid/a.csv": VALID, "test/2024/a.csv": TEST},
    "phrases": {"train_from_web.csv": TRAIN, "val_on_call.csv": VALID, "test_from_us.csv": TEST},
    "all_mention": {"the_web_train.csv": TRAIN, "an_old_dev.csv": VALID, "from_us_test.csv": TEST},
    "two_words": {"train_without_test.csv": TRAIN, "dev.csv": VALID, "test_on_train.csv": TEST},
    "overlapping": {"train.csv": ROWS, "valid.csv": VALID, "test.csv": TEST},
    "one_version": {"3.0.0/train/0.csv": TRAIN, "3.0.0/dev/0.csv": VALID, "3.0.0/test/0.csv": TEST},
}


@pytest.mark.parametrize("name", CLEAR)
def test_each_split_gets_its_own_rows_and_its_files_are_named(tfrl, name):
    lay_out(CLEAR[name])
    outcome = tfrl("prepare", input="in", output_dir="out", **NO_HOLDOUT)
    assert prepared() == [TRAIN, VALID, TEST]
    dataset = Dataset("in", CorpusOptions())
    for split, file, rows in zip(("train", "valid", "test"), CLEAR[name], prepared(), strict=True):
        assert f"{split}: in/{file}\n" in outcome.out
        assert [example.id for example in dataset.examples(split)] == [row["id"] for row in rows]


def test_a_held_out_article_is_dropped_from_training_however_it_is_written(tfrl, caplog):
    again = [{"id": "x", "article": f" {row['article'].upper()}", "abstract": "x"} for row in TEST]
    lay_out({"train.csv": TRAIN + again[:3], "test.csv": TEST})
    result = tfrl("prepare", input="in", output_dir="out", **NO_HOLDOUT).json
    assert (result["skipped_by_cause"], prepared()[0]) == ({"a held-out article": 3}, TRAIN)
    lay_out({"test.csv": [{"article": row["article"]} for row in TEST]})  # As Kaggle gives it.
    assert len(Dataset("in", CorpusOptions()).training_tokens) == len(TRAIN)
    assert "dropped 3 training rows" in caplog.text


def test_dropping_rows_leaves_the_vocabulary_that_a_run_resumes_with():
    lay_out({"train.csv": TEST + TRAIN})
    before = Dataset("in", CorpusOptions()).vocabulary
    lay_out({"test.csv": TEST})
    dataset = Dataset("in", CorpusOptions())
    assert dataset.vocabulary == before
    tokens = dataset.training_tokens
    assert [tokens.pair(row)[0] for row in range(len(tokens))] == [x["article"] for x in TRAIN]


UNCLEAR = {
    "all.csv lies beside": {"train.csv": TRAIN, "all.csv": ROWS, "test.csv": TEST},
    "extra.json lies beside": {"train.json": TRAIN, "extra.json": TEST},
    "2.0.0 look like two versions": {f"{n}.0.0/train/0.csv": TRAIN for n in (1, 2, 3)},
    "v2 look like two versions": {"v1/news.csv": TRAIN, "v2/news.csv": ROWS},
    "en/train/0.csv look like the same": {"en/train/0.csv": TRAIN, "de/train/0.csv": TEST},
    "train.jsonl look like the same": {"train.csv": TRAIN, "train.jsonl": TRAIN},
    "validation or test data": {"train.csv": TRAIN, "val.csv": VALID, "test.csv": TEST[1:]}
    | {"eval.csv": TEST[:1]},
    "'june_test.csv' means the test": {"tickets.csv": TRAIN, "june_test.csv": TEST},
    "'test_with_answers.csv' means": {"data.csv": TRAIN, "test_with_answers.csv": TEST},
    "'rows_from_test.csv' means": {"data.csv": TRAIN, "rows_from_test.csv": TEST},
    "experts.csv lies beside": {"train_from_web.csv": TRAIN, "experts.csv": TEST},
    "'test' means the test": {"a/train.csv": TRAIN, "test/train_2.csv": TEST},
    "every training article": {"train.csv": TEST, "test.csv": TEST},
}


@pytest.mark.parametrize("cause", UNCLEAR)
def test_an_unclear_layout_is_refused(tfrl, cause):
    lay_out(UNCLEAR[cause])
    tfrl("prepare", input="in", output_dir="out").refused(cause)
    assert not Path("out").exists()
    with pytest.raises(InputError, match=cause):
        Dataset("in", CorpusOptions()).examples("train")


def test_stories_take_their_split_from_their_folders_and_not_from_their_titles():
    names = ["cnn/train/test.story", "mail/train/b.story", "cnn/test/train.story"]
    lay_out({name: f"About {name}\n@highlight\nShort" for name in names})
    dataset = Dataset("in", CorpusOptions())
    assert [example.id for example in dataset.examples("train")] == ["test", "b"]
    assert [example.id for example in dataset.examples("test")] == ["train"]


def test_held_out_files_are_not_merged_into_a_training_split(tfrl):
    lay_out({"valid.csv": VALID, "test.csv": TEST})
    tfrl("prepare", input="in", output_dir="out").refused("no training file")


def test_deleting_a_row_moves_no_other_to_another_split(tfrl):
    fractions = {"valid_fraction": 0.2, "test_fraction": 0.2}
    for folder, rows in (("before", ROWS), ("after", ROWS[1:])):
        tfrl("prepare", input=write_jsonl(Path("a.jsonl"), rows), output_dir=folder, **fractions)
    assert prepared("after") == [[x for x in rows if x != ROWS[0]] for rows in prepared("before")]


@pytest.mark.parametrize(
    ("file", "pattern", "output"),
    [
        ("a.jsonl", "in", "in"),
        ("raw/a.jsonl", "in", "in"),
        ("raw/a.jsonl", "in", "in/out"),
        ("a.jsonl", "in/*", "in/out"),
        ("a.jsonl", "in/*.jsonl", "in"),
    ],
)
def test_preparing_twice_gives_the_same_dataset(tfrl, file, pattern, output):
    lay_out({file: ROWS})
    first = tfrl("prepare", input=pattern, output_dir=output).json
    splits = prepared(output)
    assert tfrl("prepare", input=pattern, output_dir=output).json == first
    assert prepared(output) == splits


@pytest.mark.parametrize("pattern", ["out", "out/test.jsonl", "out/*.jsonl", "link.jsonl", "."])
def test_an_input_in_the_output_folder_is_never_overwritten(tfrl, pattern):
    lay_out({"a.csv": ROWS})
    assert tfrl("prepare", input="in", output_dir="out").status == 0
    write_jsonl(Path("out/test.jsonl"), toy_pairs(9, seed=1))
    if pattern == "link.jsonl":
        Path(pattern).symlink_to("out/test.jsonl")
    before = contents()
    tfrl("prepare", input=pattern, output_dir="out").refused("--output_dir")
    assert contents() == before


def test_a_corpus_named_like_the_manifest_is_never_overwritten(tfrl):
    lay_out({"dataset.json": json.dumps(ROWS)})
    tfrl("prepare", input="in/dataset.json", output_dir="in").refused("would be overwritten")
    assert json.loads(Path("in/dataset.json").read_text()) == ROWS


def test_a_prepared_dataset_can_be_prepared_into_another_folder(tfrl):
    lay_out({"a.csv": ROWS})
    tfrl("prepare", input="in", output_dir="out")
    assert tfrl("prepare", input="out", output_dir="again", seed=1).status == 0
    assert prepared("again") == prepared("out")


def test_every_file_of_a_folder_is_read_or_named(tfrl):
    others = {"notes.docx": "?", "stats.json": '{"rows": 60}', "old/a.csv": TEST}
    lay_out({"a.csv": TRAIN, "b.json": VALID, **others})
    outcome = tfrl("prepare", input="in", output_dir="out", **NO_HOLDOUT)
    assert prepared()[0] == TRAIN + VALID
    assert "from in/notes.docx, in/old, in/stats.json." in outcome.err


def test_other_tables_and_runs_beside_the_splits_are_named_and_not_read(tfrl):
    run = {"runs/a/settings.json": '{\n "format": "tfrl run"}', "runs/a/eval/metrics.jsonl": "{}"}
    lay_out({"data/train.csv": TRAIN, "data/sample_submission.csv": "id,score\n1,0\n", **run})
    outcome = tfrl("prepare", input="in", output_dir="out", **NO_HOLDOUT)
    assert prepared() == [TRAIN, [], []]
    assert "from in/data/sample_submission.csv, in/runs." in outcome.err


def test_a_linked_folder_is_read_and_a_broken_link_refused(tfrl):
    lay_out({"in/train/a.csv": TRAIN, "elsewhere/a.csv": TEST}, ".")
    Path("in/test").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../in")
    tfrl("prepare", input="in", output_dir="out", **NO_HOLDOUT)
    assert prepared() == [TRAIN, [], TEST]
    Path("in/train/b.csv").symlink_to("gone")
    tfrl("prepare", input="in", output_dir="out").refused("b.csv: No such file")


def test_a_folder_to_summarize_names_the_summaries_that_it_leaves_out(caplog):
    lay_out({"a.src": "An article.", "a.tgt": "A summary."})
    assert article_files(Path("in")) == [Path("in/a.src")]
    assert "in/a.tgt" in caplog.text
