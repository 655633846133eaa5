"""A flat batch's shape and graph."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from slotwise.planner.errors import VerificationError
from slotwise.planner.verifier.compare import require
from slotwise.planner.verifier.row import Row

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.layouts.flat.batch import FlatBatch


def verify_shape(config: Config, rows: list[Row], batch: FlatBatch) -> None:
    """The shape covers the need, and is a captured one or says why not."""
    size, mode, query_len = batch.num_tokens_after_padding, batch.graph_mode, 1 + config.num_spec_tokens
    require(batch.num_tokens <= size <= config.max_batch_len, f"shape: {size} tokens do not fit the step")
    require(size % config.sequence_parallel_size == 0, f"shape: {size} is no multiple of sequence_parallel_size")

    decode_graph = mode == "FULL" and config.graph_mode != "FULL"
    padded_reqs = len(rows)
    if mode != "NONE":
        require(mode in config.graph_mode, f"graph_mode: {config.graph_mode} captures no {mode} graph")
        rounded = decode_graph or (config.graph_rule != "v2" and "FULL" in config.graph_mode)
        if config.has_two_graph_lists:
            is_captured = _is_listed(config, size, decode_graph)
        else:
            is_captured = _is_captured(config, size, query_len if rounded else 1)
        require(is_captured, f"shape: no graph of {size} tokens is captured")
    if mode == "FULL":
        padded_reqs = size // query_len if decode_graph else min(size, config.max_num_seqs)
        require(padded_reqs <= config.max_num_seqs, f"shape: no decode graph of {size} tokens is captured")
        if config.uses_acl and not decode_graph:  # One more request holds the tokens that are left over.
            padded_reqs = len(rows) + (size > batch.num_tokens or config.graph_rule == "acl_310p")
    require(batch.num_reqs_after_padding == padded_reqs, f"seq_lens: needs {padded_reqs} rows")

    for row in rows if decode_graph else ():
        fits = row.phase != "prefill" and row.scheduled == query_len
        if config.graph_rule == "v2" and row.phase == "extend":
            fits = fits and row.scheduled == row.drafts + 1
        elif row.phase == "extend" and any(group.recurrent for group in config.kv_groups):
            fits = False  # A recurrent layer's decode kernel would take the tail's tokens for drafts.
        if not fits:
            raise VerificationError(f"request {row.id!r}: graph_mode: may not run in a decode graph")


def _is_listed(config: Config, size: int, decode_graph: bool) -> bool:
    if not decode_graph:
        return size in (config.prefill_cudagraph_capture_token_sizes or ())
    num_reqs, rest = divmod(size, 1 + config.num_spec_tokens)
    budget = min(config.max_num_batched_tokens, config.max_decode_cudagraph_capture_tokens or config.max_batch_len)
    most = budget // (1 + config.num_spec_tokens)
    return not rest and any(
        min(count, most) == num_reqs for count in config.decode_cudagraph_capture_request_sizes or ()
    )


def _is_captured(config: Config, size: int, multiple: int) -> bool:
    sizes = config.capture_sizes
    if config.uses_acl:
        parallel = config.sequence_parallel_size
        sizes = tuple(each for each in sizes if each % parallel == 0 and each % config.capture_size_multiple == 0)
        multiple = math.lcm(multiple, parallel)
    if size % multiple or size > max(sizes, default=0):
        return False
    if any(size - multiple < captured <= size for captured in sizes):
        return True
    # When every size rounds up past the largest, vLLM's V1 runner captures a single decode.
    return config.graph_rule != "v2" and size == multiple and min(sizes) > max(sizes) // multiple * multiple
