"""Decide each request's phase, and whether the step is a uniform decode."""

from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import UINT8, Int32s, UInt8s
from slotwise.planner.config import Config
from slotwise.planner.delta import Columns
from slotwise.planner.kernel import kernel
from slotwise.planner.plan import DECODE, EXTEND, PREFILL


class Load(NamedTuple):
    """What a step asks of the device."""

    phases: UInt8s  # [num_reqs], in the order listed
    num_tokens: int
    tokens_by_phase: tuple[int, int, int]
    num_draft_tokens: int
    uniform_decode: bool


def classify(config: Config, step: Columns) -> Load:
    phases = np.empty(len(step.rows), UINT8)
    decode, extend, prefill, drafts, uniform = _classify(
        step.num_prompt_tokens,
        step.num_output_tokens,
        step.num_computed_tokens,
        step.num_scheduled_tokens,
        step.num_draft_tokens,
        config.decode_query_len,
        config.graph_rule == "v2",
        phases,
    )
    return Load(phases, decode + extend + prefill, (decode, extend, prefill), drafts, uniform)


@kernel
def _classify(
    prompt: Int32s,
    output: Int32s,
    computed: Int32s,
    scheduled: Int32s,
    drafts: Int32s,
    decode_query_len: int,
    one_token_extends_only: bool,
    phases: UInt8s,
) -> tuple[int, int, int, int, bool]:
    """Under async drafts `computed` and `output` are too high by the same amount, so neither is corrected."""
    decode = extend = prefill = num_drafts = 0
    uniform = True
    for index in range(len(phases)):
        if computed[index] == 0:
            phases[index] = PREFILL
            prefill += scheduled[index]
            uniform = False
        elif computed[index] < prompt[index] + max(output[index] - 1, 0):
            # The newest output token is never in the cache yet. Anything more that is missing is a replay.
            phases[index] = EXTEND
            extend += scheduled[index]
            uniform &= not one_token_extends_only or scheduled[index] - drafts[index] == 1
        else:
            phases[index] = DECODE
            decode += scheduled[index]
        uniform &= scheduled[index] == decode_query_len
        num_drafts += drafts[index]
    return decode, extend, prefill, num_drafts, uniform
