"""The host work of one step in vLLM's V1 and V2 GPU model runners, timed on a CPU.

`step` returns `(total, replaced)` in seconds. `total` is state update, ordering, input preparation and graph
dispatch. `replaced` is that less the work a worker still does when Slotwise plans for it; each class lists both.
Neither includes Triton launches (so no slot mapping), attention metadata, the model, sampling, or the storing of
sampled tokens. Torch operations that a GPU would only queue, such as copies to the device, run here on the CPU.

`replaced` needs timers inside the step, and their own cost lands in both figures. With `split=False` there are
none: `total` is vLLM's time alone, and `replaced` is NaN. Report `total` from such an instance.
Call `gc.freeze()` before timing, as vLLM's worker does, or full collections of its large heap land in the steps.

After a step, `order` is the request id of each row, and `graph` is `[mode, padded tokens, padded requests]`, or None
if nothing was scheduled.
"""

from types import SimpleNamespace

import numpy as np
import torch

from tests.benchmarks.peer.host import HAS_TWO_GRAPH_LISTS, vllm_config
from tests.benchmarks.peer.stopwatch import Stopwatch
from tests.vllm_host import scheduler

CPU = torch.device("cpu")


class V1Host:
    """`total`: `_update_states` with the four-region reorder, the rows' token counts, `_prepare_inputs` and
    `_determine_batch_execution_and_padding`.

    `replaced` leaves out sampling metadata (`refresh_metadata`), every read and write of the token tables as rows are
    added, moved and swapped, the gather of input ids (`index_select`) and their upload (`_prepare_input_ids`). It keeps
    what cannot be timed apart: a row's sampling scalars when it is added, moved or removed, and the gather's indices.
    """

    def __init__(self, stream_config, split=True):
        config = _checked_config(stream_config, v2=False)
        from vllm.config import set_current_vllm_config
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        with set_current_vllm_config(config):
            self.runner = runner = GPUModelRunner(config, CPU)
        # These three are otherwise settled by the attention backend, which needs a model.
        runner.kv_cache_config = kv_cache_config(stream_config)
        runner.reorder_batch_threshold = stream_config["decode_threshold"]
        runner.cudagraph_dispatcher.initialize_cudagraph_keys(config.compilation_config.cudagraph_mode)
        self.order, self.graph = [], None
        self.stopwatch = Stopwatch()
        if split:
            self.stopwatch.leave_out_calls(runner.input_batch, "refresh_metadata")
            self.stopwatch.leave_out_indexing(runner.input_batch, "token_ids_cpu", "is_token_ids")
            self.stopwatch.leave_out_calls(torch, "index_select")
            self.stopwatch.leave_out_calls(runner, "_prepare_input_ids")

    def reset(self):
        self.step(_finishing(self.runner.requests))

    def step(self, scheduler_output):
        dispatched, total, replaced = self.stopwatch.time(self._prepare, scheduler_output)
        self.order, self.graph = list(self.runner.input_batch.req_ids), None
        if dispatched:
            mode, shape, *_ = dispatched
            self.graph = [mode.name, shape.num_tokens, shape.num_reqs]
            self._sample()
        return total, replaced

    def _prepare(self, output):
        runner = self.runner
        runner._update_states(output)
        if not output.total_num_scheduled_tokens:
            return None
        scheduled = output.num_scheduled_tokens
        counts = np.array([scheduled[req_id] for req_id in runner.input_batch.req_ids], dtype=np.int32)
        runner._prepare_inputs(output, counts)
        return runner._determine_batch_execution_and_padding(
            output.total_num_scheduled_tokens, len(counts), counts, int(counts.max())
        )

    def _sample(self):
        """Each row past its prompt gains a token. The next step reads these lengths."""
        runner = self.runner
        rows = np.flatnonzero(~runner.discard_request_mask.np[: len(self.order)])
        runner.input_batch.num_tokens_no_spec[rows] += 1
        for row in rows.tolist():
            runner.requests[self.order[row]].output_token_ids.append(0)


