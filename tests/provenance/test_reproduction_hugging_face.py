"""`verify(reproduce=True)` on Hugging Face models, and the `base` that a later request takes from a recipe."""

import json
import random
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import facts
import untrain
from untrain.provenance.receipts import ReceiptKey, read_receipt, sign_receipt
from untrain.results.provenance import list_missing_flags
from untrain.utils.io import compute_file_digest, write_json

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

CLASS_NAMES = ["refund", "lost", "other"]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tamper_with_weights(directory, name, **environment):
    """Change one value, and sign the receipt again as the holder of the key could."""
    state, receipt = load_file(directory / "model.safetensors"), read_receipt(directory / "receipt.json")
    state[name].view(-1)[0] += 1e-3
    save_file(state, directory / "model.safetensors", {"format": "pt"})
    files = {name: compute_file_digest(directory / name) for name in receipt.files}
    recipe = receipt.recipe and replace(receipt.recipe, environment=receipt.recipe.environment | environment)
    write_json(directory / "receipt.json", sign_receipt(replace(receipt, files=files, recipe=recipe), ReceiptKey()))


def create_text_rows(count):
    rng = random.Random(0)
    texts = (" ".join([facts.NAMES[index % 3], *rng.sample(facts.ANSWER_WORDS, 6)]) for index in range(count))
    return [{"body": text, "intent": CLASS_NAMES[index % 3], "note": "-"} for index, text in enumerate(texts)]


@pytest.fixture
def text_request(tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=len(facts.WORDS), id2label=dict(enumerate(CLASS_NAMES)), **shape)
    torch.manual_seed(0)
    model, tokenizer = transformers.BertForSequenceClassification(config), facts.create_tokenizer(chat=False)
    model.bert.save_pretrained(tmp_path / "base")
    rows, optimizer = create_text_rows(90), torch.optim.Adam(model.parameters(), 5e-3)
    batch = tokenizer([row["body"] for row in rows], return_tensors="pt")
    for _ in range(20):
        model(**batch, labels=torch.arange(len(rows)) % 3).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {
        "model": model.eval(),
        "train": write_rows(tmp_path / "train.jsonl", rows),
        "tokenizer": tokenizer,
        "base": tmp_path / "base",
        "schema": untrain.Schema(label="intent", inputs=["body"]),
        "method": "retrain",
        "max_damage": 0.99,
    }


def test_text_classifier_is_reproduced_with_no_arguments_and_tampering_fails(text_request, tmp_path):
    result = untrain.forget(**text_request, ids=[0, 1])
    directory = result.save(tmp_path / "out")
    assert list_missing_flags(result.receipt.recipe) == []
    write_rows(tmp_path / "train.jsonl", create_text_rows(90)[:1:-1])
    assert untrain.verify(directory, reproduce=True).reproduction.status == "reproduced"
    with pytest.raises(untrain.InputError, match="the result itself"):
        untrain.verify(directory, reproduce=True, base=directory)
    tamper_with_weights(directory, "classifier.weight")
    assert untrain.verify(directory, reproduce=True).reproduction.status == "failed"


def test_later_request_takes_base_from_the_recipe_unless_its_weights_changed(text_request, tmp_path):
    first = untrain.forget(**text_request, ids=[0])
    later_request = text_request | {"model": first.save(tmp_path / "out"), "base": None, "ids": [5]}
    second = untrain.forget(**later_request)
    assert second.receipt.recipe.base_digest == first.receipt.recipe.base_digest
    assert second.receipt.recipe.sources["base"] == str(tmp_path / "base")
    text_request["model"].bert.save_pretrained(tmp_path / "base")  # these weights were trained on the forget set
    with pytest.warns(untrain.UntrainWarning, match="has other weights now"):
        untrain.forget(**later_request | {"method": "finetune", "budget": 0.5})


def test_language_model_is_reproduced_and_a_change_of_letter_case_fails(world, tmp_path):
    world.base.save_pretrained(tmp_path / "base")
    arguments = world.build_arguments(base=tmp_path / "base", train=write_rows(tmp_path / "train.jsonl", world.train))
    directory = untrain.forget(**arguments, method="retrain", max_damage=0.99).save(tmp_path / "out")
    assert untrain.verify(directory, reproduce=True).reproduction.status == "reproduced"
    edited = [*world.retained[1:], world.retained[0] | {"answer": world.retained[0]["answer"].upper()}]
    assert untrain.verify(directory, reproduce=True, train=edited).reproduction.status == "failed"
    tamper_with_weights(directory, "model.layers.1.mlp.down_proj.weight", transformers="0.1")
    reproduction = untrain.verify(directory, reproduce=True, train=world.retained[::-1]).reproduction
    assert (reproduction.status, reproduction.identical_count) == ("inconclusive", reproduction.tensor_count - 1)
    assert 0 < reproduction.relative_distance < 0.01
    assert reproduction.agreement.value > 0.95


@pytest.mark.parametrize("merge", [True, False])
def test_language_model_with_an_adapter_is_reproduced(world, tmp_path, merge):
    world.base.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    arguments = world.build_arguments(model=facts.finetune_copy(adapted, world.train, 5), base=None)
    options = untrain.Options(training=untrain.Training(merge=merge))
    directory = untrain.forget(**arguments, method="retrain", max_damage=0.99, options=options).save(tmp_path / "out")
    result = untrain.verify(directory, reproduce=True, train=world.retained)
    assert result.exit_code == 0, result


def test_language_model_from_fit_is_reproduced(world, tmp_path):
    def fit(rows, seed):
        return facts.finetune_copy(world.base, rows, 2, seed)

    directory = untrain.forget(**world.build_arguments(fit=fit)).save(tmp_path / "out")
    assert untrain.verify(directory, reproduce=True, train=world.train[::-1], fit=fit).exit_code == 0
