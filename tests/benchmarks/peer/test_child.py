"""A peer in a process of its own takes turns with the contenders in this one."""

import shutil
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest

from tests.benchmarks.peer.child import child_host
from tests.benchmarks.peer.outputs import stream_records
from tests.benchmarks.peer.test_peer import STREAM
from tests.benchmarks.timing import take_turns


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")
def test_a_child_times_every_step_of_every_round():
    with child_host(sys.executable) as child:
        times = take_turns(lambda stack: {"child": child.contender(STREAM, split=False), "own": (float, [1, 2])}, 2)
    assert child.release == metadata.version("vllm")
    assert (len(times["child"]), times["own"]) == (2 * len(stream_records(STREAM)), [1e6, 2e6] * 2)
    assert min(times["child"]) > 0


def test_a_child_that_ends_is_an_error_and_not_a_wait():
    with pytest.raises(RuntimeError, match="process ended"), child_host(shutil.which("false")):
        pass
