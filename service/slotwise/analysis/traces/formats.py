"""The formats of request traces that are known by their column names."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple


class Format(NamedTuple):
    """A dot in a column's name leads into a nested JSON object."""

    name: str
    time: str | None
    prompt: str
    output: str
    unit: str | None = "s"  # Of times that are numbers. None if the format leaves it open.
    mark: str | None = None  # A further column, which tells it from a format with the same names.
    is_json: bool | None = None  # Set where CSV and JSON files with these names differ.
    hashes: str | None = None
    error: str | None = None  # A request that has a value here has failed, and is left out.
    has_empty_rows: bool = False  # A request that failed is listed with a prompt of no tokens.
    may_be_mooncake: bool = False  # If its times are whole and its hash blocks Mooncake's, they are milliseconds.
    session: str | None = None
    delay: str | None = None  # From the end of the session's last turn.

    @property
    def columns(self) -> dict[str, str]:
        """Each role that it has a column for, and that column's name."""
        roles = "time", "prompt", "output", "hashes", "error", "session", "delay"
        return {role: name for role in roles if (name := getattr(self, role))}


_LENGTHS = "timestamp", "input_length", "output_length"
_AIPERF = "metrics.input_sequence_length.value", "metrics.output_sequence_length.value"
# The first that fits a file is taken.
FORMATS = (
    Format("Azure's trace", "TIMESTAMP", "ContextTokens", "GeneratedTokens", None),
    Format("BurstGPT's trace", "Timestamp", "Request tokens", "Response tokens", has_empty_rows=True),
    Format("Vidur's trace", "arrived_at", "num_prefill_tokens", "num_decode_tokens"),
    Format("Qwen-Bailian's trace", *_LENGTHS, mark="chat_id", is_json=True, hashes="hash_ids"),
    Format("AIPerf's sessions", *_LENGTHS, "ms", "session_id", True, "hash_ids", session="session_id", delay="delay"),
    # Mooncake and AIPerf count milliseconds under these keys, but GuideLLM and vLLM count seconds.
    Format("a trace with Mooncake's keys", *_LENGTHS, None, "hash_ids", hashes="hash_ids", may_be_mooncake=True),
    Format("a trace with Mooncake's keys", *_LENGTHS, None, is_json=True),
    Format("GuideLLM's trace", *_LENGTHS, is_json=False),
    Format("AIPerf's export", "metadata.request_start_ns", *_AIPERF, "ns", error="error"),
    Format("AIPerf's export", "metadata.timestamp_ns", *_AIPERF, "ns", error="error"),
    Format("a result of vllm bench serve", "start_times", "input_lens", "output_lens", error="errors"),
    Format("a benchmark's result", None, "input_lens", "output_lens", error="errors"),  # SGLang's, or an older vLLM's.
    Format("a plain table", "timestamp", "prompt_tokens", "completion_tokens"),
)


def format_with(names: Collection[str], is_json: bool, formats: Collection[Format]) -> Format | None:
    """The format of a file with these columns. One whose times are missing is taken only if no other fits."""
    keys = set(map(column_key, names))

    def having(*roles: str) -> Iterator[Format]:
        for each in formats:
            needed = (column_key(name) for role in roles if (name := getattr(each, role)))
            if each.is_json in (None, is_json) and keys.issuperset(needed):
                yield each

    untimed = [*having("prompt", "output", "mark")]
    sessions = [each for each in untimed if each.session]  # Their turns need no times.
    return next(iter([*sessions, *having("time", "prompt", "output", "mark"), *untimed]), None)


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Letter case, spaces and punctuation do not tell columns apart."""
    return re.sub(r"[\W_]", "", name).lower()
