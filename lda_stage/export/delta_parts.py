"""Converting parts to Delta's types, a subset of Parquet's. A part that has any other type must be rewritten."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lda_stage.arrow import types
from lda_stage.arrow.dictionaries import add_dictionary_types, get_dictionary_paths
from lda_stage.errors import ConfigError, format_names
from lda_stage.export.part_files import open_local_file
from lda_stage.filesystem import StoragePath
from lda_stage.parquet.column_metadata import read_calendar
from lda_stage.parquet.metadata import open_parquet

_UTC_TIMESTAMP = pa.timestamp("us", "UTC")
# These Arrow types have the same Parquet type as their Delta equivalent, so they require no rewrite.
_EQUIVALENT_TYPES = {
    pa.large_string(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.string_view(): pa.string(),
    pa.binary_view(): pa.binary(),
}
_PROMOTED_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.null(): pa.string(),
}
_UNSUPPORTED_COLUMN_REMEDY = "Omit the column with output.keep, or export as plain Parquet"


def convert_part_schema(footer: Any) -> tuple[pa.Schema, bool]:
    """Return the schema of `footer` in Delta's types, and whether the part must be rewritten to have that schema."""
    parquet_schema = pq.ParquetSchema(footer.metadata)
    int96_flags = (parquet_schema.column(i).physical_type == "INT96" for i in range(len(parquet_schema)))
    rewritten_types: list[pa.DataType] = []
    delta_types = {}
    for field in footer.schema_arrow:
        delta_type = _convert_type(field.type, field.name, int96_flags, rewritten_types)
        if field.type != pa.null():  # an untyped column is omitted until a later run has a value for it
            delta_types[field.name] = delta_type
    return pa.schema(delta_types), bool(rewritten_types)


def require_distinct_names(names: list[str]) -> None:
    """Raise ConfigError if two of `names` differ only in case."""
    counts = Counter(name.lower() for name in names)
    if duplicate_names := [name for name in names if counts[name.lower()] > 1]:
        raise ConfigError(
            f"The names {format_names(duplicate_names)} are duplicates in Delta, which is case-insensitive. "
            f"Rename one column. Or: {_UNSUPPORTED_COLUMN_REMEDY}."
        )


def _convert_type(
    data_type: pa.DataType, column_name: str, int96_flags: Iterator[bool], rewritten_types: list[pa.DataType]
) -> pa.DataType:
    """Return the Delta type for `data_type`, and append each type that requires a rewrite to `rewritten_types`.

    One item of `int96_flags` is consumed for each leaf, and indicates whether that leaf is stored as INT96.
    """

    def convert_child(child_type: pa.DataType) -> pa.DataType:
        return _convert_type(child_type, column_name, int96_flags, rewritten_types)

    value_type = types.get_value_type(data_type)
    if value_type != data_type:
        rewritten_types.append(data_type)
        return convert_child(value_type)
    if pa.types.is_struct(data_type):
        require_distinct_names(data_type.names)
        return pa.struct([(field.name, convert_child(field.type)) for field in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(convert_child(data_type.key_type), convert_child(data_type.item_type))
    if pa.types.is_list_view(data_type) or pa.types.is_large_list_view(data_type):
        # Arrow's cast from a list view produces an invalid array.
        raise ConfigError(
            f"The column {column_name!r} contains list views, which Delta does not support. Store it as lists. "
            f"Or: {_UNSUPPORTED_COLUMN_REMEDY}."
        )
    if types.is_list(data_type):
        if pa.types.is_fixed_size_list(data_type):  # polars takes the type from the stored Arrow schema
            rewritten_types.append(data_type)
        return pa.list_(convert_child(data_type.value_type))
    if next(int96_flags):
        return _UTC_TIMESTAMP
    leaf_type = convert_leaf_type(data_type, column_name)
    if leaf_type != _EQUIVALENT_TYPES.get(data_type, data_type):
        rewritten_types.append(data_type)
    return leaf_type


def convert_leaf_type(data_type: pa.DataType, column_name: str) -> pa.DataType:
    """Return the Delta type for the primitive `data_type`. Raise ConfigError if there is none."""
    data_type = (_EQUIVALENT_TYPES | _PROMOTED_TYPES).get(data_type, data_type)
    if pa.types.is_timestamp(data_type):
        return _UTC_TIMESTAMP if data_type.tz else pa.timestamp("us")
    if pa.types.is_decimal(data_type) and data_type.precision <= 38:
        return pa.decimal128(data_type.precision, data_type.scale)
    if (
        types.is_string_or_binary(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_date(data_type)
    ):
        return data_type
    if pa.types.is_fixed_size_binary(data_type):
        return pa.binary()
    raise ConfigError(
        f"The column {column_name!r} contains {data_type}, for which Delta has no type. {_UNSUPPORTED_COLUMN_REMEDY}."
    )


def rewrite_part(
    source: StoragePath, schema: pa.Schema, compression: str, target: StoragePath, temporary_directory: StoragePath
) -> None:
    """Write `source` cast to `schema` at `target`. One row group is read at a time, which bounds the memory."""
    with open_local_file(source) as source_file:
        reader = _open_with_dictionaries(source_file)
        target_schema = _retain_dictionary_types(schema, reader.schema_arrow)
        metadata = reader.metadata.metadata
        stage_metadata = {key: value for key, value in metadata.items() if key.startswith(b"lda_stage.")}
        options = {"compression": compression, "store_schema": False, "write_page_checksum": True}
        with target.create(temporary_directory) as file, pq.ParquetWriter(file, target_schema, **options) as writer:
            writer.add_key_value_metadata(stage_metadata | dict(read_calendar(metadata)))
            for row_group_index in range(reader.num_row_groups):
                rows = reader.read_row_group(row_group_index, use_threads=False)
                writer.write_table(_cast_table(rows, target_schema), len(rows))


def _open_with_dictionaries(file: pa.NativeFile) -> Any:
    """Return a reader that retains dictionary encoding, because the decoded strings of a row group are unbounded."""
    row_group = open_parquet(file).metadata.row_group(0)
    leaf_indices = [i for i in range(row_group.num_columns) if row_group.column(i).has_dictionary_page]
    return open_parquet(file, read_dictionary=leaf_indices)


def _retain_dictionary_types(schema: pa.Schema, source_schema: pa.Schema) -> pa.Schema:
    """Return `schema` with a dictionary type for each leaf that has one in `source_schema`."""
    fields = []
    for field in schema:
        dictionary_paths = get_dictionary_paths(source_schema.field(field.name).type, field.type)
        fields.append((field.name, add_dictionary_types(field.type, dictionary_paths)))
    return pa.schema(fields)


def _cast_table(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = []
    for field in schema:
        try:
            columns.append(rows[field.name].cast(field.type))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ConfigError(
                f"Cannot cast the column {field.name!r} to the Delta type {field.type}: {error}. "
                f"{_UNSUPPORTED_COLUMN_REMEDY}."
            ) from None
    return pa.table(columns, schema=schema)
