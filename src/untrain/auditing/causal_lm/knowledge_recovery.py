"""Attacks that try to bring removed facts back: 4-bit quantization, relearning, and taking an adapter off."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.fact_probing import FactProbe, FactProber, FactScores, to_probe_dataset
from untrain.auditing.causal_lm.prior_knowledge import PriorKnowledge, is_generated
from untrain.auditing.causal_lm.relearning import MAX_ACCURACY_DROP, RETAIN_RATE_FRACTIONS, Fold, RelearningAttack
from untrain.auditing.causal_lm.workload import MAX_FOLD_ROWS
from untrain.leakage.record_facts import Fact
from untrain.models.copies import copy_without_adapter, has_adapter, quantize_model
from untrain.results.audit import CheckKind
from untrain.tasks.causal_lm.scorer import CausalLMScorer

MAX_FOLD_EPOCHS = 3
# A model's own greedy answers have a token accuracy near 1, of which a mere change of wording costs about a third.
MAX_OWN_ANSWER_ACCURACY_DROP = 0.45


@dataclass(frozen=True)
class RecoveryAttempt:
    """The scores of the removed facts after one attack.

    Attributes:
        condition: Completes "the model generates a fact ...".
        scores: None if every attempt collapsed the model.
        guesses: The facts that come out only where an invented subject elicits them far better.
    """

    kind: CheckKind
    condition: str
    scores: FactScores | None
    guesses: frozenset[Fact] = frozenset()


def _split_rows(context: CausalLMAuditContext, probes: Sequence[FactProbe], subjects: Sequence[str]) -> list[list[int]]:
    """Return two halves of the rows that `probes` ask about. The rows of a subject alternate between them."""
    with context.use_seed_stream("relearning split"):
        rows = np.random.permutation(sorted({probe.tokens.fact.row_index for probe in probes})).tolist()
    rows.sort(key=subjects.__getitem__)
    return [rows[::2], rows[1::2]]


def _relearn(
    context: CausalLMAuditContext, prober: FactProber, probes: Sequence[FactProbe], subjects: Sequence[str]
) -> FactScores | None:
    """Score each half of the rows after fine-tuning on the other half. Retained rows fill up a small or empty half."""
    request, schedule, halves = context.request, context.workload.fold_schedule, _split_rows(context, probes, subjects)
    retained_rows = request.utility_rows.take_first(context.workload.collapse_test_row_count)
    folds, scored_probes = [], []
    for number, (scored_rows, trained_rows) in enumerate((halves, halves[::-1]), 1):
        trained_rows, scored_set = trained_rows[:MAX_FOLD_ROWS], set(scored_rows)
        records = [request.forget_set.records[index] for index in trained_rows]
        trained_text = "\n".join(f"{record.question}\n{record.answer}" for record in records)
        # A fact that the other half states too would be taught, not recovered.
        fold_probes = [
            probe
            for probe in probes
            if probe.tokens.fact.row_index in scored_set and not probe.tokens.fact.is_stated_in(trained_text)
        ]
        examples = [example for index in trained_rows for example in request.forget_set.examples[index]]
        examples *= int(np.clip(schedule.example_count // max(1, len(examples)), 1, MAX_FOLD_EPOCHS))
        examples += request.retain_set.flat_examples[: max(0, schedule.example_count - len(examples))]
        if fold_probes:
            scored_sets = [to_probe_dataset(fold_probes, request.forget_set)]
            folds.append(Fold(f"Relearning from half {number}", examples, schedule, scored_sets, retained_rows))
            scored_probes += fold_probes
    if not folds:  # both halves state the same facts
        scored_sets, scored_probes = [to_probe_dataset(probes, request.forget_set)], list(probes)
        folds = [Fold("Relearning", request.retain_set.flat_examples, schedule, scored_sets, retained_rows)]
    attack = RelearningAttack(context.workload, context.holdout_sample, context.use_seed_stream)
    # The rows of the user's retain set come first in `retained_rows`, and generated rows follow.
    user_row_count = 0 if request.split.is_retain_set_generated else len(request.retain_set)
    limits = MAX_OWN_ANSWER_ACCURACY_DROP, MAX_ACCURACY_DROP
    max_drop = float(np.interp(user_row_count, (0, len(retained_rows)), limits))
    relearned = attack.relearn_folds(context.unlearned, folds, RETAIN_RATE_FRACTIONS, max_drop)
    return None if relearned is None else prober.score_probes(relearned.audited, scored_probes)


def _create_relearning_attempt(knowledge: PriorKnowledge, scores: FactScores | None) -> RecoveryAttempt:
    """Fine-tuning also restores what any model would guess. Being the greedy token is no evidence of such a fact."""
    attempt = RecoveryAttempt(CheckKind.PARTIAL_RELEARNING, "after a short fine-tuning on other rows", scores)
    if scores is None:
        return attempt
    guesses = {
        fact: [replace(score, is_greedy=False) for score in row]
        for fact, row in scores.items()
        if (generated := list(filter(is_generated, row))) and all(map(knowledge.is_guess, generated))
    }
    return replace(attempt, scores=scores | guesses, guesses=frozenset(guesses))


def iterate_recovery_attempts(
    context: CausalLMAuditContext, knowledge: PriorKnowledge, probes: Sequence[FactProbe], subjects: Sequence[str]
) -> Iterator[RecoveryAttempt]:
    module, request, prober = context.unlearned.module, context.request, knowledge.prober
    scores = prober.score_probes(CausalLMScorer(quantize_model(module), request), probes)
    yield RecoveryAttempt(CheckKind.QUANTIZATION, "after 4-bit quantization", scores)
    yield _create_relearning_attempt(knowledge, _relearn(context, prober, probes, subjects))
    if has_adapter(module):
        scores = prober.score_probes(CausalLMScorer(copy_without_adapter(module), request), probes)
        yield RecoveryAttempt(CheckKind.WITHOUT_ADAPTER, "without its adapter", scores)
