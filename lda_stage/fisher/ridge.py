"""Ridge regression of class targets on a sample, with penalties selected by leave-one-out error.

Regression on class indicators has the same solution space as LDA (Hastie, Buja and Tibshirani 1995), so a penalty that
is selected here applies unchanged to the diagonal of W.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lda_stage.fisher.statistics import compute_cholesky, compute_gram

# The fraction of each diagonal element always added as a ridge. The value exceeds the error of float32 products.
RELATIVE_RIDGE = 1e-4
_MAX_VALIDATION_ROWS = 3000


@dataclass(frozen=True)
class RidgeProblem:
    """A weighted least-squares problem. Its rows are centered, and multiplied by the square roots of their weights."""

    design: np.ndarray  # (n_rows, n_columns) float32
    targets: np.ndarray  # (n_rows, n_targets) float32
    gram: np.ndarray  # (n_columns, n_columns)
    moments: np.ndarray  # (n_columns, n_targets)
    weights: np.ndarray  # (n_rows,)

    @classmethod
    def from_rows(cls, columns: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> RidgeProblem:
        """Return the problem of `columns` (n_rows, n_columns), which is overwritten, and `weights` (n_rows,)."""
        design = _center_and_weight_rows(columns, weights)
        targets = _center_and_weight_rows(targets.copy(), weights)
        return cls(design, targets, compute_gram(design).astype(np.float64), design.T @ targets, weights)

    def select_columns(self, column_indices: np.ndarray) -> RidgeProblem:
        """Return the problem restricted to `column_indices` and to the rows that `select_penalties` uses."""
        design = self.design[:_MAX_VALIDATION_ROWS, column_indices]
        gram = self.gram[np.ix_(column_indices, column_indices)]
        return RidgeProblem(design, self.targets, gram, self.moments[column_indices], self.weights)

    def solve(self, penalties: np.ndarray, excluded_row_count: int) -> np.ndarray:
        """Return the (n_columns, n_targets) coefficients, fitted without the first `excluded_row_count` rows."""
        from scipy.linalg import cho_solve

        excluded_rows = self.design[:excluded_row_count]
        moments = self.moments - excluded_rows.T @ self.targets[:excluded_row_count]
        factor = self._factorize(self.gram - compute_gram(excluded_rows), penalties)
        return cho_solve((factor, True), moments, check_finite=False)

    def select_penalties(
        self, candidates: Sequence[np.ndarray], row_count: int, tolerance: float, by_ranking: bool = False
    ) -> np.ndarray:
        """Return the first of `candidates` whose error is within `tolerance` standard errors of the lowest.

        Each candidate is (n_columns,). The errors are computed on the first `row_count` rows: squared errors or,
        with `by_ranking` and two classes, 1 minus the ROC AUC.
        """
        residuals = np.array([self.compute_leave_one_out_residuals(penalties, row_count) for penalties in candidates])
        if by_ranking and self.targets.shape[1] == 2:
            errors = np.array([self._compute_ranking_errors(candidate[:, 0]) for candidate in residuals])
            tolerance *= 2  # Each misordered pair counts in both of its rows.
        else:
            errors = (residuals**2).sum(axis=2)
        excess_errors = errors - errors[errors.sum(axis=1).argmin()]
        is_acceptable = excess_errors.sum(axis=1) <= tolerance * np.sqrt(errors.shape[1]) * excess_errors.std(axis=1)
        return candidates[is_acceptable.argmax()]

    def select_groups(self, groups: Sequence[np.ndarray], penalties: np.ndarray, count: int) -> list[int]:
        """Return the indices of up to `count` of `groups`, each an array of column indices, by forward selection.

        A group's gain is the reduction of the squared error minus twice its expected value for pure noise.
        """
        ridge = penalties + RELATIVE_RIDGE * self.gram.diagonal()
        gram = self.gram + np.diag(ridge)
        moments = self.moments.astype(np.float64)
        squared_error = float((self.targets**2).sum())

        def compute_gain(group_index: int) -> float:
            columns = groups[group_index]
            inverse = np.linalg.inv(gram[np.ix_(columns, columns)])
            degrees_of_freedom = max(len(columns) - inverse.diagonal() @ ridge[columns], 0)
            noise = degrees_of_freedom * squared_error / len(self.design)
            return (moments[columns] * (inverse @ moments[columns])).sum() - 2 * noise

        remaining_indices = list(range(len(groups)))
        selected_indices = []
        for _ in range(min(count, len(groups))):
            selected_indices.append(max(remaining_indices, key=compute_gain))
            remaining_indices.remove(selected_indices[-1])
            columns = groups[selected_indices[-1]]
            factor = np.linalg.cholesky(gram[np.ix_(columns, columns)])
            whitened_gram = np.linalg.solve(factor, gram[columns])
            whitened_moments = np.linalg.solve(factor, moments[columns])
            squared_error -= (whitened_moments**2).sum()
            moments -= whitened_gram.T @ whitened_moments
            gram -= compute_gram(whitened_gram)
        return selected_indices

    def compute_leave_one_out_residuals(self, penalties: np.ndarray, row_count: int) -> np.ndarray:
        """Return the (n_rows, n_targets) residuals of up to `row_count` first rows, each fitted without that row."""
        from scipy.linalg import solve_triangular

        row_count = min(row_count, _MAX_VALIDATION_ROWS)
        factor = self._factorize(self.gram.copy(), penalties).astype(np.float32)
        whitened_rows = solve_triangular(factor, self.design[:row_count].T, lower=True, check_finite=False)
        whitened_moments = solve_triangular(factor, self.moments, lower=True, check_finite=False)
        leverages = np.einsum("ij,ij->j", whitened_rows, whitened_rows) + 1 / len(self.targets)
        residuals = self.targets[:row_count] - whitened_rows.T @ whitened_moments
        return residuals / np.maximum(1 - leverages, 1e-3)[:, None]

    def _compute_ranking_errors(self, residuals: np.ndarray) -> np.ndarray:
        """Return each row's weighted fraction of misordered pairs with the other class (DeLong et al. 1988).

        `residuals` (n_rows,) are the residuals of the first target in the first rows.
        """
        targets = self.targets[: len(residuals), 0]
        weights = self.weights[: len(residuals)]
        predictions = (targets - residuals) / np.sqrt(weights)
        errors = np.zeros(len(residuals))
        for sign in (1, -1):
            is_own = sign * targets > 0
            if is_own.any() and not is_own.all():
                other_predictions = sign * predictions[~is_own]
                order = other_predictions.argsort()
                fractions = np.append(0, weights[~is_own][order].cumsum()) / weights[~is_own].sum()
                ranks = np.searchsorted(other_predictions[order], sign * predictions[is_own])
                errors[is_own] = (1 - fractions[ranks]) * weights[is_own] / weights[is_own].sum()
        return errors

    def _factorize(self, gram: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        gram[np.diag_indices_from(gram)] += penalties + RELATIVE_RIDGE * self.gram.diagonal()
        return compute_cholesky(gram)


def _center_and_weight_rows(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    columns -= (weights / weights.sum()).astype(np.float32) @ columns
    columns *= np.sqrt(weights).astype(np.float32)[:, None]
    return columns
