"""Reading and writing of the column metadata that pandas, Hugging Face, GeoParquet and Spark store in a footer."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.arrow.column_metadata import EMPTY_METADATA, INT96, ColumnMetadata
from lda_stage.arrow.visitor import FieldPath, visit_type
from lda_stage.parquet.annotations import Annotations

SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_LIBRARY_BY_KEY = {b"pandas": "pandas", b"huggingface": "huggingface", b"geo": "geo", SPARK_SCHEMA_KEY: "spark"}
_CALENDAR_KEYS = [b"org.apache.spark." + name for name in (b"version", b"legacyDateTime", b"legacyINT96", b"timeZone")]
METADATA_KEYS = (*_LIBRARY_BY_KEY, *_CALENDAR_KEYS)

_NUMPY_TYPE = re.compile(r"(u?int|float)\d+|bool|object|str|datetime64\[.*")  # These require no metadata.
_SPARK_ONLY_TYPE = re.compile(r'"(udt"|interval |varchar\(|char\()')
_SPARK_TYPE_NAMES = {"bool": "boolean", "int8": "byte", "int16": "short", "int32": "integer", "int64": "long"}
_SPARK_TYPE_NAMES |= {"uint8": "short", "uint16": "integer", "uint32": "long", "uint64": "decimal(20,0)"}
_SPARK_TYPE_NAMES |= {"float": "float", "double": "double", "date32[day]": "date"}
MALFORMED_JSON_ERRORS = (ValueError, LookupError, TypeError, AttributeError)


def read_column_metadata(
    key_values: Mapping[bytes, bytes], schema: pa.Schema, annotations: Annotations
) -> dict[str, ColumnMetadata]:
    """Return the metadata of each column of `schema` that has metadata, by column name."""
    attributes_by_column: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, column_annotations in annotations.items():
        attributes_by_column[name]["parquet"] = column_annotations
    for field in schema:
        if field_metadata := {
            key: value for key, value in (field.metadata or {}).items() if not key.startswith(b"PARQUET:")
        }:
            attributes_by_column[field.name]["arrow"] = field_metadata
    for key, library in _LIBRARY_BY_KEY.items():
        with suppress(*MALFORMED_JSON_ERRORS):
            for name, description in _parse_library_metadata(library, json.loads(key_values[key])):
                attributes_by_column[name][library] = description
    return {name: ColumnMetadata(**attributes_by_column[name]) for name in schema.names if name in attributes_by_column}


def read_calendar(key_values: Mapping[bytes, bytes]) -> tuple[tuple[bytes, bytes], ...]:
    """Return the footer keys that mark Spark 2's hybrid Julian calendar, or no keys if the file does not use it."""
    version, *flags, _ = _CALENDAR_KEYS
    # Versions are compared as strings, as Spark does.
    is_legacy = any(flag in key_values for flag in flags) or key_values.get(version, b"9") < b"3.1"
    return tuple((key, key_values[key]) for key in _CALENDAR_KEYS if is_legacy and key in key_values)


def _parse_library_metadata(library: str, document: Any) -> Iterator[tuple[str, Any]]:
    """Yield each column name with its metadata in `document`, omitting what is redundant or specific to one file."""
    if library == "pandas":
        for column_json in document["columns"]:
            # fastparquet stores no Arrow schema, so only this metadata marks time zones, durations and nullable types.
            if not _NUMPY_TYPE.fullmatch(column_json["numpy_type"]) or re.match(
                "datetimetz|U?Int|boolean", column_json["pandas_type"]
            ):
                yield (
                    column_json["field_name"],
                    {key: column_json[key] for key in ("pandas_type", "numpy_type", "metadata")},
                )
    elif library == "huggingface":
        for name, column_json in document["info"]["features"].items():
            if re.search(r'"_type": "(?!(Value|List|Sequence|LargeList)")', json.dumps(column_json)):
                yield name, column_json
    elif library == "geo":
        for name, column_json in document["columns"].items():
            yield (
                name,
                {
                    key: column_json[key]
                    for key in ("encoding", "crs", "edges", "epoch", "covering")
                    if key in column_json
                },
            )
    else:
        for column_json in document["fields"]:
            if column_json["metadata"] or _SPARK_ONLY_TYPE.search(json.dumps(column_json["type"])):
                yield column_json["name"], {"type": column_json["type"], "metadata": column_json["metadata"]}


