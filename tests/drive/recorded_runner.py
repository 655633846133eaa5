"""A runner that has the state which vllm-gaudi's had at each step of a vector, and makes no arrays of its own."""

import gzip
import inspect
import json
from dataclasses import field, make_dataclass
from types import SimpleNamespace

import numpy as np
import torch

from slotwise.client import Config
from tests.gaudi_host.seam_cases import CASES, load_of
from tests.scheduler_outputs import scheduler_output
from tests.streams import VECTORS


def load_vector(name):
    with gzip.open(VECTORS.parent / "gaudi" / f"seam_{name}.jsonl.gz", "rt") as file:
        header, *records = map(json.loads, file)
    outputs = [*map(scheduler_output, load_of(name)[1][: len(records)])]
    return RecordedRunner(header, records, CASES[name].options.get("async_scheduling", False)), outputs


def module_of(parameters):
    def maker(name):
        def make(**given):
            inspect.signature(make).bind(**given)
            return SimpleNamespace(**given)

        kind = inspect.Parameter.KEYWORD_ONLY
        make.__name__ = name
        make.__signature__ = inspect.Signature([inspect.Parameter(one, kind, default=None) for one in parameters[name]])
        return make

    def record(name, **default):
        return make_dataclass(name, [(each, object, field(**default)) for each in parameters[name]])

    return SimpleNamespace(
        PrefillInputData=record("PrefillInputData", default_factory=list),
        DecodeInputData=record("DecodeInputData", default=None),
        PromptDecodeInfo=record("PromptDecodeInfo"),
        HPUAttentionMetadataV1=SimpleNamespace(**{name: maker(name) for name in parameters if name.startswith("make")}),
        ensure_multi_token_decodes_last=lambda b, scheduled_tokens: None,
        async_h2d_copy=lambda tensor, device: tensor.clone(),
    )


class Rows:
    def __init__(self, config):
        self.req_ids, self.prev_req_id_to_index, rows = [], None, config.max_num_seqs
        self.num_computed_tokens_cpu = np.zeros(rows, np.int32)
        self.token_ids_cpu = np.zeros((rows, config.max_model_len), np.int32)
        self.table = np.zeros((rows, config.table_widths[0]), np.int32)
        self.block_table = [SimpleNamespace(get_numpy_array=lambda: self.table)]
        self.num_refreshes = 0

    num_reqs = property(lambda self: len(self.req_ids))
    req_id_to_index = property(lambda self: {req_id: row for row, req_id in enumerate(self.req_ids)})

    def swap_states(self, one, other):
        self.req_ids[one], self.req_ids[other] = self.req_ids[other], self.req_ids[one]
        for array in (self.num_computed_tokens_cpu, self.token_ids_cpu, self.table):
            array[[one, other]] = array[[other, one]]

    def refresh_sampling_metadata(self):
        self.num_refreshes += 1


class Defragmenter:
    def __init__(self):
        self.enabled, self.fwd_mapping_table = True, []

    def update_mapping(self, block, place):
        self.fwd_mapping_table[block] = place


class RecordedRunner:
    prefill_use_fusedsdpa = True
    is_pooling_model = uses_mrope = use_merged_prefill = model_has_chunked_attention = False
    num_mamba_like_layers, logits_rounding, device = 0, 1, "cpu"

    def __init__(self, header, records, is_async):
        self.config = config = Config(**header["config"])
        self.records, self._states, self.module = records, iter(records), module_of(header["parameters"])
        self.input_batch, self.requests, self.own_steps = Rows(config), {}, []
        self.use_async_scheduling, self.use_contiguous_pa = is_async, config.contiguous_pa
        self.block_size = self.attn_block_size = config.kv_groups[0].block_size
        self._PAD_BLOCK_ID, self.defragmenter = config.num_blocks, Defragmenter() if config.contiguous_pa else None
        self.interleaved_sliding_window = self.sliding_window = header["sliding_window"]
        self.kv_cache_config = SimpleNamespace(kv_cache_groups=[None], num_blocks=config.num_blocks)
        self.model_config, self.profiler = SimpleNamespace(dtype=torch.bfloat16), SimpleNamespace(enabled=False)
        self.vllm_config = SimpleNamespace(
            speculative_config=None,
            lora_config=None,
            kv_transfer_config=None,
            parallel_config=SimpleNamespace(data_parallel_size=1),
        )
        self.bucketing_manager = SimpleNamespace(
            find_decode_bucket=lambda rows, blocks: next(
                each for each in config.decode_buckets if each[0] >= rows and each[2] >= blocks
            )
        )

    def execute_model(self, scheduler_output, warmup_mode=False):
        state, cached, contexts = next(self._states), scheduler_output.scheduled_cached_reqs, {}
        for block, place in enumerate(state["places"]):
            if block == len(self.defragmenter.fwd_mapping_table):
                self.defragmenter.fwd_mapping_table.append(block)
            if self.defragmenter.fwd_mapping_table[block] != place:
                self.defragmenter.update_mapping(block, place)
        for req_id in scheduler_output.finished_req_ids:
            self.requests.pop(req_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            lists = {"block_ids": [[*new.block_ids[0]]], "output_token_ids": [], "mm_features": []}
            self.requests[new.req_id] = SimpleNamespace(prompt_token_ids=new.prompt_token_ids, **lists)
            contexts[new.req_id] = new.num_computed_tokens
        for req_id, blocks, context in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            table, contexts[req_id] = self.requests[req_id].block_ids[0], context
            table[0 if req_id in cached.resumed_req_ids else len(table) :] = blocks[0] if blocks else ()
        self.input_batch.req_ids, self.scheduler_output = [*state["rows"]], scheduler_output
        for row, req_id in enumerate(state["rows"]):
            table = self.requests[req_id].block_ids[0]
            self.input_batch.num_computed_tokens_cpu[row] = contexts[req_id]
            self.input_batch.table[row, : len(table)] = table

    def sample_tokens(self, grammar_output):
        raise NotImplementedError("tests call the methods within this one")

    def _ensure_decodes_first(self, scheduler_output):
        pass

    def _get_prompts_and_decodes(self, scheduler_output):
        """The leading rows of one token are the decodes."""
        req_ids, scheduled = self.input_batch.req_ids, scheduler_output.num_scheduled_tokens
        count = next((row for row, req_id in enumerate(req_ids) if scheduled[req_id] > 1), len(req_ids))
        return self.module.PromptDecodeInfo(req_ids[count:], req_ids[:count], [*map(scheduled.get, req_ids[count:])])

    def _prepare_inputs(self, scheduler_output, num_prefills, num_decodes, warmup=False):
        self.own_steps.append((self.input_batch.req_ids[:num_decodes], self.input_batch.req_ids[num_decodes:]))
        return (self.module.PrefillInputData(), None), (self.module.DecodeInputData(0), None)

    def _get_attention_group_id_for_hybrid(self):
        return 0

    def _get_model_type(self):
        return "llama"

    def get_habana_paged_attn_buffers(self):
        pass
