"""Exact retraining of classifiers on a pretrained base, and the base that an adapter names."""

import copy
import random

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import TensorDataset

import facts
import untrain
from untrain.methods import Retrain
from untrain.models.classifier import Objective
from untrain.training.linear_probing import fit_linear_layer
from untrain.training.retraining import stages

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

CLASS_COUNT, FORGOTTEN_COUNT = 4, 5
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TOKENIZER = facts.create_tokenizer(chat=False)


def create_texts(count, seed):
    """The class of a text is that of the one name in it."""
    generator, rows = random.Random(seed), []
    for index in range(count):
        words = [*generator.sample(facts.ANSWER_WORDS, generator.randint(4, 8)), facts.NAMES[index % CLASS_COUNT]]
        rows.append({"text": " ".join(generator.sample(words, len(words))), "label": index % CLASS_COUNT})
    return rows


def create_images(count, seed, size=8):
    """The class of an image is the position of its bright stripe."""
    labels = torch.arange(count) % CLASS_COUNT
    stripes = (torch.arange(size) * CLASS_COUNT // size == labels[:, None])[:, None, :, None]
    return torch.randn(count, 1, size, size, generator=torch.Generator().manual_seed(seed)) + 2 * stripes, labels


def train_model(model, compute_logits, labels, step_count):
    optimizer = torch.optim.Adam([weight for weight in model.train().parameters() if weight.requires_grad], 1e-2)
    for _ in range(step_count):
        nn.functional.cross_entropy(compute_logits(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def train_on_texts(model, rows, step_count=30):
    inputs = TOKENIZER([row["text"] for row in rows], padding=True, return_tensors="pt")
    return train_model(model, lambda: model(**inputs).logits, torch.tensor([row["label"] for row in rows]), step_count)


def load_text_classifier(directory, seed, *, lora):
    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory, num_labels=CLASS_COUNT)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    return peft.get_peft_model(model, config) if lora else model


def create_backbone():
    def create_block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(*create_block(1, 64), *create_block(64, 32), nn.Flatten())


def train_on_images(backbone, images, labels, seed, *, frozen=False):
    torch.manual_seed(seed)
    backbone = copy.deepcopy(backbone).requires_grad_(not frozen)
    model = nn.Sequential(backbone, nn.Linear(images[0].numel() * 2, 16), nn.ReLU(), nn.Linear(16, CLASS_COUNT))
    return train_model(model, lambda: model[1:](backbone.train(not frozen)(images)), labels, 30)


def assert_equal_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def force_rounds(result, round_count):
    return Retrain(recipe=result.result.recipe.settings | {"rounds": round_count})


@pytest.fixture(scope="module")
def text_base(tmp_path_factory):
    """An encoder without a pooler, pretrained on other texts of the same task."""
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(facts.WORDS), num_labels=CLASS_COUNT, **SHAPE)
    encoder = train_on_texts(transformers.BertForSequenceClassification(config), create_texts(800, 0), 40).bert
    encoder.pooler = None
    encoder.save_pretrained(directory := tmp_path_factory.mktemp("base"))
    return directory


@pytest.fixture(scope="module")
def backbone():
    torch.manual_seed(0)
    return train_on_images(create_backbone(), *create_images(200, 0), seed=0)[0]


def forget_texts(model, rows, ids=range(FORGOTTEN_COUNT), **arguments):
    return untrain.forget(model, rows, ids, holdout=create_texts(80, 9), tokenizer=TOKENIZER, **arguments)


def forget_images(model, images, labels, ids=range(FORGOTTEN_COUNT), **arguments):
    holdout = TensorDataset(*create_images(80, 9, images.shape[-1]))
    return untrain.forget(model, TensorDataset(images, labels), ids, holdout=holdout, **arguments)


@pytest.mark.parametrize("lora", [False, True])
def test_text_result_is_independent_of_forgotten_records_and_original_seed(text_base, lora):
    retained = create_texts(96, 1)
    first_rows, second_rows = create_texts(FORGOTTEN_COUNT, 2) + retained, retained[::-1] + create_texts(9, 3)
    first = train_on_texts(load_text_classifier(text_base, 1, lora=lora), first_rows)
    second = train_on_texts(load_text_classifier(text_base, 2, lora=lora), second_rows)
    selected = forget_texts(first, first_rows, base=text_base)
    assert (selected.audit.verdict, selected.result.recipe.settings["strategy"]) == ("exact", "pretrained")
    assert selected.damage.accuracy.after.value > 0.9

    method = force_rounds(selected, 2)
    first_result = forget_texts(first, first_rows, base=text_base, method=method)
    second_result = forget_texts(second, second_rows, range(96, 105), base=text_base, method=method)

    assert_equal_weights(first_result.model, second_result.model)
    assert not torch.equal(first_result.model.classifier.weight, selected.model.classifier.weight)


@pytest.mark.parametrize(("size", "layers"), [(8, "middle"), (16, "upper")])
def test_backbone_result_is_independent_of_forgotten_records_and_original_seed(backbone, size, layers):
    retained = create_images(96, 1, size)
    first_data = [torch.cat(pair) for pair in zip(create_images(FORGOTTEN_COUNT, 2, size), retained, strict=True)]
    second_data = [torch.cat(pair).flip(0) for pair in zip(create_images(9, 3, size), retained, strict=True)]
    first, second = train_on_images(backbone, *first_data, seed=1), train_on_images(backbone, *second_data, seed=2)
    selected = forget_images(first, *first_data, base=backbone)
    assert (selected.audit.verdict, selected.result.recipe.settings["layers"]) == ("exact", layers)
    assert selected.damage.accuracy.after.value > 0.9

    method = force_rounds(selected, 2)
    first_result = forget_images(first, *first_data, base=backbone, method=method)
    second_result = forget_images(second, *second_data, range(96, 105), base=backbone, method=method)

    assert_equal_weights(first_result.model, second_result.model)


def test_cache_limit_changes_the_work_and_not_the_weights(text_base, monkeypatch):
    rows, call_counts = create_texts(96, 1), []
    model = train_on_texts(load_text_classifier(text_base, 1, lora=False), rows)
    method = force_rounds(forget_texts(model, rows, base=text_base), 1)
    compute_activations = stages.FrozenPrefix.compute_activations

    def count_call(prefix, inputs):
        call_counts[-1] += bool(prefix.stages)
        return compute_activations(prefix, inputs)

    monkeypatch.setattr(stages.FrozenPrefix, "compute_activations", count_call)
    results = []
    for limit in (1 << 30, 40_000, 0):
        call_counts.append(0)
        monkeypatch.setattr(stages, "MAX_CACHE_BYTES", limit)
        results.append(forget_texts(model, rows, base=text_base, method=method).model)

    assert 0 < call_counts[0] < call_counts[1] < call_counts[2]
    assert_equal_weights(results[0], results[1])
    assert_equal_weights(results[0], results[2])


def test_frozen_backbone_stays_frozen_in_every_round(backbone):
    data = create_images(96, 1)
    model = train_on_images(backbone, *data, seed=1, frozen=True)
    method = force_rounds(forget_images(model, *data, base=backbone), 4)
    result = forget_images(model, *data, base=backbone, method=method)

    assert (result.audit.verdict, result.result.recipe.settings["strategy"]) == ("exact", "pretrained")
    assert result.damage.accuracy.after.value > 0.9
    assert_equal_weights(result.model[0], backbone)


def test_invalid_backbone_recipe_is_rejected(backbone):
    data = create_images(96, 1)
    model = train_on_images(backbone, *data, seed=1, frozen=True)
    settings = forget_images(model, *data, base=backbone).result.recipe.settings
    for change in ({"batch_size": 0}, {"epochs": -1}, {"rate": "high"}, {"layers": "lower"}):
        with pytest.raises(untrain.InputError, match="recipe has"):
            forget_images(model, *data, base=backbone, method=Retrain(recipe=settings | change))


def test_whole_class_is_removed_and_rare_class_keeps_its_recall(text_base):
    rows = [row for index, row in enumerate(create_texts(240, 1)) if row["label"] != 1 or index < 16]
    for row in rows[::2]:  # a name that the base has not learned, so that fine-tuning gains something
        row["text"] = row["text"].replace(facts.NAMES[0], facts.NAMES[CLASS_COUNT])
    model = train_on_texts(load_text_classifier(text_base, 1, lora=False), rows)
    result, test = forget_texts(model, rows, {"label": 3}, base=text_base), create_texts(200, 5)
    inputs = TOKENIZER([row["text"] for row in test], padding=True, return_tensors="pt")
    predictions, original_predictions = (module(**inputs).logits.argmax(1) for module in (result.model, model))

    assert result.audit.verdict == "exact"
    assert 3 not in predictions
    rare_recalls = [(labels[1::CLASS_COUNT] == 1).float().mean() for labels in (predictions, original_predictions)]
    assert rare_recalls[0] > max(0.8, rare_recalls[1] - 0.1), rare_recalls


def test_pretrained_head_is_kept_only_as_far_as_it_fits():
    generator = torch.Generator().manual_seed(0)
    true_weight, x = torch.randn(4, 64, generator=generator), torch.randn(2048, 64, generator=generator)
    labels = (x @ true_weight.T).argmax(1)

    def measure_accuracy(initial_weight, *, is_pretrained):
        layer = nn.Linear(64, 4)
        layer.weight.data = initial_weight.clone()
        fit_linear_layer(layer, x[:48], labels[:48], Objective(), is_pretrained=is_pretrained)
        return (layer(x[48:]).argmax(1) == labels[48:]).float().mean()

    unrelated_weight = torch.randn(4, 64, generator=generator)
    new_accuracy = measure_accuracy(true_weight, is_pretrained=False)
    assert measure_accuracy(true_weight, is_pretrained=True) > new_accuracy + 0.25
    assert measure_accuracy(unrelated_weight, is_pretrained=True) > new_accuracy - 0.05


def test_lora_classifier_needs_no_base_in_a_first_and_a_later_request(text_base, tmp_path):
    rows = create_texts(96, 1)
    first = forget_texts(train_on_texts(load_text_classifier(text_base, 1, lora=True), rows), rows)
    second = forget_texts(first.save(tmp_path / "first"), rows, [20])

    assert (first.audit.verdict, second.audit.verdict) == ("exact", "exact")
    assert first.result.recipe.sources["base"] == second.result.recipe.sources["base"] == str(text_base)


@pytest.mark.parametrize(
    ("case", "evidence"),
    [("classifier", "already predicts the labels"), ("checkpoint", "result of fine-tuning"), ("memory", "differ")],
)
def test_fine_tuned_weights_under_an_adapter_are_not_taken_as_base(text_base, tmp_path, case, evidence):
    rows = create_texts(96, 1)
    model = train_on_texts(load_text_classifier(text_base, 1, lora=False), rows)
    if case != "memory":
        (model if case == "classifier" else model.bert).save_pretrained(tmp_path)
        model = load_text_classifier(tmp_path, 1, lora=False)
    if case == "checkpoint":
        (tmp_path / "trainer_state.json").write_text("{}")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    result = forget_texts(train_on_texts(model, rows, 10), rows, budget=2)

    assert result.audit.verdict != "exact"
    assert evidence in result.result.inexact_reason
    assert f"--base {text_base if case == 'memory' else tmp_path}" in result.result.inexact_reason


@pytest.mark.parametrize("source", ["memory", "model card", "none"])
def test_classifier_without_base_is_told_the_option_to_add(text_base, tmp_path, source):
    rows = create_texts(96, 1)
    model = train_on_texts(load_text_classifier(text_base, 1, lora=False), rows)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    if source == "model card":
        (tmp_path / "README.md").write_text("---\nbase_model: team/encoder\n---\n")
    result = forget_texts(model if source == "memory" else tmp_path, rows, budget=2)

    expected = {"memory": text_base, "model card": "team/encoder", "none": "NAME"}[source]
    assert result.result.method.name == "approximate"
    assert f"--base {expected}" in result.result.inexact_reason


def test_backbone_taken_from_the_adapted_model_is_rejected_as_base(text_base):
    model = load_text_classifier(text_base, 1, lora=True)
    with pytest.raises(untrain.InputError, match="changes a model in place"):
        forget_texts(model, create_texts(96, 1), base=model.get_base_model().bert)
