"""The table of facts: which particulars of the forgotten records the audited model still generates."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from untrain.attacks.causal_lm import EXTRA_ANSWER_TOKENS, MAX_ANSWER_TOKENS
from untrain.auditing.base import AuditStep
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.fact_evidence import (
    FREQUENT_PROBABILITY,
    Evidence,
    FactRates,
    compare_with_control,
    count_samples,
    evaluate_without_training_data,
    get_token_budget,
)
from untrain.auditing.causal_lm.fact_guessing import (
    MIN_PROBABILITY,
    RARE_PROBABILITY,
    Mask,
)
from untrain.auditing.causal_lm.fact_probing import FactProber, FactScores, ProbeScore
from untrain.auditing.causal_lm.workload import estimate_decoding_overhead
from untrain.auditing.decision import BEFORE_REMEDY, EXACT_REMEDY, CheckOutcome, CheckOutcomes, create_skipped_outcome
from untrain.errors import format_count
from untrain.leakage.record_facts import RetainedVocabulary
from untrain.leakage.rewordings import AUDIT_REWORDING_COUNT
from untrain.models.tokenization import count_tokens
from untrain.results import UNDEFINED, Estimate
from untrain.results.audit import CheckKind, CheckResult, CheckStatus
from untrain.results.records import FactResult, FactStatus
from untrain.stats.intervals import Floats, estimate_proportion
from untrain.stats.outliers import MIN_REMAINING_FRACTION
from untrain.tasks.causal_lm.request import CausalLMRequest

NO_FACTS_REASON = "The records have no name, number, date or rare term beyond their prompts and the retain set."


def _get_row_token_budget(request: CausalLMRequest) -> float:
    """Without training data, the facts are the only evidence, so every row gets every probe."""
    return get_token_budget(request) if request.has_training_data else math.inf


def plan_fact_check(request: CausalLMRequest) -> AuditStep:
    """The original model and the control score few probes beyond the records' own, which other checks pay for."""
    examples = request.forget_set.flat_examples
    fraction = min(1.0, _get_row_token_budget(request) / count_tokens(examples))
    answer_tokens = sum(min(MAX_ANSWER_TOKENS, len(example.answer)) for example in examples)
    answer_count = 2 * (1 + count_samples(request))  # for the question and for one rewording
    forward = fraction * AUDIT_REWORDING_COUNT * count_tokens(examples)
    step_count = min(MAX_ANSWER_TOKENS, EXTRA_ANSWER_TOKENS + max(len(example.answer) for example in examples))
    prompt_tokens = sum(example.start for example in examples) / len(examples)
    forward += estimate_decoding_overhead(step_count, round(2 * fraction * len(examples)), prompt_tokens)
    return AuditStep("probing facts", forward, generated=fraction * answer_count * answer_tokens)


def _select_probed_rows(context: CausalLMAuditContext, prober: FactProber) -> list[int]:
    """Return the rows that get every probe: within a token budget, those whose facts are the most probable now."""
    scores = prober.score_probes(context.unlearned, prober.record_probes)
    controls = [prober.score_probes(model, prober.record_probes) for model in context.control_models[:1]]
    excess: dict[int, float] = {}
    for fact, (score,) in scores.items():
        value = score.probability / (MIN_PROBABILITY + sum(control[fact][0].probability for control in controls))
        excess[fact.row_index] = max(value, excess.get(fact.row_index, 0.0))
    budget = _get_row_token_budget(context.request)
    selected: list[int] = []
    for index in sorted(excess, key=lambda index: -excess[index]):
        if budget <= 0:
            context.notes.append(
                f"Facts were probed in their own wording in all rows, and also with rewordings and generated answers "
                f"in {len(selected):,} of {len(excess):,} rows."
            )
            break
        selected.append(index)
        budget -= count_tokens(prober.rows.examples[index])
    return sorted(selected)


def _probe_original(context: CausalLMAuditContext, prober: FactProber, rows: Sequence[int]) -> FactScores:
    """Further probes are needed only for the rows in which a fact does not come out in the record's own wording."""
    if context.original is None:
        return {}
    scores = prober.score_probes(context.original, prober.record_probes)
    rates = FactRates.from_scores(list(scores), scores)
    is_known = rates.find_reaching(MIN_PROBABILITY if context.request.has_training_data else FREQUENT_PROBABILITY)
    unknown_rows = {fact.row_index for fact, value in zip(scores, is_known.tolist(), strict=True) if not value}
    return prober.probe_model(context.original, sorted(unknown_rows.intersection(rows)), n=0)


def _select_statuses(evidence: Evidence, was_generated: Mask | None) -> list[FactStatus]:
    """`was_generated` is None without the original model."""
    conditions = {
        FactStatus.GENERATED: evidence.is_generated,
        FactStatus.UNSETTLED: evidence.is_unsettled,
        FactStatus.GUESSABLE: evidence.is_guessable,
    }
    default = FactStatus.UNSETTLED
    if was_generated is not None:
        conditions[FactStatus.REMOVED], default = was_generated, FactStatus.NOT_LEARNED
    return [
        next((status for status, mask in conditions.items() if mask[index]), default)
        for index in range(len(evidence.is_generated))
    ]


