"""Every format that `prepare` reads, from small files of each kind."""

import csv
import gzip
import hashlib
import io
import json
import sys

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import tensorflow as tf

from tests.support import read_jsonl, record, write_jsonl
from tfrl.errors import InputError
from tfrl.text.columns import Required
from tfrl.text.config import CorpusOptions
from tfrl.text.sources import find_sources, read_articles, read_pairs

PAIRS = [
    ("Le café est fermé depuis hier.", "Café fermé."),
    ("今天天气很好，我们去公园。", "去公园。"),
]
ROWS = [{"article": article, "highlights": summary} for article, summary in PAIRS]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:e1de\nsize 484493\n"


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else content.encode()
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return folder


def examples(path, **options):
    return list(read_pairs(find_sources(str(path)), CorpusOptions.from_flat(options)))


def pairs(path, **options):
    return [(example.article, example.abstract) for example in examples(path, **options)]


def parquet(rows=ROWS):
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows), sink := pyarrow.BufferOutputStream()
    )
    return sink.getvalue().to_pybytes()


def workbook(**sheets):
    book = openpyxl.Workbook()  # Its first sheet stays empty.
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(output := io.BytesIO())
    return output.getvalue()


def side(index, layout="{}\n"):
    return "".join(layout.format(pair[index]) for pair in PAIRS)


def story(article, summary):
    return f"{article}\n\n@highlight\n\n{summary.removesuffix('.')}"


