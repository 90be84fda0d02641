"""`untrain.value`: the contribution of each training row, or group of rows, to a model's validation score."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from untrain.errors import InputError, format_count, format_values, validate_seed
from untrain.results.valuation import GroupValue
from untrain.tables.columns import encode_categories, parse_finite_numbers
from untrain.tables.features import find_badly_scaled_columns
from untrain.tables.names import Indices, Matrix
from untrain.valuation.inputs import LabeledData, read_holdout_data, read_labeled_data, validate_classes
from untrain.valuation.knn_shapley import compute_knn_shapley
from untrain.valuation.leave_one_out import MAX_COEFFICIENTS, LeastSquares
from untrain.valuation.result import RowSource, ValueEstimates, Values, detect_harmful_rows
from untrain.valuation.semivalues import Sampling
from untrain.valuation.user_fit import compute_player_values, create_game, is_regressor
from untrain.valuation.utility import Metric

METHODS = ("knn-shapley", "leave-one-out", "data-shapley", "monte-carlo", "cooks-distance")
METHOD_ALIASES = {
    "loo": "leave-one-out",
    "shapley": "data-shapley",
    "banzhaf": "monte-carlo",
    "cooks": "cooks-distance",
}


def _read_column(source: Any, data: LabeledData, parameter: str) -> Any:
    if len(values := data.resolve_column(source)) != len(data):
        raise InputError(f"There are {len(values):,} {parameter} for {len(data):,} rows. Pass one per row.")
    return values


def _compute_cooks_values(data: LabeledData, weights: Any, notes: list[str]) -> ValueEstimates:
    if weights is not None:
        table = pd.DataFrame({"weights": np.asarray(_read_column(weights, data, "weights"))})
        if ((weights := parse_finite_numbers(table, "weights")) <= 0).any():
            raise InputError(f"The row at index {np.argmax(weights <= 0)} has a non-positive weight. Remove the row.")
    if (feature_count := data.matrix.shape[1]) > MAX_COEFFICIENTS:
        raise InputError(f"{feature_count:,} features exceed the limit of {MAX_COEFFICIENTS:,}. Reduce them with PCA.")
    model = LeastSquares(data.matrix, data.y, weights)
    distances = model.compute_cooks_distances()
    if model.rank <= feature_count:
        notes.append(f"Some columns are constant or collinear: with the intercept, the design has rank {model.rank}.")
    if undefined := int(np.isnan(distances).sum()):
        notes.append(f"Undefined for {format_count(undefined, 'row')} that the fit interpolates exactly.")
    is_suspect = distances > 4 / len(data)
    return ValueEstimates("cooks-distance", "the exact formula", distances, is_suspect, is_higher_worse=True)


def _summarize_groups(totals: Matrix, errors: Matrix | None, codes: Indices, names: list[str]) -> dict[str, GroupValue]:
    sizes = np.bincount(codes)
    return {
        names[code]: GroupValue(float(totals[code]), None if errors is None else float(errors[code]), int(sizes[code]))
        for code in np.argsort(totals, kind="stable")
    }


def _compute_knn_values(x: Matrix, y: Indices, validation_x: Matrix, validation_y: Indices, k: int) -> ValueEstimates:
    values, metric = compute_knn_shapley(x, y, validation_x, validation_y, k), f"matches among the {k} nearest"
    is_suspect, scores = detect_harmful_rows(values), (float(values.sum()), 0.0)
    return ValueEstimates("knn-shapley", "the exact formula", values, is_suspect, metric=metric, scores=scores)


def _distribute_to_rows(estimates: ValueEstimates, players: Indices) -> ValueEstimates:
    """Divide each player's value evenly among its rows."""
    sizes, errors = np.bincount(players), estimates.standard_errors
    values, errors = (estimates.values / sizes)[players], None if errors is None else (errors / sizes)[players]
    return replace(estimates, values=values, is_suspect=estimates.is_suspect[players], standard_errors=errors)


def _prepare_matrices(data: LabeledData, holdout: LabeledData, notes: list[str]) -> list[Matrix]:
    """Scale the numeric columns of a table, which have arbitrary units. An array is used unchanged."""
    if data.encoder is None:
        if (is_badly_scaled := find_badly_scaled_columns(data.feature_stds)).any():
            notes.append(f"Column {np.argmax(is_badly_scaled)} is out of scale with the others, and was not rescaled.")
        return [data.matrix, holdout.matrix]
    if (scaled := data.scale_features(data.matrix)) is not data.matrix:
        notes.append("The numeric columns were scaled to unit variance.")
    return [scaled, data.scale_features(holdout.matrix)]


