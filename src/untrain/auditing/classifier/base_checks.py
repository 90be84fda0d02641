"""Whether a classifier's `base` was trained on the training data. It takes forward passes only."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from untrain.attacks.dataset_inference import (
    compute_centroid_margins,
    compute_gain_score,
    compute_ridge_margins,
    compute_separation_score,
)
from untrain.auditing.base_checks import (
    GAIN_SCORE,
    NO_GAIN_FINDING,
    SEPARATION_FINDING,
    SEPARATION_SCORE,
    create_base_veto,
    find_weight_evidence,
)
from untrain.auditing.classifier.base_tensors import find_data_statistics, find_unchanged_backbone
from untrain.auditing.classifier.context import ClassifierAuditContext, ClassifierScorer
from untrain.auditing.classifier.input_shift import SHIFT_SCORE, sample_matched_records
from untrain.auditing.decision import CheckOutcomes
from untrain.data.dataset import RecordIndices, Records
from untrain.models.classifier import Classifier, compute_margins, copy_module, extract_features
from untrain.models.reinitialization import find_gain_parameters, reinitialize_module
from untrain.models.tensor_sources import has_equal_values
from untrain.models.weight_similarity import compute_cosine, extract_blocks
from untrain.models.weights import get_tensor_state
from untrain.stats.intervals import NULL_VARIANCE, Floats
from untrain.training.sisa import Ensemble

MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE, SAMPLE_GROWTH = 32, 2048, 4
MIN_FEATURE_SAMPLE_SIZE, MAX_FEATURE_SAMPLE_SIZE = 48, 1536
FEATURE_WEIGHT_BUDGET = 5e7  # weights × records in the first sample
ESCALATION_SCORE = 1.0  # a z-score above it calls for a larger sample
MIN_SCORE_OVER_SHIFT = 2.0  # of the separation by `base`, over that by the raw inputs
MIN_SKILL_SCORE = 3.0  # a z-score above it shows that the predictions of `base` depend on the labels
LOGIT_SCALES = tuple(2 ** (exponent / 4) for exponent in range(-8, 9))
# The further the weights are from `base`, the more a training on unseen records must have lowered the loss. Two runs on
# the same records differ by smaller ratios.
MOVED_COSINE, MIN_MOVED_LOSS_RATIO = 0.95, 1.1
UNRELATED_COSINE, MIN_UNRELATED_ERROR_RATIO = 0.3, 2.0
PREDICTIVE_BASE_NOTE = (
    "`base` already predicts the labels. The audit found no sign that it was trained on the training data, but such a "
    "training need not leave one: the verdict holds only if it was trained on other records."
)


def exceeds_input_shift(score: float, shift_score: float) -> bool:
    """Return whether the separation `score` of `base` is more than that of the raw inputs, `shift_score`, explains."""
    return shift_score < SHIFT_SCORE and score - shift_score > MIN_SCORE_OVER_SHIFT


def _iterate_sample_sizes(first: int, total: int) -> Iterator[int]:
    while first < total:
        yield first
        first *= SAMPLE_GROWTH
    yield total


def _compute_margins(model: Classifier, records: Records, indices: RecordIndices) -> Floats:
    labels = torch.from_numpy(records.labels[indices])
    return compute_margins(model.predict_logits(records, indices).double(), labels).numpy()


def create_base_model(context: ClassifierAuditContext, original: Classifier) -> Classifier:
    """Return `base`, completed by the original model's tensors. The shards of an ensemble start from `build`."""
    if isinstance(ensemble := original.module, Ensemble):
        return original.with_module(Ensemble(ensemble.shard_trainer, [ensemble.shard_trainer.load_member(0, None)]))
    module, base = copy_module(original.module), context.request.initializer.base
    module.load_state_dict({name: base[name] for name in get_tensor_state(module) if name in base}, strict=False)
    return original.with_module(module)


