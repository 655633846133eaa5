"""A tuning report, for a terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from slotwise.views.tuning import comparison, curve_table, describe_split, how_to_apply, terms_of


def print_tuning(report: Mapping[str, Any], console: Console) -> None:
    console.print(describe_split(report), *report["assumptions"], sep="\n")
    table = _table("", "Before", "After")
    for title, rows in comparison(report).items():
        table.add_row(f"\n{title}")
        for name, *values in rows:
            table.add_row(f"  {name}", *values)
    header, *points = curve_table(report)
    curve = _table(*header)
    for point in points:
        curve.add_row(*point)
    console.print(table, "", "Waste against the number of shapes, which --budget sets:", curve, "", sep="\n")
    console.print(report["verdict"], *report["notes"], sep="\n")
    console.print("", *terms_of(report), how_to_apply(report), sep="\n")
    if report["apply"]:
        print(report["apply"])  # Not through Rich, which would wrap the line or change a path's characters.


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in others:
        table.add_column(name, justify="right")
    return table
