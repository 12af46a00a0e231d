"""Constant values and time ranges derived from Iceberg partition tuples. Bucket and truncate transforms are ignored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.table.metadata import TableMetadata

from lda_stage.dataset.fragments import DeclaredColumn
from lda_stage.tables.pyiceberg_compat import ContentFile

_TIME_UNITS = {"year": "Y", "month": "M", "day": "D", "hour": "h"}  # the transforms count from 1970, as NumPy does


class _PartitionField(NamedTuple):
    tuple_index: int  # in the partition tuple
    source_id: int
    column: DeclaredColumn | None  # None if the source field is inside a struct, or was dropped
    transform: str


@dataclass(frozen=True)
class FilePartition:
    values: dict[str, Any]  # see `Partition.values`
    time_ranges: tuple[tuple[str, int, int], ...]  # see `Partition.time_ranges`
    # The table's columns. Identity partition values that are not in `values` are the defaults of their fields.
    columns: tuple[DeclaredColumn, ...]


class PartitionResolver:
    """Converts partition tuples. Files with equal tuples share one FilePartition."""

    def __init__(self, metadata: TableMetadata, columns: tuple[DeclaredColumn, ...]) -> None:
        self._columns = columns
        self._has_imported_files = bool(metadata.name_mapping())
        self._partitions: dict[tuple[int, str, tuple[bool, ...]], FilePartition] = {}
        columns_by_id = {column.field_id: column for column in columns}
        self._fields_by_spec_id = {
            spec.spec_id: [
                _PartitionField(index, field.source_id, columns_by_id.get(field.source_id), str(field.transform))
                for index, field in enumerate(spec.fields)
                if str(field.transform) in ("identity", *_TIME_UNITS)
            ]
            for spec in metadata.partition_specs
        }

    def resolve_partition(self, file: ContentFile) -> FilePartition:
        fields = self._fields_by_spec_id[file.spec_id]
        values = [file.partition[field.tuple_index] for field in fields]
        is_reliable = tuple(
            self._is_reliable(field.column, value, file.metadata) for field, value in zip(fields, values, strict=True)
        )
        key = file.spec_id, repr(values), is_reliable  # in a repr, NaN equals itself
        if key not in self._partitions:
            self._partitions[key] = self._build_partition(fields, values, is_reliable)
        return self._partitions[key]

    def get_identity_columns(self) -> list[str]:
        """Return the columns that partition any resolved file by identity, those of the newest spec first."""
        spec_ids = sorted({spec_id for spec_id, _, _ in self._partitions}, reverse=True)
        fields = (field for spec_id in spec_ids for field in self._fields_by_spec_id[spec_id])
        names = (field.column.name for field in fields if field.column and field.transform == "identity")
        return list(dict.fromkeys(names))

    def _is_reliable(self, column: DeclaredColumn | None, value: Any, file: DataFile) -> bool:
        """Return whether the partition `value` applies to every row of `file`, so that `column` need not be read."""
        # pyiceberg rounds doubles to float32 when it rewrites a manifest.
        if column is None or column.type == pa.float64():
            return False
        if not self._has_imported_files or column.field_id not in (file.column_sizes or {}):
            return True
        # pyiceberg's add_files derives the value from the column's minimum and maximum, which ignore nulls and NaN.
        # Without those statistics it records null.
        null_count = (file.null_value_counts or {}).get(column.field_id or 0)
        if value is None:
            return null_count == file.record_count
        nan_count = (file.nan_value_counts or {}).get(column.field_id or 0) if column.type == pa.float32() else 0
        return null_count == 0 and nan_count == 0

    def _build_partition(
        self, fields: Sequence[_PartitionField], values: Sequence[Any], is_reliable: Sequence[bool]
    ) -> FilePartition:
        constants = {}
        time_ranges = []
        defaults = {}
        for field, value, is_value_reliable in zip(fields, values, is_reliable, strict=True):
            column = field.column
            if column is None or not is_value_reliable:
                if field.transform == "identity":
                    defaults[field.source_id] = value
                continue
            column_unit = getattr(column.type, "unit", "D")
            if field.transform == "identity" or value is None or _TIME_UNITS[field.transform] == column_unit:
                constants[column.name] = value
            elif value > 0:  # old writers were off by one before 1970
                bounds = np.array([value, value + 1], f"datetime64[{_TIME_UNITS[field.transform]}]")
                start, stop = bounds.astype(f"datetime64[{column_unit}]").view(np.int64).tolist()
                time_ranges.append((column.name, start, stop - 1))
        columns = _set_defaults(self._columns, defaults) if defaults else self._columns
        return FilePartition(constants, tuple(time_ranges), columns)


def _set_defaults(columns: tuple[DeclaredColumn, ...], defaults: Mapping[int, Any]) -> tuple[DeclaredColumn, ...]:
    """Return `columns` with `defaults`, by field id, at any depth. See the specification's "Column Projection"."""

    def set_default(column: DeclaredColumn) -> DeclaredColumn:
        if column.field_id is not None and column.field_id in defaults:
            return replace(column, default=defaults[column.field_id])
        return replace(column, children=_set_defaults(column.children, defaults)) if column.children else column

    return tuple(map(set_default, columns))
