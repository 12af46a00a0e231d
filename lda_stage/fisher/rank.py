"""The numerical rank of the within-class scatter W: detection of constant, dependent and label-leaking features.

No fixed tolerance is sufficient, because float32 embeddings have a direction of pure rounding noise that is larger than
real directions of float64 data. A direction is therefore null if its variance is within what the rounding of the given
values could cause. docs/numerical-method.md specifies the rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lda_stage.errors import DataError, format_count, format_names
from lda_stage.fisher.compact_matrix import CompactMatrix
from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.resolution import FLOAT32_EPS
from lda_stage.fisher.resolution import FLOAT64_EPS as EPS
from lda_stage.fisher.row_space import MIN_SIGNIFICANT_FRACTION, find_implicit_null_space, is_wider_than_factor
from lda_stage.fisher.row_statistics import SolverStatistics
from lda_stage.fisher.statistics import ScatterMatrix, compute_cholesky, compute_deviations, compute_gram

_LEAKAGE_RATIO = 100.0  # In a null direction, between-class scatter above this multiple of the noise is label leakage.
# The fraction of the noise bound that a single rounding causes. It is an upper bound on the noise in class means.
_SINGLE_ROUNDING_FRACTION = 0.01
_MIN_RELATIVE_LOADING = 0.01  # A column is involved in a direction from this fraction of the largest loading.
# The maximum fraction of a column's variance that is noise. A year in float16 varies by one ulp, but is exact.
_MAX_NOISE_FRACTION = 1e-4
_SUMMATION_ERROR = 32 * EPS  # relative error of an entry of W: about three times the largest measured
_MAX_EIGENVALUE_ERROR = 1e-6  # relative
_MAX_RARE_CATEGORY_ROWS = 25
_MAX_RARE_ROW_FRACTION = 0.05  # the limit for all rare categories of a column together

RowSampler = Callable[[], np.ndarray]  # returns a (n_rows, n_features) sample of the fitted rows; rarely called
RANK_SAMPLE_ROWS = 256


class UnusableFeatureError(DataError):
    """The fit requires removing the features at the indices `columns`. `reason` is a short explanation."""

    def __init__(self, message: str, columns: Sequence[int] = (), reason: str = "") -> None:
        super().__init__(message)
        self.columns = columns
        self.reason = reason


class SingularScatterError(UnusableFeatureError):
    """W is singular, so the fit requires either removing features or shrinkage."""


class OutlierDominatedError(UnusableFeatureError):
    """Outliers prevent determining whether `columns` are linearly independent. `column` is the first of them."""

    @property
    def column(self) -> int:
        return self.columns[0]

    def add_value_range(
        self, feature_names: Sequence[str], minimum: tuple[float, str], maximum: tuple[float, str]
    ) -> DataError:
        """Return the error with the `minimum` and `maximum` of `column` prepended. Each is a value and its location."""
        lower, upper = (f"{value:.15g} ({location})" for value, location in (minimum, maximum))
        return DataError(f"{feature_names[self.column]!r} ranges from {lower} to {upper}. {self}")


@dataclass(frozen=True)
class NoiseBounds:
    """Upper bounds on the scatter of each feature that is due to rounding. All arrays are (n_features,)."""

    eps: np.ndarray  # the effective machine epsilon of the values
    outlier_free: np.ndarray  # `_MAX_NOISE_FRACTION` of the scatter that the feature would have without outliers
    arithmetic: np.ndarray  # the noise of float64 arithmetic, capped at `outlier_free`
    worst_case: np.ndarray  # the noise of the stored values, if none of them is exact
    stored: np.ndarray  # `worst_case`, capped at `_MAX_NOISE_FRACTION` of the feature's scatter


@dataclass(frozen=True)
class RankResult:
    retained_indices: np.ndarray  # (rank,) the indices of the features that are not dropped
    warnings: tuple[str, ...]


@np.errstate(over="ignore", invalid="ignore")
def estimate_rounding_noise(
    statistics: SolverStatistics, within: ScatterMatrix, eps: np.ndarray, feature_names: Sequence[str]
) -> NoiseBounds:
    """Return the noise bounds of `within` (n_features, n_features), given the stored types' `eps` (n_features,).

    Each value is assumed to have an error of 2 ulp, since a computed column has been rounded several times.
    """
    sums_of_squares = statistics.counts @ statistics.means**2 + np.abs(statistics.within.diagonal())
    require_finite_sums(sums_of_squares + within.diagonal(), feature_names)
    resolution = statistics.resolution
    float32_eps_squared = FLOAT32_EPS**2 * resolution.float32_rows / statistics.row_counts.sum()
    eps_squared = np.maximum(eps**2, float32_eps_squared)
    # The rounding error of an outlier does not affect the other rows.
    outlier_free = _MAX_NOISE_FRACTION * statistics.counts.sum() * resolution.robust_range**2
    arithmetic = np.minimum(4 * EPS**2 * sums_of_squares, outlier_free)
    worst_case = 4 * eps_squared * sums_of_squares
    storage_noise = np.minimum(worst_case, np.maximum(_MAX_NOISE_FRACTION * within.diagonal(), arithmetic))
    return NoiseBounds(np.sqrt(eps_squared), outlier_free, arithmetic, worst_case, storage_noise)


def require_finite_sums(sums_of_squares: np.ndarray, feature_names: Sequence[str]) -> None:
    """Raise UnusableFeatureError if any of `sums_of_squares` (n_features,) overflowed."""
    overflowed_indices = np.flatnonzero(~np.isfinite(sums_of_squares))
    if len(overflowed_indices):
        raise UnusableFeatureError(
            f"The squares of {_format_feature_names(feature_names, overflowed_indices)} overflow float64. "
            "Rescale the values, or add the columns to input.exclude.",
            overflowed_indices.tolist(),
            "its squares overflow float64",
        )


def compute_noise_floor(within: ScatterMatrix, noise: NoiseBounds, n_features: int) -> np.ndarray:
    """Return the noise on the diagonal of `within`, for a subset of up to `n_features` features.

    If `within` minus this diagonal is positive definite on such a subset, `find_rank` retains all of its features.
    """
    return noise.stored + noise.arithmetic + estimate_solver_noise(n_features) * within.diagonal()


def estimate_solver_noise(n_features: int) -> float:
    """Return a bound on the error in the eigenvalues of a (n_features, n_features) correlation matrix."""
    return 32 * EPS * max(n_features, 16)


def find_rank(
    statistics: SolverStatistics,
    within: ScatterMatrix,
    noise: NoiseBounds,
    feature_names: Sequence[str],
    uses_shrinkage: bool,
    sample_rows: RowSampler,
    indicator_slices: Sequence[slice],
) -> RankResult:
    """Drop the constant features of `within` (n_features, n_features) and, unless `uses_shrinkage`, dependent ones.

    Raise UnusableFeatureError for label leakage. The indicators in each of `indicator_slices` sum to 1, so one of them
    is dropped without a warning.
    """
    # A class of one row has no within-class variance, so it is no evidence of leakage.
    has_multiple_rows = (statistics.row_counts > 1) | (statistics.counts > 1)
    deviations = compute_deviations(statistics.means[has_multiple_rows], statistics.counts[has_multiple_rows])
    is_rare = _find_rare_indicators(statistics, indicator_slices)
    varying_result = _drop_constant_features(
        within.diagonal(), (deviations**2).sum(axis=0), noise, feature_names, is_rare
    )
    if uses_shrinkage:
        return varying_result
    retained_indices = varying_result.retained_indices
    for indicator_slice in indicator_slices:
        is_indicator = (retained_indices >= indicator_slice.start) & (retained_indices < indicator_slice.stop)
        indicator_indices = retained_indices[is_indicator]
        if len(indicator_indices) > 1:
            dropped_index = indicator_indices[_find_last_significant_index(within.diagonal()[indicator_indices])]
            retained_indices = retained_indices[retained_indices != dropped_index]
    independent_result = _drop_dependent_features(
        statistics, within, deviations, noise, feature_names, retained_indices, sample_rows
    )
    return RankResult(independent_result.retained_indices, varying_result.warnings + independent_result.warnings)


def _format_feature_names(feature_names: Sequence[str], indices: np.ndarray) -> str:
    return format_names(feature_names[index] for index in indices)


def _find_rare_indicators(statistics: SolverStatistics, indicator_slices: Sequence[slice]) -> np.ndarray:
    """Return a (n_features,) mask of the indicators whose minority value is rare enough to match a class by chance."""
    is_rare = np.zeros(len(statistics.within), bool)
    n_rows = statistics.row_counts.sum()
    for indicator_slice in indicator_slices:
        category_counts = statistics.row_counts @ statistics.means[:, indicator_slice]
        minority_counts = np.minimum(category_counts, n_rows - category_counts)
        is_constant = statistics.within.diagonal()[indicator_slice] == 0
        affects_few_rows = minority_counts[is_constant].sum() < _MAX_RARE_ROW_FRACTION * n_rows
        is_rare[indicator_slice] = (minority_counts <= _MAX_RARE_CATEGORY_ROWS) & affects_few_rows
    return is_rare


def _drop_constant_features(
    within_diagonal: np.ndarray,
    between_diagonal: np.ndarray,
    noise: NoiseBounds,
    feature_names: Sequence[str],
    is_rare: np.ndarray,
) -> RankResult:
    """Drop the features that are constant within classes, or raise for label leakage. All arrays are (n_features,)."""
    storage_noise = np.min([noise.worst_case, noise.outlier_free, _MAX_NOISE_FRACTION**2 * between_diagonal], 0)
    is_constant = within_diagonal <= np.maximum(noise.arithmetic, storage_noise)
    separates_classes = between_diagonal > _LEAKAGE_RATIO * np.maximum(noise.arithmetic, within_diagonal)
    leaking_indices = np.flatnonzero(is_constant & ~is_rare & separates_classes)
    if len(leaking_indices):
        raise UnusableFeatureError(
            f"{_format_feature_names(feature_names, leaking_indices)}: constant inside each class but different "
            "between classes, which indicates label leakage. Add its column to input.exclude, or fit more rows.",
            leaking_indices.tolist(),
            "it leaks the label",
        )
    if is_constant.all():
        raise DataError("Every feature is constant. Set input.features to columns that vary.")
    varying_indices = np.flatnonzero(~is_constant)
    if not is_constant.any():
        return RankResult(varying_indices, ())
    dropped_names = _format_feature_names(feature_names, np.flatnonzero(is_constant))
    return RankResult(varying_indices, (f"Dropped {dropped_names}: constant in every class of more than one row.",))


def _find_null_space(
    within: ScatterMatrix,
    noise: NoiseBounds,
    retained_indices: np.ndarray,
    arithmetic_noise: np.ndarray,
    feature_names: Sequence[str],
    sample_rows: RowSampler,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_retained, n_null) null directions of `within`, and their units, the (n_retained,) noise scales.

    One large outlier in each of several columns makes them appear collinear. Probabilities also span many orders of
    magnitude, but do sum to 1. The statistics cannot distinguish the two cases, so `sample_rows` is used.
    """
    feature_scales = np.sqrt(within.diagonal()[retained_indices])
    for storage_noise in (noise.stored, np.minimum(noise.stored, noise.outlier_free)):
        noise_scales = np.sqrt(storage_noise[retained_indices] + arithmetic_noise)
        null_space = _compute_null_directions(extract_scaled_submatrix(within, retained_indices, noise_scales))
        if not null_space.size:
            return null_space, noise_scales
        standardized_directions = null_space * (feature_scales / noise_scales)[:, None]
        has_outliers = noise_scales**2 > noise.outlier_free[retained_indices]
        outlier_indices = retained_indices[_find_involved_columns(standardized_directions) & has_outliers]
        if not len(outlier_indices):
            return null_space, noise_scales
        is_involved = _find_involved_columns(standardized_directions, 1e-9)
        involved_indices = retained_indices[is_involved]
        directions = (null_space / noise_scales[:, None])[is_involved]
        if not _has_sample_variance(directions, sample_rows()[:, involved_indices], noise.eps[involved_indices]):
            return null_space, noise_scales
    raise _build_outlier_error(feature_names, outlier_indices)


