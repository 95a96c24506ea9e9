"""The decoder's recurrence: one step, and a teacher-forced sequence of them.

The sequence has a hand-written backward pass. Its loop carries the state's gradient, and each
kernel's gradient is one matrix product afterwards.

Optional forms of attention (Paulus et al. 2018). Each rewrites what a plain decoder step found.

A graph drops whatever a rewrite leaves unused. A variant's *memo* is its part of the state.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from tfrl.nn.attention import Scoring, attend, attend_gradient, masked_softmax
from tfrl.nn.ops import dense, kernel_gradient, matmul, scan
from tfrl.nn.rnn import LSTMState, lstm_step, lstm_step_gradient
from tfrl.text.vocabulary import PAD


class Memory(NamedTuple):
    """Encoded articles, and all else that stays the same while they are summarized."""

    source: tf.Tensor  # [B, S] extended ids
    states: tf.Tensor  # [B, S, 2H]
    keys: tf.Tensor  # [B, S, 2H]
    initial: LSTMState  # [B, H]
    projection: tf.Tensor  # [H, V] here, because a shared one is too costly to form at each step.


class Weights(NamedTuple):
    context_kernel: tf.Tensor  # [2H, E]
    lstm_kernel: tf.Tensor  # [E + H, 4H]
    lstm_bias: tf.Tensor
    query_kernel: tf.Tensor  # [2H, 2H]
    query_bias: tf.Tensor
    coverage_key: tf.Tensor  # [2H]
    v: tf.Tensor  # [2H]


class DecoderState(NamedTuple):
    lstm: LSTMState  # [B, N, H]
    context: tf.Tensor  # [B, N, 2H]
    coverage: tf.Tensor  # [B, N, S] attention so far.
    variants: tuple[Any, ...] = ()  # Those of `variants`, each [B, N, ...].


class Trace(NamedTuple):
    """What a step computes, each [B, N, ...]."""

    inputs: tf.Tensor
    gate_scores: tf.Tensor
    cell: tf.Tensor
    hidden: tf.Tensor
    query: tf.Tensor
    attention: tf.Tensor
    context: tf.Tensor


def step(
    weights: Weights, memory: Memory, state: DecoderState, word: tf.Tensor
) -> tuple[DecoderState, Trace]:
    """The one definition of the decoder. word: [B, N, E], the last word's share of the input."""
    inputs = word + matmul(state.context, weights.context_kernel)
    scores = matmul(tf.concat([inputs, state.lstm.hidden], -1), weights.lstm_kernel)
    scores += weights.lstm_bias
    lstm = lstm_step(scores, state.lstm.cell)
    query = matmul(tf.concat(lstm, -1), weights.query_kernel) + weights.query_bias
    attention = attend(_scoring(weights, memory, query, state.coverage), memory.source != PAD)
    context = attention @ memory.states
    return (
        DecoderState(lstm, context, state.coverage + attention),
        Trace(inputs, scores, *lstm, query, attention, context),
    )


