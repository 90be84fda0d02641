"""Cover a text with overlapping windows, for a model whose input length is limited."""

from collections.abc import Callable

MIN_WINDOW_LENGTH = 32  # characters


def _slice_windows(text: str, length: int) -> list[str]:
    """Consecutive windows overlap by at least a third, so a passage of that length lies wholly inside one."""
    last_start = max(0, len(text) - length)
    return [text[start : start + length] for start in [*range(0, last_start, 2 * length // 3), last_start]]


def split_into_windows(text: str, max_length: int, fits: Callable[[str], bool]) -> list[str] | None:
    """Return windows of up to `max_length` characters that cover `text` and satisfy `fits`, or None if none do."""
    length = max(1, min(len(text), max_length))
    while not all(map(fits, windows := _slice_windows(text, max(length, 2)))):
        length = 3 * length // 4
        if length < MIN_WINDOW_LENGTH:
            return None
    return windows
