"""The verdicts of a classifier's audit."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from support import (
    AugmentedDataset,
    create_blobs,
    create_mlp,
    drop_records,
    fit,
    have_equal_weights,
    run_gradient_ascent,
    train_in_place,
)
from untrain.auditing.classifier import class_checks

PASSES = ("exact", "no-leak-found")


@pytest.fixture
def audit(canaries):
    def run_audit(model, *, references, ids=canaries.ids, **overrides):
        settings = {"holdout": canaries.holdout, "before": canaries.model, "fit": canaries.fit if references else None}
        return untrain.audit(model, canaries.train, ids, **settings | overrides)

    return run_audit


def get_statuses(audit):
    return {check.name: str(check.status) for check in audit.checks}


def test_original_model_leaks(canaries, audit):
    assert audit(canaries.model, references=True).verdict == "leaks"
    assert audit(canaries.model, references=True, before=None).verdict == "leaks"
    assert audit(canaries.model, references=False).verdict not in PASSES
    assert audit(canaries.model, references=False, before=None).verdict not in PASSES


def test_retrained_model_passes_with_references_and_does_not_leak_without(canaries, audit):
    calibrated = audit(canaries.retrained, references=True)
    assert calibrated.verdict == "no-leak-found"
    assert get_statuses(calibrated) == {"remaining signal": "clear", "membership": "clear", "relapse": "clear"}
    uncalibrated = audit(canaries.retrained, references=False)
    assert uncalibrated.verdict != "leaks"
    assert (
        next(attack for attack in uncalibrated.attacks if attack.model == "after" and not attack.calibrated).auc.high
        < 0.1
    )


@pytest.mark.parametrize("references", [False, True])
@pytest.mark.parametrize("steps", [10, 30, 70, 100, 600, 1500])
def test_insufficient_or_excessive_gradient_ascent_never_passes(canaries, audit, steps, references):
    unlearned = run_gradient_ascent(canaries.model, *canaries.train[canaries.ids], steps)
    assert abs(canaries.auc(unlearned) - canaries.auc(canaries.retrained)) > 0.05
    assert audit(unlearned, references=references).verdict not in PASSES


def test_over_forgetting_leaks_without_accuracy_drop(canaries, audit):
    x, y = canaries.train.tensors
    torch.manual_seed(5)
    model = create_mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(1000):
        rows = torch.randint(200, 2000, (100,))
        log_likelihood = model(x[:200]).log_softmax(1)[range(200), y[:200]].clamp_min(-60).mean()
        optimizer.zero_grad()
        (nn.functional.cross_entropy(model(x[rows]), y[rows]) + 0.01 * log_likelihood).backward()
        optimizer.step()
    result = audit(model, references=True)
    assert not result.damage.damaged
    assert result.verdict == "leaks"
    assert "too hard" in result.reason


def test_few_records_with_weak_traces_are_reported_per_record_and_cannot_pass(canaries, audit):
    ids = [3, 4, 5]
    result = audit(fit(drop_records(canaries.train, ids), 9), references=True, ids=ids)
    assert (result.verdict, {record.outcome for record in result.records}) == ("inconclusive", {"unsettled"})
    assert result.reason.startswith("Remaining signal")
    assert "retrain" in " ".join(result.next_steps)
    assert [record.position for record in result.records] == ids
    assert np.mean([record.before.percentile for record in result.records]) > 90
    assert all(record.after.low < record.after.high and record.controls == 300 for record in result.records)


def test_offered_reference_model_is_exact(canaries, audit):
    offered = audit(canaries.model, references=True).retrained
    assert canaries.auc(offered) == pytest.approx(0.5, abs=0.08)
    assert audit(offered, references=True).verdict == "exact"


@pytest.fixture(scope="module")
def overfitted():
    """Ordinary records in a model that overfits, so that the holdout alone is a valid control."""
    train, holdout = TensorDataset(*create_blobs(1500, 1, 0.12)), TensorDataset(*create_blobs(3000, 2, 0.12))
    return fit(train, 0), train, holdout, np.arange(400)


def test_valid_holdout_control_is_conclusive_without_references(overfitted):
    model, train, holdout, ids = overfitted
    audit = functools.partial(untrain.audit, train=train, ids=ids, holdout=holdout, before=model)
    assert audit(model).verdict == "leaks"
    assert audit(fit(drop_records(train, ids), 1)).verdict == "no-leak-found"


def test_easy_records_cause_no_false_leak(overfitted):
    model, train, holdout, _ = overfitted
    x, y = train.tensors
    centres = torch.stack([holdout.tensors[0][holdout.tensors[1] == label].mean(0) for label in range(4)])
    ids = ((x @ centres.T).log_softmax(1)[range(len(y)), y]).topk(200).indices
    result = untrain.audit(fit(drop_records(train, ids), 1), train, ids, holdout=holdout, before=model)
    # Whether proxy models replace the holdout set as the control depends on the seed.
    assert next(attack for attack in result.attacks if attack.model == "after" and not attack.calibrated).auc.low > 0.55
    assert result.verdict == "inconclusive"


def test_checks_without_power_do_not_pass():
    train, holdout = TensorDataset(*create_blobs(6000, 1)), TensorDataset(*create_blobs(3000, 2))
    model, retrained = (fit(data, 0, epochs=1, width=8) for data in (train, drop_records(train, range(1000))))
    result = untrain.audit(retrained, train, range(1000), holdout=holdout, before=model)
    membership = next(check for check in result.further if check.name == "membership")
    assert (membership.status, membership.bound < 0.1) == ("no-power", True)
    assert (result.verdict, get_statuses(result)) == ("inconclusive", {"remaining signal": "no-power"})


def test_constant_model_does_not_pass(overfitted):
    model, train, holdout, ids = overfitted
    constant = copy.deepcopy(model)
    nn.init.zeros_(constant[2].weight)
    result = untrain.audit(constant, train, ids, holdout=holdout, before=model)
    assert result.verdict not in PASSES
    assert result.damage.damaged


def test_relearning_detects_weights_behind_a_gate(overfitted):
    model, train, holdout, ids = overfitted

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.old, self.new = copy.deepcopy(model), fit(drop_records(train, ids), 1)
            self.gate = nn.Parameter(torch.tensor(0.0))

        def forward(self, x):
            return self.new(x) * (1 + self.gate) if self.gate == 0 else self.old(x)

    result = untrain.audit(Gated(), train, ids, holdout=holdout, before=model)
    assert get_statuses(result) == {
        "membership": "clear",
        "relapse": "leak",
        "remaining signal": "leak",
        "tensors": "unsettled",
    }
    assert result.verdict == "leaks"


def test_missing_holdout_warns_and_blocks_a_pass(canaries):
    with pytest.warns(untrain.UntrainWarning, match="no holdout"):
        result = untrain.audit(canaries.retrained, canaries.train, canaries.ids, before=canaries.model)
    assert result.verdict == "inconclusive"
    assert set(get_statuses(result).values()) == {"not-run"}


def test_records_of_a_class_missing_from_the_holdout_block_a_pass(overfitted):
    model, train, holdout, ids = overfitted
    incomplete = TensorDataset(*holdout[holdout.tensors[1] != 0])
    with pytest.warns(untrain.UntrainWarning, match="no record with the label 0"):
        result = untrain.audit(fit(drop_records(train, ids), 1), train, ids, holdout=incomplete, before=model)
    assert (result.verdict, get_statuses(result)["unmatched records"]) == ("inconclusive", "not-run")


def narrow_fit(dataset, seed):
    """A bottleneck, which keeps only the directions that the training classes need."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 4))
    return train_in_place(model, *dataset.tensors, 15)


