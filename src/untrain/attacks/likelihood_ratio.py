"""Membership inference from reference and shadow models.

LiRA (Carlini et al., 2022) and RMIA (Zarifzadeh, Liu and Shokri, 2024) work on margins. In the shadow attack (Shokri
et al., 2017), as in Graves, Nagisetty and Ganesh (2021), a 256-128-1 network for each class reads the softmax vector.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, log_expit
from torch import Tensor

from untrain.attacks.calibration import MarginSignals, Ranker, rank_among_controls
from untrain.data.dataset import RecordIndices, Records
from untrain.models.classifier import Classifier, compute_margins
from untrain.stats.intervals import Floats
from untrain.training.loop import run_training_loop

MIN_MODELS_FOR_RECORD_VARIANCE = 64  # with fewer, the variance is pooled over the records
RMIA_SLOPES = np.linspace(0, 0.9, 10)
MIN_VARIANCE = 1e-6


@dataclass(frozen=True)
class Gaussians:
    """The normal distribution of each record's margin across models."""

    mean: Floats
    std: Floats

    @classmethod
    def from_signals(cls, signals: Floats, mask: np.ndarray | None = None) -> "Gaussians":
        """Fit to `signals`, [models, records]. `mask` selects the models that count for each record."""
        mask = np.ones(signals.shape, bool) if mask is None else mask
        mean, degrees = signals.mean(0, where=mask), mask.sum(0) - 1
        sum_of_squares = np.square(signals - mean).sum(0, where=mask)
        pooled_variance = np.full(len(mean), sum_of_squares.sum() / max(1, degrees.sum()))
        variance = (
            sum_of_squares / np.maximum(1, degrees)
            if len(signals) >= MIN_MODELS_FOR_RECORD_VARIANCE
            else pooled_variance
        )
        return cls(mean, np.sqrt(np.maximum(variance, MIN_VARIANCE)))

    def compute_log_density(self, signals: Floats) -> Floats:
        return np.asarray(-0.5 * np.square((signals - self.mean) / self.std) - np.log(self.std * np.sqrt(2 * np.pi)))


def compute_lira_scores(signals: Floats, in_distribution: Gaussians | None, out_distribution: Gaussians) -> Floats:
    """Return the log likelihood ratio of membership, or without `in_distribution` the offline test's z-score."""
    if in_distribution is None:
        return (signals - out_distribution.mean) / out_distribution.std
    return in_distribution.compute_log_density(signals) - out_distribution.compute_log_density(signals)


def compute_rmia_scores(signals: Floats, references: Floats, slope: float) -> Floats:
    """Return log p(label) minus its log prior, from the margins of reference models, [models, records]."""
    prior = (1 + slope) / 2 * expit(references).mean(0) + (1 - slope) / 2
    return np.asarray(log_expit(signals) - np.log(prior))


def match_quantiles(target: MarginSignals, signals: MarginSignals) -> Floats:
    """Return the forget margins and then the holdout margins of `signals`, mapped to the quantiles of `target`.

    A model with a shorter training is less confident on every record, which is not a membership signal.
    """
    margins = np.concatenate([signals.forget, signals.holdout_margins])
    return np.asarray(np.interp(margins, signals.quantiles, target.quantiles))


def _stack_reference_margins(references: list[MarginSignals]) -> Floats:
    # [references, records + holdout]
    return np.array([np.concatenate([signals.forget, signals.holdout_margins]) for signals in references])


def _create_holdout_ranker(references: list[MarginSignals], score: Callable[[Floats], Floats]) -> Ranker:
    average = MarginSignals.from_average(references)
    return lambda signals: rank_among_controls(
        *np.split(score(match_quantiles(average, signals)), [len(average.forget)])
    )


def create_offline_lira_ranker(references: list[MarginSignals]) -> Ranker:
    out_distribution = Gaussians.from_signals(_stack_reference_margins(references))
    return _create_holdout_ranker(references, lambda margins: compute_lira_scores(margins, None, out_distribution))


def create_offline_rmia_ranker(references: list[MarginSignals], slope: float) -> Ranker:
    reference_margins = _stack_reference_margins(references)
    return _create_holdout_ranker(references, lambda margins: compute_rmia_scores(margins, reference_margins, slope))


def tune_rmia_slope(references: list[MarginSignals], positive_control: MarginSignals) -> float:
    """Return the slope with the highest AUC on a model that was trained on the forget set."""
    aucs = [
        create_offline_rmia_ranker(references, slope)(positive_control).fractions_below.mean() for slope in RMIA_SLOPES
    ]
    return float(RMIA_SLOPES[np.argmax(aucs)])


def create_online_lira_ranker(
    references: list[MarginSignals], in_distribution: Gaussians, out_distribution: Gaussians
) -> Ranker:
    """No shadow model was trained on the holdout set, so the controls are the forget records under `references`."""
    average = MarginSignals.from_average(references)

    def compute_scores(signals: MarginSignals) -> Floats:
        margins = match_quantiles(average, signals)[: len(average.forget)]
        return compute_lira_scores(margins, in_distribution, out_distribution)

    controls = np.concatenate([compute_scores(reference) for reference in references])
    return lambda signals: rank_among_controls(compute_scores(signals), controls)


