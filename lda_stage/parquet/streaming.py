"""The general read path: pyarrow streams columns of any type in batches and verifies their page checksums."""

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.dataset.fragments import FileSplit
from lda_stage.dataset.partitioning import parse_partition_directory, parse_partition_value
from lda_stage.errors import DataError
from lda_stage.parquet.batch_size import BATCH_BYTES, BUFFER_BYTES, plan_row_group_runs
from lda_stage.parquet.column_groups import stream_row_groups
from lda_stage.parquet.metadata import open_parquet, translate_read_errors
from lda_stage.parquet.schema_evolution import conform_batch
from lda_stage.parquet.sources import FileSource
from lda_stage.parquet.wide_files import is_short_and_wide, read_wide_split

MIN_THREADED_BYTES = 256 << 20  # The stored size from which a split is decoded with several threads.
_MIN_EFFICIENT_ROWS = 4000  # A matrix product is efficient from this row count.


def stream_batches(
    source: FileSource, splits: list[FileSplit], names: list[str], batch_rows: int, has_idle_workers: bool
) -> Iterator[pa.RecordBatch]:
    """Yield the columns `names` of `splits`, which share a file schema. Dictionary encoding is usually preserved."""
    file_schema = splits[0].file_schema
    column_leaves = [file_schema.leaf_indices[name] for name in names]
    data_types = {name: file_schema.schema.field(name).type for name in names}
    variable_size_leaves = {
        leaf: data_type
        for name, data_type in data_types.items()
        if not pa.types.is_primitive(data_type)
        for leaf in file_schema.leaf_indices[name]
    }

    def decode_split(split: FileSplit, file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
        if is_short_and_wide(split, len(names)):
            yield from read_wide_split(file, split, column_leaves, batch_rows)
            return
        plain_reader = open_parquet(file, buffer_size=BUFFER_BYTES)
        metadata = plain_reader.metadata
        use_threads = has_idle_workers and split.n_bytes > MIN_THREADED_BYTES
        for run in plan_row_group_runs(file, metadata, split.row_groups, 8 * len(names), variable_size_leaves):
            reader = plain_reader
            if run.dictionary_leaves:
                reader = open_parquet(
                    file, buffer_size=BUFFER_BYTES, metadata=metadata, read_dictionary=run.dictionary_leaves
                )
            yield from stream_row_groups(reader, run, column_leaves, batch_rows, use_threads)

    for split, file in source.open_splits(splits, names):
        with translate_read_errors(split.file_info):
            n_rows = 0
            for batch in decode_split(split, file):
                n_rows += len(batch)
                conformed_batch = conform_batch(batch, file_schema)
                _validate_partition_columns(conformed_batch, split)
                yield conformed_batch
            if n_rows != split.n_rows:
                raise ValueError(f"its pages contain {n_rows:,} rows but its footer records {split.n_rows:,}")


def _validate_partition_columns(batch: pa.RecordBatch, split: FileSplit) -> None:
    """Raise `DataError` if a partition key that `batch` also stores differs from the value in the directory name."""
    partition = split.fragment.partition
    for name, value in partition.values.items():
        # A stored key that is absent from this batch is read by another call.
        if name not in split.file_schema.leaf_indices or batch.schema.get_field_index(name) < 0:
            continue
        directory_value = parse_partition_directory(partition.directory)[name]
        stored_values = pc.unique(batch.column(name))
        stored_values = stored_values.cast(types.get_value_type(stored_values.type))
        # Hive writes empty strings to the null partition.
        expected_values = [None, "", b""] if value is None else [value]
        with suppress(ValueError):  # The values are then compared only as strings.
            expected_values.append(parse_partition_value(directory_value, stored_values.type))
        expected_strings = (directory_value, "nan") if value is None else (directory_value,)
        for stored_value in stored_values.to_pylist():
            if stored_value not in expected_values and str(stored_value) not in expected_strings:
                raise DataError(
                    f"{split.file_info.path} is in the partition {name}={directory_value}, but its column {name!r} "
                    f"contains {stored_value!r}. Move the file, or rewrite it without that column."
                )


def coalesce_batches(batches: Iterator[pa.RecordBatch], batch_rows: int) -> Iterator[pa.Table]:
    """Concatenate small `batches` into tables of about `batch_rows` rows, to amortize the fixed cost per batch."""
    pending_batches: list[pa.RecordBatch] = []
    n_rows = n_bytes = 0
    for batch in batches:
        if pending_batches and batch.schema != pending_batches[0].schema:
            yield pa.Table.from_batches(pending_batches)
            pending_batches = []
            n_rows = n_bytes = 0
        pending_batches.append(batch)
        n_rows += len(batch)
        n_bytes += batch.get_total_buffer_size()
        max_bytes = BATCH_BYTES // 8 if n_rows >= _MIN_EFFICIENT_ROWS else BATCH_BYTES * 3 // 8
        if 2 * n_rows > batch_rows or n_bytes > max_bytes:
            yield pa.Table.from_batches(pending_batches)
            pending_batches = []
            n_rows = n_bytes = 0
    if pending_batches:
        yield pa.Table.from_batches(pending_batches)
