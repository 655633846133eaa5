"""Tuned capture sizes in vLLM's own argument parser, config and dispatcher. No engine starts."""

import json
import logging
import shlex
from importlib.util import find_spec

import pytest

from slotwise.analysis.tuning.inputs import read_inputs
from slotwise.analysis.tuning.playback import play
from tests.benchmarks.peer.host import HAS_TWO_GRAPH_LISTS, HAS_V1_RUNNER, set_up, vllm_config
from tests.tuning.loads import CUDA, DECODE, PREFILL, trace, tuned, write_json, write_recording

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")


def parsed_by_vllm(arguments):
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import get_kwargs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    parser.add_argument("--compilation-config", **get_kwargs(VllmConfig)["compilation_config"])
    return parser.parse_args(arguments).compilation_config


@pytest.mark.skipif(not HAS_V1_RUNNER, reason="needs vLLM 0.33 or older")
def test_vllm_takes_one_list_and_pads_as_the_report_says(tmp_path):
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


needs_two_lists = pytest.mark.skipif(not HAS_TWO_GRAPH_LISTS, reason="needs vLLM 0.34 or later")


@pytest.fixture
def warnings(caplog):
    """Collects what vLLM's config logs. Its logger does not propagate, and says most things only once."""
    set_up()
    from vllm import logger

    logger._print_warning_once.cache_clear()
    log = logging.getLogger("vllm.config")
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.WARNING, log.name):
        yield caplog
    log.removeHandler(caplog.handler)


def started_with(settings, keys):
    """vLLM's config, from a `--compilation-config` that has gone through its parser."""
    parsed = parsed_by_vllm(["--compilation-config", json.dumps(keys)])
    others = {"prefix_caching": True, "async_scheduling": False}
    return vllm_config(settings | others, compilation={key: getattr(parsed, key) for key in keys})


def padding_and_eager_steps(engine, load):
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    query_len = engine.uniform_decode_query_len
    query_lens = engine.get_decode_cudagraph_query_lens(query_len)
    graphs = CudaGraphManager(engine, "cpu", engine.compilation_config.cudagraph_mode, query_lens)
    graphs._graphs_captured = True  # Capturing needs a GPU, and choosing a graph does not.
    padding = eager = 0
    for kind, uniform_len in ("uniform", query_len), ("general", None):
        for cell in load.cells(kind):
            batch = graphs.dispatch(cell.query // (uniform_len or cell.query), cell.query, uniform_len, 0)
            padding += cell.passes * (batch.num_tokens - cell.query)
            eager += cell.passes * (batch.cg_mode == CUDAGraphMode.NONE)
    return padding, eager


@needs_two_lists
@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE"])
@pytest.mark.parametrize(("drafts", "decode_tokens"), [(0, None), (2, None), (2, 11)])
def test_vllm_takes_two_lists_and_pads_as_the_report_says(tmp_path, warnings, mode, drafts, decode_tokens):
    budget = {"max_decode_cudagraph_capture_tokens": decode_tokens}
    settings = CUDA | {"profile": "cuda-v2", "graph_mode": mode, "num_spec_tokens": drafts}
    path, out = write_recording(tmp_path / "steps", settings, trace(600)), tmp_path / "sizes.json"
    own = write_json(tmp_path / "config", budget)
    limits = "--max-capture-size", 200, "--budget", 12
    # Forced, since 11 tokens leave room for three decode graphs, which the default has already.
    report = tuned(path, "--out", out, "--force", "--config", own, "--vllm", "0.36", *limits)
    flag, line = shlex.split(report["apply"])
    assert (flag, json.loads(line)) == ("--compilation-config", json.loads(out.read_text()))

    unseen = play(read_inputs([str(path)], {}), {}).unseen
    for scored, keys in (report["before"], {}), (report["after"], json.loads(line)):
        engine = started_with(report["config"], keys | budget | {"cudagraph_mode": mode})
        resolved = {name: getattr(engine.compilation_config, name) for name in (PREFILL, DECODE)}
        assert resolved == (keys or {name: report["config"][name] for name in resolved})
        assert padding_and_eager_steps(engine, unseen) == (scored["padding_tokens"]["graph"], scored["without_graph"])
    assert not [message for message in warnings.messages if "capture" in message]


@needs_two_lists
def test_vllm_refuses_what_the_report_says_would_clash_and_deprecates_the_old_key(tmp_path, warnings):
    path = write_recording(tmp_path / "steps", CUDA, trace())
    report = tuned(path, "--out", tmp_path / "out", "--vllm", "0.36")
    keys = {"cudagraph_mode": "FULL_AND_PIECEWISE", PREFILL: report[PREFILL], DECODE: report[DECODE]}
    caps = {"max_prefill_cudagraph_capture_tokens": 32, "max_decode_cudagraph_capture_requests": 16}
    assert all(f"{name} below {cap}" in report["clashes"] for name, cap in caps.items())

    started_with(report["config"], keys | caps)
    clashes = {"cudagraph_capture_sizes": [1, 2], "max_cudagraph_capture_size": 32}
    for name, value in (clashes | {name: cap - 1 for name, cap in caps.items()}).items():
        assert name in report["clashes"]
        with pytest.raises(ValueError, match=name):
            started_with(report["config"], keys | {name: value})
    started_with(report["config"], {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [1, 2]})
    assert "max_cudagraph_capture_size are deprecated" in warnings.text
