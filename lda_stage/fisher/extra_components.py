"""`fit.extra_components`: the principal components of the standardized features, given the discriminant scores."""

from dataclasses import replace

import numpy as np

from lda_stage.errors import DataError
from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.rank import extract_scaled_submatrix
from lda_stage.fisher.solver import Solution, normalize_signs
from lda_stage.fisher.statistics import Scatter

_MIN_EIGENVALUE = 1e-7  # of a correlation matrix; a smaller one can be the rounding error of float32 products
_MIN_RELATIVE_DEVIATION = 1e-6  # A dropped feature that varies less, relative to its mean, is a rounded constant.


def append_extra_components(solution: Solution, count: int, n_input_features: int) -> Solution:
    """Return `solution` with `count` more components, which have unit variance and are uncorrelated with all others.

    They summarize the first `n_input_features` features, which exclude the terms of a basis.
    Raise DataError if fewer exist.
    """
    if not count:
        return solution
    scatter = solution.scatter
    discriminant = solution.discriminant
    total_weight = scatter.counts.sum()
    feature_indices = _find_varying_features(solution)
    feature_indices = feature_indices[feature_indices < n_input_features]
    scales = np.sqrt(scatter.total.diagonal()[feature_indices])

    # With Q' T Q = I, regressing the scores out of the features leaves the scatter T - (T Q) (T Q)'.
    covariances = scatter.total @ discriminant.projection
    whitening = np.linalg.inv(np.linalg.cholesky(discriminant.projection.T @ covariances)).T
    score_basis = discriminant.projection @ whitening
    loadings = covariances @ whitening
    if isinstance(scatter.total, GramMatrix):
        eigenvalues, axes = scatter.total.compute_leading_eigenvectors(feature_indices, scales, count, score_basis)
    else:
        eigenvalues, axes = _compute_residual_axes(scatter, feature_indices, scales, loadings, count)
    if (available_count := np.count_nonzero(eigenvalues > _MIN_EIGENVALUE)) < count:
        raise DataError(
            f"fit.extra_components is {count}, but the features have {available_count} dimensions that the "
            f"discriminant scores do not determine. Set it to at most {available_count}."
        )

    projection = np.zeros((len(scatter.total), count))
    projection[feature_indices] = normalize_signs(axes) / scales[:, None]
    projection -= score_basis @ (loadings.T @ projection)
    projection *= np.sqrt(total_weight / eigenvalues)
    extended = replace(
        discriminant,
        projection=np.hstack([discriminant.projection, projection]),
        centroids=np.hstack([discriminant.centroids, (scatter.means - discriminant.center) @ projection]),
        within_sd=np.append(discriminant.within_sd, np.ones(count)),  # the total deviation, which a rotation preserves
        n_extra_components=count,
    )
    return replace(solution, discriminant=extended)


def _find_varying_features(solution: Solution) -> np.ndarray:
    """Return the indices of the features that are not constant, including those dropped as linearly dependent."""
    scatter = solution.scatter
    variances = scatter.total.diagonal() / scatter.counts.sum()
    is_varying = variances > (_MIN_RELATIVE_DEVIATION * scatter.mean) ** 2
    is_varying[solution.retained_indices] = True
    return np.flatnonzero(is_varying)


def _compute_residual_axes(
    scatter: Scatter, feature_indices: np.ndarray, scales: np.ndarray, loadings: np.ndarray, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading eigenvalues, descending, and (n_used, n) eigenvectors of the standardized residual scatter.

    `loadings` is (n_features, n_discriminants). Only one (n_used, n_used) matrix is allocated.
    """
    from scipy.linalg import blas, eigh  # deferred: SciPy is slow to import

    correlation = extract_scaled_submatrix(scatter.total, feature_indices, scales)
    scaled_loadings = loadings[feature_indices] / scales[:, None]
    upper_triangle = blas.dsyrk(-1.0, scaled_loadings, beta=1.0, c=correlation.T, overwrite_c=True)
    index_range = (max(len(scales) - max_count, 0), len(scales) - 1)
    eigenvalues, axes = eigh(upper_triangle, lower=False, overwrite_a=True, subset_by_index=index_range)
    return eigenvalues[::-1], axes[:, ::-1]
