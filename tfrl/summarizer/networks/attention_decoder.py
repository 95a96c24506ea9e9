"""The pointer-generator's decoder: one step, a teacher-forced sequence, and attention's variants.

The sequence has a hand-written backward pass. Its loop carries the state's gradient, and each
kernel's gradient is one matrix product afterwards. A name `d_x` is the loss's gradient for `x`.

In shapes, B is the batch, N the hypotheses, S the article's tokens, T the steps, E the embeddings'
width, H an LSTM's width, and V the vocabulary's size.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from tfrl.nn.attention import AttentionInputs, attend, attend_gradient, masked_softmax
from tfrl.nn.ops import dense, kernel_gradient, matmul, scan
from tfrl.nn.rnn import LSTMState, lstm_step, lstm_step_gradient
from tfrl.text.vocabulary import PAD


class Memory(NamedTuple):
    """The encoded articles, and all else that stays the same while they are summarized."""

    source: tf.Tensor  # [B, S] extended ids
    states: tf.Tensor  # [B, S, 2H]
    keys: tf.Tensor  # [B, S, 2H]
    initial: LSTMState  # [B, H]
    projection: tf.Tensor  # [H, V] formed once, since one tied to the embeddings is costly.


class Weights(NamedTuple):
    """The weights that a step reads, as tensors."""

    context_kernel: tf.Tensor  # [2H, E]
    lstm_kernel: tf.Tensor  # [E + H, 4H]
    lstm_bias: tf.Tensor
    query_kernel: tf.Tensor  # [2H, 2H]
    query_bias: tf.Tensor
    coverage_key: tf.Tensor  # [2H]
    v: tf.Tensor  # [2H]


class DecoderState(NamedTuple):
    """What each hypothesis carries from one step to the next."""

    lstm: LSTMState  # [B, N, H]
    context: tf.Tensor  # [B, N, 2H]
    coverage: tf.Tensor  # [B, N, S] the sum of the earlier steps' attention.
    variants: tuple[Any, ...] = ()  # The state of each `AttentionVariant`, [B, N, ...].


class Trace(NamedTuple):
    """The intermediate results of a step, each [B, N, ...]."""

    inputs: tf.Tensor
    gate_logits: tf.Tensor
    cell: tf.Tensor
    hidden: tf.Tensor
    query: tf.Tensor
    attention: tf.Tensor
    context: tf.Tensor


def step(
    weights: Weights, memory: Memory, state: DecoderState, token_input: tf.Tensor
) -> tuple[DecoderState, Trace]:
    """Advances the decoder by a token. Training, sampling and search all use this one definition.

    `token_input` [B, N, E] is the last token's term of the LSTM's input.
    """
    inputs = token_input + matmul(state.context, weights.context_kernel)
    logits = matmul(tf.concat([inputs, state.lstm.hidden], -1), weights.lstm_kernel)
    logits += weights.lstm_bias
    lstm = lstm_step(logits, state.lstm.cell)
    query = matmul(tf.concat(lstm, -1), weights.query_kernel) + weights.query_bias
    attention = attend(
        _attention_inputs(weights, memory, query, state.coverage), memory.source != PAD
    )
    context = attention @ memory.states
    return (
        DecoderState(lstm, context, state.coverage + attention),
        Trace(inputs, logits, *lstm, query, attention, context),
    )


def unroll(
    weights: Weights, memory: Memory, start: DecoderState, token_inputs: tf.Tensor, limit: tf.Tensor
) -> Trace:
    """Runs `step` on the first `limit` of `token_inputs` [T, B, N, E], and stacks the traces."""
    arguments = (weights, memory.states, memory.keys, start, token_inputs)

    @tf.custom_gradient
    def run(*flat: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        weights, states, keys, start, token_inputs = tf.nest.pack_sequence_as(arguments, flat)
        inner = memory._replace(states=states, keys=keys)

        def forward(state: DecoderState, token_input: tf.Tensor) -> tuple[DecoderState, Any]:
            new, trace = step(weights, inner, state, token_input)
            return new, (state, trace)

        _, (before, trace) = scan(forward, start, token_inputs, limit=limit)

        def gradient(*d_trace: tf.Tensor) -> list[tf.Tensor]:
            grads = _backward(weights, inner, before, trace, Trace(*d_trace), limit)
            return list(tf.nest.flatten(grads))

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
    """Returns the gradients of the weights, the memory's states and keys, `start` and the inputs.

    `before` holds the state before each step.
    """
    context_transposed, lstm_transposed, query_transposed = (
        tf.transpose(kernel)
        for kernel in (weights.context_kernel, weights.lstm_kernel, weights.query_kernel)
    )

    def backward(carry: Any, inputs: Any) -> Any:
        (d_after, sums), (state, step, d_step) = carry, inputs
        d_context = d_step.context + d_after.context
        d_attention = d_step.attention + d_after.coverage
        d_attention += tf.matmul(d_context, memory.states, transpose_b=True)
        attention_inputs = _attention_inputs(weights, memory, step.query, state.coverage)
        d_attend = attend_gradient(attention_inputs, step.attention, d_attention)
        d_query = d_step.query + d_attend.query
        d_cell, d_hidden = tf.split(matmul(d_query, query_transposed), 2, -1)
        d_logits, d_cell = lstm_step_gradient(
            step.gate_logits,
            state.lstm.cell,
            d_cell + d_step.cell + d_after.lstm.cell,
            d_hidden + d_step.hidden + d_after.lstm.hidden,
        )
        d_logits += d_step.gate_logits
        d_inputs, d_hidden = tf.split(
            matmul(d_logits, lstm_transposed), [step.inputs.shape[-1], -1], -1
        )
        d_inputs += d_step.inputs
        d_before = DecoderState(
            LSTMState(d_cell, d_hidden),
            matmul(d_inputs, context_transposed),
            d_after.coverage + d_attend.coverage,
        )
        terms = (d_attend.keys, d_attend.coverage_key, d_attend.v)
        sums = tf.nest.map_structure(tf.add, sums, terms)
        return (d_before, sums), (d_inputs, d_logits, d_query, d_context)

    last = tf.nest.map_structure(lambda x: x[-1], before)
    zeros = tf.nest.map_structure(tf.zeros_like, (last, (memory.keys, weights.v, weights.v)))
    (d_start, (d_keys, d_coverage_key, d_v)), (d_inputs, d_logits, d_query, d_context) = scan(
        backward, zeros, (before, trace, d_trace), reverse=True, limit=limit
    )
    product = functools.partial(kernel_gradient, precision=weights.lstm_kernel.dtype)
    d_weights = Weights(
        context_kernel=product(before.context, d_inputs),
        lstm_kernel=product(tf.concat([trace.inputs, before.lstm.hidden], -1), d_logits),
        lstm_bias=tf.reduce_sum(d_logits, [0, 1, 2]),
        query_kernel=product(tf.concat([trace.cell, trace.hidden], -1), d_query),
        query_bias=tf.reduce_sum(d_query, [0, 1, 2]),
        coverage_key=d_coverage_key,
        v=d_v,
    )
    d_states = tf.einsum("tbns,tbnw->bsw", trace.attention, d_context)
    return d_weights, d_states, d_keys, d_start, d_inputs


def _attention_inputs(
    weights: Weights, memory: Memory, query: tf.Tensor, coverage: tf.Tensor
) -> AttentionInputs:
    return AttentionInputs(memory.keys, query, coverage, weights.coverage_key, weights.v)


_EPSILON = 1e-10


class AttentionVariant(Protocol):
    """An optional form of attention (Paulus et al. 2018), which rewrites a plain step's results.

    The graph drops whatever a rewrite leaves unused, so the plain attention costs nothing then.
    """

    def initial_state(self, memory: Memory, steps: int | tf.Tensor) -> Any:
        """Returns the variant's own state [B, ...] for summaries of at most `steps` tokens."""

    def rewrite(self, memory: Memory, trace: Trace, state: Any) -> tuple[Trace, Any]:
        """Returns the step's trace under this variant, and the variant's next state."""