@pytest.fixture(scope="module")
def class_audit():
    train, holdout = TensorDataset(*create_blobs(2000, 1)), TensorDataset(*create_blobs(3000, 2))
    model = narrow_fit(train, 0)
    return model, train, functools.partial(untrain.audit, train=train, ids={"label": 2}, holdout=holdout, before=model)


def test_removed_class_is_tested_by_recall_and_linear_probe(class_audit):
    model, train, audit = class_audit
    assert audit(model).verdict == "leaks"
    result = audit(narrow_fit(drop_records(train, np.flatnonzero(train.tensors[1] == 2)), 1))
    assert get_statuses(result) == {
        "recall of class 2": "clear",
        "relapse of class 2": "clear",
        "probe of class 2": "unsettled",
    }
    assert result.verdict == "inconclusive"
    assert not result.damage.damaged
    assert result.damage.classes["2"].recall.after.value == 0


def test_linear_probe_detects_a_suppressed_logit(class_audit):
    model, _, audit = class_audit
    suppressed = copy.deepcopy(model)
    suppressed[4].bias.data[2] = -1e4
    assert audit(suppressed).verdict == "inconclusive"
    result = audit(suppressed, fit=narrow_fit, options=untrain.Options(references=12))
    assert get_statuses(result)["recall of class 2"] == "clear"
    assert (get_statuses(result)["probe of class 2"], result.verdict) == ("leak", "leaks")


