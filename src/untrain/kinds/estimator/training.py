"""Fit a clone of an estimator, or run the user's `fit`, on the retained rows."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from sklearn.base import clone

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError
from untrain.kinds.estimator.records import TableRecords
from untrain.kinds.estimator.request import validate_estimator
from untrain.kinds.estimator.state import get_library
from untrain.kinds.metrics import TargetKind
from untrain.provenance.verification import summarize_error
from untrain.training.user_fit import Fit
from untrain.utils.seeding import derive_seed, use_seed

FIT_HINT = (
    "If the training needs more than the features and the labels, such as sample weights or an early-stopping set, "
    "pass it as `fit`: a function fit(table, seed) that returns a fitted estimator."
)


def is_prefit(estimator: Any) -> bool:
    """Return whether `estimator` wraps others that were fitted before, and that its own `fit` leaves as they are."""
    parameters = vars(estimator)
    return parameters.get("prefit") is True or (isinstance(cv := parameters.get("cv"), str) and cv == "prefit")


def _list_estimators(model: Any) -> dict[str, Any]:
    """Return `model` and the estimators among its parameters, by their prefixes in `set_params`."""
    nested = {f"{name}__": value for name, value in model.get_params().items() if hasattr(value, "get_params")}
    return {"": model} | {prefix: value for prefix, value in nested.items() if not isinstance(value, type)}


def clone_estimator(model: Any) -> Any:
    """Return a clone that shares no object with `model`. Prefitted parts stay fitted, as frozen ones do."""
    try:
        cloned = copy.deepcopy(clone(model))
    except Exception as error:
        raise InputError(
            f"The model cannot be cloned: {summarize_error(error)}. A constructor must not alter its arguments."
        ) from error
    clones = _list_estimators(cloned)
    for prefix, original in _list_estimators(model).items():
        if is_prefit(original) and prefix in clones:
            for name in vars(original).keys() & {"estimator", "estimators"}:
                setattr(clones[prefix], name, copy.deepcopy(getattr(original, name)))
    return cloned


def _seed_estimators(model: Any, seed: int) -> list[Any]:
    """Seed the estimators that draw from a generator, which worker processes do not share. Return them.

    XGBoost and LightGBM have a fixed default seed.
    """
    seeded = []
    for index, (_, estimator) in enumerate(sorted(_list_estimators(model).items())):
        state = vars(estimator).get("random_state", 0)
        if not isinstance(state, int | np.integer) and not (state is None and get_library(estimator)):
            estimator.random_state = derive_seed(seed, index)
            if state is None:
                seeded.append(estimator)
    return seeded


@contextmanager
def _disable_caches(model: Any) -> Iterator[None]:
    """With `memory`, joblib would unpickle the files in that directory, and write the retained rows to it."""
    memories = [(item, item.memory) for item in _list_estimators(model).values() if "memory" in vars(item)]
    for estimator, _ in memories:
        estimator.memory = None
    try:
        yield
    finally:
        for estimator, memory in memories:
            estimator.memory = memory


def fit_clone(model: Any, records: TableRecords, indices: RecordIndices, seed: int) -> Any:
    cloned = clone_estimator(model)
    unseeded = _seed_estimators(cloned, seed)
    try:
        with use_seed(seed), _disable_caches(cloned):
            cloned.fit(records.get_inputs(indices), records.get_labels(indices))
    except Exception as error:
        hint = FIT_HINT
        if records.layout.target_kind is TargetKind.CLASS and len(np.unique(records.targets[indices])) < len(
            model.classes_
        ):
            hint = "The retain set lacks one of the model's classes. Train a model on the remaining classes instead."
        raise InputError(f"A clone of the model fails on the retain set ({summarize_error(error)}). {hint}") from error
    for estimator in unseeded:
        estimator.random_state = None
    return cloned


def fit_clone_partially(model: Any, records: TableRecords, indices: RecordIndices, seed: int) -> Any:
    """Return a clone whose steps are fitted up to the first one that fails."""
    cloned = clone_estimator(model)
    with use_seed(seed), _disable_caches(cloned), suppress(Exception):
        cloned.fit(records.get_inputs(indices), records.get_labels(indices))
    return cloned


def run_fit(fit: Fit, rows: Any, seed: int) -> Any:
    """Return a copy of the model from `fit`, since its next call may fit the same object again."""
    try:
        with use_seed(seed):
            model = fit(rows, seed)
    except Exception as error:
        raise InputError(
            f"`fit` failed with {error!r}. It receives a DataFrame of retained rows with all columns, and a seed."
        ) from error
    validate_estimator(model, "The result of `fit`")
    return copy.deepcopy(model)
