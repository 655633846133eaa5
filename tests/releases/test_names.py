"""Every name that the adapter reads, against each release's own source."""

import os
import re
import shutil
from pathlib import Path

import pytest

from slotwise.vllm.adapter.releases import NEWEST, OLDEST
from tests.releases import names
from tests.releases.reads import adapter_reads, files_elsewhere, imports_elsewhere
from tests.releases.sources import Source, fetch

READS, UNKNOWN_READS = adapter_reads()
READS |= imports_elsewhere()


def differences(source, release, package="vllm"):
    """A name that comes back counts too, because the adapter tells releases apart by the names that they have."""
    for name, place in READS.items():
        if re.match(rf"{package}\b", name) and (is_there := source.has(name)) != names.is_expected(name, release):
            yield f"{package} {release} {'unexpectedly has' if is_there else 'lacks'} {name}, read at {place}"


def test_a_release_has_the_names_that_the_adapter_reads(source_of, release):
    if found := [*differences(source_of(release), release)]:
        pytest.fail("\n".join(found), pytrace=False)


def test_vllm_gaudi_has_the_names_that_the_adapter_reads():
    if not (folder := os.environ.get("SLOTWISE_GAUDI_SOURCE")):
        pytest.skip("vllm-gaudi has no wheel on PyPI: set SLOTWISE_GAUDI_SOURCE to a checkout")
    assert [*differences(Source(Path(folder)), names.RELEASES[0], "vllm_gaudi")] == []


def test_every_read_of_the_adapter_is_placed():
    assert not UNKNOWN_READS, "\n".join(["Add these to tests/releases/names.py:", *UNKNOWN_READS])


def test_the_tables_hold_no_name_that_the_adapter_has_stopped_reading():
    entries = *names.SINCE, *names.UNTIL, *names.CLASSES.values()
    assert [entry for entry in entries if not any(f"{name}.".startswith(f"{entry}.") for name in READS)] == []


def test_the_checked_releases_are_the_supported_range():
    oldest, newest = (int(release.removeprefix("0.")) for release in (OLDEST, NEWEST))
    assert sorted({int(release.split(".")[1]) for release in names.RELEASES}) == [*range(oldest, newest + 1)]


def test_no_file_outside_the_adapter_uses_a_name_that_differs_by_release():
    varying = {re.split("[:.]", name)[-1] for name in (*names.SINCE, *names.UNTIL)}
    pattern = re.compile(rf"(?:\.|import |attr\(\w+, \")({'|'.join(varying)})\b")
    others = files_elsewhere()
    assert others
    assert [(path.name, name) for path in others for name in pattern.findall(path.read_text())] == []


@pytest.mark.parametrize(
    ("path", "old", "new", "said"),
    [
        ("v1/core/sched/output.py", "finished_req_ids", "done", "lacks {OUTPUT}SchedulerOutput.finished_req_ids"),
        ("v1/core/sched/output.py", "prompt_len", "length", "lacks {OUTPUT}NewRequestData.prompt_len"),
        ("v1/core/sched/output.py", "new_token_ids", "resumed_req_ids", "unexpectedly has {OUTPUT}CachedRequestData"),
        ("v1/worker/gpu/model_runner.py", "cudagraph_manager", "graphs", "lacks {V2}.cudagraph_manager"),
        ("v1/core/single_type_kv_cache_manager.py", "SinkFullAttentionManager", "Sink", "lacks {MANAGERS}SinkFull"),
    ],
)
def test_a_renamed_name_is_reported_with_its_release(source_of, tmp_path, path, old, new, said):
    release = names.RELEASES[-1]
    shutil.copytree(fetch(release) / "vllm", tmp_path / "vllm", copy_function=os.symlink)
    changed = tmp_path / "vllm" / path
    text = changed.read_text()
    changed.unlink()  # It is a link into the cache.
    changed.write_text(re.sub(rf"\b{old}\b", new, text))
    (found,) = differences(Source(tmp_path), release)
    assert found.startswith(f"vllm {release} {said.format_map(vars(names))}")


@pytest.mark.parametrize(
    "code",
    [
        "stranger.num_tokens",
        "vllm_config.cache_config.block_size.bits",
        "getattr(stranger, 'num_tokens', 0)",
        "getattr(vllm_config, name)",
        "vars(vllm_config)['model_config']",
        "kind == 'NewKindOfManager'",
        "from vllm.v1.outputs import ModelRunnerOutput; ModelRunnerOutput(**fields)",
    ],
)
def test_a_read_that_the_tables_cannot_place_is_reported(tmp_path, code):
    (tmp_path / "new.py").write_text(code)
    _, (unknown,) = adapter_reads(tmp_path)
    assert unknown.startswith("new.py:1: ")


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("parallel.new_size", names.CONFIG + "ParallelConfig.new_size"),
        ("hasattr(cached, 'values')", names.OUTPUT + "CachedRequestData.values"),
        ("from vllm.v1.outputs import ModelRunnerOutput; ModelRunnerOutput(new=1)", names.RUNNER_OUTPUT + ".new"),
    ],
)
def test_a_new_read_is_checked_without_being_listed(tmp_path, code, name):
    (tmp_path / "new.py").write_text(code)
    found, unknown = adapter_reads(tmp_path)
    assert (found[name], unknown) == ("adapter/new.py:1", [])