@pytest.mark.parametrize(
    ("invalid_fit", "message"),
    [
        (lambda data, seed: 1 / 0, "ZeroDivisionError"),
        (lambda data, seed: None, "returned a NoneType"),
        (lambda data, seed: fit(data, seed, 1, width=7), "another architecture"),
        (lambda data, seed: data[0] and create_mlp(32), "read 1 of the 399 records"),
    ],
)
def test_invalid_fit_raises_an_error(small, invalid_fit, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.audit(small.model, small.train, [1], holdout=small.holdout, fit=invalid_fit)


def test_retrain_equals_fit_on_the_retain_set(small):
    result = untrain.forget(
        small.model, small.train, [1, 2], holdout=small.holdout, method="retrain", fit=small.fit, seed=7
    )
    assert have_equal_weights(result.model, small.fit(drop_records(small.train, [1, 2]), 7))
    assert result.audit.verdict == "exact"


def test_fit_that_starts_from_the_trained_model_is_not_exact(overfitted):
    model, train, holdout, ids = overfitted

    def fit_with_warm_start(dataset, seed):
        return train_in_place(copy.deepcopy(model), *dataset.tensors, 1, 1e-4)

    assert (
        untrain.forget(model, train, ids, holdout=holdout, method="retrain", fit=fit_with_warm_start).audit.verdict
        == "leaks"
    )


def test_warm_start_on_atypical_records_is_neither_exact_nor_offered(canaries):
    def fit_with_warm_start(dataset, seed):
        return train_in_place(copy.deepcopy(canaries.model), *dataset.tensors, 1, 1e-4)

    settings = {"holdout": canaries.holdout, "fit": fit_with_warm_start}
    result = untrain.forget(canaries.model, canaries.train, canaries.ids, method="retrain", **settings)
    assert result.audit.verdict == "inconclusive"
    assert untrain.audit(canaries.model, canaries.train, canaries.ids, **settings).retrained is None


def test_retraining_from_the_same_initial_weights_is_exact(canaries):
    result = untrain.forget(
        canaries.model, canaries.train, canaries.ids, holdout=canaries.holdout, method="retrain", fit=fit
    )
    assert result.audit.verdict == "exact"


def test_leak_is_detected_when_fit_ignores_its_seed(canaries, audit):
    result = audit(canaries.model, references=False, fit=lambda dataset, seed: fit(dataset, 42, epochs=20))
    assert result.verdict == "leaks"
    assert "one model for every seed" in result.result.notes[0]


def test_overlap_check_that_could_not_run_blocks_a_pass(overfitted):
    model, train, holdout, ids = overfitted
    augmented = AugmentedDataset(train, lambda: 0.01 * torch.randn(32))
    with pytest.warns(untrain.UntrainWarning, match="cannot be checked for overlap"):
        result = untrain.audit(fit(drop_records(train, ids), 1), augmented, ids, holdout=holdout, before=model)
    assert get_statuses(result) == {"membership": "clear", "relapse": "clear", "overlap": "not-run"}
    assert result.verdict == "inconclusive"


def test_significant_inversion_within_control_bias_blocks_a_pass(small, monkeypatch):
    def evaluate_inversion(context, name, *_):
        check = class_checks.CheckResult(name, class_checks.CheckStatus.UNSETTLED, "Within the bias.", "likeness")
        return class_checks.CheckOutcome(check, "", is_significant=True)

    monkeypatch.setattr(class_checks, "_evaluate_inversion", evaluate_inversion)
    arguments = {"holdout": small.holdout, "method": "approximate", "fit": small.fit}
    audit = untrain.forget(small.model, small.train, {"label": 1}, **arguments).audit
    assert "Within the bias." in [check.finding for check in audit.checks]
    assert audit.verdict != "no-leak-found"
