"""The built-in retraining of classifiers that have no pretrained backbone."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import imbalance
import untrain
from architectures import ARCHITECTURES
from support import (
    CLASS_COUNT,
    FEATURE_COUNT,
    AugmentedDataset,
    compute_accuracy,
    corrupt_labels,
    create_blobs,
    create_mlp,
    drop_records,
    have_equal_weights,
    train_in_place,
)
from untrain.errors import DivergedError
from untrain.methods import Retrain, resolve_method
from untrain.models.reinitialization import is_pretrained
from untrain.tasks.classifier.task import create_classifier_job
from untrain.training.retraining import scratch

IDS = [3, 4, 5]


def get_settings(result):
    return json.loads(json.dumps(result.receipt.recipe.settings))


def get_reason(result):
    assert result.receipt.method.name == "approximate"
    return result.result.inexact_reason


def assert_exact(result):
    assert result.audit.verdict == "exact", (result.result.inexact_reason, result.audit.reason)
    assert not result.damage.damaged


def replace_forget_set(architecture, train):
    """Return the retained rows, shuffled among 40 other and mislabelled records, and the indices of those."""
    inputs, labels = architecture.create_rows(40, 9)
    labels = corrupt_labels(labels, 0) % (int(train.tensors[1].max()) + 1)
    order = torch.randperm(len(train) - len(IDS) + 40, generator=torch.Generator().manual_seed(0))
    columns = zip((inputs, labels), drop_records(train, IDS).tensors, strict=True)
    return TensorDataset(*(torch.cat(pair)[order] for pair in columns)), np.flatnonzero(order < 40)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_weights_are_accurate_and_independent_of_the_original_and_its_forget_set(name):
    architecture = ARCHITECTURES[name]
    train, holdout, test = (architecture.create_dataset(size, seed) for seed, size in enumerate((400, 300, 2000)))
    original = architecture.fit(train, 0)
    result = untrain.forget(original, train, IDS, holdout=holdout)
    assert_exact(result)
    expected_accuracy = architecture.compute_accuracy(original, test)
    assert architecture.compute_accuracy(result.model, test) > expected_accuracy - 0.025

    other_train, other_ids = replace_forget_set(architecture, train)
    other_original, method = architecture.fit(other_train, 1, epochs=3), Retrain(recipe=get_settings(result))
    other_result = untrain.forget(other_original, other_train, other_ids, holdout=test, method=method)
    assert have_equal_weights(result.model, other_result.model)


def test_evaluation_between_rounds_leaves_augmented_training_reproducible(small, monkeypatch):
    recipe = {"epochs": 0.1, "batch_size": 16, "rate": 0.1, "muon_weights": 1}
    monkeypatch.setattr(scratch, "list_recipes", lambda *_: [recipe])
    train = AugmentedDataset(small.train, lambda: torch.randn(FEATURE_COUNT))
    holdout = AugmentedDataset(small.holdout, lambda: torch.randn(FEATURE_COUNT))
    result = untrain.forget(small.model, train, IDS, holdout=holdout)
    assert get_settings(result)["rounds"] > 1
    replayed = untrain.forget(small.model, train, IDS, holdout=holdout, method=Retrain(recipe=get_settings(result)))
    assert have_equal_weights(result.model, replayed.model)


def test_seed_changes_the_weights(small):
    first, second = (untrain.forget(small.model, small.train, IDS, holdout=small.holdout, seed=seed) for seed in (0, 1))
    assert not have_equal_weights(first.model, second.model)


def test_next_recipe_follows_a_divergence(small, monkeypatch):
    def run_classifier_training(*arguments, muon_parameters, **options):
        if muon_parameters:
            raise DivergedError("Training diverged.")
        unpatched(*arguments, **options)

    unpatched = scratch.run_classifier_training
    monkeypatch.setattr(scratch, "run_classifier_training", run_classifier_training)
    result = untrain.forget(small.model, small.train, IDS, holdout=small.holdout)
    assert_exact(result)
    assert get_settings(result)["muon_weights"] == 0


@pytest.mark.parametrize(
    ("training", "options"),
    [
        ("weights", {}),
        ("sampler", {}),
        ("shifted", {}),
        ("weights", {"class_weights": "balanced"}),
        ("weights", {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 24.0]))}),
    ],
)
def test_rare_class_keeps_its_recall(training, options):
    train, holdout, test = (imbalance.create_dataset(size, imbalance.RARE, size) for size in (3000, 2000, 20_000))
    original = imbalance.train_classifier(train, training)
    expected_recall = imbalance.compute_recall(original, test)
    assert imbalance.compute_recall(imbalance.train_classifier(train, "plain"), test)[1] < expected_recall[1] - 0.3
    result = untrain.forget(original, train, IDS, holdout=holdout, options=untrain.Options(**options))
    assert_exact(result)
    assert (imbalance.compute_recall(result.model, test) > expected_recall - [0.03, 0.08]).all()
    method = Retrain(recipe=get_settings(result))
    other_original = imbalance.train_classifier(train, "plain", seed=1)
    replayed = untrain.forget(
        other_original, train, IDS, holdout=holdout, method=method, options=untrain.Options(**options)
    )
    assert have_equal_weights(result.model, replayed.model)


@pytest.mark.parametrize("training", ["plain", "weights"])
def test_removed_class_is_never_predicted(training):
    train, holdout = (imbalance.create_dataset(size, imbalance.LONG_TAIL, size) for size in (3000, 2000))
    original = imbalance.train_classifier(train, training)
    result = untrain.forget(original, train, {"label": 1}, holdout=holdout)
    assert_exact(result)
    assert imbalance.compute_recall(original, holdout)[1] > 0.5
    assert 1 not in result.model(holdout.tensors[0]).argmax(1)


def test_twenty_requests_are_exact_without_drift():
    architecture = ARCHITECTURES["batch_norm_cnn"]
    train, holdout, test = (architecture.create_dataset(size, seed) for seed, size in enumerate((400, 300, 2000)))
    model, result, accuracies = architecture.fit(train, 0), None, []
    for index in range(20):
        result = untrain.forget(model, train, [index], holdout=holdout, previous=result)
        assert result.audit.verdict == "exact", result.audit.reason
        model = result.model
        accuracies.append(compute_accuracy(model, test))
    assert np.mean(accuracies[-5:]) > np.mean(accuracies[:5]) - 0.01
    method = Retrain(recipe=get_settings(result))
    at_once = untrain.forget(architecture.fit(train, 1), train, range(20), holdout=holdout, method=method)
    assert have_equal_weights(model, at_once.model)


def test_request_without_holdout_is_exact(canaries):
    with pytest.warns(untrain.UntrainWarning, match="no holdout"):
        result = untrain.forget(canaries.model, canaries.train, canaries.ids)
    assert_exact(result)
    assert (
        compute_accuracy(result.model, canaries.holdout) > compute_accuracy(canaries.retrained, canaries.holdout) - 0.02
    )


@pytest.mark.parametrize("method", ["retrain", "restart"])
def test_budget_bounds_the_records_that_the_model_trains_on(canaries, method):
    class CountingNetwork(nn.Sequential):
        def forward(self, input):
            row_counts.append(len(input) * self.training)
            return super().forward(input)

    row_counts, model = [], CountingNetwork(*copy.deepcopy(canaries.model))
    job = create_classifier_job(imbalance.create_request(model, canaries.train, IDS, canaries.holdout), 2.0, None)
    row_counts.clear()
    resolve_method(method).run(job)
    assert len(canaries.train) < sum(row_counts) <= job.trainer.spent <= 2 * len(canaries.train)


def test_small_budget_is_named_as_the_reason(canaries):
    result = untrain.forget(canaries.model, canaries.train, IDS, holdout=canaries.holdout, budget=0.5)
    assert "Raise or omit `budget`" in get_reason(result)


class NormalizingNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = create_mlp(32)
        self.register_buffer("mean", torch.zeros(FEATURE_COUNT))

    def forward(self, inputs):
        return self.network(inputs - self.mean)


@pytest.mark.parametrize("name", ["mean", "network.0.weight"])
def test_frozen_tensor_needs_a_base(small, name):
    torch.manual_seed(0)
    model = train_in_place(NormalizingNetwork(), *small.train.tensors, 5)
    if name == "mean":
        model.mean.copy_(small.train.tensors[0].mean(0))
    else:
        model.get_parameter(name).requires_grad_(False)
    result = untrain.forget(model, small.train, IDS, holdout=small.holdout)
    assert f"'{name}'" in get_reason(result)
    assert "`base`" in get_reason(result)
    assert untrain.forget(model, small.train, IDS, holdout=small.holdout, method="retrain").audit.verdict != "exact"

    result = untrain.forget(model, small.train, IDS, holdout=small.holdout, base=NormalizingNetwork().state_dict())
    assert_exact(result)
    assert not torch.equal(result.model.state_dict()[name], model.state_dict()[name])


def test_frozen_weight_of_an_untrained_base_stays(small):
    torch.manual_seed(0)
    base = create_mlp()
    base[0].requires_grad_(False)
    model = train_in_place(copy.deepcopy(base), *small.train.tensors, 10)
    result = untrain.forget(model, small.train, IDS, holdout=small.holdout, base=base)
    assert_exact(result)
    assert have_equal_weights(result.model[0], base[0])
    assert get_settings(result)["strategy"] == "scratch"


def test_model_that_is_frozen_for_inference_is_retrained(small):
    frozen = copy.deepcopy(small.model).requires_grad_(False)
    result, expected = (
        untrain.forget(model, small.train, IDS, holdout=small.holdout) for model in (frozen, small.model)
    )
    assert_exact(result)
    assert have_equal_weights(result.model, expected.model)
    assert not any(weight.requires_grad for weight in result.model.parameters())


def test_model_from_a_library_of_pretrained_models_needs_a_base(small):
    class ResNet(nn.Sequential):
        __module__ = "torchvision.models.resnet"

    torch.manual_seed(0)
    layers = (nn.Linear(FEATURE_COUNT, size) for size in (*[FEATURE_COUNT] * 4, CLASS_COUNT))
    model = train_in_place(ResNet(*layers), *small.train.tensors, 5)
    with pytest.raises(untrain.InputError, match=r"ResNet is usually pretrained.*`base`"):
        untrain.forget(model, small.train, IDS, holdout=small.holdout, method="retrain")
    result = untrain.forget(model, small.train, IDS, holdout=small.holdout)
    assert "--base" in get_reason(result)


def test_unrecognized_pretraining_is_not_discarded():
    def create_dataset(row_count, seed):
        return TensorDataset(*create_blobs(row_count, seed, separation=0.3))

    torch.manual_seed(0)
    train, holdout = create_dataset(40, 1), create_dataset(1000, 2)
    model = train_in_place(create_mlp(32), *create_dataset(4000, 3).tensors, 2)
    model = train_in_place(model, *train.tensors, 3, learning_rate=1e-3)
    result = untrain.forget(model, train, IDS, holdout=holdout)
    assert "`base`" in get_reason(result)
    result = untrain.forget(model, train, IDS, holdout=holdout, method="retrain")
    assert result.damage.damaged
    assert result.receipt.method.passes < 2 * get_settings(result)["epochs"]  # one round of one recipe


def test_private_training_is_not_replaced_silently(small):
    model = pytest.importorskip("opacus").GradSampleModule(copy.deepcopy(small.model))
    result = untrain.forget(model, small.train, IDS, holdout=small.holdout)
    assert "Opacus" in get_reason(result)
    result = untrain.forget(model, small.train, IDS, holdout=small.holdout, method="retrain")
    assert any("not differentially private" in note for note in result.notes)


@pytest.mark.parametrize("initialize", [lambda weight: weight, nn.init.orthogonal_, nn.init.kaiming_normal_])
def test_trained_base_is_told_from_an_untrained_one(canaries, initialize):
    torch.manual_seed(0)
    untrained = create_mlp()
    initialize(untrained[0].weight)
    assert not is_pretrained(untrained, untrained.state_dict())
    assert is_pretrained(untrained, train_in_place(create_mlp(), *canaries.holdout.tensors, 3).state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rounds": 9}, "rounds=9"),
        ({"strategy": "other"}, "invalid setting"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"frozen": ["encoder.weight"]}, "'encoder.weight'"),
        ({"class_weighting": "loss"}, "custom loss"),
    ],
)
def test_invalid_recipe_is_rejected(small, changes, message):
    settings = get_settings(untrain.forget(small.model, small.train, IDS, holdout=small.holdout))
    with pytest.raises(untrain.InputError, match=message):
        untrain.forget(small.model, small.train, IDS, holdout=small.holdout, method=Retrain(recipe=settings | changes))