def encode_column_metadata(schema: pa.Schema, metadata_by_column: Mapping[str, ColumnMetadata]) -> dict[bytes, str]:
    """Return the key-value metadata for the footer of a file with `schema`."""

    def get_descriptions(library: str) -> dict[str, Any]:
        return {
            name: description
            for name, metadata in metadata_by_column.items()
            if (description := getattr(metadata, library))
        }

    key_values: dict[bytes, Any] = {}
    if pandas := get_descriptions("pandas"):
        columns = [{"name": name, "field_name": name, **description} for name, description in pandas.items()]
        key_values[b"pandas"] = {"index_columns": [], "column_indexes": [], "columns": columns}
    if features := get_descriptions("huggingface"):
        key_values[b"huggingface"] = {"info": {"features": features}}
    if geo := {name: description | {"geometry_types": []} for name, description in get_descriptions("geo").items()}:
        for description in geo.values():
            if not any(f'["{name}", ' in json.dumps(description.get("covering")) for name in schema.names):
                description.pop("covering", None)  # The bounding box column is not in the output.
        key_values[b"geo"] = {"version": "1.1.0", "primary_column": next(iter(geo)), "columns": geo}
    if spark := get_descriptions("spark"):
        with suppress(KeyError):  # Spark uses this key as the entire schema, so every column requires a Spark type.
            fields = [spark.get(field.name) or _build_spark_field(field, metadata_by_column) for field in schema]
            key_values[SPARK_SCHEMA_KEY] = _build_spark_struct(schema.names, fields)
    return {key: json.dumps(content) for key, content in key_values.items()}


def _build_spark_struct(names: list[str], fields: list[dict[str, Any]]) -> dict[str, Any]:
    named_fields = zip(names, fields, strict=True)
    return {"type": "struct", "fields": [{"name": name, "nullable": True, **field} for name, field in named_fields]}


def _build_spark_field(column: pa.Field, metadata_by_column: Mapping[str, ColumnMetadata]) -> dict[str, Any]:
    """Return a column's entry in Spark's schema JSON. Raise `KeyError` if Spark has no such type."""
    metadata = metadata_by_column.get(column.name, EMPTY_METADATA)
    variant_paths = [path for path, annotation in metadata.parquet.items() if annotation.name == "VARIANT"]

    def convert_node(path: FieldPath, data_type: pa.DataType, children: list[Any]) -> Any:
        if any(path[: len(variant_path)] == variant_path for variant_path in variant_paths):
            return "variant"  # This includes its shredded fields, which Spark's schema omits.
        if annotation := metadata.parquet.get(path):
            return {INT96.name: "timestamp", "ENUM": "string"}[annotation.name]
        return _convert_to_spark_type(data_type, children)

    return {"type": visit_type(column.type, convert_node), "metadata": {}}


def _convert_to_spark_type(data_type: pa.DataType, children: list[Any]) -> Any:
    """Return `data_type` in Spark's schema JSON. `children` are the Spark types of its children."""
    if isinstance(data_type, pa.BaseExtensionType):
        return children[0]
    data_type = types.get_value_type(data_type)
    if pa.types.is_struct(data_type):
        return _build_spark_struct(data_type.names, [{"type": child, "metadata": {}} for child in children])
    if pa.types.is_map(data_type):
        return {"type": "map", "keyType": children[0], "valueType": children[1], "valueContainsNull": True}
    if types.is_list(data_type):
        return {"type": "array", "elementType": children[0], "containsNull": True}
    if pa.types.is_decimal(data_type) and data_type.precision <= 38:
        return f"decimal({data_type.precision},{data_type.scale})"
    if pa.types.is_timestamp(data_type) and data_type.unit != "ns":
        return "timestamp" if data_type.tz else "timestamp_ntz"
    if types.is_string_or_binary(data_type) or pa.types.is_fixed_size_binary(data_type):
        return "string" if "string" in str(data_type) else "binary"
    return _SPARK_TYPE_NAMES[str(data_type)]
