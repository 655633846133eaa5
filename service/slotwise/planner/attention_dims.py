"""The dimensions of a model's attention, from which the memory of a prefill pass follows."""

from typing import Annotated

from pydantic import Field, StrictBool, model_validator

from slotwise.planner import limits
from slotwise.planner.errors import ConfigError
from slotwise.planner.schema import Positive, Section

Dimension = Annotated[Positive, Field(le=limits.MAX_ATTENTION_DIMENSION)]


class AttentionDims(Section):
    """One rank's share, under tensor parallelism."""

    num_kv_heads: Dimension
    head_size: Dimension
    dtype_bytes: Annotated[Positive, Field(le=8)] = 2
    fused: StrictBool = True
    num_heads: Dimension | None = None

    @model_validator(mode="after")
    def _scores_can_be_sized(self) -> "AttentionDims":
        if not self.fused and self.num_heads is None:
            raise ConfigError("is required for a kernel that is not fused, which keeps scores per head", "num_heads")
        return self
