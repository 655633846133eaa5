"""Times, as a worker reports them and as a recording keeps them."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, StrictInt

MAX_TIMES = 512  # In one message, or on one line of a recording.

_Whole = Annotated[StrictInt, Field(ge=-(2**62), le=2**62)]
_Natural = Annotated[_Whole, Field(ge=0)]
# A step, and its microseconds on the device and on the host. A time that cannot be right is counted, not refused.
StepTime = tuple[_Whole, _Whole | None, _Whole | None]
Times = Annotated[Sequence[StepTime], Field(max_length=MAX_TIMES)]
# The microseconds and the bytes of device memory that capturing or compiling all shapes took.
WarmUpCost = tuple[_Natural, _Natural | None]
