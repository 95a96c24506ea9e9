"""The baseline: the same model from stock Keras layers, under automatic differentiation."""

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.summarizer.networks.pointer_generator import PointerGenerator
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD, START, UNK

# Attention masks the padding itself.
warnings.filterwarnings("ignore", ".*Downstream layers will not see the mask")


class Stock(keras.Model):
    def __init__(self, ours: PointerGenerator) -> None:
        """With a copy of that model's weights."""
        super().__init__()
        width, self.words = ours.decoder.units, ours.vocab_size
        self.embedding = keras.layers.Embedding(*ours.embedding.shape, weights=[ours.embedding])
        self.encoder = keras.layers.Bidirectional(
            keras.layers.LSTM(width, return_sequences=True, return_state=True)
        )
        self.cell = keras.layers.LSTMCell(width)
        self.encoder.build((None, None, ours.embedding.shape[1]))
        self.cell.build((None, ours.embedding.shape[1]))
        self.encoder.set_weights(_as_keras(ours.encoder_forward) + _as_keras(ours.encoder_backward))
        self.cell.set_weights(_as_keras(ours.decoder))
        for name in (
            "reduce_cell",
            "reduce_hidden",
            "decoder_input",
            "attention_key",
            "attention_query",
            "decoder_output",
        ):
            setattr(self, name, _copy(getattr(ours, name)))
        self.switch, self.projection = _copy(ours.switch), _copy(ours.projection)
        self.v, self.coverage_key = (
            keras.Variable(x.numpy()) for x in (ours.attention_v, ours.coverage_key)
        )
        self.built = True

    def call(self, batch: Batch) -> tf.Tensor:
        """The likelihood's loss plus the coverage's."""
        source, target, _ = batch
        real = source != PAD
        states, h_ahead, c_ahead, h_behind, c_behind = self.encoder(self._embed(source), mask=real)
        keys = self.attention_key(states)

        def step(carried: Any, word: tf.Tensor) -> Any:
            hidden, cell, context, _, covered, _ = carried
            inputs = self.decoder_input(tf.concat([word, context], -1))
            _, (hidden, cell) = self.cell(inputs, [hidden, cell])
            query = self.attention_query(tf.concat([cell, hidden], -1))
            features = tf.tanh(keys + query[:, None] + covered[..., None] * self.coverage_key)
            attention = tf.nn.softmax(tf.where(real, tf.reduce_sum(features * self.v, -1), -1e30))
            context = tf.einsum("bs,bsw->bw", attention, states)
            return hidden, cell, context, attention, covered + attention, inputs

        words = self._embed(tf.pad(tf.transpose(target)[:-1], [[1, 0], [0, 0]], "CONSTANT", START))
        hidden = tf.nn.relu(self.reduce_hidden(tf.concat([h_ahead, h_behind], -1)))
        cell = tf.nn.relu(self.reduce_cell(tf.concat([c_ahead, c_behind], -1)))
        nowhere = tf.zeros_like(source, tf.float32)
        start = hidden, cell, tf.zeros_like(states[:, 0]), nowhere, nowhere, words[0]
        hidden, cell, context, attention, covered, inputs = tf.scan(step, words, start)

        target = tf.transpose(target)
        known = target < self.words
        logits = self.projection(self.decoder_output(tf.concat([hidden, context], -1)))
        surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(
            tf.where(known, target, 0), logits
        )
        switch = tf.sigmoid(self.switch(tf.concat([context, cell, hidden, inputs], -1)))[..., 0]
        copied = tf.reduce_sum(tf.where(target[..., None] == source, attention, 0.0), -1)
        p = switch * tf.where(known, tf.exp(-surprise), 0.0) + (1 - switch) * copied
        losses = tf.reduce_sum(tf.minimum(attention, covered - attention), -1) - tf.math.log(p)
        counted = tf.cast(target != PAD, tf.float32)
        return tf.reduce_mean(tf.reduce_sum(losses * counted, 0) / tf.reduce_sum(counted, 0))

    def _embed(self, words: tf.Tensor) -> tf.Tensor:
        return self.embedding(tf.where(words < self.words, words, UNK))


def _copy(layer: keras.layers.Dense) -> keras.layers.Dense:
    copy = keras.layers.Dense(layer.units, use_bias=layer.use_bias)
    copy.build((None, layer.kernel.shape[0]))
    copy.set_weights(layer.get_weights())
    return copy


def _as_keras(lstm: Any) -> list[Any]:
    """Keras splits the kernel, swaps two gates, and keeps the forget gate's 1 in the bias."""
    write, candidate, keep, show = np.split(np.vstack(lstm.get_weights()), 4, 1)
    keep[-1] += 1
    rows = np.hstack([write, keep, candidate, show])
    return [rows[: -lstm.units - 1], rows[-lstm.units - 1 : -1], rows[-1]]
