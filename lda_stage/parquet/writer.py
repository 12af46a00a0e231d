"""Writing of one output part file, whose columns read back with the types and metadata of the input."""

import base64
from collections.abc import Collection, Mapping
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from lda_stage.arrow import types
from lda_stage.arrow.column_metadata import INT96, Annotation, ColumnMetadata
from lda_stage.arrow.dictionaries import (
    add_dictionary_types,
    count_decoded_bytes,
    find_repetitive_leaves,
    get_dictionary_paths,
)
from lda_stage.parquet.annotations import JSON, annotate_footer, build_timestamp_annotation
from lda_stage.parquet.codecs import select_codec
from lda_stage.parquet.column_metadata import encode_column_metadata
from lda_stage.parquet.pyarrow_compat import abort_writer
from lda_stage.parquet.row_group_buffer import RowGroupBuffer

_PAGE_BYTES = 1 << 20


class DictionaryRequiredError(Exception):
    """A plain string leaf repeats long values. Write the part again with `leaf` in `repetitive_columns`."""

    def __init__(self, name: str, path: types.FieldPath) -> None:
        self.leaf = name, path


class PartWriter:
    """Write batches to `file`. Dictionary-encoded strings are not decoded, and an omitted column is written as null.

    `repetitive_columns` lists the values to dictionary-encode: column names, and the `leaf` of each
    `DictionaryRequiredError`.
    """

    def __init__(
        self,
        file: IO[bytes],
        schema: pa.Schema,
        column_metadata: Mapping[str, ColumnMetadata],
        compression: str,
        footer_metadata: Mapping[bytes, bytes],
        repetitive_columns: Collection[Any] = (),
        drops_rows: bool = False,
    ) -> None:
        self._sink = _FooterSink(file)
        self._schema = schema
        self._column_metadata = column_metadata
        self._compression = compression
        self._footer_metadata = footer_metadata
        self._repetitive_columns = repetitive_columns
        self._drops_rows = drops_rows
        self._declared_types = dict(zip(schema.names, schema.types, strict=True))
        self._annotations = {
            name: dict(metadata.parquet) for name, metadata in column_metadata.items() if metadata.parquet
        }
        self._writer: Any = None
        self._written_metadata: list[pq.FileMetaData] = []  # pyarrow appends to it when the writer is closed.
        self._is_first_row_group = True

    def write(self, batch: Mapping[str, pa.Array | pa.ChunkedArray]) -> None:
        columns = {
            name: column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
            for name, column in batch.items()
        }
        if self._writer is None:
            self._open_writer(columns)
        self._buffer.add_columns({name: self._cast_for_writing(name, column) for name, column in columns.items()})
        if self._buffer.is_full():
            self._flush_row_group()

    def _open_writer(self, first_batch: Mapping[str, pa.ChunkedArray]) -> None:
        has_int96 = any(INT96 in annotations.values() for annotations in self._annotations.values())
        self._dictionary_paths: dict[str, set[types.FieldPath]] = {}
        self._encoded_types: dict[str, pa.DataType] = {}
        self._written_types: dict[str, pa.DataType] = {}
        dictionary_columns = []
        statistics_columns = []
        codecs = {}
        for name, declared_type in self._declared_types.items():
            paths = self._select_dictionary_paths(name, first_batch.get(name))
            self._encoded_types[name] = data_type = add_dictionary_types(declared_type, paths)
            self._written_types[name] = self._replace_timestamps(name, data_type) if has_int96 else data_type
            codec = select_codec(first_batch.get(name), self._compression)
            for path, leaf in types.get_leaf_types(data_type).items():
                leaf_name = ".".join([name, *path])
                codecs[leaf_name] = codec
                if pa.types.is_dictionary(leaf):
                    self._dictionary_paths[name] = paths
                # For ids, free text or scores, the writer would build a dictionary and then fall back to plain.
                if name in self._repetitive_columns or pa.types.is_dictionary(leaf):
                    dictionary_columns.append(leaf_name)
                if self._annotations.get(name, {}).get(path, INT96).name not in Annotation.UNORDERED:
                    statistics_columns.append(leaf_name)
        row_bytes = max(
            column.nbytes // len(column) for name, column in first_batch.items() if name not in self._dictionary_paths
        )
        self._writer = pq.ParquetWriter(
            self._sink,
            pa.schema(self._written_types),
            compression=codecs,
            use_dictionary=dictionary_columns,
            write_statistics=statistics_columns if self._annotations else True,
            use_deprecated_int96_timestamps=has_int96,
            write_page_checksum=True,
            # A page can end only between write batches.
            write_batch_size=max(min(8192, _PAGE_BYTES // max(row_bytes, 1)), 64),
            store_schema=False,
            metadata_collector=self._written_metadata,
        )
        self._buffer = RowGroupBuffer(self._writer.schema, self._dictionary_paths)
        self._write_key_value_metadata()

    def _write_key_value_metadata(self) -> None:
        """Store the declared schema, so that readers return strings whether or not they were dictionary-encoded."""
        # pyarrow reports the metadata of the stored schema as that of the file, so both get the same keys.
        key_values = {**self._schema.metadata, **encode_column_metadata(self._schema, self._column_metadata)}
        fields = [
            field.with_metadata(self._column_metadata[field.name].arrow)
            if field.name in self._column_metadata
            else field
            for field in self._schema
        ]
        arrow_schema = base64.b64encode(pa.schema(fields, key_values).serialize().to_pybytes())
        self._writer.add_key_value_metadata({**key_values, b"ARROW:schema": arrow_schema, **self._footer_metadata})

    def _select_dictionary_paths(self, name: str, first_column: pa.ChunkedArray | None) -> set[types.FieldPath]:
        """Return the leaves of the column `name` to write as dictionaries, given its values in the first batch."""
        declared_type = self._declared_types[name]
        paths = {path for path in types.get_leaf_types(declared_type) if (name, path) in self._repetitive_columns}
        if paths and declared_type == pa.json_():  # A dictionary cannot hold an extension type.
            self._annotations[name] = {(): JSON}
        return (
            paths
            if first_column is None or first_column.null_count == len(first_column)
            else paths | get_dictionary_paths(first_column.type, declared_type)
        )

    def _replace_timestamps(self, name: str, data_type: pa.DataType) -> pa.DataType:
        """Return `data_type` with int64 for each timestamp that is not INT96, and record its annotation.

        pyarrow writes either all timestamps as INT96 or none.
        """

        def replace_leaf(path: types.FieldPath, leaf: pa.DataType) -> pa.DataType:
            if not pa.types.is_timestamp(leaf) or self._annotations.get(name, {}).get(path) == INT96:
                return leaf
            self._annotations.setdefault(name, {})[path] = build_timestamp_annotation(leaf)
            return pa.int64()

        return types.map_leaves(data_type, replace_leaf)

    def _cast_for_writing(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if column.type != self._encoded_types[name]:
            for path in get_dictionary_paths(column.type, self._encoded_types[name]):
                leaves = [types.get_leaf_arrays(chunk)[path] for chunk in column.chunks]
                if sum(count_decoded_bytes(leaf) - 8 * leaf.nbytes for leaf in leaves) > _PAGE_BYTES:
                    raise DictionaryRequiredError(name, path)
            column = column.cast(self._encoded_types[name])
        return column if column.type == self._written_types[name] else column.cast(self._written_types[name])

    def _flush_row_group(self) -> None:
        if not self._buffer.n_rows:
            return
        table = self._buffer.to_table(self._drops_rows)
        self._buffer = RowGroupBuffer(table.schema, self._dictionary_paths)
        if self._is_first_row_group:
            _reject_repetitive_leaves(table)
        self._is_first_row_group = False
        self._writer.write_table(table, row_group_size=len(table))

    def close(self) -> int:
        """Finish the file, and return the row count in its footer."""
        self._flush_row_group()
        self._sink.footer_buffer = bytearray() if self._annotations else None
        self._writer.close()
        if self._sink.footer_buffer is not None:
            self._sink.file.write(
                annotate_footer(bytes(self._sink.footer_buffer), self._writer.schema, self._annotations)
            )
        return self._written_metadata[0].num_rows

    def abort(self) -> None:
        """Close the writer after a failure, ignoring further errors."""
        if self._writer is not None:
            abort_writer(self._writer)


def _reject_repetitive_leaves(table: pa.Table) -> None:
    """Raise `DictionaryRequiredError` for the first plain leaf of `table` that repeats long values."""
    for field, column in zip(table.schema, table.columns, strict=True):
        if field.type == pa.json_() or types.supports_dictionaries(field.type):
            for path in find_repetitive_leaves(column):
                raise DictionaryRequiredError(field.name, path)


class _FooterSink:
    """A file wrapper that diverts writes to `footer_buffer` once it is set, so that the footer can be edited."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.footer_buffer: bytearray | None = None

    def write(self, data: bytes) -> None:
        if self.footer_buffer is None:
            self.file.write(data)
        else:
            self.footer_buffer += data

    def flush(self) -> None:
        """No-op, because the owner of the file flushes it."""
