import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import support
import untrain


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    x, y = support.create_blobs(600, 1)
    x[:20, 0], y[:20] = 8, 0
    torch.manual_seed(0)
    train, ledger = TensorDataset(x, y), tmp_path_factory.mktemp("run") / "ledger"
    model = support.train_with_ledger(support.create_mlp(32, norm=True), train, ledger, None, epochs=6).eval()
    queries, query_labels = support.create_blobs(60, 2)
    queries[:, 0] = 8
    return model, train, TensorDataset(queries, query_labels), ledger


def test_plain_influence_matches_per_sample_gradient_products(poisoned):
    model, train, queries, path = poisoned
    ledger, restored, y_pred = untrain.Ledger(path), copy.deepcopy(model), model(queries.tensors[0]).argmax(1)

    def compute_gradient(x, y):
        loss = nn.functional.cross_entropy(restored(x[None]), y[None])
        return torch.cat([tensor.flatten() for tensor in torch.autograd.grad(loss, list(restored.parameters()))])

    expected = 0
    for index in (i for i, checkpoint in enumerate(ledger.manifest.checkpoints) if checkpoint.step):
        restored.load_state_dict(ledger.checkpoint(index))
        query_gradients = torch.stack([compute_gradient(queries[i][0], y_pred[i]) for i in range(2)])
        expected += 1e-2 * query_gradients @ torch.stack([compute_gradient(*train[i]) for i in range(60)]).T
    result = untrain.influence(model, train, [queries[0], queries[1]], ledger=path, each=True, plain=True)
    np.testing.assert_allclose([result.each[i][:60] for i in range(2)], expected, atol=0.03 * expected.abs().max())
    summed = untrain.influence(model, train, [queries[0], queries[1]], ledger=path, plain=True)
    np.testing.assert_allclose(summed.values, result.values, atol=0.03 * expected.abs().max())


def test_forgetting_the_most_influential_records_removes_a_backdoor(poisoned):
    model, train, queries, ledger = poisoned
    ids = untrain.influence(model, train, queries, ledger=ledger, wrong_only=True).ids(25)
    assert len(set(ids) & set(range(20))) >= 17
    holdout = TensorDataset(*support.create_blobs(300, 3))
    unlearned = untrain.forget(model, train, ids, holdout=holdout).model
    assert support.compute_accuracy(unlearned, queries) > support.compute_accuracy(model, queries) + 0.2
    with pytest.raises(untrain.InputError, match="not the one that the list of ids was made from"):
        untrain.forget(model, TensorDataset(*(tensor.roll(1, 0) for tensor in train.tensors)), ids, holdout=holdout)


def test_embeddings_carry_the_record_fingerprints(poisoned):
    model, train, queries, _ = poisoned
    x = untrain.embed(model, train)
    np.testing.assert_allclose(x, model[:-1](train.tensors[0]).detach(), atol=1e-5)
    result = untrain.value(x, train.tensors[1], validation=(untrain.embed(model, queries), queries.tensors[1]))
    raw_ids = untrain.value(*train.tensors, validation=queries.tensors).ids(600)
    assert set(zip(result.ids(9), result.ids(9).fingerprints, strict=True)) < set(
        zip(raw_ids, raw_ids.fingerprints, strict=True)
    )
