"""Estimate label noise from out-of-sample evidence: nearest neighbors, kernel ridge regression and boosted trees.

A row's true class k has the probability q(k) = softmax(Σ weight · evidence + bias), and is labeled y with probability
T[k, y]. Both are fitted by maximum likelihood. The noise rate is identifiable because label errors put a floor under
a label's probability, whereas model uncertainty vanishes as the evidence grows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from untrain.tables.features import MAX_TABULAR_FEATURES
from untrain.tables.names import Indices, Mask, Matrix

MAX_EXACT_SEARCH_ROWS, APPROXIMATE_CANDIDATES = 8000, 4000
PROJECTION_DIMENSIONS = 128
MAX_BLOCK_DISTANCES = 1 << 23
RIDGE_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
KERNEL_BLOCK_ROWS = 8192
MAX_TREE_CLASSES, MIN_TREE_ROWS, TREE_FOLDS = 12, 300, 4
TREE_PARAMETERS = {"max_iter": 30, "learning_rate": 0.15, "max_leaf_nodes": 12, "l2_regularization": 3}
MAX_NOISE_FIT_CELLS = 400_000  # rows × classes
EM_ITERATIONS = 12
NOISE_BIAS = 0.05  # evidence learned from noisy labels also explains them, so prefer more noise at equal likelihood
CLEAN_PRIOR_ROWS = 2.0  # pseudo-count of correct labels per class


def compute_squared_distances(first: Matrix, second: Matrix) -> Matrix:
    distances = first @ (-2 * second).T
    distances += np.einsum("ij,ij->i", second, second)
    distances += np.einsum("ij,ij->i", first, first)[:, None]
    return distances


@dataclass(frozen=True)
class Projection:
    """PCA in float32. Data with few enough features is only centered."""

    mean: Matrix
    axes: Matrix | None

    @classmethod
    def from_data(cls, x: Matrix, dimensions: int = PROJECTION_DIMENSIONS) -> "Projection":
        sample = x[:: max(1, len(x) // 10_000)]
        mean = sample.mean(0)
        if x.shape[1] <= dimensions:
            return cls(mean, None)
        from sklearn.utils.extmath import randomized_svd

        _, _, axes = randomized_svd(np.asarray(sample - mean, np.float32), dimensions, n_iter=2, random_state=0)
        return cls(mean, axes.T)

    def __call__(self, x: Matrix) -> Matrix:
        blocks = (np.asarray(block - self.mean, np.float32) for block in np.array_split(x, len(x) // 10_000 + 1))
        return np.concatenate([block if self.axes is None else block @ self.axes for block in blocks])


def _search_exact(queries: Matrix, x: Matrix, k: int) -> Indices:
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(algorithm="brute").fit(x).kneighbors(queries, min(k, len(x)), return_distance=False)


def _search_inverted_index(queries: Matrix, x: Matrix, k: int) -> Indices:
    """Search approximately, in only the k-means cells that are nearest to each query."""
    from sklearn.cluster import KMeans

    cell_count = int(np.sqrt(len(x)))
    kmeans = KMeans(cell_count, init="random", n_init=1, max_iter=8, random_state=0).fit(x[:: max(1, cell_count // 50)])
    cells = _search_exact(x, kmeans.cluster_centers_, 1)[:, 0]
    probes = _search_exact(queries, kmeans.cluster_centers_, max(8, APPROXIMATE_CANDIDATES // cell_count))
    boundaries = np.bincount(probes.ravel(), minlength=cell_count).cumsum()[:-1]
    best, neighbors = np.full((len(queries), k), np.inf, np.float32), np.zeros((len(queries), k), np.intp)
    for cell, query_rows in enumerate(np.split(probes.ravel().argsort(kind="stable") // probes.shape[1], boundaries)):
        if len(members := np.flatnonzero(cells == cell)) == 0:
            continue
        for rows in np.array_split(query_rows, len(query_rows) * len(members) // MAX_BLOCK_DISTANCES + 1):
            distances = np.hstack([best[rows], compute_squared_distances(queries[rows], x[members])])
            nearest = distances.argpartition(k - 1, axis=1)[:, :k]
            previous = np.take_along_axis(neighbors[rows], np.minimum(nearest, k - 1), 1)
            best[rows] = np.take_along_axis(distances, nearest, 1)
            neighbors[rows] = np.where(nearest < k, previous, members[np.maximum(0, nearest - k)])
    return neighbors


def find_nearest_neighbors(x: Matrix, k: int, queries: Matrix | None = None) -> tuple[Indices, Matrix]:
    """Return [queries, k] indices and distances, nearest first. Without `queries`, each row's nearest other rows."""
    queries, self_count = (x, 1) if queries is None else (queries, 0)
    search = _search_exact if len(queries) * len(x) <= MAX_EXACT_SEARCH_ROWS**2 else _search_inverted_index
    neighbors = search(queries, x, min(k + self_count, len(x)))
    # Recompute by subtraction, since the dot-product form cannot distinguish a tiny distance from 0.
    distances = np.stack([np.linalg.norm(x[column] - queries, axis=1) for column in neighbors.T], 1)
    if self_count:
        distances[neighbors == np.arange(len(x))[:, None]] = -1
    order = distances.argsort(1, kind="stable")[:, self_count:]
    return np.take_along_axis(neighbors, order, 1), np.maximum(0, np.take_along_axis(distances, order, 1))


