"""Resolve a request's ids, classes or column values to indices in the training set."""

import shlex
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Protocol

import numpy as np
import pandas as pd

from untrain.data.dataset import RecordIndices, Records
from untrain.data.fingerprints import iterate_leaves
from untrain.data.schema import ColumnKey, Schema
from untrain.errors import InputError, format_count, format_values, warn_user
from untrain.tables.ids import (
    FingerprintedIds,
    IdList,
    compute_array_fingerprints,
    compute_table_fingerprints,
    format_fingerprint,
)
from untrain.tables.names import (
    EMAIL_PATTERN,
    is_id_column_name,
    match_column_name,
    normalize_column_name,
    normalize_value,
    validate_exact_ids,
)
from untrain.tables.nested import PATH_SEPARATOR, get_nested_value, list_field_paths
from untrain.tables.readers import parse_list_cell

CLASS_COLUMNS = ("label", "class")
POSITION_HEADERS = ("position", "positions")  # in an ids file, these headers always mean indices
MAX_SUGGESTION_CANDIDATES = 100_000  # for the suggestion in an error message


class RecordSet(Protocol):
    """The records of a classifier or of a language model."""

    @property
    def label_key(self) -> ColumnKey | None: ...
    @property
    def column_names(self) -> list[str]: ...
    @property
    def fingerprints(self) -> list[bytes]: ...
    def get_column(self, key: ColumnKey) -> list[Any] | None: ...
    def __len__(self) -> int: ...


@dataclass(frozen=True)
class SelectedRecords:
    """The sorted `indices` of a request, and a `description` of its selector that has no id in it.

    `erased_ids` are the keyed hashes of subjects with rows that the training data no longer has. Only an exact
    retraining removes those, and `indices` may then be empty.
    """

    indices: RecordIndices
    description: str
    erased_ids: list[str] = field(default_factory=list)


def to_list(values: Any) -> list[Any]:
    if len(shape := getattr(values, "shape", ())) > 1:  # iterating over a DataFrame yields its column names
        if shape[1:] != (1,):
            raise InputError(
                f"The ids or values have the shape {tuple(shape)}, so it is unclear which are meant. Give one column."
            )
        values = np.asarray(values)[:, 0]
    items = values.tolist() if hasattr(values, "tolist") else values
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str | bytes) else [items]


def list_required_columns(ids: Any, schema: Schema) -> list[ColumnKey]:
    columns = ids.columns if isinstance(ids, FingerprintedIds) else ids if isinstance(ids, Mapping) else ()
    return [*columns, *([] if schema.id is None else [schema.id])]


def get_record_ids(indices: RecordIndices, train: RecordSet, schema: Schema) -> list[str]:
    column = range(len(train)) if schema.id is None else _get_column(schema.id, train, schema)
    return [normalize_value(column[index]) for index in indices]


def read_exact_ids(train: RecordSet, schema: Schema) -> list[str]:
    """Return the id of every record, or raise InputError if one has lost digits to floating point."""
    assert schema.id is not None
    return list(map(normalize_value, _get_exact_column(schema.id, train, schema)))


def select_records(ids: Any, train: RecordSet, schema: Schema) -> tuple[RecordIndices, str]:
    """Return the sorted indices and a description of the selector. Every id and value must match a record."""
    if isinstance(ids, FingerprintedIds):
        indices, selected_by = _select_fingerprinted(ids, train, schema), "position, with fingerprints"
    elif isinstance(ids, Mapping):
        masks = [_match_values(key, values, train, schema) for key, values in ids.items()]
        indices = np.flatnonzero(np.all(masks, axis=0) if masks else [])
        is_by_label = len(ids) == 1 and next(iter(ids)) in (*CLASS_COLUMNS, train.label_key)
        selected_by = "class" if train.label_key is not None and is_by_label else f"the value of {format_values(ids)}"
    elif isinstance(ids, IdList) and _has_index_header(ids, schema):
        indices, selected_by = parse_indices(ids, len(train)), "position"
    elif schema.id is not None and not _is_mask(to_list(ids), len(train)):
        indices = np.flatnonzero(_match_values(schema.id, ids, train, schema))
        selected_by = f"id, in the column {schema.id!r}"
    else:
        indices, selected_by = parse_indices(ids, len(train)), "position"
    if len(indices) == 0:
        raise InputError("The request selects no record, so there is nothing to forget. Check the ids or values.")
    if isinstance(ids, IdList) and not _has_index_header(ids, schema):
        _validate_unambiguous_ids(ids, indices, train, schema)
    return indices, selected_by


