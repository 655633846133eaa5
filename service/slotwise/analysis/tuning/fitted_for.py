"""The settings that a fit depends on: which inputs may be merged, and what `--check` compares."""

from collections.abc import Mapping
from typing import Any

from slotwise.analysis.tuning.tuners import tuner_of
from slotwise.planner.config import Config

_SHARED = ("layout", "profile", "model", "max_num_seqs", "max_num_batched_tokens", "num_spec_tokens", "graph_mode")


def fitted_for(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in _SHARED} | tuner_of(config).fitted_for()


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """A config that names no model agrees with any model."""
    pairs = {name: (value, other[name]) for name, value in one.items() if name in other and other[name] != value}
    return {name: pair for name, pair in pairs.items() if name != "model" or all(pair)}