def require_resolved_components(
    components: np.ndarray,
    within: ScatterMatrix,
    noise: NoiseBounds,
    retained_indices: np.ndarray,
    feature_names: Sequence[str],
) -> None:
    """Reject a fit in which outliers leave an eigenvalue with fewer than six correct digits.

    `components` (n_retained, n_components) are standardized, with a' W a = 1. To first order, an error E in W changes
    an eigenvalue by the fraction a' E a, and each element of E is a few rounding errors of the summed squares.
    """
    max_outlier_free_scatter = noise.outlier_free[retained_indices] / _MAX_NOISE_FRACTION  # n * robust_range^2
    has_outliers = within.diagonal()[retained_indices] > max_outlier_free_scatter
    squared_loadings = components[has_outliers] ** 2
    relative_errors = _SUMMATION_ERROR * squared_loadings.sum(axis=0)
    if relative_errors.max() > _MAX_EIGENVALUE_ERROR:
        worst_component = components[has_outliers][:, [relative_errors.argmax()]]
        outlier_indices = retained_indices[has_outliers][_find_involved_columns(worst_component)]
        raise _build_outlier_error(feature_names, outlier_indices)


def _build_outlier_error(feature_names: Sequence[str], outlier_indices: np.ndarray) -> OutlierDominatedError:
    return OutlierDominatedError(
        f"Outliers in {_format_feature_names(feature_names, outlier_indices)} are so large that float64 cannot "
        "resolve the variance of the other rows. If the outliers represent missing values, store them as null and "
        "set input.missing. Otherwise exclude their rows with fit.where, or the columns with input.exclude.",
        outlier_indices.tolist(),
        "its outliers dominate its variance",
    )


