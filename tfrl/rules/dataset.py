"""A graph with its names and splits, from any of the layouts that users bring.

For `type_check`: which relations each relation's rules may use.
"""

import csv
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfrl.errors import InputError
from tfrl.rules import graph
from tfrl.rules.config import DataConfig
from tfrl.rules.graph import Graph, Ints, Names, Questions, clean
from tfrl.rules.readers import SPLITS, Source, Triples, read_source
from tfrl.rules.scores import indicator
from tfrl.text.splits import split_by_hash

_log = logging.getLogger(__name__)

_TRAIN_SHARE = 0.25  # Of a plain training set; the rest are facts.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """In language mode, a split's triples are (answer, question, start entity)."""

    entities: Names
    relations: Names
    topics: Names  # What the splits' middle column names: the relations, or the questions.
    vocabulary: Names | None  # In language mode.
    splits: dict[str, Ints]
    edges: Ints  # What paths may use in training and validation.
    test_edges: Ints
    given_edges: Ints  # The graph as it came, before anything was held out here.
    answers: Ints  # Every triple about the topics that is known to hold.
    hides: bool  # Whether a batch's triples must be taken out of `edges`.
    domain_lists: dict[int, list[int]]
    shuffled: bool  # Whether it is split as by tfrl 0.1.

    @property
    def query_count(self) -> int:
        return len(self.topics) * (1 if self.vocabulary else 2)

    def questions(self, triples: Ints) -> Questions:
        return Questions.of(triples, 0 if self.vocabulary else len(self.topics))

    def graph(self, triples: Ints, max_degree: int = 0) -> Graph:
        return Graph(triples, len(self.entities), len(self.relations), max_degree)

    @functools.cached_property
    def known(self) -> Graph:
        return Graph(self.answers, len(self.entities), len(self.topics))

    def hashes(self, triples: Ints, are_edges: bool = False) -> Ints:
        """Return `triple_hashes` of a split's triples, or of edges."""
        return triple_hashes(triples, self.entities, self.relations if are_edges else self.topics)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.entities, self.relations, self.topics]).encode())
        for triples in (*self.splits.values(), self.edges, self.test_edges):
            digest.update(triples.tobytes())
        return digest.hexdigest()


def load(config: DataConfig, relations: Sequence[str] = (), words: Sequence[str] = ()) -> Dataset:
    """Read and split a graph. `relations` and `words`, a trained model's, keep their ids."""
    return build(read(config), config, relations, words)


def read(config: DataConfig, exact_names: bool = False) -> Source:
    path = Path(config.datadir)
    source = read_source(path, config.triples, config.query_is_language, exact_names)
    _check_layout(source, config)
    return source


def build(
    source: Source,
    config: DataConfig,
    relations: Sequence[str] = (),
    words: Sequence[str] = (),
    shuffled: bool = False,
) -> Dataset:
    """Number a graph's names, and make the splits that it lacks.

    With `shuffled`, the splits are those of tfrl 0.1, which its runs must keep: it held triples out
    by a shuffle, and left held-out triples in the training files.
    """
    files = source.triples
    entities, relation_names = name(source, config.query_is_language, relations)
    topics, vocabulary = relation_names, None
    if config.query_is_language:
        topics = Names(
            "question", (), (q for s in SPLITS if s in files for q in files[s].relations)
        )
        used = (word for topic in topics for word in _words(topic))
        vocabulary = Names("word", words or source.listed("query_vocabs"), used)
    parts = {
        role: encode(triples, entities, topics if role in SPLITS else relation_names)
        for role, triples in files.items()
    }
    if not shuffled:
        if repeats := sum(len(files[role].heads) - len(part) for role, part in parts.items()):
            _log.info("%d repeated triples count once.", repeats)
        parts = _without_held_out(parts, config.query_is_language)

    fixed = config.query_is_language or "train_facts" in parts
    facts = parts.get("facts", parts.get("train_facts", graph.NONE))
    given = facts if fixed else graph.unique(facts, parts["train"])
    held, others = _hold_out(parts, entities, topics, config, shuffled)
    if not fixed:
        made = [held[split] for split in SPLITS if split == "train" or split not in parts]
        facts = graph.without(np.concatenate([facts, others]), np.concatenate(made))
    hides = not (fixed or config.no_extra_facts)
    edges = np.concatenate([facts, held["train"]]) if hides else facts
    asked = [part for role, part in parts.items() if role in SPLITS or not vocabulary]
    return Dataset(
        entities,
        relation_names,
        topics,
        vocabulary,
        held,
        edges,
        parts.get("test_facts", edges),
        parts.get("test_facts", given),
        graph.unique(*asked),
        hides,
        _domain_lists(source, relation_names),
        shuffled,
    )


def name(source: Source, is_language: bool, relations: Sequence[str] = ()) -> tuple[Names, Names]:
    """The entities and the relations."""
    files = source.triples
    ends = (column for triples in files.values() for column in (triples.heads, triples.tails))
    used = (t.relations for role, t in files.items() if not (is_language and role in SPLITS))
    return (
        Names("entity", source.listed("entities"), itertools.chain(*ends)),
        Names("relation", relations or source.listed("relations"), itertools.chain(*used)),
    )


def encode(triples: Triples, entities: Names, relations: Names) -> Ints:
    columns = zip((entities, relations, entities), triples, strict=True)
    return graph.unique(np.stack([names.encode(column) for names, column in columns], 1))


