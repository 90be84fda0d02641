"""Models that train differently from how they predict: another output scale, sparse gradients, or Opacus."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain
from support import compute_accuracy, create_mlp, have_equal_weights, train_epochs
from untrain.data.dataset import Records
from untrain.models.classifier_inspection import inspect_model


class TwoHeads(nn.Module):
    def __init__(self, body, train_head, eval_head):
        super().__init__()
        self.body, self.train_head, self.eval_head = copy.deepcopy(body), train_head, eval_head

    def forward(self, x):
        return (self.train_head if self.training else self.eval_head)(self.body(x))


HEADS = {
    "logits": lambda logits: logits,
    "softmax": lambda logits: logits.softmax(1),
    "log_softmax": lambda logits: logits.log_softmax(1),
    "features first": lambda logits: (logits.repeat(1, 2), logits),
    "auxiliary output": lambda logits: (logits.softmax(1), logits.mean(1)),
}
BINARY_HEADS = {
    "logit": lambda logits: logits[:, 1] - logits[:, 0],
    "sigmoid": lambda logits: (logits[:, 1] - logits[:, 0]).sigmoid(),
    "two columns": lambda logits: logits[:, :2].softmax(1),
}


@pytest.mark.parametrize(("heads", "class_count"), [(HEADS, 4), (BINARY_HEADS, 2)])
def test_loss_is_cross_entropy_of_the_logits_in_both_modes(small, heads, class_count):
    x, y = small.train.tensors[0], small.train.tensors[1] % class_count
    expected = nn.functional.cross_entropy(small.model(x)[:, :class_count], y)
    records = Records(TensorDataset(x, y), "training data", untrain.Schema(), small.model.forward)
    for train_head in heads.values():
        for eval_head in heads.values():
            classifier = inspect_model(TwoHeads(small.model, train_head, eval_head), records, "model")
            for is_training in (True, False):
                classifier.module.train(is_training)
                torch.testing.assert_close(
                    classifier.loss(records.batch(np.arange(len(y)))), expected, rtol=1e-3, atol=0
                )


class FunctionalEmbedding(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.weight, self.sparse = nn.Parameter(torch.randn(30, 8)), sparse

    def forward(self, tokens):
        return nn.functional.embedding(tokens, self.weight, sparse=self.sparse).mean(1)


@pytest.fixture(scope="module")
def token_data():
    tokens = torch.randint(30, (120, 8), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens, tokens[:, 0] % 2)


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
@pytest.mark.parametrize("kind", [lambda sparse: nn.EmbeddingBag(30, 8, sparse=sparse), FunctionalEmbedding])
@pytest.mark.parametrize("method", ["auto", "approximate", "salun", "ssd", "scrub", "neggrad+", "amnesiac", "rewind"])
def test_sparse_gradients_give_the_weights_of_dense_gradients(token_data, kind, method, tmp_path):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        model, path = nn.Sequential(kind(sparse), nn.Linear(8, 2)), tmp_path / f"sparse-{sparse}"
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with untrain.record(model, optimizer, DataLoader(token_data, 20), path, watch=[110]) as run:
            train_epochs(model, optimizer, run.loader, 2)
        arguments = {} if method == "auto" else {"budget": 1, "ledger": path}
        results.append(untrain.forget(model, token_data, [110], method=method, **arguments).model)
        assert results[-1][0].sparse is sparse
    torch.testing.assert_close(results[1].state_dict(), results[0].state_dict(), atol=1e-3, rtol=0)


def make_private(dataset, batch_size, **options):
    from opacus import PrivacyEngine

    torch.manual_seed(0)
    model = create_mlp(16)
    private_model, optimizer, *_, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.5),
        data_loader=DataLoader(dataset, batch_size),
        noise_multiplier=0.3,
        max_grad_norm=1.0,
        **options,
    )
    return (private_model if isinstance(private_model, nn.Module) else model), optimizer, loader


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
@pytest.mark.parametrize(
    "options", [{}, {"wrap_model": False}, *({"grad_sample_mode": mode} for mode in ("functorch", "ew"))]
)
@pytest.mark.parametrize("method", ["auto", "approximate"])
def test_opacus_model_is_recorded_and_unlearned(small, options, method, tmp_path):
    expected, optimizer, loader = make_private(small.train, 40, **options)
    train_epochs(expected, optimizer, loader, 2)
    model, optimizer, loader = make_private(small.train, 40, **options)
    with untrain.record(model, optimizer, loader, tmp_path / "run") as run:
        train_epochs(model, optimizer, run.loader, 2)
    assert have_equal_weights(model, expected)

    arguments = {"holdout": small.holdout, "method": method, "ledger": tmp_path / "run", "budget": 8}
    result = untrain.forget(model, small.train, range(20), **arguments)
    assert any("not differentially private" in note for note in result.notes)
    assert result.model.state_dict().keys() == model.state_dict().keys()
    reloaded = create_mlp(16)
    reloaded.load_state_dict(
        {name.removeprefix("_module."): value for name, value in result.model.state_dict().items()}
    )
    assert result.damage.accuracy.after.value == pytest.approx(compute_accuracy(reloaded, small.holdout))
    assert result.damage.accuracy.after.value > 0.8
    audit = untrain.audit(result.model, small.train, range(20), holdout=small.holdout, before=model)
    assert audit.damage.accuracy == result.damage.accuracy
    assert have_equal_weights(model, expected)
    train_epochs(model, optimizer, loader, 1)  # the caller's hooks are intact
    assert not have_equal_weights(model, expected)


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
@pytest.mark.parametrize("ids", [None, 2])
def test_ledger_lists_poisson_batches_including_empty_ones(small, ids, tmp_path):
    model, optimizer, loader = make_private(TensorDataset(*small.train[:20], torch.arange(20)), 1)
    expected = []
    with untrain.record(model, optimizer, loader, tmp_path / "run", watch=[3], ids=ids) as run:
        for x, y, indices in run.loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            expected.append(indices.tolist())
    assert [] in expected
    assert [untrain.Ledger(tmp_path / "run").records_in(step) for step in range(20)] == expected
