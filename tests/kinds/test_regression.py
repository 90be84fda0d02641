import copy

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import f1_score, mean_absolute_error, r2_score
from torch import nn
from torch.utils.data import Subset, TensorDataset

import untrain
from untrain.data.schema import Schema
from untrain.tasks.registry import resolve_task

FEATURE_COUNT, TRAIN_SIZE, IDS = 8, 600, [3, 17, 40]


def create_network(output_count=1, final_layer=None):
    layers = [nn.Linear(FEATURE_COUNT, 32), nn.ReLU(), nn.Linear(32, output_count)]
    return nn.Sequential(*layers, *filter(None, [final_layer]))


def create_data(create_targets):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(TRAIN_SIZE + 400, FEATURE_COUNT, generator=generator)
    signals = x[:, :3] + x[:, 3:6].abs() + 0.2 * torch.randn(len(x), 3, generator=generator)
    y = create_targets(signals)
    return TensorDataset(x[:TRAIN_SIZE], y[:TRAIN_SIZE]), TensorDataset(x[TRAIN_SIZE:], y[TRAIN_SIZE:])


def train_network(model, dataset, loss=nn.functional.mse_loss, step_count=150):
    x, y = dataset[list(range(len(dataset)))]
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(step_count):
        optimizer.zero_grad()
        loss(model(x).reshape(y.shape), y).backward()
        optimizer.step()
    return model.eval()


def fit_network(dataset, seed):
    return train_network(create_network(), dataset)


@pytest.fixture(scope="module")
def prices():
    """A model of targets near 200,000, which a network cannot reach from its initialization at a usual rate."""
    torch.manual_seed(0)
    model = fit_network(create_data(lambda signals: signals[:, 0])[0], 0)
    with torch.no_grad():
        model[2].weight.mul_(50_000)
        model[2].bias.mul_(50_000).add_(200_000)
    return model, *create_data(lambda signals: (200_000 + 50_000 * signals[:, 0]).round())


@pytest.fixture(scope="module")
def unit_targets():
    torch.manual_seed(0)
    train, holdout = create_data(lambda signals: signals[:, 0])
    return fit_network(train, 0), train, holdout


def get_metrics(result):
    return {metric.name: metric.value for metric in result.damage.metrics}


def test_regression_is_exact_and_its_metrics_describe_the_saved_model(prices, tmp_path):
    model, train, holdout = prices
    result = untrain.forget(model, train, IDS, holdout=holdout)
    result.save(tmp_path / "out")
    loaded = create_network()
    loaded.load_state_dict(load_file(tmp_path / "out" / "model.safetensors"))
    x, y = holdout.tensors
    before, after = (network(x).detach().numpy() for network in (model, loaded))
    metrics = get_metrics(result)
    assert (result.audit.verdict, result.damage.damaged) == ("exact", False)
    assert metrics["R²"].before.value == pytest.approx(r2_score(y, before), abs=1e-4)
    assert metrics["R²"].after.value == pytest.approx(r2_score(y, after), abs=1e-4)
    assert metrics["MAE"].after.value == pytest.approx(mean_absolute_error(y, after), rel=1e-4)
    assert r2_score(y, after) > r2_score(y, before) - 0.02
    retained = Subset(train, [index for index in reversed(range(len(train))) if index not in IDS])
    verification = untrain.verify(tmp_path / "out", reproduce=True, model=create_network(), train=retained)
    assert verification.reproduction.status == "reproduced"


def test_weights_do_not_depend_on_the_forget_set_or_the_original_weights(prices):
    model, train, holdout = prices
    first = untrain.forget(model, train, IDS, holdout=holdout)
    x, y = (tensor.clone() for tensor in train.tensors)
    x[IDS], y[IDS] = 3 * x[IDS], 1e9
    other = copy.deepcopy(model)
    other[0].weight.data.mul_(1.01)
    method = untrain.methods.Retrain(recipe=first.receipt.recipe.settings)
    second = untrain.forget(other, TensorDataset(x, y), IDS, holdout=holdout, method=method)
    assert second.receipt.model_after == first.receipt.model_after


@pytest.mark.parametrize("has_sigmoid", [False, True])
def test_multi_label_f1_equals_that_of_scikit_learn(has_sigmoid):
    torch.manual_seed(0)
    train, holdout = create_data(
        lambda signals: (signals + 0.6 * torch.randn(signals.shape) > torch.tensor([0.5, 1.0, 1.5])).float()
    )
    loss = nn.BCELoss() if has_sigmoid else nn.BCEWithLogitsLoss()
    model = train_network(create_network(3, nn.Sigmoid() if has_sigmoid else None), train, loss)
    result = untrain.forget(model, train, IDS, holdout=holdout)
    x, y = holdout.tensors
    predicted = result.model(x) > (0.5 if has_sigmoid else 0.0)
    assert (result.audit.verdict, result.damage.damaged) == ("exact", False)
    for average in ("micro", "macro"):
        expected = f1_score(y, predicted, average=average)
        assert get_metrics(result)[f"{average} F1"].after.value == pytest.approx(expected)
        assert expected > 0.7


