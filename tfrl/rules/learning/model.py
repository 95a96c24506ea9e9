"""The controllers of Neural-LP (Yang et al. 2017) and DRUM (Sadeghian et al. 2019)."""

import keras
import numpy as np
import tensorflow as tf

from tfrl.nn.rnn import LSTMState, lstm_step
from tfrl.rules.config import ModelConfig
from tfrl.rules.data.graph import Floats, Ints
from tfrl.rules.scoring.attention import Attention

_QUERIES_AT_ONCE = 1024


class Controller(keras.Model):
    """Maps queries to the attention of `scoring/attention.py`."""

    def __init__(
        self,
        config: ModelConfig,
        words: Ints,
        table: tuple[int, int],
        relations: int,
        domains: Ints | None,
        seed: int,
    ) -> None:
        """words: [queries, n], each query's rows of the embedding, padded with -1.
        table: the embedding's rows and width.
        domains: [R, D], the relations that each one's rules may use; None for all.
        """
        super().__init__(name="controller")
        self._config = config
        self._words = tf.constant(words)
        slots = 2 * (relations if domains is None else domains.shape[1]) + config.is_drum
        self._slots = None if domains is None else tf.constant(np.tile(_slots(domains), (2, 1)))
        random = np.random.default_rng(seed)

        def weight(name: str, value: Floats) -> keras.Variable:
            return self.add_weight(value.shape, lambda *_, **__: value, "float32", name=name)

        with keras.name_scope(self.name):
            rows = random.uniform(-1, 1, (table[0] + 1, table[1]))  # The last is END.
            self.embedding = weight("embedding", rows / np.linalg.norm(rows, axis=1, keepdims=True))
            # Two directions for each of DRUM's components, run as one batched product.
            copies, units = [2 * config.rank] * config.is_drum, config.rnn_state_size
            self.cells = []
            for layer in range(config.num_layer):
                inputs = units if layer else table[1]
                bound = np.sqrt(6 / (inputs + 5 * units))  # Glorot, over both kernels as one.
                kernels = random.uniform(-bound, bound, (*copies, inputs + units, 4 * units))
                self.cells.append(
                    (
                        weight(f"lstm_{layer}_input", kernels[..., :inputs, :]),
                        weight(f"lstm_{layer}_recurrent", kernels[..., inputs:, :]),
                        weight(f"lstm_{layer}_bias", np.zeros((*copies, 1, 4 * units))),
                    )
                )
            self.kernel = weight(
                "kernel", random.normal(size=((1 + config.is_drum) * units, slots))
            )
            self.bias = weight("bias", np.zeros(slots))
        self.built = True

    def call(self, queries: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """queries: [Q] -> operators [Q, L, H, K + 1] and memories [Q, H + 1, H + 1]."""
        hops, words = self._config.hops, tf.gather(self._words, queries)
        table, real = tf.convert_to_tensor(self.embedding), tf.cast(words >= 0, tf.float32)
        shares = (real / tf.reduce_sum(real, 1, keepdims=True))[..., None]
        inputs = [tf.reduce_sum(tf.gather(table, tf.maximum(words, 0)) * shares, 1)] * hops
        if self._config.is_drum:
            # Every step reads the same input, so the backward LSTM is a forward one, reversed.
            forward, backward = tf.split(tf.transpose(self._recur(inputs), [2, 1, 0, 3]), 2, 1)
            states = tf.concat([forward, tf.reverse(backward, [2])], -1)
            memories = tf.eye(hops + 1, batch_shape=tf.shape(queries))
        else:
            outputs = self._recur([*inputs, table[-1:]])
            states, steps = tf.stack(outputs[:hops], 1), tf.stack(outputs, 1)
            future = np.triu(np.full((hops + 1, hops + 1), -1e9, np.float32), 1)
            memories = tf.nn.softmax(tf.matmul(steps, steps, transpose_b=True) + future)
        logits = tf.reshape(states, [-1, self.kernel.shape[0]]) @ self.kernel + self.bias
        shape = [-1, self._config.components, hops, self.bias.shape[0]]
        operators = tf.reshape(tf.nn.softmax(logits), shape)
        # Zeros for Neural-LP's identity, and for operators outside a domain.
        unused = int(not self._config.is_drum) + int(self._slots is not None)
        operators = tf.pad(operators, [[0, 0], [0, 0], [0, 0], [0, unused]])
        if self._slots is not None:
            operators = tf.gather(operators, tf.gather(self._slots, queries), axis=3, batch_dims=1)
        return operators, memories

    def attention(self) -> Attention:
        """For every query."""
        queries = np.arange(len(self._words))
        chunks = np.split(queries, queries[_QUERIES_AT_ONCE::_QUERIES_AT_ONCE])
        parts = [self.call(tf.constant(chunk)) for chunk in chunks]
        return Attention(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def _recur(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """A [Q, width] per step -> the top layer's [Q, units], or [2L, Q, units], per step."""
        for input_kernel, recurrent_kernel, bias in self.cells:
            outputs: list[tf.Tensor] = []
            state = LSTMState(0.0, None)
            for step, value in enumerate(inputs):
                if not step or value is not inputs[step - 1]:
                    projected = tf.matmul(value, input_kernel) + bias
                scores = (
                    projected + tf.matmul(state.hidden, recurrent_kernel) if step else projected
                )
                state = lstm_step(scores, state.cell)
                outputs.append(state.hidden)
            inputs = outputs
        return inputs


def _slots(domains: Ints) -> Ints:
    """[R, K + 1]: where each operator's attention lies. Slot 2D + 1 is always zero."""
    relations, size = domains.shape
    slots = np.full((relations, 2 * relations + 1), 2 * size + 1)
    allowed = np.concatenate(
        [domains, domains + relations, np.full((relations, 1), 2 * relations)], 1
    )
    np.put_along_axis(slots, allowed, np.arange(2 * size + 1), 1)
    return slots
