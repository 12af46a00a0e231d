"""Solution of the generalized eigenproblem B a = lambda W a from merged statistics.

B is the between-class scatter, W is the within-class scatter, and each eigenvector a is a component.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lda_stage.errors import DataError, format_names
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.error_bound import exceeds_error_bound
from lda_stage.fisher.forward_selection import SelectionStep
from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.rank import (
    NoiseBounds,
    RowSampler,
    estimate_rounding_noise,
    extract_scaled_submatrix,
    find_rank,
    require_finite_sums,
    require_resolved_components,
)
from lda_stage.fisher.resolution import FLOAT64_EPS as EPS
from lda_stage.fisher.row_statistics import RowStatistics, SolverStatistics
from lda_stage.fisher.statistics import (
    Scatter,
    compute_degrees_of_freedom,
    compute_deviations,
    compute_gram,
    compute_weighted_mean,
)
from lda_stage.fisher.whitening import build_whitener

NO_ROWS_MESSAGE = "No rows are left to fit. Check the predicates, missing labels or values, and zero weights."


@dataclass(frozen=True)
class SolverOptions:
    """The `fit` settings that the solver uses, with the priors resolved to an array."""

    components: int | None = None
    explained: float | None = None
    shrinkage: float | str = 0.0  # or "auto"
    priors: np.ndarray | None = None  # (n_classes,); by default in proportion to the counts
    pooling: str = "by_size"
    scaling: str = "whiten"
    center: bool = True
    indicator_slices: Sequence[slice] = ()  # the indicators of each categorical column


@dataclass(frozen=True)
class Solution:
    statistics: SolverStatistics
    discriminant: Discriminant
    scatter: Scatter
    eigenvalues: np.ndarray  # (min(n_classes - 1, rank),) descending, including those of discarded components
    retained_indices: np.ndarray  # (rank,) indices of the features that were not dropped
    shrinkage: float
    warnings: tuple[str, ...]
    needs_float64: bool  # whether float32 products exceeded the error bound, so that pass 1 must be repeated
    steps: tuple[SelectionStep, ...] = ()  # With fit.select, all other fields cover only the selected features.
    is_penalized: bool = False  # whether the ridge of a basis was added to W

    @property
    def selected_indices(self) -> np.ndarray:
        """The (n_features,) indices of the solution's features among the candidate features."""
        return np.sort([step.column for step in self.steps]) if self.steps else np.arange(len(self.scatter.within))


def solve_discriminant(
    statistics: SolverStatistics,
    options: SolverOptions,
    feature_names: Sequence[str],
    eps: np.ndarray,
    sample_rows: RowSampler,
) -> Solution:
    """Return the discriminant of `statistics` under `options`.

    `eps` (n_features,) is the machine epsilon of each feature's stored type, as a root mean square over the rows.
    """
    require_classes(statistics, options)
    total_weight = statistics.counts.sum()
    n_classes = len(statistics.labels)
    priors = statistics.counts / total_weight if options.priors is None else options.priors / options.priors.sum()
    with np.errstate(over="ignore", invalid="ignore"):
        deviations = compute_deviations(statistics.means, total_weight * priors)
        scatter = compute_scatter(statistics, deviations, options)
        require_finite_sums(scatter.within.diagonal() + scatter.between.diagonal(), feature_names)

    noise = estimate_rounding_noise(statistics, scatter.within, eps, feature_names)
    uses_shrinkage = options.shrinkage != 0
    rank_result = find_rank(
        statistics, scatter.within, noise, feature_names, uses_shrinkage, sample_rows, options.indicator_slices
    )
    retained_indices = rank_result.retained_indices
    rank = len(retained_indices)
    scales = np.sqrt(scatter.within.diagonal()[retained_indices])
    whitener = build_whitener(scatter.within, retained_indices, scales, options.shrinkage, total_weight - n_classes)
    shrinkage = whitener.shrinkage

    # With W = L L' at unit diagonal, an eigenvector v of inv(L) B inv(L') yields the standardized component
    # a = inv(L') v, for which a' W a = 1.
    whitened_deviations = whitener.whiten((deviations[:, retained_indices] / scales).T)
    eigenvalues, eigenvectors = _compute_spectrum(whitened_deviations)
    standardized_components = whitener.whiten_transposed(eigenvectors)

    mean_noise = _estimate_mean_noise(noise, priors, statistics.row_counts)[retained_indices] / scales**2
    eigenvalues = _zero_noise_eigenvalues(eigenvalues, standardized_components, mean_noise, n_classes)
    n_components, component_warnings = _resolve_component_count(eigenvalues, options, n_classes, rank)

    is_nonzero = eigenvalues > 0
    rounding_errors = statistics.resolution.rounding_errors[retained_indices] / scales**2
    needs_float64 = False
    if rounding_errors.any():
        correlation = extract_scaled_submatrix(scatter.within, retained_indices, scales)
        needs_float64 = exceeds_error_bound(
            correlation, rounding_errors, standardized_components[:, is_nonzero], eigenvalues[is_nonzero]
        )
    if not needs_float64:
        require_resolved_components(
            standardized_components[:, is_nonzero], scatter.within, noise, retained_indices, feature_names
        )

    components = np.zeros((len(feature_names), n_components))
    components[retained_indices] = normalize_signs(standardized_components[:, :n_components]) / scales[:, None]
    projection, within_sd = _scale_components(components, scatter, options.scaling)
    center = compute_weighted_mean(statistics.means, priors) if options.center else np.zeros(len(feature_names))
    discriminant = Discriminant(center, projection, (statistics.means - center) @ projection, priors, within_sd)
    warnings = (*_get_singleton_warnings(statistics), *rank_result.warnings, *component_warnings)
    return Solution(
        statistics, discriminant, scatter, eigenvalues, retained_indices, shrinkage, warnings, needs_float64
    )


