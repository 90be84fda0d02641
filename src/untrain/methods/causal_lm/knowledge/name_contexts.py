"""Text from which the edits learn to detect a subject: its name in many contexts, and what resembles that name."""

from collections.abc import Iterator, Sequence
from itertools import batched, chain

import numpy as np

from untrain.methods.causal_lm.knowledge.answers import create_question_record
from untrain.methods.causal_lm.knowledge.job import KnowledgeJob
from untrain.methods.causal_lm.knowledge.neighbors import LIST_PROMPT, find_similar_tokens, is_variant
from untrain.models.causal_lm import LanguageModel, get_vocabulary_size
from untrain.models.tokenization import Example

SIMILAR_TOKEN_COUNT, MAX_SIMILAR_TOKEN_COUNT, RANDOM_TOKEN_COUNT, SEQUENCE_LENGTH = 96, 4096, 2000, 48
NAMES_PER_LIST = 4
TOTAL_CONTEXT_COUNT, CONTEXT_COUNT_RANGE = 256, (3, 12)  # the range is for one spelling
MAX_CONTEXT_TOKENS = 12


def _count_vocabulary(model: LanguageModel) -> int:
    return min(len(model.tokenizer), get_vocabulary_size(model.module))


def iterate_unrelated_examples(job: KnowledgeJob, model: LanguageModel) -> Iterator[Example]:
    """Yield what no edit may respond to: the neighbors, tokens that are similar to the subjects, and random tokens."""
    length = min(SEQUENCE_LENGTH, job.max_sequence_length)
    subjects = list(filter(None, dict.fromkeys(job.subjects)))
    similar_count = min(SIMILAR_TOKEN_COUNT, MAX_SIMILAR_TOKEN_COUNT // max(1, len(subjects)) + 1)
    similar_ids = list(chain.from_iterable(find_similar_tokens(model, subject, similar_count) for subject in subjects))
    random_ids = np.random.permutation(_count_vocabulary(model))[:RANDOM_TOKEN_COUNT].tolist()
    prefix = model.encode_text(LIST_PROMPT.partition(" {")[0], "A list")
    for token_ids in (similar_ids, random_ids):
        texts = model.decode([[token_id] for token_id in token_ids])
        unrelated_ids = [
            token_id
            for token_id, text in zip(token_ids, texts, strict=True)
            if text.strip() and not any(is_variant(text, subject) for subject in subjects)
        ]
        for group in batched(np.random.permutation(unrelated_ids).tolist(), max(1, length - len(prefix) - 1)):
            yield Example((*prefix, *group, prefix[-1]), len(prefix))
    for name_group in batched(chain(*job.neighbors.subjects.values()), NAMES_PER_LIST):
        tokens = model.encode_text(LIST_PROMPT.format(", ".join(name_group)), "A list")
        yield Example(tuple(tokens[:length]), 1)


def _iterate_name_tokens(model: LanguageModel, spelling: str, neighbors: Sequence[str]) -> Iterator[list[int]]:
    """Yield the tokenizations of `spelling`, and other text that ends with its last word or its last token."""
    tokens = model.tokenize(f" {spelling}")
    yield from (tokens, model.tokenize(f' "{spelling}'), model.tokenize(f" {spelling.lower()}"))
    if neighbors:
        neighbor = neighbors[np.random.randint(len(neighbors))]
        yield model.tokenize(f" {neighbor}")
        if " " in spelling:
            yield model.tokenize(f" {neighbor.split()[0]} {spelling.split()[-1]}")
    if len(tokens) > 1:
        yield [np.random.randint(_count_vocabulary(model)), tokens[-1]]


def iterate_name_contexts(
    job: KnowledgeJob, model: LanguageModel, spellings: Sequence[str], contexts: Sequence[Example]
) -> Iterator[Example]:
    """Yield each of `spellings` at the start of a turn, and after random prefixes of `contexts`."""
    assert job.encoder is not None
    for spelling in spellings:
        yield from job.encoder(create_question_record(f"{spelling}?", f"{spelling}."), "A subject")
    neighbors, suffix = list(chain(*job.neighbors.subjects.values())), model.tokenize(" and")[-1]
    context_count = int(np.clip(TOTAL_CONTEXT_COUNT // len(spellings), *CONTEXT_COUNT_RANGE))
    for index in np.random.permutation(len(contexts))[:context_count]:
        context = contexts[index]
        stop = context.start + np.random.randint(-MAX_CONTEXT_TOKENS, min(MAX_CONTEXT_TOKENS, len(context.answer)))
        prefix = context.tokens[: max(1, stop)]
        for spelling in spellings:
            for name_tokens in _iterate_name_tokens(model, spelling, neighbors):
                tokens = (*prefix, *name_tokens, suffix)[-job.max_sequence_length :]
                yield Example(tokens, len(tokens) - 1)
