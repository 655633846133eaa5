"""`slotwise check`."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from slotwise.cli.options import flag
from slotwise.planner.errors import FileError

logger = logging.getLogger(__name__)


def check(
    files: Annotated[list[Path], typer.Argument(help="Recordings, or folders of them.", readable=False)],
    as_json: Annotated[bool, flag("json", "Print the report as JSON.")] = False,
) -> None:
    """List every KV cache fault in recordings. Exits with 0 for none, 1 for faults and 2 for bad input."""
    from slotwise.analysis.checking import faults_by_line
    from slotwise.analysis.files import read_lines
    from slotwise.analysis.recording import Recording, read_if_begun, recordings_in

    report: dict[str, Any] = {"files": 0, "steps": 0, "faults": [], "unguarded": [], "errors": []}

    @contextmanager
    def going_on(path: Path) -> Iterator[None]:
        try:
            yield
        except FileError as error:
            report["errors"].append({"file": str(path), "message": str(error)})
            typer.echo(f"slotwise: {path}: {error}", err=True)

    def check_file(path: Path, recording: Recording) -> None:
        for index in (at for at, group in enumerate(recording.config().kv_groups) if not group.guarded):
            report["unguarded"].append({"file": str(path), "kv_group": index})
            logger.warning("%s: KV group %d is not guarded, so it is not checked across steps", path, index)
        for line, faults in faults_by_line(recording):
            report["steps"] += 1
            for fault in faults:
                report["faults"].append({"file": str(path), "line": line, **fault._asdict(), "message": str(fault)})
                if not as_json:
                    typer.echo(f"{typer.format_filename(path)}:{line}: {fault.kind}: {fault}")
        report["files"] += 1

    for source in files:
        num_seen = report["files"] + len(report["errors"])
        with going_on(source):
            if not source.is_dir():
                check_file(source, Recording(read_lines(source)))
                continue
            for path in recordings_in(source):
                with going_on(path):
                    if (recording := read_if_begun(path)) is not None:
                        check_file(path, recording)
            if report["files"] + len(report["errors"]) == num_seen:
                raise FileError("has no recording with a whole step")
    print(json.dumps(report) if as_json else _summary(report))
    raise typer.Exit(2 if report["errors"] else 1 if report["faults"] else 0)


def _summary(report: dict[str, Any]) -> str:
    from slotwise.views.render import counted

    found = f"{counted(len(report['faults']), 'fault')} in {counted(report['steps'], 'step')}"
    unread = f"; {counted(len(report['errors']), 'input')} could not be checked to the end" if report["errors"] else ""
    return f"{found}; {counted(report['files'], 'recording')} checked{unread}"