class BaseInspection:
    """The tests of `base` against the `original` model. Each scores more records only while it is undecided."""

    def __init__(self, context: ClassifierAuditContext, original: Classifier) -> None:
        self._context, self._request, self._original = context, context.request, original
        self._model = create_base_model(context, original)
        generator = np.random.default_rng(context.seed)
        self._sample = generator.permutation(self._request.retain_indices)[:MAX_SAMPLE_SIZE]

    @cached_property
    def is_predictive(self) -> bool:
        """Whether `base` has every parameter of the model, and predicts the labels better than chance with them."""
        module = self._original.module
        if not isinstance(module, Ensemble) and dict(module.named_parameters()).keys() - self._request.initializer.base:
            return False
        return self._has_skill(self._sample[: SAMPLE_GROWTH * MIN_SAMPLE_SIZE])

    def _has_skill(self, indices: RecordIndices) -> bool:
        """Compare each record's margin with the margins of the other classes' records under the same label."""
        train = self._request.train
        logits, labels = self._model.predict_logits(train, indices).double(), train.labels[indices]
        ranks = logits.log_softmax(1).argsort(dim=0, stable=True).argsort(0).numpy()[np.arange(len(labels)), labels]
        weights = 1 / np.bincount(labels)[labels]
        centered = (ranks + 0.5) / len(labels) - 0.5
        score = weights @ centered / np.sqrt(NULL_VARIANCE * weights @ weights)
        return bool(score > MIN_SKILL_SCORE)

    def _compute_losses(self, model: Classifier, indices: RecordIndices) -> Floats:
        """Return [3, records]: the cross-entropy as it is, with balanced classes, and at the best temperature.

        Fine-tuning with class weights or label smoothing lowers one of the last two, and need not lower the first.
        """
        logits, labels = (
            model.predict_logits(self._request.train, indices).double(),
            self._request.train.labels[indices],
        )
        losses = [
            np.logaddexp(0, -compute_margins(scale * logits, torch.from_numpy(labels)).numpy())
            for scale in LOGIT_SCALES
        ]
        unscaled = losses[LOGIT_SCALES.index(1)]
        return np.array([unscaled, unscaled / np.bincount(labels)[labels], min(losses, key=np.sum)])

    def _compute_errors(self, model: Classifier, indices: RecordIndices) -> Floats:
        """Return [1, records]: the 0-1 loss."""
        return np.asarray(_compute_margins(model, self._request.train, indices)[None] < 0, dtype=np.float64)

    def _compute_weight_cosine(self) -> float:
        blocks, original_blocks = (extract_blocks(get_tensor_state(m.module)) for m in (self._model, self._original))
        cosines = [compute_cosine(block, original_blocks[name]) for name, block in blocks.items()]
        return float(np.average(cosines, weights=[block.numel() for block in blocks.values()])) if blocks else 1.0

    def _has_gain(self) -> bool:
        """Return whether the original model fits retained records significantly better than `base` does."""
        cosine, compute_losses = self._compute_weight_cosine(), self._compute_losses
        min_ratio = MIN_MOVED_LOSS_RATIO if cosine < MOVED_COSINE else 1.0
        if cosine < UNRELATED_COSINE:  # the confidence of unrelated models differs, whatever their data was
            compute_losses, min_ratio = self._compute_errors, MIN_UNRELATED_ERROR_RATIO
        first_size = len(self._sample) if self.is_predictive else MIN_SAMPLE_SIZE
        for size in _iterate_sample_sizes(first_size, len(self._sample)):
            losses = (compute_losses(model, self._sample[:size]) for model in (self._model, self._original))
            if any(
                compute_gain_score(start, trained) > GAIN_SCORE and start.sum() > min_ratio * trained.sum()
                for start, trained in zip(*losses, strict=True)
            ):
                return True
        return False

    def _has_no_gain(self) -> bool:
        """A frozen backbone has nothing to gain, and the built-in training may gain little on a good `base`."""
        base, parameters = self._request.initializer.base, self._original.module.named_parameters()
        is_frozen = all(has_equal_values(weight, base[name]) for name, weight in parameters if name in base)
        if is_frozen or self._context.is_original_from_base or isinstance(self._original.module, Ensemble):
            return False
        return not self._has_gain() and self._has_skill(self._sample)

    def _create_feature_extractor(self) -> Classifier:
        """Return `base` under new layers. The original's hidden head layers were trained on the retained records."""
        if isinstance(self._model.module, Ensemble):
            return self._model
        module = copy_module(self._model.module)
        reinitialize_module(module, self._request.initializer.base, (), find_gain_parameters(module))
        return self._model.with_module(module)

    def _measure_separation(self) -> float:
        """Return the evidence that `base` fits retained records better than holdout records of the same classes.

        A backbone, or a model whose head is untrained, is scored by how well its features separate the classes.
        """
        train, holdout = self._request.train, self._request.holdout
        assert holdout is not None
        retained_indices, holdout_indices = sample_matched_records(self._request)
        if self.is_predictive:
            return compute_separation_score(
                _compute_margins(self._model, train, retained_indices),
                _compute_margins(self._model, holdout, holdout_indices),
            )
        weight_count, score = sum(map(torch.numel, self._model.module.parameters())), 0.0
        extractor = self._create_feature_extractor()
        first_size = max(MIN_FEATURE_SAMPLE_SIZE, int(FEATURE_WEIGHT_BUDGET / weight_count))
        for size in _iterate_sample_sizes(first_size, min(len(retained_indices), MAX_FEATURE_SAMPLE_SIZE)):
            retained = extract_features(extractor, train, retained_indices[:size])
            unseen = extract_features(extractor, holdout, holdout_indices[:size])
            if retained is None or unseen is None or retained.shape != unseen.shape:
                break
            features = [torch.nn.functional.normalize(rows - retained.mean(0)) for rows in (retained, unseen)]
            labels = train.labels[retained_indices[:size]]
            score = max(
                compute_separation_score(*compute(features[0], features[1], labels))
                for compute in (compute_centroid_margins, compute_ridge_margins)
            )
            if score < ESCALATION_SCORE:
                break
        return score

    def _separates_sets(self) -> bool:
        if self._request.holdout is None or (score := self._measure_separation()) < SEPARATION_SCORE:
            return False
        return exceeds_input_shift(score, self._context.input_shift_score)

    def find_contamination(self) -> str | None:
        scorer, original_tensors = ClassifierScorer(self._model, self._request), get_tensor_state(self._original.module)
        base_name, base = self._request.base_name, self._request.initializer.base
        if finding := find_weight_evidence(self._context, scorer, base_name, base, original_tensors):
            return finding
        if finding := find_unchanged_backbone(self._context) or find_data_statistics(self._request):
            return finding
        if self._has_no_gain():
            return NO_GAIN_FINDING
        return SEPARATION_FINDING if self._separates_sets() else None


def check_base(context: ClassifierAuditContext) -> CheckOutcomes:
    """Return a veto if an exact result, or the reference models, start from a `base` that saw the training data."""
    if not (context.request.initializer.base and (context.is_exact or context.reference_models)):
        return CheckOutcomes()
    inspection = BaseInspection(context, (context.positive_control or context.unlearned).model)
    finding = inspection.find_contamination()
    if finding is None and context.is_exact and inspection.is_predictive:
        context.notes.append(PREDICTIVE_BASE_NOTE)
    return create_base_veto(finding)
