"""Fit a classifier's output layer by logistic regression on fixed features.

On a pretrained backbone that takes one forward pass, and gives most of the accuracy of several epochs of fine-tuning
(Kumar et al., 2022).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices, Records
from untrain.models.classifier import Classifier, Criterion, Objective, extract_features

PRIOR_VARIANCE = 30.0  # of a weight, on features whose mean squared norm is 1
LABEL_NOISE_RATE = 0.2  # the assumed fraction of random labels
MAX_LBFGS_ITERATIONS = 100


def _expand_binary_logits(scores: Tensor) -> Tensor:
    return scores if scores.shape[1] > 1 else nn.functional.pad(scores, (1, 0))


def _compute_noise_robust_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy under random label noise, which limits the gradient of a mislabelled record.

    The noise follows the class frequencies. Uniform noise would account for all the records of a rare class.
    """
    log_likelihood = math.log(1 - LABEL_NOISE_RATE) - nn.functional.cross_entropy(logits, labels, reduction="none")
    return -log_likelihood.logaddexp((LABEL_NOISE_RATE * labels.bincount()[labels] / len(labels)).log()).mean()


def minimize_objective(objective: Callable[[], Tensor], *parameters: Tensor) -> None:
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=MAX_LBFGS_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        (loss := objective()).backward(inputs=parameters)
        return loss

    optimizer.step(compute_loss)


@torch.no_grad()
def find_output_layer(model: Classifier, records: Records, indices: RecordIndices) -> str | None:
    """Return the name of the trainable linear layer that produces the logits of the records at `indices`."""
    linear_layers = [(name, layer) for name, layer in model.module.named_modules() if isinstance(layer, nn.Linear)]
    if not linear_layers or (x := extract_features(model, records, indices)) is None:
        return None
    name, layer = linear_layers[-1]
    has_head_shape = layer.in_features == x.shape[1] and max(2, layer.out_features) == model.class_count
    if not (layer.weight.requires_grad and has_head_shape):
        return None
    actual = _expand_binary_logits(layer(x.to(layer.weight))).float().cpu().log_softmax(1).exp()
    return name if torch.allclose(actual, model.predict_logits(records, indices).softmax(1), atol=1e-4) else None


@torch.no_grad()
def fit_linear_layer(
    layer: nn.Linear, features: Tensor, labels: Tensor, objective: Objective, *, is_pretrained: bool = False
) -> None:
    """Fit `layer` by logistic regression on its inputs `features`: [records, features].

    The prior is centered on zero or, if `is_pretrained`, on the multiple of the present weights that fits best.
    """
    has_bias = layer.bias is not None and layer.bias.requires_grad
    feature_mean = features.mean(0) * has_bias
    x = features - feature_mean
    x /= (scale := x.square().sum(1).mean().sqrt().clamp_min(1e-12))
    weight = torch.zeros_like(layer.weight, dtype=x.dtype, requires_grad=True)
    bias = x.new_zeros(layer.out_features, requires_grad=True)
    logit_scale, prior_scale = x.new_ones((), requires_grad=True), x.new_zeros((), requires_grad=True)
    prior_weight = layer.weight / (x @ layer.weight.T).norm().clamp_min(1e-12) * len(x) ** 0.5 if is_pretrained else 0.0

    def compute_loss(criterion: Criterion) -> Tensor:
        prior = logit_scale**2 * (weight.square().sum() + bias.square().sum()) / (2 * PRIOR_VARIANCE * len(x))
        logits = logit_scale * _expand_binary_logits(x @ (weight + prior_scale * prior_weight).T + bias * has_bias)
        return criterion(objective.adjust_logits(logits), labels) + prior

    criterion = objective.criterion
    minimize_objective(lambda: compute_loss(criterion or _compute_noise_robust_loss), weight, bias, prior_scale)
    # Calibrate the logit scale, since the noise-robust loss is overconfident on a hard task.
    minimize_objective(lambda: compute_loss(criterion or nn.functional.cross_entropy), logit_scale)
    layer.weight.copy_(logit_scale * (weight + prior_scale * prior_weight) / scale)
    if has_bias:
        layer.bias.copy_(logit_scale * bias - layer.weight @ feature_mean)
