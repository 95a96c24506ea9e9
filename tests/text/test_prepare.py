"""`tfrl prepare` on single files, good and bad, and the dataset that it writes."""

import csv
import gzip
import io
import json

import pytest

from tests.support import read_jsonl, record, toy_pairs, write_jsonl
from tfrl.text.config import CorpusOptions
from tfrl.text.dataset import Dataset
from tfrl.text.docstrings import pairs_of_file
from tfrl.text.sources import find_sources, read_pairs

PAIRS = [
    ("Le café est fermé, dit-on; voilà.", "Café fermé"),
    ('She said "no" twice.\nThen she left.', "=1+1"),
    ("The third article, with a comma.", "007"),
]
NO_HOLDOUT = {"valid_fraction": 0, "test_fraction": 0}


def csv_text(header=("article", "abstract"), rows=PAIRS, above=(), **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([*above, header, *rows])
    return output.getvalue()


def lines(article="article", abstract="abstract"):
    return "".join(
        json.dumps({article: a, abstract: b}, ensure_ascii=False) + "\n" for a, b in PAIRS
    )


def stored(folder, split="train"):
    return [(row["article"], row["abstract"]) for row in read_jsonl(folder / f"{split}.jsonl")]


FILES = {
    "plain.jsonl": lines().encode(),
    "zipped.jsonl.gz": gzip.compress(lines().encode()),
    "windows.jsonl": ("\n" + lines("Source", "TARGET")).replace("\n", "\r\n").encode("utf-8-sig"),
    "plain.csv": csv_text().encode(),
    "UPPER.CSV": csv_text((" Text", "Summary ")).encode("utf-8-sig"),
    "wide.csv": csv_text().encode("utf-16"),
    "semicolons.csv": csv_text(delimiter=";").encode(),
    "mac.csv": csv_text(lineterminator="\n").replace("\n", "\r").replace(".\r", ".\n").encode(),
    "doubled_cr.csv": csv_text().replace("\r", "\r\r").encode(),
    "pandas.tsv": csv_text(delimiter="\t", lineterminator="\n").encode(),
    "all_quoted.tsv": csv_text(delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16"),
    "tabs.tsv": csv_text(delimiter="\t").encode(),
    "titled.csv": csv_text(above=[("Export", "May"), ()], rows=[("", ""), *PAIRS, ()]).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_same_pairs(tfrl, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    result = tfrl("prepare", input=tmp_path / name, output_dir=tmp_path / "out", **NO_HOLDOUT).json
    assert (result["examples"], result["skipped"], stored(tmp_path / "out")) == (3, 0, PAIRS)


def test_empty_examples_are_skipped_and_counted(tfrl, tmp_path):
    empty = [("", "a"), ("b", None), (" \u200b\n", "c")]
    rows = [{"article": a, "abstract": b} for a, b in [*empty, *PAIRS, PAIRS[0]]]
    corpus = write_jsonl(tmp_path / "in.jsonl", rows)
    outcome = tfrl("prepare", input=corpus, output_dir=tmp_path / "out")
    assert (outcome.json["examples"], outcome.json["skipped"]) == (4, 3)
    assert "2 with no article, 1 with no reference summary" in outcome.err


BAD = {
    "missing.jsonl": (None, "no such file"),
    "empty.jsonl": (b"", "empty"),
    "empty.bin": (b"", "empty"),
    "cut.jsonl": (lines().encode() + b'{"article": "x', "line 4: not JSON"),
    "list.jsonl": (b"[1, 2]", "line 1: not an object"),
    "lacking.jsonl": (lines().encode() + b'{"article": "x"}', "line 4: no 'abstract'"),
    "first.jsonl": (
        b'{"source": "x", "abstract": "y"}\n' + lines().encode(),
        "line 1: no 'article'",
    ),
    "nested.jsonl": (b'{"article": "x", "abstract": [{}]}', "line 1: 'abstract' holds a dict"),
    "cut.jsonl.gz": (gzip.compress(lines().encode())[:-12], "not a whole gzip file"),
    "ragged.csv": (csv_text(rows=[*PAIRS, ("a", "b", "c")]).encode(), "line 6: 3 cells"),
    "unclosed.csv": (csv_text().encode() + b'"open,x\r\na,b\r\n', "line 6: broken quoting"),
    "unnamed.csv": (csv_text(("q", "a")).encode(), "--article_field and --abstract_field"),
    "either.csv": (b"text,title,summary\na,b,c\n", "'title': 'b'"),
    "twice.csv": (b"article,abstract,Abstract\na,b,c\n", "several columns"),
    "binary.csv": (b"\x81\x8d\x8f\x90\x9d" * 51, "--encoding"),
    "cut.bin": (record("a", "b") + record("c", "d")[:-2], "record 2: cut short"),
    "notes.docx": (b"x", "unknown format"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_place_and_cause(tfrl, tmp_path, name):
    content, cause = BAD[name]
    if content is not None:
        (tmp_path / name).write_bytes(content)
    tfrl("prepare", input=tmp_path / name, output_dir=tmp_path / "out").refused(name, cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_long_first_articles_punctuation_is_not_the_separator(tmp_path, delimiter):
    rows = [('We came; we saw "it", twice.\nYear\tSum\n' * 2000 + "End", "Long"), *PAIRS]
    (path := tmp_path / "a.csv").write_text(csv_text(rows=rows, delimiter=delimiter))
    read = list(read_pairs(find_sources(str(path)), CorpusOptions()))
    assert [(example.article, example.abstract) for example in read] == rows


def test_a_nul_in_a_table_is_only_a_blank(tfrl, tmp_path):
    (corpus := tmp_path / "in.csv").write_text(csv_text(rows=[*PAIRS, ("\0", "x")]))
    result = tfrl("prepare", input=corpus, output_dir=tmp_path / "out").json
    assert (result["examples"], result["skipped"]) == (3, 1)


def test_flags_name_the_columns_and_the_encoding(tfrl, tmp_path):
    (corpus := tmp_path / "in.csv").write_text(
        csv_text(("q", "a"), [("Привет всем", "Да")]), "koi8-r"
    )
    flags = {"article_field": "Q", "abstract_field": "a", "encoding": "koi8-r"}
    assert tfrl("prepare", input=corpus, output_dir=tmp_path / "out", **flags).status == 0
    assert stored(tmp_path / "out") == [("Привет всем", "Да")]


def test_duplicates_and_groups_stay_in_one_split(tfrl, tmp_path):
    rows = [row | {"author": number // 4} for number, row in enumerate(toy_pairs(200))]
    rows += [row | {"article": row["article"].upper(), "author": None} for row in rows[::5]]
    corpus = write_jsonl(tmp_path / "in.jsonl", rows)
    flags = {"input": corpus, "group_field": "author", "valid_fraction": 0.2, "test_fraction": 0.1}
    sizes = tfrl("prepare", output_dir=tmp_path / "a", **flags).json["splits"]
    assert sum(sizes.values()) == 240
    assert sizes["train"] > sizes["valid"] + sizes["test"]
    authors = [
        {int(row["id"].split("-")[1]) // 4 for row in read_jsonl(tmp_path / "a" / f"{split}.jsonl")}
        for split in sizes
    ]
    assert sum(map(len, authors)) == 50
    for folder, seed in (("b", 0), ("c", 1)):
        tfrl("prepare", output_dir=tmp_path / folder, seed=seed, **flags)
    first, again, other = (stored(tmp_path / folder, "test") for folder in "abc")
    assert first == again != other


def test_existing_splits_are_kept_and_a_missing_one_is_held_out(tfrl, tmp_path):
    rows = list(toy_pairs(50))
    write_jsonl(tmp_path / "in" / "latest.train.jsonl", rows[:40])
    write_jsonl(tmp_path / "in" / "latest.dev.jsonl", rows[40:])
    result = tfrl("prepare", input=tmp_path / "in", output_dir=tmp_path / "out").json
    assert result["splits"]["train"] + result["splits"]["test"] == 40
    assert 1 <= result["splits"]["test"] <= 6
    assert read_jsonl(tmp_path / "out" / "valid.jsonl") == rows[40:]


def test_the_users_own_files_are_never_overwritten(tfrl, tmp_path):
    corpus = write_jsonl(tmp_path / "train.jsonl", toy_pairs(9))
    tfrl("prepare", input=corpus, output_dir=tmp_path).refused("would be overwritten")
    assert len(read_jsonl(corpus)) == 9


def test_bin_files_give_a_sentence_per_line_and_stay_tokenized(tmp_path):
    (tmp_path / "train_000.bin").write_bytes(record("it 's u.s.", "<s> a . </s> <s> b . </s>"))
    (tmp_path / "train_001.bin").write_bytes(b"")
    dataset = Dataset(str(tmp_path / "train_*"), CorpusOptions())
    assert [example.abstract for example in dataset.examples("train")] == ["a .\nb ."]
    assert dataset.training_tokens.pieces == ["", "it", "'s", "u.s.", "a", ".", "b"]


def test_an_edited_dataset_is_tokenized_again(tfrl, tmp_path):
    corpus = write_jsonl(tmp_path / "in.jsonl", toy_pairs(9))
    tfrl("prepare", input=corpus, output_dir=tmp_path / "out", **NO_HOLDOUT)
    assert len(Dataset(str(tmp_path / "out"), CorpusOptions()).training_tokens) == 9
    write_jsonl(tmp_path / "out" / "train.jsonl", toy_pairs(4))
    assert len(Dataset(str(tmp_path / "out"), CorpusOptions()).training_tokens) == 4


def test_docstrings_are_parsed_and_never_run(tmp_path):
    (path := tmp_path / "module.py").write_text(
        'raise SystemExit\nclass HTTPReader:\n    """Too short.\n\n    a b c d e f g h"""\n'
        '    def readAll_rows(self):\n        """Read all the rows.\n\n        a b c d\n'
        '        e f g h"""\n'
    )
    assert pairs_of_file(path) == [
        ("readAll_rows", "read all rows: a b c d e f g h", "Read all the rows.")
    ]
