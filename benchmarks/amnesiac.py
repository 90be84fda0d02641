"""The experiments of Graves, Nagisetty and Ganesh, "Amnesiac Machine Learning" (2021), and what stronger attacks add.

    python -m benchmarks.amnesiac DATA -o DIRECTORY [--network resnet18] [--label 3]

DATA is an .npz with x_train, y_train, x_test and y_test, or the directory of CIFAR-100's binary version. With
`--network resnet18`, the defaults are the paper's size. The same command resumes from DIRECTORY.
"""

import argparse
import base64
import copy
import io
import os
import tempfile
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain
from benchmarks.cifar import add_data_arguments, read_image_datasets
from benchmarks.resnet import ResNet18
from benchmarks.resumable import DEVICE, BenchmarkCache, compute_logits, train_epoch
from benchmarks.settings import BatchIndexedDataset
from untrain.attacks.likelihood_ratio import ShadowAttack, ShadowOutputs, sample_membership_masks
from untrain.data.dataset import Records
from untrain.models.classifier import Classifier
from untrain.utils.seeding import use_seed

METHODS = ("finetune", "relabel", "amnesiac")
BATCH_SIZE, LEARNING_RATE = 64, 1e-3
# The `amnesiac` run trains on 100 records of the class, as in the paper's code: with all of them, nearly every step is
# removed. A smaller training set gets fewer, which keeps the fraction of removed steps.
AMNESIAC_RECORDS, FULL_SIZE_RECORDS = 100, 50_000
STEP_FRACTIONS = (0.01, 0.05, 0.1)
AUDIT_EPOCH = 3  # after the removal; the last that the shadow attack measures


def create_optimizer(model):
    return torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)


def create_loader(dataset):
    return DataLoader(BatchIndexedDataset(*dataset.tensors), BATCH_SIZE, shuffle=True, collate_fn=tuple, drop_last=True)


def iterate_epochs(model, dataset, epoch_count, record=None):
    """Train `model` in place, and yield it after each epoch."""
    optimizer, loader = create_optimizer(model), create_loader(dataset)
    with record(model, optimizer, loader) if record else nullcontext() as run:
        for _ in range(epoch_count):
            train_epoch(model, optimizer, run.loader if record else loader)
            yield model


@dataclass(frozen=True)
class Training:
    network: str
    width: int
    epoch_count: int
    image_shape: tuple[int, ...]
    class_count: int

    def create_model(self, seed):
        torch.manual_seed(seed)
        if self.network == "resnet18":
            model = ResNet18(self.class_count, self.width, self.image_shape[0])
            return model.to(DEVICE, memory_format=torch.channels_last)
        layers = nn.Linear(np.prod(self.image_shape), 128), nn.ReLU(), nn.Linear(128, self.class_count)
        return nn.Sequential(nn.Flatten(), *layers).to(DEVICE)

    def fit(self, dataset, seed, record=None):
        return list(iterate_epochs(self.create_model(seed), dataset, self.epoch_count, record))[-1]


