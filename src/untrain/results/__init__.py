"""Typed results, from which the JSON files and reports are generated. Field names are JSON keys: do not rename them.

Results share the fields `format` (the schema's id), `created` (a UTC timestamp), `seed`, `versions` (of the
libraries) and `notes` (warnings for the user).
"""

from dataclasses import dataclass, fields, is_dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from platform import python_version
from typing import TYPE_CHECKING, Any, ClassVar, cast

import msgspec

from untrain.errors import InputError, format_values

if TYPE_CHECKING:
    import pandas as pd

_get_package_version = cache(version)


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def get_versions(*extra_packages: str, torch: bool = True) -> dict[str, str]:
    names = ("untrain", "torch", "numpy") if torch else ("untrain", "numpy")
    return {"python": python_version(), **{name: _get_package_version(name) for name in (*names, *extra_packages)}}


def _to_json_value(value: Any) -> Any:
    """Encode an array as a list, and any other object as its name: its repr could reveal training records."""
    is_array = hasattr(type(value), "tolist")
    return value.tolist() if is_array else getattr(value, "__name__", type(value).__name__)


JSON_ENCODER = msgspec.json.Encoder(enc_hook=_to_json_value)


class Document:
    def to_dict(self) -> dict[str, Any]:
        """Return the result as dicts, lists and scalars, as in its JSON file."""
        return cast(dict[str, Any], msgspec.json.decode(JSON_ENCODER.encode(self)))


@dataclass(frozen=True)
class DisplayTable:
    """A table of a notebook view. `part` is its name in `to_frame`, or None for the main table."""

    rows: Any
    columns: tuple[str, ...]
    part: str | None = None


class TabularDocument(Document):
    """A result whose field `MAIN_TABLE` is a table. A notebook displays that table's `DISPLAY_COLUMNS`."""

    MAIN_TABLE: ClassVar[str]
    DISPLAY_COLUMNS: ClassVar[tuple[str, ...]] = ()
    ROW_TYPES: ClassVar[dict[str, type]] = {}  # of the tables whose frame keeps its columns when it is empty

    def _get_table(self, name: str) -> Any:
        tables = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        tables = {key: value for key, value in tables.items() if isinstance(value, list | dict) or value is None}
        if name not in tables:
            raise InputError(f"This result has no table {name!r}. It has {format_values(tables, 20)}.")
        return tables[name]

    def to_frame(self, part: str | None = None) -> "pd.DataFrame":
        """Return one table of the result as a data frame.

        Args:
            part: The name of a list or dict field. By default, the main table.

        Returns:
            One row per item. An estimate `x` has the columns x, x_low, x_high and x_n.

        Raises:
            InputError: The result has no table named `part`.
        """
        from untrain.results.frames import create_empty_frame, table_to_frame

        name = part or self.MAIN_TABLE
        if not (table := self._get_table(name)) and name in self.ROW_TYPES:
            return create_empty_frame(self.ROW_TYPES[name])
        return table_to_frame(table)

    def _get_display_tables(self) -> list[DisplayTable]:
        return [DisplayTable(self._get_table(self.MAIN_TABLE), self.DISPLAY_COLUMNS)]

    def _repr_html_(self) -> str:
        from untrain.results.frames import render_notebook_html

        return render_notebook_html(self, self._get_display_tables())


class ExtendedResult[T]:
    """A mixin for a return value that extends the stored result class `T`, which must be another of its bases."""

    @property
    def result(self) -> T:
        """Only the fields of `T`, as stored in result.json."""
        result_class = next(base for base in type(self).__mro__[1:] if is_dataclass(base))
        return cast(T, result_class(**{field.name: getattr(self, field.name) for field in fields(result_class)}))

    def to_dict(self) -> dict[str, Any]:
        return cast(Document, self.result).to_dict()


@dataclass(frozen=True)
class Estimate(Document):
    """A point estimate, the limits of its 95% confidence interval, and its sample size. None means undefined."""

    value: float | None
    low: float | None
    high: float | None
    n: int


UNDEFINED = Estimate(None, None, None, 0)


@dataclass(frozen=True)
class Change(Document):
    """One metric on the same rows, twice. `change` is `after` minus `before`, with a paired confidence interval."""

    before: Estimate
    after: Estimate
    change: Estimate
