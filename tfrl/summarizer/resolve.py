"""Resolves the settings of `tfrl train`, and refuses those that the run cannot take.

It merges the given flags with a resumed run's own settings, those of --init_from's model, and the
defaults that follow the corpus. Training sees only the result. This module writes nothing.
"""

import dataclasses
import functools
import logging
import shlex
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from tfrl.errors import InputError
from tfrl.interop import huggingface
from tfrl.settings import differences
from tfrl.summarizer import defaults
from tfrl.summarizer.config import PretrainedConfig, RunConfig
from tfrl.summarizer.flag_checks import (
    Flags,
    check_config,
    check_flags_suit_model,
    check_job,
    warn_of_unused_critic_flags,
)
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.pretrained import Pretrained
from tfrl.summarizer.reward_functions import Function
from tfrl.summarizer.rewards import Reward, load_reward
from tfrl.summarizer.run import Provenance, SummarizerRun, TrainResult, config_of
from tfrl.text.dataset import Dataset
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.distribute import Cluster

_log = logging.getLogger(__name__)

_AUTO_MODEL = {"hidden_dim": 96}


@dataclasses.dataclass
class TrainingPlan:
    """Everything that one start of training is to do, after all checks."""

    job: TrainingJob
    run: SummarizerRun
    origin: SummarizerRun | None  # The run whose weights it starts from: itself, another, or none.
    pretrained: Pretrained | None  # The files of that run's or of --init_from's pretrained model.
    config: RunConfig
    provenance: Provenance
    # The rewards that a Python call has given as callables, by their names in `config`.
    functions: Mapping[str, Function]
    reward: Reward | None = None  # None for a user's function that the command line does not name.
    finished: TrainResult | None = None  # The run's result, if no step is left to take.
    # The run's data, then TransferRL's target corpus if there is one. A finished run may need none.
    datasets: list[Dataset] = dataclasses.field(default_factory=list)
    starts_eval_job: bool = False

    @property
    def is_resumed(self) -> bool:
        return self.origin is self.run

    @property
    def is_trained(self) -> bool:
        """Whether the weights that it starts from are not random."""
        return bool(self.origin or self.pretrained)

    @property
    def begins_rl(self) -> bool:
        """Whether the next step is the run's first by RL."""
        latest = self.run.latest() if self.is_resumed else None
        was_rl = latest is not None and bool(config_of(latest).objective.rl_method)
        return bool(self.config.objective.rl_method) and not was_rl

    @property
    def has_references(self) -> bool:
        """Whether the training rows have reference summaries, and are not prompts alone."""
        return bool(self.datasets[0].training_tokens.abstract_lengths.any())

    @property
    def all_have_references(self) -> bool:
        """Whether that is also true of TransferRL's target corpus."""
        return all(each.training_tokens.abstract_lengths.any() for each in self.datasets)

    @property
    def training_datasets(self) -> list[Dataset]:
        """The run's data, and the target corpus if TransferRL is on."""
        return self.datasets if self.config.objective.transfers else self.datasets[:1]

    @functools.cached_property
    def corpora(self) -> list[TokenizedCorpus]:
        """The training pairs of each of those, in the model's own tokens."""
        objective = self.config.objective
        if not self.pretrained:
            if not (objective.rl_method and objective.reward.is_users):
                return [dataset.training_tokens for dataset in self.training_datasets]
            return [
                dataclasses.replace(each.training_tokens, examples=each.examples("train"))
                for each in self.training_datasets
            ]
        tokenizer = self.pretrained.tokenizer(self.config.pretrained.prompt)
        return [tokenizer.tokenize(each.examples("train")) for each in self.training_datasets]

    def offered_vocabulary(self) -> Vocabulary:
        """Returns the words of --vocab_path, or else those of the data."""
        if self.job.vocab_path:
            return Vocabulary.read(Path(self.job.vocab_path), self.job.data.reading.files.encoding)
        return self.datasets[0].vocabulary

    def offered_fingerprint(self) -> str:
        """Returns the fingerprint of the data's words, which need not be the run's own."""
        dataset, size = self.datasets[0], self.config.model.architecture.vocab_size
        if self.pretrained or not dataset.has_vocabulary:
            return ""
        return dataset.vocabulary.truncate(size).fingerprint()

    def how_to_go_on(self) -> str:
        """Returns the start of a sentence that says how to train a finished run further."""
        assert self.finished
        is_users_patience = "early_stopping_patience" not in self.run.provenance.automatic
        if self.finished.stopped_early and is_users_patience:
            return "Raise --early_stopping_patience"
        return f"Give a --max_iter above {self.finished.step}"


