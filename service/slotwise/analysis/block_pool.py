"""The simulator's KV cache: reference counts, least-recently-used eviction and a prefix cache."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class BlockPool:
    def __init__(self, num_blocks: int, null_block: int | None) -> None:
        self._unused = (block for block in range(num_blocks) if block != null_block)
        self._num_unused = self.capacity = num_blocks - (null_block is not None)
        self._freed: OrderedDict[int, None] = OrderedDict()  # They keep their content until they are taken again.
        self._references: dict[int, int] = {}
        self._block_by_content: dict[Hashable, int] = {}
        self._content_by_block: dict[int, Hashable] = {}

    @property
    def num_free(self) -> int:
        return self._num_unused + len(self._freed)

    def take(self, count: int) -> list[int]:
        blocks = []
        for _ in range(count):
            if self._num_unused:
                block = next(self._unused)
                self._num_unused -= 1
            else:
                block, _ = self._freed.popitem(last=False)
                if block in self._content_by_block:
                    del self._block_by_content[self._content_by_block.pop(block)]
            self._references[block] = 1
            blocks.append(block)
        return blocks

    def release(self, table: list[int]) -> None:
        for block in reversed(table):  # A prefix is worth more than its tail, so the tail is evicted first.
            self._references[block] -= 1
            if not self._references[block]:
                self._freed[block] = None

    def find(self, content: Hashable) -> int | None:
        return self._block_by_content.get(content)

    def remember(self, block: int, content: Hashable) -> None:
        if self._block_by_content.setdefault(content, block) == block:
            self._content_by_block[block] = content

    def count_free(self, blocks: Iterable[int]) -> int:
        return sum(map(self._freed.__contains__, blocks))

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._freed.pop(block, None)
