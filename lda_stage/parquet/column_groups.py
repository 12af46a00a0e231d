"""Streaming of row groups that have both many rows and many columns.

pyarrow buffers a dictionary and two pages for each column that it streams: 2.7 GiB for 1,000 columns. Above
`COLUMN_GROUP_BYTES`, groups of columns are decoded into temporary files, which are then read in lockstep.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import pyarrow as pa

from lda_stage.parquet.batch_size import RowGroupRun
from lda_stage.parquet.pyarrow_compat import FileReader
from lda_stage.parquet.temporary_files import attribute_errors_to_tmpdir, create_temporary_file

COLUMN_GROUP_BYTES = 256 << 20  # The limit on pages and dictionaries in memory.
_MAX_LEAF_BYTES = 2800 << 10  # This assumes the default page size of 1 MiB.
LEAF_READER_BYTES = 14 << 10  # pyarrow allocates this for each open column, however few rows it has.
MAX_STREAMED_COLUMNS = 20_000
MAX_GROUP_COLUMNS = 512


def estimate_page_bytes(row_group: Any, leaves: Sequence[int]) -> int:
    """Return the bytes that pyarrow buffers while it streams the leaf columns `leaves` of `row_group`."""
    return sum(min(2 * row_group.column(leaf).total_uncompressed_size, _MAX_LEAF_BYTES) for leaf in leaves)


def stream_row_groups(
    reader: FileReader, run: RowGroupRun, column_leaves: Sequence[Sequence[int]], batch_rows: int, use_threads: bool
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `run`. `column_leaves` has the leaf indices of each column to read."""
    leaves = [leaf for column in column_leaves for leaf in column]
    row_groups = run.row_groups
    has_many_columns = len(column_leaves) > MAX_STREAMED_COLUMNS
    if len(leaves) * _MAX_LEAF_BYTES <= COLUMN_GROUP_BYTES or (
        not has_many_columns
        and all(
            estimate_page_bytes(reader.metadata.row_group(row_group), leaves) <= COLUMN_GROUP_BYTES
            for row_group in row_groups
        )
    ):
        next_row = 0
        for batch in reader.iter_batches(run.get_batch_size(next_row, batch_rows), row_groups, leaves, use_threads):
            next_row += len(batch)
            reader.set_batch_size(run.get_batch_size(next_row, batch_rows))
            yield batch
        return
    batch_rows = run.get_min_batch_size(batch_rows)  # All column groups require the same batch boundaries.
    for row_group in row_groups:
        column_bytes = _MAX_LEAF_BYTES
        if has_many_columns:  # Narrow groups would require over 1,000 temporary files.
            chunks = reader.metadata.row_group(row_group)
            column_bytes = max(estimate_page_bytes(chunks, column) for column in column_leaves) + LEAF_READER_BYTES
        group_width = COLUMN_GROUP_BYTES // column_bytes // 2  # Two column groups must fit at once.
        column_groups = group_columns(column_leaves, min(max(group_width, 1), MAX_GROUP_COLUMNS))
        with ExitStack() as exit_stack:
            *leading_streams, last_stream = (
                reader.iter_batches(batch_rows, [row_group], group_leaves, False) for group_leaves in column_groups
            )
            with attribute_errors_to_tmpdir(), ThreadPoolExecutor(2 if use_threads else 1) as pool:
                spilled_streams = list(pool.map(partial(_spill_batches, exit_stack=exit_stack), leading_streams))
            yield from map(join_columns, zip(*spilled_streams, last_stream, strict=True))


def group_columns(column_leaves: Sequence[Sequence[int]], group_width: int) -> list[list[int]]:
    """Return the leaf indices of each group of `group_width` consecutive columns."""
    return [
        [leaf for column in column_leaves[i : i + group_width] for leaf in column]
        for i in range(0, len(column_leaves), group_width)
    ]


def join_columns(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    fields = [field for batch in batches for field in batch.schema]
    arrays = [column for batch in batches for column in batch.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def _spill_batches(batches: Iterator[pa.RecordBatch], exit_stack: ExitStack) -> Iterator[pa.RecordBatch]:
    """Write `batches` to a temporary file, and return an iterator that reads them back."""
    sink, source = create_temporary_file(exit_stack, pa.OSFile)
    exit_stack.enter_context(source)
    if (first_batch := next(batches, None)) is None:
        return iter(())
    with pa.ipc.new_stream(sink, first_batch.schema) as writer:
        writer.write_batch(first_batch)
        for batch in batches:
            writer.write_batch(batch)
    return iter(pa.ipc.open_stream(source))
