"""The V2 host of another release of vLLM, which needs a process of its own, as one of a benchmark's contenders.

The child runs and times a whole turn by itself, while the parent waits. So the pipe between them is in no figure.
"""

import gc
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from tests.benchmarks.peer.outputs import scheduler_outputs, stream_config
from tests.benchmarks.timing import Contender

ROOT = Path(__file__).parents[3]


class ChildHost:
    def __init__(self, connection):
        self._connection = connection
        self.release = self._answer()

    def contender(self, path, split):
        """With a fresh state. Its times are `replaced` if `split` is set, and else `total`."""
        return ChildContender(self, (path, split), self.ask("prepare", (path, split)))

    def ask(self, *question):
        self._connection.send(question)
        return self._answer()

    def _answer(self):
        try:
            return self._connection.recv()
        except EOFError:
            raise RuntimeError("The other vLLM's process ended. Its own error is printed above.") from None


class ChildContender:
    def __init__(self, host, key, num_steps):
        self._host, self._key, self.num_steps = host, key, num_steps

    def take_turn(self, start, stop, idle_s):
        return self._host.ask("take_turn", self._key, start, stop, idle_s)


@contextmanager
def child_host(python):
    """`python` is the interpreter of the environment that has the other vLLM."""
    ours, theirs = Pipe()
    # Not resolved: an environment's python is a link to the system's.
    command = [Path(python).absolute(), "-m", "tests.benchmarks.peer.child", str(theirs.fileno())]
    with theirs:
        process = subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()])
    with process, ours:  # The child ends when the pipe closes.
        yield ChildHost(ours)


class _Server:
    def __init__(self):
        self._hosts, self._contenders = {}, {}

    def prepare(self, key):
        from tests.benchmarks.peer.runners import V2Host

        path, split = key
        if key not in self._hosts:
            self._hosts[key] = V2Host(stream_config(path), split)
        host = self._hosts[key]
        host.reset()
        gc.unfreeze()
        self._contenders[key] = Contender(lambda output: host.step(output)[split], scheduler_outputs(path, v2=True))
        gc.collect()
        gc.freeze()  # As `take_turns` does in the parent.
        return self._contenders[key].num_steps

    def take_turn(self, key, start, stop, idle_s):
        return self._contenders[key].take_turn(start, stop, idle_s)


def _serve(connection):
    server = _Server()
    connection.send(metadata.version("vllm"))
    while True:
        try:
            name, *arguments = connection.recv()
        except EOFError:
            return
        connection.send(getattr(server, name)(*arguments))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
