"""The learner's side of the protocol: who is playing, and the queue of what they have played."""

import collections
import dataclasses
import logging
import threading
import time
import uuid
from collections.abc import Mapping

import grpc
import numpy as np

from tfrl.agents.config import ImpalaConfig
from tfrl.agents.impala import wire
from tfrl.agents.policy import Array
from tfrl.agents.task import Task
from tfrl.errors import InputError
from tfrl.protos.impala.v1 import impala_pb2 as pb
from tfrl.protos.impala.v1.impala_pb2_grpc import LearnerServicer
from tfrl.rpc.config import BUSY

_log = logging.getLogger(__name__)

NAME = pb.DESCRIPTOR.services_by_name["Learner"].full_name
SILENCE_SECONDS = 60.0
_PATIENCE_SECONDS = 2.0  # How long a submission may hold one of the server's threads.
_FAREWELL_SECONDS = 3.0
_LONGEST_NAME = 80


@dataclasses.dataclass
class _Actor:
    name: str
    heard: float
    sequence: int = 0


class Service(LearnerServicer):
    def __init__(self, task: Task, config: ImpalaConfig, random: np.random.Generator) -> None:
        self._task, self._config, self._random = task, config, random
        self._changed = threading.Condition()
        self._actors: dict[str, _Actor] = {}
        self._queue: collections.deque[wire.Submission] = collections.deque()
        self._weights, self._is_closed, self._is_finished = pb.Weights(), False, False

    def Join(self, request: pb.JoinRequest, context: grpc.ServicerContext) -> pb.JoinResponse:
        task, spaces, config = self._task, self._task.spaces, self._config
        own = task.name, spaces.observations, spaces.actions, spaces.is_continuous
        if (request.env, request.observations, request.actions, request.continuous) != own:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"It trains on {task.name}, with {spaces}. Give the actor that --env.",
            )
        actor_id, name = uuid.uuid4().hex, repr(request.name[:_LONGEST_NAME])
        with self._changed:
            self._actors[actor_id] = _Actor(name, time.monotonic())
            seed = int(self._random.integers(2**32))
        _log.info("Actor %s has joined.", name)
        return pb.JoinResponse(
            actor_id=actor_id,
            seed=seed,
            envs=config.envs,
            unroll_length=config.unroll_length,
            time_limit=task.time_limit,
            weights=self._weights,
        )

    def Submit(self, request: pb.SubmitRequest, context: grpc.ServicerContext) -> pb.SubmitResponse:
        config = self._config
        if not (actor := self._actors.get(request.actor_id)):
            context.abort(grpc.StatusCode.ABORTED, "That actor_id is not known here. Call Join.")
        actor.heard = time.monotonic()
        try:
            shapes = self._task.spaces, config.envs, config.unroll_length
            submission = wire.unpack_submission(request, *shapes)
        except InputError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        with self._changed:
            has_room = self._changed.wait_for(self._has_room, _PATIENCE_SECONDS)
            if self._is_finished:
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
        self._weights = wire.pack_weights(weights, version)

    def take(self, count: int, seconds: float) -> list[wire.Submission]:
        """The oldest `count`, or none if they have not all come within that time."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._queue) >= count, seconds):
                return []
            self._changed.notify_all()
            return [self._queue.popleft() for _ in range(count)]

    def dismiss_silent(self) -> None:
        with self._changed:
            for actor_id, actor in list(self._actors.items()):
                if (seconds := time.monotonic() - actor.heard) > SILENCE_SECONDS:
                    _log.warning("Actor %s has been silent for %.0f s.", actor.name, seconds)
                    del self._actors[actor_id]

    def close(self, is_finished: bool) -> None:
        """Actors are told if training is done. Otherwise they wait for the learner to resume."""
        with self._changed:
            self._is_closed, self._is_finished = True, is_finished
            self._changed.notify_all()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while is_finished and self._actors and time.monotonic() < deadline:
            time.sleep(0.02)

    def _has_room(self) -> bool:
        config = self._config
        return self._is_closed or len(self._queue) * config.envs < config.queue_unrolls
