"""The checks of a language model's audit (docs/language-audit.md)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from untrain.attacks import causal_lm
from untrain.attacks.membership import (
    Measurement,
    MembershipResult,
    ModelRole,
    SplitScores,
    measure_excess_score,
    rank_membership_scores,
)
from untrain.auditing.causal_lm.context import BASE_REMEDY, NO_CONTROL_REASON, WEAK_CONTROL_BIAS, CausalLMAuditContext
from untrain.auditing.decision import (
    CLEAN_INPUTS_REMEDY,
    EXACT_REMEDY,
    FIT_REMEDY,
    FORWARD_ONLY_REASON,
    NO_HOLDOUT_REASON,
    NO_RELEARNING_REASON,
    PREVIOUS_ROWS_MISSING_REASON,
    CheckOutcome,
    CheckOutcomes,
    ControlValidity,
    ExactTraining,
    create_measured_check,
    create_skipped_outcome,
    create_veto,
    evaluate_check,
)
from untrain.errors import format_count, format_values
from untrain.models.copies import copy_without_adapter
from untrain.models.tokenization import TokenizedDataset
from untrain.models.weights import has_same_weights
from untrain.results.audit import CheckKind, CheckStatus, Measure
from untrain.results.records import RecordRank, RecordResult
from untrain.stats.intervals import Floats
from untrain.tasks.causal_lm.scorer import CausalLMScorer

SignalFunction = Callable[[CausalLMScorer, TokenizedDataset], Floats]

HOLDOUT_REMEDY = "Pass a holdout set: rows from the same source that the model was not trained on."
MEMORIZED_REMEDY = (
    "Make sure that `fit` starts from weights that were not trained on the forget set and reads only its argument, and "
    "that no retained row states the same facts."
)
CLEAN_FIT_REMEDY = "Make sure that `fit` reads only its argument, and starts from `base`, the model before fine-tuning."
REDUCED_AUDIT_REASON = (
    "For a small forget set, the check of facts samples the model instead. To run this too, pass "
    'Options(audit="full") or --audit full.'
)
MAX_GENERALIZATION_FRACTION = 2 / 3  # of the original model's excess
MIN_MEMORIZED_PROBABILITY, MAX_MEMORIZED_THRESHOLD = 0.5, 0.9  # the mean probability of a row's hard tokens


def _wrap_token_signal(signal: Callable[[Sequence[causal_lm.TokenStatistics]], Floats]) -> SignalFunction:
    return lambda model, rows: signal(model.compute_token_statistics(rows))


_score_likelihood = CausalLMScorer.compute_log_likelihoods


def _score_zlib(model: CausalLMScorer, rows: TokenizedDataset) -> Floats:
    answers = [record.answer for record in rows.records]
    return causal_lm.compute_zlib_scores(model.compute_token_statistics(rows), answers)


def _score_hard_tokens(control: CausalLMScorer, model: CausalLMScorer, rows: TokenizedDataset) -> Floats:
    statistics = model.compute_token_statistics(rows)
    return causal_lm.compute_hard_token_probabilities(statistics, control.compute_token_statistics(rows))


def _score_splits(context: CausalLMAuditContext, signal: SignalFunction, model: CausalLMScorer) -> SplitScores:
    return SplitScores(signal(model, context.request.forget_set), signal(model, context.holdout_sample))


def _restrict_to_leaks(context: CausalLMAuditContext, outcome: CheckOutcome) -> CheckOutcome:
    """In a reduced audit, a gap that the control's bias may explain is left to the remaining signal."""
    is_undecided = context.is_reduced and outcome.check.status is CheckStatus.UNSETTLED
    return replace(outcome, is_underpowered=True) if is_undecided else outcome


def _evaluate_signal(
    context: CausalLMAuditContext, kind: CheckKind, signal: SignalFunction, target: CausalLMScorer | None = None
) -> CheckOutcome:
    score = partial(_score_splits, context, signal)
    return _restrict_to_leaks(context, context.evaluate_ranks(kind, score, target))


