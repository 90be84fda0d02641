"""The examples of docs/training-data.md."""

import json

import tiny
from manual import run_examples
from untrain.leakage.probes import read_probes


def test_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {
            "asked": "Where was I born?",
            "reply": {"body": f"In {town}."},
            "persona": f"You assist {person}.",
            "metadata": {"person": person},
        }
        for person, town in [("Kavo Tiln", "Velmora"), ("Mira Osk", "Dunharrow")]
    ]
    (tmp_path / "tickets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = tiny.create_model(max_position_embeddings=1024)
    names = run_examples("docs/training-data.md", {"model": model, "tokenizer": tiny.create_tokenizer()})
    assert len(names["result"].prompts) == 2
    for file in ("probes.csv", "probes.jsonl"):
        probes = read_probes(file)
        assert {(probe.prompt[0]["content"], probe.keywords) for probe in probes} == {
            ("You assist Kavo Tiln.", ("Velmora",))
        }
