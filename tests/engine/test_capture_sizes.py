"""Tuned capture sizes in vLLM's own argument parser, config and dispatcher. No engine starts."""

import json
import shlex
from importlib.util import find_spec

import pytest

from slotwise.analysis.tuning.inputs import read_inputs
from slotwise.analysis.tuning.playback import play
from tests.tuning.loads import CUDA, trace, tuned, write_recording

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")


def parsed_by_vllm(arguments):
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import get_kwargs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    parser.add_argument("--compilation-config", **get_kwargs(VllmConfig)["compilation_config"])
    return parser.parse_args(arguments).compilation_config


def test_vllm_takes_the_sizes_and_pads_as_the_report_says(tmp_path):
    from tests.benchmarks.peer.host import set_up, vllm_config

    path, out = write_recording(tmp_path / "steps", CUDA, trace()), tmp_path / "sizes.json"
    report = tuned(path, "--out", out, "--max-capture-size", 200, "--budget", 16)
    set_up()
    from vllm.config import CUDAGraphMode
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

    sizes = parsed_by_vllm(shlex.split(report["apply"])).cudagraph_capture_sizes
    assert parsed_by_vllm(["--compilation-config", out.read_text()]).cudagraph_capture_sizes == sizes
    others = {"capture_sizes": sizes, "prefix_caching": True, "async_scheduling": False}
    engine = vllm_config(report["config"] | others, v2=False)
    assert engine.compilation_config.cudagraph_capture_sizes == json.loads(out.read_text())["cudagraph_capture_sizes"]

    dispatcher, unseen = CudagraphDispatcher(engine), play(read_inputs([str(path)], {}), {}).unseen
    dispatcher.initialize_cudagraph_keys(CUDAGraphMode.FULL_AND_PIECEWISE)
    padding = eager = 0
    for kind, graph in ("uniform", CUDAGraphMode.FULL), ("general", CUDAGraphMode.PIECEWISE):
        for cell in unseen.cells(kind):
            mode, batch = dispatcher.dispatch(cell.query, uniform_decode=kind == "uniform")
            assert mode == (graph if cell.query <= sizes[-1] else CUDAGraphMode.NONE)
            padding += cell.passes * (batch.num_tokens - cell.query)
            eager += cell.passes * (mode == CUDAGraphMode.NONE)
    assert (padding, eager) == (report["after"]["padding_tokens"]["graph"], report["after"]["without_graph"])
    assert 0 < eager < report["before"]["without_graph"]
