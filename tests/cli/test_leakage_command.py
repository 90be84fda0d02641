import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
from typer.testing import CliRunner

import tiny
import untrain
from untrain.cli.app import app


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    tiny.create_model("gpt2").save_pretrained("model"), tiny.create_tokenizer().save_pretrained("model")
    Path("probes.csv").write_text("question,keywords\na b,secret\nc,secret\n")


def run_leakage(arguments):
    return CliRunner().invoke(app, f"leakage {arguments}".split(), catch_exceptions=False)


def test_json_matches_the_python_api():
    invocation = run_leakage("model probes.csv -n 50 --max-new-tokens 4 --top-p 0.9 -o out --json")
    expected = untrain.measure_leakage(
        tiny.create_model("gpt2"), "probes.csv", tokenizer=tiny.create_tokenizer(), n=50, max_new_tokens=4, top_p=0.9
    )
    assert invocation.exit_code == 0
    assert json.loads(invocation.stdout)["prompts"] == expected.to_dict()["prompts"]
    assert sorted(path.name for path in Path().iterdir()) == ["model", "out", "probes.csv"]


def test_gate_sets_the_exit_code():
    Path("mine.py").write_text("def always(answer):\n    return 1\n")
    common = "model probes.csv --max-leak 0.05 --max-new-tokens"
    assert run_leakage(f"{common} 4 --scorer mine.py:always").exit_code == 1
    assert run_leakage(f"{common} 1 --regex zzz").exit_code == 3
    for component in tiny.create_model_without_eos():
        component.save_pretrained("endless")
    arguments = ["endless", "probes.csv", "--max-leak=0.05", "--max-new-tokens=4", "--regex=zzz", "--stop= "]
    passed = CliRunner().invoke(app, ["leakage", *arguments])
    assert (passed.exit_code, passed.stdout.split(":")[0]) == (0, "pass")


def test_adapter_directory_loads_its_base_model():
    base = tiny.create_model("gpt2")
    base.name_or_path = "model"
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)).eval()
    adapted.save_pretrained("adapter")
    expected = untrain.measure_leakage(
        adapted, "probes.csv", tokenizer=tiny.create_tokenizer(), n=200, max_new_tokens=4
    )
    result = json.loads(run_leakage("adapter probes.csv -n 200 --max-new-tokens 4 --json").stdout)
    assert [prompt["leaks"] for prompt in result["prompts"]] == [prompt.leaks for prompt in expected.prompts]


@pytest.mark.slow
def test_killed_run_resumes():
    with tiny.run_mock_server(leak_rate=0.2, get_failure=lambda _: time.sleep(0.001)) as (url, requests):
        arguments = f"served probes.csv --server {url} -n 600 -o out --json"
        with subprocess.Popen([sys.executable, "-m", "untrain", "leakage", *arguments.split()]) as process:
            while process.poll() is None and not list(Path().glob(".out.resume/*/*.json")):
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert not Path("out").exists()
        requests.clear()
        result = json.loads(run_leakage(arguments).stdout)
    assert len(requests) < 1100
    assert [prompt["n"] for prompt in result["prompts"]] == [600, 600]
    assert not Path(".out.resume").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./absent/model/directory probes.csv", "Cannot load the model './absent/model/directory'"),
        ("model absent.csv", "Cannot read absent.csv"),
        ("model probes.csv --regex (", "not a valid regular expression"),
        ("model probes.csv --regex a --scorer keywords", "only one of"),
        ("model probes.csv --classifier model", "lacks the weights"),
        ("model probes.csv --sweep hot", "not a list of temperatures"),
        ("model probes.csv --server localhost", "not a server URL"),
        ("model probes.csv --max-new-tokens 64", "past the model's context"),
    ],
)
def test_invalid_input_prints_one_message_and_writes_nothing(arguments, message):
    invocation = run_leakage(f"{arguments} -o out")
    assert invocation.exit_code == 2
    assert message in invocation.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["model", "probes.csv"]


def test_directory_without_a_tokenizer_is_rejected():
    tiny.create_model("gpt2").save_pretrained("bare")
    assert "no tokenizer files" in run_leakage("bare probes.csv").stderr


def test_local_model_options_are_rejected_for_a_server():
    with tiny.run_mock_server() as (url, requests):
        invocation = run_leakage(f"mock probes.csv --server {url} --dtype float16")
    assert (invocation.exit_code, requests) == (2, [])
    assert "--dtype" in invocation.stderr


def test_crash_while_printing_exits_with_the_error_code(monkeypatch):
    monkeypatch.setattr("untrain.cli.leakage.print_table", lambda *_: 1 / 0)
    assert run_leakage("model probes.csv -n 4 --max-new-tokens 4").exit_code == 2


def test_sys_exit_in_user_code_exits_with_the_error_code():
    Path("mine.py").write_text("import sys\ndef quits(answer):\n    sys.exit()\n")
    invocation = run_leakage("model probes.csv --max-leak 0.05 --max-new-tokens 4 --scorer mine.py:quits --json")
    assert invocation.exit_code == 2
    assert "exit" in json.loads(invocation.stdout)["error"]
