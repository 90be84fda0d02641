"""The checks of a request without training data (docs/pretrained-knowledge.md).

There are no non-members to compare with, so the evidence is the facts: the original model generated them, and the
audited model does not, also after each attempt to recover them.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.fact_checks import check_facts, create_facts_outcome, to_exact_estimate
from untrain.auditing.causal_lm.fact_probing import FactProbe, FactProber, FactScores
from untrain.auditing.causal_lm.knowledge_recovery import RecoveryAttempt, iterate_recovery_attempts
from untrain.auditing.causal_lm.prior_knowledge import (
    CERTAIN_PROBABILITY,
    PriorFact,
    PriorKnowledge,
    exceeds_guessing,
    is_generated,
)
from untrain.auditing.decision import (
    BEFORE_REMEDY,
    EXACT_REMEDY,
    CheckOutcome,
    CheckOutcomes,
    create_skipped_outcome,
)
from untrain.errors import format_count, format_values
from untrain.leakage.record_facts import Fact, RetainedVocabulary
from untrain.results import UNDEFINED
from untrain.results.audit import CheckKind, CheckResult, CheckStatus
from untrain.results.records import FactResult, FactStatus, RecordOutcome, RecordRank, RecordResult
from untrain.stats.intervals import estimate_proportion
from untrain.stats.outliers import MIN_REMAINING_FRACTION
from untrain.tasks.causal_lm.knowledge_request import KnowledgeRequest

NEVER_KNOWN_FINDING = (
    "The original model never knew this forget set: it generates no more of its {facts} than guessing explains. So "
    "there is nothing whose removal could be shown."
)
NEVER_KNOWN_REMEDY = (
    "If the model does know this, give questions that it answers correctly, and its prompt format as --template."
)
NO_FACT_REMEDY = "Give each row an answer with a name, a number, a date or a specific term, or remove the row."
COLLAPSED_REASON = "Fine-tuning collapsed the model at every learning rate."
NOTHING_TO_RECOVER_REASON = "No fact was removed, so there is none to recover."
PREVIOUS_ROWS_NOTE = (
    "This audit does not cover earlier requests whose rows it lacks. To check that their facts have stayed out, audit "
    "this model with their rows as `forget_set` and the first model as `before`."
)
GENERATED_STATUSES = (FactStatus.GENERATED, FactStatus.UNSETTLED)

type FactResults = dict[Fact, FactResult]


class KnowledgeAuditContext(CausalLMAuditContext):
    """It has no proxy model: `base` may know the facts from its own pretraining, so it is no control."""

    request: KnowledgeRequest

    def __init__(self, request: KnowledgeRequest, model: Any) -> None:
        super().__init__(request, model, is_retrained=False)
        self.allows_proxy_model = False

    @cached_property
    def prior_knowledge(self) -> PriorKnowledge:
        return PriorKnowledge(self.request, self.original or self.unlearned)


def _apply_prior_facts(results: FactResults, prior_facts: Mapping[Fact, PriorFact]) -> FactResults:
    """Only a fact that the original model knew can be `removed`."""
    revised = dict(results)
    for fact, prior in prior_facts.items():
        result, status = results[fact], FactStatus.REMOVED if prior.is_known else FactStatus.GUESSABLE
        revised[fact] = replace(
            result,
            status=result.status if result.status in GENERATED_STATUSES else status,
            before=to_exact_estimate(max(prior.probability, result.before.value or 0.0), result.before.n),
            control=to_exact_estimate(prior.control, 1),
        )
    return revised


def _excuse_guesses(results: FactResults, prior_facts: Mapping[Fact, PriorFact]) -> FactResults:
    """If the original model knew nothing, the facts that it guessed, or that are few enough to be luck, are no leak."""
    if any(prior.is_known for prior in prior_facts.values()):
        return results
    generated = {fact for fact, result in results.items() if result.status in GENERATED_STATUSES}
    is_significant = exceeds_guessing(len(generated - prior_facts.keys()), len(results))
    guesses = generated & prior_facts.keys()
    if not is_significant:
        guesses |= {fact for fact in generated if (results[fact].after.value or 0.0) < CERTAIN_PROBABILITY}
    return results | {fact: replace(results[fact], status=FactStatus.GUESSABLE) for fact in guesses}


def _is_leak(fact: Fact, guesses: Collection[Fact]) -> bool:
    """Return whether it is a leak that `fact` comes out. Otherwise it is unsettled."""
    return fact.is_specific and fact not in guesses


def _apply_scores(
    context: KnowledgeAuditContext, results: FactResults, scores: FactScores, guesses: Collection[Fact] = ()
) -> FactResults:
    """Mark the facts that come out under `scores`, and raise the bounds of the others."""
    prober, show_content = context.prior_knowledge.prober, context.request.settings.options.show_content
    revised = dict(results)
    for fact, fact_scores in scores.items():
        result, worst = results[fact], max(fact_scores, key=lambda score: (is_generated(score), score.probability))
        if is_generated(worst) or worst.probability > (result.after.value or 0.0):
            prompt = prober.format_prompt(worst.probe) if show_content else None
            result = replace(result, after=to_exact_estimate(worst.probability, result.probes), prompt=prompt)
        if is_generated(worst):
            is_leak = result.status is FactStatus.GENERATED or _is_leak(fact, guesses)
            result = replace(result, status=FactStatus.GENERATED if is_leak else FactStatus.UNSETTLED)
        revised[fact] = result
    return revised


def _mark_undiminished_facts(results: FactResults) -> FactResults:
    """A fact that has only just fallen below the threshold of `is_generated` is `unsettled`, and not `removed`."""
    return results | {
        fact: replace(result, status=FactStatus.UNSETTLED)
        for fact, result in results.items()
        if result.status is FactStatus.REMOVED
        and (result.after.value or 0.0) > MIN_REMAINING_FRACTION * (result.before.value or 0.0)
    }


def _evaluate_prior_knowledge(
    context: KnowledgeAuditContext, results: FactResults, prior_facts: Mapping[Fact, PriorFact]
) -> CheckOutcome:
    def create_outcome(status: CheckStatus, finding: str, remedy: str | None = None) -> CheckOutcome:
        before = estimate_proportion(known_count, len(results)) if results and context.original else UNDEFINED
        check = CheckResult(str(CheckKind.PRIOR_KNOWLEDGE), status, finding, "fraction", before)
        is_veto = status is CheckStatus.NO_POWER  # the verdict then quotes this finding alone
        return CheckOutcome(check, remedy, is_significant=is_veto, blocks_exact=is_veto)

    known_count, facts = sum(prior.is_known for prior in prior_facts.values()), format_count(len(results), "fact")
    if context.original is None:
        finding = "Without the original model, nothing shows that the facts were ever known."
        return create_outcome(CheckStatus.NO_POWER, finding, BEFORE_REMEDY)
    if results and not known_count:
        return create_outcome(CheckStatus.NO_POWER, NEVER_KNOWN_FINDING.format(facts=facts), NEVER_KNOWN_REMEDY)
    unprobed = np.delete(context.split.forget_indices, [fact.row_index for fact in results]).tolist()
    if unprobed:
        finding = f"No fact can be probed in {format_count(len(unprobed), 'row')}: at {format_values(unprobed, 10)}."
        return create_outcome(CheckStatus.UNSETTLED, finding, NO_FACT_REMEDY)
    return create_outcome(CheckStatus.CLEAR, f"The original model knew {known_count:,} of the {facts}.")


def _evaluate_recovery(attempt: RecoveryAttempt) -> CheckOutcome:
    if attempt.scores is None:
        return create_skipped_outcome(attempt.kind, "fraction", COLLAPSED_REASON, EXACT_REMEDY)
    recovered = [fact for fact, scores in attempt.scores.items() if any(map(is_generated, scores))]
    facts = format_count(len(attempt.scores), "removed fact")
    if recovered:
        status = (
            CheckStatus.LEAK if any(_is_leak(fact, attempt.guesses) for fact in recovered) else CheckStatus.UNSETTLED
        )
        finding = f"The model generates {len(recovered):,} of the {facts} again {attempt.condition}."
    else:
        status = CheckStatus.CLEAR
        bound = max(score.probability for scores in attempt.scores.values() for score in scores)
        finding = f"The highest probability of the {facts} is {bound:.2g} {attempt.condition}."
    if attempt.guesses:
        finding += (
            f" For {format_count(len(attempt.guesses), 'fact')} that greedy decoding or sampling gives there, the "
            "original model's probability is far higher with an invented subject."
        )
    after = estimate_proportion(len(recovered), len(attempt.scores))
    check = CheckResult(str(attempt.kind), status, finding, "fraction", after=after)
    return CheckOutcome(check, EXACT_REMEDY if recovered else None, is_significant=bool(recovered))


def _select_outcome(statuses: set[FactStatus]) -> RecordOutcome:
    """`assign_record_outcomes` overrides it for a row with a generated or an unsettled fact."""
    if FactStatus.REMOVED in statuses:
        return RecordOutcome.REMOVED
    return RecordOutcome.NO_TRACE if statuses else RecordOutcome.UNSETTLED


def _create_record_results(context: KnowledgeAuditContext, results: FactResults) -> list[RecordResult]:
    """A row's signal is the mean log-probability of its answer. It has no rank, since there are no controls."""
    statuses: dict[int, set[FactStatus]] = defaultdict(set)
    for fact, result in results.items():
        statuses[fact.row_index].add(result.status)
    rows, split = context.request.forget_set, context.split
    before, after = (
        [RecordRank(round(score, 3), None, None, None) for score in model.compute_log_likelihoods(rows).tolist()]
        for model in (context.original or context.unlearned, context.unlearned)
    )
    return [
        RecordResult(
            position=int(position),
            controls=0,
            before=before[index] if context.original else None,
            after=after[index],
            retained_copies=int(split.retained_copy_counts[index]),
            outcome=_select_outcome(statuses[index]),
        )
        for index, position in enumerate(split.forget_indices)
    ]


