"""Alignment of plain files on the letter case of column names and on Hugging Face class codes.

Each function returns a replacement for every `FileSchema` that it changes. The reader applies it to the decoded rows.
"""

import copy
import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import pyarrow as pa

from lda_stage.arrow.class_labels import (
    ClassNames,
    CodeMaps,
    build_code_map,
    find_class_labels,
    format_leaf_name,
    get_class_names,
    merge_class_names,
)
from lda_stage.dataset.fragments import FileSchema

log = logging.getLogger(__name__)


def align_column_case(
    file_schemas: Sequence[FileSchema], column_names: Collection[str], selectors: Sequence[str]
) -> dict[FileSchema, FileSchema]:
    """Choose one name for the `column_names` that differ only in case and never occur in the same file.

    `selectors` are the column names and patterns of the config and the model. The variant that they select is used,
    or else the first. Variants that are each named explicitly remain separate columns.
    """
    groups = defaultdict(list)
    for name in column_names:
        groups[name.lower()].append(name)
    new_names: dict[str, str] = {}
    for case_variants in (group for group in groups.values() if len(group) > 1):
        if any(sum(name in file_schema.leaf_indices for name in case_variants) > 1 for file_schema in file_schemas):
            continue
        configured_names = [name for name in case_variants if name in selectors]
        if len(configured_names) > 1:
            log.warning(
                "%s differ only in case. They are separate columns, because each is selected explicitly.",
                configured_names,
            )
            continue
        selected_names = [name for name in case_variants if any(_is_selected(name, selector) for selector in selectors)]
        target_name = (configured_names or selected_names or case_variants)[0]
        log.info("The columns %s differ only in case, and are read as %r.", case_variants, target_name)
        new_names |= {name: target_name for name in case_variants if name != target_name}
    return {
        file_schema: _rename_columns(file_schema, new_names)
        for file_schema in file_schemas
        if new_names.keys() & file_schema.leaf_indices.keys()
    }


def _is_selected(column_name: str, selector: str) -> bool:
    return fnmatchcase(column_name, selector) or selector.startswith(f"{column_name}.")


def _rename_columns(file_schema: FileSchema, new_names: Mapping[str, str]) -> FileSchema:
    def rename_keys[Value](values: Mapping[str, Value]) -> dict[str, Value]:
        return {new_names.get(name, name): value for name, value in values.items()}

    stored_names = {new_names[name]: name for name in file_schema.leaf_indices if name in new_names}
    return replace(
        _record_conversion(file_schema, stored_names),
        schema=pa.schema([field.with_name(new_names.get(field.name, field.name)) for field in file_schema.schema]),
        leaf_indices=rename_keys(file_schema.leaf_indices),
        index_columns=frozenset(new_names.get(name, name) for name in file_schema.index_columns),
        column_metadata=rename_keys(file_schema.column_metadata),
        column_errors=rename_keys(file_schema.column_errors),
        stored_names=stored_names,
    )


def align_class_codes(
    file_schemas: Sequence[FileSchema], model_class_names: ClassNames
) -> dict[FileSchema, FileSchema]:
    """Assign each class of a `ClassLabel` one code: from the model, or else from the first file that lists it."""
    name_lists = defaultdict(list, {leaf_name: [names] for leaf_name, names in model_class_names.items()})
    for file_schema in file_schemas:
        for leaf_name, stored_names in file_schema.class_names.items():
            name_lists[leaf_name].append(stored_names)
    if not name_lists:
        return {}
    class_names = {leaf_name: merge_class_names(leaf_name_lists) for leaf_name, leaf_name_lists in name_lists.items()}
    aligned_schemas = {file_schema: _recode_columns(file_schema, class_names) for file_schema in file_schemas}
    return {
        file_schema: new_schema for file_schema, new_schema in aligned_schemas.items() if new_schema is not file_schema
    }


def _recode_columns(file_schema: FileSchema, class_names: ClassNames) -> FileSchema:
    code_maps: dict[str, CodeMaps] = {}
    new_metadata = {}
    for name, metadata in file_schema.column_metadata.items():
        for path, stored_names in get_class_names(metadata.huggingface).items():
            target_names = class_names[format_leaf_name(name, path)]
            if stored_names == target_names:
                continue
            if name not in new_metadata:
                new_metadata[name] = replace(metadata, huggingface=copy.deepcopy(metadata.huggingface))
            find_class_labels(new_metadata[name].huggingface)[path]["names"] = list(target_names)
            if code_map := build_code_map(stored_names, target_names):
                code_maps.setdefault(name, {})[path] = code_map
    if not new_metadata:
        return file_schema
    converted_schema = _record_conversion(file_schema, code_maps) if code_maps else file_schema
    return replace(converted_schema, column_metadata=file_schema.column_metadata | new_metadata, code_maps=code_maps)


def _record_conversion(file_schema: FileSchema, conversion: object) -> FileSchema:
    digest = hashlib.sha256(file_schema.conversion_digest + ascii(conversion).encode()).digest()
    return replace(file_schema, conversion_digest=digest)
