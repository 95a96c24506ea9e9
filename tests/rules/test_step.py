"""The training step against the dense oracle."""

import numpy as np
import pytest
import tensorflow as tf

from tests.rules import oracle
from tfrl.rules import propagation
from tfrl.rules.config import CONTRASTIVE_FLAGS, RuleConfig
from tfrl.rules.graph import Graph, Questions
from tfrl.rules.model import NeuralLP
from tfrl.rules.trainer import Trainer, question_losses

ENTITIES, RELATIONS = 12, 3
DRUM = {"architecture": "drum", "rank": 2}


class Case:
    def __init__(self, seed, words=None, domains=None, **flags):
        self.config = RuleConfig.from_flat({"rnn_state_size": 5, "sharpness": 2.0} | flags)
        self.rng = np.random.default_rng(seed)
        self.triples = oracle.random_triples(self.rng, ENTITIES, RELATIONS, 44)
        self.batch = Questions.of(self.triples[:7], RELATIONS)
        self.words = np.arange(2 * RELATIONS)[:, None] if words is None else np.array(words)
        self.domains = domains or [range(RELATIONS)] * RELATIONS
        settings = self.config.model
        self.model = NeuralLP(
            RELATIONS,
            hops=settings.hops,
            architecture=settings.architecture,
            rank=settings.rank,
            units=settings.rnn_state_size,
            num_layers=settings.num_layer,
            embedding_dim=4,
            query_words=words,
            vocab_size=2 * RELATIONS if words else None,
            domains=domains,
            constants=settings.constants,
            answer_prior=settings.answer_prior,
            learn_sharpness=settings.learn_sharpness,
            seed=seed,
        )
        for variable in self.model.variables:  # No bias stays zero.
            variable.assign_add(0.3 * self.rng.normal(size=variable.shape))
        graph = Graph(self.triples, ENTITIES, RELATIONS)
        known = graph if self.config.training.loss == "contrastive" else None
        self.builder = propagation.SubgraphBuilder(graph, settings, known)

    def weights(self):
        return {v.name: v.numpy().astype(float) for v in self.model.variables}

    def sparse(self):
        subgraph = tf.nest.map_structure(
            lambda x: x if x is None else tf.constant(x), self.builder.build(self.batch, hide=True)
        )
        with tf.GradientTape() as tape:
            losses = question_losses(self.model, subgraph, self.config)
            loss = tf.reduce_mean(losses)
        found = tape.gradient(loss, self.model.variables, unconnected_gradients="zero")
        gradients = [tf.convert_to_tensor(gradient).numpy() for gradient in found]
        return losses.numpy(), dict(zip(self.weights(), gradients, strict=True))

    def dense(self, weights):
        settings, losses = self.config.model, []
        visible = oracle.matrices(self.triples[7:], ENTITIES, RELATIONS)
        known = oracle.matrices(self.triples, ENTITIES, RELATIONS)
        for row, (query, start, answer) in enumerate(zip(*self.batch, strict=True)):
            domain = self.domains[query % RELATIONS]
            attention = oracle.control(weights, settings, self.words[query], domain, RELATIONS)
            scores = oracle.scores(visible, *attention, start, settings.scores)
            if settings.constants:  # These rules do without their own triple only.
                others = oracle.matrices(np.delete(self.triples, row // 2, 0), ENTITIES, RELATIONS)
                slopes = weights["shared_slopes"] + 0.3 * weights["slopes"][query]
                biases = weights["way_bias"][query] + weights["body_bias"][query]
                table = 3 * np.hstack([slopes, biases])
                scores = scores + oracle.constant_scores(others, table, query, start)
            if settings.answer_prior:
                scores = scores * oracle.priors(visible, weights["prior"][query], start)
            power = 2 * np.exp(weights["log_sharpness"][query]) if settings.learn_sharpness else 2
            share = scores[answer]
            if self.config.training.loss == "contrastive" and share:
                wrong = known[query, :, start] == 0
                wrong[start] &= not settings.scores.irreflexive
                share = share**power / (share**power + np.sum(scores[wrong] ** power))
            losses.append(-np.log(share or 1e-20))
        return np.array(losses)


@pytest.mark.parametrize(
    ("seed", "flags"),
    list(
        enumerate(
            [
                {},
                {"num_step": 2},
                {"num_step": 4, "num_layer": 2},
                {"no_norm": True},
                {"loss": "contrastive"},
                {"domains": [[0, 2], [1, 2], [0, 1]]},
                {"words": [[0, 1], [2, -1], [3, 3], [4, 0], [5, -1], [1, 2]]},
                DRUM,
                DRUM | {"num_step": 4, "num_layer": 2, "domains": [[0, 1], [0, 2], [1, 2]]},
                DRUM | {"no_norm": True},
                DRUM | {"loss": "contrastive", "irreflexive": True},
                DRUM | {"loss": "contrastive", "num_step": 4, "avoid_start": True},
                DRUM | {"loss": "contrastive"} | dict.fromkeys(CONTRASTIVE_FLAGS, True),
            ]
        )
    ),
    ids=str,
)
@pytest.mark.parametrize("waste", [0, 1000], ids=["row per node", "row per entity"])
def test_losses_and_gradients_match_the_dense_model(seed, flags, waste, monkeypatch):
    monkeypatch.setattr(propagation, "_SHARED_ROW_WASTE", waste)
    case = Case(2 * seed + bool(waste), **flags)
    weights, (losses, gradients) = case.weights(), case.sparse()
    np.testing.assert_allclose(losses, case.dense(weights), rtol=1e-4, atol=1e-5)
    assert (losses < 40).any()
    for name, gradient in gradients.items():
        step = 1e-6 * case.rng.normal(size=gradient.shape)
        up, down = (case.dense(weights | {name: weights[name] + s}).mean() for s in (step, -step))
        assert np.sum(gradient * step) == pytest.approx((up - down) / 2, rel=2e-3, abs=3e-12), name


def test_the_compiled_step_is_adam_with_each_element_clipped(monkeypatch):
    monkeypatch.setattr("tfrl.rules.trainer._CLIP_VALUE", 0.01)
    case = Case(0, learning_rate=0.01)
    trainer = Trainer(case.model, case.config, case.builder, hide=True)
    first, second = dict.fromkeys(case.weights(), 0), dict.fromkeys(case.weights(), 0)
    for step in (1, 2, 3):
        before, (losses, gradients) = case.weights(), case.sparse()
        assert max(np.abs(gradient).max() for gradient in gradients.values()) > 0.02
        [(reported, _)] = trainer.epoch(1, [case.batch])
        np.testing.assert_allclose(reported, losses, rtol=1e-4, atol=1e-5)
        for name, after in case.weights().items():
            clipped = np.clip(gradients[name], -0.01, 0.01)
            first[name] = 0.9 * first[name] + 0.1 * clipped
            second[name] = 0.999 * second[name] + 0.001 * clipped**2
            rate = 0.01 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            expected = before[name] - rate * first[name] / (np.sqrt(second[name]) + 1e-8)
            firm = second[name] > 1e-9  # Elsewhere, Adam magnifies rounding.
            np.testing.assert_allclose(after[firm], expected[firm], atol=2e-5)


def test_dropout_changes_with_the_step_and_repeats_with_the_seed():
    def losses(dropout):
        case = Case(1, dropout=dropout, learning_rate=1e-12)
        trainer = Trainer(case.model, case.config, case.builder, hide=True)
        return np.array([losses for losses, _ in trainer.epoch(1, [case.batch] * 2)])

    dropped = losses(0.5)
    assert not np.allclose(dropped[0], dropped[1])
    np.testing.assert_array_equal(dropped, losses(0.5))