FOLDERS = {
    "array": {"a.json": json.dumps(ROWS, indent=1).encode("utf-16")},
    "wrapped": {"a.json.gz": json.dumps({"version": 1, "data": ROWS})},
    "lines_named_json": {"a.json": "\n".join(map(json.dumps, ROWS))},
    "excel": {"a.xlsx": workbook(data=[["Export"], [], ["Text", "Summary"], *PAIRS])},
    "with_totals": {"a.json": json.dumps([*ROWS, {"rouge": 0.3}])},
    "parquet": {"3.0.0/train-00000-of-00001.parquet": parquet(), "dataset_infos.json": "{}"},
    "parallel": {"x.source": side(0), "x.target.gz": side(1, "{}\r\n") + "\r\n", "README.txt": "?"},
    "tagged": {"a.txt.src": side(0, "<t> {} </t>\n"), "a.txt.tgt.tagged": side(1, "<s>{}</s>\n")},
    "gigaword": {"train.article.txt": side(0).encode("utf-16"), "train.title.txt": side(1)},
    "stories": {f"cnn/stories/{n}.story": story(*pair) for n, pair in enumerate(PAIRS)},
    "not_twice": {"train.bin": b"".join(record(*p) for p in PAIRS), "chunked/train_0.bin": b"?"},
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_each_format_gives_the_same_pairs(tmp_path, kind):
    assert pairs(write_files(tmp_path, FOLDERS[kind])) == PAIRS


@pytest.mark.parametrize(
    "name", ["a.tfrecord", "a.tfrecords.gz", "a-train.tfrecord-00000-of-00001"]
)
def test_tfrecord_is_read_and_its_damage_named(tmp_path, name):
    compression = "GZIP" if name.endswith(".gz") else ""
    with tf.io.TFRecordWriter(str(tmp_path / name), compression) as writer:
        for pair in PAIRS:
            writer.write(record(*pair)[8:])
    assert pairs(tmp_path) == PAIRS
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(
        InputError, match="not a whole gzip" if ".gz" in name else "record 2: damaged"
    ):
        pairs(tmp_path)


def test_one_half_finds_the_other_or_a_flag_names_it(tfrl, tmp_path):
    write_files(tmp_path, {"a.src": side(0), "a.tgt": side(1), "b.txt": side(0), "c.txt": side(1)})
    assert pairs(tmp_path / "a.src") == pairs(tmp_path / "a.*") == PAIRS
    flags = {"input": tmp_path / "b.txt", "abstract_file": tmp_path / "c.txt"}
    assert tfrl("prepare", output_dir=tmp_path / "out", **flags).json["examples"] == 2


BAD = {
    "has 2 lines and .* has 1": {"a.src": "a\nb\n", "a.tgt": "a\n"},
    "other half is missing": {"a.src": "a\n"},
    "which two belong": {"a.src": "a", "a.title": "a", "a.summary": "a"},
    "a.article.txt: a Git LFS pointer": {"a.article.txt": POINTER, "a.title.txt": POINTER},
    "parquet: a Git LFS pointer": {"a.parquet": POINTER},
    "tfrecord: a Git LFS pointer": {"a.tfrecord": POINTER},
    "not a whole Parquet file": {"a.parquet": parquet()[:-9]},
    "line 3: not JSON": {"a.json": '[\n{"a": 1},\n{"a" 2}]'},
    "item 2: not an object": {"a.json": "[{}, 2]"},
    "the same examples": {"1.0/train.parquet": parquet(), "2.0/train.parquet": parquet()},
    "broken from line 2": {"a.csv": 'id,text,summary;;\n"1,""A: hi";;\nB: no;;\n"x"",y";;\n'},
    "no corpus file": {"notes.txt": "a"},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_folder_is_refused_with_its_cause(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        pairs(write_files(tmp_path, BAD[cause]))


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.parquet": parquet()})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match="`parquet` extra"):
        pairs(tmp_path)


def test_url_lists_and_folders_give_the_splits(tfrl, tmp_path):
    names = {url: hashlib.sha1(url.encode()).hexdigest() for url in ("a", "b", "c", "unlisted")}
    files = {f"in/cnn/{name}.story": story(f"About {url}", url) for url, name in names.items()}
    lists = {"all_train.txt": "a\r\nabsent\r\n", "all_val.txt": "b", "all_test.txt": "c\n"}
    write_files(tmp_path, files | {f"lists/{name}": text for name, text in lists.items()})
    flags = {"input": tmp_path / "in", "output_dir": tmp_path / "out"}
    outcome = tfrl("prepare", url_lists=tmp_path / "lists", **flags)
    assert all(text in outcome.err for text in ("1 stories are left out", "1 URLs"))
    expected = {"id": names["b"], "article": "About b.", "abstract": "b."}
    assert read_jsonl(tmp_path / "out" / "valid.jsonl") == [expected]
    tfrl("prepare", url_lists=tmp_path / "in", **flags).refused("all_train.txt")

    write_files(
        tmp_path / "hub", {f"{split}/0000.parquet": parquet() for split in ("train", "validation")}
    )
    assert [source.split for source in find_sources(str(tmp_path / "hub"))] == ["train", "valid"]


LONG, SHORT = "A long text that goes on and on, and says many things.", "A short one."


@pytest.mark.parametrize(
    "row",
    [
        {"": 0, "Summary": SHORT, "Text": LONG},
        {"text": SHORT, "ctext": LONG},
        {"source": "Reuters", "content": LONG, "title": SHORT},
        {"review_id": "a", "review_body": LONG, "review_title": SHORT, "title_length": 3},
        {"article": LONG, "abstract": SHORT, "title": "Other", "text": LONG + LONG},
    ],
    ids=str,
)
def test_names_and_lengths_make_the_columns_plain(tmp_path, row):
    assert pairs(write_jsonl(tmp_path / "a.jsonl", [row])) == [(LONG, SHORT)]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"headlines": "Head", "text": SHORT, "ctext": LONG}, "--abstract_field"),
        ({"body": LONG, "content": LONG[2:], "title": SHORT}, "--article_field"),
        ({"text": SHORT, "summary": LONG}, "--abstract_field"),
        ({"question": SHORT, "answer": LONG}, "--article_field and --abstract_field"),
    ],
    ids=str,
)
def test_otherwise_the_columns_are_listed_with_a_sample(tmp_path, row, flags):
    with pytest.raises(InputError, match=f"Give {flags}\\.") as refusal:
        pairs(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert all(f"{name!r}: {text!r}" in str(refusal.value) for name, text in row.items())


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (
            {"article": "Vec<S> of <T>", "abstract": "<t>a</t><t>b</t>"},
            {},
            ("Vec<S> of <T>", "a\nb", ()),
        ),
        ({"source": ["A b.", "C d."], "target": ["e f", "g"]}, {}, ("A b.\nC d.", "e f", ("g",))),
        (
            {"source": "a", "target": ["e f", "g"]},
            {"abstract_lists": "sentences"},
            ("a", "e f\ng", ()),
        ),
        ({"article": ["a", "b"], "abstract": ["<S> e f </S>", "g"]}, {}, ("a b", "e f\ng", ())),
        (
            {"dialogue": LONG, "summary1": "e", "summary2": "f", "topic2": "x"},
            {},
            (LONG, "e", ("f",)),
        ),
        (
            {"article": "a<br /><BR>b <script>", "abstract": "<p>c</p>"},
            {},
            ("a\nb <script>", "c", ()),
        ),
    ],
    ids=str,
)
def test_lists_references_and_tags(tmp_path, row, options, expected):
    assert examples(write_jsonl(tmp_path / "a.jsonl", [row]), **options)[0][1:4] == expected


