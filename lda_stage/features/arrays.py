"""Conversion of one numeric or vector Arrow column to a NumPy array."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.errors import DataError

_FLOAT32_EXACT_TYPE_IDS = {
    pa.type_for_alias(name).id for name in ("bool", "i1", "u1", "i2", "u2", "float16", "float32")
}


class InvalidValueError(Exception):
    """An invalid value at the index `row`. The caller converts that index to a file and row for the message."""

    def __init__(self, row: int, reason: str) -> None:
        self.row = int(row)
        self.reason = reason


def combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    """Return `column` as one contiguous array, without any extension type."""
    if column.num_chunks > 1 and pa.types.is_dictionary(column.type):
        # The union of the chunks' dictionaries can overflow a small index type.
        column = column.cast(pa.dictionary(pa.int32(), column.type.value_type))
    # ChunkedArray.combine_chunks copies even a single chunk.
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def get_float_type(data_type: pa.DataType) -> pa.DataType:
    """Return float32 if it represents every value of `data_type` exactly, otherwise float64."""
    return pa.float32() if data_type.id in _FLOAT32_EXACT_TYPE_IDS else pa.float64()


def has_values(column: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether any value is not null. Otherwise the column's type is irrelevant."""
    return column.null_count < len(column)


def to_float_array(values: pa.Array) -> np.ndarray:
    """Return `values` as a (n_rows,) float32 or float64 array, with NaN for null."""
    if not has_values(values):
        values = pa.nulls(len(values), get_float_type(values.type))
    return values.cast(get_float_type(values.type), safe=False).to_numpy(zero_copy_only=False)


def get_vector_lengths(column: pa.Array) -> np.ndarray:
    """Return the (n_rows,) lengths of the vectors in `column`, with -1 for null."""
    if not has_values(column):
        return np.full(len(column), -1)
    if types.is_spark_vector(column.type):
        vector_types, sizes, _, values = column.flatten()
        lengths = pc.if_else(pc.equal(vector_types, 0), sizes, pc.list_value_length(values))  # Type 0 is sparse.
    else:
        lengths = pc.list_value_length(column)
    return (lengths.fill_null(-1) if lengths.null_count else lengths).to_numpy()


def to_vector_matrix(column: pa.Array, name: str, length: int) -> np.ndarray:
    """Return a list or Spark vector `column` as a (n_rows, length) matrix, with NaN for a null or empty vector."""
    if not types.is_vector(column.type):
        column = combine_chunks(types.erase_null_types(pa.chunked_array([column])))
    if not (types.is_vector(column.type) or types.is_null_type(column.type)):
        raise DataError(f"The feature {name!r} is {column.type}, not a vector of numbers. Cast it to a numeric list.")
    lengths = get_vector_lengths(column)
    is_present = lengths > 0
    has_invalid_length = is_present & (lengths != length)
    if has_invalid_length.any():
        row_index = has_invalid_length.argmax()
        raise InvalidValueError(
            row_index,
            f"the vector {name!r} has {lengths[row_index]:,} elements, not {length:,}. "
            "Use one length for all vectors, and store a missing vector as null",
        )
    if types.is_spark_vector(column.type):
        return _convert_spark_vectors(column, name, length, is_present)
    if is_present.all():
        return to_float_array(column.flatten()).reshape(-1, length)
    values = to_float_array(column.flatten()) if is_present.any() else np.zeros(0, np.float32)
    x = np.full((len(column), length), np.nan, values.dtype)
    x[is_present] = values.reshape(-1, length)
    return x


def _convert_spark_vectors(column: pa.StructArray, name: str, length: int, is_present: np.ndarray) -> np.ndarray:
    """Return dense and sparse Spark vectors as a (n_rows, length) matrix, with NaN where not `is_present` (n_rows,)."""
    vector_types, _, indices, values = column.flatten()
    is_sparse = is_present & (to_float_array(vector_types) == 0)
    is_dense = is_present & ~is_sparse
    x = np.zeros((len(column), length))
    x[~is_present] = np.nan
    x[is_dense] = to_float_array(values.filter(is_dense).flatten()).reshape(-1, length)

    indices = indices.filter(is_sparse)
    values = values.filter(is_sparse)
    sparse_rows = np.flatnonzero(is_sparse)
    index_counts = get_vector_lengths(indices).clip(0)
    value_counts = get_vector_lengths(values).clip(0)
    row_indices = sparse_rows.repeat(index_counts)
    column_indices = to_float_array(indices.flatten())
    is_in_range = (column_indices >= 0) & (column_indices < length)
    invalid_rows = [*sparse_rows[index_counts != value_counts][:1], *row_indices[~is_in_range][:1]]
    if invalid_rows:
        raise InvalidValueError(
            invalid_rows[0],
            f"the sparse vector {name!r} has indices that do not match its size or values. "
            f"Store one index from 0 to {length - 1:,} for each value",
        )
    x[row_indices, column_indices.astype(np.intp)] = to_float_array(values.flatten())
    return x
