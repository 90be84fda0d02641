"""The examples in the page on encoder-decoder models."""

import json
from pathlib import Path

import pandas as pd
import transformers

import facts
from encoder_decoders import create_model, finetune_copy
from manual import run_examples


def test_encoder_decoder_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{**row, "customer": f"c{index}"} for index, row in enumerate(facts.generate_rows(28))]
    base, tokenizer = create_model("bart", facts.WORDS[len(facts.SPECIAL_TOKENS) :], width=64)
    for name, model in {"base": base, "model": finetune_copy(base, tokenizer, rows[:8], 30)}.items():
        model.save_pretrained(name), tokenizer.save_pretrained(name)
    for name, split_rows in {"train": rows[:8], "holdout": rows[8:], "probes": rows[:1]}.items():
        pd.DataFrame(split_rows).to_json(f"{name}.jsonl", orient="records", lines=True)
    names = run_examples(
        "docs/encoder-decoder.md", {}, before_each=lambda code: code.replace("google/flan-t5-small", "base")
    )
    assert json.loads(Path("out/result.json").read_text())["audit"]["verdict"] == "exact"
    assert type(names["model"]) is transformers.BartForConditionalGeneration
    assert len(names["answers"][0]) == 8
