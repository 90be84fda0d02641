from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import untrain
from support import compute_accuracy, create_mlp, drop_records, have_equal_weights, train_epochs

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def build(seed):
    return create_mlp(16, norm=True)


def update(model, dataset, seed):
    train_epochs(
        model, torch.optim.Adam(model.parameters(), 2e-2), DataLoader(dataset, 16, shuffle=True, drop_last=True), 2
    )


def train_ensemble(train, path):
    return untrain.train_shards(build, update, train, path, shards=3, slices=3, seed=5)


def test_unlearning_is_bit_identical_to_training_on_the_retain_set(small, tmp_path):
    ensemble = train_ensemble(small.train, tmp_path / "shards")
    assert compute_accuracy(ensemble, small.holdout) > 0.85
    first = untrain.forget(ensemble, small.train, [7], holdout=small.holdout)
    assert (first.audit.verdict, first.receipt.method.name) == ("exact", "sisa")
    assert have_equal_weights(first.model, train_ensemble(drop_records(small.train, [7]), tmp_path / "direct"))
    assert sum(map(have_equal_weights, first.model.members, ensemble.members)) == 2
    stale_paths = [artifact.path for artifact in first.receipt.still_held_by if artifact.path]
    assert 1 <= len(stale_paths) == first.receipt.method.details["slices_trained"] <= 3

    first.save(tmp_path / "first")
    for path in stale_paths:
        Path(path).unlink()
    loaded = untrain.load_shards(build, update, tmp_path / "shards", weights=tmp_path / "first")
    second = untrain.forget(loaded, small.train, [100, 200, 300], method="sisa")
    assert have_equal_weights(
        second.model, train_ensemble(drop_records(small.train, [7, 100, 200, 300]), tmp_path / "both")
    )


def test_ensemble_ranks_by_votes_then_by_mean_probability(small, tmp_path):
    ensemble = train_ensemble(small.train, tmp_path / "shards")
    x = 3 * torch.randn(500, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        scores, probabilities = ensemble(x), torch.stack([member(x).softmax(1) for member in ensemble.members])
    votes = np.eye(4)[probabilities.argmax(2)].sum(0)
    assert (votes.max(1) == 1).any()
    assert np.array_equal(
        scores.argmax(1), np.where(votes.max(1) > 1, votes.argmax(1), probabilities.mean(0).argmax(1))
    )
    assert torch.allclose(scores.exp().sum(1), torch.ones(500))


def test_invalid_input_raises_and_writes_no_file(small, tmp_path):
    with pytest.raises(untrain.InputError, match="`update` read 0 of"):
        untrain.train_shards(build, lambda model, dataset, seed: None, small.train, tmp_path / "a")
    with pytest.raises(untrain.InputError, match="fewer shards"):
        untrain.train_shards(build, update, small.train, tmp_path / "b", shards=300)
    assert not list(tmp_path.iterdir())
    with pytest.raises(untrain.InputError, match="train_shards"):
        untrain.forget(small.model, small.train, [0], method="sisa")
