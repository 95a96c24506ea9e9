"""Numbers a graph's names, and makes the splits that its files lack."""

import csv
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tfrl.errors import InputError
from tfrl.files.reading import is_collection
from tfrl.rules.config import DataConfig, RuleConfig, TripleOptions
from tfrl.rules.graph import NO_TRIPLES, Graph, Ints, Names, Questions, normalize_name
from tfrl.rules.readers import SPLITS, GraphFiles, Triples, read_source
from tfrl.rules.scores import indicator
from tfrl.text.holdout import split_by_hash

_log = logging.getLogger(__name__)

_TRAIN_SHARE = 0.25  # This share of a plain training set is asked; the rest are facts.


@dataclasses.dataclass(frozen=True)
class GraphDataset:
    """A graph with its ids and its training, validation and test triples.

    With questions in words, a split's triples are (answer, question, start entity).
    """

    entities: Names
    relations: Names
    topics: Names  # What the splits' middle column names: the relations, or the questions.
    vocabulary: Names | None  # The words of the questions, with --query_is_language.
    splits: dict[str, Ints]
    edges: Ints  # What paths may use in training and validation.
    test_edges: Ints  # What paths may use in testing.
    given_edges: Ints  # The graph as it came, before anything was held out here.
    answers: Ints  # Every triple about the topics that is known to hold.
    hides_answers: bool  # Whether a batch's triples must be taken out of `edges`.
    domain_lists: dict[int, list[int]]  # What stats/domains.txt lists, by relation.
    shuffled: bool  # Whether it is split by a shuffle, as tfrl 0.1 did.

    @property
    def query_count(self) -> int:
        return len(self.topics) * (1 if self.vocabulary else 2)

    def questions(self, triples: Ints) -> Questions:
        """Returns the questions that triples pose: both directions, or one if they are in words."""
        return Questions.of(triples, 0 if self.vocabulary else len(self.topics))

    def graph(self, triples: Ints, max_degree: int = 0) -> Graph:
        """Indexes triples that use this dataset's ids."""
        return Graph(triples, len(self.entities), len(self.relations), max_degree)

    @functools.cached_property
    def training_graph(self) -> Callable[[int], Graph]:
        """A cached function from a `max_degree` to the graph of `edges`."""
        return functools.cache(functools.partial(self.graph, self.edges))

    @functools.cached_property
    def known(self) -> Graph:
        """Every known answer, indexed by its question, for filtering ranks."""
        return Graph(self.answers, len(self.entities), len(self.topics))

    def hashes(self, triples: Ints, are_edges: bool = False) -> Ints:
        """Returns `triple_hashes` of a split's triples, or of edges."""
        return triple_hashes(triples, self.entities, self.relations if are_edges else self.topics)

    def resplit(self, config: RuleConfig, rng: np.random.Generator) -> Ints:
        """Draws new training triples. The graph is facts and training triples, so it stays."""
        edges, triples = self.edges, self.splits["train"]
        is_reserved = rng.random(len(edges)) < config.training.no_link_percent
        if is_reserved.any():  # Only a triple whose two entities have another link can be.
            ends = np.sort(edges[:, ::2], 1)
            keys = ends[:, 0] * len(self.entities) + ends[:, 1]
            _, pairs, counts = np.unique(keys, return_inverse=True, return_counts=True)
            is_reserved &= counts[pairs] > 1
        asked = np.isin(edges[:, 1], triples[:, 1]) | (not config.data.relations)
        order = np.argsort(rng.random(asked.sum()) + is_reserved[asked])  # Reserved ones are last.
        return edges[asked][order[: len(triples)]]

    def fingerprint(self) -> str:
        """Returns a digest of the names and the splits, by which a run recognises its data."""
        digest = hashlib.sha256(json.dumps([self.entities, self.relations, self.topics]).encode())
        for triples in (*self.splits.values(), self.edges, self.test_edges):
            digest.update(triples.tobytes())
        return digest.hexdigest()


