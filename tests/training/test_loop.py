"""The shared training loop, against optimizers that are stepped by hand."""

import copy

import pytest
import torch
from torch import nn

from untrain.training.loop import MUON_MOMENTUM, Muon, orthogonalize_matrix, run_training_loop


def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values():
    matrix = torch.randn(40, 12, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.2, 1, 12)
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    values = u.T @ orthogonalize_matrix(matrix) @ v.T
    assert torch.allclose(values, values.diag().diag(), atol=1e-4)
    assert 0.6 < values.diag().min() < values.diag().max() < 1.25


def test_muon_updates_a_convolution_by_about_its_learning_rate():
    torch.manual_seed(0)
    weight, unused = nn.Parameter(torch.zeros(8, 4, 3, 3)), nn.Parameter(torch.zeros(2, 2))
    optimizer = Muon([weight, unused], {"lr": 0.1})
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    assert weight.detach().square().mean().sqrt().item() == pytest.approx(0.1, rel=0.3)
    assert torch.allclose(optimizer.state[weight]["momentum"], (1 - MUON_MOMENTUM) * weight.grad)
    assert not unused.any()


def test_loop_is_bit_identical_to_one_optimizer_for_each_tensor():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 1))
    expected, batches = copy.deepcopy(model), torch.randn(20, 4, 5)
    rates = [0.01, 0.01, 0.02, 0.01, 0.02, 0.01]
    factors = [0.5, 1.0, *(remaining / 18 for remaining in range(18, 0, -1))]

    first_weight, *other_weights = expected.parameters()
    optimizers = [Muon([first_weight], {}), *(torch.optim.Adam([weight], fused=True) for weight in other_weights)]
    for batch, factor in zip(batches, factors, strict=True):
        expected.zero_grad()
        expected(batch).square().mean().backward()
        for optimizer, rate in zip(optimizers, rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate * factor
            optimizer.step()

    steps = ([model(batch).square().mean()] for batch in batches)
    peak_rates = dict(zip(model.parameters(), rates, strict=True))
    run_training_loop(peak_rates, steps, len(batches), "Training", 1.0, muon_parameters=[model[0].weight])
    assert all(map(torch.equal, model.parameters(), expected.parameters()))
