"""Parsing of the page headers of a column chunk. The footer has only totals, and only of encoded bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lda_stage.parquet.thrift import get_field, read_struct

RangeReader = Callable[[int, int], bytes]  # The arguments are the start and stop offsets.

_HEADER_READ_SIZES = (1 << 10, 1 << 16, 1 << 24)  # Some writers store untruncated min and max values in a header.
# Field ids of PageHeader in parquet.thrift.
_UNCOMPRESSED_SIZE = 2
_COMPRESSED_SIZE = 3
_DATA_HEADER = 5
_DICTIONARY_HEADER = 7
_DATA_V2_HEADER = 8
# Values of the Encoding enum.
_DICTIONARY_ENCODINGS = (2, 8)
_DELTA_BYTE_ARRAY = 7


@dataclass(frozen=True)
class Page:
    page_type: str  # "dictionary", "codes" (dictionary indices), "prefixes" (DELTA_BYTE_ARRAY) or "plain"
    n_values: int
    n_bytes: int  # The size after decompression.


def get_chunk_offset(chunk: Any) -> int:
    return min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset or 1 << 63)


def read_pages(chunk: Any, read_range: RangeReader) -> Iterator[Page]:
    offset = get_chunk_offset(chunk)
    remaining_values = chunk.num_values
    while remaining_values > 0:
        header, size = _read_page_header(read_range, offset)
        offset += size + max(get_field(header, _COMPRESSED_SIZE), 0)
        if _DICTIONARY_HEADER in header:
            yield Page("dictionary", get_field(header, _DICTIONARY_HEADER, 1), get_field(header, _UNCOMPRESSED_SIZE))
        elif data_header := get_field(header, _DATA_HEADER) or get_field(header, _DATA_V2_HEADER):
            encoding = get_field(data_header, 2 if _DATA_HEADER in header else 4)
            page_type = (
                "codes"
                if encoding in _DICTIONARY_ENCODINGS
                else "prefixes"
                if encoding == _DELTA_BYTE_ARRAY
                else "plain"
            )
            yield Page(page_type, get_field(data_header, 1), get_field(header, _UNCOMPRESSED_SIZE))
            remaining_values -= get_field(data_header, 1)


def _read_page_header(read_range: RangeReader, offset: int) -> tuple[Any, int]:
    for read_size in _HEADER_READ_SIZES:
        try:
            header, size = read_struct(read_range(offset, offset + read_size))
        except ValueError:
            continue
        counts = [
            get_field(header, field_id, 1)
            for field_id in (_DATA_HEADER, _DICTIONARY_HEADER, _DATA_V2_HEADER)
            if field_id in header
        ]
        if all(
            isinstance(value, int)
            for value in (get_field(header, _UNCOMPRESSED_SIZE), get_field(header, _COMPRESSED_SIZE), *counts)
        ):
            return header, size
    raise ValueError(f"the page header at offset {offset:,} is corrupt")
