"""The losses on the reference, and the plain way to feed the decoder for them.

What changes with the step. Steps count a resumed run's earlier training too.

The loss of a step: likelihood and coverage on one corpus, and a policy's loss on one or two.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf
from scipy import special

from tfrl.nn.attention import coverage_penalty
from tfrl.nn.dropout import NO_DROPOUT, Dropout, Seeds, seeds_of
from tfrl.summarizer.config import RunConfig, SamplingConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.seq2seq import (
    DecoderOutput,
    Memory,
    Seq2Seq,
    mean_over_tokens,
    target_log_probs,
)
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD

Figures = dict[str, Any]  # Scalars to log.
Key = tuple[int, ...]  # Fixes a step's random draws.


class ReferenceLosses(NamedTuple):
    """Each example's mean over its real steps, [B]."""

    likelihood: tf.Tensor  # −log P
    coverage: tf.Tensor


def reference_losses(
    model: Seq2Seq, memory: Memory, target: tf.Tensor, output: DecoderOutput
) -> ReferenceLosses:
    mask = target != PAD
    return ReferenceLosses(
        -mean_over_tokens(target_log_probs(model, memory, output, target), mask),
        mean_over_tokens(coverage_penalty(output.attention), mask),
    )


class TeacherForcing:
    def __init__(self, model: Seq2Seq) -> None:
        self._model = model

    def plan(self, page: TextBatch, step: int, key: Key) -> tuple[Any, Figures]:
        """Plain Python before the step. Returns `decode`'s last argument."""
        return (), {}

    def decode(
        self,
        memory: Memory,
        target: tf.Tensor,
        samples: list[tf.Tensor],
        plan: Any,
        dropout: Dropout = NO_DROPOUT,
    ) -> list[DecoderOutput]:
        """The outputs along the target, then along each sample."""
        return self._model.decode(memory, [target, *samples], dropout)


_SHARPEST = 710.0


class Mix(NamedTuple):
    """The weight of each term of the loss."""

    likelihood: float
    coverage: float
    policy: float


def loss_weights(config: RunConfig, step: int) -> Mix:
    settings, coverage = config.objective.mix, config.training.cov_loss_wt
    if not config.objective.rl_method:
        return Mix(1.0, coverage, 0.0)
    if settings.eta < 0:
        return Mix(settings.mle_weight, settings.mle_weight * coverage, 1.0)
    eta = settings.eta if settings.fixed_eta else min(1.0, step * settings.eta)
    return Mix(1 - eta, coverage, eta)


def zeta(config: RunConfig, step: int) -> float:
    """The target corpus's share of the RL loss."""
    settings = config.objective.transfer
    if settings.fixed_zeta:
        return settings.zeta
    share = (step - settings.rl_start_step) / (config.zeta_horizon - settings.rl_start_step)
    return min(max(share, 0.0), settings.zeta_clipping)


def sampling_chance(config: SamplingConfig, step: int) -> float:
    """ε of Bengio et al. 2015, as the chance of the model's own word."""
    rate = config.sampling_probability
    if config.fixed_sampling_probability:
        return rate
    if config.decay_function == "exponential":
        return 1 - (1 - rate) ** step
    if config.decay_function == "inv_sigmoid":  # 1 − κ / (κ + exp(step / κ))
        kappa = math.exp(special.lambertw(0.5 / rate).real)  # ½ where the linear one is.
        return float(special.expit(step / kappa - math.log(kappa)))
    return min(1.0, step * rate)


def sharpness(config: SamplingConfig, step: int) -> float:
    return min(step * config.alpha, _SHARPEST)


# Random streams, apart from the shuffler's 0 and 1.
WARM_UP, _FEEDING, _SAMPLES, _DROPOUT = 3, 4, (2, 5), 6
_PREFIXES = ("", "partial_")  # Of each corpus's figures.


class Policy(Protocol):
    def experience(self, page: TextBatch, key: Key) -> tuple[Any, Figures]:
        """Plain Python, where rewards and RPCs belong. Its `words` are N samples, [B, N, T]."""

    def losses(self, memory: Memory, output: DecoderOutput, experience: Any) -> tf.Tensor:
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
        model: Seq2Seq,
        config: RunConfig,
        teacher: TeacherForcing,
        policy: Policy | None = None,
    ) -> None:
        self._model = model
        self._config = config
        self._teacher = teacher
        self._policy = policy

    def inputs(self, pages: Sequence[TextBatch], step: int) -> tuple[Inputs, Figures]:
        """Before the step. A second page is from TransferRL's target corpus."""
        seed, mix = self._config.training.seed, loss_weights(self._config, step)
        feeding, figures = self._teacher.plan(pages[0], step, (seed, _FEEDING, step))
        shares, experiences = [1.0], []
        if len(pages) > 1:
            figures["zeta"] = zeta(self._config, step)
            shares = [1 - figures["zeta"], figures["zeta"]]
        if self._policy:
            figures["eta"] = mix.policy
            for page, stream, prefix in zip(pages, _SAMPLES, _PREFIXES, strict=False):
                experience, seen = self._policy.experience(page, (seed, stream, step))
                experiences.append(experience)
                figures |= {prefix + name: value for name, value in seen.items()}
        weights = np.array([*mix[:2], *(mix.policy * share for share in shares)], np.float32)
        seeds = seeds_of((seed, _DROPOUT, step), pages[0].offset, len(pages[0].rows))
        batches = tuple(page.tensors for page in pages)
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
        on_reference, *on_samples = self._teacher.decode(
            memory, target, samples[0] if shares_pass else [], inputs.feeding, dropout
        )
        losses = reference_losses(model, memory, target, on_reference)
        figures = {"loss": tf.reduce_mean(losses.likelihood)}
        total = inputs.weights[0] * figures["loss"]
        for name, values in model.auxiliary_losses(on_reference, target != PAD).items():
            figures[name] = tf.reduce_mean(values)
            total += inputs.weights[1] * figures[name]
        for corpus, experience in enumerate(inputs.experiences):
            if corpus or not shares_pass:
                memory = model.encode(inputs.batches[corpus])
                on_samples = model.decode(memory, samples[corpus])
            loss = self._policy_loss(memory, on_samples, experience)
            figures[f"{_PREFIXES[corpus]}policy_loss"] = loss
            total += inputs.weights[2 + corpus] * loss
        return total, figures

    def _policy_loss(
        self, memory: Memory, outputs: list[DecoderOutput], experience: Any
    ) -> tf.Tensor:
        """Summed over each sample's own steps, as the gradient of expected reward is."""
        assert self._policy
        joined = tf.nest.map_structure(lambda *parts: tf.concat(parts, 1), *outputs)
        losses = self._policy.losses(memory, joined, experience)
        losses = tf.reshape(losses, tf.shape(experience.words))
        return tf.reduce_mean(tf.reduce_sum(tf.where(experience.words != PAD, losses, 0.0), 2))
