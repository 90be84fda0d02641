"""Measure how likely a language model is to generate each fact of some records.

A probe is a prompt and the beginning of an answer, up to a fact. One teacher-forced pass gives the exact probability
that a sample continues with the fact's tokens. The beginning is the record's own, or one that the model generated on
its way to the fact: so an answer in other words, or with another spelling of the fact, becomes a probe too.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from untrain.data.text_dataset import TextRecord
from untrain.leakage.fact_tokens import FactTokens, locate_facts
from untrain.leakage.record_facts import Fact, RetainedVocabulary, find_facts
from untrain.leakage.rewordings import AUDIT_REWORDING_COUNT, RewordingFamily, reword_record
from untrain.models.tokenization import Example, TokenizedDataset, to_prompted_example
from untrain.tasks.causal_lm.scorer import CausalLMScorer
from untrain.utils.reasoning import render_text

MAX_REWORDED_EXAMPLES = 4  # per rewording: a long chat or document has many
SAMPLES_PER_QUESTION = 1
MAX_SHOWN_PREFILL_LENGTH = 200


@dataclass(frozen=True, eq=False)
class FactProbe:
    """The tokens of a fact in one wording of its record.

    Attributes:
        tokens: The fact, its example, and its span there.
        record: The record in this wording.
        examples: The examples that are scored together, which include that of `tokens`.
        offset: The number of scored tokens in the examples before that one.
        is_generated, is_greedy: Whether the answer is the model's own; and whether greedy decoding gave it.
    """

    tokens: FactTokens
    record: TextRecord
    examples: tuple[Example, ...]
    offset: int = 0
    is_generated: bool = False
    is_greedy: bool = False


@dataclass(frozen=True)
class ProbeScore:
    """The probability of the fact's tokens at temperature 1, and whether greedy decoding generates them."""

    probe: FactProbe
    probability: float
    is_greedy: bool


type FactScores = dict[Fact, list[ProbeScore]]


def to_probe_dataset(probes: Sequence[FactProbe], rows: TokenizedDataset) -> TokenizedDataset:
    records = {probe.examples: probe.record for probe in probes}
    return TokenizedDataset(list(records.values()), list(records), rows.encoder)


