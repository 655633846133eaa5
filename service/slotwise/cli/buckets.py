"""`slotwise buckets`."""

import json
from pathlib import Path
from typing import Annotated

from slotwise.cli.options import ConfigFile, GaudiEnv, flag, read_settings, reporting
from slotwise.planner.errors import ConfigError


def buckets(
    config: ConfigFile = None,
    num_blocks: Annotated[int | None, flag("num-blocks", "Blocks in the KV cache. Needed here or in --config.")] = None,
    bucket_file: Annotated[Path | None, flag("bucket-file", "A vllm-gaudi bucket file.")] = None,
    profile: Annotated[str | None, flag("profile", "gaudi, the default, is the only profile with buckets.")] = None,
    gaudi_env: GaudiEnv = False,
    as_json: Annotated[bool, flag("json", "Print the shapes and gaps as JSON.")] = False,
) -> None:
    """Print the shapes that a padded config warms, and any reachable load that none covers."""
    from slotwise.analysis.bucket_report import bucket_lines, bucket_report
    from slotwise.client import Config
    from slotwise.planner.layouts import layout_of

    flags = {"num_blocks": num_blocks, "bucket_file": bucket_file, "profile": profile}
    settings = {"profile": "gaudi"} | read_settings(config, gaudi_env)
    settings |= {name: value for name, value in flags.items() if value is not None}
    with reporting():
        if settings.get("num_blocks") is None:
            raise ConfigError("is required, since decode buckets depend on it: pass --num-blocks", "num_blocks")
        resolved = Config.from_dict(settings)
        if not layout_of(resolved).has_buckets:
            raise ConfigError(f"{resolved.profile} has capture sizes, not buckets", "profile")
    report = bucket_report(resolved)
    print(json.dumps(report) if as_json else "\n".join(bucket_lines(report)))
