"""Wrap the user's `estimator` or `fit` as a learner, and compute the values that require fitting it."""

import inspect
from functools import partial
from typing import Any, Literal

import numpy as np

from untrain.errors import InputError, format_count, format_values
from untrain.tables.duplicates import compute_duplicate_group_ids
from untrain.tables.names import Indices, Matrix
from untrain.utils.progress import track_progress
from untrain.valuation.inputs import LabeledData
from untrain.valuation.leave_one_out import compute_closed_form_values, compute_refit_values
from untrain.valuation.result import ValueEstimates, detect_harmful_rows
from untrain.valuation.semivalues import (
    MAX_ENUMERATED_PLAYERS,
    WARNING_SECONDS,
    Sampling,
    Semivalue,
    average_duplicates,
    compute_exact_values,
    create_executor,
    estimate_values,
)
from untrain.valuation.utility import (
    CLASS_METRICS,
    EstimatorLearner,
    FunctionLearner,
    Game,
    Learner,
    Metric,
    WarmStartLearner,
    extract_logistic_model,
    is_newton_faster,
    take_rows,
)

InputFormat = Literal["numbers", "columns", "texts"]


def _create_estimator(name: str, data: LabeledData) -> Any:
    from sklearn import ensemble, linear_model, neural_network

    # On badly scaled columns, L-BFGS takes a thousand steps where Newton's method takes ten.
    solver = "newton-cholesky" if is_newton_faster(data.matrix.shape[1], len(data.classes or ())) else "lbfgs"
    choices = {
        "logistic": (linear_model.LogisticRegression(solver=solver, max_iter=1000), linear_model.LinearRegression()),
        "mlp": (neural_network.MLPClassifier(early_stopping=True), neural_network.MLPRegressor(early_stopping=True)),
        "boosting": (ensemble.HistGradientBoostingClassifier(), ensemble.HistGradientBoostingRegressor()),
        "forest": (ensemble.RandomForestClassifier(), ensemble.RandomForestRegressor()),
    }
    if name not in choices:
        raise InputError(f"There is no estimator {name!r}. Pass one of {', '.join(choices)}, or your own estimator.")
    classifier, regressor = choices[name]
    return regressor if data.classes is None else classifier


def is_regressor(estimator: Any) -> bool | None:
    """Return None if the task must be inferred from the labels."""
    if not hasattr(estimator, "__sklearn_tags__") or isinstance(estimator, type):
        return None
    return bool(estimator.__sklearn_tags__().estimator_type == "regressor")


def _detect_input_format(estimator: Any) -> InputFormat:
    steps = [step for _, step in getattr(estimator, "steps", ())]
    if steps and hasattr(steps[0], "build_analyzer"):
        return "texts"
    return "columns" if any(hasattr(step, "transformers") for step in steps) else "numbers"


def has_probabilities(learner: Learner) -> bool:
    return not isinstance(learner, EstimatorLearner) or hasattr(learner.estimator, "predict_proba")


def create_learner(estimator: Any, fit: Any, data: LabeledData, default: str) -> tuple[Learner, InputFormat]:
    if fit is None:
        estimator = _create_estimator(estimator or default, data) if isinstance(estimator, str | None) else estimator
        if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
            raise InputError(f"{estimator!r:.60} is not a scikit-learn estimator. Pass one, or a function as `fit`.")
        return EstimatorLearner(estimator, data.class_labels), _detect_input_format(estimator)
    if estimator is not None or not callable(fit):
        raise InputError("Pass either `estimator`, or as `fit` a function of (x, y) or of (dataset, seed).")
    if list(inspect.signature(fit).parameters)[1:2] == ["seed"]:
        from untrain.valuation.influence import TorchLearner

        return TorchLearner(fit, data.class_labels), "numbers"
    return FunctionLearner(fit, data.class_labels), "texts" if data.is_text_only else "columns"


