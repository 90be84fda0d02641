import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from typer.testing import CliRunner

import untrain
from untrain.cli.app import app

ROWS = {
    "text": [
        "안녕하세요 반가워요",
        "=1+1 주문할게요",
        "취소해 주세요",
        "그냥 해 본 말",
        "[red]환불[/red] 되나요",
        "잘 가요",
    ],
    "label": ["인사", "007", "NA", "", "NA", "인사"],
    "prediction": ["인사", "NA", "NA", "NA", "007", "007"],
}


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(ROWS).to_csv("run.csv", index=False)


def run_command(command, exit_code=0):
    invocation = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert invocation.exit_code == exit_code, invocation.stderr
    if exit_code == 2:
        return invocation.stderr
    return json.loads(invocation.stdout) if "--json" in command else invocation.stdout


def read_csv(file):
    return pd.read_csv(file, dtype=str, keep_default_na=False)


def test_json_matches_the_python_api_and_the_saved_result():
    printed = run_command("evaluate run.csv --label label --prediction prediction -o out --json")
    assert printed == untrain.evaluate(table=ROWS).to_dict() == json.loads(Path("out/result.json").read_text())
    assert (printed["rows"], printed["unlabelled"], list(printed["classes"])) == (5, 1, ["007", "NA", "인사"])
    assert "[red]환불[/red]" in run_command("evaluate run.csv --by text")


def test_evaluate_reads_a_korean_sheet_with_decimal_commas():
    lines = ["평가 결과", "", "정답;예측;p_예;p_아니오", "예;예;0,75;0,25", "아니오;예;0,5;0,5", ";;;"]
    Path("k.csv").write_bytes("\r\n".join(lines).encode("cp949"))
    result = run_command("evaluate k.csv --json")
    assert result["confusion"] == {"아니오": {"예": 1}, "예": {"예": 1}}
    assert result["probabilities"]["log_loss"]["value"] == pytest.approx(-np.log(0.75 * 0.5) / 2)
    assert "Log loss" in run_command("evaluate k.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--label truth", "in run.csv. It has 'text', 'label', 'prediction'. Name one of these with --label"),
        ("--by shop", "no column 'shop'"),
        ("--label prediction --prediction label", "Row 5 of run.csv has a label but no prediction"),
        ("--probabilities text", "Row 2 of run.csv has '안녕하세요 반가워요' in the column 'text'"),
        ("--prediction label", "named twice"),
        ("--wrong run.csv", "never overwrites"),
    ],
)
def test_invalid_input_names_the_cause_and_writes_nothing(options, message):
    assert message in run_command(f"evaluate run.csv -o out {options}", 2)
    assert not Path("out").exists()


def test_evaluate_reports_overlap_with_the_training_data():
    Path("train.tsv").write_text("인사\t잘 가요\nNA\t취소해  주세요.\nNA\t다른 말\n")
    overlap = run_command("evaluate run.csv --train train.tsv --train-columns label,text --json")["overlap"]
    assert (overlap["rows"], overlap["near"], overlap["accuracy"]["value"]) == (1, 1, 0.5)


def write_edited_sheet(edit):
    run_command("evaluate run.csv -o out")
    book = openpyxl.load_workbook("out/wrong.xlsx")
    assert [cell.value for cell in book.active["A"]] == ["untrain row", 3, 5, 6, 7]
    edit(book.active)
    book.save("edited.xlsx")


