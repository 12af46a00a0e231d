"""The live files of an Iceberg snapshot, each with its deletes.

pyiceberg's own scan plan stores every file's statistics, gigabytes for 100,000 files, so manifests are streamed here.
"""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import batched
from typing import NamedTuple

import numpy as np
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestContent, ManifestFile
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.transforms import VoidTransform

from lda_stage.dataset.fragments import DeletionVector, FileExtent, PositionDeletes
from lda_stage.errors import DataError
from lda_stage.filesystem import StoragePath
from lda_stage.tables.iceberg_io import StorageFileIO
from lda_stage.tables.pyiceberg_compat import ContentFile, parse_manifest, parse_manifest_list

Deletes = tuple[DeletionVector | PositionDeletes, ...]

_FILE_PATH_FIELD_ID = 2147483546  # of the column file_path in a position delete file
_MANIFEST_BATCH_SIZE = 16
_VECTOR_FRAME_BYTES = 8  # a length before the bitmap and a checksum after it
_ALL_PARTITIONS = None


def scan_live_files(
    metadata: TableMetadata, snapshot: Snapshot, io: StorageFileIO
) -> Iterator[tuple[ContentFile, Deletes]]:
    """Yield each data file of `snapshot` with the deletes that apply to it."""
    manifest_list_path = io.resolve_path(snapshot.manifest_list)
    with _add_path_to_errors(manifest_list_path):
        manifests = parse_manifest_list(manifest_list_path.read())
    delete_index = _DeleteIndex(metadata, io)
    for file in _read_manifests(manifests, ManifestContent.DELETES, io):
        delete_index.add_file(file)
    for file in _read_manifests(manifests, ManifestContent.DATA, io):
        _require_parquet(file.metadata.file_format, file.metadata.file_path, io)
        yield file, delete_index.find_deletes(file)


def get_extent(file: ContentFile) -> FileExtent:
    # Early writers of format version 1 recorded -1 for an imported file that they had not opened.
    row_count = file.metadata.record_count
    return FileExtent(file.metadata.file_size_in_bytes, row_count if row_count >= 0 else None)


class _DeleteFile(NamedTuple):
    location: str
    path: StoragePath
    file_format: FileFormat
    extent: FileExtent
    vector: DeletionVector | None
    is_equality_delete: bool
    max_sequence_number: int  # of the data files that it applies to
    min_data_path: bytes
    max_data_path: bytes


