"""The metadata that writers store for a column in addition to its Arrow type, and its merging across files.

Without it, a Spark vector reads back as a struct, a pandas period as an integer, and a geometry as bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa

from lda_stage.arrow.class_labels import get_class_names
from lda_stage.arrow.types import FieldPath, get_leaf_types, unify_types

EXTENSION_KEY_PREFIX = b"ARROW:extension:"
_SHREDDED_VARIANT_MESSAGE = (
    "the files shred this VARIANT into different fields, as Spark writes it unless "
    "spark.sql.variant.writeShredding.enabled is false"
)


@dataclass(frozen=True)
class Annotation:
    """A Parquet logical type that has no Arrow equivalent."""

    name: str
    fields: dict[int, Any]  # The Thrift fields that declare the type in a footer.

    UNORDERED: ClassVar = ("INTERVAL", "GEOMETRY", "GEOGRAPHY")  # Byte-wise min and max are meaningless for these.


INT96 = Annotation("INT96", {})


@dataclass(frozen=True)
class ColumnMetadata:
    """The metadata of one column by source, empty where absent. The last four fields hold their library's JSON."""

    parquet: dict[FieldPath, Annotation] = field(default_factory=dict)
    arrow: dict[bytes, bytes] = field(default_factory=dict)  # The metadata of the Arrow field.
    geo: dict[str, Any] = field(default_factory=dict)
    huggingface: Any = None
    pandas: dict[str, Any] = field(default_factory=dict)
    spark: dict[str, Any] = field(default_factory=dict)


EMPTY_METADATA = ColumnMetadata()


class MetadataConflictError(Exception):
    """The column metadata that defines the meaning of stored values conflicts between files."""


def merge_column_metadata(typed_metadata: Sequence[tuple[pa.DataType, ColumnMetadata]]) -> ColumnMetadata:
    """Merge `typed_metadata`, which has the type and the metadata of one column in each file schema.

    Metadata that defines the meaning of the values must agree. Other metadata is dropped if it differs.
    """
    data_types = [data_type for data_type, _ in typed_metadata]
    metadata_list = [metadata for _, metadata in typed_metadata]
    # An extension type that is not registered appears in `ColumnMetadata.arrow` instead.
    extension_types = {data_type for data_type in data_types if isinstance(data_type, pa.BaseExtensionType)}
    if len({data_type.storage_type for data_type in extension_types}) < len(extension_types):
        raise MetadataConflictError("its extension type differs between the files")
    if all(metadata == EMPTY_METADATA for metadata in metadata_list):
        return EMPTY_METADATA
    parquet = _merge_annotations(data_types, metadata_list)
    _require_common_value(list(map(_get_extension_metadata, metadata_list)), "extension type")
    geo = _require_common_value([metadata.geo for metadata in metadata_list], "coordinate system") or {}
    features = [metadata.huggingface for metadata in metadata_list if metadata.huggingface]
    class_names = _require_common_value(list(map(get_class_names, features)), "list of Hugging Face class names")
    huggingface = _get_common_value(features)
    if class_names and not huggingface:  # The files differ in other attributes of the feature.
        huggingface = next(filter(get_class_names, features))
    if any(data_type != data_types[0] for data_type in data_types):
        pandas = _build_nullable_integer_metadata(data_types, metadata_list)
        return ColumnMetadata(parquet, geo=geo, huggingface=huggingface if class_names else None, pandas=pandas)
    arrow = _get_common_value([metadata.arrow for metadata in metadata_list]) or {}
    spark = _get_common_value([metadata.spark for metadata in metadata_list]) or {}
    common_pandas = _get_common_value([metadata.pandas for metadata in metadata_list])
    pandas = common_pandas or _build_nullable_integer_metadata(data_types, metadata_list)
    return ColumnMetadata(parquet, arrow, geo, huggingface, pandas, spark)


def _merge_annotations(
    data_types: Sequence[pa.DataType], metadata_list: Sequence[ColumnMetadata]
) -> dict[FieldPath, Annotation]:
    """Return the annotations that all files with the annotated path share. Only INT96 and ENUM may differ."""
    annotations = {path: annotation for metadata in metadata_list for path, annotation in metadata.parquet.items()}
    merged_annotations = {}
    for path, annotation in annotations.items():
        occurrences = []
        for data_type, metadata in zip(data_types, metadata_list, strict=True):
            leaf_types = get_leaf_types(data_type)
            subtree = {leaf_path: leaf for leaf_path, leaf in leaf_types.items() if leaf_path[: len(path)] == path}
            if subtree:
                occurrences.append((metadata.parquet.get(path), subtree))
        is_in_all_files = all(file_annotation == annotation for file_annotation, _ in occurrences)
        if annotation.name not in ("INT96", "ENUM") and not (is_in_all_files and _get_common_value(occurrences)):
            is_shredded = is_in_all_files and annotation.name == "VARIANT"
            raise MetadataConflictError(
                _SHREDDED_VARIANT_MESSAGE if is_shredded else f"it is not the same {annotation.name} in every file"
            )
        if is_in_all_files:
            merged_annotations[path] = annotation
    return merged_annotations


def _get_common_value(values: list[Any]) -> Any:
    """Return the value that all `values` equal, or None if they differ or there are none."""
    return values[0] if values and all(value == values[0] for value in values) else None


def _require_common_value(values: list[Any], description: str) -> Any:
    """Return the value that all non-empty `values` equal, or None if all are empty. Raise if they differ."""
    non_empty_values = list(filter(None, values))
    common_value = _get_common_value(non_empty_values)
    if non_empty_values and not common_value:
        raise MetadataConflictError(f"its {description} differs between the files")
    return common_value


def _get_extension_metadata(metadata: ColumnMetadata) -> dict[bytes, bytes]:
    return {key: value for key, value in metadata.arrow.items() if key.startswith(EXTENSION_KEY_PREFIX)}


def _build_nullable_integer_metadata(
    data_types: Sequence[pa.DataType], metadata_list: Sequence[ColumnMetadata]
) -> dict[str, Any]:
    """Return pandas metadata for a nullable integer if any file has one. pandas would round large ids to floats."""
    if not any("Int" in str(metadata.pandas) for metadata in metadata_list):
        return {}
    data_type = unify_types(data_types) or pa.null()
    if not pa.types.is_integer(data_type):
        return {}
    numpy_type = str(data_type).replace("u", "U").replace("int", "Int")
    return {"pandas_type": str(data_type), "numpy_type": numpy_type, "metadata": None}
