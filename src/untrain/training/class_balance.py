"""Class balance: per-class comparison of two classifiers, and its transfer from one to the other as logit offsets.

Class weights, a balanced sampler and a shifted bias all make a model predict argmax(log p(class | input) + offsets).
The forget set is never scored here. The removed fraction of a class can only cancel or reduce a correction, so that the
forget set's class frequencies are not restored.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices, Records
from untrain.models.classifier import Classifier, Criterion
from untrain.models.logit_cache import LogitCache
from untrain.stats.confusion import find_significant_losses
from untrain.stats.intervals import Floats
from untrain.tables.names import Mask
from untrain.training.linear_probing import minimize_objective
from untrain.utils.devices import move_to_device

CLASS_ALPHA, TAIL_ALPHA = 0.04, 0.01
RUN_NOISE = 0.3  # the standard deviation of a class's logit(recall) between two training runs
RETRAINING_NOISE = 0.5  # the same for a common class, between runs with different initializations and recipes
REMOVAL_EXPONENT, MAX_EXPECTED_LOSS = 1.5, 0.6  # removing a fraction f of a class may cost f**1.5 of its recall
MIN_CLASS_ROWS = 30  # a class with fewer evaluation rows is supplemented with retained training rows
MIN_SUPPLEMENT_ROWS, MAX_SUPPLEMENT_ROWS = 10, 100  # per class
TOTAL_SUPPLEMENT_ROWS = 5000
RARE_CLASS_RATIO = 0.5  # of the largest class's retained rows
TAIL_CLASS_RATIO = 0.5  # of the mean class's retained rows
MEMORIZED_RECALL = 0.95  # on training rows, where no holdout shows the generalization gap
MAX_CALIBRATION_ROWS, MAX_CALIBRATION_VALUES = 4000, 1 << 20  # the second: rows × classes
MIN_LOG_PROBABILITY = -30.0
EXPONENT_VARIANCE, RESIDUAL_VARIANCE = 4.0, 1.0  # of the Gaussian priors
REMOVAL_INFLUENCE = 2.0  # the predictions of its class that one removed row may account for
MIN_OFFSET_RANGE = math.log(2)  # unweighted training runs end with offsets up to about this
MAX_SWEEPS = 20
PRIOR_EXPONENT_STEP, MAX_PRIOR_EXPONENT = 0.25, 1.5
PRIOR_SHIFTS = (0.0, 0.125, -0.125, 0.25, -0.25, 0.375, 0.5, 0.75)  # corrections of that exponent
SHIFT_TOLERANCE = 0.1  # of the largest offset


def _rank_within_class(labels: RecordIndices) -> RecordIndices:
    """Return, for each row, the number of earlier rows with the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


