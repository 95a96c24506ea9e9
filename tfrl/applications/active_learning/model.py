"""The Q-network that values a query, its input features, and the greedy policy over it.

A candidate's Q-value depends neither on its batch nor on padding.

Shapes: B states, C candidates each, N = B × C, L tokens, K labels, H units.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from tfrl.applications.active_learning import data
from tfrl.applications.active_learning.config import ModelConfig
from tfrl.applications.active_learning.data import NUM_OFFSETS, Floats, Indices, Ints
from tfrl.applications.active_learning.env import LabellingState, Query
from tfrl.errors import InputError
from tfrl.nn.ops import dense
from tfrl.nn.rnn import LSTM
from tfrl.rl.returns import one_step_returns
from tfrl.text.vocabulary import PAD, UNK, Vocabulary
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.compiling import compiled

_NUM_COUNTS, _NUM_STAKES = 3, 2
_STAKE_SCALE = 30.0  # It brings a typical stake to about 1.
_MAX_CRF_WEIGHTS = 4096  # The largest are kept. The L1 penalty leaves fewer from 100 sentences.
_TRELLIS_FILTERS, _TRELLIS_UNITS = 16, 384
_MATRIX_FILTERS = 16, 32, 32
_EPSILON = 1e-5
_CHUNK_SIZE = 100  # Candidates per call of the network.


class CandidateFeatures(NamedTuple):
    """What the network reads of C candidates."""

    words: Ints  # [C, L]
    marginals: Floats  # [C, L, K], the tagger's trellis.
    confidence: Floats  # [C]
    counts: Floats  # [C, 3]: length, new words and length × (1 − confidence), per mean length.
    stakes: Floats  # [C, 2]: the pool's mean stake for its cost, and how far each is above that.

    def take(self, rows: Indices) -> "CandidateFeatures":
        """Returns the features of the candidates in these rows."""
        return CandidateFeatures._make(array[rows] for array in self)


class StateFeatures(NamedTuple):
    """What the network reads of a state. Only `parameter_rnn` has any of the CRF's W weights."""

    budget_left: Floats  # A scalar, as a fraction of the budget.
    crf_cells: Ints  # [W, 2], a row and a column of the CRF's emission matrix.
    crf_weights: Floats  # [W], the values in those cells.


class FeatureEncoder:
    """Makes the network's inputs. The network has columns for the corpus's first `num_labels`."""

    def __init__(
        self, corpus: data.EncodedCorpus, vocab: Vocabulary, num_labels: int, config: ModelConfig
    ) -> None:
        self._corpus, self._num_labels, self._config = corpus, num_labels, config
        ids = {word: number for number, word in enumerate(vocab.words) if number != PAD}
        self._ids = np.array([PAD] + [ids.get(word, UNK) for word in corpus.lexicon[1:]], np.int32)
        self._vocab_size, self._mean_length = len(vocab), corpus.lengths.mean()

    def candidates(self, state: LabellingState, indices: Indices) -> CandidateFeatures:
        """Returns the features of these sequences, truncated or padded to `max_length`."""
        tagger, costs = state.tagger, state.env.costs
        stakes = np.zeros((len(indices), _NUM_STAKES))
        if self._config.use_stakes:
            for_cost = _STAKE_SCALE * state.stakes * costs.mean() / costs  # As rewards are.
            stakes[:, 0] = for_cost[list(state.pool)].mean()
            stakes[:, 1] = for_cost[list(indices)] - stakes[:, 0]
        tagging, words = tagger.tag(indices), data.pad_rows(self._corpus.words, indices)
        lengths, new = (words > 0).sum(1), ((words > 0) & ~tagger.is_known_word[words]).sum(1)
        counts = np.stack([lengths, new, lengths * (1 - tagging.confidence)], 1) / self._mean_length
        limit = self._config.max_length
        padding = (0, 0), (0, max(limit - words.shape[1], 0))
        return CandidateFeatures(
            self._ids[np.pad(words[:, :limit], padding)],
            np.pad(tagging.marginals[:, :limit, : self._num_labels], (*padding, (0, 0))),
            tagging.confidence.astype(np.float32),
            counts.astype(np.float32),
            stakes.astype(np.float32),
        )

    def state(self, state: LabellingState) -> StateFeatures:
        """Returns a state's features. A CRF weight's row is offset × vocabulary size + word."""
        count = _MAX_CRF_WEIGHTS if self._config.network == "parameter_rnn" else 0
        cells, weights = np.zeros((count, 2), np.int32), np.zeros(count, np.float32)
        if count:
            matrix = state.tagger.emissions.reshape(NUM_OFFSETS, len(self._ids), -1)
            matrix = matrix[..., : self._num_labels]
            offsets, words, labels = (matrix * (self._ids != UNK)[:, None]).nonzero()
            rows = offsets * self._vocab_size + self._ids[words]
            kept = np.argsort(-abs(matrix[offsets, words, labels]))[:count]
            cells[: len(kept)] = np.stack([rows, labels], 1)[kept]
            weights[: len(kept)] = matrix[offsets, words, labels][kept]
        return StateFeatures(np.array(state.budget_left / state.budget, np.float32), cells, weights)


