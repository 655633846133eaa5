"""Compiled code is loaded from the cache until something that it uses changes, in whichever file."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from slotwise.planner.compiler import compiled

SOURCES = {
    "cached_entry": "from cached_outer import outer\ndef entry(value: int):\n    return outer(value)\n",
    "cached_outer": """
from cached_inner import inner
from slotwise.planner import limits
from slotwise.planner.kernel import kernel
@kernel
def outer(value):
    return inner(value) + limits.MAX_RANK % 10
""",
    "cached_inner": """
from typing import NamedTuple
from cached_constants import FACTOR, OFFSETS
from cached_wording import describe
from slotwise.planner.kernel import kernel
class Pair(NamedTuple):
    left: int
    right: int
@kernel
def inner(value):
    return Pair(value, 0).left * FACTOR + OFFSETS[1] + 100
""",
    "cached_constants": "FACTOR = 2\nOFFSETS = (0, 30)\nUNUSED = 1\n",
    "cached_wording": "def describe():\n    return 'old'\n",
}
RESULT = 10 * 2 + 30 + 100 + 5


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Imports the sources anew and compiles their entry, as a new process would. The first start has been made."""
    for name, source in SOURCES.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python's own cache can miss an edit within a second.

    def forget():
        for name in SOURCES:
            sys.modules.pop(name, None)

    def start_anew():
        forget()
        return compiled(importlib.import_module("cached_entry").entry)

    assert start_anew()(10) == RESULT
    yield start_anew
    forget()


def edit(folder, name, old, new):
    assert old in SOURCES[name]
    (folder / f"{name}.py").write_text(SOURCES[name].replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new", "difference"),
    [
        pytest.param("cached_outer", "+ limits", "- limits", -10, id="a kernel"),
        pytest.param("cached_inner", "+ 100", "+ 101", 1, id="a number in a kernel's kernel"),
        pytest.param("cached_inner", ".left", ".right", -20, id="a name in a kernel"),
        pytest.param("cached_inner", "left: int\n    right", "right: int\n    left", -20, id="a record's fields"),
        pytest.param("cached_constants", "FACTOR = 2", "FACTOR = 3", 10, id="a constant"),
        pytest.param("cached_constants", "30", "34", 4, id="a tuple of constants"),
    ],
)
def test_a_change_to_what_an_entry_uses_takes_effect(start, tmp_path, name, old, new, difference):
    edit(tmp_path, name, old, new)
    assert start()(10) == RESULT + difference


def test_a_change_to_a_constant_that_is_read_through_its_module_takes_effect(start, monkeypatch):
    monkeypatch.setattr("slotwise.planner.limits.MAX_RANK", 4096)
    assert start()(10) == RESULT + 1


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        pytest.param("cached_wording", "old", "newer", id="a file without kernels"),
        pytest.param("cached_constants", "UNUSED = 1", "UNUSED = 2", id="an unused constant"),
        pytest.param("cached_inner", "@kernel", "# A comment.\n@kernel", id="a comment above a kernel"),
    ],
)
def test_any_other_change_leaves_the_cache_in_use(start, tmp_path, name, old, new):
    edit(tmp_path, name, old, new)
    assert start().stats.cache_hits.total() == 1


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cache_file_that_was_cut_short_is_replaced(start, caplog, suffix, kept):
    (path,) = Path(start().stats.cache_path).glob(f"cached_entry*.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert (start()(10), "the kernel cache is damaged" in caplog.text) == (RESULT, True)
    assert start().stats.cache_hits.total() == 1


def test_machine_code_that_has_changed_in_the_cache_is_not_run(start, tmp_path):
    constant, other = (number.to_bytes(4, "little") for number in (0x12345600 + 35, 0x12345700 + 35))
    edit(tmp_path, "cached_inner", "+ 100", "+ 0x12345600")
    cache = Path(start().stats.cache_path)
    (path,) = (path for path in cache.glob("cached_entry*.nbc") if constant in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(constant, other))
    # In a new process, since this one has the sound code under the same symbol.
    code = "import cached_entry; from slotwise.planner.compiler import compiled\n"
    code += "print(compiled(cached_entry.entry)(10))"
    result = subprocess.run([sys.executable, "-Bc", code], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.stdout, "is damaged" in result.stderr) == (f"{RESULT - 100 + 0x12345600}\n", True), result.stderr


def test_a_full_disk_costs_only_the_cache(start, tmp_path):
    edit(tmp_path, "cached_inner", "+ 100", "+ 101")
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024)); import cached_entry\n"
    code += "from slotwise.planner.compiler import compiled; print(compiled(cached_entry.entry)(10))"
    result = subprocess.run([sys.executable, "-Bc", code], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.stdout, "File too large" in result.stderr) == (f"{RESULT + 1}\n", True), result.stderr
