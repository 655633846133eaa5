"""Generating under limits so tight that all that can go wrong with an index has its chance."""

from slotwise.client import Config, connect
from slotwise.planner.core import Pipeline
from slotwise.planner.requests.delta import RUNNING

TIGHT = {
    "kv_groups": [{"block_size": 8}],
    "num_blocks": 14,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
    "max_model_len": 64,
}


class Witness:
    """Stands between a worker and its planner, and notes what the run included."""

    def __init__(self, planner):
        self._planner, self.config, self.fixed_row = planner, planner.config, planner.fixed_row
        self.report_time, self.report_warm_up = planner.report_time, planner.report_warm_up
        self._known, self.seen = set(), set()
        self._reader = Pipeline(self.config)  # A step keeps its columns packed, and a delta shows them.

    def plan(self, step):
        plan = self._planner.plan(step)
        delta = self._reader.resolve(step)
        self._reader.plan(delta)
        for index, req_id in enumerate(step.req_ids):
            is_admitted = delta.admission[index] != RUNNING
            if req_id not in self._known and delta.num_computed_tokens[index]:
                self.seen.add("prefix hit")
            if req_id in self._known and is_admitted and delta.num_output_tokens[index]:
                self.seen.add("preemption")
            self._known.add(req_id)
        found = {
            "chunked prefill": any(batch.discard_mask.any() for batch in plan.batches),
            "reordering": len(plan.swaps) and plan.req_ids != list(step.req_ids),
            "padding": any(batch.num_tokens_after_padding > batch.num_tokens for batch in plan.batches),
        }
        self.seen.update(filter(found.get, found))
        return plan


def hard_run(model, target, settings, prompts, max_tokens, **options):
    """Returns the outputs, and what the run included."""
    import torch

    from slotwise.paged import PagedWorker, generate

    with connect(target, Config.from_dict(settings), fallback=False, timeout_s=120) as planner:
        witness = Witness(planner)
        worker = PagedWorker(model, witness, **options)
        # Zeros would hide a read of a slot that was never written.
        worker.kv_cache.normal_(std=1000, generator=torch.Generator(model.device).manual_seed(0))
        return generate(worker, prompts, max_tokens), witness.seen
