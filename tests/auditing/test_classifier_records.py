"""A classifier's audit of a few memorized records, against models whose state is known by construction."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import untrain
from support import corrupt_labels, create_blobs, drop_records, fit
from untrain.auditing import api
from untrain.auditing.classifier import record_checks

IDS = [0, 1, 2, 3, 4]


class MemorizedRecords:
    def __init__(self):
        inputs, labels = create_blobs(500, 11)
        labels[IDS] = corrupt_labels(labels[IDS], 12)
        self.train, self.holdout = TensorDataset(inputs, labels), TensorDataset(*create_blobs(1000, 13))
        self.original, self.retrained = fit(self.train, 0), fit(drop_records(self.train, IDS), 2)
        self._train_reference = functools.cache(functools.partial(fit, drop_records(self.train, IDS)))

    def run_audit(self, model, *, has_fit=True, **overrides):
        settings = {"holdout": self.holdout, "before": self.original, "options": untrain.Options(cache=False)}
        fit_function = (lambda dataset, seed: list(dataset) and self._train_reference(seed)) if has_fit else None
        return untrain.audit(model, self.train, IDS, fit=fit_function, **settings | overrides)


@pytest.fixture(scope="module")
def memorized():
    return MemorizedRecords()


def test_retrained_model_passes_and_every_record_is_removed(memorized):
    audit = memorized.run_audit(memorized.retrained)
    assert audit.verdict == "no-leak-found"
    assert [record.outcome for record in audit.records] == ["removed"] * len(IDS)
    assert all(record.remaining.low < 0 < record.remaining.high for record in audit.records)
    assert abs(audit.remaining.value) < 0.2


@pytest.mark.parametrize("has_fit", [True, False])
def test_untouched_model_keeps_the_whole_signal(memorized, has_fit):
    audit = memorized.run_audit(memorized.original, has_fit=has_fit)
    assert audit.verdict == "leaks"
    assert "removed" not in [record.outcome for record in audit.records]
    assert audit.remaining.value == pytest.approx(1)


@pytest.mark.parametrize("has_fit", [True, False])
def test_one_kept_record_is_the_only_exposed_one(memorized, has_fit):
    audit = memorized.run_audit(fit(drop_records(memorized.train, IDS[1:]), 2), has_fit=has_fit)
    assert audit.verdict == "leaks"
    assert [record.position for record in audit.records if record.outcome == "exposed"] == [0]


@pytest.mark.parametrize(
    ("min_z_score", "expected"),
    [(record_checks.MIN_HEAD_Z_SCORE, "refitted output layer"), (np.inf, "nearly the same features")],
    ids=["new head has power", "new head has no power"],
)
def test_edit_of_the_output_layer_alone_does_not_pass(memorized, monkeypatch, min_z_score, expected):
    monkeypatch.setattr(record_checks, "MIN_HEAD_Z_SCORE", min_z_score)
    model, inputs = copy.deepcopy(memorized.original), memorized.train.tensors[0]
    with torch.no_grad():
        features = model[:-1](inputs)
        directions = torch.linalg.solve(features.T @ features + torch.eye(features.shape[1]), features[IDS].T)
        change = memorized.retrained(inputs[IDS]) - model(inputs[IDS])
        model[-1].weight += (directions @ torch.linalg.solve(features[IDS] @ directions, change)).T
    audit = memorized.run_audit(model)
    assert abs(audit.remaining.value) < 0.2
    assert audit.verdict != "no-leak-found"
    assert expected in audit.reason


def test_records_of_a_model_that_generalizes_have_no_trace(small):
    audit = untrain.audit(small.model, small.train, [1, 2, 3], holdout=small.holdout, before=small.model)
    assert (audit.verdict, {record.outcome for record in audit.records}) == ("inconclusive", {"no-trace"})
    assert "never knew these" in audit.reason


@pytest.mark.parametrize(
    ("select_holdout", "message"),
    [
        (lambda inputs, labels: (inputs[:30], labels[:30]), "has 30 records.*at least 40"),
        (lambda inputs, labels: (255 * inputs, labels), "too unlike them.*at least 40"),
        (lambda inputs, labels: (inputs[labels == 0], labels[labels == 0]), "no record with the label.*at least 40"),
    ],
)
def test_unsuitable_holdout_is_reported_before_any_training(memorized, monkeypatch, select_holdout, message):
    def stop_audit(*_, **__):
        raise InterruptedError

    monkeypatch.setattr(api, "run_audit", stop_audit)
    assert np.any(memorized.train.tensors[1][IDS].numpy() != 0)
    holdout = TensorDataset(*select_holdout(*memorized.holdout.tensors))
    with pytest.warns(untrain.UntrainWarning, match=message), pytest.raises(InterruptedError):
        memorized.run_audit(memorized.original, has_fit=False, holdout=holdout)
