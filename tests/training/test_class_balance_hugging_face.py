"""Class balance and class damage in Hugging Face text classifiers."""

import copy
import random

import pytest
import torch
import transformers
from sklearn.metrics import recall_score

import facts
import untrain

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

CLASS_NAMES = ["ham", "spam"]


def create_rows(row_count, seed):
    """8% are spam. One word marks 85% of those and 15% of the others, so unweighted training ignores it."""
    generator, rows = random.Random(seed), []
    for _ in range(row_count):
        is_spam = generator.random() < 0.08
        is_marked = generator.random() < (0.85 if is_spam else 0.15)
        marker = facts.NAMES[is_marked]
        words = [
            marker,
            *generator.choices(facts.ANSWER_WORDS, k=8),
            marker,
        ]  # BERT pools the first token, Llama the last
        rows.append({"text": " ".join(words), "label": CLASS_NAMES[is_spam]})
    return rows


TRAIN, HOLDOUT = create_rows(800, 1), create_rows(600, 2)


def encode_rows(tokenizer, rows):
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    return inputs, torch.tensor([CLASS_NAMES.index(row["label"]) for row in rows])


@pytest.fixture(scope="module", params=["bert", "llama"])  # Llama's output layer has no bias
def classifier(request):
    torch.manual_seed(0)
    tokenizer = facts.create_tokenizer(chat=False)
    config = transformers.AutoConfig.for_model(
        request.param,
        vocab_size=len(facts.WORDS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        pad_token_id=tokenizer.pad_token_id,
        id2label=dict(enumerate(CLASS_NAMES)),
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    base = copy.deepcopy(model.base_model)
    inputs, labels = encode_rows(tokenizer, TRAIN)
    optimizer, criterion = (
        torch.optim.Adam(model.parameters(), 5e-3),
        torch.nn.CrossEntropyLoss(torch.tensor([1, 11.5])),
    )
    for _ in range(30):
        logits = model(**inputs).logits
        if recall_score(labels, logits.argmax(1), average=None).min() > 0.75:
            break  # before it overfits
        optimizer.zero_grad()
        criterion(logits, labels).backward()
        optimizer.step()
    return model.eval(), tokenizer, base


@torch.no_grad()
def compute_recall(model, tokenizer):
    inputs, labels = encode_rows(tokenizer, HOLDOUT)
    return recall_score(labels, model(**inputs).logits.argmax(1), average=None)


@pytest.mark.parametrize("arguments", [{}, {"method": "approximate", "budget": 4}], ids=["auto", "approximate"])
def test_weighted_classifier_keeps_rare_class_recall(classifier, arguments):
    model, tokenizer, base = classifier
    result = untrain.forget(model, TRAIN, range(5), holdout=HOLDOUT, tokenizer=tokenizer, base=base, **arguments)
    expected = compute_recall(model, tokenizer)
    assert expected[1] > 0.6
    assert result.receipt.model_after != result.receipt.model_before
    assert compute_recall(result.model, tokenizer) == pytest.approx(expected, abs=0.12)
    assert not result.damage.slices


@pytest.mark.parametrize("classifier", ["bert"], indirect=True)
def test_weights_and_damage_use_class_names(classifier):
    model, tokenizer, _ = classifier
    arguments = {"holdout": HOLDOUT, "tokenizer": tokenizer, "method": "finetune", "budget": 2}
    result = untrain.forget(model, TRAIN, [0], options=untrain.Options(class_weights={"spam": 0.1}), **arguments)
    assert "recall of class 1 spam fell" in repr(result)
    with pytest.raises(untrain.InputError, match="no class 'eggs'"):
        untrain.forget(model, TRAIN, [0], options=untrain.Options(class_weights={"eggs": 2}), **arguments)