def compute_ulira_scores(signals: Floats, is_member: np.ndarray) -> Floats:
    """U-LiRA (Hayes et al., 2024): LiRA, where a member was trained on and then unlearned.

    `signals` and `is_member` are [runs, records]. Runs 2i and 2i + 1 partition the records, and each such pair is
    scored by the other pairs.
    """
    scores = np.empty_like(signals)
    for pair in range(len(signals) // 2):
        is_target = np.arange(len(signals)) // 2 == pair
        gaussians = (Gaussians.from_signals(signals[~is_target], mask[~is_target]) for mask in (is_member, ~is_member))
        scores[is_target] = compute_lira_scores(signals[is_target], *gaussians)
    return scores


MAX_STORED_PROBABILITIES = 1 << 20  # for each shadow model
ATTACK_LAYER_WIDTHS, ATTACK_STEPS, ATTACK_BATCH_SIZE, ATTACK_LEARNING_RATE = (256, 128, 1), 300, 128, 3e-3


def sample_membership_masks(model_count: int, record_count: int) -> NDArray[np.bool_]:
    """Return [model_count, record_count] from the global generator. Rows 2i and 2i + 1 are complements."""
    masks = np.array([np.random.permutation(record_count) % 2 == 0 for _ in range(model_count // 2)])
    return np.stack([masks, ~masks], 1).reshape(model_count, record_count)


@dataclass(frozen=True)
class ShadowOutputs:
    """The shadow models' outputs, which serve any request on the same data. The field names are cache keys."""

    inside: Tensor  # [models, records], the membership masks
    margins: Tensor  # [models, records]
    sample: Tensor  # the indices of the records whose probabilities are stored
    labels: Tensor  # [sample]
    probabilities: Tensor  # [models, sample, classes]

    @classmethod
    def from_models(
        cls,
        models: Iterable[Classifier],
        is_member: NDArray[np.bool_],
        records: Records,
        indices: RecordIndices,
        class_count: int,
    ) -> "ShadowOutputs":
        labels = torch.from_numpy(records.labels[indices])
        sample = torch.randperm(len(indices))[: MAX_STORED_PROBABILITIES // class_count]
        margins, outputs = [], []
        for model in models:
            logits = model.predict_logits(records, indices)
            margins.append(compute_margins(logits, labels))
            outputs.append(logits[sample].softmax(1))
        return cls(torch.from_numpy(is_member), torch.stack(margins), sample, labels[sample], torch.stack(outputs))

    def fit_gaussians(self, rows: RecordIndices) -> tuple[Gaussians, Gaussians]:
        """Return the in and out distributions of the records at `rows`."""
        margins, is_member = self.margins[:, rows].double().numpy(), self.inside[:, rows].numpy()
        return Gaussians.from_signals(margins, is_member), Gaussians.from_signals(margins, ~is_member)


class ShadowAttack:
    """Trains one network for each of `classes`, which must occur in the sample. It uses the global generator."""

    def __init__(self, shadows: ShadowOutputs, classes: RecordIndices) -> None:
        self._classes = classes
        self._layers = [
            (torch.randn(len(classes), inputs, outputs) * (2 / inputs) ** 0.5, torch.zeros(len(classes), 1, outputs))
            for inputs, outputs in pairwise((shadows.probabilities.shape[2], *ATTACK_LAYER_WIDTHS))
        ]
        class_rows = [(shadows.labels == label).nonzero()[:, 0] for label in classes.tolist()]
        is_member = shadows.inside[:, shadows.sample].float()

        def compute_loss() -> Tensor:
            # [classes, batch]
            rows = torch.stack([indices[torch.randint(len(indices), (ATTACK_BATCH_SIZE,))] for indices in class_rows])
            models = torch.randint(len(is_member), rows.shape)
            log_odds = self._forward(shadows.probabilities[models, rows], slice(None))
            return torch.nn.functional.binary_cross_entropy_with_logits(log_odds, is_member[models, rows])

        learning_rates = {tensor.requires_grad_(): ATTACK_LEARNING_RATE for layer in self._layers for tensor in layer}
        losses = ([compute_loss()] for _ in range(ATTACK_STEPS))
        run_training_loop(learning_rates, losses, ATTACK_STEPS, "Training the shadow attack", 1.0)

    def _forward(self, x: Tensor, networks: slice) -> Tensor:
        for depth, (weight, bias) in enumerate(self._layers):
            x = torch.baddbmm(bias[networks], x.relu() if depth else x, weight[networks])
        return x[..., 0]

    @torch.no_grad()
    def compute_log_odds(self, logits: Tensor, labels: RecordIndices) -> Floats:
        """Return the log odds of membership, or NaN for a class without a network. The paper's threshold is 0."""
        log_odds = np.full(len(labels), np.nan)
        for index, label in enumerate(self._classes):
            rows = labels == label
            log_odds[rows] = self._forward(logits[rows].softmax(1)[None], slice(index, index + 1))[0].numpy()
        return log_odds