def unroll(
    weights: Weights, memory: Memory, start: DecoderState, words: tf.Tensor, limit: tf.Tensor
) -> Trace:
    """`step` for the first `limit` of `words` [T, B, N, E] -> traces [T, B, N, ...]."""
    arguments = (weights, memory.states, memory.keys, start, words)

    @tf.custom_gradient
    def run(*flat: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        weights, states, keys, start, words = tf.nest.pack_sequence_as(arguments, flat)
        inner = memory._replace(states=states, keys=keys)

        def forward(state: DecoderState, word: tf.Tensor) -> Any:
            new, trace = step(weights, inner, state, word)
            return new, (state, trace)

        _, (before, trace) = scan(forward, start, words, limit=limit)

        def gradient(*d_trace: tf.Tensor) -> list[tf.Tensor]:
            slopes = _backward(weights, inner, before, trace, Trace(*d_trace), limit)
            return list(tf.nest.flatten(slopes))

        return list(trace), gradient

    return Trace(*run(*tf.nest.flatten(arguments)))


def _backward(
    weights: Weights,
    memory: Memory,
    before: DecoderState,
    trace: Trace,
    d_trace: Trace,
    limit: tf.Tensor,
) -> tuple[Weights, tf.Tensor, tf.Tensor, DecoderState, tf.Tensor]:
    """The gradients of the weights, the memory's states and keys, the start and the words."""
    context_back, lstm_back, query_back = (
        tf.transpose(kernel)
        for kernel in (weights.context_kernel, weights.lstm_kernel, weights.query_kernel)
    )

    def backward(carried: Any, at: Any) -> Any:
        (d_after, sums), (state, step, d_step) = carried, at
        d_context = d_step.context + d_after.context
        d_attention = d_step.attention + d_after.coverage
        d_attention += tf.matmul(d_context, memory.states, transpose_b=True)
        scoring = _scoring(weights, memory, step.query, state.coverage)
        d_scoring = attend_gradient(scoring, step.attention, d_attention)
        d_query = d_step.query + d_scoring.query
        d_cell, d_hidden = tf.split(matmul(d_query, query_back), 2, -1)
        d_scores, d_cell = lstm_step_gradient(
            step.gate_scores,
            state.lstm.cell,
            d_cell + d_step.cell + d_after.lstm.cell,
            d_hidden + d_step.hidden + d_after.lstm.hidden,
        )
        d_scores += d_step.gate_scores
        d_inputs, d_hidden = tf.split(matmul(d_scores, lstm_back), [step.inputs.shape[-1], -1], -1)
        d_inputs += d_step.inputs
        d_before = DecoderState(
            LSTMState(d_cell, d_hidden),
            matmul(d_inputs, context_back),
            d_after.coverage + d_scoring.coverage,
        )
        terms = (d_scoring.keys, d_scoring.coverage_key, d_scoring.v)
        sums = tf.nest.map_structure(tf.add, sums, terms)
        return (d_before, sums), (d_inputs, d_scores, d_query, d_context)

    last = tf.nest.map_structure(lambda x: x[-1], before)
    zeros = tf.nest.map_structure(tf.zeros_like, (last, (memory.keys, weights.v, weights.v)))
    (d_start, (d_keys, d_coverage_key, d_v)), (d_inputs, d_scores, d_query, d_context) = scan(
        backward, zeros, (before, trace, d_trace), reverse=True, limit=limit
    )
    product = functools.partial(kernel_gradient, precision=weights.lstm_kernel.dtype)
    d_weights = Weights(
        context_kernel=product(before.context, d_inputs),
        lstm_kernel=product(tf.concat([trace.inputs, before.lstm.hidden], -1), d_scores),
        lstm_bias=tf.reduce_sum(d_scores, [0, 1, 2]),
        query_kernel=product(tf.concat([trace.cell, trace.hidden], -1), d_query),
        query_bias=tf.reduce_sum(d_query, [0, 1, 2]),
        coverage_key=d_coverage_key,
        v=d_v,
    )
    d_states = tf.einsum("tbns,tbnw->bsw", trace.attention, d_context)
    return d_weights, d_states, d_keys, d_start, d_inputs


def _scoring(weights: Weights, memory: Memory, query: tf.Tensor, coverage: tf.Tensor) -> Scoring:
    return Scoring(memory.keys, query, coverage, weights.coverage_key, weights.v)


_LEAST_SEEN = 1e-10


class AttentionVariant(Protocol):
    def initial_state(self, memory: Memory, steps: Any) -> Any:
        """The first memo, [B, ...]."""

    def rewrite(self, memory: Memory, trace: Trace, memo: Any) -> tuple[Trace, Any]: ...


class BilinearAttention:
    """Scores are query · key, with no input from coverage."""

    def initial_state(self, memory: Memory, steps: Any) -> tuple[()]:
        return ()

    def rewrite(self, memory: Memory, trace: Trace, memo: Any) -> tuple[Trace, Any]:
        scores = tf.matmul(trace.query, memory.keys, transpose_b=True)
        return _attending(memory, trace, masked_softmax(scores, memory.source != PAD)), memo


class TemporalAttention:
    """A position's attention is divided by all that it had before."""

    def initial_state(self, memory: Memory, steps: Any) -> tf.Tensor:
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


class IntraDecoderAttention(keras.layers.Layer):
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

    def initial_state(self, memory: Memory, steps: Any) -> _History:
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
