"""Runs one command: progress and messages go to standard error, the result to standard output."""

import io
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from untrain.errors import UntrainError, UntrainWarning
from untrain.parallel import launcher
from untrain.results import ExtendedResult
from untrain.utils.io import to_json
from untrain.utils.progress import use_progress_display

ERROR_EXIT_CODE = 2
LOG_INTERVAL_SECONDS = 20  # between progress lines, when standard error is not a terminal


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect the file descriptor too, since user code may print from C or a child process."""
    sys.stdout.flush()
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


@contextmanager
def _display_progress(console: Console) -> Iterator[None]:
    progress = Progress(
        *Progress.get_default_columns(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )

    def track_items(items: Iterable[Any], title: str, total: int) -> Iterator[Any]:
        task, logged_at = progress.add_task(title, total=total), time.monotonic()
        try:
            for completed, item in enumerate(items, 1):
                yield item
                progress.advance(task)
                if not console.is_terminal and time.monotonic() - logged_at > LOG_INTERVAL_SECONDS:
                    console.print(f"{title}: {completed:,} of {total:,}")
                    logged_at = time.monotonic()
        finally:
            progress.remove_task(task)

    def print_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        console.print(f"{'Note' if category is UntrainWarning else category.__name__}: {message}", style="yellow")

    displays = use_progress_display(track_items, console.print)
    with warnings.catch_warnings(), _redirect_stdout_to_stderr(), progress, displays:
        warnings.simplefilter("always", UntrainWarning)
        warnings.showwarning = print_warning
        yield


def _create_console(*, stderr: bool) -> Console:
    """Return a console that prints user text literally, never as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _run_on_secondary_rank(compute_result: Callable[[], object]) -> None:
    """Run silently, since rank 0 prints the result and sets the exit code.

    Exit with 0 whenever rank 0 knows the outcome; otherwise the launcher would kill rank 0 before it has printed.
    """
    try:
        with Path(os.devnull).open("w") as devnull, redirect_stdout(devnull), redirect_stderr(devnull):
            compute_result()
    except launcher.LostContactError as error:
        _create_console(stderr=True).print(f"Error: {error}", style="red")
        raise typer.Exit(ERROR_EXIT_CODE) from error
    except UntrainError:
        pass
    except Exception:
        traceback.print_exc()


def run_command(
    compute_result: Callable[[], tuple[Any, Any]],
    print_result: Callable[[Console, Any, Any], None],
    *,
    as_json: bool,
    is_distributed: bool,
) -> None:
    """Call `compute_result`, print the result and output path that it returns, and exit with the result's code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an unencodable character must not change the exit code
    if launcher.get_rank():
        if is_distributed:
            _run_on_secondary_rank(compute_result)
        return
    console = _create_console(stderr=True)
    try:
        if not is_distributed:
            launcher.validate_single_process("This command", launcher.get_world_size())
        with _display_progress(console):
            result, output_path = compute_result()
        if as_json:
            typer.echo(to_json(result.result if isinstance(result, ExtendedResult) else result), nl=False)
        else:
            print_result(_create_console(stderr=False), result, output_path)
    except (Exception, SystemExit) as error:
        # Exit codes 0 and 1 are verdicts, so neither a crash nor sys.exit() in user code may set them.
        if isinstance(error, SystemExit) and isinstance(error.__context__, BrokenPipeError):  # rich, under `| head`
            raise typer.Exit(ERROR_EXIT_CODE) from error
        if not isinstance(error, UntrainError):
            traceback.print_exc()
        message = "The run was ended early by a call to sys.exit()." if isinstance(error, SystemExit) else str(error)
        console.print(f"Error: {message}", style="red")
        if as_json:
            with suppress(OSError):  # standard output may be what failed
                typer.echo(to_json({"error": message}), nl=False)
        raise typer.Exit(ERROR_EXIT_CODE) from error
    raise typer.Exit(getattr(result, "exit_code", 0))