def _compute_arithmetic_noise(within: ScatterMatrix, noise: NoiseBounds, retained_indices: np.ndarray) -> np.ndarray:
    """Return the (n_retained,) noise from float64 accumulation and from the eigensolver."""
    return (noise.arithmetic + estimate_solver_noise(len(retained_indices)) * within.diagonal())[retained_indices]


def _drop_dependent_features(
    statistics: SolverStatistics,
    within: ScatterMatrix,
    deviations: np.ndarray,
    noise: NoiseBounds,
    feature_names: Sequence[str],
    retained_indices: np.ndarray,
    sample_rows: RowSampler,
) -> RankResult:
    """Drop one of `retained_indices` for each null direction of `within`, or raise if one separates the classes.

    `deviations` (n_multirow_classes, n_features) is `compute_deviations` of the classes with more than one row.
    """
    arithmetic_noise = _compute_arithmetic_noise(within, noise, retained_indices)
    implicit_null_space = None
    if is_wider_than_factor(within, len(retained_indices)):
        noise_scales = np.sqrt(noise.stored[retained_indices] + arithmetic_noise)
        outlier_columns = np.flatnonzero(noise_scales**2 > noise.outlier_free[retained_indices])[: within.n_factor_rows]
        if len(outlier_columns):  # This raises if outliers make these columns appear collinear.
            outlier_indices = retained_indices[outlier_columns]
            _find_null_space(
                within, noise, outlier_indices, arithmetic_noise[outlier_columns], feature_names, sample_rows
            )
        implicit_null_space = find_implicit_null_space(within, retained_indices, noise_scales)
    else:
        null_space, noise_scales = _find_null_space(
            within, noise, retained_indices, arithmetic_noise, feature_names, sample_rows
        )
        if not null_space.size:
            return RankResult(retained_indices, ())
    to_standardized = (np.sqrt(within.diagonal()[retained_indices]) / noise_scales)[:, None]
    n_rows = int(statistics.row_counts.sum())
    n_classes = len(statistics.labels)
    has_too_few_rows = n_rows - n_classes < len(retained_indices)
    all_deviations = compute_deviations(statistics.means, statistics.counts)[:, retained_indices] / noise_scales
    tested_deviations = all_deviations if has_too_few_rows else deviations[:, retained_indices] / noise_scales
    if implicit_null_space:  # `null_space` then contains only the directions in which the class means may differ.
        separations, null_space = implicit_null_space.find_separating_directions(tested_deviations)
    else:
        separations, rotation = np.linalg.eigh(compute_gram(tested_deviations @ null_space))
        null_space = null_space @ rotation

    is_leaking = separations > _LEAKAGE_RATIO
    if is_leaking.any():
        leaking_indices = retained_indices[_find_involved_columns(null_space[:, is_leaking] * to_standardized)]
        leaking_names = _format_feature_names(feature_names, leaking_indices)
        if has_too_few_rows:
            raise SingularScatterError(
                f"Too few rows: {n_rows:,} rows in {n_classes:,} classes cannot determine the covariance of "
                f"{len(retained_indices):,} features, mainly of {leaking_names}. "
                "Set fit.shrinkage: auto, or fit more rows."
            )
        raise SingularScatterError(
            f"A combination of {leaking_names} is constant inside each class but different between classes, which "
            "indicates label leakage. Add one of their columns to input.exclude or, if the relation is expected, set "
            "fit.shrinkage: auto.",
            leaking_indices.tolist(),
        )

    # Rounding errors average out of class means, so a direction in which the means differ is real if float64 resolves
    # it. They differ slightly by chance: by the means of the noise, and by the error in the estimated direction.
    standardized_separation = ((all_deviations / to_standardized.T) ** 2).sum()
    chance_separation = 4 * (n_classes + standardized_separation) / max(n_rows - n_classes, 1)
    is_significant = separations > _SINGLE_ROUNDING_FRACTION + chance_separation
    warning_suffix = ""
    retained_directions = null_space[:, :0]
    if is_significant.any():
        if _is_resolved(null_space[:, is_significant] / noise_scales[:, None], within, noise, retained_indices):
            retained_directions = null_space[:, is_significant]
            null_space = null_space[:, ~is_significant]
        else:
            warning_suffix = (
                ", except for a difference too small to resolve. If the difference is relevant, store it as a column"
            )
    if not null_space.size and not implicit_null_space:
        return RankResult(retained_indices, ())
    if ((all_deviations @ null_space) ** 2).sum(axis=0).max(initial=0) > _LEAKAGE_RATIO:
        warning_suffix = ", except in classes of one row"

    if implicit_null_space:
        redundant_columns, loadings = implicit_null_space.find_redundant_columns(retained_directions, to_standardized)
    else:
        loadings = np.linalg.qr(null_space * to_standardized).Q
        redundant_columns = _select_redundant_columns(loadings)
    involved_names = _format_feature_names(feature_names, retained_indices[_find_involved_columns(loadings)])
    redundant_names = _format_feature_names(feature_names, retained_indices[redundant_columns])
    warning = (
        f"Dropped {format_count(len(redundant_columns), 'direction')} without variance among {involved_names}: "
        f"{redundant_names} can be computed from the others{warning_suffix}."
    )
    return RankResult(np.delete(retained_indices, redundant_columns), (warning,))


