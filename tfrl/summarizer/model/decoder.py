"""The decoder's recurrence: one step, and a teacher-forced sequence of them.

The sequence has a hand-written backward pass. Its loop carries the state's gradient, and each
kernel's gradient is one matrix product afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfrl.nn.attention import Scoring, attend, attend_gradient
from tfrl.nn.dense import kernel_gradient, times
from tfrl.nn.lstm import LSTMState, lstm_step, lstm_step_gradient
from tfrl.nn.scan import scan
from tfrl.text.special import PAD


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
    covered: tf.Tensor  # [B, N, S] attention so far.
    memos: tuple[Any, ...] = ()  # Those of `variants`, each [B, N, ...].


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
    inputs = word + times(state.context, weights.context_kernel)
    scores = times(tf.concat([inputs, state.lstm.hidden], -1), weights.lstm_kernel)
    scores += weights.lstm_bias
    lstm = lstm_step(scores, state.lstm.cell)
    query = times(tf.concat(lstm, -1), weights.query_kernel) + weights.query_bias
    attention = attend(_scoring(weights, memory, query, state.covered), memory.source != PAD)
    context = attention @ memory.states
    return (
        DecoderState(lstm, context, state.covered + attention),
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
        d_attention = d_step.attention + d_after.covered
        d_attention += tf.matmul(d_context, memory.states, transpose_b=True)
        scoring = _scoring(weights, memory, step.query, state.covered)
        d_scoring = attend_gradient(scoring, step.attention, d_attention)
        d_query = d_step.query + d_scoring.query
        d_cell, d_hidden = tf.split(times(d_query, query_back), 2, -1)
        d_scores, d_cell = lstm_step_gradient(
            step.gate_scores,
            state.lstm.cell,
            d_cell + d_step.cell + d_after.lstm.cell,
            d_hidden + d_step.hidden + d_after.lstm.hidden,
        )
        d_scores += d_step.gate_scores
        d_inputs, d_hidden = tf.split(times(d_scores, lstm_back), [step.inputs.shape[-1], -1], -1)
        d_inputs += d_step.inputs
        d_before = DecoderState(
            LSTMState(d_cell, d_hidden),
            times(d_inputs, context_back),
            d_after.covered + d_scoring.covered,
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


def _scoring(weights: Weights, memory: Memory, query: tf.Tensor, covered: tf.Tensor) -> Scoring:
    return Scoring(memory.keys, query, covered, weights.coverage_key, weights.v)