def resolve_training(
    given: Flags,
    has_recipe: bool,
    cluster: Cluster,
    functions: Mapping[str, Function] | None = None,
) -> TrainingPlan:
    """Returns the plan for the flags that the command line and its recipe give.

    A new run with no recipe takes the flags that are not given from its corpus. A worker other than
    the chief first waits here until the chief has written the run's folder. `functions` are any
    rewards that the flags name and that need no importing.
    """
    job = TrainingJob.from_flat({"eval_gpu_num": given.get("gpu_num", 0), **given})
    run = SummarizerRun(job.location.path)
    if cluster.is_chief:
        run.check_writable()
    else:
        cluster.barrier()
    origin = _origin(run, job)
    provenance = _provenance(run.provenance if origin is run else None, job, given)
    pretrained, provenance = _pretrained(origin, job, provenance)
    check_flags_suit_model(pretrained, given)
    config = _config(run, origin, provenance, given)
    if pretrained:
        prompt = config.pretrained.prompt or pretrained.default_prompt
        config = config.overridden({"prompt": prompt, "coverage": False})
    plan = TrainingPlan(job, run, origin, pretrained, config, provenance, functions or {})
    for_rl = defaults.rl_defaults(config.objective, plan.begins_rl, plan.is_trained)
    _choose(plan, for_rl, given, "Chosen for RL")
    check_config(plan.config, given)
    check_job(job, plan.config, bool(origin), plan.is_resumed)
    warn_of_unused_critic_flags(job, given)
    plan.finished = _finished(run, job, plan.config) if plan.is_resumed else None
    plan.reward = _reward(plan.config, given, functions)

    if job.data.data_path or job.eval or not plan.finished or _owes_evaluation(plan):
        plan.datasets = _datasets(plan)
    if not plan.finished:
        _check_data(plan)
        if not plan.has_references:
            _choose(plan, {"reward_based_eval": True}, given, "Chosen for prompts alone")
        if plan.begins_rl and plan.config.objective.transfers and plan.all_have_references:
            _choose(plan, {"target_mle": True}, given, "Chosen for TransferRL")
    if plan.is_resumed:
        _check_resume(plan)
    elif job.auto_size:
        _size_for_auto(plan, given)
    elif pretrained or (not has_recipe and "auto_size" not in given):
        _take_defaults(plan, given)
    if pretrained:
        pretrained.check_lengths(config.pretrained.prompt, plan.config.decoding.lengths)
    elif not origin:
        _advise_if_small(plan, given)
    plan.starts_eval_job = job.eval if "eval" in given else _evaluates_by_default(plan)
    _check_cluster(cluster, plan.config, run)
    return plan


def _origin(run: SummarizerRun, job: TrainingJob) -> SummarizerRun | None:
    if run.checkpoints.steps():
        return run
    if run.ranked().checkpoints.steps():
        raise InputError(
            f"{run.path} has best checkpoints but none to resume, and a new run would overwrite"
            " them. Change --exp_name, and give --init_from if you want to continue from them."
        )
    is_run = job.init_from and not huggingface.is_model(job.init_from)
    return SummarizerRun(Path(job.init_from)) if is_run else None


def _pretrained(
    origin: SummarizerRun | None, job: TrainingJob, provenance: Provenance
) -> tuple[Pretrained | None, Provenance]:
    """Returns any pretrained model's files, and the provenance with its name and revision."""
    if origin:
        name, revision = origin.provenance.base_model, origin.provenance.base_revision
        return origin.pretrained, replace(provenance, base_model=name, base_revision=revision)
    if not job.init_from:
        return None, provenance
    folder = huggingface.open_model(job.init_from)
    if folder.path.resolve() == SummarizerRun(job.location.path).pretrained_folder.resolve():
        raise InputError(f"The run would overwrite {folder.path}. Change --exp_name.")
    provenance = replace(provenance, base_model=folder.name, base_revision=folder.revision)
    return Pretrained(folder), provenance