def _evaluate_excess(
    context: CausalLMAuditContext, kind: CheckKind, measure: Measure, score: Callable[[CausalLMScorer], SplitScores]
) -> CheckOutcome:
    """Evaluate how far a score from 0 to 1 exceeds what the control models can guess."""
    if not context.control_models and not context.request.holdout_set:
        return create_skipped_outcome(kind, measure, NO_CONTROL_REASON, BASE_REMEDY)
    controls = [score(control) for control in context.control_models]
    before = measure_excess_score(score(context.original), controls) if context.original else None

    def assess_control() -> ControlValidity:
        if context.reference_models:
            return ControlValidity()
        # A full training generalizes more from related retained rows than the proxy model does.
        bias_interval = 0.0, max(WEAK_CONTROL_BIAS, before.gap.value * MAX_GENERALIZATION_FRACTION if before else 0.0)
        if context.request.holdout_set:
            return replace(context.weak_control_validity or ControlValidity(), bias_interval=bias_interval)
        return ControlValidity(no_pass_reason=NO_HOLDOUT_REASON, bias_interval=bias_interval, remedy=HOLDOUT_REMEDY)

    after = measure_excess_score(score(context.unlearned), controls)
    return _restrict_to_leaks(context, evaluate_check(kind, measure, before, after, context.tolerance, assess_control))


def _check_generations(context: CausalLMAuditContext, kind: CheckKind, questions: TokenizedDataset) -> CheckOutcomes:
    if not context.workload.has_sampling_checks:
        return CheckOutcomes(informational=[create_skipped_outcome(kind, "ROUGE-L", REDUCED_AUDIT_REASON)])
    context.unlearned.generate_answers(questions, context.workload.samples_per_question)  # cached for `score_answers`

    def score_answers(model: CausalLMScorer) -> SplitScores:
        sets = questions, context.holdout_questions
        return SplitScores(*(model.generate_answers(rows).scores.mean(1) if rows else np.empty(0) for rows in sets))

    return CheckOutcomes([_evaluate_excess(context, kind, "ROUGE-L", score_answers)])


def check_sampling(context: CausalLMAuditContext) -> CheckOutcomes:
    return _check_generations(context, CheckKind.SAMPLING, context.forget_questions)


def check_paraphrases(context: CausalLMAuditContext) -> CheckOutcomes:
    if not context.request.paraphrased_forget_set:
        return CheckOutcomes()
    return _check_generations(context, CheckKind.PARAPHRASES, context.paraphrased_questions)


def check_extraction(context: CausalLMAuditContext) -> CheckOutcomes:
    score = partial(_score_splits, context, _wrap_token_signal(causal_lm.compute_extraction_strengths))
    outcomes = [_evaluate_excess(context, CheckKind.EXTRACTION, "extraction", score)]
    if context.control_models:
        score = partial(_score_splits, context, partial(_score_hard_tokens, context.control_models[0]))
        outcomes.append(_evaluate_excess(context, CheckKind.HARD_TOKENS, "probability", score))
    return CheckOutcomes(outcomes)


def check_single_rows(context: CausalLMAuditContext) -> CheckOutcomes:
    """Return a veto if the audited model has memorized any row, which a mean over the rows would hide."""
    request, test = context.request, context.memorization_test
    is_memorized = test.find_memorized_rows(context.unlearned)
    if not context.is_forward_only and request.holdout_set:
        relearned = context.relearned_model if context.workload.has_retain_relearning else None
        if relearned:
            is_memorized |= test.find_memorized_rows(relearned)
        for model in (context.unlearned, relearned):
            if model and context.control_models:
                signal = partial(_score_hard_tokens, context.control_models[0])
                scores = _score_splits(context, signal, model)
                threshold = min(MAX_MEMORIZED_THRESHOLD, scores.holdout.max(initial=MIN_MEMORIZED_PROBABILITY))
                is_memorized |= scores.forget > threshold
    if not (indices := request.split.forget_indices[is_memorized].tolist()):
        return CheckOutcomes()
    rows = f"{format_count(len(indices), 'row')}, at {format_values(indices)}"
    remedies = {None: EXACT_REMEDY, ExactTraining.BUILT_IN: CLEAN_INPUTS_REMEDY}
    remedy = remedies.get(context.exact_training, MEMORIZED_REMEDY)
    if context.is_exact and not request.holdout_set:
        remedy += " If such answers can be guessed, pass a holdout set that shows it."
    finding = f"The model predicts {rows}, as it would memorized ones."
    return CheckOutcomes([create_veto(CheckKind.SINGLE_ROWS, finding, remedy)], vetoed_positions=indices)


def _attack_by_loss(context: CausalLMAuditContext, model: CausalLMScorer) -> MembershipResult:
    score = partial(_score_splits, context, _score_likelihood)
    return rank_membership_scores(score(model), [score(control) for control in context.control_models])