def value(
    x: Any,
    y: ArrayLike | str | None = None,
    *,
    validation: Any = None,
    method: str = "knn-shapley",
    k: int = 10,
    estimator: Any = None,
    groups: ArrayLike | str | None = None,
    fit: Callable[..., Any] | None = None,
    metric: Metric | None = None,
    weights: ArrayLike | str | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
) -> Values:
    """Compute each training row's contribution to the validation score. A row with a negative value is harmful.

    Args:
        x: An array, a list of texts, the result of `embed`, `Features`, or a table of numbers, categories and text.
        y: The labels, or the name of their column.
        validation: (x, y), or a table with the labels. Never use the test set. Cook's distance does not need it.
        method: "knn-shapley", "leave-one-out", "data-shapley", "monte-carlo" (Banzhaf) or "cooks-distance".
        k: The number of neighbors for "knn-shapley".
        estimator: A scikit-learn estimator, or "logistic" (the default), "mlp", "boosting" or "forest".
        groups: One group name per row, or their column. The value of each group is returned in `.groups`.
        fit: Instead of `estimator`: `fit(x, y)` returns a fitted model, or `fit(dataset, seed)` a torch module.
        metric: "log-loss" (the default), "accuracy", "balanced-accuracy", or "squared-error" for regression.
        weights: Row weights, or their column, for Cook's distance.
        sampling: The stopping criteria, workers and checkpoint of the sampled methods.
        seed: The seed of the random draws.

    Returns:
        The values, with the rows that are suspect.

    Raises:
        InputError: The data is invalid, an argument does not apply to `method`, a fit fails, or the job exceeds a day.
    """
    method, seed = METHOD_ALIASES.get(method, method), validate_seed(seed)
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Pass one of {format_values(METHODS)}.")
    is_cooks, is_knn = method == "cooks-distance", method == "knn-shapley"
    unused: dict[str, object] = {"groups": groups} if is_cooks else {"weights": weights}
    unused |= {"estimator": estimator, "fit": fit, "metric": metric, "sampling": sampling} if is_cooks or is_knn else {}
    if ignored := [name for name, argument in unused.items() if argument is not None]:
        raise InputError(f"The method {method} would ignore {format_values(ignored)}. Omit it, or change `method`.")
    if not (isinstance(k, int | np.integer) and k > 0):
        raise InputError(f"k={k!r} is not a valid number of neighbors. Pass an integer of at least 1.")
    regression = is_cooks or (not is_knn and (metric == "squared-error" or is_regressor(estimator)))
    data = read_labeled_data(x, y, regression=regression, excluded=[groups, weights])
    if is_cooks:
        estimates, validation_rows = _compute_cooks_values(data, weights, data.notes), 0
    else:
        if validation is None:
            raise InputError(f"The method {method} scores a model on held-out rows. Pass those as `validation`.")
        data, holdout = read_holdout_data(data, validation, "validation")
        if data.classes is not None and len(data) > 20:
            validate_classes(data)
        validation_rows = len(holdout)
        codes, names = (None, []) if groups is None else encode_categories(_read_column(groups, data, "groups"))
        is_user_model = fit is not None or not isinstance(estimator, str | None)
        matrices = [data.matrix, holdout.matrix] if is_user_model else _prepare_matrices(data, holdout, data.notes)
        if is_knn:
            estimates = _compute_knn_values(matrices[0], data.y, matrices[1], holdout.y, int(k))
        else:
            game, players, duplicates = create_game(data, holdout, matrices, codes, metric, estimator, fit)
            estimates = compute_player_values(game, method, duplicates, sampling or Sampling(), seed, data.notes)
        if codes is not None:
            totals = np.bincount(codes, estimates.values).astype(float) if is_knn else estimates.values
            estimates = replace(estimates, groups=_summarize_groups(totals, estimates.standard_errors, codes, names))
        if not is_knn:
            estimates = _distribute_to_rows(estimates, players)
    if data.classes and groups is None:
        suspect_rates = np.bincount(data.y, estimates.is_suspect) / np.maximum(20, np.bincount(data.y))
        if classes := format_values(data.classes[code] for code in np.flatnonzero(suspect_rates > 1 / 3)):
            data.notes.append(
                f"Over a third of the class {classes} is suspect. A rare class can lower the score and still matter."
            )
    source = RowSource(data.to_prediction_table, data.decode_labels(), data.fingerprint_rows)
    return Values.from_estimates(estimates, source, validation_rows, data.notes, seed)
