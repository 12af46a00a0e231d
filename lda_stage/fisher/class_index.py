"""Grouping of a block's rows by class, with broadcasts from classes to rows and sums from rows to classes."""

import numpy as np

SMALL_CLASS_COUNT = 48  # Up to this count, a dense product with the class indicators is fastest.
_MAX_FLOAT32_SUM_ROWS = 128  # the maximum number of rows in one float32 sum


class ClassIndex:
    """An index of a block's rows by their class `codes` (n_rows,), which must not be negative."""

    def __init__(self, codes: np.ndarray) -> None:
        counts_by_code = np.bincount(codes)
        self.codes = codes
        self.classes = np.flatnonzero(counts_by_code)  # (n_present,) the codes that occur
        self.row_counts = counts_by_code[self.classes]  # (n_present,)
        self.has_few_classes = len(self.classes) <= SMALL_CLASS_COUNT
        self._indicators = np.empty((0, 0), bool)

    def _get_indicators(self, dtype: np.dtype) -> np.ndarray:
        """Return the cached (n_present, n_rows) one-hot class matrix in `dtype`."""
        if self._indicators.dtype != dtype:
            self._indicators = np.empty((len(self.classes), len(self.codes)), dtype)
            np.equal(self.codes, self.classes.astype(self.codes.dtype)[:, None], out=self._indicators)
        return self._indicators

    def broadcast_class_rows(self, class_rows: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Set each row of `out` (n_rows, n_features) to its class's row of `class_rows` (n_classes, n_features).

        The matrix product is exact, because all terms but one are zero.
        """
        if is_column_major(out):
            return np.matmul(class_rows[self.classes].T, self._get_indicators(out.dtype), out=out.T).T
        return class_rows.take(self.codes, 0, out, mode="wrap")

    def add_sums(self, class_sums: np.ndarray, x: np.ndarray, weights: np.ndarray | None) -> None:
        """Add `x` (n_rows, n_features) times `weights` (n_rows,), by class, to `class_sums` (n_classes, n_features)."""
        if self.has_few_classes:
            factors = self._get_indicators(x.dtype) if weights is None else self._get_indicators(x.dtype) * weights
            class_sums[self.classes] += _multiply_in_chunks(factors, x) if x.dtype == np.float32 else np.dot(factors, x)
            return
        from scipy.sparse import csc_array

        n_sums = int(self.classes[-1]) + 1
        target_rows: slice | np.ndarray = slice(n_sums)
        sum_indices = self.codes
        if n_sums > 3 * len(self.classes):  # Otherwise adding zeros to absent classes is faster than skipping them.
            n_sums = len(self.classes)
            target_rows = self.classes
            sum_indices = self.classes.searchsorted(self.codes)
        factors = np.ones(len(x), x.dtype) if weights is None else weights
        if self.row_counts.max() > _MAX_FLOAT32_SUM_ROWS:
            factors = factors.astype(np.float64, copy=False)
        indicators = csc_array((factors, sum_indices, np.arange(len(x) + 1)), shape=(n_sums, len(x)))
        class_sums[target_rows] += indicators @ x


def _multiply_in_chunks(factors: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return `factors` (n_present, n_rows) @ `x` (n_rows, n_features), adding short float32 sums in float64."""
    n_chunks, remainder = divmod(len(x), _MAX_FLOAT32_SUM_ROWS)
    factor_chunks = factors[:, remainder:].reshape(len(factors), n_chunks, _MAX_FLOAT32_SUM_ROWS)
    x_chunks = x[remainder:].T.reshape(x.shape[1], n_chunks, _MAX_FLOAT32_SUM_ROWS)
    chunk_sums = factor_chunks.transpose(1, 0, 2) @ x_chunks.transpose(1, 2, 0)
    return chunk_sums.sum(axis=0, dtype=np.float64) + factors[:, :remainder] @ x[:remainder]


def argsort_by_class(codes: np.ndarray) -> np.ndarray:
    """Return the (n_rows,) indices that stably sort the class `codes`."""
    # NumPy uses radix sort for integers of up to 16 bits.
    return codes.astype(np.min_scalar_type(codes.max())).argsort(kind="stable")


def group_rows_by_code(codes: np.ndarray, row_indices: np.ndarray) -> dict[int, np.ndarray]:
    """Return `row_indices` (n_selected,) grouped by their value in `codes` (n_rows,)."""
    selected_codes = gather_indices(codes, row_indices)
    class_index = ClassIndex(selected_codes)
    sorted_rows = gather_indices(row_indices, argsort_by_class(selected_codes))
    row_groups = np.split(sorted_rows, class_index.row_counts.cumsum()[:-1])
    return dict(zip(class_index.classes.tolist(), row_groups, strict=True))


def is_column_major(x: np.ndarray) -> bool:
    return x.strides[0] < x.strides[1]


def gather_rows(x: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return the rows `row_indices` (n_selected,) of `x` (n_rows, n_features), in the memory order of `x`."""
    return gather_indices(x.T, row_indices, axis=1).T if x.flags.f_contiguous else x[row_indices]


def gather_indices(x: np.ndarray, indices: np.ndarray, axis: int = 0) -> np.ndarray:
    return x.take(indices, axis, mode="wrap")  # `indices` are in range, and this mode is the fastest.
