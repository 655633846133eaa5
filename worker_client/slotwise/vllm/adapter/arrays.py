"""Finding the arrays that a runner has made for a pass. Nothing here reads a value from the device."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from slotwise.vllm.adapter.readers import Reader

GAUDI_MODULE = "vllm_gaudi.v1.worker.hpu_model_runner"


class GroupArrays(NamedTuple):
    kernel_block_size: int  # The tokens that one entry of the table stands for.
    slots: Any  # [padded tokens]
    table: Any  # [requests or more, columns]


class FlatPass(NamedTuple):
    """The tensors are the runner's own, which the next step overwrites."""

    req_ids: list[str]
    query_start_loc: Any  # [requests + 1]
    positions: Any  # [tokens]
    group: Callable[[int], GroupArrays]  # By vLLM's index of a KV group.


class GaudiPass(NamedTuple):
    """The arrays are lists or tensors on the host, in the pass's padded shape."""

    req_ids: list[str]
    num_tokens: list[int]
    positions: Any  # None under M-RoPE, whose positions are not places in the sequence.
    slots: Any
    block_list: Any  # A prefill has a row of context blocks for each request, or None.
    block_groups: Any  # The row that reads each block of a decode's list. None for a prefill.
    kv_group: int  # vLLM's index.
    kernel_block_size: int
    original_blocks: list[int]  # The scheduler's id of each block that the defragmenter may have moved.


class V1Arrays(Reader):
    """Also for vllm-ascend's V1 runner."""

    def __init__(self, runner: Any, take: Callable[[FlatPass], None]) -> None:
        super().__init__()
        self._runner, self._take, self._is_prepared = runner, take, False
        self._watch(runner, "_prepare_inputs", self._note_prepared)
        self._watch(runner, "_build_attention_metadata", self._read)

    def start(self, scheduler_output: Any) -> None:
        super().start(scheduler_output)
        self._is_prepared = False

    def _note_prepared(self, *_: Any, **__: Any) -> None:
        self._is_prepared = True

    def _read(
        self,
        _: Any,
        num_tokens: int,
        *__: Any,
        num_tokens_padded: int | None = None,
        slot_mappings: Any = None,
        **___: Any,
    ) -> None:
        if not self._is_prepared:  # A dummy pass builds metadata too.
            return
        v1_runner = self._runner
        req_ids = [*v1_runner.input_batch.req_ids]

        def group(index: int) -> GroupArrays:
            v1_table = v1_runner.input_batch.block_table[index]
            # vllm-ascend passes no slots, and takes them from the table's buffer.
            slots = (
                slot_mappings[index] if slot_mappings else v1_table.slot_mapping.gpu[: num_tokens_padded or num_tokens]
            )
            return GroupArrays(v1_table.block_size, slots, v1_table.block_table.gpu)

        self.stop()
        starts = v1_runner.query_start_loc.gpu[: len(req_ids) + 1]
        self._take(FlatPass(req_ids, starts, v1_runner.positions[:num_tokens], group))


class V2Arrays(Reader):
    def __init__(self, runner: Any, take: Callable[[FlatPass], None]) -> None:
        super().__init__()
        self._runner, self._take = runner, take
        self._watch(runner, "prepare_attn", self._read)

    def _read(self, result: Any, input_batch: Any, *_: Any, **__: Any) -> None:
        v2_runner, v2_batch, (tables, slots) = self._runner, input_batch, result
        # Up to 0.31 a table may list smaller blocks than the scheduler's.
        sizes = getattr(v2_runner.block_tables, "kernel_block_sizes", v2_runner.block_tables.block_sizes)

        def group(index: int) -> GroupArrays:
            return GroupArrays(sizes[index], slots[index], tables[index])

        self.stop()
        req_ids = [*v2_batch.req_ids]
        starts = v2_batch.query_start_loc[: len(req_ids) + 1]
        self._take(FlatPass(req_ids, starts, v2_batch.positions[: v2_batch.num_tokens], group))


class GaudiArrays(Reader):
    """The runner makes each array on the host, so it is caught on its way to the device."""

    def __init__(self, hpu_runner: Any, take: Callable[[GaudiPass], None]) -> None:
        super().__init__()
        self._runner, self._take = hpu_runner, take
        self._copies: list[tuple[Any, Any]] = []  # In turn, each tensor on the device and what it was made from.
        hpu_module = sys.modules.get(GAUDI_MODULE)
        self._watch(hpu_module, "async_h2d_copy", self._note_copy)
        self._watch(hpu_runner, "_form_prefill_batch", self._read_prefill)
        self._watch(hpu_runner, "_create_decode_input_data", self._read_decode)

    def stop(self) -> None:
        super().stop()
        self._copies = []

    def _note_copy(self, on_device: Any, source: Any, *_: Any, **__: Any) -> None:
        self._copies.append((on_device, source))

    def _source(self, on_device: Any, copies_later: int = 0) -> Any:
        index = next(index for index, (made, _) in enumerate(self._copies) if made is on_device)
        return self._copies[index + copies_later][1]

    def _read_prefill(self, prefill: Any, contents: Any) -> None:
        # Data-parallel ranks make up passes to keep in step.
        if contents.req_ids and contents.req_ids[0] in self.scheduler_output.num_scheduled_tokens:
            (metadata,), (positions,) = prefill.attn_metadata, prefill.position_ids
            # The list is flattened once it is on the device, so it is known by the copy before it.
            blocks = None if metadata.block_list is None else self._source(metadata.context_lens_tensor, 1)
            self._pass(contents.req_ids, positions, metadata.slot_mapping, blocks, None)

    def _read_decode(self, decode: Any, num_reqs: int, _: Any, __: Any, ___: Any, scheduler_output: Any = None) -> None:
        if scheduler_output is self.scheduler_output:
            hpu_runner, metadata = self._runner, decode.attn_metadata
            hpu_batch, lists = hpu_runner.input_batch, map(self._source, (metadata.block_list, metadata.block_groups))
            self._pass(hpu_batch.req_ids[:num_reqs], decode.position_ids, metadata.slot_mapping, *lists)

    def _pass(self, req_ids: list[str], positions: Any, slots: Any, block_list: Any, block_groups: Any) -> None:
        hpu_runner, scheduled = self._runner, self.scheduler_output.num_scheduled_tokens
        defragmenter = getattr(hpu_runner, "defragmenter", None)
        self._take(
            GaudiPass(
                [*req_ids],
                [scheduled[req_id] for req_id in req_ids],
                None if hpu_runner.uses_mrope else self._source(positions),
                self._source(slots),
                block_list,
                block_groups,
                hpu_runner._get_attention_group_id_for_hybrid(),
                hpu_runner.attn_block_size,
                defragmenter.bwd_mapping_table if defragmenter and defragmenter.enabled else [],
            )
        )
