"""The calibrated membership attack, on simulated logits."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from untrain.attacks.calibration import MarginSignals, SplitLogits
from untrain.attacks.membership import MembershipAttack
from untrain.models.classifier import compute_margins


def test_margin_follows_its_formula_and_does_not_saturate():
    logits, labels = torch.randn(20, 5, dtype=torch.float64), torch.randint(5, (20,))
    p = logits.softmax(1)[range(20), labels]
    torch.testing.assert_close(compute_margins(logits, labels), (p / (1 - p)).log())
    assert compute_margins(torch.tensor([[500.0, 0.0], [900.0, 0.0]]), torch.tensor([0, 0])).tolist() == [500, 900]


def test_auc_is_the_weighted_mean_of_class_aucs():
    torch.manual_seed(0)
    logits = SplitLogits(torch.randn(60, 3).round(), torch.randn(200, 3).round())
    labels, holdout_labels = torch.randint(3, (60,)), torch.randint(3, (200,))
    forget_margins, holdout_margins = (
        compute_margins(logits.forget.double(), labels).float(),
        compute_margins(logits.holdout.double(), holdout_labels).float(),
    )
    expected = 0
    for label in range(3):
        members, controls = forget_margins[labels == label], holdout_margins[holdout_labels == label]
        expected += (
            len(members) / 60 * roc_auc_score([1] * len(members) + [0] * len(controls), torch.cat([members, controls]))
        )
    all_labels = labels.numpy(), holdout_labels.numpy()
    attack = (
        MembershipAttack(*all_labels, [])
        .attack_model(MarginSignals.from_logits(logits, *all_labels))
        .to_attack("after")
    )
    assert attack.auc.value == pytest.approx(expected)
    assert np.trapezoid(*np.array(attack.roc).T[::-1]) == pytest.approx(expected, abs=0.02)


def simulate_attack(random, n, references, *, boost=0.0, confidence=1.0):
    """Two-class logits of models that share each record's difficulty. The records are far harder than most."""
    difficulty = random.normal(-3, 1, n), random.normal(2, 3, 1500)
    labels = np.ones(n, int), np.ones(1500, int)

    def simulate_signals(offset=0.0, scale=1.0):
        forget, holdout = (level + random.normal(size=len(level)) for level in difficulty)
        logits = SplitLogits(*(torch.tensor(np.column_stack([0 * s, scale * s])) for s in (forget + offset, holdout)))
        return MarginSignals.from_logits(logits, *labels)

    attack = MembershipAttack(*labels, [simulate_signals() for _ in range(references)])
    return attack.attack_model(simulate_signals(boost, confidence))


@pytest.mark.parametrize(("n", "references"), [(1, 4), (5, 4), (100, 4), (100, 2)])
def test_calibration_holds_for_hard_records_and_a_less_confident_model(n, references):
    random = np.random.default_rng(0)
    measurements = [simulate_attack(random, n, references, confidence=0.3).to_measurement() for _ in range(200)]
    assert np.mean([measured.test_gap.p_value < 0.05 for measured in measurements]) < 0.09
    assert np.mean([measured.gap.value for measured in measurements]) == pytest.approx(
        0, abs=0.6 / (200 * n) ** 0.5 + 0.005
    )


@pytest.mark.parametrize("boost", [-1.5, 1.5])
def test_attack_is_two_sided(boost):
    measured = simulate_attack(np.random.default_rng(0), 100, 4, boost=boost).to_measurement()
    assert measured.gap.value * np.sign(boost) > 0.25
    assert measured.test_gap.p_value < 1e-3


def test_opposite_errors_do_not_cancel():
    measured = simulate_attack(np.random.default_rng(0), 200, 4, boost=np.resize([-4, 4], 200)).to_measurement()
    assert abs(measured.gap.value) < 0.05
    assert measured.dispersion_gap.value > 0.3
    assert measured.flagged_gap.lower_bound > 0.5


@pytest.mark.parametrize("references", [0, 4])
def test_recall_on_unseen_records_is_the_stated_fpr(references):
    random, labels = np.random.default_rng(0), np.ones((2, 4000), int)
    *reference_signals, signals = (
        MarginSignals.from_logits(SplitLogits(*torch.tensor(random.normal(size=(2, 4000, 2)))), *labels)
        for _ in range(references + 1)
    )
    attack = MembershipAttack(*labels, reference_signals).attack_model(signals).to_attack("after")
    assert attack.recall.value == pytest.approx(attack.fpr.value, abs=0.015)
    assert attack.fpr.value == pytest.approx(0.05, abs=0.01)