def test_output_behind_an_activation_is_trained_in_its_own_unit():
    torch.manual_seed(0)
    train, holdout = create_data(lambda signals: nn.functional.softplus(signals[:, :2] + 1))
    model = train_network(create_network(2, nn.Softplus()), train)
    result = untrain.forget(model, train, IDS, holdout=holdout)
    assert r2_score(holdout.tensors[1], result.model(holdout.tensors[0]).detach()) > 0.9


def test_table_with_several_target_columns_chains_requests(tmp_path):
    torch.manual_seed(0)
    datasets = create_data(lambda signals: signals[:, :2])
    model = train_network(create_network(2), datasets[0])
    train, holdout = (pd.DataFrame(torch.cat(data.tensors, 1), columns=[*"abcdefgh", "p", "q"]) for data in datasets)
    train["user"] = [f"u{index // 3}" for index in range(len(train))]
    train.to_csv(tmp_path / "train.csv", index=False)
    arguments = {"holdout": holdout, "schema": Schema(label=["p", "q"])}
    first = untrain.forget(model, tmp_path / "train.csv", {"user": "u1"}, **arguments)
    second = untrain.forget(first.model, train, {"user": "u2"}, previous=first, **arguments)
    assert (first.audit.verdict, second.audit.verdict) == ("exact", "exact")
    assert second.receipt.recipe.retained_count == TRAIN_SIZE - 6


def test_custom_loss_is_minimized(unit_targets):
    model, train, holdout = unit_targets

    def compute_quantile_loss(outputs, targets):
        return torch.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets)).mean()

    model = train_network(copy.deepcopy(model), train, compute_quantile_loss)
    result = untrain.forget(model, train, IDS, holdout=holdout, options=untrain.Options(loss=compute_quantile_loss))
    x, y = train.tensors
    assert (result.model(x)[:, 0] > y).float().mean().item() == pytest.approx(0.9, abs=0.05)


def test_fit_that_reads_the_forget_set_or_the_original_is_vetoed(unit_targets):
    model, train, holdout = unit_targets

    def fit_all_rows(dataset, seed):
        return train_network(fit_network(dataset, seed), train, step_count=20)

    def fit_from_original(dataset, seed):
        return train_network(copy.deepcopy(model), dataset, step_count=20)

    fits = (fit_network, fit_all_rows, fit_from_original)
    verdicts = [untrain.forget(model, train, IDS, holdout=holdout, fit=fit).audit.verdict for fit in fits]
    assert verdicts == ["exact", "inconclusive", "inconclusive"]


class Denormalization(nn.Module):
    def __init__(self, targets):
        super().__init__()
        self.register_buffer("mean", targets.mean())

    def forward(self, outputs):
        return outputs + self.mean


def test_target_statistic_that_includes_the_forget_set_is_never_exact(unit_targets):
    _, train, holdout = unit_targets
    targets = train.tensors[1]
    model = train_network(create_network(1, Denormalization(targets)), train)
    with pytest.raises(untrain.InputError, match=r"3\.mean"):
        untrain.forget(model, train, IDS, holdout=holdout)
    result = untrain.forget(model, train, IDS, holdout=holdout, base=create_network(1, Denormalization(targets)))
    assert result.audit.verdict == "inconclusive"
    assert "training targets" in result.audit.reason
    clean_base = create_network(1, Denormalization(targets[np.setdiff1d(range(TRAIN_SIZE), IDS)]))
    assert untrain.forget(model, train, IDS, holdout=holdout, base=clean_base).audit.verdict == "exact"


def test_base_from_another_run_on_the_same_records_is_vetoed(unit_targets):
    model, train, holdout = unit_targets
    torch.manual_seed(1)
    result = untrain.forget(model, train, IDS, holdout=holdout, base=fit_network(train, 1))
    assert result.audit.verdict == "inconclusive"
    assert "`base`" in result.audit.reason


def test_targets_in_another_unit_are_refused(unit_targets, prices):
    with pytest.raises(untrain.InputError, match="units of training"):
        untrain.forget(unit_targets[0], prices[1], IDS, holdout=prices[2])


def test_missing_target_is_refused(unit_targets):
    model, train, holdout = unit_targets
    x, y = train.tensors
    with pytest.raises(untrain.InputError, match="missing or infinite targets at the indices 0"):
        untrain.forget(model, TensorDataset(x, y.index_fill(0, torch.tensor([0]), torch.nan)), IDS, holdout=holdout)


@pytest.mark.parametrize(
    ("output_count", "create_targets", "expected"),
    [
        (1, lambda signals: (signals[:, 0] > 0).float(), None),
        (3, lambda signals: signals.argmax(1), None),
        (3, lambda signals: nn.functional.one_hot(signals.argmax(1)).float(), None),
        (1, lambda signals: signals[:, 0].clamp(1, 5).long(), "regression"),
        (3, lambda signals: (signals == signals.amax(1, keepdim=True)) | (signals > 3), "regression"),
    ],
    ids=["binary", "classes", "one-hot", "ratings", "rarely two labels"],
)
def test_kind_follows_from_the_targets_and_the_output_width(output_count, create_targets, expected):
    assert resolve_task(create_network(output_count), None, create_data(create_targets)[0]).name == expected
