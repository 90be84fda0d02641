import numpy as np
import openpyxl
import pandas as pd
import pytest

import untrain

CLASSES = ["a", "b", "c"]


def read_workbook(path):
    """Return the cells in their stored types. pandas would convert text that spells a number."""
    header, *rows = openpyxl.load_workbook(path).worksheets[0].values
    return pd.DataFrame(rows, columns=header, dtype=object)


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.2] * 3, 60)
    columns = {"code": [f"{index:03}" for index in range(60)], "label": rng.choice(CLASSES, 60)}
    columns |= {"prediction": rng.choice(CLASSES, 60), "confidence": rng.random(60) ** 9}
    return pd.DataFrame(columns | {f"p_{name}": probabilities[:, index] for index, name in enumerate(CLASSES)})


@pytest.mark.parametrize("csv_options", [{}, {"sep": ";", "decimal": ","}])
def test_workbook_stores_confidences_as_numbers(table, tmp_path, csv_options):
    table.to_csv(tmp_path / "rows.csv", index=False, **csv_options)
    sheet = read_workbook(untrain.evaluate(table=tmp_path / "rows.csv").export_wrong(tmp_path / "wrong.xlsx"))
    errors = table[table.label != table.prediction]
    assert sheet["code"].tolist() == errors["code"].tolist()
    assert not any(isinstance(cell, str) for name in ("untrain confidence", "confidence") for cell in sheet[name])
    expected = [row[f"p_{row.prediction}"] for _, row in errors.iterrows()]
    assert sheet["untrain confidence"].tolist() == pytest.approx(expected, rel=1e-6)
    assert sheet["confidence"].tolist() == pytest.approx(errors["confidence"].tolist(), rel=1e-12)


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_sheet_that_was_sorted_by_confidence_is_imported(table, tmp_path, suffix):
    path = untrain.evaluate(table=table).export_wrong(tmp_path / f"wrong{suffix}")
    sheet = read_workbook(path) if suffix == ".xlsx" else pd.read_csv(path, dtype={"code": str, "corrected label": str})
    sheet = sheet.sort_values("untrain confidence", ascending=False, ignore_index=True)
    sheet.loc[0, "corrected label"] = sheet.loc[0, "untrain prediction"]
    errors = table[table.label != table.prediction]
    expected_row = max(errors.index, key=lambda row: table.loc[row, f"p_{table.prediction[row]}"])
    for data in (table, table[["code", "label"]]):
        (change,) = untrain.correct(data, sheet).changes
        assert (change.row, change.after) == (expected_row, table.prediction[expected_row])


def test_sheet_has_no_confidence_without_probabilities(table):
    assert "untrain confidence" not in untrain.evaluate(table=table, probabilities=False).wrong


def test_diagnosis_sheet_has_the_error_probability_of_each_suspect(tmp_path):
    rng, classes = np.random.default_rng(0), np.arange(150) % 3
    table = pd.DataFrame(rng.normal(size=(150, 3)) + 4 * np.eye(3)[classes], columns=["x", "y", "z"])
    table["label"] = np.array(CLASSES)[np.where(np.arange(150) < 9, (classes + 1) % 3, classes)]
    diagnosis = untrain.diagnose(table)
    sheet = read_workbook(diagnosis.save(tmp_path / "out") / "labels.xlsx")
    assert len(sheet) >= 5
    assert sheet["untrain confidence"].tolist() == pytest.approx([suspect.chance for suspect in diagnosis.suspects])
    sheet = sheet.assign(**{"corrected label": sheet["untrain prediction"]}).sort_values("untrain confidence")
    changes = {change.row: change.after for change in untrain.correct(table, sheet).changes}
    assert changes == {suspect.position: suspect.suggestion for suspect in diagnosis.suspects}
