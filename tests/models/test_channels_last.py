"""The channels-last format is used only where the model supports it."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from untrain import Schema
from untrain.data.dataset import Records
from untrain.models.classifier_inspection import inspect_model, supports_channels_last


def test_model_with_2d_and_3d_convolutions_keeps_the_default_format():
    module = nn.Sequential(nn.Conv3d(1, 1, 1), nn.Flatten(1, 2), nn.Conv2d(2, 2, 2), nn.Flatten())
    dataset = TensorDataset(torch.linspace(0, 1, 64).reshape(8, 1, 2, 2, 2), torch.arange(8) % 2)
    records = Records(dataset, "training data", Schema(), module.forward)
    assert not supports_channels_last(inspect_model(module, records, "model"), records)
