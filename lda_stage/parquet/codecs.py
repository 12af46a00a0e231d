"""The compression codec of each output column."""

import pyarrow as pa
import pyarrow.compute as pc

# These codecs only replace repeated byte sequences, which continuous values do not have. The others also apply entropy
# coding, which shrinks the exponents of floats.
_MATCH_ONLY_CODECS = ("snappy", "lz4")
_SAMPLE_VALUE_COUNT = 4096
_MAX_COMPRESSED_FRACTION = 0.98


def select_codec(first_column: pa.ChunkedArray | None, codec: str) -> str:
    """Return `codec`, or "none" if `first_column` has floats that `codec` does not shrink, as scores usually do.

    `first_column` is the column in the first batch, or None if that batch omits it.
    """
    if codec not in _MATCH_ONLY_CODECS or first_column is None:
        return codec
    is_vector = pa.types.is_fixed_size_list(first_column.type)
    if not pa.types.is_floating(first_column.type.value_type if is_vector else first_column.type):
        return codec
    values = pc.list_flatten(first_column[:_SAMPLE_VALUE_COUNT]) if is_vector else first_column
    sample = values[:_SAMPLE_VALUE_COUNT].drop_null().to_numpy()
    if 2 * len(sample) < _SAMPLE_VALUE_COUNT:  # too few values to predict the rest of the column
        return codec
    is_compressible = len(pa.compress(sample, codec)) <= _MAX_COMPRESSED_FRACTION * sample.nbytes
    return codec if is_compressible else "none"
