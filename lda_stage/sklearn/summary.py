"""The mergeable summary that FisherLDA computes from its training rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_X_y

from lda_stage.arrow.types import get_epsilon
from lda_stage.config.schema import FitConfig
from lda_stage.errors import DataError, format_size
from lda_stage.features.basis import Basis
from lda_stage.features.dataframes import get_column_types, get_dense_rows
from lda_stage.features.lazy import is_dask
from lda_stage.fisher import mixed_precision
from lda_stage.fisher.accumulator import Accumulator, get_block_row_count
from lda_stage.fisher.rank import RANK_SAMPLE_ROWS
from lda_stage.fisher.row_statistics import (
    RowStatistics,
    SolverStatistics,
    merge_row_statistics,
    prefers_row_space,
    select_dense_statistics,
    summarize_matrix,
)
from lda_stage.fisher.statistics import Statistics, merge_statistics
from lda_stage.fitting import MAX_FEATURES, require_feature_limit
from lda_stage.sklearn.validation import ARRAY_OPTIONS, check_labels, convert_labels, convert_weights

_MAX_SAMPLE_VALUES = 1 << 23
_COPIED_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class Summary:
    statistics: SolverStatistics  # of the classes that have a positive total weight
    labels: frozenset[Any]  # all labels in y, including those whose rows all have weight zero
    epsilons: np.ndarray  # (n_features,) or (1,) the machine epsilon of each column's dtype
    sample_rows: np.ndarray  # (n_sampled, n_features) input rows, on which the solver verifies linear dependencies
    has_object_labels: bool
    by_class: bool  # whether pooling is equal, for which dense statistics have class scatters
    basis: Basis | None  # `statistics` has its terms after the features

    def merge(self, later_summary: Summary) -> Summary:
        if self.by_class != later_summary.by_class:
            raise DataError("pooling cannot change between calls of partial_fit. Call fit to restart.")
        check_labels([next(iter(self.labels)), next(iter(later_summary.labels))])
        sample_rows = np.concatenate([later_summary.sample_rows, self.sample_rows])
        stride = len(sample_rows) // (2 * RANK_SAMPLE_ROWS + 1) + 1
        return Summary(
            statistics=_merge_solver_statistics(self.statistics, later_summary.statistics, self.by_class),
            labels=self.labels | later_summary.labels,
            epsilons=np.maximum(self.epsilons, later_summary.epsilons),
            sample_rows=sample_rows[::stride],
            has_object_labels=later_summary.has_object_labels,
            by_class=self.by_class,
            basis=self.basis,
        )

    def drop_sample_rows(self) -> Summary:
        return replace(self, sample_rows=self.sample_rows[:0].copy())  # a view would reference the rows

    def drop_residuals(self) -> Summary:
        statistics = self.statistics
        return replace(self, statistics=statistics.drop_residuals()) if isinstance(statistics, RowStatistics) else self


def require_residuals(statistics: SolverStatistics) -> None:
    if isinstance(statistics, RowStatistics) and not statistics.has_residuals:
        raise DataError(
            "The estimator was pickled or copied with fewer rows than features. Those rows are not stored, so its fit "
            "cannot be continued. Call fit with all rows."
        )


def _merge_solver_statistics(
    first_statistics: SolverStatistics, second_statistics: SolverStatistics, by_class: bool
) -> SolverStatistics:
    """Merge in the row space while there are fewer rows than features, and otherwise as dense statistics."""
    require_residuals(first_statistics)
    feature_count = first_statistics.means.shape[1]
    row_count = first_statistics.row_counts.sum() + second_statistics.row_counts.sum()
    if (
        isinstance(first_statistics, RowStatistics)
        and isinstance(second_statistics, RowStatistics)
        and row_count < feature_count
    ):
        _require_row_space_memory(
            int(row_count), feature_count, len({*first_statistics.labels, *second_statistics.labels})
        )
        return merge_row_statistics(first_statistics, second_statistics)
    require_feature_limit(feature_count)
    all_columns = np.arange(feature_count)
    return merge_statistics(
        *(select_dense_statistics(operand, all_columns, by_class) for operand in (first_statistics, second_statistics))
    )


def validate_rows(
    X: Any, y: Any, sample_weight: Any, validate: Callable[..., Any] = check_X_y
) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray | None]:
    """Return X as a matrix, the sorted distinct labels, the (n_rows,) indices into those, and the weights."""
    y = convert_labels(y)
    try:
        X, y = validate(X, y, **ARRAY_OPTIONS)
        labels, class_indices = np.unique(y, return_inverse=True)
    except TypeError:  # possibly from sorting labels of different types
        check_labels(np.ravel(y).tolist())
        raise
    if labels.dtype.kind in "OU":
        check_labels(labels.tolist())
    if labels.dtype.kind in "fO":  # other dtypes are always discrete, and the check is slow
        check_classification_targets(y)
    weights = None if sample_weight is None else convert_weights(sample_weight, len(y))
    return X, labels, class_indices, weights


def summarize_rows(
    X: Any,
    y: Any,
    sample_weight: Any,
    settings: FitConfig,
    is_incremental: bool,
    basis: Basis | None,
    validate: Callable[..., Any] = check_X_y,
) -> Summary:
    """Summarize data in memory, for `partial_fit` if `is_incremental`. `validate` has the signature of `check_X_y`."""
    column_dtypes = get_column_types(X)  # before validation converts the columns to one dtype
    X, labels, class_indices, weights = validate_rows(X, y, sample_weight, validate)
    row_count, feature_count = X.shape
    expanded_count = feature_count + (basis.n_terms if basis else 0)
    is_included = np.ones(row_count, bool) if weights is None else weights > 0
    included_indices = np.flatnonzero(is_included)
    # Only dense statistics can be pickled and then continued, so `partial_fit` uses them up to their limit.
    allows_row_space = len(included_indices) > 0 and (not is_incremental or feature_count > MAX_FEATURES)
    uses_row_space = allows_row_space and not basis and prefers_row_space(len(included_indices), feature_count)
    require_feature_limit(expanded_count, uses_row_space)

    def accumulate_statistics(allow_float32: bool) -> Statistics:
        accumulator = Accumulator(expanded_count, settings.pooling == "equal", allow_float32=allow_float32)
        block_size = get_block_row_count(expanded_count)
        for start in range(0, row_count, block_size):
            rows = slice(start, start + block_size)
            block_weights = None if weights is None else weights[rows]
            block = get_dense_rows(X, start, block_size)
            if basis:
                block = np.hstack([block, basis.compute_terms(block, ())])
            accumulator.add(block, class_indices[rows], block_weights, is_included[rows])
        return accumulator.finalize(list(labels))

    statistics: SolverStatistics
    if uses_row_space:
        _require_row_space_memory(len(included_indices), feature_count, len(labels))
        x = _copy_dense_rows(X, included_indices)
        included_weights = None if weights is None else weights[included_indices]
        statistics = summarize_matrix(x, class_indices[included_indices], included_weights, list(labels))
    else:
        statistics = mixed_precision.accumulate_with_fallback(
            accumulate_statistics, row_count if settings.precision == "auto" else 0, expanded_count
        )
    sample_size = min(RANK_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // feature_count)
    sample_indices = included_indices[:: row_count // sample_size + 1]
    return Summary(
        statistics=statistics,
        labels=frozenset(labels),
        epsilons=np.array([get_epsilon(dtype) for dtype in column_dtypes or [X.dtype]]),
        sample_rows=get_dense_rows(X[sample_indices], 0, RANK_SAMPLE_ROWS),
        has_object_labels=labels.dtype == object,
        by_class=settings.pooling == "equal",
        basis=basis,
    )


def _require_row_space_memory(row_count: int, feature_count: int, class_count: int) -> None:
    """Reject a fit that exceeds physical memory, which is possible even for a small sparse X."""
    if row_count * feature_count <= _MAX_SAMPLE_VALUES:
        return
    from lda_stage.steps.memory import RowSpaceMemory, read_machine_memory

    required_bytes = RowSpaceMemory(row_count, solver_rows=0).compute_bytes(feature_count, class_count, 1)
    if required_bytes > (max_bytes := read_machine_memory()):
        raise DataError(
            f"Fitting {row_count:,} rows of {feature_count:,} features requires {format_size(required_bytes)} of "
            f"memory, but this machine or container has {format_size(max_bytes)}. Use fewer rows or features."
        )


def _copy_dense_rows(X: Any, row_indices: np.ndarray) -> np.ndarray:
    """Return the rows `row_indices` of a dense or sparse `X` as a new float64 array, copied one block at a time."""
    x = np.empty((len(row_indices), X.shape[1]))
    block_size = max(_COPIED_BLOCK_VALUES // X.shape[1], 1)
    for start in range(0, len(x), block_size):
        rows = slice(start, start + block_size)
        x[rows] = get_dense_rows(X[row_indices[rows]], 0, block_size)
    return x


def summarize_partitions(
    X: Any, y: Any, sample_weight: Any, settings: FitConfig, is_incremental: bool, basis: Basis | None
) -> Summary:
    """Summarize data of which at least one argument is a Dask collection."""
    from lda_stage.executor import limit_blas_threads

    def summarize_partition(x: Any, y: Any, weights: Any) -> Summary | None:
        with limit_blas_threads(with_scipy=True):
            return summarize_rows(x, y, weights, settings, is_incremental, basis) if len(y) else None

    if summary := reduce_labelled_partitions(summarize_partition, _merge_summaries, X, y, sample_weight):
        return summary
    raise DataError("X has no rows.")


def reduce_labelled_partitions[Value](
    process: Callable[[Any, Any, Any], Value],
    merge_values: Callable[[Value, Value], Value],
    X: Any,
    y: Any,
    sample_weight: Any,
) -> Value:
    """Call `process(x, y, weights)` on the corresponding rows of each partition, and merge the results."""
    from lda_stage.executor.collections import reduce_partitions

    if y is None:
        raise DataError("y is None; expected a label for each row of X.")
    y = convert_labels(y)
    targets = [target if target is None or is_dask(target) else np.atleast_1d(target) for target in (y, sample_weight)]
    return reduce_partitions(process, merge_values, X, targets)


def _merge_summaries(left: Summary | None, right: Summary | None) -> Summary | None:
    return left.merge(right) if left and right else left or right