def _has_index_header(ids: IdList, schema: Schema) -> bool:
    header_key = normalize_column_name(ids.header)
    return header_key in POSITION_HEADERS and header_key != normalize_column_name(schema.id)


def _validate_unambiguous_ids(ids: IdList, indices: RecordIndices, train: RecordSet, schema: Schema) -> None:
    """Raise InputError if the file's ids could as well name other records than those at `indices`."""
    header_key = None if ids.header is None else normalize_column_name(ids.header)
    if schema.id is not None and header_key in (None, normalize_column_name(schema.id)):
        return
    interpretation = "positions from 0" if schema.id is None else f"values of {schema.id!r}"
    fix = f"For {interpretation}, put {schema.id or 'position'!r} above the ids in the file."
    if schema.id is not None and header_key == "index":
        raise InputError(f"The column {ids.header!r} of {ids.path} may hold positions, or {interpretation}. {fix}")
    id_keys = set(map(normalize_value, ids))
    file_keys = {name: set(map(normalize_value, values)) - {""} for name, values in ids.other_columns.items()}
    if schema.id is not None:
        unselected_keys = set(map(normalize_value, _get_column(schema.id, train, schema))) - id_keys
        if other_names := [name for name, keys in file_keys.items() if keys & unselected_keys]:
            raise InputError(
                f"The columns {format_values([ids.header, *other_names])} of {ids.path} all have {interpretation}, and "
                f"these are different records. Name the right column {schema.id!r}."
            )
    for name in _list_candidate_columns(ids, train, schema):
        column = [normalize_value(value) for value in _get_column(name, train, schema)]
        known_keys, selected_keys = set(column), {column[index] for index in indices}
        has_same_name = normalize_column_name(name) == header_key
        is_id_column = schema.id is None and (is_id_column_name(str(name)) or len(known_keys) == len(column))
        selects_others = not np.array_equal(np.flatnonzero([key in id_keys for key in column]), indices)
        # The file's own copy of the column names other records, or a subject who may have more records.
        is_file_column_different = any(
            (keys <= known_keys and not keys <= selected_keys) or (schema.id is None and is_id_column_name(other))
            for other, keys in file_keys.items()
            if normalize_column_name(other) == normalize_column_name(name)
        )
        if is_file_column_different or (selects_others and (has_same_name or (is_id_column and id_keys <= known_keys))):
            raise InputError(
                f"{ids.path} may list {interpretation}, or values of the training data's column {name!r}, and these "
                f"are different records. For the column, give --id-column {shlex.quote(str(name))}. {fix}"
            )


def _list_candidate_columns(ids: IdList, train: RecordSet, schema: Schema) -> list[Any]:
    """Return the columns of the training data that the file could refer to, other than the label and the id column."""
    names = train.column_names
    if isinstance(train, Records):  # reading a column costs a pass over the dataset, and may load its images
        header_keys = set(map(normalize_column_name, [ids.header, *ids.other_columns]))
        names = [name for name in names if is_id_column_name(name) or normalize_column_name(name) in header_keys]
    label_names, id_key = (*CLASS_COLUMNS, train.label_key), normalize_column_name(schema.id)
    names = list(dict.fromkeys([*names, *get_table_column_names(schema)]))
    return [name for name in names if name not in label_names and normalize_column_name(name) != id_key]


def get_table_column_names(schema: Schema) -> list[Any]:
    return [] if schema.table is None else list(schema.table)