class Study:
    def __init__(self, arguments):
        self.arguments, self.label = arguments, arguments.label
        self.train, self.test = read_image_datasets(arguments.data, arguments.records, arguments.test_records)
        x, y = self.train.tensors
        if not all(self.label in dataset.tensors[1] for dataset in (self.train, self.test)):
            raise SystemExit(f"The training or test images have no label {self.label}. Change --label, or use more.")
        shape, class_count = tuple(x.shape[1:]), int(y.max()) + 1
        self.training = Training(arguments.network, arguments.width, arguments.epochs, shape, class_count)
        settings = {"benchmark": "amnesiac", "label": self.label, "shadows": arguments.shadows}
        settings |= {"inversion_steps": arguments.inversion_steps, **vars(self.training)}
        self.cache = BenchmarkCache(arguments.output, settings, [self.train, self.test])
        self.retain_set = TensorDataset(*self.train[y != self.label])
        self.class_inputs = x[y == self.label][: max(1, round(AMNESIAC_RECORDS * min(1, len(y) / FULL_SIZE_RECORDS)))]

    def load_or_train(self, name, dataset, seed):
        model, rates = self.training.create_model(seed), [LEARNING_RATE] * self.training.epoch_count
        self.cache.resume_training(name, model, create_optimizer(model), create_loader(dataset), rates, seed)
        return model

    @cached_property
    def original(self):
        return self.load_or_train("original", self.train, 0)

    @cached_property
    def shadow_attack(self):
        records = Records(self.train, "training data", untrain.Schema(), self.original.forward)
        with use_seed(0):
            is_member = sample_membership_masks(self.arguments.shadows, len(records))
        class_count = self.training.class_count
        models = (
            Classifier(self.load_or_train(f"shadow-{seed}", TensorDataset(*self.train[mask]), seed), class_count)
            for seed, mask in enumerate(is_member, start=1)
        )
        with use_seed(0):
            outputs = ShadowOutputs.from_models(models, is_member, records, np.arange(len(records)), class_count)
            return ShadowAttack(outputs, np.array([self.label]))

    def measure_attack(self, model):
        """Return the shadow attack's recall, FPR and AUC on the training and test records of the class."""
        test_inputs = self.test.tensors[0][self.test.tensors[1] == self.label]
        odds = [
            self.shadow_attack.compute_log_odds(compute_logits(model, x), np.full(len(x), self.label))
            for x in (self.class_inputs, test_inputs)
        ]
        is_member = np.arange(len(self.class_inputs) + len(test_inputs)) < len(self.class_inputs)
        return [*(float((values > 0).mean()) for values in odds), roc_auc_score(is_member, np.concatenate(odds))]

    def measure_accuracies(self, model):
        x, y = self.test.tensors
        is_correct = (compute_logits(model, x).argmax(1) == y).float()
        return [is_correct[mask].mean().item() for mask in (y == self.label, y != self.label, slice(None))]

    def iterate_amnesiac_models(self, train, groups):
        """Yield (model, fraction of steps removed) before any removal, and for each cumulative union of `groups`."""
        options, ids = untrain.Options(inversion_steps=0, take_copies=True), []
        with tempfile.TemporaryDirectory(dir=self.cache.directory) as directory:
            ledger = Path(directory, "ledger")
            model = self.training.fit(train, 0, partial(untrain.record, path=ledger, watch=groups))
            yield model, 0.0
            for group in groups.values():
                ids += group
                result = untrain.forget(model, train, ids, ledger=ledger, method="amnesiac", budget=0, options=options)
                yield result.model, result.receipt.method.details["share_removed"]

    def remove_class(self, method):
        """Return the trained model, the one just after the removal, and the data of the further epochs."""
        (x, y), class_count = self.train.tensors, self.training.class_count
        if method == "finetune":
            return self.original, self.original, self.retain_set
        if method == "relabel":
            shifts = torch.randint(1, class_count, y.shape, generator=torch.Generator().manual_seed(0))
            return self.original, self.original, TensorDataset(x, y.where(y != self.label, (y + shifts) % class_count))
        class_columns = self.class_inputs, torch.full((len(self.class_inputs),), self.label)
        train = TensorDataset(*map(torch.cat, zip(class_columns, self.retain_set.tensors, strict=True)))
        (trained, _), (removed, _) = self.iterate_amnesiac_models(train, {"class": range(len(self.class_inputs))})
        return trained, removed, self.retain_set

    def measure_method(self, method):
        trained, removed, dataset = self.remove_class(method)
        with use_seed(1):
            epochs = iterate_epochs(copy.deepcopy(removed), dataset, self.training.epoch_count)
            models = [trained, removed, *map(copy.deepcopy, epochs)]
        attacked_models = models[: 2 + AUDIT_EPOCH]
        options = untrain.Options(
            show_content=True, inversion_steps=self.arguments.inversion_steps, drop_overlap=True, workers=1
        )
        arguments = {"holdout": self.test, "before": self.original, "fit": self.training.fit, "options": options}
        audit = untrain.audit(attacked_models[-1], self.train, {"label": self.label}, **arguments)
        return {
            "accuracies": list(map(self.measure_accuracies, models)),
            "attack": list(map(self.measure_attack, attacked_models)),
            "verdict": str(audit.verdict),
            "checks": [format_check(check) for check in (*audit.checks, *audit.further) if check.after.n],
            "images": {image.model: base64.b64encode(image.png).decode() for image in audit.pictures},
        }

    def measure_step_removal(self):
        counts = np.round(-np.log(1 - np.array((0, *STEP_FRACTIONS))) * len(self.train) / BATCH_SIZE).astype(int)
        bounds = pairwise(np.maximum(counts, np.arange(len(counts))).tolist())
        models = self.iterate_amnesiac_models(self.train, {str(stop): range(start, stop) for start, stop in bounds})
        return [(fraction, self.measure_accuracies(model)[-1]) for model, fraction in models]


