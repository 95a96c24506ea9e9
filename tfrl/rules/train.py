"""`neural-lp` from start to end: settle the configuration, train, and write the outputs."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.errors import InputError
from tfrl.files.guards import check_free, check_links, locked
from tfrl.files.writing import write_text
from tfrl.rules import config as run_settings
from tfrl.rules import ranking, reasoner, rules
from tfrl.rules import run as provenance
from tfrl.rules.config import Job, ModelConfig, RankingConfig, RunConfig, ScoreConfig, TripleOptions
from tfrl.rules.dataset import Dataset, choose_domains
from tfrl.rules.graph import Ints
from tfrl.rules.learner import Identity, Task, train_epochs
from tfrl.rules.model import NeuralLP, build_model
from tfrl.rules.ranking import Ranks, RuleResults
from tfrl.rules.readers import SPLITS
from tfrl.rules.run import History, Run, history, named_checkpoint, run_of
from tfrl.rules.scores import Attention
from tfrl.settings import differences
from tfrl.training.checkpoints import Checkpoint, by_path
from tfrl.training.processes import stop_requests
from tfrl.training.run_dir import check_kind, refuse_unused_changes

_log = logging.getLogger(__name__)

_OUTPUTS = (*rules.FILES, *ranking.PREDICTION_FILES, "vocab_embed.pckl")
# These say how to read the data or how to report, and so apply to a finished run too.
_NOT_TRAINING = {"datadir", "print_per_batch", *TripleOptions().flat(), *RankingConfig().flat()}
# These are training flags, but --no_train can also score a trained model with other values.
_SCORING = {"max_degree", *ScoreConfig().flat()}
_SPLITTING = ("seed", "valid_fraction", "test_fraction", "relations", "no_extra_facts")


def learn(
    folder: Path, job: Job, flags: Mapping[str, Any], has_recipe: bool = False
) -> RuleResults:
    """Train, resume or evaluate the run in `folder`, and write its outputs.

    `flags` override the settings of a resumed run, and the defaults of a new one. Whatever is
    refused is refused before anything is written.
    """
    check_links(folder)
    check_kind(folder, run_settings.FORMAT.name)
    check_free(folder, "rule learner")
    run = Run(folder)
    stored, resumed = run.stored_flags(), run.checkpoints.latest()
    foreign = bool(job.from_model_ckpt) and (job.no_train or not resumed)
    origin = named_checkpoint(job.from_model_ckpt) if foreign else resumed
    config = _settle(stored, origin, flags)
    if job.get_vocab_embed and not config.data.query_is_language:
        raise InputError("--get_vocab_embed needs --query_is_language.")
    if not has_recipe:  # One flag may override a recipe's choice, and leave others of it unused.
        _refuse_idle_flags(config, flags, stored)
    start = _start(run, job, resumed)
    kept = _check_changes(run, job, config, stored, history(resumed)) if resumed else {}
    dataset = _load(folder, config, stored, origin, resumed)
    domains = _domains(dataset, config.model, origin)
    origin_run = run_of(job.from_model_ckpt) if foreign else folder
    trained = provenance.trained_triples(dataset, origin, origin_run)
    identity = Identity(_note(config, dataset, domains) | {"from_model_ckpt": start}, trained)
    dataset = provenance.without_trained(dataset, trained, config.data.datadir)
    task = Task(dataset, config)
    counts = task.survey()
    model = build_model(identity.note, dataset.topics, config.data.seed)
    if origin:
        origin.restore(by_path(model.variables))

    with locked(folder, "rule learner"):
        run.write_settings(config, job, kept)
        past = history(resumed)
        if not job.no_train:
            with stop_requests() as stop:
                past = train_epochs(run, task, model, resumed, identity, stop)
        if not (foreign and job.no_train) and (best := run.best(past)):
            origin = best
            origin.restore(by_path(model.variables))
        epoch = origin.step if origin else 0
        _log.info("Results come from %s.", f"epoch {epoch}" if epoch else "untrained weights")
        attention = model.attention()
        result, ranks = _test(task, attention, job.raw)
        _write_outputs(run, job, task, model, attention, epoch, ranks)
        _write_logs(run, past, epoch, result)
    timing = {"seconds_per_epoch": past.seconds_per_epoch(), "epochs": len(past.epochs)}
    counts |= {"skipped_steps": past.skipped_steps()}
    return RuleResults(
        result.metrics | timing | {"best_epoch": epoch} | counts, result.per_relation
    )


def _settle(
    stored: Mapping[str, Any], origin: Checkpoint | None, flags: Mapping[str, Any]
) -> RunConfig:
    model = origin.metadata["model"] if origin else {}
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


def _refuse_idle_flags(
    config: RunConfig, flags: Mapping[str, Any], stored: Mapping[str, Any]
) -> None:
    """Refuse a new value for a flag that only another architecture or loss would read."""
    settings, before = config.flat(), RunConfig.from_flat(stored).flat()
    for name, switch, value in (
        ("rank", "architecture", "drum"),
        ("sharpness", "loss", "contrastive"),
    ):
        if flags.get(name, before[name]) != before[name] and settings[switch] != value:
            raise InputError(f"--{name} needs --{switch}={value}. Give both, or neither.")


def _start(run: Run, job: Job, resumed: Checkpoint | None) -> str | None:
    """Return the checkpoint that the run started from: "" for none, and None if that is not known.

    A resumed run is refused another one, which it would ignore.
    """
    given = job.from_model_ckpt and str(Path(job.from_model_ckpt).resolve()).removesuffix(".index")
    if not resumed:
        return given
    recorded: str | None = resumed.metadata.get("from_model_ckpt")
    home = Run(run.path.resolve())
    own = (home.path, home.checkpoints.folder, home.checkpoints.path(resumed.step))
    if job.no_train or not given or Path(given) in own:
        return recorded
    if recorded not in (None, given):
        raise InputError(
            f"The run {run.path} started from {recorded or 'random weights'}, and would resume"
            f" without --from_model_ckpt={job.from_model_ckpt}. Leave that flag out to resume, or"
            " change --exp_name to start from that checkpoint."
        )
    return given


def _check_changes(
    run: Run, job: Job, config: RunConfig, stored: Mapping[str, Any], past: History
) -> dict[str, Any]:
    """Refuse changed training flags if no epoch would be trained with them.

    Returns the stored settings that this command may differ from, but must not replace.
    """
    training, epochs = config.training, len(past.epochs)
    if not (job.no_train or past.is_finished(training)):
        return {}
    scoring = _SCORING & stored.keys() if job.no_train else set()
    allowed = _NOT_TRAINING | scoring
    if training.max_epoch == epochs:  # That ends a run where it stands.
        allowed |= {"max_epoch"}
    limits = ["--max_epoch"] * (epochs >= training.max_epoch)
    limits += ["--min_epoch"] * past.has_stalled(training)
    steps = [f"raise {' and '.join(limits)} above {epochs}"] * bool(limits)
    remedy = " and ".join(["leave out --no_train"] * job.no_train + steps).capitalize()
    asked = {name: value for name, value in config.flat().items() if name not in allowed}
    refuse_unused_changes(run.path, stored, asked, remedy)
    return {name: stored[name] for name in scoring}


def _load(
    folder: Path,
    config: RunConfig,
    stored: Mapping[str, Any],
    origin: Checkpoint | None,
    resumed: Checkpoint | None,
) -> Dataset:
    """Load the graph, and refuse one that the weights or the resumed run do not fit."""
    dataset = provenance.load_for(config.data, origin)
    if origin:
        relations, words = origin.metadata["relations"], origin.metadata["words"]
        if new := dataset.relations[len(relations) :] or (dataset.vocabulary or [])[len(words) :]:
            raise InputError(
                f"{config.data.datadir}: the trained model lacks {', '.join(map(repr, new[:5]))}."
                " Train a new run under another --exp_name."
            )
    if resumed and resumed.metadata["data"] != dataset.fingerprint():
        changed = [name for name in _SPLITTING if config.flat()[name] != stored.get(name)]
        cause = "".join(f", with --{name}={stored.get(name)}" for name in changed if stored)
        raise InputError(
            f"The run {folder} was trained on other triples or splits{cause}. Change --exp_name,"
            f" and give --from_model_ckpt={shlex.quote(str(folder))} to start from its weights."
        )
    return dataset


def _domains(dataset: Dataset, config: ModelConfig, origin: Checkpoint | None) -> Ints | None:
    if not config.type_check:
        return None
    return (
        np.array(origin.metadata["domains"])
        if origin
        else choose_domains(dataset, config.domain_size)
    )


def _note(config: RunConfig, dataset: Dataset, domains: Ints | None) -> dict[str, Any]:
    """What a checkpoint's weights mean, and what they were trained on."""
    return {
        "model": config.model.flat() | {"query_is_language": config.data.query_is_language},
        "relations": dataset.relations,
        "words": dataset.vocabulary or [],
        "domains": None if domains is None else domains.tolist(),
        "data": dataset.fingerprint(),
        "shuffled": dataset.shuffled,
    }


