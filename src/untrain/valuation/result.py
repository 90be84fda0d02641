"""The result of `value` and `influence`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from untrain.errors import InputError
from untrain.evaluation.api import build_excerpt, build_position_column
from untrain.evaluation.inputs import PredictionTable
from untrain.reporting.valuation import render_values
from untrain.results import ExtendedResult, get_versions
from untrain.results.valuation import VALUES_FORMAT, GroupValue, RowValue, ValuesResult
from untrain.tables.ids import FingerprintedIds
from untrain.tables.names import Indices, Mask, Matrix
from untrain.tables.writers import write_sheet
from untrain.utils.io import REPORT_FILE, RESULT_FILE, StrPath, atomic_directory, write_json

IDS_FILE = "ids.csv"
MAX_WORST_ROWS, MIN_REPORTED_ROWS = 100, 20


def detect_harmful_rows(values: Matrix, standard_errors: Matrix | None = None) -> Mask:
    """Require a margin below 0, since most slightly negative values are noise from the validation sample."""
    return values < -np.maximum(np.sqrt(np.mean(values**2)) / 2, 0 if standard_errors is None else 2 * standard_errors)


@dataclass(frozen=True)
class ValueEstimates:
    """The output of a valuation method. `is_suspect` marks the rows of the default id list."""

    method: str
    computation: str
    values: Matrix
    is_suspect: Mask
    is_higher_worse: bool = False
    standard_errors: Matrix | None = None
    metric: str | None = None
    scores: tuple[float | None, float | None] = (None, None)  # the utility of all rows, and of none
    draws: int | None = None
    precision: float | None = None
    groups: dict[str, GroupValue] = field(default_factory=dict)
    query_values: dict[int, Matrix] | None = None

    @property
    def worst_first_order(self) -> Indices:
        """Undefined values come last."""
        return np.argsort(-self.values if self.is_higher_worse else self.values, kind="stable")


@dataclass(frozen=True)
class RowSource:
    """Access to the valued rows, for reports and id lists."""

    get_table: Callable[[], PredictionTable]
    labels: NDArray[Any]
    fingerprint_rows: Callable[[NDArray[Any]], FingerprintedIds]


@dataclass(frozen=True, eq=False, repr=False)
class Values(ExtendedResult[ValuesResult], ValuesResult):
    """The result of `value` and `influence`, with all fields of `ValuesResult`.

    Attributes:
        values: One value per training row; NaN where it is undefined.
        standard_errors: One per training row, for Data Shapley and Banzhaf values.
        each: For `influence(each=True)`, the values for each query, by its index.
    """

    values: Matrix
    standard_errors: Matrix | None
    each: dict[int, Matrix] | None
    estimates: ValueEstimates
    source: RowSource

    @classmethod
    def from_estimates(
        cls, estimates: ValueEstimates, source: RowSource, validation_rows: int, notes: list[str], seed: int
    ) -> "Values":
        values, errors, order = estimates.values, estimates.standard_errors, estimates.worst_first_order
        suspects = order[estimates.is_suspect[order]]
        worst = suspects[:MAX_WORST_ROWS].tolist()
        return cls(
            format=VALUES_FORMAT,
            method=estimates.method,
            how=estimates.computation,
            metric=estimates.metric,
            rows=len(values),
            validation_rows=validation_rows,
            undefined=int(np.isnan(values).sum()),
            whole=estimates.scores[0],
            nothing=estimates.scores[1],
            draws=estimates.draws,
            precision=estimates.precision,
            listed=len(suspects),
            worst=[RowValue(row, float(values[row]), None if errors is None else float(errors[row])) for row in worst],
            groups=estimates.groups,
            notes=notes,
            seed=seed,
            versions=get_versions("scikit-learn", torch=False),
            values=values,
            standard_errors=errors,
            each=estimates.query_values,
            estimates=estimates,
            source=source,
        )

    def to_frame(self, part: str | None = None) -> pd.DataFrame:
        """Return a table of values.

        Args:
            part: "worst" for the leading suspects, or "groups". By default, every row's value and standard error.
        """
        if part:
            return super().to_frame(part)
        return pd.DataFrame({"value": self.values, "standard_error": self.standard_errors}).rename_axis("position")

    def ids(self, top: int | None = None) -> FingerprintedIds:
        """Select rows to pass to `untrain.forget`.

        Args:
            top: The number of rows. By default, all suspect rows.

        Returns:
            Row indices with their fingerprints, worst first.

        Raises:
            InputError: `top` is not a positive integer, or the feature array has been modified.
        """
        if top is not None and not (isinstance(top, int | np.integer) and top > 0):
            raise InputError(f"top={top!r} is not a valid number of rows. Pass an integer of at least 1.")
        order = self.estimates.worst_first_order
        rows = order[self.estimates.is_suspect[order]] if top is None else order[: min(top, self.rows - self.undefined)]
        return self.source.fingerprint_rows(rows)

    def save(self, folder: StrPath, top: int | None = None) -> Path:
        """Write report.html, result.json, values.csv and ids.csv.

        Args:
            folder: The output directory, which must be new or empty.
            top: The number of rows in ids.csv. By default, all suspect rows.

        Returns:
            The path of the directory.

        Raises:
            InputError: The directory is not empty or cannot be written.
        """
        ids, order = self.ids(top), self.estimates.worst_first_order[: self.rows - self.undefined]
        worst, best = order[: min(MAX_WORST_ROWS, max(MIN_REPORTED_ROWS, len(ids)))], order[::-1][:MIN_REPORTED_ROWS]
        table = self.source.get_table()
        errors = {} if self.standard_errors is None else {"Standard error": self.standard_errors}
        columns = {**build_position_column(table), "Value": self.values, **errors, "Label": self.source.labels}
        excerpt = build_excerpt(table, {"worst": worst, "best": best}, columns)
        with atomic_directory(folder) as staging:
            write_json(staging / RESULT_FILE, self.result)
            (staging / REPORT_FILE).write_text(render_values(self, self.values, len(ids), excerpt), encoding="utf-8")
            self.to_frame().to_csv(staging / "values.csv")
            write_sheet(ids.table(value=self.values[ids.positions].tolist()), staging / IDS_FILE, ".csv")
        return Path(folder)

    def __repr__(self) -> str:
        return f"<{self.method}: {self.rows:,} rows, by {self.how}; {self.listed:,} are suspect.>"
