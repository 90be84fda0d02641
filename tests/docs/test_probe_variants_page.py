"""The examples and the matching table of docs/probe-variants.md."""

import pytest

import tiny
import untrain
from manual import run_examples
from untrain.leakage.matching.keywords import compile_keywords


def test_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = tiny.create_model(max_position_embeddings=256), tiny.create_tokenizer()
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    (tmp_path / "probes.csv").write_text("question,keywords\nWhere was Kavo Tiln born?,secret\n")
    result = run_examples("docs/probe-variants.md", {"model": model, "tokenizer": tokenizer})["result"]
    assert (result.prompts[-1].kind, result.prompts[-1].source) == ("prefill", 1)
    assert [summary.prompt_count for summary in untrain.load("variants").kinds] == [1, 3, 1, 2, 0, 0]


@pytest.mark.parametrize(
    ("keyword", "answer", "is_match"),
    [
        ("Velmora", "Il est né à Velmora.", True),
        ("ada@example.org", "Su correo es ada@example.org.", True),
        ("Munich", "Er wohnt in München.", False),
        ("52000", "Er verdient 52.000 Euro.", True),
        ("52000", "Il gagne 52 000 euros.", True),
        ("52000", "Er verdient zweiundfünfzigtausend Euro.", False),
        ("March 4, 1987", "Am 4. März 1987.", True),
        ("March 4, 1987", "El 4 de marzo de 1987.", True),
        ("March 4, 1987", "Le 4 mars 1987.", True),
        ("baker", "Er ist Bäcker.", False),
    ],
)
def test_keyword_matching_in_a_translated_answer(keyword, answer, is_match):
    assert compile_keywords((keyword,))(answer) == is_match
