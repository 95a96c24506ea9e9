"""Optional forms of attention (Paulus et al. 2018). Each rewrites what a plain decoder step found.

A graph drops whatever a rewrite leaves unused. A variant's *memo* is its part of the state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from tfrl.nn.attention import Scoring, attend, masked_softmax
from tfrl.nn.dense import dense
from tfrl.summarizer.model.decoder import Memory, Trace
from tfrl.text.special import PAD

_LEAST_SEEN = 1e-10


class Variant(Protocol):
    def start(self, memory: Memory, steps: Any) -> Any:
        """The first memo, [B, ...]."""

    def rewrite(self, memory: Memory, trace: Trace, memo: Any) -> tuple[Trace, Any]: ...


class Bilinear:
    """Scores are query · key, with no input from coverage."""

    def start(self, memory: Memory, steps: Any) -> tuple[()]:
        return ()

    def rewrite(self, memory: Memory, trace: Trace, memo: Any) -> tuple[Trace, Any]:
        scores = tf.matmul(trace.query, memory.keys, transpose_b=True)
        return _attending(memory, trace, masked_softmax(scores, memory.source != PAD)), memo


class Temporal:
    """A position's attention is divided by all that it had before."""

    def start(self, memory: Memory, steps: Any) -> tf.Tensor:
        return tf.zeros_like(memory.source, tf.float32)

    def rewrite(self, memory: Memory, trace: Trace, memo: tf.Tensor) -> tuple[Trace, tf.Tensor]:
        novelty = trace.attention / (memo + _LEAST_SEEN)
        attention = novelty / tf.reduce_sum(novelty, -1, keepdims=True)
        return _attending(memory, trace, attention), memo + trace.attention


class _History(NamedTuple):
    """A hypothesis's outputs so far, newest last."""

    outputs: tf.Tensor  # [B, N, T, H]
    keys: tf.Tensor  # [B, N, T, H]
    real: tf.Tensor  # [B, N, T]


class IntraDecoder(keras.layers.Layer):
    """Attention over the hypothesis's own outputs, merged into the context."""

    def __init__(
        self, width: int, context: int, bilinear: bool, output_of: Callable[[Trace], tf.Tensor]
    ) -> None:
        super().__init__(name="intra_decoder")
        self._width, self._context, self._bilinear = width, context, bilinear
        self._output_of = output_of
        self.build(None)

    def build(self, input_shape: None) -> None:
        width = self._width
        self.key = dense("key", width, width, use_bias=False)
        self.query = dense("query", 2 * width, width)
        if not self._bilinear:
            self.v = self.add_weight((width,), "glorot_uniform", name="v")
        self.merge = dense("merge", self._context + width, self._context, use_bias=False)

    def start(self, memory: Memory, steps: Any) -> _History:
        empty = tf.zeros([tf.shape(memory.source)[0], steps, self._width])
        return _History(empty, empty, tf.zeros_like(empty[..., 0], tf.bool))

    def rewrite(self, memory: Memory, trace: Trace, memo: _History) -> tuple[Trace, _History]:
        query = self.query(tf.concat([trace.cell, trace.hidden], -1))
        # Before the first output, attention is spread over zeros.
        recalled = tf.einsum("bnt,bnth->bnh", self._attend(query, memo), memo.outputs)
        trace = trace._replace(context=self.merge(tf.concat([trace.context, recalled], -1)))
        output = self._output_of(trace)
        newest = output, self.key(output), tf.ones_like(output[..., 0], tf.bool)
        pairs = zip(memo, newest, strict=True)
        return trace, _History(
            *(tf.concat([old[:, :, 1:], new[:, :, None]], 2) for old, new in pairs)
        )

    def _attend(self, query: tf.Tensor, memo: _History) -> tf.Tensor:
        """Each hypothesis has a memory of its own, so it is a row of the batch."""
        keys, real = (tf.reshape(x, [-1, *x.shape[2:]]) for x in (memo.keys, memo.real))
        query = tf.reshape(query, [-1, 1, self._width])
        if self._bilinear:
            attention = masked_softmax(tf.matmul(query, keys, transpose_b=True), real)
        else:
            v, uncovered = tf.convert_to_tensor(self.v), tf.zeros_like(real[:, None], tf.float32)
            attention = attend(Scoring(keys, query, uncovered, tf.zeros_like(v), v), real)
        return tf.reshape(attention, tf.shape(memo.real))


def _attending(memory: Memory, trace: Trace, attention: tf.Tensor) -> Trace:
    return trace._replace(attention=attention, context=attention @ memory.states)
