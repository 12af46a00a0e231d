"""Construction of the `FileSchema` of a plain Parquet file from its footer."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa

from lda_stage.dataset.fragments import UNNAMED_INDEX, FileSchema
from lda_stage.parquet.annotations import read_annotations
from lda_stage.parquet.column_metadata import (
    MALFORMED_JSON_ERRORS,
    SPARK_SCHEMA_KEY,
    read_calendar,
    read_column_metadata,
)
from lda_stage.parquet.int128 import mask_int128
from lda_stage.parquet.pyarrow_compat import FileReader


def read_file_schema(reader: FileReader, footer: bytes, schema_string: str) -> tuple[FileSchema, range | None]:
    """Return the file schema and the pandas RangeIndex, if any. `schema_string` is from `format_parquet_schema`."""
    schema = reader.schema_arrow.remove_metadata()
    key_values = reader.metadata.metadata or {}
    leaf_indices: dict[str, list[int]] = {}
    for leaf, path in enumerate(reader.column_paths):
        leaf_indices.setdefault(path[0], []).append(leaf)
    column_metadata = read_column_metadata(
        key_values, schema, read_annotations(footer, schema_string, schema, b"ARROW:schema" in key_values)
    )
    if column_errors := _find_unreadable_columns(schema, footer, schema_string):
        fields = {field.name: field.with_type(pa.null()) if field.name in column_errors else field for field in schema}
        schema = pa.schema(fields.values())
    index_names, range_index_name, range_index = _read_pandas_index(key_values, reader.metadata.num_rows)
    if range_index_name is None or range_index_name in leaf_indices:
        range_index_name = range_index = None
    else:
        schema = schema.append(pa.field(range_index_name, pa.int64()))
        index_names = [*index_names, range_index_name]
    schema_attributes = (
        frozenset(index_names),
        column_metadata,
        range_index_name,
        SPARK_SCHEMA_KEY in key_values,
        read_calendar(key_values),
    )
    encoded_attributes = ascii((index_names, schema_attributes[1:], column_errors)).encode()
    digest = hashlib.sha256(schema.serialize().to_pybytes() + encoded_attributes).digest()[:16]
    return FileSchema(digest, schema, leaf_indices, *schema_attributes, column_errors=column_errors), range_index


def _find_unreadable_columns(schema: pa.Schema, footer: bytes, schema_string: str) -> dict[str, str]:
    """Return, by column name, the error message for a run that uses the column. It follows the file's path."""
    int128_names = mask_int128(footer)[1] if " fixed_len_byte_array(16) " in schema_string else set()
    messages = {
        name: f"stores {name!r} as a 128-bit integer, which pyarrow cannot read. Store it as a decimal or a string"
        for name in sorted(int128_names)
    }
    for name, count in Counter(schema.names).items():
        if count > 1:
            messages[name] = f"has two columns named {name!r}. Rewrite it with distinct names"
    return messages


def _read_pandas_index(key_values: Mapping[bytes, bytes], n_rows: int) -> tuple[list[str], str | None, range | None]:
    """Return the stored index columns, or the name and values of a RangeIndex, which exists only in the footer."""
    with suppress(*MALFORMED_JSON_ERRORS):
        levels = json.loads(key_values[b"pandas"])["index_columns"]
        if len(levels) == 1 and not isinstance(level := levels[0], str):
            range_index = range(level["start"], level["stop"], level["step"])
            if len(range_index) == n_rows:  # pandas also ignores a RangeIndex of another length.
                return [], UNNAMED_INDEX if level["name"] is None else str(level["name"]), range_index
        return sorted(name for name in levels if isinstance(name, str)), None, None
    return [], None, None