def load(
    config: DataConfig, relations: Sequence[str] = (), words: Sequence[str] = ()
) -> GraphDataset:
    """Reads and splits a graph. `relations` and `words`, a trained model's, keep their ids."""
    return build(read(config), config, relations, words)


def read(config: DataConfig, exact_names: bool = False) -> GraphFiles:
    """Reads a graph's files, and refuses a set of files that does not fit the settings."""
    path = Path(config.datadir)
    source = read_source(path, config.triples, config.query_is_language, exact_names)
    _check_layout(source, config)
    return source


def build(
    source: GraphFiles,
    config: DataConfig,
    relations: Sequence[str] = (),
    words: Sequence[str] = (),
    shuffled: bool = False,
) -> GraphDataset:
    """Numbers a graph's names, and makes the splits that it lacks.

    With `shuffled`, the splits are those of tfrl 0.1, which its runs must keep: it held triples out
    by a shuffle, and left held-out triples in the training files.
    """
    files = source.triples
    entities, relation_names = collect_names(source, config.query_is_language, relations)
    topics, vocabulary = relation_names, None
    if config.query_is_language:
        asked_in_words = (files[split].relations for split in SPLITS if split in files)
        topics = Names("question", (), itertools.chain(*asked_in_words))
        used = (word for topic in topics for word in _words(topic))
        vocabulary = Names("word", words or source.listed("query_vocabs"), used)
    parts = {
        role: encode_triples(triples, entities, topics if role in SPLITS else relation_names)
        for role, triples in files.items()
    }
    if not shuffled:
        if repeats := sum(len(files[role].heads) - len(part) for role, part in parts.items()):
            _log.info("%d repeated triples count once.", repeats)
        parts = _without_held_out(parts, config.query_is_language)

    has_fixed_graph = config.query_is_language or "train_facts" in parts
    facts = parts.get("facts", parts.get("train_facts", NO_TRIPLES))
    given = facts if has_fixed_graph else unique_triples(facts, parts["train"])
    splits, others = _make_splits(parts, entities, topics, config, shuffled)
    if not has_fixed_graph:
        new_splits = [splits[split] for split in SPLITS if split == "train" or split not in parts]
        facts = remove_triples(np.concatenate([facts, others]), np.concatenate(new_splits))
    hides_answers = not (has_fixed_graph or config.no_extra_facts)
    edges = np.concatenate([facts, splits["train"]]) if hides_answers else facts
    asked = [part for role, part in parts.items() if role in SPLITS or not vocabulary]
    return GraphDataset(
        entities,
        relation_names,
        topics,
        vocabulary,
        splits,
        edges,
        parts.get("test_facts", edges),
        parts.get("test_facts", given),
        unique_triples(*asked),
        hides_answers,
        _domain_lists(source, relation_names),
        shuffled,
    )


def collect_names(
    source: GraphFiles, is_language: bool, relations: Sequence[str] = ()
) -> tuple[Names, Names]:
    """Returns the entities and the relations of all the files. `relations` keep their ids."""
    files = source.triples
    ends = (column for triples in files.values() for column in (triples.heads, triples.tails))
    used = (t.relations for role, t in files.items() if not (is_language and role in SPLITS))
    return (
        Names("entity", source.listed("entities"), itertools.chain(*ends)),
        Names("relation", relations or source.listed("relations"), itertools.chain(*used)),
    )


def encode_triples(triples: Triples, entities: Names, relations: Names) -> Ints:
    """Returns the distinct triples of a file as ids, [n, 3]."""
    columns = zip((entities, relations, entities), triples, strict=True)
    return unique_triples(np.stack([names.encode(column) for names, column in columns], 1))


