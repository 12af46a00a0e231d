"""The fast read path, which decodes the primitive numeric columns of a task in one step.

polars is up to twice as fast as streaming with pyarrow, but it buffers all rows in memory and verifies no checksums, so
it is used only where both are acceptable. Columns that are expensive to decode are cached for pass 2.
"""

from collections.abc import Sequence

import pyarrow as pa

from lda_stage.dataset.fragments import FileSplit
from lda_stage.errors import is_valid_unicode
from lda_stage.parquet.sources import FileSource
from lda_stage.parquet.streaming import stream_batches

MAX_DECODED_BYTES = 264 << 20  # The limit for one task.
MAX_CALL_BYTES = 24 << 20  # The memory that one decoder call may use in addition to its result.
# With fewer columns or values than these, the start-up cost of polars exceeds its gain.
MIN_POLARS_COLUMNS = 16
MIN_POLARS_VALUES = 1 << 18
_MIN_POLARS_FILES = 100  # With this many files polars is faster anyway, because it opens each three times as fast.
_MAX_POLARS_FOOTER_BYTES = 2 << 20  # polars parses the footer in every call.
_SMALL_FILE_BYTES = 256 << 10  # Below this decoded size, opening a file costs more than caching its columns.

_NUMERIC_TYPES = (pa.float32(), pa.float64(), pa.int8(), pa.int16(), pa.int32(), pa.int64())
_BYTE_WIDTHS = {data_type.id: data_type.byte_width for data_type in _NUMERIC_TYPES}


def select_numeric_columns(source: FileSource, splits: Sequence[FileSplit], names: Sequence[str]) -> dict[str, int]:
    """Return the decoded size in bytes of each of `names` that uses the fast path. `splits` share a file schema."""
    file_schema = splits[0].file_schema
    n_rows = sum(split.n_rows for split in splits)
    names = [
        name
        for name in names
        if name not in file_schema.cast_columns and not _is_polars_pattern(file_schema.stored_names.get(name, name))
    ]
    byte_widths = {name: _BYTE_WIDTHS.get(file_schema.schema.field(name).type.id) for name in names}
    bytes_by_column = {name: byte_width * n_rows for name, byte_width in byte_widths.items() if byte_width}
    if sum(bytes_by_column.values()) > MAX_DECODED_BYTES:
        return {}
    is_large = len(bytes_by_column) >= MIN_POLARS_COLUMNS and len(bytes_by_column) * n_rows >= MIN_POLARS_VALUES
    has_many_files = len(splits) >= _MIN_POLARS_FILES and len(bytes_by_column) >= min(
        len(names), MIN_POLARS_COLUMNS // 2
    )
    uses_polars = (is_large or has_many_files) and _can_use_polars(source, splits)
    return bytes_by_column if uses_polars or (splits[0].has_slow_codec and source.caches_decoded_columns) else {}


def _is_polars_pattern(name: str) -> bool:
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def _can_use_polars(source: FileSource, splits: Sequence[FileSplit]) -> bool:
    """Return whether `splits` have local paths, small footers and no page checksums to verify."""
    first_split = splits[0]
    if not source.supports_local_paths(splits):
        return False
    if not all(is_valid_unicode(split.file_info.path.location) for split in splits):  # polars accepts only UTF-8 paths
        return False
    return first_split.footer_bytes <= _MAX_POLARS_FOOTER_BYTES and not any(
        split.may_have_checksums for split in splits
    )


def is_expensive_to_decode(splits: Sequence[FileSplit], n_bytes: int) -> bool:
    """Return whether decoding `n_bytes` from the local `splits` is slower than writing and rereading the result."""
    return splits[0].has_slow_codec or n_bytes < _SMALL_FILE_BYTES * len(splits)


