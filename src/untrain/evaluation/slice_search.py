"""Beam search for conjunctions of column conditions (a value, a range or a term) with excess errors.

A slice's score is the log-likelihood ratio of its error rate against the expected rate. After each slice is found, a
row's expected error becomes the mean over the rows in the same slices, so a redundant slice scores zero.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from untrain.tables.columns import TYPE_SAMPLE_SIZE, is_mostly_numeric, parse_numbers, to_strings
from untrain.tables.names import Indices, Mask, Matrix, extend_ngram, extract_terms, format_label

MAX_CATEGORY_VALUES = 200  # the most frequent of a column, so that a bin index fits in uint8
MAX_NGRAMS_PER_PHRASE = 10
CODE_PATTERN = r"^0\d|^-?\d{16,}$"  # 007 is not a quantity, and float64 would merge ids of 16 digits or more
MIN_NUMERIC_CODE = 1e15  # the smallest magnitude of a number that can match CODE_PATTERN
TAIL_QUANTILES = np.arange(0, 0.05, 0.005)
BIN_QUANTILES = np.sort([*TAIL_QUANTILES, *np.arange(0.05, 0.96, 0.025), *(1 - TAIL_QUANTILES[1:])])  # lower edges
RANGE_QUANTILES = np.array([0.02, 0.05, *np.arange(0.1, 1, 0.1), 0.95, 0.98])  # endpoints of two-sided ranges
BEAM_WIDTH, MAX_SLICES_PER_COLUMN_SET = 48, 3
MIN_SLICE_SCORE = -2.0  # after the complexity penalty; lenient, since a weak candidate costs the confirmation little
MAX_FEATURES = 100
MAX_ONE_HOT_CELLS = 1 << 25  # rows × bins


@dataclass(frozen=True)
class BinnedFeature:
    """Each row is in one bin, and each condition selects a subset of the bins."""

    bins: NDArray[np.integer[Any]]  # [rows]
    condition_masks: Mask  # [conditions, bins]
    describe_condition: Callable[[int], str]  # by index; only the conditions of a reported slice need their text


def _parse_ordered_values(column: "pd.Series[Any]") -> NDArray[Any] | None:
    """Return the column as quantities or as days, or None if it holds neither."""
    if column.dtype.kind in "iuf" and not (abs(values := parse_numbers(column)) >= MIN_NUMERIC_CODE).any():
        return values if is_mostly_numeric(column) else None  # formatting the numbers would dominate a wide table
    sample = to_strings(column.iloc[:TYPE_SAMPLE_SIZE])
    if pc.match_substring_regex(sample, r"^\d{4}-\d\d-\d\d").true_count > len(sample) / 2:
        days = pc.strptime(pc.utf8_slice_codeunits(to_strings(column), 0, 10), "%Y-%m-%d", "s", error_is_null=True)
        return np.asarray(days).astype("datetime64[D]")
    is_quantity = is_mostly_numeric(column) and not pc.match_substring_regex(sample, CODE_PATTERN).true_count
    return parse_numbers(column) if is_quantity else None


def compute_quantile_bins(column: "pd.Series[Any]", quantiles: Matrix) -> tuple[Indices, list[str], list[str]] | None:
    """Bin a numeric or date column, and format each bin's minimum and maximum. Missing values get an extra bin."""
    if (values := _parse_ordered_values(column)) is None:
        return None
    is_finite = np.isfinite(values)
    if len(ordered := np.sort(values[is_finite])) == 0:
        return None
    if len(lows := np.unique(ordered)) > len(quantiles):
        lows = np.unique(ordered[(quantiles * len(ordered) + 1e-6).astype(int)])
    highs = ordered[np.append(ordered.searchsorted(lows[1:]), len(ordered)) - 1]
    bins = np.where(is_finite, lows.searchsorted(values, "right") - 1, len(lows))
    if values.dtype.kind != "f":
        return bins, list(map(str, lows)), list(map(str, highs))
    edges = np.unique([lows, highs]).tolist()  # formatted with the fewest digits that keep them distinct
    digits = next((n for n in range(4, 17) if len({f"{edge:.{n}g}" for edge in edges}) == len(edges)), 17)
    names = [format_label(edge) if edge % 1 == 0 else f"{edge:.{digits}g}" for edge in np.append(lows, highs).tolist()]
    return bins, names[: len(lows)], names[len(lows) :]


