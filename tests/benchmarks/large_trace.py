"""Time and memory to read a trace of the size and spelling of Azure's 2024 conversation trace, beside a bare read."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WEEK_US, CHUNK = 7 * 86400 * 10**6, 10**5


def write(path, num_rows):
    rng, start = np.random.default_rng(0), np.datetime64("2024-05-12", "us")
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for first in range(0, num_rows, CHUNK):
            rows = np.arange(first, min(first + CHUNK, num_rows))
            times = np.datetime_as_string(start + ((rows + rng.random(len(rows))) * WEEK_US / num_rows).astype(int))
            columns = times, rng.integers(2, 8000, len(rows)), rng.integers(1, 1000, len(rows))
            text = "".join(map("{}+00:00,{},{}\n".format, *(each.tolist() for each in columns)))
            file.write(text.replace("T", " "))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=27_000_000)
    num_rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        write(path := Path(name) / "week.csv", num_rows)
        started = time.monotonic()
        with path.open() as file:
            assert sum(1 for _ in csv.reader(file)) == num_rows + 1
        bare_s, started = time.monotonic() - started, time.monotonic()
        options = "--start", "3d", "--duration", "1h", "--limit", "20", "--target", "embedded"
        with subprocess.Popen([sys.executable, "-m", "slotwise.cli", "replay", path, *options]) as replay:
            _, status, usage = os.wait4(replay.pid, 0)
        assert status == 0
        took_s = time.monotonic() - started
        print(f"{num_rows:,} rows in {path.stat().st_size / 2**30:.2f} GiB: the whole command takes {took_s:.0f} s,")
        print(f"{took_s / bare_s:.1f} times a bare csv.reader, and at most {usage.ru_maxrss / 2**10:,.0f} MiB.")


if __name__ == "__main__":
    main()