def triple_hashes(triples: Ints, entities: Names, relations: Names) -> Ints:
    """Return a number for each triple that depends on its names alone, and not on their ids."""
    heads, middles, tails = triples.T
    ends = entities.hashes(0)[heads] ^ entities.hashes(2)[tails]
    return np.asarray(ends ^ relations.hashes(1)[middles])


def query_words(questions: Sequence[str], vocabulary: Sequence[str]) -> Ints:
    """Returns the word ids of each question in words, as [questions, n] padded with -1."""
    words = Names("word", vocabulary)
    rows = [words.encode(_words(question)) for question in questions]
    return np.array(list(itertools.zip_longest(*rows, fillvalue=-1))).T


def _words(question: str) -> list[str]:
    return [word.strip() for word in question.split(",")]


def _check_layout(source: Source, config: DataConfig) -> None:
    roles = source.triples.keys()
    pair = roles & {"train_facts", "test_facts"}
    if len(pair) == 1:
        raise InputError(f"{config.datadir}: needs both train_facts and test_facts, or facts.")
    if config.query_is_language and not pair and "facts" not in roles:
        raise InputError(f"{config.datadir}: --query_is_language needs the graph as facts.txt.")
    if "query_vocabs" in source.lists and not config.query_is_language:
        raise InputError(f"{source.paths['query_vocabs']} lists words. Give --query_is_language.")


def _targets(flag: str, topics: Names) -> list[int]:
    if not flag:
        return list(range(len(topics)))
    names = [flag] if clean(flag) in topics.ids else _split(flag)
    return [topics.find(name, "--relations") for name in names]


def _split(line: str) -> list[str]:
    return [
        name for name in next(csv.reader([line.replace("\n", " ")], skipinitialspace=True)) if name
    ]


def _without_held_out(parts: dict[str, Ints], is_language: bool) -> dict[str, Ints]:
    """Take the validation and test files' triples out of the files that training reads."""
    valid, test = (parts.get(split, graph.NONE) for split in SPLITS[1:])
    held_out = dict.fromkeys(("train", "facts", "train_facts"), np.concatenate([valid, test]))
    held_out["test_facts"] = test
    kept = {
        role: graph.without(parts[role], triples)
        for role, triples in held_out.items()
        # Questions in words are no edges, so only their own file can repeat them.
        if role in parts and len(triples) and (role == "train" or not is_language)
    }
    if dropped := sum(len(parts[role]) - len(part) for role, part in kept.items()):
        _log.warning("%d training triples are also held out, and are dropped.", dropped)
    return parts | kept


def _hold_out(
    parts: dict[str, Ints], entities: Names, topics: Names, config: DataConfig, shuffled: bool
) -> tuple[dict[str, Ints], Ints]:
    """Return the three splits, and the training triples that become facts."""
    random, targets = np.random.default_rng(config.seed), _targets(config.relations, topics)
    held = {s: parts[s][np.isin(parts[s][:, 1], targets)] for s in SPLITS if s in parts}
    others = parts["train"][~np.isin(parts["train"][:, 1], targets)]
    fractions = {"test": config.test_fraction, "valid": config.valid_fraction}
    fractions = {split: share for split, share in fractions.items() if split not in held}
    if shuffled:
        left = 1.0
        for split, share in fractions.items():
            held["train"], held[split] = graph.hold_out(held["train"], share / left, random)
            left -= share
    elif fractions:
        pool = held["train"][np.lexsort(held["train"].T)]  # So that the rows' order plays no part.
        keys = [f"{entities[h]}\t{topics[r]}\t{entities[t]}" for h, r, t in pool.tolist()]
        chosen = np.array(split_by_hash(keys, fractions, config.seed), object)
        held |= {split: pool[chosen == split] for split in ("train", *fractions)}
    if not parts.keys() & {"facts", "train_facts"}:
        facts, held["train"] = graph.hold_out(held["train"], _TRAIN_SHARE, random)
        others = np.concatenate([others, facts])
    for split in SPLITS:
        if not len(held[split]):
            limit = " of the chosen --relations" if config.relations else ""
            raise InputError(
                f"{config.datadir}: too few triples{limit} for a {split} set. Add more. A triple"
                " that is held out does not count for training."
            )
    return {split: held[split] for split in SPLITS}, others


def _domain_lists(source: Source, relations: Names) -> dict[int, list[int]]:
    lists = {}
    for number, line in enumerate(source.lists.get("domains", []), 1):
        place = f"{source.paths['domains']}, line {number}"
        if ids := [relations.find(name, place) for name in _split(line)]:
            lists[ids[0]] = list(dict.fromkeys(ids[1:]))
    return lists


def choose_domains(dataset: Dataset, size: int) -> Ints:
    """[R, min(size, R)]: the listed ones, then those that share the most entities with it."""
    count = len(dataset.relations)
    heads, relations, tails = np.concatenate([dataset.edges, dataset.splits["train"]]).T
    shape = len(dataset.entities), count
    touches = indicator(np.concatenate([heads, tails]), np.tile(relations, 2), shape).sign()
    closest = np.argsort(-(touches.T @ touches).toarray(), 1, kind="stable")
    rows = (dict.fromkeys([*dataset.domain_lists.get(r, []), *closest[r]]) for r in range(count))
    return np.sort([list(row)[:size] for row in rows], 1)
