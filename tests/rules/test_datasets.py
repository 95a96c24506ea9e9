import csv
import gzip
import io
import shutil

import numpy as np
import pytest

from tests.rules.graphs import named, planted, tsv, write, write_folder
from tfrl.errors import InputError
from tfrl.rules.config import DataConfig, RunConfig
from tfrl.rules.data.dataset import load
from tfrl.rules.learning.domains import choose_domains
from tfrl.rules.learning.task import Task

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


def loaded(path, **flags):
    return load(DataConfig.from_flat({"datadir": str(path), **flags}))


def task(path, **flags):
    return Task(loaded(path, **flags), RunConfig.from_flat(flags))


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
    ],
    ids=range(11),
)
def test_a_table_as_people_save_it_gives_the_clean_files_splits(tmp_path, name, content, flags):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    dataset = loaded(tmp_path / name, **flags)
    assert named(dataset, dataset.answers) == set(ROWS)
    assert dataset.fingerprint() == loaded(write(tmp_path / "clean.tsv", ROWS)).fingerprint()


def test_n_triples_keep_literals_apart(tmp_path):
    lines = [f"<u:{h}> <u:{r.replace(' ', '_')}> <u:{t}> ." for h, r, t in planted(people=12)]
    lines += ["# note", *(f"_:b <u:r> {o} ." for o in (r'"a\u00e9 \"b\""', '"7"@en', '"7"'))]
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
        ("a.ttl", "@prefix", "Save it as TSV"),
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
    assert (len(train), len(valid), len(test)) == (asked / 5, asked / 10, asked / 10)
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
    assert not dataset.hides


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
    with pytest.raises(InputError, match=r"'hub' has 16,000 edges.*--max_degree"):
        task(path, step_memory=1)
    assert np.diff(task(path, step_memory=1, max_degree=100).graph.offsets).max() == 100


def test_a_graph_in_windows_1252_keeps_its_accents(tmp_path):
    rows = [(f"André {n}", "réside à", f"Zürich {n % 7}") for n in range(40)]
    (tmp_path / "a.csv").write_bytes(table([HEADER, *rows], ";").encode("cp1252"))
    dataset = loaded(tmp_path / "a.csv", encoding="cp1252")
    assert named(dataset, dataset.answers) == set(rows)
