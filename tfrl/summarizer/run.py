"""A summarizer's run folder. docs/data.md lists what it holds.

Keeping the articles that a run was trained on out of its test scores.

Taking training back to the eval job's best checkpoint.
"""

import contextlib
import dataclasses
import functools
import glob
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tfrl.errors import InputError
from tfrl.files.documents import DictFormat
from tfrl.files.guards import check_links, locked
from tfrl.files.writing import replacing, write_text
from tfrl.settings import differences
from tfrl.summarizer import networks
from tfrl.summarizer.best_checkpoints import BestModels
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.data import WordTokenizer
from tfrl.summarizer.seq2seq import Seq2Seq, Tokenizer
from tfrl.text import tokenizer
from tfrl.text.config import CorpusOptions, DataOptions
from tfrl.text.dataset import Dataset
from tfrl.text.detokenizer import Orthography
from tfrl.text.examples import Example
from tfrl.text.tokenized import Hashes, TokenizedCorpus, article_hashes
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, Unreadable, by_path
from tfrl.training.run_dir import check_kind, run_flags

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


_FORMAT = DictFormat(
    "tfrl summarizer run",
    1,
    {
        "tokenizer": int,
        "data_path": str,
        "flags": dict[str, Any],
        "data_vocabulary": str | None,
        "provenance": Provenance | None,
    },
)
_ARTICLES = DictFormat("tfrl training articles", 1)
_ARTICLES_FILE = "training_articles.npz"
_TOKENIZER = DictFormat("tfrl tokenizer", tokenizer.VERSION)


@dataclasses.dataclass(frozen=True)
class Chosen:
    checkpoint: Checkpoint
    folder: str  # "eval" or "train"


class SummarizerRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = CheckpointManager(path / "train")
        self.eval_folder = path / "eval"

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        if not (self.path / "settings.json").is_file():
            raise self.no_checkpoint()
        settings = _FORMAT.read(self.path / "settings.json")
        _TOKENIZER.check_version(settings["tokenizer"], self.path / "settings.json")
        return settings

    @property
    def config(self) -> RunConfig:
        return RunConfig.from_flat(self._settings["flags"])

    @property
    def data_path(self) -> str:
        return str(self._settings["data_path"])

    @property
    def data_vocabulary(self) -> str | None:
        """The fingerprint of the words that its data offered, which need not be its own."""
        return self._settings.get("data_vocabulary")

    @property
    def provenance(self) -> Provenance:
        return self._settings["provenance"] or Provenance()

    def training_articles(self) -> Hashes | None:
        """The hashes of every article that these weights were trained on, if they were recorded."""
        if not (file := self.path / _ARTICLES_FILE).exists():
            return None
        hashes = _ARTICLES.read_arrays(file)[1].get("hashes")
        if hashes is None or (hashes.dtype, hashes.ndim) != (np.uint64, 1):
            raise _ARTICLES.damaged(file)
        return np.asarray(hashes)

    def write_training_articles(self, hashes: Hashes) -> None:
        _ARTICLES.write_arrays(self.path / _ARTICLES_FILE, {}, {"hashes": np.unique(hashes)})

    def check_writable(self) -> None:
        check_links(self.path)
        check_kind(self.path, _FORMAT.name)

    @property
    def has_data(self) -> bool:
        path = self.data_path
        return bool(path and (os.path.exists(path) or glob.glob(path)))  # noqa: PTH110, PTH207

    def dataset(self, data: DataOptions) -> Dataset:
        """The given one, else the run's own."""
        if not data.data_path and self.data_path and not self.has_data:
            raise InputError(f"The run's data, {self.data_path}, is gone. Give --data_path.")
        return Dataset(data.data_path or self.data_path, data.reading)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.read(self.path / "vocab", "utf-8")

    @functools.cached_property
    def orthography(self) -> Orthography:
        return Orthography.read(self.path / "orthography.json")

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return WordTokenizer(self.vocabulary, self.orthography)

    @property
    def is_tensorflow_1(self) -> bool:
        return any(self.checkpoints.folder.glob("*.meta"))

    def no_checkpoint(self) -> InputError:
        if self.is_tensorflow_1:
            return InputError(
                f"{self.path} has TensorFlow 1 checkpoints. Make a run of one under another"
                " --exp_name, with `tfrl import-checkpoint`."
            )
        cause = (
            "has no checkpoint" if self.path.is_dir() else "does not exist, so has no checkpoint"
        )
        return InputError(
            f"The run {self.path} {cause}. Check the path, or run `tfrl train"
            f" {run_flags(self.path)}`."
        )

    def config_with(self, overrides: Mapping[str, Any], free: Collection[str] = ()) -> RunConfig:
        """The run's settings with some changed. Of its architecture, only the `free` can be."""
        config = self.config.overridden(overrides)
        before, after = self.config.model.architecture, config.model.architecture
        fixed = {name: value for name, value in before.resolved().items() if name not in free}
        if clash := differences(fixed, after.resolved()):
            raise InputError(
                f"The run {self.path} differs: its {clash}. Leave those flags out, or train a new"
                " run from scratch."
            )
        return config

    def write_text_files(self, vocabulary: Vocabulary, orthography: Orthography) -> None:
        self.tokenizer = WordTokenizer(vocabulary, orthography)
        self.tokenizer.save(self.path)
        labels = "".join(f"{word}\n" for word in vocabulary.words)
        write_text(self.checkpoints.folder / "vocab_metadata.tsv", labels)
        self.vocabulary, self.orthography = vocabulary, orthography

    def write_settings(
        self,
        config: RunConfig,
        data_path: str,
        data_vocabulary: str = "",
        provenance: Provenance = Provenance(),  # noqa: B008
    ) -> None:
        flags = config.flat()
        self._settings = {
            "tokenizer": tokenizer.VERSION,
            "data_path": data_path,
            "flags": flags,
            "data_vocabulary": data_vocabulary,
            "provenance": provenance,
        }
        _FORMAT.write(self.path / "settings.json", msgspec.to_builtins(self._settings))
        write_text(self.path / "config.txt", "".join(f"{k}\t{v}\n" for k, v in flags.items()))

    @contextlib.contextmanager
    def settings_on_trial(self) -> Iterator[None]:
        """Put a resumed run's settings back if the block fails before it saves a checkpoint."""
        steps = self.checkpoints.steps()
        files = [self.path / name for name in ("settings.json", "config.txt", _ARTICLES_FILE)]
        before = {file: file.read_bytes() for file in files if file.exists()}
        try:
            yield
        except BaseException:
            if steps and self.checkpoints.steps() == steps:
                with contextlib.suppress(OSError):  # The first failure is the one to report.
                    for file in files:
                        _put_back(file, before.get(file))
            raise

    def choose(self, prefer_best: bool = True) -> Chosen:
        """The best checkpoint of the run's present kind of training, else its latest."""
        best = BestModels(self.eval_folder)
        newest = max(self.checkpoints.steps(), default=0)
        is_behind = newest > best.last_step
        is_outdated = best.objective != self.config.objective_name or (
            is_behind and self.provenance.skips_eval
        )
        if prefer_best and not is_outdated:
            for step in best.ranking():
                try:
                    checkpoint = best.keeper.read(step)
                except Unreadable as error:
                    _log.warning("%s. Trying the next best.", error)
                    continue
                _log.info("Using %s, the best by %s.", best.keeper.path(step), best.metric)
                if is_behind and self._awaits_score(best.last_step):
                    command = f"tfrl eval --once {run_flags(self.path)}"
                    _log.warning("Step %d has not been evaluated. Run `%s`.", newest, command)
                return Chosen(checkpoint, "eval")
        if (latest := self.checkpoints.latest(networks.WEIGHTS)) is None:
            raise self.no_checkpoint()
        _log.info("Using %s, the latest.", self.checkpoints.path(latest.step))
        return Chosen(latest, "train")

    def _awaits_score(self, last_scored: int) -> bool:
        """A checkpoint between the scheduled ones is only for resuming, and is not ranked."""
        with contextlib.suppress(Unreadable):
            if (newest := self.checkpoints.latest(only=())) and "follows" in newest.metadata:
                return bool((newest.metadata["follows"] or 0) > last_scored)
        return True

    def load_model(self, checkpoint: Checkpoint) -> Seq2Seq:
        """As it was when the checkpoint was saved: coverage may have been switched since."""
        loaded = networks.build_model(config_of(checkpoint).model, self.tokenizer.vocab_size)
        checkpoint.restore(by_path(loaded.variables))
        return loaded


