"""Tests of whether a model was trained on a dataset as a whole, which have power even if no single record stands out.

The scores are z-scores. A model that never saw the records does not separate them from others, and gains by training.
"""

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import hypergeom
from torch import Tensor

from untrain.data.dataset import RecordIndices
from untrain.stats.intervals import Floats

MIN_TAIL_SIZE = 4
MIN_P_VALUE = 1e-300
RIDGE = 0.01  # for features of unit length


def compute_separation_score(scores: Floats, control_scores: Floats) -> float:
    """Return the evidence that `scores` are higher than `control_scores`, corrected for the tails that it tries.

    Training mostly lifts the records that would have scored lowest, which barely moves the AUC. So this counts the
    controls among the lowest 4, 8, 16, ... scores up to the median, each against a hypergeometric distribution.
    """
    pooled = np.sort(np.concatenate([scores, control_scores]))
    sizes = len(pooled) // 2 ** np.arange(1, max(1, len(pooled) // MIN_TAIL_SIZE).bit_length())
    if len(sizes) == 0:
        return 0.0
    thresholds = pooled[sizes - 1]
    tail_sizes, control_counts = (
        values.searchsorted(thresholds, "right") for values in (pooled, np.sort(control_scores))
    )
    p_values = hypergeom.sf(control_counts - 1, len(pooled), len(control_scores), tail_sizes)
    return float(-ndtri(np.clip(len(sizes) * p_values.min(), MIN_P_VALUE, 0.5)))


def compute_gain_score(start_losses: Floats, trained_losses: Floats) -> float:
    """Return the evidence that training lowered the mean loss of the same records. It is at most √records."""
    gains = start_losses - trained_losses
    return float(gains.sum() / max(np.sqrt(np.square(gains).sum()), MIN_P_VALUE))


def compute_centroid_margins(retained: Tensor, holdout: Tensor, labels: RecordIndices) -> tuple[Floats, Floats]:
    """Return how much closer each record is to the mean of its class than to any other. Both sets have `labels`.

    The means are those of `retained`. Row i of each set is compared with the mean without `retained[i]`.
    """
    classes = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    counts = classes.bincount()[:, None]
    sums = retained.new_zeros(len(counts), retained.shape[1]).index_add_(0, classes, retained)
    own_means = (sums[classes] - retained) / (counts[classes] - 1).clamp_min(1)

    def compute_margins(rows: Tensor) -> Floats:
        other = torch.cdist(rows, sums / counts).scatter_(1, classes[:, None], torch.inf).amin(1)
        return np.asarray(other.nan_to_num(posinf=0.0) - (rows - own_means).norm(dim=1), np.float64)

    return compute_margins(retained), compute_margins(holdout)


def compute_ridge_margins(retained: Tensor, holdout: Tensor, labels: RecordIndices) -> tuple[Floats, Floats]:
    """Return the same under ridge regression on the one-hot labels, whose leave-one-out scores have a closed form."""
    classes = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    targets, retained = torch.nn.functional.one_hot(classes).double(), retained.double()
    identity = torch.eye(len(retained), dtype=torch.float64)
    inverse = torch.linalg.inv(retained @ retained.T + 1 + RIDGE * identity)  # the 1 is an intercept
    coefficients = inverse @ targets  # [records, classes]

    def compute_margins(rows: Tensor) -> Floats:
        kernel = rows.double() @ retained.T + 1
        scores = kernel @ coefficients - ((kernel * inverse).sum(1) / inverse.diag())[:, None] * coefficients
        best_other = scores.scatter(1, classes[:, None], -torch.inf).amax(1).nan_to_num(neginf=0.0)
        margins: Floats = (scores.gather(1, classes[:, None])[:, 0] - best_other).numpy()
        return margins

    return compute_margins(retained), compute_margins(holdout)
