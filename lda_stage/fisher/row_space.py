"""The null space of a within-class scatter W = Z' Z whose factor Z has fewer rows than columns.

It has nearly as many dimensions as there are features, so no basis of it is formed.
"""

from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.statistics import ScatterMatrix

# A column is significant from this fraction of the largest value. It is not a round number, so that ratios in real data
# do not tie with it.
MIN_SIGNIFICANT_FRACTION = 0.0123


def is_wider_than_factor(within: ScatterMatrix, n_used: int) -> TypeGuard[GramMatrix]:
    """Return whether a submatrix of `n_used` features is larger than the kernel, and so must not be formed."""
    return isinstance(within, GramMatrix) and n_used > within.n_factor_rows


@dataclass(frozen=True)
class ImplicitNullSpace:
    """The directions in which Z' Z is at most 1, represented by their orthogonal complement."""

    range_basis: np.ndarray  # (n_used, n_range) orthonormal columns

    def find_separating_directions(self, deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the eigenvalues and the (n_used, n_classes) eigenvectors of B restricted to the null space.

        `deviations` (n_classes, n_used) is the factor of B. B is zero in all other null directions.
        """
        projected_deviations = deviations.T
        for _ in range(2):  # The second projection removes the rounding error of the first.
            projected_deviations = projected_deviations - self.range_basis @ (self.range_basis.T @ projected_deviations)
        directions, singular_values, _ = np.linalg.svd(projected_deviations, full_matrices=False)
        return singular_values**2, directions

    def find_redundant_columns(
        self, retained_directions: np.ndarray, to_standardized: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted columns to drop, and the (n_used, 1) norm of each column's loadings on the null space.

        The null space excludes `retained_directions` (n_used, n), and is scaled by `to_standardized` (n_used, 1). As in
        the dense solver, the last column with a significant loading is dropped until no null direction is left.
        """
        basis = np.linalg.qr(np.hstack([self.range_basis, retained_directions]) / to_standardized).Q
        loadings = np.sqrt(_compute_squared_loadings(basis))[:, None]
        remaining_columns = np.arange(len(basis))
        while len(remaining_columns) > basis.shape[1]:
            squared_loadings = _compute_squared_loadings(basis)
            stop = np.flatnonzero(squared_loadings >= MIN_SIGNIFICANT_FRACTION * squared_loadings.max())[-1] + 1
            dropped_slice = slice(stop - _count_droppable_columns(basis, stop), stop)
            remaining_columns = np.delete(remaining_columns, dropped_slice)
            basis = np.linalg.qr(np.delete(basis, dropped_slice, axis=0)).Q
        return np.delete(np.arange(len(loadings)), remaining_columns), loadings


def find_implicit_null_space(within: GramMatrix, indices: np.ndarray, noise_scales: np.ndarray) -> ImplicitNullSpace:
    """Return the null space of `within` on `indices` (n_used,), in units of `noise_scales` (n_used,)."""
    eigenvalues, eigenvectors = np.linalg.eigh(within.compute_kernel(indices, noise_scales))
    exceeds_noise = eigenvalues > 1
    coefficients = eigenvectors[:, exceeds_noise] / np.sqrt(eigenvalues[exceeds_noise])
    return ImplicitNullSpace(within.multiply_transposed(indices, noise_scales, coefficients))


def _compute_squared_loadings(basis: np.ndarray) -> np.ndarray:
    """Return the diagonal of the projector onto the orthogonal complement of `basis` (n_columns, n_range)."""
    return np.maximum(1 - np.einsum("ij,ij->i", basis, basis), 0)


def _count_droppable_columns(basis: np.ndarray, stop: int) -> int:
    """Return a number of consecutive columns before `stop` that remain significant as they are dropped in turn.

    Dropping them together eliminates d columns in O(log d) steps. `basis` (n_columns, n_range) has one
    row q for each column, whose squared loading is at least 1 / (1 + q' inv(M) q), where M is the Gram matrix of the
    rows that are not dropped.
    """
    count = min(stop // 2, len(basis) - basis.shape[1])
    while count > 1:
        candidates = basis[stop - count : stop]
        eigenvalues, eigenvectors = np.linalg.eigh(np.eye(basis.shape[1]) - candidates.T @ candidates)
        if eigenvalues.min(initial=1) > 1e-6:
            leverages = (candidates @ eigenvectors) ** 2 @ (1 / eigenvalues)
            if (1 + leverages.max()) * MIN_SIGNIFICANT_FRACTION <= 1:
                return count
        count //= 2
    return 1
