"""The config under which a running worker is observed. Shapes are settled in warm-up, so this waits for a step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError
from slotwise.vllm.adapter.config import Settings, groups_with_slots
from slotwise.vllm.adapter.results import max_drafts_in_flight
from slotwise.vllm.adapter.runners import UnknownEngineError, is_first_rank, read_runner
from slotwise.vllm.observe.probes import Probe
from slotwise.vllm.observe.sampler import Sampling
from slotwise.wire.observed import is_comparable

__all__ = ["Engine", "UnknownEngineError", "is_first_rank", "recognise"]

_NOT_FULL_ATTENTION = {"recurrent", "sliding_window", "attention_chunk_size"}


class Engine(NamedTuple):
    name: str
    config: Config
    kept_groups: list[int] | None  # vLLM's KV groups that the config has, or None for all.
    probe: Callable[[], Probe] | None
    gaps: list[str]  # What Slotwise does not model.
    sampling: Sampling | None  # None where the runner's arrays cannot be compared.
    unguarded: list[int]  # These and the next are vLLM's KV groups.
    uncompared: list[int]


def recognise(worker: Any) -> Engine:
    name, settings, all_groups, shapes, arrays, gaps = read_runner(worker)
    groups = {index: group for index, group in enumerate(all_groups) if group}
    is_gaudi = settings["profile"] == "gaudi"
    if is_gaudi:
        full = (index for index, group in groups.items() if not group.keys() & _NOT_FULL_ATTENTION)
        groups = {index: groups[index] | {"sharded": True} for index in [*full][:1]}
        if not groups:
            raise UnknownEngineError("on Gaudi it needs a KV group of full attention")
    try:
        config = _config(settings, groups)
    except ConfigError:
        if is_gaudi:
            raise
        # Such as tables above the sidecar's limit. A flat batch's shape does not depend on its blocks.
        config, groups = _config(settings, {}), {}
    is_whole = len(groups) == len(all_groups)
    if not is_whole:
        gaps.append("some of this model's KV groups: their blocks are not counted")
    probe = None if shapes is None else lambda: Probe(shapes())
    guarded = {index for index, group in groups.items() if group.get("guarded", True)}
    with_slots = groups_with_slots(worker.model_runner)
    compared = {index: kept for kept, index in enumerate(groups) if index in with_slots and is_comparable(config, kept)}
    unguarded, uncompared = (sorted({*range(len(all_groups))} - {*each}) for each in (guarded, compared))
    slack = max_drafts_in_flight(worker)
    # Gaudi's runner takes the scheduler's counts as they come, so under async drafts its positions are not ours.
    sampling = Sampling(arrays, compared, slack) if arrays and not (is_gaudi and slack) else None
    return Engine(
        name, config, None if groups and is_whole else [*groups], probe, gaps, sampling, unguarded, uncompared
    )


def _config(settings: Settings, groups: dict[int, Settings]) -> Config:
    empty = {"recurrent": True, "block_size": settings["max_model_len"]}
    return Config(**settings | {"kv_groups": [*groups.values()] or [empty]})
