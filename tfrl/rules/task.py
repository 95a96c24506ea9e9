"""Prepares a dataset for one configuration: its graphs, training batches and evaluation."""

import functools
import logging
from typing import Any

import numpy as np

from tfrl.errors import InputError
from tfrl.rules.config import RuleConfig, ScoreConfig
from tfrl.rules.constants import constant_rules
from tfrl.rules.dataset import GraphDataset, choose_domains, remove_triples, unique_triples
from tfrl.rules.graph import Floats, Graph, Ints, Questions, split_by_cost
from tfrl.rules.propagation import SubgraphBuilder
from tfrl.rules.ranking import RankResult, rank
from tfrl.rules.readers import SPLITS
from tfrl.rules.scores import Attention, Scorer, edges_followed

_log = logging.getLogger(__name__)

HUB_DEGREE = 10_000
_MAX_EPOCH_EDGES = 5e9  # With a hub, more than this is probably a mistake.
_SAMPLE_SHARE, _MAX_SAMPLE = 0.01, 512


class LinkPrediction:
    """A dataset's graphs, training batches and evaluation under one configuration.

    It refuses a graph whose paths would not fit in memory, or would take far too long to follow.
    """

    def __init__(self, dataset: GraphDataset, config: RuleConfig) -> None:
        self.dataset, self.config = dataset, config
        self.graph = dataset.training_graph(config.data.max_degree)
        # A training step holds the indices of two batches, and one's values and gradients.
        budget, components = config.training.step_memory * 2**20, config.model.components
        self._training_edges = budget / (100 + 16 * components)
        self._scoring_edges = budget / (100 * components)
        self._answers_only = config.training.loss == "likelihood"
        self._costs = edges_followed(self.graph, config.model.hops, self._answers_only)
        if config.training.resplit and not dataset.hides_answers:
            raise InputError("--resplit needs one graph, not train_facts and test_facts.")
        if config.model.constants:
            self._check_pairs()
            self._costs += constant_rules(self.graph).costs
        self._check_size()

    def describe_model(self, domains: list[list[int]] | None = None) -> dict[str, Any]:
        """Returns what `build_model` needs. `domains` are those of a trained model, if any."""
        data, model = self.dataset, self.config.model
        if model.type_check and domains is None:
            domains = choose_domains(data, model.domain_size).tolist()
        return {
            "model": model.flat() | {"query_is_language": self.config.data.query_is_language},
            "relations": data.relations,
            "words": data.vocabulary or [],
            "domains": domains,
        }

    def subgraph_builder(self) -> SubgraphBuilder:
        """Returns the builder of the training batches' subgraphs."""
        data, model = self.dataset, self.config.model
        known = None
        if not self._answers_only:
            triples = [data.splits["train"], *([] if data.vocabulary else [data.edges])]
            known = Graph(unique_triples(*triples), len(data.entities), len(data.topics))
        return SubgraphBuilder(self.graph, model, known)

    def batches(self, epoch: int) -> list[Questions]:
        """Returns an epoch's batches, which depend on the seed and the epoch alone."""
        config, triples = self.config.training, self.dataset.splits["train"]
        rng = np.random.default_rng([self.config.data.seed, epoch])
        if config.resplit and epoch > 1:
            triples = self.dataset.resplit(self.config, rng)
        triples = rng.permutation(triples)[: config.epoch_triples or None]
        costs = self._triple_costs(triples)
        parts = split_by_cost(triples, costs, self._training_edges, config.batch_size)
        return [self.dataset.questions(part) for part in parts]

    def questions(self, split: str, limit: int = 0) -> Questions:
        """Returns the questions of a split, or of a fixed sample of `limit` of its triples.

        For "train" they are always a sample.
        """
        triples = self._sample if split == "train" else self.dataset.splits[split]
        if 0 < limit < len(triples):
            triples = np.random.default_rng(self.config.data.seed).permutation(triples)[:limit]
        return self.dataset.questions(triples)

    def scorer(self, split: str, attention: Attention) -> Scorer:
        """Returns a scorer on the graph that this split's questions may use."""
        graph = self.graph if split == "valid" else self._graphs[split]
        return Scorer(graph, attention, self.config.model.scores)

    def evaluate(self, split: str, attention: Attention, limit: int = 0) -> RankResult:
        """Ranks the answers to `questions(split, limit)`."""
        return rank(self.scorer(split, attention), self.questions(split, limit), self.dataset.known)

    def statistics(self) -> dict[str, float]:
        """Logs and returns the counts, and the share of test queries that no path answers."""
        data, hops = self.dataset, self.config.model.hops
        counts: dict[str, float] = {
            "entities": len(data.entities),
            "relations": len(data.relations),
            "facts": len(data.edges) - data.hides_answers * len(data.splits["train"]),
            **{split: len(data.splits[split]) for split in SPLITS},
        }
        _log.info("%s.", ", ".join(f"{count:,} {name}" for name, count in counts.items()))
        for split in SPLITS[1:]:
            stated = self._graphs[split].contains(Questions.of(data.splits[split])).sum()
            if stated and not data.vocabulary:
                _log.warning(
                    "%d %s triples are also facts of the graph, so their ranks are too optimistic.",
                    stated,
                    split,
                )
        everywhere = Attention.everywhere(data.query_count, hops, self.graph.operator_count)
        scorer = Scorer(self._graphs["test"], everywhere, ScoreConfig(no_norm=True))
        share = float(np.mean(rank(scorer, self.questions("test"), data.known).scores == 0))
        message = "No chain rule of up to %d atoms can reach %.1f%% of test queries."
        _log.info(message, hops, 100 * share)
        return counts | {"unreachable_share": share}

    def _graph(self, triples: Ints) -> Graph:
        return self.dataset.graph(triples, self.config.data.max_degree)

    @functools.cached_property
    def _sample(self) -> Ints:
        size = min(int(_SAMPLE_SHARE * len(self.dataset.edges)), _MAX_SAMPLE)
        rng = np.random.default_rng(self.config.data.seed)
        triples = rng.permutation(self.dataset.splits["train"])
        return triples[: max(size, self.config.training.batch_size)]

    @functools.cached_property
    def _graphs(self) -> dict[str, Graph]:
        data = self.dataset
        graphs = dict.fromkeys(SPLITS, self.graph)
        if data.hides_answers:
            graphs["train"] = self._graph(remove_triples(data.edges, self._sample))
        if data.test_edges is not data.edges:
            graphs["test"] = self._graph(data.test_edges)
        return graphs

    def _triple_costs(self, triples: Ints) -> Floats:
        starts = self.dataset.questions(triples).starts
        return np.asarray(self._costs[starts].reshape(len(triples), -1).sum(1))

    def _check_pairs(self) -> None:
        """Finding the rules with constants looks at each pair of an entity's edges."""
        degrees = np.diff(self.graph.offsets).astype(float)
        if (pairs := degrees @ degrees) > _MAX_EPOCH_EDGES:
            raise InputError(
                f"--constants would compare {pairs / 1e9:,.0f} billion pairs of edges. Lower"
                " --max_degree to 1000, say, or give --noconstants."
            )

    def _check_size(self) -> None:
        data, model = self.dataset, self.config.model
        degrees = np.diff(self.graph.offsets)
        hub = f"{data.entities[degrees.argmax()]!r} has {degrees.max():,} edges"
        training = self._triple_costs(data.splits["train"])
        held_out = data.questions(np.concatenate([data.splits["valid"], data.splits["test"]]))
        scoring = edges_followed(self.graph, model.hops)[held_out.starts]
        excess = max(training.max() / self._training_edges, scoring.max() / self._scoring_edges)
        if excess > 1:
            needed = np.ceil(excess * self.config.training.step_memory)
            raise InputError(
                f"One triple's paths may take {needed:,.0f} MiB, and {hub}. Lower --num_step,"
                f" {'--rank, ' * model.is_drum}or --max_degree (1000, say), or raise --step_memory."
            )
        total = training.sum() + scoring.sum()
        has_hub = degrees.max() > HUB_DEGREE and not self.config.data.max_degree
        if has_hub and total > _MAX_EPOCH_EDGES:
            raise InputError(
                f"An epoch would follow up to {total / 1e9:,.0f} billion edges, because {hub}."
                f" Lower --max_degree to 1000, say, or follow all with {degrees.max()}."
            )
