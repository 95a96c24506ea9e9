"""Embeddings, a stack of GRUs and a softmax. The state starts at zero for each sentence."""

import functools

import keras
import tensorflow as tf

from tfrl.applications.language_model.config import Architecture
from tfrl.nn.dropout import NO_DROPOUT, Dropout
from tfrl.nn.ops import log_softmax_at, matmul
from tfrl.nn.rnn import GRU
from tfrl.text.vocabulary import PAD, START


class LanguageModel:
    def __init__(self, config: Architecture, words: int, seed: int = 0) -> None:
        random, self._config = keras.random.SeedGenerator(seed), config
        bound = config.hidden_size**-0.5
        uniform = keras.initializers.RandomUniform(-bound, bound, random)
        self._embedding = keras.Variable(uniform((words, config.embed_size)), name="embedding")
        widths = [config.embed_size] + [config.hidden_size] * (config.num_layers - 1)
        self._layers = [
            GRU(f"gru{n}", w, config.hidden_size, uniform) for n, w in enumerate(widths)
        ]
        self._bias = keras.Variable(tf.zeros(words), name="output_bias")
        self.variables = [self._embedding, self._bias]
        self.variables += [variable for layer in self._layers for variable in layer.variables]
        if not config.tie_weights:
            self._kernel = keras.Variable(
                uniform((config.hidden_size, words)), name="output_kernel"
            )
            self.variables.append(self._kernel)

    def log_probabilities(self, targets: tf.Tensor, dropout: Dropout = NO_DROPOUT) -> tf.Tensor:
        """Of each word, given those before it. targets: [B, T] -> [B, T], zero on padding."""
        targets.shape.assert_has_rank(2)
        drop = functools.partial(dropout.units, time_axis=0)
        targets = tf.transpose(targets)
        real = targets != PAD
        longest = tf.reduce_sum(tf.cast(tf.reduce_any(real, 1), tf.int32))
        inputs = tf.pad(targets[:-1], [[1, 0], [0, 0]], constant_values=START)
        states = drop(tf.gather(self._embedding.value, inputs), 0)
        for number, layer in enumerate(self._layers, 1):
            states = drop(layer(states, longest), number)
        chosen = log_softmax_at(states, self._output(), self._bias.value, targets[..., None], real)
        return tf.transpose(chosen[..., 0])

    def start(self, sentences: int) -> list[tf.Tensor]:
        return [tf.zeros([sentences, self._config.hidden_size]) for _ in self._layers]

    def step(self, words: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """words: [B]; each layer's state [B, H] -> the next word's logits [B, V], new states."""
        outputs = [tf.gather(self._embedding.value, words)]
        for layer, state in zip(self._layers, states, strict=True):
            outputs.append(layer.step(outputs[-1], state))
        return matmul(outputs[-1], self._output()) + self._bias, outputs[1:]

    def _output(self) -> tf.Tensor:
        if self._config.tie_weights:
            return tf.transpose(self._embedding.value)
        return tf.convert_to_tensor(self._kernel)
