"""The verifier's own record of requests across steps."""

from collections.abc import Mapping
from typing import Any


class Ledger:
    """Follows accepted steps in their JSON form."""

    def __init__(self) -> None:
        self._requests: dict[str, dict[str, Any]] = {}

    def apply(self, step: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The step's requests in full, as `verify` takes them. Their tables grow in place with later steps."""
        for req_id in step.get("finished") or ():
            self._requests.pop(req_id, None)
        return [self._apply_request(request) for request in step.get("requests") or ()]

    def _apply_request(self, request: Mapping[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in request.items() if value is not None}
        if "block_ids" in given:
            if "num_prompt_tokens" in given:
                self._requests[given["id"]] = {"num_output_tokens": 0}
            given["block_ids"] = [list(table) for table in given["block_ids"]]
        known = self._requests[given["id"]]
        for key in ("block_ids", "num_prompt_tokens", "num_output_tokens"):
            if key in given:
                known[key] = given[key]
        for group, appended in enumerate(given.pop("new_block_ids", ())):
            known["block_ids"][group] += appended
        whole = given | known
        known["num_output_tokens"] = max(known["num_output_tokens"] - given.get("num_rejected_tokens", 0), 0)
        return whole
