"""A problem that is not text, with Q-values that can be worked out by hand.

There are two steps and two actions, taken at random. Action 1 earns 0.2 at the first step. At the
second, it earns 1 if a privileged coin, which shows heads three times in ten, shows heads.
"""

import numpy as np

from tfrl.critic.types import Episodes, Feature, Schema

SCHEMA = Schema(
    reward="toy",
    state_width=2,
    max_steps=2,
    candidates=2,
    action_count=2,
    state_features=(Feature("coin", privileged=True),),
    rewards_known=True,
)


def episodes(count, seed=0, coin=None):
    rng = np.random.default_rng(seed)
    coins = rng.random(count) < 0.3 if coin is None else np.full(count, coin)
    rewards = np.zeros((count, 2, 2), np.float32)
    rewards[:, 0, 1], rewards[:, 1, 1] = 0.2, coins
    taken = rng.integers(2, size=(count, 2), dtype=np.int32)
    return Episodes(
        states=np.tile(np.eye(2, dtype=np.float32), (count, 1, 1)),
        actions=np.tile(np.arange(2, dtype=np.int32), (count, 2, 1)),
        state_features=np.tile(np.float32(coins)[:, None, None], (1, 2, 1)),
        ends=np.tile([[False, False], [True, True]], (count, 1, 1)),
        candidate_rewards=rewards,
        lengths=np.full(count, 2, np.int32),
        taken=taken,
        rewards=np.take_along_axis(rewards, taken[..., None], -1)[..., 0],
    )
