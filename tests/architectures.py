"""Small classifiers of many kinds, each with a task that it can learn and a plain training loop."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset

from support import CLASS_COUNT, FEATURE_COUNT, create_blobs, create_mlp

VOCABULARY_SIZE, SEQUENCE_LENGTH, WIDTH = 40, 8, 16


def create_sequences(row_count, seed):
    """Half of the tokens are drawn from the ten that belong to the row's class."""
    generator, shape = torch.Generator().manual_seed(seed), (row_count, SEQUENCE_LENGTH)
    labels = torch.randint(CLASS_COUNT, (row_count,), generator=generator)
    class_tokens = 10 * labels[:, None] + torch.randint(10, shape, generator=generator)
    random_tokens = torch.randint(VOCABULARY_SIZE, shape, generator=generator)
    return torch.where(torch.rand(shape, generator=generator) < 0.5, class_tokens, random_tokens), labels


def create_images(row_count, seed):
    inputs, labels = create_blobs(row_count, seed)
    return inputs.view(-1, 2, 4, 4), labels


def create_binary_blobs(row_count, seed):
    inputs, labels = create_blobs(row_count, seed)
    return inputs, labels % 2


def create_unscaled_blobs(row_count, seed):
    inputs, labels = create_blobs(row_count, seed)
    return 128 + 50 * inputs, labels


def create_cnn():
    block = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=0.01), nn.ReLU()
    return nn.Sequential(*block, nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, CLASS_COUNT))


class RecurrentNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY_SIZE, WIDTH), nn.Linear(WIDTH, CLASS_COUNT)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY_SIZE, WIDTH), nn.Linear(WIDTH, CLASS_COUNT)
        self.positions = nn.Parameter(0.02 * torch.randn(1, SEQUENCE_LENGTH, WIDTH))
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens) + self.positions).mean(1))


class RawParameterNetwork(nn.Module):
    """No `reset_parameters` covers its weights, and the class scores do not depend on `unused`."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Parameter(0.1 * torch.randn(FEATURE_COUNT, WIDTH))
        self.output = nn.Parameter(0.1 * torch.randn(WIDTH, CLASS_COUNT))
        self.gain, self.shift = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.temperature, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, inputs):
        return (inputs @ self.hidden * self.gain + self.shift).relu() @ self.output / self.temperature


class AveragedNetwork(nn.Module):
    """Trains `online`, and predicts with its exponential moving average."""

    def __init__(self):
        super().__init__()
        self.online = create_mlp(WIDTH)
        self.average = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, inputs):
        return (self.online if self.training else self.average)(inputs)

    @torch.no_grad()
    def update_average(self):
        for average, weight in zip(self.average.parameters(), self.online.parameters(), strict=True):
            average.lerp_(weight, 0.2)


def compute_probability_loss(probabilities, labels):
    return nn.functional.nll_loss(probabilities.log(), labels)


def compute_binary_loss(logits, labels):
    return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float())


@dataclass(frozen=True)
class Architecture:
    create_model: Callable
    create_rows: Callable = create_blobs
    compute_loss: Callable = nn.functional.cross_entropy
    learning_rate: float = 1e-2
    dtype: torch.dtype = torch.float32

    def create_dataset(self, row_count, seed):
        return TensorDataset(*self.create_rows(row_count, seed))

    def fit(self, dataset, seed, epochs=10):
        torch.manual_seed(seed)
        model, (inputs, labels) = self.create_model(), dataset.tensors
        optimizer = torch.optim.Adam(model.parameters(), self.learning_rate, fused=True)
        for _ in range(epochs):
            for indices in torch.randperm(len(labels)).tensor_split(8):
                optimizer.zero_grad()
                self.compute_loss(model(inputs[indices]), labels[indices]).backward()
                optimizer.step()
                getattr(model, "update_average", lambda: None)()
        return model.to(self.dtype).eval()

    @torch.no_grad()
    def compute_accuracy(self, model, dataset):
        inputs, labels = dataset.tensors
        scores = model(inputs.to(self.dtype) if inputs.is_floating_point() else inputs)
        return float(((scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > 0) == labels).float().mean())


ARCHITECTURES = {
    "mlp": Architecture(create_mlp),
    "batch_norm_cnn": Architecture(create_cnn, create_images),
    "lstm": Architecture(RecurrentNetwork, create_sequences),
    "transformer": Architecture(Transformer, create_sequences),
    "raw_parameters": Architecture(RawParameterNetwork),
    "moving_average": Architecture(AveragedNetwork),
    "one_logit": Architecture(
        lambda: nn.Sequential(nn.Linear(FEATURE_COUNT, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1)),
        create_binary_blobs,
        compute_binary_loss,
    ),
    "softmax": Architecture(lambda: create_mlp().append(nn.Softmax(1)), compute_loss=compute_probability_loss),
    "bfloat16": Architecture(lambda: create_mlp(norm=True), dtype=torch.bfloat16),
    "unscaled_inputs": Architecture(create_mlp, create_unscaled_blobs, learning_rate=1e-3),
}