@dataclass(frozen=True)
class ValidationSet:
    """Evaluation rows of `records`, and supplementary rows of `train` for classes with few of them.

    Attributes:
        indices: Each row's index into `train` where `is_supplement` is set, and into `records` elsewhere.
        population_counts: Per class, the evaluation rows before any subsampling.
        retained_counts: Per class, the retained training rows.
        removed_fractions: Per class, the fraction of its rows removed beyond the rate of the other classes.
    """

    records: Records
    train: Records
    indices: RecordIndices
    labels: RecordIndices
    is_supplement: Mask
    population_counts: NDArray[np.int64]
    retained_counts: NDArray[np.int64]
    removed_fractions: Floats

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: RecordIndices | slice) -> "ValidationSet":
        return replace(
            self, indices=self.indices[rows], labels=self.labels[rows], is_supplement=self.is_supplement[rows]
        )

    def count_by_class(self, rows: Mask | slice = slice(None)) -> NDArray[np.int64]:
        return np.bincount(self.labels[rows], minlength=len(self.retained_counts))

    @cached_property
    def class_priors(self) -> Floats:
        return np.asarray(self.retained_counts / self.retained_counts.sum())

    @cached_property
    def accuracy_weights(self) -> Floats:
        """Row weights that sum to 1, and estimate a mean over all evaluation rows."""
        class_weights = self.population_counts / np.maximum(1, self.count_by_class(~self.is_supplement))
        weights = class_weights[self.labels] * ~self.is_supplement
        return np.asarray(weights / weights.sum())

    @cached_property
    def frequency_weights(self) -> Floats:
        """Row weights that sum to 1, under which no class has less than about its prior."""
        class_mass = np.maximum(self.population_counts / self.population_counts.sum(), self.class_priors)
        weights = (class_mass / np.maximum(1, self.count_by_class()))[self.labels]
        return np.asarray(weights / weights.sum())

    @property
    def is_rare(self) -> Mask:
        return np.asarray((self.retained_counts > 0) & (self.class_priors < RARE_CLASS_RATIO * self.class_priors.max()))

    def stratify(self, seed: int) -> "ValidationSet":
        """Return the rows in an order whose every prefix is a stratified sample that oversamples rare classes."""
        generator = np.random.default_rng(seed)
        shuffled = self[np.lexsort((generator.random(len(self)), self.is_supplement))]
        counts = self.count_by_class()
        allocation = counts / len(self) + 1 / np.count_nonzero(counts)
        priorities = (_rank_within_class(shuffled.labels) + generator.random(len(self))) / allocation[shuffled.labels]
        priorities[0] = -math.inf  # every prefix needs an evaluation row
        return shuffled[np.argsort(priorities)]

    def score(self, model: Classifier, record_logits: Tensor | None = None, cache: LogitCache | None = None) -> Tensor:
        """Return the logits, [rows, classes]. `record_logits` are those of all of `records`, if already known."""
        predict_logits = model.predict_logits if cache is None else partial(cache.predict_logits, model)
        logits = torch.empty(len(self), model.class_count)
        if len(indices := self.indices[~self.is_supplement]):
            scores = predict_logits(self.records, indices) if record_logits is None else record_logits[indices]
            logits[torch.from_numpy(~self.is_supplement)] = scores
        if self.is_supplement.any():
            logits[torch.from_numpy(self.is_supplement)] = predict_logits(self.train, self.indices[self.is_supplement])
        return logits

    def _compute_recall(self, correct: Mask, rows: Mask) -> Floats:
        return np.asarray(self.count_by_class(correct & rows) / np.maximum(1, self.count_by_class(rows)))

    def find_damaged_groups(
        self,
        before: RecordIndices,
        after: RecordIndices,
        max_damage: float,
        *,
        sensitive: bool = False,
        is_retrained: bool = False,
    ) -> list[list[int]]:
        """Return the groups of classes in which the predictions `after` lost significantly more recall than allowed.

        A group is one class, or the tail: the rarest classes, pooled because each has too few rows for a test.
        `sensitive` is for deciding on a correction: it allows nothing for removed rows, and in a rare class nothing
        for variation between training runs. `is_retrained` allows more of that variation in a common class.
        """
        correct_before, correct_after = before == self.labels, after == self.labels
        margins = np.full(len(self.retained_counts), max_damage, float)
        # Training runs differ more in a class with few training rows.
        noise = np.where(is_retrained & ~self.is_rare, RETRAINING_NOISE, RUN_NOISE)
        run_noise = np.sqrt(noise**2 + 1 / np.maximum(1, self.retained_counts)) * ~(self.is_rare & sensitive)
        if not sensitive:
            # Retraining also loses recall in a class that lost much of its training data.
            expected_fractions = np.minimum(self.removed_fractions**REMOVAL_EXPONENT, MAX_EXPECTED_LOSS)
            margins += expected_fractions * self._compute_recall(correct_before, np.ones(len(self), bool))
        rows = ~self._find_memorized_rows(correct_before, correct_after)
        outcomes = correct_before[rows], correct_after[rows]
        is_damaged = find_significant_losses(self.labels[rows], *outcomes, margins, run_noise, CLASS_ALPHA)
        groups = [[label] for label in np.flatnonzero(is_damaged).tolist()]

        is_tail = self.is_rare & (self.class_priors < TAIL_CLASS_RATIO / np.count_nonzero(self.retained_counts))
        rows &= is_tail[self.labels] & ~self.is_supplement
        if is_tail.sum() < 2 or is_damaged[is_tail].all() or not rows.any():
            return groups
        outcomes = correct_before[rows], correct_after[rows]
        margin = margins[self.labels[rows]].mean(keepdims=True)
        pooled_noise = run_noise[is_tail].mean() / math.sqrt(is_tail.sum())
        if find_significant_losses(np.zeros_like(self.labels[rows]), *outcomes, margin, pooled_noise, TAIL_ALPHA)[0]:
            groups.append(np.flatnonzero(is_tail).tolist())
        return groups

    def _find_memorized_rows(self, correct_before: Mask, correct_after: Mask) -> Mask:
        """Return the training rows of the classes whose loss on them may only be a loss of memorization.

        That explains at most the original's generalization gap in the class, and at most half of its recall.
        """
        if self.records is self.train:
            rows = self.is_rare[self.labels]
            gaps = (self._compute_recall(correct_before, rows) >= MEMORIZED_RECALL).astype(float)
        else:
            rows = self.is_supplement
            holdout_recall = (self.count_by_class(correct_before & ~rows) + 1) / (self.count_by_class(~rows) + 2)
            gaps = self._compute_recall(correct_before, rows) - holdout_recall
        before, after = (self._compute_recall(correct, rows) for correct in (correct_before, correct_after))
        return np.asarray(rows & (before - after <= np.clip(gaps, 0, before / 2))[self.labels])


