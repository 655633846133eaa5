"""Steps to draw, and ways to read what was drawn."""

import re

from slotwise.client import connect
from tests.cases import new, step

HOSTILE = (
    "<img src=//a.invalid/x onerror=alert(1)>",
    '"></title></svg><script>alert(1)</script>',
    "{{ 7*7 }} &amp; ' onclick='x",
)


def stats_of(config, *requests, **fields):
    with connect("embedded", config) as planner:
        return planner.plan(step(*requests, **fields)).stats()


def prompt(req_id="a", length=3, first_block=1):
    """For blocks of 4 tokens."""
    return new(req_id, length, 0, length, list(range(first_block, first_block - -length // 4)))


class Worker:
    """What the page reads of a worker."""

    mode, peer, warnings, last_refusal, latest, num_steps = "drive", "unix:", (), None, None, 0

    def __init__(self, fleet, config, worker_id=0, **fields):
        vars(self).update(fields, worker_id=worker_id, config=config, group=fleet.join(config, self))


def part(html, element_id):
    """The text from an element up to the end of its section or row."""
    found = re.search(rf'<(section|tr|b)[^>]* id="{element_id}"[^>]*>(.*?)</\1>', html, re.DOTALL)
    return " ".join(re.sub(r"<[^>]*>", " ", found[2]).split())
