"""The sufficient statistics of LDA, as a value that can be merged, stored and solved again."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from lda_stage.fisher.compact_matrix import CompactMatrix
from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.resolution import Resolution

SMALL_FEATURE_COUNT = 64  # Up to this size, NumPy's linear algebra is as fast as SciPy's.
_TILE_VALUE_COUNT = 1 << 16
_WEIGHT_SUM_TOLERANCE = 1e-6  # relative; weights may be stored as float32

# The forms of the dense solver, the row-space solver and a compact file. Each supports `len`, `diagonal` and `@`.
type ScatterMatrix = np.ndarray | GramMatrix | CompactMatrix


@dataclass(frozen=True)
class Statistics:
    """The per-class weights and means, and the within-class scatter, of a set of rows."""

    labels: tuple[Any, ...]  # (n_classes,) sorted
    row_counts: np.ndarray  # (n_classes,) the number of rows
    counts: np.ndarray  # (n_classes,) the total weight of the rows
    means: np.ndarray  # (n_classes, n_features)
    within: np.ndarray  # (n_features, n_features) scatter about the class means
    class_scatters: np.ndarray | None  # (n_classes, n_features, n_features) only for equal pooling
    resolution: Resolution


@dataclass(frozen=True)
class Scatter:
    """The scatter matrices of a fit, before shrinkage.

    `within` depends on the pooling and `between` on the priors. `total` depends on neither.
    """

    counts: np.ndarray  # (n_classes,)
    means: np.ndarray  # (n_classes, n_features)
    within: ScatterMatrix  # (n_features, n_features)
    between: ScatterMatrix  # (n_features, n_features)
    total: ScatterMatrix  # (n_features, n_features)
    principal_components: np.ndarray | None = None  # (n_features, n) stored with a compact `total`, which lacks them

    @property
    def is_dense(self) -> bool:
        return isinstance(self.total, np.ndarray)

    @property
    def mean(self) -> np.ndarray:
        """The (n_features,) weighted mean of all rows."""
        return compute_weighted_mean(self.means, self.counts)


def iterate_tiles(row_count: int, column_count: int) -> Iterator[slice]:
    """Return row slices of a (length, width) array, each small enough for its temporaries to fit in the CPU cache."""
    tile_row_count = max(_TILE_VALUE_COUNT // max(column_count, 1), 1)
    return (slice(start, start + tile_row_count) for start in range(0, row_count, tile_row_count))


@np.errstate(over="ignore", invalid="ignore")  # The solver reports a column that overflowed.
def compute_gram(x: np.ndarray) -> np.ndarray:
    """Return the (n_columns, n_columns) Gram matrix of `x` (n_rows, n_columns).

    When both operands share a buffer, NumPy calls BLAS syrk, which requires half the operations and is exactly
    symmetric.
    """
    n_columns = x.shape[1]
    if n_columns % 128:
        return np.dot(x.T, x)  # `@` would hold the GIL if the result is small.
    # NumPy mirrors syrk's triangle, which is six times as slow if the row stride is a multiple of 128.
    return np.matmul(x.T, x, out=np.empty((n_columns, n_columns + 8))[:, :n_columns])


def compute_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of the symmetric `matrix` (n_features, n_features), or raise LinAlgError.

    Large matrices use SciPy, because NumPy would transpose them twice.
    """
    if len(matrix) <= SMALL_FEATURE_COUNT:
        return np.linalg.cholesky(matrix)
    import scipy.linalg

    return scipy.linalg.cholesky(matrix.T, lower=True, check_finite=False)


