"""The columns that a dataset keeps for rewards, and corpora of prompts alone."""

import datetime

import pytest

from tests.support import read_jsonl, write_jsonl
from tfrl.text.config import CorpusOptions
from tfrl.text.dataset import Dataset
from tfrl.text.preparation import prepare_rows

WHOLE = {"valid_fraction": 0, "test_fraction": 0}


def prepared(tfrl, file, **flags):
    assert tfrl("prepare", input=file, output_dir=file.parent / "out", **WHOLE | flags).json
    return Dataset(str(file.parent / "out"), CorpusOptions()).examples("train")


def test_other_columns_keep_their_names_and_values_and_never_become_the_texts(tfrl, tmp_path):
    others = {"Topic": {"a": [1, None]}, "source": "x y", "target": "z w", "title": "Some title"}
    row = {"abstract": "A long text.", "tldr": "Short.", "article": "Not this one.", **others}
    file = write_jsonl(tmp_path / "rows.jsonl", [row])
    (example,) = prepared(tfrl, file, article_field="abstract", abstract_field="tldr")
    assert (example.article, example.abstract) == ("A long text.", "Short.")
    assert example.columns == {"tldr": "Short.", "original_article": "Not this one.", **others}
    (example,) = prepared(tfrl, file, article_field="abstract", prompts_only=True)
    assert (example.article, example.abstract, example.is_prompt) == ("A long text.", "", True)


def test_cells_that_json_lacks_are_stored_as_text_or_null(tmp_path):
    cells = {"day": datetime.date(2020, 1, 2), "x": float("nan"), "raw": b"\xff", "odd": "\ud800"}
    prepare_rows([{"article": "a b", "abstract": "c", **cells}], tmp_path, CorpusOptions())
    (row,) = read_jsonl(tmp_path / "train.jsonl")
    assert [row[name] for name in cells] == ["2020-01-02", None, None, "\ufffd"]


@pytest.mark.parametrize(
    "text",
    [
        "prompt,answer\nWhat is it called?,It has no name\n",
        "Questions\n\nsource;PROMPT\nweb;What is it called?\n",
        "id,text,keyword\n1,What is it called?,name\n",
        ",prompt\n0,What is it called?\n",
        "article\nWhat is it called?\n",
    ],
)
def test_a_table_that_clearly_has_no_summaries_is_read_as_prompts(tfrl, tmp_path, text):
    (file := tmp_path / "rows.csv").write_text(text)
    (example,) = prepared(tfrl, file)
    assert (example.article, example.is_prompt) == ("What is it called?", True)


def test_a_column_that_may_hold_summaries_is_not_passed_over(tfrl, tmp_path):
    (file := tmp_path / "rows.csv").write_text("text,blurb\nA long text to read.,Two words\n")
    outcome = tfrl("prepare", input=file, output_dir=tmp_path / "out")
    outcome.refused("--abstract_field", "--prompts_only")
    assert prepared(tfrl, file, prompts_only=True)[0].columns == {"blurb": "Two words"}


def test_a_conversation_is_its_text_and_is_kept_for_rewards(tfrl, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello?"}]
    row = {"prompt": chat, "completion": [{"role": "assistant", "content": "Hi."}]}
    (example,) = prepared(tfrl, write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert (example.article, example.abstract) == ("Be brief.\n\nHello?", "Hi.")
    assert example.columns == row
