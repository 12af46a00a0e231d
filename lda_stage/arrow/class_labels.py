"""Hugging Face `ClassLabel` columns, whose values are indices into a list of class names in the file's footer."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow.visitor import LIST_ELEMENT, FieldPath, map_leaf_arrays
from lda_stage.errors import DataError

ClassNames = Mapping[str, tuple[str, ...]]  # By column name, or by the dotted path of a nested column.
CodeMaps = dict[FieldPath, tuple[int, ...]]  # Each leaf of one column maps stored codes to new codes.


def find_class_labels(feature: Any, path: FieldPath = ()) -> dict[FieldPath, dict[str, Any]]:
    """Return the `ClassLabel` objects in `feature`, the JSON that describes one column, by leaf path."""
    children: dict[FieldPath, Any] = {}
    if isinstance(feature, list) and feature:
        children = {LIST_ELEMENT: feature[0]}
    elif not isinstance(feature, dict):
        return {}
    elif (feature_type := feature.get("_type")) == "ClassLabel":
        return {path: feature}
    elif not isinstance(feature_type, str):
        children = {(name,): child for name, child in feature.items()}
    elif feature_type == "Sequence" and isinstance(feature.get("feature"), dict) and "_type" not in feature["feature"]:
        # A sequence of structs is stored as a struct of lists.
        children = {(name, *LIST_ELEMENT): child for name, child in feature["feature"].items()}
    else:
        children = {LIST_ELEMENT: feature.get("feature")}
    class_labels: dict[FieldPath, dict[str, Any]] = {}
    for names, child in children.items():
        class_labels |= find_class_labels(child, (*path, *names))
    return class_labels


def get_class_names(feature: Any) -> dict[FieldPath, tuple[str, ...]]:
    """Return the class names of each `ClassLabel` in `feature`, by leaf path."""
    name_lists = {path: class_label.get("names") for path, class_label in find_class_labels(feature).items()}
    return {path: tuple(map(str, names)) if isinstance(names, list) else () for path, names in name_lists.items()}


def format_leaf_name(column_name: str, path: FieldPath) -> str:
    return ".".join((column_name, *path))


def merge_class_names(name_lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return the first list, followed by the names that occur only in later lists."""
    merged_names: tuple[str, ...] = ()
    for names in map(tuple, name_lists):
        known_names = set(merged_names)
        is_extension = names[: len(merged_names)] == merged_names
        merged_names = (
            names
            if is_extension
            else merged_names + tuple(dict.fromkeys(name for name in names if name not in known_names))
        )
    return merged_names


def build_code_map(stored_names: tuple[str, ...], target_names: tuple[str, ...]) -> tuple[int, ...] | None:
    """Return the index in `target_names` of each of `stored_names`, or None if no code changes."""
    if stored_names == target_names[: len(stored_names)]:
        return None
    target_codes = {name: code for code, name in reversed(list(enumerate(target_names)))}
    return tuple(target_codes[name] for name in stored_names)


def recode_column(column: pa.ChunkedArray, code_maps: CodeMaps) -> pa.ChunkedArray:
    """Apply `code_maps`. Null, NaN and -1 are unchanged; any other code without a name raises `ArrowInvalid`."""

    def recode_leaf(path: FieldPath, leaf: pa.Array) -> pa.Array:
        if path not in code_maps or not (pa.types.is_integer(leaf.type) or pa.types.is_floating(leaf.type)):
            return leaf
        class_count = len(code_maps[path])
        codes = pc.if_else(pc.is_nan(leaf), None, leaf).cast(pa.int64())
        indices = pc.index_in(codes, pa.array([*range(class_count), -1]))
        if indices.null_count > codes.null_count:
            code = codes.filter(indices.is_null()).drop_null()[0]
            raise pa.ArrowInvalid(f"it has the class code {code}, expected -1 to {class_count - 1}")
        return pa.array([*code_maps[path], -1]).take(indices).cast(leaf.type)

    return pa.chunked_array([map_leaf_arrays(chunk, recode_leaf) for chunk in column.chunks], column.type)


def recode_table(table: pa.Table, class_names: ClassNames) -> pa.Table:
    """Convert the codes in `table` from the names in its schema metadata to the numbering of `class_names`."""
    features = {}
    with suppress(ValueError, LookupError, TypeError):  # The Hugging Face metadata may be missing or malformed.
        features = dict(json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]) if class_names else {}
    for name, feature in features.items():
        code_maps = {}
        for path, stored_names in get_class_names(feature).items():
            target_names = merge_class_names([class_names.get(format_leaf_name(name, path), ()), stored_names])
            if code_map := build_code_map(stored_names, target_names):
                code_maps[path] = code_map
        if code_maps and (index := table.schema.get_field_index(name)) >= 0:
            try:
                table = table.set_column(index, name, recode_column(table.column(index), code_maps))
            except pa.ArrowInvalid as error:
                raise DataError(f"The column {name!r} does not match its ClassLabel names: {error}.") from None
    return table
