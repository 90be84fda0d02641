"""Create trainers with the user's loss or the original model's class balance, and train the audit's auxiliary models.

Training draws from the global random generators.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices
from untrain.data.labeled_dataset import ClassNames
from untrain.errors import DivergedError, InputError, format_values
from untrain.methods.guard import DamageGuard
from untrain.models.classifier import Classifier, Criterion, Objective
from untrain.models.initialization import WeightInitializer
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.training.class_balance import (
    MAX_CALIBRATION_ROWS,
    ValidationSet,
    create_validation_set,
    create_weighted_criterion,
    estimate_logit_offsets,
)
from untrain.training.classifier import ClassifierTrainer

MAX_PROBE_LABELS = 7
RELEARNING_RATES, RELEARNING_STEP_RANGE = (0.01, 0.001), (32, 128)
PROXY_LEARNING_RATE, PROXY_STEP_RANGE = 0.1, (128, 512)


def _resolve_class_index(key: Any, request: ClassifierRequest) -> int:
    if request.class_names and not isinstance(key, Integral):
        return ClassNames(request.class_names).encode_labels([key], "`class_weights`")[0]
    is_index = isinstance(key, Integral) or (isinstance(key, str) and key.isdecimal())
    if not is_index or not 0 <= int(key) < request.model.class_count:
        raise InputError(
            f"`class_weights` has the key {key!r}, which is not a class of the model. "
            f"Use class indices from 0 to {request.model.class_count - 1}."
        )
    return int(key)


def _parse_class_weights(value: Any, request: ClassifierRequest, counts: RecordIndices) -> str | list[float]:
    """Return "balanced", or one weight per class. `counts` are the retained rows of each class."""
    if isinstance(value, str):
        if value != "balanced":
            raise InputError(f'class_weights={value!r} is not supported. Give "balanced", a sequence or a mapping.')
        return value
    if isinstance(value, Mapping | pd.Series):
        by_index = {_resolve_class_index(key, request): weight for key, weight in value.items()}
        if len(by_index) < len(value):
            raise InputError(
                f"The keys {format_values(value.keys())} of `class_weights` repeat a class. Give each once."
            )
        value = [by_index.get(index, 1.0) for index in range(len(counts))]
    try:
        weights = np.array(value.tolist() if isinstance(value, Tensor) else value, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"`class_weights` is not numeric ({error}). Give one number per class.") from error
    if weights.shape != counts.shape:
        raise InputError(
            f"`class_weights` has the shape {list(weights.shape)}, but the model has {len(counts)} classes. "
            "Give one weight per class; for a single logit, [1, pos_weight]."
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights @ counts > 0):
        raise InputError(
            f"`class_weights` has the values {format_values(weights.tolist())}, which do not define a loss. "
            "Give finite, non-negative weights, with a positive one for a retained class."
        )
    return list(weights.tolist())


def _call_loss(loss: Callable[..., Any], shape: tuple[int, ...] | None, logits: Tensor, labels: Tensor) -> Tensor:
    """Call `loss` on all logits, or with `shape` on one logit and float labels, as BCEWithLogitsLoss expects."""
    if shape is not None:
        logits, labels = (logits[:, 1] - logits[:, 0]).view(shape), labels.to(logits).view(shape)
    value = loss(logits, labels)
    if not isinstance(value, Tensor):
        raise TypeError(f"it returned a {type(value).__name__} instead of a tensor")
    return value.mean()


@torch.enable_grad()
def _validate_criterion(criterion: Criterion, labels: Tensor, class_count: int) -> None:
    """Raise unless a gradient step on `criterion` raises the logits of `labels`."""
    logits = torch.zeros(len(labels), class_count, device=labels.device, requires_grad=True)
    value = criterion(logits, labels)
    (gradient,) = torch.autograd.grad(value, logits)
    if not (value.isfinite() and gradient.isfinite().all()):
        raise ValueError("its value or gradient is not finite")
    if not criterion(logits - 2 * nn.functional.one_hot(labels, class_count), labels).isfinite():
        raise ValueError("it is not defined for negative logits")  # as a loss that expects probabilities
    label_gradients = (gradient - gradient.mean(1, keepdim=True)).gather(1, labels[:, None])
    if (label_gradients > 0).any() or not label_gradients.any():
        raise ValueError("minimizing it does not raise the logit of the label")


def adapt_loss(loss: Any, model: Classifier, retained_labels: RecordIndices) -> Criterion:
    """Return the user's `loss` as a function of all logits and integer labels."""
    labels = torch.from_numpy(np.resize(np.unique(retained_labels), MAX_PROBE_LABELS)).to(model.device)
    class_count = model.class_count
    if not callable(loss) or isinstance(loss, type):
        raise InputError(
            f"loss={loss!r} is not a function of (logits, labels). Give one such as nn.CrossEntropyLoss(weight=...)."
        )
    if isinstance(loss, nn.Module):
        loss = copy.deepcopy(loss).to(labels.device, torch.float32)
    errors = []
    for shape in (None, (-1,), (-1, 1)) if class_count == 2 else (None,):
        criterion = partial(_call_loss, loss, shape)
        try:
            _validate_criterion(criterion, labels, class_count)
        except Exception as error:
            errors.append(error)
        else:
            return criterion
    raise InputError(
        f"`loss` cannot be used on logits of shape {[len(labels), class_count]} and integer labels: {errors[0]}. "
        "Give a differentiable function of (logits, labels), not of probabilities, that returns the loss as a tensor."
    ) from errors[0]


