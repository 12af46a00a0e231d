"""Operations on dictionary-encoded strings at any nesting depth of a column."""

from collections.abc import Callable, Collection

import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.arrow.visitor import map_leaf_arrays

DictionaryConverter = Callable[[types.FieldPath, pa.DictionaryArray], pa.DictionaryArray]

_LONG_VALUE_BYTES = 100
_MIN_LEAF_BYTES = 1 << 20


def get_dictionary_paths(actual_type: pa.DataType, declared_type: pa.DataType) -> set[types.FieldPath]:
    """Return the leaves that are plain strings in `declared_type` and dictionaries in `actual_type`."""
    if actual_type == declared_type:
        return set()
    string_paths = {
        path
        for path, data_type in types.get_leaf_types(declared_type).items()
        if types.is_string_or_binary(data_type) and not pa.types.is_dictionary(data_type)
    }
    return {
        path
        for path, data_type in types.get_leaf_types(actual_type).items()
        if path in string_paths and pa.types.is_dictionary(data_type)
    }


def add_dictionary_types(data_type: pa.DataType, paths: Collection[types.FieldPath]) -> pa.DataType:
    if not paths:
        return data_type
    return types.map_leaves(data_type, lambda path, leaf: pa.dictionary(pa.int32(), leaf) if path in paths else leaf)


def map_dictionaries(array: pa.Array, convert: DictionaryConverter) -> pa.Array:
    """Return `array` with `convert(path, leaf)`, which has the same type, substituted for each dictionary leaf."""
    return map_leaf_arrays(array, lambda path, leaf: convert(path, leaf) if pa.types.is_dictionary(leaf.type) else leaf)


def compact_dictionary(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return `column` without the unused values of its dictionary. The type and the value order are preserved."""
    used_indices = pc.unique(column.indices).drop_null().sort()
    indices = pc.index_in(column.indices, used_indices).cast(column.type.index_type)
    dictionary = column.dictionary.take(used_indices)
    return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=column.type.ordered, safe=False)


def find_repetitive_leaves(column: pa.ChunkedArray) -> list[types.FieldPath]:
    """Return the plain string leaves of `column` that dictionary encoding would shrink substantially."""
    if column.nbytes < _LONG_VALUE_BYTES * len(column):
        return []
    string_paths = [
        path for path, data_type in types.get_leaf_types(column.type).items() if types.is_string_or_binary(data_type)
    ]
    chunks = list(map(types.get_leaf_arrays, column.chunks)) if string_paths else []
    leaves = {path: pa.chunked_array([chunk[path] for chunk in chunks]) for path in string_paths}
    return [
        path
        for path, leaf in leaves.items()
        if not pa.types.is_dictionary(leaf.type)
        and leaf.nbytes > max(_LONG_VALUE_BYTES * len(leaf), _MIN_LEAF_BYTES)
        # Testing the prefixes first usually avoids hashing the complete values.
        and _is_repetitive(pc.binary_slice(leaf.cast(pa.large_binary()), 0, 4096))
        and _is_repetitive(leaf)
    ]


def _is_repetitive(values: pa.ChunkedArray) -> bool:
    return 2 * len(pc.unique(values)) <= len(values) - values.null_count


def count_decoded_bytes(column: pa.DictionaryArray) -> int:
    return pc.sum(pc.binary_length(column.dictionary).take(column.indices), min_count=0).as_py()