def _provenance(resumed: Provenance | None, job: TrainingJob, given: Flags) -> Provenance:
    """Records where a new run starts from. A resumed run refuses another starting point."""

    def spellings(path: str) -> list[str]:
        if path.startswith(huggingface.SCHEME):
            return [path]
        return [path, str(Path(path).resolve())] if path else []

    starts = {"init_from": spellings(job.init_from), "embedding": spellings(job.embedding)}
    provenance = resumed or Provenance(starts)
    for name, asked in starts.items():
        recorded = provenance.starts.get(name, asked)
        if asked and not set(asked) & set(recorded):
            was = f"with --{name}={recorded[-1]}" if recorded else f"without --{name}"
            raise InputError(
                f"The run {job.location.path} was started {was}, so it cannot take"
                f" --{name}={asked[0]}. Leave that out to resume it, or change --exp_name."
            )
    if job.eval_data_path:
        provenance = replace(provenance, eval_data_path=str(Path(job.eval_data_path).absolute()))
    if "early_stopping_patience" in given:  # From now on it is the user's choice.
        automatic = [name for name in provenance.automatic if name != "early_stopping_patience"]
        provenance = replace(provenance, automatic=automatic)
    return provenance


def _config(
    run: SummarizerRun, origin: SummarizerRun | None, provenance: Provenance, given: Flags
) -> RunConfig:
    if origin is run:
        config = run.config_with(given)
        if "max_iter" in given and "early_stopping_patience" in provenance.automatic:
            config = config.overridden({"early_stopping_patience": 0})  # Train it in full.
    elif origin:  # What describes its model carries over, but not what describes its training.
        inherited = origin.config_with(given, free=["vocab_size", *PretrainedConfig().flat()])
        config = dataclasses.replace(
            RunConfig.from_flat(given),
            model=inherited.model,
            pretrained=inherited.pretrained,
            decoding=inherited.decoding,
        )
    else:
        config = RunConfig.from_flat(given)
    target = config.objective.transfer.target.partial_data_path
    return config.overridden({"partial_data_path": target and str(Path(target).absolute())})


def _reward(
    config: RunConfig, given: Flags, functions: Mapping[str, Function] | None
) -> Reward | None:
    """Loads the reward even without RL, so that a wrong name shows at once."""
    reward = load_reward(config.objective.reward, given.get("reward_function"), functions)
    if not reward and config.objective.rl_method:
        raise InputError(
            f"The run's reward is {config.objective.reward.reward_function}, which tfrl imports"
            " only if you name it. Give --reward_function again."
        )
    return reward


def _finished(run: SummarizerRun, job: TrainingJob, config: RunConfig) -> TrainResult | None:
    if job.dqn_pretrain or not (latest := run.latest()):
        return None
    result, training = TrainResult(**latest.metadata["result"]), config.training
    patience = config_of(latest).training.early_stopping_patience
    has_stopped = result.stopped_early and patience == training.early_stopping_patience
    return result if has_stopped or result.step >= training.max_iter else None


def _datasets(plan: TrainingPlan) -> list[Dataset]:
    data, target = plan.job.data, plan.config.objective.transfer.target.partial_data_path
    reading = plan.origin.reading(data) if plan.origin else data.reading
    own = plan.run.dataset(data) if plan.is_resumed else Dataset(data.data_path, reading)
    return [own, Dataset(target, reading)] if target else [own]


# The eval job.


def _has_validation(plan: TrainingPlan) -> bool:
    own, *targets = (dataset.has("valid") for dataset in plan.datasets)
    return bool(own or plan.provenance.eval_data_path) and all(targets)


def _owes_evaluation(plan: TrainingPlan) -> bool:
    """Tells whether a default run was stopped between its last checkpoint and that one's score."""
    if not plan.finished or "eval" not in plan.provenance.automatic:
        return False
    return plan.run.has_data and plan.run.ranked().state.last_step < plan.finished.step


