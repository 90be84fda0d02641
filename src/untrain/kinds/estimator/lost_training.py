"""Evidence that the original was trained with more than its parameters say, so that its clone is no replacement."""

from typing import Any

import numpy as np

from untrain.kinds.audit import select_evaluation_rows
from untrain.kinds.estimator.prediction import measure_skills, predict_rows
from untrain.kinds.estimator.request import EstimatorRequest
from untrain.kinds.estimator.state import get_library, list_components
from untrain.kinds.estimator.training import fit_clone
from untrain.kinds.metrics import TargetKind
from untrain.stats.intervals import Floats
from untrain.utils.seeding import derive_seed

MAX_REMOVED_FRACTION = 0.05  # a larger request may shift the predictions by itself
MAX_PROBABILITY_SHIFT = 0.05
MAX_TARGET_SHIFT = 0.25  # in standard deviations of the target
SHIFT_Z_SCORE = 5.0
MIN_SHIFT_RATIO = 3.0  # relative to the shift between two clones
MIN_SKILL, MIN_SKILL_RATIO = 0.1, 0.25  # of the clone; and of the original, relative to the clone
TREE_MODULES = ("sklearn.tree._classes", "sklearn.ensemble._forest", "sklearn.ensemble._gb")
FIX = "Pass your training as `fit`."


def _has_early_stopping_set(component: Any) -> bool:
    library = get_library(component)
    return (
        bool(component.best_iteration_)
        if library == "lightgbm"
        else library is not None and hasattr(component, "best_iteration")
    )


def _count_rounds(component: Any) -> int:
    """Return 0 for a component that is no XGBoost model. LightGBM may stop by itself, when no split is left."""
    return int(component.get_booster().num_boosted_rounds()) if get_library(component) == "xgboost" else 0


def _has_categorical_features(component: Any) -> bool:
    if get_library(component) != "lightgbm":
        return False
    features = component.booster_.dump_model(num_iteration=1)["feature_infos"]
    return any(feature["values"] for feature in features.values())


def _has_weighted_rows(component: Any) -> bool:
    """A tree counts its rows with and without their weights. A bootstrap sample has integer weights too."""
    if type(component).__module__ not in TREE_MODULES:
        return False
    first = getattr(component, "estimators_", [component])[0]
    tree = (first[0] if isinstance(first, np.ndarray) else first).tree_
    counts = tree.weighted_n_node_samples
    return not np.allclose(counts, counts.round() if getattr(component, "bootstrap", False) else tree.n_node_samples)


def _compare_components(name: str, original: Any, refitted: Any) -> list[str]:
    features = {
        "an early-stopping set": _has_early_stopping_set,
        "categorical features that were an argument of its training": _has_categorical_features,
        "sample weights": _has_weighted_rows,
    }
    findings = [
        f"The original {name!r} was trained with {description}, and its clone was not. {FIX}"
        for description, is_present in features.items()
        if is_present(original) and not is_present(refitted)
    ]
    if not findings and (counts := (_count_rounds(original), _count_rounds(refitted)))[0] != counts[1]:
        findings.append(f"The original {name!r} has {counts[0]:,} boosting rounds, and its clone {counts[1]:,}. {FIX}")
    return findings


def _measure_shifts(request: EstimatorRequest, first: Any, second: Any) -> Floats:
    """Return the change in the mean of each output, or 0 where it is not significant."""
    records, indices = request.holdout or request.train, select_evaluation_rows(request)[1]
    shifts = predict_rows(second, records, indices) - predict_rows(first, records, indices)
    if len(shifts := shifts[np.isfinite(shifts).all(1)]) < 2:
        return np.zeros(shifts.shape[1])
    means = np.abs(shifts.mean(0))
    return np.where(means > SHIFT_Z_SCORE * shifts.std(0) / np.sqrt(len(shifts)), means, 0.0)


def _find_prediction_shift(request: EstimatorRequest, model: Any) -> list[str]:
    """Weights, resampling or a transformed target move the mean prediction. A second clone shows what chance does."""
    split, train = request.split, request.train
    if len(split.forget_indices) > MAX_REMOVED_FRACTION * len(split.retain_indices):
        return []
    is_regression = request.target_kind is TargetKind.REGRESSION
    limit = MAX_TARGET_SHIFT * train.targets[split.retain_indices].std(0) if is_regression else MAX_PROBABILITY_SHIFT
    if not ((shifts := _measure_shifts(request, request.model, model)) > limit).any():
        return []
    seed = derive_seed(split.settings.seed, 1)
    control = fit_clone(request.model, train, np.random.default_rng(seed).permutation(split.retain_indices), seed)
    if not (is_shifted := shifts > limit + MIN_SHIFT_RATIO * _measure_shifts(request, control, model)).any():
        return []
    return [
        f"The clone's mean {'prediction' if is_regression else 'probability of a class'} differs "
        f"from the original's by {shifts[is_shifted].max():.2g}. So the original was probably trained with sample "
        f"weights, resampling, a transformed target, or preprocessing outside the model. {FIX}"
    ]


def _find_input_mismatch(request: EstimatorRequest, model: Any) -> list[str]:
    """Without this test, a clone that expects other inputs than the original would pass as an improvement."""
    records, indices = request.holdout or request.train, select_evaluation_rows(request)[1]
    original_skill, skill = measure_skills([request.model, model], records, indices)
    if skill < MIN_SKILL or original_skill > min(MIN_SKILL_RATIO * skill, skill - MIN_SKILL):
        return []
    return [
        "The original model predicts this table far worse than its clone does. So it was probably trained on columns "
        "that were scaled, encoded or ordered otherwise, or with sample weights, and the clone cannot replace it. Give "
        "the table as the model received it, or make that preprocessing a step of the pipeline."
    ]


def find_lost_training(request: EstimatorRequest, model: Any) -> list[str]:
    originals = list_components(request.model)
    pairs = (
        (name, originals[name], component) for name, component in list_components(model).items() if name in originals
    )
    findings = [finding for pair in pairs for finding in _compare_components(*pair)]
    return findings or _find_prediction_shift(request, model) or _find_input_mismatch(request, model)
