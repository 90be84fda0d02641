"""The utility of a training subset: the validation score of a learner that is fitted on it."""

import random
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from untrain.errors import InputError, UntrainError, format_count, format_values
from untrain.tables.names import Indices, Mask, Matrix
from untrain.valuation.logistic import NewtonLogistic

Metric = Literal["log-loss", "accuracy", "balanced-accuracy", "squared-error"]
CLASS_METRICS: tuple[Metric, ...] = ("log-loss", "accuracy", "balanced-accuracy")
MIN_PROBABILITY = np.finfo(float).eps
SMALL_SUBSET_ROWS, SMALL_SUBSET_FRACTION = 30, 0.1  # a fit may fail on a subset up to this size
MAX_NEWTON_COEFFICIENTS = 400  # L-BFGS is faster beyond this


def is_newton_faster(feature_count: int, class_count: int) -> bool:
    return (feature_count + 1) * class_count <= MAX_NEWTON_COEFFICIENTS


def take_rows(x: Any, rows: Indices) -> Any:
    return x.iloc[rows] if hasattr(x, "iloc") else x[rows]


class Learner(Protocol):
    def predict(self, x: Any, y: NDArray[Any], queries: Any, seed: int | None, weights: Matrix | None = None) -> Matrix:
        """Fit on `x` and `y`, and return regression outputs or [queries, classes in y] probabilities.

        For classification, `y` holds class indices. If `seed` is None, an estimator keeps its own `random_state`.
        """


def _validate_sorted_columns(model: Any, queries: Any, probabilities: Matrix, classes: list[Any]) -> None:
    """Raise InputError unless `model.predict` confirms that the columns follow `classes`."""
    if hasattr(model, "predict"):
        is_predicted = np.equal.outer(np.asarray(model.predict(queries), object), np.array(classes, object))
        if (is_predicted & (probabilities == probabilities.max(axis=1, keepdims=True))).any(axis=1).all():
            return
    raise InputError(
        f"The model, a {type(model).__name__}, has no `classes_`, so the columns of `predict_proba` cannot be assigned "
        f"to the classes {format_values(map(str, classes))}. Set `classes_` to the class of each column."
    )


def _predict_in_class_order(model: Any, queries: Any, y: NDArray[Any], class_labels: NDArray[Any] | None) -> Matrix:
    """Match the columns by label, since an estimator sorts string labels as text."""
    queries = queries.copy()  # a pipeline step with copy=False would modify the caller's data
    if class_labels is None:
        return np.asarray(model.predict(queries), float).reshape(-1)
    present = class_labels[np.unique(y)]
    if not hasattr(model, "predict_proba"):
        return np.equal.outer(np.asarray(model.predict(queries)), present).astype(float)
    probabilities = np.asarray(model.predict_proba(queries))
    order = list(model.classes_) if hasattr(model, "classes_") else sorted(present)
    if not hasattr(model, "classes_") and isinstance(order[0], str | bytes):
        _validate_sorted_columns(model, queries, probabilities, order)
    return probabilities[:, [order.index(label) for label in present]]


@dataclass(frozen=True)
class EstimatorLearner:
    """A scikit-learn estimator, cloned for each fit. `class_labels` is None for regression."""

    estimator: Any
    class_labels: NDArray[Any] | None

    def predict(self, x: Any, y: NDArray[Any], queries: Any, seed: int | None, weights: Matrix | None = None) -> Matrix:
        from scipy.linalg import LinAlgWarning
        from sklearn.base import clone
        from sklearn.exceptions import ConvergenceWarning

        model, labels = clone(self.estimator), y if self.class_labels is None else self.class_labels[y]
        states = {name: value for name, value in model.get_params().items() if name.endswith("random_state")}
        model.set_params(**{name: seed or 0 for name, state in states.items() if seed is not None or state is None})
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # they would repeat for every fit
            warnings.simplefilter("ignore", LinAlgWarning)
            model.fit(x, labels, **({} if weights is None else {"sample_weight": weights}))
        return _predict_in_class_order(model, queries, y, self.class_labels)


@dataclass(frozen=True)
class FunctionLearner:
    """The user's `fit(x, y)`, which returns a model with `predict_proba` or `predict`. Global RNGs are seeded."""

    fit: Callable[..., Any]
    class_labels: NDArray[Any] | None

    def predict(self, x: Any, y: NDArray[Any], queries: Any, seed: int | None, weights: Matrix | None = None) -> Matrix:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            random.seed(seed or 0)
            np.random.seed(seed or 0)
            model = self.fit(x, y if self.class_labels is None else self.class_labels[y])
            return _predict_in_class_order(model, queries, y, self.class_labels)
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@dataclass
class WarmStartLearner:
    """Logistic regression that starts from the previous fit, if that had the same classes."""

    model: NewtonLogistic
    _last_coefficients: dict[bytes, Matrix] = field(default_factory=dict, repr=False)

    def reset_warm_start(self) -> None:
        self._last_coefficients.clear()

    def predict(self, x: Any, y: NDArray[Any], queries: Any, seed: int | None, weights: Matrix | None = None) -> Matrix:
        present = np.flatnonzero(np.bincount(y))
        start = self._last_coefficients.get(present.tobytes())
        coefficients = self.model.fit(self.model.build_design_matrix(x), present.searchsorted(y), len(present), start)
        self._last_coefficients = {present.tobytes(): coefficients}
        return self.model.predict_probabilities(coefficients, self.model.build_design_matrix(queries))


