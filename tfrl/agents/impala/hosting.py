"""The learner's servers, and the actor processes that it keeps alive."""

import concurrent.futures
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from tfrl.agents.config import ImpalaConfig
from tfrl.agents.impala.service import NAME, Service
from tfrl.files.writing import write_text
from tfrl.protos.impala.v1.impala_pb2_grpc import add_LearnerServicer_to_server
from tfrl.rpc.config import ListenConfig
from tfrl.rpc.security import is_loopback
from tfrl.rpc.server import Server
from tfrl.training.processes import child, kept_alive

_log = logging.getLogger(__name__)

_GRACE_SECONDS = 3  # An actor has nothing to save.


@contextlib.contextmanager
def hosted(
    service: Service,
    config: ImpalaConfig,
    listening: ListenConfig,
    folder: Path,
    is_finished: Callable[[], bool],
) -> Iterator[list["concurrent.futures.Future[int]"]]:
    """Gives each local actor's last exit status. On leaving, all of them have ended."""
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(_serving(service, listening))
        write_text(folder / "address", address + "\n")
        stack.callback((folder / "address").unlink, missing_ok=True)
        _log.info("Actors can join at %s.", address)
        if config.actors and (listening.tls_cert or not is_loopback(listening.host)):
            # The certificate need not name this host, nor its issuer be known here.
            private = ListenConfig(port=0, token_file=listening.token_file)
            address = stack.enter_context(_serving(service, private))
        flags = {"learner_address": address, "env": config.env, "token_file": listening.token_file}
        start = functools.partial(child, "impala-actor", flags, grace=_GRACE_SECONDS)
        actors = [
            stack.enter_context(kept_alive(f"Actor {n + 1} of {config.actors}", start))
            for n in range(config.actors)
        ]
        stack.callback(lambda: service.close(is_finished()))
        yield actors


@contextlib.contextmanager
def _serving(service: Service, listening: ListenConfig) -> Iterator[str]:
    server = Server(NAME, listening)
    add_LearnerServicer_to_server(service, server.grpc_server)
    server.start()
    try:
        yield server.address
    finally:
        server.stop()
