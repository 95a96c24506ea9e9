"""Trains Neural-LP or DRUM, tests the best epoch, and writes the run's outputs.

`train` is the whole job. It gives `train_loop` a `RuleLearner`, whose steps `Trainer` takes on the
batches of a `LinkPrediction`.
"""

import dataclasses
import hashlib
import json
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.interop import neural_lp
from tfrl.rules.auto import Search
from tfrl.rules.config import CONTRASTIVE_FLAGS, JobConfig, RuleConfig
from tfrl.rules.dataset import GraphDataset, read_negatives
from tfrl.rules.export import RULE_FILES, write_rules
from tfrl.rules.graph import Floats, Ints
from tfrl.rules.model import NeuralLP, build_model
from tfrl.rules.predictions import list_predictions
from tfrl.rules.ranking import RuleResults, area_under_roc, baseline_metrics, frequency_baseline
from tfrl.rules.readers import SPLITS
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.run import TRAINED, History, RuleRun, Start, without_trained
from tfrl.rules.task import LinkPrediction
from tfrl.rules.trainer import Trainer
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, values
from tfrl.training.loop import Learner, LoopConfig, Progress, StepResult, train_loop
from tfrl.training.metrics import warm_median
from tfrl.training.processes import stop_requests

_log = logging.getLogger(__name__)

_FEW_STEPS = 100
_LOSSES = "epoch/losses"  # The name of a checkpoint's array, within an epoch.
_CHANGE_NO_STEP: tuple[str, ...] = ("datadir", "max_epoch", "min_epoch", "print_per_batch")
_CHANGE_NO_STEP += ("valid_negatives", "test_negatives", "eval_triples")
# A stored digest of an epoch's start covers these flags only if they are set.
_DIGESTED_IF_SET = (*CONTRASTIVE_FLAGS, "epoch_triples")


def train(
    run: RuleRun,
    config: RuleConfig,
    job: JobConfig,
    start: Start,
    search: Search | None = None,
    passes_on_signals: bool = False,
) -> RuleResults:
    """Trains, resumes or only evaluates a run, writes its outputs, and returns its test metrics.

    `start` comes from `run.find_start`. Whatever is refused is refused before anything is written.
    With `search`, that chooses the settings which are not given. With `passes_on_signals`,
    the program's own handler gets a signal that has stopped the training.
    """
    run.check_config(config, job, start)
    dataset = run.load_checked(config.data, start)
    trained, negatives = start.trained_triples(dataset), _read_negatives(config, dataset)
    unseen = without_trained(dataset, trained, config.data.datadir)
    if search:
        config = search.choose(unseen)
    task = LinkPrediction(unseen, config)
    counts, metadata = task.statistics(), _describe(task, dataset, start)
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
            with stop_requests(passes_on_signals) as stop:
                train_loop(run, learner, _loop_config(task), evaluate=learner.end_epoch, stop=stop)
        best = None if job.from_model_ckpt and job.no_train else run.best_epoch()
        if tested := best or start.origin:
            tested.restore(by_path(model.variables))
        epoch = tested.step if tested else 0
        _log.info("Results come from %s.", f"epoch {epoch}" if epoch else "untrained weights")
        results = _test_and_export(run, job, task, model, epoch, negatives)
    results.metrics |= {
        "seconds_per_epoch": warm_median([past["seconds"] for past in run.history]),
        "epochs": len(run.history),
        "best_epoch": epoch,
        **counts,
        "skipped_steps": sum(int(past.get("skipped_steps", 0)) for past in run.history),
    }
    return results


def _describe(task: LinkPrediction, dataset: GraphDataset, start: Start) -> dict[str, Any]:
    """Returns the metadata that says what a checkpoint's weights mean, and what data they saw."""
    return task.describe_model(start.origin.metadata["domains"] if start.origin else None) | {
        "data": dataset.fingerprint(),
        "shuffled": dataset.shuffled,
        "from_model_ckpt": start.from_model_ckpt,
    }


def _read_negatives(config: RuleConfig, dataset: GraphDataset) -> dict[str, Ints]:
    """Returns the false triples of each split that has some."""
    paths = {"valid": config.data.valid_negatives, "test": config.data.test_negatives}
    return {
        split: read_negatives(Path(path), dataset, config.data.triples)
        for split, path in paths.items()
        if path
    }


def _loop_config(task: LinkPrediction) -> LoopConfig:
    config, batches = task.config.training, len(task.batches(1))
    triples = task.dataset.splits["train"][: config.epoch_triples or None]
    unsplit = math.ceil(len(triples) / config.batch_size)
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
    run: RuleRun,
    job: JobConfig,
    task: LinkPrediction,
    model: NeuralLP,
    epoch: int,
    negatives: dict[str, Ints],
) -> RuleResults:
    """Ranks the test set, and writes the model, its rules, its predictions and the results."""
    dataset, attention, folder = task.dataset, model.attention(), run.path
    config, seed = task.config.ranking, task.config.data.seed
    _, raw, filtered, _ = task.evaluate("test", attention)
    ranks = raw if job.raw else filtered
    topics = [dataset.topics[q % len(dataset.topics)] for q in task.questions("test").queries]
    results = ranks.results(topics, config, seed)
    if config.accuracy or dataset.vocabulary:
        judged = filtered if dataset.vocabulary else raw
        results.metrics["accuracy"] = judged.metrics(config, seed)["hits@1"]
    baseline = frequency_baseline(dataset, task.questions("test"), job.raw)
    results.metrics |= baseline_metrics(baseline, config, seed)

    scorer, max_degree = task.scorer("valid", attention), task.config.data.max_degree
    reasoner = Reasoner.calibrated(dataset, scorer, max_degree, epoch, negatives.get("valid"))
    if "test" in negatives:
        judge = dataclasses.replace(reasoner, triples=dataset.test_edges)
        true, false = map(judge.judge, (dataset.splits["test"], negatives["test"]))
        results.metrics["auc"] = area_under_roc(true, false)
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
            limit = config.training.eval_triples
            scores, *ranks, totals = self._task.evaluate(split, attention, limit)
            if config.model.constants or config.model.answer_prior:  # Their scale is arbitrary.
                scores = scores / np.maximum(totals, config.model.scores.thr)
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
        flags = {k: x for k, x in flags.items() if x or k not in _DIGESTED_IF_SET}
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
