"""A flat config's lists of graphs, as pages show them, and the list and size in which a pass ran."""

from collections.abc import Sequence

from slotwise.planner.counts import Dimensions, Listing, PassStats
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from slotwise.planner.settings.bucketing import ceil_div
from slotwise.planner.settings.fields import Settings

_TOO_LARGE = ("above_max_capture_size", "no_decode_graph")


def graph_lists(config: Settings, dispatcher: Dispatcher) -> dict[str, Sequence[Dimensions]]:
    """A single list is named "flat". Two lists are named for what their sizes count."""
    if not config.has_two_graph_lists:
        return {"flat": _captured(dispatcher)}
    lists: dict[str, Sequence[Dimensions]] = {}
    if config.graph_mode != "FULL_DECODE_ONLY":
        lists["tokens"] = [(size,) for size in dispatcher.general_sizes]
    if config.graph_mode in ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY"):
        lists["requests"] = [(size // config.decode_query_len,) for size in dispatcher.decode_sizes]
    return lists


def listing_of(config: Settings, lists: dict[str, Sequence[Dimensions]], each: PassStats) -> Listing | None:
    reason, need, size = each.reason, each.num_tokens, each.shape[1]
    if reason and reason not in _TOO_LARGE:
        return None
    # A decode that is too large for the list of requests falls to the list of tokens.
    if "requests" in lists and (each.graph_mode == "FULL" or "tokens" not in lists):
        if reason and not each.uniform_decode:  # No decode graph of any size would take it.
            return None
        name, need, size = "requests", ceil_div(need, config.decode_query_len), ceil_div(size, config.decode_query_len)
    else:
        name = "tokens" if "tokens" in lists else "flat"
    # Passes without a graph come in every size, so they are kept by the next power of two.
    return (name, True, (1 << (need - 1).bit_length(),)) if reason else (name, False, (size,))


def rounds_to_decodes(config: Settings) -> bool:
    """Whether a size of a single list is only of use as it stands if it holds a whole number of decodes."""
    return config.graph_rule != "v2" and "FULL" in config.graph_mode


def _captured(dispatcher: Dispatcher) -> list[Dimensions]:
    """These differ from `capture_sizes`, which get rounded to whole decodes or may be too large for a decode graph."""

    def has_graph(size: int) -> bool:
        shapes = (dispatcher.dispatch(size, is_uniform) for is_uniform in (True, False))
        return any(not shape.reason and shape.num_tokens_after_padding == size for shape in shapes)

    sizes = dispatcher.thresholds()  # Only the last two can be limits that are not sizes.
    return [(size,) for size in (*sizes[:-2], *filter(has_graph, sizes[-2:]))]
