"""`prepare_rows` against `tfrl prepare` on the same rows saved as a file."""

import collections
import json

import numpy as np
import pandas as pd
import pytest

from tests.support import read_jsonl, toy_pairs, write_jsonl
from tfrl.errors import InputError
from tfrl.files.guards import locked
from tfrl.text.config import CorpusOptions
from tfrl.text.dataset import Dataset
from tfrl.text.preparation import prepare_rows
from tfrl.text.tokenized import TokenizedCorpus

PAIRS = [(row["article"], row["abstract"]) for row in toy_pairs(60)]
ROWS = [{"Body": article, "Title": summary} for article, summary in PAIRS]
SPLITS = ("train", "valid", "test")
Reversed = collections.namedtuple("Reversed", "summary article")


def contents(folder):
    """Returns every file's bytes, except for the manifest's, which holds a time."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "dataset.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def stored(folder):
    rows = [row for split in SPLITS for row in read_jsonl(folder / f"{split}.jsonl")]
    return sorted((row["article"], row["abstract"]) for row in rows)


def assert_same_as_from_a_file(tfrl, tmp_path, rows, saved, **flags):
    corpus = write_jsonl(tmp_path / "a.jsonl", saved)
    assert tfrl("prepare", input=corpus, output_dir=tmp_path / "file", **flags).status == 0
    prepare_rows(rows, tmp_path / "rows", CorpusOptions.from_flat(flags))
    expected = {
        k: x.replace(b'"a.jsonl:', b'"data:') for k, x in contents(tmp_path / "file").items()
    }
    assert contents(tmp_path / "rows") == expected
    assert all(Dataset(str(tmp_path / "rows"), CorpusOptions()).has(split) for split in SPLITS)


KINDS = {
    "dicts": lambda: ROWS,
    "generator": lambda: (collections.UserDict(row) for row in ROWS),
    "pairs": lambda: zip(*zip(*PAIRS, strict=True), strict=True),
    "lists": lambda: [list(pair) for pair in PAIRS],
    "named_tuples": lambda: [Reversed(summary, article) for article, summary in PAIRS],
    "frame": lambda: pd.DataFrame(ROWS, index=[7] * len(ROWS)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_give_the_dataset_that_their_file_gives(tfrl, tmp_path, kind):
    column = {"pairs": "abstract", "lists": "abstract", "named_tuples": "summary"}.get(
        kind, "Title"
    )
    saved = [{"Body": article, column: summary} for article, summary in PAIRS]
    assert_same_as_from_a_file(tfrl, tmp_path, KINDS[kind](), saved)


def test_flags_name_the_columns_and_arrays_are_lists(tfrl, tmp_path):
    saved = [{"0": a, "1": [b, "Another"], "id": n} for n, (a, b) in enumerate(PAIRS)]
    frame = pd.DataFrame([{0: x["0"], 1: np.array(x["1"]), "id": x["id"]} for x in saved])
    flags = {"article_field": "0", "abstract_field": "1", "abstract_lists": "alternatives"}
    assert_same_as_from_a_file(tfrl, tmp_path, frame, saved, **flags)


@pytest.mark.parametrize(
    "missing", [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT], ids=repr
)
@pytest.mark.parametrize("container", [list, pd.DataFrame])
def test_a_missing_cell_is_no_text(tmp_path, caplog, container, missing):
    rows = [{"Body": missing, "Title": "a"}, {"Body": "b", "Title": missing}, *ROWS]
    prepare_rows(container(rows), tmp_path, CorpusOptions())
    assert stored(tmp_path) == sorted(PAIRS)
    assert "1 with no article, 1 with no reference summary" in caplog.text


BAD = {
    "data: empty. Each row needs": [],
    "data: a dict, not a list of rows. Give a DataFrame": {"article": ["a"], "abstract": ["b"]},
    "data: a NoneType, not a list": None,
    "row 2: a str that is neither": [PAIRS[0], "ab"],
    "row 3: a tuple that is neither": [*PAIRS[:2], ("id", "a", "b")],
    "row 1: a tuple that is neither": list(pd.DataFrame(ROWS).iterrows()),
    "row 61: no 'title'. Add it": [*ROWS, {"Body": "a"}],
    "row 2: 'article' holds a bytes, not text": [PAIRS[0], (b"a", "b")],
    "row 2: 'abstract' holds a set, not text": [PAIRS[0], ("a", {"b"})],
    "Give --article_field and --abstract_field": pd.DataFrame(PAIRS),
    "several columns are named 'text'": pd.DataFrame(PAIRS, columns=["text", "text"]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_rows_are_refused_before_anything_is_written(tmp_path, message):
    with pytest.raises(InputError, match=message):
        prepare_rows(BAD[message], tmp_path / "out", CorpusOptions())
    assert not (tmp_path / "out").exists()


def test_bad_rows_leave_the_folder_alone_and_good_ones_replace_it(tmp_path):
    prepare_rows(ROWS, tmp_path / "a", CorpusOptions())
    before = stamps(tmp_path / "a")
    with pytest.raises(InputError, match="row 10"):
        prepare_rows([*PAIRS[:9], 7], tmp_path / "a", CorpusOptions())
    assert stamps(tmp_path / "a") == before
    for folder in "ab":
        prepare_rows(PAIRS[:30], tmp_path / folder, CorpusOptions())
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_replacement_that_fails_is_never_read_and_is_made_again(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    prepare_rows(PAIRS, tmp_path, CorpusOptions())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(TokenizedCorpus, "write", fail)
        prepare_rows(PAIRS[:30], tmp_path, CorpusOptions())
    with pytest.raises(InputError, match="half written"):
        Dataset(str(tmp_path), CorpusOptions())
    prepare_rows(PAIRS[:30], tmp_path, CorpusOptions())
    assert json.loads((tmp_path / "dataset.json").read_text())["complete"]
    tokens = TokenizedCorpus.read(tmp_path / "tokens")
    assert len(tokens) == len(read_jsonl(tmp_path / "train.jsonl")) < 30


def test_a_folder_that_is_in_use_or_holds_the_users_files_is_refused(tmp_path):
    with locked(tmp_path, "test"), pytest.raises(InputError, match="is using"):
        prepare_rows(PAIRS, tmp_path, CorpusOptions())
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    with pytest.raises(InputError, match="would be overwritten"):
        prepare_rows(PAIRS, tmp_path, CorpusOptions())
    assert read_jsonl(tmp_path / "train.jsonl") == ROWS
