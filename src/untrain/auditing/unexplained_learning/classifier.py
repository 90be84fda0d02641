"""Find the classes and the tokens that a classifier learned although `train` lacks them."""

from collections import defaultdict
from contextlib import ExitStack, suppress

import numpy as np
import torch
from torch import Tensor, nn

from untrain.auditing.unexplained_learning.embeddings import (
    TOLERATED_TOKEN_COUNT,
    describe_absent_tokens,
    find_trained_rows,
)
from untrain.data.dataset import RecordIndices
from untrain.data.fingerprints import iterate_leaves, map_tensors
from untrain.data.schema import ModelInputs
from untrain.errors import format_values
from untrain.models.classifier import Classifier, copy_module, iterate_scoring_batches
from untrain.tasks.classifier.request import ClassifierRequest

PROBE_ROW_FRACTION, MIN_PROBE_ROWS, MAX_PROBE_ROWS = 1 / 16, 128, 1024
NEGLIGIBLE_PROBE_COST = 1e9  # rows × parameters; a small model gets as many probe rows as this allows
PROBE_NOISE_SCALE = 2.0  # in standard deviations of each input feature
# Training only ever lowers the logit of an output that has no rows, so no input makes that output confident.
CONFIDENT_PROBABILITY, MIN_CONFIDENT_COUNT = 0.6, 3
EMBEDDING_PROBE_ROWS = 4


def _add_noise(values: Tensor) -> Tensor:
    if not values.is_floating_point():
        return values
    return values.mean(0) + PROBE_NOISE_SCALE * values.std(0) * torch.randn_like(values)


def _extrapolate(values: Tensor) -> Tensor:
    """Add to each row the difference between two others."""
    return values + values.roll(1, 0) - values.roll(2, 0) if values.is_floating_point() else values


@torch.no_grad()
def _count_confident_predictions(
    models: list[Classifier], request: ClassifierRequest, classes: RecordIndices
) -> list[Tensor]:
    """Return, for each model and class, its confident predictions on real and on synthetic inputs."""
    parameter_count = sum(weight.numel() for weight in request.model.module.parameters())
    row_count = max(MIN_PROBE_ROWS, PROBE_ROW_FRACTION * len(request.train), NEGLIGIBLE_PROBE_COST / parameter_count)
    indices = np.random.permutation(request.retain_indices)[: int(min(row_count, MAX_PROBE_ROWS))]
    logits: list[list[Tensor]] = [[] for _ in models]
    with ExitStack() as precisions:
        for model in models:
            precisions.enter_context(model.use_fastest_precision())
        for batch in iterate_scoring_batches(request.train, indices):
            probes = [batch.inputs]
            if any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in iterate_leaves(batch.inputs)):
                probes += [map_tensors(transform, batch.inputs) for transform in (_add_noise, _extrapolate)]
            for model, outputs in zip(models, logits, strict=True):
                outputs.append(model.logits(probes[0]).cpu())
                for probe in probes[1:]:
                    with suppress(Exception):  # a model may reject values that no real record has
                        outputs.append(model.logits(probe).cpu())
    if request.holdout and len(indices := np.flatnonzero(np.isin(request.holdout.labels, classes))):
        for model, outputs in zip(models, logits, strict=True):
            outputs.append(model.predict_logits(request.holdout, indices[:MIN_PROBE_ROWS]))
    return [(torch.cat(outputs).softmax(1)[:, classes] > CONFIDENT_PROBABILITY).sum(0) for outputs in logits]


def _create_base_classifier(request: ClassifierRequest) -> Classifier | None:
    """Return `base` as a classifier, or None unless it has every parameter of the model."""
    base = request.initializer.base
    if not all(name in base for name, _ in request.model.module.named_parameters()):
        return None
    module = copy_module(request.model.module)
    module.load_state_dict(base, strict=False)
    return request.model.with_module(module.eval())


def find_absent_classes(request: ClassifierRequest, deleted_count: int) -> list[str]:
    """An output without rows may merely be spare, so it counts only if the model predicts it, and `base` does not."""
    class_sizes = np.bincount(request.train.labels, minlength=request.model.class_count)
    absent_classes = np.flatnonzero(class_sizes == 0)
    if len(absent_classes) == 0 or 2 * deleted_count >= class_sizes[class_sizes > 0].min():
        return []  # an earlier request may have removed a whole class
    request.model.module.eval()
    models = list(filter(None, (request.model, _create_base_classifier(request))))
    counts, *base_counts = _count_confident_predictions(models, request, absent_classes)
    is_learned = counts >= MIN_CONFIDENT_COUNT
    if not is_learned.any() or any(base_count.sum() >= MIN_CONFIDENT_COUNT for base_count in base_counts):
        return []
    labels = format_values(absent_classes[is_learned.numpy()].tolist())
    return [
        f"The model predicts classes of which `train` has no row ({labels}), and retraining would drop them. "
        "Add their rows to `train`, or give your whole training as `fit`."
    ]


def _list_input_tensors(inputs: ModelInputs) -> list[Tensor]:
    return [leaf for leaf in iterate_leaves(inputs) if isinstance(leaf, Tensor)]


@torch.no_grad()
def _find_embedded_inputs(request: ClassifierRequest, layers: dict[str, nn.Embedding]) -> dict[str, list[int]]:
    """Return the indices of the input tensors that each layer embeds, for the layers that embed nothing else."""
    inputs = request.train.batch(np.resize(request.retain_indices, EMBEDDING_PROBE_ROWS)).inputs
    tensors, calls = _list_input_tensors(inputs), defaultdict[nn.Module, list[int | None]](list)

    def record_call(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        matches = (
            index
            for index, tensor in enumerate(tensors)
            if arguments and not tensor.is_floating_point()
            if torch.equal(tensor.flatten().cpu().long(), arguments[0].flatten().cpu().long())
        )
        calls[layer].append(next(matches, None))

    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(record_call))
        request.model.module.eval()
        request.model.forward(inputs)
    return {
        name: [index for index in calls[layer] if index is not None]
        for name, layer in layers.items()
        if calls[layer] and None not in calls[layer]
    }


def find_absent_tokens(request: ClassifierRequest, deleted_count: int) -> list[str]:
    base = request.initializer.base
    layers = {
        name: layer
        for name, layer in request.model.module.named_modules()
        if isinstance(layer, nn.Embedding) and f"{name}.weight" in base and layer.num_embeddings > TOLERATED_TOKEN_COUNT
    }
    if not layers or not (sources := _find_embedded_inputs(request, layers)):
        return []
    token_counts = {name: torch.zeros(layers[name].num_embeddings, dtype=torch.int64) for name in sources}
    for batch in iterate_scoring_batches(request.train, np.arange(len(request.train))):
        tensors = _list_input_tensors(batch.inputs)
        for name, counts in token_counts.items():
            for index in sources[name]:
                counts += tensors[index].flatten().cpu().bincount(minlength=len(counts))[: len(counts)]
    for name, counts in token_counts.items():
        is_trained = find_trained_rows(layers[name].weight, base[f"{name}.weight"], counts)
        if findings := describe_absent_tokens(is_trained, counts, deleted_count / len(request.train)):
            return findings
    return []
