"""The `slotwise` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import logging

import typer

from slotwise.cli import buckets, generate, plan, replay, serve, tune

app = typer.Typer(
    help="Turn an LLM scheduler's steps into checked batches, and measure their padding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _log_warnings() -> None:
    logging.basicConfig(format="slotwise: warning: %(message)s")


for command in (serve.serve, plan.plan, replay.replay, tune.tune, buckets.buckets, generate.generate, serve.compile):
    app.command()(command)
