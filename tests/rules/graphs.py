"""Small graphs, and the files that hold them."""

import csv

import numpy as np

QUICK = {"rnn_state_size": 16, "query_embed_size": 16, "learning_rate": 0.05, "batch_size": 16}
QUICK |= {"config": "original"}


def planted(prefix="", people=120, seed=0):
    """`lives in` follows from `works at` and `hosts`, and from nothing else."""
    rng = np.random.default_rng(seed)
    firms = people // 4
    towns = rng.integers(firms // 2, size=firms)
    triples = [(f"town{town}", "hosts", f"firm{firm}") for firm, town in enumerate(towns)]
    for person, firm in enumerate(rng.integers(firms, size=people)):
        triples += [
            (f"person{person}", "works at", f"firm{firm}"),
            (f"person{person}", "lives in", f"town{towns[firm]}"),
            (f"person{person}", "visits", f"town{rng.integers(firms // 2)}"),
        ]
    return [(prefix + head, relation, prefix + tail) for head, relation, tail in triples]


def tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(tsv(rows))
    return path


def write_folder(folder, **files):
    for name, rows in files.items():
        write(folder / f"{name}.txt", rows)
    return folder


def named(dataset, triples):
    entities, relations = dataset.entities, dataset.relations
    return {(entities[head], relations[r], entities[tail]) for head, r, tail in triples}


def scored_triples(folder):
    """The run's test triples, from the lines of its predictions that ask for a head."""
    lines = csv.reader((folder / "test_predictions.txt").read_text().splitlines())
    return {(head, query, tail) for query, head, tail, *_ in lines if not query.startswith("inv_")}
