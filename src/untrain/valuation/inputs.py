"""Read labeled data in any supported form as a feature matrix and labels, with a mapping back to its rows."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from untrain.errors import InputError, format_count, format_values
from untrain.evaluation.api import MAX_EXCERPT_COLUMNS
from untrain.evaluation.inputs import (
    DEFAULT_LABEL_COLUMNS,
    DEFAULT_PREDICTION_COLUMNS,
    PredictionTable,
    resolve_columns,
)
from untrain.evaluation.labels import factorize_labels, find_class_indices, merge_classes
from untrain.evaluation.predictions import Predictions
from untrain.tables.columns import (
    MISSING_CODE,
    is_date_column,
    is_scalar_column,
    parse_finite_numbers,
    parse_numbers,
    to_strings,
)
from untrain.tables.features import FeatureEncoder, find_badly_scaled_columns, matrix_to_table, validate_matrix_size
from untrain.tables.ids import FingerprintedIds, compute_array_fingerprints, compute_table_fingerprints
from untrain.tables.names import Indices, Matrix, is_id_column_name, match_column_name
from untrain.tables.readers import describe_row, find_column, read_table, to_plain_column, to_series

WEIGHT_COLUMN = "sample_weight"  # written by `improve`
PROBABILITY_COLUMN_PATTERN = re.compile(r"prob(a|ability)?[_ ]", re.IGNORECASE)


@dataclass(frozen=True)
class Features:
    """A table with a selection of its feature columns, as `x` for `value`, `diagnose` and `improve`.

    Attributes:
        table: A table in any form that `read_table` accepts, with or without the labels.
        inputs: The feature columns. Defaults to all except the label, ids, dates, predictions, weights and groups.
        embeddings: One vector per row, to use instead of the columns.
    """

    table: Any
    inputs: str | Sequence[str] | None = None
    embeddings: ArrayLike | None = None


@dataclass(frozen=True)
class Embeddings:
    """A model's feature vectors, with the fingerprints of their records."""

    vectors: Matrix
    fingerprints: list[str] = field(repr=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Matrix:
        return np.array(self.vectors, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.vectors)


def _identify_column(table: pd.DataFrame, source: Any) -> str | None:
    """Return the column that `source` names, or the one that has exactly its values."""
    if source is None or isinstance(source, str):
        return source and find_column(table, source)
    if len(values := to_series(source)) != len(table):
        return None
    strings, head = to_strings(values), to_strings(values.iloc[:50])
    names = (name for name in table.columns if is_scalar_column(table[name]))
    candidates = (name for name in names if to_strings(table[name].iloc[:50]).equals(head))
    return next((name for name in candidates if to_strings(table[name]).equals(strings)), None)


def _is_feature(name: str, column: "pd.Series[Any]") -> bool:
    if not is_scalar_column(column):
        return isinstance(column.dropna().iloc[0], list | np.ndarray)  # an embedding, but not a dict or an image
    is_id = is_id_column_name(name) and column.nunique() > 0.9 * len(column)
    is_reserved = match_column_name([name], WEIGHT_COLUMN, *DEFAULT_PREDICTION_COLUMNS)
    return not (is_id or is_date_column(column) or PROBABILITY_COLUMN_PATTERN.match(name) or is_reserved)


def _select_feature_columns(table: pd.DataFrame, inputs: Any, excluded: Sequence[Any], notes: list[str]) -> list[str]:
    if inputs:
        return resolve_columns(table, inputs)
    candidates = [name for name in table.columns if name not in excluded]
    if not (features := [name for name in candidates if _is_feature(name, table[name])]):
        raise InputError(f"None of the columns {format_values(table.columns)} looks like a feature. Pass --inputs.")
    if skipped := format_values(name for name in candidates if name not in features):
        notes.append(
            f"The features are {format_values(features, 4)}, not {skipped}. --inputs or `untrain.Features` sets them."
        )
    return features


def _compute_row_checksums(x: NDArray[Any]) -> NDArray[Any]:
    return x[:, :: max(1, x.shape[1] // 8)].sum(1, dtype=float)


def _impute_medians(x: NDArray[Any], compute_medians: Callable[[], Matrix], notes: list[str]) -> Matrix:
    matrix = x if x.dtype in (np.float32, np.float64) else x.astype(np.float32 if x.dtype.itemsize < 4 else float)
    if np.isfinite(matrix.sum(dtype=float)):
        return matrix
    if len(infinite := np.argwhere(np.isinf(matrix))):
        row, column = infinite[0]
        raise InputError(f"{describe_row(None, row)} is infinite in column {column}. Correct it, or set it to NaN.")
    is_missing = np.isnan(matrix)
    columns = format_values(np.flatnonzero(is_missing.any(0)).tolist())
    notes.append(f"The median was imputed for {format_count(int(is_missing.sum()), 'NaN')}, in column {columns}.")
    return np.where(is_missing, compute_medians(), matrix)


@dataclass(frozen=True, eq=False)
class LabeledData:
    features: Any  # a table of the selected columns, or an array
    matrix: Matrix
    y: NDArray[Any]  # indices into `classes`, or regression targets
    classes: list[str] | None
    raw_labels: Any
    table: pd.DataFrame | None  # with all of its columns
    label_column: str | None
    encoder: FeatureEncoder | None
    fingerprints: list[str] | None
    notes: list[str]
    row_checksums: NDArray[Any] | None  # to detect that the caller has modified the array

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def feature_names(self) -> list[str]:
        """The source column of each matrix column."""
        return [f"x{i}" for i in range(self.matrix.shape[1])] if self.encoder is None else self.encoder.source_columns

    @cached_property
    def feature_stds(self) -> Matrix:
        """The standard deviations of the numeric columns, which come first in the matrix."""
        numeric = self.matrix if self.encoder is None else self.matrix[:, : len(self.encoder.medians)]
        sample = numeric[:: max(1, len(self) // 50_000)]
        return np.where(np.ptp(sample, axis=0) > 0, sample.std(0, dtype=float), 0)

    def scale_features(self, matrix: Matrix) -> Matrix:
        """Scale the numeric columns to unit variance if their units would otherwise dominate the distances."""
        stds = self.feature_stds
        if not (0 < len(stds) < matrix.shape[1] or find_badly_scaled_columns(stds).any()):
            return matrix
        scales = np.ones(matrix.shape[1], matrix.dtype)
        scales[: len(stds)] = np.where(stds > 0, stds, 1)
        return matrix / scales

    @cached_property
    def class_labels(self) -> NDArray[Any] | None:
        """Each class in the user's own type, since estimator parameters such as `class_weight` may refer to it."""
        if self.classes is None:
            return None
        raw_labels = np.asarray(to_plain_column(self.raw_labels), object)
        codes, first_rows = np.unique(self.y, return_index=True)
        label_by_code = dict(zip(codes.tolist(), raw_labels[first_rows], strict=True))
        labels = [label_by_code.get(code, raw_labels[0]) for code in range(len(self.classes))]
        return np.array(labels if len(set(map(type, labels))) == 1 else self.classes)

    def resolve_column(self, source: Any) -> Any:
        """`source` is the name of a column of `table`, or the values themselves."""
        if isinstance(source, str) and self.table is not None:
            return self.table[find_column(self.table, source)]
        return to_plain_column(source)

    def impute_missing(self, x: NDArray[Any], notes: list[str]) -> Matrix:
        return _impute_medians(x, lambda: np.median(self.matrix, axis=0), notes)

    @property
    def is_text_only(self) -> bool:
        return bool(self.encoder and self.encoder.embedders) and self.features.shape[1] == 1

    @property
    def raw_features(self) -> Any:
        return self.matrix if self.encoder is None else self.encoder.cast_numeric_columns(self.features)

    def fingerprint_rows(self, rows: Sequence[int] | NDArray[Any]) -> FingerprintedIds:
        rows, features, checksums = np.asarray(rows, np.intp), self.features, self.row_checksums
        if self.fingerprints is not None:
            return FingerprintedIds(rows.tolist(), [self.fingerprints[row] for row in rows], [])
        if checksums is not None and not np.array_equal(checksums, _compute_row_checksums(features), equal_nan=True):
            raise InputError("The feature array has changed since the analysis, so its indices are stale. Rerun it.")
        if self.table is None:
            return FingerprintedIds(rows.tolist(), compute_array_fingerprints(features[rows]), [])
        if not self.encoder:
            features = self.table[_select_feature_columns(self.table, None, [self.label_column], [])]
        return FingerprintedIds(rows.tolist(), compute_table_fingerprints(features, rows), list(features.columns))

    def to_prediction_table(self) -> PredictionTable:
        """Return the rows in the form that report excerpts and review sheets take."""
        if (table := self.table) is None:
            table = matrix_to_table(self.matrix).iloc[:, :MAX_EXCERPT_COLUMNS].round(4)
        else:
            names = (name for name, column in table.items() if is_scalar_column(column))
            table = table[[name for name in names if name != self.label_column]]
        return PredictionTable(Predictions(self.y, self.y, self.classes or []), table, None)

    def decode_labels(self) -> NDArray[Any]:
        return self.y if self.classes is None else np.array(self.classes, object)[self.y]


def _is_table(x: Any) -> bool:
    has_dict_rows = isinstance(x, list | tuple) and len(x) > 0 and isinstance(x[0], Mapping)
    has_columns = hasattr(x, "columns") or hasattr(x, "column_names")
    return isinstance(x, str | os.PathLike | Mapping) or has_dict_rows or has_columns


def read_array_or_table(x: Any, required_columns: Sequence[str] = ()) -> Any:
    """Return a DataFrame, or a numeric array flattened to [rows, features]."""
    if _is_table(x):
        return read_table(x, wanted=required_columns)
    if hasattr(x, "toarray"):
        validate_matrix_size(x.shape[0], x.shape[-1], "Reduce the sparse matrix with TruncatedSVD, or pass its texts.")
        x = x.toarray()
    try:
        array = np.asarray(x if isinstance(x, Embeddings) else to_plain_column(x))
    except ValueError as error:
        raise InputError(
            f"The features, a {type(x).__name__}, are neither a table nor rows of equal length. For a torch dataset, "
            "pass its tensor, or untrain.embed(model, dataset)."
        ) from error
    if array.ndim == 0 or array.size == 0:
        raise InputError("There are no rows of features. Check `x`.")
    if array.dtype.kind in "biuf":
        return array.reshape(len(array), -1)
    return read_table({"text": array} if array.ndim == 1 else pd.DataFrame(array).add_prefix("x"))


def _read_regression_targets(y: Any, table: pd.DataFrame | None) -> Matrix:
    column = pd.Series(to_plain_column(y))
    frame = column.to_frame(name := str(column.name or "y"))
    if table is not None and len(table) == len(frame):  # so that error messages number the rows as the file does
        frame.index, frame.attrs = table.index, table.attrs
    return parse_finite_numbers(frame, name)


def _encode_classes(y: Any, table: pd.DataFrame | None, known_classes: list[str]) -> tuple[Indices, list[str]]:
    """`known_classes` keep their indices, and new classes follow them."""
    codes, names = factorize_labels(y, "labels")
    observed = merge_classes(names)
    classes = [*known_classes, *compress(observed, find_class_indices(known_classes, observed) == MISSING_CODE)]
    codes = find_class_indices(classes, names)[codes]
    if len(unlabeled := np.flatnonzero(codes == MISSING_CODE)):
        row, count = describe_row(table, unlabeled[0]), format_count(len(unlabeled), "row")
        raise InputError(f"{row} has no label ({count} in all). Label or remove such rows.")
    return codes, classes


def _is_continuous(y: Any) -> bool:
    values = parse_numbers(pd.Series(factorize_labels(y, "labels")[1], dtype=str))
    values = values[np.isfinite(values)]
    return len(values) > 10 and (bool((values % 1).any()) or len(values) > max(20, len(y) / 5))


def read_labeled_data(
    x: Any, y: Any, *, regression: bool | None = False, train: LabeledData | None = None, excluded: Sequence[Any] = ()
) -> LabeledData:
    """Read features and labels. `y` may name a column of `x`, or be None to detect that column.

    Holdout rows are encoded like `train`. `excluded` holds the names or values of columns that are not features.
    """
    source = x if isinstance(x, Features) else Features(x)
    features = read_array_or_table(source.table, [y] if isinstance(y, str) else ())
    table, label, notes = features if isinstance(features, pd.DataFrame) else None, None, list[str]()
    if y is None or isinstance(y, str):
        if table is None:
            raise InputError("`x` is an array, which has no label column. Pass one label per row as `y`.")
        y = table[label := find_column(table, y, DEFAULT_LABEL_COLUMNS)]
    else:
        y = np.asarray(y)[:, 0] if tuple(getattr(y, "shape", ()))[1:] == (1,) else to_plain_column(y)
        # If the table still contains the labels, they must not leak into the features.
        label = None if table is None or np.ndim(y[:1]) > 1 else _identify_column(table, y)
    if source.embeddings is not None:
        features = read_array_or_table(source.embeddings)
    encoder = train.encoder if train else None
    if isinstance(features, pd.DataFrame):
        if train is not None and encoder is None:
            names = _select_feature_columns(features, source.inputs, [label], [])
            features = np.column_stack([parse_numbers(features[name]) for name in names])
        else:
            excluded = [label, *(_identify_column(features, column) for column in excluded)]
            names = list(train.features) if train else _select_feature_columns(features, source.inputs, excluded, notes)
            features = features[[find_column(features, name) for name in names]].set_axis(names, axis=1)
            encoder = encoder or FeatureEncoder.from_table(features)
    elif train is not None and encoder is not None and features.shape[1] == train.features.shape[1]:
        features = pd.DataFrame(features, columns=train.features.columns)
    if encoder is not None and isinstance(features, pd.DataFrame):
        matrix, notes = encoder.encode_table(features), notes if train else notes + encoder.notes
    elif train is None or features.shape[1] != train.matrix.shape[1]:
        matrix = _impute_medians(features, lambda: np.nan_to_num(pd.DataFrame(features).median().to_numpy()), notes)
    else:
        matrix = train.impute_missing(features, notes)
    if train is not None and matrix.shape[1] != train.matrix.shape[1]:
        raise InputError(
            f"These rows have {matrix.shape[1]:,} features, and the training rows {train.matrix.shape[1]:,}. Pass "
            "the same features."
        )
    is_regression = _is_continuous(y) if regression is None and not train else regression
    targets: Matrix | Indices
    if train.classes is None if train else is_regression:
        targets, classes = _read_regression_targets(y, table), None
    else:
        targets, classes = _encode_classes(y, table, (train and train.classes) or [])
    if len({len(targets), len(matrix), len(matrix if table is None else table)}) > 1:
        raise InputError(f"There are {len(matrix):,} rows of features and {len(targets):,} labels. Pass one per row.")
    fingerprints = next((e.fingerprints for e in (source.table, source.embeddings) if isinstance(e, Embeddings)), None)
    checksums = _compute_row_checksums(features) if table is None and encoder is None else None
    return LabeledData(features, matrix, targets, classes, y, table, label, encoder, fingerprints, notes, checksums)


def read_holdout_data(train: LabeledData, source: Any, role: str) -> tuple[LabeledData, LabeledData]:
    """Read (x, y) or a labeled table. Return the training and holdout data with the same classes."""
    is_pair = isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], Mapping)
    if not (is_pair or _is_table(source) or isinstance(source, Features)):
        raise InputError(f"`{role}` is a {type(source).__name__}. Pass (x, y), or a table that contains the labels.")
    x, y = source if is_pair else (source, train.label_column)
    holdout = read_labeled_data(x, y, train=train)
    if train.classes is not None and holdout.classes != train.classes:
        new_classes = format_values((holdout.classes or [])[len(train.classes) :])
        if (holdout.y >= len(train.classes)).all():
            raise InputError(
                f"No {role} label ({new_classes}) is a training label ({format_values(train.classes)}). Use the same "
                "spelling."
            )
        holdout.notes.append(f"No training row has the {role} label {new_classes}.")
    if np.array_equal(train.matrix, holdout.matrix):
        holdout.notes.append(f"The {role} rows are the training rows, which rewards memorization.")
    return replace(train, classes=holdout.classes, notes=[*train.notes, *holdout.notes]), holdout


def validate_classes(data: LabeledData) -> list[str]:
    classes = data.classes or []
    if len(np.unique(data.y)) < 2 or len(classes) > max(10, len(data) / 2) or _is_continuous(data.raw_labels):
        raise InputError(
            f"{len(data):,} rows with {format_count(len(classes), 'distinct label')} ({format_values(classes, 4)}) "
            "are not a classification task. Check the label column; for regression, use leave-one-out values."
        )
    return classes
