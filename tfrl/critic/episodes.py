"""What a client and the server exchange. protos/critic/v1/critic.proto describes each field."""

import dataclasses
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Feature(NamedTuple):
    name: str
    privileged: bool = False


@dataclasses.dataclass(frozen=True)
class Schema:
    reward: str
    state_width: int
    max_steps: int
    candidates: int
    action_count: int = 0
    state_features: tuple[Feature, ...] = ()
    candidate_features: tuple[Feature, ...] = ()
    rewards_known: bool = False


class Episodes(NamedTuple):
    """Arrays, or tensors inside a graph. Optional fields are None."""

    states: Any  # [B, T, state_width]
    actions: Any  # [B, T, K]
    state_features: Any = None  # [B, T, features]
    candidate_features: Any = None  # [B, T, K, features]
    log_probabilities: Any = None  # [B, T, K]
    ends: Any = None  # [B, T, K]
    candidate_rewards: Any = None  # [B, T, K]
    lengths: Any = None  # [B]
    taken: Any = None  # [B, T]
    rewards: Any = None  # [B, T]

    def present(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Estimates(NamedTuple):
    q: NDArray[Any]  # [B, T, K]
    returns: NDArray[Any] | None  # [B, T], for whole episodes.


class BestActions(NamedTuple):
    actions: NDArray[Any]  # [B, T, top_k]
    q: NDArray[Any]  # [B, T, top_k]


class Status(NamedTuple):
    updates: int = 0
    episodes: int = 0
    replay_size: int = 0
    lag: int = 0
    loss: float = 0.0
