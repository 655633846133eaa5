"""vllm-gaudi's bucket variables, as settings."""

import os
from collections.abc import Mapping
from typing import Any

from slotwise.planner.errors import ConfigError, brief
from slotwise.planner.settings.bucketing import Axis, Bucketing

_AXES = [name for name, field in Bucketing.model_fields.items() if field.annotation is Axis]
_STRATEGIES = ("exp", "lin", "pad")
_HEEDED_BY_EXP = ("VLLM_PROMPT_QUERY_BUCKET_MIN", "VLLM_PROMPT_CTX_BUCKET_MAX")
# Only lazy mode has graphs to bypass. Otherwise each shape is compiled, which is this rule without a limit.
NEVER_BYPASSED = {"graph_bypass": "padded_tokens"}


def read_gaudi_env(environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Config settings that give the buckets which vllm-gaudi warms under these variables.

    Nothing else in Slotwise reads them.
    """
    # A bucket at the axis's max would be better, but the device has not warmed it.
    bucketing: dict[str, Any] = {"strategy": _strategy(environ), "lin_includes_max": False}
    bucketing |= {axis: _axis(environ, axis) for axis in _AXES}
    if _is_true(environ.get("PT_HPU_SDPA_QKV_SLICE_MODE_FWD", "")):
        bucketing["slice_size"] = _number(environ, "PT_HPU_SDPA_BC_FACTOR", 1) or 1024
        bucketing["slice_threshold"] = _number(environ, "VLLM_FUSEDSDPA_SLIDE_THLD", 0)
    settings: dict[str, Any] = {"profile": "gaudi", "bucketing": bucketing}
    if not is_lazy(environ):
        settings |= NEVER_BYPASSED
    for setting in ("merged_prefill", "contiguous_pa"):
        if (value := environ.get(f"VLLM_{setting.upper()}")) is not None:
            settings[setting] = _is_true(value)
    if rows := _number(environ, "VLLM_PROMPT_BS_BUCKET_MAX", 1):
        settings["max_prefill_batch_size"] = rows
    if (path := environ.get("VLLM_BUCKETING_FROM_FILE")) and bucketing["strategy"] != "none":
        settings["bucket_file"] = path
    return settings


def is_lazy(environ: Mapping[str, str]) -> bool:
    return environ.get("PT_HPU_LAZY_MODE", "0") != "0"


def _strategy(environ: Mapping[str, str]) -> str:
    if not _is_true(environ.get("VLLM_ENABLE_BUCKETING", "true")):
        return "none"
    strategy = environ.get("VLLM_BUCKETING_STRATEGY", "exp")
    if strategy not in _STRATEGIES:
        raise ConfigError(f"{brief(strategy)} is not one of {', '.join(_STRATEGIES)}", "VLLM_BUCKETING_STRATEGY")
    if "VLLM_EXPONENTIAL_BUCKETING" in environ:
        return "exp" if _is_true(environ["VLLM_EXPONENTIAL_BUCKETING"]) else "lin"
    return strategy


def _axis(environ: Mapping[str, str], axis: str) -> dict[str, int]:
    overrides, strategy = {}, _strategy(environ)
    for bound in Axis.model_fields if strategy == "pad" else ("min", "step", "max"):
        name = f"VLLM_{axis}_BUCKET_{bound}".upper()
        if strategy not in ("lin", "pad") and name not in _HEEDED_BY_EXP:
            continue
        if name not in environ and strategy != "exp":
            name = name.replace("PROMPT_QUERY", "PROMPT_SEQ")
        if (value := _number(environ, name, int(bound == "step"))) is not None:
            overrides[bound] = value
    return overrides


def _number(environ: Mapping[str, str], name: str, least: int) -> int | None:
    if name not in environ:
        return None
    try:
        value = int(environ[name])
    except ValueError:
        raise ConfigError(f"must be a whole number, not {brief(environ[name])}", name) from None
    if value < least:
        raise ConfigError(f"must be at least {least}, not {brief(value)}", name)
    return value


def _is_true(value: str) -> bool:
    return value.lower() in ("true", "t", "1", "yes", "y", "on")