class _DeleteIndex:
    """Matches delete files to data files by the rules of the specification's section "Scan Planning".

    pyiceberg's index has no offsets of deletion vectors, misses a NaN partition, and is slow with many files.
    """

    def __init__(self, metadata: TableMetadata, io: StorageFileIO) -> None:
        self._io = io
        self._unpartitioned_spec_ids = {
            spec.spec_id
            for spec in metadata.partition_specs
            if all(isinstance(field.transform, VoidTransform) for field in spec.fields)
        }
        # A key is a data file's path, a partition key, or _ALL_PARTITIONS.
        self._files: dict[Hashable, list[_DeleteFile]] = defaultdict(list)

    def add_file(self, file: ContentFile) -> None:
        metadata = file.metadata
        path = self._io.resolve_path(metadata.file_path)
        is_equality_delete = metadata.content == DataFileContent.EQUALITY_DELETES
        min_data_path = (metadata.lower_bounds or {}).get(_FILE_PATH_FIELD_ID, b"")
        max_data_path = (metadata.upper_bounds or {}).get(_FILE_PATH_FIELD_ID, b"\xff")
        key: Hashable
        if is_equality_delete and file.spec_id in self._unpartitioned_spec_ids:
            key = _ALL_PARTITIONS
        elif file.referenced_data_file:
            key = file.referenced_data_file
        elif min_data_path == max_data_path:
            key = min_data_path.decode()
        else:
            key = _compute_partition_key(file)
        vector = None
        if metadata.file_format == FileFormat.PUFFIN:
            bitmap_size = file.content_size - _VECTOR_FRAME_BYTES
            vector = DeletionVector(path, file.content_offset, bitmap_size, metadata.record_count)
        # Only position deletes apply to the data files of their own commit.
        sequence_number = _require_sequence_number(file, self._io)
        delete_file = _DeleteFile(
            location=metadata.file_path,
            path=path,
            file_format=metadata.file_format,
            extent=get_extent(file),
            vector=vector,
            is_equality_delete=is_equality_delete,
            max_sequence_number=sequence_number - 1 if is_equality_delete else sequence_number,
            min_data_path=min_data_path,
            max_data_path=max_data_path,
        )
        self._files[key].append(delete_file)

    def find_deletes(self, data_file: ContentFile) -> Deletes:
        """Return the deletes that apply to `data_file`. Raise DataError if one of them is not supported."""
        if not self._files:
            return ()
        data_path = data_file.metadata.file_path
        encoded_path = data_path.encode()
        sequence_number = _require_sequence_number(data_file, self._io)
        matches = [
            file
            for key in (data_path, _compute_partition_key(data_file), _ALL_PARTITIONS)
            for file in self._files.get(key, ())
            if sequence_number <= file.max_sequence_number and file.min_data_path <= encoded_path <= file.max_data_path
        ]
        for file in matches:
            if file.is_equality_delete:
                raise DataError(
                    f"The equality deletes in {file.path} apply to {self._io.resolve_path(data_path)}, and "
                    "lda-stage does not support them. "
                    "Compact the Iceberg table first, for example with Spark's rewrite_data_files."
                )
        vectors = tuple(file.vector for file in matches if file.vector)
        if vectors or not matches:  # a deletion vector supersedes the position delete files
            return vectors
        for file in matches:
            _require_parquet(file.file_format, file.location, self._io)
        paths = tuple(file.path for file in matches)
        extents = tuple(file.extent for file in matches)
        return (PositionDeletes(paths, data_path, extents),)


def _compute_partition_key(file: ContentFile) -> Hashable:
    """Return a key that is equal for the files of one partition, including a NaN partition.

    Doubles are compared as float32, because pyiceberg rounds them when it rewrites a manifest.
    """
    with np.errstate(over="ignore"):
        values = [np.float32(value) if isinstance(value, float) else value for value in file.partition]
    return file.spec_id, repr(values)


def _require_sequence_number(file: ContentFile, io: StorageFileIO) -> int:
    if file.sequence_number is None:
        path = io.resolve_path(file.metadata.file_path)
        raise ValueError(f"the manifest entry of {path} has status EXISTING and no sequence number to order deletes by")
    return file.sequence_number


def _require_parquet(file_format: FileFormat, location: str, io: StorageFileIO) -> None:
    if file_format != FileFormat.PARQUET:
        raise DataError(
            f"The Iceberg table lists the {file_format.name} file {io.resolve_path(location)}, and lda-stage "
            "reads only Parquet. Set the table's write.format.default to parquet, and rewrite its files."
        )


def _read_manifests(
    manifests: list[ManifestFile], content: ManifestContent, io: StorageFileIO
) -> Iterator[ContentFile]:
    """Yield the live files of the manifests that have this `content` type."""
    selected_manifests = [manifest for manifest in manifests if manifest.content == content]
    for batch in batched(selected_manifests, _MANIFEST_BATCH_SIZE):
        paths = [io.resolve_path(manifest.manifest_path) for manifest in batch]
        buffers = paths[0].map_concurrently(lambda path: path.read(), paths)
        for manifest, path, data in zip(batch, paths, buffers, strict=True):
            file_count = 0
            with _add_path_to_errors(path):
                for file in parse_manifest(data, manifest):
                    file_count += 1
                    yield file
            expected_count = (manifest.added_files_count or 0) + (manifest.existing_files_count or 0)
            if file_count < expected_count:
                raise ValueError(f"{path} lists {file_count:,} files, but the manifest list records {expected_count:,}")


@contextmanager
def _add_path_to_errors(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}") from None
