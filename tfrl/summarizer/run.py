"""A summarizer's run folder. docs/reference/data.md lists its files."""

import contextlib
import dataclasses
import functools
import glob
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.guards import locked
from tfrl.files.writing import complete_rows, write_rows, write_text
from tfrl.interop.huggingface import ModelFolder, is_model
from tfrl.settings import differences
from tfrl.summarizer import networks
from tfrl.summarizer.best_checkpoints import BestCheckpoints
from tfrl.summarizer.config import RewardConfig, RunConfig
from tfrl.summarizer.data import WordTokenizer
from tfrl.summarizer.pretrained import Pretrained
from tfrl.summarizer.seq2seq import Seq2Seq, Tokenizer
from tfrl.text.config import CorpusOptions, DataOptions
from tfrl.text.dataset import Dataset
from tfrl.text.detokenizer import Orthography
from tfrl.text.tokenized import Hashes, article_hashes, corpus_digest
from tfrl.text.tokenizer import VERSION as TOKENIZER_VERSION
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, Unreadable
from tfrl.training.run_dir import RunDir, RunKind, run_flags

_log = logging.getLogger(__name__)


class Provenance(msgspec.Struct, frozen=True):
    """How a run came about. Runs of the first release have the defaults, which mean unknown."""

    # For --init_from and --embedding: the path as it was typed and as it resolved, or nothing.
    starts: dict[str, list[str]] = {}
    data_digest: str = ""  # Of the training pairs that it was last given.
    automatic: list[str] = []  # The flags that `train` chose, because there was no --config.
    eval_data_path: str = ""
    skips_eval: bool = False  # Whether a default run went on without its eval job.
    resplit_dataset: str = ""  # One that these weights were trained on under an unknown split.
    base_model: str = ""  # The pretrained model that the weights come from, as it was named.
    base_revision: str = ""  # Its commit, if it was downloaded.
    columns: dict[str, str] = {}  # The flags that chose its data's columns.


class RunSettings(msgspec.Struct):
    """What `settings.json` holds."""

    tokenizer: int  # Its version.
    data_path: str
    flags: dict[str, Any]
    # The fingerprint of the words that the run's data offered, which need not be the run's own.
    data_vocabulary: str | None = None
    provenance: Provenance | None = None


@dataclasses.dataclass
class TrainResult:
    """Where a run stands. Each checkpoint stores it, and `train --json` prints it."""

    step: int = 0
    loss: float | None = None  # Of the last step that was applied, without the coverage term.
    seconds_per_step: float = 0.0
    critic_updates: int = 0
    skipped_steps: int = 0
    stopped_early: bool = False
    truncated_articles: int | None = None  # Of the training pairs. None if they were not counted.
    truncated_summaries: int | None = None


@dataclasses.dataclass(frozen=True)
class Chosen:
    """The checkpoint to use a run with."""

    checkpoint: Checkpoint
    folder: str  # "eval" or "train"


_ARTICLES = Format("tfrl training articles", 1, dict[str, Any])
_ARTICLES_FILE = "training_articles.npz"
_TOKENIZER = Format("tfrl tokenizer", TOKENIZER_VERSION, dict[str, Any])


