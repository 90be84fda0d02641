"""Slice discovery: search one half of the rows for slices with excess errors, and confirm them on the other half.

Columns are searched by `slice_search`, and embeddings by Domino (Eyuboglu et al., 2022), which fits a mixture by EM.
Each component is a diagonal Gaussian on the embedding times weighted categoricals on the error flag, the label and
the prediction. Rows are then assigned by their embedding alone: with the label and prediction, any component that
contains errors would confirm itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from untrain.errors import InputError, validate_seed
from untrain.evaluation.predictions import Predictions, parse_predictions
from untrain.evaluation.slice_search import (
    BinnedFeature,
    SliceCandidate,
    TermIndex,
    build_column_feature,
    compute_expected_errors,
    compute_row_limit,
    search_slices,
    select_features,
)
from untrain.results import ExtendedResult
from untrain.results.evaluation import SliceFinding
from untrain.stats.intervals import compute_fisher_p_value, estimate_proportion
from untrain.tables.columns import is_free_text, is_prose, is_scalar_column, to_strings
from untrain.tables.duplicates import compute_duplicate_group_ids, compute_duplicate_keys
from untrain.tables.features import fit_text_embedder
from untrain.tables.names import Indices, Mask, Matrix, is_row_id_column
from untrain.tables.readers import describe_row, describe_row_lowercase, find_column, read_table, to_plain_column

SIGNIFICANCE_LEVEL = 0.05
MAX_CANDIDATES = 10  # from the columns, and again from the embeddings
MIN_SLICE_ROWS, MAX_TERMS, MAX_EXAMPLES = 10, 40, 20
MIN_NOVELTY_Z_SCORE, MAX_JACCARD_OVERLAP = 2.5, 0.5  # relative to the slices that are already confirmed
PCA_DIMENSIONS, EM_ITERATIONS = 64, 20
COMPONENT_COUNTS = (25, 100)  # the larger mixture finds small regions
ERROR_WEIGHT, CLASS_WEIGHT = 10.0, 1.0
VARIANCE_PRIOR_ROWS = 10.0  # pseudo-count that shrinks a component's variances toward the pooled variances
MAX_MIXTURE_ROWS = 20_000
REGION_QUANTILES = np.array([0.005, 0.01, 0.015, 0.02, 0.03, 0.045, 0.07, 0.1, 0.15, 0.25])


def _reduce_dimensions(embeddings: Matrix, rows: Indices) -> Matrix:
    """Project onto the principal components of `rows`, scaled to a mean variance of 1."""
    mean = embeddings[rows].mean(0)
    sample = embeddings[rows] - mean
    variances, axes = np.linalg.eigh(sample.T @ sample)
    axes = axes[:, -PCA_DIMENSIONS:] / np.sqrt(max(1e-30, variances[-PCA_DIMENSIONS:].mean() / len(rows)))
    return (embeddings @ axes - mean @ axes).astype(np.float32)


def _fit_mixture(
    x: Matrix, is_wrong: Mask, class_codes: Sequence[Indices], component_count: int, seed: int
) -> tuple[Matrix, Matrix, Matrix]:
    """Return each component's means, variances and error rate. Half of the components are initialized on errors."""
    from sklearn.cluster import kmeans_plusplus
    from sklearn.metrics import pairwise_distances_argmin

    assignments, center_count = np.zeros(len(x), np.intp), 0
    for mask in (is_wrong, ~is_wrong):
        centers, _ = kmeans_plusplus(x[mask], max(1, min(component_count // 2, mask.sum() // 10)), random_state=seed)
        assignments[mask] = center_count + pairwise_distances_argmin(x[mask], centers)
        center_count += len(centers)
    responsibilities = np.eye(center_count, dtype=np.float32)[assignments]  # [rows, components]
    categoricals = [(is_wrong.astype(np.intp), ERROR_WEIGHT), *((codes, CLASS_WEIGHT) for codes in class_codes)]
    for _ in range(EM_ITERATIONS):
        sizes = responsibilities.sum(0)[:, None] + 1e-6  # M step
        means = responsibilities.T @ x / sizes
        scatter = np.maximum(0, responsibilities.T @ x**2 - sizes * means**2)
        variances = (scatter + VARIANCE_PRIOR_ROWS * scatter.sum(0) / len(x)) / (sizes + VARIANCE_PRIOR_ROWS) + 1e-3
        constants = np.log(sizes[:, 0]) - (np.log(variances) + means**2 / variances).sum(1) / 2  # E step
        log_joint = constants + x @ (means / variances).T - x**2 @ (0.5 / variances).T
        for codes, weight in categoricals:
            counts = np.array([np.bincount(codes, column) for column in responsibilities.T]).T + 0.1
            log_joint += weight * np.log(counts / counts.sum(0))[codes]
        log_joint -= log_joint.max(1, keepdims=True)
        log_joint -= np.log(np.exp(np.maximum(log_joint, -60)).sum(1, keepdims=True))
        responsibilities = np.exp(np.maximum(log_joint, -60))
    return means, variances, is_wrong @ responsibilities / responsibilities.sum(0)


def find_error_regions(
    embeddings: Matrix, errors: Mask, class_codes: Sequence[Indices], rows: Indices, seed: int
) -> Iterator[BinnedFeature]:
    """Fit Domino on `rows`, and yield nested neighborhoods of each component that consists mostly of errors."""
    rows, region_count = rows[:MAX_MIXTURE_ROWS], len(REGION_QUANTILES)
    x, is_wrong, class_codes = _reduce_dimensions(embeddings, rows), errors[rows], [y[rows] for y in class_codes]
    if is_wrong.all() or not is_wrong.any():
        return
    for component_count in COMPONENT_COUNTS:
        means, variances, error_rates = _fit_mixture(x[rows], is_wrong, class_codes, component_count, seed)
        for component in np.flatnonzero(error_rates > 0.5):
            # Rank by the component's own density: its posterior would shrink the region to the training errors.
            distances = (x - means[component]) ** 2 @ (1 / variances[component])
            bins = np.quantile(distances[rows], REGION_QUANTILES).searchsorted(distances).astype(np.int8)
            yield BinnedFeature(bins, np.tri(region_count, region_count + 1, dtype=bool), lambda _: "")


@dataclass(frozen=True, repr=False)
class Slice(ExtendedResult[SliceFinding], SliceFinding):
    """A confirmed slice, with all fields of `SliceFinding`.

    Attributes:
        rows: A boolean mask over the whole table.
    """

    rows: Mask = field(repr=False, compare=False)

    def __repr__(self) -> str:
        rates = f"{self.error_rate.value:.1%} wrong, against {self.elsewhere.value:.1%}"
        return f"<slice {self.description}: {self.size:,} rows, {rates}>"


@dataclass(frozen=True)
class SliceFinder:
    """The inputs of a slice search. The labels and predictions in `run` guide Domino."""

    table: pd.DataFrame
    text: str | None = None
    embeddings: Matrix | None = None
    run: Predictions | None = None
    depth: int = 3
    seed: int = 0
    has_explicit_columns: bool = False  # the user chose the columns, so id-like names are searched too

    def _find_duplicates(self, errors: Mask, included: Mask, columns: list[str], features: list[BinnedFeature]) -> Mask:
        """Mark repeats of an earlier row, which are not independent evidence. Matches due to chance do not count."""
        prose = [name for name in columns if name == self.text or is_prose(self.table[name])]
        match_rate = np.prod([np.sum((np.bincount(feature.bins) / len(included)) ** 2) for feature in features])
        if not prose and self.embeddings is None and match_rate * len(included) > 1:
            return np.zeros_like(included)
        keys = np.zeros(len(included), np.intp)
        if columns:
            keys = compute_duplicate_keys([self.table], columns, normalize=False)[0]
        if self.embeddings is not None:
            keys = keys + len(keys) * compute_duplicate_group_ids(self.embeddings)
        keys = pd.factorize(np.where(included, keys, -1))[0]
        is_repeat, counts = pd.Index(keys).duplicated() & included, np.bincount(keys)[keys]
        if prose:
            return is_repeat & np.any([np.asarray(pc.not_equal(to_strings(self.table[name]), "")) for name in prose], 0)
        is_always_wrong = (np.bincount(keys, errors)[keys] == counts)[errors & included & (counts > 1)]
        return is_repeat & (self.embeddings is not None or is_always_wrong.sum() > 0.9 * len(is_always_wrong))

    def _describe_region(self, mask: Mask, terms: TermIndex | None, errors: Mask) -> str:
        if terms and (codes := terms.find_enriched_terms(mask, np.ones_like(mask), max_terms=4, min_rows=3)):
            description = f"{terms.column} like {', '.join(map(terms.format_term, codes))}"
        else:
            rows = np.flatnonzero(mask & errors)
            vectors = self.embeddings[rows] if self.embeddings is not None else np.zeros((len(rows), 1))
            central_row = rows[np.linalg.norm(vectors - vectors.mean(0), axis=1).argmin()]
            description = f"rows like {describe_row_lowercase(self.table, central_row)}"
        if self.run is not None:
            counts = np.bincount(self.run.y_true[mask & self.run.is_labeled])
            if counts.max() > counts.sum() / 2:
                description += f", mostly labelled {self.run.classes[counts.argmax()]}"
        return description

    def _search_embeddings(self, errors: Mask, rows: Indices, terms: TermIndex | None) -> Iterator[SliceCandidate]:
        if (embeddings := self.embeddings) is None:
            texts = to_strings(self.table[self.text]).to_pylist()
            embeddings = fit_text_embedder([texts[row] for row in rows], PCA_DIMENSIONS)(texts)
        class_codes = [] if self.run is None else [self.run.y_true, self.run.y_pred]
        features = list(find_error_regions(embeddings, errors, class_codes, rows, self.seed))
        for candidate in islice(search_slices(features, errors, rows, 1, MIN_SLICE_ROWS), MAX_CANDIDATES):
            yield SliceCandidate(self._describe_region(candidate.mask, terms, errors), candidate.mask)

    def find_candidates(self, errors: Mask, is_included: Mask) -> tuple[list[SliceCandidate], Mask]:
        """Search a random half of the included rows. Return the candidates and the mask of the held-out half."""
        table, text, columns = self.table, self.text, list(self.table.columns)
        if not self.has_explicit_columns:
            columns = [name for name in columns if name == text or not is_row_id_column(name)]
        columns = [name for name in columns if is_scalar_column(table[name])]
        column_features = (build_column_feature(name, table[name], 2 * MIN_SLICE_ROWS) for name in columns)
        features = [feature for feature in column_features if feature]
        is_held_out = is_included & ~self._find_duplicates(errors, is_included, columns, features)
        shuffled_rows = np.random.default_rng(self.seed).permutation(np.flatnonzero(is_held_out))
        search_rows = shuffled_rows[: min(compute_row_limit(features), len(shuffled_rows) // 2)]
        is_held_out[search_rows] = False
        if len(search_rows) < 2 * MIN_SLICE_ROWS or not errors[search_rows].any():
            return [], is_held_out
        features = select_features(features, errors, search_rows)
        text_columns = [name for name in columns if name == text or is_free_text(table[name])]
        indexes = [TermIndex.from_column(name, table[name]) for name in sorted(text_columns, key=lambda c: c != text)]
        is_searched = np.bincount(search_rows, minlength=len(is_included)) > 0
        for index in indexes:
            features += index.build_features(index.find_enriched_terms(errors, is_searched, MAX_TERMS, MIN_SLICE_ROWS))
        slices = list(islice(search_slices(features, errors, search_rows, self.depth, MIN_SLICE_ROWS), MAX_CANDIDATES))
        if text is not None or self.embeddings is not None:
            slices += self._search_embeddings(errors, search_rows, indexes[0] if indexes else None)
        return slices, is_held_out

    def find_confirmed_slices(self, errors: Mask, is_included: Mask) -> tuple[list[Slice], Mask]:
        """Return the slices that pass Fisher's exact test, by descending error rate, and the held-out mask."""
        candidates, is_held_out = self.find_candidates(errors, is_included)
        is_wrong, rng = errors[is_held_out], np.random.default_rng(self.seed)
        total_errors = int(is_wrong.sum())
        slices: list[Slice] = []
        for candidate in candidates:
            in_slice, rows = candidate.mask[is_held_out], candidate.mask & is_included
            size, error_count = int(in_slice.sum()), int(is_wrong[in_slice].sum())
            p_value = min(1.0, len(candidates) * compute_fisher_p_value(error_count, size, total_errors, len(is_wrong)))
            previous = [confirmed.rows[is_held_out] for confirmed in slices]
            if p_value < SIGNIFICANCE_LEVEL and _is_novel_slice(in_slice, is_wrong, previous):
                rate = estimate_proportion(error_count, size)
                elsewhere = estimate_proportion(total_errors - error_count, len(is_wrong) - size)
                examples = sorted(rng.permutation(np.flatnonzero(rows & errors))[:MAX_EXAMPLES].tolist())
                finding = SliceFinding(candidate.description, int(rows.sum()), rate, elsewhere, p_value, examples)
                slices.append(Slice(**vars(finding), rows=candidate.mask))
        return sorted(slices, key=lambda confirmed: -(confirmed.error_rate.value or 0)), is_held_out


def _is_novel_slice(mask: Mask, is_wrong: Mask, previous: Sequence[Mask]) -> bool:
    if not previous:
        return True
    if any((mask & other).sum() > MAX_JACCARD_OVERLAP * (mask | other).sum() for other in previous):
        return False
    expected = compute_expected_errors(is_wrong, previous)[mask]
    return bool(is_wrong[mask].sum() - expected.sum() > MIN_NOVELTY_Z_SCORE * np.sqrt(expected @ (1 - expected) + 1))


def read_embeddings(source: Any, row_count: int) -> Matrix:
    try:
        values = np.asarray(source.to_numpy() if hasattr(source, "columns") else to_plain_column(source))
        values = np.asarray(np.stack(list(values)) if values.ndim == 1 else values, np.float32)
    except (ValueError, TypeError) as error:
        raise InputError(f"`embeddings` is not a numeric matrix ({error}). Pass one vector per row.") from error
    if values.ndim != 2 or len(values) != row_count:
        raise InputError(f"`embeddings` has the shape {values.shape}. Pass a vector for each of {row_count:,} rows.")
    if len(invalid_rows := np.flatnonzero(~np.isfinite(values).all(1))):
        raise InputError(f"{describe_row(None, invalid_rows[0])} has a non-finite embedding. Recompute it.")
    return values


def _read_errors(errors: ArrayLike) -> Mask:
    values = np.asarray(to_plain_column(errors))
    if len(invalid := np.flatnonzero(~pd.Series(values.ravel()).isin([True, False, 0, 1]).to_numpy())):
        row, value = describe_row(None, invalid[0]), values.ravel().tolist()[invalid[0]]
        raise InputError(f"`errors` must be one boolean per row, True for a wrong prediction. {row} has {value!r}.")
    if values.ndim != 1:
        raise InputError(f"`errors` must be one boolean per row, but has the shape {values.shape}.")
    return values.astype(bool)


def find_slices(
    table: Any,
    errors: ArrayLike,
    *,
    text: str | None = None,
    embeddings: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    predictions: ArrayLike | None = None,
    depth: int = 3,
    seed: int = 0,
) -> list[Slice]:
    """Discover slices of a table whose error rate is significantly higher than that of the other rows.

    Each slice is confirmed on held-out rows. If errors are random, the probability of any slice is at most 5%.

    Args:
        table: The columns to search, in any form that `read_table` accepts. May be None if `embeddings` is given.
        errors: One boolean per row, True where the prediction is wrong.
        text: A text column to embed and search with Domino. Every text column is also searched by its terms.
        embeddings: One vector per row, to search with Domino.
        labels: One label per row. With `predictions`, it guides Domino and describes its slices.
        predictions: One predicted class per row; required with `labels`.
        depth: The maximum number of conditions in a slice.
        seed: The seed of the split into searched and held-out rows.

    Returns:
        The confirmed slices, by descending error rate.

    Raises:
        InputError: There is nothing to search, the inputs differ in length, or an argument is invalid.
    """
    is_wrong = _read_errors(errors)
    if table is None and embeddings is None:
        raise InputError("There is nothing to search. Pass `table` or `embeddings`.")
    if not (isinstance(depth, int) and depth >= 1):
        raise InputError(f"depth={depth!r} is not a valid number of conditions. Pass an integer of at least 1.")
    frame = pd.DataFrame(index=range(len(is_wrong))) if table is None else read_table(table)
    run = None if labels is None and predictions is None else parse_predictions(labels, predictions)
    for name, rows in (("table", frame), ("labels", run)):
        if rows is not None and len(rows) != len(is_wrong):
            raise InputError(f"Got {len(is_wrong):,} errors for {len(rows):,} rows of `{name}`. Pass one per row.")
    vectors = None if embeddings is None else read_embeddings(embeddings, len(is_wrong))
    finder = SliceFinder(frame, text and find_column(frame, text), vectors, run, depth, validate_seed(seed))
    return finder.find_confirmed_slices(is_wrong, np.ones_like(is_wrong) if run is None else run.is_labeled)[0]
