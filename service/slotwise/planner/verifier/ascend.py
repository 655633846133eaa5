"""What an Ascend batch has besides a flat one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from slotwise.planner.verifier.compare import equal, equal_array, require
from slotwise.planner.verifier.requests import stored_on
from slotwise.planner.verifier.split import Split

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.layouts.ascend.batch import AscendBatch
    from slotwise.planner.plan import Plan


def verify_ascend(config: Config, split: Split, batch: Any, plan: Plan) -> None:
    require(hasattr(batch, "attention_state"), "attention_state: is missing")
    rows, size = split.rows, config.pcp_size
    equal("num_decodes", [batch.num_decodes, batch.num_decode_tokens], [split.num_decodes, split.num_decode_tokens])
    equal("slot_layout", [batch.slot_layout], [("compacted" if config.mla else "padded") if size > 1 else "tokens"])
    pads = [size * length - row.scheduled for row, length in zip(rows, split.lens, strict=True)]
    equal_array("num_pads", batch.num_pads, "int32", pads, rows)
    equal_array("context_lens", batch.context_lens, "int32", [row.positions.start for row in rows], rows)
    equal_array("unpad_mask", batch.unpad_mask, "bool", split.unpad_mask())
    by_kind = [sum(pads[split.num_decodes :]), sum(pads[: split.num_decodes])]
    equal("counts.padding_tokens", list(plan.counts.padding_tokens[2:]), by_kind)

    is_decode_graph = batch.graph_mode == "FULL" and config.graph_mode != "FULL"
    has_prefill = split.num_decodes < len(rows)
    require(
        not (is_decode_graph and has_prefill and size * config.dcp_size > 1), "graph_mode: has no path for a prefill"
    )
    _verify_restore(config, split, batch)
    _verify_local_lens(config, split, batch, is_decode_graph)
    _verify_attention_indices(config, split, batch)
    _verify_state(config, split, batch)


def _verify_restore(config: Config, split: Split, batch: AscendBatch) -> None:
    """Follows each rank's rows through the all-gather to their places."""
    restore = [-1] * config.pcp_size * split.starts[-1]
    groups: list[int] = []
    gathered = 0
    for rank in range(config.pcp_size):
        for number, row in enumerate(split.rows):
            first = config.pcp_size * split.starts[number] + (0 if split.is_cut(number) else rank * row.scheduled)
            for offsets in split.offsets(number, rank):
                restore[first + offsets.start : first + offsets.stop] = range(gathered, gathered + len(offsets))
                gathered += len(offsets)
                if rank == config.pcp_rank:
                    num_real = len(range(offsets.start, min(offsets.stop, row.scheduled)))
                    groups += [number] * num_real + [-1] * (len(offsets) - num_real)
    groups += [-1] * (batch.num_tokens_after_padding - len(groups))
    equal_array("restore_idx", batch.restore_idx, "int32", restore)
    equal_array("token_groups", batch.token_groups, "int32", groups, split.rows, split.lens)


def _verify_local_lens(config: Config, split: Split, batch: AscendBatch, is_decode_graph: bool) -> None:
    entries = []
    for number, row in enumerate(split.rows):
        is_decode = number < split.num_decodes or is_decode_graph
        lengths = [position + 1 for position in row.positions] if is_decode else [row.positions.start]
        entries += [(number, length) for length in lengths]
    for pad in range(len(split.rows), batch.num_reqs_after_padding) if is_decode_graph else ():
        entries += [(pad, 0)] * (1 + config.num_spec_tokens)
    shape, ranks = (len(entries), config.pcp_size, config.dcp_size), range(config.pcp_size * config.dcp_size)
    require(batch.local_kv_lens.shape == shape, f"local_kv_lens: has shape {batch.local_kv_lens.shape}, not {shape}")
    stored = [stored_on(config, rank, length) for _, length in entries for rank in ranks]
    equal_array("local_kv_lens", batch.local_kv_lens.ravel(), "int32", stored)
    equal_array("local_kv_rows", batch.local_kv_rows, "int32", [number for number, _ in entries])


def _verify_attention_indices(config: Config, split: Split, batch: AscendBatch) -> None:
    names = "q_{}_idx", "kv_{}_nomask_idx", "kv_{}_mask_idx"
    lists: dict[str, list[int]] = {name.format(chunk): [] for name in names for chunk in ("head", "tail")}
    query = 0
    for number in filter(split.is_cut, range(len(split.rows))):
        key = config.pcp_size * query
        for chunk, offsets in zip(("head", "tail"), split.offsets(number, config.pcp_rank), strict=True):
            lists[f"q_{chunk}_idx"] += range(query, query + len(offsets))
            lists[f"kv_{chunk}_nomask_idx"] += range(key, key + offsets.start)
            lists[f"kv_{chunk}_mask_idx"] += range(key + offsets.start, key + offsets.stop)
            query += len(offsets)
    outputs = lists["q_head_idx"] + lists["q_tail_idx"]
    lists["q_full_idx"] = sorted(range(query), key=outputs.__getitem__)
    for name, expected in lists.items():
        equal_array(name, getattr(batch, name), "int32", expected)


def _verify_state(config: Config, split: Split, batch: AscendBatch) -> None:
    drafts = config.num_spec_tokens
    is_mtp, is_310p = drafts > 0 and config.spec_method == "mtp", config.graph_rule == "acl_310p"
    # An idle rank runs as a uniform decode.
    counts = [(row.positions.start, row.scheduled, row.drafts) for row in split.rows] or [(1, 1 + drafts, drafts)]
    is_fresh = all(context == 0 for context, _, _ in counts)
    lengths = {scheduled for _, scheduled, _ in counts}
    if is_fresh:
        state = "PrefillNoCache"
    elif lengths == {1}:
        state = "SpecDecoding" if is_mtp else "DecodeOnly"
    elif all(scheduled - its_drafts == 1 for _, scheduled, its_drafts in counts):
        state = "SpecDecoding" if drafts else "ChunkedPrefill"
    else:
        state = "ChunkedPrefill" if config.chunked_prefill else "PrefillCacheHit"
    backend = "ChunkedPrefill" if state == "SpecDecoding" and not is_mtp else state
    is_full_draft = drafts > 0 and not is_fresh and lengths == {1 + drafts}
    if is_310p and is_full_draft:
        state = backend = "SpecDecoding"
    equal("attention_state", [batch.attention_state, batch.backend_attention_state], [state, backend])
    if is_310p and batch.graph_mode != "NONE":
        allowed = is_full_draft if drafts else backend not in ("ChunkedPrefill", "PrefillCacheHit")
        require(allowed, f"graph_mode: the 310P has no graph for this step in state {backend}")
