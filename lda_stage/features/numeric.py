"""Conversion of a table to a feature matrix, and the missing-value policy, for both passes and `Model.transform`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.errors import DataError
from lda_stage.features.arrays import InvalidValueError, combine_chunks, get_float_type, has_values, to_vector_matrix
from lda_stage.fisher.imputation import impute_values
from lda_stage.predicates.derivation import Derivation

_TENSOR_TYPES = {
    data_type.id for data_type in (pa.float32(), pa.float64(), pa.int8(), pa.int16(), pa.int32(), pa.int64())
}


@dataclass(frozen=True)
class NumericFeature:
    """A numeric input column: a scalar, or a vector with one feature per element."""

    name: str
    length: int | None = None  # the element count of a vector column; None for a scalar
    path: types.FieldPath = field(default=(), compare=False)  # set if the feature is a struct field
    is_bool: bool = field(default=False, compare=False)  # Some SQL engines cannot cast a boolean to a float.
    selected_indices: tuple[int, ...] | None = None  # the vector elements retained by fit.select, if not all
    derivation: Derivation | None = None  # set if input.derived defines the column

    @property
    def element_indices(self) -> Sequence[int]:
        return self.selected_indices or range(self.length or 1)

    @property
    def width(self) -> int:
        return len(self.element_indices)


def get_element_names(features: Sequence[NumericFeature]) -> list[str]:
    """Return the name of each column of the feature matrix, such as `x`, `emb[0]` and `emb[1]`."""
    return [
        name
        for feature in features
        for name in (
            [feature.name] if feature.length is None else (f"{feature.name}[{i}]" for i in feature.element_indices)
        )
    ]


class FeatureMatrix:
    """Converts a table's features to floats, one block at a time. Null becomes NaN, and float64 is never downcast."""

    def __init__(self, table: pa.Table, features: Sequence[NumericFeature]) -> None:
        self._n_rows = len(table)
        # There is one reader for each group of consecutive scalar columns, and one for each vector column.
        self._block_readers: list[Callable[[int, int], np.ndarray]] = []
        for is_scalar, group in groupby(features, key=lambda feature: feature.length is None):
            if is_scalar:
                scalar_table = table.select([feature.name for feature in group])
                self._block_readers.append(_build_scalar_reader(_cast_for_tensor(scalar_table)))
            else:
                for feature in group:
                    self._block_readers.append(partial(_read_vector_block, table.column(feature.name), feature))

    def get_block(self, start: int, n_rows: int) -> np.ndarray:
        """Return up to `n_rows` rows from `start` as (n_rows, n_features) float32 or float64, possibly read-only."""
        blocks = [read_block(start, n_rows) for read_block in self._block_readers]
        if not blocks:
            return np.empty((min(n_rows, self._n_rows - start), 0))
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)


def _read_vector_block(column: pa.ChunkedArray, feature: NumericFeature, start: int, n_rows: int) -> np.ndarray:
    x = to_vector_matrix(combine_chunks(column.slice(start, n_rows)), feature.name, feature.length or 0)
    return x if feature.selected_indices is None else x.take(feature.selected_indices, axis=1)


def _build_scalar_reader(table: pa.Table) -> Callable[[int, int], np.ndarray]:
    """Return a function from a start index and a row count to that (n_rows, n_columns) block of `table`."""
    batches = table.to_batches()
    rows = batches[0] if len(batches) == 1 else table  # A RecordBatch is sliced in half the time of a Table.
    null_masks = None
    if len(batches) == 1 and len(rows) > 4096 and any(column.null_count for column in rows.columns):
        # `to_tensor` branches on each validity bit, which is slow for scattered nulls.
        rows, null_masks = _split_validity(rows)

    def read_block(start: int, n_rows: int) -> np.ndarray:
        x = rows.slice(start, n_rows).to_tensor(null_to_nan=True, row_major=False).to_numpy()
        if null_masks is not None:
            bits = x.view(f"i{x.itemsize}")
            bits |= null_masks[:, start : start + n_rows].T  # A float with all bits set is NaN.
        return x

    return read_block