def create_validation_set(
    records: Records,
    indices: RecordIndices,
    train: Records,
    retained: RecordIndices,
    removed_counts: NDArray[np.int64],
) -> ValidationSet:
    """Return the rows `indices` of `records`, followed by the supplement. `removed_counts` is per class."""
    population_counts = np.bincount(records.labels[indices], minlength=len(removed_counts))
    retained_counts = np.bincount(train.labels[retained], minlength=len(removed_counts))
    is_sparse = (population_counts < MIN_CLASS_ROWS) & (retained_counts > 0)
    candidates = retained[is_sparse[train.labels[retained]]]
    candidates = np.random.default_rng(0).permutation(
        np.setdiff1d(candidates, indices) if records is train else candidates
    )
    limit = np.clip(TOTAL_SUPPLEMENT_ROWS // max(1, int(is_sparse.sum())), MIN_SUPPLEMENT_ROWS, MAX_SUPPLEMENT_ROWS)
    supplement = candidates[_rank_within_class(train.labels[candidates]) < limit]
    original_counts = np.where(retained_counts > 0, retained_counts + removed_counts, 0)
    retained_fractions = retained_counts / np.maximum(1, original_counts)
    others_retained_fraction = (len(retained) - retained_counts + 1) / (original_counts.sum() - original_counts + 1)
    return ValidationSet(
        records=records,
        train=train,
        indices=np.concatenate([indices, supplement]),
        labels=np.concatenate([records.labels[indices], train.labels[supplement]]),
        is_supplement=np.arange(len(indices) + len(supplement)) >= len(indices),
        population_counts=population_counts,
        retained_counts=retained_counts,
        removed_fractions=np.maximum(0.0, 1 - retained_fractions / others_retained_fraction) * (retained_counts > 0),
    )


def _normalize_logits(logits: Tensor, rows: ValidationSet) -> Tensor:
    """Return bounded log-probabilities over the retained classes."""
    is_removed = torch.from_numpy(rows.retained_counts == 0)
    return logits.masked_fill(is_removed, -math.inf).log_softmax(1).clamp_min(MIN_LOG_PROBABILITY)


def _compute_removal_influence(rows: ValidationSet) -> Floats:
    """Return, for each class, the fraction of all predictions that its removed rows may account for."""
    return REMOVAL_INFLUENCE * rows.class_priors * rows.removed_fractions / (1 - rows.removed_fractions)


def _compute_deficits(rows: ValidationSet, before: RecordIndices, after: RecordIndices) -> tuple[Floats, Floats]:
    """Return by how much each class is predicted less often `after` than `before`, and the standard errors."""
    changed, class_count = before != after, len(rows.retained_counts)
    weights = rows.frequency_weights[changed]
    lost, gained = (np.bincount(predicted[changed], weights, class_count) for predicted in (before, after))
    variance = sum(np.bincount(predicted[changed], weights**2, class_count) for predicted in (before, after))
    return lost - gained, np.asarray(np.sqrt(variance))


def find_underpredicted_classes(rows: ValidationSet, original: Tensor, candidate: Tensor, max_damage: float) -> Mask:
    """Return, for each class, whether the `candidate` logits both lose its recall and predict it less often."""
    before, after = (_normalize_logits(logits, rows).argmax(1).numpy() for logits in (original, candidate))
    deficits, standard_errors = _compute_deficits(rows, before, after)
    deficits = deficits - _compute_removal_influence(rows)
    is_underpredicted = np.zeros(len(deficits), bool)
    for group in rows.find_damaged_groups(before, after, max_damage, sensitive=True):
        is_underpredicted[group] |= deficits[group].sum() > np.linalg.norm(standard_errors[group])
    return is_underpredicted


@torch.enable_grad()
def estimate_logit_offsets(rows: ValidationSet, logits: Tensor, max_damage: float) -> Tensor | None:
    """Return a model's implicit log class weights, or None if no class depends on them. `rows` must be stratified.

    It fits p(label) = softmax(scale · logits − offsets). The scale absorbs overconfidence, label smoothing and focal
    loss. The offsets are −exponent · log(prior) plus a residual, which pools classes with few rows.
    """
    row_count = min(MAX_CALIBRATION_ROWS, MAX_CALIBRATION_VALUES // logits.shape[1])
    rows, logits = rows[:row_count], _normalize_logits(logits[:row_count], rows)
    sample_counts = torch.from_numpy(rows.count_by_class())
    if sample_counts.count_nonzero() < 2:
        return None
    is_retained, labels = torch.from_numpy(rows.retained_counts > 0), torch.from_numpy(rows.labels)
    log_priors = torch.from_numpy(rows.retained_counts).clamp_min(1).log()
    log_priors = (log_priors - log_priors[is_retained].mean()) * is_retained
    sampling_offsets = sample_counts.log() - log_priors  # the sample's class frequencies differ from training's
    scale, exponent = torch.ones((), requires_grad=True), torch.zeros((), requires_grad=True)
    residuals = torch.zeros_like(log_priors, requires_grad=True)

    def compute_loss() -> Tensor:
        calibrated = scale * logits + (exponent * log_priors - residuals + sampling_offsets)
        penalty = exponent**2 / EXPONENT_VARIANCE + residuals.square().sum() / RESIDUAL_VARIANCE + (scale - 1) ** 2
        return nn.functional.cross_entropy(calibrated, labels) + penalty / (2 * len(rows))

    minimize_objective(compute_loss, scale, exponent, residuals)
    offsets = (residuals - exponent * log_priors).detach()
    if not (scale > 0 and offsets.max() - offsets.min() > MIN_OFFSET_RANGE):
        return None
    unweighted = scale.detach() * logits - offsets
    return offsets if find_underpredicted_classes(rows, logits, unweighted, max_damage).any() else None


def compute_prior_offsets(counts: NDArray[np.int64], exponent: float) -> Tensor:
    """Return the logit offsets that equal the class weights `counts` ** −`exponent`. An empty class gets none."""
    return torch.from_numpy(exponent * np.log(counts.max() / np.maximum(counts, 1)) * (counts > 0)).float()


def round_to_prior_exponent(offsets: Tensor, counts: NDArray[np.int64]) -> float:
    """Return the multiple of PRIOR_EXPONENT_STEP for which `compute_prior_offsets` is nearest to `offsets`."""
    slope = np.polyfit(-np.log(counts[counts > 0]), offsets.numpy()[counts > 0], 1)[0]
    return float(np.clip(PRIOR_EXPONENT_STEP * round(slope / PRIOR_EXPONENT_STEP), 0, MAX_PRIOR_EXPONENT))


def select_prior_shift(rows: ValidationSet, original: Tensor, candidate: Tensor) -> float:
    """Return the one of PRIOR_SHIFTS with which the `candidate` logits predict each class most like the `original`."""
    before, logits = _normalize_logits(original, rows).argmax(1).numpy(), _normalize_logits(candidate, rows)
    frequencies = np.bincount(before, rows.frequency_weights, len(rows.class_priors)) + rows.class_priors

    def compute_distance(shift: float) -> float:
        after = (logits + compute_prior_offsets(rows.retained_counts, shift)).argmax(1).numpy()
        deficits = _compute_deficits(rows, before, after)[0]
        deficits = deficits - np.clip(deficits, 0, _compute_removal_influence(rows))
        return float((deficits**2 / np.maximum(frequencies, 1e-12)).sum())

    return min(PRIOR_SHIFTS, key=compute_distance)


def create_weighted_criterion(class_weights: str | Sequence[float], counts: NDArray[np.int64]) -> Criterion:
    """Return cross-entropy with one weight per class, or "balanced" ones, scaled to a mean of 1 over `counts`."""
    weights = 1 / np.maximum(counts, 1) if isinstance(class_weights, str) else np.array(class_weights, float)
    return partial(_compute_weighted_loss, torch.from_numpy(weights * counts.sum() / (weights @ counts)))


def _compute_weighted_loss(weights: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    weights = move_to_device(weights, logits.device, logits.dtype)
    return nn.functional.cross_entropy(logits, labels, weights, reduction="none").mean()


def match_prediction_frequencies(rows: ValidationSet, original: Tensor, candidate: Tensor, required: Mask) -> Tensor:
    """Return offsets for the `candidate` logits under which no class is predicted less often than by `original`.

    It raises the classes in `required` and those with a significant deficit, one at a time.
    """
    before = _normalize_logits(original, rows).argmax(1).numpy()
    scores = candidate.double().numpy().copy()
    scores[:, rows.retained_counts == 0] = -math.inf
    offsets, selected = np.zeros(scores.shape[1]), required.copy()
    critical_value = math.sqrt(2 * math.log(max(1, np.count_nonzero(rows.retained_counts) / 2)))
    # Removing rows of a class lowers its prior only by the other classes' fraction of the data.
    expected_deficits = _compute_removal_influence(rows) * (1 - rows.class_priors)
    for _ in range(MAX_SWEEPS):
        after, top_scores = scores.argmax(1), scores.max(1)
        deficits, standard_errors = _compute_deficits(rows, before, after)
        deficits = deficits - expected_deficits
        selected |= deficits > critical_value * standard_errors
        steps = np.zeros_like(offsets)
        for label in np.flatnonzero(selected & (deficits > 0)):
            gaps = (top_scores - scores[:, label])[after != label]
            order = np.argsort(gaps)
            gained = np.cumsum(rows.frequency_weights[after != label][order])
            if flip_count := int(np.searchsorted(gained, deficits[label] + 1e-12)):
                steps[label] = min(gaps[order[flip_count - 1 : flip_count + 1]].mean(), -MIN_LOG_PROBABILITY)
        if not steps.any():
            break
        offsets += steps
        scores += steps
    return torch.from_numpy(offsets).float()


@torch.no_grad()
def shift_output_bias(model: Classifier, offsets: Tensor, logits: Tensor, score_probe: Callable[[], Tensor]) -> bool:
    """Add `offsets` to the model's logits through a trainable bias, and return whether one had that effect.

    `score_probe` returns the model's logits on a few rows, which are `logits` at first.
    """
    shifts = {model.class_count: offsets} | ({1: offsets[1:] - offsets[:1]} if model.class_count == 2 else {})
    for bias in reversed(model.trainable().values()):
        if bias.numel() not in shifts:
            continue
        previous = bias.clone()
        bias.add_(shifts[bias.numel()].to(bias).view_as(bias))
        errors = score_probe() - logits - offsets
        # One row suffices, since the probabilities of the others may be saturated.
        if (errors.amax(1) - errors.amin(1)).min() <= SHIFT_TOLERANCE * (offsets.max() - offsets.min()):
            return True
        bias.copy_(previous)
    return False
