"""Comparing the rows of two sets of Parquet files, where provenance does not show that one set replaces the other."""

import re

import numpy as np
import polars as pl
import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.errors import DataError
from lda_stage.export.change import REPLACE_HINT
from lda_stage.export.part_files import open_local_file
from lda_stage.filesystem import StoragePath
from lda_stage.parquet.metadata import open_footer, open_parquet

_BATCH_ROWS = 8192


def contains_rows(
    new_files: list[StoragePath],
    old_files: list[StoragePath],
    ignored_columns: re.Pattern[str] | None = None,
    label: str | None = None,
) -> bool:
    """Return whether each row of `old_files` is in `new_files` at least as often. Memory is linear in the row count.

    With `ignored_columns`, the other columns must identify a row: their values are unique, and they include a column
    other than `label`.
    """
    try:
        old_footers = [open_footer(path, REPLACE_HINT) for path in old_files]
    except DataError:  # a missing or corrupt file
        return False
    new_row_count = sum(open_footer(path, REPLACE_HINT).metadata.num_rows for path in new_files)
    if new_row_count < sum(footer.metadata.num_rows for footer in old_footers):
        return False

    column_types = {
        column.name: types.get_value_type(column.type)
        for footer in old_footers
        for column in footer.schema_arrow
        if column.type != pa.null() and not (ignored_columns and ignored_columns.fullmatch(column.name))
    }
    if not column_types.keys() - {label}:
        return False
    try:
        old_hashes, old_counts = _count_row_hashes(old_files, column_types)
        if ignored_columns and (old_counts > 1).any():
            return False
        new_hashes, new_counts = _count_row_hashes(new_files, column_types)
    except pa.ArrowException, pl.exceptions.PolarsError:  # a column changed to an incompatible type
        return False
    _, old_indices, new_indices = np.intersect1d(old_hashes, new_hashes, assume_unique=True, return_indices=True)
    return len(old_indices) == len(old_hashes) and bool((old_counts[old_indices] <= new_counts[new_indices]).all())


def _count_row_hashes(paths: list[StoragePath], column_types: dict[str, pa.DataType]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct 64-bit row hashes and their counts. A column that a file does not contain is null."""
    hashes = [np.empty(0, np.uint64)]
    for path in paths:
        with open_local_file(path) as file:
            reader = open_parquet(file)
            for batch in reader.iter_batches(_BATCH_ROWS, range(reader.num_row_groups), use_threads=False):
                columns = {
                    name: batch[name].cast(data_type) if name in batch.schema.names else pa.nulls(len(batch), data_type)
                    for name, data_type in column_types.items()
                }
                hashes.append(pl.DataFrame(pa.table(columns)).hash_rows().to_numpy())
    return np.unique(np.concatenate(hashes), return_counts=True)
