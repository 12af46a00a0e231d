"""The types that a column's values require, as opposed to the types that its files declare.

Writers choose an arbitrary type for an all-null column, and a timestamp unit does not indicate the values' range.
These methods read footers again, so callers use them only where declared types conflict or are invalid for a role.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.arrow.column_metadata import EMPTY_METADATA
from lda_stage.arrow.visitor import MAP_KEY, FieldPath
from lda_stage.dataset.fragments import FileSchema, FileSplit
from lda_stage.parquet.leaf_values import LeafInspector


class ValueTypes:
    """Infer types from the values of the columns and struct fields of plain files."""

    def __init__(self, splits: Sequence[FileSplit]) -> None:
        self._splits = splits
        self._inspector = LeafInspector()
        self._value_types: dict[str, dict[pa.DataType, pa.DataType]] = {}

    def infer_types(self, name: str) -> dict[pa.DataType, pa.DataType]:
        """Map each stored type of `name` to the same type with null for the column, or each leaf, without values."""
        if name not in self._value_types:
            populated_paths = {
                stored_type: self._inspector.find_populated_leaves(splits, name)
                for stored_type, splits in self._group_splits_by_type(name).items()
            }
            self._value_types[name] = {
                stored_type: _infer_value_type(stored_type, populated_paths) for stored_type in populated_paths
            }
        return self._value_types[name]

    def has_values(self, file_schemas: Sequence[FileSchema], name: str) -> bool:
        """Return whether any file of `file_schemas`, which store `name` in one type, has a non-null value in it."""
        splits = [split for file_schema in file_schemas for split in self._splits_by_schema[file_schema]]
        return bool(self._inspector.find_populated_leaves(splits, name))

    def has_null_parent(self, file_schema: FileSchema, name: str) -> bool:
        """Return whether `file_schema` omits the struct field `name` because the struct is all null, in any type."""
        parent = file_schema.find_parent(name)
        return parent is not None and not self.has_values([file_schema], parent)

    def get_populated_schemas(self, file_schemas: Sequence[FileSchema], name: str) -> Sequence[FileSchema]:
        """Return `file_schemas`, except those whose type or metadata for `name` occur only in all-null files."""
        groups = defaultdict(list)
        for file_schema in file_schemas:
            metadata = file_schema.column_metadata.get(name, EMPTY_METADATA)
            groups[file_schema.get_type(name), None if metadata is EMPTY_METADATA else repr(metadata)].append(
                file_schema
            )
        if len(groups) < 2:
            return file_schemas
        return [file_schema for group in groups.values() if self.has_values(group, name) for file_schema in group]

    def fit_timestamp_unit(self, name: str, path: FieldPath, leaf_type: pa.DataType) -> pa.DataType:
        """Return `leaf_type`, in microseconds if it is in nanoseconds and a file has values beyond their range.

        The cast of the nanosecond files is checked, so a value that it would truncate is an error.
        """
        if not pa.types.is_timestamp(leaf_type) or leaf_type.unit != "ns":
            return leaf_type
        for stored_type, splits in self._group_splits_by_type(name).items():
            stored_leaf = types.get_leaf_types(stored_type).get(path, pa.null())
            is_instant = pa.types.is_timestamp(stored_leaf) or pa.types.is_date(stored_leaf)
            is_coarser = is_instant and getattr(stored_leaf, "unit", "day") != "ns"
            if is_coarser and self._inspector.overflows_nanoseconds(splits, name, path):
                return pa.timestamp("us", leaf_type.tz)
        return leaf_type

    def _group_splits_by_type(self, name: str) -> dict[pa.DataType, list[FileSplit]]:
        groups: dict[pa.DataType, list[FileSplit]] = defaultdict(list)
        for file_schema, splits in self._splits_by_schema.items():
            if file_schema.has_column(name):
                groups[file_schema.get_type(name)] += splits
        return groups

    @cached_property
    def _splits_by_schema(self) -> dict[FileSchema, list[FileSplit]]:
        groups = defaultdict(list)
        for split in self._splits:
            groups[split.file_schema].append(split)
        return groups


def _infer_value_type(stored_type: pa.DataType, populated_paths: dict[pa.DataType, set[FieldPath]]) -> pa.DataType:
    """Return `stored_type` with the null type for the column, or for each leaf, that has no values.

    `populated_paths` has the leaves with values for each stored type of the column.
    """
    stored_type_paths = populated_paths[stored_type]
    all_paths = set().union(*populated_paths.values())
    has_populated_struct = any(paths and pa.types.is_struct(other) for other, paths in populated_paths.items())
    if not stored_type_paths and not (pa.types.is_struct(stored_type) and has_populated_struct):
        return pa.null()

    def erase_leaf_type(path: FieldPath, leaf_type: pa.DataType) -> pa.DataType:
        is_populated_elsewhere = path not in stored_type_paths and any(
            other[: len(path)] == path for other in all_paths
        )
        return pa.null() if is_populated_elsewhere and path[-2:] != MAP_KEY else leaf_type

    return types.map_leaves(stored_type, erase_leaf_type)
