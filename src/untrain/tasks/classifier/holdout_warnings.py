"""Warnings, before any training, about a holdout set that cannot calibrate the audit of a classifier's records."""

import numpy as np
import torch
from torch import Tensor

from untrain.data.dataset import RecordIndices, Records
from untrain.data.fingerprints import get_main_input
from untrain.errors import format_values
from untrain.models.classifier import iterate_scoring_batches
from untrain.stats.outliers import MIN_CONTROL_COUNT
from untrain.stats.remaining_signal import count_required_holdout_rows, describe_small_holdout
from untrain.utils.seeding import use_seed

MAX_SAMPLE_SIZE = 128
MAX_SMALL_REQUEST_SIZE = 130  # a larger request can pass by the AUC checks
MAX_MAGNITUDE_RATIO = 3.0


def _measure_magnitudes(records: Records, indices: RecordIndices) -> Tensor | None:
    """Return the root mean square of the inputs of a sample of `indices`, or None unless they are dense floats."""
    magnitudes = []
    with use_seed(0):  # a dataset may draw from the global generators
        for batch in iterate_scoring_batches(records, indices[:: 1 + len(indices) // MAX_SAMPLE_SIZE]):
            values = get_main_input(batch.inputs)
            if values is None or not values.is_floating_point() or values.layout is not torch.strided:
                return None
            magnitudes.append(values.reshape(len(values), -1).float().square().nanmean(1).sqrt().cpu())
    return torch.cat(magnitudes)


def _describe_scale_mismatch(train: Records, indices: RecordIndices, holdout: Records) -> str | None:
    forgotten, unseen = _measure_magnitudes(train, indices), _measure_magnitudes(holdout, np.arange(len(holdout)))
    if forgotten is None or unseen is None:
        return None
    magnitude, low, high = float(forgotten.median()), float(unseen.min()), float(unseen.max())
    if not (magnitude < low / MAX_MAGNITUDE_RATIO or magnitude > high * MAX_MAGNITUDE_RATIO):
        return None
    return (
        f"The forget set's inputs have a root mean square of {magnitude:.3g}, and the holdout set's of {low:.3g} to "
        f"{high:.3g}, so the holdout set is too unlike them to calibrate the audit."
    )


def list_holdout_warnings(train: Records, indices: RecordIndices, holdout: Records, *, has_fit: bool) -> list[str]:
    """Return why `holdout` is too small or too unlike the forget records `indices`, each with the required size."""
    if len(indices) == 0:
        return []
    messages = []
    if len(indices) <= MAX_SMALL_REQUEST_SIZE or len(holdout) < MIN_CONTROL_COUNT:
        messages.append(describe_small_holdout(len(indices), len(holdout)))
    remedy = f"Pass a holdout set of at least {count_required_holdout_rows(len(indices))} records"
    if not has_fit and (labels := np.setdiff1d(train.labels[indices], holdout.labels).tolist()):
        messages.append(
            f"The holdout set has no record with the label {format_values(labels)}, so forget records with that label "
            f"cannot be tested. {remedy} that has every class, or pass `fit`."
        )
    if mismatch := _describe_scale_mismatch(train, indices, holdout):
        messages.append(f"{mismatch} {remedy} from the same source, with the same preprocessing.")
    return [message for message in messages if message]
