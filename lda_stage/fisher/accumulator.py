"""Accumulation of blocks of rows into Statistics.

Raw sums of squares suffer catastrophic cancellation on data with a large offset. Each row is therefore shifted by an
estimate of its class mean, and `finalize` corrects for the difference between the shift and the mean (the shifted-data
algorithm; Chan, Golub and LeVeque). Blocks are always summed in float64. The cross-products within a block may be
computed in float32, under a `PrecisionGuard`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lda_stage.fisher.class_index import ClassIndex, argsort_by_class, gather_indices, gather_rows, is_column_major
from lda_stage.fisher.indicators import IndicatorSums
from lda_stage.fisher.mixed_precision import PrecisionGuard, PrecisionLossError
from lda_stage.fisher.resolution import ResolutionSampler
from lda_stage.fisher.statistics import Statistics, compute_gram, iterate_tiles

_MAX_DENSE_FEATURES = 20_000
_WIDE_BLOCK_VALUE_COUNT = 1 << 21
_SHIFT_SAMPLE_ROWS = 512  # The shifts of new classes are estimated from about this many rows of a block.


def get_block_row_count(n_features: int) -> int:
    """Return a block row count that is large enough for efficient BLAS calls.

    It is not a power of two, because the columns of such a block would map to the same CPU cache sets.
    """
    if n_features > _MAX_DENSE_FEATURES:  # Such rows are only copied and projected.
        return max(_WIDE_BLOCK_VALUE_COUNT // n_features, 1)
    return 4000 * min(max(64 // max(n_features, 1), 1), 8)


class ScratchBuffer:
    """Memory for the residuals of one block. Accumulators that do not run concurrently may share it."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def get_matrix(self, n_rows: int, n_columns: int, dtype: np.dtype, column_major: bool) -> np.ndarray:
        """Return an uninitialized (n_rows, n_columns) matrix, which is valid until the next call."""
        byte_count = n_rows * n_columns * dtype.itemsize
        if self._buffer.size < byte_count:
            self._buffer = np.empty(byte_count, np.uint8)
        return self._buffer[:byte_count].view(dtype).reshape((n_rows, n_columns), order="F" if column_major else "C")


