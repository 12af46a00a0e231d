"""Cross-products in float32, which take less than half the time of float64, and guards that bound their error.

There is one guard for each cause of precision loss in float32:

- Squares underflow or overflow. A column of very small or very large values is therefore scaled by a power of two.
- Long sums accumulate rounding error. The squares are therefore also summed in short chunks. The difference between
  the two sums is the rounding error on the diagonal, from which the error of all other products is estimated.
- The variance in a low-variance direction can be smaller than the error from other directions. Such directions are
  detected in the first block. The projections of the rows onto them are computed in float64, as additional columns.

Each task finally verifies that the variance exceeds the error in every direction. After the solve, `error_bound.py`
checks the components.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from lda_stage.fisher.class_index import ClassIndex, is_column_major
from lda_stage.fisher.statistics import compute_gram, iterate_tiles

MIN_FLOAT32_FEATURES = 65  # With fewer features, the products are a small fraction of the run time.
# In a task with fewer rows, the verification costs more time than float32 saves.
_MIN_ROWS = 8000
_MIN_ROWS_PER_FEATURE = 1.5
_MAX_MAGNITUDE = 2.0**20  # Values and square roots of weights between its inverse and itself require no scaling.
_MIN_SUM_OF_SQUARES = 1e-26  # A smaller sum may have underflowed.
_CHUNK_ROWS = 16
_SHIFT_BITS = 21  # the bits of a shift that are retained below the magnitude of the largest residual
MIN_VARIANCE_MARGIN = 2.5e-4  # the minimum variance of a direction, in standardized units
_MIN_VARIANCE_TO_ERROR_RATIO = 2000  # the minimum variance of a direction, relative to the rounding error
_MAX_LOW_VARIANCE_DIRECTIONS = 15
_NEGLIGIBLE_VARIANCE = 1e-11  # The float32 error of this relative variance is below the float64 error of W.


class PrecisionLossError(Exception):
    """float32 is not precise enough for the rows, which must be accumulated again in float64."""


def accumulate_with_fallback[Value](accumulate: Callable[[bool], Value], n_rows: int, n_features: int) -> Value:
    """Return `accumulate(allow_float32)`, trying float32 first if it is faster for `n_rows` and `n_features`."""
    if n_features >= MIN_FLOAT32_FEATURES and n_rows >= max(_MIN_ROWS, _MIN_ROWS_PER_FEATURE * n_features):
        with suppress(PrecisionLossError):
            return accumulate(True)
    return accumulate(False)


class PrecisionGuard:
    """Bounds the float32 error of one Accumulator.

    A block has `n_columns` columns: one for each feature, followed by one for each low-variance direction.
    """

    def __init__(self, first_residuals: np.ndarray) -> None:
        """Derive the column scales from `first_residuals` (n_rows, n_features)."""
        n_features = first_residuals.shape[1]
        magnitudes = np.maximum(first_residuals.max(axis=0), -first_residuals.min(axis=0))
        _, exponents = np.frexp(magnitudes)
        is_in_range = (magnitudes * _MAX_MAGNITUDE > 1) & (magnitudes < _MAX_MAGNITUDE)
        is_unscaled = (magnitudes == 0) | is_in_range
        self._scales = np.ldexp(np.float32(1), np.where(is_unscaled, 0, -exponents.clip(-126, 126)))
        self._is_scaled = not is_unscaled.all()
        self._constant_columns = np.flatnonzero(magnitudes == 0)  # the columns whose residuals are all zero so far
        self._shift_quanta = np.ldexp(1.0, exponents - _SHIFT_BITS) * (magnitudes > 0)
        self._column_norms = np.ones(n_features)
        # (n_features, n_directions) the low-variance directions, orthonormal in units of `_column_norms`
        self._directions = np.zeros((n_features, 0))
        self._sums_of_squares = np.zeros(n_features)  # (n_columns,)

    @property
    def n_columns(self) -> int:
        return len(self._sums_of_squares)

    def truncate_mantissas(self, shifts: np.ndarray) -> np.ndarray:
        """Return `shifts` (n_classes, n_features) without their low-order bits.

        Those bits would round all residuals of a class in the same direction, which would bias its mean.
        """
        has_quantum = self._shift_quanta > 0
        multiples = np.round(shifts / np.where(has_quantum, self._shift_quanta, 1))
        return np.where(has_quantum, multiples * self._shift_quanta, shifts)

    def prepare_block(
        self,
        block: np.ndarray,
        x: np.ndarray,
        shifts: np.ndarray,
        class_index: ClassIndex,
        sqrt_weights: np.ndarray | None,
    ) -> None:
        """Scale the residuals in `block` (n_rows, n_columns), and fill its low-variance columns.

        The residuals are `x` (n_rows, n_features) minus `shifts` (n_classes, n_features). `sqrt_weights` is (n_rows,).
        """
        if x.dtype.itemsize > 4:
            raise PrecisionLossError
        if (
            sqrt_weights is not None
            and not 1 / _MAX_MAGNITUDE < sqrt_weights.min() <= sqrt_weights.max() < _MAX_MAGNITUDE
        ):
            raise PrecisionLossError
        n_features = x.shape[1]
        residuals = block[:, :n_features]
        self._constant_columns = self._constant_columns[~residuals[:, self._constant_columns].any(axis=0)]
        if self._is_scaled:
            residuals *= self._scales
        if self._directions.size:
            projection = self._directions * (self._scales / self._column_norms)[:, None]
            projected_shifts = np.empty((class_index.classes[-1] + 1, projection.shape[1]))
            projected_shifts[class_index.classes] = _multiply_in_float64(shifts[class_index.classes], projection)
            block[:, n_features:] = _multiply_in_float64(x, projection) - projected_shifts[class_index.codes]

    def add_squares(self, block: np.ndarray) -> None:
        """Accumulate the sums of squares of `block` (n_rows, n_columns), adding short float32 sums in float64."""
        n_chunks, remainder = divmod(len(block), _CHUNK_ROWS)
        column_count = block.shape[1]
        if is_column_major(block):
            chunks = block[remainder:].T.reshape(column_count, _CHUNK_ROWS, n_chunks)
            chunk_axis = 1
        else:
            chunks = block[remainder:].reshape(n_chunks, _CHUNK_ROWS, column_count)
            chunk_axis = 0
        self._sums_of_squares += np.einsum("aib,aib->ab", chunks, chunks).sum(axis=chunk_axis, dtype=np.float64)
        self._sums_of_squares += np.square(block[:remainder], dtype=np.float64).sum(axis=0)

    def _compute_margin(self, products: np.ndarray) -> float:
        """Return the minimum standardized variance that float32 `products` (n_columns, n_columns) resolve."""
        absolute_errors = np.abs(products.diagonal() - self._sums_of_squares)
        relative_errors = absolute_errors / np.maximum(self._sums_of_squares, _MIN_SUM_OF_SQUARES)
        if not np.isfinite(relative_errors).all():
            raise PrecisionLossError
        return max(MIN_VARIANCE_MARGIN, _MIN_VARIANCE_TO_ERROR_RATIO * relative_errors.max())

    def detect_low_variance_directions(self, products: np.ndarray) -> bool:
        """Return whether the first block's `products` (n_features, n_features) have low-variance directions.

        If so, `n_columns` increases, and the caller must accumulate that block again.
        """
        min_variance = 4 * self._compute_margin(products)
        is_constant = self._sums_of_squares == 0
        column_norms = np.sqrt(self._sums_of_squares + is_constant)
        if _is_positive_definite(products, column_norms**2 * (1 - min_variance)):
            return False
        correlation = products / column_norms / column_norms[:, None]
        np.fill_diagonal(correlation, 1 + min_variance / 100)
        try:
            inverse = np.linalg.inv(correlation)
        except np.linalg.LinAlgError:
            raise PrecisionLossError from None
        basis = np.random.default_rng(0).standard_normal((len(column_norms), _MAX_LOW_VARIANCE_DIRECTIONS + 1))
        for _ in range(3):  # Inverse iteration takes a tenth of the time of a full eigendecomposition.
            basis = np.linalg.qr(inverse @ basis).Q * ~is_constant[:, None]
        variances, rotation = np.linalg.eigh(basis.T @ correlation @ basis)
        if variances[-1] < min_variance:
            raise PrecisionLossError
        self._column_norms = column_norms
        self._directions = basis @ rotation[:, variances < min_variance]
        self._sums_of_squares = np.zeros(sum(self._directions.shape))
        return True

    def compute_verified_scatter(
        self, products: np.ndarray, offsets_scatter: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return W (n_features, n_features) and the (n_features,) rounding errors of its diagonal.

        W is `products` minus `offsets_scatter`. Both are (n_columns, n_columns), and `offsets_scatter` is overwritten.
        Raise PrecisionLossError if float32 does not resolve W.
        """
        n_features, n_directions = self._directions.shape
        margin = self._compute_margin(products)
        squares = self._sums_of_squares
        if np.delete(squares[:n_features], self._constant_columns).min(initial=1) < _MIN_SUM_OF_SQUARES:
            raise PrecisionLossError
        rounding_errors = (products.diagonal() - squares)[:n_features]
        diagonal = squares - offsets_scatter.diagonal()
        # If the offsets' scatter exceeds W, the errors of the products are larger than W's correlations suggest.
        offset_ratios = np.divide(squares - diagonal, diagonal, out=np.ones_like(squares), where=diagonal > 0)
        rounding_errors *= np.maximum(offset_ratios, 1)[:n_features]
        within = np.subtract(products, offsets_scatter, out=offsets_scatter)
        np.fill_diagonal(within, diagonal)
        self._require_resolved_scatter(within, diagonal, margin)
        if n_directions or self._is_scaled:
            within = self.restore_features(self.restore_features(within).T)
            within = (within + within.T) / 2
        return within, rounding_errors / self._scales / self._scales

    def _require_resolved_scatter(self, within: np.ndarray, diagonal: np.ndarray, margin: float) -> None:
        """Raise PrecisionLossError unless `within` (n_columns, n_columns) minus `margin` is positive definite.

        If it is, the error in every direction is small relative to the variance. `diagonal` is (n_columns,).
        """
        n_features, n_directions = self._directions.shape
        squares = self._sums_of_squares
        reduced_diagonal = diagonal - margin * squares + (squares == 0)
        if n_directions:
            # The feature columns are not used in the low-variance directions, so variance is added there.
            back_projection = self._directions.T * self._column_norms
            added_variance = np.median(squares[:n_features] / self._column_norms**2) + 1
            within = within + added_variance * compute_gram(np.pad(back_projection, [(0, 0), (0, n_directions)]))
            added_diagonal = np.append((back_projection**2).sum(axis=0), [_NEGLIGIBLE_VARIANCE] * n_directions)
            reduced_diagonal += added_variance * added_diagonal
        if not _is_positive_definite(within, reduced_diagonal):
            raise PrecisionLossError

    def restore_features(self, rows: np.ndarray) -> np.ndarray:
        """Convert `rows` (n_rows, n_columns) to unscaled (n_rows, n_features), with the low-variance correction."""
        features, exact_projections = np.split(rows, [len(self._column_norms)], axis=1)
        if self._directions.size:
            projection = self._directions / self._column_norms[:, None]
            back_projection = self._directions.T * self._column_norms
            projection_errors = exact_projections - features @ projection
            features = features + projection_errors @ back_projection
        return features / self._scales if self._is_scaled else features


def _multiply_in_float64(x: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return `x` (n_rows, n_features) @ `directions` (n_features, n_directions) without a full float64 copy of `x`."""
    if is_column_major(x):
        return np.sum(
            [directions[tile].T @ x.T[tile].astype(np.float64) for tile in iterate_tiles(*x.T.shape)], axis=0
        ).T
    return np.concatenate([x[tile].astype(np.float64) @ directions for tile in iterate_tiles(*x.shape)])


def _is_positive_definite(scatter: np.ndarray, diagonal: np.ndarray) -> bool:
    """Return whether `scatter` (n_columns, n_columns), with its diagonal replaced by `diagonal`, is positive definite.

    A float32 Cholesky factorization suffices, because its error is far below the variance margin.
    """
    from scipy.linalg.lapack import spotrf

    matrix = scatter.astype(np.float32)
    np.fill_diagonal(matrix, diagonal)
    factor, lapack_status = spotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
    return not lapack_status and bool(np.isfinite(factor.diagonal()).all())
