"""A real model under vllm-gaudi's own engine, driven by the variable alone. generate.py says how tokens are judged."""

import json
from collections import Counter

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from tests.gaudi_host.programs import needs_gaudi, run

pytestmark = needs_gaudi

# What each scenario must have passed through.
FEATURES = {
    "synchronous": ["chunks", "prefix hits", "resumed", "structured", "grouped"],
    "async": ["chunks", "prefix hits", "resumed", "structured", "grouped"],
    "contiguous": ["moved blocks"],
    "drafts": ["drafts"],
    "merged": ["grouped with context"],
    "shared_context": ["grouped with context", "decodes as prefills"],
    "windowed": ["window lists"],
    "broken_plugin": ["own steps", "planned steps"],
    "uncovered": ["own steps", "decodes as prefills"],
}
KILLED = "synchronous", "async", "contiguous"


def test_every_answer_is_that_of_the_request_alone(tmp_path):
    for name, features in FEATURES.items():
        with local_sidecar("--verify") as sidecar:
            kill = ["--kill", sidecar.process.pid] if name in KILLED else []
            found, log = run("generate", name, *kill, SLOTWISE_DRIVE=sidecar.target)
            seen, samples = Counter(found["seen"]), {} if kill else sidecar.scrape()
        (tmp_path / f"{name}.json").write_text(json.dumps(found))
        assert [feature for feature in features if not seen[feature]] == [], name
        assert not seen["cold groups with context"], name
        assert bool(seen["own steps"]) == ("own steps" in features), name
        assert log.count("prepares every step") == (name == "uncovered"), name
        assert ("planning in this process until" in log) == bool(kill), name
        if not kill:
            counted = [samples["slotwise_prepared_steps_total", by] for by in ("slotwise", "engine")]
            # Two more requests, of one step each, come before and after the scenario's.
            assert counted == pytest.approx([seen["planned steps"], seen["own steps"]], abs=2), name
            assert not any(value for (series, *_), value in samples.items() if "cache_faults" in series), name

    windowed = tmp_path / "windowed.json"
    verdicts = run("generate", "judge", *{*tmp_path.glob("*.json")} - {windowed})[0]
    verdicts |= run("generate", "judge_windowed", windowed)[0]
    print(verdicts)
    total = sum(map(Counter, verdicts.values()), Counter())
    assert total["wrong"] == 0, verdicts
    assert total["equal"] >= 200
