"""The routes under /debug."""

import io
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from slotwise.planner.counts import StepStats
from slotwise.server.connections import json_in_chunks
from slotwise.server.fault_log import FaultLog
from slotwise.server.groups import Fleet, Group
from slotwise.server.memory import Memory
from slotwise.server.renderings import Renderings
from slotwise.server.unobserved import UnobservedEngine
from slotwise.server.workers import Worker
from slotwise.stats.shapes import shapes_document
from slotwise.views.render import PAGE_POLICY, TEMPLATES
from slotwise.views.time_summary import time_summary

MAX_WORKERS_DRAWN = 32
_MAX_TABS = 12
_DOCUMENT_BYTES = 2**23  # What encoding one histogram may take. A worker's last plans take several times that.
_MAX_UNOBSERVED_DRAWN = 8
_HEADERS = {"Content-Security-Policy": PAGE_POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


class Debug:
    def __init__(self, fleet: Fleet, faults: FaultLog) -> None:
        self._faults = faults
        self._fleet = fleet
        self.grpc_address = ""  # For the page to tell users, once it is bound.
        self.unobserved: Sequence[UnobservedEngine] = ()
        # The templates are compiled now, so that no worker waits for the GIL while that happens.
        for name in ("debug", "base", "faults", "time", "activity", "charts", "batch", "usage"):
            TEMPLATES.get_template(f"{name}.html")

    def page(self, workers: Sequence[Worker], key: str | None = None) -> Iterator[str]:
        """The views of the config with this key. Without one, of the longest-attached worker or else the last step."""
        members = [(worker, worker.group) for worker in workers]
        sizes = Counter(group for _, group in members)
        groups = [*sizes, *sorted(set(self._fleet.groups()) - set(sizes), key=lambda group: -group.last_step_s)]
        chosen = next((group for group in groups if key in (None, group.key)), None)
        # Tabs are in a fixed order, so that they do not move under the pointer as workers come and go.
        tabs = sorted(
            sorted(groups, key=lambda group: group is not chosen)[:_MAX_TABS],
            key=lambda group: (group.config.model, group.key),
        )
        troubled = [worker for worker in workers if worker.last_refusal or worker.warnings]
        members.sort(key=lambda each: (not each[0].last_refusal, not each[0].warnings, each[1] is not chosen))
        return TEMPLATES.get_template("debug.html").generate(
            faults=self._faults.entries(),
            fault_totals=self._faults.totals(),
            chosen=chosen,
            unguarded=chosen and [at for at, group in enumerate(chosen.config.kv_groups) if not group.guarded],
            is_gone=key is not None and chosen is None,
            grpc_address=self.grpc_address,
            tabs=[(group, sizes[group]) for group in tabs],
            num_groups=len(groups),
            activity=chosen and chosen.activity(),
            timed=chosen and time_summary(chosen.shapes.times, chosen.host_us, chosen.lost.read()),
            now_s=time.monotonic(),
            latest=_latest(members, chosen),
            members=members[:MAX_WORKERS_DRAWN],
            num_workers=len(workers),
            num_troubled=len(troubled),
            unobserved=self.unobserved[:_MAX_UNOBSERVED_DRAWN],
            num_unobserved=len(self.unobserved),
        )

    def shapes(self, workers: Sequence[Worker]) -> str:
        sizes, groups = Counter(worker.group for worker in workers), self._fleet.groups()
        for group in groups:
            group.shapes.num_workers = sizes[group]
        return _encoded(shapes_document(group.shapes for group in groups if group.shapes.steps or sizes[group]))

    def routes(self, workers: Callable[[], Sequence[Worker]], memory: Memory) -> APIRouter:
        router, pages, documents = APIRouter(prefix="/debug"), Renderings(), Renderings(most=1)
        describing = threading.Lock()

        @router.get("", response_class=HTMLResponse)
        def page(config: str = "") -> Response:
            """Where the padding comes from."""
            is_known = any(group.key == config for group in self._fleet.groups())
            key = config if is_known else "" if config else None  # All unknown keys share one rendering.
            return HTMLResponse(pages.get(key, lambda: self.page(workers(), key)), headers=_HEADERS)

        @router.get("/", include_in_schema=False)
        async def without_slash() -> Response:
            return RedirectResponse("../debug")  # The router's own redirect would lose a proxy's path prefix.

        @router.get("/shapes")
        def shapes() -> Response:
            """For `slotwise tune`: how often each shape was needed, under each config."""

            def settled() -> Iterator[str]:
                attached = workers()
                with memory.claim(_DOCUMENT_BYTES * len(self._fleet.groups()), "the histograms"):
                    yield self.shapes(attached)

            # An engine that has just come or gone must show at once, for `tune --check`.
            return json_in_chunks(documents.get(frozenset(each.group.key for each in workers()), settled))

        @router.get("/faults/{number}")
        def evidence(number: int) -> Response:
            """A recording from which `slotwise plan` reproduces this fault. Only the first few faults have one."""
            workers()
            for entry in self._faults.entries():
                if entry.number == number and entry.evidence:
                    saved_as = {"Content-Disposition": f'attachment; filename="slotwise-fault-{number}.jsonl"'}
                    return Response(entry.evidence, media_type="application/jsonl", headers=_HEADERS | saved_as)
            raise HTTPException(404, "no evidence is kept under this number")

        @router.get("/workers")
        def describe_workers() -> Response:
            with describing:
                return json_in_chunks(b"".join(_descriptions(workers(), self.unobserved, memory)))

        return router


def _encoded(value: object) -> str:
    """By the encoder that is written in Python. The quick one would hold the GIL until it is done."""
    text = io.StringIO()
    json.dump(value, text, separators=(",", ":"))
    return text.getvalue()


def _descriptions(workers: Sequence[Worker], unobserved: Sequence[UnobservedEngine], memory: Memory) -> Iterator[bytes]:
    yield b'{"workers":['
    size = 0
    for index, worker in enumerate(workers):
        with memory.claim(size + 4 * _DOCUMENT_BYTES, "the list of workers"):
            part = b"," * bool(index) + _encoded(worker.describe()).encode()
        size += len(part)
        yield part
    yield f'],"unobserved":{_encoded([each._asdict() for each in unobserved])}}}'.encode()


def _latest(members: Sequence[tuple[Worker, Group]], chosen: Group | None) -> tuple[int, StepStats] | None:
    """The last step of the group's worker whose step was counted last, or else of any that has run."""
    steps = [(worker, worker.latest) for worker, group in members if group is chosen]
    ran = [(worker.worker_id, stats) for worker, stats in steps if stats]
    return next((each for each in ran if chosen and id(each[1]) == chosen.last_stats_id), ran[0] if ran else None)