class SummarizerRun(RunDir):
    """The folder that a summarizer's trainer, eval job and critic share.

    The trainer writes `train/`, the eval job `eval/`, and the critic `dqn/`. Each has its lock.
    """

    FORMAT = Format("tfrl summarizer run", 1, RunSettings)
    SETTINGS_FILES = ("settings.json", "config.txt", _ARTICLES_FILE)
    # Its critic may have started first.
    SIGNS_OF_USE = tuple(sign for sign in RunDir.SIGNS_OF_USE if not sign.startswith("dqn/"))

    def __init__(self, path: Path) -> None:
        if path.parts[:1] == ("hf:",):  # As a path, `hf://OWNER/NAME` has lost a slash.
            name = "hf://" + "/".join(path.parts[1:])
            raise InputError(
                f"{name} is no run, and this needs one. Use `tfrl summarize --model={name}`,"
                f" or make a run of it with `tfrl train --init_from={name}`."
            )
        super().__init__(path, RunKind("train", length_flag="max_iter"))
        self.eval_folder = path / "eval"
        self.pretrained_folder = path / "pretrained"
        self.events_folder = self.checkpoints.folder
        self.samples_file = self.checkpoints.folder / "samples.jsonl"
        self._starts = CheckpointManager(self.checkpoints.folder / "start")

    # Settings.

    @functools.cached_property
    def settings(self) -> RunSettings:
        if not self.settings_file.is_file():
            raise self.no_checkpoint()
        settings: RunSettings = self.FORMAT.read(self.settings_file)
        _TOKENIZER.check_version(settings.tokenizer, self.settings_file)
        return settings

    def stored_flags(self) -> dict[str, Any]:
        return self.settings.flags

    @property
    def config(self) -> RunConfig:
        return self.load_config(RunConfig)

    @property
    def provenance(self) -> Provenance:
        return self.settings.provenance or Provenance()

    def config_with(self, given: Mapping[str, Any], free: Collection[str] = ()) -> RunConfig:
        """Returns the run's settings, except for the given flags.

        It refuses a change of the architecture, except in the settings that are named in `free`.
        """
        stored = RewardConfig.from_flat(self.stored_flags())
        asked = RewardConfig(given.get("reward_function", stored.reward_function))
        if asked.functions != stored.functions:
            given = {"reward_weights": "", **given}  # The run's weights are of its own rewards.
        config = self.load_config(RunConfig, given)
        before, after = (
            x.model.architecture.resolved() | x.pretrained.flat() for x in (self.config, config)
        )
        fixed = {name: value for name, value in before.items() if name not in free}
        if clash := differences(fixed, after):
            raise InputError(
                f"The run {self.path} differs: its {clash}. Leave those flags out, or train a new"
                " run from scratch."
            )
        if self.pretrained:
            self.pretrained.check_lengths(config.pretrained.prompt, config.decoding.lengths)
        return config

    def write_settings(
        self,
        config: RunConfig,
        data_path: str,
        data_vocabulary: str = "",
        provenance: Provenance = Provenance(),  # noqa: B008
    ) -> None:
        """Writes `settings.json`, and the flags again as the originals' `config.txt`."""
        flags = config.flat()
        self.settings = RunSettings(
            TOKENIZER_VERSION, data_path, flags, data_vocabulary, provenance
        )
        self.FORMAT.write(self.settings_file, self.settings)
        shown = flags | {"prompt": repr(flags["prompt"])}  # It may hold line breaks.
        write_text(self.path / "config.txt", "".join(f"{k}\t{v}\n" for k, v in shown.items()))

    def check_writable(self) -> None:
        if self._is_tensorflow_1():
            raise self.no_checkpoint()
        if is_model(str(self.path)):
            raise InputError(f"{self.path} holds a model's config.json. Change --exp_name.")
        super().check_writable()

    # The tokenizer, and a pretrained model's files.

    @functools.cached_property
    def pretrained(self) -> Pretrained | None:
        """The run's own copy of its pretrained model, or None for a pointer-generator."""
        if not self.provenance.base_model:
            return None
        if not self.pretrained_folder.is_dir():
            raise InputError(
                f"{self.pretrained_folder} is missing, and the run needs it. Copy the whole run."
            )
        return Pretrained(ModelFolder(self.pretrained_folder, str(self.pretrained_folder)))

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.read(self.path / "vocab", "utf-8")

    @functools.cached_property
    def orthography(self) -> Orthography:
        return Orthography.read(self.path / "orthography.json")

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self.pretrained:
            return self.pretrained.tokenizer(self.config.pretrained.prompt)
        return WordTokenizer(self.vocabulary, self.orthography)

    def write_text_files(self, vocabulary: Vocabulary, orthography: Orthography) -> None:
        """Writes a new run's tokenizer, and its words as labels for TensorBoard's projector."""
        self.tokenizer = WordTokenizer(vocabulary, orthography)
        self.tokenizer.save(self.path)
        labels = "".join(f"{word}\n" for word in vocabulary.words)
        write_text(self.checkpoints.folder / "vocab_metadata.tsv", labels)
        self.vocabulary, self.orthography = vocabulary, orthography

    # The data.

    @property
    def data_path(self) -> str:
        return self.settings.data_path

    @property
    def has_data(self) -> bool:
        """Whether the run's data is still where it was."""
        path = self.data_path
        return bool(path and (os.path.exists(path) or glob.glob(path)))  # noqa: PTH110, PTH207

    def dataset(self, data: DataOptions) -> Dataset:
        """Returns the dataset that `data` names, or else the run's own."""
        if not data.data_path and self.data_path and not self.has_data:
            raise InputError(f"The run's data, {self.data_path}, is gone. Give --data_path.")
        return Dataset(data.data_path or self.data_path, self.reading(data))

    def reading(self, data: DataOptions) -> CorpusOptions:
        """Returns the options with which to read `data`.

        The run's own data is read by the column flags that it was trained with, unless `data` gives
        other ones.
        """
        target = self.stored_flags().get("partial_data_path")
        paths = self.data_path, self.provenance.eval_data_path, target
        own = [Path(path).resolve() for path in paths if path]
        if data.data_path and Path(data.data_path).resolve() not in own:
            return data.reading
        stored = dict(self.provenance.columns)
        if data.reading.prompts_only:
            stored.pop("abstract_field", None)
        return data.reading.overridden(stored | data.reading.column_flags())

    def was_trained_on(self, dataset: Dataset) -> bool:
        """Tells whether the run last trained on these pairs. Without a digest, paths decide."""
        if digest := self.provenance.data_digest:
            return digest == corpus_digest(dataset.training_tokens)
        return dataset.path.resolve() == Path(self.data_path).resolve()

    def training_articles(self) -> Hashes | None:
        """Returns the hashes of the articles that these weights have seen, if they are stored."""
        if not (file := self.path / _ARTICLES_FILE).exists():
            return None
        hashes = _ARTICLES.read_arrays(file)[1].get("hashes")
        if hashes is None or (hashes.dtype, hashes.ndim) != (np.uint64, 1):
            raise _ARTICLES.damaged(file)
        return np.asarray(hashes)

    def write_training_articles(self, hashes: Hashes) -> None:
        _ARTICLES.write_arrays(self.path / _ARTICLES_FILE, {}, {"hashes": np.unique(hashes)})

    def trained_articles(self, options: CorpusOptions) -> Hashes:
        """Returns the hashes of the articles that the run's weights have seen, as far as is known.

        A run of the first release recorded none, so its data is read again if it is still there.
        """
        if (recorded := self.training_articles()) is not None:
            return recorded
        if self.has_data:
            try:
                return article_hashes(Dataset(self.data_path, options).training_tokens)
            except InputError as error:
                _log.warning(
                    "The articles that %s was trained on are unknown. %s", self.path, error
                )
        return np.zeros(0, np.uint64)

    def resplit_dataset(self) -> str:
        """Returns the dataset whose held-out splits may hold training articles, or nothing.

        That is a first-release run's own dataset, if `prepare` has changed it since.
        """
        if self.training_articles() is not None:
            return self.provenance.resplit_dataset
        folder = Path(self.data_path)
        if not self.data_path or not (folder / "dataset.json").is_file():
            return ""
        size, own = self.config.model.architecture.vocab_size, self.vocabulary
        offered = Dataset(self.data_path, CorpusOptions()).vocabulary.truncate(size)
        # The same words can come from another split, but hardly with the same counts.
        has_other_counts = (
            offered.counts.keys() == own.counts.keys() and offered.counts != own.counts
        )
        has_other_words = self.settings.data_vocabulary not in (None, offered.fingerprint())
        return str(folder.resolve()) if has_other_words or has_other_counts else ""

    # Checkpoints.

    def latest(self) -> Checkpoint | None:
        """Returns the checkpoint that this process's training started from. It is read once."""
        return self._resumed

    def forget_latest(self) -> None:
        """Frees that checkpoint's arrays, which are three times the size of the model."""
        vars(self).pop("_resumed", None)

    @functools.cached_property
    def _resumed(self) -> Checkpoint | None:
        return self.checkpoints.latest()

    def save(self, checkpoint: Checkpoint, seconds: float) -> None:
        """Saves a checkpoint, and keeps the scheduled one that it follows for the eval job."""
        self.checkpoints.save(checkpoint, keep=checkpoint.metadata.get("follows"))

    def write_start(self, checkpoint: Checkpoint | None) -> None:
        """Keeps the weights that RL starts from, or with None removes any earlier ones."""
        if checkpoint:
            self._starts.write(checkpoint)
        if checkpoint or self.has_start:
            self._starts.keep([checkpoint.step] if checkpoint else [])

    @property
    def has_start(self) -> bool:
        return bool(self._starts.steps())

    def start(self) -> Checkpoint:
        """Returns the weights that the model had at the first RL step."""
        if not self.has_start:
            raise InputError(
                f"{self._starts.folder} is missing, and the KL penalty needs it. Copy the whole"
                " run, or give --kl_weight=0."
            )
        return self._starts.read(self._starts.steps()[-1])

    def drop_samples_after(self, step: int) -> None:
        """Removes the logged samples of steps that were lost, and will be taken again."""
        if self.samples_file.is_file():
            rows = (row for row in complete_rows(self.samples_file) if isinstance(row, dict))
            kept = [row for row in rows if isinstance(row.get("step"), int) and row["step"] <= step]
            write_rows(self.samples_file, kept)

    def ranked(self) -> BestCheckpoints:
        """Returns the eval job's best checkpoints, as they are now."""
        return BestCheckpoints(self.eval_folder)

    def choose(self, prefer_best: bool = True) -> Chosen:
        """Returns the best checkpoint of the run's present objective, or else its latest."""
        best = self.ranked()
        newest = max(self.checkpoints.steps(), default=0)
        is_behind = newest > best.state.last_step
        # Such a run counts on the eval job to leave out the checkpoints that have moved too far.
        is_guarded = self.config.objective.has_kl_penalty and self.config.evaluation.max_rouge_drop
        is_outdated = best.state.objective != self.config.objective_name or (
            is_behind and self.provenance.skips_eval and not is_guarded
        )
        if prefer_best and not is_outdated:
            for step in best.ranking():
                try:
                    checkpoint = best.checkpoints.read(step)
                except Unreadable as error:
                    _log.warning("%s. Trying the next best.", error)
                    continue
                path = best.checkpoints.path(step)
                _log.info("Using %s, the best by %s.", path, best.deciding_metric)
                best.warn_if_beyond_limits(step)
                if is_behind and self._awaits_score(best.state.last_step):
                    command = f"tfrl eval --once {run_flags(self.path)}"
                    _log.warning("Step %d has not been evaluated. Run `%s`.", newest, command)
                return Chosen(checkpoint, "eval")
        if (latest := self.checkpoints.latest(networks.WEIGHTS)) is None:
            raise self.no_checkpoint()
        _log.info("Using %s, the latest.", self.checkpoints.path(latest.step))
        if prefer_best and is_guarded:
            _log.warning(
                "It may be beyond --max_rouge_drop. To choose a checkpoint that is not, run `tfrl"
                " eval --once %s` with your --reward_function.",
                run_flags(self.path),
            )
        return Chosen(latest, "train")

    def _awaits_score(self, last_scored: int) -> bool:
        """Tells whether a checkpoint is unscored. One that is only for resuming does not count."""
        with contextlib.suppress(Unreadable):
            if (newest := self.checkpoints.latest(only=())) and "follows" in newest.metadata:
                return bool((newest.metadata["follows"] or 0) > last_scored)
        return True

    def load_model(self, checkpoint: Checkpoint) -> Seq2Seq:
        """Returns the network as the checkpoint saved it. Coverage may have been switched since."""
        loaded = self.build_model(config_of(checkpoint))
        checkpoint.restore(networks.checkpointed(loaded))
        return loaded

    def build_model(self, config: RunConfig, precision: str = "float32") -> Seq2Seq:
        """Returns the run's network, for a checkpoint to fill."""
        if self.pretrained:
            return self.pretrained.load(config.pretrained, precision, only_frozen=True)
        return networks.build_model(config.model, self.tokenizer.vocab_size, precision)

    def restore_best(self) -> int:
        """Takes training back to the best checkpoint, and returns its step.

        The optimizer starts afresh, and the latest checkpoint is set aside.
        """
        if not (steps := self.ranked().ranking()):
            raise InputError(
                f"The run {self.path} has no best checkpoint. Run `tfrl eval --once"
                f" {run_flags(self.path)}` first."
            )
        with self.lock(), locked(self.eval_folder, "eval job"):
            best = self.ranked()
            checkpoint = best.checkpoints.read(steps[0])
            if latest := self.checkpoints.latest():
                aside = CheckpointManager(self.checkpoints.folder / "superseded")
                aside.write(latest)
                _log.info("The latest checkpoint is kept as %s.", aside.path(latest.step))
            metadata = checkpoint.metadata | {"last": True}
            self.checkpoints.save(dataclasses.replace(checkpoint, metadata=metadata))
            best.go_back_to(checkpoint.step)
        return checkpoint.step

    def no_checkpoint(self) -> InputError:
        """Returns the error for a run that has nothing to load."""
        if self._is_tensorflow_1():
            return InputError(
                f"{self.path} has TensorFlow 1 checkpoints. Make a run of one under another"
                " --exp_name, with `tfrl import-checkpoint`."
            )
        if is_model(str(self.path)):
            return InputError(
                f"{self.path} is a pretrained model, and this needs a run. Make one of it with"
                f" `tfrl train --init_from={self.path}`."
            )
        cause = (
            "has no checkpoint" if self.path.is_dir() else "does not exist, so has no checkpoint"
        )
        return InputError(
            f"The run {self.path} {cause}. Check the path, or run `tfrl train"
            f" {run_flags(self.path)}`."
        )

    def _is_tensorflow_1(self) -> bool:
        return any(self.checkpoints.folder.glob("*.meta"))


def checkpoint_metadata(config: RunConfig, result: TrainResult, is_last: bool) -> dict[str, Any]:
    """Returns a checkpoint's metadata. `is_last` tells the eval job that no later one will come."""
    return {"flags": config.flat(), "result": vars(result), "last": is_last}


def config_of(checkpoint: Checkpoint) -> RunConfig:
    """Returns the settings that a checkpoint was trained with."""
    return RunConfig.from_flat(checkpoint.metadata["flags"])
