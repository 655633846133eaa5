"""Bounds on the packed messages of a config. They are generous: pages that are never written cost nothing."""

from slotwise.planner.config import Config
from slotwise.planner.layouts import layout_of
from slotwise.planner.limits import MAX_ID_LENGTH
from slotwise.wire import MAX_MESSAGE_BYTES

_HEADERS = 2**16  # And a multiple of any page size.


def max_request_bytes(config: Config) -> int:
    """A snapshot of full tables with the longest ids. No step that can be planned is larger."""
    per_request = 4 * (16 + len(config.kv_groups) + sum(config.table_widths) + MAX_ID_LENGTH)
    return _in_pages(config.max_tracked_requests * per_request)


def max_plan_bytes(config: Config) -> int:
    return _in_pages(layout_of(config).max_plan_bytes)


def max_worker_bytes(config: Config) -> int:
    """The most that a sidecar can come to hold for a worker: its tables, and each message as shared and as copied."""
    tables = 4 * len(config.kv_groups) * config.max_tracked_requests * max(config.table_widths)
    return tables + 2 * (max_request_bytes(config) + max_plan_bytes(config))


def _in_pages(num_bytes: int) -> int:
    return min(num_bytes + -num_bytes % _HEADERS + _HEADERS, MAX_MESSAGE_BYTES)
