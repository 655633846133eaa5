"""How steps, plans and errors travel between a worker and the sidecar."""

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 2**28
MESSAGE_SIZE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