def extract_logistic_model(learner: Learner) -> NewtonLogistic | None:
    """Return the equivalent of an L2 LogisticRegression, unless another parameter changes its optimum."""
    if isinstance(learner, WarmStartLearner):
        return learner.model
    model: Any = learner.estimator if isinstance(learner, EstimatorLearner) else None
    if (type(model).__module__.split(".")[0], type(model).__name__) != ("sklearn", "LogisticRegression"):
        return None
    # scikit-learn 1.10 still accepts the deprecated `C`, and then ignores `alpha`.
    alpha = model.alpha if getattr(model, "C", "deprecated") == "deprecated" else 1 / model.C
    is_standard = not model.l1_ratio and model.class_weight is None and model.solver != "liblinear"
    return NewtonLogistic(alpha, model.fit_intercept) if alpha and is_standard else None


def extract_ridge_parameters(learner: Learner) -> tuple[float, bool] | None:
    """Return `alpha` and `fit_intercept` of an unconstrained LinearRegression or Ridge."""
    from sklearn.linear_model import LinearRegression, Ridge

    model: Any = learner.estimator if isinstance(learner, EstimatorLearner) else None
    if type(model) not in (LinearRegression, Ridge) or model.positive:
        return None
    return float(getattr(model, "alpha", 0)), model.fit_intercept


def compute_row_weights(y_true: NDArray[Any], metric: Metric) -> Matrix:
    weights = 1 / np.bincount(y_true)[y_true] if metric == "balanced-accuracy" else np.ones(len(y_true))
    return weights / weights.sum()


def compute_row_scores(predictions: Matrix, y_true: NDArray[Any], metric: Metric) -> Matrix:
    """Higher is better, and tied classes split the credit. `predictions` is [..., rows, classes], or [rows]."""
    if metric == "squared-error":
        return -((predictions - y_true) ** 2)
    label_probabilities = predictions[..., np.arange(len(y_true)), y_true]
    if metric == "log-loss":
        return np.log(np.maximum(label_probabilities, MIN_PROBABILITY))
    top = predictions.max(-1)
    return (label_probabilities == top) / (predictions == top[..., None]).sum(-1)


def complete_predictions(predictions: Matrix, y: NDArray[Any], class_count: int) -> Matrix:
    """Add a column for each class that is absent from the training labels `y`, with Laplace's 1 / (rows + classes)."""
    if not np.isfinite(predictions).all():
        raise ValueError("its predictions are not finite")
    if not class_count or predictions.shape[1] == class_count:
        return predictions
    completed = np.full((len(predictions), class_count), 1 / (len(y) + class_count))
    completed[:, np.unique(y)] = predictions * (1 - (class_count - predictions.shape[1]) / (len(y) + class_count))
    return completed


def create_fit_error(row_count: int, error: Exception) -> InputError:
    return InputError(
        f"The model failed on {format_count(row_count, 'training row')} ({type(error).__name__}: {error}). A failed "
        "fit has no score, so no result was computed. Check that the model accepts these features and labels."
    )


@dataclass
class Game:
    """A cooperative game. `players` holds each training row's player, and `class_count` is 0 for regression.

    A subset that is too small to fit scores as its label prior. `failure_count` counts those where the fit raised.
    """

    learner: Learner
    x: Any
    y: NDArray[Any]
    validation_x: Any
    validation_y: NDArray[Any]
    class_count: int
    players: Indices
    metric: Metric
    failure_count: int = 0

    @cached_property
    def player_count(self) -> int:
        return int(self.players.max()) + 1

    @cached_property
    def _weights(self) -> Matrix:
        return compute_row_weights(self.validation_y, self.metric)

    def score_predictions(self, predictions: Matrix) -> Any:
        return compute_row_scores(predictions, self.validation_y, self.metric) @ self._weights

    def _predict_prior(self, y: NDArray[Any]) -> Matrix:
        if not self.class_count:
            return np.full(len(self.validation_y), (y if len(y) else self.y).mean())
        prior = (np.bincount(y, minlength=self.class_count) + 1) / (len(y) + self.class_count)
        return np.tile(prior, (len(self.validation_y), 1))

    def compute_utility(self, coalition: Mask) -> float:
        rows = np.flatnonzero(coalition[self.players])
        y = self.y[rows]
        if len(y) == 0 or (self.class_count and (y == y[0]).all()):
            return float(self.score_predictions(self._predict_prior(y)))
        try:
            predictions = self.learner.predict(take_rows(self.x, rows), y, self.validation_x, None)
            predictions = complete_predictions(predictions, y, self.class_count)
        except UntrainError:
            raise
        except Exception as error:
            if len(rows) > min(max(SMALL_SUBSET_ROWS, SMALL_SUBSET_FRACTION * len(self.y)), len(self.y) / 2):
                raise create_fit_error(len(rows), error) from error
            self.failure_count += 1
            predictions = self._predict_prior(y)
        return float(self.score_predictions(predictions))

    @cached_property
    def _timed_full_utility(self) -> tuple[float, float]:
        start = time.perf_counter()
        return self.compute_utility(np.ones(self.player_count, bool)), time.perf_counter() - start

    @property
    def full_utility(self) -> float:
        return self._timed_full_utility[0]

    @property
    def fit_seconds(self) -> float:
        return self._timed_full_utility[1]

    @cached_property
    def empty_utility(self) -> float:
        return self.compute_utility(np.zeros(self.player_count, bool))