class V2Host:
    """`total`: `finish_requests`, `add_requests`, `update_requests`, the block tables' staged writes,
    `gather_batch_req_state`, graph dispatch, `prepare_inputs` and `prepare_attn`. V2 computes positions, lengths and
    the batch's block tables in kernels, so these are in neither figure.

    `replaced` leaves out the sampler's and the prompt logprobs' state, the staging and writing of token ids and their
    count, and `prepare_prefill_inputs`. It keeps `combine_sampled_and_draft_tokens`, which gives the logits indices.
    """

    def __init__(self, stream_config, split=True):
        self._build(_checked_config(stream_config, v2=True), kv_cache_config(stream_config), split)

    @classmethod
    def of_engine(cls, config, cache):
        """For comparing, not timing, so it takes any of vLLM's configs and KV cache configs."""
        host = cls.__new__(cls)
        host._build(config, cache, split=False)
        return host

    def _build(self, config, cache, split):
        from vllm.config import set_current_vllm_config
        from vllm.v1.worker.gpu import model_runner

        with set_current_vllm_config(config):
            self.runner = runner = model_runner.GPUModelRunner(config, CPU)
            # This builds the sampler, whose state is part of every step.
            runner.load_model(model=torch.nn.Module())
        # These are otherwise built with the KV cache, which needs a real model.
        runner.kv_cache_config = cache
        runner.block_tables = _block_tables(config, cache)
        runner.cudagraph_manager = graph_manager(config)
        runner.kv_block_zeroer = SimpleNamespace(zero_block_ids=lambda block_ids: None)
        self.dispatch = model_runner.dispatch_cg_and_sync_dp
        self.order, self.graph = [], None
        self.stopwatch = Stopwatch()
        if split:
            self.stopwatch.leave_out_calls(runner.sampler, "add_request", "apply_staged_writes")
            self.stopwatch.leave_out_calls(runner.prompt_logprobs_worker, "add_request", "remove_request")
            self.stopwatch.leave_out_calls(runner.req_states.all_token_ids, "stage_write", "apply_write")
            self.stopwatch.leave_out_calls(runner.req_states.total_len, "stage_write_elem", "apply_write")
            self.stopwatch.leave_out_calls(model_runner, "prepare_prefill_inputs")

    def reset(self):
        self.step(_finishing(self.runner.req_states.req_id_to_index))

    def step(self, scheduler_output):
        # Nothing stands in for sampling: V2 keeps its results on the device.
        prepared, total, replaced = self.stopwatch.time(self._prepare, scheduler_output)
        self.order, self.graph = [], None
        if prepared:
            batch, shape = prepared
            self.order, self.graph = batch.req_ids, [shape.cg_mode.name, shape.num_tokens, shape.num_reqs]
        return total, replaced

    def _prepare(self, output):
        runner = self.runner
        runner.finish_requests(output)
        runner.add_requests(output)
        runner.update_requests(output)
        runner.block_tables.apply_staged_writes()
        if not output.total_num_scheduled_tokens:
            return None
        state, uniform_count = runner.gather_batch_req_state(output, dummy_run=False)
        # The longest query is not passed: it only matters to the variable-length graphs of speculation.
        shape, _ = self.dispatch(
            runner.cudagraph_manager, len(state.req_ids), state.num_tokens, uniform_count, dp_size=1, dp_rank=0
        )
        batch = runner.prepare_inputs(output, state, shape, num_active_loras=0)
        runner.prepare_attn(batch)
        return batch, shape


def graph_manager(config):
    """The V2 runner's, as it stands once its graphs are captured."""
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    query_len = 1 + config.num_speculative_tokens
    decodes = config.get_decode_cudagraph_query_lens(query_len) if HAS_TWO_GRAPH_LISTS else query_len
    manager = ModelCudaGraphManager(config, CPU, config.compilation_config.cudagraph_mode, decodes)
    # Until graphs are captured, every step is dispatched as eager.
    manager._graphs_captured = True
    return manager


def _block_tables(config, cache):
    from vllm.v1.worker.gpu import model_runner

    groups, limits, length = cache.kv_cache_groups, config.scheduler_config, config.model_config.max_model_len
    sizes = [getattr(group, "kv_cache_spec", group).block_size for group in groups]
    if hasattr(groups[0], "block_table_width"):
        widths = [group.block_table_width(config, length) for group in groups]
    else:
        spare = config.num_speculative_tokens  # A Mamba group keeps a state for each draft.
        widths = [model_runner.get_block_table_width(-(-length // size) + spare, size) for size in sizes]
    return model_runner.BlockTables(sizes, limits.max_num_seqs, limits.max_num_batched_tokens, widths, CPU)


def _checked_config(stream_config, v2):
    windows = [group["sliding_window"] for group in stream_config["kv_groups"]]
    if stream_config["num_spec_tokens"] or stream_config["async_scheduling"] or windows != [None]:
        raise ValueError("The hosts take one full-attention KV group, without speculation or async scheduling")
    return vllm_config(stream_config, v2)


def kv_cache_config(stream_config):
    return scheduler.kv_cache_config(stream_config["kv_groups"], stream_config["num_blocks"])


def _finishing(req_ids):
    from vllm.v1.core.sched.output import SchedulerOutput

    output = SchedulerOutput.make_empty()
    output.finished_req_ids.update(req_ids)
    return output
