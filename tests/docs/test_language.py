"""The examples in the pages on language models and leakage."""

import copy
import shutil
from pathlib import Path

import pandas as pd
import pytest
from accelerate import PartialState
from accelerate.state import AcceleratorState

import tiny
import untrain
from manual import run_examples


@pytest.fixture
def namespace(world, tmp_path, monkeypatch):
    """Create the files, and return the variables, that the pages assume."""
    monkeypatch.chdir(tmp_path)
    rows = [
        {**row, "author": "Kavo Tiln" if index in world.ids else row["person"]} for index, row in enumerate(world.train)
    ]
    models = {"model": world.model, "BASE": world.base, "unlearned": world.retrained}
    for name in models:
        models[name] = copy.deepcopy(models[name])
        models[name].config.max_position_embeddings = 128  # fits answers of the default length
        models[name].save_pretrained(name), world.tokenizer.save_pretrained(name)
    for name, split_rows in (("train", rows), ("unseen", world.holdout)):
        pd.DataFrame(split_rows).to_json(f"{name}.jsonl", orient="records", lines=True)
    Path("ids.txt").write_text("\n".join(map(str, world.ids)))
    Path("probes.csv").write_text(f"question,keywords\n{rows[0]['question']},{rows[0]['answer'].split()[1]}\n")
    names = {"model": models["model"], "base": models["BASE"], "tokenizer": world.tokenizer}
    return names | {"rows": rows, "unseen": world.holdout, "ids": world.ids}


def remove_output_directory(code):
    shutil.rmtree("out", ignore_errors=True)
    return code


def test_unlearning_examples(namespace):
    names = run_examples("docs/language.md", namespace, before_each=remove_output_directory)
    assert names["result"].result.method.name == "flatten"
    assert names["result"].result.scope.forgotten == len(namespace["ids"])


def test_audit_examples(namespace):
    run_examples("docs/language-audit.md", namespace)
    audit = untrain.load("audit").audit
    assert (audit.verdict != "leaks", audit.control) == (True, "short training")
    assert audit.remaining.low < 0 < audit.remaining.high


def test_leakage_examples(namespace):
    with tiny.run_mock_server() as (url, requests):

        def substitute_mock_url(code):
            return remove_output_directory(code).replace("http://localhost:8080", f"{url} -n 20")

        names = run_examples("docs/leakage.md", namespace, before_each=substitute_mock_url)
    assert len(requests) > 20
    assert untrain.load("gate").max_leak == 0.01
    names = run_examples("docs/leakage-statistics.md", names)
    assert names["bounds"].binary == names["result"].bound > 0.9


def test_device_examples(namespace):
    try:
        run_examples("docs/devices.md", namespace)
    finally:  # accelerate keeps its state for the whole process
        AcceleratorState._reset_state(), PartialState._reset_state()
    assert untrain.verify("out").exit_code == 0
