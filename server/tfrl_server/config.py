"""The server's settings."""

import dataclasses

from tfrl.critic.config import critic_gpu_setting
from tfrl.settings import Settings, seed_setting, setting


@dataclasses.dataclass(frozen=True)
class ServerConfig(Settings):
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(50051, "The port; 0 takes a free one.", at_least=0, at_most=65535)
    insecure: bool = setting(
        False, "Allow a --host beyond loopback, although anyone who reaches it can use the server."
    )
    checkpoint_steps: int = setting(
        0, "Updates between checkpoints; 0 saves once a minute.", at_least=0
    )
    frozen_from: str = setting("", "Serve this other run's saved critic, and learn nothing.")
    dqn_gpu_num: int = critic_gpu_setting()
    seed: int = seed_setting()
