"""Folders of recordings, and histograms as files and from sidecars."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from slotwise.analysis.files import read_lines
from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.recording import Recording
from slotwise.analysis.tuning.inputs import read_inputs
from slotwise.analysis.tuning.playback import play
from slotwise.client import connect
from slotwise.stats.shapes import shapes_document
from tests.commands import eventually
from tests.tuning.loads import GAUDI, histogram_of, run, trace, tuned, write_json, write_recording


def num_steps(path):
    return len(Recording(read_lines(path)))


@contextmanager
def answering(status, body=b"", **headers):
    """Yields its URL, and the Authorization of each request."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def test_a_folder_is_halved_for_each_engine_and_counts_its_ranks_once(tmp_path, caplog):
    first, second, other = (
        write_recording(tmp_path / f"{name}.jsonl", GAUDI | {"engine_id": name[0], "num_blocks": blocks}, trace(size))
        for name, blocks, size in [("a-1", 200, 30), ("a-2", 200, 150), ("b-1", 210, 90)]
    )
    write_recording(tmp_path / "b-rank-1.jsonl", GAUDI | {"engine_id": "b", "rank": 1}, trace(30))
    (tmp_path / "c.jsonl").write_text('{"version": 1, "con')
    lengths = num_steps(first) + num_steps(second), num_steps(other)
    last_line = num_steps(second) + 2
    with second.open("a") as file:
        file.write('{"requests": [{"id')

    report = tuned(tmp_path, "--out", tmp_path / "out")

    assert report["steps"] == {
        "fitted": sum(each // 2 for each in lengths),
        "unseen": sum(-(-each // 2) for each in lengths),
    }
    assert report["config"]["num_blocks"] == 210
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        f"line {last_line} is cut short, and is left out",
        "has no whole step, and is left out",
    ]


def test_a_sidecars_url_and_its_recordings_give_the_steps_that_it_planned(tmp_path):
    path = write_recording(tmp_path / "steps", GAUDI, trace())
    stored = write_json(tmp_path / "stored", shapes_document([histogram_of(path)]))
    recording = Recording(read_lines(path))
    token, folder = {"SLOTWISE_HTTP_TOKEN": "a-token-of-some-length"}, tmp_path / "recorded"
    with local_sidecar("--record", str(folder), "--record-bytes", str(2**20), **token) as sidecar:
        url, headers = f"{sidecar.url}/debug/shapes", {"Authorization": f"Bearer {token['SLOTWISE_HTTP_TOKEN']}"}
        assert "too little data to fit" in run(url, "--out", tmp_path / "live", **token).stderr
        with connect(sidecar.target, recording.config(), fallback=False, timeout_s=30) as planner:
            for _, _, step in recording.steps():
                planner.plan(step)
        eventually(lambda: f'"steps":{len(recording)},' in httpx.get(url, headers=headers, trust_env=False).text)
        eventually(lambda: sum(each.read_text().count("\n") - 1 for each in folder.glob("*.jsonl")) == len(recording))
        report = tuned(url, "--out", tmp_path / "live", **token)
        both = tuned(f"{sidecar.url}/debug", stored, "--out", tmp_path / "both", **token)

    assert len(list(folder.glob("*.jsonl"))) > 1
    assert histogram_of(folder).to_dict() == histogram_of(path).to_dict()
    assert report["after"] == tuned(stored, "--out", tmp_path / "from-file")["after"]
    assert (report["steps"], both["steps"]["fitted"]) == ({"fitted": len(recording), "unseen": 0}, 2 * len(recording))
    assert "no unseen part" in report["notes"][0]


def test_an_observed_engines_own_needs_win_unless_a_setting_is_overridden(tmp_path):
    request = {"id": "a", "num_prompt_tokens": 4, "num_computed_tokens": 4, "num_scheduled_tokens": 1}
    step = {"requests": [request | {"num_output_tokens": 1, "block_ids": [[150]]}]}
    header = {"version": 1, "config": GAUDI | {"contiguous_pa": True}}
    # Its defragmenter has moved the block down. Ours, which knows of no other block, moves it further.
    path = write_json(tmp_path / "steps", header, step | {"ran": [["decode", 1, 1, 1, [1, 1, 3], [1, 1, 16]]]})

    for settings, blocks in ({"profile": "gaudi"}, 3), ({"max_num_seqs": 8}, 2):
        assert [cell.blocks for cell in play(read_inputs([str(path)], settings), {}).unseen.cells("decode")] == [blocks]
    write_json(path, header, step | {"ran": [["decode", 0]]})
    assert "steps: line 2: ran.0.1: should be greater" in run(path, "--out", tmp_path / "out").stderr


def test_a_file_that_the_sidecar_deletes_meanwhile_is_left_out(tmp_path, caplog):
    oldest, newest = (write_recording(tmp_path / f"{name}.jsonl", GAUDI, trace(9)) for name in "ab")
    inputs = read_inputs([str(tmp_path)], {})
    oldest.unlink()
    assert sum(half.steps for half in play(inputs, {})) == num_steps(newest)
    assert caplog.messages == [f"{oldest}: has been deleted meanwhile, and is left out"]


def test_histograms_of_other_models_or_settings_are_not_blended(tmp_path):
    one, other = (histogram_of(write_recording(tmp_path / name, GAUDI | {"model": name}, trace())) for name in "ab")
    path = tmp_path / "shapes.json"
    path.write_text(json.dumps(shapes_document([one, other]), indent=2), "utf-16")
    arguments = path, "--out", tmp_path / "out"

    assert "several models, ['a', 'b']; choose one with --model" in run(*arguments).stderr
    assert tuned(*arguments, "--model", "b")["steps"]["fitted"] == other.steps
    short = write_recording(tmp_path / "short", GAUDI | {"model": "b"}, trace(3))
    assert tuned(*arguments, short, "--model", "b")["steps"] == {"fitted": other.steps + num_steps(short), "unseen": 0}
    assert "made with layout 'padded' says nothing of 'flat'" in run(*arguments, "--profile", "cuda").stderr


def test_the_token_goes_to_the_named_server_and_not_to_where_it_redirects():
    empty = json.dumps(shapes_document([])).encode()
    with answering(200, empty) as (last, seen_last), answering(307, Location=last) as (first, seen_first):
        result = run(first, "--out", "unused", SLOTWISE_HTTP_TOKEN="secret")
    assert (seen_first, seen_last) == (["Bearer secret"], [None])
    assert "no input has a worker" in result.stderr


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (401, b"", "status 401; put the sidecar's token in SLOTWISE_HTTP_TOKEN"),
        (200, b"<html>", "is not valid JSON"),
        (200, b'{"workers": []}', "is not a shape histogram"),
    ],
)
def test_a_url_that_gives_no_histogram_is_named(status, body, message):
    with answering(status, body) as (url, _):
        result = run(url, "--out", "unused")
    assert result.exit_code == 2
    assert f"slotwise: {url}: " in result.stderr
    assert message in result.stderr
