import copy
import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from support import compute_accuracy, create_blobs, create_mlp, have_equal_weights, train_in_place
from untrain.data.dataset import Records
from untrain.methods import Finetune, Outcome
from untrain.models.classifier import Objective
from untrain.models.classifier_inspection import inspect_model
from untrain.training.linear_probing import PRIOR_VARIANCE, find_output_layer, fit_linear_layer

forget_approximately = functools.partial(untrain.forget, method="approximate")


def test_approximate_matches_retraining_in_canary_auc_and_accuracy(canaries):
    result = forget_approximately(canaries.model, canaries.train, canaries.ids, holdout=canaries.holdout)
    assert canaries.auc(canaries.model) > 0.9
    assert canaries.auc(result.model) == pytest.approx(canaries.auc(canaries.retrained), abs=0.06)
    assert (
        compute_accuracy(result.model, canaries.holdout) > compute_accuracy(canaries.retrained, canaries.holdout) - 0.01
    )
    assert result.receipt.method.passes < 15


def create_parity_data(row_count, seed):
    """Return classes that need much data to learn, so that pretraining matters."""
    x = torch.randn(row_count, 32, generator=torch.Generator().manual_seed(seed))
    return x, 2 * (x[:, 0] * x[:, 1] > 0).long() + (x[:, 2] * x[:, 3] > 0).long()


@pytest.fixture(scope="module")
def pretrained():
    torch.manual_seed(0)
    base = train_in_place(create_mlp(64), *create_parity_data(20_000, 1), 6)
    train = TensorDataset(*create_parity_data(300, 2))
    return (
        base,
        train_in_place(copy.deepcopy(base), *train.tensors, 5, 1e-3),
        train,
        TensorDataset(*create_parity_data(2000, 3)),
    )


@pytest.mark.parametrize(("method", "budget"), [("approximate", None), ("approximate", 10), ("auto", None)])
def test_approximate_falls_back_on_a_pretrained_model_without_base(pretrained, method, budget):
    _, model, train, holdout = pretrained
    result = untrain.forget(model, train, range(10), holdout=holdout, method=method, budget=budget)
    assert result.receipt.method.details["attempts"][0]["accuracy_lost"] > 0.1
    assert compute_accuracy(result.model, holdout) >= compute_accuracy(model, holdout) - 0.02
    (fallback_note,) = (note for note in result.notes if "backed off" in note)
    assert "`base`" in fallback_note
    assert not have_equal_weights(result.model, model)
    assert budget is None or result.receipt.method.passes <= budget


def test_approximate_resets_toward_base_without_a_fallback(pretrained):
    base, model, train, holdout = pretrained
    result = forget_approximately(model, train, range(10), holdout=holdout, base=base)
    assert len(result.receipt.method.details["attempts"]) == 1
    assert not result.damage.damaged
    assert (result.model[0].weight - base[0].weight).norm() < 0.1 * base[0].weight.norm()


def test_base_may_be_the_backbone_alone(pretrained):
    base, model, train, holdout = pretrained
    nested_model = nn.Sequential(copy.deepcopy(model[:2]), copy.deepcopy(model[2]))
    result = forget_approximately(
        nested_model, train, range(10), holdout=holdout, base=base[:2].state_dict(), max_damage=1
    )
    assert (result.model[0][0].weight - base[0].weight).norm() < 0.2 * base[0].weight.norm()


def predict_with_head_and_sklearn(x, y, test_inputs, output_count, bias=True):
    """Return the probabilities of `fit_linear_layer` and of scikit-learn on `test_inputs`."""
    module = nn.Sequential(nn.Identity(), nn.Linear(x.shape[1], output_count, bias=bias))
    records = Records(TensorDataset(x, y), "data", untrain.Schema(), module.forward)
    model = inspect_model(module, records, "model")
    fit_linear_layer(model.module.get_submodule(find_output_layer(model, records, np.arange(2))), x, y, Objective())
    center = bias * x.mean(0)
    scale = (x - center).square().sum(1).mean().sqrt()
    regression = LogisticRegression(alpha=1 / PRIOR_VARIANCE, fit_intercept=bias, tol=1e-8, max_iter=1000).fit(
        (x - center) / scale, y
    )
    return model.logits(((test_inputs,), {})).softmax(1).detach().numpy(), regression.predict_proba(
        (test_inputs - center) / scale
    )


