"""The config that Slotwise reads from a driven scheduler's engine."""

from slotwise.client import Config
from slotwise.vllm.adapter.config import cache_settings, graph_settings


def planner_config(driver):
    engine, setup = driver.vllm_config, driver.setup
    settings = cache_settings(engine, driver.kv_cache_config) | graph_settings(engine)
    if "async_scheduling_depth" in Config.model_fields and setup.depth > 2:
        settings["async_scheduling_depth"] = setup.depth
    return Config(**settings | {"async_spec": setup.depth > 1 and setup.num_spec_tokens > 0})
