"""The config that Slotwise reads from a driven scheduler's engine."""

from slotwise.client import Config
from slotwise.vllm.adapter.config import cache_settings, graph_settings


def planner_config(driver):
    engine, setup = driver.vllm_config, driver.setup
    settings = cache_settings(engine, driver.kv_cache_config) | graph_settings(engine)
    settings["prefix_match_unit"] = setup.prefix_match_unit
    async_spec = setup.depth > 1 and setup.num_spec_tokens > 0
    return Config(**settings | {"async_spec": async_spec, "async_scheduling_depth": max(setup.depth, 2)})
