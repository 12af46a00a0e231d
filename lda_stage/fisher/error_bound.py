"""Checks that float32 keeps a model's eigenvalues and scores within the bounds in docs/numerical-method.md."""

from dataclasses import replace

import numpy as np

from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.mixed_precision import MIN_FLOAT32_FEATURES, MIN_VARIANCE_MARGIN
from lda_stage.fisher.resolution import FLOAT32_EPS
from lda_stage.fisher.statistics import Scatter

# The error of the product of two uncorrelated columns, relative to the diagonal's error. Measured: 0.03 to 0.055.
_UNCORRELATED_ERROR_RATIO = 0.06
# The error of a class mean in standard deviations, per unit of relative error on the diagonal. Measured: 0.04 to 0.065.
_MEAN_ERROR_RATIO = 0.07
_EIGENVALUE_TOLERANCE = 2.5e-7  # the maximum relative standard error, which is a quarter of the documented bound
_SCORE_TOLERANCE = 2e-5  # the maximum worst-case rounding error of a score, in within-class standard deviations


def exceeds_error_bound(
    correlation: np.ndarray, rounding_errors: np.ndarray, components: np.ndarray, eigenvalues: np.ndarray
) -> bool:
    """Return whether float32 products may have changed any of `eigenvalues` (n_components,) beyond the tolerance.

    `correlation` (n_features, n_features) is W at unit diagonal, and may be overwritten. `rounding_errors`
    (n_features,) are relative to the diagonal of W, and `components` (n_features, n_components) are standardized. The
    errors of the products are modelled as independent, and proportional to the `rounding_errors` of the two columns
    and to their correlation, with `_UNCORRELATED_ERROR_RATIO` as a floor.
    """
    rounding_errors = np.maximum(np.abs(rounding_errors), np.sqrt(np.mean(rounding_errors**2)))
    error_variances = np.square(correlation, dtype=np.float32)
    np.fill_diagonal(error_variances, 0)
    error_variances += _UNCORRELATED_ERROR_RATIO**2

    def exceeds_tolerance(directions: np.ndarray) -> bool:
        loadings = rounding_errors[:, None] * directions**2
        variance_from_products = 2 * np.einsum("ij,ij->j", loadings, error_variances @ loadings.astype(np.float32))
        variance_from_means = 4 * _MEAN_ERROR_RATIO**2 * (rounding_errors @ loadings) / eigenvalues
        return not (variance_from_products + variance_from_means <= _EIGENVALUE_TOLERANCE**2).all()

    if not exceeds_tolerance(components):
        return False
    # Every task accumulated directions with a variance far below the margin in float64, so they are filtered out.
    ridge = MIN_VARIANCE_MARGIN / 5
    np.fill_diagonal(correlation, 1 + ridge)
    return exceeds_tolerance(components - ridge * np.linalg.solve(correlation, components))


@np.errstate(over="ignore", invalid="ignore")
def enable_float32_projection(discriminant: Discriminant, scatter: Scatter) -> Discriminant:
    """Return `discriminant` with a `float32_projection`, if that is faster and accurate enough for float32 output."""
    projection = discriminant.projection
    variances = np.abs(scatter.total.diagonal()) / scatter.counts.sum()
    root_mean_squares = np.sqrt(variances + scatter.mean**2)[: len(projection)]
    float32_projection = np.ascontiguousarray(projection, np.float32)
    coefficient_errors = FLOAT32_EPS / 2 * np.abs(projection) + np.abs(projection - float32_projection)
    score_errors = root_mean_squares @ coefficient_errors
    is_accurate = (score_errors <= _SCORE_TOLERANCE * discriminant.within_sd).all()
    if len(projection) >= MIN_FLOAT32_FEATURES and is_accurate:
        return replace(discriminant, float32_projection=float32_projection)
    return discriminant
