"""The model's equations in plain NumPy and double precision, one example and one step at a time."""

import types
import unittest.mock

import keras
import numpy as np
import tensorflow as tf

from tfrl.summarizer.networks.pointer_generator import PointerGenerator
from tfrl.text.tokenizer import NUM_SPELLING_FEATURES, Batch
from tfrl.text.vocabulary import PAD, START, UNK

PAULUS = {"use_temporal_attention": True, "intradecoder": True, "share_decoder_weights": True}


def random_model(vocab_size=9, coverage=True, seed=0, scale=0.5, precision="float32", **flags):
    """Every weight is large and random, biases too, so that no term can hide."""
    keras.utils.set_random_seed(seed)
    options = {"hidden_dim": 4, "emb_dim": 3, "coverage": coverage} | flags
    model = PointerGenerator(vocab_size, precision=precision, **options)
    generator = np.random.default_rng(seed)
    model.set_weights([generator.normal(0, scale, w.shape) for w in model.get_weights()])
    return model


def spelling_of(ids):
    """Made up from the ids' bits, so that the oracle needs no more than those."""
    return np.asarray(ids)[..., None] >> np.arange(NUM_SPELLING_FEATURES) & 1 == 1


def batch_of(source, target=None):
    source = np.int32(source)
    target = source[:, :0] if target is None else np.int32(target)
    return Batch(*map(tf.constant, (source, target, spelling_of(source))))


def text_batch_of(batch):
    return types.SimpleNamespace(
        tensors=batch,
        offset=0,
        tokenizer=types.SimpleNamespace(match_ids=tf.identity),
        rows=range(len(batch.source)),
    )


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