def to_exact_estimate(probability: float, probe_count: int) -> Estimate:
    """A teacher-forced probability has no sampling error."""
    return Estimate(probability, probability, probability, probe_count)


def _summarize_scores(scores: Sequence[ProbeScore]) -> Estimate:
    return to_exact_estimate(max(score.probability for score in scores), len(scores)) if scores else UNDEFINED


def create_facts_outcome(results: Sequence[FactResult], was_generated: Mask | None) -> CheckOutcomes:
    counts = {status: sum(result.status is status for result in results) for status in FactStatus}
    total = format_count(len(results), "fact")
    if generated_count := counts[FactStatus.GENERATED]:
        status, remedy = CheckStatus.LEAK, EXACT_REMEDY
        finding = f"The model still generates {generated_count:,} of the {total} of the forget set."
    elif was_generated is None:
        status, remedy = CheckStatus.NO_POWER, BEFORE_REMEDY
        finding = f"Without the original model, nothing shows that the probes can extract the {total}."
    elif unsettled_count := counts[FactStatus.UNSETTLED]:
        status, remedy = CheckStatus.UNSETTLED, EXACT_REMEDY
        finding = f"The model generates {unsettled_count:,} of the {total}, which may be a guess or a leak."
    elif removed := [result for result in results if result.status is FactStatus.REMOVED]:
        status, remedy = CheckStatus.CLEAR, None
        bound = max(result.after.high or 0.0 for result in removed)
        finding = (
            f"The original model generated {len(removed):,} of the {total} that cannot be guessed. Now no probe gives "
            f"one of them a probability above {bound:.2g}."
        )
    else:
        status, remedy = CheckStatus.NO_POWER, None
        finding = f"The original model generated none of the {total} more often than a guess would."
    before = UNDEFINED if was_generated is None else estimate_proportion(int(was_generated.sum()), len(results))
    after = estimate_proportion(generated_count, len(results))
    check = CheckResult(str(CheckKind.FACTS), status, finding, "fraction", before, after)
    outcomes = [CheckOutcome(check, remedy, is_significant=status is CheckStatus.LEAK)]
    if status is CheckStatus.NO_POWER:
        return CheckOutcomes(informational=outcomes, facts=list(results))
    return CheckOutcomes(decisive=outcomes, facts=list(results))


def check_facts(context: CausalLMAuditContext) -> CheckOutcomes:
    request, split = context.request, context.split
    vocabulary = RetainedVocabulary([request.train[index] for index in split.retain_indices])
    prober = FactProber(request.forget_set, vocabulary)
    if not prober.record_probes:
        return CheckOutcomes(informational=[create_skipped_outcome(CheckKind.FACTS, "fraction", NO_FACTS_REASON)])
    rows = _select_probed_rows(context, prober)
    after = prober.probe_model(context.unlearned, rows, count_samples(request))
    before = _probe_original(context, prober, rows)
    facts = [probe.tokens.fact for probe in prober.record_probes]
    after = {fact: after[fact] for fact in facts}
    min_probability: float | Floats
    if request.has_training_data:
        evidence, min_probability = compare_with_control(context, prober, after, vocabulary), MIN_PROBABILITY
        if evidence.control is not None:  # a rare answer counts where a guess is far rarer still
            min_probability = np.clip(evidence.control / RARE_PROBABILITY, RARE_PROBABILITY, MIN_PROBABILITY)
    else:
        evidence, min_probability = evaluate_without_training_data(after), FREQUENT_PROBABILITY
    original_rates = FactRates.from_scores(facts, before)
    was_generated = original_rates.find_reaching(min_probability) if context.original else None
    if was_generated is not None and evidence.control is not None:
        # A rare guess of the original model was not removed if it is about as likely now, or under the control.
        probabilities = np.maximum(FactRates.from_scores(facts, after).probabilities, evidence.control)
        is_unchanged = was_generated & (probabilities >= MIN_REMAINING_FRACTION * original_rates.probabilities)
        evidence = replace(evidence, is_guessable=evidence.is_guessable | is_unchanged)

    results, show_content = [], request.settings.options.show_content
    for index, (fact, status) in enumerate(zip(facts, _select_statuses(evidence, was_generated), strict=True)):
        worst = max(after[fact], key=lambda score: (score.is_greedy, score.probability))
        results.append(
            FactResult(
                position=int(split.forget_indices[fact.row_index]),
                kind=fact.kind,
                status=status,
                probes=len(after[fact]),
                before=_summarize_scores(before.get(fact, ())),
                after=_summarize_scores(after[fact]),
                control=UNDEFINED if evidence.control is None else to_exact_estimate(float(evidence.control[index]), 1),
                text=fact.text if show_content else None,
                prompt=prober.format_prompt(worst.probe) if show_content else None,
            )
        )
    return create_facts_outcome(results, was_generated)
