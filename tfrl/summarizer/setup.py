"""What a resumed run may not change, beside its architecture.

What a training job starts from: its settings, data, vocabulary and weights, all checked.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from tfrl.errors import InputError
from tfrl.summarizer import defaults
from tfrl.summarizer import defaults as sizing
from tfrl.summarizer.best_checkpoints import BestModels
from tfrl.summarizer.config import RunConfig, TrainingJob
from tfrl.summarizer.config_checks import check
from tfrl.summarizer.networks import remap_vocabulary
from tfrl.summarizer.rewards import Reward, allowed_reward
from tfrl.summarizer.run import (
    Provenance,
    SummarizerRun,
    config_of,
    resplit_dataset,
    trained_articles,
)
from tfrl.text.dataset import Dataset
from tfrl.text.tokenized import TokenizedCorpus, article_hashes, corpus_digest
from tfrl.text.vocabulary import Vocabulary, read_embeddings
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.devices import CPU
from tfrl.training.run_dir import refuse_unused_changes

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Result:
    step: int = 0
    loss: float | None = None  # The last applied step's, without the coverage term.
    seconds_per_step: float = 0.0
    critic_updates: int = 0
    skipped_steps: int = 0
    stopped_early: bool = False
    truncated_articles: int | None = None  # Of the training pairs. None if they were not counted.
    truncated_summaries: int | None = None


@dataclasses.dataclass(frozen=True)
class Materials:
    corpora: list[TokenizedCorpus]  # A second is TransferRL's target.
    reward: Reward | None  # For RL.
    start: Checkpoint | None
    is_resumed: bool  # Whether `start` is the run's own.
    embeddings: ArrayLike | None


def provenance(resumed: SummarizerRun | None, job: TrainingJob) -> Provenance:
    """Record where a new run starts from. A resumed run refuses another starting point."""
    starts = {
        name: [path, str(Path(path).resolve())] if path else []
        for name, path in (("init_from", job.init_from), ("embedding", job.embedding))
    }
    record = resumed.provenance if resumed else Provenance(starts)
    for name, asked in starts.items():
        recorded = record.starts.get(name, asked)
        if asked and not set(asked) & set(recorded):
            was = f"with --{name}={recorded[-1]}" if recorded else f"without --{name}"
            raise InputError(
                f"The run {job.location.path} was started {was}, so it cannot take"
                f" --{name}={asked[0]}. Leave that out to resume it, or change --exp_name."
            )
    if job.eval_data_path:
        path = str(Path(job.eval_data_path).absolute())
        return msgspec.structs.replace(record, eval_data_path=path)
    return record


def check_unchanged(
    run: SummarizerRun, job: TrainingJob, config: RunConfig, dataset: Dataset | None, result: Result
) -> None:
    """Refuse a change to a finished run, since no step would be trained with it."""
    # Another architecture has been refused already, and the eval job does use its own flags.
    exempt = config.model.architecture.flat() | (config.evaluation.flat() if job.eval else {})
    asked = {name: value for name, value in config.flat().items() if name not in exempt}
    if config.training.max_iter == result.step:  # The given end is where the run stands.
        del asked["max_iter"], asked["early_stopping_patience"]
    remedy = how_to_go_on(run, result)
    refuse_unused_changes(run.path, run.config.flat(), asked, remedy)
    if dataset and job.data.data_path and not _is_own_data(run, dataset):
        raise InputError(
            f"The run {run.path} is finished, and was trained on other pairs than"
            f" --data_path={job.data.data_path} has. {remedy} to go on with these, or change"
            " --exp_name to start a new run."
        )


def how_to_go_on(run: SummarizerRun, result: Result) -> str:
    if result.stopped_early and "early_stopping_patience" not in run.provenance.automatic:
        return "Raise --early_stopping_patience"
    return f"Give a --max_iter above {result.step}"


def _is_own_data(run: SummarizerRun, dataset: Dataset) -> bool:
    if digest := run.provenance.data_digest:
        return digest == corpus_digest(dataset.training_tokens)
    return not run.has_data or dataset.path.resolve() == Path(run.data_path).resolve()


def check_reward(run: SummarizerRun, trained: RunConfig, asked: RunConfig) -> None:
    """A run that comes from maximum likelihood may take up any."""
    before, after = (config.objective.reward.reward_function for config in (trained, asked))
    if trained.objective.rl_method and asked.objective.rl_method and before != after:
        raise InputError(
            f"The run {run.path} differs: its reward_function is {before}, not {after}. Give that"
            f" one, or change --exp_name and give --init_from={run.path}."
        )


def check_vocabulary(run: SummarizerRun, job: TrainingJob, dataset: Dataset | None) -> None:
    size = run.config.model.architecture.vocab_size
    if job.vocab_path:
        given = Vocabulary.read(Path(job.vocab_path), job.data.reading.files.encoding)
        if clash := run.vocabulary.difference(given.truncate(size)):
            raise InputError(
                f"{job.vocab_path} is not the vocabulary of {run.path}, whose {clash}."
                " Leave it out."
            )
    elif (
        dataset
        and not job.keep_vocabulary
        and run.data_vocabulary not in (None, offered_words(dataset, size))
        and dataset.has_vocabulary
        and (clash := run.vocabulary.difference(dataset.vocabulary.truncate(size)))
    ):
        raise InputError(
            f"{dataset.path} has another vocabulary than {run.path}, whose {clash}. Add"
            f" --keep_vocabulary, or change --exp_name and give --init_from={run.path}."
        )


def offered_words(dataset: Dataset, size: int) -> str:
    """Their fingerprint. A run that began with other words may go on with this same data."""
    return dataset.vocabulary.truncate(size).fingerprint() if dataset.has_vocabulary else ""


_SIZED_MODEL = {"hidden_dim": 96}


class Setup:
    def __init__(self, job: TrainingJob, overrides: Mapping[str, Any], has_recipe: bool) -> None:
        """`overrides` are the given flags. The rest come from the run, if it is resumed.

        A new run that has no recipe takes the rest from its corpus.
        """
        self.job, self.run = job, SummarizerRun(job.location.path)
        self._origin = _origin(self.run, job)
        self._is_resumed = self._origin is self.run
        self.provenance = provenance(self.run if self._is_resumed else None, job)
        if "early_stopping_patience" in overrides:  # From now on it is the user's choice.
            automatic = [x for x in self.provenance.automatic if x != "early_stopping_patience"]
            self.provenance = msgspec.structs.replace(self.provenance, automatic=automatic)
        self.config = self._config(overrides)
        _check_job(job, self.config, self._origin, self._is_resumed)
        self._reward = _reward(self.config, overrides)
        self.datasets: list[Dataset] = []  # A finished run needs none.
        if job.data.data_path or job.eval or not self.finished or self._owes_evaluation():
            self.datasets = self._datasets()
        if self._own:
            dataset = next(iter(self.datasets), None)
            check_reward(self.run, config_of(self._own), self.config)
            check_vocabulary(self.run, job, dataset)
            if self.finished:
                check_unchanged(self.run, job, self.config, dataset, self.finished)
        elif job.auto_size:
            self.config = self._sized(overrides)
        elif not has_recipe:
            self._take_defaults(overrides)
        # Whether this command starts the eval job.
        self.evaluates = job.eval if "eval" in overrides else self._evaluates_by_default()

    def _datasets(self) -> list[Dataset]:
        data, target = self.job.data, self.config.objective.transfer.target.partial_data_path
        own = self.run.dataset(data) if self._is_resumed else Dataset(data.data_path, data.reading)
        return [own, Dataset(target, data.reading)] if target else [own]

    @functools.cached_property
    def finished(self) -> Result | None:
        """The run's result, if nothing is left to do."""
        if not self._own or self.job.dqn_pretrain:
            return None
        result, training = Result(**self._own.metadata["result"]), self.config.training
        patience = config_of(self._own).training.early_stopping_patience
        has_stopped = result.stopped_early and patience == training.early_stopping_patience
        return result if has_stopped or result.step >= training.max_iter else None

    def _owes_evaluation(self) -> bool:
        """Whether a default run was stopped between its last checkpoint and that one's score."""
        if not self._own or "eval" not in self.provenance.automatic:
            return False
        return self.run.has_data and BestModels(self.run.eval_folder).last_step < self._own.step

    def _has_validation(self) -> bool:
        own, *targets = (dataset.has("valid") for dataset in self.datasets)
        return bool(own or self.provenance.eval_data_path) and all(targets)

    def _evaluates_by_default(self) -> bool:
        if "eval" not in self.provenance.automatic or self.job.dqn_pretrain:
            return False
        return (not self.finished or self._owes_evaluation()) and self._has_validation()

    def write_folder(self) -> Materials:
        """A fault in the data shows before anything is written."""
        corpora, dataset = self._corpora(), self.datasets[0]
        if not self._is_resumed:
            vocabulary = self._vocabulary()
            self.run.write_text_files(vocabulary, dataset.orthography(vocabulary))
        materials, size = self._materials(corpora), self.config.model.architecture.vocab_size
        hashes = [article_hashes(corpus) for corpus in corpora]
        resplit = resplit_dataset(self._origin) if self._origin else ""
        if self._origin:
            hashes.append(trained_articles(self._origin, self.job.data.reading))
        self.run.write_training_articles(np.concatenate(hashes))
        words = offered_words(dataset, size)
        provenance = msgspec.structs.replace(
            self.provenance,
            data_digest=corpus_digest(corpora[0]),
            resplit_dataset=resplit,
            skips_eval="eval" in self.provenance.automatic and not self.evaluates,
        )
        self.run.write_settings(self.config, str(dataset.path.absolute()), words, provenance)
        return materials

    def read_folder(self) -> Materials:
        """For workers other than the one that writes it."""
        return self._materials(self._corpora())

    def _materials(self, corpora: list[TokenizedCorpus]) -> Materials:
        start, vectors, vocabulary = self._own, None, self.run.vocabulary
        if self._origin and not self._is_resumed:
            best = self._origin.choose().checkpoint
            start = remap_vocabulary(best, self._origin.vocabulary, vocabulary)
        elif self.job.embedding and not self._origin:
            width, files = self.config.model.architecture.emb_dim, self.job.data.reading.files
            vectors = read_embeddings(Path(self.job.embedding), vocabulary, width, files.encoding)
        return Materials(corpora, self._reward, start, self._is_resumed, vectors)

    @functools.cached_property
    def _own(self) -> Checkpoint | None:
        return self.run.checkpoints.latest() if self._is_resumed else None

    def _corpora(self) -> list[TokenizedCorpus]:
        return [
            data.training_tokens for data in self.datasets[: 1 + self.config.objective.transfers]
        ]

    def _config(self, overrides: Mapping[str, Any]) -> RunConfig:
        """What describes another run's model carries over, but not what describes its training."""
        if self._is_resumed:
            config = self.run.config_with(overrides)
            if "max_iter" in overrides and "early_stopping_patience" in self.provenance.automatic:
                config = config.overridden({"early_stopping_patience": 0})  # Train it in full.
        elif self._origin:
            inherited = self._origin.config_with(overrides, free=["vocab_size"])
            config = RunConfig.from_flat(overrides)
            config = dataclasses.replace(config, model=inherited.model, decoding=inherited.decoding)
        else:
            config = RunConfig.from_flat(overrides)
        check(config, overrides)
        target = config.objective.transfer.target.partial_data_path
        return config.overridden({"partial_data_path": target and str(Path(target).absolute())})

    def _sized(self, overrides: Mapping[str, Any]) -> RunConfig:
        """Flags that are given stay."""
        tokens, sizes = self.datasets[0].training_tokens, {}
        if not self._origin:
            sizes = _SIZED_MODEL | sizing.model_sizes(tokens, self._offered_vocabulary())
        lengths = self.config.decoding.lengths.overridden({**sizes, **overrides})
        is_tuning = bool(self._origin and self.config.objective.rl_method)
        sizes |= sizing.schedule(len(tokens), lengths, is_tuning)
        sizes = {name: value for name, value in sizes.items() if name not in overrides}
        _log.info("Sized to the corpus: %s", " ".join(f"--{k}={v}" for k, v in sizes.items()))
        return self.config.overridden(sizes)

    def _take_defaults(self, given: Mapping[str, Any]) -> None:
        """Choose every flag that is not given, and remember which those were."""
        tokens, is_rl = self.datasets[0].training_tokens, bool(self.config.objective.rl_method)
        is_same = self._origin is not None and self._is_corpus_of(self._origin)
        if self._origin:
            chosen = defaults.fine_tuning_defaults(tokens, is_same, is_rl)
        else:
            chosen = defaults.model_defaults(tokens, self._offered_vocabulary())
        is_continuation = is_same or bool(self._origin and is_rl)
        chosen |= defaults.training_defaults(len(tokens), given, is_continuation)
        if not self._has_validation():
            _log.info(
                "There is no validation split, so no best checkpoint is chosen and training does"
                " not stop early. `tfrl prepare` makes one."
            )
        elif given.get("eval", True):
            config = self.config.overridden({**chosen, **given})
            examples = self._validation_size()
            chosen |= {"eval": True} | defaults.eval_defaults(config, examples, given)
        chosen = {name: value for name, value in chosen.items() if name not in given}
        _log.info("Sized to the corpus: %s", " ".join(f"--{k}={v}" for k, v in chosen.items()))
        self.config = self.config.overridden(chosen)
        check(self.config, {})
        automatic = [*chosen, *(["eval"] if given.get("eval") else [])]
        self.provenance = msgspec.structs.replace(self.provenance, automatic=automatic)

    def _is_corpus_of(self, origin: SummarizerRun) -> bool:
        dataset = self.datasets[0]
        if digest := origin.provenance.data_digest:
            return digest == corpus_digest(dataset.training_tokens)
        return dataset.path.resolve() == Path(origin.data_path).resolve()

    def _validation_size(self) -> int:
        path = self.provenance.eval_data_path
        dataset = Dataset(path, self.job.data.reading) if path else self.datasets[0]
        return len(dataset.examples("valid"))

    def _vocabulary(self) -> Vocabulary:
        """Another run's words stay on its own data, or where the data brings none."""
        size, origin, dataset = (
            self.config.model.architecture.vocab_size,
            self._origin,
            self.datasets[0],
        )
        if origin and not self.job.vocab_path:
            is_same = dataset.path.resolve() == Path(origin.data_path).resolve()
            is_same &= size == origin.config.model.architecture.vocab_size
            if self.job.keep_vocabulary or is_same or not dataset.has_vocabulary:
                return origin.vocabulary.truncate(size)
        return self._offered_vocabulary().truncate(size)

    def _offered_vocabulary(self) -> Vocabulary:
        if self.job.vocab_path:
            return Vocabulary.read(Path(self.job.vocab_path), self.job.data.reading.files.encoding)
        return self.datasets[0].vocabulary


