"""The docs' examples run as they stand, apart from their addresses, and their links lead somewhere."""

import json
import re
import subprocess
import sys

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Config, KVGroup
from slotwise.planner.settings.bucketing import Axis, Bucketing
from tests.commands import ROOT, needs, needs_torch

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "tests/vectors/README.md"]


@pytest.fixture(scope="module")
def running():
    with local_sidecar("--grpc", "127.0.0.1:0", "--verify") as sidecar:
        yield sidecar


def example(page, marker, running):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    (block,) = (block for block in blocks if marker in block)
    return block.replace("127.0.0.1:9470", running.target).replace("http://127.0.0.1:9471", running.url)


def output(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("page", "marker"),
    [
        ("README.md", "connect("),
        ("docs/client.md", "agree("),
        ("docs/client.md", "submit("),
        ("docs/ascend.md", "connect("),
        ("docs/padded.md", "connect("),
        ("docs/buckets.md", "read_gaudi_env("),
        pytest.param("docs/guide-runner.md", "TorchBuffers", marks=needs_torch),
        ("docs/guide-runner.md", "CacheFaultError"),
        pytest.param("docs/guide-runner.md", "StepTimer", marks=needs_torch),
    ],
)
def test_python_examples_print_what_their_comments_say(running, page, marker):
    code = example(page, marker, running)
    assert output(sys.executable, "-c", code) == re.search(r"print\(.*\)  # (.*)", code)[1]


@needs("grpcurl")
def test_grpcurl_calls_plan_by_reflection(running):
    plan = json.loads(output("sh", "-c", example("docs/protocol.md", "grpcurl", running)))
    assert plan["batches"][0]["slot_mapping"] == [{"slots": ["28"]}]


@needs("curl")
def test_curl_calls_plan(running):
    plan = json.loads(output("env", "no_proxy=*", "sh", "-c", example("docs/sidecar.md", "curl", running)))
    assert plan["batches"][0]["slot_mapping"] == [[28]]


def test_every_setting_and_metric_is_documented(running):
    settings = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("config", "padded", "buckets", "ascend"))
    metrics = (ROOT / "docs" / "sidecar.md").read_text()
    sections = Config, KVGroup, Bucketing, Axis
    assert [name for section in sections for name in section.model_fields if f"`{name}`" not in settings] == []
    ours = (name for name, *_ in running.scrape() if name.startswith("slotwise_"))
    names = {re.sub(r"^slotwise_|_(bucket|count|sum)$", "", name) for name in ours}
    assert [name for name in names if f"`{name}`" not in metrics] == []


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_relative_links_lead_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page))]
    dead = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            dead.append(f"{page.name}: {link}")
    assert links
    assert dead == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_code_map_names_files_that_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/code.md").read_text())
    sources = [str(path) for path in (*ROOT.glob("*/slotwise/**/*.py"), *ROOT.glob("tests/**/*.py"))]
    assert names
    assert [name for name in names if not any(source.endswith(f"/{name}") for source in sources)] == []
