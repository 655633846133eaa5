"""A layout is a folder behind one interface, and nothing outside it asks which one it has."""

import re

import pytest

from tests.commands import ROOT

# A config may ask whether its layout is its profile's own, which does not tell which layout that is.
ASKS = re.compile(
    r"""\b\w*layout(\.name|["']\])?\)?\s*(==|!=|(not\s+)?in\s+[(\[{])(?! PROFILES\[)"""  # Compares it.
    r"""|(==|!=)\s*["'](flat|padded)["']"""
    r"""|\[[\w.]*\blayout(\.name)?\]|\.get\([\w.]*\blayout(\.name)?[,)]"""  # Looks it up in a table.
    r"""|\.uses_acl\b"""
    r"""|isinstance\(.*\b(Flat|Sharded|Ascend|Padded)(Batch|Layout)\b"""
)
MAY_ASK = (
    "service/slotwise/planner/layouts/",
    "service/slotwise/planner/verifier/",
    "service/slotwise/analysis/tuning/tuners.py",
)


@pytest.mark.parametrize(
    "line",
    [
        'if config.layout == "flat":',
        "{% if config.layout != 'padded' %}",
        "KINDS[config.layout]",
        "if layout.name in ('flat',):",
        "if config.uses_acl:",
        "isinstance(batch, PaddedBatch)",
    ],
)
def test_each_way_of_asking_is_noticed(line):
    assert ASKS.search(line)


def test_no_source_outside_the_layouts_asks_for_the_layout():
    roots = [ROOT / name for name in ("service", "proto", "worker_client")]
    paths = [path for root in roots for kind in ("*.py", "*.html") for path in root.rglob(kind)]
    assert paths
    asking = [
        f"{name}:{number}: {line.strip()}"
        for path in paths
        if not (name := path.relative_to(ROOT).as_posix()).startswith(MAY_ASK)
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if ASKS.search(line)
    ]
    assert asking == []
