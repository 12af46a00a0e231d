"""Predicates on Arrow types, and unification of the types that a column has in different files."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import pyarrow as pa

from lda_stage.arrow.visitor import (
    LIST_TYPES,
    MAP_KEY,
    FieldPath,
    get_child_types,
    map_leaf_arrays,
    replace_child_types,
    visit_type,
)

_EPSILON_BY_TYPE_NAME = {"halffloat": 2.0**-10, "float16": 2.0**-10, "float": 2.0**-23, "float32": 2.0**-23}
FLOAT64_EPSILON = 2.0**-52

CategoryType = Literal["text", "integer", "bool", "date"]


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` without its dictionary encoding or extension type."""
    if isinstance(data_type, pa.BaseExtensionType):
        return get_value_type(data_type.storage_type)
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def is_numeric(data_type: pa.DataType) -> bool:
    data_type = get_value_type(data_type)
    return (
        pa.types.is_floating(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_decimal(data_type)
    )


def is_bool(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is boolean or a list of booleans."""
    return pa.types.is_boolean(
        get_value_type(data_type).value_type if is_list(data_type) else get_value_type(data_type)
    )


def is_string_or_binary(data_type: pa.DataType) -> bool:
    return is_binary(data_type) or any(
        is_type(get_value_type(data_type))
        for is_type in (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view)
    )


def is_binary(data_type: pa.DataType) -> bool:
    return any(
        is_type(get_value_type(data_type))
        for is_type in (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view)
    )


def is_spark_vector(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and [field.name for field in data_type] == [
        "type",
        "size",
        "indices",
        "values",
    ]


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(get_value_type(data_type), LIST_TYPES)


def is_vector(data_type: pa.DataType) -> bool:
    return is_spark_vector(data_type) or (is_list(data_type) and is_numeric(get_value_type(data_type).value_type))


def is_null_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is null or a list of nulls, which writers infer for a column without values."""
    return pa.types.is_null(data_type) or (
        is_list(data_type) and pa.types.is_null(get_value_type(data_type).value_type)
    )


def get_epsilon(data_type: Any) -> float:
    """Return the relative rounding error of a feature of `data_type`, an Arrow, NumPy, pandas or polars type."""
    if isinstance(data_type, pa.DataType):
        data_type = get_value_type(data_type.field("values").type if is_spark_vector(data_type) else data_type)
        data_type = get_value_type(data_type.value_type) if is_list(data_type) else data_type
    return _EPSILON_BY_TYPE_NAME.get(str(data_type).lower().removesuffix("[pyarrow]"), FLOAT64_EPSILON)


def map_leaves(data_type: pa.DataType, convert: Callable[[FieldPath, pa.DataType], pa.DataType]) -> pa.DataType:
    """Return `data_type` with each leaf replaced by `convert(path, leaf_type)`, called in Parquet's column order."""

    def convert_node(path: FieldPath, node: pa.DataType, children: list[pa.DataType]) -> pa.DataType:
        return replace_child_types(node, children) if children else convert(path, node)

    return visit_type(data_type, convert_node)


def _make_fields_nullable(_: FieldPath, node: pa.DataType, children: list[pa.DataType]) -> pa.DataType:
    node = replace_child_types(node, children)
    return pa.struct([field.with_nullable(True) for field in node]) if pa.types.is_struct(node) else node


def supports_dictionaries(data_type: pa.DataType) -> bool:
    """Return whether the string leaves of `data_type` can be cast to dictionaries and back."""
    return "extension<" not in str(data_type) and "list_view<" not in str(data_type)


def get_leaf_types(data_type: pa.DataType) -> dict[FieldPath, pa.DataType]:
    leaf_types: dict[FieldPath, pa.DataType] = {}
    map_leaves(data_type, leaf_types.setdefault)
    return leaf_types


def get_leaf_arrays(array: pa.Array) -> dict[FieldPath, pa.Array]:
    """Return the values of each leaf, by path. The leaf of a sliced list is not sliced."""
    arrays: dict[FieldPath, pa.Array] = {}
    map_leaf_arrays(array, arrays.setdefault)
    return arrays


def erase_null_types(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` with the null type, which casts to any type, for the column or each leaf that is all null."""
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column))])
    if not get_child_types(column.type):
        return column

    def erase_leaf_type(path: FieldPath, leaf: pa.Array) -> pa.Array:
        return pa.nulls(len(leaf)) if leaf.null_count == len(leaf) and path[-2:] != MAP_KEY else leaf

    return pa.chunked_array([map_leaf_arrays(column.combine_chunks(), erase_leaf_type)])


def find_case_collision(
    merged_type: pa.DataType, stored_types: Sequence[pa.DataType]
) -> tuple[FieldPath, FieldPath] | None:
    """Return two leaves of `merged_type` that differ only in case, and that none of `stored_types` has together."""
    stored_leaves = list(map(get_leaf_types, stored_types))
    first_paths: dict[FieldPath, FieldPath] = {}
    for path in get_leaf_types(merged_type):
        first_path = first_paths.setdefault(tuple(map(str.lower, path)), path)
        if first_path != path and not any(path in paths and first_path in paths for paths in stored_leaves):
            return first_path, path
    return None


def replace_view_types(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` with view types, which Arrow cannot filter, replaced by large strings or binaries."""
    replacements = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
    return map_leaves(data_type, lambda _, leaf: replacements.get(leaf.id, leaf))


def unify_types(data_types: Sequence[pa.DataType]) -> pa.DataType | None:
    """Return a type that can represent the values of all `data_types`, or None if there is none."""
    data_types = [replace_view_types(data_type) for data_type in data_types if not pa.types.is_null(data_type)] or [
        pa.null()
    ]
    if all(
        pa.types.is_dictionary(data_type) and data_type.value_type == data_types[0].value_type
        for data_type in data_types
    ):
        # The union of the dictionaries may require wider indices than any one file.
        return pa.dictionary(pa.int32(), data_types[0].value_type, all(data_type.ordered for data_type in data_types))
    if all(data_type == data_types[0] for data_type in data_types):
        return data_types[0]
    # A file may lack a struct field, so all fields become nullable.
    data_types = [visit_type(get_value_type(data_type), _make_fields_nullable) for data_type in data_types]
    if all(map(is_numeric, data_types)):
        data_types = [pa.int8() if pa.types.is_boolean(data_type) else data_type for data_type in data_types]
        decimals = list(filter(pa.types.is_decimal, data_types))
        # Arrow would round a decimal to the narrower float type.
        if decimals and any(map(pa.types.is_floating, data_types)):
            return pa.float64() if all(data_type.precision <= 15 for data_type in decimals) else None
        if decimals and any(map(pa.types.is_integer, data_types)):
            return pa.decimal128(38, max(data_type.scale for data_type in decimals))
    data_types = _align_timestamp_leaves(data_types)
    try:
        return pa.unify_schemas(
            [pa.schema([("", data_type)]) for data_type in data_types], promote_options="permissive"
        ).types[0]
    except pa.ArrowInvalid, pa.ArrowTypeError:
        return None


def _align_timestamp_leaves(data_types: list[pa.DataType]) -> list[pa.DataType]:
    """At each leaf path that has a timestamp in any type, convert dates to timestamps and differing zones to UTC."""
    zones_by_path: dict[FieldPath, set[str | None]] = {}
    for data_type in data_types:
        for path, leaf_type in get_leaf_types(data_type).items():
            if pa.types.is_timestamp(leaf_type):
                zones_by_path.setdefault(path, set()).add(leaf_type.tz)

    def align_leaf(path: FieldPath, leaf_type: pa.DataType) -> pa.DataType:
        zones = zones_by_path.get(path, set())
        if zones and pa.types.is_date(leaf_type):
            return pa.timestamp("ms")
        if pa.types.is_timestamp(leaf_type) and len(zones) > 1 and None not in zones:
            return pa.timestamp(leaf_type.unit, "UTC")  # Changing the zone preserves the instants.
        return leaf_type

    return [map_leaves(data_type, align_leaf) for data_type in data_types]


def unify_label_types(data_types: Sequence[pa.DataType]) -> pa.DataType | None:
    """Return the type in which labels of `data_types` are compared, or None if they are not comparable."""
    non_null_types = [data_type for data_type in data_types if not pa.types.is_null(data_type)] or [pa.string()]
    data_types = list(map(get_value_type, non_null_types))
    if all(map(pa.types.is_fixed_size_binary, data_types)):
        return unify_types(non_null_types)
    has_long_decimal = any(
        pa.types.is_decimal(data_type) and data_type.precision > (15 if data_type.scale else 18)
        for data_type in data_types
    )
    if has_long_decimal and not any(map(pa.types.is_floating, data_types)):
        decimal_type = unify_types(data_types)  # int64 and float64 might not distinguish these values.
        return decimal_type if decimal_type and pa.types.is_decimal(decimal_type) else None
    return _get_comparison_type(data_types)


def infer_category_type(data_types: Sequence[pa.DataType]) -> CategoryType | None:
    """Return the category type for values of `data_types`, or None if there is none.

    Floats are compatible with every type, because pandas stores integers with missing values, and all-null columns, as
    floats.
    """
    data_types = [get_value_type(data_type) for data_type in data_types if not pa.types.is_null(data_type)]
    non_float_types = [data_type for data_type in data_types if not pa.types.is_floating(data_type)]
    if non_float_types and all(map(pa.types.is_boolean, non_float_types)):
        return "bool"
    if data_types and all(map(is_numeric, data_types)):
        return "integer"
    if any(map(pa.types.is_date, non_float_types)) and all(
        pa.types.is_date(data_type) or pa.types.is_timestamp(data_type) for data_type in non_float_types
    ):
        return "date"
    return (
        "text"
        if all(is_string_or_binary(data_type) or pa.types.is_date(data_type) for data_type in non_float_types)
        else None
    )


def unify_id_types(data_types: Sequence[pa.DataType]) -> pa.DataType | None:
    """Return the type in which hold-out ids of `data_types` are hashed, as bytes or 64 bits, or None."""
    data_types = [get_value_type(data_type) for data_type in data_types if not pa.types.is_null(data_type)]
    return (
        pa.binary()
        if all(is_string_or_binary(data_type) or pa.types.is_fixed_size_binary(data_type) for data_type in data_types)
        else _get_comparison_type(data_types)
    )


def _get_comparison_type(data_types: Sequence[pa.DataType]) -> pa.DataType | None:
    if all(map(is_string_or_binary, data_types)):
        return pa.string()
    if all(map(pa.types.is_boolean, data_types)):
        return pa.bool_()
    if all(map(is_numeric, data_types)):
        if any(
            pa.types.is_floating(data_type) or (pa.types.is_decimal(data_type) and data_type.scale > 0)
            for data_type in data_types
        ):
            return pa.float64()
        return pa.uint64() if all(data_type == pa.uint64() for data_type in data_types) else pa.int64()
    return (
        unify_types(data_types)
        if all(pa.types.is_date(data_type) or pa.types.is_timestamp(data_type) for data_type in data_types)
        else None
    )
