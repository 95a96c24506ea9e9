"""`tfrl serve` as a real process, and a client for each of its protocols."""

import contextlib
import http.client
import json
import re
import ssl
from typing import NamedTuple

import grpc
from google.protobuf import json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support import Process
from tfrl.protos.serving.v1 import serving_pb2 as pb

PATHS = {"Summarize": "/v1/summarize", "NextTokens": "/v1/next_tokens", "Ask": "/v1/ask"}
PROTOCOLS = ("grpc", "http")


class Refused(Exception):
    """Its arguments are the status's name and the message."""


class Served(NamedTuple):
    process: Process
    port: int
    http_port: int
    ca: object = None  # The path of the certificate to trust, if the server has TLS.
    token: str = ""

    def channel(self):
        if not self.ca:
            return grpc.insecure_channel(f"127.0.0.1:{self.port}")
        credentials = grpc.ssl_channel_credentials(self.ca.read_bytes())
        return grpc.secure_channel(f"127.0.0.1:{self.port}", credentials)

    def http(self, path, body=None, **headers):
        """Returns the status and the body's text."""
        connection = http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=120)
        if self.ca:
            context = ssl.create_default_context(cafile=self.ca)
            connection = http.client.HTTPSConnection("127.0.0.1", self.http_port, context=context)
        headers |= {"Authorization": f"Bearer {self.token}"} if self.token else {}
        with contextlib.closing(connection):
            connection.request("GET" if body is None else "POST", path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def grpc(self, method, data):
        metadata = [("authorization", f"Bearer {self.token}")] if self.token else []
        with self.channel() as channel:
            try:
                call = channel.unary_unary(f"/tfrl.serving.v1.Model/{method}")
                return call(data, timeout=120, metadata=metadata)
            except grpc.RpcError as error:
                raise Refused(error.code().name, error.details()) from None

    def call(self, protocol, method, **fields):
        """Returns the reply as JSON would hold it, or raises `Refused`."""
        if protocol == "http":
            status, text = self.http(PATHS[method], json.dumps(fields).encode())
            if status != 200:
                raise Refused(*json.loads(text).values())
            return json.loads(text)
        data = self.grpc(method, getattr(pb, f"{method}Request")(**fields).SerializeToString())
        return json_format.MessageToDict(
            getattr(pb, f"{method}Response").FromString(data),
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
        )

    def health(self):
        """Returns whether each protocol's health check says that the server is ready."""
        with self.channel() as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        return reply.status == reply.SERVING, self.http("/healthz")[0] == 200

    def metric(self, name):
        found = re.search(rf"(?m)^{re.escape(name)} (\S+)$", self.http("/metrics")[1])
        return float(found[1]) if found else 0


@contextlib.contextmanager
def serve(folder, waits=True, **flags):
    with Process(folder, "serve", port=0, http_port=0, **flags) as process:
        pattern = r"Listening on \S+:(\d+) for gRPC, and on \S+:(\d+)\."
        ports = process.until(lambda: re.search(pattern, process.log())).groups()
        process.until(lambda: not waits or "Ready for" in process.log())
        yield Served(process, *map(int, ports))