def read_negatives(path: Path, data: GraphDataset, options: TripleOptions) -> Ints:
    """Reads false triples, and leaves out those that the model could not be asked about."""
    if is_collection(path):
        raise InputError(f"{path}: false triples must be one file, not a folder or an archive.")
    options = dataclasses.replace(options, header="auto")  # It need not be as the graph's.
    rows = list(zip(*read_source(path, options).triples["train"], strict=True))
    entities = data.entities.ids
    learnt = {data.topics[topic]: topic for topic in np.unique(data.splits["train"][:, 1])}
    usable = [
        (entities[head], learnt[relation], entities[tail])
        for head, relation, tail in rows
        if head in entities and relation in learnt and tail in entities
    ]
    triples = np.array(usable, np.int64).reshape(-1, 3)
    triples = triples[~data.known.contains(Questions.of(triples))]
    cause = "are stated as true, or name an unknown entity or a relation that is not learned"
    if not len(triples):
        raise InputError(f"{path}: all its triples {cause}. Give a file of false triples.")
    if len(triples) < len(rows):
        _log.warning("%s: %d triples %s, and are left out.", path, len(rows) - len(triples), cause)
    return unique_triples(triples)


def triple_hashes(triples: Ints, entities: Names, relations: Names) -> Ints:
    """Returns a number for each triple that depends on its names alone, and not on their ids."""
    heads, middles, tails = triples.T
    ends = entities.hashes(0)[heads] ^ entities.hashes(2)[tails]
    return np.asarray(ends ^ relations.hashes(1)[middles])


def query_words(questions: Sequence[str], vocabulary: Sequence[str]) -> Ints:
    """Returns the word ids of each question in words, as [questions, n] padded with -1."""
    words = Names("word", vocabulary)
    rows = [words.encode(_words(question)) for question in questions]
    return np.array(list(itertools.zip_longest(*rows, fillvalue=-1))).T


def _triple_keys(triples: Ints) -> Ints:
    """Returns a key for each triple that orders by tail, relation and head. One key sorts fast."""
    heads, relations, tails = triples.T
    pairs = tails * (relations.max(initial=0) + 1) + relations
    ranks = np.unique(pairs, return_inverse=True)[1]  # So that the product cannot overflow.
    return np.asarray(ranks * (heads.max(initial=0) + 1) + heads)


def unique_triples(*parts: Ints) -> Ints:
    """Joins sets of triples, and keeps the first occurrence of each."""
    triples = np.concatenate(parts)
    keys = _triple_keys(triples)
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    firsts: Ints = np.minimum.reduceat(order, starts)
    return triples[np.sort(firsts)]


def remove_triples(triples: Ints, others: Ints) -> Ints:
    """Returns the distinct `triples` that are not among `others`."""
    others = unique_triples(others)
    return unique_triples(others, triples)[len(others) :]


