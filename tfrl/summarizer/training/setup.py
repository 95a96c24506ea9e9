"""What a training job starts from: its settings, data, vocabulary and weights, all checked."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.run.checkpoints import Checkpoint
from tfrl.run.config import CPU
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.evaluation.best import BestModels
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.objectives.checks import check
from tfrl.summarizer.rewards.paying import Reward, allowed_reward
from tfrl.summarizer.runs import Run, config_of
from tfrl.summarizer.training import resuming, sizing
from tfrl.summarizer.training.carrying import carried_over
from tfrl.summarizer.training.fitting import Materials
from tfrl.summarizer.training.trainer import Result
from tfrl.text.dataset import Dataset
from tfrl.text.embeddings import read_embeddings
from tfrl.text.tokenized import Tokenized
from tfrl.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

_SIZED_MODEL = {"hidden_dim": 96}


class Setup:
    def __init__(self, job: TrainingJob, overrides: Mapping[str, Any]) -> None:
        """`overrides` are `RunConfig` settings. The rest come from the run, if it is resumed."""
        self.job, self.run = job, Run(job.location.path)
        self._origin = _origin(self.run, job)
        self._is_resumed = self._origin is self.run
        self.config = self._config(overrides)
        _check_job(job, self.config, self._origin, self._is_resumed)
        self._reward = _reward(self.config, overrides)
        self.datasets: list[Dataset] = []  # A finished run needs none.
        if job.data.data_path or job.eval or not self.finished:
            self.datasets = self._datasets()
        if self._own:
            resuming.check_reward(self.run, config_of(self._own), self.config)
            resuming.check_vocabulary(self.run, job, next(iter(self.datasets), None))
        elif job.auto_size:
            self.config = self._sized(overrides)

    def _datasets(self) -> list[Dataset]:
        data, target = self.job.data, self.config.objective.transfer.target.partial_data_path
        own = self.run.dataset(data) if self._is_resumed else Dataset(data.data_path, data.reading)
        return [own, Dataset(target, data.reading)] if target else [own]

    @functools.cached_property
    def finished(self) -> Result | None:
        """The run's result, if nothing is left to do."""
        if not self._own or self.job.dqn_pretrain:
            return None
        result, training = Result(**self._own.note["result"]), self.config.training
        patience = config_of(self._own).training.early_stopping_patience
        if result.stopped_early and patience == training.early_stopping_patience:
            _log.info("The run stopped early. Raise --early_stopping_patience to go on.")
        elif result.step >= training.max_iter:
            _log.info("The run is at step %d. Raise --max_iter to go on.", result.step)
        else:
            return None
        return result

    def write_folder(self) -> Materials:
        """A fault in the data shows before anything is written."""
        corpora, dataset = self._corpora(), self.datasets[0]
        if not self._is_resumed:
            vocabulary = self._vocabulary()
            self.run.write_text_files(vocabulary, dataset.orthography(vocabulary))
        materials, size = self._materials(corpora), self.config.model.architecture.vocab_size
        words = resuming.offered_words(dataset, size)
        self.run.write_settings(self.config, str(dataset.path.absolute()), words)
        return materials

    def read_folder(self) -> Materials:
        """For workers other than the one that writes it."""
        return self._materials(self._corpora())

    def _materials(self, corpora: list[Tokenized]) -> Materials:
        start, vectors, vocabulary = self._own, None, self.run.vocabulary
        if self._origin and not self._is_resumed:
            best = self._origin.choose().checkpoint
            start = carried_over(best, self._origin.vocabulary, vocabulary)
        elif self.job.embedding and not self._origin:
            width, files = self.config.model.architecture.emb_dim, self.job.data.reading.files
            vectors = read_embeddings(Path(self.job.embedding), vocabulary, width, files.encoding)
        return Materials(corpora, self._reward, start, self._is_resumed, vectors)

    @functools.cached_property
    def _own(self) -> Checkpoint | None:
        return self.run.checkpoints.latest() if self._is_resumed else None

    def _corpora(self) -> list[Tokenized]:
        return [
            data.training_tokens for data in self.datasets[: 1 + self.config.objective.transfers]
        ]

    def _config(self, overrides: Mapping[str, Any]) -> RunConfig:
        """What describes another run's model carries over, but not what describes its training."""
        if self._is_resumed:
            config = self.run.config_with(overrides)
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
        is_tuning = bool(self._origin and self.config.objective.policy)
        sizes |= sizing.schedule(len(tokens), lengths, is_tuning)
        sizes = {name: value for name, value in sizes.items() if name not in overrides}
        _log.info("Sized to the corpus: %s", " ".join(f"--{k}={v}" for k, v in sizes.items()))
        return self.config.overridden(sizes)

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
                return origin.vocabulary.cut(size)
        return self._offered_vocabulary().cut(size)

    def _offered_vocabulary(self) -> Vocabulary:
        if self.job.vocab_path:
            return Vocabulary.read(Path(self.job.vocab_path), self.job.data.reading.files.encoding)
        return self.datasets[0].vocabulary


def _origin(run: Run, job: TrainingJob) -> Run | None:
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
    return Run(Path(job.init_from)) if job.init_from else None


def _check_job(job: TrainingJob, config: RunConfig, origin: Run | None, is_resumed: bool) -> None:
    needs_critic = {"critic_address": job.critic.critic_address, "dqn_pretrain": job.dqn_pretrain}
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
    if not reward and config.objective.policy:
        raise InputError(
            f"The run's reward is {settings.reward_function}, and code is never loaded on a run"
            " folder's word. Give --reward_function again."
        )
    return reward if config.objective.policy else None