@pytest.mark.parametrize(("output_count", "bias"), [(4, True), (4, False), (1, True)])
def test_output_layer_matches_logistic_regression_on_a_hard_task(output_count, bias):
    x, y = create_blobs(3000, 1, separation=0.3)
    actual, expected = predict_with_head_and_sklearn(x, y % max(2, output_count), x, output_count, bias)
    assert np.abs(actual - expected).mean() < 0.015


def test_output_layer_is_more_robust_to_label_noise_than_logistic_regression():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    y[:80] = torch.randint(10, (80,), generator=torch.Generator().manual_seed(0))
    predictions = predict_with_head_and_sklearn(x[:800].float(), y[:800], x[800:].float(), 10)
    head_accuracy, sklearn_accuracy = (
        np.mean(probabilities.argmax(1) == y[800:].numpy()) for probabilities in predictions
    )
    assert head_accuracy > sklearn_accuracy + 0.01


def test_output_layer_does_not_treat_a_rare_class_as_label_noise():
    x, digits = map(torch.tensor, load_digits(return_X_y=True))
    hit_counts = np.zeros(2)
    for digit in range(4):
        rare = (digits == digit).nonzero()[:, 0]
        indices = torch.cat([rare[:10], (digits != digit).nonzero()[:1000, 0]])
        predictions = predict_with_head_and_sklearn(
            x[indices].float(), (digits[indices] == digit).long(), x[rare[10:]].float(), 2
        )
        hit_counts += [probabilities.argmax(1).sum() for probabilities in predictions]
    assert hit_counts[0] >= 0.95 * hit_counts[1] > 0


@pytest.mark.parametrize("budget", [None, 1])
def test_retraining_from_base_keeps_nothing_of_the_fine_tuning(pretrained, budget):
    base, model, train, holdout = pretrained
    perturbed = copy.deepcopy(model)
    perturbation = 0.01 * torch.randn_like(base[0].weight)
    perturbed[0].weight.data += perturbation
    result = untrain.forget(
        perturbed, train, range(10), holdout=holdout, base=base[:2].state_dict(), budget=budget, max_damage=0.06
    )
    assert result.audit.verdict == "exact"
    assert abs(((result.model[0].weight - base[0].weight) * perturbation).sum() / perturbation.square().sum()) < 0.02
    assert compute_accuracy(result.model, holdout) > compute_accuracy(model, holdout) - 0.06
    assert budget is None or result.receipt.method.passes <= budget


def test_invalid_base_is_rejected(pretrained):
    _, model, train, holdout = pretrained
    for base, message in ((copy.deepcopy(model), "same weights"), (create_mlp(8), "another architecture")):
        with pytest.raises(untrain.InputError, match=message):
            untrain.forget(model, train, [0], holdout=holdout, base=base)


def test_divergence_raises(small):
    with pytest.raises(untrain.DivergedError, match="No model was kept"):
        untrain.forget(small.model, small.train, [0], holdout=small.holdout, method=Finetune(rate=1e6))


@pytest.mark.parametrize("method", ["auto", "approximate"])
@pytest.mark.parametrize("budget", [None, 20])
def test_nan_in_the_data_raises(small, budget, method):
    x, y = create_blobs(400, 1)
    x[100::2] = torch.nan
    with pytest.raises(untrain.UntrainError, match="NaN"):
        untrain.forget(small.model, TensorDataset(x, y), [0], holdout=small.holdout, method=method, budget=budget)


@dataclass(frozen=True)
class AddNoise:
    strength: float = 1.0
    name: ClassVar = "add-noise"
    needs: ClassVar = ()
    exact: ClassVar = False

    def run(self, job):
        model = job.model.trainable_copy()
        for weight in model.trainable().values():
            weight.data += self.strength * torch.randn_like(weight)
        return Outcome(model)


def test_custom_method_runs_and_its_damage_is_reported(small):
    result = untrain.forget(small.model, small.train, [0], holdout=small.holdout, method=AddNoise())
    assert result.damage.damaged
    assert result.result.exit_code == 1
    assert result.receipt.method.settings == {"strength": 1.0}
