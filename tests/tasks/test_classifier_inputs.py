"""The formats of models, outputs and records that a classifier request accepts."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from support import AugmentedDataset, compute_accuracy, create_blobs, create_mlp, have_equal_weights, train_in_place
from untrain.data import dataset


@pytest.fixture(scope="module", params=["auto", "approximate"])
def method(request):
    return request.param


@pytest.fixture(scope="module")
def forget(method):
    """Return a `forget` that fails on a fallback: `auto` must retrain, and `approximate` must need one attempt."""

    def run_forget(model, train, holdout, approximate_budget=6, **changes):
        budget = approximate_budget if method == "approximate" else None
        arguments = {"holdout": holdout, "method": method, "budget": budget, "max_damage": 0.5} | changes
        result = untrain.forget(model, train, [1, 2], **arguments)
        if arguments["method"] == "auto":
            assert result.receipt.method.name == "retrain", result.result.inexact_reason
        else:
            assert len(result.receipt.method.details["attempts"]) == 1
        return result

    return run_forget


@pytest.fixture(scope="module")
def baseline(forget, small):
    return forget(small.model, small.train, small.holdout)


class OutputWrapper(nn.Module):
    def __init__(self, inner, transform):
        super().__init__()
        self.inner, self.transform = copy.deepcopy(inner), transform

    def forward(self, x):
        return self.transform(self.inner(x))


OUTPUTS = {
    "softmax": lambda logits: logits.softmax(1),
    "log softmax": lambda logits: logits.log_softmax(1),
    "object": lambda logits: SimpleNamespace(logits=logits),
    "dict": lambda logits: {"logits": logits},
    "tuple": lambda logits: (logits, None),
    "features first": lambda logits: (logits.flip(1).repeat(1, 3), logits),
    "unit axes": lambda logits: logits[:, :, None, None],
}


@pytest.mark.parametrize("output", OUTPUTS)
def test_every_output_format_gives_the_same_signals(forget, small, baseline, output):
    expected = baseline.audit.records
    actual = forget(OutputWrapper(small.model, OUTPUTS[output]), small.train, small.holdout).audit.records
    assert [record.before.signal for record in actual] == pytest.approx(
        [record.before.signal for record in expected], abs=0.002
    )


@pytest.mark.parametrize("activation", [lambda logits: logits, torch.sigmoid])
def test_single_output_is_read_as_two_classes(forget, small, activation):
    model = OutputWrapper(small.model, lambda logits: activation(logits[:, 0] - logits[:, 1:].logsumexp(1)))
    train, holdout = (TensorDataset(x, (y == 0).float()) for x, y in (small.train.tensors, small.holdout.tensors))
    expected = ((small.model(holdout.tensors[0]).softmax(1)[:, 0] > 0.5) == holdout.tensors[1]).float().mean()
    damage = forget(model, train, holdout).damage
    assert damage.accuracy.before.value == pytest.approx(float(expected))
    assert damage.accuracy.after.value > 0.85


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtype_is_preserved_and_used_in_the_audit(forget, small, dtype):
    result = forget(copy.deepcopy(small.model).to(dtype), small.train, small.holdout)
    assert {weight.dtype for weight in result.model.parameters()} == {dtype}
    x, y = small.holdout.tensors
    assert result.damage.accuracy.after.value == pytest.approx(
        compute_accuracy(result.model, TensorDataset(x.to(dtype), y))
    )


RECORDS = {
    "numpy": lambda x, y: (x.numpy(), np.int32(y)),
    "lists": lambda x, y: [x.tolist(), int(y)],
    "dict": lambda x, y: {"image": x, "target": y, "note": None},
    "one-hot": lambda x, y: (x, nn.functional.one_hot(y, 4).float()),
    "extra field": lambda x, y: (x, y, "someone"),
}


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("record_format", RECORDS)
def test_every_record_format_gives_the_same_model(forget, small, baseline, record_format, is_cached, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_CACHE_BYTES", 1 << 30 if is_cached else 0)
    train, holdout = ([RECORDS[record_format](x, y) for x, y in data] for data in (small.train, small.holdout))
    assert forget(small.model, train, holdout).receipt.model_after == baseline.receipt.model_after


class TokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = (
            nn.Embedding(20, 8, sparse=True),
            nn.GRU(8, 8, batch_first=True),
            nn.Linear(8, 2),
        )
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, input_ids, attention_mask=None, labels=None):
        assert labels is None
        assert attention_mask is not None
        return self.head((self.gru(self.embed(input_ids))[0] * attention_mask[..., None]).sum(1) * self.scale)


def test_variable_length_inputs_use_the_schema_collate(forget):
    generator = np.random.default_rng(0)
    sequences = [torch.tensor(generator.integers(1, 20, generator.integers(8, 14))) for _ in range(700)]
    rows = [{"input_ids": ids, "labels": int((ids == 7).any())} for ids in sequences]

    def collate(batch):
        ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in batch], batch_first=True)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.tensor([row["labels"] for row in batch])}

    torch.manual_seed(0)
    result = forget(
        TokenClassifier(), rows[:500], rows[500:], schema=untrain.Schema(collate=collate), approximate_budget=12
    )
    assert result.damage.accuracy.after.value > 0.9
    with pytest.raises(untrain.InputError, match="collate"):
        forget(TokenClassifier(), rows[:500], rows[500:])


@pytest.mark.filterwarnings("ignore:Only one of")
def test_copies_are_found_under_augmentation(forget, small):
    x, y = (tensor.clone() for tensor in small.train.tensors)
    x[300] = x[1]
    with pytest.warns(untrain.UntrainWarning, match="copies of 1 record"):
        forget(small.model, AugmentedDataset(TensorDataset(x, y), lambda: torch.randn(32)), small.holdout)


def test_nondeterministic_records_are_rejected(forget, small):
    with pytest.raises(untrain.InputError, match="without its random transforms"):
        forget(small.model, AugmentedDataset(small.train, np.random.default_rng(0).random), small.holdout)


def test_batch_norm_statistics_exclude_the_forget_set(forget):
    x, y = create_blobs(600, 1)
    x[1:3] += 1000
    torch.manual_seed(0)
    model = train_in_place(nn.Sequential(nn.BatchNorm1d(32), *create_mlp(16)), x, y, 5)
    result = forget(model, TensorDataset(x, y), TensorDataset(*create_blobs(300, 2)), approximate_budget=20)
    assert model[0].running_var.min() > 100
    torch.testing.assert_close(result.model[0].running_var, x[3:].var(0), rtol=0.2, atol=0)
    assert result.model[0].momentum == 0.1


def test_frozen_backbone_keeps_its_statistics(small, method):
    torch.manual_seed(0)
    model = train_in_place(create_mlp(32, norm=True), *small.train.tensors, 5)
    model[:2].requires_grad_(False)
    result = untrain.forget(model, small.train, [1, 2], holdout=small.holdout, method=method)
    assert result.receipt.method.name == "approximate"  # no `base` explains the frozen tensors
    torch.testing.assert_close(result.model[:2].state_dict(), model[:2].state_dict(), rtol=0, atol=0)
    assert any("frozen BatchNorm" in artifact.what for artifact in result.receipt.still_held_by)


def test_model_frozen_for_inference_is_retrained_but_not_approximated(small):
    model = copy.deepcopy(small.model).requires_grad_(False)
    result = untrain.forget(model, small.train, [1, 2], holdout=small.holdout)
    assert result.audit.verdict == "exact"
    assert not any(map(torch.equal, result.model.parameters(), model.parameters()))
    with pytest.raises(untrain.InputError, match="Every weight of the model is frozen"):
        untrain.forget(model, small.train, [1, 2], holdout=small.holdout, method="approximate")


class MaskedInputModel(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = copy.deepcopy(inner)

    def forward(self, x=None, mask=None):
        self.last_output = self.inner(x * mask)
        return self.last_output.squeeze()


class DictInputModel(MaskedInputModel):
    def forward(self, batch):
        return super().forward(batch["a"], batch["b"])


def test_additional_inputs_are_passed_to_the_model(forget, method, small, baseline):
    def assert_matches_baseline(damage):
        # Retraining orders the rows by their content, which differs here, so it trains other weights.
        assert method == "auto" or damage == baseline.damage
        assert damage.accuracy.before == baseline.damage.accuracy.before
        assert damage.accuracy.after.value == pytest.approx(baseline.damage.accuracy.after.value, abs=0.02)

    masked = [TensorDataset(x / 2, torch.full_like(x, 2), y) for x, y in (small.train.tensors, small.holdout.tensors)]
    model = MaskedInputModel(small.model)
    model(*masked[0][:5][:2])  # it now stores a tensor with a grad_fn
    assert_matches_baseline(forget(model, *masked).damage)
    assert len(untrain.forget(model, masked[0], [7], holdout=masked[1]).audit.records) == 1
    rows = [[{"a": a, "b": b, "y": y} for a, b, y in data] for data in masked]
    assert_matches_baseline(forget(DictInputModel(small.model), *rows, schema=untrain.Schema(inputs=["a", "b"])).damage)


def test_id_column_is_never_used_as_the_label(forget, small):
    train, holdout = (
        TensorDataset(x, torch.arange(len(y)) % 4, y) for x, y in (small.train.tensors, small.holdout.tensors)
    )
    assert forget(small.model, train, holdout, schema=untrain.Schema(id=1)).damage.accuracy.before.value > 0.9


def test_forget_works_under_inference_mode(forget, small):
    model = copy.deepcopy(small.model)
    with torch.inference_mode():
        assert forget(model, small.train, small.holdout).damage.accuracy.after.value > 0.9
    assert have_equal_weights(model, small.model)


@pytest.mark.parametrize("flatten", [lambda x: x.view(len(x), -1), lambda x: x.flatten(1)])
def test_convolution_weights_keep_their_memory_format(forget, small, flatten):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 8, 3, padding=1), nn.ReLU())
    result = forget(nn.Sequential(OutputWrapper(body, flatten), nn.Linear(128, 4)), small.train, small.holdout)
    assert result.damage.accuracy.after.value > 0.85
    assert all(weight.is_contiguous() for weight in result.model.parameters())
