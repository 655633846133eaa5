"""The `slotwise` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import logging
from importlib.metadata import version
from typing import Annotated

import typer

from slotwise.cli import buckets, check, compare, generate, plan, replay, serve, tune

app = typer.Typer(
    help="Turn an LLM scheduler's steps into checked batches, and measure their padding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"slotwise {version('slotwise')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    logging.basicConfig(format="slotwise: warning: %(message)s")


for command in (
    serve.serve,
    plan.plan,
    check.check,
    replay.replay,
    tune.tune,
    compare.compare,
    buckets.buckets,
    generate.generate,
    serve.compile,
):
    app.command()(command)
