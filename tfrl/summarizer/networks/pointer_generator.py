"""What an article tells about its own words, which is all there is to know of an unknown one.

The pointer-generator with coverage (See et al. 2017), as their released code computes it.

Word ids are *extended*: an article's unknown words have the ids V, V + 1, ..., which can be
copied but are read as UNK.

Carrying a model's weights over to another vocabulary.
"""

import dataclasses
import functools
import logging
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.nn.dropout import NO_DROPOUT, Dropout
from tfrl.nn.ops import dense, log_softmax_at, matmul, scan
from tfrl.nn.rnn import LSTM, LSTMState
from tfrl.summarizer.config import ModelConfig
from tfrl.summarizer.networks import attention_decoder
from tfrl.summarizer.networks.attention_decoder import DecoderState, Memory
from tfrl.text.tokenizer import NUM_SPELLING_FEATURES, Batch
from tfrl.text.vocabulary import PAD, SPECIAL_WORDS, START, UNK, Vocabulary
from tfrl.training.checkpoints import Checkpoint

_log = logging.getLogger(__name__)

COUNT = 4 + NUM_SPELLING_FEATURES


def of(batch: Batch) -> tf.Tensor:
    """Each word's count, whether it is new, its place and its spelling. [B, S, COUNT]."""
    place = tf.range(tf.shape(batch.source)[1])
    same = batch.source[:, :, None] == batch.source[:, None]
    count = tf.reduce_sum(tf.cast(same, tf.float32), -1)
    is_new = ~tf.reduce_any(same & (place[:, None] > place), -1)
    depth = tf.math.log1p(tf.cast(place, tf.float32)) / 3 - 1 + tf.zeros_like(count)
    columns = [tf.math.log(count), count > 1, is_new, depth, *tf.unstack(batch.spellings, axis=2)]
    return tf.stack([tf.cast(column, tf.float32) for column in columns], -1)


NAME = "pointer_generator"
_SMALLEST_PROBABILITY = 1e-15
_CERTAIN = 1e4  # As a logit.
_WORDS, _INPUTS, _STATES, _OUTPUTS = range(4)  # Dropout's random streams.


class DecoderOutput(NamedTuple):
    """What fixes the next word's distribution. M is hypotheses or steps."""

    output: tf.Tensor  # [B, M, H]
    attention: tf.Tensor  # [B, M, S]
    switch: tf.Tensor  # [B, M, 1] the logit of p_gen

    def thinned(self, dropout: Dropout) -> "DecoderOutput":
        return self._replace(output=dropout.units(self.output, _OUTPUTS))

    def without_copying(self) -> "DecoderOutput":
        return self._replace(switch=tf.zeros_like(self.switch) + _CERTAIN)


