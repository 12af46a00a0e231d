"""Row hashes that assign rows to the holdout set and to folds, by id, feature values or position.

The hash function must never change: a held-out row must remain held out in every later release, or a model would be
evaluated on rows that its predecessor was fitted on. Neither polars nor Arrow guarantees a stable hash.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lda_stage.features.categorical import EncodedCategories
from lda_stage.features.labels import get_storage_type, normalize_values
from lda_stage.features.numeric import get_element_names
from lda_stage.features.schema import FeatureSchema
from lda_stage.fisher.statistics import iterate_tiles

_MAX_ROWS_HASHED_SEPARATELY = 64  # up to this count, NumPy calls per string cost less than calls per byte
_POLYNOMIAL_BASE = 0x100000001B3
_NULL_ID_HASH = np.uint64(2**64 - 1)  # Rows with the maximum hash are never held out.


def is_below_fraction(hashes: np.ndarray, fraction: float) -> np.ndarray:
    """Return a (n_rows,) mask of `hashes` that is true for about `fraction` of uniformly distributed values."""
    return hashes < np.uint64(fraction * 2**64)


def compute_fold_indices(hashes: np.ndarray, n_folds: int) -> np.ndarray:
    """Return (n_rows,) fold indices from the low bits of `hashes`, because the holdout split uses the high bits."""
    return (hashes.astype(np.uint32) % np.uint32(n_folds)).astype(np.int32)


def hash_ids(column: pa.Array, data_type: pa.DataType) -> np.ndarray:
    """Return the (n_rows,) uint64 hashes of the ids in `column`, whose unified type over all files is `data_type`."""
    if pa.types.is_dictionary(column.type):
        dictionary_hashes = np.append(hash_ids(column.dictionary, data_type), _NULL_ID_HASH)
        return dictionary_hashes[column.indices.cast(pa.int32()).fill_null(len(column.dictionary)).to_numpy()]
    values = normalize_values(column, data_type)
    hashes = _mix_bits(_to_integers(values))
    return (
        np.where(values.is_valid().to_numpy(zero_copy_only=False), hashes, _NULL_ID_HASH)
        if values.null_count
        else hashes
    )


def hash_row_positions(positions: range | np.ndarray, seed: int) -> np.ndarray:
    """Return (n_rows,) uint64 hashes of `positions` for sampling. Value hashes would sample all equal rows together."""
    row_indices = np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions
    return _mix_bits(row_indices.astype(np.uint64) + np.uint64(seed))


class RowHasher:
    """Hashes feature values. Each is multiplied by a hash of its column name, so column order is irrelevant."""

    def __init__(self, feature_schema: FeatureSchema) -> None:
        names = [*get_element_names(feature_schema.features), *(column.name for column in feature_schema.categorical)]
        factors = _mix_bits(_hash_byte_strings(pa.array([name.encode() for name in names]))) | np.uint64(1)
        self._numeric_factors, self._category_factors = np.split(factors, [feature_schema.n_numeric])

    def hash_rows(self, x: np.ndarray, category_hashes: np.ndarray) -> np.ndarray:
        """Return (n_rows,) uint64 hashes of `x` (n_rows, n_numeric), which must not be imputed.

        `category_hashes` (n_rows,) is the result of `hash_categories` for the same rows.
        """
        hashes = category_hashes.copy()
        is_column_major = x.strides[0] < x.strides[1]
        for tile in iterate_tiles(*(x.T if is_column_major else x).shape):
            rows, columns = (slice(None), tile) if is_column_major else (tile, slice(None))
            values = np.add(x[rows, columns], 0.0, dtype=np.float64)  # -0.0 becomes 0.0
            is_finite = np.isfinite(values)
            if not is_finite.all():
                values = np.where(is_finite, values, np.inf)
            bits = values.view(np.uint64)
            bits ^= bits >> np.uint64(32)  # A small integer sets only high bits, which a product would discard.
            hashes[rows] += np.einsum("ij,j->i", bits, self._numeric_factors[columns])
        return _mix_bits(hashes)

    def hash_categories(self, categories: Sequence[EncodedCategories], n_rows: int) -> np.ndarray:
        """Return the (n_rows,) uint64 contribution of the categorical columns to the row hashes."""
        hashes = np.zeros(n_rows, np.uint64)
        for encoded_column, factor in zip(categories, self._category_factors, strict=True):
            hashes += (_mix_bits(_hash_byte_strings(encoded_column.category_keys)) * factor).take(
                encoded_column.indices
            )
        return hashes


def _to_integers(values: pa.Array) -> np.ndarray:
    """Return `values` as (n_rows,) uint64. The result does not change if a file stores an id in a wider type."""
    if pa.types.is_binary(values.type):
        return _hash_byte_strings(values)
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False)
    values = values.cast(pa.int64() if pa.types.is_boolean(values.type) else get_storage_type(values.type))
    numeric_values = (values.fill_null(0) if values.null_count else values).to_numpy()
    if numeric_values.dtype.kind == "f":
        is_integer = (np.abs(numeric_values) < 2**63) & (numeric_values == np.floor(numeric_values))
        numeric_values = np.where(
            is_integer, np.where(is_integer, numeric_values, 0).astype(np.int64), numeric_values.view(np.int64)
        )
    return numeric_values.view(np.uint64)


def _hash_byte_strings(strings: pa.BinaryArray) -> np.ndarray:
    """Return (n_rows,) polynomial hashes modulo 2^64 of `strings` by Horner's rule, seeded with their lengths."""
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[strings.offset : strings.offset + len(strings) + 1]
    data_bytes = np.frombuffer(data_buffer or b"", np.uint8)
    lengths = np.diff(offsets)
    hashes = lengths.astype(np.uint64)
    hashed_length = 0
    # Each iteration hashes all unfinished strings together, up to the end of the shortest one.
    while len(rows := np.flatnonzero(lengths > hashed_length)):
        if len(rows) <= _MAX_ROWS_HASHED_SEPARATELY:
            for row in rows.tolist():
                remaining_bytes = data_bytes[offsets[row] + hashed_length : offsets[row + 1]]
                hashes[row] = _extend_hash(hashes[row], remaining_bytes)
            break
        partial_hashes = hashes[rows]
        start_offsets = offsets[rows].astype(np.intp)
        min_length = int(lengths[rows].min())
        for position in range(hashed_length, min_length):
            partial_hashes *= np.uint64(_POLYNOMIAL_BASE)
            partial_hashes += data_bytes[position:].take(start_offsets, mode="clip")
        hashes[rows] = partial_hashes
        hashed_length = min_length
    return hashes


def _extend_hash(partial_hash: np.uint64, remaining_bytes: np.ndarray) -> np.uint64:
    """Return the result of Horner's rule on `remaining_bytes`, from `partial_hash`, as a product with base powers."""
    powers = np.full(len(remaining_bytes) + 1, _POLYNOMIAL_BASE, np.uint64)
    powers[0] = 1
    np.multiply.accumulate(powers, out=powers)
    coefficients = np.append(remaining_bytes[::-1], partial_hash)
    return coefficients @ powers


def _mix_bits(numeric_values: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 output function (Steele, Lea and Flood 2014) to a uint64 array."""
    hashes = numeric_values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    hashes ^= hashes >> np.uint64(31)
    return hashes
