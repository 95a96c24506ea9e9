import csv
import gzip
import io
import itertools
import logging
import random
import re
import shutil
import types

import numpy as np
import openpyxl
import pytest

from tests.rules.graphs import named, planted, tsv, write, write_folder
from tfrl.errors import InputError
from tfrl.rules.config import DataConfig, RuleConfig
from tfrl.rules.dataset import build, choose_domains, load, read
from tfrl.rules.run import load_dataset
from tfrl.rules.train import LinkPrediction

ROWS = [
    *planted(people=12),
    ("007", "inv_visits", "7"),
    ("Zürich, CH", "hosts", '"Weird Al" Y.'),
    ("東京", "hosts", "NA"),
]
HEADER = ("head", "relation", "tail")


def table(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def loaded(path, **flags):
    return load(DataConfig.from_flat({"datadir": str(path), **flags}))


def task(path, **flags):
    return LinkPrediction(loaded(path, **flags), RuleConfig.from_flat(flags))


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", table(ROWS), {}),
        ("a.csv", table([HEADER, *ROWS], ";").encode("utf-8-sig"), {}),
        ("a.TXT", table([("Subject", "PREDICATE", "Object"), *ROWS], "\t").encode("utf-16"), {}),
        ("a.csv", table([["My graph", "", ""], [], HEADER, *ROWS[:5], [""] * 3, *ROWS[5:]]), {}),
        ("a.tsv", tsv([HEADER, *ROWS[:5], HEADER, *ROWS]).replace("\n", " \r\n"), {}),
        ("a.tsv", tsv([("wer", "was", "wen"), *ROWS[::-1]]), {}),
        ("a.tsv", tsv(ROWS).replace("ü", "u\N{COMBINING DIAERESIS}"), {}),
        ("a.tsv.gz", gzip.compress(tsv(ROWS).encode()), {}),
        ("a.csv", table(("weight", t, h, r) for h, r, t in [HEADER, *ROWS]), {}),
        ("a.tsv", tsv((h, t, r) for h, r, t in ROWS), {"relation_field": "3"}),
        (
            "a.csv",
            table(("id", *row) for row in [("x", "y", "z"), *ROWS]),
            {"head_field": "X", "relation_field": "y", "tail_field": "4"},
        ),
        ("a.csv", table([(":START_ID", ":END_ID", ":TYPE"), *((h, t, r) for h, r, t in ROWS)]), {}),
        (
            "a.csv",
            table([("source_id", "target_id", "edge_type"), *((h, t, r) for h, r, t in ROWS)]),
            {},
        ),
        ("a.tsv", tsv(ROWS).replace("\n", " .\n"), {}),
        ("a.tsv", tsv([HEADER, *((*row, ".") for row in ROWS)]), {}),
        ("a.xlsx", workbook([["My graph"], HEADER, *ROWS]), {}),
    ],
    ids=range(16),
)
def test_a_table_as_people_save_it_gives_the_clean_files_splits(tmp_path, name, content, flags):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    dataset = loaded(tmp_path / name, **flags)
    assert named(dataset, dataset.answers) == set(ROWS)
    assert dataset.fingerprint() == loaded(write(tmp_path / "clean.tsv", ROWS)).fingerprint()


