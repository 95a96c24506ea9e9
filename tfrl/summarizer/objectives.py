"""What a summarizer's training step minimises, and the schedules that weight its terms.

`Objective` trains by maximum likelihood. An RL objective subclasses it, and adds a policy loss on
the model's own samples: see `policy_gradient.py`, and "Add an objective" in
docs/how-to/contributing.md. In shapes, B is the batch, N the samples of each article, and T a
summary's steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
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
from tfrl.training.compiling import compiled
from tfrl.training.distribute import SINGLE, DataParallel
from tfrl.training.optimize import Scalars, make_train_step

Metrics = dict[str, Any]  # Scalars to log.
Key = tuple[int, ...]  # The seed, a stream and a step, which fix that step's random draws.
Experience = Any  # An RL objective's own named tuple of arrays. Its `words` are [B, N, T].

# The random streams. The shuffler has 0 and 1, and each corpus's samples have their own.
WARM_UP_STREAM, _TEACHER_STREAM, _SAMPLING_STREAMS, _DROPOUT_STREAM = 3, 4, (2, 5), 6
_PREFIXES = ("", "partial_")  # Of each corpus's metrics. The second is TransferRL's target.
_SHARPEST = 710.0


class LossWeights(NamedTuple):
    """The weight of each term of the loss."""

    likelihood: Any
    coverage: Any  # And of any other auxiliary loss of the network.
    policy: Any


class Inputs(NamedTuple):
    """The arguments of the compiled step."""

    batches: tuple[Batch, ...]  # One for each corpus.
    teacher_plan: Any
    experiences: tuple[Experience, ...]  # One for each corpus, or none without RL.
    weights: LossWeights
    corpus_shares: Any  # A vector that adds up to 1. TransferRL's is 1 − ζ and ζ.
    seeds: Seeds | None = None  # Without them there is no dropout.


class TeacherForcing:
    """Feeds the decoder the reference. `ScheduledSampling` sometimes feeds it its own words."""

    def __init__(self, model: Seq2Seq) -> None:
        self._model = model

    def plan(self, batch: TextBatch, step: int, key: Key) -> tuple[Any, Metrics]:
        """Returns the `plan` that `decode` takes at this step, and metrics to log."""
        return (), {}

    def decode(
        self,
        memory: Memory,
        target: tf.Tensor,
        samples: list[tf.Tensor],
        plan: Any,
        dropout: Dropout = NO_DROPOUT,
    ) -> list[DecoderOutput]:
        """Returns the decoder's outputs along the target, and then along each sample."""
        return self._model.decode(memory, [target, *samples], dropout)