def _build_range_feature(name: str, bins: Indices, lows: list[str], highs: list[str]) -> BinnedFeature:
    count = len(lows)  # also the index of the bin of missing values
    cdf = np.bincount(bins, minlength=count)[:count].cumsum() / np.sum(bins < count)
    cuts = range(count) if count <= 16 else np.unique(np.minimum(count, cdf.searchsorted(RANGE_QUANTILES) + 1)).tolist()
    simple_spans = (span for index in range(count) for span in ((0, index + 1), (index, count), (index, index + 1)))
    spans = np.array([*sorted({*combinations(cuts, 2), *simple_spans} - {(0, count)}), (count, count + 1)])

    def describe_span(index: int) -> str:
        start, stop = spans[index].tolist()
        if start == count:
            return f"{name} is missing"
        low, high = lows[start], highs[stop - 1]
        if low == high:
            return f"{name} = {low}"
        if start == 0:
            return f"{name} ≤ {high}"
        return f"{name} ≥ {low}" if stop == count else f"{name} from {low} to {high}"

    indices = np.arange(count + 1)
    return BinnedFeature(bins.astype(np.uint8), (spans[:, :1] <= indices) & (indices < spans[:, 1:]), describe_span)


def build_column_feature(name: str, column: "pd.Series[Any]", min_rows: int) -> BinnedFeature | None:
    if column.dtype != bool and (quantile_bins := compute_quantile_bins(column, BIN_QUANTILES)):
        return _build_range_feature(name, *quantile_bins)
    encoded = pc.utf8_trim_whitespace(to_strings(column)).dictionary_encode()
    codes = encoded.indices.to_numpy()
    counts = np.bincount(codes)
    most_frequent = np.argsort(-counts, kind="stable")[:MAX_CATEGORY_VALUES].tolist()
    frequent = [code for code in most_frequent if counts[code] >= min_rows]
    if not frequent or len(counts) == 1:
        return None
    bin_by_code = np.full(len(counts), len(frequent), np.uint8)
    bin_by_code[frequent] = np.arange(len(frequent))
    values = encoded.dictionary.take(frequent).to_pylist()
    descriptions = [f"{name} = {value}" if value else f"{name} is empty" for value in values]
    masks = np.eye(len(frequent), len(frequent) + 1, dtype=bool)
    return BinnedFeature(bin_by_code[codes], masks, descriptions.__getitem__)


@dataclass(frozen=True)
class TermIndex:
    """The distinct (row, term) pairs of a text column."""

    column: str
    cells: Any  # an Arrow array
    row_indices: Indices
    term_codes: Indices
    vocabulary: Any  # an Arrow array

    @classmethod
    def from_column(cls, name: str, column: "pd.Series[Any]") -> "TermIndex":
        cells = to_strings(column)
        row_indices, terms = extract_terms(cells)
        encoded = terms.dictionary_encode()
        term_count = max(1, len(encoded.dictionary))
        pairs = np.sort(row_indices * term_count + encoded.indices.to_numpy())
        rows, codes = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], term_count)
        is_nonempty = np.asarray(pc.utf8_length(encoded.dictionary))[codes] > 0
        return cls(name, cells, rows[is_nonempty], codes[is_nonempty], encoded.dictionary)

    def _count_rows(self, mask: Mask) -> Indices:
        return np.bincount(self.term_codes[mask[self.row_indices]], minlength=len(self.vocabulary))

    def find_enriched_terms(self, is_target: Mask, is_included: Mask, max_terms: int, min_rows: int) -> list[int]:
        """Return the codes of the terms that are over-represented in the target rows, by descending z-score."""
        observed, totals = self._count_rows(is_target & is_included), self._count_rows(is_included)
        expected = is_target[is_included].mean() * totals
        scores = np.where(totals >= min_rows, (observed - expected) / np.sqrt(totals + 1), 0)
        codes_by_phrase: dict[str, int] = {}  # overlapping n-grams of one phrase count once
        for code in np.argsort(-scores, kind="stable")[: MAX_NGRAMS_PER_PHRASE * max_terms].tolist():
            if scores[code] <= 0 or len(codes_by_phrase) == max_terms:
                break
            codes_by_phrase.setdefault(self.format_term(code), code)
        return list(codes_by_phrase.values())

    def format_term(self, code: int) -> str:
        if not (term := self.vocabulary[code].as_py()).isascii():
            term = extend_ngram(term, self.cells.take(self.row_indices[self.term_codes == code]))
        return f'"{term}"'

    def build_features(self, codes: list[int]) -> Iterator[BinnedFeature]:
        for code in codes:
            bins = np.zeros(len(self.cells), np.int8)
            bins[self.row_indices[self.term_codes == code]] = 1
            descriptions = [f"{self.column} contains {self.format_term(code)}"]
            yield BinnedFeature(bins, np.array([[False, True]]), descriptions.__getitem__)