@keras.saving.register_keras_serializable("tfrl")
class SelectionQNetwork(keras.Model):
    """Estimates the return of labelling each candidate.

    One branch reads a candidate's words with an LSTM. Another reads the tagger, in the way that
    `config.network` names. Others read the tagger's confidence and the budget that is left.
    """

    def __init__(
        self, config: ModelConfig, vocab_size: int, num_labels: int, seed: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.config, self.vocab_size, self.num_labels = config, vocab_size, num_labels
        self.seed, rng, width = seed, keras.random.SeedGenerator(seed), config.hidden_size
        glorot = keras.initializers.GlorotUniform(rng)

        def linear(name: str, inputs: int, units: int, bias: float = 0.0) -> keras.Layer:
            start = keras.initializers.Constant(bias)
            return dense(name, inputs, units, kernel_initializer=glorot, bias_initializer=start)

        def lstm(name: str, inputs: int) -> LSTM:
            layer = LSTM(width, glorot, name)
            layer.build((None, None, inputs))
            return layer

        def convolution(number: int) -> keras.Layer:
            options = {"activation": "relu", "kernel_initializer": glorot, "name": f"conv{number}"}
            layer = keras.layers.Conv2D(_MATRIX_FILTERS[number], (4, 3), (4, 1), "same", **options)
            layer.build((None, None, None, _MATRIX_FILTERS[number - 1] if number else 1))
            return layer

        # Checkpoints hold all weights as one vector, in the order in which they are made here.
        vectors = keras.random.normal((vocab_size, config.emb_dim), stddev=0.1, seed=rng)
        self.embedding = keras.Variable(vectors, name="embedding")
        self.sentence_lstm = lstm("sentence", config.emb_dim)
        self.sentence_branch = linear("sentence_out", width, width)
        if config.network == "parameter_rnn":
            self.convolutions = [convolution(n) for n in range(len(_MATRIX_FILTERS))]
            self.tagger_branch = linear("tagger_out", _MATRIX_FILTERS[-1] * num_labels, width)
        elif config.network == "trellis_rnn":
            self.trellis_lstm = lstm("trellis", num_labels)
            self.tagger_branch = linear("tagger_out", width, width)
        else:
            self.trellis_filters = linear("filters", 3 * num_labels, _TRELLIS_FILTERS)
            filtered = config.max_length * _TRELLIS_FILTERS
            self.trellis_dense = linear("trellis", filtered, _TRELLIS_UNITS)
            self.tagger_branch = linear("tagger_out", _TRELLIS_UNITS, width)
        is_used = {"confidence": config.network != "parameter_rnn", "left": config.use_budget}
        self.scalar_branches = {x: linear(x, 1, width, 0.1) for x in is_used if is_used[x]}
        joined = 2 + len(self.scalar_branches) if config.network == "trellis_cnn" else 1
        counts = _NUM_COUNTS * config.use_length + _NUM_STAKES * config.use_stakes
        self.q_head = dense("q", joined * width + counts, 1, kernel_initializer="zeros")
        if config.use_stakes:  # It starts by querying the highest stake. Rewards are very noisy.
            self.q_head.kernel.assign(np.eye(self.q_head.kernel.shape[0])[:, -1:])
        self.built = True

    def get_config(self) -> dict[str, Any]:
        sizes = {"vocab_size": self.vocab_size, "num_labels": self.num_labels}
        return {**super().get_config(), "config": self.config.flat(), **sizes, "seed": self.seed}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "config": ModelConfig.from_flat(config["config"])})

    def call(
        self, candidates: CandidateFeatures, state: StateFeatures, moments: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns Q [B, C] for candidates [B, C, ...] in states [B, ...], and the batch's moments.

        `moments` [2, 16] are the running means and variances of `trellis_cnn`'s filters. The other
        networks return them unchanged.
        """
        _, count, _ = candidates.words.shape
        flat = CandidateFeatures(*(tf.reshape(x, [-1, *x.shape[2:]]) for x in candidates))
        mask, embedded = flat.words != PAD, tf.gather(self.embedding.value, flat.words)
        sentence = _last_hidden(self.sentence_lstm, embedded, mask)
        scalars = {"confidence": flat.confidence, "left": tf.repeat(state.budget_left, count)}
        if self.config.network == "parameter_rnn":
            tagger = tf.repeat(self._encode_crf_weights(state), count, 0)
        elif self.config.network == "trellis_rnn":
            tagger = _last_hidden(self.trellis_lstm, flat.marginals, mask)
        else:
            tagger, moments = self._convolve_trellis(flat.marginals, mask, moments)
        branches = [self.sentence_branch(sentence), self.tagger_branch(tagger)]
        branches += [layer(scalars[name][:, None]) for name, layer in self.scalar_branches.items()]
        if self.config.network != "trellis_cnn":
            branches = [tf.add_n(branches)]
        features = [self.config.branch_weight * _normalize(tf.nn.relu(x)) for x in branches]
        if self.config.use_length:
            features.append(flat.counts)
        if self.config.use_stakes:
            features.append(flat.stakes)
        return tf.reshape(self.q_head(tf.concat(features, -1)), [-1, count]), moments

    def _convolve_trellis(
        self, marginals: tf.Tensor, mask: tf.Tensor, moments: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Maps [N, L, K] to [N, 384]. Batch normalisation uses running moments in training too."""
        mask = tf.cast(mask, tf.float32)[..., None]
        padded = tf.pad(mask * marginals, [[0, 0], [1, 1], [0, 0]])
        windows = tf.concat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], -1)
        filtered = self.trellis_filters(windows)
        hidden = mask * tf.nn.relu((filtered - moments[0]) * tf.math.rsqrt(moments[1] + _EPSILON))
        hidden = tf.nn.relu(self.trellis_dense(tf.reshape(hidden, [hidden.shape[0], -1])))
        return hidden, tf.stack(tf.nn.weighted_moments(filtered, [0, 1], mask))

    def _encode_crf_weights(self, state: StateFeatures) -> tf.Tensor:
        """Reads the emission matrix as an image. Each layer keeps a quarter of its rows."""
        size, rows = state.crf_weights.shape[0], NUM_OFFSETS * self.vocab_size
        starts = (tf.range(size)[:, None] * rows + state.crf_cells[..., 0]) * self.num_labels
        flat = tf.math.unsorted_segment_sum(
            state.crf_weights, starts + state.crf_cells[..., 1], size * rows * self.num_labels
        )
        image = tf.reshape(flat, [size, rows, self.num_labels, 1])
        for layer in self.convolutions:
            image = layer(image)
        return tf.reshape(tf.reduce_mean(image, 1), [size, -1])


