"""Recognition of tensors that a few numbers determine: fills, masks, ranges and sinusoids."""

import torch
from torch import Tensor

PREFIX_LENGTH = 64  # values that are compared before a whole tensor is
MAX_SCALAR_COUNT = 4  # a counter, a temperature, or one constant for each colour channel
NEUTRAL_MAGNITUDES = (0.0, 1.0, torch.inf)  # no statistic of a dataset takes these values by chance
MIN_SEQUENCE_LENGTH = 6
RECURRENCE_TOLERANCE = 1e-3


def _follows_recurrence(columns: Tensor) -> bool:
    """Return whether x[i − 1] + x[i + 1] = c · x[i] in each column, as in ranges, geometric series and sinusoids."""
    if len(columns) < MIN_SEQUENCE_LENGTH:
        return False
    middle, sums = columns[1:-1], columns[:-2] + columns[2:]
    factors = (middle * sums).sum(0) / middle.square().sum(0).clamp_min(1e-300)
    errors = (sums - factors * middle).abs().amax(0)
    return bool(
        (errors <= RECURRENCE_TOLERANCE * (columns.amax(0) - columns.amin(0)) + 1e-6 * columns.abs().amax(0)).all()
    )


def _has_sequence_axis(values: Tensor, length: int | None) -> bool:
    """Return whether the first `length` entries along some axis follow a recurrence, in every column."""

    def follows_recurrence(view: Tensor) -> bool:
        return _follows_recurrence(view.reshape(len(view), -1).double())

    views = (values.movedim(axis, 0)[:length] for axis in range(values.ndim))
    first_columns = (slice(None), *[slice(2)] * (values.ndim - 1))  # trained values already fail there
    return any(follows_recurrence(view[first_columns]) and follows_recurrence(view) for view in views)


def _is_square_mask(values: Tensor) -> bool:
    if values.ndim < 2 or values.shape[-1] != values.shape[-2]:
        return False
    corner = values[..., :256, :256]
    return all(len(part.unique()) <= 2 for part in (corner[(0,) * (values.ndim - 2)][:2], corner))


def _is_toeplitz(values: Tensor) -> bool:
    return values.ndim > 1 and torch.equal(values[..., 1:, 1:], values[..., :-1, :-1])


def _to_real_values(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).squeeze().cpu()


def is_constant(tensor: Tensor) -> bool:
    """Return whether at most a few numbers determine the values: a scalar, a fill, a mask, or a table of positions.

    Those numbers may have been fitted to the training data, which `is_data_independent` rules out.
    """
    if tensor.numel() <= MAX_SCALAR_COUNT:
        return True
    values = _to_real_values(tensor)
    flat = values.flatten()
    if torch.equal(flat[1:], flat[:-1]) or _is_toeplitz(values) or _is_square_mask(values):
        return True
    # Trained values break the recurrence at once, so the first entries of each sequence are enough.
    return _has_sequence_axis(values, PREFIX_LENGTH)


def _are_neutral(values: Tensor) -> bool:
    """The lowest finite value counts too, since attention masks use it for −inf."""
    lowest = [-torch.finfo(values.dtype).min] if values.is_floating_point() else []
    neutral = torch.tensor([*NEUTRAL_MAGNITUDES, *lowest], dtype=torch.float64)
    return bool(torch.isin(values.double().abs(), neutral).all())


def _drop_repeated_axes(values: Tensor) -> Tensor:
    """Keep one slice of each constant axis, which would make any vector look like a band or a sequence."""
    for axis in reversed(range(values.ndim)):
        if torch.equal(values, (first := values.narrow(axis, 0, 1)).expand_as(values)):
            values = first
    return values.squeeze()


def is_data_independent(tensor: Tensor) -> bool:
    """Return whether the values follow from the architecture alone, with no number that could have been fitted.

    That admits a fill or a banded mask of 0, ±1 and ±inf, a range of integers from such a value, and a table of
    frequencies or sinusoids with the amplitude 1. A temperature, channel means or a pruning mask do not qualify.
    """
    values = _to_real_values(tensor)
    if not values.numel():
        return True
    if not _are_neutral(values.flatten()[:1]):
        return False
    flat = (values := _drop_repeated_axes(values)).flatten()
    if torch.equal(flat[1:], flat[:-1]) or _is_toeplitz(values):
        return _are_neutral(values)
    has_fixed_scale = torch.equal(flat, flat.round() if flat.is_floating_point() else flat) or flat.abs().max() == 1
    return bool(has_fixed_scale) and _has_sequence_axis(values, None)
