"""Reading of Parquet footers, translation of read errors, and detection of files that change during a run."""

import hashlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lda_stage.dataset.file_formats import ENCRYPTED_MAGIC, MAGIC
from lda_stage.dataset.fragments import FileSchema, FileSplit, Fragment, LargeChunk
from lda_stage.errors import DataError, RetryError
from lda_stage.filesystem import FileInfo, StoragePath
from lda_stage.filesystem.error_translation import build_read_error, is_input_error
from lda_stage.parquet.column_metadata import METADATA_KEYS
from lda_stage.parquet.file_schema import read_file_schema
from lda_stage.parquet.int128 import mask_int128
from lda_stage.parquet.pyarrow_compat import FileReader, format_parquet_schema, open_file_reader

_HEAD_BYTES = 32
_TAIL_BYTES = 1 << 14  # Most footers fit, so one read is usually sufficient.
LARGE_CHUNK_BYTES = 4 << 20  # A column chunk above this size may have unusually large pages.
# Above this size of a remote file, a request for its first page header is negligible.
_MIN_HEAD_REQUEST_FILE_BYTES = 64 << 20
_SIGNATURE_BYTES = 28  # The signature follows the plaintext footer of a file with encrypted columns.
_RECENT_SECONDS = 60
_DEFAULT_REMEDY = "Restore or rewrite it, or remove it from the input"
_ENCRYPTED_MESSAGE = "it is encrypted, which lda-stage cannot read"

# This matches a first page header, in Thrift's compact protocol, whose three int32 fields are not followed by the
# checksum field. A writer adds checksums to all pages of a file or to none, and the footer does not record which.
_NO_CHECKSUM = re.compile(rb"PAR1(?:\x15[\x80-\xff]*[\x00-\x7f]){3}[^\x15]")


def open_parquet(source: Any, int96_unit: str = "us", **options: Any) -> FileReader:
    """Open `source`, overriding pyarrow's defaults, which buffer the file, skip checksums and overflow INT96 dates."""
    options |= {
        "pre_buffer": False,
        "page_checksum_verification": True,
        "coerce_int96_timestamp_unit": int96_unit,
        "arrow_extensions_enabled": True,
    }
    try:
        return open_file_reader(source, **options)
    except pa.ArrowNotImplementedError:
        source.seek(-8, os.SEEK_END)
        source.seek(-8 - int.from_bytes(source.read(4), "little"), os.SEEK_END)
        footer, int128_names = mask_int128(source.read())
        if not int128_names:
            raise
        return open_file_reader(source, **options | {"metadata": pq.read_metadata(pa.BufferReader(footer))})


def read_footers(fragments: Sequence[Fragment]) -> list[FileSplit]:
    """Return one split for each of `fragments`, covering all its row groups."""
    splits = []
    previous_schema = previous_key = file_schema = None
    for fragment, head, footer in _prefetch_footers(fragments):
        file_info = fragment.file_info
        with translate_read_errors(file_info):
            reader = open_parquet(pa.BufferReader(footer))
            metadata = reader.metadata
            if len(footer) - 8 - metadata.serialized_size == _SIGNATURE_BYTES:
                raise ValueError(_ENCRYPTED_MESSAGE)  # Accessing an encrypted column would abort the process.
            schema = pq.ParquetSchema(metadata)  # `metadata.schema` creates a reference cycle, which is freed late.
            row_group_sizes = _get_row_group_sizes(metadata)
            schema_string = format_parquet_schema(schema)
            schema_key = _build_schema_key(metadata, schema_string)
            # Converting a schema costs more than parsing the footer, and consecutive files usually share one.
            if file_schema is None or schema_key != previous_key or not schema.equals(previous_schema):
                previous_schema = schema
                previous_key = schema_key
                file_schema, range_index = read_file_schema(reader, footer, schema_string)
                if fragment.columns and file_schema.column_errors:  # The table schema cannot be mapped onto the file.
                    raise DataError(f"{file_info.path} {next(iter(file_schema.column_errors.values()))}.")
        salt = os.urandom(16) if file_info.has_unreliable_version else b""
        split = FileSplit(
            fragment=fragment,
            file_schema=file_schema,
            row_group_sizes=row_group_sizes,
            row_groups=range(len(row_group_sizes)),
            footer_hash=_hash_bytes(footer + salt),
            footer_bytes=len(footer),
            is_recent=time.time() - file_info.modified < _RECENT_SECONDS,
            may_have_checksums=not _NO_CHECKSUM.match(head),
            range_index=range_index,
            large_chunks=_find_large_chunks(metadata, file_schema),
            has_slow_codec=_has_slow_codec(metadata),
        )
        splits.append(split)
    return splits


