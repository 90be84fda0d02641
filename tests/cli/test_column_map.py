"""--column-map and nested selection, from a first request to the queue that continues it."""

import json
import shlex

import pytest
from typer.testing import CliRunner

import facts
from untrain.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def run_command(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def test_later_commands_use_the_mapping_of_the_first_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup = facts.CausalLMSetup(train=12, forgotten=1, holdout=0, epochs=15)
    for name, model in (("model", setup.model), ("base", setup.base)):
        model.save_pretrained(name)
        setup.tokenizer.save_pretrained(name)
    rows = [{"q": row["question"], "a": row["answer"], "meta": {"user": f"u{i}"}} for i, row in enumerate(setup.train)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "requests.csv").write_text("ticket,subject id,received\nT1,u1,2026-03-02\n")
    options = "--train data#train --method retrain --max-damage 1"
    first = f"forget model {options} --base base --where meta.user=u0 -o first"
    assert "--column-map" in run_command(first).output
    result = run_command(f"{first} --column-map question=q --column-map answer=a")
    assert result.exit_code == 0, result.output
    assert "were reproduced" in run_command("verify first --reproduce").output
    result = run_command(f"queue run requests.csv first {options} --id-column meta.user")
    assert result.exit_code == 0, result.output
    (report,) = (json.loads(path.read_text()) for path in tmp_path.glob("untrain-queue/**/result.json"))
    assert (report["scope"]["forgotten"], report["scope"]["forgotten_earlier"]) == (1, 1)
