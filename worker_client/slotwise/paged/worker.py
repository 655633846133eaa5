"""One step: plan it, run its batches, and keep what was sampled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from slotwise.client import Batch, ConfigError, Planner, Step, StepError, StepTimer
from slotwise.client.buffers import TorchBuffers
from slotwise.paged.attention import Span, decode_spans, flat_spans, paged_attention, prefill_spans
from slotwise.paged.graphs import Capture, GraphRunner, cuda_capture
from slotwise.paged.model import PagedModel

# From a request's id, the new token's position and its logits, to the token.
Sample = Callable[[str, int, torch.Tensor], int]


def greedy(req_id: str, position: int, logits: torch.Tensor) -> int:
    return int(logits.argmax())


class PagedWorker:
    """Holds what Slotwise never sees: the token ids and the KV cache."""

    def __init__(
        self, model: PagedModel, planner: Planner, sample: Sample = greedy, capture: Capture | None = None
    ) -> None:
        """On a GPU, flat batches run in CUDA graphs. `capture` stands in for those on another device."""
        config = planner.config
        _require_support(model, planner)
        self.model, self.planner, self._sample = model, planner, sample
        self._buffers = TorchBuffers(config, pin_memory=model.device.type == "cuda")
        self._token_ids = torch.zeros(config.max_tracked_requests, config.max_model_len, dtype=torch.int32)
        # Block lists name kernel blocks. The last block is the padded layout's scratch space.
        group = config.kv_groups[0]
        self._block_size = group.kernel_block_size or group.block_size
        blocks = (config.num_blocks + 1) * group.kernel_blocks_per_block
        shape = model.num_layers, blocks, self._block_size, 2, model.num_kv_heads, model.head_size
        self.kv_cache = torch.zeros(shape, device=model.device)
        self._timer, self._graphs = StepTimer(model.device), None
        if config.capture_sizes and (capture or model.device.type == "cuda"):
            self._graphs = GraphRunner(model, config, self.kv_cache, capture or cuda_capture(model.device))
            planner.report_warm_up(*self._graphs.warm_up)

    def execute(self, step: Step, prompts: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """`prompts` has the tokens of the requests that are new. Returns the next token of each that has one."""
        for req_id, tokens in prompts.items():
            self.check_prompt(tokens, "prompt", req_id)
        for timed in self._timer.finished():
            self.planner.report_time(*timed)
        plan = self.planner.plan(step)
        for req_id, tokens in prompts.items():
            self._token_ids[self.planner.fixed_row(req_id), : len(tokens)] = torch.tensor(tokens)
        sampled: dict[str, int] = {}
        for batch in plan.batches:
            if batch is plan.batches[0]:
                self._timer.start()
            tensors = self._buffers.load(batch)
            sampled |= self._keep_samples(batch, tensors, self._forward(batch, tensors))
        self._timer.stop(plan.number)
        return sampled

    def _forward(self, batch: Any, tensors: Any) -> torch.Tensor:
        input_ids = self._token_ids.view(-1)[tensors.token_indices]
        if self._graphs:
            return self._graphs.forward(batch, tensors, input_ids)
        if batch.has_block_table:
            on_host = flat_spans(tensors, batch.num_reqs, self._block_size)
        elif batch.phase == "prefill":
            on_host = prefill_spans(tensors, batch, scratch_block=self.kv_cache.shape[1] - 1)
        else:
            on_host = decode_spans(tensors, self._block_size)
        # These copies block, so the next batch may be loaded at once.
        device = self.model.device
        spans = [Span(tokens, blocks.to(device), seen.to(device), itself) for tokens, blocks, seen, itself in on_host]
        slots = tensors.slot_mapping[0].flatten().to(device)

        def attend(layer: int, query: torch.Tensor, key_value: torch.Tensor, scale: float | None) -> torch.Tensor:
            return paged_attention(query, key_value, scale, self.kv_cache[layer], slots, spans)

        positions = tensors.positions.clamp(min=0)  # A padded prefill pads them with -1.
        return self.model.forward(input_ids, positions, tensors.logits_indices, attend)

    def _keep_samples(self, batch: Batch, tensors: Any, logits: torch.Tensor) -> dict[str, int]:
        sampled = {}
        positions = tensors.positions.flatten()[tensors.logits_indices].tolist()
        columns = tensors.idx_mapping.tolist(), tensors.bonus_logits_indices.tolist(), tensors.discard_mask.tolist()
        for req_id, row, logit, is_discarded in zip(batch.req_ids, *columns, strict=True):
            if not is_discarded:
                position = positions[logit] + 1
                sampled[req_id] = self._sample(req_id, position, logits[logit])
                self._token_ids[row, position : position + 1] = sampled[req_id]  # Nothing, at max_model_len.
        return sampled

    def check_prompt(self, tokens: Sequence[int], field: str, req_id: str | None = None) -> None:
        limit, vocab_size = self.planner.config.max_model_len, self.model.vocab_size
        if not 0 < len(tokens) <= limit:
            raise StepError(f"has {len(tokens)} tokens, and must have 1 to {limit}", field, req_id)
        if min(tokens) < 0 or max(tokens) >= vocab_size:
            raise StepError(f"has a token outside the vocabulary of {vocab_size}", field, req_id)


def _require_support(model: PagedModel, planner: Planner) -> None:
    config = planner.config
    group = config.kv_groups[0]
    lacking = {
        "kv_groups": len(config.kv_groups) > 1 or not group.is_full_attention,
        "num_spec_tokens": config.num_spec_tokens,
        "pcp_size": config.pcp_size > 1,
        "dcp_size": config.dcp_size > 1,
        "mla": config.mla,
        "prompt_block_size": config.capacity.block_size != config.capacity.decode_block_size,
    }
    for field in filter(lacking.get, lacking):
        raise ConfigError("the paged worker runs one group of full attention, on one rank, without drafts", field)
    if config.max_model_len > model.max_model_len:
        problem = (
            f"{config.max_model_len} is above the {model.max_model_len} that the paged worker can run of this model"
        )
        raise ConfigError(problem, "max_model_len")
