"""Near duplicates of a classifier's training records. Like fingerprints, they depend only on the inputs.

Texts and token sequences are near duplicates if they are equal after normalization, or a few edits apart. Short or
templated texts are often one word apart without being copies. So an edited copy counts only if the next neighbors are
many edits away and, for a short sequence, if such pairs are rare in the rest of the data. `near_vectors` handles
numeric inputs.
"""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import regex
import torch
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from untrain.data.dataset import RecordIndices, Records
from untrain.data.fingerprints import iterate_leaves
from untrain.data.near_vectors import VectorIndex, Vectors
from untrain.data.schema import ModelInputs

MIN_EDITED_LENGTH, LONG_LENGTH, TOKENS_PER_EDIT = 6, 14, 20
MAX_BACKGROUND_RATE, BACKGROUND_SAMPLE_SIZE = 0.005, 1000
REFERENCE_RANK, MIN_REFERENCE_EDITS, MIN_REFERENCE_FRACTION = 4, 4, 0.4
ANCHOR_LENGTH = 3  # an edited copy shares this many tokens at its start or at its end
CODE_POINT_COUNT = 0x110000
WORD_PATTERN = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{So}]|[^\W\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]+"
)


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def get_text_key(text: str) -> str:
    """Return `text` without letter case, whitespace, and the punctuation that ends a sentence."""
    compact = "".join(_normalize_text(text).split())
    return compact.rstrip(".?!。") or compact


def split_words(text: str) -> list[str]:
    """Each character of a script that is written without spaces is a word."""
    return list(WORD_PATTERN.findall(_normalize_text(text)))


