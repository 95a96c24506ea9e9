"""The model's equations in plain NumPy and double precision, one example and one step at a time."""

import keras
import numpy as np

from tfrl.summarizer.config import ModelConfig
from tfrl.summarizer.model import PointerGenerator
from tfrl.text.special import PAD, START, UNK


def random_model(vocab_size=9, coverage=True, seed=0, scale=0.5):
    """Every weight is large and random, biases too, so that no term can hide."""
    keras.utils.set_random_seed(seed)
    config = ModelConfig.from_flat({"hidden_dim": 4, "emb_dim": 3, "coverage": coverage})
    model = PointerGenerator(config, vocab_size)
    generator = np.random.default_rng(seed)
    model.set_weights([generator.normal(0, scale, w.shape) for w in model.get_weights()])
    return model


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


class Oracle:
    def __init__(self, model):
        self.w = {v.path.split("/", 1)[1]: v.numpy().astype(float) for v in model.variables}
        self.vocab_size = model.vocab_size
        self.coverage = model.config.coverage

    def linear(self, name, *parts):
        return np.concatenate(parts) @ self.w[f"{name}/kernel"] + self.w.get(f"{name}/bias", 0)

    def lstm(self, name, x, c, s):
        i, g, f, o = np.split(self.linear(name, x, s), 4)
        c = sigmoid(f + 1) * c + sigmoid(i) * np.tanh(g)
        return c, sigmoid(o) * np.tanh(c)

    def embed(self, word):
        return self.w["embedding"][word if word < self.vocab_size else UNK]

    def read(self, name, words):
        c = s = np.zeros(len(self.w[f"{name}/bias"]) // 4)
        states = []
        for word in words:
            c, s = self.lstm(name, self.embed(word), c, s)
            states.append(s)
        return np.array(states), c, s

    def steps(self, source, prefix):
        """After each start of `prefix`, the empty one first: P, coverage loss and output."""
        source = [word for word in source if word != PAD]
        ahead, c_fw, s_fw = self.read("encoder_forward", source)
        behind, c_bw, s_bw = self.read("encoder_backward", source[::-1])
        h = np.concatenate([ahead, behind[::-1]], 1)
        c = np.maximum(self.linear("reduce_cell", c_fw, c_bw), 0)
        s = np.maximum(self.linear("reduce_hidden", s_fw, s_bw), 0)
        context, covered = np.zeros(h.shape[1]), np.zeros(len(source))
        for previous in [START, *prefix]:
            x = self.linear("decoder_input", self.embed(previous), context)
            c, s = self.lstm("decoder", x, c, s)
            inner = h @ self.w["attention_key/kernel"] + self.linear("attention_query", c, s)
            if self.coverage:
                inner += np.outer(covered, self.w["coverage_key"])
            a = softmax(np.tanh(inner) @ self.w["attention_v"])
            context = a @ h
            output = self.linear("decoder_output", s, context)
            p_gen = sigmoid(self.linear("switch", context, c, s, x))[0]
            p = np.zeros(max(self.vocab_size, max(source) + 1))
            p[: self.vocab_size] = p_gen * softmax(self.linear("projection", output))
            for word, weight in zip(source, a, strict=True):
                p[word] += (1 - p_gen) * weight
            yield p, np.minimum(a, covered).sum(), output
            covered = covered + a

    def next_distribution(self, source, prefix):
        return list(self.steps(source, prefix))[-1][0]

    def log_probabilities(self, source, summary):
        steps = self.steps(source, summary[:-1])
        return [np.log(p[word]) for word, (p, *_) in zip(summary, steps, strict=True)]

    def losses(self, source, target):
        target = [word for word in target if word != PAD]
        coverage = [step[1] for step in self.steps(source, target[:-1])]
        return -np.mean(self.log_probabilities(source, target)), np.mean(coverage)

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
