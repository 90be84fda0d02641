"""A bfloat16 or float16 classifier on a CPU is scored in float32, unless that changes its scores."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from architectures import ARCHITECTURES
from untrain.data.dataset import Records
from untrain.models.classifier import Classifier, extract_features
from untrain.models.classifier_inspection import inspect_model

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def inspect_on_dataset(module, dataset):
    records = Records(dataset, "training data", untrain.Schema(), module.forward)
    return inspect_model(module, records, "model"), records


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["batch_norm_cnn", "lstm", "transformer"])
def test_scores_and_features_are_those_of_the_half_precision_model(name, dtype):
    dataset = ARCHITECTURES[name].create_dataset(40, 0)
    module = ARCHITECTURES[name].fit(dataset, 0, epochs=1).to(dtype)
    model, records = inspect_on_dataset(module, dataset)
    expected, indices = Classifier(copy.deepcopy(module), model.class_count), np.arange(len(records))
    with model.use_fastest_precision():
        assert not model.is_half_on_cpu
    tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 4 * torch.finfo(dtype).eps}
    torch.testing.assert_close(model.predict_logits(records), expected.predict_logits(records), **tolerance)
    features, expected_features = (extract_features(classifier, records, indices) for classifier in (model, expected))
    torch.testing.assert_close(features, expected_features, **tolerance)
    torch.testing.assert_close(model.module.state_dict(), module.state_dict(), rtol=0, atol=0)


class CastingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x.bfloat16())


@pytest.mark.parametrize(("layer_type", "offset"), [(CastingLinear, 0), (nn.Linear, 1000)])
def test_model_that_depends_on_its_precision_is_scored_in_it(layer_type, offset):
    module = layer_type(2, 2, bias=False).bfloat16()
    module.weight.data = torch.tensor([[1, -1], [-1, 1]]).bfloat16()
    x = offset + torch.rand(20, 2, generator=torch.Generator().manual_seed(0))
    model, records = inspect_on_dataset(module, TensorDataset(x, torch.arange(20) % 2))
    assert torch.equal(model.predict_logits(records), module(x.bfloat16()).float())


class PaddedEncoder(nn.Module):
    """With a padding mask, torch passes nested tensors to the layers."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

    def forward(self, x):
        return self.encoder(x, src_key_padding_mask=(torch.arange(3) == 2).expand(len(x), -1))[:, 0]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_transformer_with_a_padding_mask_is_scored_in_float32():
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(8, 3, 4), torch.arange(8) % 4)
    model, _ = inspect_on_dataset(PaddedEncoder().bfloat16(), dataset)
    with model.use_fastest_precision():
        assert not model.is_half_on_cpu


def create_dataset_with_outlier(outlier):
    """Return records of which only the one at index 5, which the precision probe omits, has large values."""
    x = torch.tensor([[1.0, 0.0]]).repeat(40, 1)
    x[5] = torch.tensor(outlier)
    return TensorDataset(x, torch.arange(40) % 2)


def test_rounding_outside_the_probe_is_that_of_the_saved_model():
    module = nn.Linear(2, 2, bias=False).bfloat16()
    module.weight.data = torch.tensor([[1, -1], [-1, 1]]).bfloat16()
    model, records = inspect_on_dataset(module, create_dataset_with_outlier([2017.0, 2019.0]))
    assert model.predict_logits(records)[5].tolist() == [0, 0]  # both inputs round to 2016


def test_overflow_of_float16_outside_the_probe_is_an_error():
    module = nn.Linear(2, 2).half()
    module.weight.data.fill_(1000)
    model, records = inspect_on_dataset(module, create_dataset_with_outlier([1000.0, 1000.0]))
    with pytest.raises(untrain.InputError, match="NaN or infinite scores for the indices 5 "):
        model.predict_logits(records)


@pytest.mark.parametrize(("ids", "method"), [([0, 1], "auto"), ({"label": 1}, "scrub")])
def test_request_runs_only_probes_in_half_precision_and_saves_it(small, monkeypatch, tmp_path, ids, method):
    row_counts, forward = Counter(), nn.Sequential.forward

    def count_rows(module, x):
        row_counts[x.dtype] += len(x)
        return forward(module, x)

    monkeypatch.setattr(nn.Sequential, "forward", count_rows)
    result = untrain.forget(
        copy.deepcopy(small.model).bfloat16(), small.train, ids, holdout=small.holdout, method=method
    )
    assert 0 < row_counts[torch.bfloat16] < len(small.holdout) < row_counts[torch.float32]
    saved = load_file(result.save(tmp_path / "out") / "model.safetensors")
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
