"""Fine-tuning from a pretrained base, for a fraction of the usual cost.

The first round trains a part of the model, on cached activations of the frozen stages below it:

    upper   The output layer is fitted by logistic regression, and then the upper half of the blocks is fine-tuned.
            A good head preserves the pretrained features (Kumar et al., 2022), so one epoch is usually enough.
            Later rounds train all blocks, and the last ones also the embeddings.
    middle  For a convolutional network on inputs so small that its last feature map is at most 2 × 2. The features of
            the base are then poor, and the last convolutions have most of the weights but see mostly padding. They
            stay as they are, and the blocks below them are trained at a high rate, with Muon and label smoothing.

Dropout is off. Each learning rate is proportional to its tensor's scale in `base`, or after initialization.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices
from untrain.data.fingerprints import Determinism
from untrain.data.schema import ModelInputs
from untrain.errors import InputError
from untrain.models.initialization import MIN_UPDATE_SCALE, compute_rms, get_norm_layers
from untrain.training.classifier import (
    FORWARD_COST,
    count_training_flops,
    list_hidden_weights,
    run_classifier_training,
    sample_batches,
)
from untrain.training.linear_probing import find_output_layer, fit_linear_layer
from untrain.training.loop import count_affordable_muon_weights
from untrain.training.retraining.clean_start import NORM_MOMENTUM, CleanStart, TrainingRound, round_down_to_power_of_two
from untrain.training.retraining.small_maps import find_small_map_layers, skip_padding
from untrain.training.retraining.stages import ActivationCache, FrozenPrefix, trace_stage_calls

# Learning rates are relative to a tensor's RMS.
RATE, BATCH_NORM_RATE, MIDDLE_RATE = 0.003, 0.01, 0.05
MIN_NEW_LAYER_RATE, NEW_HEAD_RATE = 0.02, 0.1
FALLBACK_RATE_FACTOR = 0.25
FROZEN_BLOCK_FRACTIONS = {"upper": 0.5, "middle": 0.25}  # at the bottom
MIN_EPOCHS = {"upper": 1.0, "middle": 1.25}
MIDDLE_LABEL_SMOOTHING = 0.1
LATER_ROUND_LENGTHS, FIRST_EMBEDDING_ROUND = (1, 2, 4, 8), 2  # in first rounds; an index
TARGET_STEPS_PER_EPOCH, MIN_BATCH_SIZE, MAX_BATCH_SIZE = 40, 16, 64
MIN_STEPS, MIN_STEPS_WITHOUT_HEAD, MIN_AFFORDABLE_STEPS = 16, 40, 8
MAX_HEAD_RECORDS, MIN_HEAD_RECORDS, MIN_HEAD_RECORDS_PER_CLASS = 16_384, 64, 32
MAX_HEAD_LOGIT_COUNT = 1 << 25  # records × classes
EPOCH_INCREMENT = 0.25
MAX_MUON_FLOP_FRACTION = 0.25  # of the FLOPs of a step on all weights
EMBEDDING_TYPES = (nn.Embedding, nn.EmbeddingBag)


@dataclass(frozen=True)
class ModelStructure:
    """What a forward pass over two retained records shows about the model. All weights listed here are trainable."""

    start: CleanStart
    weights: list[Tensor]
    new_weights: frozenset[Tensor]  # those that `base` lacks
    inputs: ModelInputs
    stage_calls: list[nn.Module]
    head_name: str | None  # of the output layer, if it is a linear layer on one feature vector per record

    @classmethod
    def from_start(cls, start: CleanStart) -> "ModelStructure":
        model, indices = start.model, np.resize(start.indices, 2)
        for layer in model.module.modules():
            if isinstance(layer, nn.DataParallel):  # the calls of a replica on another GPU cannot be intercepted
                layer.device_ids = layer.device_ids[:1]
        weights, inputs = model.trainable(), start.records.batch(indices).inputs
        new_weights = frozenset(weight for name, weight in weights.items() if name not in start.pretrained_names)
        head_name = find_output_layer(model, start.records, indices)
        return cls(start, list(weights.values()), new_weights, inputs, trace_stage_calls(model, inputs), head_name)

    @cached_property
    def head_weights(self) -> set[Tensor]:
        module = self.start.model.module
        return set() if self.head_name is None else set(module.get_submodule(self.head_name).parameters())

    @cached_property
    def embeddings(self) -> set[Tensor]:
        layers = (layer for layer in self.start.model.module.modules() if isinstance(layer, EMBEDDING_TYPES))
        return {layer.weight for layer in layers} - self.new_weights

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The stages that hold most of the backbone's computation, trainable or not, in order."""
        excluded = self.embeddings | self.head_weights | self.new_weights
        stages = [
            stage
            for stage in dict.fromkeys(self.stage_calls)
            if any(weight.ndim > 1 and weight not in excluded for weight in stage.parameters())
        ]
        # A stem or a pooler is small beside the repeated blocks.
        types = list(map(type, stages))
        return [stage for stage in stages if types.count(type(stage)) > 1] or stages

    @cached_property
    def small_map_layers(self) -> list[nn.Conv2d]:
        return find_small_map_layers(self.start.model, self.inputs)

    def select_first_weights(self, layers: str) -> list[Tensor]:
        """Return the weights that the first round trains: the new ones, and those of `base` that `layers` names."""
        frozen_count = int(FROZEN_BLOCK_FRACTIONS[layers] * len(self.blocks))
        first_call = self.stage_calls.index(self.blocks[frozen_count]) if frozen_count else 0
        selected: set[Tensor] = {weight for stage in self.stage_calls[first_call:] for weight in stage.parameters()}
        selected -= self.embeddings
        if layers == "middle":
            selected -= {layer.weight for layer in self.small_map_layers}
        selected = selected.union(self.new_weights, self.head_weights)
        return [weight for weight in self.weights if weight in selected] or self.weights

    def list_trained_stages(self, weights: list[Tensor]) -> list[nn.Module]:
        """Return the stages from the first that has one of `weights`, or all if one of `weights` is in no stage."""
        trained, calls = set(weights), self.stage_calls
        if not trained <= {weight for stage in calls for weight in stage.parameters()}:
            return calls
        return calls[next(index for index, stage in enumerate(calls) if not trained.isdisjoint(stage.parameters())) :]

    def estimate_record_cost(self, weights: list[Tensor]) -> float:
        """Return the cost of a step on `weights` as a fraction of a step on all, if no activation is cached."""
        stages = set(self.list_trained_stages(weights))
        fraction = sum(block in stages for block in self.blocks) / len(self.blocks) if self.blocks else 1.0
        return fraction + (1 - fraction) * FORWARD_COST


