"""The config under which vllm-gaudi's runner is driven."""

import os
from typing import Any

from pydantic import ByteSize, TypeAdapter

from slotwise.planner.config import Config
from slotwise.vllm.adapter.config import Settings
from slotwise.vllm.adapter.gaudi_inputs import read_windows
from slotwise.vllm.adapter.gaudi_seam import attention_dimensions
from slotwise.vllm.adapter.hooks import rank_and_model, worker_runner
from slotwise.vllm.observe.engines import recognise
from slotwise.vllm.observe.log import logger

BUDGET_VARIABLE = "SLOTWISE_PREFILL_MEMORY_BUDGET"
_ALONE = "Slotwise runs each prefill with context alone, since %s"


def driving_config(worker: Any) -> Config:
    config = recognise(worker).config
    # Whether an unfinished chunk needs its logit is known only once the step is running, so each gets one.
    settings = config.to_dict() | {"always_one_logit": True, "rank": rank_and_model(worker)[0]}
    return Config(**settings | _sharing(worker_runner(worker), config))


def _sharing(runner: Any, config: Config) -> Settings:
    if not (text := os.environ.get(BUDGET_VARIABLE, "").strip()):
        return {}
    try:
        budget = int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        budget = 0
    windows, can_group = read_windows(runner), config.merged_prefill or config.max_prefill_batch_size > 1
    if not budget:
        logger.warning(_ALONE, f"{BUDGET_VARIABLE} must be a size such as 2GiB, and is {text!r}")
    elif windows.decode_blocks or windows.chunk_blocks:
        logger.warning(_ALONE, "this model has windowed layers")
    elif not any(
        can_group and blocks and rows + config.merged_prefill > 1 for rows, _, blocks in config.prompt_buckets
    ):
        logger.warning(_ALONE, "no warmed bucket has both context and several rows; raise VLLM_PROMPT_BS_BUCKET_MAX")
    else:
        logger.info("Slotwise lets prefills with context share a pass of up to %d bytes of attention", budget)
        return {"prefill_grouping": "cheapest", "prefill_memory_budget": budget} | attention_dimensions(runner)
    return {}