class Oracle:
    def __init__(self, model):
        self.w = {v.path.split("/", 1)[1]: v.numpy().astype(float) for v in model.variables}
        self.vocab_size = model.vocab_size
        self.coverage = model.config.coverage
        self.options = model.config.architecture

    def linear(self, name, *parts):
        return np.concatenate(parts) @ self.w[f"{name}/kernel"] + self.w.get(f"{name}/bias", 0)

    def lstm(self, name, x, c, s):
        i, g, f, o = np.split(self.linear(name, x, s), 4)
        c = sigmoid(f + 1) * c + sigmoid(i) * np.tanh(g)
        return c, sigmoid(o) * np.tanh(c)

    def embed(self, word):
        return self.w["embedding"][word if word < self.vocab_size else UNK]

    def inputs(self, source):
        for place, word in enumerate(source):
            count, is_new = source.count(word), word not in source[:place]
            features = [np.log(count), count > 1, is_new, np.log(1 + place) / 3 - 1]
            told = np.array([*features, *spelling_of(word)], float)
            yield self.embed(word) + (told @ self.w["features"] if "features" in self.w else 0)

    def read(self, name, inputs):
        c = s = np.zeros(len(self.w[f"{name}/bias"]) // 4)
        states = []
        for x in inputs:
            c, s = self.lstm(name, x, c, s)
            states.append(s)
        return np.array(states), c, s

    def steps(self, source, prefix):
        """After each start of `prefix`, the empty one first: P, coverage loss and output.

        In place of a word, a function may give the next input from P.
        """
        source = [word for word in source if word != PAD]
        inputs = list(self.inputs(source))
        ahead, c_fw, s_fw = self.read("encoder_forward", inputs)
        behind, c_bw, s_bw = self.read("encoder_backward", inputs[::-1])
        h = np.concatenate([ahead, behind[::-1]], 1)
        c = np.maximum(self.linear("reduce_cell", c_fw, c_bw), 0)
        s = np.maximum(self.linear("reduce_hidden", s_fw, s_bw), 0)
        context, covered = np.zeros(h.shape[1]), np.zeros(len(source))
        options, seen, outputs, p = self.options, [], [], None
        out = self.w["projection/kernel"]
        if options.share_decoder_weights:
            out = np.tanh(np.hstack([self.w["embedding"], out.T]) @ self.w["sharing/kernel"]).T
        for previous in [START, *prefix]:
            embedded = previous(p) if callable(previous) else self.embed(previous)
            x = self.linear("decoder_input", embedded, context)
            c, s = self.lstm("decoder", x, c, s)
            keys, query = h @ self.w["attention_key/kernel"], self.linear("attention_query", c, s)
            inner = keys + query + self.coverage * np.outer(covered, self.w["coverage_key"])
            additive = np.tanh(inner) @ self.w["attention_v"]
            a = u = softmax(keys @ query if options.matrix_attention else additive)
            if options.use_temporal_attention and seen:
                a = u / (sum(seen) + 1e-10) / np.sum(u / (sum(seen) + 1e-10))
            seen.append(u)
            context = a @ h
            if options.intradecoder:
                context = self.linear("intra_decoder/merge", context, self.recall(outputs, c, s))
            outputs.append(self.linear("decoder_output", s, context))
            p_gen = (
                sigmoid(self.linear("switch", context, c, s, x))[0] if options.pointer_gen else 1
            )
            p = np.zeros(max(self.vocab_size, max(source) + 1))
            p[: self.vocab_size] = p_gen * softmax(outputs[-1] @ out + self.w["projection/bias"])
            for word, weight in zip(source, a, strict=True):
                p[word] += (1 - p_gen) * weight
            yield p, np.minimum(a, covered).sum(), outputs[-1]
            covered = covered + a

    def recall(self, outputs, c, s):
        if not outputs:
            return np.zeros_like(s)
        keys = outputs @ self.w["intra_decoder/key/kernel"]
        query = self.linear("intra_decoder/query", c, s)
        if self.options.matrix_attention:
            return softmax(keys @ query) @ outputs
        return softmax(np.tanh(keys + query) @ self.w["intra_decoder/v"]) @ outputs

    def next_distribution(self, source, prefix):
        return list(self.steps(source, prefix))[-1][0]

    def log_probabilities(self, source, summary):
        steps = self.steps(source, summary[:-1])
        return [np.log(p[word]) for word, (p, *_) in zip(summary, steps, strict=True)]

    def losses(self, source, target):
        target = [word for word in target if word != PAD]
        if not self.options.pointer_gen:
            target = [word if word < self.vocab_size else UNK for word in target]
        coverage = [step[1] for step in self.steps(source, target[:-1])]
        return -np.mean(self.log_probabilities(source, target)), np.mean(coverage)

    def derivative(self, function, direction, step=1e-6):
        """The central difference of `function()` along a direction in all the weights."""
        values, weights = [], self.w
        for sign in (step, -step):
            self.w = {name: weight + sign * direction[name] for name, weight in weights.items()}
            values.append(function())
        self.w = weights
        return (values[0] - values[1]) / (2 * step)

    def gradient(self, loss, step=1e-6):
        """Central differences of `loss()` in every weight."""
        gradients = {}
        for name, weight in self.w.items():
            gradients[name] = np.zeros_like(weight)
            for index in np.ndindex(weight.shape):
                weight[index] += step
                above = loss()
                weight[index] -= 2 * step
                gradients[name][index] = (above - loss()) / (2 * step)
                weight[index] += step
        return gradients


def lcs(a, b):
    row = [0] * (len(b) + 1)
    for x in a:
        before, row = row, [0]
        for j, y in enumerate(b):
            row.append(before[j] + 1 if x == y else max(before[j + 1], row[j]))
    return row[-1]


def gradients_of(model, loss, compiled=False):
    """`loss()`, and its gradient by the oracle's names."""

    def step():
        with tf.GradientTape() as tape:
            value = loss()
        found = tape.gradient(
            value, [v.value for v in model.variables], unconnected_gradients="zero"
        )
        return value, [tf.convert_to_tensor(gradient) for gradient in found]

    value, gradients = (
        tf.function(step, jit_compile=True, autograph=False) if compiled else step
    )()
    names = [variable.path.split("/", 1)[1] for variable in model.variables]
    return float(value), dict(zip(names, map(np.asarray, gradients), strict=True))


def check_gradients(oracle, function, gradients):
    """Along a random direction in each weight."""
    random = np.random.default_rng(0)
    for name, gradient in gradients.items():
        direction = dict.fromkeys(gradients, 0) | {name: random.normal(size=gradient.shape)}
        found, expected = np.sum(gradient * direction[name]), oracle.derivative(function, direction)
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=5e-6, err_msg=name)


def inputs_of(objective, batches, step):
    """The arguments that a step gives its compiled update, which is not run."""
    given = []

    def record(inputs):
        given.append(inputs)
        return {"gradient_norm": np.nan}

    with unittest.mock.patch.object(objective, "compiled_step", record):
        objective.step(batches, step)
    return given[0]
