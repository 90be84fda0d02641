"""The rows of a Hugging Face model whose `problem_type` is regression or multi-label classification."""

from dataclasses import replace
from typing import Any

import numpy as np

from untrain.data.labeled_dataset import LabeledRows
from untrain.errors import InputError, format_values
from untrain.kinds.regression.records import list_label_columns
from untrain.tables.columns import parse_finite_numbers
from untrain.tables.readers import find_column, read_table
from untrain.tasks.classifier.hugging_face import PretrainedDataReader


class TargetDataReader(PretrainedDataReader):
    """Targets have one column for each output, or one column of lists: of numbers, or of the labels that apply."""

    @property
    def _label_columns(self) -> list[str]:
        """Columns that are named like the model's labels are put in the order of its outputs."""
        columns, names = list_label_columns(self.schema), list(self.classes.names)
        return names if sorted(columns) == sorted(names) else columns

    def read_rows(self, source: Any, role: str) -> LabeledRows:
        schema = replace(self.schema, label=self._label_columns[0]) if self._label_columns else self.schema
        return LabeledRows.from_source(source, role, schema, images=self.is_image_model)

    def _encode_cell(self, cell: Any, role: str) -> list[float]:
        label_count = self.model.config.num_labels
        if all(isinstance(item, str) for item in cell):
            indices = self.classes.encode_labels(cell, f"the {role}")
            return [float(index in indices) for index in range(label_count)]
        if len(cell) != label_count:
            raise InputError(
                f"The {role} has the target [{format_values(cell)}], and the model has {label_count} outputs. Give a "
                "number for each output, or the names of the labels that apply."
            )
        return list(map(float, cell))

    def encode_labels(self, rows: LabeledRows) -> list[Any]:
        cells = rows.get_column(rows.label_column)
        if all(np.ndim(cell) == 1 for cell in cells):
            return [self._encode_cell(cell, rows.role) for cell in cells]
        table, names = read_table(rows.rows), self._label_columns or [rows.label_column]
        return list(np.column_stack([parse_finite_numbers(table, find_column(table, name)) for name in names]).tolist())

    def resolve_selection(self, ids: Any, train: LabeledRows) -> Any:
        return ids
