"""Pass 1 of the row-space solver: collect the fitted rows on the driver, and compute their statistics.

The task results contain input rows, so they are never cached.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lda_stage.arrow.memory import release_free_memory
from lda_stage.dataset.tasks import Task
from lda_stage.errors import DataError, format_names
from lda_stage.executor import Executor, TaskContext, limit_blas_threads
from lda_stage.features.batches import Batch, RowCounts, read_batches
from lda_stage.features.categorical import CategoricalFeature, EncodedCategories
from lda_stage.features.folds import FoldAssigner
from lda_stage.features.frequency_sketch import FrequencySketch
from lda_stage.features.labels import LabelEncoder
from lda_stage.features.numeric import get_element_names
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.gram_matrix import iterate_column_tiles
from lda_stage.fisher.rank import UnusableFeatureError
from lda_stage.fisher.row_statistics import RowStatistics, summarize_matrix
from lda_stage.fisher.solver import NO_ROWS_MESSAGE
from lda_stage.fitting import require_feature_limit
from lda_stage.parquet.reader import ParquetReader
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.runner import Pass, run_uncached_pass


@dataclass(frozen=True)
class FittedRows:
    """All fitted rows of a job, in input order."""

    x: np.ndarray  # (n_rows, n_numeric) float32 or float64; a missing value is not finite
    labels: list[Any]  # (n_classes,) the sorted stored labels
    class_indices: np.ndarray  # (n_rows,) into `labels`
    weights: np.ndarray | None  # (n_rows,)
    categories: tuple[EncodedCategories, ...]  # one for each categorical column
    fold_keys: list[Any]  # (n_rows,) elements of `FoldAssigner.fold_keys`
    hashes: np.ndarray | None  # (n_rows,) see `Batch.hashes`
    row_counts: RowCounts
    missing_counts: dict[str, int]  # rows with a missing value, by column


@dataclass(frozen=True)
class _FittedBatch:
    """The fitted rows of one Batch, with task-independent labels and keys."""

    x_blocks: list[np.ndarray]
    row_labels: list[Any]
    weights: np.ndarray | None
    category_keys: list[pa.Array]  # (n_rows,) for each categorical column
    fold_keys: list[Any]
    hashes: np.ndarray | None
    row_counts: RowCounts
    missing_counts: Counter[str]


@dataclass(frozen=True)
class _CollectPass(Pass[list[_FittedBatch]]):
    read_spec: ReadSpec
    reader: ParquetReader

    title = "accumulate"
    result_type = list

    def process_task(self, task: Task, context: TaskContext) -> list[_FittedBatch]:
        assert self.read_spec.label
        label_encoder = LabelEncoder(self.read_spec.label)
        fold_assigner = FoldAssigner(self.read_spec)
        batches = read_batches(task, self.read_spec, label_encoder, context, self.reader)
        return [_extract_fitted_rows(batch, label_encoder, fold_assigner) for batch in batches]

    def merge(self, left: list[_FittedBatch], right: list[_FittedBatch]) -> list[_FittedBatch]:
        return left + right


def _extract_fitted_rows(batch: Batch, label_encoder: LabelEncoder, fold_assigner: FoldAssigner) -> _FittedBatch:
    row_indices = np.flatnonzero(batch.is_fitted)
    fold_codes = fold_assigner.assign_folds(batch)
    fitted_fold_codes = np.zeros(len(row_indices), int) if fold_codes is None else fold_codes[row_indices]
    labels = label_encoder.labels
    fold_keys = fold_assigner.fold_keys
    return _FittedBatch(
        x_blocks=[x[batch.is_fitted[row_slice]] for row_slice, x in batch.iterate_blocks()],
        row_labels=[labels[code] for code in batch.class_codes[row_indices]],
        weights=None if batch.weights is None else batch.weights[row_indices],
        category_keys=[
            encoded_column.category_keys.take(encoded_column.indices[row_indices])
            for encoded_column in batch.categories
        ],
        fold_keys=[fold_keys[code] for code in fitted_fold_codes],
        hashes=None if batch.hashes is None else batch.hashes[row_indices],
        row_counts=batch.row_counts,
        missing_counts=batch.missing_counts,
    )


def require_fit_tasks(job: JobPlan) -> None:
    if not job.fit_tasks:
        raise DataError("No rows are left to fit: fit.where excludes every partition. Check fit.where.")


def read_fitted_rows(job: JobPlan, executor: Executor) -> FittedRows:
    """Read the fitted rows of `job`, of which there must be at least one."""
    require_fit_tasks(job)
    batches = run_uncached_pass(_CollectPass(job.read_spec, job.reader), job.fit_tasks, executor)
    release_free_memory()
    row_labels = [label for batch in batches for label in batch.row_labels]
    if not row_labels:
        raise DataError(NO_ROWS_MESSAGE)
    index_by_label = {label: index for index, label in enumerate(sorted(set(row_labels)))}
    x_blocks = [block for batch in batches for block in batch.x_blocks]
    keys_by_column = zip(*(batch.category_keys for batch in batches), strict=True)
    row_indices = np.arange(len(row_labels))
    missing_counts = Counter[str]()
    for batch in batches:
        missing_counts.update(batch.missing_counts)
    return FittedRows(
        x=x_blocks[0] if len(x_blocks) == 1 else np.concatenate(x_blocks),
        labels=list(index_by_label),
        class_indices=np.array([index_by_label[label] for label in row_labels]),
        weights=_concatenate_optional_arrays([batch.weights for batch in batches]),
        categories=tuple(EncodedCategories(pa.concat_arrays(keys), row_indices) for keys in keys_by_column),
        fold_keys=[key for batch in batches for key in batch.fold_keys],
        hashes=_concatenate_optional_arrays([batch.hashes for batch in batches]),
        row_counts=sum((batch.row_counts for batch in batches), RowCounts()),
        missing_counts=missing_counts,
    )


def _concatenate_optional_arrays(arrays: list[np.ndarray | None]) -> np.ndarray | None:
    present_arrays = [array for array in arrays if array is not None]
    return np.concatenate(present_arrays) if present_arrays else None


def require_observed_values(rows: FittedRows, read_spec: ReadSpec) -> None:
    """Reject a feature that is missing in all of `rows`."""
    if read_spec.missing == "mean":
        require_imputable_features(np.isfinite(rows.x).any(axis=0), read_spec)


def require_imputable_features(has_values: np.ndarray, read_spec: ReadSpec) -> None:
    """Reject the features for which `has_values` (n_numeric,) is false."""
    if empty_indices := np.flatnonzero(~has_values).tolist():
        feature_names = get_element_names(read_spec.features)
        empty_names = format_names(feature_names[index] for index in empty_indices)
        raise UnusableFeatureError(
            f"No fitted row has a value of {empty_names}, so there is no mean to impute. Add the columns to "
            "input.exclude.",
            empty_indices,
            "no fitted row has a value",
        )


def compute_row_statistics(
    rows: FittedRows,
    read_spec: ReadSpec,
    max_categories: int,
    row_indices: np.ndarray,
    require_memory: Callable[[int], object] = lambda n_features: None,
) -> tuple[RowStatistics, ReadSpec]:
    """Return the statistics of `rows` at `row_indices`, and `read_spec` with their categories and fill values.

    `require_memory` is called with the number of features before the residuals are allocated.
    """
    weights = None if rows.weights is None else rows.weights[row_indices]
    row_weights = np.ones(len(row_indices)) if weights is None else weights
    categories = [
        replace(encoded_column, indices=encoded_column.indices[row_indices]) for encoded_column in rows.categories
    ]
    categorical_columns = tuple(
        _select_categories(column, encoded_column, row_weights, max_categories)
        for column, encoded_column in zip(read_spec.categorical, categories, strict=True)
    )
    read_spec = replace(read_spec, categorical=categorical_columns)
    require_feature_limit(read_spec.n_features, uses_row_space=True)
    require_memory(read_spec.n_features)

    n_numeric = rows.x.shape[1]
    x = np.empty((len(row_indices), read_spec.n_features))
    for target_row, row_index in zip(x, row_indices, strict=True):  # `rows.x[row_indices]` would be one more copy.
        target_row[:n_numeric] = rows.x[row_index]
    indicator_slices = read_spec.feature_schema.indicator_slices
    for column, encoded_column, indicator_slice in zip(categorical_columns, categories, indicator_slices, strict=True):
        x[:, indicator_slice] = encoded_column.get_category_indices(column)[:, None] == np.arange(column.n_indicators)
    with limit_blas_threads():
        if read_spec.missing == "mean":
            read_spec = replace(read_spec, fill_values=_impute_means(x, row_weights))
        return summarize_matrix(x, rows.class_indices[row_indices], weights, rows.labels), read_spec


def _select_categories(
    column: CategoricalFeature, encoded_column: EncodedCategories, weights: np.ndarray, max_categories: int
) -> CategoricalFeature:
    sketch, _ = FrequencySketch().add_counts(encoded_column.category_keys.take(encoded_column.indices), weights)
    return sketch.select_categories(column, max_categories, was_pruned=False)


@np.errstate(over="ignore", invalid="ignore")  # The solver reports a column that overflowed.
def _impute_means(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Replace the missing values of `x` (n_rows, n_features) by the column means under `weights`, and return the means.

    A column without observed values is filled with 0.
    """
    means = np.empty(x.shape[1])
    for tile in iterate_column_tiles(*x.shape):
        values = x[:, tile]
        is_observed = np.isfinite(values)
        observed_weights = weights @ is_observed
        has_values = observed_weights > 0
        # The means are computed relative to an observed value, so that they are exact for a constant column.
        origins = np.where(has_values, values[is_observed.argmax(axis=0), np.arange(values.shape[1])], 0)
        sums = weights @ np.where(is_observed, values - origins, 0)
        means[tile] = origins + sums / np.where(has_values, observed_weights, 1)
        np.copyto(values, means[tile], where=~is_observed)
    return means
