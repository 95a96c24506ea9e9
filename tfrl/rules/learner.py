"""A dataset made ready for one configuration: its graphs, batches and evaluation.

The training step, and an epoch of them.

The epoch in progress, which can be saved after any step and taken up again.

A run's epochs: train, validate, test and save, resuming where it stopped.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.errors import Error, InputError, Interrupted, explained
from tfrl.files.writing import write_text
from tfrl.rules import graph as splits
from tfrl.rules.config import RunConfig, ScoreConfig
from tfrl.rules.dataset import Dataset
from tfrl.rules.graph import Floats, Graph, Ints, Questions
from tfrl.rules.model import NeuralLP
from tfrl.rules.propagation import Plan, Planner, contrastive_loss, likelihood_loss, propagate
from tfrl.rules.ranking import Standings, rank
from tfrl.rules.readers import SPLITS
from tfrl.rules.run import TRAINED, History, Run, history
from tfrl.rules.scores import Attention, Budget, Scorer, cut, edges_followed
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, Unreadable, by_path, values
from tfrl.training.loop import MOST_SKIPPED_STEPS, NonFiniteGuard
from tfrl.training.metrics import MetricsWriter, SaveSchedule, progress_bar
from tfrl.training.optimize import apply_gradients
from tfrl.training.run_dir import run_flags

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


_ELEMENT_LIMIT = 5.0
_NO_NORM_LIMIT = 1e18


class _Adam(keras.optimizers.Adam):
    """Clips each element, and updates in one kernel: Keras's dozen take a fifth of a small step."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.clip_by_value(gradient, -_ELEMENT_LIMIT, _ELEMENT_LIMIT),
        )


class Trainer:
    def __init__(self, model: NeuralLP, config: RunConfig, planner: Planner, hide: bool) -> None:
        self._model, self._config, self._planner, self._hide = model, config, planner, hide
        self.optimizer = _Adam(epsilon=1e-8, name="adam")
        self.optimizer.build(model.trainable_variables)
        self._layout = planner.plan(Questions(*np.zeros((3, 1), np.int64)), hide)
        packed = tf.TensorSpec([None], tf.float64)
        self.step = tf.function(self._update, autograph=False).get_concrete_function(packed)

    def epoch(self, number: int, batches: Sequence[Questions]) -> Iterator[Floats]:
        """Train on each batch, and yield its questions' losses, or NaN if it was skipped.

        Epochs count from 1.
        """
        if not batches:
            return
        config = self._config.training
        rate = config.learning_rate * config.learning_rate_decay ** (number - 1)
        self.optimizer.learning_rate = rate

        def planned(batch: Questions) -> tf.Tensor:
            return pack(self._planner.plan(batch, self._hide))

        with ThreadPoolExecutor(1) as host:
            coming = host.submit(planned, batches[0])
            for following in [*batches[1:], None]:
                plan = coming.result()
                if following is not None:
                    coming = host.submit(planned, following)
                yield self.step(plan).numpy()

    def _update(self, packed: tf.Tensor) -> tf.Tensor:
        plan = unpack(packed, self._layout)
        config, floor = self._config.training, self._config.model.scores.thr
        seed = tf.cast(self.optimizer.iterations, tf.int64) * 2**31 + self._config.data.seed
        with tf.GradientTape() as tape:
            operators, memories = self._model(plan.queries)
            scores = propagate(operators, memories, plan, self._config.model, config.dropout, seed)
            if config.loss == "contrastive":
                losses = contrastive_loss(scores, plan, floor, config.sharpness)
            else:
                losses = likelihood_loss(scores, plan, floor)
            loss = tf.reduce_mean(losses)
        norm = apply_gradients(
            tape, loss, self._model.trainable_variables, self.optimizer, _NO_NORM_LIMIT
        )
        return tf.where(tf.math.is_finite(norm), losses, float("nan"))


def pack(plan: Plan) -> tf.Tensor:
    """Its arrays' sizes, then their values: one argument, and one copy to the device.

    They are whole numbers, held as float64 because a GPU has no kernel that splits int64.
    """
    arrays = [array.ravel() for array in tf.nest.flatten(plan) if array is not None]
    return tf.convert_to_tensor(
        np.concatenate([[array.size for array in arrays], *arrays], dtype=float)
    )


