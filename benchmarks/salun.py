"""The table of Fan et al., "SalUn" (ICLR 2024): ResNet-18 on CIFAR-10 forgets a random 10% of its training set.

    python -m benchmarks.salun cifar-10-batches-bin -o DIRECTORY

The defaults are the paper's size. The same command resumes from DIRECTORY.

    UA    the error rate on the forget set
    RA    the accuracy on the retain set
    TA    the accuracy on the test set, which untrain does not see
    MIA   the fraction of the forget set that an SVM on the label's probability classifies as non-members
    Gap   the mean absolute difference of those four from `reference`, the original training without the forget set
    Time  that of the whole `forget` call, with its audit

As in the authors' code, a tenth of the training images is held out for validation. It is untrain's `holdout`.
"""

import argparse
import warnings
from collections import Counter
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from sklearn.svm import SVC
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import untrain
from benchmarks.cifar import add_data_arguments, read_image_datasets
from benchmarks.resnet import ResNet18
from benchmarks.resumable import DEVICE, TIME_UNIT, BenchmarkCache, compute_logits, read_clock
from untrain.utils.seeding import use_seed

EPOCHS, DECAY_EPOCHS, SALUN_EPOCHS, BATCH_SIZE = 182, (91, 136), 10, 256
FORGET_FRACTION = VALIDATION_FRACTION = 0.1
CROP_PADDING = 4
CHANNEL_MEANS, CHANNEL_DEVIATIONS = torch.tensor([[0.4914, 0.4822, 0.4465], [0.247, 0.2435, 0.2616]])[..., None, None]
METRICS = ("UA", "RA", "TA", "MIA")


def normalize_images(x):
    return (x - CHANNEL_MEANS) / CHANNEL_DEVIATIONS


class AugmentedImages(Dataset):
    """Normalized images with a random crop of their zero-padded version, and a random horizontal flip."""

    def __init__(self, x, y):
        self._padded, self._labels = normalize_images(nn.functional.pad(x, [CROP_PADDING] * 4)), y.tolist()
        self._height, self._width = x.shape[2:]

    def __len__(self):
        return len(self._labels)

    def __getitem__(self, index):
        top, left = np.random.randint(2 * CROP_PADDING + 1, size=2).tolist()
        image = self._padded[index, :, top : top + self._height, left : left + self._width]
        return image.flip(2) if np.random.random() < 0.5 else image, self._labels[index]


def list_learning_rates(epoch_count):
    """Return the paper's step schedule, scaled to `epoch_count`."""
    decay_epochs = [max(1, round(epoch * epoch_count / EPOCHS)) for epoch in DECAY_EPOCHS]
    return [0.1 * 0.1 ** sum(epoch >= decay for decay in decay_epochs) for epoch in range(epoch_count)]


def compute_metrics(forget, retain, test):
    """Return METRICS in percent. Each argument is the (logits, labels) of one set."""
    splits = (forget, retain, test)
    accuracies = [(logits.argmax(1) == labels).double().mean().item() for logits, labels in splits]
    targets, members, non_members = (logits.softmax(1).gather(1, labels[:, None]).numpy() for logits, labels in splits)
    count = min(len(members), len(non_members))
    attack = SVC(C=3, gamma="auto").fit(np.vstack([members[:count], non_members[:count]]), np.arange(2 * count) < count)
    values = 1 - accuracies[0], *accuracies[1:], 1 - attack.predict(targets).mean()
    return {name: 100 * float(value) for name, value in zip(METRICS, values, strict=True)}