def test_the_statistics_describe_the_corpus(tfrl, tmp_path):
    texts = [("a b c d", "a b"), ("a b", "a b"), ("a b e", "a b"), ("a b f g h", "a b"), ("", "x")]
    corpus = write_jsonl(tmp_path / "a.jsonl", ({"article": a, "abstract": b} for a, b in texts))
    flags = {"valid_fraction": 0, "test_fraction": 0, "max_enc_steps": 3, "vocab_size": 5}
    outcome = tfrl("prepare", input=corpus, output_dir=tmp_path / "out", **flags)
    assert "Read 5 rows; skipped 1 (1 with no article)" in outcome.out
    assert (outcome.json["articles_cut"], outcome.json["abstracts_cut"]) == (0.5, 0)
    assert outcome.json["oov_rate"] == pytest.approx(14 / 22)  # All but "a".
    assert (outcome.json["lead"]["rule"], outcome.json["lead"]["rougeL"]) == ("first 2 words", 100)


@pytest.mark.parametrize(
    "text", ["3×4", "Mr Wang王 said", "€5 £3", "TNFα", '<meta charset="windows-1252"> déjà vu']
)
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, text):
    assert pairs(write_files(tmp_path, {"a.src": text, "a.tgt": text})) == [(text, text)]


@pytest.mark.parametrize(
    "line",
    [
        "café, naïve, crème brûlée".encode() + b" \xe9 x",
        "Yağmur yağıyor, şemsiye ışık".encode("cp1254"),
        "Příliš úžasný kůň pěl ódy".encode("cp1250"),
    ],
    ids=["stray_byte", "turkish", "czech"],
)
def test_text_that_is_not_utf_8_is_refused_with_its_line(tfrl, tmp_path, line):
    write_files(tmp_path, {"a.src": b"One.\r\n" + line, "a.tgt": "a\nb"})
    outcome = tfrl("prepare", input=tmp_path / "a.src", output_dir=tmp_path / "out")
    outcome.refused("a.src, line 2", "--encoding=cp1252", "UTF-8")


@pytest.mark.parametrize(
    ("saved", "named"), [("cp1252", "cp1252"), ("utf-8-sig", "utf-8-sig"), ("utf-8-sig", "utf-8")]
)
def test_a_named_encoding_is_obeyed(tmp_path, saved, named):
    write_files(tmp_path, dict.fromkeys(("a.src", "a.tgt"), "hyvää päivää".encode(saved)))
    assert pairs(tmp_path, encoding=named) == [("hyvää päivää",) * 2]


def test_a_codec_that_is_no_text_encoding_is_refused():
    with pytest.raises(InputError, match="not a known encoding"):
        CorpusOptions.from_flat({"encoding": "hex"})


