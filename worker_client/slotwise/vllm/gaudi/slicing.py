"""Keeping sliced attention away from a tuned bucket file.

Under its pad strategy vllm-gaudi slices attention, and masks only as much padding as that strategy would make. It does
so even with a bucket file, whose buckets can pad more, and then attends to the padding.
"""

from collections.abc import MutableMapping
from pathlib import Path

from slotwise.vllm.observe.log import logger
from slotwise.wire import SLICING, TUNED_HEADER

_MAX_BYTES = 2**24


def guard_bucket_file(environ: MutableMapping[str, str]) -> None:
    """Call this before the engine reads its variables."""
    try:
        with Path(environ["VLLM_BUCKETING_FROM_FILE"]).open("rb") as file:
            is_tuned = TUNED_HEADER.encode() in file.read(_MAX_BYTES)
    except (KeyError, OSError):  # The engine says so itself if it cannot read the file.
        return
    if is_tuned and environ.get(SLICING, "").lower() not in ("false", "0"):
        if SLICING in environ or environ.get("VLLM_BUCKETING_STRATEGY") == "pad":
            logger.warning("Slotwise turns sliced attention off, since it gives wrong results with tuned buckets")
        environ[SLICING] = "false"
