"""The reward's scale, the group baselines' edge cases, and the KL penalty's controller."""

import numpy as np
import pytest

from tfrl.summarizer.best_checkpoints import BestCheckpoints
from tfrl.summarizer.config import RunConfig, SafetyConfig
from tfrl.summarizer.defaults import guard_defaults
from tfrl.summarizer.kl_penalty import KlController
from tfrl.summarizer.policy_gradient import RewardScale, group_advantages
from tfrl.training.checkpoints import Checkpoint


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-9, 0), (1e20, -3e20), (1, 1e9)])
def test_scaled_rewards_are_standardized_by_all_batches_so_far(unit, offset):
    batches = np.random.default_rng(0).normal(np.arange(5)[:, None, None], 1, (5, 4, 3))
    scale = RewardScale()
    for count, batch in enumerate(batches, 1):
        rewards, seen = unit * batch + offset, batches[:count]
        expected = (batch - seen.mean()) / seen.std() / 4
        np.testing.assert_allclose(scale.scaled(rewards), expected, atol=1e-5)
        scale.update(rewards.mean(), rewards.std())


def test_equal_and_missing_rewards_teach_nothing():
    assert not RewardScale().scaled(np.full((2, 3), 0.1)).any()
    totals = np.array([[0.1, 0.1, 0.1], [np.nan, 5, np.nan], [1, np.nan, 3], [np.nan] * 3])
    expected = np.array([[0, 0, 0], [0, 0, 0], [-1, 0, 1], [0, 0, 0]])
    np.testing.assert_allclose(group_advantages(totals, "rloo"), 2 * expected)
    np.testing.assert_allclose(group_advantages(totals, "grpo"), expected / 2**0.5 / 4)


@pytest.mark.parametrize("pull", [0.05, 0.2, 2.0])
def test_the_controller_holds_a_drifting_policy_below_the_target(pull):
    """The policy is a unit Gaussian whose mean follows the gradient of a linear reward less KL."""
    controller, mean, divergences = KlController(SafetyConfig(0.1, 2.0)), 0.0, []
    for _ in range(600):
        mean += 0.3 * (pull - controller.weight * mean) / max(pull, controller.weight)
        divergences.append(mean**2 / 2)
        controller.update(divergences[-1])
    assert divergences[-1] == pytest.approx(1.6, rel=0.05)


def test_a_ramp_takes_the_policy_through_every_divergence():
    controller, mean, divergences = KlController(SafetyConfig(0.1, 2.0, kl_ramp=True)), 0.0, []
    for step in range(1, 1001):
        controller.begin_step(step / 1000)
        mean += 0.3 * (0.2 - controller.weight * mean) / max(0.2, controller.weight)
        divergences.append(mean**2 / 2)
        controller.update(divergences[-1])
    np.testing.assert_allclose(divergences[249::250], [0.4, 0.8, 1.2, 1.6], rtol=0.12)


def test_a_target_below_the_optimizers_noise_is_held_by_shorter_steps():
    """Each weight takes steps of a fixed length, as under Adam, along a noisy gradient."""
    controller, rng = KlController(SafetyConfig(0.1, 0.3)), np.random.default_rng(0)
    mean, history = np.zeros(1000), []
    for _ in range(800):
        gradient = 0.002 - controller.weight * (mean + rng.normal(0, 0.1, 1000))
        mean += 0.02 * controller.learning_rate_share * np.sign(gradient)
        history.append((mean @ mean / 2, controller.weight))
        controller.update(history[-1][0])
    divergence, weight = np.mean(history[-100:], 0)
    assert divergence == pytest.approx(0.24, rel=0.1) and weight < 2


GUARD = {"max_rouge_drop": 1.5, "checkpoint_steps": 20}
RAMP = {"kl_target": 3, "kl_ramp": True}


@pytest.mark.parametrize(
    ("given", "pairs", "expected"),
    [
        ({}, 200, GUARD | RAMP),
        ({"max_rouge_drop": 4}, 200, GUARD | RAMP),
        ({"checkpoint_steps": 50}, 200, GUARD),
        ({"checkpoint_steps": 0}, 200, GUARD | {"checkpoint_steps": 0}),
        ({"kl_ramp": False}, 200, GUARD),
        ({}, 199, {}),
        ({"eval_examples": 50}, 200, {}),
        ({"kl_target": 5}, 200, {}),
        ({"max_rouge_drop": 0}, 200, {}),
        ({"reward_function": "bleu"}, 200, {}),
        ({"partial_data_path": "target"}, 200, {}),
    ],
)
def test_the_target_is_raised_only_if_rouge_can_catch_the_damage(given, pairs, expected):
    flags = {"rl_training": True, "reward_function": "own:f", "kl_weight": 0.1, "max_iter": 100}
    config = RunConfig.from_flat(flags | {"checkpoint_steps": 50} | given)
    assert guard_defaults(config, pairs, given) == expected


def test_without_a_target_the_weight_stays():
    controller = KlController(SafetyConfig(0.1, 0.0))
    controller.update(50.0)
    assert controller.weight == 0.1


@pytest.mark.parametrize("limit", ["kl_excess", "rouge_drop_excess"])
def test_a_checkpoint_beyond_a_limit_is_best_only_if_all_are(tmp_path, limit, caplog):
    best = BestCheckpoints(tmp_path)
    best.rank_by("reward")
    leaders = []
    for step, (reward, excess) in enumerate([(9, 2), (8, 1), (3, 0), (4, 0), (10, 0.1)], 1):
        checkpoint = Checkpoint(step, {"w": np.zeros(1)}, {})
        best.offer(checkpoint, "RLOO", {"reward": reward, limit: excess})
        leaders.append(best.ranking()[0])
    assert leaders == [1, 2, 3, 4, 4]
    assert BestCheckpoints(tmp_path).ranking() == [4, 3, 5]
    best.warn_if_beyond_limits(4)
    assert not caplog.text
    best.warn_if_beyond_limits(5)
    assert "by 0.10" in caplog.text
