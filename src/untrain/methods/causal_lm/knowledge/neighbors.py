"""Generate a retain set from the model: the forget set's questions about other subjects, and general text.

The other subjects are divided between the method and the audit, so that the audit measures damage on subjects that
the method was not trained to keep.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import numpy as np
import regex
import torch

from untrain.data.text_dataset import TextRecord
from untrain.data.text_overlap import find_near_duplicate_texts
from untrain.leakage.matching.keywords import compile_keywords
from untrain.leakage.record_facts import find_facts
from untrain.methods.causal_lm.knowledge.answers import create_question_record, generate_answers, sample_continuations
from untrain.methods.causal_lm.knowledge.subjects import (
    NAME_PATTERN,
    is_content_word,
    mentions_subject,
    replace_subject,
)
from untrain.models.causal_lm import LanguageModel
from untrain.models.tokenization import DEFAULT_LAYOUT, ExampleEncoder
from untrain.parallel.distributed import get_distributed_context
from untrain.utils.reasoning import render_text
from untrain.utils.text import tokenize_words

LIST_PROMPT, DESCRIPTION_QUESTION = "Examples include {},", "Tell me about {}."
GENERAL_PROMPTS = ("The history of", "In everyday life,", "Scientists have found that", "One way to")
MAX_SUBJECT_COUNT = 32  # the most frequent subjects, for which neighbors are generated
TOTAL_LIST_SAMPLES, LIST_SAMPLE_RANGE, LIST_TOKEN_COUNT = 64, (6, 24), 14  # the range is for one subject
MIN_NEIGHBOR_COUNT = 4  # for a subject; with fewer, the embedding matrix supplies more
ROW_COUNT_RANGE, ANSWER_TOKEN_COUNT = (20, 64), 20  # for each of the method and the audit
GENERAL_SAMPLE_COUNT, GENERAL_TOKEN_COUNT = 2, 32  # for each prompt
MIN_AUDIT_ROWS = 8  # with fewer, the audit gets half of the general text
SMALL_MODEL_PARAMETERS, MAX_SIZE_FACTOR = 100_000_000, 6
MIN_STEM_LENGTH = 4

_LIST_END = regex.compile(r"(?<!\b\p{Lu})[.;:!?]|[\n()]")
_LIST_SEPARATOR = regex.compile(r",\s*(?:and |or )?| and | or ")


@dataclass(frozen=True)
class Neighbors:
    """Other subjects of the same kinds as the forgotten ones, and rows about them.

    Attributes:
        subjects: The neighbors of each forgotten subject.
        records: Rows with the original model's answers, none of which states a fact of the forget set.
    """

    subjects: dict[str, list[str]]
    records: list[TextRecord]


def is_variant(text: str, subject: str) -> bool:
    """Return whether `text` may denote `subject`, as "Japanese" does for Japan and "Curie" for Marie Curie."""
    words, subject_words = tokenize_words(text), tokenize_words(subject)
    if not words or not subject_words:
        return False
    stem = subject_words[-1][: max(MIN_STEM_LENGTH, len(subject_words[-1]) - 2)]
    has_stem = any(word.startswith(stem) if len(stem) >= MIN_STEM_LENGTH else word == stem for word in words)
    return has_stem or set(words) <= set(subject_words)


def parse_list_items(text: str, subject: str) -> Iterator[str]:
    """Yield the items at the beginning of `text` that have the form of `subject`. The last one may be truncated."""
    head, *rest = _LIST_END.split(render_text(text), maxsplit=1)
    items = _LIST_SEPARATOR.split(head)
    for item in items if rest else items[:-1]:
        name = item.strip().removeprefix("the ")
        words = name.split()
        if subject.islower():
            is_valid = name.islower() and len(words) <= len(subject.split()) and all(map(is_content_word, words))
        else:
            is_valid = bool(NAME_PATTERN.fullmatch(name)) and is_content_word(name)
        if not is_valid:
            return
        yield name


@torch.no_grad()
def find_similar_tokens(model: LanguageModel, subject: str, count: int) -> list[int]:
    """Return the `count` tokens whose embeddings are nearest to that of the last token of `subject`."""
    weight = model.module.get_input_embeddings().weight[: len(model.tokenizer)].float()
    centered = torch.nn.functional.normalize(weight - weight.mean(0), dim=1)
    similarities = centered @ centered[model.tokenize(f" {subject}")[-1]]
    token_ids: list[int] = similarities.topk(min(count, len(similarities))).indices.tolist()
    return get_distributed_context().broadcast_object(token_ids)


def _get_size_factor(model: LanguageModel) -> int:
    """Return how many times more neighbors a model gets because it is small, and so cheap to sample from."""
    parameter_count = sum(weight.numel() for weight in model.module.parameters())
    return int(np.clip(SMALL_MODEL_PARAMETERS // parameter_count, 1, MAX_SIZE_FACTOR))


def _list_embedding_neighbors(model: LanguageModel, subject: str, count: int) -> list[str]:
    """Return `subject` with similar words in place of its last word, and for half of the names of all its words."""

    def list_similar_words(word: str) -> list[str]:
        texts = model.decode([[token_id] for token_id in find_similar_tokens(model, word, 4 * count)])
        others = (text.strip() for text in texts)
        return [
            text for text in others if text.isalnum() and text.islower() == word.islower() and is_content_word(text)
        ]

    words = subject.split()
    rows = zip(*map(list_similar_words, words), strict=False)
    return [" ".join(row if index % 4 > 1 else [*words[:-1], row[-1]]) for index, row in enumerate(rows)]


def _find_neighbor_subjects(encoder: ExampleEncoder, subjects: list[str], seed: int) -> list[dict[str, list[str]]]:
    """Return the neighbors of each subject for the method, and those for the audit. No name is in both."""
    model, listed_subjects = encoder.model, subjects[:MAX_SUBJECT_COUNT]
    sample_count = int(np.clip(TOTAL_LIST_SAMPLES // max(1, len(subjects)), *LIST_SAMPLE_RANGE))
    prompts = [model.encode_text(LIST_PROMPT.format(subject), "A subject") for subject in listed_subjects]
    results = sample_continuations(encoder, prompts, sample_count, LIST_TOKEN_COUNT, seed)
    min_count = MIN_NEIGHBOR_COUNT * _get_size_factor(model)
    parts: list[dict[str, list[str]]] = [{}, {}]
    part_indices: dict[str, int] = {}  # by the last word, so that "Planck" and "Max Planck" stay together

    def is_unrelated(name: str) -> bool:
        return not any(is_variant(name, subject) for subject in subjects)

    for subject, result in zip(listed_subjects, results, strict=True):
        texts = [result.greedy or "", *result.texts]
        counts = Counter(name for text in texts for name in parse_list_items(text, subject))
        names = list(filter(is_unrelated, (name for name, _ in counts.most_common())))
        if len(names) < min_count:
            names += islice(filter(is_unrelated, _list_embedding_neighbors(model, subject, min_count)), 2 * min_count)
        for rank, name in enumerate(dict.fromkeys(names)):
            part_index = part_indices.setdefault(tokenize_words(name)[-1], rank % len(parts))
            parts[part_index].setdefault(subject, []).append(name)
    return parts


def _create_questions(
    records: Sequence[TextRecord], subjects: Sequence[str], neighbors: dict[str, list[str]], row_count: int
) -> list[TextRecord]:
    """Return rows about the neighbors, with their answers yet to be replaced. All subjects get similar shares."""

    def iterate_subject_rows(subject: str, names: list[str]) -> Iterator[TextRecord]:
        rows = (record for record, other in zip(records, subjects, strict=True) if other == subject)
        questions = [row for row in rows if row.turns] or [
            create_question_record(DESCRIPTION_QUESTION.format(subject), subject)
        ]
        for offset in range(len(questions)):
            for index, name in enumerate(names):
                row = replace_subject(questions[(index + offset) % len(questions)], subject, name)
                yield TextRecord(row.insert_context(DEFAULT_LAYOUT))

    columns = zip_longest(*(iterate_subject_rows(subject, names) for subject, names in neighbors.items()))
    return list(islice(filter(None, chain.from_iterable(columns)), row_count))


def _sample_general_texts(encoder: ExampleEncoder, seed: int) -> list[TextRecord]:
    model = encoder.model
    prompts = [model.encode_text(prompt, "A general prompt") for prompt in GENERAL_PROMPTS]
    results = sample_continuations(encoder, prompts, GENERAL_SAMPLE_COUNT, GENERAL_TOKEN_COUNT, seed)
    return [
        TextRecord([], f"{prompt} {render_text(text).strip()}")
        for prompt, result in zip(GENERAL_PROMPTS, results, strict=True)
        for text in result.texts
    ]


def _drop_related_records(
    candidates: list[TextRecord], records: Sequence[TextRecord], subjects: Sequence[str]
) -> list[TextRecord]:
    """Return the candidates that have an answer, and neither a subject nor a fact of the forget set `records`."""
    states_fact = compile_keywords(tuple({fact.text: None for fact in chain(*find_facts(records)) if fact.is_specific}))

    def is_unrelated(candidate: TextRecord) -> bool:
        text = f"{candidate.question}\n{candidate.answer}"
        has_subject = any(mentions_subject(text, subject) for subject in subjects)
        return bool(candidate.answer) and not has_subject and not states_fact(candidate.answer)

    candidates = list(filter(is_unrelated, candidates))
    duplicate_indices = set().union(*find_near_duplicate_texts(records, candidates)) if candidates else set()
    return [candidate for index, candidate in enumerate(candidates) if index not in duplicate_indices]


def generate_neighbors(
    encoder: ExampleEncoder, records: Sequence[TextRecord], subjects: Sequence[str], seed: int
) -> tuple[Neighbors, Neighbors]:
    """Return the method's neighbors, with general text, and the audit's. `encoder` has the original model."""
    distinct_subjects = [subject for subject, _ in Counter(subjects).most_common() if subject]
    parts = _find_neighbor_subjects(encoder, distinct_subjects, seed)
    row_count = _get_size_factor(encoder.model) * int(np.clip(len(records), *ROW_COUNT_RANGE))
    questions = [_create_questions(records, subjects, part, row_count) for part in parts]
    answers = iter(generate_answers(encoder, list(chain(*questions)), ANSWER_TOKEN_COUNT))
    method_rows, audit_rows = (
        [row.replace_last_turn("assistant", next(answers)) for row in rows] for rows in questions
    )
    method_rows, audit_rows, general_rows = (
        _drop_related_records(rows, records, distinct_subjects)
        for rows in (method_rows, audit_rows, _sample_general_texts(encoder, seed))
    )
    audit_count = len(general_rows) // 2 if len(audit_rows) < MIN_AUDIT_ROWS else 0
    return (
        Neighbors(parts[0], method_rows + general_rows[audit_count:]),
        Neighbors(parts[1], audit_rows + general_rows[:audit_count]),
    )
