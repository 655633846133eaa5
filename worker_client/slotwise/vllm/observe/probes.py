"""Reading the shapes that a runner really ran, by wrapping the methods that they pass through."""

from collections.abc import Callable
from typing import Any

from slotwise.vllm.observe import logger


class Probe:
    """This one reads nothing, so the sidecar's model stands in."""

    def __init__(self) -> None:
        self._output: Any = None  # Set while a step runs, so that dummy passes between steps are passed over.
        self._ran: list[Any] = []
        self._is_broken = False

    def start(self, scheduler_output: Any) -> None:
        self._output = scheduler_output

    def finish(self) -> list[Any]:
        """The step's passes, with the fields of planner/ran.py."""
        ran, self._ran, self._output = self._ran, [], None
        return [] if self._is_broken else ran

    def _watch(self, owner: Any, name: str, read: Callable[..., None]) -> None:
        """`read` gets the method's result, and then its arguments."""
        if (method := getattr(owner, name, None)) is None:
            self._is_broken = True
            logger.warning("Slotwise models this engine's shapes, since it has no %s", name)
            return
        method = getattr(method, "unwatched", method)  # A runner that is swapped back in has been watched before.

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if self._output is not None and not self._is_broken:
                try:
                    read(result, *args, **kwargs)
                except Exception:
                    self._is_broken = True
                    logger.exception("Slotwise models this engine's shapes from now on, since it cannot read %s", name)
            return result

        vars(watched)["unwatched"] = method
        setattr(owner, name, watched)


class FlatProbe(Probe):
    def __init__(self, runner: Any, is_v2: bool, is_data_parallel: bool) -> None:
        super().__init__()
        self._is_data_parallel = is_data_parallel
        if is_v2:
            self._watch(runner, "prepare_inputs", self._read_v2)
        else:
            self._watch(runner, "_determine_batch_execution_and_padding", self._read_v1)

    def _read_v1(self, result: Any, *_: Any, **__: Any) -> None:
        self._note(result[0], result[1].num_tokens)

    def _read_v2(self, _: Any, *args: Any, **kwargs: Any) -> None:
        # Its place among the arguments differs between releases.
        shape = next(each for each in (*args, *kwargs.values()) if hasattr(each, "cg_mode"))
        self._note(shape.cg_mode, shape.num_tokens)

    def _note(self, mode: Any, num_tokens: int) -> None:
        self._ran.append((mode.name, int(num_tokens), self._is_data_parallel))
        self._output = None


class GaudiProbe(Probe):
    """The runner forms all passes, which gives their loads and needs, then launches each, which gives its shape."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        # They differ in some hybrid models. Prompt buckets then count the cache's blocks, and lists the kernel's.
        self._block_size, self._kernel_block_size = runner.block_size, runner.attn_block_size
        self._is_contiguous = runner.use_contiguous_pa
        self._prompt_need = 0, 0, 0  # The last lookup's. Most only probe whether two prompts may merge.
        self._decode_needs: list[int] = []
        self._prefills: list[list[Any]] = []
        self._decodes: list[list[Any]] = []
        self._watch(runner.bucketing_manager, "find_prompt_bucket", self._read_prompt_need)
        self._watch(runner.bucketing_manager, "find_decode_bucket", self._read_decode_need)
        self._watch(runner, "_form_prefill_batch", self._read_prefill)
        self._watch(runner, "_create_decode_input_data", self._read_decode)
        self._watch(runner, "_check_config", self._read_shape)

    def start(self, scheduler_output: Any) -> None:
        super().start(scheduler_output)
        self._prefills, self._decodes, self._decode_needs = [], [], []

    def _read_prompt_need(self, _: Any, batch_size: int, seq_len: int, ctx: int = 0) -> None:
        self._prompt_need = int(batch_size), int(seq_len), int(ctx)

    def _read_decode_need(self, _: Any, batch_size: int, num_blocks: int, *__: Any, **___: Any) -> None:
        self._decode_needs.append(int(num_blocks))

    def _read_prefill(self, _: Any, contents: Any) -> None:
        ids, scheduled = contents.req_ids, self._output.num_scheduled_tokens
        # Data-parallel ranks make up passes to keep in step, and launch them after the real ones.
        if ids and ids[0] in scheduled:
            num_tokens = sum(map(scheduled.__getitem__, ids))  # The runner has padded its own lists in place.
            num_blocks = sum(-(-int(length) // self._block_size) for length in contents.context_lens)
            self._prefills.append(["prefill", len(ids), num_tokens, num_blocks, self._prompt_need])

    def _read_decode(
        self, _: Any, num_reqs: int, scheduled: list[int], contexts: Any, __: Any, scheduler_output: Any = None
    ) -> None:
        if scheduler_output is not self._output:
            return
        # First the requests' blocks. Then the list's length: up to the highest id, if it is contiguous.
        (num_blocks, needed_blocks, *_), counts = self._decode_needs, scheduled[:num_reqs]
        num_tokens = sum(counts)
        if num_tokens > num_reqs and not self._is_contiguous:  # Each draft has a row, which lists the blocks again.
            num_blocks = int((contexts // self._kernel_block_size + 1) @ counts)
        self._decodes.append(["decode", num_reqs, num_tokens, num_blocks, (num_reqs * max(counts), 1, needed_blocks)])

    def _read_shape(self, _: Any, batch_size: int, seq_len: int, num_blocks: int, metadata: Any, *__: Any) -> None:
        rows, query, entries = int(batch_size), int(seq_len), int(num_blocks)
        if metadata.is_prompt:
            entries = entries // rows * self._kernel_block_size // self._block_size
        if loads := self._prefills if metadata.is_prompt else self._decodes:
            self._ran.append([*loads.pop(0), (rows, query, entries)])
