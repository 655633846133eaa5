"""Bounds on the packed messages of a config. They are generous: pages that are never written cost nothing."""

from slotwise.planner.buckets.largest import largest_arrays
from slotwise.planner.config import Config
from slotwise.planner.limits import MAX_BLOCK_LIST_ENTRIES, MAX_ID_LENGTH, MAX_SLOTS_PER_STEP
from slotwise.wire import MAX_MESSAGE_BYTES

_HEADERS = 2**16  # And a multiple of any page size.


def max_request_bytes(config: Config) -> int:
    """A snapshot of full tables with the longest ids. No step that can be planned is larger."""
    per_request = 4 * (16 + len(config.kv_groups) + sum(config.table_widths) + MAX_ID_LENGTH)
    return _in_pages(config.max_tracked_requests * per_request)


def max_plan_bytes(config: Config) -> int:
    per_request, seqs = 256, config.max_num_seqs
    if config.layout == "padded":
        tokens, blocks = largest_arrays(config)
        arrays = 40 * min(seqs * tokens, MAX_SLOTS_PER_STEP) + 12 * min(seqs * blocks, MAX_BLOCK_LIST_ENTRIES)
    else:
        for_ascend = 4 * (6 + config.cp_size + 4 * config.pcp_size) if config.uses_acl else 0
        arrays = config.max_batch_len * (32 + 8 * len(config.kv_groups) * config.pcp_size + for_ascend)
    return _in_pages(seqs * per_request + arrays)


def max_worker_bytes(config: Config) -> int:
    """The most that a sidecar can come to hold for a worker: its tables, and each message as shared and as copied."""
    tables = 4 * len(config.kv_groups) * config.max_tracked_requests * max(config.table_widths)
    return tables + 2 * (max_request_bytes(config) + max_plan_bytes(config))


def _in_pages(num_bytes: int) -> int:
    return min(num_bytes + -num_bytes % _HEADERS + _HEADERS, MAX_MESSAGE_BYTES)
