"""The pointer-generator with coverage (See et al. 2017), as their released code computes it.

Its ids are *extended*: an article's unknown words have the ids V, V + 1, ..., where V is the
vocabulary's size. They can be copied, but are read as UNK.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from tfrl.nn.attention import coverage_penalty
from tfrl.nn.dropout import NO_DROPOUT, Dropout, next_seeds
from tfrl.nn.ops import along_last_axis, log_softmax_at, matmul, scan
from tfrl.nn.rnn import LSTM, LSTMState
from tfrl.summarizer.config import ModelConfig
from tfrl.summarizer.networks import attention_decoder
from tfrl.summarizer.networks.attention_decoder import DecoderState, Memory, Trace
from tfrl.summarizer.seq2seq import (
    DecoderOutput,
    mean_over_tokens,
    safe_log,
    shift_right,
    target_log_probs,
)
from tfrl.text.tokenizer import NUM_SPELLING_FEATURES, Batch
from tfrl.text.vocabulary import PAD, UNK

NAME = "pointer_generator"
_CERTAIN = 1e4  # A logit whose sigmoid is exactly 1.
_WORD_STREAM, _INPUT_STREAM, _STATE_STREAM = range(3)  # The encoder's random streams for dropout.
_WORD_FEATURES = 4 + NUM_SPELLING_FEATURES
# These layers are never called: fused products with hand-written gradients read their weights.
_FUSED_LAYERS = ("decoder_input", "decoder", "attention_key", "attention_query", "projection")


@keras.saving.register_keras_serializable("tfrl")
class PointerGenerator(keras.Model):
    """An LSTM encoder and decoder with attention, which can also copy the article's words.

    It implements `Seq2Seq`, and has its weights as soon as it is constructed. A subclass changes
    a layer by overriding `make_layer`.

    Args:
        vocab_size: The tokenizer's size, with the four special tokens.
        dropout: The share of units that `call(..., training=True)` drops.
        word_dropout: The share of an article's words that it reads as UNK.
        cov_loss_wt: The weight of the coverage loss that `call` adds to `losses`.
        precision: "float32" or "bfloat16", for the large matrix products. All else is float32.
        **options: The model's flags of `tfrl train`, with the same defaults: `hidden_dim`,
            `enc_hidden_dim`, `dec_hidden_dim`, `emb_dim`, `pointer_gen`, `coverage`,
            `use_temporal_attention`, `intradecoder`, `matrix_attention`, `share_decoder_weights`,
            `word_features`, `rand_unif_init_mag` and `trunc_norm_init_std`. Any others are those
            of `keras.Model`.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        dropout: float = 0.0,
        word_dropout: float = 0.0,
        cov_loss_wt: float = 1.0,
        precision: str = "float32",
        name: str = NAME,
        **options: Any,
    ) -> None:
        config = ModelConfig.from_flat(options | {"vocab_size": vocab_size})
        keras_options = {key: options[key] for key in options.keys() - config.flat().keys()}
        super().__init__(name=name, **keras_options)
        if not (0 <= dropout < 1 and 0 <= word_dropout < 1):
            raise ValueError("dropout and word_dropout must be at least 0, and below 1.")
        if self.compute_dtype != "float32" or precision not in ("float32", "bfloat16"):
            raise ValueError('The dtype must be float32, and precision "float32" or "bfloat16".')
        self.config, self.precision = config, precision
        self.vocab_size, self.hidden_size = vocab_size, config.architecture.decoder_width
        self.dropout, self.word_dropout, self.cov_loss_wt = dropout, word_dropout, cov_loss_wt
        self.build(None)
        self._check_fused_layers()

    def get_config(self) -> dict[str, Any]:
        names = ("name", "trainable", "dropout", "word_dropout", "cov_loss_wt", "precision")
        return self.config.flat() | {name: getattr(self, name) for name in names}

    def make_layer(self, name: str, default: keras.Layer) -> keras.Layer:
        """Returns the layer to use under this name. Override it to replace one.

        `default` is not built yet. docs/how-to/keras_models.md lists the names, and what may
        replace each.
        """
        return default

    def build(self, input_shape: None) -> None:
        """Creates the weights. Their order fixes what a seed draws for each."""
        config, options = self.config, self.config.architecture
        hidden, context, emb = self.hidden_size, 2 * options.encoder_width, options.emb_dim

        # A Keras initializer repeats its draw, so each weight needs one of its own.
        def normal() -> keras.Initializer:
            return keras.initializers.TruncatedNormal(stddev=config.trunc_norm_init_std)

        def add(default: keras.Layer, input_shape: tuple[int | None, ...]) -> None:
            layer = self.make_layer(default.name, default)
            if getattr(layer, "units", default.units) != default.units:
                raise ValueError(f"The layer {default.name!r} must have {default.units} units.")
            if not layer.built:
                layer.build(input_shape)
            setattr(self, default.name, layer)

        def add_lstm(name: str, units: int) -> None:
            limit = config.rand_unif_init_mag
            uniform = keras.initializers.RandomUniform(-limit, limit)
            add(LSTM(units, uniform, name, self.precision), (None, None, emb))

        def add_dense(name: str, input_dim: int, units: int, **dense_options: Any) -> None:
            add(keras.layers.Dense(units, name=name, **dense_options), (None, input_dim))

        def add_normal_dense(name: str, input_dim: int, units: int) -> None:
            initializers = {"kernel_initializer": normal(), "bias_initializer": normal()}
            add_dense(name, input_dim, units, **initializers)

        self.embedding = self.add_weight((self.vocab_size, emb), normal(), name="embedding")
        add_lstm("encoder_forward", options.encoder_width)
        add_lstm("encoder_backward", options.encoder_width)
        add_normal_dense("reduce_cell", context, hidden)
        add_normal_dense("reduce_hidden", context, hidden)
        add_dense("decoder_input", emb + context, emb)
        add_lstm("decoder", hidden)
        add_dense("attention_key", context, context, use_bias=False)
        add_dense("attention_query", 2 * hidden, context)
        self.attention_v = self.add_weight((context,), "glorot_uniform", name="attention_v")
        # Present even when unused, so that coverage can be switched on in the middle of a run.
        self.coverage_key = self.add_weight((context,), "glorot_uniform", name="coverage_key")
        add_dense("decoder_output", hidden + context, hidden)
        if options.pointer_gen:
            add_dense("switch", context + 2 * hidden + emb, 1)
        add_normal_dense("projection", hidden, self.vocab_size)
        if options.share_decoder_weights:
            add_dense("sharing", emb + hidden, hidden, use_bias=False)
        if options.word_features:  # From zero, so that one that training never meets has no effect.
            self.features = self.add_weight((_WORD_FEATURES, emb), "zeros", name="features")
        self._variants: list[attention_decoder.AttentionVariant] = []
        if options.matrix_attention:
            self._variants.append(attention_decoder.BilinearAttention())
        if options.use_temporal_attention:
            self._variants.append(attention_decoder.TemporalAttention())
        if options.intradecoder:
            self._variants.append(
                attention_decoder.IntraDecoderAttention(
                    hidden, context, options.matrix_attention, self._hidden
                )
            )
        if self.dropout or self.word_dropout:
            self.seed_generator = keras.random.SeedGenerator(name="dropout")

    def _check_fused_layers(self) -> None:
        """Refuses a replacement that computes anything else than the fused products do."""
        for name in _FUSED_LAYERS:
            layer = getattr(self, name)
            if name == "decoder":
                is_plain = type(layer) is LSTM
            else:
                is_plain = (
                    type(layer) is keras.layers.Dense
                    and layer.activation is keras.activations.linear
                    and layer.activity_regularizer is None
                    and layer.use_bias == (name != "attention_key")
                )
            if not is_plain:
                raise ValueError(
                    f"The layer {name!r} is never called: the model reads its weights. Only their"
                    " initializers, regularizers and constraints can change."
                    " docs/how-to/keras_models.md lists the layers that you can replace freely."
                )

    def call(self, batch: Batch, training: bool = False) -> tf.Tensor:
        """Returns the log-probability of each target token, [B, T], which is 0 at padding.

        With coverage, it adds the weighted coverage loss to `losses`.
        """
        dropout = NO_DROPOUT
        if training and (self.dropout or self.word_dropout):
            dropout = Dropout(self.dropout, self.word_dropout, next_seeds(self.seed_generator))
        memory, mask = self.encode(batch, dropout), batch.target != PAD
        (output,) = self.decode(memory, [batch.target], dropout)
        for loss in self.auxiliary_losses(output, mask).values():
            self.add_loss(self.cov_loss_wt * tf.reduce_mean(loss))
        return tf.where(mask, target_log_probs(self, memory, output, batch.target), 0.0)

    def embed(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the embeddings [..., E] of extended ids."""
        return tf.gather(self.embedding, tf.where(ids < self.vocab_size, ids, UNK))

    def encode(self, batch: Batch, dropout: Dropout = NO_DROPOUT) -> Memory:
        """Runs the bidirectional encoder, and prepares what every decoder step shares."""
        source, options = batch.source, self.config.architecture
        source.shape.assert_has_rank(2)
        inputs = self.embed(dropout.words(source, _WORD_STREAM, UNK))
        if options.word_features:
            inputs += matmul(_word_features(batch), tf.convert_to_tensor(self.features))
        inputs = tf.transpose(dropout.units(inputs, _INPUT_STREAM), [1, 0, 2])
        mask = tf.transpose(source) != PAD
        forward, last = self.encoder_forward(inputs, mask)
        backward, first = self.encoder_backward(inputs, mask, reverse=True)
        states = tf.transpose(tf.concat([forward, backward], -1), [1, 0, 2])
        states = dropout.units(states, _STATE_STREAM)
        initial = LSTMState(
            tf.nn.relu(self.reduce_cell(tf.concat([last.cell, first.cell], -1))),
            tf.nn.relu(self.reduce_hidden(tf.concat([last.hidden, first.hidden], -1))),
        )
        projection = tf.convert_to_tensor(self.projection.kernel)
        if options.share_decoder_weights:
            both = tf.concat([self.embedding, tf.transpose(projection)], 1)
            projection = tf.transpose(tf.tanh(self.sharing(both)))
        keys = matmul(states, self._in_precision(self.attention_key.kernel))
        return Memory(source, states, keys, initial, projection)

    def decode(
        self, memory: Memory, targets: list[tf.Tensor], dropout: Dropout = NO_DROPOUT
    ) -> list[DecoderOutput]:
        """Teacher-forces the N targets [B, T] in one loop, which ends when only padding is left."""
        ids = tf.transpose(tf.stack(targets), [2, 1, 0])  # [T, B, N]
        previous, steps = self.embed(shift_right(ids)), tf.shape(ids)[0]
        limit = tf.reduce_max(tf.where(ids != PAD, tf.range(steps)[:, None, None] + 1, 0))
        start = self.initial_state(memory, len(targets), steps)
        if self._variants:  # The hand-written backward pass is the plain decoder's.
            step = functools.partial(self.decode_embedded, memory)
            _, stacked = scan(step, start, previous, limit=limit)
        else:
            weights, inputs = self._decoder_weights(), self._token_input(previous)
            stacked = self._output(attention_decoder.unroll(weights, memory, start, inputs, limit))
        fields = [tf.unstack(tf.transpose(x, [2, 1, 0, 3]), len(targets)) for x in stacked]
        return [DecoderOutput(*parts).with_dropout(dropout) for parts in zip(*fields, strict=True)]

    def initial_state(
        self, memory: Memory, hypotheses: int, max_steps: int | tf.Tensor
    ) -> DecoderState:
        """Returns the encoder's reduced state, no context and no coverage, for each hypothesis."""
        state = DecoderState(
            memory.initial,
            tf.zeros_like(memory.states[:, 0]),
            tf.zeros_like(memory.source, tf.float32),
            tuple(variant.initial_state(memory, max_steps) for variant in self._variants),
        )
        tiled: DecoderState = tf.nest.map_structure(lambda x: tf.stack([x] * hypotheses, 1), state)
        return tiled

    def decode_step(
        self, memory: Memory, state: DecoderState, previous_ids: tf.Tensor
    ) -> tuple[DecoderState, DecoderOutput]:
        """Advances each hypothesis by its last token, [B, M]."""
        return self.decode_embedded(memory, state, self.embed(previous_ids))

    def decode_embedded(
        self, memory: Memory, state: DecoderState, previous: tf.Tensor
    ) -> tuple[DecoderState, DecoderOutput]:
        """Advances each hypothesis by the embedding of its last token, [B, M, E]."""
        weights, inputs = self._decoder_weights(), self._token_input(previous)
        plain, trace = attention_decoder.step(weights, memory, state, inputs)
        variants = list(state.variants)
        for index, variant in enumerate(self._variants):
            trace, variants[index] = variant.rewrite(memory, trace, variants[index])
        coverage = state.coverage + trace.attention
        next_state = DecoderState(plain.lstm, trace.context, coverage, tuple(variants))
        return next_state, self._output(trace)

    def probs(self, memory: Memory, output: DecoderOutput) -> tf.Tensor:
        """Returns the probability of every extended id, [B, M, V + S] (See et al., eq. 9)."""
        logits = matmul(output.hidden, self._in_precision(memory.projection)) + self.projection.bias
        generated = self.p_gen(output) * tf.nn.softmax(logits)
        extended = tf.concat([generated, tf.zeros_like(output.attention)], -1)
        source = tf.broadcast_to(memory.source[:, None], tf.shape(output.attention))
        copied = tf.sigmoid(-output.extras) * output.attention
        return tf.tensor_scatter_nd_add(extended, along_last_axis(source), copied)

    def log_probs(
        self, memory: Memory, output: DecoderOutput, ids: tf.Tensor, mask: tf.Tensor
    ) -> tf.Tensor:
        """Returns the log-probabilities of `ids` [B, M, K], without forming the distribution.

        A model that cannot copy takes an id beyond the vocabulary for UNK.
        """
        ids.shape.assert_has_rank(3)
        is_known, kernel = ids < self.vocab_size, self._in_precision(memory.projection)
        known = tf.where(is_known, ids, UNK)
        generated = tf.exp(log_softmax_at(output.hidden, kernel, self.projection.bias, known, mask))
        if not self.config.architecture.pointer_gen:
            return safe_log(generated)
        matches = ids[..., None] == memory.source[:, None, None]  # [B, M, K, S]
        copied = tf.reduce_sum(tf.where(matches, output.attention[:, :, None], 0.0), -1)
        return safe_log(
            self.p_gen(output) * tf.where(is_known, generated, 0.0)
            + tf.sigmoid(-output.extras) * copied
        )

    def auxiliary_losses(self, output: DecoderOutput, mask: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns each example's coverage loss per token, if the model has coverage."""
        if not self.config.coverage:
            return {}
        return {"coverage_loss": mean_over_tokens(coverage_penalty(output.attention), mask)}

    def p_gen(self, output: DecoderOutput) -> tf.Tensor:
        """Returns the probability of generating, [B, M, 1]. An output's `extras` is its logit."""
        return tf.sigmoid(output.extras)

    def without_copying(self, output: DecoderOutput) -> DecoderOutput:
        """Returns the output with a p_gen of 1."""
        return output._replace(extras=tf.zeros_like(output.hidden[..., :1]) + _CERTAIN)

    def _token_input(self, embedded: tf.Tensor) -> tf.Tensor:
        """Returns the last token's term of `decoder_input`. The step adds the context's term."""
        layer = self.decoder_input
        return matmul(embedded, layer.kernel[: embedded.shape[-1]]) + layer.bias

    def _decoder_weights(self) -> attention_decoder.Weights:
        emb = self.config.architecture.emb_dim
        weights = attention_decoder.Weights(
            context_kernel=self._in_precision(self.decoder_input.kernel[emb:]),
            lstm_kernel=self._in_precision(self.decoder.kernel),
            lstm_bias=self.decoder.bias,
            query_kernel=self._in_precision(self.attention_query.kernel),
            query_bias=self.attention_query.bias,
            coverage_key=self.coverage_key * (1.0 if self.config.coverage else 0.0),
            v=self.attention_v,
        )
        return attention_decoder.Weights(*map(tf.convert_to_tensor, weights))

    def _in_precision(self, kernel: keras.Variable | tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(kernel), self.precision)

    def _hidden(self, trace: Trace) -> tf.Tensor:
        return _on_rows(self.decoder_output, tf.concat([trace.hidden, trace.context], -1))

    def _output(self, trace: Trace) -> DecoderOutput:
        output = DecoderOutput(self._hidden(trace), trace.attention)
        if not self.config.architecture.pointer_gen:
            return self.without_copying(output)
        features = tf.concat([trace.context, trace.cell, trace.hidden, trace.inputs], -1)
        return output._replace(extras=_on_rows(self.switch, features))


def _on_rows(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Applies a layer to [..., I] as [rows, I], because a replacement may take only one rank."""
    if type(layer) is keras.layers.Dense:
        return layer(inputs)
    rows = layer(tf.reshape(inputs, [-1, inputs.shape[-1]]))
    outputs = tf.reshape(rows, tf.concat([tf.shape(inputs)[:-1], rows.shape[-1:]], 0))
    return tf.ensure_shape(outputs, [*inputs.shape[:-1], rows.shape[-1]])


def _word_features(batch: Batch) -> tf.Tensor:
    """Returns each word's count, whether it is new, its position and its spelling, [B, S, F].

    That is all that an article tells about an unknown word.
    """
    position = tf.range(tf.shape(batch.source)[1])
    same = batch.source[:, :, None] == batch.source[:, None]
    count = tf.reduce_sum(tf.cast(same, tf.float32), -1)
    is_new = ~tf.reduce_any(same & (position[:, None] > position), -1)
    depth = tf.math.log1p(tf.cast(position, tf.float32)) / 3 - 1 + tf.zeros_like(count)
    columns = [tf.math.log(count), count > 1, is_new, depth, *tf.unstack(batch.spellings, axis=2)]
    return tf.stack([tf.cast(column, tf.float32) for column in columns], -1)
