"""The state that vllm-gaudi's runner keeps of its requests, once it has taken in a step."""

import copy
import sys
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

from slotwise.vllm.adapter.arrays import GAUDI_MODULE


class GaudiRows:
    """Arrays are by the runner's row. Block ids are the scheduler's."""

    def __init__(self, hpu_runner: Any) -> None:
        self._runner = hpu_runner
        self.block_size: int = hpu_runner.attn_block_size
        self.is_async = bool(hpu_runner.use_async_scheduling)
        self.is_recurrent = bool(hpu_runner.num_mamba_like_layers)
        self._defragmenter: Any = None
        self._moved: set[int] = set()

    @property
    def req_ids(self) -> list[str]:
        hpu_batch = self._runner.input_batch
        req_ids: list[str] = hpu_batch.req_ids
        return req_ids

    @property
    def contexts(self) -> Any:
        hpu_batch = self._runner.input_batch
        return hpu_batch.num_computed_tokens_cpu[: hpu_batch.num_reqs]

    @property
    def token_ids(self) -> Any:
        hpu_batch = self._runner.input_batch
        return hpu_batch.token_ids_cpu

    @property
    def block_table(self) -> Any:
        hpu_runner = self._runner
        hpu_batch = hpu_runner.input_batch
        v1_table = hpu_batch.block_table[hpu_runner._get_attention_group_id_for_hybrid()]
        return v1_table.get_numpy_array()

    @property
    def places(self) -> list[int]:
        """By the scheduler's id, where the defragmenter has each block that has been in use. Empty without one."""
        defragmenter = self._defragmenter
        return defragmenter.fwd_mapping_table if defragmenter else []

    def take_moved_blocks(self) -> set[int]:
        """Those that the defragmenter has moved since the last call."""
        hpu_runner, (moved, self._moved) = self._runner, (self._moved, set())
        defragmenter = getattr(hpu_runner, "defragmenter", None)
        if defragmenter and defragmenter.enabled and defragmenter is not self._defragmenter:

            def note_move(block: int, place: int) -> None:
                self._moved.add(block)
                type(defragmenter).update_mapping(defragmenter, block, place)

            # The runner makes a new one whenever it makes a cache.
            self._defragmenter, defragmenter.update_mapping = defragmenter, note_move
            return {*range(len(self.places))}
        return moved

    def in_prompt(self) -> list[str]:
        hpu_batch = self._runner.input_batch
        return [*compress(self.req_ids, (self.contexts < hpu_batch.num_prompt_tokens[: hpu_batch.num_reqs]).tolist())]

    def tables(self) -> Iterable[tuple[str, list[int]]]:
        """Of every unfinished request, scheduled or not."""
        hpu_runner = self._runner
        return ((req_id, hpu_request.block_ids[0]) for req_id, hpu_request in hpu_runner.requests.items())

    def prompt_and_table(self, req_id: str) -> tuple[int, list[int]]:
        hpu_runner = self._runner
        hpu_request = hpu_runner.requests[req_id]
        return len(hpu_request.prompt_token_ids), hpu_request.block_ids[0]

    def has_media(self, req_id: str) -> bool:
        hpu_runner = self._runner
        hpu_request = hpu_runner.requests[req_id]
        return bool(hpu_request.mm_features)

    def arrange(self, req_ids: list[str]) -> None:
        hpu_batch = self._runner.input_batch
        if req_ids == hpu_batch.req_ids:
            return
        for row, req_id in enumerate(req_ids):
            if (now := hpu_batch.req_id_to_index[req_id]) != row:
                hpu_batch.swap_states(row, now)
        hpu_batch.refresh_sampling_metadata()  # The device's copy of the sampling settings is by row too.

    def phases(self, decodes: list[str], prefills: list[str], scheduled: dict[str, int]) -> Any:
        hpu_module = sys.modules[GAUDI_MODULE]
        return hpu_module.PromptDecodeInfo(prefills, decodes, [*map(scheduled.__getitem__, prefills)])

    @staticmethod
    def decodes_and_prefills(hpu_phases: Any) -> tuple[list[str], list[str]]:
        return hpu_phases.decode_req_ids, hpu_phases.prompt_req_ids

    def fetch_last_sample(self, req_id: str) -> None:
        """Under async scheduling it is only on the device, and a prefill takes its tokens from the host."""
        hpu_batch = self._runner.input_batch
        if self.is_async and req_id in (last_rows := hpu_batch.prev_req_id_to_index or {}):
            row = hpu_batch.req_id_to_index[req_id]
            self.token_ids[row, self.contexts[row]] = int(hpu_batch.prev_sampled_token_ids[last_rows[req_id]])

    def drop_drafts(self, scheduler_output: Any, req_ids: Iterable[str]) -> Any:
        """Have the runner run a copy of the step without these requests' drafts. They then count as rejected."""
        hpu_runner, scheduler_output = self._runner, copy.copy(scheduler_output)
        scheduled = scheduler_output.num_scheduled_tokens = dict(scheduler_output.num_scheduled_tokens)
        drafts = scheduler_output.scheduled_spec_decode_tokens = dict(scheduler_output.scheduled_spec_decode_tokens)
        for req_id in req_ids:
            scheduled[req_id] -= len(drafts.pop(req_id))
        scheduler_output.total_num_scheduled_tokens = sum(scheduled.values())
        hpu_runner.scheduler_output = scheduler_output
        return scheduler_output

    def discard_later(self, rows: Sequence[int]) -> None:
        """Under async scheduling, before sampling."""
        hpu_runner = self._runner
        hpu_runner.invalid_req_indices += rows

    def take_back_samples(self, output: Any, rows: Sequence[int]) -> None:
        """Under synchronous scheduling the runner keeps whatever it samples, so this comes after."""
        hpu_runner = self._runner
        hpu_batch = hpu_runner.input_batch
        for row in rows:
            if count := len(output.sampled_token_ids[row]):
                hpu_request = hpu_runner.requests[hpu_batch.req_ids[row]]
                output.sampled_token_ids[row] = []
                del hpu_request.output_token_ids[-count:]
                hpu_batch.num_tokens_no_spec[row] -= count
                hpu_batch.num_tokens[row] -= count
