"""The command `probes`."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import untrain
from untrain.cli.declaration import ColumnMap, declare_command
from untrain.cli.terminal import print_fields
from untrain.errors import InputError, format_count

if TYPE_CHECKING:
    from rich.console import Console

    from untrain.leakage.probe_file import ProbeFile

commands = typer.Typer()


def print_probe_file(console: "Console", result: "ProbeFile", _: None) -> None:
    probe_count, fact_count = format_count(result.probe_count, "probe"), format_count(result.fact_count, "fact")
    console.print(
        f"Wrote {probe_count} for {fact_count} of {format_count(result.record_count, 'record')}.", style="bold"
    )
    command = f"untrain leakage MODEL {shlex.quote(result.path)} --max-leak 0.01"
    print_fields(console, [("File", result.path), ("Next", command)], result.notes)


@declare_command(commands, print_probe_file)
def probes(
    rows: Annotated[
        str | None, Argument(metavar="[ROWS]", help="The rows to probe for: questions with answers, chats or texts.")
    ] = None,
    *,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="A new file: .csv, .jsonl, .parquet or .xlsx.")
    ] = "probes.csv",
    train: Annotated[str | None, Option(metavar="FILE", help="The training data, with --ids or --where.")] = None,
    ids: Annotated[str | None, Option(metavar="FILE", help="The forget set: indices from 0, or --id-column.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="COLUMN=VALUE", help="Select the forget set by a column. Repeatable.")
    ] = None,
    id_column: Annotated[str | None, Option(help="The column that ids refer to.")] = None,
    column_map: ColumnMap = None,
    forget_set: Annotated[str | None, Option(metavar="FILE", help="The same as ROWS.")] = None,
    retain_set: Annotated[
        str | None, Option(metavar="FILE", help="With ROWS, other rows. What is common in them is not a fact.")
    ] = None,
    rewordings: Annotated[int, Option(help="The maximum number of rewordings of each question.")] = 3,
    prefills: Annotated[bool, Option(help="Also begin each answer, up to a fact.")] = True,
) -> "tuple[ProbeFile, None]":
    """Write probes for the facts of a forget set, for `untrain leakage`."""
    if rows is not None and forget_set is not None:
        raise InputError(f"Both {rows!r} and --forget-set {forget_set!r} name the rows to probe for. Give one.")
    from untrain.data.column_mapping import parse_mapping_options
    from untrain.data.schema import Schema

    schema = Schema(id=id_column and id_column.strip(), columns=parse_mapping_options(column_map or ()))
    selection = None
    if flags := {name: value for name, value in {"ids": ids, "where": where}.items() if value}:
        from untrain.cli.request_arguments import parse_selection  # imports torch

        selection = parse_selection(flags, schema, str.strip)
    result = untrain.write_probes(
        output,
        train,
        selection,
        forget_set=forget_set if rows is None else rows,
        retain_set=retain_set,
        schema=schema,
        rewordings=rewordings,
        prefills=prefills,
    )
    return result, None