class Objective:
    """Maximum likelihood with the network's auxiliary losses, and the base of the RL objectives.

    A subclass overrides `step`, to sample and reward summaries in plain Python, and `policy_loss`,
    which runs inside the compiled update. If it has state, such as a running baseline, it adds
    that to `variables`, which checkpoints save.

    Args:
        model: The network to train.
        config: The run's settings.
        optimizer: Without one, `step` only computes the losses, with no dropout, for validation.
        parallel: How a batch is split among devices and accumulation steps; by default it is not.
        teacher: How the decoder is fed along the reference; by default, by teacher forcing.
        has_references: Whether the batches have references. Without them there is only RL's loss.
    """

    def __init__(
        self,
        model: Seq2Seq,
        config: RunConfig,
        *,
        optimizer: keras.Optimizer | None = None,
        parallel: DataParallel | None = None,
        teacher: TeacherForcing | None = None,
        has_references: bool = True,
    ) -> None:
        self.model, self.config, self.optimizer = model, config, optimizer
        self.parallel = parallel or DataParallel(SINGLE, 1, model.variables)
        self.cluster = self.parallel.cluster
        self.variables: list[keras.Variable] = []
        self._teacher = teacher or TeacherForcing(model)
        self._has_references = has_references
        self.compiled_step: Callable[[Inputs], Scalars]
        if optimizer:
            max_norm = config.optimization.max_grad_norm
            self.compiled_step = make_train_step(self.loss, self.parallel, optimizer, max_norm)
        else:
            self.compiled_step = compiled(self._score)

    def begin_step(self, step: int) -> float:
        """Prepares a training step, and returns a factor for its learning rate."""
        return 1.0

    def step(self, batches: Sequence[TextBatch], step: int) -> Metrics:
        """Trains on a batch of each corpus, and returns the metrics to log.

        Validation calls this too, with no `optimizer`. It must then change nothing.
        """
        return self.update(batches, step)

    def policy_loss(
        self, memory: Memory, output: DecoderOutput, experience: Experience
    ) -> tf.Tensor:
        """Returns each sampled word's loss, [B, N × T]. `output` lays the N samples end to end."""
        raise NotImplementedError

    def sampling_key(self, corpus: int, step: int) -> Key:
        return self.config.training.seed, _SAMPLING_STREAMS[corpus], step

    def update(
        self,
        batches: Sequence[TextBatch],
        step: int,
        experiences: Sequence[Experience] = (),
        sample_metrics: Sequence[Metrics] = (),
    ) -> Metrics:
        """Runs the compiled step. With RL, it takes each corpus's experience and its metrics."""
        seed, batch = self.config.training.seed, batches[0]
        weights = loss_weights(self.config, step)
        teacher_plan, metrics = self._teacher.plan(batch, step, (seed, _TEACHER_STREAM, step))
        corpus_shares = [1.0]
        if len(batches) > 1:
            metrics["zeta"] = zeta(self.config, step)
            corpus_shares = [1 - metrics["zeta"], metrics["zeta"]]
        if experiences:
            metrics["eta"] = weights.policy
        for prefix, of_corpus in zip(_PREFIXES, sample_metrics, strict=False):
            metrics |= {prefix + name: value for name, value in of_corpus.items()}
        inputs = Inputs(
            tuple(each.tensors for each in batches),
            teacher_plan,
            tuple(experiences),
            LossWeights(*(np.array(weight, np.float32) for weight in weights)),
            np.array(corpus_shares, np.float32),
            seeds_of((seed, _DROPOUT_STREAM, step), batch.offset, len(batch.rows)),
        )
        metrics = self.cluster.mean_of_workers(metrics)
        return metrics | {name: float(x) for name, x in self.compiled_step(inputs).items()}

    def loss(self, inputs: Inputs) -> tuple[tf.Tensor, Scalars]:
        """Returns the scalar to minimise, and its terms by name. It runs in the compiled step."""
        model, weights = self.model, inputs.weights
        training = self.config.training
        dropout = Dropout(training.dropout, training.word_dropout, inputs.seeds)
        target_mle = self.config.objective.transfer.target_mle
        total, terms = 0.0, {}
        for corpus, (batch, prefix) in enumerate(zip(inputs.batches, _PREFIXES, strict=False)):
            experience = inputs.experiences[corpus] if inputs.experiences else None
            samples = tf.unstack(experience.words, axis=1) if experience else []
            share = inputs.corpus_shares[corpus]
            has_mle = self._has_references and (corpus == 0 or target_mle)
            # Samples are drawn without dropout, so they must be scored without it. When nothing is
            # dropped, one pass serves both the reference and the samples.
            is_one_pass = has_mle and not dropout.is_active
            if has_mle:
                memory = model.encode(batch, dropout)
                teacher = self._teacher if corpus == 0 else TeacherForcing(model)
                on_reference, *on_samples = teacher.decode(
                    memory,
                    batch.target,
                    samples if is_one_pass else [],
                    inputs.teacher_plan,
                    dropout,
                )
                losses = reference_losses(model, memory, batch.target, on_reference).likelihood
                terms[f"{prefix}loss"] = tf.reduce_mean(losses)
                mle_loss = weights.likelihood * terms[f"{prefix}loss"]
                for name, losses in model.auxiliary_losses(
                    on_reference, batch.target != PAD
                ).items():
                    terms[prefix + name] = tf.reduce_mean(losses)
                    mle_loss += weights.coverage * terms[prefix + name]
                total += share * mle_loss if target_mle else mle_loss
            if experience:
                if not is_one_pass:
                    memory = model.encode(batch)
                    on_samples = model.decode(memory, samples)
                terms[f"{prefix}policy_loss"] = self._mean_policy_loss(
                    memory, on_samples, experience
                )
                total += weights.policy * share * terms[f"{prefix}policy_loss"]
        return total, terms

    def _mean_policy_loss(
        self, memory: Memory, on_samples: Sequence[DecoderOutput], experience: Experience
    ) -> tf.Tensor:
        output = tf.nest.map_structure(lambda *parts: tf.concat(parts, 1), *on_samples)
        words = experience.words
        losses = tf.reshape(self.policy_loss(memory, output, experience), tf.shape(words))
        # It is summed over each sample's steps, as the gradient of the expected reward is.
        return tf.reduce_mean(tf.reduce_sum(tf.where(words != PAD, losses, 0.0), 2))

    def _score(self, inputs: Inputs) -> Scalars:
        total, terms = self.loss(inputs._replace(seeds=None))
        return terms | {"total_loss": total}


class ReferenceLosses(NamedTuple):
    """Each example's mean loss over the steps of its reference, [B]."""

    likelihood: tf.Tensor  # −log P
    coverage: tf.Tensor  # See et al. 2017, equation 12.


def reference_losses(
    model: Seq2Seq, memory: Memory, target: tf.Tensor, output: DecoderOutput
) -> ReferenceLosses:
    """Returns the losses on `target` [B, T], given the decoder's outputs along it."""
    mask = target != PAD
    return ReferenceLosses(
        -mean_over_tokens(target_log_probs(model, memory, output, target), mask),
        mean_over_tokens(coverage_penalty(output.attention), mask),
    )


# Schedules. Their steps count a resumed run's earlier training too.


def loss_weights(config: RunConfig, step: int) -> LossWeights:
    """Returns the weights of a step's terms: by --eta if that is set, else by --mle_weight."""
    settings, coverage = config.objective.mix, config.training.cov_loss_wt
    if not config.objective.rl_method:
        return LossWeights(1.0, coverage, 0.0)
    if settings.eta < 0:
        return LossWeights(settings.mle_weight, settings.mle_weight * coverage, 1.0)
    eta = settings.eta if settings.fixed_eta else min(1.0, step * settings.eta)
    return LossWeights(1 - eta, coverage, eta)


def zeta(config: RunConfig, step: int) -> float:
    """Returns TransferRL's ζ, which is the target corpus's share of the policy loss.

    With --target_mle, it is that corpus's share of the MLE loss too.
    """
    settings = config.objective.transfer
    if settings.fixed_zeta:
        return settings.zeta
    share = (step - settings.rl_start_step) / (config.zeta_horizon - settings.rl_start_step)
    return min(max(share, 0.0), settings.zeta_clipping)


def sampling_chance(config: SamplingConfig, step: int) -> float:
    """Returns the chance of feeding the model its own word: 1 − ε in Bengio et al. 2015."""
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
    """Returns the inverse temperature of scheduled sampling's soft argmax (Goyal et al. 2017)."""
    return min(step * config.alpha, _SHARPEST)
