"""Reading the shapes that a runner really ran, from the arguments and results of the methods that they pass through."""

from typing import Any

from slotwise.planner.plan import Plan
from slotwise.vllm.adapter.readers import Reader

Found = tuple[list[Any], list[list[str]], bool]


class PlannedInputs(tuple[Any, Any]):
    """What a driven runner's `_prepare_inputs` returns. An observer of that runner takes the passes from the plan."""

    plan: Plan


class Shapes(Reader):
    """This one reads nothing, so the sidecar's model stands in."""

    def __init__(self) -> None:
        super().__init__()
        self.executed: list[Any] = []  # The step's passes, as in the `executed.py` of their layout.
        self.prefill_ids: list[list[str]] = []  # In launch order, where prefills have passes of their own.
        self.is_planned = False  # Whether the step's arrays came from a plan.

    def finish(self) -> Found:
        found = self.executed, self.prefill_ids, self.is_planned
        self.executed, self.prefill_ids, self.is_planned, self.scheduler_output = [], [], False, None
        return found


class FlatShapes(Shapes):
    def __init__(self, runner: Any, is_v2: bool, is_data_parallel: bool) -> None:
        super().__init__()
        self._is_data_parallel = is_data_parallel
        if is_v2:
            self._watch(runner, "prepare_inputs", self._read_v2)
        else:
            self._watch(runner, "_determine_batch_execution_and_padding", self._read_v1)

    def _read_v1(self, result: Any, *_: Any, **__: Any) -> None:
        mode, descriptor = result[:2]
        self._note(mode, descriptor.num_tokens)

    def _read_v2(self, _: Any, *args: Any, **kwargs: Any) -> None:
        # Its place among the arguments differs between releases.
        shape = next(shape for shape in (*args, *kwargs.values()) if hasattr(shape, "cg_mode"))
        self._note(shape.cg_mode, shape.num_tokens)

    def _note(self, mode: Any, num_tokens: int) -> None:
        self.executed.append((mode.name, int(num_tokens), self._is_data_parallel))
        self.scheduler_output = None


class GaudiShapes(Shapes):
    """The runner forms all passes, which gives their loads and needs, then launches each, which gives its shape."""

    def __init__(self, hpu_runner: Any) -> None:
        super().__init__()
        # They differ in some hybrid models. Prompt buckets then count the cache's blocks, and lists the kernel's.
        self._block_size, self._kernel_block_size = hpu_runner.block_size, hpu_runner.attn_block_size
        self._is_contiguous = hpu_runner.use_contiguous_pa
        self._warmed = frozenset(hpu_runner.seen_configs)  # No request has run yet.
        self._prompt_need = 0, 0, 0  # The last lookup's. Most only probe whether two prompts may merge.
        self._decode_needs: list[int] = []
        self._prefills: list[list[Any]] = []
        self._decodes: list[list[Any]] = []
        self._watch(hpu_runner.bucketing_manager, "find_prompt_bucket", self._read_prompt_need)
        self._watch(hpu_runner.bucketing_manager, "find_decode_bucket", self._read_decode_need)
        self._watch(hpu_runner, "_form_prefill_batch", self._read_prefill)
        self._watch(hpu_runner, "_create_decode_input_data", self._read_decode)
        self._watch(hpu_runner, "_check_config", self._read_shape)
        self._watch(hpu_runner, "_prepare_inputs", self._read_plan)

    def start(self, scheduler_output: Any) -> None:
        super().start(scheduler_output)
        self._prefills, self._decodes, self._decode_needs = [], [], []

    def _read_plan(self, planned: Any, *_: Any, **__: Any) -> None:
        if isinstance(planned, PlannedInputs):
            self.is_planned, plan = True, planned.plan
            self.prefill_ids = [batch.req_ids for batch in plan.batches if batch.phase == "prefill"]
            for stats in plan.stats().passes:
                loads = self._prefills if stats.phase == "prefill" else self._decodes
                loads.append([stats.phase, stats.num_reqs, stats.num_tokens, stats.num_blocks, stats.need])

    def _read_prompt_need(self, _: Any, batch_size: int, seq_len: int, ctx: int = 0) -> None:
        self._prompt_need = int(batch_size), int(seq_len), int(ctx)

    def _read_decode_need(self, _: Any, batch_size: int, num_blocks: int, *__: Any, **___: Any) -> None:
        self._decode_needs.append(int(num_blocks))

    def _read_prefill(self, _: Any, contents: Any) -> None:
        ids, scheduled = contents.req_ids, self.scheduler_output.num_scheduled_tokens
        # Data-parallel ranks make up passes to keep in step, and launch them after the real ones.
        if ids and ids[0] in scheduled:
            num_tokens = sum(map(scheduled.__getitem__, ids))  # The runner has padded its own lists in place.
            num_blocks = sum(-(-int(length) // self._block_size) for length in contents.context_lens)
            self._prefills.append(["prefill", len(ids), num_tokens, num_blocks, self._prompt_need])
            self.prefill_ids.append([*ids])

    def _read_decode(
        self, _: Any, num_reqs: int, scheduled: list[int], contexts: Any, __: Any, scheduler_output: Any = None
    ) -> None:
        if scheduler_output is not self.scheduler_output:
            return
        # First the requests' blocks. Then the list's length: up to the highest id, if it is contiguous.
        (num_blocks, needed_blocks, *_), counts = self._decode_needs, scheduled[:num_reqs]
        num_tokens = sum(counts)
        if num_tokens > num_reqs and not self._is_contiguous:  # Each draft has a row, which lists the blocks again.
            num_blocks = int((contexts // self._kernel_block_size + 1) @ counts)
        self._decodes.append(["decode", num_reqs, num_tokens, num_blocks, (num_reqs * max(counts), 1, needed_blocks)])

    def _read_shape(self, _: Any, batch_size: int, seq_len: int, num_blocks: int, metadata: Any, *__: Any) -> None:
        rows, query, entries = int(batch_size), int(seq_len), int(num_blocks)
        is_warmed = ("prompt" if metadata.is_prompt else "decode", rows, query, entries) in self._warmed
        if metadata.is_prompt:
            entries = entries // rows * self._kernel_block_size // self._block_size
        if loads := self._prefills if metadata.is_prompt else self._decodes:
            self.executed.append([*loads.pop(0), (rows, query, entries), is_warmed])