def test_n_triples_keep_literals_apart(tmp_path):
    lines = [f"<u:{h}> <u:{r.replace(' ', '_')}> <u:{t}> ." for h, r, t in planted(people=12)]
    lines += ["# metadata", *(f"_:b <u:r> {o} ." for o in (r'"a\u00e9 \"b\""', '"7"@en', '"7"'))]
    (tmp_path / "a.nt").write_text("\n".join(lines))
    entities = loaded(tmp_path / "a.nt").entities
    assert {"u:person3", "_:b", 'aé "b"', '"7"@en', "7"} <= set(entities)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.tsv", "", "no triples"),
        ("a.tsv", "a\tr\tb\nc\tr\n", "line 2: no tail"),
        ("a.tsv", "a\tr\tb\n\tr\tb\n", "line 2: no head"),
        ("a.csv", "a,r,b\nc,r,d\nc,r,d, e\n", "line 3: 4 columns"),
        ("a.csv", "a,r,b,1\nc,r,d,2\n", "Give --head_field"),
        ("a.csv", "a,b\nc,d\n", "needs a head, a relation and a tail"),
        ("a.tsv", "a\tr\tb\n", "too few triples"),
        ("a.nt", "<u:a> <u:r> <u:b> .\n<u:a> <u:r> .\n", "line 2: not N-Triples"),
        ("a.ttl", "<u:a> <u:r> <u:b> ;\n  <u:r> .\n", "line 2: not Turtle"),
        ("a.ttl", "<u:a> <u:r>\n" + "<<( <u:a> <u:r> # )>>\n" * 200, "line 102: nested too deeply"),
        ("a.owl", "<rdf:RDF/>", "Save it as TSV"),
        ("a.zip", "a\tr\tb\n", "not a readable archive"),
    ],
)
def test_a_broken_file_is_refused_with_its_place(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        loaded(tmp_path / name)


@pytest.mark.parametrize("kind", ["zip", "gztar", None])
def test_given_splits_are_kept_in_a_folder_or_an_archive(tmp_path, kind):
    path = write_folder(tmp_path / "graph", Train=ROWS[8:], dev=ROWS[:4], test=ROWS[4:8])
    dataset = loaded(shutil.make_archive(tmp_path / "a", kind, tmp_path, "graph") if kind else path)
    assert named(dataset, dataset.splits["valid"]) == set(ROWS[:4])
    assert named(dataset, dataset.splits["test"]) == set(ROWS[4:8])
    assert named(dataset, dataset.edges) == set(ROWS[8:])


@pytest.mark.parametrize("relations", ["", "lives in, visits"])
def test_made_splits_lose_nothing_and_leak_nothing(tmp_path, relations):
    dataset = loaded(write(tmp_path / "a.tsv", planted()), relations=relations)
    train, valid, test = (named(dataset, triples) for triples in dataset.splits.values())
    edges = named(dataset, dataset.edges)
    assert sorted([*edges, *valid, *test]) == sorted(planted())
    assert train < edges
    asked = 240 if relations else 390
    assert (len(valid), len(test)) == pytest.approx((asked / 10, asked / 10), rel=0.3)
    assert len(train) == pytest.approx((asked - len(valid) - len(test)) / 4, abs=1)
    assert len({relation for _, relation, _ in train | valid | test}) == (2 if relations else 4)


def test_the_originals_layouts_give_its_ids_and_graphs(tmp_path):
    splits = {"train": ROWS[:20], "test": ROWS[20:25], "relations": [["visits"], ["unused"]]}
    folder = write_folder(tmp_path / "one", facts=ROWS[25:], **splits)
    dataset = loaded(folder)
    assert dataset.relations[:2] == ["visits", "unused"]
    assert len(dataset.splits["valid"]) == 2
    assert named(dataset, dataset.edges) == set(ROWS[25:]) | named(dataset, dataset.splits["train"])
    assert named(dataset, loaded(folder, no_extra_facts=True).edges) == set(ROWS[25:])
    two = write_folder(tmp_path / "two", train_facts=ROWS[25:30], test_facts=ROWS[30:], **splits)
    dataset = loaded(two)
    assert named(dataset, dataset.edges) == set(ROWS[25:30])
    assert named(dataset, dataset.test_edges) == set(ROWS[30:])
    assert not dataset.hides_answers


def asked(batches):
    return [
        (head, query, tail)
        for batch in batches
        for query, tail, head in zip(*(column[::2].tolist() for column in batch), strict=True)
    ]


@pytest.mark.parametrize("flags", [{"batch_size": 13}, {"step_memory": 1}], ids=str)
def test_an_epoch_asks_each_triple_once_in_a_new_order(tmp_path, flags):
    made = task(write(tmp_path / "a.tsv", planted()), num_step=4, **flags)
    first, second = asked(made.batches(1)), asked(made.batches(2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(map(tuple, made.dataset.splits["train"]))
    assert len(made.batches(1)) > 2


@pytest.mark.parametrize("percent", [0.0, 1.0])
def test_resplit_draws_from_facts_and_train_and_can_spare_linked_pairs(tmp_path, percent):
    rows = planted() + [(t, "has", h) for h, r, t in planted() if r == "works at"]
    made = task(write(tmp_path / "a.tsv", rows), resplit=True, no_link_percent=percent)
    edges, drawn = set(map(tuple, made.dataset.edges)), set(asked(made.batches(3)))
    assert len(drawn) == len(made.dataset.splits["train"])
    assert drawn < edges
    assert drawn - set(asked(made.batches(1))) and drawn - set(asked(made.batches(2)))
    pairs = {(head, tail) for head, _, tail in edges}
    assert any((tail, head) in pairs for head, _, tail in drawn) == (percent == 0)


def test_domains_take_the_listed_relations_first(tmp_path):
    folder = write_folder(tmp_path, train=planted())
    (folder / "stats").mkdir()
    (folder / "stats" / "domains.txt").write_text("lives in,hosts,works at,visits\n")
    dataset = loaded(folder)
    chosen = choose_domains(dataset, 2)[dataset.relations.ids["lives in"]]
    assert [dataset.relations[relation] for relation in chosen] == ["hosts", "works at"]
    np.testing.assert_array_equal(choose_domains(dataset, 128), [range(4)] * 4)


def test_a_hub_that_outgrows_the_memory_is_refused_until_its_edges_are_sampled(tmp_path):
    path = write(tmp_path / "a.tsv", [(f"leaf{n}", "in", "hub") for n in range(20_000)])
    with pytest.raises(InputError, match=r"'hub' has 1[56],\d{3} edges.*--max_degree"):
        task(path, step_memory=1)
    assert np.diff(task(path, step_memory=1, max_degree=100).graph.offsets).max() == 100


def test_a_graph_in_windows_1252_keeps_its_accents(tmp_path):
    rows = [(f"André {n}", "réside à", f"Zürich {n % 7}") for n in range(40)]
    (tmp_path / "a.csv").write_bytes(table([HEADER, *rows], ";").encode("cp1252"))
    dataset = loaded(tmp_path / "a.csv", encoding="cp1252")
    assert named(dataset, dataset.answers) == set(rows)


def test_neo4js_export_gives_its_edges_and_counts_its_nodes(tmp_path, caplog):
    nodes = sorted({name for head, _, tail in ROWS for name in (head, tail)})
    ids = {name: str(number) for number, name in enumerate(nodes)}
    edges = {(ids[head], relation, ids[tail]) for head, relation, tail in ROWS}
    rows = [("_id", "_labels", "type", "_start", "_end", "_type")]
    rows += [(ids[name], ":Thing", name, "", "", "") for name in nodes]
    rows += [("", "", "", head, tail, relation) for head, relation, tail in edges]
    (tmp_path / "a.csv").write_text(table(rows))
    with caplog.at_level(logging.INFO, "tfrl"):
        dataset = loaded(tmp_path / "a.csv")
    assert named(dataset, dataset.answers) == edges
    assert f"{len(nodes)} node rows" in caplog.text


def test_neo4js_id_spaces_keep_equal_ids_apart(tmp_path):
    rows = [(":START_ID(Person)", "role", ":END_ID(Film)", ":TYPE")]
    rows += [(str(n), "lead", str(n % 7), "ACTED_IN") for n in range(30)]
    (tmp_path / "a.csv").write_text(table(rows))
    entities = loaded(tmp_path / "a.csv").entities
    assert len(entities) == 37
    assert {"Person:3", "Film:3"} <= set(entities)


def test_turtle_gives_the_same_names_on_every_read(tmp_path):
    rows = [(h, r.replace(" ", "_"), t) for h, r, t in planted(people=12)]
    lines = ["@prefix : <u:> .", *(f":{h} :{r} :{t} ." for h, r, t in rows)]
    lines += [":a :r :b , [ :r _:kept ] ;", '  :s "text" .']
    (tmp_path / "a.ttl").write_text("\n".join(lines))
    dataset = loaded(tmp_path / "a.ttl")
    expected = {tuple(f"u:{name}" for name in row) for row in rows}
    expected |= {("u:a", "u:r", "u:b"), ("u:a", "u:r", "_:a#1"), ("_:a#1", "u:r", "_:kept")}
    assert named(dataset, dataset.answers) == expected | {("u:a", "u:s", "text")}


@pytest.mark.parametrize("place", [0, 7])
@pytest.mark.parametrize(
    "fact",
    [
        ("start", "antonym", "end"),
        ("end", "visits", "start"),
        ("head", "visits", "tail"),
        ("verb", "visits", "predicate"),
    ],
    ids=" ".join,
)
def test_a_fact_about_words_that_name_columns_is_no_header(tmp_path, fact, place):
    rows = [*ROWS[:place], fact, *ROWS[place:]]
    dataset = loaded(write(tmp_path / "a.tsv", rows))
    assert named(dataset, dataset.answers) == set(rows)


def as_ids(rows):
    columns = {h for h, _, _ in rows} | {t for _, _, t in rows}, {r for _, r, _ in rows}
    entity, relation = ({name: str(n) for n, name in enumerate(sorted(c))} for c in columns)
    return [(entity[h], relation[r], entity[t]) for h, r, t in rows]


GRAPHS = {
    "names": planted(),
    "ids": as_ids(planted()),
    "two kinds": [(f"user{n}", f"r{n % 2}", f"film{n % 23}") for n in range(99)],
    "more relations than entities": [(f"e{n % 7}", f"r{n % 30}", f"e{n % 6}") for n in range(200)],
}


@pytest.mark.parametrize("rows", GRAPHS.values(), ids=GRAPHS)
@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2)], ids=str)
def test_columns_in_another_order_are_refused_with_the_flags_that_read_them(tmp_path, rows, order):
    dataset = loaded(write(tmp_path / "right.tsv", rows))
    path = write(tmp_path / "a.tsv", [[row[column] for column in order] for row in rows])
    with pytest.raises(InputError, match="do not look like head, relation and tail") as refusal:
        loaded(path)
    flags = dict(re.findall(r"--(\w+)=(\d)", str(refusal.value))[:3])
    assert loaded(path, **flags).fingerprint() == dataset.fingerprint()


