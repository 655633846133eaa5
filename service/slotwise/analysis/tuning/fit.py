"""From a load to new shapes, and a report of what they change."""

from collections.abc import Callable, Iterator
from typing import Any

from slotwise.analysis.tuning.graph_lists import DECODE, PREFILL
from slotwise.analysis.tuning.inputs import Inputs
from slotwise.analysis.tuning.interface import MIN_PASSES, Options, Shapes, Tuner
from slotwise.analysis.tuning.objective import choose_objective
from slotwise.analysis.tuning.playback import play, with_prompts_regrouped
from slotwise.analysis.tuning.tuners import tuner_of
from slotwise.analysis.tuning.verdict import notes_on, verdict_on
from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError, FileError
from slotwise.stats.shapes import ShapeHistogram, shape_settings, shapes_hash
from slotwise.views.activity import Activity
from slotwise.views.tuning import label

_FEWEST_ON_CURVE, _MOST_TO_GROW = 16, 400
# The option that limits a list on its own.
_OWN_BUDGET = {
    "prompt_buckets": "prompt_budget",
    PREFILL: "prompt_budget",
    "decode_buckets": "decode_budget",
    DECODE: "decode_budget",
}


def tune(
    inputs: Inputs, options: Options, say: Callable[[str], None], activity: Activity | None = None
) -> tuple[Shapes, dict[str, Any]]:
    """The shapes, and the report in its JSON form. `activity` gets every step, as it runs under the present shapes."""
    config, tuner = inputs.config, tuner_of(inputs.config)
    budgets = _budgets(tuner, options)
    fitted, unseen = play(inputs, {}, activity)
    scored = unseen if unseen.steps else fitted
    lists = tuner.lists(fitted, budgets, options)
    kept = [name for name in budgets if name in lists.unchanged and tuner.counts()[name]]
    if max(lists.passes.values()) < MIN_PASSES:
        found = f"{sum(lists.passes.values())} passes in the part to fit on"
        raise FileError(f"too little data to fit: {found}, where each list of shapes needs {MIN_PASSES}")

    def fit(chosen: Options, scale: float = 1) -> Shapes:
        lists = tuner.lists(fitted, budgets, chosen)
        return {
            name: lists.unchanged[name] if name in lists.unchanged else lists.fit(name, round(budgets[name] * scale))
            for name in lists.passes
        }

    times, each_s = fitted.times, tuner.warm_up_s
    if times.warm_up:
        each_s = times.warm_up.microseconds / 1e6 / max(sum(tuner.counts().values()), 1)
    each_s = each_s if options.warm_up_s is None else options.warm_up_s

    def measure(candidate: Config, load: ShapeHistogram) -> dict[str, Any]:
        counts = tuner_of(candidate).counts()
        sizes = {"shapes": counts, "num_shapes": sum(counts.values()), "warm_up_s": sum(counts.values()) * each_s}
        return sizes | tuner_of(candidate).score(load, options.no_graph_cost)

    say("Fitting.")
    options, saving, method = choose_objective(
        tuner, options, fitted, lambda chosen: with_shapes(config, fit(chosen)), scored
    )
    tuned = with_shapes(config, shapes := fit(options))
    for name, budget in budgets.items():
        if name not in kept and (count := tuner_of(tuned).counts()[name]) > budget:
            option = "budget" if options.budget else _OWN_BUDGET.get(name, "budget")
            raise ConfigError(f"{budget} {label(name)} cannot cover every load; {count} can", _flag(option))
    curve = {}
    for scale in _scales(sum(budgets.values())):
        point = measure(tuned if scale == 1 else with_shapes(config, fit(options, scale)), scored)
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
        "time": saving,
        "method": method,
        "is_warm_up_measured": bool(times.warm_up) and options.warm_up_s is None,
        "assumptions": inputs.assumptions,
        "hash": {"before": shapes_hash(config), "after": shapes_hash(tuned)},
        "uncovered": tuner_of(tuned).uncovered(),
        "no_graph_cost": options.no_graph_cost,
        **shapes,
    }
    report |= verdict_on(report, tuner, sum(budgets.values()))
    report |= {"notes": list(notes_on(report, tuner, lists.unsafe, _regroups(config)))}
    return shapes, report | tuner.line_terms(shapes) | {"config": shape_settings(config)}


def with_shapes(config: Config, shapes: Shapes) -> Config:
    """The config of a worker that has loaded them."""
    return Config.from_dict(config.to_dict() | tuner_of(config).as_loaded(shapes))


def worst_padding(config: Config) -> dict[str, dict[str, Any]]:
    """The loads that the config's shapes pad most, among all that they cover. A factor is padded over real."""
    worst: dict[str, dict[str, Any]] = {}
    for name, factor, need, shape in tuner_of(config).worst_cases():
        if name not in worst or factor > worst[name]["factor"]:
            worst[name] = {"factor": factor, "need": need, "shape": shape}
    return worst


def _budgets(tuner: Tuner, options: Options) -> dict[str, int]:
    present = tuner.default_budgets()
    taken = {*tuner.options, *map(_OWN_BUDGET.get, present)}
    for name in ("prompt_budget", "decode_budget", "max_capture_size", "allow_larger_buckets"):
        if getattr(options, name) and name not in taken:
            raise ConfigError(f"has no meaning for {tuner.describe()}", _flag(name))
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


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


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
