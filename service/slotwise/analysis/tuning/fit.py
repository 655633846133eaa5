"""From a load to new shapes, and a report of what they change."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from slotwise.analysis.tuning.buckets import fit_decode_buckets, fit_prompt_buckets
from slotwise.analysis.tuning.capture_sizes import fit_capture_sizes, largest_graph
from slotwise.analysis.tuning.graph_lists import DECODE, PREFILL, num_graphs, settle_lists
from slotwise.analysis.tuning.inputs import Inputs
from slotwise.analysis.tuning.playback import play, with_prompts_regrouped
from slotwise.analysis.tuning.score import score
from slotwise.analysis.tuning.verdict import MIN_PASSES, line_terms, notes_on, verdict_on
from slotwise.analysis.tuning.worst import worst_padding
from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError, FileError
from slotwise.planner.layouts.padded.buckets.coverage import find_gaps
from slotwise.planner.layouts.padded.buckets.warmed import usable_decode_buckets, usable_prompt_buckets
from slotwise.stats.shapes import ShapeHistogram, shape_settings
from slotwise.views.activity import Activity
from slotwise.views.tuning import label

# Each list of shapes, by its name in a config, and the kinds of pass that run in it. See also graph_lists.py.
LISTS: dict[str, dict[str, tuple[str, ...]]] = {
    "padded": {"prompt_buckets": ("prefill",), "decode_buckets": ("decode", "drafts")},
    "flat": {"capture_sizes": ("uniform", "general")},
}
# Seconds for each shape. Both are assumed.
WARM_UP_S = {"padded": 14.0, "flat": 0.25}
_FEWEST_ON_CURVE, _MOST_TO_GROW = 16, 400
# The option that limits a list on its own.
_OWN_BUDGET = {
    "prompt_buckets": "prompt_budget",
    PREFILL: "prompt_budget",
    "decode_buckets": "decode_budget",
    DECODE: "decode_budget",
}

Shapes = dict[str, list[Any]]  # As they stand in the engine's file.


class Options(NamedTuple):
    no_graph_cost: int
    budget: int | None = None
    prompt_budget: int | None = None
    decode_budget: int | None = None
    max_capture_size: int | None = None
    warm_up_s: float | None = None


class _Lists(NamedTuple):
    """A config's lists of shapes, under the load to fit on."""

    passes: dict[str, int]
    unchanged: Shapes
    fit: Callable[[str, int], list[Any]]  # Takes a list's name and its budget.


def tune(
    inputs: Inputs, options: Options, say: Callable[[str], None], activity: Activity | None = None
) -> tuple[Shapes, dict[str, Any]]:
    """The shapes, and the report in its JSON form. `activity` gets every step, as it runs under the present shapes."""
    config, budgets = inputs.config, _budgets(inputs.config, options)
    fitted, unseen = play(inputs, {}, activity)
    scored = unseen if unseen.steps else fitted
    lists = (_two_graph_lists if config.has_two_graph_lists else _layouts_lists)(fitted, budgets, options)
    kept = [name for name in budgets if name in lists.unchanged and _counts(config)[name]]
    if max(lists.passes.values()) < MIN_PASSES:
        found = f"{sum(lists.passes.values())} passes in the part to fit on"
        raise FileError(f"too little data to fit: {found}, where each list of shapes needs {MIN_PASSES}")

    def fit(scale: float) -> Shapes:
        return {
            name: lists.unchanged[name] if name in lists.unchanged else lists.fit(name, round(budgets[name] * scale))
            for name in lists.passes
        }

    def measure(candidate: Config, load: ShapeHistogram) -> dict[str, Any]:
        counts = _counts(candidate)
        each_s = WARM_UP_S[config.layout] if options.warm_up_s is None else options.warm_up_s
        sizes = {"shapes": counts, "num_shapes": sum(counts.values()), "warm_up_s": sum(counts.values()) * each_s}
        return sizes | score(candidate, load, options.no_graph_cost)

    say("Fitting.")
    tuned = with_shapes(config, shapes := fit(1))
    for name, budget in budgets.items():
        if name not in kept and (count := _counts(tuned)[name]) > budget:
            option = "budget" if options.budget else _OWN_BUDGET.get(name, "budget")
            raise ConfigError(f"{budget} {label(name)} cannot cover every load; {count} can", _flag(option))
    curve = {}
    for scale in _scales(sum(budgets.values())):
        point = measure(tuned if scale == 1 else with_shapes(config, fit(scale)), scored)
        curve[point["num_shapes"]] = point

    regrouped = scored
    if unseen.steps and _regroups(config):
        say("The new buckets change which prompts share a pass, so the steps run again.")
        regrouped = with_prompts_regrouped(inputs, unseen, tuned)
    before = measure(config, scored) | {"worst_padding": worst_padding(config)}
    after = measure(tuned, regrouped) | {"worst_padding": worst_padding(tuned)}
    report = {
        "version": 1,
        "steps": {"fitted": fitted.steps, "unseen": unseen.steps},
        "before": before,
        "after": after,
        "curve": [curve[count] for count in sorted(curve)],
        "kept": kept,
        "uncovered": [gap._asdict() for gap in find_gaps(tuned)] if config.layout == "padded" else [],
        "no_graph_cost": options.no_graph_cost,
        **shapes,
    }
    report |= verdict_on(report) | {"notes": list(notes_on(report, config, _regroups(config)))}
    return shapes, report | line_terms(config, shapes) | {"config": shape_settings(config)}


