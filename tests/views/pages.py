"""Steps to draw, and ways to read what was drawn."""

import re
from types import SimpleNamespace

from slotwise.client import connect
from slotwise.planner.counts import outline_of
from tests.cases import new, step

HOSTILE = (
    "<img src=//a.invalid/x onerror=alert(1)>",
    '"></title></svg><script>alert(1)</script>',
    "{{ 7*7 }} &amp; ' onclick='x",
)


def outline(config, *requests, **fields):
    with connect("embedded", config) as planner:
        return outline_of(planner.plan(step(*requests, **fields)), config)


def prompt(req_id="a", length=3, first_block=1):
    """For blocks of 4 tokens."""
    return new(req_id, length, 0, length, list(range(first_block, first_block - -length // 4)))


def worker(worker_id, config, **fields):
    defaults = {"mode": "drive", "peer": "unix:", "warnings": (), "last_refusal": None, "latest": None, "num_steps": 0}
    return SimpleNamespace(worker_id=worker_id, config=config, **(defaults | fields))


def part(html, element_id):
    """The text from an element up to the end of its section or row."""
    found = re.search(rf'<(section|tr|b)[^>]* id="{element_id}"[^>]*>(.*?)</\1>', html, re.DOTALL)
    return " ".join(re.sub(r"<[^>]*>", " ", found[2]).split())
