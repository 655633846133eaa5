"""Each alert, run by promtool on pods that should raise it and pods that should not."""

import pytest

from tests.commands import needs
from tests.deploy.monitoring import ALERTS, per_second, run_rule_tests, series

pytestmark = needs("promtool")


def tokens(real, padding):
    return {
        'slotwise_tokens_total{phase="decode"}': per_second(real / 2),
        'slotwise_tokens_total{phase="prefill"}': per_second(real / 2),
        'slotwise_padding_tokens_total{cause="graph"}': per_second(padding),
    }


def blocks(real, padding, phase="decode"):
    return {
        f'slotwise_kv_blocks_total{{phase="{phase}"}}': per_second(real),
        f'slotwise_padding_kv_blocks_total{{phase="{phase}"}}': per_second(padding),
    }


def decodes(steps, without_graph):
    return {
        'slotwise_steps_total{composition="decode_only"}': per_second(steps),
        "slotwise_decodes_without_graph_total": per_second(without_graph),
    }


def seconds(busy, padding, no_graph):
    rates = {
        "step_seconds_total": busy,
        'padding_seconds_total{cause="graph"}': padding,
        "no_graph_seconds_total": no_graph,
    }
    return {f"slotwise_{name}": per_second(rate) for name, rate in rates.items()}


def observed(**by_result):
    return {f'slotwise_observed_steps_total{{result="{key}"}}': per_second(rate) for key, rate in by_result.items()}


MISSES, FALLBACK = 'slotwise_bucket_misses_total{phase="decode"}', "slotwise_fallback_steps_total"
UP, FAILED = 'up{container="slotwise"}', 'slotwise_verified_steps_total{result="failed"}'
UNOBSERVED = 'slotwise_unobserved_engines{reason="step"}'
FAULTS = 'slotwise_cache_faults_total{kind="overwritten"}'
# Alert: the minute to look at, the pods that raise it with their summaries, and the pods that stay quiet.
CASES = {
    "SlotwiseTimeLost": (
        45,
        [(seconds(0.8, 0.1, 0.1), "m in loud-0 loses an estimated 25% of its device time.")],
        [seconds(0.8, 0.025, 0.025), seconds(0.05, 0.025, 0)],
    ),
    "SlotwiseHighTokenWaste": (
        45,
        [(tokens(700, 300), "30% of the tokens of m in loud-0 are padding.")],
        [tokens(800, 200), tokens(6, 4), tokens(0, 0)],
    ),
    "SlotwiseHighBlockWaste": (
        45,
        [(blocks(600, 400), "40% of the blocks that decodes of m read in loud-0 are padding.")],
        [blocks(800, 200), blocks(6, 4), blocks(600, 400, "extend")],
    ),
    "SlotwiseBucketMisses": (
        30,
        [({MISSES: per_second(1)}, "m in loud-0 keeps running decode shapes that it did not warm.")],
        [{MISSES: "5+0x60"}, {MISSES: "0+0x25 1+0x30"}],
    ),
    "SlotwiseDecodesWithoutGraph": (
        30,
        [(decodes(50, 5), "10% of the decode steps of m in loud-0 have no graph.")],
        [decodes(50, 2), decodes(0.5, 0.5)],
    ),
    "SlotwiseDown": (
        10,
        [({UP: "1 1 0+0x20"}, "Slotwise in loud-0 does not answer. Its workers plan alone, or go unobserved.")],
        [{UP: "1+0x8 0 0 1"}, {'up{container="vllm"}': "0+0x20"}],
    ),
    "SlotwiseFallback": (
        20,
        [
            ({FALLBACK: "0+0x15 40+0x10"}, "Workers in loud-0 have planned steps without the sidecar."),
            ({FALLBACK: "90+0x15 _ 40+0x10"}, "Workers in loud-1 have planned steps without the sidecar."),
        ],
        [{FALLBACK: "0 0 40+0x30"}],
    ),
    "SlotwiseSlow": (
        20,
        [
            (
                {"slotwise_worker_wait_seconds_total": "0+12x30", "slotwise_workers": "2+0x30"},
                "Workers in loud-0 wait long for Slotwise, or have stopped waiting.",
            ),
            (
                {
                    "slotwise_late_steps_total": per_second(5),
                    'slotwise_steps_total{composition="mixed"}': per_second(40),
                },
                "Workers in loud-1 wait long for Slotwise, or have stopped waiting.",
            ),
        ],
        [
            {"slotwise_worker_wait_seconds_total": "0+12x30", "slotwise_workers": "8+0x30"},
            {"slotwise_late_steps_total": per_second(1), 'slotwise_steps_total{composition="mixed"}': per_second(40)},
        ],
    ),
    "SlotwiseVerifierFailure": (
        20,
        [({FAILED: "1+0x30"}, "A plan in loud-0 failed verification. The sidecar's log has the step.")],
        [{FAILED: "0+0x30", FAILED.replace("failed", "skipped"): per_second(1)}],
    ),
    "SlotwiseCacheFault": (
        20,
        [
            ({FAULTS: values}, f"A worker of loud-{index} had a KV cache fault (overwritten). /debug has the details.")
            for index, values in enumerate(["0+0x19 1", "1+0x30"])  # This minute, and before the first scrape.
        ],
        [{FAULTS: "0+0x30"}],
    ),
    "SlotwiseNoWorkers": (
        150,
        [({"slotwise_workers": "0+0x180"}, "No worker is attached to Slotwise in loud-0.")],
        [{"slotwise_workers": "8+0x180"}, {"slotwise_workers": "8+0x60 0+0x120"}],
    ),
    "SlotwiseEngineNotObserved": (
        20,
        [({UNOBSERVED: "0+0x9 1+0x20"}, "An engine that reports to loud-0 is not observed (step). /debug says why.")],
        [{UNOBSERVED: "0+0x30"}, {UNOBSERVED: "1+0x15 0+0x15"}, {UNOBSERVED: "0+0x18 1+0x10"}],
    ),
    "SlotwiseObservationsLost": (
        30,
        [(observed(counted=80, dropped=15, refused=5), "20% of the steps reported to loud-0 are not counted.")],
        [observed(counted=99, dropped=1), observed(counted=0, dropped=0)],
    ),
}


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_for_the_right_pods_only(tmp_path, alert):
    minute, loud, quiet = CASES[alert]
    pods = {f"loud-{index}": each for index, (each, _) in enumerate(loud)}
    pods |= {f"quiet-{index}": each for index, each in enumerate(quiet)}
    labels = {"namespace": "llm", **ALERTS[alert]["labels"]}
    if "pod, model" in ALERTS[alert]["expr"]:
        labels["model"] = "m"
    if alert == "SlotwiseBucketMisses":
        labels["phase"] = "decode"
    if alert == "SlotwiseEngineNotObserved":
        labels["reason"] = "step"
    if alert == "SlotwiseCacheFault":
        labels["kind"] = "overwritten"
    expected = [
        {"exp_labels": labels | {"pod": f"loud-{index}"}, "exp_annotations": {"summary": summary}}
        for index, (_, summary) in enumerate(loud)
    ]
    test = {
        "interval": "1m",
        "input_series": [series(pod, *item) for pod, each in pods.items() for item in each.items()],
        "alert_rule_test": [{"eval_time": f"{minute}m", "alertname": alert, "exp_alerts": expected}],
    }
    run_rule_tests(tmp_path, test)