@dataclass(frozen=True)
class OutOfFoldPredictions:
    scores: Matrix  # [rows, classes], each from a model that was not trained on that row
    predict: Callable[[Matrix], Matrix]  # the scores of new rows


def fit_kernel_ridge(x: Matrix, targets: Matrix, landmark_count: int, rng: np.random.Generator) -> OutOfFoldPredictions:
    """Fit on Nyström features. The squared loss is robust to label noise, and has closed-form leave-one-out scores."""
    landmarks = x[rng.permutation(len(x))[:landmark_count]]
    distances = compute_squared_distances(landmarks, landmarks)
    bandwidth = max(float(np.median(distances)), float(distances.mean()) / 10, 1e-30) * 0.7
    eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-distances / bandwidth).astype(float))
    is_nonzero, prior = eigenvalues > 1e-6 * eigenvalues[-1], targets.mean(0)
    whitening = (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).astype(np.float32)

    def compute_kernel(points: Matrix) -> Matrix:
        return np.exp(compute_squared_distances(points, landmarks) / -bandwidth)

    sample = rng.permutation(len(x))[: 4 * KERNEL_BLOCK_ROWS]
    gram, moments = np.zeros((is_nonzero.sum(),) * 2), np.zeros((is_nonzero.sum(), targets.shape[1]))
    for rows in np.array_split(sample, len(sample) // KERNEL_BLOCK_ROWS + 1):
        features = compute_kernel(x[rows]) @ whitening
        gram, moments = gram + features.T @ features, moments + features.T @ (targets[rows] - prior)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    basis, moments = whitening @ eigenvectors.astype(np.float32), eigenvectors.T @ moments

    def predict_loo(features: Matrix, y: Matrix, is_fitted: Mask | int, ridge: float) -> Matrix:
        inverse = (1 / (np.maximum(eigenvalues, 0) + ridge)).astype(np.float32)
        leverage = (is_fitted * np.minimum(0.999, features**2 @ inverse))[:, None]
        fitted = features @ (inverse[:, None] * moments).astype(np.float32)
        return prior + (fitted - leverage * (y - prior)) / (1 - leverage)

    tuning_x, tuning_y = compute_kernel(x[sample[:2000]]) @ basis, targets[sample[:2000]]
    ridge = min(RIDGE_PENALTIES, key=lambda r: float(np.sum((predict_loo(tuning_x, tuning_y, 1, r) - tuning_y) ** 2)))
    is_fitted = np.isin(np.arange(len(x)), sample)
    blocks = np.array_split(np.arange(len(x)), len(x) // KERNEL_BLOCK_ROWS + 1)
    results = [predict_loo(compute_kernel(x[rows]) @ basis, targets[rows], is_fitted[rows], ridge) for rows in blocks]
    scores = np.concatenate(results)
    return OutOfFoldPredictions(scores, lambda new: predict_loo(compute_kernel(new) @ basis, prior, 0, ridge))


def fit_boosted_trees(x: Matrix, y: Indices, class_count: int, rng: np.random.Generator) -> OutOfFoldPredictions | None:
    """Fit only on low-dimensional data. Unlike distances, trees are insensitive to irrelevant features."""
    if x.shape[1] > MAX_TABULAR_FEATURES or class_count > MAX_TREE_CLASSES or len(x) < MIN_TREE_ROWS:
        return None
    from sklearn.ensemble import HistGradientBoostingClassifier

    def predict_probabilities(model: HistGradientBoostingClassifier, points: Matrix) -> Matrix:
        probabilities = np.zeros((len(points), class_count))
        probabilities[:, model.classes_] = model.predict_proba(points)[:, : len(model.classes_)]
        return probabilities

    folds, scores, models = np.empty(len(y), np.intp), np.empty((len(y), class_count)), []
    folds[np.lexsort((rng.random(len(y)), y))] = np.arange(len(y)) % TREE_FOLDS
    for fold in range(TREE_FOLDS):
        rows = rng.permutation(np.flatnonzero(folds != fold))[:50_000]
        model = HistGradientBoostingClassifier(**TREE_PARAMETERS, early_stopping=False, random_state=0)
        models.append(model.fit(x[rows], y[rows]))
        scores[folds == fold] = predict_probabilities(model, x[folds == fold])
    return OutOfFoldPredictions(scores, lambda new: np.mean([predict_probabilities(model, new) for model in models], 0))


@dataclass(frozen=True)
class LabelNoiseModel:
    weights: Matrix  # [evidence sources]
    bias: Matrix  # [classes]
    transitions: Matrix  # [true class, label]

    def compute_class_probabilities(self, evidence: Matrix) -> Matrix:
        """Return q, from evidence of the shape [sources, rows, classes]."""
        return softmax(np.tensordot(self.weights.astype(evidence.dtype), evidence, 1) + self.bias, axis=1)

    def compute_posterior(self, evidence: Matrix, labels: Indices) -> Matrix:
        """Return the distribution of each row's true class, given the evidence and its label."""
        joint = self.compute_class_probabilities(evidence) * self.transitions.T[labels] + 1e-300
        return joint / joint.sum(1, keepdims=True)


def _build_transition_matrix(flip_rates: Matrix) -> Matrix:
    """Ignore the diagonal of `flip_rates`, and keep each class's noise below 0.5 so that classes cannot swap."""
    flips = flip_rates * (1 - np.eye(len(flip_rates)))
    flips *= np.minimum(1, 0.49 / np.maximum(1e-12, flips.sum(1, keepdims=True)))
    return flips + np.diag(1 - flips.sum(1))


def fit_noise_model(evidence: Matrix, labels: Indices, rng: np.random.Generator) -> LabelNoiseModel:
    source_count, _, class_count = evidence.shape
    rows = rng.permutation(len(labels))[: max(2000, MAX_NOISE_FIT_CELLS // class_count)]
    evidence, labels = evidence[:, rows], labels[rows]
    one_hot = np.eye(class_count)[labels]
    transitions = _build_transition_matrix(np.full((class_count, class_count), 0.2 / (class_count - 1)))
    theta = np.append(np.full(source_count, 3 / source_count), np.zeros(class_count))  # the weights, then the bias
    # A negative weight could recover a row's own label from how its fold differs from the others.
    bounds = [(0, None)] * source_count + [(None, None)] * class_count

    def build_model(theta: Matrix) -> LabelNoiseModel:
        return LabelNoiseModel(theta[:source_count], theta[source_count:], transitions)

    def compute_loss(theta: Matrix) -> tuple[float, Matrix]:
        q = build_model(theta).compute_class_probabilities(evidence)
        joint = q * transitions.T[labels]
        likelihoods = joint.sum(1, keepdims=True) + 1e-300
        delta = q - joint / likelihoods
        gradient = np.append(evidence.reshape(source_count, -1) @ delta.ravel().astype(evidence.dtype), delta.sum(0))
        return (theta @ theta / 2 - np.log(likelihoods).sum()) / len(rows), (gradient + theta) / len(rows)

    for _ in range(EM_ITERATIONS):
        q = build_model(theta).compute_class_probabilities(evidence)
        for _ in range(8):
            counts = transitions * ((q / np.einsum("ij,ij->i", q, transitions.T[labels])[:, None]).T @ one_hot)
            counts -= NOISE_BIAS * np.diag(counts.diagonal())
            mean_rate = (1 - counts.trace() / counts.sum()) / (class_count - 1)
            prior_rows = min(1 / max(mean_rate, 1e-12), 20 * class_count)  # shrinks each rate by one pseudo-error
            totals = counts.sum(1, keepdims=True) + prior_rows + CLEAN_PRIOR_ROWS
            transitions = _build_transition_matrix((counts + prior_rows * mean_rate) / totals + 1e-9)
        theta = minimize(compute_loss, theta, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 8}).x
    return build_model(theta)
