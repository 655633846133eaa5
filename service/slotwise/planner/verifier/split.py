"""Which of a request's tokens each PCP rank runs."""

from __future__ import annotations

from itertools import accumulate, takewhile
from typing import TYPE_CHECKING

from slotwise.planner.verifier.compare import require
from slotwise.planner.verifier.row import Row

if TYPE_CHECKING:
    from slotwise.planner.config import Config


class Split:
    def __init__(self, config: Config, rows: list[Row]) -> None:
        self._size = size = config.pcp_size
        self.rows = rows
        decodes = list(takewhile(lambda row: _is_decode(config, row), rows))
        self.num_decodes, self.num_decode_tokens = len(decodes), sum(row.scheduled for row in decodes)
        self.lens = [row.scheduled for row in rows]  # Each request's rows on one rank.
        for number in range(self.num_decodes, len(rows)) if size > 1 else ():
            row = rows[number]
            require(not _is_decode(config, row), f"request {row.id!r}: req_ids: under PCP, decodes come first")
            self.lens[number] = (row.scheduled + -row.scheduled % (2 * size)) // size
        self.starts = [0, *accumulate(self.lens)]

    def is_cut(self, number: int) -> bool:
        return self._size > 1 and number >= self.num_decodes

    def offsets(self, number: int, rank: int) -> list[range]:
        """The offsets into a request's tokens that a rank runs: its head and its tail, or else all."""
        if not self.is_cut(number):
            return [range(self.lens[number])]
        chunk = self.lens[number] // 2
        chunks = [range(start, start + chunk) for start in range(0, self._size * self.lens[number], chunk)]
        return [chunks[rank], chunks[-1 - rank]]

    def unpad_mask(self) -> list[bool]:
        mask: list[bool] = []
        for number, row in enumerate(self.rows):
            if self.is_cut(number):
                mask += [True] * row.scheduled + [False] * (self._size * self.lens[number] - row.scheduled)
            else:
                mask += ([True] + [False] * (self._size - 1)) * row.scheduled
        return mask


def _is_decode(config: Config, row: Row) -> bool:
    if config.order == "decode_first":
        return row.fits_decode_pass
    return row.scheduled <= config.decode_threshold and (config.order == "three_region" or row.sent >= row.prompt)
