"""Rollouts: the model writes summaries, each feeding on its own words until its own STOP."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfrl.nn.noise import Seeds, draw
from tfrl.nn.scan import scan
from tfrl.summarizer.decoding.search import top_k
from tfrl.summarizer.model.decoder import DecoderState, Memory
from tfrl.summarizer.model.pointer_generator import PointerGenerator, is_writable, safe_log
from tfrl.text.special import PAD, START, STOP


class Rollout(NamedTuple):
    words: tf.Tensor  # [B, T] up to and with STOP, then PAD.
    taken: tf.Tensor  # [B, T] each word's place among its candidates.
    candidates: tf.Tensor  # [B, T, K] likeliest first.
    probabilities: tf.Tensor  # [B, T, K] under the model.
    outputs: tf.Tensor  # [B, T, H] the decoder's.

    @property
    def log_policy(self) -> tf.Tensor:
        """log π: the candidates' probabilities, renormalised."""
        return tf.nn.log_softmax(safe_log(self.probabilities))

    @property
    def lengths(self) -> tf.Tensor:
        return tf.math.count_nonzero(self.words != PAD, 1, dtype=tf.int32)


def candidate_count(model: PointerGenerator, wanted: int) -> int:
    """No more than the writable words that every article has."""
    return min(wanted, model.vocab_size - STOP)


def likeliest(probabilities: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Of the writable words: probabilities and ids. [B, N, V + S] -> [B, N, K] each."""
    return top_k(tf.where(is_writable(tf.shape(probabilities)[-1]), probabilities, -1.0), count)


def roll_out(
    model: PointerGenerator,
    memory: Memory,
    candidates: int,
    noise: tf.Tensor,
    prefix: tf.Tensor | None = None,
) -> Rollout:
    """Each word is sampled from the K likeliest.

    noise: uniform on [0, 1), [B, T]; an example's sample depends on its own row alone.
    Where `prefix` [B, T] is not PAD, its word is written instead, and `taken` means nothing.
    """
    count = candidate_count(model, candidates)

    def step(carried: tuple[DecoderState, tf.Tensor], inputs: Any) -> Any:
        (state, previous), (chance, forced) = carried, inputs
        state, emission = model.step(memory, state, model.embed(previous[:, None]))
        everything = model.distribution(emission, memory)
        probabilities, words = (x[:, 0] for x in likeliest(everything, count))
        cumulative = tf.cumsum(probabilities, -1)
        passed = cumulative[:, :-1] <= chance[:, None] * cumulative[:, -1:]
        taken = tf.math.count_nonzero(passed, -1, dtype=tf.int32)
        word = tf.where(forced == PAD, tf.gather(words, taken, batch_dims=1), forced)
        word = _unless_ended(previous, word)
        return (state, word), Rollout(word, taken, words, probabilities, emission.output[:, 0])

    prefix = tf.fill(tf.shape(noise), PAD) if prefix is None else prefix
    start = model.start(memory, 1, tf.shape(noise)[1]), tf.fill(tf.shape(noise)[:1], START)
    _, steps = scan(step, start, (tf.transpose(noise), tf.transpose(prefix)))
    return Rollout(*(tf.experimental.numpy.swapaxes(x, 0, 1) for x in steps))


def sample(
    model: PointerGenerator, memory: Memory, drawn: int, greedy: bool, steps: int, seeds: Seeds
) -> tf.Tensor:
    """Summaries drawn from all the writable words, then perhaps the greedy one. [B, N, T]."""

    def step(carried: tuple[DecoderState, tf.Tensor], time: tf.Tensor) -> Any:
        state, previous = carried
        state, emission = model.step(memory, state, model.embed(previous))
        p = model.distribution(emission, memory)
        p = tf.where(is_writable(tf.shape(p)[-1]), p, 0.0)
        best = [top_k(p[:, drawn:], 1)[1][..., 0]] if greedy else []
        word = _unless_ended(previous, tf.concat([draw(seeds, time, p[:, :drawn]), *best], 1))
        return (state, word), word

    first = tf.fill([tf.shape(memory.source)[0], drawn + greedy], START)
    start = model.start(memory, drawn + greedy, steps), first
    return tf.transpose(scan(step, start, tf.range(steps))[1], [1, 2, 0])


def _unless_ended(previous: tf.Tensor, word: tf.Tensor) -> tf.Tensor:
    return tf.where((previous == STOP) | (previous == PAD), PAD, word)
