"""The load that a config's shapes pad most, among all that it allows and they cover."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from slotwise.analysis.tuning.ladder import Reach
from slotwise.analysis.tuning.score import lookup_of
from slotwise.planner.config import Config
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from slotwise.planner.settings.bucketing import Bucket, ceil_div

# What is padded, by what factor, the need and its shape.
_Case = tuple[str, float, Bucket | int, Bucket | int]


def worst_padding(config: Config) -> dict[str, dict[str, Any]]:
    """A factor is padded over real. A prompt counts as at least one block long, since no bucket is shorter."""
    worst: dict[str, dict[str, Any]] = {}
    cases = _flat_cases(config) if config.layout == "flat" else (*_prompt_cases(config), *_decode_cases(config))
    for name, factor, need, shape in cases:
        if name not in worst or factor > worst[name]["factor"]:
            worst[name] = {"factor": factor, "need": need, "shape": shape}
    return worst


def _flat_cases(config: Config) -> Iterator[_Case]:
    dispatcher = Dispatcher(config)
    for below, uniform in product([0, *dispatcher.thresholds()], (False, True)):
        unit = config.decode_query_len if uniform else 1
        shape = dispatcher.dispatch(need := below - below % unit + unit, uniform)
        if not shape.reason:
            yield "tokens", shape.num_tokens_after_padding / need, need, shape.num_tokens_after_padding


def _prompt_cases(config: Config) -> Iterator[_Case]:
    """For a prompt that runs alone. Its keys are its context and its query."""
    look_up, reach = lookup_of(config), Reach(config)
    size, buckets = reach.block_size, config.prompt_buckets
    for query, blocks in product(_just_above(buckets, 1, 1), _just_above(buckets, 2, 0)):
        shape, is_warmed = look_up("prefill", need := (1, query, blocks))
        if is_warmed and query <= reach.query and blocks <= reach.context_blocks(query):
            yield "prompt_tokens", shape[0] * shape[1] / max(query, size), need, shape
            keys = shape[0] * (shape[2] * size + shape[1])
            yield "prompt_keys", keys / (blocks * size + max(query, size)), need, shape


def _decode_cases(config: Config) -> Iterator[_Case]:
    look_up, reach = lookup_of(config), Reach(config)
    buckets, per_row = config.decode_buckets, ceil_div(reach.length, reach.block_size)
    for least_rows, least_blocks in product(_just_above(buckets, 0, 1), _just_above(buckets, 2, 1)):
        rows = least_rows if config.contiguous_pa else max(least_rows, ceil_div(least_blocks, per_row))
        blocks = max(least_blocks, rows)
        shape, is_warmed = look_up("decode", need := (rows, 1, blocks))
        if is_warmed and rows <= reach.decode_rows * config.decode_query_len and blocks <= shape[2]:
            yield "decode_rows", shape[0] / rows, need, shape
            yield "decode_blocks", shape[2] / blocks, need, shape


def _just_above(buckets: tuple[Bucket, ...], axis: int, least: int) -> list[int]:
    """The least of each run of needs that the lookup treats alike."""
    return sorted({least, *(bucket[axis] + 1 for bucket in buckets)})