class PointerGenerator(keras.Model):
    def __init__(self, config: ModelConfig, vocab_size: int, precision: str = "float32") -> None:
        """`vocab_size` is the vocabulary's real size, which may be below the one asked for.

        `precision` is that of the large matrix products. Weights and all else are float32.
        """
        super().__init__(name=NAME)
        self.config = config
        self.vocab_size = vocab_size
        self._precision = precision
        self.build(None)

    def build(self, input_shape: None) -> None:
        config, shape = self.config, self.config.architecture
        hidden, context, emb = shape.decoder_width, 2 * shape.encoder_width, shape.emb_dim

        # A Keras initializer repeats its draw, so each weight needs one of its own.
        def normal() -> keras.Initializer:
            return keras.initializers.TruncatedNormal(stddev=config.trunc_norm_init_std)

        def lstm(name: str, units: int) -> LSTM:
            limit = config.rand_unif_init_mag
            layer = LSTM(
                units, keras.initializers.RandomUniform(-limit, limit), name, self._precision
            )
            layer.build((None, emb))
            return layer

        def normal_dense(name: str, inputs: int, units: int) -> keras.layers.Dense:
            return dense(
                name, inputs, units, kernel_initializer=normal(), bias_initializer=normal()
            )

        self.embedding = self.add_weight((self.vocab_size, emb), normal(), name="embedding")
        self.forward_lstm = lstm("encoder_forward", shape.encoder_width)
        self.backward_lstm = lstm("encoder_backward", shape.encoder_width)
        self.reduce_cell = normal_dense("reduce_cell", context, hidden)
        self.reduce_hidden = normal_dense("reduce_hidden", context, hidden)
        self.mix_input = dense("decoder_input", emb + context, emb)
        self.decoder_lstm = lstm("decoder", hidden)
        self.key = dense("attention_key", context, context, use_bias=False)
        self.query = dense("attention_query", 2 * hidden, context)
        self.v = self.add_weight((context,), "glorot_uniform", name="attention_v")
        # Present even when unused, so that coverage can be switched on in the middle of a run.
        self.coverage_key = self.add_weight((context,), "glorot_uniform", name="coverage_key")
        self.mix_output = dense("decoder_output", hidden + context, hidden)
        if shape.pointer_gen:
            self.switch = dense("switch", context + 2 * hidden + emb, 1)
        self.projection = normal_dense("projection", hidden, self.vocab_size)
        if shape.share_decoder_weights:
            self.sharing = dense("sharing", emb + hidden, hidden, use_bias=False)
        if shape.word_features:  # From zero, so that one that training never meets has no effect.
            self.features = self.add_weight((COUNT, emb), "zeros", name="features")
        self._variants: list[attention_decoder.Variant] = []
        if shape.matrix_attention:
            self._variants.append(attention_decoder.Bilinear())
        if shape.use_temporal_attention:
            self._variants.append(attention_decoder.Temporal())
        if shape.intradecoder:
            layer = attention_decoder.IntraDecoder(
                hidden, context, shape.matrix_attention, self._output
            )
            self._variants.append(layer)

    def call(self, batch: Batch) -> tf.Tensor:
        """log P of each target word, [B, T]."""
        memory, target = self.encode(batch), batch.target
        (emission,) = self.follow(memory, [target])
        return self.log_probabilities(emission, memory, target[..., None], target != PAD)[..., 0]

    def embed(self, words: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.embedding, tf.where(words < self.vocab_size, words, UNK))

    def encode(self, batch: Batch, dropout: Dropout = NO_DROPOUT) -> Memory:
        """It does not read the batch's target."""
        source = batch.source
        source.shape.assert_has_rank(2)
        inputs = self.embed(dropout.words(source, _WORDS, UNK))
        if self.config.architecture.word_features:
            inputs += matmul(of(batch), tf.convert_to_tensor(self.features))
        inputs = tf.transpose(dropout.units(inputs, _INPUTS), [1, 0, 2])
        real = tf.transpose(source) != PAD
        ahead, last = self.forward_lstm(inputs, real)
        behind, first = self.backward_lstm(inputs, real, reverse=True)
        states = dropout.units(tf.transpose(tf.concat([ahead, behind], -1), [1, 0, 2]), _STATES)
        initial = LSTMState(
            tf.nn.relu(self.reduce_cell(tf.concat([last.cell, first.cell], -1))),
            tf.nn.relu(self.reduce_hidden(tf.concat([last.hidden, first.hidden], -1))),
        )
        projection = tf.convert_to_tensor(self.projection.kernel)
        if self.config.architecture.share_decoder_weights:
            both = tf.concat([self.embedding, tf.transpose(projection)], 1)
            projection = tf.transpose(tf.tanh(self.sharing(both)))
        keys = matmul(states, self._lowered(self.key.kernel))
        return Memory(source, states, keys, initial, projection)

    def start(self, memory: Memory, hypotheses: int, steps: Any) -> DecoderState:
        """For summaries of at most `steps` words."""
        state = DecoderState(
            memory.initial,
            tf.zeros_like(memory.states[:, 0]),
            tf.zeros_like(memory.source, tf.float32),
            tuple(variant.start(memory, steps) for variant in self._variants),
        )
        tiled: DecoderState = tf.nest.map_structure(lambda x: tf.stack([x] * hypotheses, 1), state)
        return tiled

    def step(
        self, memory: Memory, state: DecoderState, previous: tf.Tensor
    ) -> tuple[DecoderState, DecoderOutput]:
        """previous: [B, N, E], the embedding of each hypothesis's last word."""
        plain, trace = attention_decoder.step(
            self._decoder_weights(), memory, state, self._mixed(previous)
        )
        memos = list(state.memos)
        for number, variant in enumerate(self._variants):
            trace, memos[number] = variant.rewrite(memory, trace, memos[number])
        covered = state.covered + trace.attention
        return DecoderState(plain.lstm, trace.context, covered, tuple(memos)), self._emit(trace)

    def follow(self, memory: Memory, summaries: list[tf.Tensor]) -> list[DecoderOutput]:
        """Teacher forcing: for each of N summaries [B, T], the emission before each word.

        It stops once only PAD is left, so an emission before PAD means nothing.
        """
        words = tf.transpose(tf.stack(summaries), [2, 1, 0])  # [T, B, N]
        previous, steps = self.embed(shifted(words)), tf.shape(words)[0]
        limit = tf.reduce_max(tf.where(words != PAD, tf.range(steps)[:, None, None] + 1, 0))
        start = self.start(memory, len(summaries), steps)
        if self._variants:  # The hand-written backward pass is the plain decoder's.
            _, stacked = scan(functools.partial(self.step, memory), start, previous, limit=limit)
        else:
            weights, mixed = self._decoder_weights(), self._mixed(previous)
            stacked = self._emit(attention_decoder.unroll(weights, memory, start, mixed, limit))
        fields = [tf.unstack(tf.transpose(x, [2, 1, 0, 3]), len(summaries)) for x in stacked]
        return [DecoderOutput(*parts) for parts in zip(*fields, strict=True)]

    def _mixed(self, embedded: tf.Tensor) -> tf.Tensor:
        """The last word's share of the decoder's input."""
        return matmul(embedded, self.mix_input.kernel[: embedded.shape[-1]]) + self.mix_input.bias

    def _decoder_weights(self) -> attention_decoder.Weights:
        weights = attention_decoder.Weights(
            context_kernel=self._lowered(self.mix_input.kernel[self.config.architecture.emb_dim :]),
            lstm_kernel=self._lowered(self.decoder_lstm.kernel),
            lstm_bias=self.decoder_lstm.bias,
            query_kernel=self._lowered(self.query.kernel),
            query_bias=self.query.bias,
            coverage_key=self.coverage_key * float(self.config.coverage),
            v=self.v,
        )
        return attention_decoder.Weights(*map(tf.convert_to_tensor, weights))

    def _lowered(self, kernel: Any) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(kernel), self._precision)

    def _output(self, trace: attention_decoder.Trace) -> tf.Tensor:
        return self.mix_output(tf.concat([trace.hidden, trace.context], -1))

    def _emit(self, trace: attention_decoder.Trace) -> DecoderOutput:
        output = self._output(trace)
        if not self.config.architecture.pointer_gen:
            return DecoderOutput(output, trace.attention, output[..., :1]).without_copying()
        switch = self.switch(tf.concat([trace.context, trace.cell, trace.hidden, trace.inputs], -1))
        return DecoderOutput(output, trace.attention, switch)

    def log_probabilities(
        self, emission: DecoderOutput, memory: Memory, words: tf.Tensor, real: tf.Tensor
    ) -> tf.Tensor:
        """log P of chosen words, without the whole distribution. words: [B, M, K] -> [B, M, K].

        Where `real` [B, M] is false, the result is finite and means nothing.
        A model that cannot copy takes a word beyond the vocabulary for UNK.
        """
        words.shape.assert_has_rank(3)
        known, layer = (
            words < self.vocab_size,
            (self._lowered(memory.projection), self.projection.bias),
        )
        generated = tf.exp(
            log_softmax_at(emission.output, *layer, tf.where(known, words, UNK), real)
        )
        if not self.config.architecture.pointer_gen:
            return safe_log(generated)
        matches = words[..., None] == memory.source[:, None, None]  # [B, M, K, S]
        copied = tf.reduce_sum(tf.where(matches, emission.attention[:, :, None], 0.0), -1)
        return safe_log(
            tf.sigmoid(emission.switch) * tf.where(known, generated, 0.0)
            + tf.sigmoid(-emission.switch) * copied
        )

    def distribution(self, emission: DecoderOutput, memory: Memory) -> tf.Tensor:
        """P of every extended id, [B, M, V + S]."""
        logits = matmul(emission.output, self._lowered(memory.projection)) + self.projection.bias
        generated = tf.sigmoid(emission.switch) * tf.nn.softmax(logits)
        extended = tf.concat([generated, tf.zeros_like(emission.attention)], -1)
        positions = tf.broadcast_to(memory.source[:, None], tf.shape(emission.attention))
        copied = tf.sigmoid(-emission.switch) * emission.attention
        return tf.tensor_scatter_nd_add(extended, along_last_axis(positions), copied)