def _split_validity(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, np.ndarray]:
    """Return `batch` without validity bitmaps, and (n_columns, n_rows) int8 masks that are -1 for null, otherwise 0."""
    null_masks = np.zeros((batch.num_columns, len(batch)), np.int8)
    arrays = []
    for null_mask, column in zip(null_masks, batch.columns, strict=True):
        validity_buffer, data_buffer = column.buffers()
        if column.null_count:
            bitmap = np.frombuffer(validity_buffer, np.uint8, offset=column.offset // 8)
            is_valid = np.unpackbits(bitmap, count=column.offset % 8 + len(batch), bitorder="little")
            np.subtract(is_valid[-len(batch) :].view(np.int8), 1, out=null_mask)
        arrays.append(pa.Array.from_buffers(column.type, len(column), [None, data_buffer], 0, column.offset))
    return pa.RecordBatch.from_arrays(arrays, schema=batch.schema), null_masks


def _cast_for_tensor(table: pa.Table) -> pa.Table:
    """Return `table` in types that `to_tensor` accepts. `to_tensor` itself promotes mixed integers and floats."""
    unsupported_types = {data_type for data_type in table.schema.types if data_type.id not in _TENSOR_TYPES}
    if not unsupported_types:
        return table
    columns = [
        _cast_to_float(column, name) if column.type in unsupported_types else column
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    return pa.Table.from_arrays(columns, table.column_names)


def _cast_to_float(column: pa.ChunkedArray, name: str) -> pa.Array | pa.ChunkedArray:
    if types.is_numeric(column.type):
        return column.cast(get_float_type(column.type), safe=False)
    if has_values(column):
        raise DataError(f"The feature {name!r} is {column.type}, not a number. Cast it to a numeric type.")
    return pa.nulls(len(column), pa.float64())


def apply_missing_policy(
    x: np.ndarray, policy: str, fill_values: np.ndarray | None, features: Sequence[NumericFeature]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `x` (n_rows, n_features) after `policy`, and the mask of its missing values, or None if it has none.

    `error` raises InvalidValueError. `mean` imputes `fill_values` (n_features,) if they are given. In all other cases
    the missing values remain in `x`.
    """
    if _has_finite_norm(x):
        return x, None
    is_finite = np.isfinite(x)
    if is_finite.all():
        return x, None
    if policy == "error":
        row_index = int(is_finite.all(axis=1).argmin())
        column_index = int(is_finite[row_index].argmin())
        description = "null or NaN" if np.isnan(x[row_index, column_index]) else "infinite"
        raise InvalidValueError(
            row_index,
            f"the feature {get_element_names(features)[column_index]!r} is {description}. "
            "Fix the data, or set input.missing to skip or mean",
        )
    if policy == "mean" and fill_values is not None:
        x = impute_values(x, is_finite, fill_values[: x.shape[1]], np.empty_like(x, np.float64))
    return x, ~is_finite


def _has_finite_norm(x: np.ndarray) -> bool:
    """Return True if one allocation-free dot product proves `x` finite. False is inconclusive, as it can overflow."""
    if x.dtype.char not in "fd" or not x.flags.forc:
        return False
    values = x.ravel("K")
    with np.errstate(over="ignore", invalid="ignore"):
        return math.isfinite(np.dot(values, values))


def count_missing_rows(is_missing: np.ndarray, features: Sequence[NumericFeature]) -> np.ndarray:
    """Return (n_columns,) counts of incomplete rows in `is_missing` (n_rows, n_features). A vector is one column."""
    bits = np.packbits(is_missing, axis=0)
    if len(features) < is_missing.shape[1]:
        bits = np.bitwise_or.reduceat(bits, np.cumsum([0, *(feature.width for feature in features[:-1])]), axis=1)
    return np.bitwise_count(bits).sum(axis=0, dtype=np.int64)
