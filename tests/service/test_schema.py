"""Schemathesis, driven by the sidecar's own /openapi.json."""

import re
import subprocess
import sys

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import connect
from tests.cases import batch, config, new


def test_no_request_gets_a_server_error(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with local_sidecar() as sidecar, connect(sidecar.target, config(), fallback=False) as planner:
        batch(planner, new("a", 1, 0, 1, [1]))
        options = "--checks not_a_server_error --phases examples,fuzzing --max-examples 40 --seed 0 --no-color"
        options += " --suppress-health-check all --request-timeout 60"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{sidecar.url}/openapi.json", *options.split()]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        samples, log = sidecar.scrape(), sidecar.log.read_text()
    assert (result.returncode, "Traceback" in log) == (0, False), result.stdout + log
    assert re.search(r"Tested: 8\b", result.stdout), result.stdout
    assert (samples["slotwise_refusals_total",] > 10, samples["slotwise_stateless_plans_total",] > 0) == (True, True)
