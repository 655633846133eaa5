"""Decide each request's phase, and whether the step is a uniform decode."""

from slotwise.planner.arrays import UInt8s
from slotwise.planner.counts import DECODE, EXTEND, PREFILL
from slotwise.planner.kernel import kernel
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import context_len
from slotwise.planner.stages.workspace import StepSettings


@kernel
def classify(step: Delta, settings: StepSettings, phases: UInt8s) -> bool:
    """Fill `phases`, in the order listed. Returns whether the step is a uniform decode.

    Under async drafts the computed and output counts are too high by the same amount, so neither is corrected.
    """
    uniform = True
    for index in range(len(step.rows)):
        computed, scheduled = step.num_computed_tokens[index], step.num_scheduled_tokens[index]
        drafts = step.num_draft_tokens[index]
        if computed == 0:
            phases[index] = PREFILL
            uniform = False
        elif computed < step.num_prompt_tokens[index] + max(step.num_output_tokens[index] - 1, 0):
            # The newest output token is never in the cache yet. Anything more that is missing is recomputed.
            phases[index] = EXTEND
            uniform &= settings.extends_may_be_uniform
            uniform &= not settings.one_token_extends_only or scheduled - drafts == 1
        else:
            phases[index] = DECODE
        uniform &= scheduled == 1 + settings.num_spec_tokens
    return uniform


@kernel
def runs_as_decode(step: Delta, index: int) -> bool:
    """Past its prompt, with one token besides its drafts. Unlike the phase, this takes in one recomputed token."""
    is_decode: bool = (
        context_len(step, index) >= step.num_prompt_tokens[index]
        and step.num_scheduled_tokens[index] == 1 + step.num_draft_tokens[index]
    )
    return is_decode
