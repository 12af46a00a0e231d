"""Decoding of a file split that has tens of thousands of columns and few rows.

Its parsed footer, and pyarrow's readers for all columns, would each use more memory than its values. Therefore a few
columns are decoded at a time, and the footer is freed before the columns are joined.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from lda_stage.arrow.memory import release_free_memory
from lda_stage.dataset.fragments import FileSplit
from lda_stage.parquet.batch_size import BUFFER_BYTES
from lda_stage.parquet.column_groups import (
    COLUMN_GROUP_BYTES,
    MAX_GROUP_COLUMNS,
    MAX_STREAMED_COLUMNS,
    group_columns,
    join_columns,
)
from lda_stage.parquet.metadata import open_parquet


def is_short_and_wide(split: FileSplit, n_columns: int) -> bool:
    """Return whether `n_columns` of `split` are too many to stream together, and small enough to hold in memory."""
    return n_columns > MAX_STREAMED_COLUMNS and max(8 * n_columns * split.n_rows, split.n_bytes) <= COLUMN_GROUP_BYTES


def read_wide_split(
    file: pa.NativeFile, split: FileSplit, column_leaves: Sequence[Sequence[int]], batch_rows: int
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `split`. `column_leaves` has the leaf indices of each column to read."""
    release_free_memory()
    buffers_by_row_group = _decode_column_groups(file, split, group_columns(column_leaves, MAX_GROUP_COLUMNS))
    release_free_memory()
    for buffers in buffers_by_row_group:
        batch = join_columns([pa.ipc.open_stream(buffer).read_next_batch() for buffer in buffers])
        if len(batch) <= batch_rows:
            yield batch  # A slice would copy the description of every column.
        else:
            yield from (batch.slice(start, batch_rows) for start in range(0, len(batch), batch_rows))


def _decode_column_groups(
    file: pa.NativeFile, split: FileSplit, column_groups: list[list[int]]
) -> list[list[pa.Buffer]]:
    """Return one Arrow IPC stream for each row group and column group, which has no overhead for each column."""
    reader = open_parquet(file, buffer_size=BUFFER_BYTES)
    return [
        [_serialize_table(reader.read_row_group(row_group, leaves, use_threads=False)) for leaves in column_groups]
        for row_group in split.row_groups
        if split.row_group_sizes[row_group]
    ]


def _serialize_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return pa.py_buffer(sink.getvalue().to_pybytes())  # The copy drops the sink's unused capacity.
