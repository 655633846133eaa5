"""A worker's config: its settings, completed by their layout and checked against each other."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import model_validator

from slotwise.planner import limits
from slotwise.planner.errors import ConfigError, brief
from slotwise.planner.layouts import foreign_settings, layout_of
from slotwise.planner.settings.fields import Settings, entries_per_request
from slotwise.planner.settings.profiles import PROFILES, TWO_LIST_SETTINGS

AnyConfig = TypeVar("AnyConfig", bound="Config")


class Config(Settings):
    """A worker's settings. Only `num_blocks` has no default; docs/config.md describes each field."""

    def __init__(self, /, **values: Any) -> None:
        from_file = {} if values.get("bucket_file") is None else self._read_bucket_file(values)
        super().__init__(**(values | from_file))

    @staticmethod
    def _read_bucket_file(values: Mapping[str, Any]) -> dict[str, Any]:
        """Only the client's Config does, so that no caller can make the sidecar open a path."""
        raise ConfigError("the sidecar opens no files; send prompt_buckets and decode_buckets", "bucket_file")

    @classmethod
    def from_dict(cls: type[AnyConfig], values: object) -> AnyConfig:
        """Read the JSON form."""
        if not isinstance(values, Mapping):
            raise ConfigError("is required" if values is None else f"must be an object, not {brief(values)}", "config")
        return cls(**{str(key): value for key, value in values.items()})

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, with every default filled in. It leaves out what is unused, and what follows from the rest."""
        implied = ["layout"] if self.layout == PROFILES[self.profile]["layout"] else []
        implied += ["capture_sizes"] if self.has_two_graph_lists else TWO_LIST_SETTINGS
        return self.model_dump(mode="json", exclude={*foreign_settings(self.layout), *implied})

    @model_validator(mode="after")
    def _settings_agree(self) -> "Config":
        for name in foreign_settings(self.layout):
            default = PROFILES[self.profile].get(name, Settings.model_fields[name].default)
            if getattr(self, name) not in (default, ()):
                raise ConfigError(f"has no meaning in the {self.layout} layout of profile {self.profile}", name)
        layout = layout_of(self)
        layout.complete_config()
        _check_indices_fit(self, layout.num_scratch_blocks)
        _check_memory_is_bounded(self)
        return self


def _check_indices_fit(config: Settings, num_scratch_blocks: int) -> None:
    if config.null_block is not None and config.null_block >= config.num_blocks:
        raise ConfigError(f"{config.null_block} is outside the cache of {config.num_blocks} blocks", "null_block")
    for index, group in enumerate(config.kv_groups):
        last_slot = (config.num_blocks + num_scratch_blocks) * group.block_size - 1
        if config.slot_dtype == "int32" and last_slot > limits.INT32_MAX:
            problem = f"slot {last_slot} of KV group {index} overflows int32; lower num_blocks, or use int64"
            raise ConfigError(problem + " where the device can", "slot_dtype")
        if config.num_blocks * group.kernel_blocks_per_block - 1 > limits.INT32_MAX:
            raise ConfigError("kernel block ids overflow int32", f"kv_groups.{index}.kernel_block_size")


def _check_memory_is_bounded(config: Settings) -> None:
    if config.max_tracked_requests < config.max_num_seqs:
        raise ConfigError(f"must be at least max_num_seqs ({config.max_num_seqs})", "max_tracked_requests")
    entries = config.max_tracked_requests * entries_per_request(config.kv_groups, config.max_model_len, config.cp_size)
    if entries > limits.MAX_BLOCK_TABLE_ENTRIES:
        raise ConfigError(
            f"block tables for {config.max_tracked_requests} requests would hold {entries} entries, above the limit "
            f"of {limits.MAX_BLOCK_TABLE_ENTRIES}; lower this, max_num_seqs or max_tracked_requests",
            "max_model_len",
        )
    if len(config.kv_groups) * config.pcp_size * config.max_batch_len > limits.MAX_SLOTS_PER_STEP:
        problem = f"times the KV groups and pcp_size is above the limit of {limits.MAX_SLOTS_PER_STEP}"
        raise ConfigError(problem, "max_num_batched_tokens")
