"""vllm-gaudi's bucket file. It looks like Python, but is matched as text and never evaluated."""

import math
import re
from collections.abc import Sequence
from itertools import product

from slotwise.planner.errors import FileError, brief
from slotwise.planner.limits import INT32_MAX, MAX_BUCKET_RANGE, MAX_BUCKETS
from slotwise.planner.settings.bucketing import Bucket

_FIELD = r"\s*(\[[^][]*\]|range\([^()]*\)|[^][(),\s]+)\s*"
_TRIPLE = re.compile(rf"(\()?{_FIELD},{_FIELD},{_FIELD},?(?(1)\s*\))")
_NUMBER = re.compile(r"-?(0|[1-9](_?[0-9]){0,9})")
_MAX_LINE_LENGTH = 2**16


def parse_bucket_file(text: str) -> tuple[list[Bucket], list[Bucket]]:
    """The prompt triples and the decode triples, as written."""
    prompts: list[Bucket] = []
    decodes: list[Bucket] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        content = " ".join(line.partition("#")[0].split())
        if not content:
            continue
        try:
            rows, queries, blocks = fields = _fields(content)
            if len(prompts) + len(decodes) + math.prod(map(len, fields)) > MAX_BUCKETS:
                raise ValueError(f"brings the file above the limit of {MAX_BUCKETS} buckets")
        except ValueError as error:
            raise FileError(error, number) from None
        for bucket in product(rows, queries, blocks) if all(fields) else ():
            (decodes if bucket[1] == 1 else prompts).append(bucket)
    return prompts, decodes


def _fields(line: str) -> list[Sequence[int]]:
    if len(line) > _MAX_LINE_LENGTH:
        raise ValueError(f"is above the limit of {_MAX_LINE_LENGTH} characters")
    match = _TRIPLE.fullmatch(line)
    if not match:
        raise ValueError(
            f"{brief(line)} is not (batch, query, blocks): three fields with commas between them, each a whole "
            "number, a [list] or range(start, stop[, step]). Other text needs a # before it"
        )
    fields = [_values(field) for field in match.groups()[1:]]
    for name, values, least in zip(("batch", "query", "blocks"), fields, (1, 1, 0), strict=True):
        for value in (values[0], values[-1]) if values else ():
            if not least <= value <= INT32_MAX:
                raise ValueError(f"{name} {value} is outside {least} to {INT32_MAX}")
    return fields


def _values(field: str) -> Sequence[int]:
    """In rising or falling order."""
    if field.startswith("["):
        return sorted(_numbers(field[1:-1]))
    if not field.startswith("range("):
        return _numbers(field)
    bounds = _numbers(field.removeprefix("range(")[:-1])
    if len(bounds) not in (2, 3) or bounds[2:] == [0]:
        raise ValueError(f"{brief(field)} needs a start, a stop and, if it has a step, one that is not 0")
    values = range(*bounds)
    if len(values) > MAX_BUCKET_RANGE:
        raise ValueError(f"{brief(field)} has {len(values)} values, above the limit of {MAX_BUCKET_RANGE}")
    return values


def _numbers(listed: str) -> list[int]:
    words = [word.strip() for word in listed.strip().removesuffix(",").split(",")] if listed.strip() else []
    for word in words:
        if not _NUMBER.fullmatch(word):
            raise ValueError(f"{brief(word)} is not a whole number of at most 10 digits")
    return [int(word) for word in words]