def _select_batch_size(start: CleanStart) -> int:
    # The user's loss may be a weighted mean, which underweights rare classes in a small batch.
    step_count = TARGET_STEPS_PER_EPOCH if start.objective.criterion is None else MIN_STEPS
    return 1 << round(math.log2(np.clip(len(start.indices) / step_count, MIN_BATCH_SIZE, MAX_BATCH_SIZE)))


def _create_recipe(structure: ModelStructure, layers: str, rate: float, max_cost: float) -> dict[str, Any] | None:
    """Return None if `max_cost` allows neither a head nor a few steps."""
    record_count, weights = len(structure.start.indices), structure.select_first_weights(layers)
    batch_size, head_records = _select_batch_size(structure.start), 0
    if layers == "upper" and structure.head_name is not None and max_cost >= MIN_HEAD_RECORDS * FORWARD_COST:
        head_records = min(MAX_HEAD_RECORDS, MAX_HEAD_LOGIT_COUNT // structure.start.model.class_count)
        if min(head_records, record_count) * FORWARD_COST > max_cost:
            head_records = round_down_to_power_of_two(max_cost / FORWARD_COST)
    steps_per_epoch = math.ceil(record_count / batch_size)
    min_steps = MIN_STEPS if head_records else MIN_STEPS_WITHOUT_HEAD
    epochs = max(MIN_EPOCHS[layers], EPOCH_INCREMENT * math.ceil(min_steps / steps_per_epoch / EPOCH_INCREMENT))
    remaining_cost = max_cost - min(head_records, record_count) * FORWARD_COST
    max_epochs = remaining_cost / (steps_per_epoch * batch_size * structure.estimate_record_cost(weights))
    if max_epochs < epochs:
        epochs = 2.0 ** math.floor(math.log2(max_epochs)) if max_epochs > 0 else 0.0
        epochs = epochs if epochs * steps_per_epoch >= MIN_AFFORDABLE_STEPS else 0.0
    if not epochs and not head_records:
        return None
    return {"layers": layers, "head_records": head_records, "epochs": epochs, "batch_size": batch_size, "rate": rate}


def list_recipes(start: CleanStart, max_cost: float) -> list[dict[str, Any]]:
    """Return a fast recipe and a cautious one, with first rounds that cost at most `max_cost` records."""
    structure = ModelStructure.from_start(start)
    has_batch_norm = bool(get_norm_layers(start.model).keys() - start.frozen_norms)
    rate = BATCH_NORM_RATE if has_batch_norm else RATE
    choices = [("upper", rate), ("upper", FALLBACK_RATE_FACTOR * rate)]
    if has_batch_norm and structure.small_map_layers:
        middle_weights = set(structure.select_first_weights("middle")) - structure.new_weights - structure.head_weights
        if any(weight.ndim > 1 for weight in middle_weights):
            choices = [("middle", MIDDLE_RATE), ("upper", rate)]
    recipes = (_create_recipe(structure, layers, rate, max_cost) for layers, rate in choices)
    return [recipe for recipe in recipes if recipe is not None]


@dataclass
class FineTuning:
    """The rounds of one recipe. The fields after `structure` are its settings."""

    structure: ModelStructure
    layers: str
    head_records: int
    epochs: float
    batch_size: int
    rate: float

    def __post_init__(self) -> None:
        has_integer_counts = isinstance(self.batch_size, int) and isinstance(self.head_records, int)
        is_in_range = self.batch_size > 1 and self.head_records >= 0 and 0 <= self.epochs < math.inf and self.rate > 0
        if not (has_integer_counts and is_in_range and (self.head_records or self.epochs)):
            raise InputError(
                f"The recipe has batch_size={self.batch_size!r}, head_records={self.head_records!r}, "
                f"epochs={self.epochs!r} and rate={self.rate!r}, which define no training. Give an integer batch_size "
                "above 1, a positive rate, and a positive integer head_records or positive epochs."
            )
        self._start, self._model = self.structure.start, self.structure.start.model
        self._training_view = self._model.with_training_precision()
        self._scales = {weight: max(MIN_UPDATE_SCALE, compute_rms(weight)) for weight in self.structure.weights}

    def _count_steps(self, epochs: float) -> int:
        return int(epochs * math.ceil(len(self._start.indices) / self.batch_size))

    def _split_by_length(self, indices: RecordIndices) -> list[RecordIndices]:
        indices = indices[self._start.records.lengths[indices].argsort(kind="stable")]
        return np.array_split(indices, math.ceil(len(indices) / self.batch_size)) if len(indices) else []

    def _create_batches(self) -> tuple[list[RecordIndices], int]:
        """Return batches with little padding, and how many of the first ones fit the head. Those cover every class."""
        indices = np.random.permutation(self._start.indices)
        labels = self._start.records.labels[indices]
        order = labels.argsort(kind="stable")
        class_ranks = (np.arange(len(labels)) - np.searchsorted(labels[order], labels[order]))[order.argsort()]
        reserved_count = min(MIN_HEAD_RECORDS_PER_CLASS, math.ceil(self.head_records / 4 / self._model.class_count))
        indices = indices[np.minimum(class_ranks, reserved_count).argsort(kind="stable")]
        head_batches, other_batches = map(self._split_by_length, np.split(indices, [self.head_records]))
        return head_batches + other_batches, len(head_batches)

    @torch.no_grad()
    def _fit_head(self, name: str, cache: ActivationCache, batch_count: int) -> None:
        layer, inputs, features, labels = self._model.module.get_submodule(name), [], [], []
        assert isinstance(layer, nn.Linear)
        with layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            for index in range(batch_count):
                labels.append(cache.compute_logits(index)[1].to(self._model.device))
                features.append(inputs[-1].flatten(1).to(layer.weight, copy=True))  # a view keeps all tokens
                inputs.clear()
        is_pretrained = layer.weight not in self.structure.new_weights
        fit_linear_layer(
            layer, torch.cat(features), torch.cat(labels), self._start.objective, is_pretrained=is_pretrained
        )
        self._scales |= {weight: max(MIN_UPDATE_SCALE, compute_rms(weight)) for weight in layer.parameters()}

    def _get_rate(self, weight: Tensor) -> float:
        if weight in self.structure.head_weights:
            return self.rate if self.head_records else NEW_HEAD_RATE
        return max(self.rate, MIN_NEW_LAYER_RATE) if weight in self.structure.new_weights else self.rate

    @cached_property
    def _retained_classes(self) -> Tensor:
        return torch.tensor(np.unique(self._start.records.labels[self._start.indices]), device=self._model.device)

    def _compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        objective = self._start.objective
        if self.layers != "middle" or objective.criterion is not None:
            return objective(logits, labels)
        uniform_loss = -objective.adjust_logits(logits).log_softmax(1).index_select(1, self._retained_classes).mean()
        return objective(logits, labels).lerp(uniform_loss, MIDDLE_LABEL_SMOOTHING)

    def _select_muon_weights(self) -> list[Tensor]:
        if self.layers != "middle":
            return []
        weights = list_hidden_weights(self._model, ())
        step_flops = self.batch_size * count_training_flops(self._model, self._start.records, self._start.indices)
        return weights[: count_affordable_muon_weights(weights, MAX_MUON_FLOP_FRACTION * step_flops)]

    def _train_weights(
        self, weights: list[Tensor], outputs: Iterator[tuple[Tensor, Tensor]], step_count: int, *, updates_norms: bool
    ) -> None:
        """Each of `outputs` has the logits and the labels of one step, and is computed on demand."""
        module, trained = self._model.module, set(weights)
        try:
            for weight in self.structure.weights:
                weight.requires_grad_(weight in trained)
            muon_weights = self._select_muon_weights()
            stages = self.structure.list_trained_stages(weights)
            trained_layers = {layer for stage in stages for layer in stage.modules()}
            for name, layer in get_norm_layers(self._model).items():
                if updates_norms and layer in trained_layers and name not in self._start.frozen_norms:
                    layer.train().momentum = NORM_MOMENTUM
            for recurrent_layer in filter(lambda layer: isinstance(layer, nn.RNNBase), trained_layers):
                recurrent_layer.train()  # cuDNN cannot differentiate it in eval mode
            with skip_padding(self.structure.small_map_layers if self.layers == "middle" else []):
                run_classifier_training(
                    self._model,
                    {weight: self._get_rate(weight) * self._scales[weight] for weight in weights},
                    ([self._compute_loss(logits, labels)] for logits, labels in outputs),
                    step_count,
                    "Retraining",
                    clip=not muon_weights,
                    muon_parameters=muon_weights,
                )
        finally:
            module.eval()
            for weight in self.structure.weights:
                weight.requires_grad_()

    def _train_on_cache(self, weights: list[Tensor], step_count: int, *, is_first_round: bool) -> None:
        structure, stages = self.structure, set(self.structure.list_trained_stages(weights))
        prefix = FrozenPrefix.find(self._training_view, structure.stage_calls, stages, structure.inputs)
        batches, head_batch_count = self._create_batches()
        cache = ActivationCache(prefix, self._start.records, batches)
        fits_head = is_first_round and head_batch_count > 0
        if fits_head and structure.head_name is not None:
            self._fit_head(structure.head_name, cache, head_batch_count)
        if step_count:
            orders = [np.random.permutation(len(batches)) for _ in range(math.ceil(step_count / len(batches)))]
            outputs = map(cache.compute_logits, np.concatenate(orders)[:step_count].tolist())
            # The head was fitted to the features that the base's running statistics give.
            self._train_weights(weights, outputs, step_count, updates_norms=not fits_head)

    def _train_on_records(self, weights: list[Tensor], step_count: int) -> None:
        """Unlike the cache, this draws new batches in each epoch, and applies the dataset's augmentation."""
        records = self._start.records
        batches = (
            records.batch(indices, augment=True)
            for indices in sample_batches(records, self._start.indices, step_count, self.batch_size)
        )
        outputs = ((self._training_view.logits(batch.inputs), batch.labels) for batch in batches)
        self._train_weights(weights, outputs, step_count, updates_norms=True)

    def plan_rounds(self) -> list[TrainingRound]:
        structure, record_count = self.structure, len(self._start.indices)
        weights = structure.select_first_weights(self.layers)
        is_fitted_by_head = structure.head_weights.issuperset(weights) and self.head_records >= record_count
        step_count = 0 if is_fitted_by_head else self._count_steps(self.epochs)
        cost = FORWARD_COST * min(self.head_records, record_count)
        cost += step_count * self.batch_size * structure.estimate_record_cost(weights)
        rounds = [TrainingRound(cost, partial(self._train_on_cache, weights, step_count, is_first_round=True))]
        for index, length in enumerate(LATER_ROUND_LENGTHS, start=1):
            if self.layers == "upper":
                excluded = structure.embeddings if index < FIRST_EMBEDDING_ROUND else set()
                weights = [weight for weight in structure.weights if weight not in excluded] or structure.weights
            step_count = length * max(MIN_STEPS, self._count_steps(max(1.0, self.epochs)))
            record_cost = structure.estimate_record_cost(weights)
            train = partial(self._train_on_records, weights, step_count)
            if record_cost < 1 and self._start.records.determinism is Determinism.FIXED:
                train = partial(self._train_on_cache, weights, step_count, is_first_round=False)
            rounds.append(TrainingRound(step_count * self.batch_size * record_cost, train))
        return rounds


def plan_rounds(start: CleanStart, settings: Mapping[str, Any]) -> list[TrainingRound]:
    values = (settings[name] for name in ("layers", "head_records", "epochs", "batch_size", "rate"))
    return FineTuning(ModelStructure.from_start(start), *values).plan_rounds()
