"""The rows of a table, as an estimator and the pipeline read them."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from untrain.data.dataset import RecordIndices
from untrain.data.fingerprints import is_table
from untrain.data.schema import ColumnKey
from untrain.errors import InputError, format_values
from untrain.kinds.estimator.cells import encode_column, encode_ids, hash_rows, parse_text_column
from untrain.kinds.estimator.layout import TableLayout
from untrain.kinds.estimator.state import collect_learned_strings, get_library, list_components
from untrain.kinds.metrics import TargetKind
from untrain.tables.columns import parse_finite_numbers
from untrain.tables.names import match_column_name, normalize_value
from untrain.tables.readers import JSON_SUFFIXES, describe_row, get_source_name, read_table


def read_source(source: Any, role: str) -> pd.DataFrame:
    if not (is_table(source) or isinstance(source, str | os.PathLike | dict)):
        raise InputError(
            f"The {role} is a {type(source).__name__}. For an estimator, give one table with the features and the "
            "label: a file, or a DataFrame such as X.assign(label=y)."
        )
    return read_table(source)


def _drop_unused_categories(frame: pd.DataFrame) -> pd.DataFrame:
    """A categorical dtype lists the values of the forgotten rows too, and a booster would store that list."""
    frame = frame.copy()
    for index, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.CategoricalDtype):
            frame.isetitem(index, frame.iloc[:, index].cat.remove_unused_categories().array)
    return frame


def _restore_types(table: pd.DataFrame, model: Any, layout: TableLayout) -> pd.DataFrame:
    """Return the table of a file with the dtypes that the model was probably trained on."""
    suffix, typed = Path(table.attrs["source"]).suffix.lower(), table.infer_objects()
    if suffix == ".parquet":
        return typed
    components = list(list_components(model).values())
    if suffix not in JSON_SUFFIXES:
        known_strings = collect_learned_strings(model)
        for name in typed.select_dtypes(["str", "object"]):
            if name != layout.subject or name in layout.inputs:
                typed[name] = parse_text_column(table[name], known_strings)
    # A model that reads the table without an encoder takes text only as categories.
    if get_library(components[0]) or getattr(components[0], "categorical_features", None) == "from_dtype":
        feature_types = dict(zip(layout.inputs, _list_feature_types(components[0]), strict=False))
        for name in layout.inputs:
            if feature_types.get(name) == "c" or not pd.api.types.is_numeric_dtype(typed[name]):
                typed[name] = typed[name].astype("category")
    return typed


def _list_feature_types(component: Any) -> list[str]:
    return list(component.get_booster().feature_types or ()) if get_library(component) == "xgboost" else []


class TableRecords:
    """`table` has the cells as they were read, to select by. `frame` has them as the model takes them.

    `class_names` are those of the model, followed by any others. The holdout set extends the training data's list.
    """

    def __init__(
        self, source: Any, table: pd.DataFrame, model: Any, layout: TableLayout, class_names: list[str] | None = None
    ) -> None:
        required = [*layout.inputs, *layout.labels]
        renames = {match_column_name(table.columns, name) or name: name for name in (*required, layout.subject) if name}
        self.table, self.layout = table.rename(columns=renames), layout
        if missing := [name for name in required if name not in self.table]:
            raise InputError(
                f"There is no column {format_values(missing)} in {get_source_name(table)}. Give the holdout set the "
                "columns of the training data."
            )
        is_file = "source" in table.attrs
        self.frame = _restore_types(self.table, model, layout) if is_file else self.table
        self._caller_frame = source if isinstance(source, pd.DataFrame) and not is_file else self.frame
        self.class_names = [] if class_names is None else class_names
        # By the model's id and the row indices. The entry holds the model, which keeps its id unique.
        self.prediction_cache: dict[tuple[int, bytes], tuple[Any, NDArray[np.float64]]] = {}
        self.targets: NDArray[Any]
        if layout.target_kind is TargetKind.CLASS:
            self.targets = self._encode_classes(list(model.classes_))
        else:
            self.targets = np.column_stack([parse_finite_numbers(self.frame, name) for name in layout.labels])

    def _encode_classes(self, classes: list[Any]) -> RecordIndices:
        """Also give the labels in `frame` the type of the model's classes."""
        name = self.layout.labels[0]
        codes, labels = pd.factorize(self.frame[name])
        if (codes < 0).any():
            raise InputError(f"{describe_row(self.table, int(codes.argmin()))} has no {name!r}. Label or remove it.")
        originals = {normalize_value(label): label for label in classes}
        keys = list(map(normalize_value, labels))
        self.class_names += [key for key in dict.fromkeys([*originals, *keys]) if key not in self.class_names]
        self._labels = [originals.get(key, label) for key, label in zip(keys, labels, strict=True)], codes
        return np.array(list(map(self.class_names.index, keys)), np.int64)[codes]

    def __len__(self) -> int:
        return len(self.table)

    @property
    def label_key(self) -> ColumnKey | None:
        return self.layout.labels[0] if self.layout.target_kind is TargetKind.CLASS else None

    @property
    def column_names(self) -> list[str]:
        return list(self.table.columns)

    def get_column(self, key: ColumnKey) -> list[Any] | None:
        return self.table[key].tolist() if key in self.table else None

    @cached_property
    def _encoded_inputs(self) -> list[NDArray[np.uint64]]:
        return [encode_column(self.frame[name]) for name in sorted(set(self.layout.inputs) - {self.layout.subject})]

    @cached_property
    def _encoded_labels(self) -> list[NDArray[np.uint64]]:
        return [encode_column(self.frame[name]) for name in self.layout.labels]

    @cached_property
    def fingerprints(self) -> list[bytes]:
        subject = self.layout.subject
        ids = [encode_ids(self.table[subject])] if subject in self.table else []
        return hash_rows(self._encoded_inputs + ids)

    @cached_property
    def anonymous_keys(self) -> list[bytes]:
        """Digests of the features and the labels, without the subject."""
        return hash_rows(self._encoded_inputs + self._encoded_labels)

    @cached_property
    def content_keys(self) -> list[bytes]:
        if (subject := self.layout.subject) not in self.layout.inputs:
            return self.anonymous_keys
        return hash_rows([*self._encoded_inputs, *self._encoded_labels, encode_ids(self.table[subject])])

    def get_inputs(self, indices: RecordIndices) -> Any:
        layout = self.layout
        features = _drop_unused_categories(self.frame[layout.inputs].iloc[indices]).reset_index(drop=True)
        if layout.feature_names is not None:
            return features.set_axis(layout.feature_names, axis=1)
        return features.iloc[:, 0] if layout.is_vector else features.to_numpy()

    def get_labels(self, indices: RecordIndices) -> NDArray[Any]:
        if self.layout.target_kind is TargetKind.CLASS:
            labels, codes = self._labels
            class_labels: NDArray[Any] = pd.Series(labels).to_numpy()[codes[indices]]
            return class_labels
        dtype = int if self.layout.target_kind is TargetKind.MULTI_LABEL else float
        values: NDArray[Any] = self.targets[indices].astype(dtype)
        return values[:, 0] if values.shape[1] == 1 else values

    def get_rows(self, indices: RecordIndices, label_indices: RecordIndices | None = None) -> pd.DataFrame:
        """Return all columns, as `fit` receives them. `label_indices` are the rows to take the labels from."""
        rows = _drop_unused_categories(self._caller_frame.iloc[indices])
        if label_indices is not None:
            for column in (column for column in rows.columns if str(column) in self.layout.labels):
                rows[column] = self._caller_frame[column].iloc[label_indices].array
        return rows