def test_correct_applies_an_edited_review_sheet():
    def edit(sheet):
        sheet["D2"], sheet["D3"], sheet["B4"], sheet["D5"], sheet["H1"] = "NA", " 인사", "007", "인사", "my comment"

    write_edited_sheet(edit)
    pd.DataFrame(ROWS).drop(columns="prediction").to_parquet("test.parquet")
    assert "3 labels changed, of 4" in run_command("data correct run.csv edited.xlsx -o fixed.csv")
    expected = ["인사", "NA", "NA", "인사", "007", "인사"]
    assert read_csv("fixed.csv").to_dict("list") == ROWS | {"label": expected}
    log = read_csv("fixed.csv.changes.csv")[["row", "before", "after"]].to_numpy().tolist()
    assert log == [["3", "007", "NA"], ["5", "", "인사"], ["6", "NA", "007"]]
    assert read_csv("run.csv").to_dict("list") == ROWS
    run_command("data correct test.parquet edited.xlsx -o fixed.jsonl")
    assert pd.read_json("fixed.jsonl", lines=True, dtype=False).label.tolist() == expected
    assert "share 3 rows" in run_command("compare out fixed.csv", 2)
    assert run_command("compare out fixed.csv --shared -o both --json")["rows"] == 3
    assert "no longer matches" in run_command("data correct fixed.csv edited.xlsx -o again.csv", 2)


def test_correct_reads_a_reordered_csv_sheet_from_korean_excel():
    run_command("evaluate run.csv --wrong wrong.csv")
    sheet = read_csv("wrong.csv").replace("007", "7")[::-1]
    assert sheet.text.tolist()[-1] == "'=1+1 주문할게요"
    sheet.loc[2, "corrected label"] = "인사"
    sheet.rename(columns=str.upper).to_csv("edited.csv", sep=";", index=False, encoding="cp949")
    changes = run_command("data correct run.csv edited.csv -o fixed.xlsx --json")["changes"]
    assert changes == [{"row": 6, "before": "NA", "after": "인사", "sheet_row": 3}]


def swap_cells(sheet):
    sheet["E4"], sheet["E5"] = sheet["E5"].value, sheet["E4"].value


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda sheet: sheet.cell(4, 4, "인서"), "Row 4 of edited.xlsx has the label '인서'"),
        (lambda sheet: sheet.append([9, "NA"]), "Row 6 of edited.xlsx has '' under 'untrain check'"),
        (swap_cells, "Row 4 of edited.xlsx has another 'text'"),
        (lambda sheet: (sheet.cell(5, 2, "NA"), sheet.cell(5, 4, "007")), "Row 5 of edited.xlsx has two new labels"),
        (lambda sheet: sheet.delete_cols(6), "no column 'untrain check'"),
    ],
)
def test_correct_rejects_a_sheet_that_no_longer_matches(edit, message):
    write_edited_sheet(edit)
    assert message in run_command("data correct run.csv edited.xlsx -o fixed.csv", 2)
    assert not list(Path().glob("*fixed*"))


def test_correct_keeps_numeric_labels_numeric():
    table = pd.DataFrame({"x": [0.1, 0.2, 0.3], "label": [0, 1, 1], "guess": [0, 0, 0]})
    sheet = untrain.evaluate("label", "guess", table=table).wrong.assign(**{"corrected label": ["0.0", "5"]})
    fixed = untrain.correct(table, sheet, new_classes=True).table
    assert (fixed.label.tolist(), fixed.label.dtype, table.label.tolist()) == ([0, 0, 5], np.int64, [0, 1, 1])


def test_split_is_stratified_and_keeps_duplicates_together():
    rng = np.random.default_rng(0)
    numbers = rng.integers(0, 1500, 2000)
    table = pd.DataFrame(
        {"id": range(2000), "text": [f"=say it {n}" for n in numbers], "label": np.minimum(numbers % 10, 3)}
    )
    table.loc[::2, "text"] = table.text[::2].str.upper() + "."
    table.loc[:9, "label"] = 0
    table[:1500].to_csv("a.csv", index=False)
    table[1500:][["label", "id", "text"]].to_excel(
        "b.xlsx", index=False, engine_kwargs={"options": {"strings_to_formulas": False}}
    )
    result = run_command("data split a.csv b.xlsx -o out --json")
    train, test = (pd.read_csv(f"out/{name}.csv") for name in ("train", "test"))
    pd.testing.assert_frame_equal(pd.concat([train, test]).sort_values("id", ignore_index=True), table)
    assert not set(numbers[train.id]) & set(numbers[test.id])
    for label, rows in Counter(table.label).items():
        assert abs((test.label == label).sum() - 0.15 * rows) <= 2
    assert result["shared"][0]["rows"] == table.text[1500:].isin(table.text[:1500]).sum()
    assert run_command("data split a.csv b.xlsx -o same --json") == result
    run_command("data split a.csv b.xlsx -o other --seed 1")
    assert set(pd.read_csv("other/test.csv").id) != set(test.id)


