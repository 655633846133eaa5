"""The guard beside vLLM's real scheduler: false alarms on legal steps, and misses of planted faults.

    python -m tests.vllm_host.guard_campaign --steps 150000 --seeds 100

Run it in the environment of each release. It exits with 1 after a false alarm or a miss.
"""

import argparse
import random
import sys
from collections import Counter
from dataclasses import replace
from itertools import count, product

from slotwise.client import CacheFaultError, Verifier, connect
from slotwise.vllm import to_step
from slotwise.vllm.adapter.outputs import block_copies, listed_columns
from tests.benchmarks.peer.host import vllm_release
from tests.vllm_host import planted_faults
from tests.vllm_host.cache_contents import CacheContents
from tests.vllm_host.scheduler import CHUNKED, FULL, MAMBA, WINDOW, SchedulerDriver, Setup
from tests.vllm_host.settings import planner_config

DEPTHS = (1, 2, 3) if (vllm_release() or (0, 0)) >= (0, 35) else (1, 2)
COPY_ON_WRITE = Setup((FULL | {"block_size": 32}, MAMBA | {"block_size": 32}), num_blocks=60, prefix_match_unit=8)
CACHES = {
    "full": Setup(num_blocks=50),
    "priority": Setup(num_blocks=50, policy="priority"),
    "window": Setup((FULL, WINDOW)),
    "chunks": Setup((FULL, CHUNKED)),
    "Mamba": Setup((FULL, MAMBA)),
    "window and Mamba, priority": Setup((FULL, WINDOW, MAMBA), num_blocks=120, policy="priority"),
    "copy-on-write": COPY_ON_WRITE,
    "streaming": Setup((FULL, WINDOW), num_blocks=200, streaming=True),
}
DRAFTERS = {"no drafts": {}, "drafts": {"num_spec_tokens": 3}, "EAGLE": {"num_spec_tokens": 3, "eagle": True}}
FAULTS = {
    "a live block freed": (planted_faults.free_a_live_block, CACHES["full"]),
    "a window freed early": (planted_faults.free_a_window_early, CACHES["window"]),
    "a block given twice": (planted_faults.give_a_block_twice, CACHES["window"]),
    "a copy dropped": (planted_faults.drop_a_copy, COPY_ON_WRITE),
    "a block shared with no copy": (planted_faults.share_without_a_copy, COPY_ON_WRITE),
    "a state block shared": (planted_faults.share_a_state_block, CACHES["Mamba"]),
    "a saving copy dropped": (planted_faults.drop_a_saving_copy, COPY_ON_WRITE),
}

_STEPS_TO_PLANT = 600  # A fault may have to wait for a partial hit.
_STEPS_TO_REACH = 100


def legal_setups():
    setups = {
        f"{cache}, {drafter}, depth {depth}": replace(CACHES[cache], depth=depth, **DRAFTERS[drafter])
        for cache, drafter, depth in product(CACHES, DRAFTERS, DEPTHS)
        if (cache, drafter) != ("chunks", "EAGLE")  # vLLM refuses this pair.
    }
    return setups | {"streaming, copy-on-write": replace(COPY_ON_WRITE, num_blocks=120, streaming=True)}


def run_legal(setup, num_steps, num_verified):
    """Counts what happened in `num_steps` steps that schedule something. The first alarm ends the run.

    The first `num_verified` also go to the verifier and to the model of the cache's contents.
    """
    driver = SchedulerDriver(setup)
    config, seen = planner_config(driver), driver.seen
    planner, verifier, contents = connect("embedded", config), Verifier(config), CacheContents(setup.kv_groups)
    for step in driver.steps(10 * num_steps):
        try:
            plan = planner.plan(to_step(step.output, step.num_rejected_tokens))
        except CacheFaultError as error:
            print(f"false alarm: {error.faults[0]}", flush=True)
            seen["false_alarms"] += 1
            break
        if seen["steps"] <= num_verified:
            verifier.check(_json_form(step), plan)
            seen["verified"] += bool(plan.batches)
            seen["wrong_reads"] += len(contents.run(step))
        if seen["steps"] == num_steps:
            break
    seen["lookahead_steps"] = seen["steps"] * (driver.scheduler.num_lookahead_tokens > 0)
    return +seen


