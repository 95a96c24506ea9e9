"""On a task small enough to enumerate, each estimator's mean against the exact gradient."""

import itertools
import math
import statistics
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.summarizer.oracle import (
    Oracle,
    batch_of,
    check_gradients,
    gradients_of,
    inputs_of,
    lcs,
    random_model,
    text_batch_of,
)
from tfrl.critic.learner import CriticLearner
from tfrl.nn.dropout import seeds_of
from tfrl.summarizer import critic_features
from tfrl.summarizer.actor_critic import ActorCritic, act
from tfrl.summarizer.config import LCS, RunConfig
from tfrl.summarizer.rewards import load_reward
from tfrl.summarizer.self_critic import SelfCritic
from tfrl.text.vocabulary import PAD, STOP
from tfrl_server.validation import validate_episodes

STEPS, REFERENCE = 3, [5, 4]
PURE = {"hidden_dim": 4, "max_dec_steps": STEPS, "eta": 1.0, "fixed_eta": True, "cov_loss_wt": 0.0}
REWARDS = {
    "rouge_l/f_score": lambda words: 2 * lcs(words, REFERENCE) / (len(words) + 2),
    "rouge_1/f_score": lambda words: 2 * len({4, 5} & set(words)) / (len(words) + 2),
}

pytestmark = pytest.mark.usefixtures("eager")


class Toy:
    def __init__(self, source, **flags):
        self.source, self.model = source, random_model(6, seed=4)
        self.oracle, self.config = Oracle(self.model), RunConfig.from_flat(PURE | flags)
        self.reward = load_reward(self.config.objective.reward)
        words = sorted({4, 5, *source})
        self.summaries = [
            [*start, STOP][:STEPS]
            for length in range(STEPS + 1)
            for start in itertools.product(words, repeat=length)
        ]
        rows = [[*summary, PAD, PAD][:STEPS] for summary in self.summaries]
        self.words = np.int32(rows)
        tiled = (tf.constant([row] * len(rows)) for row in (source, [*REFERENCE, STOP]))
        self.batch = text_batch_of(batch_of(*tiled))

    def policies(self, summary):
        steps = self.oracle.steps(self.source, summary[:-1])
        return [np.where(np.arange(len(p)) >= STOP, p, 0) / p[STOP:].sum() for p, *_ in steps]

    def chances(self):
        return np.array(
            [
                math.prod(p[w] for p, w in zip(self.policies(s), s, strict=True))
                for s in self.summaries
            ]
        )

    def expected_reward(self):
        reward = REWARDS[self.config.objective.reward.reward_function]
        return self.chances() @ [reward([w for w in s if w != STOP]) for s in self.summaries]

    def log_policy(self):
        """Of each word of each summary, by the oracle."""
        values = np.zeros(self.words.shape)
        for row, summary in zip(values, self.summaries, strict=True):
            chances = [p[w] for p, w in zip(self.policies(summary), summary, strict=True)]
            row[: len(summary)] = np.log(chances)
        return values

    def with_start(self):
        """Another model's weights, and the KL divergence from it as a function of the oracle."""
        other = random_model(6, seed=5)
        own, self.oracle = self.oracle, Oracle(other)
        at_start, self.oracle = self.chances(), own
        weights = {variable.path: variable.numpy() for variable in other.variables}
        return weights, lambda: self.chances() @ np.log(self.chances() / at_start)

    def check(self, objective, linear_fields, expected=None):
        """Compares the objective's mean gradient with that of the expected reward.

        The caller must first patch the objective's sampler to return `self.words`, which holds
        every possible summary. `linear_fields` names the fields of its experience that the loss is
        linear in. Scaling those by each summary's probability gives the exact expectation.
        """
        inputs = inputs_of(objective, [self.batch], 0)
        (experience,), weights = inputs.experiences, np.float32(self.chances() * len(self.words))
        assert (experience.words == self.words[:, None]).all()
        assert weights.mean() == pytest.approx(1)
        scaled = {name: (getattr(experience, name).T * weights).T for name in linear_fields}
        inputs = inputs._replace(experiences=(experience._replace(**scaled),))
        inputs = tf.nest.map_structure(tf.convert_to_tensor, inputs)
        _, gradients = gradients_of(self.model, lambda: -objective.loss(inputs)[0])
        assert np.abs(gradients["projection/bias"]).max() > 0.01
        check_gradients(self.oracle, expected or self.expected_reward, gradients)


@pytest.mark.parametrize(
    "flags", [{}, {"self_critic": False, "k": 2, "reward_function": "rouge_1/f_score"}], ids=str
)
def test_the_self_critics_mean_gradient_is_that_of_expected_reward(flags):
    toy = Toy([4, 6, 5], rl_training=True, **flags)
    policy = SelfCritic(toy.model, toy.config, toy.reward)
    drawn = policy._act(toy.batch.tensors, seeds_of([0], 0, len(toy.words)))[0].numpy()
    drawn[:, : toy.config.objective.k] = toy.words[:, None]
    policy._act = lambda *_: (tf.constant(drawn), tf.zeros(drawn.shape))
    toy.check(policy, ["advantages"])


PENALTY = {"kl_weight": 0.3, "kl_target": 0.0}


def test_the_sampler_gives_each_words_log_probability_among_the_writable_ones():
    toy = Toy([4, 6, 5], rl_training=True, k=2)
    policy = SelfCritic(toy.model, toy.config, toy.reward)
    words, log_policy = map(np.asarray, policy._act(toy.batch.tensors, seeds_of([0], 0, 40)))
    expected = dict(zip(map(tuple, toy.words), toy.log_policy(), strict=True))
    for row, values in zip(words.reshape(-1, STEPS), log_policy.reshape(-1, STEPS), strict=True):
        np.testing.assert_allclose(values * (row != PAD), expected[tuple(row)], atol=1e-5)