def _test(task: Task, attention: Attention, raw: bool) -> tuple[RuleResults, Ranks]:
    """Return the test figures, and the ranks behind them."""
    config, dataset = task.config, task.dataset
    standings = task.evaluate("test", attention)
    ranks = standings.raw if raw else standings.filtered
    figures = ranks.figures(config.ranking, config.data.seed)
    if config.ranking.accuracy:
        figures["accuracy"] = standings.raw.figures(config.ranking, config.data.seed)["hits@1"]
    if dataset.vocabulary:
        figures["accuracy"] = standings.filtered.figures(config.ranking, config.data.seed)["hits@1"]
    topics = [dataset.topics[q % len(dataset.topics)] for q in task.questions("test").queries]
    result = RuleResults(figures, ranks.figures_by(topics, config.ranking, config.data.seed))
    return result, ranks.settled(config.ranking, config.data.seed)


def _write_outputs(
    run: Run,
    job: Job,
    task: Task,
    model: NeuralLP,
    attention: Attention,
    epoch: int,
    ranks: Ranks,
) -> None:
    dataset, config = task.dataset, task.config
    validator = task.scorer("valid", attention)
    stored = reasoner.Reasoner.of(dataset, validator, config.data.max_degree, epoch)
    for name in _OUTPUTS:  # None may stay behind to describe an earlier model.
        (run.path / name).unlink(missing_ok=True)
    stored.write(run.path)
    if not job.no_rules:
        rules.write_rules(run.path, dataset, validator, job.rule_thr)
    if not job.no_preds:
        ranking.write_predictions(run.path, task, attention, job, ranks)
    if job.get_vocab_embed:
        rules.write_vocabulary(run.path, model.embedding.numpy(), dataset.vocabulary or [])


def _write_logs(run: Run, past: History, epoch: int, result: RuleResults) -> None:
    result.write(run.path)
    figures = ", ".join(f"{name} {value:.4f}" for name, value in result.metrics.items())
    write_text(run.path / "log.txt", f"{past.log()}Test, from epoch {epoch}: {figures}.\n")
    examples = [run.examples(number + 1) for number in range(len(past.epochs))]
    rules.write_results(run.path, examples, SPLITS)