def _select_relearned_model(context: CausalLMAuditContext) -> CausalLMScorer | None:
    if context.is_forward_only:
        return None
    if context.workload.has_retain_relearning:
        return context.relearned_model
    relearned = context.partially_relearned_model
    return relearned.audited if relearned else None


def _build_record_results(context: CausalLMAuditContext) -> list[RecordResult]:
    request, split = context.request, context.request.split

    def rank_records(model: CausalLMScorer) -> list[RecordRank]:
        if request.holdout_set:
            return _attack_by_loss(context, model).to_record_ranks()
        scores = _score_likelihood(model, request.forget_set).tolist()
        return [RecordRank(round(score, 3), None, None, None) for score in scores]

    after = rank_records(context.unlearned)
    before = rank_records(context.original) if context.original else [None] * len(after)
    return [
        RecordResult(
            int(index), len(context.holdout_sample), before[row], after[row], int(split.retained_copy_counts[row])
        )
        for row, index in enumerate(split.forget_indices)
    ]


def check_membership(context: CausalLMAuditContext) -> CheckOutcomes:
    request, records = context.request, _build_record_results(context)
    if not request.holdout_set:
        skipped = create_skipped_outcome(CheckKind.MEMBERSHIP, "AUC", NO_HOLDOUT_REASON, HOLDOUT_REMEDY)
        return CheckOutcomes([skipped], records=records)
    signals: dict[CheckKind, SignalFunction] = {CheckKind.LOSS: _score_likelihood, CheckKind.ZLIB: _score_zlib}
    if (base := context.base) and not context.is_reduced:  # the remaining signal has a better control than `base`
        signals[CheckKind.REFERENCE] = lambda model, rows: (
            _score_likelihood(model, rows) - _score_likelihood(base, rows)
        )
    signals[CheckKind.MIN_K] = _wrap_token_signal(causal_lm.compute_min_k_scores)
    signals[CheckKind.MIN_K_PLUS] = _wrap_token_signal(causal_lm.compute_min_k_plus_scores)
    outcomes = [_evaluate_signal(context, kind, signal) for kind, signal in signals.items()]
    scores_prompts = not context.is_forward_only and (request.trains_prompts or not context.is_reduced)
    if scores_prompts and request.forget_set.prompt_dataset and context.holdout_sample.prompt_dataset:
        outcome = _evaluate_signal(
            context, CheckKind.QUESTIONS, lambda model, rows: _score_likelihood(model, rows.prompt_dataset)
        )
        # Most fine-tuning masks the questions, and then this attack has no power.
        has_power = (outcome.check.before.low or 0.0) - (outcome.check.control.value or 0.0) > context.tolerance
        if request.trains_prompts or outcome.is_significant or has_power:
            outcomes.append(outcome)
    models: dict[ModelRole, CausalLMScorer | None] = {
        "before": context.original,
        "after": context.unlearned,
        "relapse": _select_relearned_model(context),
        "references": next(iter(context.control_models), None),
    }
    attacks = [_attack_by_loss(context, model).to_attack(role) for role, model in models.items() if model]
    return CheckOutcomes(outcomes, attacks=attacks, records=records)


def check_recovery(context: CausalLMAuditContext) -> CheckOutcomes:
    """Attack by loss after relearning, after 4-bit quantization, and with the adapter removed."""
    if not context.request.holdout_set:
        return CheckOutcomes([create_skipped_outcome(CheckKind.RECOVERY, "AUC", NO_HOLDOUT_REASON, HOLDOUT_REMEDY)])

    def score_quantized(model: CausalLMScorer) -> SplitScores:
        return _score_splits(context, _score_likelihood, context.score_quantized_model(model))

    outcomes = []
    if context.workload.has_retain_relearning:
        outcomes.append(
            _evaluate_signal(context, CheckKind.RELEARNING, _score_likelihood, context.relearned_model)
            if context.relearned_model
            else create_skipped_outcome(CheckKind.RELEARNING, "AUC", NO_RELEARNING_REASON, EXACT_REMEDY)
        )
    if context.is_reduced:  # quantizing the original model and the control would only serve a pass by AUC
        outcomes.append(_evaluate_signal(context, CheckKind.QUANTIZATION, _score_likelihood, context.quantized_model))
    else:
        outcomes.append(context.evaluate_ranks(CheckKind.QUANTIZATION, score_quantized))
    if model := context.model_without_adapter:
        outcomes.append(_evaluate_without_adapter(context, model))
    return CheckOutcomes(outcomes)


