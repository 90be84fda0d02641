"""Whether training inputs derive from certain records by noise, a cast or a rescaling of each feature.

Where the data has local intrinsic dimension m, an unrelated input is within a fraction r of the distance from a record
to its nearest neighbor with probability about r^m. Half of Hill's estimate stands for m, which allows for its error.

Near duplicates among numeric inputs: the same record after noise, a cast or lossy compression.

No fixed distance separates them from ordinary neighbours, which are arbitrarily close in dense or low-dimensional
data. But where the data has local intrinsic dimension m, an ordinary neighbour is within a fraction r of the distance
to the k-th next one with probability about k · r^m. A neighbour is a near duplicate if that probability is negligible
and its distance is also small against the spread of the data. m is Hill's estimate from the next neighbours,
or more where the difference to the neighbour leaves the subspace that those span, as noise does.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

Vectors = NDArray[np.float32]  # [rows, coordinates]
Indices = NDArray[np.int64]

SKETCH_DIMENSION = 16
NEIGHBOUR_COUNT, WINDOW_LENGTH, REFERENCE_RANK = 64, 32, 8
MAX_PROBABILITY, MAX_RATIO = 1e-5, 0.4
MAX_BASIS_SIZE, MIN_RESIDUAL = 10, 0.3
# Distances are fractions of the root mean square distance from the mean.
MAX_DISTANCE, MAX_GROUP_DISTANCE, ROUNDING_DISTANCE = 0.2, 0.02, 1e-4
MAX_LOSSY_COPIES = 4  # a larger group beyond MAX_GROUP_DISTANCE is a cluster
DENSE_COORDINATE_COUNT = 20  # where neighbours differ in fewer coordinates, they are also equal in many by chance
QUERY_BATCH_SIZE = 4096
MAX_READ_VALUES = 1 << 22  # of the candidates of several queries, which are read together


def _is_half_precision_cast(first: Vectors, second: Vectors) -> NDArray[np.bool_]:
    """Return whether each row of `second` is `first` [1, coordinates] rounded to 16 bits, or the reverse."""
    query, candidates = torch.from_numpy(first), torch.from_numpy(second)
    is_cast = torch.zeros(len(candidates), dtype=torch.bool)
    for dtype in (torch.float16, torch.bfloat16):
        is_cast |= (query.to(dtype).float() == candidates).all(1) | (candidates.to(dtype).float() == query).all(1)
    return is_cast.numpy()


def _is_outside_subspace(difference: Vectors, basis: Vectors) -> bool:
    projection = np.linalg.lstsq(basis.T, difference)[0] @ basis
    return bool(np.linalg.norm(difference - projection) > MIN_RESIDUAL * np.linalg.norm(difference))


def _is_isolated(differences: Vectors, distances: NDArray[np.float64], changed_counts: Indices) -> bool:
    """Return whether the first neighbour is too close to be ordinary, given those that follow it.

    `distances` is ascending, and `changed_counts` gives the number of coordinates in which each neighbour differs.
    """
    window = distances[1:]
    if len(window) < 2 or distances[0] == 0:
        return bool(distances[0] == 0)
    rank = min(REFERENCE_RANK, len(window))
    if (ratio := distances[0] / window[rank - 1]) > MAX_RATIO:
        return False
    required_dimension = math.log(MAX_PROBABILITY / rank) / math.log(ratio)
    if (typical_count := np.median(changed_counts[1:])) < DENSE_COORDINATE_COUNT:
        if changed_counts[0] > 2 * typical_count + 4:  # noise on discrete data changes coordinates that others share
            return True
        if changed_counts[0] < required_dimension:
            return False
    if required_dimension <= max(2.0, 1 / max(1e-9, np.log(window[-1] / window[:-1]).mean())):
        return True
    basis_size = int(min(MAX_BASIS_SIZE, typical_count // 2, len(window)))
    return required_dimension <= basis_size and _is_outside_subspace(differences[0], differences[1 : 1 + basis_size])


def _estimate_weights(sample: Vectors) -> Vectors:
    """Return the factors that give coordinates a common scale, and `sample` a total variance of 1."""
    deviations, ranges = sample.std(0, dtype=np.float64), np.ptp(sample, 0)
    if not ranges.any():
        return np.ones(sample.shape[1], np.float32)
    scales = np.ones_like(deviations)
    if np.median(ranges) < ranges.max() / 2:  # else the coordinates share a unit, as pixels do
        # The floor keeps noise in nearly constant coordinates from dominating.
        scales = np.maximum(deviations, np.quantile(deviations[ranges > 0], 0.5, method="lower"))
    return np.asarray(1 / scales / np.linalg.norm(deviations / scales), np.float32)


class VectorIndex:
    """Holds `SKETCH_DIMENSION` principal components of each row. Candidates are then compared in full.

    Args:
        sample: Some of the rows, from which scales and components are estimated.
        batches: All rows, in order.
        read_vectors: Returns the rows at the given indices.
        indices: The rows to search, which are distinct.
    """

    def __init__(
        self, sample: Vectors, batches: Iterable[Vectors], read_vectors: Callable[[Indices], Vectors], indices: Indices
    ) -> None:
        self._read_vectors, self._indices = read_vectors, indices
        self._mean, self._weights = sample.mean(0), _estimate_weights(sample)
        self._projection = None
        if sample.shape[1] > SKETCH_DIMENSION:
            components = randomized_svd(self._normalize(sample), SKETCH_DIMENSION, n_iter=2, random_state=0)[2].T
            self._projection = self._weights[:, None] * components
        self._sketches = np.concatenate([self._project(batch) for batch in batches])
        self._tree = KDTree(self._sketches[indices], balanced_tree=False)

    def _normalize(self, vectors: Vectors) -> Vectors:
        return np.asarray((vectors - self._mean) * self._weights)

    def _project(self, vectors: Vectors) -> Vectors:
        if self._projection is None:
            return np.nan_to_num(self._normalize(vectors))
        return np.asarray(np.nan_to_num((vectors - self._mean) @ self._projection))

    def _compare_in_full(self, query: int, candidates: Indices, vectors: Vectors) -> Indices:
        """`vectors` are the rows of `query` and then of `candidates`."""
        differences = (vectors[1:] - vectors[0]) * self._weights
        distances = np.linalg.norm(differences, axis=1).astype(np.float64)
        order = distances.argsort(kind="stable")
        differences, distances = differences[order], distances[order]
        changed_counts = np.count_nonzero(differences, axis=1)
        is_duplicate = (distances <= ROUNDING_DISTANCE) & (changed_counts >= DENSE_COORDINATE_COUNT)
        if distances[0] <= MAX_GROUP_DISTANCE:
            is_duplicate |= _is_half_precision_cast(vectors[:1], vectors[1:])[order]
        for rank in range(min(len(distances), NEIGHBOUR_COUNT - WINDOW_LENGTH)):
            if distances[rank] > (MAX_DISTANCE if rank < MAX_LOSSY_COPIES else MAX_GROUP_DISTANCE):
                break
            window = slice(rank, rank + 1 + WINDOW_LENGTH)
            if _is_isolated(differences[window], distances[window], changed_counts[window]):
                # Closer copies are not isolated, as this one follows them. Ordinary neighbours change fewer values.
                is_duplicate[: rank + 1] |= 2 * changed_counts[: rank + 1] >= changed_counts[rank]
        if is_duplicate.all() and len(candidates) == NEIGHBOUR_COUNT:  # there are more than one query returns
            nearby = self._indices[self._tree.query_ball_point(self._sketches[query], ROUNDING_DISTANCE)]
            return np.union1d(candidates, nearby[nearby != query])
        return np.asarray(candidates[order[is_duplicate]])

    def _compare_batch(self, queries: Indices, neighbours: Indices) -> dict[int, Indices]:
        """`neighbours` is [queries, count]. A read has a fixed cost, which would dominate for short rows."""
        duplicates, size = {}, max(1, MAX_READ_VALUES // (neighbours.shape[1] * len(self._mean)))
        for start in range(0, len(queries), size):
            chunk = slice(start, start + size)
            indices = np.union1d(queries[chunk], neighbours[chunk])
            vectors = self._read_vectors(indices)
            for query, row in zip(queries[chunk].tolist(), neighbours[chunk], strict=True):
                candidates = row[row != query]
                rows = indices.searchsorted(np.append(query, candidates))
                duplicates[query] = self._compare_in_full(query, candidates, vectors[rows])
        return duplicates

    def find_near_duplicates(self, queries: Indices) -> dict[int, Indices]:
        """Return the near duplicates of those `queries` that may have any. Each query is one of `indices`."""
        duplicates: dict[int, Indices] = {}
        count = min(NEIGHBOUR_COUNT + 1, len(self._indices))
        for start in range(0, len(queries) if count > 1 else 0, QUERY_BATCH_SIZE):
            batch = queries[start : start + QUERY_BATCH_SIZE]
            # A projection never increases a distance. The nearest row is the query itself.
            nearest = self._tree.query(self._sketches[batch], 2, distance_upper_bound=MAX_DISTANCE)[0][:, 1]
            batch = batch[np.isfinite(nearest)]
            nearest = nearest[np.isfinite(nearest)]
            reference_count = min(REFERENCE_RANK + MAX_LOSSY_COPIES + 1, count)
            reference = self._tree.query(self._sketches[batch], [reference_count])[0][:, 0]
            batch = batch[nearest <= np.maximum(MAX_RATIO * reference, MAX_GROUP_DISTANCE)]
            duplicates |= self._compare_batch(batch, self._indices[self._tree.query(self._sketches[batch], count)[1]])
        return duplicates


NEIGHBOR_COUNT, MAX_DIMENSION = 16, 20
MIN_DIFFERING_FEATURES = 4  # with fewer, an augmentation such as dropout can turn the neighbor into the record
MAX_DISTANCE_RATIO, SIGNIFICANCE_LEVEL = 0.5, 1e-3


def _standardize(rows: Tensor, reference: Tensor) -> Tensor:
    deviations = reference.std(0)
    return (rows - reference.mean(0)) / deviations.where(deviations > 0, torch.inf)


def _has_close_input(inputs: Tensor, excluded: Tensor, included: Tensor) -> bool:
    spacings, neighbors = torch.cdist(excluded, included).topk(NEIGHBOR_COUNT, largest=False)  # [excluded, neighbors]
    dimensions = (1 / (spacings[:, -1:] / spacings[:, :-1]).log().mean(1)).clamp_max(MAX_DIMENSION)
    ratios = torch.cdist(excluded, inputs).amin(1) / spacings[:, 0]
    chance_counts = ratios ** (dimensions / 2) * len(excluded) * max(1, len(inputs) / len(included))
    is_distinct = (excluded != included[neighbors[:, 0]]).sum(1) >= MIN_DIFFERING_FEATURES
    return bool((is_distinct & (ratios < MAX_DISTANCE_RATIO) & (chance_counts < SIGNIFICANCE_LEVEL)).any())


def has_derived_input(inputs: Tensor, excluded: Tensor, included: Tensor) -> bool:
    """Return whether one of `inputs` is too close to an `excluded` record to derive from the `included` ones.

    Each is [rows, features].
    """
    if min(len(inputs), len(included)) < NEIGHBOR_COUNT:
        return False
    inputs, excluded, included = (rows.double().nan_to_num(0, 0, 0) for rows in (inputs, excluded, included))
    return _has_close_input(inputs, excluded, included) or _has_close_input(
        _standardize(inputs, inputs), _standardize(excluded, included), _standardize(included, included)
    )
