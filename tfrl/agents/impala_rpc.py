"""IMPALA's gRPC protocol: its messages, the learner's service, and the actor that calls it.

An actor joins, receives the weights, and then alternates between playing and submitting unrolls.
The reply to each submission holds the newest weights. Nothing here needs TensorFlow.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np

from tfrl.agents.config import ImpalaConfig
from tfrl.agents.envs import EnvFactory
from tfrl.agents.policy import LAYERS, LOG_STD, MEAN, STD, NumpyPolicy
from tfrl.agents.rollouts import Collector, EpisodeStats, Unrolls
from tfrl.agents.spaces import Array, Spaces
from tfrl.files.writing import write_text
from tfrl.protos.impala.v1 import impala_pb2 as pb
from tfrl.protos.impala.v1 import impala_pb2_grpc as pb_grpc
from tfrl.rpc.client import Connection
from tfrl.rpc.codec import InvalidMessage, decode_array, encode_array
from tfrl.rpc.config import BUSY, ListenConfig, is_loopback
from tfrl.rpc.server import Server
from tfrl.training.processes import child, kept_alive

_log = logging.getLogger(__name__)

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Learner"].full_name
_SILENCE_SECONDS = 60.0  # After this long without a submission, an actor must join again.
_QUEUE_WAIT_SECONDS = 2.0  # How long a submission may hold one of the server's threads.
_DRAIN_SECONDS = 3.0  # How long a finished learner waits for its actors to hear of that.
_GRACE_SECONDS = 3  # Before a local actor is killed. It has nothing to save.
_MAX_NAME_LENGTH = 80


class Submission(NamedTuple):
    """What an actor has played since its last call."""

    unrolls: Unrolls
    log_probs: Array  # [B, T] of the actions, under the weights that acted.
    version: int  # How many updates those weights had had.
    episodes: list[EpisodeStats]


def encode_submission(submission: Submission, actor_id: str, sequence: int) -> pb.SubmitRequest:
    """Returns the request for an actor's submission number `sequence`, counted from 1."""
    return pb.SubmitRequest(
        actor_id=actor_id,
        sequence=sequence,
        version=submission.version,
        episodes=[pb.Episode(total=total, length=length) for total, length in submission.episodes],
        log_probabilities=encode_array(submission.log_probs),
        **{name: encode_array(array) for name, array in submission.unrolls._asdict().items()},
    )


def decode_submission(
    request: pb.SubmitRequest, spaces: Spaces, envs: int, length: int
) -> Submission:
    """Reads `envs` unrolls of `length` steps, and refuses any that no actor could have played."""
    arrays = {
        name: decode_array(getattr(request, name), like.shape, name, like.dtype)
        for name, like in Unrolls.zeros(spaces, envs, length)._asdict().items()
    }
    unrolls = Unrolls(**arrays)
    log_probs = decode_array(request.log_probabilities, (envs, length), "log_probabilities")
    highest = np.array(spaces.choices or spaces.actions) - 1
    if not spaces.is_continuous and ((unrolls.actions < 0) | (unrolls.actions > highest)).any():
        raise InvalidMessage(f"actions must be from 0 to {highest}.")
    if (unrolls.terminated & ~unrolls.ends).any() or len(request.episodes) > unrolls.ends.sum():
        raise InvalidMessage("ends must mark every termination, and every episode that is listed.")
    episodes = [EpisodeStats(episode.total, episode.length) for episode in request.episodes]
    return Submission(unrolls, log_probs, request.version, episodes)


def encode_weights(weights: Mapping[str, Array], version: int) -> pb.Weights:
    """Returns the message for a policy's weights, which are named as in a checkpoint."""
    message = pb.Weights(version=version)
    for name in LAYERS:
        kernel, bias = weights[f"{name}/kernel"], weights[f"{name}/bias"]
        message.layers.add(kernel=encode_array(kernel), bias=encode_array(bias))
    if LOG_STD in weights:
        message.log_deviation = encode_array(weights[LOG_STD])
    if MEAN in weights:
        message.observation_mean = encode_array(weights[MEAN].astype(np.float32))
        message.observation_deviation = encode_array(weights[STD].astype(np.float32))
    return message


