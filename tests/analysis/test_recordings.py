"""Recordings that end early."""

import json

import pytest

from slotwise.analysis.files import read_lines
from slotwise.analysis.recording import Recording
from slotwise.planner.errors import FileError


def read(tmp_path, content):
    (path := tmp_path / "recording").write_bytes(content.encode() if isinstance(content, str) else content)
    return Recording(read_lines(path))


def test_a_recording_cut_at_any_byte_keeps_its_whole_steps(tmp_path, caplog):
    request = {"id": 'é"\\😀', "num_prompt_tokens": 12, "num_computed_tokens": 0, "num_scheduled_tokens": 12}
    step = {"requests": [request | {"block_ids": [[3]], "num_draft_tokens": None}], "finished": []}
    header = b'{"version": 1, "config": {"num_blocks": 8}}\n'
    whole = header + "".join(json.dumps(step, ensure_ascii=escape) + "\n" for escape in (True, True, False)).encode()
    for end in range(1, len(whole) + 1):
        caplog.clear()
        is_cut, num_lines = b"\n" not in whole[end - 1 : end + 1], whole[: end + 1].count(b"\n")
        if is_cut and num_lines < 2:
            with pytest.raises(FileError, match=f"line {num_lines + 1}: is not valid JSON"):
                list(read(tmp_path, whole[:end]).steps())
            continue
        steps = [numbered.fields for numbered in read(tmp_path, whole[:end]).steps()]
        assert steps == [step] * (num_lines - 1)
        assert len(caplog.messages) == is_cut


@pytest.mark.parametrize("last", ['{"requests": [\n', '{"requests": [}'])
def test_any_other_bad_last_line_is_refused(tmp_path, last):
    with pytest.raises(FileError, match="line 3: is not valid JSON"):
        list(read(tmp_path, '{"version": 1, "config": {"num_blocks": 8}}\n{}\n' + last).steps())
