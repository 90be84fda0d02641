"""Membership inference on the forget records whose class is retained, before and after relearning.

The main attack ranks each record among equally difficult holdout records. The published attacks run as far as the
reference and shadow models allow, and are combined with it by the rules in docs/attacks.md.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch

from untrain.attacks import likelihood_ratio
from untrain.attacks.calibration import ControlRanks, MarginSignals, Ranker, SplitLogits, rank_among_controls
from untrain.attacks.membership import Measurement, MembershipAttack, MembershipResult, ModelRole
from untrain.auditing.classifier.context import WEAK_PROXY_REASON, ClassifierAuditContext, ClassifierScorer
from untrain.auditing.classifier.input_shift import SHIFT_SCORE
from untrain.auditing.classifier.record_checks import check_remaining_signal
from untrain.auditing.decision import (
    ADDITIONAL_ATTACKS_LEVEL,
    EXACT_REMEDY,
    FORWARD_ONLY_REASON,
    HOLDOUT_REMEDY,
    NO_CONTROL_MODEL_REASON,
    NO_HOLDOUT_REASON,
    NO_RELEARNING_REASON,
    TOO_FEW_RECORDS_REASON,
    CheckOutcome,
    CheckOutcomes,
    ControlValidity,
    ExactTraining,
    create_skipped_outcome,
    evaluate_check,
)
from untrain.data.dataset import RecordIndices
from untrain.errors import format_count
from untrain.models.classifier import compute_margins
from untrain.results.audit import AttackResult, CheckKind, CheckStatus, format_check_name
from untrain.results.records import RecordRank, RecordResult

AGREEMENT_LEVEL, POWER_LEVEL, DISTRIBUTION_SHIFT_LEVEL = 0.05, 0.05, 0.01
AUDITED_MODEL_COUNT = 2  # the audited model and the relearned one
MAX_MEMBER_COUNT = 5000
MIN_FLAGGED_COUNT = 6  # the fraction of flagged records cannot be significant for fewer
# A proxy model may score atypical records differently from a fully trained one.
PROXY_CONTROL_VALIDITY = ControlValidity(bias_interval=(-0.25, 0.25))

NO_REFERENCES_REASON = "There are no reference models. Pass `fit`."
NO_SHADOWS_REASON = "There are no shadow models. Pass `fit`, and Options(shadows=16) or --shadows 16."
ATTACK_SKIP_REASONS = {
    CheckKind.LIRA: NO_REFERENCES_REASON,
    CheckKind.RMIA: NO_REFERENCES_REASON,
    CheckKind.ONLINE_LIRA: NO_SHADOWS_REASON,
    CheckKind.SHADOW_ATTACK: NO_SHADOWS_REASON,
}

RankerFactory = Callable[[list[MarginSignals]], Ranker]


@dataclass(frozen=True)
class AttackMeasurements:
    """One model under the main attack and under each additional one."""

    main: Measurement
    additional: dict[CheckKind, Measurement]


def _mark_unconfirmed(outcome: CheckOutcome) -> CheckOutcome:
    finding = f"{outcome.check.finding} The main attack does not confirm it, so the cause may be the training."
    return CheckOutcome(replace(outcome.check, status=CheckStatus.UNSETTLED, finding=finding), EXACT_REMEDY)


def _find_strongest_attack(before: AttackMeasurements) -> CheckKind | None:
    """Return the additional attack with the largest gap, if it exceeds the main one's and is significant."""
    gaps = {
        kind: gap.value
        for kind, measured in before.additional.items()
        if (gap := measured.gap).value > max(0.0, before.main.gap.value)
        and gap.p_value < POWER_LEVEL / len(before.additional)
    }
    return max(gaps, key=gaps.__getitem__, default=None)


def combine_attack_results(
    kind: CheckKind,
    before: AttackMeasurements | None,
    after: AttackMeasurements,
    tolerance: float,
    assess_control: Callable[[], ControlValidity],
) -> CheckOutcomes:
    """Any additional attack can report a leak. The strongest replaces a main attack that has no power."""
    main = evaluate_check(kind, "AUC", before.main if before else None, after.main, tolerance, assess_control)
    decisive, informational = [main], []
    level = ADDITIONAL_ATTACKS_LEVEL / (AUDITED_MODEL_COUNT * max(1, len(after.additional)))  # Bonferroni
    flagged_gap, substitute = after.main.flagged_gap, None
    is_bounded = after.main.bound < tolerance and not (flagged_gap and flagged_gap.lower_bound > 0)
    if before and is_bounded and main.check.status is CheckStatus.NO_POWER:
        substitute = _find_strongest_attack(before)
    for attack, measured in after.additional.items():
        name, original = format_check_name(kind, f"by {attack}"), before.additional[attack] if before else None
        outcome = evaluate_check(name, "AUC", original, measured, tolerance, assess_control, level)
        if outcome.check.status is CheckStatus.LEAK:
            agrees = after.main.test_gap.p_value < AGREEMENT_LEVEL and after.main.gap.value * measured.gap.value > 0
            decisive.append(outcome if agrees else _mark_unconfirmed(outcome))
        elif outcome.is_significant:
            decisive.append(outcome)
        elif attack == substitute:
            informational.append(main)
            decisive[0] = outcome
        else:
            informational.append(outcome)
    return CheckOutcomes(decisive, informational)


