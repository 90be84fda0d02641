"""Progress of long loops. Each stage is logged, and is shown only if a caller such as the CLI installs a display."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from untrain.errors import logger

ProgressDisplay = Callable[[Iterable[Any], str, int], Iterable[Any]]

_display: ContextVar[ProgressDisplay | None] = ContextVar("display", default=None)
_status_display: ContextVar[Callable[[str], object] | None] = ContextVar("status display", default=None)


def track_progress[T](items: Iterable[T], title: str, total: int) -> Iterable[T]:
    logger.info("%s (total: %d)", title, total)
    display = _display.get()
    return items if display is None else display(items, title, total)


def report_status(create_message: Callable[[], str]) -> None:
    """Log a message and display it. It is created only if one of the two has a reader, since that may take time."""
    display = _status_display.get()
    if display is not None or logger.isEnabledFor(logging.INFO):
        logger.info("%s", message := create_message())
        if display is not None:
            display(message)


@contextmanager
def use_progress_display(
    display: ProgressDisplay, status_display: Callable[[str], object] | None = None
) -> Iterator[None]:
    token, status_token = _display.set(display), _status_display.set(status_display)
    try:
        yield
    finally:
        _display.reset(token)
        _status_display.reset(status_token)
