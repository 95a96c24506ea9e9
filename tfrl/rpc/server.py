"""A gRPC server for one service, with health checks and reflection."""

import concurrent.futures
import ipaddress
import socket

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tfrl.errors import Error
from tfrl.rpc.limits import MESSAGE_OPTIONS

_THREADS = 16
_GRACE_SECONDS = 5
_EVERYWHERE = ("0.0.0.0", "[::]")  # No other host can call these.


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    """Binds its port at once. Add the service to `grpc_server`, then `start` it."""

    def __init__(self, service: str, host: str, port: int) -> None:
        self._service = service
        self.grpc_server = grpc.server(
            concurrent.futures.ThreadPoolExecutor(_THREADS),
            # Otherwise a second server shares the port without complaint.
            options=(*MESSAGE_OPTIONS, ("grpc.so_reuseport", 0)),
        )
        self._health = health.HealthServicer()
        host = f"[{host.strip('[]')}]" if ":" in host else host
        try:
            port = self.grpc_server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise Error(
                f"Cannot listen on {host}:{port}: it is in use, or not this machine's. Change"
                " --port or --host."
            ) from None
        self.address = f"{socket.gethostname() if host in _EVERYWHERE else host}:{port}"

    def start(self) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc_server)
        names = (self._service, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.grpc_server)
        self.set_serving(True)
        self.grpc_server.start()

    def set_serving(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            self._health.set(name, states.SERVING if serving else states.NOT_SERVING)

    def stop(self) -> None:
        """Let running calls finish, and take no new ones."""
        self._health.enter_graceful_shutdown()
        self.grpc_server.stop(_GRACE_SECONDS).wait()
