"""Training from a new initialization in few epochs: Muon on the hidden weights, and Adam on the other tensors.

Each learning rate is proportional to its tensor's initial scale, so no architecture needs tuning. Every round has its
own warm-up and decay, and doubles the total cost.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError, validate_integer
from untrain.models.classifier import repeat_single_index
from untrain.models.initialization import compute_rms, get_norm_layers
from untrain.models.reinitialization import DENSE_LAYER_TYPES
from untrain.training.classifier import (
    count_training_flops,
    list_hidden_weights,
    run_classifier_training,
    sample_batches,
)
from untrain.training.loop import NEGLIGIBLE_MAGNITUDE, count_affordable_muon_weights, count_muon_flops
from untrain.training.retraining.clean_start import NORM_MOMENTUM, CleanStart, TrainingRound, round_down_to_power_of_two

RATE, FALLBACK_RATE = 0.1, 0.02  # of Adam, relative to a matrix's initial RMS
MUON_RATE_FACTOR, PRETRAINED_RATE_FACTOR = 3.0, 0.2
VECTOR_SCALE, BATCH_NORM_SCALE = 0.1, 0.4  # they stand in for the RMS of a bias or a gain
EPOCHS, CONVOLUTIONAL_EPOCHS = 3, 2  # of the first round; a convolution learns from many positions of each record
MIN_STEPS, MIN_ADAM_STEPS, MIN_AFFORDABLE_STEPS = 48, 192, 8
TARGET_STEPS_PER_EPOCH, MIN_STEPS_PER_EPOCH = 64, 4
MIN_BATCH_SIZE, DEFAULT_BATCH_SIZE, MAX_BATCH_SIZE = 16, 128, 512
TARGET_MUON_OVERHEAD, MAX_MUON_OVERHEAD = 2.0, 8.0  # its FLOPs over those of the forward and backward pass
ROUND_LENGTHS = (1, 1, 2, 4, 8)  # in first rounds
MAX_INITIAL_OUTPUT_RMS, SCALING_ROW_COUNT = 4.0, 12
EMBEDDING_INITIAL_FRACTION = 0.1


def _select_batch_size(start: CleanStart, muon_cost: float) -> int:
    """`muon_cost` is that of one Muon step, in records trained on. A larger batch amortizes it."""
    record_count = len(start.indices)
    size = min(record_count / TARGET_STEPS_PER_EPOCH, DEFAULT_BATCH_SIZE)
    if start.objective.criterion is not None:  # a weighted mean over a small batch underweights rare classes
        size = DEFAULT_BATCH_SIZE
    size = min(max(size, 2 * muon_cost / TARGET_MUON_OVERHEAD), MAX_BATCH_SIZE, record_count / MIN_STEPS_PER_EPOCH)
    return max(MIN_BATCH_SIZE, round_down_to_power_of_two(size))


def _list_new_weights(start: CleanStart) -> set[Tensor]:
    return {weight for name, weight in start.model.trainable().items() if name not in start.pretrained_names}


def _list_muon_candidates(start: CleanStart) -> list[Tensor]:
    return list_hidden_weights(start.model, start.pretrained_names)


def list_recipes(start: CleanStart, max_cost: float, rate: float = RATE) -> list[dict[str, Any]]:
    """Return a fast recipe and a cautious one, with first rounds that cost at most `max_cost` records."""
    record_count, candidates = len(start.indices), _list_muon_candidates(start)
    record_flops = count_training_flops(start.model, start.records, start.indices)
    is_convolutional = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in start.model.module.modules())
    min_epochs = CONVOLUTIONAL_EPOCHS if is_convolutional else EPOCHS

    def create_recipe(rate: float, weights: list[Tensor]) -> dict[str, Any]:
        batch_size = _select_batch_size(start, sum(map(count_muon_flops, weights)) / record_flops)
        muon_count = count_affordable_muon_weights(weights, MAX_MUON_OVERHEAD * batch_size * record_flops)
        min_steps = MIN_STEPS if weights and muon_count == len(weights) else MIN_ADAM_STEPS
        epochs: float = max(min_epochs, math.ceil(min_steps * batch_size / record_count))
        if epochs * record_count > max_cost:
            unit = 2.0 ** math.floor(math.log2(max_cost / record_count) - 3)
            epochs = unit * math.floor(max_cost / record_count / unit)
            batch_size = min(batch_size, max(MIN_BATCH_SIZE, round_down_to_power_of_two(max_cost / MIN_STEPS)))
        return {"epochs": epochs, "batch_size": batch_size, "rate": rate, "muon_weights": muon_count}

    if max_cost < MIN_AFFORDABLE_STEPS * MIN_BATCH_SIZE:
        return []
    return [create_recipe(rate, candidates), create_recipe(rate * FALLBACK_RATE / RATE, [])]


@torch.no_grad()
def _limit_initial_outputs(start: CleanStart, indices: RecordIndices) -> None:
    """Shrink each layer whose outputs are large, as on unscaled inputs (Mishkin and Matas, 2016)."""
    trainable = _list_new_weights(start)

    def shrink_layer(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        if not MAX_INITIAL_OUTPUT_RMS < (rms := compute_rms(output)) < math.inf:
            return output
        for weight in trainable.intersection(layer.parameters(recurse=False)):
            weight.div_(rms)
        return output / rms

    layers = [layer for layer in start.model.module.modules() if isinstance(layer, DENSE_LAYER_TYPES)]
    hooks = [layer.register_forward_hook(shrink_layer) for layer in layers if layer.weight in trainable]
    try:
        start.model.logits(start.records.batch(repeat_single_index(indices)).inputs)
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def _shrink_embeddings(start: CleanStart) -> None:
    """The initial vector of a rare token is noise, which a short training does not overwrite."""
    layers = (layer for layer in start.model.module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    for weight in _list_new_weights(start).intersection(layer.weight for layer in layers):
        weight.mul_(EMBEDDING_INITIAL_FRACTION)


def _compute_scale(weight: Tensor, layer: nn.Module) -> float:
    if isinstance(layer, nn.modules.batchnorm._NormBase):
        return BATCH_NORM_SCALE
    if weight.squeeze().ndim < 2 and (weight.ndim < 2 or not weight.std() > 0):
        return VECTOR_SCALE
    return compute_rms(weight) or 1 / math.sqrt(3 * weight[0].numel())


def plan_rounds(start: CleanStart, settings: Mapping[str, Any]) -> list[TrainingRound]:
    model, batch_size = start.model, settings["batch_size"]
    validate_integer("batch_size", batch_size, 2)
    if not (0 < settings["rate"] < math.inf and 0 < settings["epochs"] < math.inf):
        raise InputError(f"The recipe has rate={settings['rate']}, epochs={settings['epochs']}. Both must be positive.")
    muon_weights = set(_list_muon_candidates(start)[: settings["muon_weights"]])
    training_view = model.with_training_precision()

    @cache
    def initialize_rates() -> dict[Tensor, float]:
        _limit_initial_outputs(start, np.random.permutation(start.indices)[:SCALING_ROW_COUNT])
        rates: dict[Tensor, float] = {}
        for name, weight in model.trainable().items():
            scale = _compute_scale(weight, model.module.get_submodule(name.rpartition(".")[0]))
            factor = PRETRAINED_RATE_FACTOR if name in start.pretrained_names else 1.0
            rates[weight] = settings["rate"] * scale * (MUON_RATE_FACTOR if weight in muon_weights else factor)
        _shrink_embeddings(start)
        return rates

    def iterate_losses(indices: RecordIndices) -> Iterator[Tensor]:
        batch = start.records.batch(indices, augment=True)
        logits = training_view.logits(batch.inputs)
        logits.register_hook(partial(nn.functional.hardshrink, lambd=NEGLIGIBLE_MAGNITUDE))
        yield start.objective(logits, batch.labels)

    def train_round(step_count: int) -> None:
        model.module.train()
        for name, layer in get_norm_layers(model).items():
            layer.train(name not in start.frozen_norms).momentum = NORM_MOMENTUM
        rates = initialize_rates()
        steps = map(iterate_losses, sample_batches(start.records, start.indices, step_count, batch_size))
        run_classifier_training(
            model, rates, steps, step_count, "Retraining", clip=not muon_weights, muon_parameters=muon_weights
        )

    first_steps = max(1, int(settings["epochs"] * len(start.indices) / batch_size))
    step_counts = (first_steps * length for length in ROUND_LENGTHS)
    return [TrainingRound(count * batch_size, partial(train_round, count)) for count in step_counts]