def decode_policy(message: pb.Weights, spaces: Spaces) -> NumpyPolicy:
    """Returns the policy with these weights, and refuses weights that do not fit `spaces`."""
    if len(message.layers) != len(LAYERS):
        raise InvalidMessage(f"The policy has {len(message.layers)} layers, not {len(LAYERS)}.")
    hidden_sizes = [len(layer.bias) // np.float32().itemsize for layer in message.layers[:-1]]
    shapes = itertools.pairwise([spaces.observations, *hidden_sizes, spaces.actions])
    weights = {}
    for name, layer, shape in zip(LAYERS, message.layers, shapes, strict=True):
        weights[f"{name}/kernel"] = decode_array(layer.kernel, shape, "kernel")
        weights[f"{name}/bias"] = decode_array(layer.bias, shape[1:], "bias")
    if spaces.is_continuous:
        weights[LOG_STD] = decode_array(message.log_deviation, [spaces.actions], LOG_STD)
    if message.observation_mean:
        weights[MEAN] = decode_array(message.observation_mean, [spaces.observations], MEAN)
        weights[STD] = decode_array(message.observation_deviation, [spaces.observations], STD)
    return NumpyPolicy(weights, spaces, "tanh")


def _kwargs_of(env_factory: EnvFactory) -> str:
    return json.dumps(env_factory.kwargs, sort_keys=True) if env_factory.kwargs else ""


@dataclasses.dataclass
class _ActorRecord:
    name: str
    last_seen: float  # By `time.monotonic`.
    sequence: int = 0  # Of its last submission that was queued.
    is_reported: bool = False  # Whether the log has warned of its silence.

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self.last_seen > _SILENCE_SECONDS


class LearnerService(pb_grpc.LearnerServicer):
    """The learner's side of the protocol: who is playing, and the queue of what they submit."""

    def __init__(
        self, env_factory: EnvFactory, config: ImpalaConfig, rng: np.random.Generator
    ) -> None:
        """Takes the generator `rng` from which each actor that joins gets its seed."""
        self._env_factory, self._config, self._rng = env_factory, config, rng
        self._changed = threading.Condition()
        self._actors: dict[str, _ActorRecord] = {}
        self._queue: collections.deque[Submission] = collections.deque()
        self._weights, self._is_closed = pb.Weights(), False
        # If this is set when the service closes, actors end. Otherwise they wait for a resume.
        self.is_training_done = False

    def Join(self, request: pb.JoinRequest, context: grpc.ServicerContext) -> pb.JoinResponse:
        """Registers an actor that has the learner's environment, and tells it how to play."""
        env_name, spaces = self._env_factory.name, self._env_factory.spaces
        expected = env_name, spaces.observations, spaces.actions, spaces.is_continuous
        if (request.env, request.observations, request.actions, request.continuous) != expected:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"It trains on {env_name}, with {spaces}. Give the actor that --env.",
            )
        if request.env_kwargs != _kwargs_of(self._env_factory):
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"It has --env_kwargs='{_kwargs_of(self._env_factory)}'. Give the actor that too.",
            )
        actor_id, name = uuid.uuid4().hex, repr(request.name[:_MAX_NAME_LENGTH])
        with self._changed:
            self._actors[actor_id] = _ActorRecord(name, time.monotonic())
            seed = int(self._rng.integers(2**32))
        _log.info("Actor %s has joined.", name)
        return pb.JoinResponse(
            actor_id=actor_id,
            seed=seed,
            envs=self._config.envs,
            unroll_length=self._config.unroll_length,
            time_limit=self._env_factory.time_limit,
            weights=self._weights,
        )

    def Submit(self, request: pb.SubmitRequest, context: grpc.ServicerContext) -> pb.SubmitResponse:
        """Queues an actor's unrolls, once even if the call is repeated, and returns the weights."""
        config, spaces = self._config, self._env_factory.spaces
        actor = self._actors.get(request.actor_id)
        if not actor:
            context.abort(grpc.StatusCode.ABORTED, "That actor_id is not known here. Call Join.")
        actor.last_seen = time.monotonic()
        try:
            submission = decode_submission(request, spaces, config.envs, config.unroll_length)
        except InvalidMessage as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        with self._changed:
            has_room = self._changed.wait_for(self._has_room_or_is_closed, _QUEUE_WAIT_SECONDS)
            if self._is_closed and self.is_training_done:
                self._actors.pop(request.actor_id, None)
                return pb.SubmitResponse(finished=True)
            if not has_room or self._is_closed:
                context.set_trailing_metadata(((BUSY, "1"),))
                context.abort(grpc.StatusCode.UNAVAILABLE, "The queue is full. Repeat the call.")
            if request.sequence > actor.sequence:
                actor.sequence = request.sequence
                self._queue.append(submission)
                self._changed.notify_all()
        return pb.SubmitResponse(weights=self._weights)

    def publish(self, weights: Mapping[str, Array], version: int) -> None:
        """Makes these the weights that actors receive from now on."""
        self._weights = encode_weights(weights, version)

    def take(self, count: int, timeout: float) -> list[Submission]:
        """Returns the oldest `count` submissions, or none unless all come in `timeout` seconds."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._queue) >= count, timeout):
                return []
            self._changed.notify_all()
            return [self._queue.popleft() for _ in range(count)]

    def report_silent_actors(self) -> None:
        """Warns once of each actor that has not called for a minute. It may only be slow."""
        with self._changed:
            for actor in self._actors.values():
                if actor.is_silent and not actor.is_reported:
                    seconds = time.monotonic() - actor.last_seen
                    _log.warning("Actor %s has been silent for %.0f s.", actor.name, seconds)
                    actor.is_reported = True

    def close(self) -> None:
        """Stops queueing. If training is done, it waits briefly for the actors to hear of that."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self.is_training_done and self._has_active_actor() and time.monotonic() < deadline:
            time.sleep(0.02)

    def _has_active_actor(self) -> bool:
        with self._changed:
            return not all(actor.is_silent for actor in self._actors.values())

    def _has_room_or_is_closed(self) -> bool:
        return self._is_closed or len(self._queue) * self._config.envs < self._config.queue_unrolls


