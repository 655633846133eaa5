"""`slotwise plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.options import flag, reporting


def plan(
    file: Annotated[Path, typer.Argument(help="A recording: a header line, then one step a line.")],
    block_table: Annotated[bool, flag("block-table", "Also print each flat batch's dense block tables.")] = False,
) -> None:
    """Print the plan of each step in a recording, as one line of JSON."""
    from slotwise.analysis.files import read_lines
    from slotwise.analysis.recording import Recording, at_line
    from slotwise.client import connect

    with reporting(file):
        recording = Recording(read_lines(file))
        config = recording.config()
        with connect("embedded", config) as planner:
            if snapshot := recording.snapshot(config):
                planner._restore(snapshot)
            for line, _, step in recording.steps():
                with at_line(line):
                    planned = planner.plan(step)
                fields = planned.to_dict()
                for batch, batch_fields in zip(planned.batches if block_table else (), fields["batches"], strict=False):
                    if batch.has_block_table:
                        batch_fields["block_table"] = [table.ravel().tolist() for table in batch.block_table]
                print(json.dumps(fields))