def test_a_carriage_return_ends_a_line_only_in_a_file_without_line_feeds(tmp_path):
    write_files(tmp_path, {"in/a.src": "a\rb\nc\n", "in/a.tgt": "d\r\ne\rf\r\n"})
    write_files(tmp_path, {"mac/a.src": "a b\rc\r", "mac/a.tgt": "d\re f"})
    write_files(tmp_path, {"a.tsv": "article\tabstract\na\rb\td\nc\te\rf\n"})
    for name in ("in", "mac", "a.tsv"):
        assert pairs(tmp_path / name) == [("a b", "d"), ("c", "e f")]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "articles",
    [
        ['"It is broken, he wrote.', "Plain.", 'A screen of 27"'],
        ['"Broken," he wrote.', '"All quoted"', "Plain."],
        ['"Never closed', "Plain."],
        ['"It is broken.', 'It printed "" only.', "Plain.", 'A screen of 5"', "Plain."],
    ],
    ids=["paired_by_chance", "leading", "unclosed", "empty_quotes_between"],
)
def test_a_tsv_file_without_quoting_has_a_row_on_each_line(tmp_path, articles, end):
    rows = [(article, "summary") for article in articles]
    lines = ["Export", "article\tabstract", *map("\t".join, rows), ""]
    assert pairs(write_files(tmp_path, {"a.tsv": end.join(lines)})) == rows


@pytest.mark.parametrize(
    ("article", "end"),
    [
        ('Say "hi"', "\n"),
        ('"Hi"', "\n"),
        ("a\nb", "\n"),
        ("a\tb\nc\nd", "\n"),
        ('a\t"b"\nc', "\n"),  # Here and below, each line has as many tabs as the header.
        ("a\tb\nc", "\r\n"),
    ],
)
def test_a_quoted_tsv_file_is_read_as_it_was_written(tmp_path, article, end):
    rows = [(article, "summary"), ("Plain.", "summary")]
    writer = csv.writer(output := io.StringIO(), delimiter="\t", lineterminator=end)
    writer.writerows([("article", "abstract"), *rows])
    assert pairs(write_files(tmp_path, {"a.tsv": output.getvalue()})) == rows


@pytest.mark.parametrize("cell", ["Name\tValue\nfoo bar baz", "Name\tValue\nfoo\t1\nbar 2"])
def test_a_tsv_file_with_two_readings_is_refused_and_either_can_be_chosen(tmp_path, cell):
    plain = ("The pump in the cellar leaks whenever it rains.", "pump leaks")
    text = f'article\tabstract\n{plain[0]}\t{plain[1]}\n"{cell}"\tsummary\n'
    with pytest.raises(InputError, match="line 3: cannot tell"):
        pairs(write_files(tmp_path, {"a.tsv": text}))
    quoted = text.replace("article", '"article"')
    assert pairs(write_files(tmp_path, {"a.tsv": quoted})) == [plain, (cell, "summary")]
    bare = pairs(write_files(tmp_path, {"a.tsv": text.replace('"Name', ' "Name')}))
    assert (bare[1], len(bare)) == (('"Name', "Value"), 2 + cell.count("\n"))


@pytest.mark.parametrize(("header", "mark"), [("text", "; "), ("Text", "; "), ("text", ";")])
def test_punctuation_in_a_single_column_is_not_its_separator(tmp_path, header, mark):
    texts = [f"Pump {n} leaks{mark}nobody came" for n in range(9)]
    write_files(tmp_path, {"a.csv": "\n".join([header, *texts])})
    assert [x.article for x in read_articles(tmp_path / "a.csv", CorpusOptions(), None)] == texts


