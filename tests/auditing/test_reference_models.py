"""Models from the user's `fit`: caching, worker processes, and their use by `auto`."""

import copy
import functools
import os

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import support
import untrain
from support import create_mlp, fit, have_equal_weights, train_with_ledger
from untrain import Options
from untrain.training.fit_fingerprint import compute_code_fingerprint

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

EPOCHS = 5


@pytest.fixture
def audit_and_count(small):
    sizes = []

    def fit(dataset, seed):
        sizes.append(len(dataset))
        return small.fit(dataset, seed)

    def audit(ids, train=small.train, **options):
        sizes.clear()
        settings = {"holdout": small.holdout, "before": small.model, "fit": fit, "options": Options(**options)}
        return untrain.audit(small.model, train, ids, **settings), list(sizes)

    return audit


def test_reference_models_are_cached_only_for_the_same_forget_set(audit_and_count, home):
    (first, sizes), (second, second_sizes) = audit_and_count([1, 2]), audit_and_count([1, 2])
    assert (sizes, second_sizes) == ([398] * 4, [])
    assert first.to_dict() == second.to_dict()
    assert have_equal_weights(first.retrained, second.retrained)
    assert audit_and_count([1, 2], references=5)[1] == [398]
    assert audit_and_count([1, 2], cache=False)[1] == [398] * 4
    assert audit_and_count([3])[1] == [399] * 4
    assert len(list(home.glob("cache/**/reference-*"))) == 4


def test_request_evicts_cached_models_that_were_trained_on_its_records(audit_and_count, small, home):
    audit_and_count([1, 2])
    untrain.forget(small.model, small.train, [9], holdout=small.holdout)
    assert not list(home.glob("cache/**/*.safetensors"))


def test_shadow_cache_serves_other_requests_after_reindexing(audit_and_count, small):
    assert audit_and_count([1, 2], shadows=4)[1] == [398] * 4 + [200] * 4
    assert audit_and_count([5], TensorDataset(*small.train[3:]), shadows=4)[1] == [396] * 4
    result = untrain.forget(small.model, small.train, [9], holdout=small.holdout)
    assert any("shadow models" in artifact.what for artifact in result.receipt.still_held_by)


def fit_with_global(dataset, seed):
    return support.fit(dataset, seed, EPOCHS, width=32)


def test_fit_fingerprint_covers_all_referenced_values(monkeypatch):
    def create_fit(settings):
        return lambda dataset, seed: fit(dataset, seed, **settings)

    digests = [
        compute_code_fingerprint(function)
        for function in (fit_with_global, create_fit({"epochs": 1}), create_fit({"epochs": 2}))
    ]
    assert digests[:2] == [
        compute_code_fingerprint(fit_with_global),
        compute_code_fingerprint(create_fit({"epochs": 1})),
    ]
    digests += [compute_code_fingerprint(functools.partial(fit, epochs=epochs)) for epochs in (1, 2)]
    monkeypatch.setitem(globals(), "EPOCHS", 6)
    digests.append(compute_code_fingerprint(fit_with_global))
    monkeypatch.setattr(support, "create_mlp", lambda width: nn.Linear(32, 4))
    digests.append(compute_code_fingerprint(fit_with_global))
    digests += [compute_code_fingerprint(lambda rows: rows[:5]), compute_code_fingerprint(lambda rows: rows[:6])]
    assert len(set(digests)) == 9


@pytest.mark.slow
def test_worker_processes_train_identical_reference_models(small, tmp_path, monkeypatch):
    def fit_and_record_pid(dataset, seed):
        (tmp_path / str(os.getpid())).touch()
        return support.fit(dataset, seed, EPOCHS, width=32)

    monkeypatch.setitem(globals(), "EPOCHS", 2)
    parallel, serial = (
        untrain.audit(
            small.model,
            small.train,
            [1],
            holdout=small.holdout,
            fit=fit_and_record_pid,
            options=Options(workers=workers, cache=False),
        )
        for workers in (2, 1)
    )
    assert len(list(tmp_path.iterdir())) > 1
    assert parallel.to_dict() == serial.to_dict()
    with pytest.raises(untrain.InputError, match="ZeroDivisionError"):
        untrain.audit(
            small.model, small.train, [1], holdout=small.holdout, fit=lambda *_: 1 / 0, options=Options(workers=2)
        )


