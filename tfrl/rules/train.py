"""Trains Neural-LP or DRUM, tests the best epoch, and writes the run's outputs.

`train` is the whole job. It gives `train_loop` a `RuleLearner`, whose steps `Trainer` takes on the
batches of a `LinkPrediction`.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.errors import InputError
from tfrl.interop import neural_lp
from tfrl.rules.config import JobConfig, RuleConfig, ScoreConfig
from tfrl.rules.dataset import GraphDataset, choose_domains, remove_triples, unique_triples
from tfrl.rules.graph import Floats, Graph, Ints, Questions
from tfrl.rules.model import NeuralLP, build_model
from tfrl.rules.propagation import SubgraphBuilder, contrastive_loss, likelihood_loss, propagate
from tfrl.rules.ranking import RankResult, RuleResults, list_predictions, rank
from tfrl.rules.readers import SPLITS
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.rules import RULE_FILES, write_rules
from tfrl.rules.run import TRAINED, History, RuleRun, Start, without_trained
from tfrl.rules.scores import Attention, Scorer, edges_followed, split_by_cost
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, values
from tfrl.training.loop import Learner, LoopConfig, Progress, StepResult, train_loop
from tfrl.training.metrics import warm_median
from tfrl.training.optimize import apply_gradients
from tfrl.training.processes import stop_requests

_log = logging.getLogger(__name__)

_HUB_DEGREE = 10_000
_MAX_EPOCH_EDGES = 5e9  # With a hub, more than this is probably a mistake.
_SAMPLE_SHARE, _MAX_SAMPLE = 0.01, 512
_FEW_STEPS = 100
_CLIP_VALUE = 5.0
_NO_CLIP_NORM = 1e18
_LOSSES = "epoch/losses"  # The name of a checkpoint's array, within an epoch.
_CHANGE_NO_STEP = ("datadir", "max_epoch", "min_epoch", "print_per_batch")


def train(run: RuleRun, config: RuleConfig, job: JobConfig, start: Start) -> RuleResults:
    """Trains, resumes or only evaluates a run, writes its outputs, and returns its test metrics.

    `start` comes from `run.find_start`. Whatever is refused is refused before anything is written.
    """
    run.check_config(config, job, start)
    dataset = run.load_checked(config.data, start)
    metadata, trained = _describe(config, dataset, start), start.trained_triples(dataset)
    task = LinkPrediction(without_trained(dataset, trained, config.data.datadir), config)
    counts = task.statistics()
    model = build_model(metadata, dataset.topics, config.data.seed)
    if start.origin:
        start.origin.restore(by_path(model.variables))

    with run.lock():
        run.write_settings(config, job)
        if not (job.no_train or run.history.is_finished(config.training)):
            learner = RuleLearner(run, task, model, metadata, trained)
            if start.resumed:
                learner.restore(start.resumed)
            run.resume_from(start.resumed, learner.epoch_digest)
            with stop_requests() as stop:
                train_loop(run, learner, _loop_config(task), evaluate=learner.end_epoch, stop=stop)
        best = None if job.from_model_ckpt and job.no_train else run.best_epoch()
        if tested := best or start.origin:
            tested.restore(by_path(model.variables))
        epoch = tested.step if tested else 0
        _log.info("Results come from %s.", f"epoch {epoch}" if epoch else "untrained weights")
        results = _test_and_export(run, job, task, model, epoch)
    results.metrics |= {
        "seconds_per_epoch": warm_median([past["seconds"] for past in run.history]),
        "epochs": len(run.history),
        "best_epoch": epoch,
        **counts,
        "skipped_steps": sum(int(past.get("skipped_steps", 0)) for past in run.history),
    }
    return results


def _describe(config: RuleConfig, dataset: GraphDataset, start: Start) -> dict[str, Any]:
    """Returns the metadata that says what a checkpoint's weights mean, and what data they saw."""
    domains = start.origin.metadata["domains"] if start.origin else None
    if config.model.type_check and not start.origin:
        domains = choose_domains(dataset, config.model.domain_size).tolist()
    return {
        "model": config.model.flat() | {"query_is_language": config.data.query_is_language},
        "relations": dataset.relations,
        "words": dataset.vocabulary or [],
        "domains": domains,
        "data": dataset.fingerprint(),
        "shuffled": dataset.shuffled,
        "from_model_ckpt": start.from_model_ckpt,
    }


