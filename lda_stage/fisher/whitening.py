"""Shrinkage and factorization of the within-class correlation matrix, in the feature space or in the row space."""

from dataclasses import dataclass

import numpy as np

from lda_stage.errors import DataError
from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.rank import estimate_solver_noise, extract_scaled_submatrix
from lda_stage.fisher.row_space import is_wider_than_factor
from lda_stage.fisher.statistics import SMALL_FEATURE_COUNT, ScatterMatrix, compute_cholesky


@dataclass(frozen=True)
class CholeskyWhitener:
    """The inverse of the Cholesky factor L of the shrunk correlation matrix."""

    factor: np.ndarray  # (rank, rank) L
    shrinkage: float

    def whiten(self, vectors: np.ndarray) -> np.ndarray:
        """Return inv(L) @ `vectors` (rank, n_vectors)."""
        return _solve_lower_triangular(self.factor, vectors)

    def whiten_transposed(self, vectors: np.ndarray) -> np.ndarray:
        """Return inv(L') @ `vectors` (rank, n_vectors). Reversing both axes of L' makes it lower triangular."""
        return _solve_lower_triangular(self.factor.T[::-1, ::-1], vectors[::-1])[::-1]


@dataclass(frozen=True)
class RowSpaceWhitener:
    """The symmetric inverse square root of the shrunk correlation matrix (1 - s) Z' Z + s I.

    With Z Z' = U diag(e) U', the Woodbury identity equates it to (I - Z' U diag(g) U' Z) / sqrt(s), where
    g = (1 - s) / (t (t + sqrt(s))) and t = sqrt(s + (1 - s) e). Nothing is divided by an eigenvalue, which may be zero.
    """

    within: GramMatrix
    indices: np.ndarray  # (rank,)
    scales: np.ndarray  # (rank,)
    kernel_eigenvalues: np.ndarray  # (n_factor_rows,)
    kernel_eigenvectors: np.ndarray  # (n_factor_rows, n_factor_rows)
    shrinkage: float

    def whiten(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply `vectors` (rank, n_vectors) by the matrix."""
        root_shrinkage = np.sqrt(self.shrinkage)
        t = np.sqrt(self.shrinkage + (1 - self.shrinkage) * self.kernel_eigenvalues.clip(0))
        g = (1 - self.shrinkage) / (t * (t + root_shrinkage))
        row_products = self.within.multiply_standardized(self.indices, self.scales, vectors)
        coefficients = self.kernel_eigenvectors @ (g[:, None] * (self.kernel_eigenvectors.T @ row_products))
        return (vectors - self.within.multiply_transposed(self.indices, self.scales, coefficients)) / root_shrinkage

    whiten_transposed = whiten


def build_whitener(
    within: ScatterMatrix, indices: np.ndarray, scales: np.ndarray, shrinkage: float | str, n_samples: float
) -> CholeskyWhitener | RowSpaceWhitener:
    """Factorize the features `indices` (rank,) of `within`, divided by `scales` (rank,), under `shrinkage`.

    `shrinkage` may be "auto", which uses the degrees of freedom `n_samples`.
    """
    rank = len(indices)
    solver_noise = estimate_solver_noise(rank)
    if is_wider_than_factor(within, rank):
        kernel = within.compute_kernel(indices, scales)
        shrinkage = _resolve_shrinkage(shrinkage, kernel, rank, n_samples)
        if shrinkage < solver_noise:  # The correlation matrix is singular, so this is the smallest eigenvalue.
            raise _build_small_shrinkage_error(shrinkage)
        eigenvalues, eigenvectors = np.linalg.eigh(kernel)
        return RowSpaceWhitener(within, indices, scales, eigenvalues, eigenvectors, shrinkage)
    correlation = extract_scaled_submatrix(within, indices, scales)
    shrinkage = _resolve_shrinkage(shrinkage, correlation, rank, n_samples)
    correlation *= 1 - shrinkage
    np.fill_diagonal(correlation, 1.0)
    if 0 < shrinkage < solver_noise and np.linalg.eigvalsh(correlation)[0] < solver_noise:
        raise _build_small_shrinkage_error(shrinkage)
    return CholeskyWhitener(compute_cholesky(correlation), shrinkage)


def _resolve_shrinkage(shrinkage: float | str, products: np.ndarray, rank: int, n_samples: float) -> float:
    """Return `shrinkage`, or for "auto" the oracle approximating shrinkage.

    `products` is the (rank, rank) correlation matrix or its kernel, which have the same Frobenius norm. The formula is
    that of Chen, Wiesel, Eldar and Hero in scikit-learn's form, for a mean diagonal of 1.
    """
    if shrinkage != "auto":
        return float(shrinkage)
    mean_square = np.vdot(products, products) / rank**2
    denominator = (n_samples + 1) * (mean_square - 1 / rank)
    return float(min((mean_square + 1) / denominator, 1.0)) if denominator > 0 else 1.0


def _build_small_shrinkage_error(shrinkage: float) -> DataError:
    return DataError(
        f"fit.shrinkage {shrinkage:g} is too small to make W invertible. Increase fit.shrinkage, or set it to auto."
    )


def _solve_lower_triangular(lower: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Return inv(`lower`) @ `right_hand_side`, for the shapes (rank, rank) and (rank, n_columns).

    The two solvers round differently, so changing the threshold between them would change `model_id`.
    """
    if len(lower) <= SMALL_FEATURE_COUNT:
        return np.linalg.solve(lower, right_hand_side)
    from scipy.linalg import solve_triangular

    return solve_triangular(lower, right_hand_side, lower=True, check_finite=False)
