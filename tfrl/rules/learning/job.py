"""`neural-lp` from start to end: settle the configuration, train, and write the outputs."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.errors import InputError
from tfrl.files.atomic import write_text
from tfrl.rules.asking import reasoner
from tfrl.rules.config import Job, ModelConfig, RunConfig
from tfrl.rules.data.dataset import SPLITS, Dataset, load
from tfrl.rules.data.graph import Ints
from tfrl.rules.learning.domains import choose_domains
from tfrl.rules.learning.model import Controller
from tfrl.rules.learning.runs import History, Run, history, named_checkpoint
from tfrl.rules.learning.task import Task
from tfrl.rules.learning.training import train
from tfrl.rules.outputs import pickles, predictions, rule_files
from tfrl.rules.outputs.results import Result
from tfrl.rules.scoring.attention import Attention
from tfrl.run.checkpoints import Checkpoint, by_path
from tfrl.run.folder import check_free, check_links, locked
from tfrl.run.signals import stop_requests
from tfrl.settings import differences

_log = logging.getLogger(__name__)

_OUTPUTS = (*rule_files.FILES, *predictions.FILES, "vocab_embed.pckl")


def learn(folder: Path, job: Job, flags: Mapping[str, Any]) -> Result:
    """`flags` override the settings of a resumed run, and the defaults of a new one."""
    check_links(folder)
    check_free(folder, "rule learner")
    run = Run(folder)
    stored, resumed = run.stored_flags(), run.checkpoints.latest()
    foreign = bool(job.from_model_ckpt) and (job.no_train or not resumed)
    origin = named_checkpoint(job.from_model_ckpt) if foreign else resumed
    config = _settle(stored, origin, flags)
    if job.get_vocab_embed and not config.data.query_is_language:
        raise InputError("--get_vocab_embed needs --query_is_language.")
    dataset = _load(config, origin)
    if resumed and resumed.note["data"] != dataset.fingerprint():
        raise InputError(
            f"The run {folder} was trained on other triples or splits. Change --exp_name, and give"
            f" --from_model_ckpt={folder} to start from its weights."
        )
    task = Task(dataset, config)
    counts = task.survey()
    domains = _domains(dataset, config.model, origin)
    model = _controller(dataset, config, domains)
    if origin:
        origin.restore(by_path(model.variables))

    with locked(folder, "rule learner"):
        run.write_settings(config, job)
        past = history(resumed)
        if not job.no_train:
            with stop_requests() as stop:
                past = train(run, task, model, resumed, _identity(config, dataset, domains), stop)
        if not (foreign and job.no_train) and (best := run.best(past)):
            origin = best
            origin.restore(by_path(model.variables))
        epoch = origin.step if origin else 0
        _log.info("Results come from %s.", f"epoch {epoch}" if epoch else "untrained weights")
        attention = model.attention()
        result = _test(task, attention, job.raw)
        _write_outputs(run, job, task, model, attention, epoch)
        _write_logs(run, past, epoch, result)
    timing = {"seconds_per_epoch": past.seconds_per_epoch(), "epochs": len(past.epochs)}
    counts |= {"skipped_steps": past.skipped_steps()}
    return Result(result.figures | timing | {"best_epoch": epoch} | counts, result.per_relation)


def _settle(
    stored: Mapping[str, Any], origin: Checkpoint | None, flags: Mapping[str, Any]
) -> RunConfig:
    model = origin.note["model"] if origin else {}
    config = RunConfig.from_flat({**model, **stored, **flags})
    fixed = {name: value for name, value in model.items() if name not in config.model.scores.flat()}
    if clash := differences(fixed, config.flat()):
        raise InputError(
            f"The trained model differs: its {clash}. Leave those flags out, or train a new run"
            " under another --exp_name."
        )
    if not config.data.datadir:
        raise InputError("--datadir is required.")
    return config


def _load(config: RunConfig, origin: Checkpoint | None) -> Dataset:
    if not origin:
        return load(config.data)
    relations, words = origin.note["relations"], origin.note["words"]
    dataset = load(config.data, relations, words)
    if new := dataset.relations[len(relations) :] or (dataset.vocabulary or [])[len(words) :]:
        raise InputError(
            f"{config.data.datadir}: the trained model lacks {', '.join(map(repr, new[:5]))}. Train"
            " a new run under another --exp_name."
        )
    return dataset


def _domains(dataset: Dataset, config: ModelConfig, origin: Checkpoint | None) -> Ints | None:
    if not config.type_check:
        return None
    return (
        np.array(origin.note["domains"]) if origin else choose_domains(dataset, config.domain_size)
    )


def _controller(dataset: Dataset, config: RunConfig, domains: Ints | None) -> Controller:
    model = config.model
    width = model.vocab_embed_size if dataset.vocabulary else model.query_embed_size
    shape = len(dataset.vocabulary or ()) or dataset.query_count, width
    return Controller(
        model, dataset.words(), shape, len(dataset.relations), domains, config.data.seed
    )


def _identity(config: RunConfig, dataset: Dataset, domains: Ints | None) -> dict[str, Any]:
    """What a checkpoint's weights mean, and what they were trained on."""
    return {
        "model": config.model.flat() | {"query_is_language": config.data.query_is_language},
        "relations": dataset.relations,
        "words": dataset.vocabulary or [],
        "domains": None if domains is None else domains.tolist(),
        "data": dataset.fingerprint(),
    }


def _test(task: Task, attention: Attention, raw: bool) -> Result:
    config, dataset = task.config, task.dataset
    standings = task.evaluate("test", attention)
    ranks = standings.raw if raw else standings.filtered
    figures = ranks.figures(config.ranking, config.data.seed)
    if config.ranking.accuracy:
        figures["accuracy"] = standings.raw.figures(config.ranking, config.data.seed)["hits@1"]
    if dataset.vocabulary:
        figures["accuracy"] = standings.filtered.figures(config.ranking, config.data.seed)["hits@1"]
    topics = [dataset.topics[q % len(dataset.topics)] for q in task.questions("test").queries]
    return Result(figures, ranks.figures_by(topics, config.ranking, config.data.seed))


def _write_outputs(
    run: Run, job: Job, task: Task, model: Controller, attention: Attention, epoch: int
) -> None:
    dataset, config = task.dataset, task.config
    validator = task.scorer("valid", attention)
    stored = reasoner.Reasoner.of(dataset, validator, config.data.max_degree, epoch)
    for name in _OUTPUTS:  # None may stay behind to describe an earlier model.
        (run.path / name).unlink(missing_ok=True)
    stored.write(run.path)
    if not job.no_rules:
        rule_files.write_rules(run.path, dataset, validator, job.rule_thr)
    if not job.no_preds:
        predictions.write_predictions(run.path, task, attention, job.max_preds, job.get_phead)
    if job.get_vocab_embed:
        pickles.write_vocabulary(run.path, model.embedding.numpy(), dataset.vocabulary or [])


def _write_logs(run: Run, past: History, epoch: int, result: Result) -> None:
    result.write(run.path)
    figures = ", ".join(f"{name} {value:.4f}" for name, value in result.figures.items())
    write_text(run.path / "log.txt", f"{past.log()}Test, from epoch {epoch}: {figures}.\n")
    examples = [run.examples(number + 1) for number in range(len(past.epochs))]
    pickles.write_results(run.path, examples, SPLITS)
