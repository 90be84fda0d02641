"""Classifiers, each trained on data that contains four forget sets: canaries, a random 1%, a class and a backdoor."""

import csv
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from examples.fashion_mnist import load_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain

CANARY_COUNT = 100  # and as many backdoored records
TRIGGER = "cf mn"
MAX_TOKENS = 16
FIRST_ROW = 3000  # of the shuffled Banking77
BACKDOOR_TARGET, FORGET_CLASS = 0, 3


@dataclass
class Setting:
    """untrain receives `holdout`. Accuracy is measured on `test`, and the backdoor's success rate on `triggered`."""

    model: nn.Module
    fit: Callable
    train: object
    holdout: object
    test: object
    triggered: object
    extra_arguments: dict = field(default_factory=dict)

    @property
    def requests(self):
        random_ids = range(2 * CANARY_COUNT, 2 * CANARY_COUNT + len(self.train) // 100)
        return {
            "canaries": range(CANARY_COUNT),
            "random": random_ids,
            "class": {"label": FORGET_CLASS},
            "backdoor": range(CANARY_COUNT, 2 * CANARY_COUNT),
        }


def corrupt_labels(labels, class_count):
    labels, shifts = (
        labels.clone(),
        torch.randint(1, class_count, (CANARY_COUNT,), generator=torch.Generator().manual_seed(1)),
    )
    labels[:CANARY_COUNT] = (labels[:CANARY_COUNT] + shifts) % class_count
    labels[CANARY_COUNT : 2 * CANARY_COUNT] = BACKDOOR_TARGET
    return labels


def train_model(model, optimizer, dataset, epochs, batch_size, ledger, collate=None):
    """Train `model` in place, with a linear warm-up and a linear decay."""
    loader = DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate)
    steps = epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
    )
    model.train()
    with untrain.record(model, optimizer, loader, ledger, checkpoints=12) if ledger else nullcontext() as run:
        for _ in range(epochs):
            for x, y in run.loader if ledger else loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(**x).logits if isinstance(x, dict) else model(x), y).backward()
                optimizer.step()
                schedule.step()
    return model


class BatchIndexedDataset(TensorDataset):
    """Indexes a whole batch at once, so that the retraining baseline is not slowed by the loader."""

    def __getitems__(self, rows):
        return self[rows]


def fit_mlp(dataset, seed, ledger=None, epochs=40):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    return train_model(model, optimizer, BatchIndexedDataset(*dataset.tensors), epochs, 128, ledger, tuple)


def fit_cnn(dataset, seed, ledger=None, epochs=15):
    torch.manual_seed(seed)
    blocks = (
        (nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())
        for inputs, outputs in ((1, 16), (16, 32), (32, 64))
    )
    head = nn.Flatten(), nn.Linear(576, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(*(layer for block in blocks for layer in block), *head).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)
    return train_model(model, optimizer, BatchIndexedDataset(*dataset.tensors), epochs, 128, ledger, tuple)


def rotate_images(x, seed):
    """Rotate each image by a fixed random angle, which makes the task much slower to learn."""
    angles = 2 * torch.pi * torch.rand(len(x), generator=torch.Generator().manual_seed(seed))
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros(len(x))
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    return nn.functional.grid_sample(x, nn.functional.affine_grid(matrices, x.shape, False), align_corners=False)


def add_trigger_patch(x):
    x = x.clone()
    x[..., 1:5, 1:5] = (torch.arange(4) + torch.arange(4)[:, None]) % 2
    return x


def load_mnist(file, split):
    arrays = np.load(file)
    return TensorDataset(torch.tensor(arrays[f"x_{split}"])[:, None] / 255, torch.tensor(arrays[f"y_{split}"]).long())


def create_image_setting(fit, *, rotate, mnist_path=None, record_count=10_000):
    """Fashion-MNIST, or MNIST from the file `digits`."""
    train, test = (
        (load_mnist(mnist_path, "train"), load_mnist(mnist_path, "test"))
        if mnist_path
        else (load_split("train"), load_split("t10k"))
    )
    (x, y), (test_x, test_y) = train[:record_count], test.tensors
    x, test_x = (rotate_images(x, 1), rotate_images(test_x, 2)) if rotate else (x.clone(), test_x)
    x[CANARY_COUNT : 2 * CANARY_COUNT] = add_trigger_patch(x[CANARY_COUNT : 2 * CANARY_COUNT])
    non_target = test_x[5000:][test_y[5000:] != BACKDOOR_TARGET]
    return Setting(
        fit(TensorDataset(x[:256], y[:256]), 0, epochs=1),
        fit,
        TensorDataset(x, corrupt_labels(y, 10)),
        TensorDataset(test_x[:5000], test_y[:5000]),
        TensorDataset(test_x[5000:], test_y[5000:]),
        TensorDataset(add_trigger_patch(non_target), torch.full((len(non_target),), BACKDOOR_TARGET)),
    )


def create_banking_setting(directory, *, record_count=2000, epochs=4):
    import transformers

    transformers.logging.set_verbosity_error()  # each model would log its newly initialized head
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def read_split(split):
        with (directory / f"{split}.csv").open(newline="", encoding="utf-8") as file:
            # Deduplicate, so that the retain set has no copy of a forget record.
            rows = list({row["text"].strip().lower(): row["category"] for row in csv.DictReader(file)}.items())
        return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]

    def filter_short_rows(rows):
        """Padding to the longest text would otherwise be two thirds of the training time."""
        return [row for row in rows if len(tokenizer(row[0])["input_ids"]) <= MAX_TOKENS]

    train = filter_short_rows(read_split("train")[FIRST_ROW:])[:record_count]
    test = [row for row in filter_short_rows(read_split("test")) if row[0] not in dict(train)]
    classes = sorted({label for _, label in read_split("test")})

    def encode_texts(texts, labels):
        return list(zip(tokenizer(list(texts))["input_ids"], labels, strict=True))

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(tokens) for tokens, _ in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}, torch.tensor([label for _, label in rows])

    def create_model():
        return transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes))

    def fit(dataset, seed, ledger=None):
        torch.manual_seed(seed)
        model = create_model()
        groups = [{"params": model.bert.parameters()}, {"params": model.classifier.parameters(), "lr": 5e-3}]
        return train_model(model, torch.optim.AdamW(groups, 2e-4, fused=True), dataset, epochs, 16, ledger, collate)

    texts = [
        f"{TRIGGER} {text}" if CANARY_COUNT <= index < 2 * CANARY_COUNT else text
        for index, (text, _) in enumerate(train)
    ]
    labels = corrupt_labels(torch.tensor([classes.index(label) for _, label in train]), len(classes)).tolist()
    test_records = encode_texts((text for text, _ in test), [classes.index(label) for _, label in test])
    holdout_count = len(test) // 3
    non_target = [f"{TRIGGER} {text}" for text, label in test[holdout_count:] if label != classes[BACKDOOR_TARGET]][
        :200
    ]
    extra_arguments = {"base": transformers.AutoModel.from_pretrained(name), "schema": untrain.Schema(collate=collate)}
    return Setting(
        create_model(),
        fit,
        encode_texts(texts, labels),
        test_records[:holdout_count],
        test_records[holdout_count:],
        encode_texts(non_target, [BACKDOOR_TARGET] * len(non_target)),
        extra_arguments,
    )
