"""Large integers and byte strings keep their identity through every reader and writer."""

import json

import datasets
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import untrain
from untrain.tables.ids import compute_table_fingerprints
from untrain.tables.names import format_cell, normalize_value, validate_exact_ids
from untrain.tables.readers import read_rows
from untrain.tables.writers import write_sheet, write_table

IDS = [2**60 + 1, 2**60 + 2, None, 2**60 + 3]
LABELS = ["a", "b", "a", "b"]
COLUMN_FACTORIES = {
    "list": list,
    "tuple": tuple,
    "list with NaN": lambda ids: [np.nan if value is None else value for value in ids],
    "NumPy scalars": lambda ids: [value and np.int64(value) for value in ids],
    "object array": lambda ids: np.array(ids, object),
    "masked array": lambda ids: np.ma.masked_equal([value or 0 for value in ids], 0),
    "nullable": lambda ids: pd.Series(ids, dtype="Int64"),
    "categorical": lambda ids: pd.Series(ids, dtype="Int64").astype("category"),
    "Arrow": pa.array,
    "Arrow dictionary": lambda ids: pa.array(ids).dictionary_encode(),
    "chunked": lambda ids: pa.chunked_array([ids]),
    "polars": pl.Series,
    "polars Int128": lambda ids: pl.Series(ids, dtype=pl.Int128),
    "datasets": lambda ids: datasets.Dataset.from_dict({"user": ids})["user"],
}
TABLE_FACTORIES = {
    "Arrow": pa.table,
    "record batch": pa.record_batch,
    "polars": pl.DataFrame,
    "datasets": datasets.Dataset.from_dict,
    "formatted datasets": lambda columns: datasets.Dataset.from_dict(columns).with_format("numpy"),
    "rows": lambda columns: pa.table(columns).to_pylist(),
}


def to_strings(values):
    return ["" if value is None else str(value) for value in values]


def get_cells(column):
    return [format_cell(value) for value in column.tolist()]


@pytest.mark.parametrize("kind", COLUMN_FACTORIES)
def test_large_ids_are_exact_in_any_column_type(kind):
    column = COLUMN_FACTORIES[kind](IDS)
    assert get_cells(untrain.read_table({"user": column})["user"]) == to_strings(IDS)
    assert list(untrain.evaluate(column, column).classes) == to_strings(filter(None, IDS))


@pytest.mark.parametrize("kind", TABLE_FACTORIES)
def test_large_ids_are_exact_in_any_table_type(kind):
    table = TABLE_FACTORIES[kind]({"user": IDS, "label": LABELS})
    assert get_cells(untrain.read_table(table)["user"]) == to_strings(IDS)


def test_large_ids_are_exact_in_nested_arrow_values():
    table = pa.table({"meta": [{"user": value} for value in IDS]})
    assert [row["meta"]["user"] for row in read_rows(table, "train", "text")] == IDS


def test_selected_rows_of_a_dataset_are_respected():
    dataset = datasets.Dataset.from_dict({"user": IDS}).select([3, 2])
    assert get_cells(untrain.read_table(dataset)["user"]) == to_strings([IDS[3], None])


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json", ".parquet", ".xlsx"])
@pytest.mark.parametrize("base", [2**53, 2**63, 2**100, -(2**64)])
def test_large_ids_survive_writing(tmp_path, suffix, base):
    ids = [base + 1, base + 2, None, 7]
    write_table(untrain.read_table({"user": ids, "label": LABELS}), tmp_path / f"data{suffix}", suffix)
    assert get_cells(untrain.read_table(tmp_path / f"data{suffix}")["user"]) == to_strings(ids)


def test_large_ids_are_text_cells_in_a_sheet(tmp_path):
    write_sheet(untrain.read_table({"user": IDS}), tmp_path / "sheet.xlsx", ".xlsx")
    cells = openpyxl.load_workbook(tmp_path / "sheet.xlsx").active["A"][1:]
    assert [cell.value for cell in cells] == [value and str(value) for value in IDS]


