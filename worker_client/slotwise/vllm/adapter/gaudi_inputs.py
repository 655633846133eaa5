"""A plan's arrays as the tensors and records that vllm-gaudi's runner launches, in the types that it warmed."""

import inspect
import math
import sys
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from slotwise.planner.layouts.padded.batch import PaddedBatch
from slotwise.vllm.adapter.arrays import GAUDI_MODULE

BlockLists = tuple[Any, Any, Any]  # The blocks, the row that reads each, and the slots that it reads there.


class Windows(NamedTuple):
    """How many blocks the layers with a window read. The cache has one table for these and the other layers."""

    decode_blocks: int | None
    prefill_blocks: int | None
    chunk_blocks: int | None
    is_contiguous: bool  # Whether a window's list is by block id, as a chunk's is under contiguous attention.


def read_windows(hpu_runner: Any) -> Windows:
    size, decode_blocks, prefill_blocks, chunk_blocks = hpu_runner.attn_block_size, None, None, None
    if hpu_runner.interleaved_sliding_window:
        whole, kind = hpu_runner.sliding_window // size, hpu_runner._get_model_type()
        decode_blocks = whole + (kind == "gpt_oss") or sys.maxsize  # The runner reads all of a window below a block.
        prefill_blocks = whole + 1 if kind == "gemma4" else None
    if hpu_runner.model_has_chunked_attention:
        chunk_blocks = hpu_runner.model_config.hf_text_config.attention_chunk_size // size
    is_gathered = "force_non_contiguous" in inspect.signature(hpu_runner.get_habana_paged_attn_buffers).parameters
    return Windows(decode_blocks, prefill_blocks, chunk_blocks, bool(hpu_runner.use_contiguous_pa) and not is_gathered)


class GaudiInputs:
    def __init__(self, hpu_runner: Any) -> None:
        import torch

        self._runner, self._torch, self._module = hpu_runner, torch, sys.modules[GAUDI_MODULE]

    def list_length(self, rows: int, num_blocks: int) -> int:
        """The warmed length for a further list of a decode."""
        hpu_runner = self._runner
        return max(int(hpu_runner.bucketing_manager.find_decode_bucket(rows, num_blocks)[2]), num_blocks)

    def prefill(self, batch: PaddedBatch, token_ids: Any, sampled: Any, window_list: Any) -> tuple[Any, ...]:
        """`sampled` are the requests that get a logit, by their index in the batch."""
        hpu_runner, hpu_module, up = self._runner, self._module, self._upload
        hpu_metadata, query_lens, bias = hpu_module.HPUAttentionMetadataV1, up(batch.query_lens), None
        if hpu_runner.use_merged_prefill:
            mask = self._torch.from_numpy(~batch.attention_mask()[None])
            bias = self._send(self._torch.zeros_like(mask, dtype=hpu_runner.dtype).masked_fill_(mask, -math.inf))
        # The runner's mask would hide everything from an empty row. That gives NaN, which it writes to the scratch
        # block, and every decode reads that. So such a row attends to its first token.
        has_mask = batch.blocks or not hpu_runner.prefill_use_fusedsdpa
        seq_lens = up(np.maximum(batch.query_lens, 1)) if has_mask and batch.rows > batch.num_reqs else query_lens
        metadata = hpu_metadata.make_prefill_metadata(
            seq_lens_tensor=seq_lens,
            context_lens_tensor=up(batch.context_lens),
            slot_mapping=up(batch.slot_mapping[0]),
            block_list=up(batch.block_list) if batch.blocks else None,
            window_block_list=None if window_list is None else up(window_list),
            attn_bias=bias,
            block_size=hpu_runner.attn_block_size,
        )
        logits = np.full(len(sampled) + -len(sampled) % hpu_runner.logits_rounding, -1, np.int32)
        logits[: len(sampled)] = batch.logits_indices[batch.bonus_logits_indices[sampled]]
        owners = [batch.req_ids[index] for index in sampled]
        return batch.req_ids, query_lens, up(token_ids), up(batch.positions), metadata, up(logits), owners

    def decode(
        self, batch: PaddedBatch, token_ids: Any, window: BlockLists | None, chunk: BlockLists | None, output: Any
    ) -> Any:
        hpu_runner, hpu_module, up = self._runner, self._module, self._upload
        hpu_metadata, tokens = hpu_module.HPUAttentionMetadataV1, self._with_last_samples(batch, up(token_ids))
        block_list, block_groups, block_usage = self._lists((batch.block_list, batch.block_groups, batch.block_usage))
        window_list, window_groups, window_usage = self._lists(window)
        chunked_list, chunked_groups, chunked_usage = self._lists(chunk)
        metadata = hpu_metadata.make_decode_metadata(
            block_list=block_list,
            block_groups=block_groups,
            block_usage=block_usage,
            window_block_list=window_list,
            window_block_groups=window_groups,
            window_block_usage=window_usage,
            chunked_block_list=chunked_list,
            chunked_block_groups=chunked_groups,
            chunked_block_usage=chunked_usage,
            input_positions=None,
            slot_mapping=up(batch.slot_mapping[0]),
            block_size=hpu_runner.attn_block_size,
        )
        if not batch.num_drafts:
            return hpu_module.DecodeInputData(
                batch.num_reqs, tokens, up(batch.positions), metadata, up(batch.logits_indices), None
            )
        # The runner's rejection sampler has its own layout, which follows from the number of padded requests.
        width = batch.needed_rows // batch.num_reqs
        padded = self._torch.empty(batch.rows // width)
        logits, drafts = hpu_runner._prepare_spec_decode_inputs(output, padded, tokens, width)
        positions = up(batch.positions.astype(np.int64))
        return hpu_module.DecodeInputData(batch.num_reqs, tokens, positions, metadata, self._send(logits), drafts)

    def of_step(self, prefills: list[tuple[Any, ...]], decode: Any) -> tuple[Any, Any]:
        """What `_prepare_inputs` returns. Each None stands for the dummy passes of data parallelism."""
        hpu_module = self._module
        columns = map(list, zip(*prefills, strict=True))
        return (hpu_module.PrefillInputData(*columns), None), (decode or hpu_module.DecodeInputData(0), None)

    def _with_last_samples(self, batch: PaddedBatch, tokens: Any) -> Any:
        """Under async scheduling the last step's samples are only on the device."""
        hpu_runner = self._runner
        hpu_batch = hpu_runner.input_batch
        if not (hpu_runner.use_async_scheduling and (last_rows := hpu_batch.prev_req_id_to_index)):
            return tokens
        sources = np.full((batch.rows, 1), -1)
        sources[: batch.num_reqs, 0] = [*map(last_rows.get, batch.req_ids, repeat(-1))]
        index = self._upload(sources)
        return self._torch.where(index >= 0, hpu_batch.prev_sampled_token_ids[index].to(tokens.dtype), tokens)

    def _lists(self, lists: BlockLists | None) -> BlockLists:
        if lists is None:
            return None, None, None
        hpu_runner, (blocks, groups, usage) = self._runner, lists
        usage = self._torch.from_numpy(usage).type(hpu_runner.model_config.dtype)
        return self._upload(blocks.astype(np.int64)), self._upload(groups.astype(np.int64)), self._send(usage)

    def _upload(self, array: Any) -> Any:
        return self._send(self._torch.from_numpy(array))

    def _send(self, tensor: Any) -> Any:
        hpu_runner, hpu_module = self._runner, self._module
        return hpu_module.async_h2d_copy(tensor, device=hpu_runner.device)