def _last_hidden(lstm: LSTM, inputs: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns the hidden state [N, H] after the last token of each of the inputs [N, L, E]."""
    return lstm(tf.transpose(inputs, [1, 0, 2]), tf.transpose(mask))[1].hidden


def _normalize(branch: tf.Tensor) -> tf.Tensor:
    """Centres each candidate's units, and scales them to unit length."""
    return tf.nn.l2_normalize(branch - tf.reduce_mean(branch, -1, keepdims=True), -1, _EPSILON)


class QWeights(NamedTuple):
    """One copy of the network's state. Checkpoints store the fields under these names."""

    flat: tf.Tensor  # All weights as one vector.
    moments: tf.Tensor  # [2, 16] running means and variances.


class QueryTransition(NamedTuple):
    """One query, or with a leading axis a batch of them."""

    action: CandidateFeatures  # The one candidate that was labelled.
    state: StateFeatures
    reward: tf.Tensor
    continues: tf.Tensor  # 0 after an episode's last query, and otherwise 1.
    next_actions: CandidateFeatures
    next_state: StateFeatures
    weight: tf.Tensor  # In the loss. A reward per token is noisier if the sequence is short.


class QUpdate(NamedTuple):
    """What a worker computes from a batch, for the parameter server to apply."""

    grads: tf.Tensor  # Of `QWeights.flat`.
    moments: tf.Tensor  # The batch's own.
    loss: tf.Tensor


class QFunction:
    """A Q-network as a function of its weights, so that all copies share one compilation."""

    def __init__(self, network: SelectionQNetwork, gamma: float) -> None:
        self._network, self._gamma = network, gamma
        flat = tf.concat([tf.reshape(weight.value, [-1]) for weight in network.weights], 0)
        moments = tf.stack([tf.zeros(_TRELLIS_FILTERS), tf.fill([_TRELLIS_FILTERS], 0.05)])
        self.initial_weights = QWeights(flat, moments)
        self._values = compiled(lambda weights, x, state: self._call(weights, x, state)[0])
        self.compute_update = compiled(self._compute_update)

    def weights_of(self, best: Checkpoint) -> list[QWeights]:
        """Returns the weights in a best checkpoint, one copy for each horizon."""
        arrays = [best.arrays.get(name, np.zeros(0)) for name in QWeights._fields]
        if [x.shape[1:] for x in arrays] != [tuple(x.shape) for x in self.initial_weights]:
            raise InputError(
                f"The checkpoint of step {best.step} belongs to another network or vocabulary."
            )
        return [QWeights(*map(tf.constant, parts)) for parts in zip(*arrays, strict=True)]

    def values(self, weights: QWeights, actions: CandidateFeatures, state: StateFeatures) -> Floats:
        """Returns Q [C] for any number of candidates in one state."""
        count, batch = len(actions.words), StateFeatures._make(array[None] for array in state)
        chunks = np.resize(np.arange(count), (math.ceil(count / _CHUNK_SIZE), 1, _CHUNK_SIZE))
        return np.ravel([self._values(weights, actions.take(x), batch) for x in chunks])[:count]

    def _call(self, weights: QWeights, actions: CandidateFeatures, state: StateFeatures) -> Any:
        variables = self._network.weights
        parts = tf.split(weights.flat, [math.prod(variable.shape) for variable in variables])
        mapping = [(v, tf.reshape(part, v.shape)) for v, part in zip(variables, parts, strict=True)]
        with keras.StatelessScope(mapping):
            return self._network(actions, state, weights.moments)

    def _compute_update(
        self, weights: QWeights, target: QWeights, batch: QueryTransition
    ) -> QUpdate:
        """Differentiates the squared error of Q to r + γ max Q′ (Mnih et al. 2015)."""
        next_q, _ = self._call(target, batch.next_actions, batch.next_state)
        returns = one_step_returns(batch.reward, self._gamma * batch.continues, next_q, next_q)
        with tf.GradientTape() as tape:
            tape.watch(weights.flat)
            q, moments = self._call(weights, batch.action, batch.state)
            loss = tf.reduce_mean(batch.weight * (tf.squeeze(q, 1) - returns) ** 2)
        return QUpdate(tape.gradient(loss, weights.flat), moments, loss)


class GreedyStrategy:
    """Queries the candidate with the highest Q-value.

    `horizons` has the weights for one query left, for two, and so on. The last serves for any more.
    """

    def __init__(self, q: QFunction, encoder: FeatureEncoder, horizons: Sequence[QWeights]) -> None:
        self._q, self._encoder, self._horizons = q, encoder, horizons

    def values(self, state: LabellingState) -> Floats:
        """Returns the Q-value of each candidate. A pool may be too large to encode at once."""
        weights = self._horizons[min(state.budget_left, len(self._horizons)) - 1]
        candidates, features = state.candidates, self._encoder.state(state)
        parts = np.array_split(candidates, math.ceil(len(candidates) / (3 * _CHUNK_SIZE)))
        encoded = (self._encoder.candidates(state, part.tolist()) for part in parts)
        return np.concatenate([self._q.values(weights, actions, features) for actions in encoded])

    def __call__(self, state: LabellingState) -> Query:
        q = self.values(state)
        return Query(state.candidates[q.argmax()], float(q.max()))
