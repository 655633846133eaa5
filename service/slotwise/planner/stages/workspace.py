"""The memory in which a step is planned: the config as kernels see it, scratch space, and room for the plan."""

from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import Bools, Int32Grid, Int32s, Int64Grid, Int64s, UInt8s
from slotwise.planner.codec import Codec, Translation
from slotwise.planner.format import Format
from slotwise.planner.requests.delta import COPIES_FORMAT
from slotwise.planner.requests.state import RequestState, StateArrays
from slotwise.planner.settings.fields import Settings

_NUM_REGIONS = {"three_region": 3, "four_region": 4, "decode_first": 2, "sorted": 0, "none": 0}
_MAX_FAULTS, _MAX_BITS = 64, 18
FREE, TRACKED, LISTED = range(3)  # The status of a fixed row in this step.


class StepSettings(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    num_spec_tokens: int
    async_spec: bool
    max_older_drafts: int  # The most drafts that a request can have in flight from before the last step.
    num_blocks: int
    null_block: int  # -1 for none.
    num_regions: int  # 0 for the orders that have none.
    is_sorted: bool
    decode_threshold: int
    one_token_extends_only: bool  # Whether a longer extend stops a step from being a uniform decode.
    extends_may_be_uniform: bool
    cp_size: int
    cp_rank: int
    cp_interleave: int
    num_shards: Int32s  # [num_kv_groups]
    block_sizes: Int32s  # [num_kv_groups] Over all shards; 0 for a group without per-token slots.
    sliding_windows: Int32s  # [num_kv_groups], 0 for none.
    chunk_sizes: Int32s  # [num_kv_groups], 0 for none.
    table_widths: Int32s  # [num_kv_groups]


class Scratch(NamedTuple):
    """Nothing here carries over from one step to the next."""

    status: UInt8s  # [max_tracked_requests]
    sources: Int32Grid  # [num_kv_groups, max_num_seqs]
    runs: Int64Grid  # [most runs of slots in a step, 4]
    num_runs: Int32s  # [1]
    buckets: Int32s  # [8 * most runs] A hash table of runs.
    listed_at: Int32s  # [max_tracked_requests]
    region_sizes: Int32s  # [num_regions]
    swaps: Int32Grid  # [max_num_seqs, 2]
    phases: UInt8s  # [max_num_seqs], as are all that follow.
    order: Int32s
    seats: Int32s
    regions: Int32s
    seat_of: Int32s
    home_of: Int32s


class GuardScratch(NamedTuple):
    index_of: Int32s  # [max_tracked_requests] A listed row's index in the step.
    is_suspect: Bools  # [max_num_seqs] The request may write to another's block.
    max_bits: int
    buckets: Int32s  # [2 ** max_bits] A hash table of the step's new blocks,
    new_blocks: Int32Grid  # and for each the next in its bucket, and its entry of `num_new_blocks`.
    found: Int64Grid  # Kind, victim, KV group, column, block and writer.
    num_found: Int64s  # [1]
    num_reports: Int64s  # [1] With those that repeat a victim.


class Output(NamedTuple):
    data: UInt8s
    starts: Int64s  # [max_num_seqs + 1] Where each batch starts in `data`, and then where the last one ends.
    num_batches: Int64s  # [1]
    room: Int64s  # [1] How much of `data` a plan may take. Pages cost memory once they are written.
    finding: Int64s  # [5] Why the last step was refused.
    wide_slots: Int64s  # For 32-bit slots, where they are computed first. Otherwise empty.
    plan_codec: Codec
    batch_codec: Codec
    slots_word: int  # Where the batch's codec leaves these two arrays.
    step_indices_word: int


class Workspace(NamedTuple):
    settings: StepSettings
    state: StateArrays
    scratch: Scratch
    guard: GuardScratch
    step_codec: Codec
    copies_codec: Codec
    out: Output
    shared: Int64s  # [3] The addresses of this record, and of the two entry points that all layouts call.


def workspace_for(state: RequestState, step: Format, plan: Format, batch: Format, max_plan_bytes: int) -> Workspace:
    config, translation = state.config, Translation(batch)
    out = Output(
        np.empty(max_plan_bytes, np.uint8),  # Pages that are never written cost nothing.
        np.zeros(config.max_num_seqs + 1, np.int64),
        np.zeros(1, np.int64),
        np.array([max_plan_bytes], np.int64),
        np.zeros(5, np.int64),
        np.empty(max_plan_bytes // 4 if config.slot_dtype == "int32" else 0, np.int64),
        Translation(plan).codec,
        translation.codec,
        translation.word_of["slot_mapping"],
        translation.word_of["step_indices"],
    )
    guard = GuardScratch(
        np.empty(config.max_tracked_requests, np.int32),
        np.empty(config.max_num_seqs, np.bool_),
        _MAX_BITS,
        np.empty(1 << _MAX_BITS, np.int32),
        np.empty((config.max_num_seqs * sum(config.table_widths), 2), np.int32),
        np.empty((_MAX_FAULTS, 6), np.int64),
        np.zeros(1, np.int64),
        np.zeros(1, np.int64),
    )
    codecs = Translation(step).codec, Translation(COPIES_FORMAT).codec
    return Workspace(
        _settings_of(config), state.arrays, _scratch_for(config), guard, *codecs, out, np.zeros(3, np.int64)
    )


def _settings_of(config: Settings) -> StepSettings:
    groups = config.kv_groups
    return StepSettings(
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        max_model_len=config.max_model_len,
        num_spec_tokens=config.num_spec_tokens,
        async_spec=config.async_spec,
        max_older_drafts=config.async_spec * (config.async_scheduling_depth - 2) * config.num_spec_tokens,
        num_blocks=config.num_blocks,
        null_block=-1 if config.null_block is None else config.null_block,
        num_regions=_NUM_REGIONS[config.order],
        is_sorted=config.order == "sorted",
        decode_threshold=config.decode_threshold,
        one_token_extends_only=config.graph_rule == "v2",
        # A decode graph updates a recurrent state as if every token but the first were a draft.
        extends_may_be_uniform=config.graph_rule == "v2" or not any(group.recurrent for group in groups),
        cp_size=config.cp_size,
        cp_rank=config.cp_rank,
        cp_interleave=config.cp_interleave,
        num_shards=np.array([group.num_shards(config.cp_size) for group in groups], np.int32),
        block_sizes=np.where([group.recurrent for group in groups], 0, config.tokens_per_block).astype(np.int32),
        sliding_windows=np.array([group.sliding_window or 0 for group in groups], np.int32),
        chunk_sizes=np.array([group.attention_chunk_size or 0 for group in groups], np.int32),
        table_widths=np.array(config.table_widths, np.int32),
    )


def _scratch_for(config: Settings) -> Scratch:
    # Besides its whole blocks, a request may write a part of one at each end.
    smallest_block = min(group.block_size for group in config.kv_groups)
    max_runs = config.max_num_batched_tokens // smallest_block + 2 * config.max_num_seqs
    return Scratch(
        np.empty(config.max_tracked_requests, np.uint8),
        np.empty((len(config.kv_groups), config.max_num_seqs), np.int32),
        np.empty((max_runs, 4), np.int64),
        np.zeros(1, np.int32),
        np.empty(8 * max_runs, np.int32),
        np.empty(config.max_tracked_requests, np.int32),
        np.empty(_NUM_REGIONS[config.order], np.int32),
        np.empty((config.max_num_seqs, 2), np.int32),
        np.empty(config.max_num_seqs, np.uint8),
        *(np.empty(config.max_num_seqs, np.int32) for _ in range(5)),
    )
