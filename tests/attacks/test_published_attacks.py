"""LiRA, RMIA, U-LiRA, the shadow attack and inversion."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from support import fit, train_in_place
from untrain import Options
from untrain.attacks.likelihood_ratio import (
    Gaussians,
    compute_lira_scores,
    compute_rmia_scores,
    compute_ulira_scores,
    sample_membership_masks,
)
from untrain.utils.seeding import use_seed

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def get_all_checks(audit):
    return {check.name: check for check in (*audit.checks, *audit.further)}


@pytest.mark.parametrize("models", [8, 64])
def test_lira_is_a_gaussian_ratio_with_pooled_variance_below_64_models(models):
    random = np.random.default_rng(0)
    with use_seed(0):
        is_member = sample_membership_masks(models, 5)
    signals, observed = random.normal(3 * is_member, np.arange(1, 6)), random.normal(size=5)

    def compute_log_density(mask):
        by_record = [signals[mask[:, record], record] for record in range(5)]
        variances = np.var(by_record, axis=1, ddof=1)
        return norm.logpdf(
            observed, np.mean(by_record, axis=1), np.sqrt(variances if models == 64 else variances.mean())
        )

    actual = compute_lira_scores(
        observed, Gaussians.from_signals(signals, is_member), Gaussians.from_signals(signals, ~is_member)
    )
    assert actual == pytest.approx(compute_log_density(is_member) - compute_log_density(~is_member))


def test_rmia_follows_its_formula():
    signals, *references = np.random.default_rng(0).normal(0, 3, (4, 9))
    expected = expit(signals) / (0.65 * expit(references).mean(0) + 0.35)
    assert np.exp(compute_rmia_scores(signals, np.array(references), 0.3)) == pytest.approx(expected)


@pytest.mark.parametrize("shift", [0, 1.5])
def test_u_lira_detects_shifts_in_opposite_directions(shift):
    random = np.random.default_rng(0)
    with use_seed(0):
        is_member = sample_membership_masks(40, 200)
    signals = random.normal(0, 5, 200) + random.normal(shift * is_member * random.choice([-1, 1], 200))
    assert roc_auc_score(is_member.ravel(), signals.ravel()) == pytest.approx(0.5, abs=0.02)
    auc = roc_auc_score(is_member.ravel(), compute_ulira_scores(signals, is_member).ravel())
    assert auc == pytest.approx(norm.cdf(shift / 2**0.5), abs=0.025)


def test_every_attack_detects_canaries_without_false_leaks(canaries):
    def audit(model):
        settings = {"holdout": canaries.holdout, "before": canaries.model, "options": Options(shadows=4)}
        return untrain.audit(model, canaries.train, canaries.ids, fit=canaries.fit, **settings)

    leaking, retrained = audit(canaries.model), audit(canaries.retrained)
    assert retrained.verdict == "no-leak-found"
    for attack in ("LiRA", "RMIA", "online LiRA", "shadow attack"):
        assert get_all_checks(leaking)[f"membership by {attack}"].status == "leak"
        assert abs(get_all_checks(retrained)[f"membership by {attack}"].gap.value) < 0.08


def test_skipped_attack_is_listed_with_its_reason(small):
    checks = get_all_checks(untrain.audit(small.model, small.train, [0], holdout=small.holdout, fit=small.fit))
    assert (checks["shadow attack"].status, "--shadows" in checks["shadow attack"].finding) == ("not-run", True)
    ids = TensorDataset(torch.randint(50, (200, 8), generator=torch.Generator().manual_seed(0)), torch.arange(200) % 3)
    model = nn.Sequential(nn.EmbeddingBag(50, 4), nn.Linear(4, 3))
    checks = get_all_checks(untrain.audit(model, ids, {"label": 1}))
    assert (checks["inversion"].status, "token ids" in checks["inversion"].finding) == ("not-run", True)


def create_bar_images(n, seed):
    """Each class is a bright bar at its own height."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(4, (n,), generator=generator)
    return 0.5 * torch.rand(n, 1, 12, 12, generator=generator) + (torch.arange(12) // 3 == y[:, None])[
        :, None, :, None
    ], y


def fit_bars(dataset, seed):
    torch.manual_seed(seed)
    return train_in_place(
        nn.Sequential(nn.Flatten(), nn.Linear(144, 16), nn.ReLU(), nn.Linear(16, 4)), *dataset.tensors, 4
    )


def test_inversion_reconstructs_a_class_with_a_suppressed_logit(tmp_path):
    train, holdout = TensorDataset(*create_bar_images(600, 1)), TensorDataset(*create_bar_images(400, 2))
    model = fit_bars(train, 0)
    suppressed = copy.deepcopy(model)
    suppressed[3].bias.data[2] = -1e3

    def audit(**options):
        settings = {"holdout": holdout, "before": model, "fit": fit_bars, "options": Options(references=8, **options)}
        return untrain.audit(suppressed, train, {"label": 2}, **settings)

    plain, shown = audit(), audit(show_content=True)
    check = get_all_checks(plain)["inversion of class 2"]
    assert (check.status, plain.verdict, plain.pictures) == ("leak", "leaks", [])
    assert check.after.value > 0.8
    assert check.gap.low < check.gap.value < check.gap.high
    rows = np.asarray(Image.open(io.BytesIO(shown.pictures[1].png))).mean(1)
    assert set(rows.argsort()[-3:]) == {6, 7, 8}
    assert "data:image/png" in (shown.save(tmp_path / "shown") / "report.html").read_text()
    assert "data:image/png" not in (plain.save(tmp_path / "plain") / "report.html").read_text()


def test_proxy_models_replace_reference_models(canaries):
    def audit(model):
        return untrain.audit(model, canaries.train, canaries.ids, holdout=canaries.holdout, before=canaries.model)

    partly_retrained = fit(TensorDataset(*canaries.train[100:]), 3)
    assert [audit(model).verdict for model in (canaries.model, canaries.retrained)] == ["leaks", "no-leak-found"]
    result = audit(partly_retrained)
    assert (result.control, result.verdict) == ("short training", "leaks")


def test_proxy_models_with_a_shared_frozen_layer_are_no_control(canaries):
    model = copy.deepcopy(canaries.model)
    model[0].requires_grad_(False)
    audit = untrain.audit(model, canaries.train, canaries.ids, holdout=canaries.holdout, before=canaries.model)
    assert (audit.control, audit.verdict) == ("holdout", "inconclusive")
