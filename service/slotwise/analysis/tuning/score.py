"""What a load would waste under a config's shapes, by the planner's own lookup."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from slotwise.planner.config import Config
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from slotwise.planner.layouts.padded.buckets.lookup import decode_shape, prompt_shape
from slotwise.planner.layouts.padded.bypass import why_bypass
from slotwise.planner.layouts.padded.cut.costs import is_over_budget
from slotwise.planner.layouts.padded.settings import padded_settings_of
from slotwise.planner.settings.bucketing import Bucket
from slotwise.stats.shapes import KINDS, ShapeHistogram
from slotwise.stats.tally import waste


def score(config: Config, load: ShapeHistogram, no_graph_cost: int) -> dict[str, Any]:
    """`cost` is the mean waste, with `no_graph_cost` more padding tokens for each pass that has no warmed graph."""
    return (_score_padded if config.layout == "padded" else _score_flat)(config, load, no_graph_cost)


def lookup_of(config: Config) -> Callable[[str, Bucket], tuple[Bucket, bool]]:
    """From a kind of pass and its need to its shape, and whether that is warmed."""
    settings = padded_settings_of(config)
    # Uncompiled, the lookup is quicker on Python's own ints.
    lists: dict[str, Any] = {
        name: getattr(settings, name).astype(object) for name in ("prompt_buckets", "decode_buckets")
    }
    settings = settings._replace(**lists)

    def look_up(kind: str, need: Bucket) -> tuple[Bucket, bool]:
        if kind == "prefill":
            rows, query, blocks, is_warmed = prompt_shape(settings, *need)
        else:
            per_request = config.decode_query_len if kind == "drafts" else 1
            rows, query, blocks, is_warmed = decode_shape(settings, need[0], need[2], per_request)
        if kind == "decode" and config.contiguous_pa:
            blocks = min(blocks, config.num_blocks + 1)
        return (rows, query, blocks), is_warmed

    return look_up


def _score_padded(config: Config, load: ShapeHistogram, no_graph_cost: int) -> dict[str, Any]:
    look_up, settings = lookup_of(config), padded_settings_of(config)
    prompt: Counter[str] = Counter()
    decode: Counter[str] = Counter()
    for kind in KINDS["padded"]:
        totals = prompt if kind == "prefill" else decode
        for cell in load.cells(kind):
            shape, is_warmed = look_up(kind, cell[:3])
            (rows, query, blocks), is_bypassed = shape, bool(why_bypass(settings, shape, totals is decode))
            totals["passes"] += cell.passes
            totals["tokens"] += cell.real_tokens
            totals["padding"] += cell.passes * rows * query - cell.real_tokens
            totals["pad_rows"] += (cell.passes * rows - cell.real_rows) * query
            totals["blocks"] += cell.real_blocks
            totals["padding_blocks"] += cell.passes * blocks * (rows if totals is prompt else 1) - cell.real_blocks
            totals["misses"] += cell.passes * (not is_warmed)
            totals["bypassed"] += cell.passes * is_bypassed
            totals["over_budget"] += cell.passes * (totals is prompt and is_over_budget(settings, *shape))
            totals["charge"] += cell.passes * no_graph_cost * (is_bypassed or not is_warmed)
    both = prompt + decode
    return {
        "passes": both["passes"],
        "waste": {
            "tokens": waste(both["tokens"], both["padding"]),
            "prompt_tokens": waste(prompt["tokens"], prompt["padding"]),
            "context_blocks": waste(prompt["blocks"], prompt["padding_blocks"]),
            "decode_rows": waste(decode["tokens"], decode["padding"]),
            "decode_blocks": waste(decode["blocks"], decode["padding_blocks"]),
        },
        "padding_tokens": {
            "query_length": prompt["padding"] - prompt["pad_rows"],
            "prefill_pad_rows": prompt["pad_rows"],
            "decode_pad_rows": decode["padding"],
        },
        "without_graph": both["bypassed"],
        "misses": both["misses"],
        "over_budget": both["over_budget"],
        "cost": sum(
            waste(each["tokens"], each["padding"] + each["charge"]) + waste(each["blocks"], each["padding_blocks"])
            for each in (prompt, decode)
        )
        / 4,
    }


def _score_flat(config: Config, load: ShapeHistogram, no_graph_cost: int) -> dict[str, Any]:
    dispatcher = Dispatcher(config)
    passes = tokens = padding = eager = 0
    for kind in KINDS["flat"]:
        for cell in load.cells(kind):
            shape = dispatcher.dispatch(cell.query, kind == "uniform", kind != "graphless")
            passes, tokens = passes + cell.passes, tokens + cell.real_tokens
            if shape.graph_mode == "NONE":  # Not padded up to a cell that was rounded.
                eager += cell.passes
                padding += cell.passes * (shape.num_tokens_after_padding - cell.query)
            else:
                padding += cell.passes * shape.num_tokens_after_padding - cell.real_tokens
    return {
        "passes": passes,
        "waste": {"tokens": waste(tokens, padding)},
        "padding_tokens": {"graph": padding},
        "without_graph": eager,
        "misses": 0,
        "over_budget": 0,
        "cost": waste(tokens, padding + eager * no_graph_cost),
    }
