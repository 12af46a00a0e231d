"""Wrappers of pyiceberg's undocumented modules. tests/tables/test_pyiceberg_compat.py fails if they change.

The public `ManifestFile.fetch_manifest_entry` omits the offsets of deletion vectors, rounds doubles to float32, accepts
a truncated file, and requires python-snappy. This module reads the Avro container itself, with pyiceberg's record
readers.
"""

import bz2
import io
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyiceberg.avro.decoder import StreamingBinaryDecoder, new_decoder
from pyiceberg.avro.file import MAGIC, META_SCHEMA, AvroFileHeader
from pyiceberg.avro.resolver import construct_reader, resolve_reader
from pyiceberg.manifest import (
    MANIFEST_ENTRY_SCHEMAS,
    MANIFEST_LIST_FILE_SCHEMAS,
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
)
from pyiceberg.schema import Schema
from pyiceberg.types import DoubleType
from pyiceberg.utils.config import Config

# The keys are field ids of the Iceberg specification; -1 is the root record.
_RECORD_TYPES: dict[int, Any] = {-1: ManifestEntry, 2: DataFile}
_ENUM_TYPES: dict[int, Any] = {0: ManifestEntryStatus, 101: FileFormat, 134: DataFileContent, 517: ManifestContent}
_ENTRY_SCHEMA = MANIFEST_ENTRY_SCHEMAS[3]
_DATA_FILE_FIELDS = [field.name for field in _ENTRY_SCHEMA.find_type("data_file").fields]  # type: ignore[attr-defined]
_REFERENCED_FILE_INDEX = _DATA_FILE_FIELDS.index("referenced_data_file")
_CONTENT_OFFSET_INDEX = _DATA_FILE_FIELDS.index("content_offset")
_CONTENT_SIZE_INDEX = _DATA_FILE_FIELDS.index("content_size_in_bytes")


@dataclass(frozen=True, slots=True)
class ContentFile:
    """A live data file or delete file, as its manifest entry describes it."""

    metadata: DataFile
    spec_id: int
    partition: tuple[Any, ...]
    sequence_number: int | None  # None if the entry has none and may not inherit one
    referenced_data_file: str | None
    content_offset: int  # this and `content_size` are set for deletion vectors only
    content_size: int


def load_pyiceberg_config() -> Mapping[str, Any]:
    """Return the settings of `.pyiceberg.yaml` and of the `PYICEBERG_*` environment variables."""
    return Config().config


def load_catalog_properties(catalog_name: str | None) -> Mapping[str, Any]:
    """Return the properties that pyiceberg's own settings define for `catalog_name`, or to the default catalog."""
    config = Config()
    return config.get_catalog_config(catalog_name or config.get_default_catalog_name()) or {}


def parse_manifest_list(data: bytes) -> list[ManifestFile]:
    return list(_parse_records(data, MANIFEST_LIST_FILE_SCHEMAS[2], {-1: ManifestFile}))


def parse_manifest(data: bytes, manifest: ManifestFile) -> Iterator[ContentFile]:
    """Yield the live entries in `data`, the contents of the file that `manifest` describes."""
    spec_id = manifest.partition_spec_id
    for entry in _parse_records(data, _ENTRY_SCHEMA, _RECORD_TYPES):
        if entry.status == ManifestEntryStatus.DELETED:
            continue
        sequence_number = entry.sequence_number
        # Specification, "Sequence Number Inheritance". A manifest of format version 1 has sequence number 0.
        if sequence_number is None and (entry.status == ManifestEntryStatus.ADDED or not manifest.sequence_number):
            sequence_number = manifest.sequence_number
        file = entry.data_file
        yield ContentFile(
            metadata=file,
            spec_id=spec_id,
            partition=tuple(file.partition[index] for index in range(len(file.partition))),
            sequence_number=sequence_number,
            referenced_data_file=file[_REFERENCED_FILE_INDEX],
            content_offset=file[_CONTENT_OFFSET_INDEX],
            content_size=file[_CONTENT_SIZE_INDEX],
        )


def _parse_records(data: bytes, read_schema: Schema, record_types: dict[int, Any]) -> Iterator[Any]:
    """Yield the records of an Avro object container file. Raise ValueError or EOFError if it is corrupt."""
    if not data.startswith(MAGIC):
        raise ValueError("it is not an Avro file")
    container = StreamingBinaryDecoder(data)
    header = construct_reader(META_SCHEMA, {-1: AvroFileHeader}).read(container)
    file_schema = header.get_schema()
    record_reader = resolve_reader(file_schema, read_schema, record_types, _ENUM_TYPES)
    codec = header.meta.get("avro.codec", "null")
    if codec not in _DECOMPRESSORS:
        raise ValueError(f"its Avro codec is {codec!r}, expected one of {', '.join(_DECOMPRESSORS)}")
    # The compiled decoder is faster, but rounds doubles to float32.
    has_doubles = any(isinstance(file_schema.find_type(field_id), DoubleType) for field_id in file_schema.field_ids)
    create_decoder = StreamingBinaryDecoder if has_doubles else new_decoder
    while container.tell() < len(data):
        record_count = container.read_int()
        block = container.read_bytes()
        if container.read(len(header.sync)) != header.sync:
            raise ValueError("an Avro block does not end with the file's sync marker")
        decoder = create_decoder(_DECOMPRESSORS[codec](block))
        for _ in range(record_count):
            yield record_reader.read(decoder)


def _decompress_snappy(block: bytes) -> bytes:
    """Decompress `block`: raw Snappy data, which starts with its decompressed size as a varint, and then a CRC-32."""
    size = 0
    for index, byte in enumerate(block[:5]):
        size |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            break
    data = pa.decompress(block[:-4], size, "snappy", asbytes=True)
    if zlib.crc32(data).to_bytes(4) != block[-4:]:
        raise ValueError("a Snappy block fails its checksum")
    return data


_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "null": bytes,
    "deflate": lambda block: zlib.decompress(block, -zlib.MAX_WBITS),
    "bzip2": bz2.decompress,
    "snappy": _decompress_snappy,
    "zstandard": lambda block: pa.CompressedInputStream(io.BytesIO(block), "zstd").read(),
}
