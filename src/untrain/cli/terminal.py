"""Prints labelled lines and tables. `--help` imports this module, so it must not import rich at load time."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

EXIT_CODE_STYLES = {0: "bold green", 1: "bold red", 3: "bold yellow"}


def print_fields(
    console: "Console", fields: Iterable[tuple[str, str]], notes: Iterable[str] = (), directory: Path | None = None
) -> None:
    """Print each (label, text) of `fields`, then `notes`, then the path of the report in `directory`."""
    from untrain.utils.io import REPORT_FILE

    lines = [*fields, *(("Note", note) for note in notes)]
    if directory:
        lines.append(("Report", str(directory / REPORT_FILE)))
    for label, text in lines:
        console.print(f"{label + ':':8} {text}")


def print_table(
    console: "Console", headings: Sequence[str], rows: Iterable[Sequence[str]], max_rows: int | None = 20
) -> None:
    """Print the first `max_rows` of `rows`, or nothing if there are none."""
    from rich.box import SIMPLE_HEAD
    from rich.table import Column, Table

    if not (rows := list(rows)):
        return
    value_columns = (Column(heading, justify="right", no_wrap=True) for heading in headings[1:])
    name_column = Column(headings[0], overflow="fold")
    table = Table(name_column, *value_columns, box=SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, *cells in rows[:max_rows]:
        table.add_row(name if name.isprintable() else repr(name), *cells)
    console.print(table)
    if omitted_count := len(rows) - table.row_count:
        console.print(f" and {omitted_count:,} more, in --json\n")
