"""How /openapi.json describes `POST /v1/plan`, whose body the route reads by itself."""

from typing import Any

from slotwise.planner.config import Config
from slotwise.planner.shape import GRAPH_MODES
from slotwise.planner.step import OPTIONAL_KEYS, REQUIRED_KEYS

_COUNT = {"type": "integer", "minimum": 0}
_EXAMPLE = {
    "config": {"num_blocks": 64, "kv_groups": [{"block_size": 4}]},
    "requests": [
        {"id": "a", "num_prompt_tokens": 4, "num_computed_tokens": 4, "num_scheduled_tokens": 1, "block_ids": [[3, 7]]}
    ],
}


def plan_operation() -> dict[str, Any]:
    config = Config.model_json_schema(ref_template="{model}")
    counts = {key: _COUNT for key in (*REQUIRED_KEYS, *OPTIONAL_KEYS) if key.startswith("num_")}
    request = _object(
        {"id": {"type": "string"}, "block_ids": _list(_list(_COUNT)), **counts},
        ["id", "block_ids", "num_prompt_tokens", *REQUIRED_KEYS],
    )
    agreed = _object({"num_tokens": _COUNT, "graph_mode": {"enum": GRAPH_MODES}}, ["num_tokens", "graph_mode"])
    parts = {"config": _inlined(config, config.pop("$defs")), "requests": _list(request), "agreed": agreed}
    parts["block_copies"] = _list(_list(_COUNT) | {"minItems": 2, "maxItems": 2})
    content = {"application/json": {"schema": _object(parts, ["config"]), "example": _EXAMPLE}}
    refusals = {"400": "A refusal", "413": "The body is too large", "503": "Not ready"}
    return {
        "requestBody": {"required": True, "content": content},
        "responses": {status: {"description": text} for status, text in refusals.items()},
    }


def _object(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _list(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if isinstance(schema, dict):
        resolved = definitions[schema["$ref"]] if "$ref" in schema else schema
        return {key: _inlined(value, definitions) for key, value in resolved.items()}
    return schema