def _loop_config(task: "LinkPrediction") -> LoopConfig:
    config, batches = task.config.training, len(task.batches(1))
    unsplit = math.ceil(len(task.dataset.splits["train"]) / config.batch_size)
    if batches > unsplit:
        _log.info("To stay within --step_memory, %d batches are split into %d.", unsplit, batches)
    if (steps := batches * config.max_epoch) < _FEW_STEPS:
        advice = "For more, lower --batch_size or raise --max_epoch, as --config=small does."
        _log.warning("At most %d steps are few. %s", steps, advice)
    limit = min(LoopConfig.max_skipped_steps, unsplit)  # No epoch may end without an update.
    return LoopConfig(
        None, max_skipped_steps=limit, lr_flag="--learning_rate", expected_steps=steps
    )


def _test_and_export(
    run: RuleRun, job: JobConfig, task: "LinkPrediction", model: NeuralLP, epoch: int
) -> RuleResults:
    """Ranks the test set, and writes the model, its rules, its predictions and the results."""
    dataset, attention, folder = task.dataset, model.attention(), run.path
    config, seed = task.config.ranking, task.config.data.seed
    _, raw, filtered = task.evaluate("test", attention)
    ranks = raw if job.raw else filtered
    topics = [dataset.topics[q % len(dataset.topics)] for q in task.questions("test").queries]
    results = ranks.results(topics, config, seed)
    if config.accuracy or dataset.vocabulary:
        judged = filtered if dataset.vocabulary else raw
        results.metrics["accuracy"] = judged.metrics(config, seed)["hits@1"]

    scorer = task.scorer("valid", attention)
    reasoner = Reasoner.calibrated(dataset, scorer, task.config.data.max_degree, epoch)
    for name in (*RULE_FILES, *neural_lp.MODEL_FILES):  # None may stay to describe an older model.
        (folder / name).unlink(missing_ok=True)
    reasoner.write(folder)
    if not job.no_rules:
        write_rules(folder, dataset, scorer, job.rule_thr)
    if not job.outputs.no_preds:
        reported = ranks.break_ties(config, seed)
        lines = list_predictions(dataset, task.scorer("test", attention), config, job, reported)
        neural_lp.write_predictions(folder, lines, job.outputs.get_phead)
    if job.outputs.get_vocab_embed:
        neural_lp.write_vocabulary(folder, model.embedding.numpy(), dataset.vocabulary or [])
    results.write(folder)
    summary = ", ".join(f"{name} {value:.4f}" for name, value in results.metrics.items())
    neural_lp.write_log(folder, run.history, f"Test, from epoch {epoch}: {summary}.\n")
    neural_lp.write_results(folder, [run.read_examples(n + 1) for n in range(len(run.history))])
    return results


class LinkPrediction:
    """A dataset's graphs, training batches and evaluation under one configuration.

    It refuses a graph whose paths would not fit in memory, or would take far too long to follow.
    """

    def __init__(self, dataset: GraphDataset, config: RuleConfig) -> None:
        self.dataset, self.config = dataset, config
        self.graph = self._graph(dataset.edges)
        # A training step holds the indices of two batches, and one's values and gradients.
        budget, components = config.training.step_memory * 2**20, config.model.components
        self._training_edges = budget / (100 + 16 * components)
        self._scoring_edges = budget / (100 * components)
        self._answers_only = config.training.loss == "likelihood"
        self._costs = edges_followed(self.graph, config.model.hops, self._answers_only)
        if config.training.resplit and not dataset.hides_answers:
            raise InputError("--resplit needs one graph, not train_facts and test_facts.")
        self._check_size()

    def subgraph_builder(self) -> SubgraphBuilder:
        """Returns the builder of the training batches' subgraphs."""
        data, model = self.dataset, self.config.model
        known = None
        if not self._answers_only:
            triples = [data.splits["train"], *([] if data.vocabulary else [data.edges])]
            known = Graph(unique_triples(*triples), len(data.entities), len(data.topics))
        return SubgraphBuilder(self.graph, model.hops, known, model.scores.irreflexive)

    def batches(self, epoch: int) -> list[Questions]:
        """Returns an epoch's batches, which depend on the seed and the epoch alone."""
        config, triples = self.config.training, self.dataset.splits["train"]
        rng = np.random.default_rng([self.config.data.seed, epoch])
        if config.resplit and epoch > 1:
            triples = self.dataset.resplit(self.config, rng)
        triples = rng.permutation(triples)
        costs = self._triple_costs(triples)
        parts = split_by_cost(triples, costs, self._training_edges, config.batch_size)
        return [self.dataset.questions(part) for part in parts]

    def questions(self, split: str) -> Questions:
        """Returns the questions that a split is ranked on. For "train" they are a sample."""
        triples = self._sample if split == "train" else self.dataset.splits[split]
        return self.dataset.questions(triples)

    def scorer(self, split: str, attention: Attention) -> Scorer:
        """Returns a scorer on the graph that this split's questions may use."""
        return Scorer(self._graphs[split], attention, self.config.model.scores)

    def evaluate(self, split: str, attention: Attention) -> RankResult:
        """Ranks the answers to a split's questions."""
        return rank(self.scorer(split, attention), self.questions(split), self.dataset.known)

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
        _log.info("No rule of up to %d atoms can reach %.1f%% of test queries.", hops, 100 * share)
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
        has_hub = degrees.max() > _HUB_DEGREE and not self.config.data.max_degree
        if has_hub and total > _MAX_EPOCH_EDGES:
            raise InputError(
                f"An epoch would follow up to {total / 1e9:,.0f} billion edges, because {hub}."
                f" Lower --max_degree to 1000, say, or follow all with {degrees.max()}."
            )


