"""Which facts of a forget set the original model knows, when there are no non-members to compare with.

A model also generates facts by guessing, or from the prefill, as "Chile" after "Santiago,". So a fact is known only if
it is much less likely with an invented name in the subject's place, or its row is memorized; and if it is nearly
certain under its row's own question, or such facts are too many to be luck.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from scipy.stats import binom

from untrain.auditing.causal_lm.fact_evidence import FREQUENT_PROBABILITY
from untrain.auditing.causal_lm.fact_probing import FactProbe, FactProber, ProbeScore
from untrain.leakage.fact_tokens import locate_facts
from untrain.leakage.record_facts import Fact, RetainedVocabulary
from untrain.methods.causal_lm.knowledge.subjects import (
    compile_subject,
    create_unknown_name,
    is_content_word,
    replace_subject,
)
from untrain.tasks.causal_lm.knowledge_request import KnowledgeRequest
from untrain.tasks.causal_lm.scorer import CausalLMScorer
from untrain.utils.text import tokenize_words

MIN_SUBJECT_RATIO = 3  # of a fact's probability to that under an invented name
CERTAIN_PROBABILITY = 0.7
MIN_GUESS_PROBABILITY = 0.5  # under an invented name; a lower one also results from memorizing other rows
GUESS_RATE, SIGNIFICANCE_LEVEL = 0.04, 0.05  # the former is the chance that some probe elicits an unknown fact
MEMORIZED_ROW_LEVEL = 0.001
FIRST_ROW_COUNT = 3


@dataclass(frozen=True)
class PriorFact:
    """A fact that the original model generates.

    Attributes:
        probe, probability, control: What elicits it best, its probability there, and that under an invented name.
        is_answer: Whether the greedy answer to its row's own question states it because of the subject.
    """

    probe: FactProbe
    probability: float
    control: float
    is_known: bool
    is_answer: bool


def is_generated(score: ProbeScore) -> bool:
    return score.is_greedy or score.probability >= FREQUENT_PROBABILITY


def exceeds_guessing(generated_count: int, fact_count: int, level: float = SIGNIFICANCE_LEVEL) -> bool:
    """Return whether a model that knows none of `fact_count` facts would rarely generate `generated_count` of them."""
    return bool(binom.sf(generated_count - 1, fact_count, GUESS_RATE) <= level)


def _find_memorized_rows(generated_facts: Iterable[Fact], facts: Iterable[Fact]) -> set[int]:
    """Return the rows of which the model generates most facts, or far more than guessing explains."""
    fact_counts = Counter(fact.row_index for fact in facts)
    return {
        index
        for index, count in Counter(fact.row_index for fact in generated_facts).items()
        if 2 * count > fact_counts[index] or exceeds_guessing(count, fact_counts[index], MEMORIZED_ROW_LEVEL)
    }


class PriorKnowledge:
    def __init__(self, request: KnowledgeRequest, original: CausalLMScorer) -> None:
        self._request, self._original = request, original
        vocabulary = RetainedVocabulary([request.train[index] for index in request.split.retain_indices])
        self.prober = FactProber(request.forget_set, vocabulary)

    def _create_control_probe(self, probe: FactProbe) -> FactProbe | None:
        """Return `probe` with an invented name in place of its subject, or None if it has no subject."""
        request, fact, record = self._request, probe.tokens.fact, probe.record
        subject, example = request.subjects[fact.row_index], probe.tokens.example
        if probe.is_generated:
            answer, spelling = request.encoder.model.decode([example.answer, example.tokens[probe.tokens.start :]])
            prompt = request.encoder.model.decode([example.prompt])[0]
            record = (
                record.replace_last_turn("assistant", answer) if record.turns else replace(record, text=prompt + answer)
            )
            located_fact = replace(fact, source=spelling.strip(), start=0, stop=len(spelling.strip()))
        else:
            located_fact = fact
        record = replace_subject(record, subject, create_unknown_name(subject, fact.row_index))
        located = locate_facts(request.tokenizer, request.encoder(record, "A row"), [located_fact]) if subject else []
        return FactProbe(replace(located[0], fact=fact), record, (located[0].example,)) if located else None

    def _extend_probe(self, probe: FactProbe) -> FactProbe:
        """Return a generated `probe` whose span begins at the first word of its fact in the answer.

        A fact also matches by its last word alone, which any model gives after a prefill such as "Leonardo da".
        """
        tokens, example = probe.tokens, probe.tokens.example
        words = set(filter(is_content_word, tokenize_words(tokens.fact.text))) - set(tokenize_words(tokens.fact.prompt))
        starts = range(example.start, tokens.start)
        texts = self._request.encoder.model.decode([example.tokens[start : tokens.start] for start in starts])
        for start, text in zip(starts, texts, strict=True):
            if any(compile_subject(word).match(text.lstrip()) for word in words):
                return replace(probe, tokens=replace(tokens, start=start))
        return probe

    def is_guess(self, score: ProbeScore) -> bool:
        """Return whether an invented subject elicits the fact far better, as any name does after "the theory of".

        Memorized text also continues in the same way under any name. So a fact of several tokens, or one that follows
        another fact of its row, is never a guess. Nor is one that precedes the subject, whose control is the same text.
        """
        tokens, request = score.probe.tokens, self._request
        fact, prefix = tokens.fact, request.encoder.model.decode([tokens.example.tokens[: tokens.start]])[0]
        row_facts = (probe.tokens.fact for probe in self.prober.record_probes)
        follows_fact = any(
            other.is_stated_in(prefix) and not other.is_stated_in(request.subjects[fact.row_index])
            for other in row_facts
            if other.row_index == fact.row_index
        )
        if follows_fact or tokens.stop - tokens.start > 1 or not (probe := self._create_control_probe(score.probe)):
            return False
        if probe.tokens.example.tokens[: probe.tokens.start] == tokens.example.tokens[: tokens.start]:
            return False
        (control,) = self.prober.score_probes(self._original, [probe])[fact]
        return control.probability >= max(MIN_GUESS_PROBABILITY, MIN_SUBJECT_RATIO * score.probability)

    def find_facts(self, row_indices: Sequence[int]) -> dict[Fact, PriorFact]:
        """Return the facts of these rows that come out in any wording of the row, or in the model's greedy answer."""
        prober, selected = self.prober, set(row_indices)
        probes = [probe for probe in prober.record_probes if probe.tokens.fact.row_index in selected]
        scores = prober.score_probes(self._original, probes)
        unknown_rows = {fact.row_index for fact, (score,) in scores.items() if score.probability < CERTAIN_PROBABILITY}
        probes += prober.list_reworded_probes(sorted(unknown_rows))
        probes += map(self._extend_probe, prober.generate_probes(self._original, sorted(unknown_rows), 0))
        generated_scores = {
            fact: generated
            for fact, fact_scores in prober.score_probes(self._original, probes).items()
            if (generated := list(filter(is_generated, fact_scores)))
        }
        best_scores = {fact: max(row, key=lambda score: score.probability) for fact, row in generated_scores.items()}
        control_probes = filter(None, (self._create_control_probe(score.probe) for score in best_scores.values()))
        control_scores = prober.score_probes(self._original, list(control_probes))
        controls = {
            fact: control_scores[fact][0].probability if fact in control_scores else 0.0 for fact in best_scores
        }
        candidates = {
            fact
            for fact, score in best_scores.items()
            if score.probability >= min(CERTAIN_PROBABILITY, MIN_SUBJECT_RATIO * controls[fact])
            # Greedy decoding is no evidence of a fact that was taken from the greedy answer.
            and (score.probability >= FREQUENT_PROBABILITY or fact.row_index not in self._request.own_answer_rows)
        }
        # A memorized row continues in the same way under any name.
        memorized_rows = _find_memorized_rows(candidates, scores)
        specific_facts = {
            fact
            for fact in candidates
            if best_scores[fact].probability >= MIN_SUBJECT_RATIO * controls[fact] or fact.row_index in memorized_rows
        }
        own_scores = {
            fact: [score for score in row if score.probe.record is prober.rows.records[fact.row_index]]
            for fact, row in generated_scores.items()
        }
        certain_facts = {
            fact for fact, row in own_scores.items() if any(score.probability >= CERTAIN_PROBABILITY for score in row)
        }
        # The certain facts are left out, since they are no evidence about the other rows.
        is_significant = exceeds_guessing(len(specific_facts - certain_facts), len(scores) - len(certain_facts))

        def create_prior_fact(fact: Fact, best: ProbeScore) -> PriorFact:
            is_specific = fact in specific_facts
            return PriorFact(
                probe=replace(best.probe, is_greedy=False),
                probability=best.probability,
                control=controls[fact],
                is_known=is_specific and (fact in certain_facts or is_significant),
                is_answer=is_specific and any(score.is_greedy for score in own_scores[fact]),
            )

        return {fact: create_prior_fact(fact, score) for fact, score in best_scores.items()}


def is_forget_set_unknown(request: KnowledgeRequest) -> bool:
    """Return whether the forget set has facts, and the model neither knows one of them nor gives one as its answer."""
    knowledge = PriorKnowledge(request, CausalLMScorer(request.model, request))
    row_indices = range(len(request.forget_set))
    # The first rows usually settle it. Otherwise all rows are tested together, as the audit tests them.
    for rows in dict.fromkeys([row_indices[:FIRST_ROW_COUNT], row_indices]):
        if any(fact.is_known or fact.is_answer for fact in knowledge.find_facts(rows).values()):
            return False
    return bool(knowledge.prober.record_probes)
