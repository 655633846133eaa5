"""The field types and the base class of every part of a config."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from slotwise.planner import limits
from slotwise.planner.errors import ConfigError, first_problem

Positive = Annotated[StrictInt, Field(ge=1, le=limits.INT32_MAX)]
Natural = Annotated[StrictInt, Field(ge=0, le=limits.INT32_MAX)]
Label = Annotated[str, Field(max_length=limits.MAX_ID_LENGTH)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def __init__(self, /, **values: Any) -> None:
        # Null means "the default", except for the null block, where it means "there is none".
        given = {key: value for key, value in values.items() if value is not None or not self._null_is_default(key)}
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise ConfigError(*first_problem(error)) from None

    @classmethod
    def _null_is_default(cls, key: str) -> bool:
        return key in cls.model_fields and key != "null_block"
