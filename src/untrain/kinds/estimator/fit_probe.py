"""Test whether the user's `fit` learns from its argument alone, by running it on a sample with wrong labels.

Whatever is the same in that probe model and in the real one was not computed from the argument.
"""

from typing import Any

import numpy as np

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError
from untrain.kinds.estimator.prediction import measure_skills
from untrain.kinds.estimator.request import EstimatorRequest
from untrain.kinds.estimator.state import compute_state_digest, is_booster, list_components, serialize_trees
from untrain.kinds.estimator.training import fit_clone_partially, run_fit
from untrain.kinds.metrics import TargetKind
from untrain.training.user_fit import sample_evenly

MAX_SAMPLE_SIZE = 500
MIN_CLASS_SAMPLE_SIZE = 10
MIN_SKILL = 0.05  # of the real model; below it, the probe's skill says nothing
ROW_COUNTERS = ("t_", "n_samples_seen_")  # `fit` resets them, and `partial_fit` adds to them


def _select_sample(request: EstimatorRequest) -> RecordIndices:
    """Return at most half of the retain set, and some rows of each class."""
    indices = request.split.retain_indices
    sample = sample_evenly(indices, min(MAX_SAMPLE_SIZE, max(1, len(indices) // 2)))
    if request.target_kind is not TargetKind.CLASS:
        return sample
    labels = request.train.targets[indices]
    by_class = [indices[labels == label][:MIN_CLASS_SAMPLE_SIZE] for label in np.unique(labels)]
    return np.union1d(sample, np.concatenate(by_class))


def _select_wrong_labels(request: EstimatorRequest, indices: RecordIndices) -> RecordIndices:
    """Return for each row another one, which has the next class, or the opposite rank of the target."""
    targets = request.train.targets[indices]
    if request.target_kind is TargetKind.CLASS:
        _, first_rows, codes = np.unique(targets, return_index=True, return_inverse=True)
        return np.asarray(indices[np.roll(first_rows, -1)[codes]])
    order = np.lexsort(targets.T)
    return np.asarray(indices[order[::-1][order.argsort()]])


def train_probe_model(request: EstimatorRequest) -> tuple[Any, RecordIndices]:
    """Return the probe model and its rows. If `fit` rejects the sample, as it may a small one, it gets all rows."""

    def train_model(indices: RecordIndices) -> tuple[Any, RecordIndices]:
        rows = request.train.get_rows(indices, _select_wrong_labels(request, indices))
        return run_fit(request.fit, rows, request.split.settings.seed), indices

    try:
        return train_model(_select_sample(request))
    except InputError:
        return train_model(request.split.retain_indices)


def _digest_components(model: Any) -> dict[str, str]:
    return {name: compute_state_digest(component) for name, component in list_components(model).items()}


def _serialize_first_trees(component: Any) -> list[bytes]:
    boosters = filter(is_booster, vars(component).values())
    return [serialize_trees(booster, 1) for booster in boosters if getattr(component, "booster", None) != "gblinear"]


def _is_continued(original: Any, component: Any, row_count: int) -> bool:
    """Return whether a counter of `component` is that of `original`, plus whole passes over `row_count` rows."""
    names = (name for name in ROW_COUNTERS if hasattr(original, name) and hasattr(component, name))
    increases = (np.max(getattr(component, name)) - np.max(getattr(original, name)) for name in names)
    return any(increase > 0 and increase % row_count == 0 for increase in increases)


def find_unfitted_components(request: EstimatorRequest, model: Any, probe: Any, indices: RecordIndices) -> list[str]:
    """Return the components that `fit` took from elsewhere, and those whose training it only continued."""
    digests, probe_digests, probe_components = (
        _digest_components(model),
        _digest_components(probe),
        list_components(probe),
    )
    names = [name for name, digest in digests.items() if probe_digests.get(name) == digest]
    if names:  # an encoder may have found all categories in the sample too
        refitted = _digest_components(fit_clone_partially(model, request.train, indices, request.split.settings.seed))
        names = [name for name in names if refitted.get(name) != digests[name]]
    originals, retained_count = list_components(request.model).values(), len(request.split.retain_indices)
    for name, component in list_components(model).items():
        if any(
            _is_continued(original, component, retained_count)
            and _is_continued(original, probe_components.get(name), len(indices))
            for original in originals
        ):
            names.append(name)
        trees = _serialize_first_trees(component)
        if trees and name in probe_components and trees == _serialize_first_trees(probe_components[name]):
            names.append(name)
    return names


def has_outside_knowledge(request: EstimatorRequest, model: Any, probe: Any) -> bool:
    """Return whether the probe model predicts the true labels half as well as `model`, though it was given others."""
    indices = sample_evenly(request.split.retain_indices, 2 * MAX_SAMPLE_SIZE)
    skill, probe_skill = measure_skills([model, probe], request.train, indices)
    return skill > MIN_SKILL and probe_skill > skill / 2
