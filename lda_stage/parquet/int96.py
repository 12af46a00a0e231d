"""Validation of INT96 timestamps, which are read in microseconds so that they can represent the year 9999.

No Arrow timestamp type has both the range and the resolution of INT96.
"""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.arrow.column_metadata import INT96
from lda_stage.dataset.fragments import FileSchema, FileSplit
from lda_stage.dataset.tasks import Task
from lda_stage.errors import DataError
from lda_stage.parquet.batch_size import BUFFER_BYTES
from lda_stage.parquet.metadata import open_parquet, translate_read_errors
from lda_stage.parquet.sources import create_source


def require_microseconds(task: Task, passthrough_names: Collection[str]) -> None:
    """Raise `DataError` if an INT96 passthrough column has nanoseconds, which Hive, Impala and pyarrow can write."""
    file_schemas = {split.file_schema for split in task.splits if not split.file_schema.is_written_by_spark}
    leaves_by_schema = {file_schema: _find_int96_leaves(file_schema, passthrough_names) for file_schema in file_schemas}
    splits = [split for split in task.splits if leaves_by_schema.get(split.file_schema)]
    if not splits:
        return
    column_names = {name for leaves in leaves_by_schema.values() for name, _ in leaves}
    for split, file in create_source(splits[0]).open_splits(splits, column_names):
        with translate_read_errors(split.file_info):
            for name, leaf in leaves_by_schema[split.file_schema]:
                if _has_nanoseconds(file, split, leaf):
                    raise DataError(
                        f"{split.file_info.path} stores {name!r} as INT96 with nanoseconds, which a passthrough column "
                        "cannot preserve. Store it as a 64-bit timestamp, or list the other columns in output.keep."
                    )


def _find_int96_leaves(file_schema: FileSchema, column_names: Collection[str]) -> list[tuple[str, int]]:
    """Return the column name and the leaf index of each INT96 leaf of `column_names`."""
    leaves = []
    for name, metadata in file_schema.column_metadata.items():
        if name in column_names and metadata.parquet:
            paths = types.get_leaf_types(file_schema.schema.field(name).type)
            indexed_paths = zip(file_schema.leaf_indices[name], paths, strict=True)
            leaves += [(name, leaf) for leaf, path in indexed_paths if metadata.parquet.get(path) == INT96]
    return leaves


def _has_nanoseconds(file: pa.NativeFile, split: FileSplit, leaf: int) -> bool:
    readers = (open_parquet(file, unit, buffer_size=BUFFER_BYTES) for unit in ("us", "ns"))
    streams = (reader.iter_batches(1 << 16, split.row_groups, [leaf], False) for reader in readers)
    for batches in zip(*streams, strict=True):
        microseconds, nanoseconds = (
            types.get_leaf_arrays(batch.column(0)).popitem()[1].view(pa.int64()) for batch in batches
        )
        # A date outside the nanosecond range overflows identically on both sides.
        if pc.any(pc.not_equal(pc.multiply(microseconds, 1000), nanoseconds)).as_py():
            return True
    return False