def with_shapes(config: Config, shapes: Shapes) -> Config:
    """The config of a worker that has loaded them."""
    warmed: dict[str, Any] = shapes | {"max_cudagraph_capture_size": None}
    if config.layout == "padded":
        warmed = {
            "prompt_buckets": usable_prompt_buckets(shapes["prompt_buckets"], config.capacity, config.bucketing),
            "decode_buckets": usable_decode_buckets(shapes["decode_buckets"], config.capacity),
        }
    return Config.from_dict(config.to_dict() | warmed)


def _budgets(config: Config, options: Options) -> dict[str, int]:
    if config.layout == "flat" and not largest_graph(config):
        raise ConfigError("this config captures no graph, so it has no sizes to tune", "graph_mode")
    if config.layout == "padded" and not (config.prompt_buckets and config.decode_buckets):
        # Then as many as the device would have by default.
        config = Config.from_dict(config.to_dict() | dict.fromkeys(("bucketing", *LISTS["padded"])))
    present = _counts(config)
    _refuse_foreign(config, options, {_OWN_BUDGET.get(name) for name in present})
    own = {name: getattr(options, _OWN_BUDGET[name]) for name in present if name in _OWN_BUDGET}
    if not options.budget:
        return {name: own.get(name) or count for name, count in present.items()}
    if any(own.values()):
        raise ConfigError("cannot be given together with --prompt-budget or --decode-budget", "--budget")
    if len(present) == 1 or not all(present.values()):
        return {name: options.budget if count else 0 for name, count in present.items()}
    prompt, decode = present.values()
    share = min(max(round(options.budget * prompt / (prompt + decode)), 1), options.budget - 1)
    return dict(zip(present, (share, options.budget - share), strict=True))


def _refuse_foreign(config: Config, options: Options, own_budgets: set[str | None]) -> None:
    foreign = [name for name in ("prompt_budget", "decode_budget") if name not in own_budgets]
    foreign += ["max_capture_size"] if config.layout == "padded" else []
    for name in (name for name in foreign if getattr(options, name)):
        cause = f"graph_mode {config.graph_mode}" if config.has_two_graph_lists else f"profile {config.profile}"
        if config.layout == "flat" and not config.has_two_graph_lists and not config.uses_acl:
            cause += " with the single list of vLLM 0.33 and older; see --vllm"
        raise ConfigError(f"has no meaning for {cause}", _flag(name))


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _counts(config: Config) -> dict[str, int]:
    if config.has_two_graph_lists:
        return num_graphs(config)
    return {name: len(getattr(config, name)) for name in LISTS[config.layout]}


def _layouts_lists(load: ShapeHistogram, budgets: dict[str, int], options: Options) -> _Lists:
    config, kinds = load.config, LISTS[load.config.layout]
    passes = {name: sum(cell.passes for kind in kinds[name] for cell in load.cells(kind)) for name in budgets}
    kept = {name: _present(config, name) for name in budgets if passes[name] < MIN_PASSES and getattr(config, name)}
    return _Lists(passes, kept, lambda name, budget: _fit(load, name, budget, options))


def _two_graph_lists(load: ShapeHistogram, budgets: dict[str, int], options: Options) -> _Lists:
    lists, unchanged = settle_lists(load, budgets, options.max_capture_size, MIN_PASSES)
    passes = {name: lists[name].passes.total() if budgets.get(name) else 0 for name in (PREFILL, DECODE)}
    return _Lists(passes, unchanged, lambda name, budget: lists[name].fit(budget, options.no_graph_cost))


def _fit(load: ShapeHistogram, name: str, budget: int, options: Options) -> list[Any]:
    if name == "capture_sizes":
        return fit_capture_sizes(load, budget, options.no_graph_cost, options.max_capture_size)
    return (fit_prompt_buckets if name == "prompt_buckets" else fit_decode_buckets)(load, budget, options.no_graph_cost)


def _present(config: Config, name: str) -> list[Any]:
    """Less the buckets for drafts, which the device adds again."""
    warmed = set(buckets := getattr(config, name))
    if name == "decode_buckets" and config.num_spec_tokens:
        return [
            each for each in buckets if warmed.issuperset(usable_decode_buckets([each], config.capacity))
        ] or buckets
    return list(buckets)


def _scales(budget: int) -> Iterator[float]:
    """The budgets on the curve, as multiples of the chosen one. It comes last, to stand for any of equal size."""
    yield from (2, 1.5) if budget <= _MOST_TO_GROW else ()
    yield from (0.75, 0.5)
    scale = 0.25
    while scale == 0.25 or budget * scale >= _FEWEST_ON_CURVE:
        yield scale
        scale /= 2
    yield 1


def _regroups(config: Config) -> bool:
    """Whether which prompts share a pass depends on the buckets, and with that the needs themselves."""
    if config.merged_prefill:
        return config.prefill_grouping == "cheapest" or bool(config.prefill_memory_budget)
    return config.max_prefill_batch_size > 1
