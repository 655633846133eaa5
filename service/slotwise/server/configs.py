"""Reading a caller's config, within the sidecar's limits."""

from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError
from slotwise.server.claims import generating_bytes
from slotwise.server.memory import Memory
from slotwise.wire.sizes import max_worker_bytes


def read_config(values: object, memory: Memory, limit: int) -> Config:
    with memory.claim(generating_bytes(values), "a config's buckets"):
        config = Config.from_dict(values)
    if (needed := max_worker_bytes(config)) > limit:
        problem = f"could come to need {needed} bytes, above the sidecar's --max-worker-bytes of {limit}"
        raise ConfigError(f"{problem}; lower max_model_len or max_tracked_requests", "config")
    return config
