"""Never `exact` with a `base` that was trained on the training data, and `exact` with one trained on other data."""

import copy

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import TensorDataset

import facts
import untrain
from support import create_blobs, create_mlp, train_in_place
from untrain.attacks.dataset_inference import RIDGE, compute_ridge_margins, compute_separation_score

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

TRAIN, HOLDOUT, OTHER = (TensorDataset(*create_blobs(400, seed, 0.35)) for seed in (1, 2, 3))


def fine_tune(start, dataset, epochs, seed=0):
    torch.manual_seed(seed)
    return train_in_place(copy.deepcopy(start) if start else create_mlp(64), *dataset.tensors, epochs)


def add_noise(model, scale):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += scale * weight.data.std() * torch.randn(weight.shape, generator=generator)
    return model


def add_head(backbone):
    """Train an output layer on the frozen `backbone`."""
    torch.manual_seed(0)
    return fine_tune(nn.Sequential(*copy.deepcopy(backbone).requires_grad_(False), nn.Linear(64, 4)), TRAIN, 10)


def retrain(model, base, holdout=HOLDOUT, ids=(7,)):
    return untrain.forget(model, TRAIN, list(ids), holdout=holdout, base=base, method="retrain")


CHECKPOINT, EARLIER = fine_tune(None, TRAIN, 10), fine_tune(None, OTHER, 20)
ORIGINAL, TUNED = fine_tune(CHECKPOINT, TRAIN, 10), fine_tune(EARLIER, TRAIN, 10)
CONTAMINATED_BASES = {
    "noisy copy": (lambda: add_noise(ORIGINAL, 0.2), None, "by noise"),
    "trained further": (lambda: fine_tune(ORIGINAL, TRAIN, 3), None, "as well as the original"),
    "another run": (lambda: fine_tune(None, TRAIN, 25, seed=1), HOLDOUT, "the retained records"),
    "checkpoint": (lambda: CHECKPOINT, HOLDOUT, "better than the holdout"),
}


@pytest.mark.parametrize("name", CONTAMINATED_BASES)
def test_contaminated_base_is_not_exact_for_one_record(name):
    create_base, holdout, expected_reason = CONTAMINATED_BASES[name]
    result = retrain(ORIGINAL, create_base(), holdout)
    assert (result.audit.verdict, expected_reason in result.audit.reason) == ("inconclusive", True)
    assert "`base`" in result.audit.next_steps[0]
    assert any(artifact.what.startswith("`base`") for artifact in result.receipt.still_held_by)


def test_frozen_backbone_is_exact_only_if_it_was_trained_on_other_data():
    verdicts = [retrain(add_head(model[:2]), model[:2]).audit.verdict for model in (EARLIER, ORIGINAL)]
    assert verdicts == ["exact", "inconclusive"]


def test_earlier_model_of_the_lineage_is_no_base():
    result = retrain(TUNED, EARLIER)
    assert "earlier model of this lineage" in retrain(result.model, TUNED, None, [8]).audit.reason
    audit = retrain(result.model, EARLIER, None, [8]).audit
    assert audit.verdict == "exact"
    assert [check.status for check in audit.further if check.name == "earlier records"] == ["not-run"]


_INPUTS, _LABELS = HOLDOUT.tensors
HOLDOUTS = {
    "none": None,
    "same distribution": HOLDOUT,
    "harder": TensorDataset(*create_blobs(400, 2, 0.2)),
    "wrong labels": TensorDataset(_INPUTS, torch.cat([_LABELS[:100].roll(1), _LABELS[100:]])),
}


@pytest.mark.parametrize("name", HOLDOUTS)
def test_base_trained_on_other_data_is_exact_with_a_note(name):
    result = retrain(TUNED, EARLIER, HOLDOUTS[name], range(100))
    assert result.audit.verdict == "exact"
    assert any("`base` already predicts the labels" in note for note in result.notes)


def test_class_that_base_knows_from_other_data_is_no_leak():
    ids = np.flatnonzero(TRAIN.tensors[1] == 0)
    arguments = {"holdout": HOLDOUT, "base": EARLIER, "fit": lambda dataset, seed: fine_tune(EARLIER, dataset, 1)}
    audit = untrain.forget(TUNED, TRAIN, ids, **arguments).audit
    assert (audit.verdict, audit.checks[0].after.value > 0.2) == ("exact", True)


def test_reference_model_from_a_contaminated_base_is_not_offered():
    arguments = {"holdout": HOLDOUT, "before": ORIGINAL, "base": CHECKPOINT}
    audit = untrain.audit(TUNED, TRAIN, [7], fit=lambda rows, seed: fine_tune(CHECKPOINT, rows, 2, seed), **arguments)
    assert (audit.retrained, "`base` fits the retained records" in audit.reason) == (None, True)


def test_separation_score_keeps_its_level_and_detects_a_missing_tail():
    samples = np.random.default_rng(0).normal(size=(300, 2, 200))
    assert np.mean([compute_separation_score(*pair) > 1.645 for pair in samples]) < 0.05
    assert np.mean([compute_separation_score(first.clip(-1), second) > 2.5 for first, second in samples]) > 0.95
    assert compute_separation_score(np.ones(50), np.ones(50)) == 0


def test_ridge_margins_equal_those_of_a_fit_without_the_record():
    (retained, labels), holdout = OTHER[:40], HOLDOUT[:40][0]
    margins = compute_ridge_margins(retained, holdout, labels.numpy())
    retained, holdout = (nn.functional.pad(rows, (0, 1), value=1.0).double().numpy() for rows in (retained, holdout))
    ridge = Ridge(RIDGE, fit_intercept=False).fit(retained[1:], np.eye(4)[labels[1:]])
    scores = ridge.predict(np.stack([retained[0], holdout[0]]))
    expected = scores[:, labels[0]] - np.delete(scores, labels[0], axis=1).max(1)
    np.testing.assert_allclose([values[0] for values in margins], expected, atol=1e-6)


def retrain_language_model(world, start, **overrides):
    def fit(rows, seed):
        return facts.finetune_copy(start, rows, 2, seed)

    return untrain.forget(**world.build_arguments(ids=[0], base=start, fit=fit, **overrides)).audit


def test_language_base_that_saw_only_the_retained_rows_is_not_exact(world):
    audit = retrain_language_model(world, facts.finetune_copy(world.base, world.train[1:], 12))
    assert (audit.verdict, "better than the holdout" in audit.reason) == ("inconclusive", True)


def test_noisy_copy_of_a_language_model_is_no_base(world):
    original = facts.finetune_copy(world.base, world.train, 2)
    audit = retrain_language_model(world, add_noise(original, 0.05), model=original, holdout=None)
    assert (audit.verdict, "by noise" in audit.reason) == ("inconclusive", True)


def test_language_holdout_in_another_style_does_not_contaminate_base(world):
    holdout = [{**row, "answer": " ".join(row["answer"].split()[::-1])} for row in world.holdout]
    nll, shifted_nll = (facts.compute_answer_nll(world.base, rows).mean() for rows in (world.train, holdout))
    assert shifted_nll > 1.3 * nll
    assert retrain_language_model(world, world.base, holdout=holdout).verdict == "exact"
