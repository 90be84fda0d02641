"""Newton's method for scikit-learn's logistic regression objective: Σ log loss + alpha · ‖weights‖² / 2.

A warm start from a similar subset converges in two or three steps. The Hessian also approximates each leave-one-out
fit in one step, which scikit-learn's solvers do not expose.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from untrain.tables.names import Indices, Matrix

MAX_NEWTON_STEPS = 100
CONVERGENCE_TOLERANCE = 1e-7  # of the objective, per row
MAX_BLOCK_VALUES = 1 << 22


def compute_log_softmax(logits: Matrix) -> Matrix:
    """Normalize over the first axis. A single row holds the log-odds of the second of two classes."""
    if len(logits) == 1:
        first_class = -np.logaddexp(0, logits)
        return np.concatenate([first_class, first_class + logits])
    logits = logits - logits.max(0)
    return logits - np.log(np.exp(logits).sum(0))


@dataclass(frozen=True)
class NewtonLogistic:
    """Weights have the shape [outputs, features + 1], with one output for two classes and otherwise one per class."""

    alpha: float
    fit_intercept: bool

    def build_design_matrix(self, x: Matrix) -> Matrix:
        return np.column_stack([x, np.full(len(x), float(self.fit_intercept))])

    def _build_penalty(self, shape: tuple[int, ...]) -> Matrix:
        penalty = np.full(shape, self.alpha)
        penalty[:, -1] = 1e-8  # multinomial intercepts are identified only up to a constant
        return penalty

    def _compute_hessian(self, design: Matrix, p: Matrix, penalty: Matrix) -> Matrix:
        """`p` holds the probabilities, as [outputs, rows]."""
        if len(p) == 1:
            return design.T * (p * (1 - p)) @ design + np.diag(penalty[0])
        width, hessian = design.shape[1], np.diag(penalty.ravel())
        for start in range(0, len(design), step := max(1, MAX_BLOCK_VALUES // penalty.size)):
            rows = design[start : start + step]
            weighted = (p.T[start : start + step, :, None] * rows[:, None]).reshape(len(rows), -1)
            hessian -= weighted.T @ weighted
            for i, block in enumerate(np.split(rows.T @ weighted, len(p), axis=1)):
                hessian[i * width : (i + 1) * width, i * width : (i + 1) * width] += block
        return hessian

    def fit_initial_weights(self, design: Matrix, labels: Indices) -> Matrix:
        """Return a warm start from scikit-learn, for models so large that Newton steps are expensive."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(alpha=self.alpha, fit_intercept=self.fit_intercept, tol=1e-7, max_iter=500)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(design[:, :-1], labels)
        return np.column_stack([model.coef_, model.intercept_])

    def fit(self, design: Matrix, labels: Indices, class_count: int, initial_weights: Matrix | None = None) -> Matrix:
        outputs = 1 if class_count == 2 else class_count
        weights = np.zeros((outputs, design.shape[1])) if initial_weights is None else initial_weights
        one_hot, penalty = labels == np.arange(class_count)[:, None], self._build_penalty(weights.shape)

        def compute_objective(candidate: Matrix) -> tuple[float, Matrix]:
            log_p = compute_log_softmax(candidate @ design.T)
            return np.vdot(penalty * candidate, candidate) / 2 - np.vdot(log_p, one_hot), log_p

        objective, log_p = compute_objective(weights)
        for _ in range(MAX_NEWTON_STEPS):
            p = np.exp(log_p[-outputs:])
            gradient = (p - one_hot[-outputs:]) @ design + penalty * weights
            step = np.linalg.solve(self._compute_hessian(design, p, penalty), gradient.ravel()).reshape(weights.shape)
            if np.vdot(step, gradient) < CONVERGENCE_TOLERANCE * len(design):
                return weights - step
            while (trial := compute_objective(weights - step))[0] > objective and np.abs(step).max() > 1e-12:
                step = step / 2  # backtracking line search
            weights, (objective, log_p) = weights - step, trial
        return weights

    def predict_probabilities(self, weights: Matrix, design: Matrix) -> Matrix:
        return np.exp(compute_log_softmax(weights @ design.T)).T

    def predict_leave_one_out(self, design: Matrix, y: Indices, weights: Matrix, queries: Matrix) -> Iterator[Matrix]:
        """Yield blocks of log-probabilities, [classes, rows, queries], after one Newton step that removes each row."""
        (outputs, width), log_p = weights.shape, compute_log_softmax(weights @ design.T)
        p = np.exp(log_p[-outputs:])
        residuals = (p - (y == np.arange(len(log_p))[:, None])[-outputs:]).T  # [rows, outputs]
        inverse = np.linalg.inv(self._compute_hessian(design, p, self._build_penalty(weights.shape)))
        inverse = inverse.reshape(outputs, width, outputs * width).transpose(1, 0, 2).reshape(width, -1)
        size = max(1, MAX_BLOCK_VALUES // (outputs * max(outputs * width, len(queries))))
        for rows in np.split(np.arange(len(design)), range(size, len(design), size)):
            directions = (design[rows] @ inverse).reshape(len(rows), outputs, outputs, width)  # H⁻¹x for each output
            curvature = p.T[rows, :, None] * (np.eye(outputs) - p.T[rows, None])
            leverage = np.einsum("nabj,nj->nab", directions, design[rows])
            # The Woodbury identity removes the row's own term from the Hessian.
            steps = np.linalg.solve(np.eye(outputs) - curvature @ leverage, residuals[rows, :, None])[..., 0]
            yield compute_log_softmax((weights[:, None] + np.einsum("na,nabj->bnj", steps, directions)) @ queries.T)
