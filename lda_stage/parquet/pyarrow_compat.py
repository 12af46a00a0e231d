"""The undocumented parts of pyarrow that this package depends on. test_pyarrow_compat.py fails if they change."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq


class FileReader(Protocol):
    """The members of pyarrow's low-level `ParquetReader` that are used.

    The public `ParquetFile` cannot select leaf columns by index, or change the batch size while it streams.
    """

    metadata: pq.FileMetaData
    schema_arrow: pa.Schema
    column_paths: list[list[str]]
    num_row_groups: int

    def iter_batches(
        self,
        batch_size: int,
        row_groups: Iterable[int],
        column_indices: Sequence[int] | None = None,
        use_threads: bool = True,
    ) -> Iterator[pa.RecordBatch]: ...

    def read_all(self, column_indices: Sequence[int] | None = None, use_threads: bool = True) -> pa.Table: ...

    def read_row_group(
        self, index: int, column_indices: Sequence[int] | None = None, use_threads: bool = True
    ) -> pa.Table: ...

    def set_batch_size(self, batch_size: int) -> None: ...


def open_file_reader(source: pa.NativeFile, **options: Any) -> FileReader:
    """Open `source` with the keyword `options` of `pq.ParquetFile`. `read_dictionary` takes leaf indices."""
    reader = pq.ParquetReader()
    reader.open(source, **options)
    return reader


def format_parquet_schema(schema: pq.ParquetSchema) -> str:
    """Return `schema` as a string, with its group nodes and their annotations, which no attribute exposes."""
    return repr(schema).partition("\n")[2]  # The first line contains the address of the object.


def abort_writer(writer: pq.ParquetWriter) -> None:
    """Close `writer` and ignore errors. Otherwise its finalizer would close it again and print the exception."""
    with suppress(Exception):
        writer.close()
    writer.is_open = False
