"""Classifiers on a pretrained base, each with its user's training recipe.

MiniLM and ResNet-18 were used to tune the built-in training. DistilBERT and ResNet-50, with their data, were not.
"""

import csv
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from examples.fashion_mnist import load_split
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.exact.setting import Setting
from benchmarks.resnet import ResNet18

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
RESNET18, RESNET50 = "timm/resnet18.a1_in1k", "microsoft/resnet-50"
IMAGENET_MEAN, IMAGENET_DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
TEST_TEXT_COUNT, TEST_IMAGE_COUNT = 1000, 2000


def read_intents(data_directory, intent_slice, rows_per_intent):
    """Return the training set, a holdout of a quarter of its size, and all other rows of the intents as a test set."""
    rows = []
    for name in ("train.csv", "test.csv"):
        with Path(data_directory, "banking77", name).open(newline="", encoding="utf-8") as file:
            rows += [{"text": row["text"].strip(), "label": row["category"]} for row in csv.DictReader(file)]
    rows = list({" ".join(row["text"].lower().split()): row for row in rows}.values())
    generator = np.random.default_rng(0)
    intents = generator.permutation(sorted({row["label"] for row in rows}))[intent_slice]
    rows, splits = [rows[index] for index in generator.permutation(len(rows))], ([], [], [])
    for intent in intents:
        members, holdout_end = [row for row in rows if row["label"] == intent], rows_per_intent * 5 // 4
        parts = members[:rows_per_intent], members[rows_per_intent:holdout_end], members[holdout_end:]
        for split, part in zip(splits, parts, strict=True):
            split += part
    return tuple([split[index] for index in generator.permutation(len(split))] for split in splits)


def train_text_classifier(base_name, rows, seed, *, learning_rate, batch_size):
    """Fine-tune all weights with Trainer for 3 epochs, padding each batch to its longest text."""
    import transformers

    transformers.set_seed(seed)
    intents = sorted({row["label"] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base_name, id2label=dict(enumerate(intents)), label2id={name: index for index, name in enumerate(intents)}
    )
    dataset = [{**tokenizer(row["text"], truncation=True), "labels": intents.index(row["label"])} for row in rows]
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            num_train_epochs=3,
            learning_rate=learning_rate,
            per_device_train_batch_size=batch_size,
            seed=seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        transformers.Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer).train()
    return model.eval()


@torch.no_grad()
def measure_text_accuracy(tokenizer, rows, model):
    rows, hits = sorted(rows, key=lambda row: len(row["text"])), []
    for start in range(0, len(rows), 50):
        batch = rows[start : start + 50]
        logits = model(**tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")).logits
        predictions = [model.config.id2label[index] for index in logits.argmax(1).tolist()]
        hits += [prediction == row["label"] for prediction, row in zip(predictions, batch, strict=True)]
    return {"accuracy": float(np.mean(hits))}


def create_text_setting(data_directory, *, base_name, intent_slice, rows_per_intent, **recipe):
    import transformers

    import untrain.tasks.classifier.hugging_face  # noqa: F401

    transformers.logging.set_verbosity_error()  # each model would log its newly initialized head
    transformers.logging.disable_progress_bar()
    _ = transformers.Trainer  # neither side pays for imports
    train, holdout, test = read_intents(data_directory, intent_slice, rows_per_intent)

    def load_tokenizer():
        return transformers.AutoTokenizer.from_pretrained(base_name)

    return Setting(
        len(train),
        partial(train_text_classifier, base_name, train, **recipe),
        lambda: {"train": train, "holdout": holdout, "base": base_name, "tokenizer": load_tokenizer()},
        partial(measure_text_accuracy, load_tokenizer(), test[:TEST_TEXT_COUNT]),
    )


def create_image_dataset(images, labels):
    """Pad images of 28 × 28 pixels in [0, 1] to 32 × 32, and normalize them as for ImageNet."""
    padded = nn.functional.pad(images.reshape(-1, 1, 28, 28), (2, 2, 2, 2))
    return TensorDataset((padded - IMAGENET_MEAN) / IMAGENET_DEVIATION, labels.long())


def split_images(images, labels, row_count):
    sizes = [row_count, row_count // 4, TEST_IMAGE_COUNT]
    return tuple(map(create_image_dataset, images[: sum(sizes)].split(sizes), labels[: sum(sizes)].split(sizes)))


def train_image_classifier(model, dataset):
    """Fine-tune all weights for 5 epochs, with AdamW and a one-cycle schedule."""
    model.to(memory_format=torch.channels_last).train()
    loader = DataLoader(dataset, 64, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=5 * len(loader))
    for _ in range(5):
        for images, labels in loader:
            output = model(images)
            nn.functional.cross_entropy(getattr(output, "logits", output), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return model.eval()


def load_resnet18_weights():
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(RESNET18, "model.safetensors"))


def train_resnet18(dataset, seed):
    torch.manual_seed(seed)
    model = ResNet18(1000)
    model.load_state_dict(load_resnet18_weights())
    model.fc = nn.Linear(model.fc.in_features, 10)
    return train_image_classifier(model, dataset)


def load_resnet50(**settings):
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.ResNetForImageClassification.from_pretrained(RESNET50, **settings)


def train_resnet50(dataset, seed):
    torch.manual_seed(seed)
    return train_image_classifier(load_resnet50(num_labels=10, ignore_mismatched_sizes=True), dataset)


@torch.no_grad()
def measure_image_accuracy(dataset, model):
    images, labels = dataset.tensors
    logits = torch.cat([getattr(output, "logits", output) for output in map(model, images.split(250))])
    return {"accuracy": float((logits.argmax(1) == labels).double().mean())}


def create_image_setting(splits, train_model, load_base):
    train, holdout, test = splits
    load_base()  # neither side pays for imports
    return Setting(
        len(train),
        partial(train_model, train),
        lambda: {"train": train, "holdout": holdout, "base": load_base()},
        partial(measure_image_accuracy, test),
    )


def create_resnet18_setting(data_directory):
    splits = split_images(*load_split("train").tensors, row_count=3000)
    return create_image_setting(splits, train_resnet18, load_resnet18_weights)


def create_resnet50_setting(data_directory):
    with np.load(Path(data_directory, "mnist", "mnist.npz")) as arrays:
        images, labels = torch.tensor(arrays["x_train"]).float(), torch.tensor(arrays["y_train"])
    splits = split_images(images / images.max(), labels, row_count=1200)
    return create_image_setting(splits, train_resnet50, load_resnet50)


SETTINGS = {
    "minilm": partial(
        create_text_setting,
        base_name=MINILM,
        intent_slice=slice(0, 16),
        rows_per_intent=40,
        learning_rate=4e-4,  # at 1e-4, three epochs on so few rows leave it more than 10 points lower
        batch_size=16,
    ),
    "resnet18": create_resnet18_setting,
    # Kept out of all tuning. No intent of DistilBERT's is among those used for tuning.
    "distilbert": partial(
        create_text_setting,
        base_name=DISTILBERT,
        intent_slice=slice(-8, None),
        rows_per_intent=32,
        learning_rate=1e-4,
        batch_size=16,
    ),
    "resnet50": create_resnet50_setting,
}
