"""Downloading of selected columns of a remote Parquet file, in few concurrent range requests."""

import mmap
import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import pyarrow as pa

from lda_stage.dataset.fragments import FileSplit
from lda_stage.filesystem import FileInfo, StoragePath
from lda_stage.parquet.metadata import open_parquet, translate_read_errors
from lda_stage.parquet.pages import get_chunk_offset
from lda_stage.parquet.spill import SpillCache
from lda_stage.parquet.temporary_files import attribute_errors_to_tmpdir, create_temporary_file

MAX_IN_MEMORY_BYTES = 64 << 20  # The maximum that one task buffers in memory. A larger file is downloaded to TMPDIR.
_MAX_GAP_BYTES = 256 << 10  # Downloading fewer unneeded bytes than this costs less than another request.
_REQUEST_BYTES = 4 << 20
_OVERRUN_BYTES = 100  # Arrow reads this far past a column chunk, because old parquet-mr footers understate its size.

ByteRange = tuple[int, int]


def download_columns(split: FileSplit, column_names: Collection[str], spill_cache: SpillCache | None) -> pa.NativeFile:
    """Return a sparse copy of the file of `split` that contains `column_names`. A large or cached copy is in TMPDIR."""
    if spill_cache and (cached_file := spill_cache.get_file(split, column_names)):
        return cached_file
    file_info = split.file_info
    footer_range = (max(file_info.size - split.footer_bytes, 0), file_info.size)
    read_footer = cache(partial(_read_range, file_info.path, footer_range))
    with translate_read_errors(file_info), attribute_errors_to_tmpdir():
        if spill_cache and spill_cache.has_capacity(split.footer_bytes):
            cached_names = spill_cache.get_column_names(split, column_names)
            byte_ranges = _plan_byte_ranges(split, cached_names, read_footer)
            if spill_cache.reserve(sum(stop - start for start, stop in byte_ranges) + split.footer_bytes):
                try:
                    file = _download_ranges(file_info, byte_ranges, read_footer, in_memory=False)
                except OSError:  # If TMPDIR is not the cause, the download below raises the error again.
                    spill_cache.close()
                else:
                    spill_cache.put_file(split, cached_names, file)
                    return file
        byte_ranges = _plan_byte_ranges(split, column_names, read_footer)
        return _download_ranges(file_info, byte_ranges, read_footer, in_memory=file_info.size <= MAX_IN_MEMORY_BYTES)


def _plan_byte_ranges(
    split: FileSplit, column_names: Collection[str], read_footer: Callable[[], bytes]
) -> list[ByteRange]:
    """Return the byte ranges to request: the entire file, or the chunks of `column_names` without the footer."""
    size = split.file_info.size
    if size <= _MAX_GAP_BYTES or _is_almost_entire_file(split, column_names):
        return _coalesce_ranges([(0, size)])
    metadata = open_parquet(pa.BufferReader(read_footer())).metadata
    footer_offset = size - split.footer_bytes
    leaf_indices = [leaf for name in column_names for leaf in split.file_schema.leaf_indices.get(name, ())]
    byte_ranges = [
        _get_chunk_range(metadata.row_group(group).column(leaf)) for group in split.row_groups for leaf in leaf_indices
    ]
    return _coalesce_ranges([(start, min(stop, footer_offset)) for start, stop in byte_ranges if start < footer_offset])


def _get_chunk_range(chunk: Any) -> ByteRange:
    start = get_chunk_offset(chunk)
    return start, start + chunk.total_compressed_size + _OVERRUN_BYTES


def _is_almost_entire_file(split: FileSplit, column_names: Collection[str]) -> bool:
    """Return whether the skipped columns are too small to justify a separate request for the footer."""
    file_schema = split.file_schema
    skipped_types = [file_schema.schema.field(name).type for name in file_schema.leaf_indices.keys() - column_names]
    return (
        split.is_entire_file
        and 20 * len(skipped_types) <= len(column_names)
        and all(map(pa.types.is_primitive, skipped_types))
    )


def _download_ranges(
    file_info: FileInfo, byte_ranges: list[ByteRange], read_footer: Callable[[], bytes], in_memory: bool
) -> pa.NativeFile:
    with ExitStack() as exit_stack:
        if in_memory:
            sink: Any = mmap.mmap(-1, file_info.size, mmap.MAP_PRIVATE)  # Pages that are never written use no memory.
            source = pa.BufferReader(sink)
        else:
            # The built-in `open` is used because Arrow's writable files cannot seek.
            sink, source = create_temporary_file(exit_stack, open, file_info.size)
        lock = threading.Lock()

        def write_range(start: int, data: bytes) -> None:
            with lock:
                sink.seek(start)
                sink.write(data)

        def download_range(byte_range: ByteRange) -> None:
            write_range(byte_range[0], _read_range(file_info.path, byte_range))

        file_info.path.map_concurrently(download_range, byte_ranges, _get_max_concurrency(byte_ranges))
        if not byte_ranges or byte_ranges[-1][1] < file_info.size:
            write_range(file_info.size - len(read_footer()), read_footer())
        return source


def _get_max_concurrency(byte_ranges: list[ByteRange]) -> int:
    """Return the number of concurrent requests. It is bounded because each response is held in memory twice."""
    return 4 * _REQUEST_BYTES // max((stop - start for start, stop in byte_ranges), default=1)


def _read_range(path: StoragePath, byte_range: ByteRange) -> bytes:
    start, stop = byte_range
    data = path.read(start, stop)
    if len(data) != stop - start:
        raise OSError(
            f"it is shorter than listed: a read at offset {start:,} returned {len(data):,} of {stop - start:,} bytes"
        )
    return data


def _coalesce_ranges(byte_ranges: list[ByteRange]) -> list[ByteRange]:
    """Merge `byte_ranges` that are close together, and divide the result into requests of at most `_REQUEST_BYTES`."""
    from fsspec.utils import merge_offset_ranges

    starts = [start for start, _ in byte_ranges]
    stops = [stop for _, stop in byte_ranges]
    _, starts, stops = merge_offset_ranges([""] * len(byte_ranges), starts, stops, _MAX_GAP_BYTES)
    return [
        (offset, min(offset + _REQUEST_BYTES, stop))
        for start, stop in zip(starts, stops, strict=True)
        for offset in range(start, stop, _REQUEST_BYTES)
    ]