def decode_numeric_columns(source: FileSource, splits: list[FileSplit], names: Sequence[str]) -> pa.Table | None:
    """Return the primitive numeric columns among `names`, or None if pyarrow should stream them.

    A decoding error also returns None, so that the streaming path reports which file is corrupt.
    """
    bytes_by_column = select_numeric_columns(source, splits, names)
    if not bytes_by_column:
        return None
    spill_cache = source.spill_cache
    if not spill_cache or not source.caches_decoded_columns:
        return _decode_columns(splits, bytes_by_column, source)
    first_split = splits[0]
    table = spill_cache.get_table(first_split, bytes_by_column)
    if table and len(table) == sum(split.n_rows for split in splits):
        return table.select(list(bytes_by_column))
    n_bytes = sum(bytes_by_column.values())
    if spill_cache.has_capacity(n_bytes) and is_expensive_to_decode(splits, n_bytes):
        partition_values = first_split.fragment.partition.values
        cached_names = [
            name for name in spill_cache.get_column_names(first_split, names) if name not in partition_values
        ]
        cached_bytes = select_numeric_columns(source, splits, cached_names)
        is_reserved = bool(cached_bytes) and spill_cache.reserve(sum(cached_bytes.values()))
        if is_reserved and (table := _decode_columns(splits, cached_bytes, source)):
            spill_cache.put_table(first_split, table)
            return table.select(list(bytes_by_column))
    return _decode_columns(splits, bytes_by_column, source)


def _decode_columns(splits: list[FileSplit], bytes_by_column: dict[str, int], source: FileSource) -> pa.Table | None:
    """Decode the columns of `bytes_by_column`.

    Return None if polars fails or the row count differs from the footers.
    """
    column_names = list(bytes_by_column)
    stored_names = splits[0].file_schema.stored_names
    n_rows = sum(split.n_rows for split in splits)
    uses_polars = _can_use_polars(source, splits)
    group_size = _get_columns_per_call(splits, bytes_by_column, uses_polars)
    name_groups = [column_names[i : i + group_size] for i in range(0, len(column_names), group_size)]
    if uses_polars:
        stored_name_groups = [[stored_names.get(name, name) for name in names] for names in name_groups]
        with source.open_local_paths(splits, column_names) as paths:
            tables = _read_with_polars(paths, splits[0], n_rows, stored_name_groups)
    else:
        streams = (stream_batches(source, splits, names, n_rows, has_idle_workers=False) for names in name_groups)
        tables = [pa.Table.from_batches(list(batches)).combine_chunks() for batches in streams]
    if not tables or any(len(table) != n_rows for table in tables):
        return None
    if len(tables) == 1 and not stored_names:
        return tables[0]
    return pa.Table.from_arrays([column for table in tables for column in table.columns], column_names)


def _get_columns_per_call(splits: list[FileSplit], bytes_by_column: dict[str, int], uses_polars: bool) -> int:
    """Return how many columns one decoder call can read within `MAX_CALL_BYTES` of temporary memory."""
    n_bytes = sum(bytes_by_column.values())
    if not uses_polars:
        temporary_bytes = 3 * n_bytes  # These are pyarrow's growing buffers, its batches and their concatenation.
    elif len(splits) > 4:  # Each call opens every file, and polars does not hold many small files at once.
        return len(bytes_by_column)
    elif len(splits) == len(splits[0].row_groups) == 1:
        temporary_bytes = min(splits[0].n_bytes, n_bytes)  # These are the encoded bytes.
    else:
        temporary_bytes = n_bytes  # Concatenating row groups copies the decoded bytes.
    return -(-len(bytes_by_column) * MAX_CALL_BYTES // max(temporary_bytes, 1))


def _read_with_polars(
    paths: list[str], first_split: FileSplit, n_rows: int, name_groups: list[list[str]]
) -> list[pa.Table]:
    import polars as pl

    try:
        scan = pl.scan_parquet(paths, glob=False, hive_partitioning=False)
        scan = scan if first_split.is_entire_file else scan.slice(first_split.first_row, n_rows)
        return [pa.table(scan.select(names).collect().rechunk()) for names in name_groups]
    except pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, UnicodeError:
        return []