@pytest.mark.parametrize(
    "rows",
    [
        [("source", "target", "weight"), *((h, t, str(len(r))) for h, r, t in GRAPHS["ids"])],
        [(h, t, f"0.{len(r)}") for h, r, t in planted()],
        [(h, f"0,{len(r)}", t) for h, r, t in planted()],
        [(h, str(len(r)), t) for h, r, t in planted()],
    ],
    ids=range(4),
)
def test_weights_are_relations_only_if_a_flag_says_so(tmp_path, rows):
    path = write(tmp_path / "a.tsv", rows)
    with pytest.raises(InputError, match="numbers") as refusal:
        loaded(path)
    assert loaded(path, relation_field=str(refusal.value)[-2]).relations


def edges(third, middles=30):
    draw = random.Random(0).randrange
    return [(f"drug{draw(60)}", f"gene{draw(middles)}", third(n)) for n in range(600)]


DECIMALS = edges(lambda n: f"0.{n}")
EDGE_LISTS = {
    "weights": (DECIMALS, "3 holds numbers"),
    "scores": ([("user", "movie", "score"), *edges(lambda n: f"{n % 9 / 2:g}")], "3 holds numbers"),
    "missing": (edges(lambda n: f"0.{n}" if n % 4 else "NA"), "3 holds numbers"),
    "dates": (edges(lambda n: f"{1900 + n}-01-31"), "3 holds dates"),
    "labels": ([("source", "target", "label"), *DECIMALS], "3 holds numbers"),
    "middle": ([(h, weight, t) for h, t, weight in DECIMALS], "2 holds numbers"),
    "counts": ([(h, count, t) for h, t, count in edges(str)], "2 holds numbers"),
}


