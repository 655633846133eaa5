"""The routes under /debug, and what they remember."""

from collections.abc import Callable, Sequence

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from slotwise.planner.config import Config
from slotwise.planner.outline import Outline
from slotwise.server.workers import Worker


class Debug:
    def add(self, config: Config, outline: Outline) -> None:
        """Called by each worker's own thread, after the reply, for every step that the metrics count."""

    def routes(self, workers: Callable[[], Sequence[Worker]]) -> APIRouter:
        router = APIRouter(prefix="/debug")

        @router.get("/workers")
        def describe_workers() -> Response:
            return JSONResponse({"workers": [worker.describe() for worker in workers()]})

        return router
