"""Which columns of a table an estimator reads and predicts, and in which form it takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from sklearn.base import is_classifier

from untrain.data.schema import Schema
from untrain.errors import InputError, format_count, format_values
from untrain.kinds.metrics import TargetKind
from untrain.tables.names import LABEL_NAMES, is_unnamed, match_column_name
from untrain.tables.readers import find_column, get_source_name


@dataclass(frozen=True)
class TableLayout:
    """Column names, as the training table spells them.

    Attributes:
        inputs, labels: The features in the model's order, and the targets.
        feature_names: The names that the model has for `inputs`. None if it was fitted on an array or a list.
        is_vector: Whether it takes its only input as a sequence, as a text vectorizer does.
        subject: The column that tells people apart. Equal rows of different people get different fingerprints.
    """

    inputs: list[str]
    labels: list[str]
    feature_names: list[str] | None
    is_vector: bool
    subject: str | None
    target_kind: TargetKind

    def to_settings(self) -> dict[str, Any]:
        """Return the recipe's settings, from which later requests and the reproduction take their defaults."""
        return {"inputs": self.inputs, "labels": self.labels, "subject": self.subject}


def _to_names(columns: Any) -> list[str]:
    if columns is None:
        return []
    return [str(columns)] if isinstance(columns, str | int) else list(map(str, columns))


def _match_features(table: pd.DataFrame, feature_names: Sequence[str]) -> list[str]:
    """LightGBM replaces the spaces in a name, so names match without their separators."""
    matches = [match_column_name(table.columns, name) for name in feature_names]
    if missing := [name for name, match in zip(feature_names, matches, strict=True) if match is None]:
        raise InputError(
            f"The model was fitted on the columns {format_values(missing)}, which {get_source_name(table)} lacks. It "
            f"has {format_values(table.columns, 20)}. Give the table as the model's `fit` received it, with the labels."
        )
    return list(filter(None, matches))


def _find_unnamed_inputs(model: Any, table: pd.DataFrame, requested: list[str], others: set[str | None]) -> list[str]:
    inputs = [find_column(table, name) for name in requested]
    inputs = inputs or [name for name in table.columns if name not in others and not is_unnamed(name)]
    expected_count = getattr(model, "n_features_in_", None)
    if len(inputs) != expected_count and not (expected_count is None and (requested or len(inputs) == 1)):
        expected = "its input" if expected_count is None else format_count(expected_count, "feature")
        raise InputError(
            f"The model has no column names for {expected}, and the table offers {format_values(inputs, 20)}. Name "
            "the model's inputs in order, with --inputs or untrain.Schema(inputs=...)."
        )
    return inputs


def resolve_layout(
    model: Any, table: pd.DataFrame, schema: Schema, ids: Any, settings: Mapping[str, Any]
) -> TableLayout:
    """`settings` are those of the recipe that produced `model`, or empty. They fix `subject` for the whole lineage."""
    requested_labels = _to_names(schema.label) or settings.get("labels") or [None]
    labels = [find_column(table, name, LABEL_NAMES) for name in requested_labels]
    id_column = None if schema.id is None else match_column_name(table.columns, str(schema.id))
    requested = _to_names(schema.inputs)
    feature_names = _to_names(getattr(model, "feature_names_in_", None)) or None
    if feature_names is None:
        others = {*labels, id_column, settings.get("subject")}
        inputs = _find_unnamed_inputs(model, table, requested or settings.get("inputs", []), others)
    else:
        inputs = _match_features(table, feature_names)
        if requested and {find_column(table, name) for name in requested} != set(inputs):
            raise InputError(
                f"`inputs` names {format_values(requested)}, but the model was fitted on {format_values(inputs)}. A "
                "refit on other columns would not replace it. Omit `inputs` or --inputs."
            )
    selectors = (match_column_name(table.columns, str(name)) for name in (ids if isinstance(ids, Mapping) else ()))
    selector = next((name for name in selectors if name not in (None, *inputs, *labels)), None)
    subject = settings.get("subject", id_column or selector)
    target_kind = TargetKind.REGRESSION
    if is_classifier(model):
        target_kind = TargetKind.CLASS if len(labels) == 1 else TargetKind.MULTI_LABEL
    is_vector = feature_names is None and len(inputs) == 1 and not hasattr(model, "n_features_in_")
    return TableLayout(inputs, labels, feature_names, is_vector, subject, target_kind)
