"""The worker's Config, which can also read a bucket file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slotwise.planner import config
from slotwise.planner.errors import ConfigError, FileError, brief
from slotwise.planner.layouts.padded.buckets.file import parse_bucket_file
from slotwise.planner.layouts.padded.buckets.warmed import usable_decode_buckets, usable_prompt_buckets
from slotwise.planner.limits import MAX_BUCKET_FILE_BYTES


class Config(config.Config):
    """A worker's settings. Only `num_blocks` has no default; docs/config.md describes each field."""

    @staticmethod
    def _read_bucket_file(values: Mapping[str, Any]) -> dict[str, Any]:
        path = values["bucket_file"]
        if not isinstance(path, (str, os.PathLike)):
            raise ConfigError(f"must be a path, not {brief(path)}", "bucket_file")
        if values.get("prompt_buckets") is not None or values.get("decode_buckets") is not None:
            raise ConfigError("cannot be given together with prompt_buckets or decode_buckets", "bucket_file")
        # Buckets that stand in for the file's, so that the other settings can be checked first.
        query = chunk if isinstance(chunk := values.get("mamba_chunk_size"), int) and chunk > 0 else 1
        stand_ins = {"bucket_file": None, "prompt_buckets": [(1, query, 0)], "decode_buckets": [(1, 1, 1)]}
        try:
            rest = config.Config(**{**values, **stand_ins})
        except ConfigError as error:
            raise ConfigError(error.problem, "bucket_file" if error.field in stand_ins else error.field) from None
        try:
            return {"bucket_file": str(path), **_usable_buckets(Path(path), rest)}
        except FileError as error:
            raise ConfigError(f"{path}: {error}", "bucket_file") from None


def _usable_buckets(path: Path, rest: config.Config) -> dict[str, Any]:
    prompts, decodes = parse_bucket_file(_read_text(path))
    prompt_buckets = usable_prompt_buckets(prompts, rest.capacity, rest.bucketing)
    decode_buckets = usable_decode_buckets(decodes, rest.capacity)
    if not prompts or not decodes:
        raise FileError(f"has no {'decode bucket, with query 1' if prompts else 'prompt bucket, with a query above 1'}")
    if not prompt_buckets:
        raise FileError("none of its prompt buckets is within max_num_batched_tokens and max_model_len")
    if not decode_buckets:
        raise FileError("none of its decode buckets has a block for each row")
    return {"prompt_buckets": prompt_buckets, "decode_buckets": decode_buckets}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BUCKET_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise FileError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_BUCKET_FILE_BYTES:
        raise FileError(f"is above the limit of {MAX_BUCKET_FILE_BYTES} bytes")
    return data.decode(json.detect_encoding(data), errors="backslashreplace")
