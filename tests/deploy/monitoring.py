"""The alert rules and the dashboard's queries, as Prometheus gets them."""

import json
import subprocess
from string import Template

import yaml

from tests.deploy.programs import DEPLOY

RULES = yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule for group in RULES["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())


def queries(namespace=".*", pods=".*"):
    """By panel title, with Grafana's variables filled in."""
    values = {"namespace": namespace, "pods": pods, "model": ".*", "__rate_interval": "5m"}
    return {
        panel["title"]: [Template(target["expr"]).substitute(values) for target in panel["targets"]]
        for panel in DASHBOARD["panels"]
        if panel["type"] != "row"
    }


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=120, **options)
    return result.returncode, result.stdout + result.stderr


def run_rule_tests(folder, *tests):
    (folder / "rules.yaml").write_text(yaml.safe_dump(RULES))
    (folder / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": list(tests)}))
    status, output = promtool("test", "rules", "tests.yaml", cwd=folder)
    assert status == 0, output


def series(pod, name, values):
    """An input series for promtool, with the labels that the PodMonitor gives."""
    metric, _, labels = name.rstrip("}").partition("{")
    return {"series": f'{metric}{{namespace="llm", pod="{pod}", model="m", {labels}}}', "values": values}


def per_second(rate):
    """A counter, sampled once a minute for three hours."""
    return f"0+{60 * rate}x180"