def create_game(
    data: LabeledData,
    holdout: LabeledData,
    matrices: list[Matrix],
    groups: Indices | None,
    metric: Metric | None,
    estimator: Any,
    fit: Any,
) -> tuple[Game, Indices, Indices]:
    """Return the game, each row's player and each player's duplicate group. The game sorts the rows by content."""
    learner, input_format = create_learner(estimator, fit, data, "logistic")
    metrics: list[Metric] = ["squared-error"] if data.classes is None else list(CLASS_METRICS)
    metrics = [name for name in metrics if name != "log-loss" or has_probabilities(learner)]
    if (metric := metric or metrics[0]) not in metrics:
        raise InputError(
            f"metric={metric!r} does not suit these labels or model. Pass one of {format_values(metrics)}."
        )
    x, validation_x = matrices if input_format == "numbers" else (data.raw_features, holdout.raw_features)
    if input_format == "texts" and data.is_text_only:
        x, validation_x = (table.iloc[:, 0].fillna("") for table in (data.features, holdout.features))
    class_count = len(data.classes or ())
    if (logistic := extract_logistic_model(learner)) and is_newton_faster(x.shape[1], class_count):
        learner = WarmStartLearner(logistic)
    duplicate_ids = compute_duplicate_group_ids(data.matrix, data.y)
    order = np.lexsort((duplicate_ids,) if groups is None else (groups, duplicate_ids))
    players = order.argsort() if groups is None else groups
    x, y = take_rows(x, order), data.y[order]
    game = Game(learner, x, y, validation_x, holdout.y, class_count, players[order], metric)
    return game, players, duplicate_ids[order] if groups is None else np.arange(game.player_count)


def _compute_leave_one_out(game: Game, workers: int | None) -> tuple[Matrix, str]:
    values, computation = compute_closed_form_values(game)
    if len(remaining := np.flatnonzero(np.isnan(values))):
        hint = "The method knn-shapley needs no fits, and a small logistic or a linear model has a closed form."
        jobs = [(players.tolist(),) for players in np.array_split(remaining, min(len(remaining), 100))]
        seconds = game.fit_seconds * len(remaining)
        executor = create_executor(partial(compute_refit_values, game), seconds, workers, hint)
        values[remaining] = np.concatenate(list(track_progress(executor.map(jobs), "Refitting", len(jobs))))
    return values, computation


def _is_enumerable(game: Game, sampling: Sampling) -> bool:
    count, timeout = game.player_count, min(WARNING_SECONDS, sampling.seconds or np.inf)
    return count <= MAX_ENUMERATED_PLAYERS and sampling.draws is None and game.fit_seconds * 2**count < timeout


def compute_player_values(
    game: Game, method: str, duplicate_ids: Indices, sampling: Sampling, seed: int, notes: list[str]
) -> ValueEstimates:
    kind: Semivalue = "data-shapley" if method == "data-shapley" else "monte-carlo"
    errors: Matrix | None = None
    draws, precision, failures = None, None, 0
    if method == "leave-one-out":
        values, computation = _compute_leave_one_out(game, sampling.workers)
    elif _is_enumerable(game, sampling):
        values, computation = compute_exact_values(game, kind), "a fit on every subset"
        errors, failures = np.zeros(game.player_count), game.failure_count
    else:
        moments = estimate_values(game, kind, duplicate_ids, sampling, seed, notes)
        values, errors, draws, failures = moments.values, moments.standard_errors, moments.draws, moments.failures
        computation = format_count(draws, "random draw")
        precision = moments.precision if np.isfinite(moments.precision) else None
    if failures:
        notes.append(f"The model failed on {format_count(failures, 'small subset')}, which score as their label prior.")
    values = average_duplicates(duplicate_ids, values)
    return ValueEstimates(
        method,
        computation,
        values,
        detect_harmful_rows(values, errors),
        standard_errors=errors,
        metric=game.metric,
        scores=(game.full_utility, game.empty_utility),
        draws=draws,
        precision=precision,
    )
