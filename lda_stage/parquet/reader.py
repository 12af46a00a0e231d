"""`ParquetReader`, which yields the rows of a task in batches of bounded size, decoded by polars or pyarrow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from lda_stage.arrow.class_labels import CodeMaps, recode_column
from lda_stage.dataset.fragments import FileSchema, FileSplit
from lda_stage.dataset.rows import RowBatch
from lda_stage.dataset.tasks import Task
from lda_stage.parquet.deletes import DeletedRows
from lda_stage.parquet.metadata import require_unchanged_files
from lda_stage.parquet.numeric_decoder import decode_numeric_columns
from lda_stage.parquet.schema_evolution import build_constant_column
from lda_stage.parquet.sources import FileSource, create_source
from lda_stage.parquet.spill import SpillCache
from lda_stage.parquet.streaming import coalesce_batches, stream_batches


@dataclass(frozen=True)
class ParquetReader:
    """Read the rows of tasks from local or remote files. A reader without a `spill_cache` is picklable."""

    spill_cache: SpillCache | None = None

    def read_task(
        self, task: Task, column_names: Sequence[str], batch_rows: int, has_idle_workers: bool = False
    ) -> Iterator[RowBatch]:
        """Yield the rows of `task` that are not deleted, in order and in the data types of each file.

        A column that a plain file does not contain is absent from its batches. `has_idle_workers` allows multithreaded
        decoding.
        """
        source = create_source(task.splits[0], self.spill_cache)
        read_columns = partial(_read_stored_columns, source, batch_rows=batch_rows, has_idle_workers=has_idle_workers)
        deleted_rows = DeletedRows(task.splits)
        next_row = 0
        for _, splits in groupby(task.splits, key=lambda split: split.file_schema):
            for rows in _read_schema_group(task, list(splits), next_row, column_names, read_columns):
                live_mask = deleted_rows.get_live_mask(range(next_row, next_row + len(rows)))
                next_row += len(rows)
                yield rows if live_mask is None else rows.filter_rows(live_mask)
        if self.spill_cache:
            self.spill_cache.release_splits(task.splits)
        require_unchanged_files(task.splits)

    def begin_pass_2(self) -> None:
        """Stop adding to the spill cache. From now on, reading a task evicts its cached files."""
        if self.spill_cache:
            self.spill_cache.begin_pass_2()

    def close(self) -> None:
        """Delete the files of the spill cache."""
        if self.spill_cache:
            self.spill_cache.close()


def _read_schema_group(
    task: Task,
    splits: list[FileSplit],
    first_row: int,
    column_names: Sequence[str],
    read_columns: Callable[[list[FileSplit], list[str]], Iterator[pa.Table]],
) -> Iterator[RowBatch]:
    """Yield the rows of `splits`, which share a file schema and start at `first_row` of `task`.

    `read_columns` decodes the stored columns. This function adds the columns that are derived or constant.
    """
    file_schema = splits[0].file_schema
    partition_values = task.partition.values
    top_level_names = file_schema.get_top_level_columns(column_names)
    name_pairs = zip(column_names, top_level_names, strict=True)
    field_names = list(dict.fromkeys(name for name, top_level_name in name_pairs if name != top_level_name))
    # A partition key that a plain file also stores is read, so that it can be compared with the directory name.
    required_names = {*top_level_names, *partition_values}
    stored_names = [name for name in file_schema.leaf_indices if name in required_names]
    constants = _get_constant_columns(file_schema, partition_values, top_level_names)
    # These are fields of a struct that is all null in these files.
    null_field_names = [name for name in dict.fromkeys(column_names) if file_schema.find_parent(name)]
    code_maps = {
        name: column_code_maps for name, column_code_maps in file_schema.code_maps.items() if name in required_names
    }
    index_name = file_schema.range_index_name
    start = first_row
    for table in read_columns(splits, stored_names):
        positions = range(start, start + len(table))
        if code_maps:
            table = _recode_columns(RowBatch(task, table, positions), code_maps)
        for name in null_field_names:
            table = table.append_column(name, pa.nulls(len(table)))
        if index_name in column_names and index_name not in constants:
            table = table.append_column(index_name, _build_range_index_array(splits, start - first_row, len(table)))
        for name, (value, data_type) in constants.items():
            table = table.drop_columns([name] if name in stored_names else [])
            table = table.append_column(name, _build_constant_array(value, data_type, len(table)))
        if field_names:
            columns = [file_schema.fields[name].extract_values(table) for name in field_names]
            table = pa.Table.from_arrays(table.columns + columns, table.column_names + field_names)
        start = positions.stop
        yield RowBatch(task, table, positions)


def _recode_columns(rows: RowBatch, code_maps: dict[str, CodeMaps]) -> pa.Table:
    table = rows.table
    for name, column_maps in code_maps.items():
        problem = "does not match the ClassLabel names in its file's footer ({error}). Fix the code or the names"
        column = rows.convert_column(name, partial(recode_column, code_maps=column_maps), problem)
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def _get_constant_columns(
    file_schema: FileSchema, partition_values: dict[str, Any], column_names: Sequence[str]
) -> dict[str, tuple[Any, Any]]:
    """Return the value and the declared type, if any, of those `column_names` that are constant within a file."""
    constants = {name: (value, None) for name, value in partition_values.items()}
    constants |= {
        name: (partition_values.get(name, column.default), column.type)
        for name, column in file_schema.constant_columns.items()
    }
    return {name: constants[name] for name in constants if name in column_names}


def _build_constant_array(value: Any, data_type: pa.DataType | None, n_rows: int) -> pa.Array:
    if isinstance(value, str):
        return pa.DictionaryArray.from_arrays(np.zeros(n_rows, np.int32), pa.array([value]), safe=False)
    return build_constant_column(value, data_type, n_rows)


def _build_range_index_array(splits: list[FileSplit], start: int, n_rows: int) -> pa.Array:
    """Return the pandas RangeIndex values of `n_rows` rows of `splits`, from row `start`."""
    index_arrays = []
    for split in splits:
        assert split.range_index is not None
        split_values = split.range_index[split.first_row :][: split.n_rows]
        index_values = split_values[max(start, 0) : max(start + n_rows, 0)]
        index_arrays.append(index_values.start + index_values.step * np.arange(len(index_values)))
        start -= split.n_rows
    return pa.array(np.concatenate(index_arrays))


def _read_stored_columns(
    source: FileSource, splits: list[FileSplit], column_names: list[str], batch_rows: int, has_idle_workers: bool
) -> Iterator[pa.Table]:
    """Yield `column_names` of `splits`, which share a file schema, using the numeric fast path where it applies."""
    if not column_names:
        placeholder = pa.table({"": pa.nulls(sum(split.n_rows for split in splits))})
        yield from (placeholder.slice(start, batch_rows).select([]) for start in range(0, len(placeholder), batch_rows))
        return
    partition_values = splits[0].fragment.partition.values
    non_key_names = [name for name in column_names if name not in partition_values]
    numeric_table = decode_numeric_columns(source, splits, non_key_names)
    decoded_names = set(numeric_table.column_names if numeric_table else ())
    streamed_names = [name for name in column_names if name not in decoded_names]
    if numeric_table and not streamed_names:
        yield from (numeric_table.slice(start, batch_rows) for start in range(0, len(numeric_table), batch_rows))
        return
    start = 0
    batches = stream_batches(source, splits, streamed_names, batch_rows, has_idle_workers)
    for table in coalesce_batches(batches, batch_rows):
        if numeric_table:
            columns = numeric_table.slice(start, len(table)).columns + table.columns
            table = pa.Table.from_arrays(columns, numeric_table.column_names + table.column_names)
            start += len(table)
        yield table
