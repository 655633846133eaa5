"""How steps, plans and errors travel between a worker and the sidecar."""

PROTOCOL_VERSION = 1
RECORDING_VERSION = 2
# `slotwise tune` begins a bucket file with this, and the plugin then turns that variable off.
TUNED_HEADER, SLICING = "# slotwise tune: ", "VLLM_HPU_FSDPA_SLICE_ENABLED"
MAX_MESSAGE_BYTES = 2**28
MAX_PLAIN_BYTES = 2**24  # A config or a stateless call. Parsed, they take many times their size.
MAX_OBSERVED_STEPS = 2**12  # In one message.
MESSAGE_SIZE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