def compute_weighted_mean(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (n_features,) mean of `x` (n_rows, n_features), weighted by `weights` (n_rows,).

    It is computed relative to one of the rows, so that it is exact for a constant column.
    """
    origin = x[weights.argmax()]
    return origin + (weights / weights.sum()) @ (x - origin)


def compute_degrees_of_freedom(weights: np.ndarray, mean_count: int) -> np.ndarray:
    """Return `weights - mean_count`, and 0 where that is only the rounding error of summing fractional weights."""
    difference = weights - mean_count
    return np.where(np.abs(difference) <= _WEIGHT_SUM_TOLERANCE * mean_count, 0.0, difference)


def compute_deviations(means: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (n_classes, n_features) centered `means` times the square roots of `weights` (n_classes,).

    Their Gram matrix is the between-class scatter B.
    """
    return (means - compute_weighted_mean(means, weights)) * np.sqrt(weights)[:, None]


def select_columns(statistics: Statistics, column_indices: np.ndarray) -> Statistics:
    """Return `statistics` restricted to `column_indices` (n_selected,). An index of -1 inserts an all-zero column."""
    if np.array_equal(column_indices, np.arange(len(statistics.within))):
        return statistics

    def take_columns(array: np.ndarray, n_feature_axes: int = 1) -> np.ndarray:
        if not array.shape[-1]:
            return np.zeros(array.shape[:-n_feature_axes] + (len(column_indices),) * n_feature_axes, array.dtype)
        for axis in (-1, -2)[:n_feature_axes]:
            array = array.take(column_indices, axis)
            array.swapaxes(axis, -1)[..., column_indices < 0] = 0
        return array

    return replace(
        statistics,
        means=take_columns(statistics.means),
        within=take_columns(statistics.within, 2),
        class_scatters=None if statistics.class_scatters is None else take_columns(statistics.class_scatters, 2),
        resolution=Resolution(*map(take_columns, vars(statistics.resolution).values())),
    )


class ClassMeans(Protocol):
    """The fields that Statistics and RowStatistics have in common."""

    @property
    def labels(self) -> tuple[Any, ...]: ...
    @property
    def row_counts(self) -> np.ndarray: ...
    @property
    def counts(self) -> np.ndarray: ...
    @property
    def means(self) -> np.ndarray: ...


class MergedClasses(NamedTuple):
    labels: tuple[Any, ...]
    row_counts: np.ndarray
    counts: np.ndarray
    means: np.ndarray
    first_indices: np.ndarray  # (n_first_classes,) the index in `labels` of each class of the first operand
    second_indices: np.ndarray  # (n_second_classes,)
    corrections: np.ndarray  # (n_second_classes, n_features) The merge adds their Gram matrix to W.


def _expand_classes(array: np.ndarray, class_indices: np.ndarray, n_classes: int) -> np.ndarray:
    expanded_array = np.zeros((n_classes, *array.shape[1:]), array.dtype)
    expanded_array[class_indices] = array
    return expanded_array


@np.errstate(over="ignore", invalid="ignore")
def merge_class_means(first_statistics: ClassMeans, second_statistics: ClassMeans) -> MergedClasses:
    """Return the classes of both sets of rows, by the pairwise update of Chan, Golub and LeVeque."""
    labels = (
        first_statistics.labels
        if first_statistics.labels == second_statistics.labels
        else tuple(sorted({*first_statistics.labels, *second_statistics.labels}))
    )
    index_by_label = {label: index for index, label in enumerate(labels)}
    first_indices = np.array([index_by_label[label] for label in first_statistics.labels], np.intp)
    second_indices = np.array([index_by_label[label] for label in second_statistics.labels], np.intp)
    row_counts = _expand_classes(first_statistics.row_counts, first_indices, len(labels))
    class_weights = _expand_classes(first_statistics.counts, first_indices, len(labels))
    means = _expand_classes(first_statistics.means, first_indices, len(labels))
    first_weights = class_weights[second_indices]
    row_counts[second_indices] += second_statistics.row_counts
    class_weights[second_indices] += second_statistics.counts
    # The fraction is exactly 1 for a class that only `second_statistics` contains.
    second_fractions = second_statistics.counts / class_weights[second_indices]
    corrections = np.empty_like(second_statistics.means)  # Each row is (mean2 - mean1) sqrt(n1 n2 / (n1 + n2)).
    for tile in iterate_tiles(*corrections.shape):
        first_means = means[second_indices[tile]]
        differences = second_statistics.means[tile] - first_means
        means[second_indices[tile]] = first_means + differences * second_fractions[tile, None]
        corrections[tile] = differences * np.sqrt(first_weights[tile] * second_fractions[tile])[:, None]
    return MergedClasses(labels, row_counts, class_weights, means, first_indices, second_indices, corrections)


@np.errstate(over="ignore", invalid="ignore")
def merge_statistics(first_statistics: Statistics, second_statistics: Statistics) -> Statistics:
    """Return the statistics of both sets of rows."""
    merged_classes = merge_class_means(first_statistics, second_statistics)
    corrections = merged_classes.corrections
    within = compute_gram(corrections)
    within += first_statistics.within
    within += second_statistics.within
    class_scatters = None
    if first_statistics.class_scatters is not None and second_statistics.class_scatters is not None:
        class_scatters = _expand_classes(
            first_statistics.class_scatters, merged_classes.first_indices, len(merged_classes.labels)
        )
        class_scatters[merged_classes.second_indices] += (
            second_statistics.class_scatters + corrections[:, :, None] * corrections[:, None, :]
        )
    resolution = first_statistics.resolution + second_statistics.resolution
    return Statistics(
        merged_classes.labels,
        merged_classes.row_counts,
        merged_classes.counts,
        merged_classes.means,
        within,
        class_scatters,
        resolution,
    )
