"""Unusually large or deep input is read completely or rejected with its cause."""

import csv

import pandas as pd
import pytest

import untrain
from untrain.tables.readers import parse_list_cell
from untrain.tables.writers import choose_sheet_suffix, write_table
from untrain.utils.io import read_format


@pytest.mark.parametrize("index", [["id"], ["id", "site"]])
def test_index_that_is_also_a_column_is_not_duplicated(tmp_path, index):
    columns = {"site": ["x", "y"], "id": [5, 9], "label": ["a", "b"]}
    frame = pd.DataFrame(columns).set_index(index, drop=False).drop(columns=index[1:])
    frame.to_parquet(tmp_path / "data.parquet")
    for source in (frame, tmp_path / "data.parquet"):
        assert untrain.read_table(source).to_dict("list") == columns


@pytest.mark.parametrize("fragment", ["word ", 'a = "b"; c;\n', "x\ty|z "])
def test_a_cell_of_two_megabytes_is_read(tmp_path, fragment):
    cell, limit = (fragment * (2_000_000 // len(fragment))).strip(), csv.field_size_limit()
    rows = [["text", "label"], [cell, "a"], ["short", "b"]]
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    assert untrain.read_table(tmp_path / "data.csv").to_numpy().tolist() == rows[1:]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("depth", [2_000, 200_000])
@pytest.mark.parametrize("template", ["[{}]", '{{"a": 1}}\n{{"a": {}}}'])
def test_deeply_nested_json_is_rejected(tmp_path, depth, template):
    (tmp_path / "data.json").write_text(template.format("[" * depth + "]" * depth))
    with pytest.raises(untrain.InputError, match=r"data\.json has JSON nested more than 100 levels"):
        untrain.read_table(tmp_path / "data.json")


def test_deeply_nested_json_in_a_result_or_a_cell_is_not_parsed(tmp_path):
    text = '{"a":' * 200_000 + "1" + "}" * 200_000
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(untrain.InputError, match=r"result\.json"):
        read_format(tmp_path / "result.json")
    assert parse_list_cell(f"[{text}]") == f"[{text}]"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (lambda: pd.DataFrame([range(16_385)]).add_prefix("x"), "16,385 columns"),
        (lambda: {"a": range(1_048_576)}, "1,048,576 rows"),
        (lambda: {"a": ["x" * 32_768]}, "32,768 characters"),
        (lambda: {"x" * 32_768: ["a"]}, "32,768 characters"),
        (lambda: {"a": [[1] * 16_384]}, "32,769 characters"),
    ],
)
def test_a_table_beyond_a_worksheet_limit_is_not_truncated(tmp_path, columns, message):
    table = pd.DataFrame(columns())
    assert choose_sheet_suffix(table) == ".csv"
    with pytest.raises(untrain.InputError, match=message):
        write_table(table, tmp_path / "data.xlsx", ".xlsx")
