"""The critic's settings."""

import dataclasses
from typing import Any

from tfrl.errors import InputError
from tfrl.rpc.config import Credentials, ListenConfig
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.devices import CPU

OWN_CRITIC = "own"  # As --critic_id: the critic in the run's folder.


def sampling_probability_setting() -> Any:
    """One flag serves the actor and the critic, as in RLSeq2Seq."""
    return setting(
        0.0,
        "The chance of the model's own word rises by this per step. With --dqn_scheduled_sampling,"
        " it is also the chance of an estimated target.",
        at_least=0,
        at_most=1,
    )


def critic_gpu_setting() -> Any:
    return setting(CPU, "The critic server's GPU; -1 takes the CPU.", at_least=CPU)


@dataclasses.dataclass(frozen=True)
class NetworkConfig(Settings):
    """What fixes the weights' shapes, and so cannot change during a run."""

    dqn_network: str = setting(
        "candidates",
        "Score candidates from their features, or every word from the state alone, as RLSeq2Seq.",
        choices=("candidates", "vocabulary"),
    )
    dqn_layers: str = setting("64,64", "Widths of the critic's hidden layers.")
    dqn_state_units: int = setting(16, "Width that a state vector is reduced to.", at_least=1)
    dueling_net: bool = setting(False, "Split Q into a state's value and an action's advantage.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(w.strip().isdecimal() and int(w) > 0 for w in self.dqn_layers.split(",")):
            raise InputError(f"--dqn_layers must be widths like 64,64, but is {self.dqn_layers!r}.")

    @property
    def is_vocabulary_wide(self) -> bool:
        return self.dqn_network == "vocabulary"

    @property
    def hidden_units(self) -> list[int]:
        return [int(width) for width in self.dqn_layers.split(",")]


@dataclasses.dataclass(frozen=True)
class CriticConfig(Settings):
    network: NetworkConfig = NetworkConfig()
    gamma: float = setting(1.0, "Discount per step.", at_least=0, at_most=1)
    dqn_lambda: float = setting(
        0.8, "Trace decay; 0 gives one-step targets.", at_least=0, at_most=1
    )
    dqn_temperature: float = setting(
        1.0, "Softness of the next action's choice: 0 is argmax, inf the actor's own.", at_least=0
    )
    dqn_lr: float = setting(0.002, "The critic's learning rate (Adam).", above=0)
    dqn_batch_size: int = setting(32, "Episodes per update.", at_least=1)
    dqn_polyak_averaging: bool = setting(
        True, "Move the target network a little on every update, instead of copying to it."
    )
    dqn_polyak_rate: float = setting(0.05, "Size of that move.", above=0, at_most=1)
    dqn_target_update: int = setting(100, "Updates between copies, without Polyak.", at_least=1)
    dqn_replay_buffer_size: int = setting(3200, "Episodes that replay holds.", at_least=1)
    dqn_priority_exponent: float = setting(
        0.0, "Replay episodes by their error to this power; 0 is uniform.", at_least=0, at_most=1
    )
    dqn_replay_ratio: float = setting(4.0, "Episodes replayed per episode added.", above=0)
    dqn_max_lag: int = setting(
        8, "Updates that the learner may owe before new episodes have to wait.", at_least=0
    )
    calculate_true_q: bool = setting(False, "Learn every candidate's Q from the exact rewards.")
    dqn_scheduled_sampling: bool = setting(False, "Mix those targets with estimated ones.")
    sampling_probability: float = sampling_probability_setting()

    @property
    def uses_true_q(self) -> bool:
        return self.calculate_true_q or self.dqn_scheduled_sampling


@dataclasses.dataclass(frozen=True)
class CriticAddress(Settings):
    critic_address: str = setting("", "HOST:PORT of a running `tfrl critic-server`.")
    critic_id: str = setting(
        "",
        "Accept only the critic with this id, which `critic-status` shows, instead of the one that"
        f" the run was trained with. `{OWN_CRITIC}` is the critic in the run's folder.",
    )
    critic_wait_seconds: float = setting(60.0, "How long to wait for an absent server.", at_least=0)
    credentials: Credentials = Credentials()

    def with_address(self, address: str) -> "CriticAddress":
        return dataclasses.replace(self, critic_address=address)


@dataclasses.dataclass(frozen=True)
class ServerConfig(Settings):
    listening: ListenConfig = ListenConfig()
    checkpoint_steps: int = setting(
        0,
        "Updates between checkpoints; 0 saves once a minute, and more often at first.",
        at_least=0,
    )
    frozen_from: str = setting("", "Serve this other run's saved critic, and learn nothing.")
    dqn_gpu_num: int = critic_gpu_setting()
    seed: int = seed_setting()
