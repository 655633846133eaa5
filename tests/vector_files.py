"""The cases of a JSON vector file, as pytest parameters."""

import json
from pathlib import Path

import pytest


def load_cases(name):
    return json.loads((Path(__file__).parent / "vectors" / f"{name}.json").read_text())["cases"]


def each_case(name, keep=lambda case: True):
    cases = [case for case in load_cases(name) if keep(case)]
    assert cases
    return pytest.mark.parametrize("case", cases, ids=[case.get("id") or case["name"] for case in cases])
