"""Leave-one-out values, U(all) − U(all but one), in closed form where one exists; and Cook's distance.

For least squares with leverage h and residual e, removing a row moves the coefficients by −(XᵀX + λ)⁻¹x · e / (1 − h).
Cook's distance is e²h / (p·s²·(1 − h)²), where p is the rank of the design matrix.
"""

import numpy as np

from untrain.tables.names import Matrix
from untrain.valuation.utility import Game, extract_logistic_model, extract_ridge_parameters, is_newton_faster

MAX_COEFFICIENTS = 5000  # the largest Hessian that is inverted
LEVERAGE_TOLERANCE = 1e-9  # a row with 1 − h below this determines a coefficient by itself


def _compute_whitening(design: Matrix, ridge: float) -> tuple[Matrix, float]:
    """Return W with Wᵀ(XᵀX + λ)W = I on the range of the design matrix, and the condition number there."""
    gram = design.T @ design + ridge * np.eye(design.shape[1])
    scales = 1 / np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
    eigenvalues, eigenvectors = np.linalg.eigh(gram * scales * scales[:, None])
    is_nonzero = eigenvalues > 1e-13 * max(eigenvalues[-1], 1e-300)
    whitening = scales[:, None] * eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
    return whitening, eigenvalues[-1] / eigenvalues[is_nonzero].min(initial=np.inf)


class LeastSquares:
    """A weighted ridge fit. Its hat matrix is basis · basisᵀ, plus 1 / n for the intercept."""

    def __init__(
        self, x: Matrix, y: Matrix, weights: Matrix | None = None, ridge: float = 0.0, *, intercept: bool = True
    ) -> None:
        mean_weights = (np.full(len(x), 1 / len(x)) if weights is None else weights / weights.sum()) * intercept
        design = np.subtract(x, x[0] * intercept, dtype=float)  # a constant column becomes exactly 0
        design -= (offsets := mean_weights @ design)
        self._feature_means, self._target_mean = x[0] * intercept + offsets, float(mean_weights @ y)
        target = y - self._target_mean
        if weights is not None:
            design, target = design * np.sqrt(weights)[:, None], target * np.sqrt(weights)
        whitening, condition = _compute_whitening(design, ridge)  # [features, rank]
        basis = design @ whitening  # [rows, rank]
        if condition > 1e6 and not ridge:  # the Gram matrix lost half of the digits, and a second pass restores them
            refinement, _ = _compute_whitening(basis, 0)
            whitening, basis = whitening @ refinement, basis @ refinement
        self._whitening, self._basis, self._coefficients = whitening, basis, target @ basis
        self._residuals = target - basis @ self._coefficients
        self._leverages = np.einsum("ij,ij->i", basis, basis) + mean_weights
        self._complements = np.where(self._leverages < 1 - LEVERAGE_TOLERANCE, 1 - self._leverages, np.nan)
        self.rank = basis.shape[1] + intercept

    def compute_cooks_distances(self) -> Matrix:
        """NaN where h is 1, and everywhere if the fit is perfect."""
        squares, n = self._residuals**2, len(self._residuals)
        if n <= self.rank or squares.sum() <= 1e-24 * self._coefficients @ self._coefficients:
            return np.full(n, np.nan)
        return squares * self._leverages / (self.rank * squares.sum() / (n - self.rank) * self._complements**2)

    def compute_leave_one_out(self, validation_x: Matrix, validation_y: Matrix) -> Matrix:
        """Return the increase in validation mean squared error without each row. NaN where h is 1."""
        queries, (n, width) = (validation_x - self._feature_means) @ self._whitening, self._basis.shape
        errors = validation_y - self._target_mean - queries @ self._coefficients
        basis = np.column_stack([self._basis, np.full(n, (self.rank - width) / n)])
        queries, steps = np.column_stack([queries, np.ones(len(queries))]), self._residuals / self._complements
        squared_shifts = np.einsum("ij,ij->i", basis @ (queries.T @ queries), basis)
        return (2 * steps * (basis @ (errors @ queries)) + steps**2 * squared_shifts) / len(queries)


def _approximate_logistic_values(game: Game) -> Matrix | None:
    if (model := extract_logistic_model(game.learner)) is None or len(np.unique(game.y)) < game.class_count:
        return None
    if (game.x.shape[1] + 1) * game.class_count > MAX_COEFFICIENTS:
        return None
    design, queries = model.build_design_matrix(game.x), model.build_design_matrix(game.validation_x)
    start = None if is_newton_faster(game.x.shape[1], game.class_count) else model.fit_initial_weights(design, game.y)
    weights = model.fit(design, game.y, game.class_count, start)
    blocks = model.predict_leave_one_out(design, game.y, weights, queries)
    utilities = np.concatenate([game.score_predictions(np.moveaxis(np.exp(log_p), 0, -1)) for log_p in blocks])
    values = game.score_predictions(model.predict_probabilities(weights, queries)) - utilities
    return np.where(np.bincount(game.y)[game.y] > 2, values, np.nan)  # one step is too inexact for a class of 2 rows


def compute_closed_form_values(game: Game) -> tuple[Matrix, str]:
    """Return the values, with NaN for each player that needs a refit, and a description of the computation."""
    if game.player_count == len(game.y) and np.array_equal(game.players, np.arange(game.player_count)):
        if game.class_count:
            if (values := _approximate_logistic_values(game)) is not None:
                return values, "one Newton step for each row"
        elif (ridge := extract_ridge_parameters(game.learner)) and game.x.shape[1] <= MAX_COEFFICIENTS:
            model = LeastSquares(game.x, game.y, ridge=ridge[0], intercept=ridge[1])
            return model.compute_leave_one_out(game.validation_x, game.validation_y), "the exact formula"
    return np.full(game.player_count, np.nan), "a fit without each"


def compute_refit_values(game: Game, players: list[int]) -> list[float]:
    return [game.full_utility - game.compute_utility(np.arange(game.player_count) != player) for player in players]
