"""Classifier training on the shared loop, with a learning rate relative to the scale of each tensor."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from untrain.data.dataset import Batch, RecordIndices, Records
from untrain.models.classifier import Classifier, Criterion, Objective
from untrain.models.initialization import WeightInitializer, get_norm_layers
from untrain.models.reinitialization import DENSE_LAYER_TYPES
from untrain.training.loop import count_affordable_muon_weights, count_muon_flops, run_training_loop

Loss = Callable[[Classifier, Batch], Tensor]

FORWARD_COST = 1 / 3  # relative to a training step
MIN_BUDGET_STEPS = 160  # the batch size shrinks so that a budget covers this many
MAX_MUON_FLOP_FRACTION = 0.5  # of a training step's FLOPs
HIDDEN_LAYER_TYPES = (*DENSE_LAYER_TYPES, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
MAX_BATCH_NORM_RECORDS = 4096
BATCHES_PER_LENGTH_POOL = 8
GPU_LOSS_CHECK_INTERVAL = 32  # in steps
RATES_PER_OCTAVE = 2  # rounding to them changes a learning rate by at most 19%


def sample_batches(records: Records, indices: RecordIndices, steps: int, size: int) -> list[RecordIndices]:
    """Return `steps` batches of `size` from consecutive shuffled epochs, with records of similar length together."""
    epochs = math.floor(steps * size / len(indices)) + 1
    order = np.concatenate([np.random.permutation(indices) for _ in range(epochs)])[: steps * size]
    if not records.lengths[indices].any():
        return list(order.reshape(steps, size))
    pools = np.arange(len(order)) // (size * BATCHES_PER_LENGTH_POOL)
    batches = order[np.lexsort((records.lengths[order], pools))].reshape(steps, size)
    return list(batches[np.lexsort((np.random.random(steps), pools[::size]))])


def list_hidden_weights(model: Classifier, excluded_names: Collection[str]) -> list[Tensor]:
    """Return the trainable matrices that suit Muon, cheapest first: not embeddings, nor the output layer."""
    weights: dict[Tensor, None] = {}
    for prefix, layer in model.module.named_modules():
        if isinstance(layer, HIDDEN_LAYER_TYPES) and getattr(layer, "groups", 1) == 1:
            for name, weight in layer.named_parameters(prefix, recurse=False):
                is_hidden = weight.ndim > 1 and len(weight) not in (1, model.class_count) and weight.is_floating_point()
                if is_hidden and weight.requires_grad and name not in excluded_names:
                    weights[weight] = None
    return sorted(weights, key=count_muon_flops)


def count_training_flops(model: Classifier, records: Records, indices: RecordIndices) -> float:
    """Return the FLOPs of training on one record, from a forward pass over two of `indices`."""
    model.module.eval()
    counter = FlopCounterMode(display=False)
    with suppress(Exception), torch.enable_grad(), counter:
        model.logits(records.batch(np.resize(indices, 2)).inputs)
    # The counter misses some kernels, such as fused recurrent ones.
    min_flops = 2 * sum(weight.numel() for weight in list_hidden_weights(model, ()))
    return max(1, min_flops, counter.get_total_flops() / 2) / FORWARD_COST


def round_learning_rate(rate: float) -> float:
    """Each rate needs a parameter group and its kernel launches, and most tensors would have a rate of their own."""
    return 2.0 ** (round(RATES_PER_OCTAVE * math.log2(rate)) / RATES_PER_OCTAVE) if 0 < rate < math.inf else rate


def run_classifier_training(
    model: Classifier,
    rates: Mapping[Tensor, float],
    steps: Iterable[Iterable[Tensor]],
    step_count: int,
    title: str,
    *,
    clip: bool = False,
    muon_parameters: Collection[Tensor] = (),
) -> None:
    """Run the shared loop. `steps` should compute its losses with `model.with_training_precision()`."""
    if model.gpu_optimized:
        rates = {weight: round_learning_rate(rate) for weight, rate in rates.items()}
    interval = GPU_LOSS_CHECK_INTERVAL if model.gpu_optimized or model.device.type != "cpu" else 1
    chance_loss = math.log(model.class_count)
    run_training_loop(rates, steps, step_count, title, chance_loss, clip, muon_parameters, loss_check_interval=interval)


@dataclass
class ClassifierTrainer:
    """Trains copies of one classifier, and counts the cost. It draws from the global random generators.

    Attributes:
        records: The training set. `records.batch(indices)` returns a batch with `inputs` and `labels`.
        learning_rate_scales: For each trainable tensor, the factor that turns `rate` into its peak learning rate.
        frozen_norms: The normalization layers whose running statistics must not change.
        pretrained_names: The tensors that are in `base`.
        batch_size: The number of records in a training step.
        spent: The consumed budget, in records trained on. A forward pass alone costs a third.
        create_objective: Returns the default loss function.
        user_loss: The `loss` of the options, if any.
        user_class_weighting: "loss" in that case, or else the `class_weights` of the options, if any.
        find_weight_copies: Returns the source of each tensor that copies another, as in a moving average.
    """

    records: Records
    learning_rate_scales: dict[str, float]
    frozen_norms: frozenset[str]
    pretrained_names: frozenset[str]
    batch_size: int
    spent: float = 0.0
    create_objective: Callable[[], Objective] = Objective
    user_loss: Criterion | None = None
    user_class_weighting: str | list[float] | None = None
    find_weight_copies: Callable[[], dict[str, str]] = dict

    @classmethod
    def from_model(
        cls, model: Classifier, records: Records, origin: WeightInitializer, budget: float | None = None
    ) -> "ClassifierTrainer":
        steps_per_epoch = max(32, MIN_BUDGET_STEPS / budget) if budget else 32
        batch_size = int(np.clip(len(records) / steps_per_epoch, 16, 128))
        scales, frozen_norms = origin.compute_update_scales(model), origin.find_frozen_norm_layers(model)
        return cls(records, scales, frozen_norms, frozenset(origin.base), batch_size)

    @cached_property
    def objective(self) -> Objective:
        """Created on first use, which may score records and add to `spent`."""
        return self.create_objective()

    def compute_loss(self, model: Classifier, batch: Batch) -> Tensor:
        """Return the default training loss, which keeps the original model's class balance."""
        return self.objective(model.logits(batch.inputs), batch.labels)

    def _select_muon_parameters(self, model: Classifier, indices: RecordIndices) -> list[Tensor]:
        """Return the cheapest hidden weights outside `base`, up to MAX_MUON_FLOP_FRACTION of this batch."""
        if not (weights := list_hidden_weights(model, self.pretrained_names)):
            return []
        self.spent += 2
        max_flops = MAX_MUON_FLOP_FRACTION * len(indices) * count_training_flops(model, self.records, indices)
        return weights[: count_affordable_muon_weights(weights, max_flops)]

    def sample_batches(self, indices: RecordIndices, steps: int, size: int | None = None) -> list[RecordIndices]:
        """Return `steps` full batches from consecutive shuffled epochs, with records of similar length together."""
        return sample_batches(self.records, indices, steps, size or self.batch_size)

    def train(
        self, model: Classifier, positions: RecordIndices, steps: int, rate: float, title: str, loss: Loss | None = None
    ) -> None:
        """Train `model` in place with warm-up and linear decay, add the cost to `spent`, and leave it in eval mode.

        Args:
            model: A copy from `job.model.trainable_copy()`.
            positions: The indices of the records to train on.
            steps: The number of optimizer steps, each on `batch_size` records.
            rate: The peak learning rate, relative to each tensor's scale.
            title: The label of the progress bar.
            loss: `loss(model, batch)`, which returns a scalar. By default `compute_loss`.

        Raises:
            DivergedError: If the loss explodes, or the weights stop being finite.
        """
        self.train_on_batches(model, self.sample_batches(positions, steps), rate, title, loss or self.compute_loss)

    def train_on_batches(
        self, model: Classifier, batches: Sequence[RecordIndices], rate: float, title: str, loss: Loss
    ) -> None:
        training_view = model.with_training_precision()

        def iterate_losses(indices: RecordIndices) -> Iterator[Tensor]:
            self.spent += len(indices)
            yield loss(training_view, self.records.batch(indices, augment=True))

        scales = self.learning_rate_scales
        rates: dict[Tensor, float] = {weight: rate * scales[name] for name, weight in model.trainable().items()}
        muon_parameters = self._select_muon_parameters(model, batches[0]) if model.was_reset else []
        model.module.train()
        for name in self.frozen_norms:
            model.module.get_submodule(name).eval()
        # A tensor that equals `base` has a rate of 0. Skipping its gradient saves much time, as for embeddings.
        frozen = [weight.requires_grad_(False) for weight, peak in rates.items() if not peak and any(rates.values())]
        rates = {weight: peak for weight, peak in rates.items() if weight.requires_grad}
        steps = map(iterate_losses, batches)
        try:
            run_classifier_training(model, rates, steps, len(batches), title, muon_parameters=muon_parameters)
        finally:
            for weight in frozen:
                weight.requires_grad_()
        model.module.eval()

    def count_batch_norm_steps(self, model: Classifier, allowance: float = math.inf) -> int:
        """Return the number of batches for `update_batch_norm`, within an `allowance` in the unit of `spent`."""
        if set(get_norm_layers(model)) <= self.frozen_norms:
            return 0
        return max(1, int(min(MAX_BATCH_NORM_RECORDS, len(self.records), allowance / FORWARD_COST) / self.batch_size))

    @torch.no_grad()
    def update_batch_norm(self, model: Classifier, indices: RecordIndices, steps: int) -> None:
        """Re-estimate the running statistics on `indices`, since the old ones include the forget set."""
        layers = [layer for name, layer in get_norm_layers(model).items() if name not in self.frozen_norms]
        if not layers:
            return
        momenta = [layer.momentum for layer in layers]
        model.module.eval()  # dropout is off, as at inference
        for layer in layers:
            layer.reset_running_stats()
            layer.train()
        for step, batch_indices in enumerate(self.sample_batches(indices, steps)):
            for layer in layers:
                layer.momentum = 1 / (step + 1)  # a cumulative average
            model.logits(self.records.batch(batch_indices, augment=True).inputs)
            self.spent += FORWARD_COST * len(batch_indices)
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
        model.module.eval()