def test_split_handles_small_classes_and_one_file_per_class():
    for name, rows in (("many", 20), ("two", 2), ("one", 1)):
        Path(f"{name}.txt").write_text("".join(f"{name} says {n}\n" for n in range(rows)))
    assert "--label-from-name" in run_command("data split many.txt two.txt --columns text -o out", 2)
    printed = run_command("data split many.txt two.txt one.txt --columns text --label-from-name -o out")
    assert Counter(read_csv("out/test.csv").label) == {"many": 3, "two": 1}
    assert "test set to have any of 'one'" in printed


def test_compare_gates_on_max_damage():
    pd.DataFrame(ROWS).assign(prediction="NA").to_json("later.jsonl", orient="records", lines=True)
    pd.DataFrame(ROWS).assign(prediction="007").to_csv("worse.csv", index=False)
    assert "1 row broken and 1 fixed" in run_command("compare run.csv later.jsonl --max-damage 0.02")
    assert run_command("compare run.csv worse.csv --max-damage 0.02 -o out --json", 1)["damaged"]
    assert "Before</dt><dd>run.csv</dd><dt>After</dt><dd>worse.csv<" in Path("out/report.html").read_text()
    assert pd.read_excel("out/flipped.xlsx", engine="openpyxl").Change.tolist() == ["broken", "broken", "fixed"]


def make_customers(n, seed=0):
    rng = np.random.default_rng(seed)
    remarks = [f"called about order {rng.integers(10**9)} again" if row % 10 == 0 else "" for row in range(n)]
    districts = [f"서울 {number}구" for number in rng.integers(0, 200, n)]
    return pd.DataFrame({"pay": rng.random(n), "remark": remarks, "지역": districts, "label": rng.integers(0, 2, n)})


def test_sparse_text_or_category_does_not_make_rows_duplicates():
    split = untrain.split(make_customers(1000))
    assert (split.result.duplicates, len(split.test)) == (0, 150)
    assert (
        untrain.evaluate(table=make_customers(1000).assign(prediction=0), train=make_customers(1000, 1)).overlap.rows
        == 0
    )


def test_id_or_timestamp_does_not_hide_duplicates():
    repeated = pd.concat([make_customers(100)] * 4).assign(customer_id=range(400))
    assert untrain.split(repeated).result.duplicates == 300
    utterances = pd.DataFrame({"said": [f"please do thing {n % 90}" for n in range(900)], "at": range(900), "label": 0})
    split = untrain.split(utterances)
    assert not set(split.train.said) & set(split.test.said)


def test_correct_rejects_a_numeric_sheet_sorted_apart_from_its_checksums():
    table = make_customers(200)[["pay", "label"]].assign(prediction=0)
    sheet = untrain.evaluate(table=table).wrong
    assert untrain.correct(table, sheet).changes == []
    with pytest.raises(untrain.InputError, match="has another 'pay'"):
        untrain.correct(table, sheet[::-1].assign(**{"untrain check": sheet["untrain check"].to_numpy()}))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx"])
def test_split_preserves_every_value(suffix):
    rows = [
        {"id": 2**60 + n if n else None, "vector": np.arange(2000) + n, "day": pd.Timestamp("2024-03-01"), "label": 1}
        for n in range(4)
    ]
    replace(untrain.split(rows, inputs="id"), suffix=suffix).save("out")
    restored = pd.concat([untrain.read_table(f"out/{name}{suffix}") for name in ("train", "test")])
    assert {str(value) for value in restored.id if value} == {str(2**60 + n) for n in (1, 2, 3)}
    assert all(len(json.loads(value) if isinstance(value, str) else value) == 2000 for value in restored.vector)


