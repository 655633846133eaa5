"""From a single list of capture sizes to the two lists of later releases."""

from typing import Any

from slotwise.planner.config import Config
from slotwise.planner.layouts.flat.capture_sizes import decode_request_sizes

ONE_LIST_SETTINGS = ("capture_sizes", "max_cudagraph_capture_size")


def as_two_lists(config: Config) -> dict[str, Any]:
    """The settings that vLLM 0.34 and later make of a single list of capture sizes."""
    decode = decode_request_sizes(config.capture_sizes, config.decode_query_len, config.max_num_seqs)
    lists = {"prefill_cudagraph_capture_token_sizes": config.capture_sizes}
    return dict.fromkeys(ONE_LIST_SETTINGS) | lists | {"decode_cudagraph_capture_request_sizes": decode}
