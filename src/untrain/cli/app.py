"""The `untrain` program. Feature modules import the library inside their functions, so that `--help` is fast."""

import os
import sys
from typing import Annotated

import typer

from untrain import __version__
from untrain.cli import evaluation, leakage, probes, provenance, queue, unlearning, valuation

app = typer.Typer(
    help="Machine unlearning: remove training data from a model, audit the removal, and measure the loss in utility.",
    epilog="Exit codes: 0 passed, 1 leaks or damaged, 2 error, 3 inconclusive, 4 an unmatched request in a queue.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a traceback with locals would print the records
    rich_markup_mode=None,
)
data = typer.Typer(
    help="Split, correct, diagnose, value and improve training data.", no_args_is_help=True, rich_markup_mode=None
)
for commands in (unlearning.commands, probes.commands, leakage.commands, provenance.commands, evaluation.commands):
    app.add_typer(commands)
for commands in (evaluation.data_commands, valuation.commands):
    data.add_typer(commands)
app.add_typer(queue.commands, name="queue")
app.add_typer(data, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"untrain {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    app(prog_name="untrain")
