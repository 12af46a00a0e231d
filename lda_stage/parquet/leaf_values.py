"""Inspection of the values of a column, to determine its type where the declared types conflict.

The footer statistics are used. The column is decoded only in files without statistics.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.arrow.visitor import FieldPath
from lda_stage.dataset.fragments import FileSplit
from lda_stage.dataset.tasks import Task
from lda_stage.parquet.metadata import read_metadata
from lda_stage.parquet.reader import ParquetReader

_BATCH_ROWS = 1 << 16
_MAX_CACHED_FOOTERS = 16
_RAW_TYPES = {"INT32": pa.int32(), "INT64": pa.int64()}


class LeafInspector:
    """Inspect leaf values. In each method, all `splits` must store the column or struct field `name` in one type."""

    def __init__(self) -> None:
        self._footers: dict[str, Any] = {}  # By file path. The same few files usually decide every column.

    def find_populated_leaves(self, splits: Sequence[FileSplit], name: str) -> set[FieldPath]:
        """Return the paths of the leaves that have a non-null value in any of `splits`."""
        # A pandas RangeIndex is not stored.
        if any(split.file_schema.range_index_name == name for split in splits):
            return {()}
        leaf_types = types.get_leaf_types(splits[0].file_schema.get_type(name))
        pending_paths = {path for path, leaf_type in leaf_types.items() if not pa.types.is_null(leaf_type)}
        populated_paths: set[FieldPath] = set()
        if not pending_paths:
            return populated_paths
        for split in self._prefetch_footers(splits):
            populated_paths |= {path for path in pending_paths - populated_paths if self._has_values(split, name, path)}
            if populated_paths == pending_paths:
                break
        return populated_paths

    def overflows_nanoseconds(self, splits: Sequence[FileSplit], name: str, path: FieldPath) -> bool:
        """Return whether the date or timestamp leaf at `path` has a value outside the years 1677 to 2262."""
        leaf_type = types.get_leaf_types(splits[0].file_schema.get_type(name))[path]
        nanosecond_type = pa.timestamp("ns", getattr(leaf_type, "tz", None))
        for split in self._prefetch_footers(splits):
            for values in self._read_extremes(split, name, path, leaf_type):
                try:
                    values.cast(nanosecond_type)
                except pa.ArrowInvalid:
                    return True
        return False

    def _has_values(self, split: FileSplit, name: str, path: FieldPath) -> bool:
        chunks = self._get_chunks(split, name, path)
        if all(chunk.is_stats_set and chunk.statistics.has_null_count for chunk in chunks):
            return any(chunk.statistics.null_count < chunk.num_values for chunk in chunks)
        return any(leaf.null_count < len(leaf) for leaf in _decode_leaf(split, name, path))

    def _read_extremes(
        self, split: FileSplit, name: str, path: FieldPath, leaf_type: pa.DataType
    ) -> Iterator[pa.Array]:
        """Yield arrays of the leaf's values that include its minimum and its maximum."""
        chunks = self._get_chunks(split, name, path)
        if not all(
            chunk.physical_type in _RAW_TYPES and chunk.is_stats_set and chunk.statistics.has_min_max
            for chunk in chunks
        ):
            yield from _decode_leaf(split, name, path)
            return
        for chunk in chunks:
            extremes = pa.array([chunk.statistics.min_raw, chunk.statistics.max_raw], _RAW_TYPES[chunk.physical_type])
            yield extremes.view(pa.date32() if chunk.physical_type == "INT32" else leaf_type)

    def _get_chunks(self, split: FileSplit, name: str, path: FieldPath) -> list[Any]:
        """Return the metadata of the leaf's column chunk in each row group that has rows."""
        file_schema = split.file_schema
        column_name, *field_names = file_schema.fields[name].path if name in file_schema.fields else (name,)
        leaf_paths = list(types.get_leaf_types(file_schema.get_type(column_name)))
        leaf_index = file_schema.leaf_indices[column_name][leaf_paths.index((*field_names, *path))]
        metadata = self._footers[split.file_info.path.location]
        return [
            metadata.row_group(group).column(leaf_index) for group in split.row_groups if split.row_group_sizes[group]
        ]

    def _prefetch_footers(self, splits: Sequence[FileSplit]) -> Iterator[FileSplit]:
        """Yield each split once its footer is cached. The first is read alone, because it is usually sufficient."""
        start = 0
        while batch := splits[start : start + (_MAX_CACHED_FOOTERS if start else 1)]:
            self._cache_footers(batch)
            yield from batch
            start += len(batch)

    def _cache_footers(self, splits: Collection[FileSplit]) -> None:
        file_paths = {split.file_info.path.location for split in splits}
        if len(file_paths | self._footers.keys()) > _MAX_CACHED_FOOTERS:
            self._footers.clear()
        if uncached_splits := [split for split in splits if split.file_info.path.location not in self._footers]:
            footers = uncached_splits[0].file_info.path.map_concurrently(read_metadata, uncached_splits)
            self._footers.update(
                zip((split.file_info.path.location for split in uncached_splits), footers, strict=True)
            )


def _decode_leaf(split: FileSplit, name: str, path: FieldPath) -> Iterator[pa.Array]:
    for rows in ParquetReader().read_task(Task((split,), True, True), [name], _BATCH_ROWS):
        for chunk in rows.table.column(name).chunks:
            yield types.get_leaf_arrays(chunk)[path]
