"""Scoring checkpoints on fixed data."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.run.checkpoints import Checkpoint, by_path
from tfrl.summarizer.config import ModelConfig, RunConfig
from tfrl.summarizer.inference import Texts
from tfrl.summarizer.model import PointerGenerator
from tfrl.summarizer.objectives import reference_losses
from tfrl.summarizer.runs import Run, config_of
from tfrl.summarizer.sampling import roll_out
from tfrl.summarizer.search import beam_search
from tfrl.text.dataset import Dataset
from tfrl.text.encoder import Batch
from tfrl.text.rouge import Rouge, count_words
from tfrl.text.special import PAD, STOP
from tfrl.text.tokenized import Tokenized


class Validation:
    """The same examples and the same random draws for every checkpoint."""

    def __init__(self, run: Run, config: RunConfig, dataset: Dataset) -> None:
        examples = dataset.examples("valid")
        if 0 < (most := config.evaluation.eval_examples) < len(examples):
            examples = [examples[i * len(examples) // most] for i in range(most)]
        self._config = config
        self._greedy = dataclasses.replace(config.decoding, beam_size=1)
        self._vocab_size = len(run.vocabulary)
        tokens = Tokenized.from_examples(examples, dataset.pretokenized)
        self._texts = Texts(run, tokens, config.decoding.lengths)
        self._rouge = Rouge([[example.abstract] for example in examples])
        self._compiled = functools.lru_cache(1)(self._compile)
        pairs = [(example.article, example.abstract) for example in examples]
        self.yardstick = hashlib.sha256(
            json.dumps([pairs, self._greedy.flat()]).encode()
        ).hexdigest()

    def score(self, checkpoint: Checkpoint) -> dict[str, float]:
        model, evaluate = self._compiled(config_of(checkpoint).model)
        checkpoint.restore(by_path(model.variables))
        generator = np.random.default_rng(0)
        losses, greedy, sampled = [], [], []
        for page in self._texts.pages():
            noise = generator.random(page.batch.target.shape, np.float32)
            loss, best, sample = evaluate(page.batch, noise)
            losses.append(np.stack(loss, 1)[: len(page.rows)])
            greedy += [summary.lines for summary in self._texts.written(page, best)]
            sampled += [summary.lines for summary in self._texts.written(page, sample)]
        loss, coverage = np.concatenate(losses).mean(0, np.float64).tolist()
        return {
            "loss": loss,
            "coverage_loss": coverage,
            **self._rouge.score(greedy).f1(),
            **{f"sampled_{name}": x for name, x in self._rouge.score(sampled).f1().items()},
            "words": count_words(greedy),
        }

    def _compile(self, config: ModelConfig) -> tuple[PointerGenerator, Any]:
        model = PointerGenerator(config, self._vocab_size)

        @tf.function(jit_compile=True, autograph=False)
        def evaluate(batch: Batch, noise: tf.Tensor) -> Any:
            memory = model.encode(batch.source)
            (emission,) = model.follow(memory, [batch.target])
            sample = roll_out(model, memory, self._config.actor.candidates, noise).words
            return (
                reference_losses(model, batch, emission),
                beam_search(model, memory, self._greedy).words,
                tf.where(sample == STOP, PAD, sample),
            )

        return model, evaluate