def _prefetch_footers(fragments: Sequence[Fragment]) -> Iterator[tuple[Fragment, bytes, bytes]]:
    """Yield each of `fragments` with its first bytes and its footer."""
    for batch in batched(fragments, 32):  # Each footer of a wide table has megabytes.
        file_infos = [fragment.file_info for fragment in batch]
        for fragment, (head, footer) in zip(
            batch, file_infos[0].path.map_concurrently(_read_head_and_footer, file_infos), strict=True
        ):
            yield fragment, head, footer


def _build_schema_key(metadata: Any, schema_string: str) -> tuple[Any, ...]:
    """Return the inputs of `read_file_schema` that `ParquetSchema.equals`, which compares only leaves, ignores."""
    key_values = metadata.metadata or {}
    row_count = metadata.num_rows if b"pandas" in key_values else None  # A RangeIndex is valid only at this length.
    return schema_string, [key_values.get(key) for key in (b"ARROW:schema", *METADATA_KEYS)], row_count


def _get_row_group_sizes(metadata: Any) -> tuple[int, ...]:
    return tuple(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))


def _has_slow_codec(metadata: Any) -> bool:
    has_chunks = metadata.num_row_groups and metadata.num_columns
    return bool(has_chunks) and metadata.row_group(0).column(0).compression in ("GZIP", "BROTLI")


def _find_large_chunks(metadata: Any, file_schema: FileSchema) -> tuple[LargeChunk, ...]:
    """Return, for each non-primitive leaf, the large chunks with the most bytes and with the most bytes per row."""
    row_groups = enumerate(map(metadata.row_group, range(metadata.num_row_groups)))
    large_groups = {index: group for index, group in row_groups if group.total_byte_size > LARGE_CHUNK_BYTES}
    if not large_groups:
        return ()
    names = [field.name for field in file_schema.schema if not pa.types.is_primitive(field.type)]
    selected_chunks = set()
    for leaf in (leaf for name in names for leaf in file_schema.leaf_indices[name]):
        chunks = {index: group.column(leaf) for index, group in large_groups.items()}
        large_chunks = [
            LargeChunk(leaf, index, chunk.total_uncompressed_size, chunk.physical_type == "BYTE_ARRAY")
            for index, chunk in chunks.items()
            if chunk.total_uncompressed_size > LARGE_CHUNK_BYTES
        ]
        if large_chunks:
            selected_chunks.add(max(large_chunks, key=lambda chunk: chunk.size))
            selected_chunks.add(
                max(large_chunks, key=lambda chunk: chunk.size / max(large_groups[chunk.row_group_index].num_rows, 1))
            )
    return tuple(sorted(selected_chunks))


def read_metadata(split: FileSplit) -> Any:
    """Read and parse the footer of `split` again. It is too large to retain for every file."""
    file_info = split.file_info
    with translate_read_errors(file_info):
        return open_parquet(
            pa.BufferReader(file_info.path.read(file_info.size - split.footer_bytes, file_info.size))
        ).metadata


def open_footer(path: StoragePath, remedy: str) -> Any:
    """Return a reader with only the schema and metadata of `path`. `remedy` ends the message of a read error."""
    if (file_info := path.stat()) is None:
        raise DataError(f"{path} is missing. {remedy}.")
    with translate_read_errors(file_info, remedy):
        return open_parquet(pa.BufferReader(_read_head_and_footer(file_info, remedy)[1]))