def _evaluates_by_default(plan: TrainingPlan) -> bool:
    if "eval" not in plan.provenance.automatic or plan.job.dqn_pretrain:
        return False
    return (not plan.finished or _owes_evaluation(plan)) and _has_validation(plan)


# Settings that follow the corpus. Given flags always win.


def _size_for_auto(plan: TrainingPlan, given: Flags) -> None:
    """Chooses the sizes and the schedule of `--config=auto`."""
    corpus, sizes = plan.datasets[0].training_tokens, {}
    if not plan.origin:
        sizes = _AUTO_MODEL | defaults.model_sizes(corpus, plan.offered_vocabulary())
    lengths = plan.config.decoding.lengths.overridden({**sizes, **given})
    is_tuning = bool(plan.origin and plan.config.objective.rl_method)
    _choose(plan, sizes | defaults.schedule(len(corpus), lengths, is_tuning), given)


def _take_defaults(plan: TrainingPlan, given: Flags) -> None:
    """Chooses every flag of a run that is pretrained or has no recipe, and records which."""
    dataset, origin = plan.datasets[0], plan.origin
    corpus, is_rl = plan.corpora[0], bool(plan.config.objective.rl_method)
    is_same_corpus = origin is not None and origin.was_trained_on(dataset)
    is_continuation = is_same_corpus or bool(origin and is_rl)
    if plan.pretrained:
        chosen = defaults.pretrained_defaults(
            plan.pretrained, plan.config, corpus, given, is_same_corpus
        )
    else:
        if origin:
            chosen = defaults.fine_tuning_defaults(corpus, is_same_corpus, is_rl)
        else:
            chosen = defaults.model_defaults(corpus, plan.offered_vocabulary())
        has_groups = plan.config.objective.has_groups
        chosen |= defaults.training_defaults(len(corpus), given, is_continuation, has_groups)
    if origin and not plan.has_references:  # The prompts say nothing about the summaries' lengths.
        chosen = {k: v for k, v in chosen.items() if k not in ("max_dec_steps", "min_dec_steps")}
    if not _has_validation(plan):
        _log.info(
            "There is no validation split, so no best checkpoint is chosen and training does"
            " not stop early. `tfrl prepare` makes one."
        )
    elif given.get("eval", True):
        if eval_data_path := plan.provenance.eval_data_path:
            dataset = Dataset(eval_data_path, plan.datasets[0].options)
        config, examples = plan.config.overridden({**chosen, **given}), dataset.examples("valid")
        chosen = {"eval": True} | defaults.eval_defaults(config, len(examples), given) | chosen
        pairs = sum(not example.is_prompt for example in examples)
        chosen |= defaults.guard_defaults(config, pairs, given)
    automatic = _choose(plan, chosen, given)
    check_config(plan.config, {})
    if given.get("eval"):
        automatic.append("eval")
    plan.provenance = replace(plan.provenance, automatic=automatic)


def _advise_if_small(plan: TrainingPlan, given: Flags) -> None:
    """Recommends a pretrained model for a corpus that is too small to learn a language from."""
    if (pairs := len(plan.corpora[0])) < defaults.ENOUGH_FROM_SCRATCH:
        names = "data_path", *plan.job.data.reading.flat(), "eval_data_path", "log_root"
        arguments = {name: given[name] for name in names if name in given}
        arguments["exp_name"] = f"{plan.job.location.exp_name}-t5"
        _log.info(
            "%s pairs are few to learn from scratch. For English, a pretrained model is likely to"
            " do better, with tfrl's `pretrained` extra:\n  tfrl train --init_from=%s %s",
            f"{pairs:,}",
            defaults.SMALL_PRETRAINED_MODEL,
            shlex.join(f"--{name}={value}" for name, value in arguments.items()),
        )


def _choose(
    plan: TrainingPlan, chosen: Flags, given: Flags, label: str = "Sized to the corpus"
) -> list[str]:
    """Sets and logs the chosen flags that are not given, and returns their names."""
    if chosen := {name: value for name, value in chosen.items() if name not in given}:
        _log.info("%s: %s", label, " ".join(f"--{k}={v}" for k, v in chosen.items()))
    plan.config = plan.config.overridden(chosen)
    return list(chosen)


