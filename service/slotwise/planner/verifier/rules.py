"""The rules of every plan, checked token by token."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from slotwise.planner.errors import VerificationError

if TYPE_CHECKING:
    from slotwise.planner.config import Config, KVGroup
    from slotwise.planner.plan import FlatBatch, Plan

_PHASES = ("decode", "extend", "prefill")


class _Row:
    """One scheduled request, and what follows from its counts."""

    def __init__(self, listed_at: int, request: Mapping[str, Any]) -> None:
        self.listed_at = listed_at
        self.id: str = request["id"]
        self.tables: Sequence[Sequence[int]] = request["block_ids"]
        self.scheduled: int = request["num_scheduled_tokens"]
        self.drafts: int = request.get("num_draft_tokens") or 0
        self.prompt: int = request["num_prompt_tokens"]
        self.sent: int = request["num_computed_tokens"]
        first = self.sent - (request.get("num_rejected_tokens") or 0)
        self.positions = range(first, first + self.scheduled)
        known = self.prompt + (request.get("num_output_tokens") or 0)
        self.discard = self.sent + self.scheduled < known
        caught_up = self.sent >= self.prompt and self.sent + 1 >= known
        self.phase = "decode" if caught_up else "extend" if self.sent else "prefill"


def verify(config: Config, requests: Sequence[Mapping[str, Any]], plan: Plan) -> None:
    """Raise VerificationError unless `plan` is right for `requests`.

    `requests` are the step's, in the order listed and in the JSON form, each with its prompt length and
    its whole `block_ids`.
    """
    listed = [_Row(index, request) for index, request in enumerate(requests)]
    order = plan.step_indices.tolist()
    _require(sorted(order) == list(range(len(listed))), "step_indices: a request is missing or appears twice")
    rows = [listed[index] for index in order]
    _equal("req_ids", plan.req_ids, [row.id for row in rows])
    _verify_order(config, rows, plan)
    _require(len(plan.batches) == 1 or not (rows or plan.batches), "batches: the flat layout has exactly one")
    for batch in plan.batches:
        _verify_shape(config, rows, batch)
        _verify_rows(config, rows, batch)
        _verify_tokens(config, rows, batch)
        _require(len(batch.slot_mapping) == len(config.kv_groups), "slot_mapping: needs one array per KV group")
        for group in range(len(config.kv_groups)):
            _verify_slots(config, group, rows, batch)
    _verify_counts(config, rows, plan)


def _verify_order(config: Config, rows: list[_Row], plan: Plan) -> None:
    keys = [_order_key(config, row) for row in rows]
    _require(keys == sorted(keys), f"req_ids: the rows are not in {config.order} order")
    num_regions = {"three_region": 3, "four_region": 4}.get(config.order, 0)
    _equal("region_sizes", plan.region_sizes.tolist(), [keys.count((region,)) for region in range(num_regions)])
    for first, second in plan.swaps.tolist():
        _require(0 <= first < len(rows) and 0 <= second < len(rows) and first != second, "swaps: a row is out of range")


def _order_key(config: Config, row: _Row) -> tuple[int, ...]:
    short = row.scheduled <= config.decode_threshold
    if config.order == "three_region":
        return ([short, row.sent > 0, True].index(True),)
    if config.order == "four_region":
        return ([short and row.sent >= row.prompt, short and row.sent > 0, row.sent > 0, True].index(True),)
    if config.order == "sorted":
        return row.drafts == 0, row.scheduled != 1 + config.num_spec_tokens, row.scheduled, row.listed_at
    return ()


def _verify_shape(config: Config, rows: list[_Row], batch: FlatBatch) -> None:
    """The shape covers the need, and is a captured one or says why not."""
    size, mode, query_len = batch.num_tokens_after_padding, batch.graph_mode, 1 + config.num_spec_tokens
    _require(batch.num_tokens == sum(row.scheduled for row in rows), "num_tokens: is not the number scheduled")
    _require(batch.num_tokens <= size <= config.max_num_batched_tokens, f"shape: {size} tokens do not fit the step")
    _require((mode == "NONE") == (batch.reason is not None), "reason: must be given exactly when there is no graph")

    decode_graph = mode == "FULL" and config.graph_mode != "FULL"
    padded_reqs = len(rows)
    if mode != "NONE":
        _require(mode in config.graph_mode, f"graph_mode: {config.graph_mode} captures no {mode} graph")
        rounded = decode_graph or (config.graph_rule == "v1" and "FULL" in config.graph_mode)
        _require(
            _is_captured(config, size, query_len if rounded else 1), f"shape: no graph of {size} tokens is captured"
        )
    if mode == "FULL":
        padded_reqs = size // query_len if decode_graph else min(size, config.max_num_seqs)
        _require(padded_reqs <= config.max_num_seqs, f"shape: no decode graph of {size} tokens is captured")
    _require(batch.num_reqs_after_padding == padded_reqs, f"seq_lens: needs {padded_reqs} rows")

    for row in rows if decode_graph else ():
        fits = row.phase != "prefill" and row.scheduled == query_len
        if config.graph_rule == "v2" and row.phase == "extend":
            fits = fits and row.scheduled == row.drafts + 1
        if not fits:
            raise VerificationError(f"request {row.id!r}: graph_mode: may not run in a decode graph")


def _is_captured(config: Config, size: int, multiple: int) -> bool:
    if size % multiple or size > max(config.capture_sizes, default=0):
        return False
    if any(size - multiple < captured <= size for captured in config.capture_sizes):
        return True
    # When every size rounds up past the largest, vLLM's V1 runner captures a single decode.
    usable = max(config.capture_sizes) // multiple * multiple
    return config.graph_rule == "v1" and size == multiple and min(config.capture_sizes) > usable


def _verify_rows(config: Config, rows: list[_Row], batch: FlatBatch) -> None:
    starts = [0]
    logits: list[int] = []
    target: list[int] = []
    bonus: list[int] = []
    for row in rows:
        starts.append(starts[-1] + row.scheduled)
        target += range(len(logits), len(logits) + row.drafts)
        logits += range(starts[-1] - row.drafts - 1, starts[-1])
        bonus.append(len(logits) - 1)
    num_pads = batch.num_reqs_after_padding - len(rows)

    _equal_array("step_indices", batch.step_indices, "int32", [row.listed_at for row in rows])
    _equal("req_ids", batch.req_ids, [row.id for row in rows])
    _equal_array("query_start_loc", batch.query_start_loc, "int32", starts + starts[-1:] * num_pads)
    _equal_array("seq_lens", batch.seq_lens, "int32", [row.positions.stop for row in rows] + [0] * num_pads, rows)
    _equal_array("discard_mask", batch.discard_mask, "bool", [row.discard for row in rows], rows)
    _equal_array("phases", batch.phases, "uint8", [_PHASES.index(row.phase) for row in rows], rows)
    _equal_array("logits_indices", batch.logits_indices, "int64", logits)
    _equal_array("target_logits_indices", batch.target_logits_indices, "int64", target)
    _equal_array("bonus_logits_indices", batch.bonus_logits_indices, "int64", bonus)

    fixed_rows = batch.idx_mapping.tolist()
    in_range = {row for row in fixed_rows if 0 <= row < config.max_tracked_requests}
    _require(len(in_range) == len(fixed_rows) == len(rows), "idx_mapping: each request needs a fixed row of its own")


def _verify_tokens(config: Config, rows: list[_Row], batch: FlatBatch) -> None:
    """Each token appears once, at its own position."""
    positions: list[int] = []
    token_indices: list[int] = []
    for row, fixed_row in zip(rows, batch.idx_mapping.tolist(), strict=True):
        positions += row.positions
        first = fixed_row * config.max_model_len + row.positions.start
        token_indices += range(first, first + row.scheduled)
    pads = [0] * (batch.num_tokens_after_padding - len(positions))
    _equal_array("positions", batch.positions, "int64", positions + pads, rows, per_token=True)
    _equal_array("token_indices", batch.token_indices, "int64", token_indices + pads, rows, per_token=True)


def _verify_slots(config: Config, group: int, rows: list[_Row], batch: FlatBatch) -> None:
    """Each token is written to its own slot, and padding to none."""
    field, size = f"slot_mapping[{group}]", config.kv_groups[group].block_size
    slots: list[int] = []
    for row in () if config.kv_groups[group].recurrent else rows:
        table = row.tables[group]
        if row.positions.stop > len(table) * size:
            raise VerificationError(f"request {row.id!r}: {field}: a position is past the block table")
        for block in table[row.positions.start // size : row.positions[-1] // size + 1]:
            if block == config.null_block or not 0 <= block < config.num_blocks:
                raise VerificationError(f"request {row.id!r}: {field}: block {block} may not be written")
        slots += [table[position // size] * size + position % size for position in row.positions]
    _require(len(set(slots)) == len(slots), f"{field}: two tokens are written to one slot")
    slots += [-1] * (batch.num_tokens_after_padding - len(slots))
    _equal_array(field, batch.slot_mapping[group], config.slot_dtype, slots, rows, per_token=True)


def _verify_counts(config: Config, rows: list[_Row], plan: Plan) -> None:
    tokens: Counter[str] = Counter()
    blocks: Counter[str] = Counter()
    for row in rows:
        tokens[row.phase] += row.scheduled
        for group in config.kv_groups:
            blocks[row.phase] += _blocks_read(group, row)
    _equal("counts.tokens", list(plan.counts.tokens), [tokens[phase] for phase in _PHASES])
    _equal("counts.kv_blocks", list(plan.counts.kv_blocks), [blocks[phase] for phase in _PHASES])
    padding = sum(batch.num_tokens_after_padding for batch in plan.batches) - tokens.total()
    by_cause = plan.counts.padding_tokens
    _require(sum(by_cause) == padding and min(by_cause) >= 0, f"counts.padding_tokens: should add up to {padding}")


def _blocks_read(group: KVGroup, row: _Row) -> int:
    if group.recurrent:
        return 0
    oldest = max(row.positions.start - group.sliding_window + 1, 0) if group.sliding_window else 0
    return row.positions[-1] // group.block_size - oldest // group.block_size + 1


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise VerificationError(problem)


def _equal_array(
    field: str, array: Any, dtype: str, expected: list[Any], rows: Sequence[_Row] = (), per_token: bool = False
) -> None:
    if array.dtype != dtype:
        raise VerificationError(f"{field}: has type {array.dtype}, not {dtype}")
    _equal(field, array.tolist(), expected, rows, per_token)


def _equal(
    field: str, found: list[Any], expected: list[Any], rows: Sequence[_Row] = (), per_token: bool = False
) -> None:
    if found == expected:
        return
    _require(len(found) == len(expected), f"{field}: has {len(found)} entries, not {len(expected)}")
    index = next(index for index, value in enumerate(found) if value != expected[index])
    owners = [row.id for row in rows for _ in range(row.scheduled if per_token else 1)]
    request = f"request {owners[index]!r}: " if index < len(owners) else ""
    raise VerificationError(f"{request}{field}: entry {index} is {found[index]!r}, not {expected[index]!r}")
