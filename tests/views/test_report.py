"""`slotwise replay --report`."""

import json
import re

import pytest

from slotwise.analysis.report import require_writable, write_report
from slotwise.client import ConfigError
from slotwise.views.activity import Activity
from tests.cases import config
from tests.commands import slotwise
from tests.views.pages import part, prompt, stats_of


def test_a_report_has_the_replays_figures_over_simulated_time(tmp_path):
    path = tmp_path / "report.html"
    result = slotwise("replay", "--profile", "gaudi", "--target", "embedded", "--limit", 8, "--json", "--report", path)
    figures, html = json.loads(result.stdout), path.read_text("utf-8")
    assert part(html, "waste") == f"{figures['waste']['tokens']:.1%}"
    for cause, count in figures["padding_tokens"].items():
        assert part(html, f"cause-{cause}").split()[-2] == f"{count:,}"
    assert "simulated time" in part(html, "history")
    assert {link[0] for link in re.findall(r'(?:href|src)="(?!data:,")([^"]*)', html)} <= {"#"}


def test_an_unwritable_path_is_refused_before_the_replay_starts(tmp_path):
    path = tmp_path / "absent" / "report.html"
    result = slotwise("replay", "--report", path)
    message = f"slotwise: --report: cannot write {path}: No such file or directory\n"
    assert (result.returncode, result.stdout, result.stderr) == (2, "", message)


def test_checking_a_path_changes_nothing_and_protects_the_input(tmp_path):
    trace, link = tmp_path / "trace.csv", tmp_path / "link"
    trace.write_text("kept")
    link.symlink_to(trace)
    require_writable(tmp_path / "new.html", trace, None)
    require_writable(trace)
    with pytest.raises(ConfigError, match="is also another of this command's files"):
        require_writable(link, trace)
    with pytest.raises(ConfigError, match="Is a directory"):
        require_writable(tmp_path)
    assert (set(tmp_path.iterdir()), trace.read_text()) == ({trace, link}, "kept")


def test_text_that_cannot_be_shown_is_spelled_out(tmp_path):
    activity = Activity(config())
    activity.add(stats_of(config(), prompt("a\u202eb\x1b")))
    write_report(tmp_path / "report.html", activity, "caf\udce9.csv")
    html = (tmp_path / "report.html").read_text("utf-8")
    assert r"a\u202eb\x1b" in html
    assert r"caf\udce9.csv" in html
