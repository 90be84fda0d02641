import datetime
import json

import datasets
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import untrain
from untrain.tables.columns import parse_numbers
from untrain.tables.writers import unescape_formula, write_sheet, write_table

ROWS = [["NA", "007", "주문을 취소해 주세요, 제발"], ["인사", "1", 'he said "hi"'], ["인사", "", "두\n줄"]]
CLEAN = 'label,code,text\nNA,007,"주문을 취소해 주세요, 제발"\n인사,1,"he said ""hi"""\n인사,,"두\n줄"\n'
SEMICOLONS = 'label;code;text\nNA;007;주문을 취소해 주세요, 제발\n인사;1;"he said ""hi"""\n인사;;"두\n줄"\n'

FILE_VARIANTS = {
    "clean": CLEAN.encode(),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CP949": CLEAN.encode("cp949"),
    "UTF-16 with tabs": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "semicolons": SEMICOLONS.encode(),
    "separator line": f"sep=;\n{SEMICOLONS}".encode(),
    "title": f"Results, March\n\n{SEMICOLONS}".encode(),
    "padded title": f"Results;;\n;;\n{SEMICOLONS};;\n;;\n".encode(),
    "empty rows": CLEAN.replace("\n인사", "\n\n,,\n인사").encode(),
    "spaces": CLEAN.replace("NA,007,", " NA , 007, ").replace('제발"', '제발"  ').replace(",code", " , code ").encode(),
    "an index": (
        ";" + SEMICOLONS.replace("\nNA", "\n0;NA").replace("\n인사;1", "\n1;인사;1").replace("\n인사", "\n2;인사")
    ).encode(),
    "repeated header": CLEAN.replace("\n인사,1", "\nlabel,code,text\n인사,1").encode(),
}


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_csv_dialects_and_encodings_give_the_same_table(tmp_path, name):
    (tmp_path / "t.csv").write_bytes(FILE_VARIANTS[name])
    table = untrain.read_table(tmp_path / "t.csv")
    assert list(table.columns) == ["label", "code", "text"]
    assert table.to_numpy().tolist() == ROWS


def test_cp1252_is_detected_with_a_warning(tmp_path):
    (tmp_path / "t.csv").write_bytes(
        "name;label\nLe café était fermé à l’arrivée de Zoë et nous sommes très déçus;€5\n".encode("cp1252")
    )
    with pytest.warns(untrain.UntrainWarning, match="1252"):
        assert untrain.read_table(tmp_path / "t.csv").to_numpy().tolist() == [
            ["Le café était fermé à l’arrivée de Zoë et nous sommes très déçus", "€5"]
        ]


def test_unclosed_quote_does_not_merge_rows(tmp_path):
    (tmp_path / "t.tsv").write_text('0\t"well\n1\tfine\n2\t"so" it is\n')
    table = untrain.read_table(tmp_path / "t.tsv", columns=["label", "text"])
    assert table.text.tolist() == ['"well', "fine", '"so" it is']
    (tmp_path / "t.csv").write_text('label,text\n0,ok\n0,"well\n1,fine\n2,"so\n')
    with pytest.raises(untrain.InputError, match=r"Row 3 .* quote"):
        untrain.read_table(tmp_path / "t.csv")


def test_workbook_sheet_and_header_are_located(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["notes", "here"])
    book.active.append(["a", "b"])
    sheet = book.create_sheet("Run 2")
    for row in (
        ["Results"],
        [],
        ["label", "prediction", "day"],
        ["007", 1, datetime.datetime(2024, 3, 1)],
        ["NA", 2.5],
    ):
        sheet.append([None, *row])
    sheet.merge_cells("D4:D5")
    book.save(file := tmp_path / "t.xlsx")
    for table in (untrain.read_table(file), untrain.read_table(f"{file}#Run 2")):
        assert table.to_dict("index") == {
            4: {"label": "007", "prediction": "1", "day": "2024-03-01"},
            5: {"label": "NA", "prediction": "2.5", "day": "2024-03-01"},
        }
    with pytest.raises(untrain.InputError, match="sheets 'Sheet', 'Run 2'"):
        untrain.read_table(file, wanted=["neither"])


COLUMNS = {"label": ["a", "b", None, "b"], "prediction": ["a", "a", "a", "b"], "group": [1, 1, 2, 2]}


@pytest.mark.parametrize("create_table", [dict, pd.DataFrame, pl.DataFrame, pa.table, datasets.Dataset.from_dict])
def test_tables_and_columns_of_every_library_are_read(create_table):
    table, expected = (
        create_table(COLUMNS),
        untrain.evaluate(*list(COLUMNS.values())[:2], by={"group": COLUMNS["group"]}),
    )
    assert (expected.rows, expected.unlabelled, len(expected.groups)) == (3, 1, 2)
    by_column = untrain.evaluate(table["label"], table["prediction"], by={"group": table["group"]})
    by_name = untrain.evaluate(table=table, by="group", search=False)
    assert by_column.to_dict() == by_name.to_dict() == expected.to_dict()