def _estimate_mean_noise(noise: NoiseBounds, priors: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """Return the (n_features,) rounding noise on the diagonal of B. `priors` and `row_counts` are (n_classes,).

    The rounding errors of the stored values average out of a class mean, but that of the mean itself does not.
    """
    storage_noise = np.minimum(noise.stored, noise.outlier_free) * (priors / row_counts).sum()
    return storage_noise + 25 * noise.arithmetic


def _zero_noise_eigenvalues(
    eigenvalues: np.ndarray, standardized_components: np.ndarray, mean_noise: np.ndarray, n_classes: int
) -> np.ndarray:
    """Return `eigenvalues` (n_eigenvalues,) with zeros after the last one that exceeds its rounding noise.

    The components `standardized_components` (rank, n_eigenvalues) and `mean_noise` (rank,) are in standardized units.
    """
    solver_noise = (4 * EPS * max(n_classes, len(standardized_components))) ** 2 * eigenvalues[0]
    exceeds_noise = eigenvalues > mean_noise @ standardized_components**2 + solver_noise
    return np.where(np.logical_or.accumulate(exceeds_noise[::-1])[::-1], eigenvalues, 0.0)


def _get_singleton_warnings(statistics: SolverStatistics) -> tuple[str, ...]:
    is_singleton = (statistics.row_counts == 1) & (statistics.counts <= 1)
    labels = [statistics.labels[index] for index in np.flatnonzero(is_singleton)]
    return (f"Classes of one row, whose means are poorly estimated: {format_names(labels)}.",) if labels else ()


def require_classes(statistics: SolverStatistics, options: SolverOptions) -> None:
    """Raise DataError if `statistics` has too few classes, rows or degrees of freedom for `options`."""
    total_weight = statistics.counts.sum()
    n_classes = len(statistics.labels)
    if n_classes == 0:
        raise DataError(NO_ROWS_MESSAGE)
    if n_classes == 1:
        raise DataError(
            f"The fitted rows have only one class, {statistics.labels[0]!r}; at least two are required. "
            "Check input.label, input.where and fit.where."
        )
    if statistics.row_counts.max() == 1:
        raise DataError(
            f"Each of the {n_classes:,} classes has one row, so there is no within-class variance. "
            "Set input.label to a column that groups rows, not an id."
        )
    uses_degrees_of_freedom = options.scaling == "unbiased" or options.shrinkage == "auto" or options.pooling == "equal"
    if uses_degrees_of_freedom and compute_degrees_of_freedom(total_weight, n_classes) <= 0:
        raise DataError(
            f"The weights sum to {total_weight:.6g}, but unbiased scaling, auto shrinkage and equal pooling require "
            f"more than the {n_classes:,} classes. Weights count as repeated rows: multiply the weights by a constant."
        )


def compute_scatter(statistics: SolverStatistics, deviations: np.ndarray, options: SolverOptions) -> Scatter:
    """Return W, B and T. `deviations` (n_classes, n_features) are those of the class means, weighted by the priors."""
    if isinstance(statistics, RowStatistics):
        return _compute_row_space_scatter(statistics, deviations, options)
    class_weights = statistics.counts
    within = statistics.within
    between = compute_gram(deviations)
    if options.priors is None:
        total = within + between
    else:
        total = within + compute_gram(compute_deviations(statistics.means, class_weights))
    if options.pooling == "equal":
        assert statistics.class_scatters is not None
        within = np.tensordot(_compute_pooling_weights(class_weights), statistics.class_scatters, 1)
    return Scatter(class_weights, statistics.means, within, between, total)


def _compute_row_space_scatter(statistics: RowStatistics, deviations: np.ndarray, options: SolverOptions) -> Scatter:
    within = statistics.within
    total = within + GramMatrix((compute_deviations(statistics.means, statistics.counts),))
    if options.pooling == "equal":
        pooling_weights = _compute_pooling_weights(statistics.counts)
        within = within.scale_factor_rows(np.sqrt(pooling_weights)[statistics.factor_classes])
    return Scatter(statistics.counts, statistics.means, within, GramMatrix((deviations,)), total)


def _compute_pooling_weights(class_weights: np.ndarray) -> np.ndarray:
    """Return the (n_classes,) multipliers of the class scatters in W under `pooling: equal`."""
    n_classes = len(class_weights)
    class_degrees = compute_degrees_of_freedom(class_weights, 1)
    has_covariance = class_degrees > 0
    inverse_degrees = np.divide(1, class_degrees, out=np.zeros(n_classes), where=has_covariance)
    return inverse_degrees / has_covariance.sum() * (class_weights.sum() - n_classes)


def _compute_spectrum(deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the descending eigenvalues and the (rank, n_eigenvalues) eigenvectors of the whitened B.

    `deviations` (rank, n_classes) is its factor: B = `deviations` @ `deviations`.T.
    """
    rank, n_classes = deviations.shape
    if n_classes > rank:
        eigenvalues, eigenvectors = np.linalg.eigh(compute_gram(deviations.T))
        if eigenvalues[0] > 1e-6 * eigenvalues[-1]:  # Otherwise the Gram matrix is too ill-conditioned.
            return eigenvalues[::-1], eigenvectors[:, ::-1]
    eigenvectors, singular_values, _ = np.linalg.svd(deviations, full_matrices=False)
    return singular_values[: n_classes - 1] ** 2, eigenvectors[:, : n_classes - 1]


def _resolve_component_count(
    eigenvalues: np.ndarray, options: SolverOptions, n_classes: int, rank: int
) -> tuple[int, tuple[str, ...]]:
    """Return the number of components that `options` selects from `eigenvalues` (n_eigenvalues,), and any warning."""
    n_nonzero = int(np.count_nonzero(eigenvalues))
    if not n_nonzero:
        raise DataError(
            "The class means are identical, so no component separates them. Check the label and the features."
        )
    if options.explained:
        cumulative_ratios = np.cumsum(eigenvalues) / eigenvalues.sum()
        return min(int(np.searchsorted(cumulative_ratios, options.explained - 1e-12)) + 1, n_nonzero), ()
    n_components = options.components or n_nonzero
    if n_components > len(eigenvalues):
        raise DataError(
            f"fit.components is {n_components}, but {n_classes:,} classes and {rank:,} independent features allow at "
            f"most {len(eigenvalues)}. Lower fit.components."
        )
    if n_components <= n_nonzero:
        return n_components, ()
    warning = (
        f"Only {n_nonzero} of the {n_components} components separate the classes; the remaining components have "
        "eigenvalue zero."
    )
    return n_components, (warning,)


def normalize_signs(standardized_components: np.ndarray) -> np.ndarray:
    """Return `standardized_components` (rank, n_components) with the largest coefficient of each component positive.

    Among coefficients whose magnitudes differ only by rounding error, the first is used.
    """
    magnitudes = np.abs(standardized_components)
    largest_indices = (magnitudes >= (1 - 1e-6) * magnitudes.max(axis=0)).argmax(axis=0)
    return standardized_components * np.sign(standardized_components[largest_indices, np.arange(len(largest_indices))])


def _scale_components(components: np.ndarray, scatter: Scatter, scaling: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the projection for `scaling`, and the (n_components,) within-class standard deviations of its scores.

    `components` and the projection are (n_features, n_components). Each component a must satisfy a' W a = 1.
    """
    total_weight = scatter.counts.sum()
    whitened_components = components * np.sqrt(
        total_weight - len(scatter.counts) if scaling == "unbiased" else total_weight
    )
    norms = np.ones(components.shape[1])
    if scaling == "unit":
        norms = np.linalg.norm(whitened_components, axis=0)
    elif scaling == "unit_standardized":
        feature_variances = np.abs(scatter.total.diagonal()) / total_weight
        norms = np.sqrt(feature_variances @ whitened_components**2)
    return whitened_components / norms, 1 / norms
