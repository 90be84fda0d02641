"""The guard around torch's private oneDNN operators."""

import pytest
import torch
from torch import nn

from untrain.models import causal_lm

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="needs oneDNN on an x86 CPU",
)


@pytest.fixture(autouse=True)
def _clear_probe_cache():
    causal_lm._has_working_onednn_operators.cache_clear()
    yield
    causal_lm._has_working_onednn_operators.cache_clear()


def raise_missing_operator(*_):
    raise AttributeError("'_OpNamespace' 'mkldnn' object has no such attribute")


@pytest.mark.parametrize("spare_bytes", [0, 1 << 20])
@torch.no_grad()
def test_onednn_linear_equals_default_linear(spare_bytes):
    layer, x = nn.Linear(256, 256), torch.randn(2, 3, 256)
    expected, random_state = layer(x), torch.get_rng_state()
    assert causal_lm.enable_onednn_linears(layer, spare_bytes) == min(spare_bytes, layer.weight.nbytes)
    assert "forward" in vars(layer)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize(
    ("operator", "replacement"),
    [
        ("_linear_pointwise", raise_missing_operator),
        ("_reorder_linear_weight", raise_missing_operator),
        ("_linear_pointwise", lambda x, *_: torch.zeros_like(x)),
        ("_reorder_linear_weight", lambda weight, _: weight.T.contiguous()),
    ],
)
def test_broken_operator_is_probed_once_and_default_linear_is_kept(monkeypatch, operator, replacement):
    calls, layer = [], nn.Linear(256, 256)
    monkeypatch.setattr(torch.ops.mkldnn, operator, lambda *args: calls.append(args) or replacement(*args))
    assert [causal_lm.enable_onednn_linears(layer, 1 << 20) for _ in range(2)] == [0, 0]
    assert "forward" not in vars(layer)
    assert len(calls) == 1
