"""Training a language model in its run folder, and using a run's best checkpoint."""

import functools
import logging
import threading
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.applications.language_model import data
from tfrl.applications.language_model.config import GenerationConfig, LanguageModelConfig
from tfrl.applications.language_model.data import EncodedSentences
from tfrl.applications.language_model.model import (
    LanguageModel,
    SentenceScorer,
    generate_ids,
    perplexity,
)
from tfrl.applications.language_model.spelling import SpellingModel
from tfrl.errors import InputError
from tfrl.nn.dropout import Dropout, Seeds, seeds_of
from tfrl.text.batching import BucketSampler
from tfrl.text.vocabulary import UNK, Vocabulary
from tfrl.training.checkpoints import by_path
from tfrl.training.compiling import compiled
from tfrl.training.loop import LoopConfig, StepResult, VariableLearner, train_loop
from tfrl.training.optimize import apply_gradients
from tfrl.training.run_dir import RunDir

_log = logging.getLogger(__name__)

_BUCKETS = 3  # Each padded width is compiled once.
_OPTIMIZERS = {"adam": keras.optimizers.Adam, "adagrad": keras.optimizers.Adagrad}


class LanguageModelLearner(VariableLearner):
    """Maximizes the likelihood of one batch of sentences per step."""

    def __init__(
        self, model: LanguageModel, sentences: EncodedSentences, config: LanguageModelConfig
    ) -> None:
        self._model, self._sentences = model, sentences
        self._config, self._seed = config.training, config.seed
        lengths, size = sentences.lengths, config.training.batch_size
        self._batches = BucketSampler(lengths, np.zeros_like(lengths), size, _BUCKETS, config.seed)
        # A batch holds similar lengths, so its own mean would weigh short sentences' words more.
        self._mean_batch_targets = float(size * lengths.mean())
        # An untied output kernel goes last: the order decides how the gradient's norm is rounded.
        self._weights = sorted(model.weights, key=lambda weight: weight.path == "output_kernel")
        self._optimizer = _OPTIMIZERS[self._config.opt](
            name="optimizer", weight_decay=self._config.weight_decay or None
        )
        self._optimizer.build(self._weights)
        self.model_variables = by_path(self._weights)
        self.other_variables = by_path(self._optimizer.variables)
        self._compiled_update = compiled(self._update)

    def step(self, step: int) -> StepResult:
        batch, lr = self._batches[step], self._config.learning_rate(step)
        targets = self._sentences.padded(*batch)
        seeds = seeds_of([self._seed, step], 0, len(targets))
        total, norm = self._compiled_update(targets, seeds, np.array(lr, np.float32))
        loss = float(total) / self._sentences.lengths[batch.indices].sum()
        return StepResult({"loss": loss, "gradient_norm": float(norm), "learning_rate": lr})

    def _update(self, targets: tf.Tensor, seeds: Seeds, lr: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns the batch's summed negative log-likelihood, and the norm of its gradient."""
        self._optimizer.learning_rate.assign(lr)
        with tf.GradientTape() as tape:
            dropout = Dropout(self._config.dropout, seeds=seeds)
            total = -tf.reduce_sum(self._model.log_probs(targets, dropout))
            loss = total / self._mean_batch_targets
        return total, apply_gradients(tape, loss, self._weights, self._optimizer, self._config.clip)


def train(
    run: RunDir, config: LanguageModelConfig, vocab_path: str, stop: threading.Event
) -> dict[str, float]:
    """Trains or resumes a run, and stores and returns its best checkpoint's test metrics.

    A new run takes its vocabulary from `vocab_path`, or without one counts it from the text.
    """
    config.network.check()
    if not config.data_path:
        raise InputError("--data_path is required.")
    split_version, training = run.split_version, config.training
    splits, vocab_sentences = data.read_splits(config, split_version)
    keep_all = split_version > 1  # Earlier runs truncated long lines, and resume as they began.
    loop_config = LoopConfig(
        training.num_iters,
        log_steps=training.summary_steps,
        eval_steps=training.ckpt_steps,
        monitor="valid/perplexity",
        lower_is_better=True,
        lr_flag="--init_lr",
    )
    with run.lock():
        if run.is_resumed:
            vocabulary = _stored_vocabulary(run, config, vocab_path)
        elif vocab_path:
            vocabulary = _given_vocabulary(config, vocab_path)
        else:
            vocabulary = data.build_vocabulary(vocab_sentences, config.corpus)
        run.check_data(splits, config.data_path)
        run.save_config(config, training.num_iters)
        if not run.is_resumed:
            vocabulary.write(run.path / "vocab")
        train_set, valid_set, test_set = (
            _encode(name, sentences, vocabulary, config.max_dec_steps, keep_all)
            for name, sentences in splits.items()
        )
        model = LanguageModel(len(vocabulary), **config.network.flat(), seed=config.seed)
        learner = LanguageModelLearner(model, train_set, config)
        scorer = SentenceScorer(model, training.batch_size)

        def evaluate() -> dict[str, float]:
            return {"valid/perplexity": perplexity(scorer(valid_set), valid_set)}

        progress = train_loop(run, learner, loop_config, evaluate=evaluate, stop=stop)
        best = run.best()
        best.restore(by_path(model.variables))
        metrics = progress.metrics() | {
            "perplexity": perplexity(scorer(test_set), test_set),
            "unknown_rate": test_set.unknown_rate,
            "targets": int(test_set.lengths.sum()),
            "vocabulary": len(vocabulary),
            "best_step": best.step,
            "valid_perplexity": best.metadata["score"],
        }
        run.write_result(metrics)
    return metrics


class TrainedLanguageModel:
    """Scores and generates text with the best checkpoint of a run."""

    def __init__(self, run: RunDir, config: LanguageModelConfig, vocab_path: str = "") -> None:
        """Loads the run. A `vocab_path` must hold the vocabulary that it was trained with."""
        self._config, best = config, run.best()
        self._vocabulary = _stored_vocabulary(run, run.load_config(LanguageModelConfig), vocab_path)
        self._model = LanguageModel(len(self._vocabulary), **config.network.flat())
        best.restore(by_path(self._model.variables))
        _log.info("Using the best checkpoint, of step %d.", best.step)

    def score(self, lines: list[str]) -> dict[str, Any]:
        """Returns each line's log-probability and counts, and the perplexity of all the lines.

        An unknown word pays for its spelling too. A line without tokens has no log-probability.
        """
        config, known = self._config, self._vocabulary.counts
        tokenized = [data.tokenize(line, config.tokens) for line in lines]
        unknown = [[word for word in words if word not in known] for words in tokenized]
        sentences = [words for words in tokenized if words]
        if not sentences:
            raise InputError("There are no tokens to score. Give a sentence on each line.")
        encoded = _encode("text", sentences, self._vocabulary, config.max_dec_steps, keep_all=True)
        scorer = SentenceScorer(self._model, min(config.training.batch_size, len(encoded)))
        passages = np.zeros(len(lines), int)
        passages[[bool(words) for words in tokenized]] = encoded.passages
        of_words = np.zeros(len(lines))
        np.add.at(of_words, np.arange(len(lines)).repeat(passages), scorer(encoded))
        spelling = functools.cache(SpellingModel(known).log_probability)
        spelled = [[word for word in words if word != data.UNKNOWN] for words in unknown]
        totals = of_words + np.array([sum(map(spelling, words)) for words in spelled])
        return {
            "perplexity": perplexity(totals, encoded),
            "perplexity_without_spelling": perplexity(of_words, encoded),
            "unknown_rate": encoded.unknown_rate,
            "targets": int(encoded.lengths.sum()),
            "log_probabilities": [
                x if n else None for x, n in zip(totals.tolist(), passages, strict=True)
            ],
            "tokens": [len(words) for words in tokenized],
            "unknown_tokens": [len(words) for words in unknown],
            "passages": passages.tolist(),
        }

    def generate(self, generation: GenerationConfig) -> list[str]:
        """Returns sampled sentences, each of which begins with the prompt."""
        config, words = self._config, self._vocabulary.words
        prompt = data.tokenize(generation.prompt, config.tokens)
        if unknown := [word for word in prompt if word not in self._vocabulary.counts]:
            _log.warning("The model does not know %s.", ", ".join(map(repr, unknown)))
        ids = [UNK if word in unknown else words.index(word) for word in prompt]
        rows = generate_ids(self._model, ids, generation, config.max_dec_steps, config.seed)
        return [data.detokenize(prompt + [words[i] for i in row], config.tokens) for row in rows]


def _given_vocabulary(config: LanguageModelConfig, path: str) -> Vocabulary:
    return Vocabulary.read(Path(path), config.files.encoding).truncate(config.corpus.vocab_size)


def _stored_vocabulary(run: RunDir, config: LanguageModelConfig, given_path: str) -> Vocabulary:
    """Returns the run's own vocabulary, and refuses a given one that differs from it."""
    stored = Vocabulary.read(run.path / "vocab", "utf-8")
    if given_path and (difference := stored.difference(_given_vocabulary(config, given_path))):
        raise InputError(
            f"{given_path} is not the vocabulary of {run.path}, whose {difference}. Leave it out."
        )
    return stored


def _encode(
    name: str,
    sentences: list[data.Sentence],
    vocabulary: Vocabulary,
    max_length: int,
    keep_all: bool,
) -> EncodedSentences:
    """Encodes the split `name`, and logs its size."""
    encoded = EncodedSentences(sentences, vocabulary, max_length, keep_all)
    sizes = f"{len(sentences):,} sentences, {encoded.lengths.sum():,} targets"
    _log.info("%s: %s, %.1f%% unknown words.", name, sizes, 100 * encoded.unknown_rate)
    if encoded.truncated:
        _log.warning(
            "%s: %d lines are truncated to %d tokens. Put a sentence on each, or raise"
            " --max_dec_steps.",
            name,
            encoded.truncated,
            max_length,
        )
    return encoded
