"""Which requests hold each block, and whose blocks others have overwritten.

Workers are not told when a block is freed, so a write to another request's block is no fault in itself. The write
leaves a mark on that holder, and `stages/guard.py` raises the alarm if the holder later runs and needs the block.

Every entry of every table is a node in a doubly linked list of its block's holders. The cost of a step follows the
blocks that it adds and gives up, and not the length of any context.
"""

from typing import Any, NamedTuple

import numpy as np

from slotwise.planner.arrays import Bools, Int32Cube, Int32Grid, Int32s, Int64Grid, UInt8Cube
from slotwise.planner.kernel import guarded_kernel, kernel
from slotwise.planner.requests.window import first_visible_column
from slotwise.planner.settings.fields import Settings

NEXT, PREVIOUS = range(2)
NO_NODE, FIRST = 0, -1  # A node that is in no list has no previous one. The first of a list has FIRST.
MAX_WRITER_BYTES = 128  # A mark keeps this much of its writer's id.
_MAX_LISTS = 2**22


class Ownership(NamedTuple):
    """A node's number is 1 plus its flat index in the state's `block_ids`."""

    null_block: int  # -1 for none.
    prefix_replay_tokens: int
    needs_copies: bool  # Whether a prefix hit that ends inside a block must come with a copy.
    spans: Int32s  # By KV group, as are the next three. The tokens that a block stands for, or 0 if not guarded.
    sliding_windows: Int32s
    chunk_sizes: Int32s
    num_states: Int32s  # The blocks that a recurrent group writes at each step. 0 for attention.
    heads: Int32s  # The first node of each list. Blocks whose low bits are equal share a list.
    links: Int32Grid  # [nodes, 2]
    # By fixed row. A request that is not contested is the only holder of every block that it can still write.
    contested: Bools
    write_floors: Int32s  # Below this position, its writes only restore what the blocks held.
    # [KV groups, fixed rows] What a request needs is always the end of its table, so its highest mark is enough.
    marked_columns: Int32Grid  # 1 plus the column, or 0.
    marked_steps: Int64Grid
    writer_lens: Int32Grid  # 0 for a copy.
    writer_ids: UInt8Cube


def ownership_for(config: Settings, num_entries: int) -> Ownership:
    groups, by_row = config.kv_groups, (len(config.kv_groups), config.max_tracked_requests)
    guarded = [group.guarded for group in groups]
    return Ownership(
        null_block=-1 if config.null_block is None else config.null_block,
        prefix_replay_tokens=config.prefix_replay_tokens,
        needs_copies=config.prefix_match_unit is not None,
        spans=np.where(guarded, config.tokens_per_block, 0).astype(np.int32),
        sliding_windows=np.array([group.sliding_window or 0 for group in groups], np.int32),
        chunk_sizes=np.array([group.attention_chunk_size or 0 for group in groups], np.int32),
        num_states=np.array([group.recurrent * (1 + group.num_speculative_blocks) for group in groups], np.int32),
        heads=np.zeros(num_lists(config), np.int32),
        links=np.zeros((1 + num_entries, 2), np.int32),
        contested=np.zeros(config.max_tracked_requests, np.bool_),
        write_floors=np.zeros(config.max_tracked_requests, np.int32),
        marked_columns=np.zeros(by_row, np.int32),
        marked_steps=np.zeros(by_row, np.int64),
        writer_lens=np.zeros(by_row, np.int32),
        writer_ids=np.zeros((*by_row, MAX_WRITER_BYTES), np.uint8),
    )


def num_lists(config: Settings) -> int:
    return 1 << (min(config.num_blocks, _MAX_LISTS) - 1).bit_length()


def link_all(owners: Ownership, nodes: Any, blocks: Any) -> None:
    """Make the lists anew, from NumPy arrays of all their nodes and those nodes' blocks."""
    lists = blocks & (len(owners.heads) - 1)
    order = np.argsort(lists, kind="stable")
    nodes, lists = nodes[order], lists[order]
    is_first = np.diff(lists, prepend=-1) != 0
    owners.links[nodes, NEXT] = np.where(np.roll(is_first, -1), NO_NODE, np.roll(nodes, -1))
    owners.links[nodes, PREVIOUS] = np.where(is_first, FIRST, np.roll(nodes, 1))
    owners.heads[lists[is_first]] = nodes[is_first]


@kernel
def first_written(owners: Ownership, group: int, context: int, scheduled: int, floor: int, length: int) -> int:
    """A request writes from this column to its table's end, since a drafter writes ahead of the scheduled tokens."""
    column: int = max(context, floor) // owners.spans[group]
    if owners.num_states[group]:
        column = max(min((context + scheduled - 1) // owners.spans[group], length - owners.num_states[group]), 0)
    return column


@kernel
def first_needed(owners: Ownership, group: int, context: int, written: int) -> int:
    """Attention reads from this column on. A recurrent group reads its last state here, and skips to `written`."""
    span = owners.spans[group]
    if owners.num_states[group]:
        return min((context - 1) // span, written) if context else written
    return first_visible_column(context, owners.sliding_windows[group], owners.chunk_sizes[group], span)


@kernel
def node_at(block_ids: Int32Cube, group: int, row: int, column: int) -> int:
    return int(1 + (group * block_ids.shape[1] + row) * block_ids.shape[2] + column)


@kernel
def place_of(block_ids: Int32Cube, node: int) -> tuple[int, int, int]:
    """Its KV group, fixed row and column."""
    table, column = divmod(node - 1, block_ids.shape[2])
    group, row = divmod(table, block_ids.shape[1])
    return group, row, column


@kernel
def first_holder(owners: Ownership, block: int) -> int:
    return int(owners.heads[block & (len(owners.heads) - 1)])


@guarded_kernel
def link(owners: Ownership, block_ids: Int32Cube, node: int, block: int) -> None:
    """The list's first node is then no longer alone. Those behind it have been contested since they were first."""
    if owners.links[node, PREVIOUS] != NO_NODE:
        return
    head = first_holder(owners, block)
    owners.links[node, NEXT], owners.links[node, PREVIOUS] = head, FIRST
    owners.heads[block & (len(owners.heads) - 1)] = node
    if head:
        owners.links[head, PREVIOUS] = node
        owners.contested[place_of(block_ids, head)[1]] = True


@guarded_kernel
def unlink(owners: Ownership, node: int, block: int) -> None:
    after, before = owners.links[node, NEXT], owners.links[node, PREVIOUS]
    if before == NO_NODE:
        return
    if before == FIRST:
        owners.heads[block & (len(owners.heads) - 1)] = after
    else:
        owners.links[before, NEXT] = after
    if after:
        owners.links[after, PREVIOUS] = before
    owners.links[node, PREVIOUS] = NO_NODE
