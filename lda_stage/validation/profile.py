"""The profile of a partition: statistics of a sample of its rows, which do not depend on any model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BUCKET_COUNT = 512  # Categories are counted by hash, so that a profile has a fixed size and contains no input value.
# A category or a class is correlated through pseudo-random codes, which are bytes of its hash.
_CATEGORY_CODE_COUNT = 4
_LABEL_CODE_COUNT = 8
_MAX_ANCHOR_COUNT = 32  # Each column is correlated with at most this many others, so the size is linear in the columns.
_WINSORIZED_FRACTION = 0.02  # of the values on each side of the median


@dataclass(frozen=True)
class PartitionSample:
    """Rows sampled from a partition."""

    values: np.ndarray  # (n_rows, n_numeric) a value that is not finite is missing
    category_hashes: np.ndarray  # (n_rows, n_categorical) uint64
    label_hashes: np.ndarray  # (n_rows,) uint64, and 0 for a missing label
    weights: np.ndarray  # (n_rows,) non-negative

    def select_rows(self, row_indices: np.ndarray) -> PartitionSample:
        return PartitionSample(*(array[row_indices] for array in vars(self).values()))


@dataclass(frozen=True)
class PartitionProfile:
    """Weighted statistics of a `PartitionSample`. A size is an effective row count (Kish).

    Numeric columns precede categorical columns. An encoded column is a numeric column or one code of a categorical
    column.
    """

    row_count: int  # of the entire partition
    sample_size: float
    labelled_size: float
    observed_fractions: np.ndarray  # (n_numeric,) of the values that are not missing
    means: np.ndarray  # (n_numeric,) winsorized, as are the next two; NaN if all values are missing
    standard_deviations: np.ndarray  # (n_numeric,)
    kurtoses: np.ndarray  # (n_numeric,)
    category_fractions: np.ndarray  # (n_categorical, BUCKET_COUNT)
    feature_correlations: np.ndarray  # (n_encoded, n_anchors) 0 for two codes of the same column
    label_correlations: np.ndarray  # (n_encoded, _LABEL_CODE_COUNT)


class _StandardizedColumns(NamedTuple):
    scores: np.ndarray  # (n_rows, n_columns) float32 z-scores, and 0 for a missing value or a constant column
    is_missing: np.ndarray  # (n_rows, n_columns)
    observed_weights: np.ndarray  # (n_columns,)
    means: np.ndarray  # (n_columns,)
    standard_deviations: np.ndarray  # (n_columns,)


def concatenate_samples(samples: Sequence[PartitionSample]) -> PartitionSample:
    arrays_by_field = zip(*(vars(sample).values() for sample in samples), strict=True)
    return PartitionSample(*map(np.concatenate, arrays_by_field))


def get_source_columns(n_numeric: int, n_categorical: int) -> np.ndarray:
    """Return the (n_encoded,) column index of each encoded column."""
    return np.repeat(np.arange(n_numeric + n_categorical), [1] * n_numeric + [_CATEGORY_CODE_COUNT] * n_categorical)


def select_spaced_indices(length: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `length`, including the first and the last."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(np.intp)


@np.errstate(all="ignore")  # A statistic of no values is NaN.
def compute_profile(sample: PartitionSample, row_count: int) -> PartitionProfile:
    """Return the profile of a partition that has `row_count` rows, from its `sample`, which may be empty."""
    if not sample.weights.all():
        sample = sample.select_rows(np.flatnonzero(sample.weights))
    weights = sample.weights / sample.weights.max(initial=0)
    weights /= weights.sum()
    n_numeric = sample.values.shape[1]
    encoded_columns = _winsorize_values(sample.values)
    if category_codes := [_get_codes(hashes, _CATEGORY_CODE_COUNT) for hashes in sample.category_hashes.T]:
        encoded_columns = np.hstack([encoded_columns, *category_codes])
    columns = _standardize_columns(encoded_columns, weights)
    squared_scores = np.square(columns.scores[:, :n_numeric])
    observed_fractions = columns.observed_weights[:n_numeric]

    source_columns = get_source_columns(n_numeric, len(category_codes))
    anchor_indices = select_spaced_indices(len(source_columns), _MAX_ANCHOR_COUNT)
    feature_correlations = _compute_correlations(columns, columns, anchor_indices, weights)
    feature_correlations[source_columns[:, None] == source_columns[anchor_indices]] = 0

    is_labelled = sample.label_hashes != 0
    label_weights = weights[is_labelled]
    label_codes = _standardize_columns(_get_codes(sample.label_hashes[is_labelled], _LABEL_CODE_COUNT), label_weights)
    labelled_columns = (
        columns if is_labelled.all() else _standardize_columns(encoded_columns[is_labelled], label_weights)
    )
    buckets = (sample.category_hashes.T % BUCKET_COUNT).astype(np.intp)
    category_fractions = [np.bincount(column_buckets, weights, BUCKET_COUNT) for column_buckets in buckets]
    return PartitionProfile(
        row_count=row_count,
        sample_size=_compute_effective_size(weights),
        labelled_size=_compute_effective_size(label_weights),
        observed_fractions=observed_fractions,
        means=columns.means[:n_numeric],
        standard_deviations=columns.standard_deviations[:n_numeric],
        kurtoses=weights.astype(np.float32) @ np.square(squared_scores) / observed_fractions,
        category_fractions=np.array(category_fractions, np.float32).reshape(-1, BUCKET_COUNT),
        feature_correlations=feature_correlations,
        label_correlations=_compute_correlations(labelled_columns, label_codes, slice(None), label_weights),
    )


def _compute_effective_size(weights: np.ndarray) -> float:
    squared_sum = float(weights @ weights)
    return float(weights.sum()) ** 2 / squared_sum if squared_sum else 0.0


def _get_codes(hashes: np.ndarray, code_count: int) -> np.ndarray:
    """Return the last `code_count` bytes of `hashes` (n_rows,), as (n_rows, code_count) floats."""
    return hashes.astype("<u8").view(np.uint8).reshape(-1, 8)[:, -code_count:].astype(np.float64)


def _winsorize_values(values: np.ndarray) -> np.ndarray:
    """Return `values` (n_rows, n_numeric) with the extremes of each column clipped, and NaN for missing values.

    The clipped count is a fraction of the values beyond the median, not of all, so a sparse column remains
    non-constant.
    """
    values = np.array(values, np.float64, order="F")
    if not len(values):
        return values
    is_observed = np.isfinite(values)
    values[~is_observed] = np.nan
    sorted_values = np.sort(values, axis=0)  # NaN is sorted last
    last_indices = is_observed.sum(axis=0) - 1
    column_indices = np.arange(values.shape[1])
    medians = sorted_values[last_indices // 2, column_indices]
    lower_indices = (_WINSORIZED_FRACTION * (values < medians).sum(axis=0)).astype(np.intp)
    upper_indices = last_indices - (_WINSORIZED_FRACTION * (values > medians).sum(axis=0)).astype(np.intp)
    bounds = sorted_values[lower_indices, column_indices], sorted_values[upper_indices, column_indices]
    return values.clip(*bounds, out=values)


def _standardize_columns(x: np.ndarray, weights: np.ndarray) -> _StandardizedColumns:
    """Standardize `x` (n_rows, n_columns), in which NaN is missing, with `weights` (n_rows,)."""
    is_missing = np.isnan(x)
    observed_weights = weights @ ~is_missing if is_missing.any() else np.full(x.shape[1], weights.sum())
    # The values are first mapped to [0, 1], so that the mean of a constant column is exact and no square overflows.
    minima = np.fmin.reduce(x, axis=0, initial=np.inf)
    ranges = np.fmax.reduce(x, axis=0, initial=-np.inf) - minima
    residuals = x - minima
    residuals /= np.where(ranges > 0, ranges, 1)
    residuals[is_missing] = 0
    offsets = weights @ residuals / observed_weights
    residuals -= offsets
    residuals[is_missing] = 0
    deviations = np.sqrt(np.einsum("i,ij,ij->j", weights, residuals, residuals) / observed_weights)
    scores = np.divide(residuals, np.where(deviations > 0, deviations, 1), dtype=np.float32)
    return _StandardizedColumns(scores, is_missing, observed_weights, minima + offsets * ranges, deviations * ranges)


def _compute_correlations(
    left: _StandardizedColumns, right: _StandardizedColumns, right_indices: np.ndarray | slice, weights: np.ndarray
) -> np.ndarray:
    """Return the (n_left, n_right_indices) correlations over the observed pairs, or 0 where there are none."""
    row_weights = weights.astype(np.float32)[:, None]
    pair_weights = row_weights.sum()
    if left.is_missing.any() or right.is_missing.any():
        pair_weights = ~left.is_missing.T @ (~right.is_missing[:, right_indices] * row_weights)
    correlations = left.scores.T @ (right.scores[:, right_indices] * row_weights) / pair_weights
    return np.nan_to_num(correlations).clip(-1, 1)
