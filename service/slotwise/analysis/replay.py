"""Run a workload through a planner, and verify every plan."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from slotwise.analysis.checking import plan_as_run
from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.recording import at_line
from slotwise.analysis.workloads import Workload, as_the_engine_runs
from slotwise.client import CacheFaultError, VerificationError, Verifier, connect
from slotwise.planner.core import Pipeline
from slotwise.planner.layouts import layout_of
from slotwise.planner.requests.snapshot import Snapshot, take_snapshot
from slotwise.planner.requests.snapshot_json import state_to_dict
from slotwise.stats.tally import Tally
from slotwise.views.activity import Activity

# Generous, since nothing waits on a replay and the machine may be busy.
_TIMEOUT_S = 15


def replay(
    workload: Workload, target: str | None, on_step: Callable[[], None], activity: Activity | None = None
) -> dict[str, Any]:
    """The report in its JSON form. Without a target, a sidecar is started and its /metrics checked.

    A new `activity` can be given, to draw the steps from afterwards.
    """
    config, tally = workload.config, activity.tally if activity else Tally()
    latencies_s: list[float] = []
    served, num_steps, num_faults = Tally(), 0, 0
    with ExitStack() as stack:
        sidecar = None if target else stack.enter_context(local_sidecar())
        address = sidecar.target if sidecar else str(target)
        planner = stack.enter_context(connect(address, config, fallback=False, timeout_s=_TIMEOUT_S))
        if workload.snapshot:
            planner._restore(workload.snapshot)
        verifier, stats_of = _verifier_from(planner._local), as_the_engine_runs(workload)
        for line, fields, step in workload.steps():
            with at_line(line):
                started = time.perf_counter()
                try:
                    plan = planner.plan(step)
                except CacheFaultError as error:
                    if line is None:  # The simulator must make none.
                        raise
                    # The recorded engine ran this step, so the mirror takes it in. The sidecar then asks for the state.
                    plan, num_faults = plan_as_run(planner._local, step)[0], num_faults + len(error.faults)
                    verifier = _verifier_from(planner._local)
                else:
                    latencies_s.append(time.perf_counter() - started)
                    served.add(plan.stats())
                    try:
                        verifier.check(fields, plan)
                    except VerificationError as error:
                        raise VerificationError(f"the plan of step {plan.number} is wrong: {error}") from None
            num_steps += 1
            if activity:
                simulation = workload.simulation()
                activity.add(stats_of(fields, plan), simulation["seconds"] if simulation else None)
            else:
                tally.add(stats_of(fields, plan))
            on_step()
        if sidecar:
            require_agreement(served, sidecar.scrape())

    layout = layout_of(config)
    block_padding = {"padding_kv_blocks": tally.padding_kv_blocks} if layout.pads_blocks else {}
    at_risk = {"bucket_misses": tally.bucket_misses, "over_budget": tally.over_budget} if layout.has_buckets else {}
    num_passes = sum(tally.forward_passes.values())
    p50, p99 = np.percentile(latencies_s or [0], [50, 99]) * 1e6
    return {
        "requests": workload.num_requests,
        "steps": num_steps,
        "steps_verified": len(latencies_s),  # A wrong plan ends the replay.
        "cache_faults": num_faults,
        "composition": tally.steps,
        "mean_rows": round(tally.batch_rows.total / max(num_passes, 1), 2),
        "tokens": tally.tokens,
        "kv_blocks": tally.kv_blocks,
        "padding_tokens": {cause: tally.padding_tokens[cause] for cause in layout.causes},
        **block_padding,
        **at_risk,
        "waste": tally.waste(config),
        "forward_passes": {
            mode: sum(count for (each, _), count in tally.forward_passes.items() if each == mode)
            for mode, _ in tally.forward_passes
        },
        "steps_without_graph": tally.without_graph,
        "swaps": tally.swaps,
        "latency_us": {"p50": round(p50, 1), "p99": round(p99, 1)},
        "metrics_checked": sidecar is not None,
        "trace": workload.summary,
        "simulation": workload.simulation(),
        "config": config.to_dict(),
    }


def _verifier_from(mirror: Pipeline) -> Verifier:
    verifier = Verifier(mirror.config)
    verifier._resume(state_to_dict(Snapshot(mirror.config, take_snapshot(mirror.state))))
    return verifier


def require_agreement(tally: Tally, samples: dict[tuple[str, ...], float]) -> None:
    """A sidecar that served only this replay must have counted what its worker did."""
    totals: dict[tuple[str, ...], int] = {
        ("slotwise_reorder_swaps_total",): tally.swaps,
        ("slotwise_over_budget_total",): tally.over_budget,
    }
    for name in ("steps", "tokens", "kv_blocks", "padding_tokens", "padding_kv_blocks", "bucket_misses"):
        totals |= {(f"slotwise_{name}_total", label): count for label, count in getattr(tally, name).items()}
    for (mode, reason), count in tally.forward_passes.items():
        totals["slotwise_forward_passes_total", mode, reason or "none"] = count
    for key, total in totals.items():
        if samples.get(key) != total:
            raise VerificationError(
                f"/metrics has {samples.get(key)} for {' '.join(key)}, but the plans add up to {total}"
            )
