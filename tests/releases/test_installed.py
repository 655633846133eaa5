"""The adapter on the installed vLLM's own objects."""

from importlib.util import find_spec
from inspect import signature

import pytest

from slotwise.vllm.adapter.config import kv_groups
from slotwise.vllm.adapter.outputs import listed_columns
from slotwise.vllm.adapter.releases import explain

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")


def test_a_prompt_of_five_embeddings_reads_five_when_four_are_computed():
    import torch
    from vllm import SamplingParams
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.request import Request

    request = Request("a", None, SamplingParams(), None, prompt_embeds=torch.zeros(5, 8))
    request.num_computed_tokens = 4
    cut = {"strip_computed_prompt_embeds": True}
    cut = cut if cut.keys() <= signature(NewRequestData.from_request).parameters.keys() else {}
    output = SchedulerOutput.make_empty()
    output.scheduled_new_reqs = [NewRequestData.from_request(request, ([1, 2],), [*request.all_token_ids], **cut)]
    output.num_scheduled_tokens = {"a": 1}
    assert len(output.scheduled_new_reqs[0].prompt_embeds) == (1 if cut else 5)
    assert listed_columns(output) == (["a"], [0], [4], [([1, 2],)], {0: 5})


def test_each_kind_of_kv_group_is_read():
    import torch
    from vllm.v1 import kv_cache_interface as cache
    from vllm.v1.core import single_type_kv_cache_manager as managers

    attention = {"block_size": 16, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}

    def group(kind, shape=attention, **params):
        if not hasattr(cache, "KVCacheGroup"):
            return cache.KVCacheGroupSpec(["layer"], getattr(cache, f"{kind}Spec")(**shape, **params))
        spec = (cache.MambaSpec if kind == "Mamba" else cache.AttentionSpec)(**shape)
        layer = getattr(managers, f"{kind}Manager").layer_config(spec, **params)
        return cache.KVCacheGroup.from_layers({"layer": layer})

    groups = [
        group("FullAttention"),
        group("SlidingWindow", sliding_window=32),
        group("ChunkedLocalAttention", attention_chunk_size=64),
        group("Mamba", {"block_size": 16, "shapes": ((2,),), "dtypes": (torch.float32,)}, num_speculative_blocks=2),
        group("RSWA", rswa_window=32),
        group("CrossAttention"),
    ]
    found = kv_groups(cache.KVCacheConfig(num_blocks=8, kv_cache_tensors=[], kv_cache_groups=groups))
    assert [each and {key: each[key] for key in each.keys() - {"sharded"}} for each in found] == [
        {"block_size": 16},
        {"block_size": 16, "sliding_window": 32},
        {"block_size": 16, "attention_chunk_size": 64},
        {"block_size": 16, "recurrent": True, "num_speculative_blocks": 2},
        None,
        None,
    ]


def test_the_installed_release_is_named():
    import vllm

    assert explain(KeyError("new")).endswith(f"cannot read vLLM {vllm.__version__}: KeyError: 'new'")