def _hash_bytes(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _read_head_and_footer(file_info: FileInfo, remedy: str = _DEFAULT_REMEDY) -> tuple[bytes, bytes]:
    """Return the first bytes and the footer of a file. The first bytes are omitted if they require a costly request."""
    with translate_read_errors(file_info, remedy):
        byte_ranges = [(max(file_info.size - _TAIL_BYTES, 0), file_info.size)]
        if file_info.size > (_MIN_HEAD_REQUEST_FILE_BYTES if file_info.path.is_remote else _TAIL_BYTES):
            byte_ranges.append((0, _HEAD_BYTES))
        tail, *head = file_info.path.read_ranges(byte_ranges)
        footer_bytes = int.from_bytes(tail[-8:-4], "little") + 8
        if tail[-4:] == ENCRYPTED_MAGIC:
            raise ValueError(_ENCRYPTED_MESSAGE)
        if tail[-4:] != MAGIC or footer_bytes + 4 > file_info.size:
            raise ValueError("it has no footer, so it is truncated or not Parquet" if tail else "it is empty (0 bytes)")
        footer = (
            tail[-footer_bytes:]
            if footer_bytes <= len(tail)
            else file_info.path.read(file_info.size - footer_bytes, file_info.size)
        )
        if file_info.size <= _TAIL_BYTES and not head:
            return tail[:_HEAD_BYTES], footer
        return head[0] if head else b"", footer


@contextmanager
def translate_read_errors(file_info: FileInfo, remedy: str = _DEFAULT_REMEDY) -> Iterator[None]:
    """Convert a read error to `RetryError` if the file has changed, and otherwise to `DataError` with `remedy`."""
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        if not is_input_error(error):
            raise
        with suppress(OSError):
            if not _matches_listing(file_info):
                raise _build_changed_error(file_info) from None
        if isinstance(error, pa.ArrowNotImplementedError):
            remedy = (
                "pyarrow cannot read the type or encoding of a column. Rewrite the file with a supported type and "
                "encoding"
            )
        raise build_read_error(error, file_info.path, remedy) from None


def stat_logged_file(path: StoragePath, is_table_file: bool = True) -> FileInfo:
    """Return the `FileInfo` of `path`, which a log lists. Raise `RetryError` if the file is missing."""
    try:
        file_info = path.stat()
    except OSError as error:
        raise build_read_error(error, path, "Check its permissions") from None
    if file_info is None:
        remedy = (
            "After a vacuum, try again on a newer version. Otherwise"
            if is_table_file
            else "Read the other files with a glob"
        )
        raise RetryError(
            f"{path} is in the input's log, but is missing. {remedy}, restore it, "
            "or exclude its partition with input.where."
        )
    return file_info


def require_unchanged_files(splits: Sequence[FileSplit]) -> None:
    """Raise `RetryError` if a file of `splits` has changed.

    Call this after reading, so that a result is never attributed to another version of its files.
    """

    def check_split(split: FileSplit) -> None:
        file_info = split.file_info
        with translate_read_errors(file_info):
            if not _matches_listing(file_info):
                raise _build_changed_error(file_info)
            if (
                split.is_recent
                and not file_info.path.is_remote
                and _hash_bytes(_read_head_and_footer(file_info)[1]) != split.footer_hash
            ):
                raise _build_changed_error(file_info)

    splits[0].file_info.path.map_concurrently(check_split, splits)


def _matches_listing(file_info: FileInfo) -> bool:
    current_info = file_info.path.stat()
    return current_info is not None and (current_info.size, current_info.version) == (file_info.size, file_info.version)


def _build_changed_error(file_info: FileInfo) -> RetryError:
    return RetryError(
        f"{file_info.path} changed or was removed during the run. Try again when its writer has finished."
    )