@pytest.mark.parametrize(("rows", "cause"), EDGE_LISTS.values(), ids=EDGE_LISTS)
def test_an_edge_list_is_refused_with_the_likeliest_remedy_first(tmp_path, rows, cause):
    path = write(tmp_path / "a.tsv", rows)
    with pytest.raises(InputError, match=f"column {cause}[^=]*Add a column") as refusal:
        loaded(path)
    assert loaded(path, relation_field=str(refusal.value)[-2]).relations


@pytest.mark.parametrize(
    "rows",
    [
        edges(lambda n: ("yes", "no")[n % 2], middles=10),
        edges(lambda n: ("True", "False")[n % 2], middles=40),
        edges(lambda n: ("low", "high")[n % 2], middles=10),
        edges(lambda n: f"{1900 + n}-01-31", middles=2),
        [(f"1706.{n % 50}", "cites", f"1706.{n % 47}") for n in range(200)],
    ],
    ids=range(5),
)
def test_attributes_dated_facts_and_decimal_ids_are_read(tmp_path, rows):
    dataset = loaded(write(tmp_path / "a.tsv", rows))
    assert named(dataset, dataset.answers) == set(rows)


@pytest.mark.parametrize("first", [("head", "antonym", "tail"), ("from", "antonym", "to")], ids=str)
def test_a_first_row_is_a_fact_or_is_named_as_a_header(tmp_path, caplog, first):
    assert "antonym" not in loaded(write(tmp_path / "a.tsv", [first, *ROWS])).relations
    assert "'antonym'" in caplog.text and "--header=no" in caplog.text
    assert "antonym" in loaded(tmp_path / "a.tsv", header="no").relations
    rows = [first, *ROWS, ("person1", "visits", first[0])]
    assert "antonym" in loaded(write(tmp_path / "a.tsv", rows)).relations