def _is_resolved(
    directions: np.ndarray, within: ScatterMatrix, noise: NoiseBounds, retained_indices: np.ndarray
) -> bool:
    """Return whether `within` exceeds its float64 noise in the span of `directions` (n_retained, n_directions)."""
    noise_floor = _compute_arithmetic_noise(within, noise, retained_indices) / 16
    expanded_directions = np.zeros((len(within), directions.shape[1]))
    expanded_directions[retained_indices] = directions
    denoised_scatter = (
        expanded_directions.T @ (within @ expanded_directions) - (directions.T * noise_floor) @ directions
    )
    return bool(np.linalg.eigvalsh(denoised_scatter)[0] > 0)


def _has_sample_variance(directions: np.ndarray, rows: np.ndarray, eps: np.ndarray) -> bool:
    """Return whether over 10% of random pairs of distinct `rows` differ in `directions`, or there is no such pair.

    `directions` is (n_features, n_null), `rows` is (n_rows, n_features) and `eps` is (n_features,).
    """
    rows = np.random.default_rng(0).permutation(np.unique(rows, axis=0))
    differences = np.diff(rows, axis=0)
    magnitudes = np.abs(rows[1:]) + np.abs(rows[:-1])
    feature_tolerances = 0.05 * np.abs(differences) + 16 * eps * magnitudes
    exceeds_tolerance = np.abs(differences @ directions) > feature_tolerances @ np.abs(directions)
    n_differing_pairs = np.count_nonzero(exceeds_tolerance.any(axis=1))
    return bool(not len(differences) or 10 * n_differing_pairs > len(differences))


