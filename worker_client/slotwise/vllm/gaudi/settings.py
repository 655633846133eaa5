"""The config under which vllm-gaudi's runner is driven."""

import os
from functools import cache
from typing import Any

from pydantic import ByteSize, TypeAdapter

from slotwise.planner.config import Config
from slotwise.planner.layouts.padded.cut.costs import is_over_budget
from slotwise.planner.layouts.padded.settings import PaddedSettings, padded_settings_of
from slotwise.planner.settings.bucketing import as_merged
from slotwise.vllm.adapter.config import Settings
from slotwise.vllm.adapter.gaudi_inputs import read_windows
from slotwise.vllm.adapter.gaudi_seam import (
    attention_dimensions,
    require_known_seam,
    uncovered_features,
    warm_shared_prefills,
    warmed_prompts,
)
from slotwise.vllm.adapter.hooks import rank_and_model, worker_runner
from slotwise.vllm.observe.engines import recognise
from slotwise.vllm.observe.log import logger

BUDGET_VARIABLE = "SLOTWISE_PREFILL_MEMORY_BUDGET"
_ALONE = "Slotwise runs each prefill with context alone, since %s"


def driving_config(worker: Any) -> Config:
    config, runner = recognise(worker).config, worker_runner(worker)
    # Whether an unfinished chunk needs its logit is known only once the step is running, so each gets one.
    settings = config.to_dict() | {"always_one_logit": True, "rank": rank_and_model(worker)[0]}
    buckets, sharing = config.prompt_buckets, _sharing(runner)
    if config.merged_prefill and buckets:
        settings["prompt_buckets"] = [*map(as_merged, buckets)]
    elif sharing:
        cold = {bucket for bucket in buckets if bucket[0] > 1 and bucket[2]} - warmed_prompts(runner)
        if any(rows > 1 and blocks for rows, _, blocks in {*buckets} - cold):
            settings["prompt_buckets"] = [*{*buckets} - cold]
        else:
            logger.warning(_ALONE, "no bucket with context and several rows is warmed")
            sharing = {}
    return Config(**settings | sharing)


def prepare_warm_up(worker: Any) -> None:
    """With a budget, have the engine's warm-up take in the shared passes that stay within it."""

    @cache
    def limits() -> PaddedSettings | None:
        try:
            require_known_seam(runner := worker_runner(worker))
            if not any(uncovered_features(runner)) and (sharing := _sharing(runner)):
                return padded_settings_of(Config(**recognise(worker).config.to_dict() | sharing))
        except Exception as error:
            logger.warning(_ALONE, repr(error))
        return None

    if os.environ.get(BUDGET_VARIABLE, "").strip():
        warm_shared_prefills(worker, lambda *bucket: (found := limits()) and not is_over_budget(found, *bucket))


def _sharing(runner: Any) -> Settings:
    if not (text := os.environ.get(BUDGET_VARIABLE, "").strip()):
        return {}
    try:
        budget = int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        budget = 0
    windows = read_windows(runner)
    if not budget:
        logger.warning(_ALONE, f"{BUDGET_VARIABLE} must be a size such as 2GiB, and is {text!r}")
    elif windows.decode_blocks or windows.chunk_blocks:
        logger.warning(_ALONE, "this model has windowed layers")
    else:
        return {"prefill_grouping": "cheapest", "prefill_memory_budget": budget} | attention_dimensions(runner)
    return {}
