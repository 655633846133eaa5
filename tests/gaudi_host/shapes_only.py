"""vllm-gaudi's own bucketing, warm-up, grouping and defragmenter, without a model. Import it after `prepare_host`."""

import logging
import os
from collections import Counter
from inspect import signature
from itertools import count
from types import SimpleNamespace

import torch
from vllm_gaudi.extension import environment, runtime
from vllm_gaudi.extension.bucketing.common import HPUBucketingManager
from vllm_gaudi.extension.bucketing.exponential import ExponentialBucketingStrategy
from vllm_gaudi.extension.defragmentation import OnlineDefragmenter
from vllm_gaudi.v1.worker.hpu_model_runner import BatchContents, HPUModelRunner, merge_contents

logging.disable(logging.WARNING)


class ShapesOnlyRunner(HPUModelRunner):
    """`warmed` holds the shapes that its warm-up ran."""

    # Up to v0.26.0, the default decode buckets reach every row at full length.
    skips_clamp = "skip_decode_block_clamp" not in signature(ExponentialBucketingStrategy.get_decode_cfgs).parameters

    def __init__(self, config, bucket_file=None):
        """Only the config's limits are taken. The buckets are the engine's default, or the file's."""
        variables = {
            "VLLM_CONTIGUOUS_PA": config.contiguous_pa,
            "VLLM_MERGED_PREFILL": config.merged_prefill,
            "VLLM_BUCKETING_STRATEGY": config.bucketing.strategy,
            "VLLM_BUCKETING_FROM_FILE": bucket_file or "",
            "VLLM_DEFRAG_WITH_GRAPHS": False,
        }
        os.environ.update({name: str(value) for name, value in variables.items()})
        self.model_config = SimpleNamespace(model_type="llama", dtype=torch.float32, enforce_eager=False)
        cache_config = SimpleNamespace(enable_prefix_caching=False)
        environment.set_vllm_config(SimpleNamespace(model_config=self.model_config, cache_config=cache_config))
        runtime.clear_config()
        runtime.get_config(bridge_mode="none", hw="gaudi3", build="1.24.0.0")

        self.block_size, self.attn_block_size = config.capacity[:2]
        self.use_contiguous_pa, self.use_merged_prefill = config.contiguous_pa, config.merged_prefill
        self.max_model_len, self.max_num_seqs = config.max_model_len, config.max_num_seqs
        self.max_num_tokens = self.max_cudagraph_capture_size = config.max_num_batched_tokens
        self.max_prefill_batch_size, self._PAD_BLOCK_ID = config.max_prefill_batch_size, config.num_blocks
        self.kv_cache_config = SimpleNamespace(num_blocks=config.num_blocks)
        self.is_pooling_model, self.speculative_config = False, None
        self.num_mamba_like_layers, self.interleaved_sliding_window = int(bool(config.mamba_chunk_size)), False
        self.bucketing_manager = buckets = HPUBucketingManager()
        limits = config.max_num_seqs, config.capacity.max_prefill_seqs, self.block_size, self.max_num_tokens
        chunk = config.mamba_chunk_size or 0
        buckets.initialize(*limits, self.max_model_len, config.num_spec_tokens, chunk, bool(chunk))
        buckets.num_hpu_blocks = config.num_blocks
        buckets.generate_prompt_buckets()
        buckets.block_size, buckets.skip_decode_block_clamp = self.attn_block_size, bool(chunk)
        buckets.generate_decode_buckets()
        buckets.block_size = self.block_size
        self.loaded = [*buckets.prompt_buckets], [*buckets.decode_buckets]

        self.defragmenter = OnlineDefragmenter([(torch.zeros(1), torch.zeros(1))], self.block_size)
        self.defragmenter._swap = lambda *_: None
        self.warmed, self._num_decodes, self._requests = set(), count(), {}
        for bucket in reversed(self.loaded[0]):
            if bucket[1] <= self.max_num_tokens:
                self._prepare_dummy_scenario(bucket, None)
        for bucket in reversed(self.loaded[1]):
            self._prepare_dummy_scenario(None, bucket)
        self._after_warm_up = [*buckets.prompt_buckets], [*buckets.decode_buckets]

    def forget_misses(self):
        buckets = self.bucketing_manager
        buckets.prompt_buckets[:], buckets.decode_buckets[:] = self._after_warm_up

    def get_dp_padding(self, _):
        return 0

    def _add_dummy_request(self, requests, _, num_computed_tokens, total_tokens, is_prompt, block_id=0, **__):
        requests.append((is_prompt, num_computed_tokens, total_tokens, block_id))

    def _execute_dummy_scenario(self, requests, _):
        if requests[0][0]:
            self.warmed.update(shape for shape, _ in self.prefills([(at, end - at) for _, at, end, _ in requests]))
        else:
            self.warmed.add(self.decode([[block] * (at // self.attn_block_size + 1) for _, at, _, block in requests]))

    def prefills(self, chunks):
        """From each chunk's context and query, to each pass's shape and chunks."""
        groups = [BatchContents()]
        for context, query in chunks:
            contents = BatchContents(["r"], [range(query)], [context], [0], [[]], [[]])
            # v0.26.0 would merge a hybrid's prompts, and then fail in its kernel.
            if not self.num_mamba_like_layers and self._can_merge_prefill_contents(groups[-1], contents):
                merge_contents(groups[-1], contents)
            else:
                groups.append(contents)
        for group in (group for group in groups if group.req_ids):
            queries, blocks = group.get_num_tokens(), [-(-each // self.block_size) for each in group.context_lens]
            yield ("prefill", *self._get_prompt_bucketing_fn()(queries, blocks)), (sum(queries), sum(blocks))

    def decode(self, tables):
        """Its lists take long to build, so most decodes only make the lookups, and some check that those are right."""
        highest = max(map(max, tables)) if self.use_contiguous_pa else 0
        shape = self.decode_shape(len(tables), sum(map(len, tables)), highest + 1)
        if next(self._num_decodes) % 64 == 0:
            assert len(self.get_habana_paged_attn_buffers(tables, [[0]] * shape[1], shape[1])[0]) == shape[3]
        return shape

    def decode_shape(self, num_reqs, num_blocks, list_len, query_len=1):
        find = self.bucketing_manager.find_decode_bucket
        rows = find(num_reqs, num_blocks, query_len > 1)[0] * query_len
        needed = list_len if self.use_contiguous_pa else num_blocks * query_len
        return "decode", rows, 1, max(find(rows, needed)[2], needed)

    def step(self, fields):
        """A step of the simulator, without drafts. Returns each pass's shape, and its real tokens and blocks."""
        new, chunks, decodes = {}, [], []
        for each in fields["requests"]:
            if "block_ids" in each:
                self._requests[each["id"]] = each["num_prompt_tokens"], []
            prompt, table = self._requests[each["id"]]
            if blocks := each.get("block_ids") or each.get("new_block_ids"):
                table += new.setdefault(each["id"], blocks[0])
            context, query = each["num_computed_tokens"], each["num_scheduled_tokens"]
            if context >= prompt and query == 1:
                decodes.append(table)
            else:
                chunks.append((context, query))
        self.defragmenter.update_state(new, fields["finished"])
        self.defragmenter.defragment()
        passes = [*self.prefills(chunks)]
        if decodes:
            places = self.defragmenter.fwd_mapping_table
            tables = [[*map(places.__getitem__, table)] for table in decodes] if self.use_contiguous_pa else decodes
            passes.append((self.decode(tables), (len(decodes), sum(map(len, decodes)))))
        return passes

    def has_graph(self, phase, rows, query, blocks):
        sizes = {"seq_len": lambda: query, "num_blocks": lambda: rows * blocks, "block_size": self.block_size}
        return self._use_graphs(SimpleNamespace(is_prompt=phase == "prefill", **sizes), rows)

    def totals(self, passes):
        """In the terms of a tuning report."""
        real, ran, totals = Counter(), Counter(), Counter()
        for shape, (tokens, blocks) in passes:
            phase, rows, query, entries = shape
            names = ("prompt_tokens", "context_blocks") if phase == "prefill" else ("decode_rows", "decode_blocks")
            real.update(dict(zip(names, (tokens, blocks), strict=True)))
            ran.update(dict(zip(names, (rows * query, entries * (rows if phase == "prefill" else 1)), strict=True)))
            totals["padding_tokens"] += rows * query - tokens
            totals["misses"] += shape not in self.warmed
            totals["without_graph"] += not self.has_graph(*shape)
        return {**totals, "waste": {name: 1 - real[name] / total if total else 0 for name, total in ran.items()}}
