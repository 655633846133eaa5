"""A snapshot in the JSON form, with which a recording starts in mid-run."""

from itertools import chain
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from slotwise.planner.errors import WireError, first_problem
from slotwise.planner.requests.snapshot import Snapshot, pack_snapshot
from slotwise.planner.settings.fields import Settings
from slotwise.planner.settings.schema import Label, Natural

_StepNumber = Annotated[StrictInt, Field(ge=0, lt=2**62)]
# A request's keys, and the arrays of a snapshot that have them.
_ARRAYS = {
    "fixed_row": "rows",
    "num_prompt_tokens": "num_prompt_tokens",
    "num_output_tokens": "num_output_tokens",
    "num_draft_tokens": "num_draft_tokens",
    "context_len": "context_lens",
    "write_floor": "write_floors",
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Mark(_Strict):
    kv_group: Natural
    column: Natural
    writer: Label | None
    step: _StepNumber


class _Request(_Strict):
    id: Label
    fixed_row: Natural
    block_ids: list[list[Natural]]
    num_prompt_tokens: Natural
    num_output_tokens: Natural
    num_draft_tokens: Natural
    context_len: Natural
    write_floor: Natural
    marks: list[_Mark]


class _State(_Strict):
    num_steps: _StepNumber
    row_order: list[Label]
    requests: list[_Request]


def state_to_dict(snapshot: Snapshot) -> dict[str, Any]:
    ids, columns = snapshot.req_ids, {key: getattr(snapshot, name).tolist() for key, name in _ARRAYS.items()}
    requests: dict[str, dict[str, Any]] = {
        req_id: {"id": req_id, **{key: values[at] for key, values in columns.items()}, "block_ids": tables, "marks": []}
        for at, (req_id, tables) in enumerate(snapshot.tables_by_id().items())
    }
    for (row, group, column, step), writer in zip(snapshot.marks.tolist(), snapshot.writers, strict=True):
        requests[ids[row]]["marks"].append({"kv_group": group, "column": column, "writer": writer, "step": step})
    row_order = [ids[row] for row in snapshot.row_order.tolist()]
    return {"num_steps": snapshot.num_steps, "row_order": row_order, "requests": [*requests.values()]}


def snapshot_from_dict(config: Settings, fields: object) -> bytearray:
    """Checks only the form. Restoring the snapshot checks its values."""
    try:
        state = _State.model_validate(fields)
    except ValidationError as error:
        problem, field = first_problem(error)
        raise WireError(problem, f"state.{field}" if field else "state") from None
    requests, num_groups = state.requests, len(config.kv_groups)
    for request in (request for request in requests if len(request.block_ids) != num_groups):
        raise WireError(f"has {len(request.block_ids)} lists for {num_groups} KV groups", "state.block_ids", request.id)
    rows, tables = {each.id: each.fixed_row for each in requests}, [*chain(*(each.block_ids for each in requests))]
    return pack_snapshot(
        config,
        [each.id for each in requests],
        [(each.fixed_row, at.kv_group, at.column, at.writer, at.step) for each in requests for at in each.marks],
        num_steps=state.num_steps,
        num_blocks=np.reshape([*map(len, tables)], (-1, num_groups)),
        block_ids=[*chain(*tables)],
        row_order=[rows[req_id] for req_id in state.row_order if req_id in rows],
        **{name: [getattr(each, key) for each in requests] for key, name in _ARRAYS.items()},
    )