@contextlib.contextmanager
def host_actors(
    service: LearnerService, config: ImpalaConfig, listening: ListenConfig, folder: Path
) -> Iterator[list[Future[int]]]:
    """Serves `service`, with its address in `folder`, and keeps `config.actors` processes alive.

    It yields each local actor's last exit status. When the block is left, all of them have ended.
    """
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(_serve(service, listening))
        write_text(folder / "address", address + "\n")
        stack.callback((folder / "address").unlink, missing_ok=True)
        _log.info("Actors can join at %s.", address)
        if config.actors and (listening.tls_cert or not is_loopback(listening.host)):
            # Local actors get a loopback server of their own, because the certificate need not
            # name this host, nor its issuer be known here.
            loopback = ListenConfig(port=0, token_file=listening.token_file)
            address = stack.enter_context(_serve(service, loopback))
        flags = {"learner_address": address, "env": config.env, "token_file": listening.token_file}
        flags["env_kwargs"] = config.env_kwargs
        start = functools.partial(child, "impala-actor", flags, grace=_GRACE_SECONDS)
        statuses = [
            stack.enter_context(kept_alive(f"Actor {n + 1} of {config.actors}", start))
            for n in range(config.actors)
        ]
        stack.callback(service.close)
        yield statuses


@contextlib.contextmanager
def _serve(service: LearnerService, listening: ListenConfig) -> Iterator[str]:
    server = Server(_SERVICE_NAME, listening)
    pb_grpc.add_LearnerServicer_to_server(service, server.grpc_server)
    server.start()
    try:
        yield server.address
    finally:
        server.stop()


class ImpalaActor:
    """Plays with the learner's newest weights, and sends it the unrolls. It stores nothing."""

    def __init__(self, env_factory: EnvFactory, connection: Connection) -> None:
        self._env_factory, self._connection = env_factory, connection
        self._stub = pb_grpc.LearnerStub(connection.channel)
        self.steps = 0

    def run(self) -> None:
        """Plays until the learner says that training is done."""
        while not self._play(self._join()):
            _log.info("The learner has restarted. Joining it again.")

    def _join(self) -> pb.JoinResponse:
        spaces = self._env_factory.spaces
        request = pb.JoinRequest(
            env=self._env_factory.name,
            observations=spaces.observations,
            actions=spaces.actions,
            continuous=spaces.is_continuous,
            env_kwargs=_kwargs_of(self._env_factory),
            name=f"{socket.gethostname()}/{os.getpid()}",
        )
        response: pb.JoinResponse = self._connection.request(self._stub.Join, request)
        return response

    def _play(self, joined: pb.JoinResponse) -> bool:
        """Plays while the learner knows this actor, and returns whether training is done."""
        weights, rng = joined.weights, np.random.default_rng(joined.seed)
        self._env_factory.time_limit = joined.time_limit
        collector = Collector(self._env_factory, joined.envs, [joined.seed])
        with contextlib.closing(collector):
            for sequence in itertools.count(1):
                policy = decode_policy(weights, self._env_factory.spaces)
                act = functools.partial(policy.sample, rng=rng)
                unrolls, episodes = collector.collect(act, joined.unroll_length)
                log_probs = policy.log_probs(unrolls.observations, unrolls.actions)
                submission = Submission(unrolls, log_probs, weights.version, episodes)
                request = encode_submission(submission, joined.actor_id, sequence)
                reply = self._connection.retry(functools.partial(self._submit, request))
                if reply is None or reply.finished:
                    break
                weights = reply.weights
                self.steps += unrolls.rewards.size
        return reply is not None

    def _submit(self, request: pb.SubmitRequest, timeout: float) -> pb.SubmitResponse | None:
        """Sends a request, and returns None if the learner does not know this actor."""
        try:
            reply: pb.SubmitResponse = self._connection.send(self._stub.Submit, request, timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                return None
            raise
        return reply
