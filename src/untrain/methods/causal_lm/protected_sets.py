"""Selects the examples on which an edit must leave the model unchanged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from untrain.data.similar_records import rank_by_similarity
from untrain.data.text_dataset import TextRecord
from untrain.methods.causal_lm.base import CausalLMJob, shuffle_examples
from untrain.models.general_questions import encode_general_questions
from untrain.models.tokenization import Example, TokenizedDataset

SIMILAR_RECORD_COUNT, MAX_CANDIDATE_COUNT = 8, 8192
GUARD_QUESTION_STRIDE = 4  # every fourth general question is measured, and never trained on


@dataclass(frozen=True)
class ProtectedSets:
    """The retain set, the parts of it that an edit harms first, and text on other subjects.

    Attributes:
        retained: The retain set, in an order of its own, so that no prefix of it is the audit's sample.
        records: Evenly spaced records of the retain set.
        similar: The examples of the retained records that are most similar to the forget set.
        general: General questions to train on. It is empty if the tokenizer cannot represent them.
        general_keys: Other general questions, each of which scores only the tokens of its fact.
    """

    retained: Sequence[Example]
    records: Sequence[TextRecord]
    similar: Sequence[Example]
    general: Sequence[Example]
    general_keys: Sequence[Example]


def select_protected_sets(job: CausalLMJob, forget_set: TokenizedDataset, sample_fraction: float) -> ProtectedSets:
    """`sample_fraction` scales the numbers of similar records and of measured questions, under a small budget."""
    stride = math.ceil(len(job.retain_indices) / MAX_CANDIDATE_COUNT)
    records = [job.train[index] for index in job.retain_indices[::stride]]
    similar_count = math.ceil(sample_fraction * SIMILAR_RECORD_COUNT)
    similar = [records[index] for index in rank_by_similarity(forget_set.records, records)[:similar_count]]
    questions = encode_general_questions("anchors", forget_set)
    general = [question.example for index, question in enumerate(questions, 1) if index % GUARD_QUESTION_STRIDE]
    measured = questions[GUARD_QUESTION_STRIDE - 1 :: GUARD_QUESTION_STRIDE]
    return ProtectedSets(
        retained=shuffle_examples(job.retained),
        records=records,
        similar=TokenizedDataset.from_records(forget_set.encoder, similar).flat_examples,
        general=shuffle_examples(general),
        general_keys=[question.key_example for question in measured[: int(sample_fraction * len(measured))]],
    )
