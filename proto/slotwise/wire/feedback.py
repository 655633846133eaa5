"""What a driven worker tells the sidecar about steps that it has run. It travels as JSON, between two steps."""

from pydantic import ValidationError

from slotwise.planner.errors import WireError, first_problem
from slotwise.planner.settings.schema import Natural, Section
from slotwise.wire.times import Times, WarmUpCost

MAX_FEEDBACK_BYTES = 2**15  # The most times fit in this, at their longest.


class Feedback(Section):
    """Each count is since the last feedback."""

    num_prepared: Natural = 0  # Steps that a stock runner ran from the plan's arrays.
    num_left_to_engine: Natural = 0  # Steps for which it made its own.
    times: Times = ()
    warm_up: WarmUpCost | None = None


def read_feedback(data: bytes | bytearray) -> Feedback:
    if len(data) > MAX_FEEDBACK_BYTES:
        raise WireError(f"is above the limit of {MAX_FEEDBACK_BYTES} bytes", "feedback")
    try:
        return Feedback.model_validate_json(data)
    except ValidationError as error:
        raise WireError(first_problem(error)[0], "feedback") from None
