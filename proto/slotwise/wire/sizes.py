"""Bounds on the packed messages of a config. They are generous: pages that are never written cost nothing."""

from slotwise.planner.config import Config
from slotwise.planner.layouts import layout_of
from slotwise.planner.limits import MAX_BLOCK_COPIES, MAX_ID_LENGTH
from slotwise.planner.requests.ownership import MAX_WRITER_BYTES, num_lists
from slotwise.wire import MAX_MESSAGE_BYTES

_HEADERS = 2**16  # And a multiple of any page size.


def max_request_bytes(config: Config) -> int:
    """A snapshot of full tables with the longest ids. No step that can be planned is larger."""
    per_group = 4 + 32 + MAX_WRITER_BYTES + 1  # Its length, and a mark.
    per_request = 4 * (16 + sum(config.table_widths) + MAX_ID_LENGTH) + per_group * len(config.kv_groups)
    return _in_pages(config.max_tracked_requests * per_request + 8 * MAX_BLOCK_COPIES)


def max_plan_bytes(config: Config) -> int:
    return _in_pages(layout_of(config).max_plan_bytes)


def max_worker_bytes(config: Config) -> int:
    """The most that a sidecar can come to hold for a worker: its tables, and each message as shared and as copied."""
    # An entry of a table has two links beside it. A step's new blocks take two words each while they are checked.
    widest, rows = max(config.table_widths), config.max_tracked_requests
    tables = len(config.kv_groups) * (widest * (12 * rows + 8 * config.max_num_seqs) + MAX_WRITER_BYTES * rows)
    tables += 4 * MAX_ID_LENGTH * rows + 4 * num_lists(config)
    return tables + 2 * (max_request_bytes(config) + max_plan_bytes(config))


def _in_pages(num_bytes: int) -> int:
    return min(num_bytes + -num_bytes % _HEADERS + _HEADERS, MAX_MESSAGE_BYTES)
