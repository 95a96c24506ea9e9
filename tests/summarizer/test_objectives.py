"""Schedules, scheduled sampling, the built-in rewards, and how the terms add up."""

import math

import numpy as np
import pytest
import tensorflow as tf
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from rouge_score.rouge_scorer import RougeScorer

from tests.summarizer.oracle import (
    Oracle,
    batch_of,
    check_gradients,
    gradients_of,
    inputs_of,
    random_model,
    softmax,
    text_batch_of,
)
from tests.summarizer.test_model import SOURCE, TARGET, TEXT_BATCH, likelihood
from tfrl.summarizer import objectives
from tfrl.summarizer import rewards as overlap
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.learner import learning_rate
from tfrl.summarizer.objectives import Objective
from tfrl.summarizer.rewards import load_reward
from tfrl.summarizer.scheduled_sampling import ScheduledSampling
from tfrl.summarizer.self_critic import SelfCritic
from tfrl.text.vocabulary import PAD, STOP, UNK

ALWAYS = {"sampling_probability": 1.0, "fixed_sampling_probability": True, "coverage": False}


def configured(**flags):
    return RunConfig.from_flat(flags)


@pytest.mark.parametrize(
    ("flags", "weights"),
    [
        ({"eta": 0.5}, (1, 2, 0)),
        ({"rl_training": True}, (0.1, 0.2, 1)),
        ({"ac_training": True, "eta": 0.001}, (0.7, 2, 0.3)),
        ({"rl_training": True, "eta": 0.01}, (0, 2, 1)),
        ({"rl_training": True, "eta": 0.9, "fixed_eta": True}, (0.1, 2, 0.9)),
    ],
)
def test_the_mix_at_step_300(flags, weights):
    assert objectives.loss_weights(configured(cov_loss_wt=2.0, **flags), 300) == pytest.approx(
        weights
    )


def test_zeta_rises_from_its_start_towards_where_eta_ends():
    config = configured(eta=0.001, rl_start_step=600, zeta_clipping=0.6)
    assert [objectives.zeta(config, s) for s in (0, 700, 999)] == pytest.approx([0, 0.25, 0.6])
    assert objectives.zeta(configured(max_iter=80), 20) == 0.25
    assert objectives.zeta(configured(fixed_zeta=True, zeta=0.9), 20) == 0.9


def test_each_decay_function():
    def chance(name, rate, step):
        config = configured(decay_function=name, sampling_probability=rate).objective.sampling
        return objectives.sampling_chance(config, step)

    assert [chance("linear", 0.01, step) for step in (0, 30, 200)] == [0, 0.3, 1]
    assert chance("exponential", 0.5, 3) == 0.875
    rate = 0.5 / (20 * math.log(20))  # So that κ is 20.
    assert chance("inv_sigmoid", rate, 30) == pytest.approx(1 - 20 / (20 + math.exp(1.5)))
    assert chance("inv_sigmoid", rate, 10**9) == 1


def test_the_rate_falls_with_whole_epochs():
    config = configured(lr=0.6, batch_size=10, train_size=1000)
    assert [learning_rate(config, s) for s in (0, 199, 200, 300)] == pytest.approx(
        [0.6, 0.6, 0.3, 0.2]
    )


def test_the_rate_falls_linearly_over_the_runs_last_share():
    config = configured(lr=0.6, max_iter=1000, lr_decay=0.4)
    rates = [learning_rate(config, step) for step in (0, 600, 800, 999)]
    assert rates == pytest.approx([0.6, 0.6, 0.3, 0.6 / 400])
    assert learning_rate(configured(lr=0.6, max_iter=1000), 999) == pytest.approx(0.6)


@pytest.mark.parametrize("flag", ["dropout", "word_dropout"])
def test_dropout_follows_the_step_and_needs_its_seeds(flag):
    model = random_model()
    objective = Objective(model, configured(**{flag: 0.5}))
    first, again, later = (inputs_of(objective, [TEXT_BATCH], step) for step in (0, 0, 1))
    first, again, later, without = (
        float(objective.loss(x)[0]) for x in (first, again, later, first._replace(seeds=None))
    )
    assert without == pytest.approx(likelihood(Oracle(model), 1), rel=1e-5)
    assert first == again
    assert len({first, later, without}) == 3


@pytest.mark.parametrize("flag", ["dropout", "word_dropout"])
def test_samples_are_scored_by_the_policy_that_drew_them(flag, eager):
    model, metrics = random_model(), []
    for rate in (0.0, 0.9):
        config = configured(rl_training=True, k=4, **{flag: rate})
        objective = SelfCritic(model, config, load_reward(config.objective.reward))
        metrics.append(objective.loss(inputs_of(objective, [TEXT_BATCH], 0))[1])
    plain, dropped = ({name: float(x) for name, x in found.items()} for found in metrics)
    assert dropped["policy_loss"] == pytest.approx(plain["policy_loss"], rel=1e-5)
    assert plain["policy_loss"] != 0
    assert dropped["loss"] != pytest.approx(plain["loss"], rel=1e-3)


def sampled_loss(model, step=2, **flags):
    config = configured(scheduled_sampling=True, **flags)
    objective = Objective(model, config, teacher=ScheduledSampling(model, config.objective))
    return objective.loss(inputs_of(objective, [TEXT_BATCH], step))[0]


def fed_back(oracle, hard, words, sharpness):
    """The greedy forms, as their papers state them."""

    def feed(p):
        p = np.where(np.arange(len(p)) >= STOP, p, 0)
        if hard:
            best = np.argsort(-p)[:words]
            return p[best] @ [oracle.embed(word) for word in best] / p[best].sum()
        p, masses, choices = np.append(p[9:].sum(), p[1:9]), [], []
        for _ in range(words):
            choices.append(p**sharpness / np.sum(p**sharpness))
            masses.append(choices[-1] @ p)
            p = p * (1 - choices[-1])
        return np.average(choices, 0, masses) @ oracle.w["embedding"]

    return feed


