"""How vLLM's own GPU runners would pad the steps that an engine here has recorded."""

from tests.benchmarks.peer.host import vllm_config
from tests.engine.server import ENGINE_FLAGS

_SETTINGS = {
    "max_model_len": ENGINE_FLAGS["--max-model-len"],
    "max_num_seqs": ENGINE_FLAGS["--max-num-seqs"],
    "max_num_batched_tokens": ENGINE_FLAGS["--max-num-batched-tokens"],
    "kv_groups": [{"block_size": ENGINE_FLAGS["--block-size"]}],
    "prefix_caching": True,
    "async_scheduling": False,
}


def vllms_padding(recording, v2, compilation):
    """In tokens, for an engine that was given `compilation` as its `--compilation-config`."""
    config = vllm_config(_SETTINGS, v2, compilation)
    padded = (_v2_rule if v2 else _v1_rule)(config)
    steps = [fields["requests"] for _, fields, _ in recording.steps() if fields["requests"]]
    return sum(padded(requests) - sum(scheduled_counts(requests)) for requests in steps)


def scheduled_counts(requests):
    return [request["num_scheduled_tokens"] for request in requests]


def _v1_rule(config):
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

    dispatcher = CudagraphDispatcher(config)
    dispatcher.initialize_cudagraph_keys(config.compilation_config.cudagraph_mode)

    def padded(requests):
        counts = scheduled_counts(requests)
        return dispatcher.dispatch(sum(counts), uniform_decode=max(counts) == 1)[1].num_tokens

    return padded


def _v2_rule(config):
    from tests.benchmarks.peer.runners import graph_manager  # It needs torch, which `make test` may lack.

    manager = graph_manager(config)

    def padded(requests):
        counts = scheduled_counts(requests)
        # To this runner, a prompt of one token is no decode.
        is_decode = max(counts) == 1 and all(request["num_computed_tokens"] for request in requests)
        return manager.dispatch(len(counts), sum(counts), 1 if is_decode else None, num_active_loras=0).num_tokens

    return padded
