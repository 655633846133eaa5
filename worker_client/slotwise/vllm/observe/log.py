"""The plugin's logger. It lies under vLLM's own, whose handlers are the only ones in vLLM's processes."""

import logging

logger = logging.getLogger("vllm.slotwise")
