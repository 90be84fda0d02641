"""Preconditioned descent against its formula, and the activation cache against a plain forward pass."""

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from torch import nn

import tiny
from untrain.models import activation_cache
from untrain.models.activation_cache import CachingScorer
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import get_decoder_blocks
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import Example
from untrain.training import preconditioning
from untrain.training.preconditioning import PreconditionedDescent

BATCHES = [[Example((1, 2, 3, 4, 5), 2), Example((1, 2, 4), 1)], [Example((3, 3, 1, 2, 5), 2), Example((3, 3, 4), 1)]]


@pytest.mark.parametrize("block_width", [6, 3])
def test_a_step_follows_the_formula(monkeypatch, block_width):
    monkeypatch.setattr(preconditioning, "MAX_BLOCK_WIDTH", block_width)
    monkeypatch.setattr(preconditioning, "MAX_RELATIVE_CHANGE", 100.0)
    rng, layer = np.random.default_rng(0), nn.Linear(6, 3, bias=False, dtype=torch.float64)
    inputs, gradient = rng.normal(size=(20, 6)), rng.normal(size=(3, 6))
    blocks = [x.T @ x for x in np.split(inputs, 6 // block_width, axis=1)]
    initial, layer.weight.grad = layer.weight.detach().numpy().copy(), torch.tensor(gradient)
    PreconditionedDescent({layer: list(map(torch.tensor, blocks))}).step(loss=1.5, step_size=0.5)

    ridges = [
        preconditioning.INPUT_RIDGE * np.diag(block.diagonal() + 1e-3 * block.diagonal().mean()) for block in blocks
    ]
    whitened = gradient @ np.linalg.inv(block_diag(*np.add(blocks, ridges)))
    moment = whitened @ gradient.T
    direction = np.linalg.solve(moment + preconditioning.OUTPUT_RIDGE * moment.diagonal().mean() * np.eye(3), whitened)
    change = layer.weight.detach().numpy() - initial
    np.testing.assert_allclose(change, -0.5 * 1.5 * direction / (direction * gradient).sum())


def test_a_vanishing_gradient_does_not_make_the_step_unbounded():
    layer = nn.Linear(6, 3, bias=False)
    initial, layer.weight.grad = layer.weight.detach().clone(), torch.full((3, 6), 1e-8)
    PreconditionedDescent({layer: [torch.eye(6)]}).step(loss=1.5, step_size=2.0)
    relative_change = (layer.weight.detach() - initial).norm() / initial.norm()
    assert float(relative_change) == pytest.approx(preconditioning.MAX_RELATIVE_CHANGE, rel=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2, sliding and capped", "bloom"])
@pytest.mark.parametrize("max_bytes", [0, 1 << 20])
def test_cached_activations_give_the_plain_logits_after_an_update(monkeypatch, name, max_bytes):
    monkeypatch.setattr(activation_cache, "MAX_CACHE_BYTES", max_bytes)
    model = LanguageModel.from_model(tiny.create_model(name), tiny.create_tokenizer())
    plain, caching = SequenceScorer(model, 32), CachingScorer(model, 32, 1, checkpointing=False)
    calls = []
    get_decoder_blocks(caching.module)[0].mlp.register_forward_hook(lambda *_: calls.append(None))
    for _ in range(2):
        for batch in BATCHES:
            assert torch.equal(caching.forward(batch)[0], plain.forward(batch)[0])
        for weight in get_decoder_blocks(model.module)[1].parameters():
            weight.data.mul_(1.1)
    assert len(calls) == (2 if max_bytes else 4)


def test_the_cache_is_disabled_where_blocks_share_state():
    module = tiny.create_model()
    first, second = get_decoder_blocks(module)
    state = {}
    first.mlp.register_forward_hook(lambda _, inputs, output: state.update(output=output))
    second.mlp.register_forward_hook(lambda _, inputs, output: output + state["output"])
    model = LanguageModel.from_model(module, tiny.create_tokenizer())
    plain, caching = SequenceScorer(model, 32), CachingScorer(model, 32, 1, checkpointing=False)
    actual = [caching.forward(batch)[0] for batch in BATCHES * 2]
    assert all(torch.equal(logits, plain.forward(batch)[0]) for logits, batch in zip(actual, BATCHES * 2, strict=True))
