"""Whether the holdout set differs from the retain set in its raw inputs, on which no training can leave a trace."""

import numpy as np
import torch
from torch import Tensor

from untrain.attacks.dataset_inference import compute_centroid_margins, compute_separation_score
from untrain.data.dataset import RecordIndices, Records
from untrain.data.fingerprints import flatten_rows, get_main_input
from untrain.models.classifier import iterate_scoring_batches
from untrain.stats.intervals import Floats
from untrain.tasks.classifier.request import ClassifierRequest

MAX_SAMPLE_SIZE, MAX_FEATURES = 2000, 1024
SHIFT_SCORE = 2.5  # a z-score above it shows a distribution shift
DUPLICATE_DISTANCE = 1e-2  # between standardized rows; above the rounding error of `cdist` in double precision


def sample_matched_records(request: ClassifierRequest) -> tuple[RecordIndices, RecordIndices]:
    """Return random retained and holdout records, paired by label. The classes with the most pairs come first."""
    assert request.holdout is not None
    generator, pairs = np.random.default_rng(request.settings.seed), []
    retained, holdout = generator.permutation(request.retain_indices), generator.permutation(len(request.holdout))
    retained_labels, holdout_labels = request.train.labels[retained], request.holdout.labels[holdout]
    for label in np.intersect1d(retained_labels, holdout_labels):
        groups = retained[retained_labels == label], holdout[holdout_labels == label]
        pairs.append(np.column_stack([group[: min(map(len, groups))] for group in groups]))
    return _interleave_classes(sorted(pairs, key=len, reverse=True))


def _interleave_classes(pairs: list[RecordIndices], group_size: int = 8) -> tuple[RecordIndices, RecordIndices]:
    """Take `group_size` pairs of each class in turn, so that any prefix has several records of each of its classes."""
    order = np.concatenate([np.arange(len(rows)) // group_size for rows in pairs]).argsort(kind="stable")
    retained, holdout = np.concatenate(pairs)[order][:MAX_SAMPLE_SIZE].T
    return retained, holdout


def _read_raw_features(records: Records, indices: RecordIndices) -> Tensor | None:
    """Return [records, features]: the input's values, or for token ids a hashed bag of words."""
    rows = []
    for batch in iterate_scoring_batches(records, indices):
        if (values := get_main_input(batch.inputs)) is None or values.is_complex():
            return None
        if values.is_floating_point():
            features = flatten_rows(values, MAX_FEATURES).cpu().double()
        else:
            tokens = values.reshape(len(values), -1).cpu().long()
            mask = batch.inputs[1].get("attention_mask")
            is_token = mask.cpu() if isinstance(mask, Tensor) and mask.shape == tokens.shape else tokens != 0
            counts = torch.zeros(len(tokens), MAX_FEATURES, dtype=torch.float64)
            features = torch.nn.functional.normalize(counts.scatter_add_(1, tokens % MAX_FEATURES, is_token.double()))
        rows.append(batch.restore_order(features))
    return torch.cat(rows)[: len(indices)] if len({row.shape[1] for row in rows}) == 1 else None


def measure_input_shift(request: ClassifierRequest) -> float:
    """Return the evidence, as a z-score, that the holdout set is harder than the retain set or lies elsewhere."""
    assert request.holdout is not None
    retained_indices, holdout_indices = sample_matched_records(request)
    retained = _read_raw_features(request.train, retained_indices)
    holdout = _read_raw_features(request.holdout, holdout_indices)
    if retained is None or holdout is None or retained.shape != holdout.shape or len(retained) < 2:
        return 0.0
    pooled = torch.cat([retained, holdout]).nan_to_num()
    scales = pooled.std(0)
    # Features are scaled halfway to unit variance, so that neither a wide one nor a nearly constant one dominates.
    retained, holdout = (pooled / (scales + scales.median() + 1e-12)).split(len(retained))
    labels = request.train.labels[retained_indices]
    is_same_class = torch.from_numpy(labels[:, None] == labels)

    def describe_neighbors(rows: Tensor) -> tuple[Floats, Floats]:
        distances = torch.cdist(rows, retained).fill_diagonal_(torch.inf)
        distances[distances < DUPLICATE_DISTANCE] = torch.inf  # the holdout set has no duplicate of a retained record
        own, other = (distances.where(mask, torch.inf).amin(1) for mask in (is_same_class, ~is_same_class))
        return (other - own).nan_to_num().numpy(), own.minimum(other).nan_to_num().numpy()

    (retained_margins, retained_distances), (holdout_margins, holdout_distances) = map(
        describe_neighbors, (retained, holdout)
    )
    return max(
        compute_separation_score(*compute_centroid_margins(retained, holdout, labels)),
        compute_separation_score(retained_margins, holdout_margins),
        compute_separation_score(-retained_distances, -holdout_distances),
        compute_separation_score(retained_distances, holdout_distances),
    )
