"""The forward-only audit of an exact retraining, for every `RetrainingTask` (docs/audit.md).

The verdict rests on provenance. Losses can only veto it, and only where `fit` or `base` could have seen the records.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from untrain.auditing.base import TaskSummary
from untrain.auditing.decision import (
    CLEAN_FIT_REMEDY,
    CLEAN_INPUTS_REMEDY,
    NO_CONTROL_MODEL_REASON,
    NO_HOLDOUT_REASON,
    CheckOutcome,
    CheckOutcomes,
    ExactTraining,
    create_skipped_outcome,
    create_veto,
)
from untrain.auditing.runner import AuditOutcome, create_audit_report
from untrain.auditing.seeds import derive_named_seed
from untrain.auditing.tensor_accounting import create_tensor_veto, list_carried_over_tensors, mark_as_contaminated
from untrain.data.dataset import RecordIndices
from untrain.errors import DivergedError, InputError, format_count
from untrain.kinds.base import Inspection, LabeledRecords, RetrainingRequest, RetrainingTask
from untrain.kinds.metrics import TargetKind, compute_squared_errors
from untrain.kinds.utility import compare_utility
from untrain.results import Estimate
from untrain.results.audit import CheckKind, CheckResult, CheckStatus, Verdict
from untrain.results.records import RecordRank, RecordResult
from untrain.results.unlearning import ResidualArtifact
from untrain.stats.intervals import NULL_VARIANCE, Floats, count_below, estimate_auc
from untrain.tasks.model_format import ModelFormat
from untrain.training.retraining.base import Retraining
from untrain.training.user_fit import sample_evenly
from untrain.utils.seeding import use_seed

MAX_UTILITY_RECORDS = 10_000  # of the retain set, if there is no holdout
MAX_MEMBER_RECORDS = 1000
MIN_MEMBER_AUC = 0.75  # below it, a person whose records are easy to predict could score as a member does
VETO_Z_SCORE = 3.1  # one-sided 0.1%
MAX_LOSS_RATIO = 2.0  # of the median loss on the forget set, relative to the original model's


@dataclass(frozen=True)
class _Scores:
    """A model's `predictions` on the evaluation rows, and its losses on those and on the forget set."""

    predictions: Floats
    evaluation_losses: Floats
    forget_losses: Floats

    def compute_placements(self, losses: Floats) -> Floats:
        """Return, for each loss, the fraction of the evaluation rows that have a higher one."""
        return 1 - count_below(losses, np.sort(self.evaluation_losses)) / len(self.evaluation_losses)

    def estimate_auc(self) -> Estimate:
        return estimate_auc(self.compute_placements(self.forget_losses), len(self.evaluation_losses))

    def rank_records(self, *, has_holdout: bool) -> list[RecordRank]:
        signals = [float(f"{-loss:.3g}") for loss in self.forget_losses]
        if not has_holdout:
            return [RecordRank(signal, None, None, None) for signal in signals]
        low, high = np.quantile(-self.evaluation_losses, [0.025, 0.975]).tolist()
        percentiles = (100 * self.compute_placements(self.forget_losses)).round(3).tolist()
        return [RecordRank(*pair, low, high) for pair in zip(signals, percentiles, strict=True)]


def select_evaluation_rows(request: RetrainingRequest) -> tuple[LabeledRecords, RecordIndices]:
    """Return the holdout rows of retained classes, or else a sample of the retain set."""
    holdout, retain_indices = request.holdout, request.split.retain_indices
    if holdout is None:
        return request.train, sample_evenly(retain_indices, MAX_UTILITY_RECORDS)
    if request.target_kind is not TargetKind.CLASS:
        return holdout, np.arange(len(holdout))
    if len(indices := np.flatnonzero(np.isin(holdout.targets, request.train.targets[retain_indices]))) == 0:
        raise InputError(
            "The holdout has no record of a retained class, so damage cannot be measured. Give one with all classes."
        )
    return holdout, indices


@dataclass(frozen=True)
class _Scorer:
    task: RetrainingTask[Any]
    request: RetrainingRequest
    model: Any

    def predict(self, records: LabeledRecords, indices: RecordIndices) -> Floats:
        return np.asarray(self.task.predict(self.request, self.model, records, indices), np.float64)

    def compute_training_losses(self, indices: RecordIndices) -> Floats:
        """A row that the model cannot score, as for a category that it has never seen, gets the largest loss."""
        if len(indices) == 0:
            return np.empty(0)
        train = self.request.train
        losses = compute_squared_errors(self.request.target_kind, train.targets[indices], self.predict(train, indices))
        largest = float(np.finfo(np.float32).max)
        return np.nan_to_num(losses, nan=largest, posinf=largest)

    def compute_scores(self, records: LabeledRecords, indices: RecordIndices) -> _Scores:
        predictions = self.predict(records, indices)
        losses = compute_squared_errors(self.request.target_kind, records.targets[indices], predictions)
        return _Scores(predictions, losses, self.compute_training_losses(self.request.split.forget_indices))


def _check_sources(inspection: Inspection) -> CheckOutcomes:
    if not (names := list_carried_over_tensors(inspection.sources)):
        finding = "No part of the model is carried over from the original."
        check = CheckResult(str(CheckKind.CARRIED_TENSORS), CheckStatus.CLEAR, finding, "likeness")
        return CheckOutcomes([CheckOutcome(check)])
    is_reported = any(item.check.kind is CheckKind.CARRIED_TENSORS for item in inspection.vetoes.decisive)
    return CheckOutcomes() if is_reported else create_tensor_veto(names)