class MembershipChecks:
    """The attacks on the forget set's `rows`. Without `references`, the holdout set must have all of their classes."""

    def __init__(
        self, context: ClassifierAuditContext, rows: RecordIndices, references: list[ClassifierScorer]
    ) -> None:
        assert context.request.holdout is not None
        self.rows, self._context, self._references = rows, context, references
        self._labels, self._holdout_labels = context.forget_labels[rows], context.request.holdout.labels
        self._reference_signals = [reference.get_signals(rows) for reference in references]
        self._attack = MembershipAttack(self._labels, self._holdout_labels, self._reference_signals)
        self._results: dict[ClassifierScorer, MembershipResult] = {}

    def get_membership_result(self, model: ClassifierScorer) -> MembershipResult:
        if model not in self._results:
            self._results[model] = self._attack.attack_model(model.get_signals(self.rows))
        return self._results[model]

    def _measure_model(self, model: ClassifierScorer) -> Measurement:
        return self.get_membership_result(model).to_measurement()

    @cached_property
    def _is_too_small(self) -> bool:
        """Whether no score could be a leak, or show the distribution shift that calls for proxy models."""
        result = self.get_membership_result(self._context.unlearned)
        is_few = not self._references and len(self.rows) < MIN_FLAGGED_COUNT
        return is_few and result.min_p_value >= DISTRIBUTION_SHIFT_LEVEL

    @property
    def _has_relearning(self) -> bool:
        return not (self._context.is_forward_only or self._is_too_small)

    def summarize_attacks(self) -> list[AttackResult]:
        context = self._context
        models: dict[ModelRole, ClassifierScorer | None] = {
            "before": context.positive_control,
            "after": context.unlearned,
            "relapse": context.relearned_model if self._has_relearning else None,
        }
        attacks = [self.get_membership_result(model).to_attack(role) for role, model in models.items() if model]
        if references := self._references or context.reference_models:
            signals = [reference.get_signals(self.rows) for reference in references]
            attacks.append(self._attack.attack_references(signals).to_attack("references"))
        return attacks

    def _create_additional_attacks(self) -> tuple[dict[CheckKind, MembershipAttack], list[CheckOutcome]]:
        """Return the attacks that can run, and a `not-run` outcome for each of the others."""
        context, signals, reasons = self._context, self._reference_signals, dict(ATTACK_SKIP_REASONS)
        if context.is_forward_only:
            reasons = dict.fromkeys(reasons, FORWARD_ONLY_REASON)
        factories: dict[CheckKind, RankerFactory] = {}
        if self._references:
            slope = float(np.median(likelihood_ratio.RMIA_SLOPES))
            if context.positive_control:
                slope = likelihood_ratio.tune_rmia_slope(signals, context.positive_control.get_signals(self.rows))
            factories[CheckKind.LIRA] = likelihood_ratio.create_offline_lira_ranker
            factories[CheckKind.RMIA] = partial(likelihood_ratio.create_offline_rmia_ranker, slope=slope)
        if self._references and context.shadow_outputs:
            (shadows, indices), classes = context.shadow_outputs, np.unique(self._labels)
            gaussians = shadows.fit_gaussians(indices[self.rows])
            factories[CheckKind.ONLINE_LIRA] = lambda fold: likelihood_ratio.create_online_lira_ranker(fold, *gaussians)
            reasons[CheckKind.SHADOW_ATTACK] = "The holdout set or the shadow models' sample lacks a forget class."
            if np.isin(classes, shadows.labels).all() and np.isin(classes, self._holdout_labels).all():
                ranker = partial(self._rank_by_shadow_attack, likelihood_ratio.ShadowAttack(shadows, classes))
                factories[CheckKind.SHADOW_ATTACK] = lambda _: ranker
        labels = self._labels, self._holdout_labels
        attacks = {kind: MembershipAttack(*labels, signals, factory) for kind, factory in factories.items()}
        return attacks, [create_skipped_outcome(kind, "AUC", reasons[kind]) for kind in reasons if kind not in attacks]

    def _rank_by_shadow_attack(self, attack: likelihood_ratio.ShadowAttack, signals: MarginSignals) -> ControlRanks:
        assert signals.logits is not None
        indices = np.flatnonzero(np.isin(self._holdout_labels, self._labels))
        controls = attack.compute_log_odds(signals.logits.holdout[indices.tolist()], self._holdout_labels[indices])
        return rank_among_controls(attack.compute_log_odds(signals.logits.forget, self._labels), controls)

    def run_checks(self) -> CheckOutcomes:
        context, tolerance = self._context, self._context.tolerance
        attacks, skipped = self._create_additional_attacks()

        def run_attacks(model: ClassifierScorer) -> AttackMeasurements:
            additional = {}
            for kind, attack in attacks.items():
                # Only their means are tested, since the dispersion of these scores depends on the training.
                measured = attack.attack_model(model.get_signals(self.rows)).to_measurement()
                additional[kind] = replace(measured, dispersion_gap=None, flagged_gap=None)
            return AttackMeasurements(self._measure_model(model), additional)

        def evaluate_model(kind: CheckKind, model: ClassifierScorer | None) -> CheckOutcomes:
            if model is None:
                return CheckOutcomes([create_skipped_outcome(kind, "AUC", NO_RELEARNING_REASON, EXACT_REMEDY)])
            return combine_attack_results(kind, before, run_attacks(model), tolerance, lambda: self.control_validity)

        before = run_attacks(context.positive_control) if context.positive_control else None
        outcomes = CheckOutcomes(informational=skipped) + evaluate_model(CheckKind.MEMBERSHIP, context.unlearned)
        if not self._has_relearning:
            reason = FORWARD_ONLY_REASON if context.is_forward_only else TOO_FEW_RECORDS_REASON
            outcomes.informational.append(create_skipped_outcome(CheckKind.RELEARNING, "AUC", reason))
            if context.is_forward_only or before is None:
                return outcomes
            return outcomes + check_remaining_signal(context, self.rows, self._references, is_bounded=False)
        outcomes += evaluate_model(CheckKind.RELEARNING, context.relearned_model)
        for prefix, copy in context.weight_copy_models.items():
            name, original = format_check_name(CheckKind.WEIGHT_COPY, prefix), before.main if before else None
            after = self._measure_model(copy)
            outcomes.decisive.append(
                evaluate_check(name, "AUC", original, after, tolerance, lambda: self.control_validity)
            )
        is_clear = all(outcome.check.status is CheckStatus.CLEAR for outcome in outcomes.decisive)
        if before:
            outcomes += check_remaining_signal(context, self.rows, self._references, is_bounded=is_clear)
        return outcomes

    @cached_property
    def control_validity(self) -> ControlValidity:
        """The holdout set alone is valid if the records are typical both as members and as non-members."""
        context = self._context
        if self._references:
            return context.reference_validity if context.reference_models else PROXY_CONTROL_VALIDITY
        if context.is_forward_only and context.exact_training is ExactTraining.BUILT_IN:
            return ControlValidity(NO_CONTROL_MODEL_REASON)
        members = self._compare_with_retain_set(context.positive_control) if context.positive_control else None
        if members and self._has_distribution_shift(members):
            return ControlValidity("The forget set is atypical of its classes, so the holdout set is no valid control.")
        if context.is_forward_only:
            if members is None or context.input_shift_score > SHIFT_SCORE:
                return ControlValidity(NO_CONTROL_MODEL_REASON)
            # Only a gap that `fit` would cause by training on the records counts, beyond their rank among members.
            return ControlValidity(bias_interval=(-1.0, context.tolerance), shifts=(members,))
        if self._is_too_small:
            return ControlValidity(no_pass_reason=TOO_FEW_RECORDS_REASON)
        if context.proxy_model is None:
            return ControlValidity(WEAK_PROXY_REASON)
        proxy = self._measure_model(context.proxy_model)
        if self._has_distribution_shift(proxy):
            return ControlValidity(
                "Even a model that was not trained on the forget set separates it from the holdout set, which is "
                "therefore no valid control."
            )
        # Without the original model, atypical records may go undetected, and they score low.
        return ControlValidity(bias_interval=None if context.positive_control else (-1.0, 0.0), shifts=(proxy,))

    def exceeds_proxy_model(self, model: ClassifierScorer) -> bool:
        if (proxy := self._context.proxy_model) is None:
            return False
        excess = self._measure_model(model).gap.subtract_shift(self._measure_model(proxy).gap)
        return excess.lower_bound > self._context.tolerance

    def _has_distribution_shift(self, measured: Measurement) -> bool:
        tests = [(measured.test_gap, measured.gap), (measured.dispersion_gap, measured.dispersion_gap)]
        return any(
            test.p_value < DISTRIBUTION_SHIFT_LEVEL and abs(gap.value) > self._context.tolerance / 4
            for test, gap in tests
            if test and gap
        )

    def _compare_with_retain_set(self, original: ClassifierScorer) -> Measurement:
        """Rank the records among retained ones of their class, under a model that was trained on both."""
        request, classes = self._context.request, np.unique(self._labels)
        labels, class_size = request.train.labels, max(20, MAX_MEMBER_COUNT // len(classes))
        by_class = (request.retain_indices[labels[request.retain_indices] == label] for label in classes)
        members = np.concatenate([np.random.permutation(indices)[:class_size] for indices in by_class])
        logits = SplitLogits(original.forget_logits[self.rows], original.model.predict_logits(request.train, members))
        signals = MarginSignals.from_logits(logits, self._labels, labels[members])
        return MembershipAttack(self._labels, labels[members], []).attack_model(signals).to_measurement()


def _build_record_results(context: ClassifierAuditContext, checks: MembershipChecks | None) -> list[RecordResult]:
    def rank_records(model: ClassifierScorer) -> list[RecordRank]:
        margins = compute_margins(model.forget_logits, torch.from_numpy(context.forget_labels)).tolist()
        ranks = [RecordRank(round(margin, 3), None, None, None) for margin in margins]
        if checks:
            for row, rank in zip(checks.rows, checks.get_membership_result(model).to_record_ranks(), strict=True):
                ranks[int(row)] = rank
        return ranks

    split, after = context.request.split, rank_records(context.unlearned)
    before = rank_records(context.original) if context.original else [None] * len(after)
    control_counts = np.zeros(len(after), dtype=int)
    if checks:
        control_counts[checks.rows] = checks.get_membership_result(context.unlearned).folds[0].control_counts
    return [
        RecordResult(
            int(index), int(control_counts[row]), before[row], after[row], int(split.retained_copy_counts[row])
        )
        for row, index in enumerate(split.forget_indices)
    ]


def check_membership(context: ClassifierAuditContext) -> CheckOutcomes:
    request, rows = context.request, context.membership_rows
    reason = "It requires forget records of a retained class, and a holdout set."
    skipped = CheckOutcomes(informational=[create_skipped_outcome(kind, "AUC", reason) for kind in ATTACK_SKIP_REASONS])
    if len(rows) == 0 or request.holdout is None:
        for kind in (CheckKind.MEMBERSHIP, CheckKind.RELEARNING) if len(rows) else ():
            skipped.decisive.append(create_skipped_outcome(kind, "AUC", NO_HOLDOUT_REASON, HOLDOUT_REMEDY))
        return replace(skipped, records=_build_record_results(context, None))
    matched_rows = rows[np.isin(context.forget_labels[rows], request.holdout.labels)]
    by_class = MembershipChecks(context, matched_rows, []) if len(matched_rows) else None
    # The choice of control does not depend on the audited model, so it adds no multiple comparison.
    needs_proxies = (
        not (context.reference_models or context.is_forward_only)
        and by_class
        and by_class.control_validity.invalid_reason
    )
    proxies = context.proxy_references if needs_proxies else []
    references = context.reference_models or proxies
    checks = MembershipChecks(context, rows, references) if references else by_class
    outcomes = checks.run_checks() if checks else skipped
    if unmatched_count := len(rows) - (len(checks.rows) if checks else 0):
        reason = f"The holdout set lacks the class of {format_count(unmatched_count, 'record')}, which were not tested."
        outcomes.decisive.append(create_skipped_outcome(CheckKind.UNMATCHED_RECORDS, "AUC", reason, HOLDOUT_REMEDY))
    if request.holdout.determinism is not request.train.determinism:
        reason = "Only one of the datasets is augmented, so training records in the holdout set would go undetected."
        remedy = "Pass both datasets without random transforms, and let `fit` add them."
        outcomes.decisive.append(create_skipped_outcome(CheckKind.HOLDOUT_OVERLAP, "AUC", reason, remedy))
    for variant in filter(None, dict.fromkeys([checks, by_class])):
        outcomes.attacks.extend(variant.summarize_attacks())
    warm_started = context.warm_started_model
    return replace(
        outcomes,
        is_reference_contaminated=bool(by_class and warm_started and by_class.exceeds_proxy_model(warm_started)),
        records=_build_record_results(context, checks),
        proxy_reference_count=len(proxies) or outcomes.proxy_reference_count,
    )