def test_with_a_penalty_the_mean_gradient_is_that_of_reward_less_kl_divergence():
    toy = Toy([4, 6, 5], rl_training=True, self_critic=False, **PENALTY)
    start, divergence = toy.with_start()
    policy = SelfCritic(toy.model, toy.config, toy.reward, start=start)
    policy._act = lambda *_: (tf.constant(x[:, None]) for x in (toy.words, toy.log_policy()))
    assert divergence() > 0.2
    toy.check(policy, ["advantages"], lambda: toy.expected_reward() - 0.3 * divergence())


@pytest.mark.parametrize("baseline", ["rloo", "grpo"])
def test_group_baselines_over_every_group_of_three(baseline):
    """RLOO follows the expected reward. GRPO follows each summary's mean standardized reward."""
    toy = Toy([4, 5, 4], group_baseline=baseline, k=3, max_dec_steps=2)
    toy.summaries = [s[:2] for s in toy.summaries if len(s) < 3 or s[2] == STOP]
    words = np.int32([[*summary, PAD][:2] for summary in toy.summaries])
    groups = np.array(list(itertools.product(range(len(words)), repeat=3)))
    rewards = np.array([REWARDS[LCS]([w for w in s if w != STOP]) for s in toy.summaries])
    chances = toy.chances()
    assert (len(words), chances.sum()) == (7, pytest.approx(1))

    values = rewards
    if baseline == "grpo":  # A summary's value is its mean advantage over all possible companions.
        values = np.zeros(len(words))
        for group in groups:
            if deviation := statistics.stdev(rewards[group]):
                advantage = (rewards[group[0]] - rewards[group].mean()) / deviation
                values[group[0]] += chances[group[1:]].prod() * advantage / 4

    tiled = (np.tile(row, (len(groups), 1)) for row in (toy.source, REFERENCE))
    policy = SelfCritic(toy.model, toy.config, toy.reward)
    policy._act = lambda *_: (tf.constant(words[groups]), tf.zeros(words[groups].shape))
    inputs = inputs_of(policy, [text_batch_of(batch_of(*tiled))], 0)
    (experience,), weights = inputs.experiences, len(groups) * chances[groups].prod(1)
    weighted = np.float32(experience.advantages * weights[:, None, None])
    inputs = inputs._replace(experiences=(experience._replace(advantages=weighted),))
    inputs = tf.nest.map_structure(tf.convert_to_tensor, inputs)
    _, gradients = gradients_of(toy.model, lambda: -policy.loss(inputs)[0])
    assert np.abs(gradients["projection/bias"]).max() > 0.002
    check_gradients(toy.oracle, lambda: toy.chances() @ values, gradients)


@pytest.mark.parametrize(
    "flags", [{}, {"k": 2, "reward_function": "rouge_1/f_score"}, PENALTY], ids=str
)
def test_the_actor_critics_mean_gradient_is_too_whatever_the_critic_believes(flags):
    toy = Toy([4, 5, 4], ac_training=True, dqn_lambda=1.0, dqn_temperature=math.inf, **flags)
    schema, noise = critic_features.schema(toy.model, toy.config), np.zeros(toy.words.shape, "f")
    for row, summary in zip(noise, toy.summaries, strict=True):
        for step, (p, word) in enumerate(zip(toy.policies(summary), summary, strict=True)):
            row[step] = p[p > p[word]].sum() + p[word] / 2
    keras.utils.set_random_seed(0)
    critic = CriticLearner(schema, toy.config.critic)
    critic._snapshot = tf.random.normal(critic._snapshot.shape, stddev=0.2)
    client = types.SimpleNamespace(
        estimate=lambda asked: critic.estimate(validate_episodes(asked, schema)),
        add=lambda episodes: None,
    )
    start, divergence = toy.with_start()
    policy = ActorCritic(toy.model, toy.config, toy.reward, client, start=start)
    samples = toy.config.objective.k
    noise = np.repeat(noise, samples, 0)
    policy.actor._act = lambda batch, _: act(toy.model, schema, samples, batch, noise)
    weight = flags.get("kl_weight", 0)
    toy.check(policy, ["q", "returns"], lambda: toy.expected_reward() - weight * divergence())


@pytest.mark.parametrize(
    ("flags", "sample", "greedy"),
    [
        ({}, [1, 1, 1], [2 / 3] * 3),
        ({"use_intermediate_rewards": True}, [2 / 3, 1 / 3, 0], [2 / 3, 0, 0]),
        (
            {"use_discounted_rewards": True, "use_intermediate_rewards": True, "gamma": 0.5},
            np.array([5, 2, 0]) / math.sqrt(29),
            [1, 0, 0],
        ),
    ],
)
def test_shaped_advantages_come_from_each_words_gain(flags, sample, greedy):
    toy = Toy([4], rl_training=True, **flags)
    policy = SelfCritic(toy.model, toy.config, toy.reward)
    words = tf.constant([[[5, 4, STOP], [4, STOP, PAD]]] * len(toy.words))
    policy._act = lambda *_: (words, tf.zeros(words.shape))
    experience, metrics = policy.experience(toy.batch, (0,))
    np.testing.assert_allclose(experience.advantages[0, 0], np.subtract(sample, greedy), atol=1e-6)
    assert (metrics["reward"], metrics["greedy_reward"]) == pytest.approx((1, 2 / 3))
