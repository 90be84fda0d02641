"""`untrain.diagnose`: data-quality issues of a training set, and the causes of wrong predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from untrain.diagnostics.issues import (
    LabelQualityEstimator,
    detect_label_conflicts,
    detect_label_errors,
    explain_errors,
    find_mixed_class_pairs,
    find_rare_classes,
    group_rows,
    is_sorted_by_label,
    rank_label_errors,
)
from untrain.errors import InputError, format_values, validate_seed
from untrain.evaluation.api import build_excerpt, build_position_column
from untrain.evaluation.label_review import build_review_sheet, get_correction_column
from untrain.evaluation.labels import factorize_labels, find_class_indices
from untrain.evaluation.predictions import Predictions, parse_predictions
from untrain.reporting.valuation import list_issues, render_diagnosis
from untrain.results import ExtendedResult, get_versions
from untrain.results.valuation import DIAGNOSIS_FORMAT, DiagnosisResult
from untrain.tables.columns import MISSING_CODE
from untrain.tables.features import compute_median_std, find_badly_scaled_columns
from untrain.tables.ids import FingerprintedIds
from untrain.tables.names import Indices, Mask, Matrix
from untrain.tables.readers import describe_row
from untrain.tables.writers import choose_sheet_suffix, write_sheet
from untrain.utils.io import REPORT_FILE, RESULT_FILE, StrPath, atomic_directory, write_json
from untrain.valuation.inputs import LabeledData, read_holdout_data, read_labeled_data, validate_classes
from untrain.valuation.result import IDS_FILE

MIN_ROWS, MIN_OTHER_CLASS_ROWS, MAX_REPORTED_ITEMS = 10, 10, 50


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(ExtendedResult[DiagnosisResult], DiagnosisResult):
    """The result of `diagnose`, with all fields of `DiagnosisResult`.

    Attributes:
        label_errors: A mask of the rows whose label is more likely wrong than right.
        outliers: A mask of the outliers.
        near_duplicates: A mask of the rows that have a near duplicate.
        conflicts: A mask of the near duplicates whose labels differ.
        suggestions: Each row's label, or for a label error its most likely class, in the type of the input labels.
    """

    label_errors: Mask
    outliers: Mask
    near_duplicates: Mask
    conflicts: Mask
    suggestions: NDArray[Any]
    data: LabeledData
    explained_data: LabeledData
    plot_coordinates: Matrix  # [rows, 2]

    def ids(self) -> FingerprintedIds:
        """Return the indices and fingerprints of the label errors, in the order of `suspects`, for `untrain.forget`."""
        return self.data.fingerprint_rows([suspect.position for suspect in self.suspects])

    def _build_review_sheet(self, label_column: str) -> pd.DataFrame:
        classes, suggested = list(self.classes), self.data.y.copy()
        rows = np.array([suspect.position for suspect in self.suspects], np.intp)
        suggested[rows] = find_class_indices(classes, [suspect.suggestion for suspect in self.suspects])[:-1]
        run = Predictions(self.data.y, suggested, classes)
        table = replace(self.data.to_prediction_table(), predictions=run, label_column=label_column or "label")
        error_probabilities = np.zeros(len(suggested))
        error_probabilities[rows] = [suspect.chance for suspect in self.suspects]
        return build_review_sheet(table, error_probabilities).iloc[rows.argsort().argsort()]

    def _render_report(self) -> str:
        reasons = pd.Series([explanation.reason for explanation in self.explanations], dtype=object)
        explanations = {i: self.explanations[i] for i in reasons.groupby(reasons).head(MAX_REPORTED_ITEMS).index}
        sections: dict[object, list[int]] = {"suspects": [suspect.position for suspect in self.suspects]}
        sections |= {"outliers": self.outlier_rows, "other": self.other_rows}
        for name, groups in (("duplicates", self.duplicate_sets), ("conflicts", self.conflict_sets)):
            sections[name] = [row for group in groups[:MAX_REPORTED_ITEMS] for row in group[:4]]
        sections |= {index: explanation.nearest for index, explanation in explanations.items()}
        table = self.data.to_prediction_table()
        suggestions = np.where(self.label_errors, self.suggestions.astype(str), "")
        columns = {**build_position_column(table), "Label": self.data.decode_labels(), "Suggestion": suggestions}
        train_excerpt = build_excerpt(table, {key: np.array(rows, np.intp) for key, rows in sections.items()}, columns)
        errors: dict[object, Indices] = {i: np.array([explanation.position]) for i, explanation in explanations.items()}
        error_excerpt = build_excerpt(self.explained_data.to_prediction_table(), errors, {})
        return render_diagnosis(self, self.plot_coordinates, train_excerpt, error_excerpt)

    def save(self, folder: StrPath) -> Path:
        """Write report.html, result.json, ids.csv, outliers.csv and, for a table, a review sheet of the label errors.

        Args:
            folder: The output directory, which must be new or empty.

        Returns:
            The path of the directory.

        Raises:
            InputError: The directory is not empty or cannot be written.
        """
        with atomic_directory(folder) as staging:
            write_json(staging / RESULT_FILE, self.result)
            (staging / REPORT_FILE).write_text(self._render_report(), encoding="utf-8")
            columns = {key: [getattr(row, key) for row in self.suspects] for key in ("label", "suggestion", "chance")}
            write_sheet(self.ids().table(**columns), staging / IDS_FILE, ".csv")
            write_sheet(self.data.fingerprint_rows(self.outlier_rows).table(), staging / "outliers.csv", ".csv")
            if (label := self.data.label_column) is not None:
                sheet, choices = self._build_review_sheet(label), {get_correction_column(label): list(self.classes)}
                suffix = choose_sheet_suffix(sheet)
                write_sheet(sheet, staging / f"labels{suffix}", suffix, choices)
        return Path(folder)

    def __repr__(self) -> str:
        issues = " ".join(text for _, text in list_issues(self))
        return f"<diagnose: {self.rows:,} rows. {issues or 'Nothing found.'}>"


def _read_probabilities(source: Any, classes: Sequence[Any] | None, data: LabeledData) -> Matrix:
    scores = parse_predictions(data.raw_labels, None, source, classes, data.table).scores
    assert scores is not None
    columns = find_class_indices(scores.classes, data.classes or [])[:-1]
    return np.where(columns == MISSING_CODE, 0, scores.probabilities[:, columns])


def _read_predictions(source: Any, data: LabeledData, classes: list[str]) -> Indices:
    codes, names = factorize_labels(data.resolve_column(source), "predictions")
    if len(codes) != len(data):
        raise InputError(f"There are {len(codes):,} predictions for {len(data):,} rows to explain. Pass one per row.")
    if len(unknown := np.flatnonzero((y_pred := find_class_indices(classes, names)[codes]) == MISSING_CODE)):
        row, name = describe_row(data.table, unknown[0]), names[codes[unknown[0]]]
        raise InputError(f"{row} has the prediction {name!r}, which is none of the classes {format_values(classes)}.")
    return y_pred


def diagnose(
    x: Any,
    y: ArrayLike | str | None = None,
    *,
    probabilities: ArrayLike | None = None,
    classes: Sequence[Any] | None = None,
    validation: Any = None,
    predictions: ArrayLike | str | None = None,
    seed: int = 0,
) -> Diagnosis:
    """Detect label errors, outliers, near duplicates and other data-quality issues, and explain wrong predictions.

    Args:
        x: An array, a list of texts, the result of `embed`, `Features`, or a table of numbers, categories and text.
        y: The labels, or the name of their column.
        probabilities: Out-of-fold class probabilities, as from cross-validation, to use as additional evidence.
        classes: The class of each column of `probabilities`.
        validation: (x, y), or a table with the labels, whose errors are explained. Defaults to the training rows.
        predictions: Your model's predictions for those rows, or their column. Defaults to the built-in models'.
        seed: The seed of the folds and samples.

    Returns:
        The issues, as lists and as masks over the rows.

    Raises:
        InputError: The labels are not classes, there are too few distinct rows, or a size limit is exceeded.
    """
    data = explained = read_labeled_data(x, y, excluded=[predictions] if validation is None else ())
    if validation is not None:
        data, explained = read_holdout_data(data, validation, "validation")
    names, labels, matrix = validate_classes(data), data.y, data.scale_features(data.matrix)
    if len(data) < MIN_ROWS or not np.ptp(matrix, axis=0).any():
        raise InputError(f"The {len(data):,} rows are too few, or all identical. Pass at least {MIN_ROWS} that differ.")
    scores = None if probabilities is None else _read_probabilities(probabilities, classes, data)
    y_pred = None if predictions is None else _read_predictions(predictions, explained, names)
    estimator = LabelQualityEstimator(matrix, labels, len(names), scores, validate_seed(seed))
    train = targets = estimator.train_diagnostics
    if explained is not data:
        targets = estimator.diagnose_rows(data.scale_features(explained.matrix), explained.y)
    if y_pred is None:
        y_pred = (scores if scores is not None and explained is data else targets.class_probabilities).argmax(1)
    run, group_ids = Predictions(explained.y, y_pred, names), estimator.duplicate_group_ids
    is_duplicate, is_conflict = np.bincount(group_ids)[group_ids] > 1, detect_label_conflicts(group_ids, labels)
    is_label_error, suspects = detect_label_errors(train, labels), rank_label_errors(train, labels, names)
    suggested = labels.copy()
    suggested[[suspect.position for suspect in suspects]] = [names.index(suspect.suggestion) for suspect in suspects]
    counts, stds, notes = np.bincount(labels, minlength=len(names)), data.feature_stds, data.notes
    if not estimator.has_predictive_features:
        notes.append("The features hardly predict the labels, so none was assessed. Add features or `probabilities`.")
    if tiny_classes := [name for name, count in zip(names, counts, strict=True) if 0 < count <= 2]:
        notes.append(f"The class {format_values(tiny_classes)} has too few rows for its labels to be assessed.")
    if scores is not None and np.mean(scores.argmax(1) == labels) > 0.98 and estimator.out_of_fold_accuracy < 0.9:
        notes.append("`probabilities` matches nearly every label. Unless it is out-of-fold, it hides label errors.")
    badly_scaled, mixed_rows = np.flatnonzero(find_badly_scaled_columns(stds)), np.flatnonzero(train.is_in_mixed_region)
    assert data.class_labels is not None
    return Diagnosis(
        format=DIAGNOSIS_FORMAT,
        rows=len(data),
        classes=dict(zip(names, counts.tolist(), strict=True)),
        suspects=suspects,
        outlier_rows=np.flatnonzero(train.is_outlier).tolist(),
        duplicate_sets=group_rows(group_ids, is_duplicate),
        conflict_sets=group_rows(group_ids, is_conflict),
        rare_classes=[names[code] for code in find_rare_classes(labels)],
        out_of_scale={data.feature_names[i]: float(stds[i] / compute_median_std(stds)) for i in badly_scaled},
        constant=[data.feature_names[i] for i in np.flatnonzero(stds == 0)],
        sorted_by_label=is_sorted_by_label(labels),
        merge=find_mixed_class_pairs(train.class_probabilities, labels, names),
        other_rows=mixed_rows.tolist() if len(mixed_rows) >= max(MIN_OTHER_CLASS_ROWS, len(data) / 100) else [],
        explained="training" if explained is data else "validation",
        explanations=list(explain_errors(targets, run, labels, is_label_error, estimator.duplicate_radius)),
        notes=notes,
        seed=int(seed),
        versions=get_versions("scikit-learn", torch=False),
        label_errors=is_label_error,
        outliers=train.is_outlier,
        near_duplicates=is_duplicate,
        conflicts=is_conflict,
        suggestions=data.class_labels[suggested],
        data=data,
        explained_data=explained,
        plot_coordinates=estimator.plot_coordinates,
    )
