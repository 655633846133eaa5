"""Every vLLM beside Slotwise loads the platform plugin's entry point, whether it asked for it or not."""

import json
import os
import subprocess
import sys

import pytest

LOAD = """
import json, os, sys
from importlib.metadata import entry_points
(entry,) = entry_points(group="vllm.platform_plugins", name="slotwise_drive")
modules, variables = set(sys.modules), dict(os.environ)
platform = entry.load()()
added = [name for name in sys.modules.keys() - modules if name.split(".")[0] not in sys.stdlib_module_names]
print(json.dumps([platform, sorted(added), variables == dict(os.environ)]))
"""


@pytest.mark.parametrize(
    ("variables", "platform"),
    [
        ({}, None),
        ({"SLOTWISE_DRIVE": ""}, None),
        ({"SLOTWISE_DRIVE": "embedded"}, "slotwise.vllm.drive.host.DrivePlatform"),
    ],
)
def test_the_entry_point_loads_only_itself_and_answers_only_if_asked(variables, platform):
    others = {name: value for name, value in os.environ.items() if name != "SLOTWISE_DRIVE"}
    output = subprocess.check_output([sys.executable, "-c", LOAD], env=others | variables, timeout=120)
    assert json.loads(output) == [platform, ["slotwise", "slotwise.vllm", "slotwise.vllm.drive"], True]
