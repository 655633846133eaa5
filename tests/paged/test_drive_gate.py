"""Every vLLM beside Slotwise loads the platform plugin's entry point, whether it asked for it or not."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from slotwise.vllm.drive import platform

LOAD = """
import json, os, sys
from importlib.metadata import entry_points
(entry,) = entry_points(group="vllm.platform_plugins", name="slotwise_drive")
modules, variables = set(sys.modules), dict(os.environ)
platform = entry.load()()
added = [name for name in sys.modules.keys() - modules if name.split(".")[0] not in sys.stdlib_module_names]
print(json.dumps([platform, sorted(added), variables == dict(os.environ)]))
"""
EXAMPLE = "slotwise.vllm.drive.host.DrivePlatform"


@pytest.mark.parametrize("variables", [{}, {"SLOTWISE_DRIVE": ""}])
def test_unasked_the_entry_point_loads_only_itself_and_does_not_answer(variables):
    others = {name: value for name, value in os.environ.items() if name != "SLOTWISE_DRIVE"}
    output = subprocess.check_output([sys.executable, "-c", LOAD], env=others | variables, timeout=120)
    assert json.loads(output) == [None, ["slotwise", "slotwise.vllm", "slotwise.vllm.drive"], True]


@pytest.mark.parametrize(
    ("built_in", "plugins", "expected"),
    [
        ({"cuda": lambda: None, "rocm": lambda: 1 / 0}, {}, EXAMPLE),
        ({"cpu": lambda: "CpuPlatform"}, {"hpu": lambda: None}, EXAMPLE),
        ({"cuda": lambda: "CudaPlatform"}, {}, None),
        ({}, {"ascend": lambda: "NPUPlatform"}, None),
    ],
)
def test_the_example_worker_never_displaces_an_accelerator(monkeypatch, built_in, plugins, expected):
    vllm = SimpleNamespace(
        builtin_platform_plugins=built_in, load_plugins_by_group=lambda _: plugins | {"slotwise_drive": platform}
    )
    for name in ("vllm", "vllm.platforms", "vllm.plugins"):
        monkeypatch.setitem(sys.modules, name, vllm)
    monkeypatch.setenv("SLOTWISE_DRIVE", "embedded")
    assert platform() == expected
