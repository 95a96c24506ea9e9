"""Training a language model in its run folder, and using its best checkpoint."""

import logging
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrl.applications.language_model import corpus
from tfrl.applications.language_model.config import (
    COMMAND,
    RUN_KIND,
    Architecture,
    RunConfig,
    Sampling,
)
from tfrl.applications.language_model.examples import Examples
from tfrl.applications.language_model.generation import continuations
from tfrl.applications.language_model.model import LanguageModel
from tfrl.applications.language_model.scoring import Scorer, perplexity
from tfrl.applications.language_model.trainer import Trainer
from tfrl.errors import InputError
from tfrl.text.vocabulary import UNK, Vocabulary
from tfrl.training.checkpoints import by_path
from tfrl.training.solo import Plan, RunDir, absolute, fit

_log = logging.getLogger(__name__)

Figures = dict[str, Any]


def train(
    folder: Path, overrides: Mapping[str, Any], vocab_path: str, stop: threading.Event
) -> Figures:
    """Returns the best checkpoint's figures on the test split."""
    run = RunDir(folder)
    config = _config(run, overrides, vocab_path)
    split_version = run.split_version(COMMAND)
    splits, counted = corpus.read_splits(config, split_version)
    keep_all = split_version > 1  # Earlier runs truncated long lines, and resume as they began.
    training = config.training
    with run.owned(RUN_KIND):
        resumed = bool(run.earlier_flags(COMMAND))
        vocabulary = _vocabulary(run, config, vocab_path, counted, resumed)
        note = run.data_note(COMMAND, splits, config.data_path)
        run.settle(RUN_KIND, config, training.num_iters)
        if not resumed:
            vocabulary.write(run.path / "vocab")
        examples = {
            name: _examples(some, vocabulary, config, name, keep_all)
            for name, some in splits.items()
        }
        model = LanguageModel(config.architecture, len(vocabulary), config.seed)
        trainer = Trainer(model, examples["train"], examples["valid"], config)
        periods = training.num_iters, training.summary_steps, training.ckpt_steps
        figures = fit(run, trainer, Plan(*periods, "perplexity", "--init_lr", True), note, stop)
        (best := run.best()).restore(by_path(model.variables))
        figures |= {
            "perplexity": perplexity(trainer.scorer(examples["test"]), examples["test"]),
            "unknown_rate": examples["test"].unknown_rate,
            "targets": int(examples["test"].lengths.sum()),
            "vocabulary": len(vocabulary),
            "best_step": best.step,
            "valid_perplexity": best.metadata["score"],
        }
        run.write_result(figures)
    return figures


def _config(run: RunDir, overrides: Mapping[str, Any], vocab_path: str) -> RunConfig:
    implied = {"tokenizer": "whitespace"} if vocab_path else {}
    flags = {**implied, **run.earlier_flags(COMMAND), **overrides}
    Architecture.from_flat(flags).check()
    if not flags.get("data_path"):
        raise InputError("--data_path is required.")
    return RunConfig.from_flat(absolute(flags, "data_path"))


def _vocabulary(
    run: RunDir, config: RunConfig, path: str, counted: list[corpus.Sentence], is_resumed: bool
) -> Vocabulary:
    size = config.preparation.vocab_size
    given = Vocabulary.read(Path(path), config.files.encoding).truncate(size) if path else None
    if not is_resumed:
        return given or corpus.build_vocabulary(counted, config.preparation).truncate(size)
    own = Vocabulary.read(run.path / "vocab", "utf-8")
    if given and (clash := own.difference(given)):
        raise InputError(
            f"{path} is not the vocabulary of {run.path}, whose {clash}. Leave it out."
        )
    return own


def _examples(
    sentences: list[corpus.Sentence],
    vocabulary: Vocabulary,
    config: RunConfig,
    name: str,
    keep_all: bool,
) -> Examples:
    examples = Examples(sentences, vocabulary, config.max_dec_steps, keep_all)
    sizes = f"{len(sentences):,} sentences, {examples.lengths.sum():,} targets"
    _log.info("%s: %s, %.1f%% unknown words.", name, sizes, 100 * examples.unknown_rate)
    if examples.cut:
        _log.warning(
            "%s: %d lines are cut to %d tokens. Put a sentence on each, or raise --max_dec_steps.",
            *(name, examples.cut, config.max_dec_steps),
        )
    return examples


class Trained:
    """A run's best checkpoint."""

    def __init__(self, folder: Path, overrides: Mapping[str, Any], vocab_path: str = "") -> None:
        """Loads the run. A `vocab_path` must hold the vocabulary that it was trained with."""
        run = RunDir(folder)
        stored = run.flags(COMMAND)
        self.config, best = RunConfig.from_flat({**stored, **overrides}), run.best()
        self._vocabulary = _vocabulary(
            run, RunConfig.from_flat(stored), vocab_path, [], is_resumed=True
        )
        self._model = LanguageModel(self.config.architecture, len(self._vocabulary))
        best.restore(by_path(self._model.variables))
        _log.info("Using the best checkpoint, of step %d.", best.step)

    def score(self, lines: list[str]) -> Figures:
        sentences = [corpus.split(line, self.config.tokens) for line in lines]
        examples = _examples(sentences, self._vocabulary, self.config, "text", keep_all=False)
        scores = Scorer(self._model, min(self.config.training.batch_size, len(examples)))(examples)
        return {
            "perplexity": perplexity(scores, examples),
            "unknown_rate": examples.unknown_rate,
            "targets": int(examples.lengths.sum()),
            "log_probabilities": scores.tolist(),
        }

    def generate(self, sampling: Sampling) -> list[str]:
        config, words = self.config, self._vocabulary.words
        prompt = corpus.split(sampling.prompt, config.tokens)
        if unknown := [word for word in prompt if word not in self._vocabulary.counts]:
            _log.warning("The model does not know %s.", ", ".join(map(repr, unknown)))
        ids = [words.index(word) if word not in unknown else UNK for word in prompt]
        rows = continuations(self._model, ids, sampling, config.max_dec_steps, config.seed)
        return [corpus.join(prompt + [words[i] for i in row], config.tokens) for row in rows]
