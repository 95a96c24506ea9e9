"""What both ends of a connection must agree on."""

MAX_MESSAGE_BYTES = 64 * 2**20
BUSY = "tfrl-busy"  # A trailer with UNAVAILABLE: the server is working, and will get to the call.

# A host that vanishes closes no connection, so only pings notice. A server must allow their rate.
_PING_MS = 10_000
MESSAGE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
CLIENT_PINGS = (
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", _PING_MS),
    ("grpc.http2.ping_timeout_ms", _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
)
SERVER_PINGS = (
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
)