@pytest.mark.parametrize("hard", [True, False], ids=["hard", "soft"])
@pytest.mark.parametrize("words", [1, 3], ids=["one word", "E2EBackProp"])
def test_each_form_of_feedback_and_its_gradient_match_numpy(hard, words):
    model = random_model(coverage=False)
    oracle = Oracle(model)
    feed = fed_back(oracle, hard, words, sharpness=3)

    def expected():
        means = []
        for source, target in zip(SOURCE, TARGET, strict=True):
            target = target[target != PAD]
            steps = zip(oracle.steps(source, [feed] * (len(target) - 1)), target, strict=True)
            means.append(np.mean([-np.log(p[word]) for (p, *_), word in steps]))
        return np.mean(means)

    flags = ALWAYS | {"hard_argmax": hard, "E2EBackProp": words > 1, "k": 3, "alpha": 1.5}
    loss, gradients = gradients_of(
        model, lambda: sampled_loss(model, greedy_scheduled_sampling=True, **flags)
    )
    assert loss == pytest.approx(expected(), rel=1e-5)
    assert loss != pytest.approx(likelihood(oracle, 0), rel=1e-4)
    check_gradients(oracle, expected, gradients)


def test_noise_reaches_only_what_is_fed_back():
    model = random_model(coverage=False)
    never = sampled_loss(model, step=0, sampling_probability=0.1, hard_argmax=False)
    assert float(never) == pytest.approx(likelihood(Oracle(model), 0), rel=1e-5)


@pytest.mark.parametrize(
    "flags",
    [{}, {"hard_argmax": False, "alpha": 1e9}, {"scheduled_sampling_final_dist": False}],
    ids=str,
)
def test_sampled_feedback_follows_the_models_distribution(flags):
    model = random_model()
    teacher = ScheduledSampling(model, configured(**ALWAYS, **flags).objective)
    memory = model.encode(batch := batch_of(np.repeat(SOURCE[:1], 5000, 0)))
    (output,) = model.decode(memory, [tf.fill([5000, 1], STOP)])
    plan, _ = teacher.plan(text_batch_of(batch), 5, (0,))
    weights = teacher.feedback(memory, output, plan, 0).numpy()[:, 0]
    oracle = Oracle(model)
    ((p, _, output),) = oracle.steps(SOURCE[0], [])
    if "scheduled_sampling_final_dist" in flags:
        p = softmax(oracle.linear("projection", output))
    expected = np.array([p[9:].sum(), 0, 0, *p[STOP:9]])
    np.testing.assert_allclose(weights.mean(0), expected / expected.sum(), atol=0.02)


@pytest.mark.parametrize("target_mle", [False, True])
def test_transfer_shares_rl_by_zeta_and_with_target_mle_the_likelihood_too(eager, target_mle):
    model = random_model()
    flags = {
        "eta": 0.01,
        "fixed_zeta": True,
        "zeta": 0.25,
        "self_critic": False,
        "cov_loss_wt": 3.0,
        "target_mle": target_mle,
    }
    config = configured(rl_training=True, partial_data_path="target", **flags)
    objective = SelfCritic(model, config, load_reward(config.objective.reward))
    other = np.int32([[8, 5, 4], [4, 4, 6]]), np.int32([[8, 5, 4, 6], [6, 4, 7, STOP]])
    target = text_batch_of(batch_of(*other))
    inputs = inputs_of(objective, [TEXT_BATCH, target], 40)
    oracle, policy_losses = Oracle(model), []
    for sources, (words, advantages) in zip((SOURCE, other[0]), inputs.experiences, strict=True):
        totals = []
        for source, (sample,), reward in zip(sources, words, advantages[:, 0, 0], strict=True):
            sample = sample[sample != PAD]
            steps = zip(oracle.steps(source, sample[:-1]), sample, strict=True)
            totals.append(-reward * sum(np.log(p[w] / p[STOP:].sum()) for (p, *_), w in steps))
        policy_losses.append(np.mean(totals))
    assert min(policy_losses) > 0
    taught = likelihood(oracle, 3 / 0.6)
    if target_mle:
        alone = Objective(model, configured(cov_loss_wt=3 / 0.6)).step([target], 0)["total_loss"]
        taught = 0.75 * taught + 0.25 * alone
    expected = 0.6 * taught + 0.4 * np.dot([0.75, 0.25], policy_losses)
    assert float(objective.loss(inputs)[0]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", overlap.SCORES)
def test_every_prefixs_reward_matches_a_peer_library(name):
    random = np.random.default_rng(0)
    references, summaries = random.choice(np.int32([4, 5, 6, 4, 5, 9]), (2, 30, 8))
    references[::3, 2] = UNK
    for row in (*references, *summaries):
        end = random.integers(1, 10)
        row[end:], row[end : end + 1] = PAD, STOP
    scores = overlap.SCORES[name](tf.constant(references), tf.constant(summaries)).numpy()
    for (row, step), score in np.ndenumerate(scores):
        reference, summary = (
            [f"w{word}" for word in ids if word not in (PAD, STOP)]
            for ids in (references[row], summaries[row, : step + 1])
        )
        if name == "bleu":
            smoothing = SmoothingFunction().method2
            expected = sentence_bleu([reference], summary, smoothing_function=smoothing)
        else:
            metric = f"rouge{name[6].upper()}"
            expected = RougeScorer([metric]).score(" ".join(reference), " ".join(summary))[metric][
                2
            ]
        assert score == pytest.approx(expected, abs=1e-6)