# Checks.


def _check_data(plan: TrainingPlan) -> None:
    """Refuses data that the objective cannot use."""
    objective = plan.config.objective
    for dataset, corpus in zip(plan.training_datasets, plan.corpora, strict=True):
        is_prompts = not corpus.abstract_lengths.any()
        if is_prompts and (objective.sampling.scheduled_sampling or not objective.rl_method):
            raise InputError(
                f"{dataset.path} has no reference summaries, and maximum likelihood needs them. If"
                " a column holds them, give it as --abstract_field. Otherwise train by RL alone,"
                " with --group_baseline=rloo and your own --reward_function."
            )
        if objective.rl_method and (is_prompts or objective.reward.is_users):
            assert plan.reward
            plan.reward.check_data(corpus.examples or dataset.examples("train"), dataset.path)


def _check_resume(plan: TrainingPlan) -> None:
    """Refuses another reward or vocabulary, and any change to a run that is finished."""
    run, job, config = plan.run, plan.job, plan.config
    latest = run.latest()
    assert latest
    before, after = config_of(latest).objective, config.objective
    # A run that comes from maximum likelihood may take up any reward.
    if before.rl_method and after.rl_method and before.reward.name != after.reward.name:
        raise InputError(
            f"The run {run.path} differs: its {differences(before.reward.flat(), after.flat())}."
            f" Give that one, or change --exp_name and give --init_from={run.path}."
        )
    if not plan.pretrained:
        _check_vocabulary(plan)
    if not plan.finished:
        return
    # Another architecture has been refused already, and the eval job does use its own flags.
    free = [*config.model.architecture.flat(), *(config.evaluation.flat() if job.eval else ())]
    if config.training.max_iter == plan.finished.step:  # The given end is where the run stands.
        free += ["max_iter", "early_stopping_patience"]
    run.check_changes(config, plan.how_to_go_on(), free)
    is_known = bool(run.provenance.data_digest) or run.has_data
    if job.data.data_path and is_known and not run.was_trained_on(plan.datasets[0]):
        raise InputError(
            f"The run {run.path} is finished, and was trained on other pairs than"
            f" --data_path={job.data.data_path} has. {plan.how_to_go_on()} to continue with these,"
            " or change --exp_name to start a new run."
        )


def _check_vocabulary(plan: TrainingPlan) -> None:
    run, job, size = plan.run, plan.job, plan.config.model.architecture.vocab_size
    if job.vocab_path:
        if clash := run.vocabulary.difference(plan.offered_vocabulary().truncate(size)):
            raise InputError(
                f"{job.vocab_path} is not the vocabulary of {run.path}, whose {clash}."
                " Leave it out."
            )
        return
    if job.keep_vocabulary or not plan.datasets or not plan.datasets[0].has_vocabulary:
        return
    # A run that began with other words may go on with the data that it began with.
    if run.settings.data_vocabulary in (None, plan.offered_fingerprint()):
        return
    if clash := run.vocabulary.difference(plan.offered_vocabulary().truncate(size)):
        raise InputError(
            f"{plan.datasets[0].path} has another vocabulary than {run.path}, whose {clash}. Add"
            f" --keep_vocabulary, or change --exp_name and give --init_from={run.path}."
        )


def _check_cluster(cluster: Cluster, config: RunConfig, run: SummarizerRun) -> None:
    size, accumulation_steps = config.training.batch_size, config.training.accumulate_steps
    if size % (parts := cluster.replicas * accumulation_steps):
        raise InputError(
            f"--batch_size={size} does not split evenly over {cluster.replicas} device(s) and"
            f" --accumulate_steps={accumulation_steps}. Make it a multiple of {parts}."
        )
    if cluster.is_chief:
        return
    if not run.checkpoints.folder.is_dir():
        raise InputError(f"{run.path} is not the first worker's folder. Share one --log_root.")
    is_finished = max(run.checkpoints.steps(), default=0) >= config.training.max_iter
    if not is_finished and (clash := differences(run.config.flat(), config.flat())):
        raise InputError(f"The first worker differs: its {clash}. Give all the same flags.")
