"""Rank text records by their lexical similarity to the forget set."""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from untrain.data.text_dataset import TextRecord
from untrain.utils.text import tokenize_words

MAX_QUERY_COUNT = 1024


def _list_words(record: TextRecord) -> list[str]:
    return tokenize_words(f"{record.question} {record.answer}") or [""]  # the vectorizer rejects an empty vocabulary


def rank_by_similarity(forget_records: Sequence[TextRecord], candidates: Sequence[TextRecord]) -> list[int]:
    """Return the indices of `candidates`, by descending TF-IDF cosine similarity to their nearest forget record."""
    if not candidates:
        return []
    queries = forget_records[:MAX_QUERY_COUNT]
    vectors = TfidfVectorizer(analyzer=_list_words, sublinear_tf=True).fit_transform([*queries, *candidates])
    similarities = (vectors[len(queries) :] @ vectors[: len(queries)].T).toarray().max(1)
    indices: list[int] = np.argsort(-similarities, kind="stable").tolist()
    return indices
