"""Converting the partition directories of a run to the typed partition columns of a Delta table."""

import re
from contextlib import suppress

import pyarrow as pa

from lda_stage.dataset.partitioning import infer_partition_types, parse_partition_directory, parse_partition_value
from lda_stage.errors import ConfigError
from lda_stage.export.change import ExportSource
from lda_stage.export.delta_log import format_partition_values
from lda_stage.export.delta_parts import convert_leaf_type


def build_partition_columns(source: ExportSource, table_schema: pa.Schema) -> dict[str, pa.Array]:
    """Return an array for each partition key, with one value for each of `source.directories`."""
    inferred_types, comparison_types, _ = infer_partition_types(source.directories)
    partitions = [parse_partition_directory(directory) for directory in source.directories]
    declared_types = source.manifest.coverage.key_types if source.manifest.coverage else {}
    columns = {}
    for name, inferred_type in inferred_types.items():
        strings = [partition[name] for partition in partitions]
        if name in declared_types:
            data_type = convert_leaf_type(_parse_arrow_type(declared_types[name]), name)
            columns[name] = _parse_partition_column(name, strings, data_type)
        else:
            columns[name] = _infer_partition_column(
                name, strings, inferred_type, comparison_types.get(name), table_schema
            )
    return columns


def _infer_partition_column(
    name: str, strings: list[str], inferred_type: pa.DataType, comparison_type: str | None, table_schema: pa.Schema
) -> pa.Array:
    """Return `strings` in the type of the table's column `name` if that is lossless, and otherwise in an inferred type.

    Directory names are untyped, so inference alone could give each run's range of directories a different type.
    """
    column = _parse_partition_column(name, strings, inferred_type)
    candidate_types = [pa.date32()] if comparison_type == "DATE" else []
    candidate_types += [field.type for field in table_schema if field.name == name]
    for candidate_type in candidate_types:  # the last valid candidate is used
        with suppress(pa.ArrowException, ConfigError, ValueError, OverflowError):
            candidate = _parse_partition_column(name, strings, candidate_type)
            pairs = zip(format_partition_values(candidate), strings, strict=True)
            is_lossless = all(formatted_value in (original_value, None) for formatted_value, original_value in pairs)
            is_padded_integer = comparison_type == "BIGINT" and pa.types.is_integer(candidate_type)  # such as month=01
            if is_lossless or candidate_type == inferred_type or is_padded_integer:
                column = candidate
    return column


def _parse_partition_column(name: str, strings: list[str], data_type: pa.DataType) -> pa.Array:
    """Return `strings` parsed as `data_type`. Nulls depend only on the type, never on the run's other directories."""
    if "" in strings and data_type == pa.string():
        raise ConfigError(
            f"The partition key {name!r} has an empty value, which Delta reads as null. Export plain Parquet."
        )
    return pa.array([parse_partition_value(string, data_type) for string in strings], data_type)


def _parse_arrow_type(type_name: str) -> pa.DataType:
    """Return the type of a partition key from `type_name`, the `str` of a pyarrow type."""
    if type_name.startswith("timestamp"):
        return pa.timestamp("us", "UTC" if "tz=" in type_name else None)
    match = re.fullmatch(r"decimal\d+\((\d+), (\d+)\)", type_name)
    return pa.decimal128(int(match[1]), int(match[2])) if match else pa.type_for_alias(type_name)