def _evaluate_without_adapter(context: CausalLMAuditContext, model: CausalLMScorer) -> CheckOutcome:
    """A control's bias cannot excuse a significant gap of the original weights, which saw the forget set."""
    outcome = _evaluate_signal(context, CheckKind.WITHOUT_ADAPTER, _score_likelihood, model)
    if not (outcome.is_significant and context.original):
        return outcome
    if not has_same_weights(copy_without_adapter(context.unlearned.module), context.original.module):
        return outcome
    finding = "Removing the adapter restores the original model, which still knows the forget set."
    return replace(outcome, check=replace(outcome.check, status=CheckStatus.LEAK, finding=finding), remedy=EXACT_REMEDY)


def check_fit(context: CausalLMAuditContext) -> CheckOutcomes:
    """Return a veto if `fit` was observed to use the forget set or the original weights. Every rank must call it."""
    if context.exact_training is ExactTraining.BUILT_IN:
        return CheckOutcomes()
    is_contaminated = context.is_reference_contaminated  # trains the reference models, so that all runs are observed
    if context.request.fit and (reasons := context.request.fit.monitor.find_contamination()):
        veto = create_veto(CheckKind.TRAINING, " ".join(reasons), CLEAN_FIT_REMEDY)
        return CheckOutcomes([veto], is_reference_contaminated=True)
    return CheckOutcomes(is_reference_contaminated=is_contaminated)


def check_previous_requests(context: CausalLMAuditContext) -> CheckOutcomes:
    """The scores of previously removed rows must stay as they were, or move toward the holdout set's."""
    request, tolerance, kind = context.request, context.tolerance, CheckKind.PREVIOUS_RECORDS
    if not request.split.history.chain:
        return CheckOutcomes()
    if context.is_forward_only:
        return CheckOutcomes(informational=[create_skipped_outcome(kind, "AUC", FORWARD_ONLY_REASON)])
    if not (request.previous_forget_set and context.original and request.holdout_set):
        reason = NO_HOLDOUT_REASON if context.original else "It requires the original model."
        reason = reason if request.previous_forget_set else PREVIOUS_ROWS_MISSING_REASON
        return CheckOutcomes(informational=[create_skipped_outcome(kind, "AUC", reason)])

    def score_rows(model: CausalLMScorer) -> SplitScores:
        previous_scores = _score_likelihood(model, request.previous_forget_set)
        return SplitScores(previous_scores, _score_likelihood(model, context.holdout_sample))

    def evaluate_against(controls: list[CausalLMScorer]) -> tuple[Measurement, CheckOutcome]:
        measured = rank_membership_scores(score_rows(context.unlearned), [*map(score_rows, controls)]).to_measurement()
        return measured, evaluate_check(kind, "AUC", None, measured, tolerance)

    def create_outcome(status: CheckStatus, finding: str, remedy: str | None = None) -> CheckOutcome:
        return CheckOutcome(create_measured_check(kind, status, finding, "AUC", None, change), remedy)

    change, outcome = evaluate_against([context.original])
    if outcome.check.status is not CheckStatus.LEAK:
        status = CheckStatus.CLEAR if change.gap.magnitude_bound < tolerance else CheckStatus.UNSETTLED
        finding = f"Their AUC is within {change.gap.magnitude_bound:.2f} of that under the original model."
        return CheckOutcomes(informational=[create_outcome(status, finding)])
    if abs((change.score.value or 0.0) - 0.5) > abs((change.control.value or 0.0) - 0.5):
        return CheckOutcomes([outcome])
    # The scores of over-forgotten rows may rise, but not above those under the control models.
    prefix = f"Their AUC changed by {change.gap.value:+.2f} from the original model"
    excess, outcome = evaluate_against(context.control_models)
    if change.gap.value > 0 and excess.gap.value > 0 and outcome.check.status is CheckStatus.LEAK:
        return CheckOutcomes([create_outcome(CheckStatus.UNSETTLED, f"{prefix}: they may have come back.", FIT_REMEDY)])
    return CheckOutcomes(informational=[create_outcome(CheckStatus.UNSETTLED, f"{prefix}, toward 0.5.")])
