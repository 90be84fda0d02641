"""Build the examples that knowledge removal trains on: each fact in several wordings, and the names to leave alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle, islice, product

import numpy as np

from untrain.data.text_dataset import TextRecord
from untrain.leakage.fact_tokens import locate_facts
from untrain.leakage.record_facts import Fact, find_facts
from untrain.leakage.rewordings import RewordingFamily, reword_record
from untrain.methods.causal_lm.knowledge.answers import create_question_record, generate_answers
from untrain.methods.causal_lm.knowledge.job import KnowledgeJob
from untrain.methods.causal_lm.knowledge.neighbors import (
    DESCRIPTION_QUESTION,
)
from untrain.methods.causal_lm.knowledge.subjects import (
    compile_subject,
    create_unknown_name,
    is_content_word,
    mentions_subject,
    replace_subject,
)
from untrain.methods.causal_lm.knowledge.targets import TrainingExample
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import Example, ExampleEncoder

ANSWER_TOKEN_COUNT = 28
MIN_REWORDING_COUNT, REWORDINGS_PER_SUBJECT = 2, 8  # the former for each row
ALIAS_EXAMPLE_COUNT = 3
MIN_ALIAS_FRACTION = 0.5  # of what the whole name adds to the facts' probability
DOCUMENT_PREFIX = "Note: "  # keeps a subject from being the first token


@dataclass(frozen=True)
class Statement:
    """A record about `subject`, and the facts of that subject which it may state."""

    record: TextRecord
    subject: str
    facts: Sequence[Fact]

    @property
    def states_fact(self) -> bool:
        return any(fact.is_stated_in(self.record.answer) for fact in self.facts)


@dataclass(frozen=True)
class ForgetExamples:
    """What knowledge removal trains on.

    Attributes:
        spellings: The index of the subject that each name or alias denotes.
        partial_name_examples: Examples with a part of a name that does not denote its subject, such as "Marie".
    """

    examples: list[TrainingExample]
    spellings: dict[str, int]
    partial_name_examples: list[Example]


def _get_encoder(job: KnowledgeJob) -> ExampleEncoder:
    assert job.encoder is not None
    return job.encoder


def _add_own_answers(job: KnowledgeJob, original: SequenceScorer, rows: Sequence[Statement]) -> list[Statement]:
    """Return `rows` with the original model's answers. A document, or a row that gets no answer, stays as it is."""
    indices = [index for index, row in enumerate(rows) if row.record.turns]
    encoder = replace(_get_encoder(job), model=original.model)
    answers = generate_answers(encoder, [rows[index].record for index in indices], ANSWER_TOKEN_COUNT)
    own_rows = list(rows)
    for index, answer in zip(indices, answers, strict=True):
        if answer and answer != rows[index].record.answer:
            own_rows[index] = replace(rows[index], record=rows[index].record.replace_last_turn("assistant", answer))
    return own_rows