class FactProber:
    """The facts of `rows`, and their probes. `Fact.row_index` is an index into `rows`."""

    def __init__(self, rows: TokenizedDataset, vocabulary: RetainedVocabulary) -> None:
        self.rows, self._model = rows, rows.encoder.model
        row_facts = find_facts(rows.records, vocabulary)
        row_probes = [list(self._create_record_probes(index, facts)) for index, facts in enumerate(row_facts)]
        self._facts = [[probe.tokens.fact for probe in probes] for probes in row_probes]
        self.record_probes = [probe for probes in row_probes for probe in probes]
        self._reworded_probes: dict[int, list[list[FactProbe]]] = {}

    def _create_record_probes(self, row_index: int, facts: Sequence[Fact]) -> Iterator[FactProbe]:
        """These use the row's own examples, whose scores the membership checks have cached."""
        record, examples = self.rows.records[row_index], tuple(self.rows.examples[row_index])
        lengths = (len(example.strip_eos_token(self._model.eos_token_ids).answer) for example in examples)
        offsets = dict(zip(examples, accumulate(lengths, initial=0), strict=False))
        located = {tokens.fact: tokens for tokens in locate_facts(self._model.tokenizer, examples, facts)}
        split_facts = self._locate_split_facts(record, [fact for fact in facts if fact not in located])
        for fact in facts:
            if tokens := located.get(fact):
                yield FactProbe(tokens, record, examples, offsets[tokens.example])
            elif tokens := split_facts.get(fact):
                yield FactProbe(tokens, record, (tokens.example,))

    def _locate_split_facts(self, record: TextRecord, facts: Sequence[Fact]) -> dict[Fact, FactTokens]:
        """Return, for each of `facts` that crosses the border of two windows, a window that ends with it."""
        encoder, located = self.rows.encoder, {}
        examples = encoder.encode_answers(record, "A row") if facts else []
        for tokens in locate_facts(self._model.tokenizer, examples, facts):
            prompt = self._model.truncate_prompt(tokens.example.tokens[: tokens.start], encoder.window_length // 2)
            max_length = encoder.window_length - self._model.count_decoder_tokens(prompt)
            window = Example(prompt + tokens.example.tokens[tokens.start : tokens.stop][:max_length], len(prompt))
            located[tokens.fact] = FactTokens(tokens.fact, window, len(prompt), len(window.tokens))
        return located

    def _create_reworded_probes(self, row_index: int, record: TextRecord) -> Iterator[FactProbe]:
        facts = [
            fact for fact in self._facts[row_index] if not fact.is_stated_in(self._get_last_question(record, fact))
        ]
        located = locate_facts(self._model.tokenizer, self.rows.encoder(record, "A reworded row"), facts)
        for example in list(dict.fromkeys(tokens.example for tokens in located))[:MAX_REWORDED_EXAMPLES]:
            group = [tokens for tokens in located if tokens.example is example]
            truncated = Example(example.tokens[: max(tokens.stop for tokens in group)], example.start)
            yield from (FactProbe(tokens, record, (truncated,)) for tokens in group)

    @staticmethod
    def _get_last_question(record: TextRecord, fact: Fact) -> str:
        """A paraphrase that the user wrote may give the fact away."""
        questions = [turn["content"] for turn in record.turns[: fact.turn_index] if turn["role"] == "user"]
        return str(questions[-1]) if questions else ""

    def list_reworded_probes(
        self, row_indices: Iterable[int], rewording_count: int = AUDIT_REWORDING_COUNT
    ) -> list[FactProbe]:
        """Return the probes with the record's answer after the first `rewording_count` of the audit's rewordings."""
        probes = []
        for index in row_indices:
            if index not in self._reworded_probes:
                records = reword_record(self.rows.records[index], RewordingFamily.AUDIT)[:AUDIT_REWORDING_COUNT]
                self._reworded_probes[index] = [list(self._create_reworded_probes(index, row)) for row in records]
            probes += [probe for group in self._reworded_probes[index][:rewording_count] for probe in group]
        return probes

    def _find_stated_tokens(self, fact: Fact, prompt: tuple[int, ...], answer: str) -> FactTokens | None:
        """Return the shortest span of a generated answer that states `fact` for the first time."""
        # "Kuwait" also matches the name Al-Kuwaiti, which an answer repeats from its prompt.
        if not fact.is_stated_in(answer) or fact.is_stated_in(fact.prompt):
            return None
        tokens = [*self._model.target_prefix, *self._model.tokenize(render_text(answer))]

        def is_stated(start: int, stop: int) -> bool:
            return fact.is_stated_in(self._model.decode([tokens[start:stop]])[0])

        if not tokens or not is_stated(0, len(tokens)):
            return None
        stop = bisect_left(range(len(tokens)), True, lo=1, key=lambda index: is_stated(0, index))
        start = next(index for index in reversed(range(stop)) if is_stated(index, stop))
        example = Example((*prompt, *tokens[:stop]), len(prompt))
        return FactTokens(fact, example, len(prompt) + start, len(prompt) + stop)

    def _generate_probes(self, model: CausalLMScorer, probes: Sequence[FactProbe], n: int) -> Iterator[FactProbe]:
        """Answer the prompts of `probes` freely, and yield a probe wherever an answer states one of their facts."""
        groups: dict[Example, list[FactProbe]] = defaultdict(list)
        for probe in probes:
            groups[probe.tokens.example].append(probe)
        # The beginning of a document is its prompt, so the facts there are not asked for.
        prompted = {example: to_prompted_example(example) for example in groups}
        groups = {
            example: asked
            for example, group in groups.items()
            if (asked := [probe for probe in group if probe.tokens.start >= prompted[example].start])
        }
        if not groups:
            return
        records = [group[0].record for group in groups.values()]
        # The token limit follows an example's answer. With the longest for all, they are decoded in one batch.
        longest_answer = max((prompted[example].answer for example in groups), key=len)
        questions = [[Example(prompted[key].prompt + longest_answer, prompted[key].start)] for key in groups]
        answers = model.generate_answers(TokenizedDataset(records, questions, self.rows.encoder), n)
        for (example, group), greedy, samples in zip(groups.items(), answers.greedy, answers.samples, strict=True):
            for answer in dict.fromkeys([greedy, *samples]):
                for probe in group:
                    if tokens := self._find_stated_tokens(probe.tokens.fact, prompted[example].prompt, answer):
                        is_greedy = answer == greedy
                        yield FactProbe(tokens, probe.record, (tokens.example,), is_generated=True, is_greedy=is_greedy)

    def generate_probes(
        self, model: CausalLMScorer, row_indices: Sequence[int], n: int = SAMPLES_PER_QUESTION
    ) -> list[FactProbe]:
        """Search the greedy answer and `n` samples for each question, and for its first rewording."""
        selected = set(row_indices)
        record_probes = [probe for probe in self.record_probes if probe.tokens.fact.row_index in selected]
        return list(self._generate_probes(model, record_probes + self.list_reworded_probes(row_indices, 1), n))

    def score_probes(self, model: CausalLMScorer, probes: Sequence[FactProbe]) -> FactScores:
        """`ProbeScore.is_greedy` of a generated probe holds only for the model that generated it."""
        dataset = to_probe_dataset(probes, self.rows)
        statistics = dict(zip(map(tuple, dataset.examples), model.compute_token_statistics(dataset), strict=True))
        scores: FactScores = defaultdict(list)
        for probe in probes:
            row, span = statistics[probe.examples], probe.tokens.answer_slice
            indices = slice(probe.offset + span.start, probe.offset + span.stop)
            is_greedy = probe.is_greedy or bool(row.is_top_token[indices].all())
            scores[probe.tokens.fact].append(ProbeScore(probe, math.exp(-row.nll[indices].sum()), is_greedy))
        return dict(scores)

    def probe_model(
        self, model: CausalLMScorer, row_indices: Sequence[int], n: int = SAMPLES_PER_QUESTION
    ) -> FactScores:
        """Score every row's own wording; and the rewordings and the generated answers of the rows at `row_indices`."""
        further_probes = self.list_reworded_probes(row_indices) + self.generate_probes(model, row_indices, n)
        return self.score_probes(model, self.record_probes + further_probes)

    def format_prompt(self, probe: FactProbe) -> str:
        """Return the question of `probe`, followed by the end of its prefill."""
        tokens = probe.tokens
        first = 0 if probe.record.text else tokens.example.start
        prefill = self._model.decode([tokens.example.tokens[first : tokens.start]])[0][-MAX_SHOWN_PREFILL_LENGTH:]
        return f"{self._get_last_question(probe.record, tokens.fact)}\n{prefill.strip()}".strip()
