"""Environments with known answers, which the tests name as a user's own."""

import gymnasium
import numpy as np
from gymnasium import spaces


def named(name):
    return f"{__name__}:{name}-v0"


class Steady(gymnasium.Env):
    """Every step has a reward of 1."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def __init__(self, terminates=False, **changes):
        self.terminates = terminates
        vars(self).update(changes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward, self.steps = self.reward_for(action), self.steps + 1
        return self.observe(), reward, self.terminates, False, {}

    def observe(self):
        return np.ones(1, np.float32)

    def reward_for(self, action):
        return 1.0


class Counter(Steady):
    def observe(self):
        return np.array([self.steps], np.float32)


class Signs(Steady):
    """Action 5 is rewarded for a negative observation, and 6 for a positive one."""

    action_space = spaces.Discrete(2, start=5)

    def observe(self):
        self.shown = self.np_random.choice([-1.0, 1.0])
        return np.array([self.shown])

    def reward_for(self, action):
        return float((action == 6) == (self.shown > 0))


class Aim(Signs):
    """The best action is half the observation, and the upper bound."""

    action_space = spaces.Box(-1, 1, (2,))

    def reward_for(self, action):
        return action[1] - (action[0] - self.shown / 2) ** 2


class Locks(Steady):
    """One dimension of the action must repeat the door, and the other the picture's large sign."""

    observation_space = spaces.Dict(
        door=spaces.Discrete(3, start=1),
        view=spaces.Tuple([spaces.Box(-999, 999, (2, 2)), spaces.MultiDiscrete([2, 3])]),
    )
    action_space = spaces.MultiDiscrete([3, 2], start=[1, 5])
    metadata, prize = {"render_modes": ["rgb_array"], "render_fps": 4}, 1

    def observe(self):
        self.door, self.sign = self.np_random.integers(1, 4), self.np_random.choice([-1, 1])
        picture = np.float32([[self.sign, 0], [0, 0]]) + 900
        return {"door": self.door, "view": (picture, self.np_random.integers([2, 3]))}

    def reward_for(self, action):
        right = [action[0] == self.door, (action[1] == 6) == (self.sign > 0)]
        return self.prize * np.mean(right, keepdims=True)

    def render(self):
        return np.full((8, 8, 3), 200 * self.steps, np.uint8)


for name, kind, arguments in [
    ("Endless", Steady, {}),
    ("Final", Steady, {"terminates": True}),
    ("Counter", Counter, {}),
    ("Signs", Signs, {"terminates": True}),
    ("Aim", Aim, {"terminates": True}),
    ("Words", Steady, {"observation_space": spaces.Text(9)}),
    ("Locks", Locks, {"terminates": True}),
    ("Keys", Steady, {"action_space": spaces.MultiBinary(2)}),
    ("Wide", Steady, {"observation_space": spaces.Box(0, 1, (3,))}),
    ("Raising", Steady, {"reward_for": lambda action: 1 / 0}),
    ("NanReward", Steady, {"reward_for": lambda action: np.nan}),
    ("InfObservation", Steady, {"observe": lambda: np.array([np.inf])}),
]:
    gymnasium.register(f"{name}-v0", kind, max_episode_steps=3, kwargs=arguments)
