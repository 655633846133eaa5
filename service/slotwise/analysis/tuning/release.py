"""`tune --vllm`: fit for a release of vLLM other than the one that an input came from. A trace came from none."""

import re
from collections.abc import Callable
from typing import Any

from slotwise.analysis.split_sizes import as_two_lists
from slotwise.analysis.tuning.tuners import tuner_of
from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError, brief
from slotwise.planner.settings.profiles import TWO_LIST_SETTINGS

_FIRST_WITH_TWO_LISTS = 0, 34


def has_two_lists(release: str) -> bool:
    if not (match := re.match(r"v?(\d{1,4})\.(\d{1,4})(?!\d)", release)):
        raise ConfigError(f"{brief(release)} is not a release such as 0.36", "--vllm")
    return (int(match[1]), int(match[2])) >= _FIRST_WITH_TWO_LISTS


def for_release(
    settings: dict[str, Any], two_lists: bool | None, config_under: Callable[[dict[str, Any]], Config]
) -> dict[str, Any]:
    """`settings`, and whatever more gives an input that many lists of graphs. None leaves the input as it is."""
    if two_lists is None:
        return settings
    given = {name: settings[name] for name in TWO_LIST_SETTINGS if settings.get(name) is not None}
    config = config_under({name: value for name, value in settings.items() if name not in TWO_LIST_SETTINGS})
    if not tuner_of(config).takes_release:
        raise ConfigError(f"has no meaning for profile {config.profile}", "--vllm")
    if two_lists:  # These releases have only the V2 runner.
        lists = {} if config.has_two_graph_lists else as_two_lists(config)
        return settings | {"profile": "cuda-v2", "graph_rule": "v2"} | lists | given
    if given:
        raise ConfigError("belongs to vLLM 0.34 and later, but --vllm names an older release", next(iter(given)))
    one_list = {"capture_sizes": config.capture_sizes, **dict.fromkeys(TWO_LIST_SETTINGS)}
    return settings | one_list if config.has_two_graph_lists else settings