@dataclass(frozen=True)
class SliceCandidate:
    description: str
    mask: Mask


def compute_expected_errors(errors: Mask, slices: Sequence[Mask]) -> NDArray[np.float64]:
    """Return, for each row, the error rate of the rows that belong to exactly the same slices."""
    pattern = sum((mask.astype(np.intp) << bit for bit, mask in enumerate(slices)), np.zeros(len(errors), np.intp))
    return (np.bincount(pattern, errors) / np.maximum(1, np.bincount(pattern)))[pattern]


def _compute_log_likelihood_ratio(size: Matrix, errors: Matrix, expected: Matrix) -> Matrix:
    errors, expected = np.maximum(errors, 1e-3), np.maximum(expected, 1e-3)
    correct, expected_correct = np.maximum(size - errors, 1e-3), np.maximum(size - expected, 1e-3)
    ratio = errors * np.log(errors / expected) + correct * np.log(correct / expected_correct)
    return np.where(errors > expected, ratio, -ratio)


class _BeamSearch:
    """A slice is a sorted tuple of indices into `conditions`, which lists (feature index, condition index) pairs."""

    def __init__(self, features: Sequence[BinnedFeature], rows: Indices, errors: Mask, min_rows: int) -> None:
        rows = rows[np.argsort(~errors[rows], kind="stable")]  # errors first, so that they are a contiguous block
        self.errors, self._min_rows = errors[rows], min_rows
        self._features, self._bins = features, [feature.bins[rows] for feature in features]
        self.conditions = [(i, j) for i, feature in enumerate(features) for j in range(len(feature.condition_masks))]
        self._feature_indices = np.array([feature_index for feature_index, _ in self.conditions])
        self._bin_offsets = np.cumsum([0, *(feature.condition_masks.shape[1] for feature in features)])
        self._one_hot = np.zeros((len(rows), self._bin_offsets[-1]), np.float32)  # [rows, bins]
        for offset, bins in zip(self._bin_offsets, self._bins, strict=False):
            self._one_hot[np.arange(len(rows)), offset + bins.astype(np.intp)] = 1
        self._masks: dict[int, Mask] = {}
        self._counts: dict[tuple[int, ...], Matrix] = {}  # by slice: the rows and errors in each bin

    def compute_mask(self, conditions: Sequence[int]) -> Mask:
        for index in set(conditions) - set(self._masks):
            feature, condition = self.conditions[index]
            self._masks[index] = self._features[feature].condition_masks[condition][self._bins[feature]]
        return np.logical_and.reduce([np.ones_like(self.errors), *(self._masks[index] for index in conditions)])

    def _score_extensions(self, beam: list[tuple[int, ...]], expected: Matrix) -> Matrix:
        """Return the score of each slice extended by each condition, as [beam, conditions]."""
        masks, error_count = np.array(list(map(self.compute_mask, beam)), np.float32), int(self.errors.sum())
        if uncached := [index for index, conditions in enumerate(beam) if conditions not in self._counts]:
            errors = masks[uncached, :error_count] @ self._one_hot[:error_count]
            counts = np.stack([errors + masks[uncached, error_count:] @ self._one_hot[error_count:], errors], 1)
            self._counts.update(zip((beam[index] for index in uncached), counts, strict=True))
        size, errors = np.stack([self._counts[conditions] for conditions in beam], 1)
        bin_sums = np.split(np.stack([size, errors, masks * expected @ self._one_hot]), self._bin_offsets[1:-1], axis=2)
        totals = [sums @ feature.condition_masks.T for sums, feature in zip(bin_sums, self._features, strict=True)]
        size, errors, expected_errors = np.concatenate(totals, 2)
        is_reused = (self._feature_indices[np.array(beam, np.intp)][..., None] == self._feature_indices).any(1)
        is_invalid = is_reused | (size < self._min_rows) | (size == masks.sum(1)[:, None])
        return np.where(is_invalid, -np.inf, _compute_log_likelihood_ratio(size, errors, expected_errors))

    def _select_beam(self, beam: list[tuple[int, ...]], scores: Matrix) -> list[tuple[int, ...]]:
        selected: list[tuple[int, ...]] = []
        counts_by_columns: Counter[frozenset[int]] = Counter()
        costs = -scores.ravel()
        shortlist = np.sort(costs.argpartition(min(40 * BEAM_WIDTH, len(costs) - 1))[: 40 * BEAM_WIDTH])
        for flat_index in shortlist[costs[shortlist].argsort(kind="stable")].tolist():
            parent, condition = divmod(flat_index, scores.shape[1])
            if len(selected) == BEAM_WIDTH or scores[parent, condition] == -np.inf:
                break
            child = tuple(sorted((*beam[parent], condition)))
            columns = frozenset(self.conditions[index][0] for index in child)
            if counts_by_columns[columns] < MAX_SLICES_PER_COLUMN_SET and child not in selected:
                selected.append(child)
                counts_by_columns[columns] += 1
        return selected

    def find_best_slice(self, expected: Matrix, depth: int) -> tuple[int, ...]:
        penalty = 0.7 * math.log(len(self.conditions) + 1)  # about the best condition's gain under the null hypothesis
        beam: list[tuple[int, ...]] = [()]
        best_slice, best_score = beam[0], MIN_SLICE_SCORE
        for length in range(1, depth + 1):
            scores = self._score_extensions(beam, expected)
            if not (beam := self._select_beam(beam, scores)):
                break
            if (score := float(scores.max()) - length * penalty) > best_score:
                best_slice, best_score = beam[0], score
        return best_slice