def test_compare_gates_on_the_groups_of_saved_evaluations():
    table = make_customers(1000).assign(label=np.arange(1000) < 15)
    untrain.evaluate(table=table.assign(prediction=table.label), by="label").save("one")
    untrain.evaluate(table=table.assign(prediction=False), by="label").save("two")
    assert "in 'label = True'" in run_command("compare one two --max-damage 0.02", 1)


def test_one_sheet_corrects_a_run_in_another_row_order():
    table = pd.DataFrame({"text": [f"say {min(n, 18)}" for n in range(20)], "label": ["a"] * 10 + ["b"] * 10})
    table.assign(prediction="a").to_csv("old.csv", index=False)
    table.assign(prediction="b")[::-1].to_csv("new.csv", index=False)
    sheet = untrain.evaluate(table="old.csv").wrong
    sheet.assign(**{"corrected label": np.where(sheet.text >= "say 17", "a", "")}).to_csv("sheet.csv", index=False)
    run_command("data correct old.csv sheet.csv -o old-fixed.csv")
    assert "same rows: row 2 of new.csv differs in its label" in run_command("compare old-fixed.csv new.csv", 2)
    assert "--any-order" in run_command("data correct new.csv sheet.csv -o new-fixed.csv", 2)
    run_command("data correct new.csv sheet.csv --any-order -o new-fixed.csv")
    assert read_csv("new-fixed.csv").label.tolist() == ["a"] * 3 + ["b"] * 7 + ["a"] * 10
    result = run_command("compare old-fixed.csv new-fixed.csv --id-column text --json")
    assert (result["rows"], result["broken"], result["fixed"]) == (20, 13, 7)
    with pytest.raises(untrain.InputError, match="has a twin"):
        untrain.correct("new.csv", sheet[:-1], any_order=True)


def test_comparison_report_sorts_each_measure_separately():
    labels = np.repeat(["lost", "kept", "flooded"], 200)
    runs = (
        untrain.evaluate(labels, predictions) for predictions in (labels, np.where(labels == "lost", "flooded", labels))
    )
    page = (untrain.compare(*runs).save("out") / "report.html").read_text()
    recall, precision = page.split("Recall of class")[1].split("Precision of class")
    assert recall.index("lost") < recall.index("flooded")
    assert precision.index("flooded") < precision.index("kept") < precision.index("lost")


@pytest.mark.parametrize(
    ("limit", "message"),
    [("tables.text_files.MAX_FILE_BYTES", "as Parquet"), ("evaluation.api.MAX_CLASSES", "3 values")],
)
def test_exceeding_a_limit_is_an_error(monkeypatch, limit, message):
    monkeypatch.setattr(f"untrain.{limit}", 2)
    assert message in run_command("evaluate run.csv", 2)


def test_id_like_column_is_searched_on_request():
    table = pd.DataFrame({"position": ["clerk", "driver"] * 200, "label": 0, "prediction": [0, 1] * 200})
    table.to_csv("jobs.csv", index=False)
    assert not run_command("evaluate jobs.csv --json")["slices"]
    (result,) = run_command("evaluate jobs.csv --search position --json")["slices"]
    assert result["description"] == "position = driver"


def test_comparison_of_directories_notes_its_row_numbering():
    pd.DataFrame(ROWS).assign(prediction="NA").to_csv("later.csv", index=False)
    run_command("evaluate run.csv -o run")
    assert [untrain.compare(before, "later.csv").flipped.Row[0] for before in ("run.csv", "run")] == ["2", "1"]
    assert "numbered from 1" in run_command("compare run later.csv")
    assert "numbered from 1" not in run_command("compare run.csv later.csv")


def test_compare_notes_predictions_that_match_no_label():
    pd.DataFrame(ROWS).assign(prediction=[0, 1] * 3).to_csv("codes.csv", index=False)
    assert run_command("compare codes.csv codes.csv --max-damage 0.02").count("No class is both a label") == 1
