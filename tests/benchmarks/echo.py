"""The peer: a gRPC stream that returns its bytes untouched, from another process, over a Unix socket."""

import queue
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

ANY_SIZE = [("grpc.max_receive_message_length", -1)]


@contextmanager
def echo_stream():
    """Yields a function that makes one round trip."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix://{folder}/echo.sock"
        # The server lives until its standard input closes.
        with subprocess.Popen([sys.executable, __file__, address], stdin=subprocess.PIPE):
            outbox = queue.SimpleQueue()
            with grpc.insecure_channel(address, ANY_SIZE) as channel:
                replies = channel.stream_stream("/bare/Echo")(iter(outbox.get, None), wait_for_ready=True)

                def round_trip(data):
                    outbox.put(data)
                    return next(replies)

                yield round_trip
                outbox.put(None)


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(1), options=ANY_SIZE)
    handlers = {"Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", handlers)])
    server.add_insecure_port(sys.argv[1])
    server.start()
    sys.stdin.read()
    server.stop(0)