def _count_retained_classes(request: ClassifierRequest) -> RecordIndices:
    return np.bincount(request.train.labels[request.retain_indices], minlength=request.model.class_count)


def create_criterion(request: ClassifierRequest) -> Criterion | None:
    """Return the loss that the options specify, or None if they specify none."""
    options = request.settings.options
    if options.loss is not None:
        return adapt_loss(options.loss, request.model, request.train.labels[request.retain_indices])
    if options.class_weights is None:
        return None
    counts = _count_retained_classes(request)
    return create_weighted_criterion(_parse_class_weights(options.class_weights, request, counts), counts)


def select_validation_set(request: ClassifierRequest) -> ValidationSet:
    """Return `request.utility_rows`, followed by retained training rows of the classes that are sparse in them."""
    removed_counts = np.bincount(request.train.labels[request.forget_indices], minlength=request.model.class_count)
    return create_validation_set(*request.utility_rows, request.train, request.retain_indices, removed_counts)


def create_trainer_and_guard(request: ClassifierRequest, budget: float | None) -> tuple[ClassifierTrainer, DamageGuard]:
    """Return the trainer and the guard for a method that runs on `request.model`. No row is scored until first use."""
    settings, criterion = request.settings, create_criterion(request)
    trainer = ClassifierTrainer.from_model(request.model, request.train, request.initializer, budget)
    validation = select_validation_set(request).stratify(int(settings.seed))
    guard = DamageGuard(request.model, validation, float(settings.max_damage), trainer, budget)
    trainer.create_objective = guard.estimate_objective if criterion is None else lambda: Objective(criterion=criterion)
    if settings.options.loss is not None:
        trainer.user_loss, trainer.user_class_weighting = criterion, "loss"
    elif (class_weights := settings.options.class_weights) is not None:
        trainer.user_class_weighting = _parse_class_weights(class_weights, request, _count_retained_classes(request))
    trainer.find_weight_copies = request.find_weight_copies
    return trainer, guard


def create_audit_trainer(
    request: ClassifierRequest, model: Classifier, original: Classifier, holdout_logits: Tensor
) -> ClassifierTrainer:
    """Return a trainer for copies of `model` with the class balance of `original`, whose logits are given."""
    trainer, settings = ClassifierTrainer.from_model(model, request.train, request.initializer), request.settings
    if (criterion := create_criterion(request)) is not None:
        trainer.objective = Objective(criterion=criterion)
        return trainer
    rows = select_validation_set(request).stratify(int(settings.seed))[:MAX_CALIBRATION_ROWS]
    logits = rows.score(original, None if request.holdout is None else holdout_logits)
    trainer.objective = Objective(estimate_logit_offsets(rows, logits, float(settings.max_damage)))
    return trainer


def _count_epoch_steps(trainer: ClassifierTrainer, retain_indices: RecordIndices, limits: tuple[int, int]) -> int:
    return int(np.clip(len(retain_indices) // trainer.batch_size, *limits))


def iterate_relearned_models(
    model: Classifier, trainer: ClassifierTrainer, retain_indices: RecordIndices
) -> Iterator[Classifier]:
    """Yield `model` briefly fine-tuned on the retain set, at decreasing rates. This reverses superficial unlearning."""
    steps = _count_epoch_steps(trainer, retain_indices, RELEARNING_STEP_RANGE)
    for rate in RELEARNING_RATES:
        tuned = model.trainable_copy()
        try:
            trainer.train(tuned, retain_indices, steps, rate, "Relearning")
        except DivergedError:
            continue
        yield tuned


def train_proxy_model(
    model: Classifier,
    trainer: ClassifierTrainer,
    initializer: WeightInitializer,
    retain_indices: RecordIndices,
    epochs: int = 1,
) -> Classifier | None:
    """Return a model trained briefly on the retain set, from untrained weights, or None if it diverges."""
    proxy = initializer.create_untrained_copy(model)
    try:
        steps = epochs * _count_epoch_steps(trainer, retain_indices, PROXY_STEP_RANGE)
        trainer.train(proxy, retain_indices, steps, PROXY_LEARNING_RATE, "Training a proxy model")
    except DivergedError:
        return None
    trainer.update_batch_norm(proxy, retain_indices, trainer.count_batch_norm_steps(proxy))
    return proxy
