"""`untrain.improve`: test common fixes to a training set, and apply those with a significant gain."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from untrain.diagnostics.fix_search import FOLD_COUNT, FixSearch, ScoreAggregator
from untrain.diagnostics.fixes import TransformedData
from untrain.errors import InputError, format_values, validate_seed
from untrain.reporting.valuation import render_improvement, summarize_accepted_fixes, summarize_score_change
from untrain.results import Change, ExtendedResult, get_versions
from untrain.results.valuation import IMPROVEMENT_FORMAT, ImprovementResult
from untrain.tables.features import parse_numeric_feature
from untrain.tables.ids import FingerprintedIds
from untrain.tables.names import Matrix
from untrain.tables.readers import find_column
from untrain.tables.writers import choose_data_suffix, write_sheet, write_table
from untrain.utils.io import REPORT_FILE, RESULT_FILE, StrPath, atomic_directory, write_json
from untrain.valuation.inputs import (
    WEIGHT_COLUMN,
    LabeledData,
    read_array_or_table,
    read_holdout_data,
    read_labeled_data,
    validate_classes,
)
from untrain.valuation.result import IDS_FILE
from untrain.valuation.user_fit import create_learner, has_probabilities
from untrain.valuation.utility import CLASS_METRICS, EstimatorLearner


@dataclass(frozen=True, eq=False, repr=False)
class Improvement(ExtendedResult[ImprovementResult], ImprovementResult):
    """The result of `improve`: all fields of `ImprovementResult`, and the new training set."""

    transformed: TransformedData
    data: LabeledData
    holdout_sets: dict[str, LabeledData]

    def apply(self, x: Any) -> Any:
        """Impute, scale and drop columns, as was done to the training set.

        Args:
            x: New rows, in the form of the training features.

        Returns:
            A DataFrame if the training set was a table, and otherwise a 2-D array.

        Raises:
            InputError: A training column is missing, or is not numeric.
        """
        table = read_array_or_table(x)
        if self.data.encoder is None:
            return self.transformed.transform_features(self.data.impute_missing(np.asarray(table), []))
        updates = {}
        for name, median in self.data.encoder.medians.items():
            values = parse_numeric_feature(table, column := find_column(table, name))
            if name in self.scaled or np.isnan(values).any():
                mean, scale = self.scaled.get(name, (0, 1))
                updates[column] = (np.nan_to_num(values, nan=median) - mean) / scale
        return table.assign(**updates).drop(columns=[find_column(table, name) for name in self.dropped])

    @property
    def x(self) -> Any:
        """The new training features, in the form that `apply` returns."""
        features, rows = self.apply(self.data.raw_features), self.transformed.rows
        return features[rows] if self.data.encoder is None else features.iloc[rows].reset_index(drop=True)

    @property
    def y(self) -> NDArray[Any]:
        """The new training labels."""
        assert self.data.class_labels is not None
        return self.data.class_labels[self.transformed.labels]

    @property
    def weights(self) -> Matrix | None:
        """The new sample weights, or None if no reweighting was accepted."""
        return self.transformed.weights

    def ids(self) -> FingerprintedIds:
        """Return the indices and fingerprints of the dropped and relabeled rows, for `untrain.forget`."""
        unchanged = self.transformed.rows[self.transformed.labels == self.data.y[self.transformed.rows]]
        return self.data.fingerprint_rows(np.setdiff1d(np.arange(len(self.data)), unchanged))

    def _build_table(self, data: LabeledData) -> tuple[pd.DataFrame, str]:
        """Return the transformed rows with all of their columns, and the name of the label column."""
        if data.table is not None and self.data.encoder is not None:
            table = self.apply(data.table)
        else:
            names = np.array(data.feature_names)[self.transformed.column_mask]
            table = pd.DataFrame(self.apply(data.matrix), columns=names)
            table = table if data.table is None else data.table.reset_index(drop=True).join(table, rsuffix=" embedded")
        label = data.label_column or ("untrain label" if "label" in table else "label")
        return table.assign(**{label: np.asarray(data.raw_labels)}), label

    def save(self, folder: StrPath) -> Path:
        """Write the new training set, the transformed validation and test sets, ids.csv, result.json and report.html.

        Args:
            folder: The output directory, which must be new or empty.

        Returns:
            The path of the directory.

        Raises:
            InputError: The directory is not empty or cannot be written.
        """
        train, label = self._build_table(self.data)
        weights = {} if self.weights is None else {WEIGHT_COLUMN: self.weights}
        tables = {"train": train.iloc[self.transformed.rows].assign(**{label: self.y}, **weights)}
        tables |= {name: self._build_table(data)[0] for name, data in self.holdout_sets.items()}
        suffix = choose_data_suffix("" if self.data.table is None else self.data.table.attrs.get("source", ""))
        with atomic_directory(folder) as staging:
            for name, table in tables.items():
                write_table(table, staging / f"{name}{suffix}", suffix)
            write_sheet(self.ids().table(), staging / IDS_FILE, ".csv")
            write_json(staging / RESULT_FILE, self.result)
            (staging / REPORT_FILE).write_text(render_improvement(self), encoding="utf-8")
        return Path(folder)

    def __repr__(self) -> str:
        return f"<improve: {summarize_accepted_fixes(self)} {summarize_score_change(self, 'validation')}>"


def _estimate_change(aggregator: ScoreAggregator, before: Matrix, after: Matrix) -> Change:
    gain = aggregator.estimate_mean(after - before)
    return Change(aggregator.estimate_score(before), aggregator.estimate_score(after), gain)


def improve(
    x: Any,
    y: ArrayLike | str | None = None,
    *,
    validation: Any = None,
    test: Any = None,
    estimator: Any = None,
    fit: Callable[..., Any] | None = None,
    metric: Literal["balanced-accuracy", "accuracy", "log-loss"] = "balanced-accuracy",
    repeats: int = 2,
    workers: int | None = None,
    seed: int = 0,
) -> Improvement:
    """Test scaling, dropping, relabeling and resampling in paired trials, and apply the fixes with a significant gain.

    Args:
        x: An array, a list of texts, `Features`, or a table of numbers, categories and text.
        y: The labels, or the name of their column.
        validation: (x, y), or a table with the labels, to select fixes on. Defaults to 5-fold cross-validation.
        test: A test set in the same forms. It is scored once, after all fixes are selected.
        estimator: A scikit-learn estimator, or "mlp" (the default), "logistic" (for text), "boosting" or "forest".
        fit: Instead of `estimator`, a training function as in `value`. Both receive numeric features.
        metric: The score to maximize. "log-loss" is negated.
        repeats: The number of 5-fit repetitions for a promising fix. An undecided fix gets three times as many.
        workers: The number of processes. Defaults to all cores for a long job.
        seed: The seed of the folds and the models.

    Returns:
        The new training set, with the gain of every fix that was tested.

    Raises:
        InputError: There are fewer than 50 rows, `validation` equals `test`, or the estimator is unsuitable or fails.
    """
    from sklearn.utils.validation import has_fit_parameter

    if metric not in CLASS_METRICS:
        raise InputError(f"There is no metric {metric!r}. Pass one of {format_values(CLASS_METRICS)}.")
    if not all(isinstance(count, int) and count > 0 for count in (repeats, workers or 1)):
        raise InputError(f"repeats={repeats!r} and workers={workers!r} must be integers of at least 1.")
    data, holdouts = read_labeled_data(x, y), {}
    if validation is not None:
        data, holdouts["validation"] = read_holdout_data(data, validation, "validation")
    if test is not None:  # not even its list of classes may leak into the training data
        holdouts["test"] = read_holdout_data(data, test, "test")[1]
    validate_classes(data)
    if len(data) < 10 * FOLD_COUNT:
        raise InputError(f"{len(data):,} rows are too few for a significant gain. Pass at least {10 * FOLD_COUNT}.")
    if len(holdouts) == 2 and np.array_equal(holdouts["validation"].matrix, holdouts["test"].matrix):
        raise InputError("The validation data is the test set, so selecting fixes would bias the test score. Omit one.")
    has_text = bool(data.encoder and data.encoder.embedders)
    learner, input_format = create_learner(estimator, fit, data, "logistic" if has_text else "mlp")
    model = learner.estimator if isinstance(learner, EstimatorLearner) else None
    if (model is not None and input_format != "numbers") or (metric == "log-loss" and not has_probabilities(learner)):
        raise InputError(
            "The estimator must accept numeric features, which `improve` encodes itself, and for log-loss must have "
            "`predict_proba`. For a pipeline that reads text or columns, pass its last step."
        )
    search = FixSearch(data, holdouts.get("validation"), learner, metric, repeats, validate_seed(seed))
    search.configure_executor(workers)
    supports_weights = model is not None and has_fit_parameter(model, WEIGHT_COLUMN)
    accepted, history = search.select_fixes(search.propose_fixes(supports_weights=supports_weights))
    transformed, names, test_change = search.full_fold.apply_fixes(accepted, seed), data.feature_names, None
    scaled = np.flatnonzero(transformed.column_mask & ((transformed.means != 0) | (transformed.scales != 1)))
    if test_data := holdouts.get("test"):
        before, after = search.score_test_set((), test_data), search.score_test_set(accepted, test_data)
        test_change = _estimate_change(ScoreAggregator(test_data.y, metric), before, after)
    return Improvement(
        format=IMPROVEMENT_FORMAT,
        metric=metric,
        estimator="`fit`" if model is None else " ".join(repr(model).split()),
        rows_before=len(data),
        rows_after=len(transformed.rows),
        validation=_estimate_change(search.aggregator, search.compute_scores(()), search.compute_scores(accepted)),
        test=test_change,
        steps=history,
        scaled={names[i]: (float(transformed.means[i]), float(transformed.scales[i])) for i in scaled},
        dropped=list(dict.fromkeys(names[i] for i in np.flatnonzero(~transformed.column_mask))),
        curves=[search.compute_learning_curve(accepted, *item) for item in search.find_weak_slices(accepted).items()],
        notes=data.notes,
        seed=int(seed),
        versions=get_versions("scikit-learn", torch=False),
        transformed=transformed,
        data=data,
        holdout_sets=holdouts,
    )
