"""A regression or multi-label request keeps the meaning of the model's outputs, and reports the cause of an error."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import Dataset, TensorDataset

import untrain
from untrain.kinds.regression.detection import LARGE_SAMPLE_SIZE
from untrain.kinds.regression.hugging_face import TargetDataReader
from untrain.tasks.registry import resolve_task

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

INPUTS, NOISE = torch.randn(2, 200, 3, generator=torch.Generator().manual_seed(0))
LABELS, VALUES = (INPUTS + 0.5 * NOISE > 0).float(), 100 + 20 * INPUTS[:, :1]


def create_linear(weight, bias):
    layer = nn.Linear(3, len(weight))
    layer.load_state_dict({"weight": weight, "bias": torch.full((len(weight),), bias)})
    return layer


def test_target_of_the_forget_set_does_not_decide_the_loss(tmp_path):
    corrupted, model = LABELS.clone(), create_linear(4 * torch.eye(3), 0.0)
    corrupted[0, 0] = 2
    first, second = (untrain.forget(model, TensorDataset(INPUTS, targets), [0]) for targets in (LABELS, corrupted))
    assert second.receipt.model_after == first.receipt.model_after
    arguments = {"model": nn.Linear(3, 3), "train": TensorDataset(INPUTS, corrupted)}
    assert untrain.verify(second.save(tmp_path / "out"), reproduce=True, **arguments).exit_code == 0


def test_least_squares_fit_of_binary_targets_keeps_its_scale(tmp_path):
    train = TensorDataset(INPUTS, LABELS)
    result = untrain.forget(create_linear(0.4 * torch.eye(3), 0.5), train, [0])
    expected = torch.linalg.lstsq(nn.functional.pad(INPUTS[1:], (0, 1), value=1.0), LABELS[1:]).solution
    torch.testing.assert_close(result.model.weight.detach().T, expected[:3], atol=0.08, rtol=0)
    assert untrain.verify(result.save(tmp_path / "out"), reproduce=True, model=result.model, train=train).exit_code == 0


def test_targets_in_another_order_are_refused():
    with pytest.raises(untrain.InputError, match="indices 0, 2 predict the targets at 2, 0"):
        untrain.forget(create_linear(4 * torch.eye(3), 0.0), TensorDataset(INPUTS, LABELS.flip(1)), [0])


def test_columns_follow_the_order_of_a_hugging_face_model():
    model = nn.Module()
    model.config = transformers.BertConfig(id2label=dict(enumerate("pqr")))
    reader = TargetDataReader(model, None, untrain.Schema(label=["r", "p", "q"]))
    rows = reader.read_rows([{"image": "a.png", "p": 1, "q": 2, "r": 3}], "training data")
    assert reader.encode_labels(rows) == [[1, 2, 3]]


def test_moving_average_of_the_output_layer_has_the_unit_of_the_targets():
    class AveragedModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = nn.Sequential(nn.Linear(3, 32), nn.Linear(32, 1))
            self.network[1].bias.data.fill_(100)
            self.average = copy.deepcopy(self.network).requires_grad_(False)

        def forward(self, inputs):
            return self.network(inputs)

    torch.manual_seed(0)
    result = untrain.forget(AveragedModel(), TensorDataset(INPUTS, VALUES), [0])
    torch.testing.assert_close(result.model.average(INPUTS), VALUES, atol=5, rtol=0)


def test_output_layer_with_a_computed_weight_is_trained_in_the_unit_of_the_targets():
    model, targets = prune.identity(create_linear(0.1 * torch.eye(3)[:1], 0.0), "weight"), 0.1 * INPUTS[:, :1]
    result = untrain.forget(model, TensorDataset(INPUTS, targets + 0.1 * NOISE[:, :1]), [0])
    torch.testing.assert_close(result.model(INPUTS), targets, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("pretraining_rows", "holdout_noise", "expected"),
    [(slice(0, 150), 1, "inconclusive"), (slice(300, 450), 1, "exact"), (slice(300, 450), 3, "exact")],
    ids=["same records", "other records", "shifted holdout"],
)
def test_frozen_backbone_that_memorized_the_training_data_is_vetoed(pretraining_rows, holdout_noise, expected):
    torch.manual_seed(0)
    inputs, noise = torch.randn(450, 16), torch.randn(450, 1)
    noise[150:300] *= holdout_noise
    targets = inputs[:, :1] + 0.5 * noise
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
    for rows, layers in ((pretraining_rows, model), (slice(0, 150), model[2])):
        optimizer = torch.optim.Adam(layers.parameters(), 0.02)
        for _ in range(100):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
    model[0].requires_grad_(False)
    train, holdout = (TensorDataset(inputs[rows], targets[rows]) for rows in (slice(0, 150), slice(150, 300)))
    result = untrain.forget(model, train, [0], holdout=holdout, base=copy.deepcopy(model[:1]).state_dict())
    assert (result.audit.verdict, "has seen them" in result.audit.reason) == (expected, expected != "exact")


@pytest.mark.parametrize(
    ("columns", "label", "expected"),
    [
        ({"extra": 1.5}, ["p", "q", "r"], "fails on a batch"),
        ({"extra": 1.5, "p": VALUES[:, 0].numpy()}, "p", "fails on a batch"),
        ({"q": np.nan}, ["p", "q", "r"], "in the column 'q'"),
        ({"q": 1 - LABELS[:, 0].numpy(), "r": 0}, ["p", "q", "r"], "is a classifier"),
    ],
)
def test_error_names_its_cause(columns, label, expected, tmp_path):
    table = pd.DataFrame(torch.cat([INPUTS, LABELS], 1).numpy(), columns=[*"abcpqr"]).assign(**columns)
    table.to_csv(path := tmp_path / "train.csv", index=False)
    with pytest.raises(untrain.InputError, match=expected):
        untrain.forget(nn.Linear(3, 3), path, [0], schema=untrain.Schema(label=label))


def test_binary_classifier_is_recognized_from_a_sample():
    class CountingDataset(Dataset):
        read_count = 0

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            self.read_count += 1
            return INPUTS[index % len(INPUTS)], LABELS[index % len(INPUTS), 0]

    assert resolve_task(nn.Linear(3, 1), None, dataset := CountingDataset()).name is None
    assert dataset.read_count < 2 * LARGE_SAMPLE_SIZE