def _hold_out(triples: Ints, fraction: float, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Returns the rest, and a random fraction of each relation, whatever the rows' order is."""
    triples = rng.permutation(triples[np.argsort(_triple_keys(triples))])
    triples = triples[np.argsort(triples[:, 1], kind="stable")]
    is_held_out = np.diff(np.floor(np.arange(len(triples) + 1) * fraction + 0.5)) > 0
    return triples[~is_held_out], triples[is_held_out]


def _words(question: str) -> list[str]:
    return [word.strip() for word in question.split(",")]


def _check_layout(source: GraphFiles, config: DataConfig) -> None:
    roles = source.triples.keys()
    pair = roles & {"train_facts", "test_facts"}
    if len(pair) == 1:
        raise InputError(f"{config.datadir}: needs both train_facts and test_facts, or facts.")
    if config.query_is_language and not pair and "facts" not in roles:
        raise InputError(f"{config.datadir}: --query_is_language needs the graph as facts.txt.")
    if "query_vocabs" in source.lists and not config.query_is_language:
        raise InputError(f"{source.paths['query_vocabs']} lists words. Give --query_is_language.")


def _target_topics(flag: str, topics: Names) -> list[int]:
    """Returns the ids that --relations names, or all of them if it is empty."""
    if not flag:
        return list(range(len(topics)))
    names = [flag] if normalize_name(flag) in topics.ids else _comma_separated(flag)
    return [topics.find(name, "--relations") for name in names]


def _comma_separated(line: str) -> list[str]:
    cells = next(csv.reader([line.replace("\n", " ")], skipinitialspace=True))
    return [name for name in cells if name]


def _without_held_out(parts: dict[str, Ints], is_language: bool) -> dict[str, Ints]:
    """Takes the validation and test files' triples out of the files that training reads."""
    valid, test = (parts.get(split, NO_TRIPLES) for split in SPLITS[1:])
    held_out = dict.fromkeys(("train", "facts", "train_facts"), np.concatenate([valid, test]))
    held_out["test_facts"] = test
    kept = {
        role: remove_triples(parts[role], triples)
        for role, triples in held_out.items()
        # Questions in words are no edges, so only their own file can repeat them.
        if role in parts and len(triples) and (role == "train" or not is_language)
    }
    if dropped := sum(len(parts[role]) - len(part) for role, part in kept.items()):
        _log.warning("%d training triples are also held out, and are dropped.", dropped)
    return parts | kept


def _make_splits(
    parts: dict[str, Ints], entities: Names, topics: Names, config: DataConfig, shuffled: bool
) -> tuple[dict[str, Ints], Ints]:
    """Returns the three splits, and the training triples that become facts."""
    rng, targets = np.random.default_rng(config.seed), _target_topics(config.relations, topics)
    splits = {s: parts[s][np.isin(parts[s][:, 1], targets)] for s in SPLITS if s in parts}
    others = parts["train"][~np.isin(parts["train"][:, 1], targets)]
    fractions = {"test": config.test_fraction, "valid": config.valid_fraction}
    fractions = {split: fraction for split, fraction in fractions.items() if split not in splits}
    if shuffled:
        remaining = 1.0
        for split, fraction in fractions.items():
            splits["train"], splits[split] = _hold_out(splits["train"], fraction / remaining, rng)
            remaining -= fraction
    elif fractions:
        # Sorted, so that the order of the rows plays no part.
        pool = splits["train"][np.lexsort(splits["train"].T)]
        keys = [f"{entities[h]}\t{topics[r]}\t{entities[t]}" for h, r, t in pool.tolist()]
        chosen = np.array(split_by_hash(keys, fractions, config.seed), object)
        splits |= {split: pool[chosen == split] for split in ("train", *fractions)}
    if not parts.keys() & {"facts", "train_facts"}:
        facts, splits["train"] = _hold_out(splits["train"], _TRAIN_SHARE, rng)
        others = np.concatenate([others, facts])
    for split in SPLITS:
        if not len(splits[split]):
            limit = " of the chosen --relations" if config.relations else ""
            raise InputError(
                f"{config.datadir}: too few triples{limit} for a {split} set. Add more. A triple"
                " that is held out does not count for training."
            )
    return {split: splits[split] for split in SPLITS}, others


def _domain_lists(source: GraphFiles, relations: Names) -> dict[int, list[int]]:
    lists = {}
    for number, line in enumerate(source.lists.get("domains", []), 1):
        place = f"{source.paths['domains']}, line {number}"
        if ids := [relations.find(name, place) for name in _comma_separated(line)]:
            lists[ids[0]] = list(dict.fromkeys(ids[1:]))
    return lists


def choose_domains(dataset: GraphDataset, size: int) -> Ints:
    """Returns the relations that each relation's rules may use, as [R, min(size, R)].

    They are those that the graph lists, and then those that share the most entities with it.
    """
    count = len(dataset.relations)
    heads, relations, tails = np.concatenate([dataset.edges, dataset.splits["train"]]).T
    shape = len(dataset.entities), count
    incidence = indicator(np.concatenate([heads, tails]), np.tile(relations, 2), shape).sign()
    closest = np.argsort(-(incidence.T @ incidence).toarray(), 1, kind="stable")
    rows = (dict.fromkeys([*dataset.domain_lists.get(r, []), *closest[r]]) for r in range(count))
    return np.sort([list(row)[:size] for row in rows], 1)