def shifted(words: tf.Tensor) -> tf.Tensor:
    """The word before each, START for the first. [T, ...]."""
    return tf.concat([tf.zeros_like(words[:1]) + START, words[:-1]], 0)


def is_writable(size: tf.Tensor) -> tf.Tensor:
    """Which of `size` extended ids a summary may contain or end with."""
    ids = tf.range(size)
    return (ids != UNK) & (ids != PAD) & (ids != START)


def safe_log(probability: tf.Tensor) -> tf.Tensor:
    return tf.math.log(probability + _SMALLEST_PROBABILITY)


def along_last_axis(words: tf.Tensor) -> tf.Tensor:
    """Scatter indices [B, M, K, 3] that address `words` [B, M, K] in a tensor [B, M, ...]."""
    shape = tf.shape(words)
    rows = tf.broadcast_to(tf.range(shape[0])[:, None, None], shape)
    columns = tf.broadcast_to(tf.range(shape[1])[None, :, None], shape)
    return tf.stack([rows, columns, words], -1)


_RAREST = 10  # One word in this many.


def remap_vocabulary(checkpoint: Checkpoint, old: Vocabulary, new: Vocabulary) -> Checkpoint:
    """A new word starts as the model knew it: read as UNK, and as unlikely as its rarest words."""
    if old.words == new.words:
        return checkpoint
    ids = {word: number for number, word in enumerate(old.words)}
    places = np.array([ids.get(word, -1) for word in new.words])
    arrays, rarest = dict(checkpoint.arrays), slice(-1 - len(old.counts) // _RAREST, None)
    arrays[f"{NAME}/embedding"] = arrays[f"{NAME}/embedding"][np.where(places < 0, UNK, places)]
    for name in (f"{NAME}/projection/kernel", f"{NAME}/projection/bias"):
        usual = arrays[name][..., rarest].mean(-1, keepdims=True)
        arrays[name] = np.where(places < 0, usual, arrays[name][..., places])
    shared = int((places >= 0).sum()) - len(SPECIAL_WORDS)
    _log.info(
        "%s of the new vocabulary's %s words keep their weights. --keep_vocabulary keeps the old.",
        *(f"{count:,}" for count in (shared, len(new.counts))),
    )
    return dataclasses.replace(checkpoint, arrays=arrays)
