"""Estimates of memory, size and vector length from the footer of a file, before its rows are read."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.dataset.fragments import FileSplit
from lda_stage.dataset.tasks import Task
from lda_stage.parquet.batch_size import BATCH_BYTES
from lda_stage.parquet.column_groups import (
    COLUMN_GROUP_BYTES,
    LEAF_READER_BYTES,
    MAX_STREAMED_COLUMNS,
    estimate_page_bytes,
)
from lda_stage.parquet.metadata import read_metadata
from lda_stage.parquet.numeric_decoder import MAX_CALL_BYTES, is_expensive_to_decode, select_numeric_columns
from lda_stage.parquet.sources import create_source

_ARRAY_BYTES = 4 << 10  # the objects that describe one column in the batches and slices that exist at a time


def estimate_read_memory(task: Task, names: Sequence[str], batch_rows: int) -> int:
    """Return the peak memory in bytes of reading the columns `names` of `task`, estimated from its first row group."""
    split = task.splits[0]
    source = create_source(split)
    stored_names = _get_stored_names(split, names)
    numeric_columns = select_numeric_columns(source, _get_first_schema_splits(task), stored_names)
    decoded_bytes = sum(numeric_columns.values())
    decoder_bytes = decoded_bytes + min(2 * decoded_bytes, 5 * MAX_CALL_BYTES)
    metadata = read_metadata(split)
    leaves = [
        leaf for name in stored_names if name not in numeric_columns for leaf in split.file_schema.leaf_indices[name]
    ]
    page_bytes = min(estimate_page_bytes(metadata.row_group(split.row_groups[0]), leaves), COLUMN_GROUP_BYTES)
    row_bytes = _estimate_decoded_row_bytes(metadata, split, leaves)
    batch_bytes = min(BATCH_BYTES, int(row_bytes * min(batch_rows, task.n_rows)))
    download_bytes = source.estimate_download_memory(task.n_bytes)
    column_bytes = len(leaves) * (LEAF_READER_BYTES if len(leaves) <= MAX_STREAMED_COLUMNS else _ARRAY_BYTES)
    return decoder_bytes + page_bytes + column_bytes + 3 * batch_bytes + download_bytes + 12 * split.footer_bytes


def estimate_spilled_bytes(task: Task, names: Sequence[str]) -> int:
    """Return the spill cache size in bytes for the columns `names` of `task`, estimated from its first file."""
    split = task.splits[0]
    source = create_source(split)
    stored_names = _get_stored_names(split, names)
    if not source.caches_decoded_columns:
        return int(estimate_stored_row_bytes(split, stored_names) * task.n_rows) + split.footer_bytes * len(task.splits)
    splits = _get_first_schema_splits(task)
    n_bytes = sum(select_numeric_columns(source, splits, stored_names).values())
    return n_bytes if is_expensive_to_decode(splits, n_bytes) else 0


def _get_stored_names(split: FileSplit, names: Sequence[str]) -> list[str]:
    top_level_names = dict.fromkeys(split.file_schema.get_top_level_columns(names))
    return [name for name in top_level_names if name in split.file_schema.leaf_indices]


def _get_first_schema_splits(task: Task) -> list[FileSplit]:
    """Return the splits of `task` that have the file schema of its first split."""
    return [split for split in task.splits if split.file_schema == task.splits[0].file_schema]


def _estimate_decoded_row_bytes(metadata: Any, split: FileSplit, leaves: list[int]) -> float:
    """Return the decoded bytes per row of `leaves`, maximized over the row groups of `split`."""
    if not leaves:
        return 0.0
    max_row_bytes = 0.0
    for row_group in map(metadata.row_group, split.row_groups):
        n_bytes = sum(
            max(chunk.total_uncompressed_size, 12 * chunk.num_values) for chunk in map(row_group.column, leaves)
        )
        if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in map(row_group.column, leaves)):
            return BATCH_BYTES
        max_row_bytes = max(max_row_bytes, n_bytes / max(row_group.num_rows, 1))
    return max_row_bytes


def estimate_stored_row_bytes(split: FileSplit, names: Sequence[str]) -> float:
    """Return the compressed bytes per row of the columns `names` in the first row group of `split`."""
    row_group = read_metadata(split).row_group(split.row_groups[0])
    leaves = [leaf for name in names for leaf in split.file_schema.leaf_indices.get(name, ())]
    return sum(row_group.column(leaf).total_compressed_size for leaf in leaves) / max(row_group.num_rows, 1)


def infer_vector_length(split: FileSplit, name: str) -> int | None:
    """Return the vector length of the column `name`, or None if neither its type nor the footer determines it."""
    file_schema = split.file_schema
    if name in file_schema.fields or file_schema.find_parent(name):
        return None
    data_type = types.get_value_type(file_schema.schema.field(name).type)
    if pa.types.is_fixed_size_list(data_type):
        return data_type.list_size
    if (
        not types.is_vector(data_type)
        or name not in file_schema.leaf_indices
        or name in file_schema.cast_columns
        or split.selected_group_deletes
    ):
        return None
    row_group = read_metadata(split).row_group(split.row_groups[0])
    if types.is_spark_vector(data_type):
        size_statistics = row_group.column(file_schema.leaf_indices[name][1]).statistics
        return (
            size_statistics.min
            if size_statistics and size_statistics.has_min_max and size_statistics.min == size_statistics.max
            else None
        )
    value_chunk = row_group.column(file_schema.leaf_indices[name][0])
    statistics = value_chunk.statistics  # An empty list counts as a value, but has no minimum.
    has_no_nulls = statistics and statistics.has_min_max and statistics.has_null_count and not statistics.null_count
    has_equal_lengths = has_no_nulls and row_group.num_rows and value_chunk.num_values % row_group.num_rows == 0
    return value_chunk.num_values // row_group.num_rows if has_equal_lengths else None
