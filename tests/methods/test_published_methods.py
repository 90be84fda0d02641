"""The published methods, against their definitions."""

import copy

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, rel_entr, softmax
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain
from imbalance import create_request
from support import create_blobs, create_mlp, train_epochs
from untrain.methods import SSD, NegGradPlus, Rewind, SalUn, Scrub, ledger_based
from untrain.tasks.classifier.task import create_classifier_job

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

LOGITS, ORIGINAL = np.random.default_rng(0).normal(0, 3, (2, 6, 4))
LABELS = np.array([0, 1, 2, 3, 0, 1])
NLL = -log_softmax(LOGITS, 1)[range(6), LABELS]


def compute_gradients(model, x, y):
    return torch.autograd.grad(nn.functional.cross_entropy(model(x), y), list(model.parameters()))


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def test_neggrad_plus_follows_its_formula():
    loss = NegGradPlus(alpha=0.9).loss(torch.tensor(LOGITS), torch.tensor(LABELS), torch.arange(6) >= 4)
    assert loss.item() == pytest.approx(0.9 * NLL[:4].mean() - 0.1 * NLL[4:].mean())


def test_scrub_follows_its_formula():
    divergence = 16 * rel_entr(softmax(ORIGINAL / 4, 1), softmax(LOGITS / 4, 1)).sum(1).mean()
    arguments = [torch.tensor(array) for array in (LOGITS, ORIGINAL, LABELS)]
    assert Scrub().loss(*arguments, forgotten=True).item() == pytest.approx(-divergence)
    assert Scrub().loss(*arguments, forgotten=False).item() == pytest.approx(0.99 * NLL.mean() + 0.001 * divergence)


@pytest.mark.parametrize(
    "method", [NegGradPlus(), Scrub(rate=0.05), SalUn(), SSD(alpha=1.5, dampening=0.5)], ids=lambda method: method.name
)
def test_method_lowers_recall_of_the_forgotten_class_only(small, method):
    damage = untrain.forget(small.model, small.train, {"label": 2}, holdout=small.holdout, method=method).damage
    assert damage.classes["2"].recall.change.value < -0.5
    assert damage.accuracy.change.value > -0.1


def test_salun_changes_only_the_salient_weights(small):
    magnitudes = flatten_tensors(compute_gradients(small.model, *small.train[:30])).abs()
    result = untrain.forget(small.model, small.train, range(30), method=SalUn(share=0.3, epochs=2))
    is_changed = flatten_tensors(result.model.parameters()) != flatten_tensors(small.model.parameters())
    assert is_changed.float().mean() == pytest.approx(0.3, abs=0.002)
    assert magnitudes[is_changed].min() >= magnitudes[~is_changed].max() * 0.999


def test_ssd_dampens_by_the_ratio_of_importances(small):
    train = TensorDataset(*small.train[:64])  # one batch
    forget_fisher, fisher = (
        flatten_tensors(compute_gradients(small.model, *train[:size])).square() for size in (8, 64)
    )
    expected = flatten_tensors(small.model.parameters()) * torch.where(
        forget_fisher > 5 * fisher, (2 * fisher / forget_fisher).clamp_max(1), 1
    )
    result = untrain.forget(small.model, train, range(8), method=SSD(alpha=5, dampening=2))
    assert result.receipt.method.details["weights_dampened"] == (forget_fisher > 5 * fisher).sum() > 100
    assert torch.allclose(flatten_tensors(result.model.parameters()), expected, atol=1e-5)


@pytest.mark.parametrize("adaptive", [False, True])
def test_rewind_estimates_the_effect_of_the_forget_set(tmp_path, adaptive):
    """The control is the same run with a loss of 0 on the forget set."""
    train = TensorDataset(*create_blobs(1000, 1))
    train.tensors[1][:10] = (train.tensors[1][:10] + 1) % 4
    torch.manual_seed(0)
    model = create_mlp(16)
    control = copy.deepcopy(model)

    def create_optimizer(weights):
        return torch.optim.Adam(weights, 2e-4) if adaptive else torch.optim.SGD(weights, 5e-4, 0.8)

    optimizer, control_optimizer = create_optimizer(model.parameters()), create_optimizer(control.parameters())
    with untrain.record(model, optimizer, DataLoader(train, 50), tmp_path / "ledger", checkpoints=8) as run:
        train_epochs(model, optimizer, run.loader, 4)
    for indices in torch.arange(1000).split(50) * 2:
        x, y = train[indices]
        control_optimizer.zero_grad()
        (nn.functional.cross_entropy(control(x), y, reduction="none") * (indices >= 10)).mean().backward()
        control_optimizer.step()
    ledger = untrain.Ledger(tmp_path / "ledger")
    job = create_classifier_job(create_request(model, train, range(10), holdout=None), None, ledger)
    actual = flatten_tensors(ledger_based._estimate_correction(job, ledger, ledger.manifest.optimizer, 2).values())
    expected = flatten_tensors(control.parameters()) - flatten_tensors(
        ledger.checkpoint(2)[name] for name in control.state_dict()
    )
    assert nn.functional.cosine_similarity(actual, expected, 0) > (0.7 if adaptive else 0.95)
    assert actual.norm() / expected.norm() == pytest.approx(1, abs=0.6 if adaptive else 0.15)

    first = untrain.forget(model, train, range(10), ledger=ledger, method=Rewind(), budget=2)
    assert first.receipt.method.details["rewound_to_step"] == 40
    with pytest.raises(untrain.InputError, match="would bring back"):
        untrain.forget(first.model, train, [20], ledger=ledger, method="rewind")
