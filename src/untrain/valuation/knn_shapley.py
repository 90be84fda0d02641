"""Exact Shapley values for the utility U = matching labels among the K nearest neighbors / K (Jia et al., 2019).

With rows sorted by distance, m their matches and wᵢ = 1 / max(K, i): sᵢ = mᵢwᵢ − Σⱼ₌ᵢ₊₁ mⱼ(wⱼ₋₁ − wⱼ).
Equidistant rows get the mean over all of their permutations, so the values do not depend on the row order.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from untrain.tables.names import Indices, Mask, Matrix
from untrain.utils.progress import track_progress

MAX_BLOCK_DISTANCES = 1 << 26
CHUNK_ROWS = 4096  # training rows that are converted to float64 at once


def _iterate_distances(x: Matrix, queries: Matrix) -> Iterator[Matrix]:
    """Yield each query's squared distances, plus a constant that keeps them well above their rounding error."""
    center = np.median(x[:: max(1, len(x) // 256)], axis=0).astype(float)
    size = int(np.clip(MAX_BLOCK_DISTANCES // len(x), 1, 256))
    block, buffer = np.empty((min(size, len(queries)), len(x))), np.ones((min(CHUNK_ROWS, len(x)), x.shape[1] + 2))
    for query_start in range(0, len(queries), size):
        batch = queries[query_start : query_start + size] - center
        batch = np.column_stack([-2 * batch, np.ones(len(batch)), 2 * np.einsum("ij,ij->i", batch, batch) + 1e-300])
        for start in range(0, len(x), CHUNK_ROWS):
            rows = buffer[: len(x) - start]  # [x, ‖x‖², 1]
            centered = np.subtract(x[start : start + CHUNK_ROWS], center, out=rows[:, :-2])
            rows[:, -2] = np.einsum("ij,ij->i", centered, centered)
            np.matmul(batch, rows.T, out=block[: len(batch), start : start + CHUNK_ROWS])
        yield from block[: len(batch)]


def _compute_sorted_values(matches: Mask, ties: Indices, w: Matrix, w_decrements: Matrix) -> Matrix:
    """All arrays are in order of distance. `ties` lists each rank whose distance equals that of the next."""
    if len(ties) == 0:  # the sum changes only at a match, so evaluate it only there
        edges = np.concatenate([[0], matches.nonzero()[0], [len(w)]])
        match_ranks, tail_sums = edges[1:-1], np.zeros(len(edges) - 1)
        tail_sums[:-1] = -w_decrements[match_ranks[::-1]].cumsum()[::-1]
        values: Matrix = tail_sums.repeat(edges[1:] - edges[:-1])
        values[match_ranks] += w[match_ranks]
        return values
    equals_previous = np.zeros(len(w) + 1, bool)
    equals_previous[ties + 1] = True
    tied = np.flatnonzero(equals_previous[:-1] | equals_previous[1:])
    starts = np.flatnonzero(~equals_previous[tied])
    sizes = np.diff(starts, append=len(tied))
    match_counts, w_sums = (np.repeat(np.add.reduceat(a[tied], starts, dtype=float), sizes) for a in (matches, w))
    last, size = np.repeat(tied[starts + sizes - 1], sizes), np.repeat(sizes, sizes)
    match_rates = matches.astype(float)
    match_rates[tied], mean_w = match_counts / size, w_sums / size
    tail_sums = np.append((match_rates * w_decrements)[:0:-1].cumsum()[::-1], 0)
    values, is_match = matches * w - tail_sums, matches[tied]
    values[tied] = is_match * mean_w - tail_sums[last] - (match_counts - is_match) / (size - 1) * (mean_w - w[last])
    return values


def compute_knn_shapley(x: Matrix, y: Indices, queries: Matrix, query_labels: Indices, k: int) -> NDArray[np.float64]:
    n, totals = len(x), np.zeros(len(x))
    w = 1 / np.maximum(k, np.arange(1, n + 1))
    w_decrements = -np.diff(w, prepend=w[0])
    labels = y.astype(np.min_scalar_type(-max(y.max(), query_labels.max()) - 1))
    # `sort` is three times as fast as `argsort`, so each row's index replaces the lowest bits of its distance.
    index_bits, indices = max(12, n.bit_length()), np.arange(n)
    rows = zip(_iterate_distances(x, queries), query_labels.tolist(), strict=True)
    for distances, label in track_progress(rows, "Valuing", len(queries)):
        keys = distances.view(np.int64)
        keys &= -1 << index_bits
        keys |= indices
        distances.sort()
        ties = (keys[1:] - keys[:-1] < 2 << index_bits).nonzero()[0]
        order = np.bitwise_and(keys, (1 << index_bits) - 1, out=keys)
        np.add.at(totals, order, _compute_sorted_values(labels.take(order) == label, ties, w, w_decrements))
    return totals / len(queries)
