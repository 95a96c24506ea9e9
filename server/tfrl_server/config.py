"""The server's settings."""

import dataclasses

from tfrl.critic.config import critic_gpu_setting
from tfrl.rpc.config import Listening
from tfrl.settings import Settings, seed_setting, setting


@dataclasses.dataclass(frozen=True)
class ServerConfig(Settings):
    listening: Listening = Listening()
    checkpoint_steps: int = setting(
        0,
        "Updates between checkpoints; 0 saves once a minute, and more often at first.",
        at_least=0,
    )
    frozen_from: str = setting("", "Serve this other run's saved critic, and learn nothing.")
    dqn_gpu_num: int = critic_gpu_setting()
    seed: int = seed_setting()