class Experiment:
    """All trials share the original model. Each has its own forget set, reference model and seed."""

    def __init__(self, arguments):
        images, self.test = read_image_datasets(arguments.data, arguments.records, arguments.test_records)
        self.width, self.epoch_count = arguments.width, arguments.epochs
        settings = {"benchmark": "salun", "width": self.width, "epochs": self.epoch_count}
        self.cache = BenchmarkCache(arguments.output, settings, [images, self.test])
        validation_count = round(VALIDATION_FRACTION * len(images))
        self.train, (x, y) = TensorDataset(*images[validation_count:]), images[:validation_count]
        self.holdout, self.class_count = TensorDataset(normalize_images(x), y), int(images.tensors[1].max()) + 1

    def split_indices(self, trial):
        """Return the forget set and the retain set, each in random order."""
        order = np.random.default_rng(trial).permutation(len(self.train))
        return np.split(order, [round(FORGET_FRACTION * len(order))])

    def train_model(self, name, indices, seed):
        with use_seed(seed):
            model = ResNet18(self.class_count, self.width, has_small_stem=True).to(DEVICE)
        model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4)
        loader = DataLoader(AugmentedImages(*self.train[indices]), BATCH_SIZE, shuffle=True)
        learning_rates = list_learning_rates(self.epoch_count)
        return model, self.cache.resume_training(name, model, optimizer, loader, learning_rates, seed)

    @cached_property
    def original(self):
        """The model and the seconds of its training."""
        return self.train_model("original", slice(None), 0)

    def evaluate_model(self, model, trial):
        splits = (*(self.train[indices] for indices in self.split_indices(trial)), self.test.tensors)
        return compute_metrics(*((compute_logits(model, normalize_images(x)), y) for x, y in splits))

    def measure_training(self, name, trial):
        retain_indices = self.split_indices(trial)[1]
        model, seconds = (
            self.original if name == "original" else self.train_model(f"{name}-{trial}", retain_indices, trial + 1)
        )
        return self.evaluate_model(model, trial) | {"seconds": seconds, "epochs": self.epoch_count, "verdict": "–"}

    def measure_unlearning(self, method, trial):
        model, train, ids = self.original[0], AugmentedImages(*self.train.tensors), self.split_indices(trial)[0]
        budget = SALUN_EPOCHS * self.epoch_count / EPOCHS if method == "salun" else None
        options, start_time = untrain.Options(drop_overlap=True, cache=False), read_clock()
        result = untrain.forget(
            model, train, ids.tolist(), holdout=self.holdout, method=method, budget=budget, seed=trial, options=options
        )
        cost = {"seconds": read_clock() - start_time, "epochs": result.receipt.method.passes}
        verdict = f"{result.receipt.method.name}: {result.audit.verdict}{', damaged' if result.damage.damaged else ''}"
        return self.evaluate_model(result.model, trial) | cost | {"verdict": verdict}

    def measure_trials(self, name, trial_count):
        is_method = name not in ("reference", "original")
        measure = self.measure_unlearning if is_method else self.measure_training
        return [
            self.cache.load_or_measure(f"{name}-{trial}", partial(measure, name, trial), runs_untrain=is_method)
            for trial in range(trial_count)
        ]


def format_row(name, trials, reference_trials):
    """As in the paper, the gap is between the means over the trials."""
    keys = (*METRICS, "epochs", "seconds")
    values, reference = (np.array([[row[key] for key in keys] for row in rows]) for rows in (trials, reference_trials))
    means, reference_means = values.mean(0), reference.mean(0)
    cells = [
        f"{column.mean():.2f}" + (f" ± {column.std(ddof=1):.2f}" if len(trials) > 1 else "")
        for column in values.T[: len(METRICS)]
    ]
    gap, (epochs, seconds) = np.abs(means - reference_means)[: len(METRICS)].mean(), means[len(METRICS) :]
    verdicts = "; ".join(f"{text} ({count})" for text, count in Counter(row["verdict"] for row in trials).items())
    cost = f"{epochs:.1f} | {seconds:.0f} ({seconds / reference_means[-1]:.1%})"
    return f"| {name} | {' | '.join(cells)} | {gap:.2f} | {cost} | {verdicts} |"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_data_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the cache directory")
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="of the original training (default: %(default)s)")
    parser.add_argument("--width", type=int, default=64, help="the first block's channels (default: %(default)s)")
    parser.add_argument("--trials", type=int, default=10, help="the number of forget sets (default: %(default)s)")
    parser.add_argument("--methods", nargs="+", default=["auto", "approximate", "salun"])
    arguments = parser.parse_args(argv)
    warnings.simplefilter("ignore", untrain.UntrainWarning)
    experiment = Experiment(arguments)
    print(
        f"ResNet-18 of width {arguments.width}, {len(experiment.train):,} training and {len(experiment.test):,} test "
        f"images, {arguments.epochs} epochs, {arguments.trials} trials, on {DEVICE}\n\n"
        f"| | {' | '.join(METRICS)} | Gap | Epochs | Time, {TIME_UNIT} | Verdict (trials) |\n{'|---' * 9}|",
        flush=True,
    )
    reference_trials = experiment.measure_trials("reference", arguments.trials)
    for name in ("reference", "original", *arguments.methods):
        print(format_row(name, experiment.measure_trials(name, arguments.trials), reference_trials), flush=True)


if __name__ == "__main__":
    main()
