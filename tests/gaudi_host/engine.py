"""vllm-gaudi's unedited model runner, built by vLLM's own engine in this process, for a tiny model without weights."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.benchmarks.peer.host import ENVIRONMENT, MODEL, vllm_release

RELEASE = (0, 26)
# Its plugin for models is left out, since that needs torchvision.
PLUGINS = {
    "vllm.platform_plugins": {"hpu": "register"},
    "vllm.general_plugins": {"01.hpu_custom_utils": "register_utils", "02.hpu_custom_ops": "register_ops"},
}


def why_unavailable():
    """What this environment lacks, or None."""
    if not find_spec("vllm_gaudi"):
        return "vllm_gaudi cannot be imported: install v0.26.0, or put that package alone on PYTHONPATH"
    if vllm_release() != RELEASE:
        return "vllm-gaudi v0.26.0 needs vLLM 0.26, which this environment does not have"
    return None


def gaudi_runner(folder, config):
    """A runner with the limits of a Slotwise config. Call it once in a process. `folder` takes its temporary files."""
    folder = Path(folder)
    (folder / "config.json").write_text(json.dumps(MODEL))
    os.environ.update(
        ENVIRONMENT,
        VLLM_CACHE_ROOT=str(folder / "cache"),
        VLLM_PLUGINS=",".join(name for group in PLUGINS.values() for name in group),
        VLLM_USE_FAKE_HPU="1",
        VLLM_SKIP_WARMUP="true",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
    )
    _declare_plugins(folder)
    _prepare_torch()
    from vllm import LLM, ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # Given only a name, vLLM inspects the class in a child process, which would lack the stand-in.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    llm = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        enforce_eager=True,
        async_scheduling=False,
        block_size=config.kv_groups[0].block_size,
        num_gpu_blocks_override=config.num_blocks,
        max_model_len=config.max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
    )
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker.model_runner


def _declare_plugins(folder):
    """vLLM finds plugins by their entry points, and a checkout that is not installed has none."""
    info = folder / "gaudi_host-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: gaudi_host\nVersion: 0\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, plugins in PLUGINS.items():
            print(f"[{group}]", *(f"{name} = vllm_gaudi:{call}" for name, call in plugins.items()), sep="\n", file=file)
    sys.path.append(str(folder))


def _prepare_torch():
    import torch
    from torch import distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from tests.gaudi_host import device

    torch.set_num_threads(1)
    device.install()
    # The runner imports this model's patches whatever it runs, and they need torchvision.
    device.add_module(
        "vllm_gaudi.models.llama4",
        apply_hpu_llama4_post_load_patches=device.do_nothing,
        is_hpu_llama4_model=lambda *_: False,
    )
    # One rank needs neither Gaudi's collective library nor a socket.
    join = distributed.init_process_group
    distributed.init_process_group = lambda *_, **__: join("fake", store=FakeStore(), rank=0, world_size=1)
    distributed.new_group = lambda *_, **__: distributed.group.WORLD
