"""The reward's scale, the group baselines' edge cases, and the KL penalty's controller."""

import numpy as np
import pytest

from tfrl.summarizer.best_checkpoints import BestCheckpoints
from tfrl.summarizer.config import SafetyConfig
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


def test_without_a_target_the_weight_stays():
    controller = KlController(SafetyConfig(0.1, 0.0))
    controller.update(50.0)
    assert controller.weight == 0.1


def test_a_checkpoint_beyond_the_target_is_best_only_if_all_are(tmp_path):
    best = BestCheckpoints(tmp_path)
    best.rank_by("reward")
    leaders = []
    for step, (reward, excess) in enumerate([(9, 2), (8, 1), (3, 0), (4, 0), (10, 0.1)], 1):
        checkpoint = Checkpoint(step, {"w": np.zeros(1)}, {})
        best.offer(checkpoint, "RLOO", {"reward": reward, "kl_excess": excess})
        leaders.append(best.ranking()[0])
    assert leaders == [1, 2, 3, 4, 4]
    assert BestCheckpoints(tmp_path).ranking() == [4, 3, 5]
