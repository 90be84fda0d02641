"""Decode a user's text file and parse its JSON. chardet detects the encoding; an ambiguous result is an error."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import chardet

from untrain.errors import InputError, format_values, warn_user

MAX_DEPTH = 100  # the recursive code that consumes the value must stay within Python's recursion limit


def _exceeds_max_depth(value: Any) -> bool:
    containers = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        children = (container.values() if isinstance(container, dict) else container for container in containers)
        containers = [child for values in children for child in values if isinstance(child, list | dict)]
        if not containers:
            return False
    return True


def parse_json(text: str, source: str) -> Any:
    """Return `json.loads(text)`. `source` starts the error message, as in "Line 3 of rows.jsonl".

    Raises:
        json.JSONDecodeError: `text` has a syntax error.
        InputError: `text` exceeds MAX_DEPTH, or Python's limit on the digits of an integer.
    """
    try:
        value = json.loads(text)
        if text.count("[") + text.count("{") <= MAX_DEPTH or not _exceeds_max_depth(value):
            return value
    except RecursionError:
        pass
    except json.JSONDecodeError:
        raise
    except ValueError as error:
        raise InputError(f"{source} has an integer with too many digits to parse. Write it as a string.") from error
    raise InputError(f"{source} has JSON nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


MAX_FILE_BYTES = 2 * 10**9
UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
WINDOWS_ENCODINGS = ("cp874", "cp932", "cp949", "gb18030", "big5hkscs", *(f"cp{page}" for page in range(1250, 1258)))
# The best confidence must exceed ratio * other + CONFIDENCE_MARGIN for every candidate that yields different text.
# English text scores high as Windows-1252 whatever its few non-ASCII bytes are, so it needs a higher ratio.
CONFIDENCE_RATIO, ENGLISH_CONFIDENCE_RATIO, CONFIDENCE_MARGIN = 1.5, 2.0, 0.02

# Maps a resolved path to its encoding. The key None applies to every file that is not detected as Unicode.
_declared_encodings: ContextVar[dict[Path | None, str]] = ContextVar("declared_encodings")


def _validate_text_codec(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise InputError(
            f"The encoding {encoding!r} is unknown. Give a Python codec name, such as cp1252, cp949 or shift_jis."
        ) from error


@contextmanager
def use_encodings(options: Sequence[str]) -> Iterator[None]:
    """Apply the values of `--encoding`, each NAME or FILE=NAME, to every `read_text` call in this context."""
    encodings: dict[Path | None, str] = {}
    for option in options:
        file, _, encoding = option.rpartition("=")
        _validate_text_codec(encoding)
        path = Path(file).expanduser().resolve() if file else None
        if path is not None and not path.exists():
            raise InputError(f"--encoding {option} names the file {file}, which does not exist. Check the path.")
        if encodings.setdefault(path, encoding) != encoding:
            raise InputError(f"--encoding has conflicting values, {format_values(options)}. Write each as FILE=NAME.")
    token = _declared_encodings.set(encodings)
    try:
        yield
    finally:
        _declared_encodings.reset(token)


def _detect_encoding(content: bytes, path: Path, default_encoding: str | None) -> str:
    best, *others = chardet.detect_all(
        content,
        ignore_threshold=True,
        max_bytes=len(content) + 1,
        include_encodings=(*UNICODE_ENCODINGS, *WINDOWS_ENCODINGS),
        no_match_encoding=None,
    )
    encoding = best["encoding"]
    if encoding and encoding.lower().startswith(("ascii", "utf")) and not others:
        return encoding
    if default_encoding:
        return default_encoding
    text = content.decode(encoding or "ascii", "replace")
    ratio = ENGLISH_CONFIDENCE_RATIO if best["language"] == "en" else CONFIDENCE_RATIO
    alternatives = [
        other["encoding"]
        for other in others
        if ratio * other["confidence"] + CONFIDENCE_MARGIN >= best["confidence"]
        and content.decode(other["encoding"] or "ascii", "replace") != text
    ]
    if encoding is None or alternatives or (best["confidence"] <= CONFIDENCE_MARGIN and not text.isascii()):
        candidates = f" Candidates are {format_values([encoding, *alternatives], 3)}." if encoding else ""
        raise InputError(
            f"Cannot determine the text encoding of {path}, and a wrong one would change its ids and "
            f"labels.{candidates} Name it with --encoding or untrain.read_table(file, encoding=...), or save the "
            'file as UTF-8 ("CSV UTF-8" in Excel).'
        )
    if not text.isascii():
        warn_user(f"{path} was read as {encoding}. --encoding overrides this.")
    return encoding


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text with LF line endings and without byte order marks."""
    declared = _declared_encodings.get({})
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(
                f"{path} has {size / 1e9:.1f} GB of text, which takes several times that to read. The limit is "
                f"{MAX_FILE_BYTES / 1e9:.0f} GB. Save it as Parquet, or take a sample of its rows."
            )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    encoding = encoding or declared.get(path.resolve()) or _detect_encoding(content, path, declared.get(None))
    _validate_text_codec(encoding)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"Line {line_number} of {path} is not valid {encoding}. Name the file's encoding with --encoding or "
            'untrain.read_table(file, encoding=...), or save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from error
    # Concatenated files have a byte order mark at the start of a line.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").removeprefix("\ufeff")