class Accumulator:
    """Accumulates the class weights, class means and within-class scatter of blocks of rows."""

    def __init__(
        self,
        n_features: int,
        by_class: bool = False,
        n_categories: int = 0,
        scratch: ScratchBuffer | None = None,
        allow_float32: bool = False,
    ) -> None:
        """Create an empty accumulator. With `by_class`, it also accumulates the scatter of each class.

        `n_categories` is the total over all categorical columns, whose indicators follow the `n_features` features.
        With `allow_float32`, float32 rows are multiplied in float32, and any method may raise PrecisionLossError.
        """
        self._row_counts = np.zeros(0, np.int64)
        self._class_weights = np.zeros(0)
        self._shifts = np.zeros((0, n_features))
        self._reset_sums(n_features)
        self._class_products = np.zeros((0, n_features, n_features)) if by_class else None
        self._scratch = scratch or ScratchBuffer()
        self._resolution_sampler = ResolutionSampler(n_features)
        self._indicator_sums = IndicatorSums(n_categories, n_features, by_class) if n_categories else None
        self._allow_float32 = allow_float32 and not (by_class or n_categories)
        self._guard: PrecisionGuard | None = None

    def _reset_sums(self, n_columns: int) -> None:
        self._sums = np.zeros((len(self._row_counts), n_columns))
        self._products = np.zeros((n_columns, n_columns))

    def add(self, x: np.ndarray, codes: np.ndarray, weights: np.ndarray | None, row_mask: np.ndarray) -> None:
        """Add the rows of `x` (n_rows, n_features) that `row_mask` selects. They must be finite, with positive weights.

        The class `codes`, `weights` and `row_mask` are (n_rows,).
        """
        if not row_mask.any():
            return
        residuals = self.center_rows(x, codes, weights, row_mask)
        if residuals is not None:
            self.add_products(compute_gram(residuals))

    @np.errstate(over="ignore", invalid="ignore")  # The solver reports a column that overflowed.
    def add_products(self, products: np.ndarray) -> None:
        """Add `products` (n_columns, n_columns), the Gram matrix of a result of `center_rows`."""
        self._products += products

    @np.errstate(over="ignore", invalid="ignore")
    def center_rows(
        self,
        x: np.ndarray,
        codes: np.ndarray,
        weights: np.ndarray | None,
        row_mask: np.ndarray,
        category_indices: np.ndarray | None = None,
    ) -> np.ndarray | None:
        """Perform `add` except for `add_products`. `row_mask` must select at least one row.

        Return the (n_selected, n_columns) residuals, which are valid until the next call, or None if their products
        are already added. `category_indices` (n_categorical, n_rows) are numbered over all categorical columns.
        """
        if not row_mask.all():
            row_indices = np.flatnonzero(row_mask)
            x = gather_rows(x, row_indices)
            codes = gather_indices(codes, row_indices)
            if weights is not None:
                weights = gather_indices(weights, row_indices)
            if category_indices is not None:
                category_indices = gather_indices(category_indices, row_indices, axis=-1)
        is_first_float32_block = self._allow_float32 and not len(self._row_counts) and x.dtype.itemsize <= 4
        if is_first_float32_block:
            self._shifts = self._shifts.astype(np.float32)
        class_index = ClassIndex(codes)
        if is_column_major(x) and (self._indicator_sums or not class_index.has_few_classes):
            x = np.ascontiguousarray(x)  # Sparse products require row-major order.
        self._update_class_totals(x, class_index, weights)
        sqrt_weights = None if weights is None else np.sqrt(weights)
        if is_first_float32_block:
            residuals = self._calibrate_float32(x, class_index, sqrt_weights)
        else:
            residuals = self._compute_residuals(x, class_index, sqrt_weights)
        if residuals is None:
            return None
        if self._class_products is not None:
            sorted_residuals = gather_rows(residuals, argsort_by_class(codes))
            residuals_by_class = np.split(sorted_residuals, class_index.row_counts.cumsum()[:-1])
            for code, class_residuals in zip(class_index.classes, residuals_by_class, strict=True):
                self._class_products[code] += compute_gram(class_residuals)
        if self._indicator_sums and category_indices is not None:
            self._indicator_sums.add(residuals, codes.astype(np.intp), category_indices, weights)
        return residuals

    def _update_class_totals(self, x: np.ndarray, class_index: ClassIndex, weights: np.ndarray | None) -> None:
        self._reserve_classes(int(class_index.classes[-1]) + 1)
        self._resolution_sampler.add(x)
        if not self._row_counts[class_index.classes].all():
            self._initialize_shifts(x, class_index.codes, weights)
        self._row_counts[class_index.classes] += class_index.row_counts
        counts = (
            class_index.row_counts if weights is None else np.bincount(class_index.codes, weights)[class_index.classes]
        )
        self._class_weights[class_index.classes] += counts

    def _subtract_shifts(self, x: np.ndarray, class_index: ClassIndex) -> np.ndarray:
        """Return a (n_rows, n_columns) block whose first n_features columns are `x` minus the class shifts."""
        block = self._scratch.get_matrix(len(x), self._sums.shape[1], self._shifts.dtype, is_column_major(x))
        residuals = block[:, : x.shape[1]]
        np.subtract(x, class_index.broadcast_class_rows(self._shifts, residuals), out=residuals, casting="same_kind")
        return block

    def _compute_residuals(self, x: np.ndarray, class_index: ClassIndex, sqrt_weights: np.ndarray | None) -> np.ndarray:
        """Return the (n_rows, n_columns) shifted rows times `sqrt_weights` (n_rows,), and update the class sums."""
        block = self._subtract_shifts(x, class_index)
        if self._guard:
            self._guard.prepare_block(block, x, self._shifts, class_index, sqrt_weights)
        if sqrt_weights is not None:
            sqrt_weights = sqrt_weights.astype(block.dtype, copy=False)
            block *= sqrt_weights[:, None]
        if self._guard:
            self._guard.add_squares(block)
        class_index.add_sums(self._sums, block, sqrt_weights)
        return block

    def _calibrate_float32(
        self, x: np.ndarray, class_index: ClassIndex, sqrt_weights: np.ndarray | None
    ) -> np.ndarray | None:
        """Calibrate a PrecisionGuard on the first block `x`, or fall back to float64. Return as `center_rows`."""
        try:
            self._guard = guard = PrecisionGuard(self._subtract_shifts(x, class_index))
            self._shifts[:] = guard.truncate_mantissas(self._shifts)
            residuals = self._compute_residuals(x, class_index, sqrt_weights)
            if len(x) - len(class_index.classes) < 1.5 * x.shape[1]:
                return residuals  # With so few rows, low-variance directions would occur by chance.
            self.add_products(compute_gram(residuals))
            if not guard.detect_low_variance_directions(self._products):
                return None
        except PrecisionLossError:
            self._guard = None
            self._shifts = self._shifts.astype(np.float64)
        self._reset_sums(self._guard.n_columns if self._guard else x.shape[1])
        return self._compute_residuals(x, class_index, sqrt_weights)

    def _initialize_shifts(self, x: np.ndarray, codes: np.ndarray, weights: np.ndarray | None) -> None:
        """Set the shift of each new class to the mean of a sample of its rows, since one row could be an outlier."""
        new_rows = np.flatnonzero(self._row_counts[codes] == 0)
        new_rows = new_rows[argsort_by_class(codes[new_rows])]
        is_first = np.diff(codes[new_rows], prepend=-1) != 0
        first_rows = new_rows[is_first]
        new_classes = codes[first_rows]
        # The mean is computed relative to the first row, so that it is exact for a constant column.
        self._shifts[new_classes] = x[first_rows]
        sample_stride = max(len(codes) // _SHIFT_SAMPLE_ROWS, 1)
        sample_rows = new_rows[is_first | (np.arange(len(new_rows)) % sample_stride == 0)]
        sample_codes = codes[sample_rows]
        sample_rows = sample_rows[np.bincount(sample_codes)[sample_codes] > 1]
        if len(sample_rows):
            class_index = ClassIndex(codes[sample_rows])
            sample_weights = np.ones(len(sample_rows)) if weights is None else weights[sample_rows]
            fractions = sample_weights / np.bincount(class_index.codes, sample_weights)[class_index.codes]
            offsets = np.subtract(x[sample_rows], self._shifts[class_index.codes], dtype=np.float64)
            class_index.add_sums(self._shifts, offsets, fractions)
        if self._guard:
            self._shifts[new_classes] = self._guard.truncate_mantissas(self._shifts[new_classes])

    def _reserve_classes(self, n_classes: int) -> None:
        if n_classes > len(self._row_counts):
            for array in (self._row_counts, self._class_weights, self._shifts, self._sums, self._class_products):
                if array is not None:  # refcheck=False is safe, because no view of these arrays outlives a call.
                    array.resize((n_classes + n_classes // 16, *array.shape[1:]), refcheck=False)
            if self._indicator_sums:
                self._indicator_sums.resize_classes(len(self._row_counts))

    @np.errstate(over="ignore", invalid="ignore")
    def compute_sums_about(self, origin: np.ndarray) -> np.ndarray:
        """Return the (n_features,) weighted sum of the rows minus `origin` (n_features,).

        For data with a large offset, this is more precise than a sum derived from the class means.
        """
        sums = self._sums.sum(axis=0, keepdims=True)
        if self._guard:
            sums = self._guard.restore_features(sums)
        return sums[0] + self._class_weights @ (self._shifts - origin)

    @np.errstate(over="ignore", invalid="ignore")
    def finalize(self, labels: Sequence[Any]) -> Statistics:
        """Return the statistics of the classes that have rows, sorted by label. `labels` is indexed by class code."""
        class_codes = sorted(np.flatnonzero(self._row_counts).tolist(), key=labels.__getitem__)
        class_weights = self._class_weights[class_codes]
        sqrt_weights = np.sqrt(class_weights)[:, None]
        # `offsets` is updated in place, because with many classes each copy is large.
        offsets = self._sums[class_codes]
        offsets /= sqrt_weights
        class_scatters = None
        if self._class_products is not None:
            class_scatters = self._class_products[class_codes] - offsets[:, :, None] * offsets[:, None, :]
        within = compute_gram(offsets)  # This correction term is overwritten with W below.
        offsets /= sqrt_weights  # It is now the class means minus the shifts.
        resolution = self._resolution_sampler.estimate_resolution()
        if self._guard:
            within, rounding_errors = self._guard.compute_verified_scatter(self._products, within)
            offsets = self._guard.restore_features(offsets)
            resolution = replace(resolution, rounding_errors=rounding_errors)
        else:
            np.subtract(self._products, within, out=within)
        means = offsets.copy() if self._indicator_sums else offsets
        for tile in iterate_tiles(*means.shape):
            means[tile] += self._shifts[class_codes[tile]]
        sorted_labels = tuple(labels[code] for code in class_codes)
        row_counts = self._row_counts[class_codes]
        statistics = Statistics(sorted_labels, row_counts, class_weights, means, within, class_scatters, resolution)
        if self._indicator_sums:
            return self._indicator_sums.append_to_statistics(statistics, class_codes, offsets)
        return statistics