def config_of(checkpoint: Checkpoint) -> RunConfig:
    return RunConfig.from_flat(checkpoint.metadata["flags"])


def _put_back(file: Path, content: bytes | None) -> None:
    if content is None:
        file.unlink(missing_ok=True)
        return
    with replacing(file) as output:
        output.write(content)


def trained_articles(run: SummarizerRun, options: CorpusOptions) -> Hashes:
    """Return the hashes of the articles that the run's weights have seen, as far as is known.

    A run of the first release recorded none, so its data is read again if it is still there.
    """
    if (recorded := run.training_articles()) is not None:
        return recorded
    if run.has_data:
        try:
            return article_hashes(Dataset(run.data_path, options).training_tokens)
        except InputError as error:
            _log.warning("The articles that %s was trained on are unknown. %s", run.path, error)
    return np.zeros(0, np.uint64)


def unseen_examples(
    run: SummarizerRun, dataset: Dataset, examples: list[Example], options: CorpusOptions
) -> list[Example]:
    """Return the examples that the run was not trained on, or refuse if none are left."""
    if (resplit := resplit_dataset(run)) and dataset.path.resolve().is_relative_to(resplit):
        raise InputError(
            f"{resplit} has changed since the model of {run.path} was trained on it, so its"
            " held-out splits may hold training articles. Give other data as --data_path."
        )
    hashes = article_hashes(TokenizedCorpus.from_examples(examples, dataset.pretokenized))
    is_seen = np.isin(hashes, trained_articles(run, options))
    if is_seen.all():
        raise InputError(
            f"{run.path} was trained on all {len(examples):,} of these articles of {dataset.path},"
            " so they cannot test it. Give held-out data as --data_path, or score them as"
            " training data with --split=train."
        )
    if is_seen.any():
        counts = int(is_seen.sum()), len(examples)
        _log.warning("The run was trained on %d of the %d articles. They are left out.", *counts)
    return [example for example, seen in zip(examples, is_seen, strict=True) if not seen]


def resplit_dataset(run: SummarizerRun) -> str:
    """Return the dataset whose held-out splits may hold the run's training articles, or nothing.

    That is a first-release run's own dataset, if `prepare` has changed it since.
    """
    if run.training_articles() is not None:
        return run.provenance.resplit_dataset
    folder = Path(run.data_path)
    if not run.data_path or not (folder / "dataset.json").is_file():
        return ""
    size, own = run.config.model.architecture.vocab_size, run.vocabulary
    offered = Dataset(run.data_path, CorpusOptions()).vocabulary.truncate(size)
    # The same words can come from another split, but hardly with the same counts.
    has_other_counts = offered.counts.keys() == own.counts.keys() and offered.counts != own.counts
    has_other_words = run.data_vocabulary not in (None, offered.fingerprint())
    return str(folder.resolve()) if has_other_words or has_other_counts else ""


def restore_best(run: SummarizerRun) -> int:
    """Returns its step. The optimizer starts afresh, and the latest checkpoint is set aside."""
    if not (steps := BestModels(run.eval_folder).ranking()):
        raise InputError(
            f"The run {run.path} has no best checkpoint. Run `tfrl eval --once"
            f" {run_flags(run.path)}` first."
        )
    check_links(run.path)
    with locked(run.checkpoints.folder, "trainer"), locked(run.eval_folder, "eval job"):
        best = BestModels(run.eval_folder)
        checkpoint = best.keeper.read(steps[0])
        if latest := run.checkpoints.latest():
            aside = CheckpointManager(run.checkpoints.folder / "superseded")
            aside.write(latest)
            _log.info("The latest checkpoint is kept as %s.", aside.path(latest.step))
        run.checkpoints.save(
            dataclasses.replace(checkpoint, metadata=checkpoint.metadata | {"last": True})
        )
        best.go_back_to(checkpoint.step)
    return checkpoint.step
