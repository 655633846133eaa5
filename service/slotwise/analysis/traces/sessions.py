"""AIPerf's sessions. A row holds only what a turn adds, and a turn may start some time after the last one has ended."""

import math

import numpy as np

from slotwise.analysis.pace import Pace
from slotwise.analysis.traces.columns import Columns
from slotwise.planner.errors import FileError
from slotwise.planner.limits import INT32_MAX


def opens_a_session(columns: Columns) -> np.ndarray:
    """For each request. One that has no session is a session by itself."""
    seen: set[str] = set()
    opens = np.ones(len(columns.prompts), bool)
    for at, session in enumerate(columns.sessions):
        opens[at] = not session or session not in seen
        seen.add(session)
    return opens


def join_turns(columns: Columns, arrivals_s: np.ndarray, delays_s: np.ndarray, block_tokens: int, pace: Pace) -> None:
    """Puts the earlier turns into each prompt, and fills in the arrivals that are NaN. Both happen in place."""
    prompts, outputs, hash_ids = columns.prompts, columns.outputs, columns.hash_ids
    hash_ids += [()] * (len(prompts) - len(hash_ids))
    turns: dict[str, tuple[int, int]] = {}  # Each session's first turn and its latest.
    for at, session in enumerate(columns.sessions):
        if not session:
            continue
        first, last = turns.get(session, (at, at))
        turns[session] = first, at
        if at != first:
            if math.isnan(arrivals_s[at]):
                delay_s = np.nan_to_num(delays_s[at]) if len(delays_s) else 0
                arrivals_s[at] = arrivals_s[last] + outputs[last] * pace.seconds_of(1) + delay_s
            if (length := prompts[last] + outputs[last] + prompts[at]) > min(INT32_MAX, 2**16 * block_tokens):
                raise FileError(f"a session has grown to {length} tokens", columns.lines[at] or None)
            prompts[at] = length
        # Other conversations can share the first turn's whole blocks. All later blocks belong to this one alone.
        shared = hash_ids[at][: prompts[at] // block_tokens] if at == first else hash_ids[last]
        hash_ids[at] = (*shared, *[-2 - first] * (-(-prompts[at] // block_tokens) - len(shared)))