def unpack(packed: tf.Tensor, layout: Plan) -> Plan:
    count = sum(array is not None for array in tf.nest.flatten(layout))
    parts = iter(tf.split(packed[count:], tf.cast(packed[:count], tf.int32), num=count))

    def like(array: Any) -> tf.Tensor:
        shape = [-1, *array.shape[1:]] if array.ndim else []
        return tf.cast(tf.reshape(next(parts), shape), array.dtype)

    plan: Plan = tf.nest.map_structure(lambda x: x if x is None else like(x), layout)
    return plan


_LOSSES = "epoch/losses"
_FREE = ("datadir", "max_epoch", "min_epoch", "print_per_batch")  # These change no step.


@dataclasses.dataclass
class Tally:
    step: int  # Of the run.
    batches: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0


class Epoch:
    def __init__(
        self,
        keeper: CheckpointManager,
        variables: dict[str, Any],
        step: int,
        config: RunConfig,
        data: str,
    ) -> None:
        """A saved part is taken up only if it began with these weights, settings and data."""
        self._keeper, self._variables = keeper, variables
        settings = {name: x for name, x in config.flat().items() if name not in _FREE}
        digest = hashlib.sha256(json.dumps([step, data, settings], sort_keys=True).encode())
        for array in values(variables).values():
            digest.update(array.tobytes())
        self._start = digest.hexdigest()
        self.tally, self._losses = Tally(step), [np.zeros(0, np.float32)]
        self.saved = 0  # Batches.
        self._take_up()
        self._last = time.perf_counter()

    @property
    def losses(self) -> Floats:
        """Of each question so far, except those of skipped steps."""
        return np.concatenate(self._losses)

    def add(self, losses: Floats) -> bool:
        """Returns whether the step was applied."""
        tally, is_finite = self.tally, bool(np.isfinite(losses).all())
        began, self._last = self._last, time.perf_counter()
        tally.step += 1
        tally.batches += 1
        tally.skipped_steps += not is_finite
        tally.seconds += self._last - began
        self._losses += [losses] * is_finite
        return is_finite

    def save(self) -> None:
        arrays = values(self._variables) | {_LOSSES: self.losses}
        note = {"start": self._start, "tally": vars(self.tally)}
        self._keeper.save(Checkpoint(self.tally.step, arrays, note))
        self.saved = self.tally.batches

    def _take_up(self) -> None:
        try:
            part = self._keeper.latest()
        except Unreadable:
            _log.warning("What %s holds is damaged. The epoch starts again.", self._keeper.folder)
            return
        if part and part.metadata["start"] == self._start:
            part.restore(self._variables)
            self.tally, self._losses = Tally(**part.metadata["tally"]), [part.arrays[_LOSSES]]
            self.saved = self.tally.batches
            _log.info("Resuming within an epoch, after its batch %d.", self.saved)


_FEW_STEPS = 100


class Identity(NamedTuple):
    """What each checkpoint says about its weights' meaning, and about what they were trained on."""

    note: dict[str, Any]
    trained: Ints  # Hashes of triples.


def train_epochs(
    run: Run,
    task: Task,
    model: NeuralLP,
    resumed: Checkpoint | None,
    identity: Identity,
    stop: threading.Event,
) -> History:
    """Train until the run is finished, and return all its epochs."""
    past = history(resumed)
    if not past.is_finished(task.config.training):
        _Training(run, task, model, resumed, past, identity).finish(stop)
    return past


