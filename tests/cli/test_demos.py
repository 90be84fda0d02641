"""By default each demo removes one person exactly, and prints a reproduce command that works as printed."""

import re
import shlex
from pathlib import Path

import pytest
import transformers
from typer.testing import CliRunner

import facts
import untrain
from untrain.cli import causal_lm_demo, classifier_demo
from untrain.cli.app import app


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(command):
    return CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)


def assert_reproduces(demo_output):
    reproduction = run_command(re.search(r"^Verify: +(.*)", demo_output, re.MULTILINE)[1])
    assert reproduction.exit_code == 0, reproduction.output
    assert "its weights were reproduced" in reproduction.stdout


def test_classifier_demo_is_exact_and_reproducible_without_the_original(monkeypatch):
    monkeypatch.setattr(classifier_demo, "EPOCHS", 10)
    invocation = run_command("untrain demo -o 'my demo'")
    result = untrain.load("my demo")
    assert (invocation.exit_code, result.audit.verdict, result.scope.forgotten) == (0, "exact", 5)
    assert f"The original training took {result.original_training.seconds:.1f} s and 10 passes" in invocation.stdout
    Path("my demo-inputs/original.safetensors").unlink()
    assert_reproduces(invocation.stdout)


def test_demo_never_overwrites_its_input_directory(monkeypatch):
    monkeypatch.setattr(classifier_demo, "EPOCHS", 1)
    Path("untrain-demo-inputs").mkdir()
    Path("untrain-demo-inputs/model.py").write_text("mine")
    refusal = run_command("untrain demo -o untrain-demo")
    assert (refusal.exit_code, "'untrain-demo-inputs' is in use" in refusal.stderr) == (2, True)
    run_command("untrain demo")
    assert Path("untrain-demo-2/receipt.json").exists()
    assert Path("untrain-demo-inputs/model.py").read_text() == "mine"


@pytest.fixture
def _use_tiny_base(monkeypatch):
    tokenizer = transformers.ByT5Tokenizer()
    base = facts.create_model(vocab_size=len(tokenizer), max_position_embeddings=128, num_hidden_layers=1)
    base.save_pretrained("base"), tokenizer.save_pretrained("base")
    for name, value in {"MODEL": "base", "EPOCHS": 2, "TRAIN_PERSON_COUNT": 3}.items():
        monkeypatch.setattr(causal_lm_demo, name, value)


@pytest.mark.usefixtures("_use_tiny_base")
def test_approximate_causal_lm_demo_decides_each_row_of_one_person():
    invocation = run_command("untrain demo llm --method approximate")
    result = untrain.load("untrain-demo")
    assert (result.method.name, invocation.exit_code) == ("approximate", result.exit_code)
    assert [record.position for record in result.audit.records if record.outcome] == list(range(6))
    assert {fact.position for fact in result.audit.facts if fact.text} == set(range(6))
    assert re.search(r"^Records: .*\nFacts: ", invocation.stdout, re.MULTILINE)
    assert "The holdout set has" not in invocation.stderr


@pytest.mark.usefixtures("_use_tiny_base")
def test_causal_lm_demo_is_exact_and_reproducible():
    invocation = run_command("untrain demo llm")
    assert invocation.stdout.startswith("exact")
    assert invocation.stdout.count("Before:") == invocation.stdout.count("Greedy:") > 0
    assert "Sampled:" not in invocation.stdout
    assert_reproduces(invocation.stdout)
