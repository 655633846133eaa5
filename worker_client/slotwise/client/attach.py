"""Opening an attachment on the best transport that works."""

import logging
import time
from contextlib import suppress
from functools import partial

from slotwise.client.call import Endpoint
from slotwise.client.shared_memory import SharedMemory
from slotwise.client.stream import Stream
from slotwise.planner.config import Config
from slotwise.planner.errors import UnavailableError
from slotwise.wire.shared_memory import IS_SUPPORTED, socket_path

logger = logging.getLogger(__name__)

_FREEING_S = 1.0


def open_stream(
    endpoint: Endpoint, config: Config, transport: str, opening_s: float, wait_for_ready: bool, alone_since: int | None
) -> Stream | SharedMemory:
    target, path = endpoint.target, socket_path(endpoint.target)
    open_grpc = partial(Stream, endpoint, config, opening_s, wait_for_ready, alone_since=alone_since)
    stream = open_grpc(wants_shared_memory=bool(path) and IS_SUPPORTED and transport != "grpc")
    cause: object = "it offers none"
    if path and stream.offer:
        try:
            return SharedMemory(target, path, stream, stream.offer, opening_s)
        except (TimeoutError, ConnectionError) as error:  # The sidecar was lost, which is no reason for gRPC.
            raise UnavailableError(f"sidecar at {target}: {error}") from None
        except (OSError, ValueError) as error:
            cause = f"{error}; mount the socket's whole folder"
    if transport == "shm":
        stream.close()
        raise UnavailableError(f"sidecar at {target}: no shared memory: {cause}")
    if stream.offer:
        logger.warning("using gRPC, since there is no shared memory: %s", cause)
        with suppress(UnavailableError):
            return open_grpc()
        time.sleep(_FREEING_S)  # A full sidecar may not yet have freed the first stream's place.
        return open_grpc()
    return stream