def format_check(check):
    values = (estimate and estimate.value for estimate in (check.before, check.after, check.control))
    before, after, control = ("undefined" if value is None else f"{value:.2f}" for value in values)
    return f"{check.title}: {before} to {after}, control {control}; {check.status}"


def print_method(method, result):
    print(f"\n{method}: trained, just removed, then by epoch")
    for column, title in enumerate(("class", "others")):
        print(f"  Accuracy on the {title}:", *(f"{row[column]:.3f}" for row in result["accuracies"]))
    print("  Shadow attack, recall/FPR/AUC:", *("{:.2f}/{:.2f}/{:.2f}".format(*row) for row in result["attack"]))
    print(f"  After {len(result['attack']) - 2} epochs: {result['verdict']}")
    print(*(f"    {line}" for line in result["checks"]), sep="\n", flush=True)


def save_figure(path, results):
    figure = Figure((10, 6), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(3, 2))
    for column, (axes, title) in enumerate(zip(top.subplots(1, 2), ("The class", "The others"), strict=True)):
        for method, result in results.items():
            accuracies = [row[column] for row in result["accuracies"]]
            axes.plot(range(-1, len(accuracies) - 1), accuracies, ".-", label=method)
        axes.set(title=title, xlabel="Epochs after removal", ylabel="Accuracy")
    axes.legend()
    shared_images = results[METHODS[0]]["images"]
    images = {"original": shared_images.get("before"), "reference": shared_images.get("references")}
    images |= {method: result["images"].get("after") for method, result in results.items()}
    for axes, (title, png) in zip(bottom.subplots(1, len(images)), images.items(), strict=True):
        if png:
            axes.imshow(Image.open(io.BytesIO(base64.b64decode(png))), cmap="gray")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_data_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the directory of the cache and the figure")
    parser.add_argument("--network", choices=("small", "resnet18"), default="small")
    parser.add_argument("--width", type=int, default=64, help="the first block's channels (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=10, help="before and after the removal (default: %(default)s)")
    parser.add_argument("--shadows", type=int, default=16, help="an even number of models (default: %(default)s)")
    parser.add_argument("--inversion-steps", type=int, default=1000)
    parser.add_argument("--label", type=int, default=3)
    arguments = parser.parse_args(argv)
    warnings.simplefilter("ignore", untrain.UntrainWarning)
    study, results = Study(arguments), {}
    os.environ["UNTRAIN_HOME"] = str(study.cache.directory / "home")  # the audit caches its reference models there
    print(
        f"{study.training}, {len(study.train):,} training and {len(study.test):,} test images, on {DEVICE}. "
        f"The attack has {len(study.class_inputs)} members of class {study.label}."
    )
    for method in METHODS:
        results[method] = study.cache.load_or_measure(method, partial(study.measure_method, method))
        print_method(method, results[method])
    save_figure(arguments.output / "amnesiac.png", results)
    removals = study.cache.load_or_measure("step-removal", study.measure_step_removal)
    print("\nFraction of steps removed, and accuracy:", *("{:.1%} {:.3f};".format(*row) for row in removals))


if __name__ == "__main__":
    main()