@pytest.mark.parametrize(
    "names",
    [
        {"train": "train", "valid": "eval"},
        {"train": "train", "valid": "dev", "test": "eval"},
        {"train": "train", "test": "holdout"},
        {"train": "train", "test": "kg_test"},
        {"train": "train", "test": "test/a"},
        {"train": "train_data/a", "test": "test_data/a"},
        {"train": "partial-train/a", "test": "test/a"},
        {"train": "train/train", "test": "test/test"},
    ],
    ids=lambda names: " ".join(names.values()),
)
def test_a_split_is_known_by_the_names_that_prepare_knows(tmp_path, names):
    rows = {"train": ROWS[8:], "valid": ROWS[:4], "test": ROWS[4:8]}
    files = {name: rows[split] for split, name in names.items()}
    dataset = loaded(write_folder(tmp_path, **files, all=ROWS, test_negatives=ROWS[:1]))
    for split in names.keys() - {"train"}:
        assert named(dataset, dataset.splits[split]) == set(rows[split])


@pytest.mark.parametrize(
    "others",
    [["test", "holdout"], ["test/a", "test/b"], ["valid", "test", "eval"], ["test/a/b"]],
    ids=str,
)
def test_a_folder_whose_splits_are_unclear_is_refused(tmp_path, others):
    write_folder(tmp_path, train=ROWS[4:], **dict.fromkeys(others, ROWS[:4]))
    with pytest.raises(InputError, match=others[-1][:6]):
        loaded(tmp_path)


def test_a_released_run_keeps_the_files_that_it_read(tmp_path):
    config = DataConfig.from_flat({"datadir": str(write_folder(tmp_path, train=ROWS[8:]))})
    before = build(read(config), config, shuffled=True)
    metadata = {"data": before.fingerprint(), "relations": before.relations, "words": []}
    write_folder(tmp_path, eval=ROWS[:4], test_data=ROWS[4:8])
    assert (
        load_dataset(config, types.SimpleNamespace(metadata=metadata)).fingerprint()
        == metadata["data"]
    )


def test_a_folders_files_are_read_or_named(tmp_path, caplog):
    write_folder(tmp_path, train=ROWS[8:], test_data=ROWS[:4], more=ROWS[4:8], entities=[["x"]])
    (tmp_path / "valid.xlsx").write_bytes(workbook(ROWS[4:6]))
    dataset = loaded(tmp_path)
    assert named(dataset, dataset.splits["test"]) == set(ROWS[:4])
    assert named(dataset, dataset.splits["valid"]) == set(ROWS[4:6])
    assert "Not read: entities.txt, more.txt." in caplog.text


def test_a_split_in_another_format_is_not_passed_over(tmp_path):
    (write_folder(tmp_path, train=ROWS) / "test.jsonl").write_text("{}")
    with pytest.raises(InputError, match=r"test\.jsonl: this format is not read"):
        loaded(tmp_path)


@pytest.mark.parametrize("graphs", [[], ["facts"], ["train_facts", "test_facts"]], ids=str)
def test_held_out_triples_are_dropped_from_training(tmp_path, graphs):
    files = dict.fromkeys(["train", *graphs], ROWS)
    dataset = loaded(write_folder(tmp_path, valid=ROWS[:4], test=ROWS[4:8], **files))
    assert named(dataset, dataset.splits["test"]) == set(ROWS[4:8])
    assert named(dataset, [*dataset.edges, *dataset.splits["train"]]) == set(ROWS[8:])
    assert named(dataset, [*dataset.test_edges, *dataset.given_edges]).isdisjoint(ROWS[4:8])


def test_editing_a_file_moves_no_other_triple_between_the_splits(tmp_path):
    generator = random.Random(0)

    def held_out(rows, seed):
        dataset = loaded(write(tmp_path / "a.tsv", rows), seed=seed)
        return [named(dataset, dataset.splits[split]) for split in ("valid", "test")]

    for seed in range(8):
        rows = planted(people=40, seed=seed)
        kept = generator.sample(rows, len(rows) - generator.choice([1, 10]))
        added = planted("new ", people=8)[: generator.choice([0, 20])]
        for before, after in zip(held_out(rows, seed), held_out(kept + added, seed), strict=True):
            assert before & set(kept) == after - set(added)
    assert held_out(rows, 0) != held_out(rows, 1)
    assert all(itertools.chain(*(held_out(ROWS[-8:], seed) for seed in range(8))))
