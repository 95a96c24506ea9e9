"""Unrolls and weights as protocol buffers, and back."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tfrl.agents.playing import Episode, Unrolls, blank_unrolls
from tfrl.agents.policy import LAYERS, LOG_DEVIATION, Array, Policy, Spaces
from tfrl.errors import InputError
from tfrl.protos.impala.v1 import impala_pb2 as pb


class Submission(NamedTuple):
    unrolls: Unrolls
    log_probabilities: Array  # [B, T]
    version: int
    episodes: list[Episode]


def pack_submission(submission: Submission, actor_id: str, sequence: int) -> pb.SubmitRequest:
    arrays = submission.unrolls._asdict() | {"log_probabilities": submission.log_probabilities}
    return pb.SubmitRequest(
        actor_id=actor_id,
        sequence=sequence,
        version=submission.version,
        episodes=[pb.Episode(**episode._asdict()) for episode in submission.episodes],
        **{name: _packed(array) for name, array in arrays.items()},
    )


def unpack_submission(
    request: pb.SubmitRequest, spaces: Spaces, envs: int, length: int
) -> Submission:
    blank = blank_unrolls(spaces, envs, length)
    likes = blank._asdict() | {"log_probabilities": blank.rewards}
    *parts, played = (_unpacked(getattr(request, k), x.shape, k, x.dtype) for k, x in likes.items())
    unrolls = Unrolls(*parts)
    if not spaces.is_continuous and not np.isin(unrolls.actions, range(spaces.actions)).all():
        raise InputError(f"actions must be from 0 to {spaces.actions - 1}.")
    if (unrolls.terminated & ~unrolls.ends).any() or len(request.episodes) > unrolls.ends.sum():
        raise InputError("ends must mark every termination, and every episode that is listed.")
    episodes = [Episode(episode.total, episode.length) for episode in request.episodes]
    return Submission(unrolls, played, request.version, episodes)


def pack_weights(weights: Mapping[str, Array], version: int) -> pb.Weights:
    layers = [
        pb.Weights.Layer(
            **{part: _packed(weights[f"{name}/{part}"]) for part in ("kernel", "bias")}
        )
        for name in LAYERS
    ]
    deviation = _packed(weights[LOG_DEVIATION]) if LOG_DEVIATION in weights else b""
    return pb.Weights(version=version, layers=layers, log_deviation=deviation)


def unpack_policy(message: pb.Weights, spaces: Spaces) -> Policy:
    if len(message.layers) != len(LAYERS):
        raise InputError(f"The policy has {len(message.layers)} layers, not {len(LAYERS)}.")
    hidden = (len(layer.bias) // 4 for layer in message.layers[:-1])
    widths, weights = (spaces.observations, *hidden, spaces.actions), {}
    for n, (name, layer) in enumerate(zip(LAYERS, message.layers, strict=True)):
        weights[f"{name}/kernel"] = _unpacked(layer.kernel, widths[n : n + 2], "kernel")
        weights[f"{name}/bias"] = _unpacked(layer.bias, widths[n + 1 : n + 2], "bias")
    if spaces.is_continuous:
        weights[LOG_DEVIATION] = _unpacked(message.log_deviation, widths[-1:], LOG_DEVIATION)
    return Policy(weights, spaces, "tanh")


def _packed(array: Array) -> bytes:
    return array.astype(array.dtype.newbyteorder("<")).tobytes()


def _unpacked(
    data: bytes, shape: tuple[int, ...], name: str, kind: DTypeLike = np.float32
) -> Array:
    stored = np.dtype(np.uint8 if kind == np.bool else kind).newbyteorder("<")
    if len(data) != (size := math.prod(shape) * stored.itemsize):
        raise InputError(f"{name} has {len(data)} bytes, but its shape {shape} takes {size}.")
    if not np.isfinite(array := np.frombuffer(data, stored)).all():
        raise InputError(f"{name} must be finite.")
    return array.reshape(shape).astype(kind)