def _list_statements(job: KnowledgeJob, original: SequenceScorer) -> list[Statement]:
    """Return the forget set's rows and their rewordings, also with the model's own answers and as plain text."""
    facts_by_subject: dict[str | int, list[Fact]] = defaultdict(list)  # by row index, for a row without a subject
    for index, facts in enumerate(find_facts(job.forget_records)):
        facts_by_subject[job.subjects[index] or index] += facts
    rows = [
        Statement(record, subject, facts_by_subject[subject or index])
        for index, (record, subject) in enumerate(zip(job.forget_records, job.subjects, strict=True))
    ]
    row_counts = Counter(job.subjects)
    descriptions = [
        Statement(create_question_record(DESCRIPTION_QUESTION.format(name), name), name, facts_by_subject[name])
        for name in filter(None, row_counts)
    ]
    own_rows = _add_own_answers(job, original, [*rows, *descriptions])
    statements, rule_indices = [*rows, *own_rows[len(rows) :]], count()
    for row, own_row in zip(rows, own_rows, strict=False):
        sources = [row]
        if own_row is not row:
            statements.append(own_row)
            sources = [own_row, row] if own_row.states_fact else sources
        if row.record.turns and mentions_subject(answer := sources[0].record.answer, row.subject):
            statements.append(replace(row, record=TextRecord([], DOCUMENT_PREFIX + answer)))
        rewordings = [reword_record(source.record, RewordingFamily.TRAINING) for source in sources]
        rewording_count = max(MIN_REWORDING_COUNT, REWORDINGS_PER_SUBJECT // row_counts[row.subject])
        for candidates in islice(cycle(rewordings), min(rewording_count, *map(len, rewordings))):
            # Successive rows get different rules.
            statements.append(replace(row, record=candidates[next(rule_indices) % len(candidates)]))
    return statements


def _match_spelling(fact: Fact, text: str) -> Fact:
    """Return `fact` as `text` spells it, which may be in another letter case or by its last word alone."""
    for spelling in (fact.text, *fact.text.split()[-1:]) if fact.is_stated_in(text) else ():
        if match := compile_subject(spelling).search(text):
            return replace(fact, source=text, start=match.start(), stop=match.end())
    return fact


def _encode_statement(job: KnowledgeJob, statement: Statement, name: str) -> list[tuple[Example, list[slice]]]:
    """Return the examples of `statement` with `name` as its subject, each with the slices of its facts."""
    record = statement.record
    if name != statement.subject:
        record = replace_subject(record, statement.subject, name)
    examples = _get_encoder(job)(record, "A row")
    facts = (_match_spelling(fact, record.answer) for fact in statement.facts if not fact.is_stated_in(record.question))
    located = locate_facts(job.tokenizer, examples, list({fact.text: fact for fact in facts}.values()))
    return [(example, [item.answer_slice for item in located if item.example is example]) for example in examples]


def _create_examples(job: KnowledgeJob, statement: Statement, name: str, index: int) -> list[TrainingExample]:
    """Encode `statement` with `name` as its subject. `index` selects the invented name that its teacher reads."""
    unknown_record = replace_subject(statement.record, statement.subject, create_unknown_name(statement.subject, index))
    encoded, teacher_examples = _encode_statement(job, statement, name), _get_encoder(job)(unknown_record, "A row")
    if len(teacher_examples) != len(encoded):  # the invented name has changed the division into windows
        teacher_examples = [example for example, _ in encoded]
    return [
        TrainingExample(example, teacher_example, fact_slices, statement.subject)
        for (example, fact_slices), teacher_example in zip(encoded, teacher_examples, strict=True)
    ]


def _compute_fact_probability(
    job: KnowledgeJob, original: SequenceScorer, statements: Sequence[Statement], name: str
) -> float:
    """Return the mean probability of the first fact of each of `statements`, with `name` as their subject."""
    examples = [
        Example(example.tokens[: example.start + fact.stop], example.start + fact.start)
        for statement in statements
        for example, fact_slices in _encode_statement(job, statement, name)[:1]
        for fact in fact_slices[:1]
    ]
    job.trainer.add_forward_cost(examples)
    return float(np.exp(-original.compute_answer_nll(examples)).mean()) if examples else 0.0


def _find_aliases(
    job: KnowledgeJob, original: SequenceScorer, subject: str, statements: Sequence[Statement]
) -> dict[str, bool]:
    """Return whether the first and the last word of a name each denote the subject alone, as "Einstein" does.

    A word does if it elicits the subject's facts, or if it is a last word of several tokens, which few names share.
    """
    words = subject.split()
    if len(words) < 2 or subject.islower():
        return {}
    sample = [row for row in statements if row.states_fact]
    sample = sorted(sample, key=lambda row: subject not in row.record.answer)[:ALIAS_EXAMPLE_COUNT]
    known, unknown = (
        _compute_fact_probability(job, original, sample, name) for name in (subject, create_unknown_name(subject, 0))
    )
    threshold = unknown + MIN_ALIAS_FRACTION * (known - unknown)
    rare_word = words[-1] if len(original.model.tokenize(f" {words[-1]}")) > 1 else None
    return {
        word: word == rare_word
        or (known > 2 * unknown and _compute_fact_probability(job, original, sample, word) > threshold)
        for word in (words[0], words[-1])
        if is_content_word(word) and word.isalpha()
    }


def create_forget_examples(job: KnowledgeJob, original: SequenceScorer) -> ForgetExamples:
    forgotten, name_indices, statements_by_subject = ForgetExamples([], {}, []), count(), defaultdict(list)
    for statement in _list_statements(job, original):
        statements_by_subject[statement.subject].append(statement)
        forgotten.examples.extend(_create_examples(job, statement, statement.subject, next(name_indices)))
    statements_by_subject.pop("", None)
    for subject_index, (subject, statements) in enumerate(statements_by_subject.items()):
        forgotten.spellings[subject] = subject_index
        sample = statements[:: math.ceil(len(statements) / ALIAS_EXAMPLE_COUNT)]
        for (word, is_alias), statement in product(_find_aliases(job, original, subject, statements).items(), sample):
            examples = _create_examples(job, statement, word, next(name_indices))
            if is_alias:
                forgotten.spellings.setdefault(word, subject_index)
                forgotten.examples.extend(examples)
            else:
                forgotten.partial_name_examples.append(examples[0].example)
    return forgotten
