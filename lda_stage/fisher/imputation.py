"""Mean imputation of missing values in the same pass that computes the mean.

A missing value is replaced by a provisional fill value c, and flagged in an indicator column g. The column x imputed
with the mean m is then x + (m - c) g. This map is linear, so it can be applied to the statistics instead of the rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from lda_stage.fisher.statistics import Statistics

NO_INDICATOR = -1


@dataclass(frozen=True, eq=False)
class MissingPattern:
    """The missing-value indicators and fill values of the numeric columns.

    Columns that are missing in the same rows, as the elements of a vector usually are, share an indicator.
    """

    indicators: np.ndarray  # (n_numeric,) the indicator index of each column, or NO_INDICATOR
    fill_values: np.ndarray  # (n_numeric,) 0 for a column without observed values
    observed_weights: np.ndarray  # (n_numeric,) the total weight of the rows in which the column is not missing

    @classmethod
    def create_empty(cls, n_numeric: int) -> MissingPattern:
        return cls(np.full(n_numeric, NO_INDICATOR), np.zeros(n_numeric), np.zeros(n_numeric))

    @cached_property
    def representative_columns(self) -> np.ndarray:
        """The (n_indicators,) index of the first column that uses each indicator."""
        indicators, first_columns = np.unique(self.indicators, return_index=True)
        return first_columns[indicators != NO_INDICATOR]

    def adapt_to_block(self, x: np.ndarray, is_finite: np.ndarray, row_mask: np.ndarray) -> MissingPattern:
        """Return a pattern that also describes the rows `row_mask` (n_rows,) of `x`, which is `self` if possible.

        `x` and `is_finite` are (n_rows, n_numeric).
        """
        row_bits = np.packbits(row_mask)
        missing_bits = ~np.packbits(is_finite.T, axis=1) & row_bits
        # The appended row of zeros is selected by NO_INDICATOR.
        indicator_bits = np.vstack([missing_bits[self.representative_columns], np.zeros_like(row_bits)])
        has_observed_values = (missing_bits != row_bits).any(axis=1)
        newly_observed_columns = np.flatnonzero((self.observed_weights == 0) & has_observed_values)
        if not len(newly_observed_columns) and np.array_equal(indicator_bits[self.indicators], missing_bits):
            return self
        fill_values = self.fill_values.copy()
        observed_weights = self.observed_weights.copy()
        for column in newly_observed_columns:
            # Use a median, because an outlier would lose precision, and a median is exact for a constant column.
            values = x[:512, column][is_finite[:512, column] & row_mask[:512]]
            if len(values) <= 16:
                values = x[:, column][is_finite[:, column] & row_mask]
            fill_values[column] = np.sort(values)[len(values) // 2]
            observed_weights[column] = 1
        block_keys = [bits.tobytes() if bits.any() else NO_INDICATOR for bits in missing_bits]
        return MissingPattern(_assign_indicators(self.indicators.tolist(), block_keys), fill_values, observed_weights)

    def append_indicators(self, x: np.ndarray, is_finite: np.ndarray) -> np.ndarray:
        """Return `x` (n_rows, n_numeric) imputed and followed by the indicators: (n_rows, n_numeric + n_indicators)."""
        if not len(self.representative_columns):
            return x
        n_rows, n_numeric = x.shape
        order: Literal["C", "F"] = "F" if x.strides[0] < x.strides[1] else "C"
        dtype = np.result_type(x, self._downcast_fill_values)
        augmented_rows = np.empty((n_rows, n_numeric + len(self.representative_columns)), dtype, order)
        impute_values(x, is_finite, self._downcast_fill_values, augmented_rows[:, :n_numeric])
        np.logical_not(is_finite[:, self.representative_columns], out=augmented_rows[:, n_numeric:])
        return augmented_rows

    @cached_property
    @np.errstate(over="ignore")
    def _downcast_fill_values(self) -> np.ndarray:
        """The `fill_values` in float32 if that is lossless, otherwise in float64."""
        float32_values = self.fill_values.astype(np.float32)
        return float32_values if np.array_equal(float32_values, self.fill_values) else self.fill_values

    @property
    def origin(self) -> np.ndarray:
        """The (n_numeric + n_indicators,) augmented row in which every value is missing."""
        return np.concatenate([self.fill_values, np.ones(len(self.representative_columns))])

    def compute_means(self, sums: np.ndarray, total_weight: float) -> MissingPattern:
        """Return the pattern with the column means as fill values.

        `sums` (n_numeric + n_indicators,) is the weighted sum of the augmented rows minus `origin`.
        """
        n_numeric = len(self.fill_values)
        weights_by_indicator = np.append(-sums[n_numeric:], total_weight)  # NO_INDICATOR selects the last element.
        observed_weights = np.where(self.observed_weights > 0, weights_by_indicator[self.indicators], 0)
        means = self.fill_values + _divide_or_zero(sums[:n_numeric], observed_weights)
        return MissingPattern(self.indicators, np.where(observed_weights > 0, means, 0), observed_weights)

    @np.errstate(over="ignore", invalid="ignore")  # The solver reports a column that overflowed.
    def __add__(self, other: MissingPattern) -> MissingPattern:
        indicators = _assign_indicators(self.indicators.tolist(), other.indicators.tolist())
        observed_weights = self.observed_weights + other.observed_weights
        other_fraction = _divide_or_zero(other.observed_weights, observed_weights)
        fill_values = self.fill_values + (other.fill_values - self.fill_values) * other_fraction
        return MissingPattern(indicators, fill_values, observed_weights)


def impute_values(x: np.ndarray, is_finite: np.ndarray, fill_values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write `np.where(is_finite, x, fill_values)` to `out` (n_rows, n_features). `fill_values` is (n_features,).

    `np.where` branches, which is slow for scattered missing values. Integer arithmetic on the bits is exact.
    """
    integer_type = f"i{out.itemsize}"
    out_bits = out.view(integer_type)
    fill_bits = fill_values.astype(out.dtype, copy=False).view(integer_type)
    np.subtract(x.astype(out.dtype, copy=False).view(integer_type), fill_bits, out=out_bits)
    out_bits *= is_finite
    out_bits += fill_bits
    return out


