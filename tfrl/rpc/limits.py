"""Limits that both ends of a connection share."""

MAX_MESSAGE_BYTES = 64 * 2**20
MESSAGE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