class SequenceIndex:
    """Holds each row as a string with one character for each token. Rows with equal keys are near duplicates."""

    def __init__(self, rows: Iterable[tuple[Hashable, Iterable[Hashable]]]) -> None:
        """Each of `rows` is a key and its tokens."""
        codes: dict[Hashable, str] = defaultdict(lambda: chr(len(codes) % CODE_POINT_COUNT))
        group_by_key: dict[Hashable, int] = {}
        self._groups: list[int] = []  # of each row
        self._members: dict[int, list[int]] = defaultdict(list)
        self._sequences: list[str] = []  # of each group
        for index, (key, tokens) in enumerate(rows):
            if (group := group_by_key.setdefault(key, len(group_by_key))) == len(self._sequences):
                self._sequences.append("".join(map(codes.__getitem__, tokens)))
            self._groups.append(group)
            self._members[group].append(index)

    def _get_anchors(self, group: int) -> tuple[tuple[bool, str], tuple[bool, str]]:
        return (True, self._sequences[group][:ANCHOR_LENGTH]), (False, self._sequences[group][-ANCHOR_LENGTH:])

    def _find_edited_groups(self, group: int, candidates: Sequence[int]) -> list[int]:
        sequence = self._sequences[group]
        max_edits = max(1, len(sequence) // TOKENS_PER_EDIT)
        choices = {candidate: self._sequences[candidate] for candidate in candidates if candidate != group}
        matches = process.extract(sequence, choices, scorer=Levenshtein.distance, score_cutoff=max_edits, limit=None)
        if not matches:
            return []
        radius = max(MIN_REFERENCE_EDITS, round(MIN_REFERENCE_FRACTION * len(sequence))) - 1
        neighbours = process.extract(
            sequence, self._sequences, scorer=Levenshtein.distance, score_cutoff=radius, limit=None
        )
        is_isolated = sum(distance > max_edits for _, distance, _ in neighbours) < REFERENCE_RANK
        return [candidate for _, _, candidate in matches] if is_isolated else []

    def _find_all_edited_groups(self, groups: Sequence[int]) -> dict[int, list[int]]:
        buckets: dict[Hashable, list[int]] = {key: [] for group in groups for key in self._get_anchors(group)}
        for group in range(len(self._sequences) if groups else 0):
            for anchor in self._get_anchors(group):
                if anchor in buckets:
                    buckets[anchor].append(group)
        candidates = ([other for key in self._get_anchors(group) for other in buckets[key]] for group in groups)
        return dict(zip(groups, map(self._find_edited_groups, groups, candidates), strict=True))

    def _are_short_edits_ordinary(self, query_groups: set[int]) -> bool:
        """Return whether short sequences have edited copies at more than `MAX_BACKGROUND_RATE`, queries aside."""
        lengths = enumerate(map(len, self._sequences))
        short_groups = [group for group, length in lengths if MIN_EDITED_LENGTH <= length < LONG_LENGTH]
        others = [group for group in short_groups if group not in query_groups]
        sample = others[:: max(1, math.ceil(len(others) / BACKGROUND_SAMPLE_SIZE))]
        edited = self._find_all_edited_groups(sample).values()
        count = sum(bool(matches) and query_groups.isdisjoint(matches) for matches in edited)
        return count > MAX_BACKGROUND_RATE * len(sample)

    def find_near_duplicates(self, queries: RecordIndices) -> dict[int, RecordIndices]:
        """Return the rows that are near duplicates of each query, with the query itself."""
        groups = {self._groups[query] for query in queries.tolist()}
        edited = self._find_all_edited_groups(
            [candidate for candidate in groups if len(self._sequences[candidate]) >= MIN_EDITED_LENGTH]
        )
        short_groups = {
            candidate
            for candidate, matches in edited.items()
            if matches and len(self._sequences[candidate]) < LONG_LENGTH
        }
        if short_groups and self._are_short_edits_ordinary(groups):
            edited = {group: matches for group, matches in edited.items() if group not in short_groups}
        duplicates = {
            group: np.concatenate([self._members[other] for other in (group, *edited.get(group, ()))])
            for group in groups
        }
        return {query: duplicates[self._groups[query]] for query in queries.tolist()}


Texts = Sequence[Sequence[str]]  # one column of texts, or two for pairs

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 64, 1024, 1 << 23
TOKEN_DTYPES = (torch.int32, torch.int64)


def _flatten_tensors(inputs: ModelInputs, row_count: int) -> list[Tensor]:
    """Return each input tensor as [row_count, values], on the CPU."""
    tensors = (leaf.detach().to_dense().cpu() for leaf in iterate_leaves(inputs) if isinstance(leaf, Tensor))
    return [tensor.reshape(row_count, tensor.numel() // row_count) for tensor in tensors]


def _strip_padding(tokens: list[int], padding: int | None) -> list[int]:
    content = [index for index, token in enumerate(tokens) if token != padding]
    return tokens[content[0] : content[-1] + 1] if content else []


class NearDuplicateFinder:
    """Searches `train` and `holdout` together. An index from `len(train)` on is a row of `holdout`.

    `texts` has the raw texts of `train` and then of `holdout`, where a tokenizer produced the inputs.
    """

    def __init__(self, train: Records, holdout: Records | None = None, texts: Sequence[Texts] | None = None) -> None:
        self._train, self._texts = train, texts
        self._datasets = [train] if holdout is None else [train, holdout]
        self._duplicates: dict[int, set[int]] = {}  # by the first index of the query's fingerprint

    @cached_property
    def _first_indices(self) -> RecordIndices:
        """For each row, the first row with its fingerprint."""
        first: dict[bytes, int] = {}
        fingerprints = (fingerprint for records in self._datasets for fingerprint in records.fingerprints)
        return np.array([first.setdefault(fingerprint, index) for index, fingerprint in enumerate(fingerprints)])

    def _iterate_tensors(self, indices: RecordIndices | None = None) -> Iterator[list[Tensor]]:
        """Yield the inputs at ascending `indices`, or of all rows, in batches."""
        start = 0
        for records in self._datasets:
            stop = start + len(records)
            selected = np.arange(start, stop) if indices is None else indices[(start <= indices) & (indices < stop)]
            yield from (_flatten_tensors(*batch) for batch in records.iterate_unpadded_inputs(selected - start))
            start = stop

    def _build_token_index(self, sample: list[list[Tensor]]) -> SequenceIndex | None:
        """Return None unless the inputs are token ids, with or without masks and lengths."""
        shapes = [
            leaf.shape for leaf in iterate_leaves(self._train.batch(np.array([0])).inputs) if isinstance(leaf, Tensor)
        ]
        paddings: dict[int, int | None] = {}
        for column, segments in enumerate(zip(*sample, strict=True)):
            values = torch.cat([segment.flatten() for segment in segments])
            if ((values == 0) | (values == 1)).all():
                continue
            if values.dtype not in TOKEN_DTYPES or sum(size > 1 for size in shapes[column]) > 1:
                return None
            mode = int(values.mode().values)
            is_padded = any(
                (segment[:, edge] == mode).all(1).any() for segment in segments for edge in (np.s_[:2], np.s_[-2:])
            )
            if any(segment.shape[1] > 1 for segment in segments):
                paddings[column] = mode if is_padded else None

        def iterate_rows() -> Iterator[list[int]]:
            for batch in self._iterate_tensors():
                for row in zip(*(batch[column].tolist() for column in paddings), strict=True):
                    segments = map(_strip_padding, row, paddings.values())
                    yield [token for segment in segments for token in segment]

        return SequenceIndex(zip(self._first_indices.tolist(), iterate_rows(), strict=True)) if paddings else None

    def _build_vector_index(self, sample: list[list[Tensor]]) -> VectorIndex:
        max_length = max(int(records.lengths.max()) for records in self._datasets)
        width = max(max_length, *(sum(tensor.shape[1] for tensor in batch) for batch in sample))

        def convert_batch(batch: list[Tensor]) -> Vectors:
            tensors = (
                torch.view_as_real(values_tensor).flatten(1) if values_tensor.is_complex() else values_tensor
                for values_tensor in batch
            )
            values = torch.cat([values_tensor.float() for values_tensor in tensors], 1).nan_to_num_(0.0, 0.0, 0.0)
            missing_count = width - values.shape[1]
            return (torch.nn.functional.pad(values, (0, missing_count)) if missing_count else values).numpy()

        def read_vectors(indices: RecordIndices) -> Vectors:
            order = indices.argsort()
            return np.concatenate(list(map(convert_batch, self._iterate_tensors(indices[order]))))[order.argsort()]

        vectors = np.concatenate(list(map(convert_batch, sample)))
        batches = map(convert_batch, self._iterate_tensors())
        return VectorIndex(vectors, batches, read_vectors, np.unique(self._first_indices))

    @cached_property
    def _index(self) -> SequenceIndex | VectorIndex | None:
        if self._texts is not None:
            rows = (row for columns in self._texts for row in zip(*columns, strict=True))
            return SequenceIndex((tuple(map(get_text_key, row)), split_words(" ".join(row))) for row in rows)
        value_count = sum(tensor.numel() for tensor in next(self._iterate_tensors(np.array([0]))))
        if value_count == 0:
            return None
        row_count = int(np.clip(math.ceil(MAX_SAMPLE_VALUES / value_count), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS))
        indices = np.sort(np.random.default_rng(0).choice(len(self._train), min(row_count, len(self._train)), False))
        sample = list(self._iterate_tensors(indices))
        return self._build_token_index(sample) or self._build_vector_index(sample)

    def find_among(self, query_indices: RecordIndices, candidates: RecordIndices) -> list[list[int]]:
        """Return each query's near duplicates among `candidates`. Call it inside `use_seed`."""
        queries = self._first_indices[query_indices].tolist()
        if self._index is not None and (new_queries := sorted(set(queries) - self._duplicates.keys())):
            matches = self._index.find_near_duplicates(np.array(new_queries))
            self._duplicates |= {
                query: set(self._first_indices[matches.get(query, [])].tolist()) for query in new_queries
            }
        duplicates = [self._duplicates.get(query, set()) - {query} for query in queries]
        members: dict[int, list[int]] = {first: [] for first_indices in duplicates for first in first_indices}
        for index in candidates[np.isin(self._first_indices[candidates], list(members))].tolist():
            members[int(self._first_indices[index])].append(index)
        return [sorted(index for first in first_indices for index in members[first]) for first_indices in duplicates]
