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
        method = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if self._output is not None and not self._is_broken:
                try:
                    read(result, *args, **kwargs)
                except Exception:
                    self._is_broken = True
                    logger.exception("Slotwise models this engine's shapes from now on, since it cannot read %s", name)
            return result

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
    """The runner forms all passes, which gives their needs, then launches each, which gives its shape."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self._block_size = runner.block_size
        self._prompt_need = 0, 0, 0  # The last lookup's. Most only probe whether two prompts may merge.
        self._prefills: list[list[Any] | None] = []
        self._decode_lookups: list[tuple[int, int]] = []
        self._watch(runner.bucketing_manager, "find_prompt_bucket", self._read_prompt_need)
        self._watch(runner.bucketing_manager, "find_decode_bucket", self._read_decode_need)
        self._watch(runner, "_form_prefill_batch", self._read_prefill)
        self._watch(runner, "_check_config", self._read_shape)

    def start(self, scheduler_output: Any) -> None:
        super().start(scheduler_output)
        self._prefills, self._decode_lookups = [], []

    def _read_prompt_need(self, _: Any, batch_size: int, seq_len: int, ctx: int = 0) -> None:
        self._prompt_need = int(batch_size), int(seq_len), int(ctx)

    def _read_decode_need(self, _: Any, batch_size: int, num_blocks: int, *__: Any, **___: Any) -> None:
        self._decode_lookups.append((int(batch_size), int(num_blocks)))

    def _read_prefill(self, _: Any, contents: Any) -> None:
        if not contents.req_ids:
            return
        num_blocks = sum(-(-int(length) // self._block_size) for length in contents.context_lens)
        load = ["prefill", len(contents.req_ids), sum(map(len, contents.token_ids)), num_blocks, self._prompt_need]
        # Data-parallel ranks make up passes to keep in step.
        self._prefills.append(load if contents.req_ids[0] in self._output.num_scheduled_tokens else None)

    def _read_shape(self, _: Any, batch_size: int, seq_len: int, num_blocks: int, metadata: Any, *__: Any) -> None:
        rows, query, entries = int(batch_size), int(seq_len), int(num_blocks)
        if metadata.is_prompt:
            if self._prefills and (load := self._prefills.pop(0)):
                self._ran.append([*load, (rows, query, entries // rows)])
            return
        num_tokens = sum(self._output.num_scheduled_tokens.values()) - sum(each[2] for each in self._ran)
        if num_tokens:
            # First the requests and their blocks. Then the list's length: up to the highest id, if it is contiguous.
            (num_reqs, real_blocks), (_, needed_blocks), *_ = self._decode_lookups
            drafts = self._output.scheduled_spec_decode_tokens.values()
            rows_each = 1 + max(map(len, drafts), default=0) if num_tokens > num_reqs else 1
            need = num_reqs * rows_each, 1, needed_blocks
            real_blocks = real_blocks * num_tokens // num_reqs
            self._ran.append(["decode", num_reqs, num_tokens, real_blocks, need, (rows * query, 1, entries)])