def test_pandas_columns_are_not_aligned_by_their_index():
    frame = pd.DataFrame(COLUMNS, index=[7, 5, 3, 1])
    result = untrain.evaluate(frame.label, COLUMNS["prediction"], by={"a": frame.group, "b": pd.Series([1, 1, 2, 2])})
    assert [group.name for group in result.groups[4:]] == ["a = 1 and b = 1", "a = 2 and b = 2"]


def test_long_ids_survive_json_lines_and_parquet(tmp_path):
    rows = [{"id": 2**60 + 1}, {"id": None}]
    (tmp_path / "t.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    pl.DataFrame(rows).write_parquet(tmp_path / "t.parquet")
    assert [untrain.read_table(path)["id"].iloc[0] for path in tmp_path.iterdir()] == [2**60 + 1] * 2


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0,25", "1", "1,234"], [0.25, 1, 1.234]),
        (["1.234,5", "2.000"], [1234.5, 2000]),
        (["1,234.5", "2,000"], [1234.5, 2000]),
        (["1,5E-3", "−2"], [0.0015, -2]),
        (["12.5%", "1 000"], [0.125, 1000]),
        (["1,234", "7", "", "x"], [np.nan, 7, np.nan, np.nan]),
    ],
)
def test_decimal_separator_is_inferred_from_the_column(cells, expected):
    np.testing.assert_allclose(parse_numbers(pd.Series(cells)), expected)


FORMULA_LIKE_CELLS = ["=1+1", "+82 10", "-x", "@SUM(A1)", "'quoted", '=HYPERLINK("a")', "007", "-1", "http://a.example"]


def test_sheet_cells_are_never_formulas(tmp_path):
    table = pd.DataFrame({"=name": FORMULA_LIKE_CELLS})
    write_sheet(table, tmp_path / "t.xlsx", ".xlsx", {"=name": FORMULA_LIKE_CELLS})
    for sheet in openpyxl.load_workbook(tmp_path / "t.xlsx"):
        assert [(cell.value, cell.data_type) for cell in sheet["A"]][-len(FORMULA_LIKE_CELLS) :] == [
            (text, "s") for text in FORMULA_LIKE_CELLS
        ]
    write_sheet(table, tmp_path / "t.csv", ".csv")
    cells = pd.read_csv(tmp_path / "t.csv", dtype=str, header=None, encoding="utf-8-sig")[0].tolist()
    assert [cell for cell in cells if cell[0] in "=+-@"] == ["-1"]
    assert list(map(unescape_formula, cells)) == ["=name", *FORMULA_LIKE_CELLS]


@given(
    st.lists(
        st.tuples(*[st.text("ab\"',;\t\n=0.1 한", min_size=1).map(lambda x: f"x{x}y")] * 2), min_size=1, max_size=5
    ),
    st.sampled_from([".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"]),
)
def test_write_and_read_round_trip(tmp_path_factory, rows, suffix):
    path = tmp_path_factory.mktemp("t") / f"t{suffix}"
    write_table(pd.DataFrame(rows, columns=["a", "b"]), path, suffix)
    assert untrain.read_table(path).to_numpy().tolist() == list(map(list, rows))


@pytest.mark.parametrize("labels", [("환불", "배송"), ("긍정", "부정"), ("합격", "불합격"), ("예", "아니오")])
def test_cp949_with_few_korean_words_requires_the_encoding(tmp_path, labels):
    (tmp_path / "t.csv").write_bytes(
        "\n".join(["id,label", *(f"{n},{labels[n % 2]}" for n in range(2000))]).encode("cp949")
    )
    with pytest.raises(untrain.InputError, match="--encoding"):
        untrain.read_table(tmp_path / "t.csv")
    assert set(untrain.read_table(tmp_path / "t.csv", encoding="cp949").label) == set(labels)


def test_two_unbalanced_quotes_do_not_merge_rows(tmp_path):
    (tmp_path / "t.tsv").write_text('label\ttext\n0\t"why\n1\tfine\n2\tit is 55"\n')
    assert untrain.read_table(tmp_path / "t.tsv").text.tolist() == ['"why', "fine", 'it is 55"']


def test_unnamed_column_is_kept(tmp_path):
    (tmp_path / "t.csv").write_text("Results, March\n,label\nu1,a\nu2,b\n")
    assert untrain.read_table(tmp_path / "t.csv").to_numpy().tolist() == [["u1", "a"], ["u2", "b"]]