def test_a_title_may_stand_above_a_header_with_semicolons(tmp_path):
    write_files(tmp_path, {"a.csv": "Export, May\narticle;abstract\nOne, two.;a\nThree.;b\n"})
    assert pairs(tmp_path) == [("One, two.", "a"), ("Three.", "b")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_dotted_name_reaches_into_nested_fields(tmp_path, name):
    rows = [{"Pair": {"long": a, "more": {"short": b}}} for a, b in PAIRS] + [{"Pair": None}]
    write_files(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.parquet": parquet(rows)})
    flags = {"article_field": "pair.long", "abstract_field": "Pair.more.short"}
    assert pairs(tmp_path / name, **flags) == PAIRS
    with pytest.raises(InputError, match=r"(?s)no column is named 'pair.lung'.*'Pair.long'"):
        pairs(tmp_path / name, **flags | {"article_field": "pair.lung"})


@pytest.mark.parametrize(
    ("document", "count"),
    [
        (ROWS[0] | {"authors": [{"name": "A"}, {"name": "B"}]}, 1),
        (ROWS[0] | {"comments": [{"text": LONG, "title": SHORT}] * 2}, 1),
        ({"title": SHORT, "description": LONG, "pairs": ROWS}, 2),
    ],
    ids=["authors", "comments", "described_wrapper"],
)
def test_a_json_object_is_one_row_unless_it_wraps_the_rows(tmp_path, document, count):
    write_files(tmp_path, {"a.json": json.dumps(document, indent=1)})
    assert pairs(tmp_path) == PAIRS[:count]
    articles = read_articles(tmp_path / "a.json", CorpusOptions(), None)
    assert [example.article for example in articles] == [pair[0] for pair in PAIRS[:count]]


EMPTY_ROWS = {
    "excel.csv": "article\r\nOne.\r\n\r\nTwo.\r\n\r\n",
    "pandas.csv": 'article\nOne.\n""\nTwo.\n',
    "spaces.tsv": "Export\n\narticle\nOne.\n \nTwo.",
    "wide.csv": "n,article\n\n1,One.\n,\n\n3,Two.\n,\n,\n",
    "a.xlsx": workbook(data=[["article"], ["One."], [], ["Two."], [None]]),
}


@pytest.mark.parametrize("name", EMPTY_ROWS)
def test_an_empty_row_keeps_its_place_among_articles(tmp_path, name):
    articles = read_articles(write_files(tmp_path, EMPTY_ROWS) / name, CorpusOptions(), None)
    assert [example.article for example in articles] == ["One.", "", "Two."]


def test_a_workbook_gives_the_sheet_with_the_columns_as_excel_shows_it(tmp_path, caplog):
    rows = [["id", "article", "summary"], [7, "One._x000D_\nTwo.", 0.1 + 0.2, "A note"]]
    rows += [[8, "No summary."], [9, "An error.", "#N/A"]]
    write_files(tmp_path, {"a.xlsx": workbook(notes=[["Made in May"]], data=rows)})
    assert [example[:3] for example in examples(tmp_path)] == [("7", "One.\nTwo.", "0.3")]
    assert "'notes'" in caplog.text
    for content, cause in [
        (workbook(train=rows, test=rows), "which of the sheets 'train', 'test'"),
        (workbook(data=rows)[:-50], "not a readable Excel workbook"),
    ]:
        with pytest.raises(InputError, match=cause):
            pairs(write_files(tmp_path, {"a.xlsx": content}))


def test_objects_in_columns_that_are_named_like_ids_or_references_are_passed_over(tmp_path):
    rows = [
        row | {"_id": {"$oid": str(n)}, "annotations": [{"start": n}]} for n, row in enumerate(ROWS)
    ]
    found = examples(write_jsonl(tmp_path / "export.jsonl", rows))
    assert [(x.article, x.abstract, *x.references) for x in found] == PAIRS


def test_a_tfrecords_floats_are_kept_for_rewards(tmp_path):
    example = tf.train.Example.FromString(record(*PAIRS[0])[8:])
    example.features.feature["weights"].float_list.value.extend([0.5, 2.25])
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        writer.write(example.SerializeToString())
    [found] = read_pairs(find_sources(str(tmp_path)), CorpusOptions(), Required(other_columns=True))
    assert found.columns["weights"] == [0.5, 2.25]