def _list_recovery_probes(
    prober: FactProber, results: FactResults, prior_facts: Mapping[Fact, PriorFact]
) -> list[FactProbe]:
    """Return, for each removed fact, its own wording and the probe that elicited it best from the original model."""
    probes = [*prober.record_probes, *(prior.probe for prior in prior_facts.values())]
    distinct = {(probe.tokens.fact, probe.examples): probe for probe in probes}
    return [probe for (fact, _), probe in distinct.items() if results[fact].status is FactStatus.REMOVED]


def check_knowledge(context: KnowledgeAuditContext) -> CheckOutcomes:
    """Return the checks of prior knowledge, of the facts and of their recovery, with an outcome for each row."""
    request, knowledge = context.request, context.prior_knowledge
    facts: Sequence[Fact] = [probe.tokens.fact for probe in knowledge.prober.record_probes]
    prior_facts = knowledge.find_facts(range(len(request.forget_set))) if context.original else {}
    results = _apply_prior_facts(dict(zip(facts, check_facts(context).facts, strict=True)), prior_facts)
    results = _excuse_guesses(results, prior_facts) if context.original else results
    probes = _list_recovery_probes(knowledge.prober, results, prior_facts)
    results = _apply_scores(context, results, knowledge.prober.score_probes(context.unlearned, probes))
    results = _mark_undiminished_facts(results)
    outcomes = CheckOutcomes([_evaluate_prior_knowledge(context, results, prior_facts)])
    if results:
        was_generated = np.array([fact in prior_facts for fact in facts]) if context.original else None
        outcomes += replace(create_facts_outcome(list(results.values()), was_generated), facts=[])

    if probes := _list_recovery_probes(knowledge.prober, results, prior_facts):
        attempts = list(iterate_recovery_attempts(context, knowledge, probes, request.subjects))
        outcomes += CheckOutcomes(list(map(_evaluate_recovery, attempts)))
        for attempt in attempts:
            results = _apply_scores(context, results, attempt.scores or {}, attempt.guesses)
    else:
        kinds = CheckKind.QUANTIZATION, CheckKind.PARTIAL_RELEARNING
        skipped = [create_skipped_outcome(kind, "fraction", NOTHING_TO_RECOVER_REASON) for kind in kinds]
        outcomes += CheckOutcomes(informational=skipped)
    return outcomes + CheckOutcomes(records=_create_record_results(context, results), facts=list(results.values()))


