"""The methods of vllm-gaudi's runner between which a step's order and inputs can be replaced."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from slotwise.vllm.adapter.arrays import GAUDI_MODULE
from slotwise.vllm.adapter.config import Settings

# What each method takes, and what each record holds. A release with any other has a need that we would not meet.
METHODS = {
    "execute_model": "scheduler_output warmup_mode",
    "sample_tokens": "grammar_output",
    "_ensure_decodes_first": "scheduler_output",
    "_get_prompts_and_decodes": "scheduler_output",
    "_prepare_inputs": "scheduler_output num_prefills num_decodes warmup",
}
_RECURRENT = "load_indices_tensor store_indices_tensor query_start_loc"
_PREFILL_METADATA = f"""attn_bias block_list context_lens_tensor seq_lens_tensor slot_mapping block_size
    window_block_list prep_initial_states has_initial_states_p last_chunk_indices_p padding_mask_flat
    blocks_caching_range mamba_chunks_to_block_mapping seqlens_offsets_for_blocks {_RECURRENT}"""
_DECODE_METADATA = f"""block_list block_usage block_groups input_positions slot_mapping block_size seq_lens_tensor
    window_block_list window_block_usage window_block_groups chunked_block_list chunked_block_usage
    chunked_block_groups {_RECURRENT}"""
_PREFILLS = "request_ids prompt_lens token_ids position_ids attn_metadata logits_indices logits_requests"
_DECODES = "num_decodes token_ids position_ids attn_metadata logits_indices spec_decode_metadata"


def is_gaudi(runner: Any) -> bool:
    return hasattr(runner, "bucketing_manager")


def is_gaudi_host() -> bool:
    return "vllm_gaudi.platform" in sys.modules


def require_known_seam(hpu_runner: Any) -> None:
    hpu_module = sys.modules[GAUDI_MODULE]
    hpu_metadata = hpu_module.HPUAttentionMetadataV1
    expected = [(getattr(hpu_runner, name), names) for name, names in METHODS.items()]
    expected += [
        (hpu_module.ensure_multi_token_decodes_last, "b scheduled_tokens"),
        (hpu_module.PromptDecodeInfo, "prompt_req_ids decode_req_ids prompt_scheduled_tokens"),
        (hpu_module.PrefillInputData, _PREFILLS),
        (hpu_module.DecodeInputData, _DECODES),
        (hpu_metadata.make_prefill_metadata, _PREFILL_METADATA),
        (hpu_metadata.make_decode_metadata, _DECODE_METADATA),
    ]
    for function, names in expected:
        if changed := set(inspect.signature(function).parameters) ^ set(names.split()):
            raise AttributeError(f"its {function.__name__} differs in {', '.join(sorted(changed))}")


def uncovered_features(hpu_runner: Any) -> Iterator[str]:
    """What makes every step of this engine need more than a plan has."""
    vllm_config, kv_cache_config = hpu_runner.vllm_config, hpu_runner.kv_cache_config
    speculation = vllm_config.speculative_config
    features = {
        "pooling": hpu_runner.is_pooling_model,
        "recurrent layers": hpu_runner.num_mamba_like_layers,
        "several KV groups": len(kv_cache_config.kv_cache_groups) > 1,
        "kernel blocks that differ from the cache's": hpu_runner.attn_block_size != hpu_runner.block_size,
        "a scratch block inside the cache": kv_cache_config.num_blocks != hpu_runner._PAD_BLOCK_ID,
        "M-RoPE": hpu_runner.uses_mrope,
        "LoRA adapters": vllm_config.lora_config,
        "a KV connector": vllm_config.kv_transfer_config,
        "data parallelism": vllm_config.parallel_config.data_parallel_size > 1,
        "a drafter other than ngram": speculation and speculation.method != "ngram",
        "drafts under async scheduling": speculation and hpu_runner.use_async_scheduling,
        "the runner's own profiler": hpu_runner.profiler.enabled,
    }
    return (feature for feature, is_used in features.items() if is_used)


def attention_dimensions(hpu_runner: Any) -> Settings:
    """On one rank."""
    model, parallel = hpu_runner.model_config, hpu_runner.vllm_config.parallel_config
    return {
        "num_kv_heads": model.get_num_kv_heads(parallel),
        "num_heads": model.get_num_attention_heads(parallel),
        "head_size": model.get_head_size(),
        "dtype_bytes": model.dtype.itemsize,
        "fused_attention": bool(hpu_runner.prefill_use_fusedsdpa),
    }


def wrap_seam(hpu_runner: Any, wrappers: dict[str, Callable[..., Any]], is_ordered: Callable[[], bool]) -> Any:
    """Each wrapper gets the runner's own method, and then its arguments. Returns what undoes the wrapping."""
    hpu_module: Any = sys.modules[GAUDI_MODULE]
    hpu_batch = hpu_runner.input_batch
    own_sort, attributes = hpu_module.ensure_multi_token_decodes_last, vars(hpu_runner)
    replaced = {name: attributes[name] for name in METHODS if name in attributes}

    def wrapped(wrapper: Callable[..., Any], method: Any) -> Any:
        return lambda *args, **kwargs: wrapper(method, *args, **kwargs)

    def sort(b: Any, scheduled_tokens: Any) -> None:
        if not (b is hpu_batch and is_ordered()):
            own_sort(b, scheduled_tokens)

    def unwrap() -> None:
        hpu_module.ensure_multi_token_decodes_last = own_sort
        for name in METHODS:
            attributes.pop(name, None)
        attributes.update(replaced)

    attributes.update({name: wrapped(wrappers[name], getattr(hpu_runner, name)) for name in METHODS})
    hpu_module.ensure_multi_token_decodes_last = sort
    return unwrap


def warm_shared_prefills(hpu_worker: Any, is_wanted: Callable[[int, int, int], object]) -> None:
    """The runner warms a bucket by running such requests, and never groups those with context. Have it do so.

    `is_wanted` takes a bucket with context and several rows.
    """
    own_warm_up = hpu_worker.compile_or_warm_up_model

    def warm_up() -> Any:
        import torch

        result, hpu_runner = own_warm_up(), hpu_worker.model_runner
        buckets = hpu_runner.bucketing_manager
        if hpu_runner.seen_configs:  # It is empty if warm-up is skipped.
            hpu_runner._can_merge_prefill_contents = lambda *_: True
            for bucket in [bucket for bucket in buckets.prompt_buckets if bucket[0] > 1 and bucket[2]]:
                if is_wanted(*bucket):
                    torch.inference_mode()(hpu_runner._prepare_dummy_scenario)(bucket, None)
            del hpu_runner._can_merge_prefill_contents
        return result

    hpu_worker.compile_or_warm_up_model = warm_up


def warmed_prompts(hpu_runner: Any) -> set[tuple[int, int, int]]:
    """The prompt shapes that the runner has launched."""
    shapes = (shape for phase, *shape in hpu_runner.seen_configs if phase == "prompt")
    return {(rows, query, entries // rows) for rows, query, entries in shapes}
