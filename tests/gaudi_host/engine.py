"""vllm-gaudi's unedited model runner, built by vLLM's own engine in this process."""

import json
import os
import sys
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

from tests.benchmarks.peer.host import ENVIRONMENT, MODEL
from tests.scheduler_outputs import scheduler_output

# Its plugin for models is left out, since that needs torchvision.
PLUGINS = {
    "vllm.platform_plugins": {"hpu": "register"},
    "vllm.general_plugins": {"01.hpu_custom_utils": "register_utils", "02.hpu_custom_ops": "register_ops"},
}


def why_unavailable():
    """What this environment lacks, or None."""
    if not find_spec("vllm_gaudi"):
        return "vllm_gaudi cannot be imported: install v0.26.0, or put that package alone on PYTHONPATH"
    if not find_spec("vllm"):
        return "vllm-gaudi needs the vLLM that it was made for, such as 0.26, and this environment has none"
    return None


def gaudi_runner(folder, config, model=None, **options):
    """A runner with the limits of a Slotwise config, for a tiny model without weights."""
    (Path(folder) / "config.json").write_text(json.dumps(MODEL | (model or {})))
    limits = {name: getattr(config, name) for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens")}
    limits |= {"block_size": config.kv_groups[0].block_size, "num_gpu_blocks_override": config.num_blocks}
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "async_scheduling": False} | limits | options
    return worker_of(gaudi_engine(folder, str(folder), **options)).model_runner


def as_worker(runner):
    return SimpleNamespace(model_runner=runner, vllm_config=runner.vllm_config, rank=0)


def worker_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def prepare_host(folder):
    """Call it once in a process. `folder` takes its temporary files."""
    folder = Path(folder)
    os.environ.update(
        {name: value for name, value in ENVIRONMENT.items() if "OFFLINE" not in name},
        VLLM_LOGGING_LEVEL="WARNING",
        VLLM_CACHE_ROOT=str(folder / "cache"),
        VLLM_PLUGINS=",".join([*(name for group in PLUGINS.values() for name in group), "slotwise_drive"]),
        VLLM_USE_FAKE_HPU="1",
        VLLM_USE_V2_MODEL_RUNNER="0",  # As on a Gaudi host, which has no Triton. The runner misreads the other format.
        VLLM_SKIP_WARMUP="true",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
    )
    _declare_plugins(folder)
    _prepare_torch()
    from vllm.model_executor.layers.fused_moe import layer
    from vllm.plugins import load_general_plugins

    # vllm-gaudi after v0.26.0 imports this name, which vLLM 0.26 lacks. No model here has experts.
    vars(layer).setdefault("FusedMoEFactory", getattr(layer, "FusedMoE", None))
    load_general_plugins()


def gaudi_engine(folder, model, **options):
    prepare_host(folder)
    from vllm import LLM, ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # Given only a name, vLLM inspects the class in a child process, which would lack the stand-in.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    return LLM(model, enforce_eager=True, **options)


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


def real_outputs(steps):
    """vLLM's own classes. The runner changes their lists, so each call makes new ones."""
    from vllm import SamplingParams
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

    outputs = []
    for made_up in map(scheduler_output, deepcopy(steps)):
        output = SchedulerOutput.make_empty()
        vars(output.scheduled_cached_reqs).update(vars(made_up.scheduled_cached_reqs))
        for name in ("num_scheduled_tokens", "scheduled_spec_decode_tokens", "finished_req_ids"):
            setattr(output, name, getattr(made_up, name))
        output.total_num_scheduled_tokens = sum(made_up.num_scheduled_tokens.values())
        output.scheduled_new_reqs = [
            NewRequestData(
                req_id=new.req_id,
                prompt_token_ids=list(new.prompt_token_ids),
                block_ids=new.block_ids,
                num_computed_tokens=new.num_computed_tokens,
                sampling_params=SamplingParams(temperature=0),
                mm_features=[],
                pooling_params=None,
                lora_request=None,
            )
            for new in made_up.scheduled_new_reqs
        ]
        outputs.append(output)
    return outputs


def forget_requests(runner):
    (output,) = real_outputs([{"requests": [], "finished": [*runner.requests]}])
    runner.execute_model(output)
    runner.input_batch.prev_sampled_token_ids = runner.input_batch.prev_req_id_to_index = None
    if defragmenter := getattr(runner, "defragmenter", None):
        runner.defragmenter = type(defragmenter)(runner.kv_caches, runner.block_size)
