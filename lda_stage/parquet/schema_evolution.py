"""Mapping of a data file to the schema of its table after columns were renamed, added, dropped or widened."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.arrow.column_metadata import ColumnMetadata
from lda_stage.dataset.fragments import DeclaredColumn, FileSchema


def map_file_schema(
    stored_schema: FileSchema, columns: Sequence[DeclaredColumn], constant_names: Collection[str]
) -> FileSchema:
    """Return `stored_schema` mapped to the table's `columns`. The values of `constant_names` come from the log."""
    fields = list(stored_schema.schema)
    data_types = {}
    table_names = {}  # By stored name.
    cast_columns = {}
    constant_columns = {}
    for column, index in zip(columns, _find_field_indices(columns, fields), strict=True):
        data_types[column.name] = column.type
        if index is None or column.name in constant_names:
            constant_columns[column.name] = column
            continue
        table_names[fields[index].name] = column.name
        if _is_cast_on_use(fields[index].type, column.type):
            data_types[column.name] = fields[index].type
        else:
            cast_columns[column.name] = column
    # All files of one run have the same table columns, except for the defaults.
    defaults = {name: column.default for name, column in constant_columns.items()}
    nested_defaults = [_collect_defaults(column.children) for column in cast_columns.values()]
    # The log defines the column types. Only Spark vectors require file metadata, because their Arrow type is a struct.
    column_metadata = {
        table_names[name]: ColumnMetadata(spark=metadata.spark | {"metadata": {}})
        for name, metadata in stored_schema.column_metadata.items()
        if name in table_names and metadata.spark and types.is_spark_vector(data_types[table_names[name]])
    }
    return FileSchema(
        digest=stored_schema.digest + ascii((defaults, nested_defaults)).encode(),
        schema=pa.schema(data_types),
        leaf_indices={
            table_names[name]: leaves for name, leaves in stored_schema.leaf_indices.items() if name in table_names
        },
        index_columns=frozenset(),
        column_metadata=column_metadata,
        is_written_by_spark=stored_schema.is_written_by_spark,
        calendar_metadata=stored_schema.calendar_metadata,
        stored_names={name: stored_name for stored_name, name in table_names.items() if name != stored_name},
        cast_columns=cast_columns,
        constant_columns=constant_columns,
    )


def _collect_defaults(columns: Sequence[DeclaredColumn]) -> list[Any]:
    return [(column.default, _collect_defaults(column.children)) for column in columns]


def _is_cast_on_use(stored_type: pa.DataType, declared_type: pa.DataType) -> bool:
    """Return whether a column retains `stored_type`, which enables fast decoding and determines its rounding error."""
    if types.is_list(stored_type) and types.is_list(declared_type):
        return types.is_vector(stored_type) and types.is_vector(declared_type)
    return any(
        is_type_family(stored_type) and is_type_family(declared_type)
        for is_type_family in (types.is_numeric, types.is_string_or_binary)
    )


def _find_field_indices(columns: Sequence[DeclaredColumn], fields: Sequence[pa.Field]) -> list[int | None]:
    """Return each column's index in `fields`: by field id, or else by name among the fields that have no id."""
    index_by_id = {}
    index_by_name = {}
    uses_ids = all(column.field_id is not None for column in columns)
    for index, field in enumerate(fields):
        field_id = (field.metadata or {}).get(b"PARQUET:field_id")
        if field_id and uses_ids:
            index_by_id[int(field_id)] = index
        else:
            index_by_name[field.name] = index
    if not index_by_id and not any(column.stored_names for column in columns):
        raise ValueError("its columns have no field ids, and its table has no name mapping to resolve the field ids")
    index_by_lowercase_name = {name.lower(): index for name, index in index_by_name.items()}

    def find_index(column: DeclaredColumn) -> int | None:
        candidates = [index_by_id.get(column.field_id or 0)]
        candidates += [index_by_name.get(name) for name in column.stored_names]
        if column.ignores_case:
            candidates += [index_by_lowercase_name.get(name.lower()) for name in column.stored_names]
        return next((index for index in candidates if index is not None), None)

    return list(map(find_index, columns))


def conform_batch(batch: pa.RecordBatch, file_schema: FileSchema) -> pa.RecordBatch:
    """Return the decoded `batch` with the column names and types of the table."""
    if file_schema.stored_names:
        table_names = {stored_name: name for name, stored_name in file_schema.stored_names.items()}
        batch = batch.rename_columns([table_names.get(name, name) for name in batch.column_names])
    for name, column in file_schema.cast_columns.items():
        column_index = batch.schema.get_field_index(name)
        if column_index >= 0:
            try:
                batch = batch.set_column(column_index, name, _conform_array(batch.column(column_index), column))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise ValueError(
                    f"its column {name!r} cannot be cast to the table's type, {column.type}: {error}"
                ) from None
    return batch


def _conform_array(array: pa.Array, column: DeclaredColumn) -> pa.Array:
    """Return `array` in the type of `column`, matching struct fields by field id.

    Arrow's cast matches them by name, so a renamed field would become null. `arrow.visitor` does not apply, because it
    traverses one tree bottom-up, whereas this pairs two trees top-down.
    """
    if pa.types.is_dictionary(array.type) and types.is_string_or_binary(column.type):
        return array.cast(pa.dictionary(pa.int32(), column.type))
    if not column.children or pa.types.is_null(array.type):
        # A directory that was converted to a table in place may hold nanoseconds, which table readers truncate.
        return array.cast(options=pc.CastOptions(column.type, allow_time_truncate=True))
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    null_mask = array.is_null() if array.null_count else None
    data_type = column.type
    if pa.types.is_struct(data_type) and pa.types.is_struct(array.type):
        children = [
            build_constant_column(child.default, child.type, len(array))
            if index is None
            else _conform_array(array.field(index), child)
            for child, index in zip(
                column.children, _find_field_indices(column.children, list(array.type)), strict=True
            )
        ]
        fields = [field.with_type(child.type) for field, child in zip(data_type, children, strict=True)]
        return pa.StructArray.from_arrays(children, fields=fields, mask=null_mask)
    if pa.types.is_map(data_type) and pa.types.is_map(array.type):
        keys, items = map(_conform_array, (array.keys, array.items), column.children, strict=True)
        data_type = pa.map_(data_type.key_field.with_type(keys.type), data_type.item_field.with_type(items.type))
        return pa.MapArray.from_arrays(array.offsets, keys, items, type=data_type, mask=null_mask)
    if types.is_list(data_type) and types.is_list(array.type):
        array = array.cast(pa.list_(array.type.value_field))
        values = _conform_array(array.values, column.children[0])
        data_type = pa.list_(data_type.value_field.with_type(values.type))
        return pa.ListArray.from_arrays(array.offsets, values, type=data_type, mask=null_mask)
    raise ValueError(f"it stores {column.name!r} as {array.type}, but the table schema declares {column.type}")


def build_constant_column(value: Any, data_type: pa.DataType | None, n_rows: int) -> pa.Array:
    """Return an array that repeats `value` `n_rows` times. If `data_type` is None, it is inferred from `value`."""
    if value is None:
        return pa.nulls(n_rows, data_type)
    return pa.array([value], data_type).take(np.zeros(n_rows, np.int32))