def _fingerprint_first_input(train: Records, index: int) -> str:
    leaf = next(iterate_leaves(train.batch(np.array([index], np.int64)).inputs))
    return compute_array_fingerprints(leaf.to_dense().float().cpu().numpy())[0] if hasattr(leaf, "to_dense") else ""


def _select_fingerprinted(ids: FingerprintedIds, train: RecordSet, schema: Schema) -> RecordIndices:
    indices = np.clip(np.array(ids.positions, np.int64), 0, len(train) - 1)
    fingerprints = [[format_fingerprint(train.fingerprints[index]) for index in indices]]
    if isinstance(train, Records):  # `Records.fingerprints` distinguishes integers from equal floats
        fingerprints.append([_fingerprint_first_input(train, index) for index in indices.tolist()])
    table_columns = get_table_column_names(schema)
    names = (*train.column_names, *table_columns)
    available = [name for name in names if name in table_columns or train.get_column(name) is not None]
    column_sets = [ids.columns] if set(ids.columns) <= set(available) else []
    if not column_sets and len(ids.columns) == 1:  # the source was a list of texts, whose column has no name
        column_sets = [[name] for name in available]
    for columns in filter(None, column_sets):
        table = pd.DataFrame({name: _get_column(name, train, schema) for name in columns}, dtype=object)
        fingerprints.append(compute_table_fingerprints(table, indices))
    ids.validate_fingerprints(indices, fingerprints)
    return np.unique(np.array(ids.positions, np.int64))


def _is_mask(values: list[Any], size: int) -> bool:
    if len(values) != size or not set(map(normalize_value, values)) <= {"True", "False", "0", "1"}:
        return False
    if all(isinstance(value, bool | np.bool_) for value in values):
        return True
    if size > 2:
        raise InputError(
            f"The ids are {size:,} zeros and ones, which as ids would name only two records. "
            "If they are a mask, pass them as booleans."
        )
    return False


def parse_indices(ids: Any, size: int) -> RecordIndices:
    """Parse ids that are indices, or a boolean mask over all `size` records."""
    values = [] if ids is None else to_list(ids)
    if _is_mask(values, size):
        return np.flatnonzero(values)
    keys = [normalize_value(value) for value in values]
    unknown = [value for value, key in zip(values, keys, strict=True) if not key.isdecimal() or int(key) >= size]
    if unknown:
        raise InputError(
            f"{format_count(len(unknown), 'unknown id')}: {format_values(unknown)}. An unmatched id would leave its "
            f"record in the model. Ids are positions from 0 to {size - 1}, unless you name an id column."
        )
    return np.unique(np.array([int(key) for key in keys], dtype=np.int64))


def _get_nested_column(column_name: str, field_path: str, cells: list[Any]) -> list[Any]:
    """Return a field of the objects in `cells`. A row without it has an empty string."""
    path = f"{column_name}{PATH_SEPARATOR}{field_path}"
    values = [get_nested_value({column_name: cell}, path) for cell in cells]
    if all(value is None for value in values):
        fields = format_values(list_field_paths(column_name, cells), 20) or "no fields"
        raise InputError(f"The training data has no field {path!r} to select by. Its {column_name!r} has {fields}.")
    if any(map(pd.api.types.is_list_like, values)):
        raise InputError(
            f"The field {path!r} has lists or objects, in which a requested value would not be found. Select by a "
            "field with one value in each row, or by position."
        )
    return ["" if pd.isna(value) else value for value in values]


