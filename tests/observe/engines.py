"""Stand-ins with the attributes that the plugin reads. tests/benchmarks/peer observes vLLM's real runners."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np

from slotwise.client import Step, connect
from slotwise.stats.tally import Tally
from tests.commands import eventually
from tests.scheduler_outputs import scheduler_output


class FullAttentionSpec(SimpleNamespace):
    pass


class SlidingWindowSpec(SimpleNamespace):
    pass


class ChunkedLocalAttentionSpec(SimpleNamespace):
    pass


class MambaSpec(SimpleNamespace):
    pass


def manager_of(spec, role=None):
    """As in vLLM, a spec without a manager of its own has that of its base."""
    kinds = [kind.__name__.removesuffix("Spec") for kind in type(spec).__mro__]
    return type(f"{role or next(kind for kind in kinds if kind != 'MLAAttention')}Manager", (), {})


if not find_spec("vllm"):
    registry = SimpleNamespace(get_manager_class=manager_of)
    sys.modules["vllm.v1.kv_cache_spec_registry"] = SimpleNamespace(KVCacheSpecRegistry=registry)


def spec_of(group):
    if group.recurrent:
        return MambaSpec(block_size=group.block_size, num_speculative_blocks=group.num_speculative_blocks)
    if group.attention_chunk_size:
        return ChunkedLocalAttentionSpec(block_size=group.block_size, attention_chunk_size=group.attention_chunk_size)
    if group.sliding_window:
        return SlidingWindowSpec(block_size=group.block_size, sliding_window=group.sliding_window)
    return FullAttentionSpec(block_size=group.block_size)


def vllm_config(config, **parallel):
    sizes = (
        "tensor_parallel",
        "pipeline_parallel",
        "prefill_context_parallel",
        "decode_context_parallel",
        "data_parallel",
    )
    drafts = config.num_spec_tokens
    speculation = SimpleNamespace(
        num_speculative_tokens=drafts, method="ngram", uses_dynamic_speculative_decoding=lambda: False
    )
    return SimpleNamespace(
        instance_id="1",
        use_v2_model_runner=False,
        lora_config=None,
        additional_config={},
        kv_transfer_config=None,
        max_concurrent_batches=2,
        cache_config=SimpleNamespace(enable_prefix_caching=True, prefix_match_unit=None),
        diffusion_config=None,
        speculative_config=speculation if drafts else None,
        parallel_config=SimpleNamespace(
            **{f"{each}_size": 1 for each in sizes} | {"data_parallel_index": 0} | parallel
        ),
        scheduler_config=SimpleNamespace(
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            enable_chunked_prefill=True,
        ),
        model_config=SimpleNamespace(
            served_model_name="m",
            max_model_len=config.max_model_len,
            is_multimodal_model=False,
            is_encoder_decoder=False,
            enforce_eager=False,
            use_mla=False,
            get_head_size=lambda: 64,
        ),
        compilation_config=SimpleNamespace(
            cudagraph_mode=SimpleNamespace(name=config.graph_mode), cudagraph_capture_sizes=config.capture_sizes
        ),
    )


class Runner:
    def __init__(self, config):
        groups = [SimpleNamespace(kv_cache_spec=spec_of(group)) for group in config.kv_groups]
        self.kv_cache_config = SimpleNamespace(num_blocks=config.num_blocks, kv_cache_groups=groups)


class V1Runner(Runner):
    def __init__(self, config):
        super().__init__(config)
        self.cudagraph_dispatcher = SimpleNamespace(cudagraph_mode=SimpleNamespace(name=config.graph_mode))
        self.reorder_batch_threshold = config.decode_threshold

    def _determine_batch_execution_and_padding(self, mode, num_tokens):
        return SimpleNamespace(name=mode), SimpleNamespace(num_tokens=num_tokens)

    def _prepare_inputs(self):
        pass

    def _build_attention_metadata(self, **arguments):
        pass


class GaudiRunner(Runner):
    def __init__(self, config):
        super().__init__(config)
        self.bucketing_manager = SimpleNamespace(
            initialized=True,
            use_sliding_window=False,
            prompt_buckets=config.prompt_buckets,
            decode_buckets=config.decode_buckets,
            find_prompt_bucket=lambda *need: None,
            find_decode_bucket=lambda *need: None,
        )
        self.model_config, self.block_size = SimpleNamespace(enforce_eager=False), config.kv_groups[0].block_size
        self.attn_block_size, self.is_pooling_model = self.block_size, False
        self.mamba_chunk_size = config.mamba_chunk_size or 0
        self.seen_configs = {("prompt", rows, query, rows * blocks) for rows, query, blocks in config.prompt_buckets}
        self.seen_configs |= {("decode", *bucket) for bucket in config.decode_buckets}
        self.max_prefill_batch_size = config.max_prefill_batch_size
        self.use_merged_prefill, self.use_contiguous_pa = config.merged_prefill, config.contiguous_pa

    def _form_prefill_batch(self, contents):
        for tokens in contents.token_ids:
            tokens += [-1] * (-len(tokens) % 8)

    def _create_decode_input_data(self, *arguments):
        pass

    def _prepare_inputs(self, *arguments):
        pass

    def _check_config(self, *shape):
        pass

    def run(self, prefills=(), decodes=(), is_dummy=False):
        """Calls in vllm-gaudi's order. A pass is its requests as (id, context, tokens), its need and its shape."""
        for requests, need, _ in prefills:
            ids, contexts, lengths = zip(*requests, strict=True)
            self.bucketing_manager.find_prompt_bucket(99, 99, 99)  # A probe for a merge.
            self.bucketing_manager.find_prompt_bucket(*need)
            self._form_prefill_batch(
                SimpleNamespace(req_ids=ids, context_lens=contexts, token_ids=[[0] * length for length in lengths])
            )
        for requests, listed, shape in decodes:
            _, contexts, lengths = map(np.array, zip(*requests, strict=True))
            self.bucketing_manager.find_decode_bucket(len(requests), sum(contexts // self.attn_block_size + 1), False)
            self.bucketing_manager.find_decode_bucket(shape[0], listed)
            output = None if is_dummy else self.scheduler_output
            self._create_decode_input_data(len(requests), [*lengths.tolist(), 99], contexts, None, output)
        for _, _, (rows, query, blocks) in prefills:
            self._check_config(rows, query, rows * blocks, SimpleNamespace(is_prompt=True), False)
        for *_, shape in decodes:
            self._check_config(*shape, SimpleNamespace(is_prompt=False), False)


def worker(config, kind=V1Runner, rank=0, **parallel):
    return SimpleNamespace(model_runner=kind(config), vllm_config=vllm_config(config, **parallel), rank=rank)


def observe(observer, steps):
    for fields in steps:
        observer.before_step(scheduler_output(fields))


def totals(config, steps, skipped=()):
    """Of the plans that a driving worker would get."""
    tally, planner = Tally(), connect("embedded", config)
    for number, fields in enumerate(steps):
        stats = planner.plan(Step.from_dict(fields)).stats()
        if number not in skipped:
            tally.add(stats)
    return tally


def settled(sidecar, num_steps):
    """The samples, once this many steps are accounted for."""

    def scrape():
        samples = sidecar.scrape()
        seen = sum(value for (name, *_), value in samples.items() if name == "slotwise_observed_steps_total")
        return seen == num_steps and samples

    return eventually(scrape)


def counted(samples, name):
    """A counter's values that are not 0, by its one label."""
    return {key[1]: value for key, value in samples.items() if key[0] == f"slotwise_{name}_total" and value}