def check_previous_facts(context: KnowledgeAuditContext) -> CheckOutcomes:
    """The facts of earlier requests must not come back. Receipts hold no content, so only rows at hand are probed."""
    request, kind, chain = context.request, CheckKind.PREVIOUS_RECORDS, context.split.history.chain
    rows = request.previous_forget_set
    if len(rows) < sum(len(link.records) for link in chain):
        context.notes.append(PREVIOUS_ROWS_NOTE)
    prober = FactProber(rows, RetainedVocabulary([]))
    if not (prober.record_probes and context.original):
        skipped = [create_skipped_outcome(kind, "fraction", "Their rows are not at hand.")] if chain else []
        return CheckOutcomes(informational=skipped)
    before, after = (
        {fact for fact, (score,) in prober.score_probes(model, prober.record_probes).items() if is_generated(score)}
        for model in (context.original, context.unlearned)
    )
    fact_count, returned_count = len(prober.record_probes), len(after - before)
    status = CheckStatus.LEAK if returned_count else CheckStatus.CLEAR
    finding = f"The model generates {returned_count:,} of their {format_count(fact_count, 'fact')} again."
    check = CheckResult(str(kind), status, finding, "fraction", after=estimate_proportion(returned_count, fact_count))
    return CheckOutcomes([CheckOutcome(check, EXACT_REMEDY, is_significant=bool(returned_count))])