def _is_memorized(scorer: _Scorer, before: _Scores, after: _Scores) -> bool:
    """Return whether the forget set scores as the retained rows do, where those stand out from the holdout set."""
    split = scorer.request.split
    is_unique = split.retained_copy_counts == 0
    losses, original_losses = after.forget_losses[is_unique], before.forget_losses[is_unique]
    if len(losses) == 0 or np.median(losses) > MAX_LOSS_RATIO * np.median(original_losses):
        return False
    auc = float(after.compute_placements(losses).mean())
    if auc < 0.5 + VETO_Z_SCORE * np.sqrt(NULL_VARIANCE * (1 / len(losses) + 1 / len(after.evaluation_losses))):
        return False
    member_losses = scorer.compute_training_losses(sample_evenly(split.retain_indices, MAX_MEMBER_RECORDS))
    member_auc = float(after.compute_placements(member_losses).mean())
    return member_auc >= MIN_MEMBER_AUC and auc >= member_auc - split.settings.tolerance


def _check_membership(scorer: _Scorer, before: _Scores, after: _Scores, training: ExactTraining) -> CheckOutcomes:
    request, name = scorer.request, str(CheckKind.MEMBERSHIP)
    if len(after.forget_losses) == 0:
        return CheckOutcomes()
    if request.holdout is None:
        return CheckOutcomes(informational=[create_skipped_outcome(name, "AUC", NO_HOLDOUT_REASON)])
    aucs = before.estimate_auc(), after.estimate_auc()
    is_fit = training is ExactTraining.FIT
    if not ((is_fit or request.base_state) and _is_memorized(scorer, before, after)):
        check = CheckResult(name, CheckStatus.UNSETTLED, NO_CONTROL_MODEL_REASON, "AUC", *aucs)
        return CheckOutcomes(informational=[CheckOutcome(check)])
    finding = (
        f"The retrained model fits {format_count(len(after.forget_losses), 'record')} of the forget set as closely as "
        "its own training rows, and far better than the holdout set. So it may have been trained on them."
    )
    veto = create_veto(name, finding, CLEAN_FIT_REMEDY if is_fit else CLEAN_INPUTS_REMEDY)
    veto = replace(veto, check=replace(veto.check, measure="AUC", before=aucs[0], after=aucs[1]))
    return CheckOutcomes([veto], is_reference_contaminated=is_fit)


def _list_records(request: RetrainingRequest, before: _Scores, after: _Scores) -> list[RecordResult]:
    split, has_holdout = request.split, request.holdout is not None
    control_count = len(after.evaluation_losses) if has_holdout else 0
    ranks = (scores.rank_records(has_holdout=has_holdout) for scores in (before, after))
    rows = zip(split.forget_indices.tolist(), *ranks, split.retained_copy_counts.tolist(), strict=True)
    return [RecordResult(index, control_count, first, second, copies) for index, first, second, copies in rows]


def _audit_model(
    task: RetrainingTask[Any], request: RetrainingRequest, model: Any, retraining: Retraining, model_format: ModelFormat
) -> AuditOutcome:
    records, indices = select_evaluation_rows(request)
    scorer = _Scorer(task, request, model)
    before, after = (
        replace(scorer, model=request.model).compute_scores(records, indices),
        scorer.compute_scores(records, indices),
    )
    is_scored = np.isfinite(before.evaluation_losses + after.evaluation_losses)
    if not is_scored.any():
        raise DivergedError("The original or the retrained model gives no finite prediction. No model was kept.")
    notes = []
    if not is_scored.all():
        notes.append(
            f"Left out of the comparison: {format_count(int((~is_scored).sum()), 'record')} for which the original or "
            "the retrained model gives no prediction, as for a category that it has never seen."
        )
        before, after = (
            replace(
                scores, predictions=scores.predictions[is_scored], evaluation_losses=scores.evaluation_losses[is_scored]
            )
            for scores in (before, after)
        )
    damage = compare_utility(request, records.targets[indices[is_scored]], before.predictions, after.predictions, notes)
    inspection = task.inspect_model(request, model, retraining)
    if inspection.unexplained_learning:
        damage = replace(damage, damaged=True, unexplained_learning=inspection.unexplained_learning)
    training = ExactTraining.FIT if retraining.trainer == "fit" else ExactTraining.BUILT_IN
    outcomes = inspection.vetoes + _check_membership(scorer, before, after, training)
    if not outcomes.is_reference_contaminated:
        outcomes += _check_sources(inspection)
    outcomes += CheckOutcomes(records=_list_records(request, before, after))
    summary = TaskSummary(
        control="none" if request.holdout is None else "holdout",
        damage=damage,
        collapse_reason=None,
        retrained_model=None,
    )
    audit = create_audit_report(request.split, outcomes, summary, training=training, has_base=bool(request.base_state))
    if audit.verdict is Verdict.EXACT and training is ExactTraining.BUILT_IN and task.exact_reason:
        audit = replace(audit, reason=task.exact_reason)
    artifacts, sources = outcomes.residual_artifacts, inspection.sources
    if outcomes.is_reference_contaminated:
        artifacts = [*artifacts, ResidualArtifact("The new model, whose training may have seen the records", None)]
        sources = mark_as_contaminated(sources)
    return AuditOutcome(
        audit=audit,
        damage=damage,
        language=None,
        notes=[*notes, task.preprocessing_note],
        residual_artifacts=artifacts,
        retrained_model=None,
        original_digest=request.split.model_digest,
        model_digest=model_format.compute_digest(model),
        retrained_digest=None,
        tensor_sources=sources,
    )


def audit_retrained_model(
    task: RetrainingTask[Any], request: RetrainingRequest, model: Any, retraining: Retraining, model_format: ModelFormat
) -> AuditOutcome:
    """Audit `model`, which `task.train_model` returned with `retraining`."""
    with use_seed(derive_named_seed(request.split.settings.seed, "retraining audit")):
        return _audit_model(task, request, model, retraining, model_format)