def extract_scaled_submatrix(matrix: ScatterMatrix, indices: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return a copy of the rows and columns `indices` (n_selected,) of `matrix`, divided by `scales` (n_selected,)."""
    assert not isinstance(matrix, CompactMatrix)
    if isinstance(matrix, GramMatrix):
        return compute_gram(matrix.take_factor_columns(indices) / scales)
    scaled_matrix = (matrix if len(indices) == len(matrix) else matrix[np.ix_(indices, indices)]) / scales
    scaled_matrix /= scales[:, None]
    return scaled_matrix


def _compute_null_directions(scatter: np.ndarray) -> np.ndarray:
    """Return the (n_features, n_null) eigenvectors with eigenvalues up to the noise level 1. Overwrite `scatter`."""
    scatter[np.diag_indices_from(scatter)] -= 1
    try:
        compute_cholesky(scatter)  # Success proves that there are none, in a tenth of the time of `eigh`.
    except np.linalg.LinAlgError:
        eigenvalues, eigenvectors = np.linalg.eigh(scatter)
        return eigenvectors[:, eigenvalues <= 0]
    return np.empty((len(scatter), 0))


def _find_involved_columns(directions: np.ndarray, min_relative_loading: float = _MIN_RELATIVE_LOADING) -> np.ndarray:
    """Return a (n_features,) mask of the features with significant loadings in `directions` (n_features, n_null)."""
    loadings = np.linalg.norm(directions, axis=1)
    return loadings >= min_relative_loading * loadings.max()


def _select_redundant_columns(null_space: np.ndarray) -> np.ndarray:
    """Return the (n_null,) sorted columns to drop, one for each direction of the orthonormal `null_space`.

    `null_space` is (n_features, n_null). The last column with a significant loading is dropped, so that appending a
    copy or a sum of columns does not change the model.
    """
    n_null = null_space.shape[1]
    squared_loadings = (null_space**2).sum(axis=1)  # on the directions that are not yet eliminated
    eliminated_basis = np.zeros((n_null, n_null))
    redundant_columns = []
    for index in range(n_null):
        column = _find_last_significant_index(squared_loadings)
        previous_basis = eliminated_basis[:index]
        direction = null_space[column] - (previous_basis @ null_space[column]) @ previous_basis
        eliminated_basis[index] = direction / np.linalg.norm(direction)
        squared_loadings -= (null_space @ eliminated_basis[index]) ** 2
        redundant_columns.append(column)
    return np.sort(redundant_columns)


def _find_last_significant_index(values: np.ndarray) -> int:
    """Return the index of the last of `values` (n_values,) that is not negligible relative to their maximum."""
    return int(np.flatnonzero(values >= MIN_SIGNIFICANT_FRACTION * values.max())[-1])