def _assign_indicators(first_keys: list, second_keys: list) -> np.ndarray:
    """Return (n_numeric,) indicator indices, one for each distinct pair of `first_keys` and `second_keys`."""
    index_by_pair = {(NO_INDICATOR, NO_INDICATOR): NO_INDICATOR}
    pairs = zip(first_keys, second_keys, strict=True)
    return np.array([index_by_pair.setdefault(pair, len(index_by_pair) - 1) for pair in pairs], np.intp)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(len(denominator)), where=denominator > 0)


@np.errstate(over="ignore", invalid="ignore")
def update_fill_values(
    statistics: Statistics, missing_pattern: MissingPattern, old_fill_values: np.ndarray
) -> Statistics:
    """Return augmented `statistics` with `old_fill_values` (n_numeric,) replaced by those of `missing_pattern`."""
    has_indicator = missing_pattern.indicators != NO_INDICATOR
    changed_columns = np.flatnonzero(has_indicator & (missing_pattern.fill_values != old_fill_values))
    if not len(changed_columns):
        return statistics
    indicator_columns = len(old_fill_values) + missing_pattern.indicators[changed_columns]
    fill_changes = (missing_pattern.fill_values - old_fill_values)[changed_columns]

    def apply_changes(array: np.ndarray, n_feature_axes: int) -> np.ndarray:
        array = array.copy()
        for view in (array, array.swapaxes(-1, -2))[:n_feature_axes]:
            view[..., changed_columns] += view[..., indicator_columns] * fill_changes
        return array

    return replace(
        statistics,
        means=apply_changes(statistics.means, 1),
        within=apply_changes(statistics.within, 2),
        class_scatters=None if statistics.class_scatters is None else apply_changes(statistics.class_scatters, 2),
    )