def _get_column(key: ColumnKey, train: RecordSet, schema: Schema) -> list[Any]:
    table_columns = get_table_column_names(schema)
    if (values := train.get_column(key)) is not None:
        return values
    if key in table_columns:
        column = to_list(schema.table[key])
        if len(column) != len(train):
            raise InputError(
                f"The column {key!r} has {len(column):,} rows and the training data {len(train):,}, so its "
                "values would point at the wrong records. Give one row for each record, in the same order."
            )
        return column
    if key in CLASS_COLUMNS and train.label_key is not None:
        return _get_column(train.label_key, train, schema)
    known_columns = dict.fromkeys([*train.column_names, *table_columns])
    matches = [name for name in known_columns if normalize_column_name(name) == normalize_column_name(key)]
    if key not in known_columns and len(matches) == 1:
        return _get_column(matches[0], train, schema)
    root, _, field_path = str(key).partition(PATH_SEPARATOR)
    if field_path and (parent := match_column_name(map(str, known_columns), root)):
        return _get_nested_column(parent, field_path, _get_column(parent, train, schema))
    raise InputError(
        f"The training data has no column {key!r} to select by. It has {format_values(known_columns, 20)}. "
        "More can be passed as untrain.Schema(table=...)."
    )


def _get_exact_column(key: ColumnKey, train: RecordSet, schema: Schema) -> list[Any]:
    column = _get_column(key, train, schema)
    validate_exact_ids(schema.table[key] if key in get_table_column_names(schema) else column, f"The column {key!r}")
    return column


def _fold_case(text: str) -> str:
    """Unlike `str.casefold`, this also pairs the Turkish dotted and dotless i with their capitals."""
    return unicodedata.normalize("NFKC", text).upper().casefold().replace("i\u0307", "i")


def _validate_no_match_in_lists(name: ColumnKey, column: list[Any], folded_keys: set[str]) -> None:
    """Raise InputError if a requested value is an item of a list cell, whose record would not be selected."""
    lists = ((index, cell) for index, cell in enumerate(map(parse_list_cell, column)) if isinstance(cell, list))
    if indices := [i for i, cell in lists if any(_fold_case(normalize_value(item)) in folded_keys for item in cell)]:
        raise InputError(
            f"The column {name!r} has a requested value inside a list, at {format_values(indices)}. Those records "
            "would stay in the model. Select by a column with one value in each row, or by position."
        )


def _match_values(name: ColumnKey, values: Any, train: RecordSet, schema: Schema) -> list[bool]:
    """Return which records have one of `values` in the column `name`. An email address matches in any letter case."""
    requested = to_list(values)
    validate_exact_ids(values if getattr(values, "ndim", 0) == 1 else requested, "The request")
    column = _get_exact_column(name, train, schema)
    column_keys = list(map(normalize_value, column))
    requested_by_key = {normalize_value(value): value for value in requested}
    known_keys, folded_keys = set(column_keys), set(map(_fold_case, requested_by_key))
    _validate_no_match_in_lists(name, column, folded_keys)
    case_variants = {key for key in known_keys - set(requested_by_key) if _fold_case(key) in folded_keys}
    email_variants = set(filter(EMAIL_PATTERN.fullmatch, case_variants))
    matched_emails = set(map(_fold_case, email_variants | (known_keys & set(requested_by_key))))
    unknown = [
        value
        for key, value in requested_by_key.items()
        if key not in known_keys and not (EMAIL_PATTERN.fullmatch(key) and _fold_case(key) in matched_emails)
    ]
    if unknown:
        candidates = known_keys if len(known_keys) <= MAX_SUGGESTION_CANDIDATES else ()
        similar = sorted(case_variants)[:1] or get_close_matches(normalize_value(unknown[0]), candidates, 1, 0.8)
        raise InputError(
            f"No training record has {format_values(unknown)} in the column {name!r}. Skipping a value could leave its "
            "records in the model: correct it, or remove it from the request."
            + "".join(f" The column has {value!r}." for value in similar)
        )
    if ambiguous := sorted(case_variants - email_variants):
        raise InputError(
            f"The column {name!r} also has {format_values(ambiguous)}, which differs only in case from a requested "
            "value. If it is the same subject, its records would stay in the model: add that spelling to the request. "
            "Otherwise select the records by position, with a boolean mask or an --ids file headed 'position'."
        )
    if email_variants:
        warn_user(f"The request also covers {format_values(sorted(email_variants))}, differing only in letter case.")
    return [key in requested_by_key or key in email_variants for key in column_keys]