class BilinearAttention:
    """Scores a position by query · key, with no input from coverage."""

    def initial_state(self, memory: Memory, steps: int | tf.Tensor) -> tuple[()]:
        return ()

    def rewrite(self, memory: Memory, trace: Trace, state: Any) -> tuple[Trace, Any]:
        scores = tf.matmul(trace.query, memory.keys, transpose_b=True)
        return _with_attention(memory, trace, masked_softmax(scores, memory.source != PAD)), state


class TemporalAttention:
    """Divides a position's attention by the sum of what it had at the earlier steps."""

    def initial_state(self, memory: Memory, steps: int | tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(memory.source, tf.float32)

    def rewrite(self, memory: Memory, trace: Trace, state: tf.Tensor) -> tuple[Trace, tf.Tensor]:
        weights = trace.attention / (state + _EPSILON)
        attention = weights / tf.reduce_sum(weights, -1, keepdims=True)
        return _with_attention(memory, trace, attention), state + trace.attention


class _History(NamedTuple):
    """Each hypothesis's decoder outputs so far, with the newest last."""

    outputs: tf.Tensor  # [B, N, T, H]
    keys: tf.Tensor  # [B, N, T, H]
    mask: tf.Tensor  # [B, N, T]


class IntraDecoderAttention(keras.Layer):
    """Attends to the hypothesis's own earlier outputs, and merges the result into the context."""

    def __init__(
        self, width: int, context: int, bilinear: bool, hidden_of: Callable[[Trace], tf.Tensor]
    ) -> None:
        super().__init__(name="intra_decoder")
        self._width, self._context, self._bilinear = width, context, bilinear
        self._hidden_of = hidden_of
        self.build(None)

    def build(self, input_shape: None) -> None:
        width = self._width
        self.key = dense("key", width, width, use_bias=False)
        self.query = dense("query", 2 * width, width)
        if not self._bilinear:
            self.v = self.add_weight((width,), "glorot_uniform", name="v")
        self.merge = dense("merge", self._context + width, self._context, use_bias=False)

    def initial_state(self, memory: Memory, steps: int | tf.Tensor) -> _History:
        empty = tf.zeros([tf.shape(memory.source)[0], steps, self._width])
        return _History(empty, empty, tf.zeros_like(empty[..., 0], tf.bool))

    def rewrite(self, memory: Memory, trace: Trace, state: _History) -> tuple[Trace, _History]:
        query = self.query(tf.concat([trace.cell, trace.hidden], -1))
        # Before the first output, attention is spread over zeros.
        decoder_context = tf.einsum("bnt,bnth->bnh", self._attend(query, state), state.outputs)
        trace = trace._replace(context=self.merge(tf.concat([trace.context, decoder_context], -1)))
        output = self._hidden_of(trace)
        newest = output, self.key(output), tf.ones_like(output[..., 0], tf.bool)
        pairs = zip(state, newest, strict=True)
        return trace, _History(
            *(tf.concat([old[:, :, 1:], new[:, :, None]], 2) for old, new in pairs)
        )

    def _attend(self, query: tf.Tensor, state: _History) -> tf.Tensor:
        """Returns attention [B, N, T]. Each hypothesis has its own keys, so it is a batch's row."""
        keys, mask = (tf.reshape(x, [-1, *x.shape[2:]]) for x in (state.keys, state.mask))
        query = tf.reshape(query, [-1, 1, self._width])
        if self._bilinear:
            attention = masked_softmax(tf.matmul(query, keys, transpose_b=True), mask)
        else:
            v, no_coverage = tf.convert_to_tensor(self.v), tf.zeros_like(mask[:, None], tf.float32)
            attention = attend(AttentionInputs(keys, query, no_coverage, tf.zeros_like(v), v), mask)
        return tf.reshape(attention, tf.shape(state.mask))


def _with_attention(memory: Memory, trace: Trace, attention: tf.Tensor) -> Trace:
    return trace._replace(attention=attention, context=attention @ memory.states)