class _Training:
    """It adds each epoch to `past` once that is saved."""

    def __init__(
        self,
        run: Run,
        task: Task,
        model: NeuralLP,
        resumed: Checkpoint | None,
        past: History,
        identity: Identity,
    ) -> None:
        self._run, self._task, self._model = run, task, model
        self._past, self._identity, self._config = past, identity, task.config.training
        self._trainer = Trainer(model, task.config, task.planner(), task.dataset.hides)
        self._variables = by_path(model.variables) | by_path(self._trainer.optimizer.variables)
        if resumed:
            resumed.restore(self._variables)
            _log.info("Resuming after epoch %d.", resumed.step)
        self._epoch = self._next_epoch()
        self._streak, self._schedule = NonFiniteGuard("--learning_rate"), SaveSchedule()
        self._metrics = MetricsWriter(run.path, run.path / "events", self._epoch.tally.step)

    def finish(self, stop: threading.Event) -> None:
        task, config, past = self._task, self._config, self._past
        size = len(task.dataset.splits["train"])
        _advise(len(task.batches(1)), size, config.batch_size, config.max_epoch)
        share = len(task.dataset.topics) / task.dataset.query_count  # Of a triple, per question.
        done = len(past.epochs) * size + round(len(self._epoch.losses) * share)
        try:
            with progress_bar("training", config.max_epoch * size, "triple", done) as bar:
                while not past.is_finished(config):
                    for questions in self._steps(stop):
                        bar.update(round(questions * share))
                    self._close_epoch()
                    if stop.is_set():
                        raise Interrupted("Stopped.")
        except (Error, OSError) as error:
            raise explained(error, self._standing()) from error

    def _next_epoch(self) -> Epoch:
        step = int(self._past.epochs[-1]["step"]) if self._past.epochs else 0
        data = self._identity.note["data"]
        return Epoch(self._run.unfinished, self._variables, step, self._task.config, data)

    def _steps(self, stop: threading.Event) -> Iterator[int]:
        """The rest of the epoch's, each as its number of questions."""
        epoch, tally, number = self._epoch, self._epoch.tally, len(self._past.epochs) + 1
        batches = self._task.batches(number)
        marks = set(np.linspace(0, len(batches), self._config.print_per_batch + 1).astype(int))
        for losses in self._trainer.epoch(number, batches[tally.batches :]):
            is_finite = epoch.add(losses)
            self._streak.count(tally.step, is_finite, min(MOST_SKIPPED_STEPS, len(batches)))
            if is_finite and tally.batches in marks:
                self._metrics.write(tally.step, {"train/running_loss": float(epoch.losses.mean())})
            is_stopped = stop.is_set()
            if is_finite and (is_stopped or self._schedule.is_due(tally.step)):
                epoch.save()
            if is_stopped:
                raise Interrupted("Stopped.")
            yield len(losses)

    def _close_epoch(self) -> None:
        number, tally = len(self._past.epochs) + 1, self._epoch.tally
        measured, examples = _evaluate(self._task, self._model, self._epoch.losses)
        figures = {"epoch": number, "step": tally.step, "seconds": tally.seconds}
        figures |= {"skipped_steps": tally.skipped_steps} | measured
        self._metrics.write(tally.step, figures)
        note = self._identity.note | {"history": [*self._past.epochs, figures]}
        arrays = values(self._variables) | {TRAINED: self._identity.trained}
        self._run.save(Checkpoint(number, arrays, note), examples)
        self._past.epochs.append(figures)
        self._epoch = self._next_epoch()
        write_text(self._run.path / "log.txt", self._past.log())
        _log.info(
            "Epoch %d: loss %.3f; validation loss %.3f, MRR %.4f.",
            number,
            *(measured[name] for name in ("train/loss", "valid/loss", "valid/mrr")),
        )

    def _standing(self) -> str:
        epochs, batches = len(self._past.epochs), self._epoch.saved
        if not epochs and not batches:
            return "The run has no checkpoint yet."
        kept = f"Batch {batches} of epoch {epochs + 1}" if batches else f"Epoch {epochs}"
        return f"{kept} is saved; the same command with {run_flags(self._run.path)} goes on."


def _evaluate(
    task: Task, model: NeuralLP, losses: Floats
) -> tuple[dict[str, float], dict[str, Floats]]:
    """The epoch's figures, and its losses and in-top shares per question."""
    config, attention = task.config, model.attention()
    figures, examples = {}, {}
    for split in SPLITS:
        standings = task.evaluate(split, attention)
        raw, filtered = (r.settled(config.ranking, config.data.seed) for r in standings[1:])
        held_out = -np.log(np.maximum(standings.scores, config.model.scores.thr))
        examples[f"{split}/loss"] = losses if split == "train" else held_out
        examples[f"{split}/in_top"] = raw.hits(config.ranking.top_k)
        figures[f"{split}/mrr"] = float(filtered.reciprocal().mean())
    return figures | {name: float(array.mean()) for name, array in examples.items()}, examples


def _advise(batches: int, triples: int, batch_size: int, epochs: int) -> None:
    if batches > (whole := -(-triples // batch_size)):
        _log.info("To stay within --step_memory, %d batches are split into %d.", whole, batches)
    if batches * epochs < _FEW_STEPS:
        advice = "For more, lower --batch_size or raise --max_epoch, as --config=small does."
        _log.warning("At most %d steps are few. %s", batches * epochs, advice)
