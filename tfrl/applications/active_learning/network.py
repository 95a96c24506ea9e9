"""The three Q-networks. A candidate's Q depends neither on its batch nor on padding.

Shapes: B states, C candidates each, N = B × C, L tokens, K labels, H units.
"""

import keras
import tensorflow as tf

from tfrl.applications.active_learning.config import Architecture
from tfrl.applications.active_learning.inputs import COUNTS, Candidates, Context
from tfrl.applications.active_learning.sheet import OFFSETS
from tfrl.nn.ops import dense
from tfrl.nn.rnn import LSTM
from tfrl.text.vocabulary import PAD

FILTERS = 16
_TRELLIS_UNITS = 384
_MATRIX_FILTERS = 16, 32, 32
_EPSILON = 1e-5


class QNetwork:
    def __init__(self, config: Architecture, words: int, labels: int, seed: int = 0) -> None:
        self._config, self._matrix_shape = config, (OFFSETS * words, labels)
        self._uniform = keras.initializers.GlorotUniform(random := keras.random.SeedGenerator(seed))
        start = keras.random.normal((words, config.emb_dim), stddev=0.1, seed=random)
        self.embedding = keras.Variable(start, name="embedding")
        self.variables, width = [self.embedding], config.hidden_size
        self._sentence = self._lstm("sentence", config.emb_dim)
        self._branches = {"sentence": self._dense("sentence_out", width, width)}
        if config.network == "parameter_rnn":
            channels = zip((1, *_MATRIX_FILTERS), _MATRIX_FILTERS, strict=False)
            self._convolutions = [self._convolution(n, *pair) for n, pair in enumerate(channels)]
            self._branches["tagger"] = self._dense(
                "tagger_out", _MATRIX_FILTERS[-1] * labels, width
            )
        elif config.network == "trellis_rnn":
            self._trellis = self._lstm("trellis", labels)
            self._branches["tagger"] = self._dense("tagger_out", width, width)
        else:
            self._filters = self._dense("filters", 3 * labels, FILTERS)
            self._flat = self._dense("trellis", config.max_length * FILTERS, _TRELLIS_UNITS)
            self._branches["tagger"] = self._dense("tagger_out", _TRELLIS_UNITS, width)
        scalars = {"confidence": config.network != "parameter_rnn", "left": config.use_budget}
        self._branches |= {
            k: self._dense(k, 1, width, 0.1) for k, is_on in scalars.items() if is_on
        }
        width *= len(self._branches) if config.network == "trellis_cnn" else 1
        self._output = dense("q", width + COUNTS * config.use_length, 1, kernel_initializer="zeros")
        self.variables += self._output.variables

    def __call__(
        self, candidates: Candidates, context: Context, moments: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """-> Q [B, C], and this batch's own `moments`: the filters' means and variances [2, 16]."""
        candidates.words.shape.assert_has_rank(3)
        count = candidates.words.shape[1]
        flat = Candidates(*(tf.reshape(x, [-1, *x.shape[2:]]) for x in candidates))
        real = flat.words != PAD
        inputs = {
            "sentence": _read(self._sentence, tf.gather(self.embedding.value, flat.words), real),
            "confidence": flat.confidence[:, None],
            "left": tf.repeat(context.left, count)[:, None],
        }
        if self._config.network == "parameter_rnn":
            inputs["tagger"] = tf.repeat(self._of_matrix(context), count, 0)
        elif self._config.network == "trellis_rnn":
            inputs["tagger"] = _read(self._trellis, flat.trellis, real)
        else:
            inputs["tagger"], moments = self._of_trellis(flat.trellis, real, moments)
        branches = [layer(inputs[name]) for name, layer in self._branches.items()]
        if self._config.network == "trellis_cnn":
            parts = [_unit(tf.nn.relu(branch)) for branch in branches]
        else:
            parts = [_unit(tf.nn.relu(tf.add_n(branches)))]
        parts = [self._config.branch_weight * part for part in parts]
        q = self._output(tf.concat(parts + [flat.counts] * self._config.use_length, -1))
        return tf.reshape(q, [-1, count]), moments

    def _of_trellis(self, trellis: tf.Tensor, real: tf.Tensor, moments: tf.Tensor) -> tf.Tensor:
        """Batch normalisation uses running moments in training too. [N, L, K] -> [N, 384]."""
        mask = tf.cast(real, tf.float32)[..., None]
        wide = tf.pad(mask * trellis, [[0, 0], [1, 1], [0, 0]])
        filtered = self._filters(tf.concat([wide[:, :-2], wide[:, 1:-1], wide[:, 2:]], -1))
        normal = mask * tf.nn.relu((filtered - moments[0]) * tf.math.rsqrt(moments[1] + _EPSILON))
        hidden = tf.nn.relu(self._flat(tf.reshape(normal, [normal.shape[0], -1])))
        return hidden, tf.stack(tf.nn.weighted_moments(filtered, [0, 1], mask))

    def _of_matrix(self, context: Context) -> tf.Tensor:
        """Each layer keeps a quarter of the rows, and the last is averaged over them."""
        states, rows, labels = context.weights.shape[0], *self._matrix_shape
        places = (tf.range(states)[:, None] * rows + context.cells[..., 0]) * labels
        flat = tf.math.unsorted_segment_sum(
            context.weights, places + context.cells[..., 1], states * rows * labels
        )
        image = tf.reshape(flat, [states, rows, labels, 1])
        for layer in self._convolutions:
            image = layer(image)
        return tf.reshape(tf.reduce_mean(image, 1), [states, -1])

    def _dense(self, name: str, inputs: int, units: int, bias: float = 0.0) -> keras.Layer:
        start = keras.initializers.Constant(bias)
        layer = dense(name, inputs, units, kernel_initializer=self._uniform, bias_initializer=start)
        self.variables += layer.variables
        return layer

    def _lstm(self, name: str, inputs: int) -> LSTM:
        (layer := LSTM(self._config.hidden_size, self._uniform, name)).build((None, None, inputs))
        self.variables += layer.variables
        return layer

    def _convolution(self, number: int, inputs: int, filters: int) -> keras.Layer:
        options = {
            "activation": "relu",
            "kernel_initializer": self._uniform,
            "name": f"conv{number}",
        }
        layer = keras.layers.Conv2D(filters, (4, 3), (4, 1), "same", **options)
        layer.build((None, None, None, inputs))
        self.variables += layer.variables
        return layer


def _read(lstm: LSTM, inputs: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """[N, L, E] -> the state after the last real token, [N, H]."""
    return lstm(tf.transpose(inputs, [1, 0, 2]), tf.transpose(real))[1].hidden


def _unit(branch: tf.Tensor) -> tf.Tensor:
    """Centred and normalised over each candidate's own units."""
    return tf.nn.l2_normalize(branch - tf.reduce_mean(branch, -1, keepdims=True), -1, _EPSILON)
