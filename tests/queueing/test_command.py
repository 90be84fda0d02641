"""`untrain queue`: what it remembers, and what it prints."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import untrain
from queues import HOLDOUT, TABLE, assert_trained_on, create_model, drop_customers, get_model, get_outcomes
from untrain.cli.app import app

FIXTURE = Path(__file__).parents[1] / "fixtures" / "queue-1"
FIRST_OPTIONS = "--weights first.safetensors --train train.csv --holdout holdout.csv --id-column customer"
FIRST_ARGUMENTS = f"model.py:load {FIRST_OPTIONS} --max-damage 0.2"


def invoke(command):
    return CliRunner().invoke(app, ["queue", *command.split()], catch_exceptions=False)


def write_requests(*rows):
    Path("requests.csv").write_text("\n".join(["ticket,customer,received", *rows]), encoding="utf-8")


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("train.csv", index=False)
    HOLDOUT.to_csv("holdout.csv", index=False)
    save_file({name: tensor.contiguous() for name, tensor in get_model().state_dict().items()}, "first.safetensors")
    Path("model.py").write_text(
        "import queues\n\ndef load():\n    return {'model': queues.create_model(), 'fit': queues.fit}\n"
    )


def test_later_run_needs_only_the_requests(tmp_path, monkeypatch):
    write_requests("T1,C001,03/04/2026")
    assert "Row 2 of requests.csv has the date '03/04/2026'" in invoke(f"run requests.csv {FIRST_ARGUMENTS}").output
    assert invoke(f"run requests.csv {FIRST_ARGUMENTS} --date-order dmy").exit_code == 0
    Path("first.safetensors").unlink()
    assert invoke(f"run requests.csv {FIRST_ARGUMENTS} --date-order dmy").exit_code == 0
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write_requests("T2,C002,05/06/2026")
    report = json.loads(invoke("run requests.csv --queue ../untrain-queue --json").stdout)
    assert [(item["outcome"], item["received"]) for item in report["requests"]] == [("removed", "2026-06-05")]
    assert_trained_on(report["current_model"], drop_customers(TABLE, "C001", "C002"))


def test_overwritten_weights_are_not_ignored():
    write_requests("T1,C001,2026-03-04")
    invoke(f"run requests.csv {FIRST_ARGUMENTS}")
    torch.manual_seed(0)
    save_file(create_model().state_dict(), "first.safetensors")
    result = invoke(f"run requests.csv {FIRST_ARGUMENTS}")
    assert (result.exit_code, "start a new queue" in result.output) == (2, True)


def test_requests_cannot_be_their_own_evidence():
    write_requests("T1,C999,2026-03-04")
    result = invoke(f"run requests.csv {FIRST_ARGUMENTS} --erased --trained-ids requests.csv")
    assert (result.exit_code, "would confirm every mistyped id" in result.output) == (2, True)


def test_ticket_stays_text_in_the_terminal_and_in_a_sheet():
    write_requests("=1+1,C998,2026-03-04", "[bold]../T[/]\x1b[2J,C999,2026-03-05")
    result = invoke(f"run requests.csv {FIRST_ARGUMENTS}")
    assert (result.exit_code, "[bold]../T[/]" in result.stdout, "\x1b" in result.output) == (4, True, False)
    assert invoke("status -o status.csv").exit_code == 0
    assert Path("status.csv").read_text(encoding="utf-8-sig").splitlines()[1].startswith("'=1+1,not-found,2026-03-04,")
    assert invoke("status -o status.xlsx").exit_code == 0
    assert untrain.read_table("status.xlsx")["ticket"].tolist() == ["=1+1", "[bold]../T[/][2J"]


def test_stored_queue_recognizes_its_subjects(home):
    shutil.copy(FIXTURE.with_name("key"), home / "key")
    shutil.copytree(FIXTURE, "untrain-queue")
    assert get_outcomes(untrain.get_queue_status("untrain-queue")) == {"T1": "not-found", "T2": "similar-id"}
    drop_customers(TABLE, "C003").to_csv("train.csv", index=False)
    write_requests("T3,C003,2026-03-04")
    report = json.loads(invoke(f"run requests.csv {FIRST_ARGUMENTS} --json").stdout)
    assert [(item["outcome"], item["row_count"]) for item in report["requests"]] == [
        ("similar-id", None),
        ("rows-erased", 3),
    ]