def is_trained_by_fit(result):
    return result.receipt.recipe is not None and result.receipt.recipe.trainer == "fit"


@pytest.mark.parametrize("has_holdout", [False, True])
@pytest.mark.parametrize("budget", [None, 5])
def test_auto_runs_fit_once_and_returns_its_model(small, budget, has_holdout):
    models = []

    def fit(dataset, seed):
        models.append(small.fit(dataset, seed))
        return models[-1]

    holdout = small.holdout if has_holdout else None
    result = untrain.forget(small.model, small.train, [1], holdout=holdout, fit=fit, budget=budget)
    assert (result.receipt.method.name, result.audit.verdict, len(models)) == ("retrain", "exact", 1)
    assert have_equal_weights(result.model, models[0])


def test_approximate_trains_reference_models_and_offers_one(small):
    result = untrain.forget(
        small.model, small.train, range(40), holdout=small.holdout, method="approximate", fit=small.fit
    )
    assert result.audit.reference_models == 4
    assert result.audit.verdict != "exact"
    assert not have_equal_weights(result.model, result.retrained)


@pytest.mark.parametrize(("budget", "is_affordable"), [(None, True), (3, True), (2, False)])
def test_ledger_provides_the_retraining_cost(small, tmp_path, budget, is_affordable):
    torch.manual_seed(0)
    model = train_with_ledger(create_mlp(32), small.train, tmp_path / "ledger", None, epochs=3)
    result = untrain.forget(model, small.train, [1], fit=small.fit, ledger=tmp_path / "ledger", budget=budget)
    assert is_trained_by_fit(result) == is_affordable
    assert result.audit.verdict == "exact" or not is_affordable


@pytest.mark.parametrize(("budget", "is_affordable"), [(5, True), (4.9, False), (2, False)])
def test_fit_is_stopped_at_the_budget(small, budget, is_affordable):
    finished = []
    result = untrain.forget(
        small.model,
        small.train,
        [1],
        budget=budget,
        fit=lambda *arguments: finished.append(small.fit(*arguments)) or finished[0],
    )
    assert is_trained_by_fit(result) == bool(finished) == is_affordable


@pytest.mark.parametrize("budget", [None, 2])
def test_auto_does_not_accept_a_warm_start_as_exact(small, budget):
    def fit_with_warm_start(dataset, seed):
        return support.train_in_place(copy.deepcopy(small.model), *dataset.tensors, 1, 1e-3)

    assert (
        untrain.forget(small.model, small.train, [1], fit=fit_with_warm_start, budget=budget).audit.verdict
        == "inconclusive"
    )


class Projecting(nn.Module):
    """A part of it is not in its state_dict."""

    def __init__(self):
        super().__init__()
        self.projection, self.rest = torch.randn(32, 32) / 6, create_mlp(32)

    def forward(self, x):
        return self.rest(x @ self.projection)


def test_model_that_its_state_does_not_restore_is_trained_again(small):
    def fit(dataset, seed):
        return support.train_in_place(Projecting(), *dataset.tensors, 5)

    model = fit(small.train, 0)
    audits = [untrain.audit(model, small.train, [1], holdout=small.holdout, before=model, fit=fit) for _ in range(2)]
    assert (
        support.compute_accuracy(audits[1].retrained, small.holdout)
        == support.compute_accuracy(audits[0].retrained, small.holdout)
        > 0.8
    )


@pytest.mark.slow
def test_process_local_setting_keeps_training_in_process(small, monkeypatch):
    monkeypatch.setattr(support, "FIGURE_WIDTH", 32, raising=False)

    def fit(dataset, seed):
        return support.fit(dataset, seed, 5 if hasattr(support, "FIGURE_WIDTH") else 1, width=32)

    parallel, serial = (
        untrain.audit(
            small.model, small.train, [1], holdout=small.holdout, fit=fit, options=Options(workers=workers, cache=False)
        )
        for workers in (2, 1)
    )
    assert have_equal_weights(parallel.retrained, serial.retrained)


def test_fit_without_a_fingerprint_runs_without_the_cache(small, home):
    template = nn.LazyLinear(3)
    audit = untrain.audit(
        small.model, small.train, [1], holdout=small.holdout, fit=lambda *arguments: template and small.fit(*arguments)
    )
    assert audit.reference_models == 4
    assert not list(home.glob("cache/**/*.safetensors"))
