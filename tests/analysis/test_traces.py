"""Traces as people save them."""

import gzip

import pytest

from slotwise.analysis.files import read_lines
from slotwise.analysis.traces.reader import read_trace
from slotwise.planner.errors import FileError

CLEAN = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-12 23:59:58.2500000,374,44\n2023-11-13 00:00:01.5000000,1313,9\n"
)
EXPECTED = [(0.0, 374, 44), (3.25, 1313, 9)]
HEADER, FIRST, SECOND = CLEAN.splitlines()


def read(tmp_path, content):
    path = tmp_path / "trace"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(read_lines(path)).requests


def with_dates(first, second):
    return f"{HEADER}\n{first},374,44\n{second},1313,9"


SAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n").rstrip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "other case and spacing": CLEAN.replace(HEADER, "Timestamp, context_tokens, Generated Tokens"),
    "title and empty rows": f"Requêtes,,\n\n{HEADER}\n,,\n{FIRST}\n\n{SECOND}\n,,\n".encode("cp1252"),
    "unsorted": f"{HEADER}\n{SECOND}\n{FIRST}",
    "other columns": "n,GeneratedTokens,TIMESTAMP,ContextTokens\n"
    "1,44,2023-01-02 1:00:00,374\n2,9,2023-01-02 1:00:03.25,1313",
    "formatted numbers": CLEAN.replace("1313", '"1,313"').replace("374", "374.0"),
    "exponents": CLEAN.replace("1313", "1.313000000000000000e+03").replace("374", "3.74E2"),
    "a repeated header": f"{HEADER}\n{FIRST}\n{HEADER}\n{SECOND}",
    "no seconds": with_dates("2023-11-12 10:00", "2023-11-12 10:00:03.25"),
    "zones": with_dates("2023-11-12T23:59:58.25Z", "2023-11-13T01:00:01.5+01:00"),
    "day first": with_dates("12.11.2023 23:59:58.25", "13.11.2023 00:00:01.5"),
    "month first": with_dates("11/12/2023 11:59:58.25 PM", "11/13/2023 12:00:01.5 AM"),
    "one day in either order": with_dates("01/02/2023 10:00:00", "01/02/2023 10:00:03.25"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_azure_as_saved(tmp_path, content):
    assert [request[:3] for request in read(tmp_path, content)] == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("time,in,out\n1,2,3", "no known trace; it has 'time', 'in', 'out'. Name them with --columns"),
        (HEADER, "no requests"),
        (CLEAN.replace("374", "-1"), "line 2: ContextTokens: '-1' must be a whole number"),
        (CLEAN.replace("374", "1.000"), "line 2: ContextTokens: '1.000'"),
        (CLEAN.replace(",9", ","), "line 3: GeneratedTokens: is required"),
        (CLEAN.replace("1313", "1,313"), "line 3: has 4 cells"),
        (with_dates("01/02/2023 10:00:00", "02/02/2023 10:00:00"), "line 2: .* the day or the month may come first"),
        (with_dates("15:46.7", "15:50.9"), "line 2: TIMESTAMP: '15:46.7' is not a date"),
        (with_dates("2023-11-12 10:00:00+99:00", "2023-11-12 10:00:01"), "line 2: TIMESTAMP: .* is not a date"),
        (with_dates("45246.76", "45246.77"), "TIMESTAMP: the unit is not known"),
        (with_dates('"2023-11-12\n10:00:00"', "2023-11-12 10:00:01"), "line 2: TIMESTAMP: .* has several lines"),
        (f'{HEADER},note\n{FIRST},"two\nlines"\n{SECOND}x', "line 4: GeneratedTokens: '9x'"),
        (CLEAN + "," * 2**19, "has a line past the limit"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot be read"),
    ],
)
def test_azure_refusals_name_the_cause(tmp_path, content, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"timestamp": 0, "input_length": null, "output_length": 1}', "line 1: input_length: is required"),
        ('{"timestamp": 0, "input_length": 0, "output_length": 1}', "line 1: input_length: '0' must be a whole number"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [1, 2]}', "2 hash ids for a prompt of 1"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": ["a"]}', "must be a list of whole"),
        ('{"timestamp": 0,', "line 1: is not valid JSON"),
        ('{"input_lens": [1, 2], "output_lens": [1]}', "output_lens: must be a list as long as input_lens"),
        ('{"completed": 3, "request_throughput": 1.5}', "save it with --save-detailed"),
        ('{"timestamp": NaN, "input_length": 1, "output_length": 1}', "timestamp: 'nan' is not a number"),
        ("[{}, 3]", "lists 3, where each request must be an object"),
    ],
)
def test_refusals_of_json_name_the_cause(tmp_path, row, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path, row)


BURSTGPT = (
    "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,374,44,418,Conversation log\n6,ChatGPT,0,0,0,API log\n8.25,GPT-4,1313,9,1322,API log\n"
)


@pytest.mark.parametrize(
    "content",
    [
        BURSTGPT,
        BURSTGPT.replace(",", ";").replace(".", ",").upper(),
        BURSTGPT.replace("\n5,", "\n2023-01-02 1:00:00,").replace("8.25", "2023-01-02 1:00:03.25"),
    ],
)
def test_burstgpt_times_are_seconds_and_failed_requests_are_left_out(tmp_path, content):
    assert [request[:3] for request in read(tmp_path, content)] == EXPECTED


@pytest.mark.parametrize(
    ("time", "message"),
    [('"1,234"', "decimals or for thousands"), ("1.2E+06", "has lost digits"), ("nan", "not")],
)
def test_burstgpt_times_that_could_be_misread_are_refused(tmp_path, time, message):
    with pytest.raises(FileError, match=f"line 4: Timestamp: .*{message}"):
        read(tmp_path, BURSTGPT.replace("8.25", time))
