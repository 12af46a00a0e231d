"""Parquet logical types without an Arrow equivalent, which pyarrow reads as bytes, structs or naive times.

pyarrow can write their values but not their annotations, so the annotations are copied into the output footer.
"""

import re
from collections.abc import Iterator, Mapping

import pyarrow as pa

from lda_stage.arrow import types
from lda_stage.arrow.column_metadata import INT96, Annotation
from lda_stage.parquet.thrift import I32, STRUCT, Struct, encode_fields, get_field, read_struct

Annotations = Mapping[str, Mapping[types.FieldPath, Annotation]]  # The outer key is the column name.

# Field ids in parquet.thrift: FileMetaData.schema, then the fields of SchemaElement.
_SCHEMA = 2
_PHYSICAL_TYPE = 1
_NUM_CHILDREN = 5
_CONVERTED_TYPE = 6
_LOGICAL_TYPE = 10
_BY_CONVERTED_TYPE = {4: "ENUM", 20: "BSON", 21: "INTERVAL"}
_BY_LOGICAL_TYPE = {16: "VARIANT", 17: "GEOMETRY", 18: "GEOGRAPHY"}
# Field ids of LogicalType, and of its time types.
_TIME = 7
_TIMESTAMP = 8
_IS_UTC = 1
_INT96 = 3  # A value of the physical type enum.
JSON = Annotation("JSON", {_CONVERTED_TYPE: (I32, 19), _LOGICAL_TYPE: (STRUCT, {12: (STRUCT, {})})})
_ANNOTATED_TYPE_PATTERN = re.compile(r" int96 |\((Enum|BSON|Interval|Variant|Geo|Time\(isAdjustedToUTC=true)")


def read_annotations(footer: bytes, schema_string: str, schema: pa.Schema, is_written_by_arrow: bool) -> Annotations:
    """Return the annotations in `footer`, which is parsed only if `schema_string` contains an annotated type."""
    annotations: dict[str, dict[types.FieldPath, Annotation]] = {}
    if _ANNOTATED_TYPE_PATTERN.search(schema_string):
        for name, path, element in _iterate_schema_elements(read_struct(footer, _SCHEMA)[0], schema):
            if annotation := _parse_annotation(element, is_written_by_arrow):
                annotations.setdefault(name, {})[path] = annotation
    return annotations


def _parse_annotation(element: Struct, is_written_by_arrow: bool) -> Annotation | None:
    if get_field(element, _PHYSICAL_TYPE) == _INT96:
        return INT96
    if name := _BY_CONVERTED_TYPE.get(get_field(element, _CONVERTED_TYPE)):
        return Annotation(name, {_CONVERTED_TYPE: element[_CONVERTED_TYPE]})
    name = _BY_LOGICAL_TYPE.get(min(get_field(element, _LOGICAL_TYPE) or [0]))
    # Older Arrow versions marked every time as adjusted to UTC.
    if get_field(element, _LOGICAL_TYPE, _TIME, _IS_UTC) and not is_written_by_arrow:
        name = "TIMETZ"
    return (
        Annotation(
            name, {field_id: element[field_id] for field_id in (_CONVERTED_TYPE, _LOGICAL_TYPE) if field_id in element}
        )
        if name
        else None
    )


def build_timestamp_annotation(data_type: pa.DataType) -> Annotation:
    """Return the annotation that declares an int64 column as the timestamp type `data_type`."""
    unit: Struct = {("ms", "us", "ns").index(data_type.unit) + 1: (STRUCT, {})}
    fields: Struct = {
        _LOGICAL_TYPE: (STRUCT, {_TIMESTAMP: (STRUCT, {_IS_UTC: (2, bool(data_type.tz)), 2: (STRUCT, unit)})})
    }
    return Annotation(
        "TIMESTAMP", fields | {_CONVERTED_TYPE: (I32, 8 + min(unit))} if data_type.unit != "ns" else fields
    )


def annotate_footer(file_tail: bytes, schema: pa.Schema, annotations: Annotations) -> bytes:
    """Return `file_tail`, the last bytes of a file written with `schema`, with `annotations` added to its footer."""
    start = len(file_tail) - 8 - int.from_bytes(file_tail[-8:-4], "little")
    leading_fields, size = read_struct(file_tail[start:], _SCHEMA)
    for name, path, element in _iterate_schema_elements(leading_fields, schema):
        if (annotation := annotations.get(name, {}).get(path)) and get_field(element, _PHYSICAL_TYPE) != _INT96:
            element.pop(_CONVERTED_TYPE, None)
            element.pop(_LOGICAL_TYPE, None)
            element.update(annotation.fields)
    footer = encode_fields(leading_fields) + file_tail[start + size : -8]
    return file_tail[:start] + footer + len(footer).to_bytes(4, "little") + file_tail[-4:]


def _iterate_schema_elements(
    leading_fields: Struct, schema: pa.Schema
) -> Iterator[tuple[str, types.FieldPath, Struct]]:
    """Yield the column name, path and element of each leaf and group in the schema of `leading_fields`.

    In the footer, a group immediately precedes its first child.
    """
    leaves = ((field.name, path) for field in schema for path in types.get_leaf_types(field.type))
    ancestors: list[Struct] = []
    for element in get_field(leading_fields, _SCHEMA)[1][1:]:
        ancestors.append(element)
        if not get_field(element, _NUM_CHILDREN):
            name, path = next(leaves)
            yield from (
                (name, path[: len(path) - levels_up], ancestor)
                for levels_up, ancestor in enumerate(reversed(ancestors))
            )
            ancestors = []