def _origin(run: SummarizerRun, job: TrainingJob) -> SummarizerRun | None:
    """The run whose weights training starts from: itself, another, or none."""
    if run.is_tensorflow_1:
        raise run.no_checkpoint()
    if run.checkpoints.steps():
        return run
    if BestModels(run.eval_folder).keeper.steps():
        raise InputError(
            f"{run.path} has best checkpoints but none to resume, and a new run would spoil them."
            " Change --exp_name; --init_from can continue from them."
        )
    return SummarizerRun(Path(job.init_from)) if job.init_from else None


def _check_job(
    job: TrainingJob, config: RunConfig, origin: SummarizerRun | None, is_resumed: bool
) -> None:
    needs_critic = {
        "critic_address": job.critic.critic_address,
        "critic_id": job.critic.critic_id,
        "dqn_pretrain": job.dqn_pretrain,
    }
    for name, is_given in needs_critic.items():
        if is_given and not config.objective.actor.ac_training:
            raise InputError(f"--{name} is given without --ac_training. Add it, or drop both.")
    if job.keep_vocabulary and (job.vocab_path or not origin):
        raise InputError(
            "--keep_vocabulary needs --init_from or a run to resume, and no --vocab_path."
        )
    if job.dqn_gpu_num != CPU and not config.objective.actor.ac_training:
        _log.warning("Without --ac_training, --dqn_gpu_num has no effect.")
    if job.dqn_pretrain_steps != TrainingJob().dqn_pretrain_steps and not job.dqn_pretrain:
        _log.warning("Without --dqn_pretrain, --dqn_pretrain_steps has no effect.")
    if job.embedding and is_resumed:
        _log.info("The run has its embeddings already, so --embedding is not read again.")
    elif job.embedding and origin:
        raise InputError("--embedding would replace what --init_from has learnt. Give one of them.")


def _reward(config: RunConfig, overrides: Mapping[str, Any]) -> Reward | None:
    """A given one is loaded without RL too, so that a wrong name shows at once."""
    settings = config.objective.reward
    reward = allowed_reward(settings, overrides)
    if not reward and config.objective.rl_method:
        raise InputError(
            f"The run's reward is {settings.reward_function}, and code is never loaded on a run"
            " folder's word. Give --reward_function again."
        )
    return reward if config.objective.rl_method else None
