"""Pick a flat batch's padded shape and graph. `dispatcher.py` runs the same kernels uncompiled."""

from typing import NamedTuple

from slotwise.planner.arrays import Int64s
from slotwise.planner.counts import PADDING_TOKENS
from slotwise.planner.kernel import address_of, kernel, store
from slotwise.planner.requests.delta import Delta
from slotwise.planner.shape import (
    ABOVE_MAX_SIZE,
    ATTENTION_STATE,
    DATA_PARALLEL,
    EAGER,
    FULL,
    GRAPHS_DISABLED,
    HAS_GRAPH,
    NO_DECODE_GRAPH,
    NOT_UNIFORM_DECODE,
)
from slotwise.planner.stages import faults
from slotwise.planner.stages.faults import NOTHING, Finding


class Graphs(NamedTuple):
    """A config's graphs: FULL ones for uniform decodes, and general ones for any batch. Sizes are in tokens."""

    decode_sizes: Int64s
    general_sizes: Int64s
    largest_size: int
    is_enabled: bool
    has_decode_graphs: bool
    general_mode: int
    max_general_reqs: int  # A general graph fixes the number of requests, up to this. 0 if it does not.
    decode_query_len: int
    alignment: int  # Every batch is padded to a multiple of this.
    max_batch_len: int
    proposal: Int64s  # The last step's own Choice, and whether it was a uniform decode.


# Graph mode, reason, padded tokens, and padded requests or 0 where the graph does not fix them.
Choice = tuple[int, int, int, int]


@kernel
def choose(graphs: Graphs, num_tokens: int, uniform_decode: bool, state_allows_graph: bool) -> Choice:
    """How a load runs without other ranks."""
    aligned = num_tokens + -num_tokens % graphs.alignment
    if not graphs.is_enabled:
        return EAGER, GRAPHS_DISABLED, aligned, 0
    if not state_allows_graph:
        return EAGER, ATTENTION_STATE, aligned, 0
    size = _smallest_fit(graphs.decode_sizes, num_tokens) if uniform_decode else 0
    if size:
        return FULL, HAS_GRAPH, size, size // graphs.decode_query_len
    size = _smallest_fit(graphs.general_sizes, num_tokens)
    if size:
        return graphs.general_mode, HAS_GRAPH, size, min(size, graphs.max_general_reqs)
    if num_tokens > graphs.largest_size:
        return EAGER, ABOVE_MAX_SIZE, aligned, 0
    return EAGER, NO_DECODE_GRAPH if uniform_decode else NOT_UNIFORM_DECODE, aligned, 0


@kernel
def choose_for_step(
    step: Delta, graphs: Graphs, num_tokens: int, uniform_decode: bool, state_allows_graph: bool, counts: Int64s
) -> tuple[Finding, Choice]:
    """This rank's own choice, or the one on which the ranks agreed. Counts one rank's padding for each of the two."""
    # An idle rank proposes one dummy decode, which holds no other rank back.
    load = num_tokens or graphs.decode_query_len
    own = choose(graphs, load, uniform_decode, state_allows_graph)
    store((*own, load, uniform_decode), address_of(graphs.proposal))
    finding: Finding = NOTHING
    choice = own
    if step.agreed_tokens:
        finding, choice = _follow(graphs, step.agreed_mode, step.agreed_tokens, num_tokens, uniform_decode, own[1])
    padding = choice[2] - num_tokens if num_tokens or step.agreed_tokens else 0
    for_graph = min(own[2] - num_tokens, padding) if num_tokens else 0
    counts[PADDING_TOKENS], counts[PADDING_TOKENS + 1] = for_graph, padding - for_graph
    return finding, choice


@kernel
def _follow(
    graphs: Graphs, mode: int, size: int, num_tokens: int, uniform_decode: bool, own_reason: int
) -> tuple[Finding, Choice]:
    """The shape on which the ranks agreed, provided that this rank can run it."""
    fault, reason, num_reqs = faults.SOUND, HAS_GRAPH, 0
    if not num_tokens <= size <= graphs.max_batch_len:
        fault = faults.AGREED_OUTSIDE
    elif size % graphs.alignment:
        fault = faults.AGREED_UNALIGNED
    elif mode == EAGER:
        reason = own_reason or DATA_PARALLEL
    elif own_reason == ATTENTION_STATE:
        fault = faults.AGREED_STATE_HAS_NO_GRAPH
    elif mode == FULL and graphs.has_decode_graphs:
        num_reqs = size // graphs.decode_query_len
        if not uniform_decode:
            fault = faults.AGREED_NOT_UNIFORM
        elif _smallest_fit(graphs.decode_sizes, size) != size:
            fault = faults.AGREED_NOT_CAPTURED
    elif mode == graphs.general_mode and _smallest_fit(graphs.general_sizes, size) == size:
        num_reqs = min(size, graphs.max_general_reqs)
    else:
        fault = faults.AGREED_NOT_CAPTURED
    return (fault, -1, num_tokens, size, graphs.max_batch_len), (mode, reason, size, num_reqs)


@kernel
def _smallest_fit(sizes: Int64s, num_tokens: int) -> int:
    """0 if none is large enough."""
    at, end = 0, len(sizes)
    while at < end:
        middle = (at + end) // 2
        at, end = (middle + 1, end) if sizes[middle] < num_tokens else (at, middle)
    size: int = sizes[at] if at < len(sizes) else 0
    return size
