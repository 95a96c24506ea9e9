"""The language model's training step."""

import keras
import numpy as np
import tensorflow as tf

from tfrl.applications.language_model.config import RunConfig
from tfrl.applications.language_model.examples import Examples
from tfrl.applications.language_model.model import LanguageModel
from tfrl.applications.language_model.scoring import Scorer, perplexity
from tfrl.nn.dropout import Dropout, Seeds, seeds_of
from tfrl.text.batching import BucketSampler
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, values
from tfrl.training.distribute import compiled
from tfrl.training.optimize import apply_gradients
from tfrl.training.solo import StepResult

_BUCKETS = 3
_OPTIMIZERS = {"adam": keras.optimizers.Adam, "adagrad": keras.optimizers.Adagrad}


class Trainer:
    def __init__(
        self, model: LanguageModel, train: Examples, valid: Examples, config: RunConfig
    ) -> None:
        self._model, self._train, self._valid = model, train, valid
        self._config, self._seed, size = config.training, config.seed, config.training.batch_size
        self._batches = BucketSampler(train.lengths, 0 * train.lengths, size, _BUCKETS, config.seed)
        # Batches hold like lengths, so their own means would weigh short sentences' words more.
        self._usual_targets = float(size * train.lengths.mean())
        self._optimizer = _OPTIMIZERS[self._config.opt](
            name="optimizer", weight_decay=self._config.weight_decay or None
        )
        self._optimizer.build(model.variables)
        self._variables = by_path([*model.variables, *self._optimizer.variables])
        self._step = compiled(self._descend)
        self.scorer = Scorer(model, size)

    def start(self, resumed: Checkpoint | None) -> None:
        if resumed:
            resumed.restore(self._variables)

    def advance(self, step: int) -> StepResult:
        rows, rate = self._batches[step], self._config.rate(step)
        seeds = seeds_of([self._seed, step], 0, len(rows.indices))
        total, norm = self._step(self._train.padded(*rows), seeds, np.array(rate, np.float32))
        loss = float(total) / self._train.lengths[rows.indices].sum()
        return StepResult(1, {"loss": loss, "gradient_norm": float(norm), "learning_rate": rate})

    def validate(self) -> float:
        return perplexity(self.scorer(self._valid), self._valid)

    def weights(self) -> Arrays:
        return values(by_path(self._model.variables))

    def state(self) -> Arrays:
        return values(self._variables)

    def _descend(self, targets: tf.Tensor, seeds: Seeds, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
        self._optimizer.learning_rate.assign(rate)
        with tf.GradientTape() as tape:
            drop = Dropout(self._config.dropout, seeds=seeds)
            total = -tf.reduce_sum(self._model.log_probabilities(targets, drop))
            loss = total / self._usual_targets
        return total, apply_gradients(
            tape, loss, self._model.variables, self._optimizer, self._config.clip
        )
