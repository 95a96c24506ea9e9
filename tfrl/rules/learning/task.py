"""A dataset made ready for one configuration: its graphs, batches and evaluation."""

import functools
import logging

import numpy as np

from tfrl.errors import InputError
from tfrl.rules.config import RunConfig, ScoreConfig
from tfrl.rules.data import splits
from tfrl.rules.data.dataset import Dataset
from tfrl.rules.data.graph import Floats, Graph, Ints, Questions
from tfrl.rules.data.sources import SPLITS
from tfrl.rules.learning.plan import Planner
from tfrl.rules.scoring.attention import Attention
from tfrl.rules.scoring.ranking import Standings, rank
from tfrl.rules.scoring.reach import Budget, cut, edges_followed
from tfrl.rules.scoring.scorer import Scorer

_log = logging.getLogger(__name__)

_HUB_DEGREE = 10_000
_EPOCH_EDGES = 5e9  # With a hub, more than this is a slip rather than a plan.
_SAMPLE_SHARE, _SAMPLE_MOST = 0.01, 512


class Task:
    def __init__(self, dataset: Dataset, config: RunConfig) -> None:
        self.dataset, self.config = dataset, config
        self.graph = self._graph(dataset.edges)
        self._budget = Budget(config.training.step_memory)
        self._answers_only = config.training.loss == "likelihood"
        self._costs = edges_followed(self.graph, config.model.hops, self._answers_only)
        if config.training.resplit and not dataset.hides:
            raise InputError("--resplit needs one graph, not train_facts and test_facts.")
        self._check_size()

    def planner(self) -> Planner:
        data, model = self.dataset, self.config.model
        known = None
        if not self._answers_only:
            triples = [data.splits["train"], *([] if data.vocabulary else [data.edges])]
            known = Graph(splits.unique(*triples), len(data.entities), len(data.topics))
        return Planner(self.graph, model.hops, known, model.scores.irreflexive)

    def batches(self, epoch: int) -> list[Questions]:
        """They depend on the seed and the epoch alone. Each triple is in exactly one."""
        config, triples = self.config.training, self.dataset.splits["train"]
        random = np.random.default_rng([self.config.data.seed, epoch])
        if config.resplit and epoch > 1:
            # The graph is facts and train together, so a new cut changes only what is asked.
            edges = self.dataset.edges
            reserve = random.random(len(edges)) < config.no_link_percent
            if reserve.any():
                reserve &= splits.linked_otherwise(edges)
            asked = np.isin(edges[:, 1], triples[:, 1]) | (not self.config.data.relations)
            triples = splits.resplit(edges[asked], reserve[asked], len(triples), random)
        triples = random.permutation(triples)
        edges_at_once = self._budget.training_edges(self.config.model.components)
        runs = cut(triples, self._triple_costs(triples), edges_at_once, config.batch_size)
        return [self.dataset.questions(run) for run in runs]

    def questions(self, split: str) -> Questions:
        """Of the training set a sample, since a step scores the answers alone."""
        triples = self._sample if split == "train" else self.dataset.splits[split]
        return self.dataset.questions(triples)

    def scorer(self, split: str, attention: Attention) -> Scorer:
        return Scorer(self._graphs[split], attention, self.config.model.scores)

    def evaluate(self, split: str, attention: Attention) -> Standings:
        return rank(self.scorer(split, attention), self.questions(split), self.dataset.known)

    def survey(self) -> dict[str, float]:
        """Log and return the counts, and the share of test queries that no path answers."""
        data, hops = self.dataset, self.config.model.hops
        counts: dict[str, float] = {
            "entities": len(data.entities),
            "relations": len(data.relations),
            "facts": len(data.edges) - data.hides * len(data.splits["train"]),
            **{split: len(data.splits[split]) for split in SPLITS},
        }
        _log.info("%s.", ", ".join(f"{count:,} {name}" for name, count in counts.items()))
        for split in SPLITS[1:]:
            stated = self._graphs[split].states(Questions.of(data.splits[split])).sum()
            if stated and not data.vocabulary:
                _log.warning("%d %s triples are in the graph, which flatters ranks.", stated, split)
        everywhere = Attention.everywhere(data.query_count, hops, self.graph.operator_count)
        scorer = Scorer(self._graphs["test"], everywhere, ScoreConfig(no_norm=True))
        share = float(np.mean(rank(scorer, self.questions("test"), data.known).scores == 0))
        _log.info("No rule of up to %d atoms can reach %.1f%% of test queries.", hops, 100 * share)
        return counts | {"unreachable_share": share}

    def _graph(self, triples: Ints) -> Graph:
        return self.dataset.graph(triples, self.config.data.max_degree)

    @functools.cached_property
    def _sample(self) -> Ints:
        size = min(int(_SAMPLE_SHARE * len(self.dataset.edges)), _SAMPLE_MOST)
        triples = np.random.default_rng(self.config.data.seed).permutation(
            self.dataset.splits["train"]
        )
        return triples[: max(size, self.config.training.batch_size)]

    @functools.cached_property
    def _graphs(self) -> dict[str, Graph]:
        data = self.dataset
        graphs = dict.fromkeys(SPLITS, self.graph)
        if data.hides:
            graphs["train"] = self._graph(splits.without(data.edges, self._sample))
        if data.test_edges is not data.edges:
            graphs["test"] = self._graph(data.test_edges)
        return graphs

    def _triple_costs(self, triples: Ints) -> Floats:
        starts = self.dataset.questions(triples).starts
        return np.asarray(self._costs[starts].reshape(len(triples), -1).sum(1))

    def _check_size(self) -> None:
        data, model = self.dataset, self.config.model
        degrees = np.diff(self.graph.offsets)
        hub = f"{data.entities[degrees.argmax()]!r} has {degrees.max():,} edges"
        training = self._triple_costs(data.splits["train"])
        held_out = data.questions(np.concatenate([data.splits["valid"], data.splits["test"]]))
        scoring = edges_followed(self.graph, model.hops)[held_out.starts]
        excess = max(
            training.max() / self._budget.training_edges(model.components),
            scoring.max() / self._budget.scoring_edges(model.components),
        )
        if excess > 1:
            raise InputError(
                f"One triple's paths may take {np.ceil(excess * self._budget.mebibytes):,.0f} MiB,"
                f" and {hub}. Lower --num_step, {'--rank, ' * model.is_drum}or --max_degree (1000,"
                " say), or raise --step_memory."
            )
        total = training.sum() + scoring.sum()
        if total > _EPOCH_EDGES and degrees.max() > _HUB_DEGREE and not self.config.data.max_degree:
            raise InputError(
                f"An epoch would follow up to {total / 1e9:,.0f} billion edges, because {hub}."
                f" Lower --max_degree to 1000, say, or follow all with {degrees.max()}."
            )
