"""An actor plays with the learner's newest weights. It needs no TensorFlow, and stores nothing."""

import contextlib
import functools
import itertools
import logging
import os
import socket

import grpc
import numpy as np

from tfrl.agents.impala import wire
from tfrl.agents.playing import Players
from tfrl.agents.task import Task
from tfrl.protos.impala.v1 import impala_pb2 as pb
from tfrl.protos.impala.v1.impala_pb2_grpc import LearnerStub
from tfrl.rpc.client import Connection

_log = logging.getLogger(__name__)


class Actor:
    def __init__(self, task: Task, connection: Connection) -> None:
        self._task, self._connection, self._stub = task, connection, LearnerStub(connection.channel)
        self.steps = 0

    def play_until_finished(self) -> None:
        while not self._play(self._join()):
            _log.info("The learner has restarted, or found this actor silent. It joins again.")

    def _join(self) -> pb.JoinResponse:
        spaces = self._task.spaces
        request = pb.JoinRequest(
            env=self._task.name,
            observations=spaces.observations,
            actions=spaces.actions,
            continuous=spaces.is_continuous,
            name=f"{socket.gethostname()}/{os.getpid()}",
        )
        terms: pb.JoinResponse = self._connection.request(self._stub.Join, request)
        return terms

    def _play(self, terms: pb.JoinResponse) -> bool:
        """Returns whether training is done."""
        task, weights, random = self._task, terms.weights, np.random.default_rng(terms.seed)
        task.time_limit = terms.time_limit
        with contextlib.closing(Players(task, terms.envs, [terms.seed])) as players:
            for sequence in itertools.count(1):
                policy = wire.unpack_policy(weights, task.spaces)
                choose = functools.partial(policy.sample, random=random)
                unrolls, episodes = players.play(choose, terms.unroll_length)
                played = policy.log_probabilities(unrolls.observations, unrolls.actions)
                submission = wire.Submission(unrolls, played, weights.version, episodes)
                request = wire.pack_submission(submission, terms.actor_id, sequence)
                reply = self._connection.retry(functools.partial(self._submit, request))
                if reply is None or reply.finished:
                    break
                weights, self.steps = reply.weights, self.steps + played.size
        return reply is not None

    def _submit(self, request: pb.SubmitRequest, timeout: float) -> pb.SubmitResponse | None:
        """None if the learner does not know this actor."""
        try:
            reply: pb.SubmitResponse = self._connection.send(self._stub.Submit, request, timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                return None
            raise
        return reply
