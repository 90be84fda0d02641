"""Exceptions, warnings, argument validators and message formatting."""

import logging
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from numbers import Integral

logger = logging.getLogger("untrain")
logger.addHandler(logging.NullHandler())


class UntrainError(Exception):
    """Base class of untrain's exceptions. The message is written for the user."""


class InputError(UntrainError, ValueError):
    """An argument or input file is invalid. The message gives the value, why it matters and the fix."""


class DivergedError(UntrainError):
    """Training diverged, so there is no usable model."""


class UntrainWarning(UserWarning):
    """Category of untrain's warnings. Each is also logged to the `untrain` logger."""


def warn_user(message: str) -> None:
    logger.warning(message)
    warnings.warn(message, UntrainWarning, stacklevel=2)


def validate_llm_extra() -> None:
    if find_spec("transformers") is None:
        raise UntrainError("A Hugging Face model needs transformers. Install untrain with its extra: '.[llm]'.")


def validate_seed(seed: object) -> int:
    if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**32):
        raise InputError(f"seed={seed!r} cannot seed every generator. Give an integer from 0 to 2**32 − 1.")
    return int(seed)


def validate_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name}={value!r} is invalid. Give an integer, {minimum} or more.")


def format_values(values: Iterable[object], max_count: int = 8) -> str:
    """Join the reprs of the first `max_count` values, and count the rest."""
    reprs = [repr(value) for value in values]
    suffix = f" and {len(reprs) - max_count:,} more" if len(reprs) > max_count else ""
    return ", ".join(reprs[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
