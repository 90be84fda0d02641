"""`untrain.influence` and the other parts of data valuation that need torch: `embed`, and a torch `fit` as a learner.

TracIn (Pruthi et al., 2020) sums learning rate · ∇loss(record) · ∇loss(query) over checkpoints. Each term is the
directional derivative of a record's loss along the query's gradient, so a central difference of two forward passes
gives it for all records, without per-sample gradients.

Plain TracIn ranks the hardest records first for any query, and misses poisoned records whose gradient has vanished.
The default therefore uses the margin instead of the loss, and preconditions by the inverse diagonal Fisher.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from untrain.data.dataset import RecordIndices, Records
from untrain.data.schema import Schema
from untrain.data.selection import list_required_columns
from untrain.errors import InputError
from untrain.evaluation.inputs import PredictionTable
from untrain.evaluation.predictions import parse_predictions
from untrain.ledger.reader import Ledger, open_matching_ledger
from untrain.models.classifier import (
    Classifier,
    compute_margins,
    enable_eval_gradients,
    extract_features,
    get_forward_method,
    iterate_scoring_batches,
    repeat_single_index,
)
from untrain.models.classifier_inspection import inspect_model
from untrain.models.weights import get_unwrapped_name
from untrain.tables.ids import FingerprintedIds, format_fingerprint
from untrain.tables.names import Matrix
from untrain.utils.io import StrPath
from untrain.utils.progress import track_progress
from untrain.utils.seeding import use_seed
from untrain.valuation.inputs import Embeddings
from untrain.valuation.result import RowSource, ValueEstimates, Values

RELATIVE_STEP_SIZE = 3e-4  # of the norm of the weights
FISHER_SAMPLE_SIZE, FISHER_BATCH_SIZE, DAMPING = 2048, 64, 0.01
MIN_TOP_SCORE_FRACTION, MIN_RMS_MULTIPLE = 0.2, 3  # of a suspect's score: to the mean of the top 10; to the RMS of all


def iterate_checkpoints(model: Classifier, ledger: Ledger) -> Iterator[tuple[Classifier, list[float]]]:
    """Yield each checkpoint after step 0, with every tensor's mean learning rate since the previous checkpoint."""
    rates, previous_step = ledger.get_learning_rates(), 0
    groups = {name: index for index, group in enumerate(ledger.manifest.optimizer) for name in group.parameters}
    for index, checkpoint in enumerate(ledger.manifest.checkpoints):
        if checkpoint.step > previous_step:
            restored = ledger.load_checkpoint_model(index, model)
            means, previous_step = rates[previous_step : checkpoint.step].mean(0), checkpoint.step
            names = (get_unwrapped_name(name, restored.module) for name in restored.trainable())
            yield restored, [float(means[groups.get(name, 0)]) for name in names]


def _compute_gradient(model: Classifier, losses: Iterable[Tensor]) -> list[Tensor]:
    model.module.zero_grad()
    with enable_eval_gradients(model):
        for loss in losses:
            loss.backward()
    return [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in model.trainable().values()]


def compute_preconditioner(model: Classifier, train: Records) -> list[Tensor]:
    """Return 1 / (damped sum of squared batch gradients) for each weight. Draws from NumPy's global RNG."""
    sample = repeat_single_index(np.random.permutation(len(train))[:FISHER_SAMPLE_SIZE])
    fisher = [torch.zeros_like(weight) for weight in model.trainable().values()]
    for rows in np.array_split(sample, math.ceil(len(sample) / FISHER_BATCH_SIZE)):
        for total, gradient in zip(fisher, _compute_gradient(model, map(model.loss, [train.batch(rows)])), strict=True):
            total += gradient.square()
    floor = max(1e-30, 1e-6 * float(torch.stack([total.mean() for total in fisher]).median()))
    return [1 / (total + DAMPING * total.mean() + floor) for total in fisher]


def _compute_query_losses(
    model: Classifier, queries: Records, rows: RecordIndices, y_pred: Tensor, *, plain: bool
) -> Iterator[Tensor]:
    for batch in iterate_scoring_batches(queries, rows):
        margins = compute_margins(model.logits(batch.inputs), y_pred[batch.indices])[: len(rows)]  # drops the padding
        yield nn.functional.softplus(-margins).sum() if plain else -margins.sum()


def compute_influence_scores(
    model: Classifier, scales: Sequence[Tensor | float], train: Records, query_losses: Iterable[Tensor], *, plain: bool
) -> Matrix:
    """Return how much a gradient step on each training record reduces `query_losses`, at one checkpoint."""
    direction = [scale * grad for scale, grad in zip(scales, _compute_gradient(model, query_losses), strict=True)]
    if (norm := float(nn.utils.get_total_norm([tensor.double() for tensor in direction]))) == 0:
        return np.zeros(len(train))
    weights = [weight.detach() for weight in model.trainable().values()]
    step = RELATIVE_STEP_SIZE * float(nn.utils.get_total_norm(weights)) / norm
    originals, margins = [weight.clone() for weight in weights], {}
    for sign in (1, -1, 0):  # 0 restores the weights
        for weight, original, change in zip(weights, originals, direction, strict=True):
            weight.copy_(original.add(change, alpha=sign * step))
        if sign:
            margins[sign] = compute_margins(model.predict_logits(train).double(), torch.from_numpy(train.labels))
    slopes = (margins[-1] - margins[1]) / (2 * step)  # of the negative margin
    if plain:
        return np.asarray(slopes * torch.sigmoid(-(margins[1] + margins[-1]) / 2))
    return np.asarray(slopes / slopes.square().mean().sqrt().clamp_min(1e-300))


