"""The loss of a step: likelihood and coverage on one corpus, and a policy's loss on one or two."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfrl.nn.dropout import Dropout
from tfrl.nn.noise import Seeds, seeds_of
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.model.decoder import Memory
from tfrl.summarizer.model.pointer_generator import Emission, PointerGenerator
from tfrl.summarizer.objectives import schedules
from tfrl.summarizer.objectives.likelihood import Figures, Key, TeacherForcing, reference_losses
from tfrl.summarizer.pages import Page
from tfrl.text.encoder import Batch
from tfrl.text.special import PAD

# Random streams, apart from the shuffler's 0 and 1.
WARM_UP, _FEEDING, _SAMPLES, _DROPOUT = 3, 4, (2, 5), 6
_PREFIXES = ("", "partial_")  # Of each corpus's figures.


class Policy(Protocol):
    def experience(self, page: Page, key: Key) -> tuple[Any, Figures]:
        """Plain Python, where rewards and RPCs belong. Its `words` are N samples, [B, N, T]."""

    def losses(self, memory: Memory, emission: Emission, experience: Any) -> tf.Tensor:
        """Inside the compiled step: each word's loss, with the samples end to end, [B, N × T]."""


class Inputs(NamedTuple):
    batches: tuple[Batch, ...]
    feeding: Any
    experiences: tuple[Any, ...]  # One per batch, or none.
    weights: Any  # Of likelihood, coverage and each experience.
    seeds: Seeds | None = None  # Without them there is no dropout.


class Objective:
    def __init__(
        self,
        model: PointerGenerator,
        config: RunConfig,
        teacher: TeacherForcing,
        policy: Policy | None = None,
    ) -> None:
        self._model = model
        self._config = config
        self._teacher = teacher
        self._policy = policy

    def inputs(self, pages: Sequence[Page], step: int) -> tuple[Inputs, Figures]:
        """Before the step. A second page is from TransferRL's target corpus."""
        seed, mix = self._config.training.seed, schedules.mix(self._config, step)
        feeding, figures = self._teacher.plan(pages[0], step, (seed, _FEEDING, step))
        shares, experiences = [1.0], []
        if len(pages) > 1:
            figures["zeta"] = schedules.zeta(self._config, step)
            shares = [1 - figures["zeta"], figures["zeta"]]
        if self._policy:
            figures["eta"] = mix.policy
            for page, stream, prefix in zip(pages, _SAMPLES, _PREFIXES, strict=False):
                experience, seen = self._policy.experience(page, (seed, stream, step))
                experiences.append(experience)
                figures |= {prefix + name: value for name, value in seen.items()}
        weights = np.array([*mix[:2], *(mix.policy * share for share in shares)], np.float32)
        seeds = seeds_of((seed, _DROPOUT, step), pages[0].first, len(pages[0].rows))
        batches = tuple(page.batch for page in pages)
        return Inputs(batches, feeding, tuple(experiences), weights, seeds), figures

    def loss(self, inputs: Inputs) -> tuple[tf.Tensor, Figures]:
        """Inside the compiled step: the scalar to minimise."""
        model, target = self._model, inputs.batches[0].target
        samples = [tf.unstack(experience.words, axis=1) for experience in inputs.experiences]
        training = self._config.training
        dropout = Dropout(training.dropout, training.word_dropout, inputs.seeds)
        memory = model.encode(inputs.batches[0], dropout)
        # Samples are drawn without dropout, so they must be scored without it. When nothing is
        # dropped, one pass serves both the reference and the first corpus's samples.
        shares_pass = bool(samples) and not dropout.is_active
        on_reference, *on_samples = self._teacher.follow(
            memory, target, samples[0] if shares_pass else [], inputs.feeding
        )
        losses = reference_losses(model, memory, target, on_reference.thinned(dropout))
        figures = {"loss": tf.reduce_mean(losses.likelihood)}
        total = inputs.weights[0] * figures["loss"]
        if model.config.coverage:
            figures["coverage_loss"] = tf.reduce_mean(losses.coverage)
            total += inputs.weights[1] * figures["coverage_loss"]
        for corpus, experience in enumerate(inputs.experiences):
            if corpus or not shares_pass:
                memory = model.encode(inputs.batches[corpus])
                on_samples = model.follow(memory, samples[corpus])
            loss = self._policy_loss(memory, on_samples, experience)
            figures[f"{_PREFIXES[corpus]}policy_loss"] = loss
            total += inputs.weights[2 + corpus] * loss
        return total, figures

    def _policy_loss(self, memory: Memory, emissions: list[Emission], experience: Any) -> tf.Tensor:
        """Summed over each sample's own steps, as the gradient of expected reward is."""
        assert self._policy
        joined = Emission(*(tf.concat(parts, 1) for parts in zip(*emissions, strict=True)))
        losses = self._policy.losses(memory, joined, experience)
        losses = tf.reshape(losses, tf.shape(experience.words))
        return tf.reduce_mean(tf.reduce_sum(tf.where(experience.words != PAD, losses, 0.0), 2))