def select_features(features: Sequence[BinnedFeature], errors: Mask, rows: Indices) -> list[BinnedFeature]:
    """Return, in their original order, the MAX_FEATURES features with the highest-scoring single condition."""
    if len(features) <= MAX_FEATURES:
        return list(features)
    is_wrong, scores = errors[rows], []
    for feature in features:
        masks, bins = feature.condition_masks, feature.bins[rows]
        size, wrong = (masks @ np.bincount(bins, w, masks.shape[1]).astype(float) for w in (None, is_wrong))
        scores.append(float(_compute_log_likelihood_ratio(size, wrong, size * is_wrong.mean()).max()))
    return [features[index] for index in np.sort(np.argsort(scores)[-MAX_FEATURES:]).tolist()]


def compute_row_limit(features: Sequence[BinnedFeature]) -> int:
    bin_count = sum(feature.condition_masks.shape[1] for feature in features)
    return max(10_000, min(100_000, MAX_ONE_HOT_CELLS // max(1, bin_count)))


def search_slices(
    features: Sequence[BinnedFeature], errors: Mask, rows: Indices, depth: int, min_rows: int
) -> Iterator[SliceCandidate]:
    """Search only `rows`, and yield each slice as a mask over all rows."""
    if not features:
        return
    search = _BeamSearch(features, rows, errors, min_rows)
    previous: list[Mask] = []
    while best := search.find_best_slice(compute_expected_errors(search.errors, previous).astype(np.float32), depth):
        previous.append(search.compute_mask(best))
        conditions = [(features[feature], index) for feature, index in map(search.conditions.__getitem__, best)]
        mask = np.logical_and.reduce([feature.condition_masks[index][feature.bins] for feature, index in conditions])
        yield SliceCandidate(" and ".join(feature.describe_condition(index) for feature, index in conditions), mask)