def _inspect_inputs(model: nn.Module, dataset: Any, role: str, schema: Schema | None) -> tuple[Classifier, Records]:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}. Load its weights into a torch.nn.Module.")
    schema = schema or Schema()
    records = Records(dataset, role, schema, get_forward_method(model), list_required_columns((), schema))
    return inspect_model(model, records, "model"), records


@dataclass(frozen=True)
class TorchLearner:
    """The user's `fit(dataset, seed)`, called with a TensorDataset of flat features and class indices."""

    fit: Callable[..., nn.Module]
    class_labels: NDArray[Any] | None

    def predict(self, x: Any, y: NDArray[Any], queries: Any, seed: int | None, weights: Matrix | None = None) -> Matrix:
        if self.class_labels is None:
            raise InputError("`fit(dataset, seed)` trains a classifier, but the labels are continuous.")
        # Integer labels are used as the indices of the model's outputs.
        outputs = self.class_labels if self.class_labels.dtype.kind in "iu" else np.arange(len(self.class_labels))
        with use_seed(seed or 0), torch.no_grad():
            with torch.enable_grad():
                train = TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(outputs[y]).long())
                module = self.fit(train, seed or 0)
            validation = TensorDataset(torch.tensor(queries, dtype=torch.float32), torch.zeros(len(queries)).long())
            model, records = _inspect_inputs(module, validation, "validation data", None)
            return np.asarray(model.predict_logits(records)[:, outputs[np.unique(y)]].double().softmax(1))


def embed(model: nn.Module, dataset: Any, *, schema: Schema | None = None) -> Embeddings:
    """Extract a classifier's penultimate-layer features, as `x` for `value` and `diagnose`.

    Args:
        model: A trained classifier.
        dataset: The records, in any form that `forget` accepts.
        schema: The fields that hold each record's inputs and label, as in `forget`.

    Returns:
        One vector per record, with the records' fingerprints.

    Raises:
        InputError: The model is not a torch module, or no layer takes one feature vector per record.
    """
    with use_seed(0):
        classifier, records = _inspect_inputs(model, dataset, "data", schema)
        features = extract_features(classifier, records, np.arange(len(records)))
    if features is None:
        raise InputError("No layer of the model takes one feature vector per record, so it has no embeddings.")
    return Embeddings(features.numpy(), list(map(format_fingerprint, records.fingerprints)))


def influence(
    model: nn.Module,
    train: Any,
    queries: Any,
    *,
    ledger: StrPath | Ledger,
    wrong_only: bool = False,
    each: bool = False,
    plain: bool = False,
    schema: Schema | None = None,
) -> Values:
    """Attribute a model's predictions for the queries to its training records, with checkpoint influence (TracIn).

    Args:
        model: The final model of the recorded training run.
        train: That run's dataset.
        queries: Records in the same form, whose influence scores are summed. For one prediction, pass a list of one.
        ledger: The ledger that `untrain.record` wrote, or its directory.
        wrong_only: Use only the misclassified queries.
        each: Also return each query's scores, as `.each`. This multiplies the cost by the number of queries.
        plain: Use TracIn as published, without margins and preconditioning.
        schema: The fields that hold each record's inputs and label, as in `forget`.

    Returns:
        One score per training record. A high score means that the record supported the predictions.

    Raises:
        InputError: The ledger does not match or has no checkpoints, or `wrong_only` leaves no query.
    """
    with use_seed(0):
        classifier, records = _inspect_inputs(model, train, "training data", schema)
        _, query_records = _inspect_inputs(model, queries, "queries", schema)
        ledger = open_matching_ledger(ledger, model, [], records, schema)
        y_pred = classifier.predict_logits(query_records).argmax(1)
        rows = np.flatnonzero(y_pred.numpy() != query_records.labels) if wrong_only else np.arange(len(y_pred))
        if len(rows) == 0:
            raise InputError("The model classifies every query correctly, so there is no wrong prediction to trace.")
        if not (checkpoint_count := sum(checkpoint.step > 0 for checkpoint in ledger.manifest.checkpoints)):
            raise InputError(f"The ledger at {ledger.path} has no checkpoints. Record the run with checkpoints.")
        query_groups = np.split(rows, len(rows) if each else 1)
        scores = np.zeros((len(query_groups), len(records)))
        for restored, rates in track_progress(iterate_checkpoints(classifier, ledger), "Tracing", checkpoint_count):
            scales = rates if plain else compute_preconditioner(restored, records)
            for group_scores, group in zip(scores, query_groups, strict=True):
                losses = _compute_query_losses(restored, query_records, group, y_pred, plain=plain)
                group_scores += compute_influence_scores(restored, scales, records, losses, plain=plain)
    totals = np.sum(scores, 0)
    cutoff = max(MIN_TOP_SCORE_FRACTION * np.sort(totals)[-10:].mean(), MIN_RMS_MULTIPLE * np.sqrt(np.mean(totals**2)))
    computation = f"{checkpoint_count} checkpoints"
    estimates = ValueEstimates("influence", computation, totals, totals > cutoff, is_higher_worse=True)
    if each:
        estimates = replace(estimates, query_values=dict(zip(rows.tolist(), scores, strict=True)))
    table = PredictionTable(parse_predictions(records.labels, records.labels), None, None)

    def fingerprint_rows(indices: NDArray[Any]) -> FingerprintedIds:
        return FingerprintedIds(indices.tolist(), [format_fingerprint(records.fingerprints[i]) for i in indices], [])

    source = RowSource(lambda: table, records.labels, fingerprint_rows)
    return Values.from_estimates(estimates, source, len(rows), notes=[], seed=0)
