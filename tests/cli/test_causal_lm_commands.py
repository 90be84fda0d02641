import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import peft
import pytest
import transformers
from typer.testing import CliRunner

import facts
import untrain
from support import have_equal_weights
from untrain.cli.app import app
from untrain.utils.io import compute_file_digest

COMMON_FLAGS = "--train train.jsonl --samples 2"


@pytest.fixture(autouse=True)
def create_project(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in (("model", world.model), ("base", world.base)):
        model.save_pretrained(name), world.tokenizer.save_pretrained(name)
    for name, rows in (("train", world.train), ("holdout", world.holdout)):
        pd.DataFrame(rows).to_json(f"{name}.jsonl", orient="records", lines=True)
    Path("ids.txt").write_text("\n".join(map(str, world.ids)))


def run_command(arguments, *extra_arguments):
    return CliRunner().invoke(app, [*arguments.split(), *extra_arguments], catch_exceptions=False)


def load_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


@pytest.mark.usefixtures("allow_lucky_guesses")
@pytest.mark.parametrize(
    ("method", "outputs"), [("auto", ["exact:"]), ("approximate", ["no-leak-found:", "after, questions"])]
)
def test_forget_matches_the_python_api_and_chains_a_later_request(world, method, outputs):
    flags = f"{COMMON_FLAGS} --method {method}"
    invocation = run_command(
        f"forget model {flags} --ids ids.txt --holdout holdout.jsonl --base base --device cpu -o out"
    )
    assert invocation.exit_code == 0
    assert all(output in invocation.stdout for output in outputs)
    expected = untrain.forget(**world.build_arguments(method=method, options=untrain.Options(samples=2)))
    assert have_equal_weights(load_model("out"), expected.model)
    assert "The audit" not in run_command("leakage out holdout.jsonl -n 2 --max-new-tokens 4").stdout

    later = run_command(f"forget out {flags} -o later --json --where", f"person={world.train[30]['person']}")
    scope = json.loads(later.stdout)["scope"]
    assert (scope["forgotten"], scope["forgotten_earlier"]) == (1, len(world.ids))


def test_audit_fails_an_unchanged_model(world):
    pd.DataFrame(world.train).to_csv("train.csv", sep=";", index=False, encoding="utf-8-sig")
    invocation = run_command(
        "audit model --train train.csv --ids ids.txt --holdout holdout.jsonl --before model --samples 2 --json"
    )
    assert (invocation.exit_code, json.loads(invocation.stdout)["audit"]["verdict"]) == (1, "leaks")


def test_leakage_notes_a_failed_audit(world):
    unchanged = f"forget model {COMMON_FLAGS} --ids ids.txt --holdout holdout.jsonl --method gd --rate 1e-9 -o out"
    assert run_command(unchanged).exit_code == 1
    notes = json.loads(run_command("leakage out holdout.jsonl -n 2 --max-new-tokens 4 --dtype bfloat16 --json").stdout)[
        "notes"
    ]
    assert "ended in `leaks`" in notes[0]


def test_flags_reach_the_method():
    settings = "--method npo --rate 0.002 --entropy --lora 2 --keep-adapter --batch-size 4"
    method = json.loads(run_command(f"forget model {COMMON_FLAGS} --ids ids.txt {settings} -o out --json").stdout)[
        "method"
    ]
    assert (method["settings"]["entropy"], method["details"]["rate"]) == ({"forget": 1, "retain": -0.25}, 0.002)
    assert method["details"]["steps"] == 15
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2


def test_adapter_directory_is_saved_merged(world):
    adapted = peft.get_peft_model(
        load_model(Path("base").resolve()), peft.LoraConfig(r=32, target_modules="all-linear")
    )
    facts.finetune_copy(adapted, world.train[:16], 120).save_pretrained("adapter")
    pd.DataFrame(world.train[:16]).to_json("train.jsonl", orient="records", lines=True)
    Path("ids.txt").write_text("0")
    invocation = run_command(f"forget adapter {COMMON_FLAGS} --ids ids.txt --max-damage 0.5 -o out")
    assert invocation.exit_code == 0, invocation.stdout
    assert not list(Path("out").glob("adapter*"))
    assert (
        facts.compute_answer_nll(load_model("out"), world.train[:1])
        > facts.compute_answer_nll(load_model("adapter"), world.train[:1]) + 0.5
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere/at/all --where person=nobody", "No training record has 'nobody'"),
        ("nowhere/at/all --ids ids.txt", "Cannot load the model"),
        ("model --ids ids.txt --entropy", "auto has no use for '--entropy'"),
        ("model --ids ids.txt --label y", "'--label' would be ignored for a language model"),
        ("nowhere --ids ids.txt --shadows 4 --workers 2", "'--shadows', '--workers' would be ignored"),
        ("model --ids ids.txt --device warp", "no device 'warp'"),
        ("mine.py:request --ids ids.txt --device cpu", "--device would be ignored"),
        ("huge --ids ids.txt", "GiB is free"),
    ],
)
def test_invalid_input_is_rejected_before_training(arguments, message):
    transformers.LlamaConfig(num_hidden_layers=2, hidden_size=2**18, intermediate_size=2**20).save_pretrained("huge")
    Path("mine.py").write_text(
        "import facts\ndef request(): return {'model': facts.create_model(), 'tokenizer': facts.create_tokenizer()}"
    )
    invocation = run_command(f"forget {arguments} {COMMON_FLAGS} -o out")
    assert (invocation.exit_code, message in invocation.stderr, Path("out").exists()) == (2, True, False)


@pytest.mark.slow
def test_killed_run_leaves_the_inputs_unchanged():
    before = {path: compute_file_digest(path) for path in Path().rglob("*") if path.is_file()}
    command = f"forget model {COMMON_FLAGS} --ids ids.txt --method gd --budget 100000 --rate 1e-7 -o out"
    with subprocess.Popen(
        [sys.executable, "-m", "untrain", *command.split()], stderr=subprocess.PIPE, text=True
    ) as child:
        assert any("There is no holdout" in line for line in child.stderr)
        time.sleep(0.5)
        child.send_signal(signal.SIGKILL)
    assert {path: compute_file_digest(path) for path in Path().rglob("*") if path.is_file()} == before
