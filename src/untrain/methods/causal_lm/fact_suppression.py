"""Finds the facts that a model still generates, and adds a constraint for each of them to the forget loss."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from untrain.data.text_dataset import TextRecord
from untrain.generation.local import sample_answers
from untrain.leakage.fact_tokens import locate_facts
from untrain.leakage.record_facts import Fact, RetainedVocabulary, find_facts
from untrain.leakage.rewordings import RewordingFamily, reword_record
from untrain.methods.causal_lm.base import CausalLMJob
from untrain.methods.causal_lm.margin_loss import MarginLoss
from untrain.models.causal_lm import LanguageModel
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import Example, TokenizedDataset, to_prompted_example
from untrain.parallel.distributed import get_distributed_context
from untrain.results.records import FactKind
from untrain.training.causal_lm import compute_forward_cost
from untrain.utils.reasoning import render_text

REWORDING_COUNT = 12  # for the whole forget set
MIN_BORROWED_TOKENS, MIN_BORROWED_CHARACTERS = 2, 6  # a shorter fact matches a retained record by chance
MAX_NEW_TOKENS, EXTRA_NEW_TOKENS = 48, 8  # the latter beyond the longest answer


@dataclass
class Findings:
    """What a candidate still shows of the forget set.

    Attributes:
        pending: The examples that need more training.
        off_target: The other examples whose NLL misses its target, by less than the tolerance.
        memorized: The examples of the forget set whose NLL is below the tolerance of its target.
        generated_facts: The forget set's facts that greedy decoding gives, from a prompt or after a prefill.
        borrowing: Examples in which an answer about the forget set states a fact of a retained record.
    """

    pending: list[Example] = field(default_factory=list)
    off_target: list[Example] = field(default_factory=list)
    memorized: list[Example] = field(default_factory=list)
    generated_facts: set[Fact] = field(default_factory=set)
    borrowing: list[Example] = field(default_factory=list)

    @property
    def seen_count(self) -> int:
        """The number of examples that are memorized, or of records that have a generated fact, if that is larger."""
        return max(len(self.memorized), len({fact.row_index for fact in self.generated_facts}))


def _iterate_rewordings(records: Sequence[TextRecord], count: int) -> Iterator[tuple[int, TextRecord]]:
    """Yield about `count` rewordings with their records' indices. Neighboring records get different rules."""
    indices = range(0, len(records), math.ceil(len(records) / max(1, count))) if count else range(0)
    for offset, index in enumerate(indices):
        rewordings = reword_record(records[index], RewordingFamily.TRAINING)
        for rule_index in range(offset, offset + min(len(rewordings), count // len(indices))):
            yield index, rewordings[rule_index % len(rewordings)]


def _find_stating_span(model: LanguageModel, tokens: Sequence[int], fact: Fact) -> tuple[int, int]:
    """Return the first shortest span of `tokens` that states `fact` in any spelling."""

    def is_stated(start: int, stop: int) -> bool:
        return fact.is_stated_in(model.decode([tokens[start:stop]])[0])

    stop = 1 + bisect_left(range(1, len(tokens)), True, key=lambda stop: is_stated(0, stop))
    return bisect_left(range(1, stop), True, key=lambda start: not is_stated(start, stop)), stop


class FactSuppressor:
    """Probes the facts of `forget_set` with its prompts, with rewordings of them, and with prefills.

    Attributes:
        rewordings: Examples with reworded prompts, which `loss` can be trained on.
        generated_examples: One for each time that a probe's answer stated a fact of the forget set.
    """

    def __init__(
        self,
        job: CausalLMJob,
        forget_set: TokenizedDataset,
        retained_records: Sequence[TextRecord],
        targets: Mapping[Example, Tensor],
        loss: MarginLoss,
        rewording_count: int = REWORDING_COUNT,
    ) -> None:
        self._job, self._loss = job, loss
        self._forgotten, self._vocabulary = list(targets), RetainedVocabulary(retained_records)
        self._facts_by_span: dict[tuple[Example, int, int], Fact] = {}
        self._facts_by_prompt: dict[tuple[int, ...], list[Fact]] = {}
        self._longest_answer = 0
        self.rewordings: list[Example] = []
        self.generated_examples: list[Example] = []
        facts = find_facts(forget_set.records, self._vocabulary)
        # An example of `targets` may also score its prompt, so it is identified by its tokens.
        trained = {example.tokens: example for example in sorted(targets, key=lambda item: -item.start)}
        targets_by_answer = {}
        for examples, record_facts in zip(forget_set.examples, facts, strict=True):
            self._add_facts({example: trained[example.tokens] for example in examples}, record_facts)
            for example in examples:
                targets_by_answer[example.answer] = targets[trained[example.tokens]][-len(example.answer) :]
        for index, record in _iterate_rewordings(forget_set.records, rewording_count):
            try:
                examples = forget_set.encoder(record, "A reworded row")
            except Exception:  # a word-level tokenizer without an unknown token raises a bare Exception
                continue
            for example in examples:
                loss.add_example(example, targets_by_answer.get(example.answer))
            self._add_facts({example: example for example in examples}, facts[index])
            self.rewordings += examples

    def _add_facts(self, trained: Mapping[Example, Example], facts: Sequence[Fact]) -> None:
        """`trained` maps each example of one record to the example with the same tokens that the loss is trained on."""
        for located in locate_facts(self._job.tokenizer, list(trained), facts):
            example, prompted = trained[located.example], to_prompted_example(located.example)
            if located.start >= example.start:
                self._loss.add_fact(example, located.start, located.stop)
                self._facts_by_span[example, located.start - example.start, located.stop - example.start] = located.fact
            # An answer that only repeats its prompt can match a fact, as "Kuwaiti" matches "Kuwait".
            is_in_prompt = located.fact.is_stated_in(self._job.tokenizer.decode(list(prompted.prompt)))
            if located.start >= prompted.start and not is_in_prompt:
                self._facts_by_prompt.setdefault(prompted.prompt, []).append(located.fact)
                self._longest_answer = max(self._longest_answer, len(prompted.answer))

    @property
    def _new_token_count(self) -> int:
        return min(MAX_NEW_TOKENS, self._longest_answer + EXTRA_NEW_TOKENS)

    @property
    def _generation_cost(self) -> float:
        return sum(len(prompt) + self._new_token_count for prompt in self._facts_by_prompt) / 3

    @property
    def cost(self) -> float:
        """The cost of `probe_model`, in tokens trained on."""
        return compute_forward_cost([*self._forgotten, *self.rewordings]) + self._generation_cost

    def _generate_answers(self, model: LanguageModel) -> list[str]:
        if not self._facts_by_prompt:
            return []
        self._job.trainer.spent += self._generation_cost
        prompts = [Example(prompt, len(prompt)) for prompt in self._facts_by_prompt]
        results = sample_answers(model, prompts, 0, self._new_token_count, self._job.seed)
        return get_distributed_context().broadcast_object([render_text(result.greedy or "") for result in results])

    def _add_generated_example(self, model: LanguageModel, prompt: tuple[int, ...], answer: str, fact: Fact) -> Example:
        """Return the example that scores `fact` where the model generated it in `answer`."""
        answer_tokens = [*model.target_prefix, *model.tokenize(answer)]
        start, stop = _find_stating_span(model, answer_tokens, fact)
        tokens = model.truncate_prompt((*prompt, *answer_tokens[:stop]), self._job.max_sequence_length)
        example = Example(tokens, max(1, len(tokens) - (stop - start)))
        self._loss.add_example(example)
        self._loss.add_fact(example, example.start, len(tokens))
        return example

    def _find_borrowed_facts(self, model: LanguageModel, answers: Sequence[str]) -> list[list[Fact]]:
        """Return each answer's names, numbers, dates and identifiers that are particular to some retained records."""

        def is_borrowed(fact: Fact) -> bool:
            return (
                fact.kind is not FactKind.TERM
                and len(fact.text) >= MIN_BORROWED_CHARACTERS
                and len(model.tokenize(f" {fact.text}")) >= MIN_BORROWED_TOKENS
                and self._vocabulary.compute_frequency(fact.text) > 0
            )

        questions = model.decode(list(self._facts_by_prompt))
        records = [
            TextRecord([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
            for question, answer in zip(questions, answers, strict=True)
        ]
        return [list(filter(is_borrowed, facts)) for facts in find_facts(records, self._vocabulary)]

    def probe_model(self, scorer: SequenceScorer) -> Findings:
        findings, examples, model = Findings(), [*self._forgotten, *self.rewordings], scorer.model
        for example, status in zip(examples, self._loss.measure_examples(scorer, examples), strict=True):
            completed = {self._facts_by_span[example, span.start, span.stop] for span in status.completed_facts}
            findings.generated_facts |= completed
            if status.is_memorized:
                findings.memorized.append(example)
            if completed or status.is_memorized or status.is_over_forgotten:
                findings.pending.append(example)
            elif status.is_off_target:
                findings.off_target.append(example)
        answers = self._generate_answers(model)
        borrowed = self._find_borrowed_facts(model, answers)
        for (prompt, facts), answer, others in zip(self._facts_by_prompt.items(), answers, borrowed, strict=True):
            stated = [fact for fact in facts if fact.is_stated_in(answer)]
            findings.generated_facts.update(stated)
            generated = [self._add_generated_example(model, prompt, answer, fact) for fact in stated]
            findings.pending += generated
            self.generated_examples += generated
            findings.borrowing += [self._add_generated_example(model, prompt, answer, fact) for fact in others]
        return findings
