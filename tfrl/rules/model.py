"""The networks of Neural-LP (Yang et al. 2017) and DRUM (Sadeghian et al. 2019)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.nn.rnn import LSTMState, lstm_step
from tfrl.rules.config import ModelConfig
from tfrl.rules.constants import FEATURES
from tfrl.rules.dataset import query_words
from tfrl.rules.graph import Floats, Ints
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.run import RuleRun
from tfrl.rules.scores import Attention
from tfrl.training.checkpoints import by_path

_QUERIES_AT_ONCE = 1024
# At first a rule with constants weighs its precision ** 1.5 / e, whatever its other features are.
_FIRST_SLOPES, _FIRST_BIAS = (1.5, 0.0, 0.0, 0.0), -1.0
_RULE_RATE, _OWN_SLOPE_RATE = 3.0, 0.3  # Under Adam, such a factor scales a weight's learning rate.


@keras.saving.register_keras_serializable("tfrl")
class NeuralLP(keras.Model):
    """The controller of Neural-LP or DRUM: an LSTM that weighs the relations of each hop of a rule.

    It reads only a query, such as "whose uncle?", and never a graph. Its outputs become scores of
    entities in `tfrl.rules.propagation` for training, and in `tfrl.rules.scores` otherwise.

        model = NeuralLP(num_relations=12, hops=2)
        operators, memories = model(np.array([0, 12]))  # The heads and the tails of relation 0.

    Args:
        num_relations: R. Query r asks for the head of relation r, and query R + r for its tail.
        hops: H, the most atoms in a rule's body.
        architecture: "neural_lp" or "drum".
        rank: L, DRUM's number of components. Neural-LP always has one.
        units: The width of the LSTM.
        num_layers: The depth of the LSTM.
        embedding_dim: The width of the embedding of a query or a word.
        query_words: For queries in words, the word ids of each query, padded with -1. A query is
            then embedded as the mean of its words.
        vocab_size: The number of words, if there are `query_words`.
        domains: [R, D], the relations that each relation's rules may use. By default all may be.
        constants: Whether to have weights for rules with constants. See `constant_weights`.
        answer_prior: Whether to have a prior over answers. See `prior_weights`.
        learn_sharpness: Whether to have a factor on the loss's sharpness for each query.
        seed: The seed of the initial weights.
    """

    def __init__(
        self,
        num_relations: int,
        *,
        hops: int = 2,
        architecture: str = "neural_lp",
        rank: int = 3,
        units: int = 128,
        num_layers: int = 1,
        embedding_dim: int = 128,
        query_words: Sequence[Sequence[int]] | Ints | None = None,
        vocab_size: int | None = None,
        domains: Sequence[Sequence[int]] | Ints | None = None,
        constants: bool = False,
        answer_prior: bool = False,
        learn_sharpness: bool = False,
        seed: int = 0,
        name: str = "controller",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        if architecture not in ("neural_lp", "drum"):
            raise ValueError(f"architecture must be neural_lp or drum, but is {architecture!r}.")
        if (query_words is None) != (vocab_size is None):
            raise ValueError("Give both query_words and vocab_size, or neither.")
        self.num_relations, self.hops, self.architecture = num_relations, hops, architecture
        self.rank, self.units, self.num_layers = rank, units, num_layers
        self.embedding_dim, self.vocab_size, self.seed = embedding_dim, vocab_size, seed
        self.constants, self.answer_prior = constants, answer_prior
        self.learn_sharpness = learn_sharpness
        self.domains = None if domains is None else np.array(domains)
        if query_words is None:  # Each query is a word of its own.
            query_words = np.arange(2 * num_relations)[:, None]
        self.query_words = np.array(query_words)
        self._is_drum = architecture == "drum"
        with keras.name_scope(self.name):  # Stored checkpoints have it in their variables' paths.
            self._add_weights(np.random.default_rng(seed))
        self.built = True

    def _add_weights(self, rng: np.random.Generator) -> None:
        def add(name: str, value: Floats) -> keras.Variable:
            return self.add_weight(value.shape, lambda *_, **__: value, "float32", name=name)

        # The last row is the END token, which Neural-LP reads after the last hop.
        rows = (self.vocab_size or 2 * self.num_relations) + 1
        table = rng.uniform(-1, 1, (rows, self.embedding_dim))
        self.embedding = add("embedding", table / np.linalg.norm(table, axis=1, keepdims=True))
        # DRUM has an LSTM for each direction of each component. They run as one batched product.
        copies, units = (2 * self.rank,) if self._is_drum else (), self.units
        self.cells = []
        for layer in range(self.num_layers):
            inputs = units if layer else self.embedding_dim
            bound = np.sqrt(6 / (inputs + 5 * units))  # Glorot's, over both kernels as one.
            kernels = rng.uniform(-bound, bound, (*copies, inputs + units, 4 * units))
            kernel = add(f"lstm_{layer}_input", kernels[..., :inputs, :])
            recurrent_kernel = add(f"lstm_{layer}_recurrent", kernels[..., inputs:, :])
            bias = add(f"lstm_{layer}_bias", np.zeros((*copies, 1, 4 * units)))
            self.cells.append((kernel, recurrent_kernel, bias))
        operators = 2 * (self.num_relations if self.domains is None else self.domains.shape[1])
        # DRUM reads both directions, and has the identity as one more operator.
        shape = (2 * units, operators + 1) if self._is_drum else (units, operators)
        self.kernel = add("kernel", rng.normal(size=shape))
        self.bias = add("bias", np.zeros(shape[1]))
        queries, operators = len(self.query_words), 2 * self.num_relations
        if self.constants:
            self.shared_slopes = add("shared_slopes", np.array(_FIRST_SLOPES) / _RULE_RATE)
            self.slopes = add("slopes", np.zeros((queries, 2, FEATURES)))
            self.way_bias = add("way_bias", np.full((queries, 2, 1), _FIRST_BIAS / _RULE_RATE))
            self.body_bias = add("body_bias", np.zeros((queries, 2, operators + 1)))
        if self.answer_prior:
            self.prior = add("prior", np.zeros((queries, 2 * operators + 1)))
        if self.learn_sharpness:
            self.log_sharpness = add("log_sharpness", np.zeros(queries))

    def call(self, queries: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the attention over operators and over memories, as `Attention` describes them.

        Args:
            queries: [Q] ids.
            training: It changes nothing, since dropout acts on the entities that a rule reaches.

        Returns:
            operators [Q, L, H, 2R + 1] and memories [Q, H + 1, H + 1].
        """
        hops, words = self.hops, tf.gather(self.query_words, queries)
        table, mask = tf.convert_to_tensor(self.embedding), tf.cast(words >= 0, tf.float32)
        word_weights = (mask / tf.reduce_sum(mask, 1, keepdims=True))[..., None]
        inputs = [tf.reduce_sum(tf.gather(table, tf.maximum(words, 0)) * word_weights, 1)] * hops
        if self._is_drum:
            # Every step reads the same input, so the backward LSTM is a forward one, reversed.
            forward, backward = tf.split(tf.transpose(self._lstm(inputs), [2, 1, 0, 3]), 2, 1)
            states = tf.concat([forward, tf.reverse(backward, [2])], -1)
            memories = tf.eye(hops + 1, batch_shape=tf.shape(queries))
        else:
            outputs = self._lstm([*inputs, table[-1:]])
            states, steps = tf.stack(outputs[:hops], 1), tf.stack(outputs, 1)
            causal_mask = np.triu(np.full((hops + 1, hops + 1), -1e9, np.float32), 1)
            memories = tf.nn.softmax(tf.matmul(steps, steps, transpose_b=True) + causal_mask)
        logits = tf.reshape(states, [-1, self.kernel.shape[0]]) @ self.kernel + self.bias
        shape = [-1, self.rank if self._is_drum else 1, hops, self.bias.shape[0]]
        operators = tf.reshape(tf.nn.softmax(logits), shape)
        zeros = 0 if self._is_drum else 1  # Neural-LP never attends to the identity.
        if self.domains is None:
            return tf.pad(operators, [[0, 0], [0, 0], [0, 0], [0, zeros]]), memories
        operators = tf.pad(operators, [[0, 0], [0, 0], [0, 0], [0, zeros + 1]])
        slots = tf.gather(_domain_slots(self.domains), queries)
        return tf.gather(operators, slots, axis=3, batch_dims=1), memories

    def constant_weights(self, queries: tf.Tensor) -> tf.Tensor:
        """Returns the queries' rows of `Attention.constants`.

        Each coefficient is a sum of a shared part and a query's own, so rare queries learn too.
        """
        slopes = self.shared_slopes + _OWN_SLOPE_RATE * _rows(self.slopes, queries)
        biases = _rows(self.way_bias, queries) + _rows(self.body_bias, queries)
        return _RULE_RATE * tf.concat([slopes, biases], -1)

    def prior_weights(self, queries: tf.Tensor) -> tf.Tensor:
        """Returns the queries' rows of `Attention.prior`."""
        return _rows(self.prior, queries)

    def sharpness_factors(self, queries: tf.Tensor) -> tf.Tensor:
        """Returns the factors [Q] on the contrastive loss's sharpness. They change no ranking."""
        return tf.exp(_rows(self.log_sharpness, queries))

    def attention(self) -> Attention:
        """Returns the outputs for every query, as NumPy arrays."""
        queries = np.arange(len(self.query_words))
        chunks = np.split(queries, queries[_QUERIES_AT_ONCE::_QUERIES_AT_ONCE])
        operators, memories = zip(*(self.call(tf.constant(chunk)) for chunk in chunks), strict=True)
        return Attention(
            np.concatenate(operators),
            np.concatenate(memories),
            self.prior_weights(queries).numpy() if self.answer_prior else None,
            self.constant_weights(queries).numpy() if self.constants else None,
        )

    def get_config(self) -> dict[str, Any]:
        names = ["num_relations", "hops", "architecture", "rank", "units", "num_layers"]
        names += ["constants", "answer_prior", "learn_sharpness"]
        names += ["embedding_dim", "vocab_size", "seed", "name", "trainable"]
        return {name: getattr(self, name) for name in names} | {
            "query_words": self.query_words.tolist() if self.vocab_size else None,
            "domains": None if self.domains is None else self.domains.tolist(),
        }

    def _lstm(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """Maps each step's [Q, width] to the top layer's [Q, units], or DRUM's [2L, Q, units]."""
        for kernel, recurrent_kernel, bias in self.cells:
            outputs: list[tf.Tensor] = []
            state = LSTMState(0.0, None)
            for step, value in enumerate(inputs):
                if not step or value is not inputs[step - 1]:
                    projected = tf.matmul(value, kernel) + bias
                gates = projected + tf.matmul(state.hidden, recurrent_kernel) if step else projected
                state = lstm_step(gates, state.cell)
                outputs.append(state.hidden)
            inputs = outputs
        return inputs


def _rows(variable: keras.Variable, rows: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.convert_to_tensor(variable), rows)


def _domain_slots(domains: Ints) -> Ints:
    """Returns where each query's attention on each operator lies, as [2R, 2R + 1].

    Operators outside the query's domain get slot 2D + 1, which is always zero.
    """
    relations, size = domains.shape
    slots = np.full((relations, 2 * relations + 1), 2 * size + 1)
    identity = np.full((relations, 1), 2 * relations)
    allowed = np.concatenate([domains, domains + relations, identity], 1)
    np.put_along_axis(slots, allowed, np.arange(2 * size + 1), 1)
    return np.tile(slots, (2, 1))


def build_model(metadata: dict[str, Any], topics: Sequence[str], seed: int = 0) -> NeuralLP:
    """Returns an untrained model of the kind that a checkpoint's metadata describes.

    `topics` matter only if the queries are in words, and are then those questions.
    """
    config, words = ModelConfig.from_flat(metadata["model"]), metadata["words"]
    return NeuralLP(
        len(metadata["relations"]),
        hops=config.hops,
        architecture=config.architecture,
        rank=config.rank,
        units=config.rnn_state_size,
        num_layers=config.num_layer,
        embedding_dim=config.vocab_embed_size if words else config.query_embed_size,
        query_words=query_words(topics, words) if words else None,
        vocab_size=len(words) or None,
        domains=metadata["domains"],
        constants=config.constants,
        answer_prior=config.answer_prior,
        learn_sharpness=config.learn_sharpness,
        seed=seed,
    )


def load_model(folder: Path) -> NeuralLP:
    """Returns the model of a `neural-lp` run, with the weights of its best epoch."""
    best = RuleRun(folder).best()
    topics = Reasoner.read(folder).topics if best.metadata["words"] else []
    model = build_model(best.metadata, topics)
    best.restore(by_path(model.variables))
    return model
