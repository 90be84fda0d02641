import json

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score, r2_score
from tokenizers import Tokenizer, models, pre_tokenizers

import untrain

WORDS = ["[PAD]", *(f"w{index}" for index in range(30))]
LABEL_WORDS = {"billing": "w0", "refund": "w1", "fraud": "w2"}


def create_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")


def create_texts(count):
    generator = np.random.default_rng(0)
    return [" ".join(generator.choice(WORDS[1:], generator.integers(8, 12))) for _ in range(count)]


def encode_labels(texts):
    return torch.tensor([[word in text.split() for word in LABEL_WORDS.values()] for text in texts]).float()


@pytest.mark.parametrize("problem_type", ["regression", "multi_label_classification"])
def test_directory_is_retrained_saved_and_reproduced(problem_type, tmp_path):
    torch.manual_seed(0)
    is_regression, texts, tokenizer = problem_type == "regression", create_texts(300), create_tokenizer()
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        problem_type=problem_type,
        id2label=dict(enumerate(["score"] if is_regression else LABEL_WORDS)),
    )
    model, inputs = (
        transformers.BertForSequenceClassification(config),
        tokenizer(texts, padding=True, return_tensors="pt"),
    )
    model.save_pretrained(tmp_path / "base")
    targets = encode_labels(texts).sum(1) + 0.5 if is_regression else encode_labels(texts)
    optimizer = torch.optim.Adam(model.eval().parameters(), 0.003)
    for _ in range(60):
        optimizer.zero_grad()
        model(**{name: values[:240] for name, values in inputs.items()}, labels=targets[:240]).loss.backward()
        optimizer.step()
    names = [[name for name, word in LABEL_WORDS.items() if word in text.split()] for text in texts]
    labels = targets.tolist() if is_regression else names
    rows = [json.dumps({"text": text, "label": label}) for text, label in zip(texts, labels, strict=True)]
    train, holdout = tmp_path / "train.jsonl", tmp_path / "holdout.jsonl"
    train.write_text("\n".join(rows[:240]))
    holdout.write_text("\n".join(rows[240:]))
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")

    result = untrain.forget(
        tmp_path / "model", train, [5], holdout=holdout, base=tmp_path / "base", tokenizer=tokenizer
    )
    result.save(tmp_path / "out")
    outputs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")(**inputs).logits[240:]
    outputs = outputs.detach().numpy()
    expected = (
        r2_score(targets[240:], outputs) if is_regression else f1_score(targets[240:], outputs > 0, average="micro")
    )
    assert result.audit.verdict == "exact"
    assert result.damage.metrics[0].value.after.value == pytest.approx(expected, abs=1e-4)
    assert expected > max(0.4, result.damage.metrics[0].value.before.value - 0.1)
    assert untrain.verify(tmp_path / "out", reproduce=True).reproduction.status == "reproduced"