class _Adam(keras.Optimizer):
    """Adam that clips each element, in one kernel. Keras's dozen take a fifth of a small step."""

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        moments = self.add_optimizer_variables(variables, ["momentum", "velocity"])
        self._moments = {x.value.name: (m, v) for x, m, v in zip(variables, *moments, strict=True)}

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        momentum, velocity = self._moments[variable.name]
        beta_1, beta_2, step = 0.9, 0.999, tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.value.handle,
            v=velocity.value.handle,
            beta1_power=beta_1**step,
            beta2_power=beta_2**step,
            lr=rate,
            beta1=beta_1,
            beta2=beta_2,
            epsilon=1e-8,
            grad=tf.clip_by_value(gradient, -_CLIP_VALUE, _CLIP_VALUE),
        )


class Trainer:
    """Updates a model on batches of questions. With `hide`, none may use its own triple."""

    def __init__(
        self, model: NeuralLP, config: RuleConfig, builder: SubgraphBuilder, hide: bool
    ) -> None:
        self._model, self._config, self._builder, self._hide = model, config, builder, hide
        self.optimizer = _Adam(learning_rate=0.001, name="adam")  # `epoch` sets the rate.
        self.optimizer.build(model.trainable_variables)
        self._layout = builder.build(Questions(*np.zeros((3, 1), np.int64)), hide)
        packed = tf.TensorSpec([None], tf.float64)
        self.step = tf.function(self._update, autograph=False).get_concrete_function(packed)

    def epoch(self, number: int, batches: Sequence[Questions]) -> Iterator[tuple[Floats, float]]:
        """Trains on each batch, and yields its questions' losses [B] and its gradient's norm.

        Epochs count from 1. If the norm is not finite, the update was skipped.
        """
        config = self._config.training
        rate = config.learning_rate * config.learning_rate_decay ** (number - 1)
        self.optimizer.learning_rate = rate

        def prepare(batch: Questions) -> tf.Tensor:
            return self._builder.build(batch, self._hide).pack()

        with ThreadPoolExecutor(1) as host:  # It builds the next subgraph during a step.
            futures = (host.submit(prepare, batch) for batch in batches)
            coming = next(futures, None)
            while coming:
                packed, coming = coming.result(), next(futures, None)
                losses, norm = self.step(packed)
                yield losses.numpy(), float(norm)

    def _update(self, packed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        subgraph = self._layout.unpack(packed)
        config, model = self._config.training, self._config.model
        seed = tf.cast(self.optimizer.iterations, tf.int64) * 2**31 + self._config.data.seed
        with tf.GradientTape() as tape:
            operators, memories = self._model(subgraph.queries, training=True)
            scores = propagate(operators, memories, subgraph, model, config.dropout, seed)
            if config.loss == "contrastive":
                losses = contrastive_loss(scores, subgraph, model.scores.thr, config.sharpness)
            else:
                losses = likelihood_loss(scores, subgraph, model.scores.thr)
            loss = tf.reduce_mean(losses)
        variables = self._model.trainable_variables
        return losses, apply_gradients(tape, loss, variables, self.optimizer, _NO_CLIP_NORM)


@dataclasses.dataclass
class _EpochCounts:
    step: int  # This counts from the start of the run, and the others from that of the epoch.
    batches: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0


class RuleLearner(Learner):
    """Takes the steps of a run's epochs for `train_loop`. It can be saved after any of them.

    The checkpoint of a finished epoch stores `metadata`, and the hashes of the `trained` triples.
    """

    def __init__(
        self,
        run: RuleRun,
        task: LinkPrediction,
        model: NeuralLP,
        metadata: dict[str, Any],
        trained: Ints,
    ) -> None:
        self._run, self._task, self._model = run, task, model
        self._metadata, self._trained = metadata, trained
        builder, hide = task.subgraph_builder(), task.dataset.hides_answers
        self._trainer = Trainer(model, task.config, builder, hide)
        self._variables = by_path([*model.variables, *self._trainer.optimizer.variables])
        self._begin_epoch(History())

    def step(self, step: int) -> StepResult:
        # An earlier version could save an epoch between its last step and its validation.
        return next(self._steps, StepResult({}, steps=0, ends_epoch=True))

    def end_epoch(self) -> dict[str, float]:
        """Evaluates every split, adds the metrics to the history, and returns them."""
        config, attention = self._task.config, self._model.attention()
        number, counts = len(self._history) + 1, self._counts
        metrics = {"epoch": number, "step": counts.step, "seconds": counts.seconds}
        metrics["skipped_steps"], examples = counts.skipped_steps, {}
        for split in SPLITS:
            scores, *ranks = self._task.evaluate(split, attention)
            raw, filtered = (each.break_ties(config.ranking, config.data.seed) for each in ranks)
            examples[f"{split}/loss"] = -np.log(np.maximum(scores, config.model.scores.thr))
            examples[f"{split}/in_top"] = raw.hits(config.ranking.top_k)
            metrics[f"{split}/mrr"] = float(filtered.reciprocal().mean())
        examples["train/loss"] = np.concatenate(self._losses)  # The steps' own, not the sample's.
        metrics |= {name: float(array.mean()) for name, array in examples.items()}
        self._run.write_examples(number, examples)
        self._begin_epoch(History([*self._history, metrics]))
        shown = (metrics[name] for name in ("train/loss", "valid/loss", "valid/mrr"))
        _log.info("Epoch %d: loss %.3f; validation loss %.3f, MRR %.4f.", number, *shown)
        return metrics

    def should_stop(self) -> bool:
        return self._history.is_finished(self._task.config.training)

    def state(self) -> Arrays:
        if self._counts.batches:
            return values(self._variables) | {_LOSSES: np.concatenate(self._losses)}
        return values(self._variables) | {TRAINED: self._trained}

    def metadata(self, progress: Progress) -> dict[str, Any]:
        if self._counts.batches:
            return {"start": self.epoch_digest, "tally": dataclasses.asdict(self._counts)}
        return self._metadata | {"history": self._history}

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes up a finished epoch, or a saved part of the epoch that follows the history."""
        checkpoint.restore(self._variables)
        if "history" in checkpoint.metadata:
            self._begin_epoch(History.of(checkpoint))
        else:
            self._counts = _EpochCounts(**checkpoint.metadata["tally"])
            self._losses: list[Floats] = [checkpoint.arrays[_LOSSES]]

    def _begin_epoch(self, history: History) -> None:
        self._history, self._counts = history, _EpochCounts(history.step)
        self._losses = [np.zeros(0, np.float32)]
        self._steps = self._take_steps()
        flags = {k: x for k, x in self._task.config.flat().items() if k not in _CHANGE_NO_STEP}
        described = json.dumps([history.step, self._metadata["data"], flags], sort_keys=True)
        digest = hashlib.sha256(described.encode())
        for array in values(self._variables).values():
            digest.update(array.tobytes())
        self.epoch_digest = digest.hexdigest()

    def _take_steps(self) -> Iterator[StepResult]:
        """Trains on the rest of the epoch's batches, one for each `next`."""
        counts, number = self._counts, len(self._history) + 1
        began, batches = time.perf_counter() - counts.seconds, self._task.batches(number)
        marks = np.linspace(0, len(batches), self._task.config.training.print_per_batch + 1)
        logged = set(marks.astype(int))
        for losses, norm in self._trainer.epoch(number, batches[counts.batches :]):
            counts.step += 1
            counts.batches += 1
            counts.seconds, rows = time.perf_counter() - began, []
            if math.isfinite(norm):
                self._losses.append(losses)
                if counts.batches in logged:
                    rows.append({"train/running_loss": float(np.concatenate(self._losses).mean())})
            else:
                counts.skipped_steps += 1
            metrics = {"loss": float(losses.mean()), "gradient_norm": norm}
            yield StepResult(metrics, rows=rows, ends_epoch=counts.batches == len(batches))
