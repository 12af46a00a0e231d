"""The recursion over nested Arrow types and arrays. Paths use the names that Parquet uses for nested columns."""

from collections.abc import Callable

import pyarrow as pa

FieldPath = tuple[str, ...]  # The names from a column to one of its Parquet leaf columns.

LIST_ELEMENT: FieldPath = ("list", "element")
MAP_KEY: FieldPath = ("key_value", "key")
_MAP_VALUE: FieldPath = ("key_value", "value")
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def get_child_types(data_type: pa.DataType) -> list[tuple[FieldPath, pa.DataType]]:
    """Return the relative path and the type of each child. The child of an extension type is its storage type."""
    if isinstance(data_type, pa.BaseExtensionType):
        return [((), data_type.storage_type)]
    if isinstance(data_type, pa.StructType):
        return [((field.name,), field.type) for field in data_type]
    if isinstance(data_type, pa.MapType):
        return [(MAP_KEY, data_type.key_type), (_MAP_VALUE, data_type.item_type)]
    return [(LIST_ELEMENT, data_type.value_type)] if isinstance(data_type, LIST_TYPES) else []


def visit_type[Result](
    data_type: pa.DataType, visit: Callable[[FieldPath, pa.DataType, list[Result]], Result], path: FieldPath = ()
) -> Result:
    """Call `visit(path, data_type, child_results)` for each node in post-order. A leaf has no child results."""
    child_results = [visit_type(child, visit, (*path, *names)) for names, child in get_child_types(data_type)]
    return visit(path, data_type, child_results)


def replace_child_types(data_type: pa.DataType, children: list[pa.DataType]) -> pa.DataType:
    """Return a nested `data_type` with `children` as child types. An extension whose storage changes is dropped."""
    if children == [child for _, child in get_child_types(data_type)]:
        return data_type
    if isinstance(data_type, pa.BaseExtensionType):
        return children[0]
    if isinstance(data_type, pa.StructType):
        return pa.struct([_replace_type(field, child) for field, child in zip(data_type, children, strict=True)])
    if isinstance(data_type, pa.MapType):
        key_field = data_type.key_field.with_type(children[0])
        return pa.map_(key_field, _replace_type(data_type.item_field, children[1]), data_type.keys_sorted)
    if isinstance(data_type, pa.ListViewType | pa.LargeListViewType):  # Arrow cannot cast a list view
        return data_type
    element_field = _replace_type(data_type.value_field, children[0])
    if isinstance(data_type, pa.LargeListType):
        return pa.large_list(element_field)
    return pa.list_(element_field, getattr(data_type, "list_size", -1))


def _replace_type(field: pa.Field, data_type: pa.DataType) -> pa.Field:
    return field.with_nullable(field.nullable or pa.types.is_null(data_type)).with_type(data_type)


def map_leaf_arrays(
    array: pa.Array, convert: Callable[[FieldPath, pa.Array], pa.Array], path: FieldPath = ()
) -> pa.Array:
    """Return `array` with `convert(path, leaf)` substituted for each leaf. The leaf of a sliced list is not sliced."""
    child_paths = [(*path, *names) for names, _ in get_child_types(array.type)]
    if not child_paths:
        return convert(path, array)
    children = _get_child_arrays(array)
    converted_children = [
        map_leaf_arrays(child, convert, child_path) for child, child_path in zip(children, child_paths, strict=True)
    ]
    is_unchanged = all(
        new_child is old_child for new_child, old_child in zip(converted_children, children, strict=True)
    )
    return array if is_unchanged else _replace_child_arrays(array, converted_children)


def _get_child_arrays(array: pa.Array) -> list[pa.Array]:
    if isinstance(array, pa.ExtensionArray):
        return [array.storage]
    if isinstance(array, pa.StructArray):
        return [array.field(index) for index in range(array.type.num_fields)]
    return [array.keys, array.items] if isinstance(array, pa.MapArray) else [array.values]


def _replace_child_arrays(array: pa.Array, children: list[pa.Array]) -> pa.Array:
    data_type = replace_child_types(array.type, [child.type for child in children])
    if isinstance(array, pa.ExtensionArray):
        return data_type.wrap_array(children[0]) if data_type == array.type else children[0]
    if isinstance(array, pa.StructArray):
        null_mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(children, fields=list(data_type), mask=null_mask)
    if isinstance(array, pa.MapArray):
        children = [pa.StructArray.from_arrays(children, fields=[data_type.key_field, data_type.item_field])]
    buffers = array.buffers()[: data_type.num_buffers]
    return pa.Array.from_buffers(data_type, len(array), buffers, array.null_count, array.offset, children)