def test_split_does_not_promote_ids_of_different_dtypes_to_float():
    ids = [[2**60 + 1, 2**60 + 2], [2**63 + 1, 2**63 + 2]]
    result = untrain.split(*({"user": np.array(table_ids), "label": ["a", "a"]} for table_ids in ids), share=0.5)
    assert sorted([*result.train.user, *result.test.user]) == ids[0] + ids[1]


def test_fingerprints_equal_those_of_the_rounded_column():
    rows = np.arange(len(IDS))
    rounded = pd.DataFrame({"user": np.array(IDS, float)})
    assert compute_table_fingerprints(untrain.read_table({"user": IDS}), rows) == compute_table_fingerprints(
        rounded, rows
    )


@pytest.mark.parametrize(
    "ids",
    [[float(2**53 + 1)], np.array([2**24 + 1], np.float32), ["1.3448E+18"], ["1,23457E+11"], ["9007199254740992.0"]],
)
def test_rounded_ids_are_rejected(ids):
    with pytest.raises(untrain.InputError, match="lost its last digits"):
        validate_exact_ids(ids, "The request")


def test_exact_ids_are_accepted():
    validate_exact_ids([2**100, float(2**53 - 1), "12e34", "1234567890123456.0", None, np.nan, b"\xff"], "The request")


def test_a_rounded_float_matches_no_integer(tmp_path):
    assert normalize_value(float(2**60 + 1)) != normalize_value(2**60)
    workbook = openpyxl.Workbook()
    for value in ("user", 1234567890123450, 1234567890123456, 123456789012340):
        workbook.active.append([value])
    workbook.save(tmp_path / "ids.xlsx")
    expected = ["1.23456789012345e+15", "1234567890123456", "123456789012340"]
    assert untrain.read_table(tmp_path / "ids.xlsx")["user"].tolist() == expected


def test_compare_rejects_a_rounded_id_column():
    run = untrain.evaluate(table={"user": [2.0**60, 2.0**61], "label": [0, 1], "prediction": [0, 1]})
    with pytest.raises(untrain.InputError, match=r"'user' .* lost its last digits"):
        untrain.compare(run, run, id_column="user")


@pytest.mark.parametrize(
    "factory",
    [list, np.array, lambda values: np.array(values, object), pa.array, pl.Series, pd.Series],
)
def test_byte_strings_equal_their_text(factory):
    text = ["cat", "café", "cat", "cat"]
    column = factory([value.encode() for value in text])
    result = untrain.evaluate(column, ["cat", "café", "cat", "café"])
    assert (result.accuracy.value, list(result.classes)) == (0.75, ["café", "cat"])
    assert untrain.read_table({b"label": column}).to_dict("list") == {"label": text}


def test_byte_strings_are_written_as_text(tmp_path):
    pq.write_table(pa.table({"user": [None, b"u1"]}), tmp_path / "data.parquet")
    write_table(untrain.read_table(tmp_path / "data.parquet"), tmp_path / "data.json", ".json")
    assert json.loads((tmp_path / "data.json").read_text()) == [{"user": None}, {"user": "u1"}]
    assert read_rows([{b"text": b"hello"}, b"world"], "train", "text") == [{"text": "hello"}, {"text": "world"}]


def test_binary_ids_stay_distinct():
    ids = [number.to_bytes(2) for number in range(2**16)[::97]] + [b"\x00\x01", b"\x00\x02"]
    assert untrain.read_table({"user": ids})["user"].tolist() == ids
    assert len({normalize_value(value) for value in ids}) == len(ids)


def test_a_slice_names_a_large_id_exactly():
    users = [2**60 + index % 4 for index in range(400)]
    (finding,) = untrain.find_slices({"user": users}, np.array(users) == 2**60 + 1)
    assert (finding.description, finding.size) == (f"user = {2**60 + 1}", 100)