def run_fault(name, num_seeds):
    """Counts the seeds by what became of the fault. They take turns over the depths, with and without drafts."""
    plant, cache = FAULTS[name]
    setups = [replace(cache, depth=depth, num_spec_tokens=drafts) for drafts in (0, 3) for depth in DEPTHS]
    configs, outcomes = [setup.vllm_config() for setup in setups[:num_seeds]], Counter()
    for seed in range(num_seeds):
        turn = seed % len(setups)
        outcome = _follow_fault(SchedulerDriver(replace(setups[turn], seed=seed), configs[turn]), plant)
        outcomes[outcome] += 1
        if outcome in ("missed", "false alarm", "wrong read with no fault"):
            print(f"{name}, seed {seed}: {outcome}", flush=True)
    return outcomes


def _follow_fault(driver, plant):
    """A fault is caught if the guard refuses a step no later than the first in which a request reads wrong contents."""
    draw = random.Random(driver.setup.seed)
    planner, contents = connect("embedded", planner_config(driver)), CacheContents(driver.setup.kv_groups)
    armed_at, steps_left, has_alarm = draw.randrange(10, 40), _STEPS_TO_REACH, False
    steps = driver.steps(_STEPS_TO_PLANT + _STEPS_TO_REACH)
    for number in count():
        if number == armed_at:
            plant(driver, draw)
        try:
            step = next(steps, None)
        except AssertionError:  # vLLM has tripped over its own corrupted pool.
            if not driver.seen["planted"]:
                raise
            return "alarm, no victim" if has_alarm else "vLLM stopped first"
        if step is None or not steps_left:
            break
        was_early = has_alarm
        has_alarm = has_alarm or _is_refused(planner, step)
        victims = contents.run(step)
        if not driver.seen["planted"] and (has_alarm or victims):
            return "false alarm" if has_alarm else "wrong read with no fault"
        if victims:
            return "caught early" if was_early else "caught" if has_alarm else "missed"
        steps_left -= bool(driver.seen["planted"])
    return "alarm, no victim" if has_alarm else "harmless" if driver.seen["planted"] else "not planted"


def _is_refused(planner, step):
    try:
        planner.plan(to_step(step.output, step.num_rejected_tokens))
    except CacheFaultError:
        return True
    return False


def _json_form(step):
    output = step.output
    req_ids, outputs, computed, tables, prompts = listed_columns(output)
    requests = [
        {
            "id": req_id,
            "num_computed_tokens": computed[index],
            "num_scheduled_tokens": output.num_scheduled_tokens[req_id],
            "num_prompt_tokens": prompts.get(index),
            "num_output_tokens": outputs[index],
            "num_draft_tokens": len(output.scheduled_spec_decode_tokens.get(req_id, ())),
            "num_rejected_tokens": step.num_rejected_tokens.get(req_id),
            "block_ids" if index in prompts else "new_block_ids": tables[index],
        }
        for index, req_id in enumerate(req_ids)
    ]
    return {"requests": requests, "finished": output.finished_req_ids, "block_copies": block_copies(output)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150_000, help="legal steps, over all setups")
    parser.add_argument("--verified", type=int, default=150, help="steps of each setup that the verifier checks too")
    parser.add_argument("--seeds", type=int, default=100, help="runs for each planted fault")
    parser.add_argument("--only", default="", help="keep the setups and faults whose names contain this")
    options = parser.parse_args()

    setups, total, num_failures = legal_setups(), Counter(), 0
    for seed, (name, setup) in enumerate(setups.items() if options.steps else ()):
        if options.only in name:
            seen = run_legal(replace(setup, seed=seed), -(-options.steps // len(setups)), options.verified)
            print(f"{name}: {dict(seen)}", flush=True)
            total += seen + Counter(setups=1)
    print(f"all legal setups: {dict(total)}", flush=True)
    for name in (name for name in FAULTS if options.seeds and options.only in name):
        outcomes = run_fault(name, options.seeds)
        caught, planted = outcomes["caught"] + outcomes["caught early"], options.seeds - outcomes["not planted"]
        reached = caught + outcomes["missed"]
        print(f"{name}: {caught} caught / {reached} reached / {planted} planted; {dict(outcomes)}", flush=True)
        num_failures += outcomes["false alarm"] + outcomes["wrong read with no fault"] + outcomes["missed"]
    return int(bool(num_failures or total["false_alarms"] or total["wrong_reads"]))


if __name__ == "__main__":
    sys.exit(main())
