"""The critic's settings: its network, its learning, its server, and how a job reaches it."""

from typing import Any

from tfrl.errors import InputError
from tfrl.rpc.config import Credentials, ListenConfig, http_port_setting
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.devices import CPU

OWN_CRITIC = "own"  # As --critic_id: the critic in the run's folder.


def sampling_probability_setting() -> Any:
    """Declares the one flag that serves both the actor and the critic, as in RLSeq2Seq."""
    return setting(
        0.0,
        "In scheduled sampling, the probability of feeding the model its own word rises by this"
        " per step. With --dqn_scheduled_sampling, this value is also the fixed probability that"
        " the critic trains on an estimated target instead of an exact one.",
        at_least=0,
        at_most=1,
    )


def critic_gpu_setting() -> Any:
    """Declares `--dqn_gpu_num`, which a trainer passes on to the server that it starts."""
    description = "The GPU of the critic's server; -1 means the CPU."
    return setting(CPU, description, at_least=CPU, on_resume="free", group="Devices")


def critic_threads_setting() -> Any:
    """Declares `--dqn_threads`, which a trainer passes on likewise."""
    description = "The CPU threads of one of the critic's operations; 0 takes half of the cores."
    return setting(0, description, at_least=0, on_resume="free", group="Devices")


class NetworkConfig(Settings):
    """The settings that fix the weights' shapes, and so cannot change once a critic is saved."""

    dqn_network: str = setting(
        "candidates",
        "The critic's network. candidates scores the actor's likeliest words, and vocabulary"
        " scores every word, as in RLSeq2Seq.",
        choices=("candidates", "vocabulary"),
    )
    dqn_layers: str = setting("64,64", "The widths of the critic's hidden layers.")
    dqn_state_units: int = setting(16, "The width of the critic's state encoding.", at_least=1)
    dueling_net: bool = setting(False, "Split Q into a state's value and an action's advantage.")

    def validate(self) -> None:
        if not all(w.strip().isdecimal() and int(w) > 0 for w in self.dqn_layers.split(",")):
            raise InputError(f"--dqn_layers must be widths like 64,64, but is {self.dqn_layers!r}.")

    @property
    def is_vocabulary_wide(self) -> bool:
        """Whether the network scores every action, and not only the candidates."""
        return self.dqn_network == "vocabulary"

    @property
    def hidden_units(self) -> list[int]:
        return [int(width) for width in self.dqn_layers.split(",")]


class CriticConfig(Settings):
    """The critic's network and how it learns. docs/explanation/critic.md gives the equations."""

    TITLE = "Training the critic"

    network: NetworkConfig = NetworkConfig()
    gamma: float = setting(1.0, "The discount of rewards per step.", at_least=0, at_most=1)
    dqn_lambda: float = setting(
        0.8, "The λ of the critic's Q(λ) targets; 0 gives one-step targets.", at_least=0, at_most=1
    )
    dqn_temperature: float = setting(
        1.0,
        "How the critic's targets choose the next action. 0 takes the highest Q-value, and"
        " inf follows the actor's probabilities.",
        at_least=0,
    )
    dqn_lr: float = setting(0.002, "The critic's learning rate (Adam).", above=0)
    dqn_batch_size: int = setting(32, "Episodes in each update of the critic.", at_least=1)
    dqn_polyak_averaging: bool = setting(
        True, "Move the target network a little on every update, instead of copying to it."
    )
    dqn_polyak_rate: float = setting(0.05, "The size of each Polyak step.", above=0, at_most=1)
    dqn_target_update: int = setting(
        100, "Updates between copies to the target network, without Polyak averaging.", at_least=1
    )
    dqn_replay_buffer_size: int = setting(
        3200, "The capacity of the replay buffer, in episodes.", at_least=1
    )
    dqn_priority_exponent: float = setting(
        0.0,
        "Prioritize replay by an episode's error to this power; 0 is off.",
        at_least=0,
        at_most=1,
    )
    dqn_replay_ratio: float = setting(4.0, "Episodes replayed for each one that is added.", above=0)
    dqn_max_lag: int = setting(
        8,
        "How many updates the critic may fall behind before new episodes have to wait.",
        at_least=0,
    )
    calculate_true_q: bool = setting(False, "Learn every candidate's Q from the exact rewards.")
    dqn_scheduled_sampling: bool = setting(False, "Mix exact Q targets with estimated ones.")
    sampling_probability: float = sampling_probability_setting()

    @property
    def uses_true_q(self) -> bool:
        """Whether any targets are computed from the exact rewards of all candidates."""
        return self.calculate_true_q or self.dqn_scheduled_sampling


class CriticAddress(Settings):
    """How a job reaches a critic's server, and which critic it accepts there."""

    TITLE = "Connecting to the critic"
    ON_RESUME = "free"

    critic_address: str = setting("", "HOST:PORT of a running `tfrl critic-server`.")
    critic_id: str = setting(
        "",
        "Accept only the critic with this id, which `critic-status` shows, instead of the one that"
        f" the run was trained with. `{OWN_CRITIC}` is the critic in the run's folder.",
    )
    critic_wait_seconds: float = setting(60.0, "Seconds to wait for an absent server.", at_least=0)
    credentials: Credentials = Credentials()


class ServerConfig(Settings):
    """The settings of a server process, which a restart does not take from the saved critic."""

    TITLE = "Server"

    listening: ListenConfig = ListenConfig()
    http_port: int = http_port_setting("Prometheus metrics")
    checkpoint_steps: int = setting(
        0, "Updates between checkpoints; 0 saves each minute, and more often at first.", at_least=0
    )
    frozen_from: str = setting(
        "", "Serve the saved critic of the run in this folder, without training it."
    )
    dqn_gpu_num: int = critic_gpu_setting()
    dqn_threads: int = critic_threads_setting()
    seed: int = seed_setting()
