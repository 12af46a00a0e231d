"""Reading an Iceberg table's metadata, with pyiceberg, into a TableSnapshot."""

import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from pyiceberg.exceptions import ResolveError, ValidationError
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.serializers import FromInputFile
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.types import ListType, MapType, NestedField, StructType

from lda_stage.config.schema import InputConfig
from lda_stage.dataset.fragments import DeclaredColumn, SourceInfo
from lda_stage.dataset.table_detection import METADATA_SUFFIXES
from lda_stage.errors import DataError, format_names
from lda_stage.filesystem import StoragePath
from lda_stage.filesystem.error_translation import build_read_error, is_input_error
from lda_stage.tables.iceberg_io import STORAGE_OPTIONS_PROPERTY, InMemoryInputFile, Relocation, StorageFileIO
from lda_stage.tables.iceberg_manifests import get_extent, scan_live_files
from lda_stage.tables.iceberg_partitions import PartitionResolver
from lda_stage.tables.snapshot import LiveFile, TableSnapshot, declare_column

_LOG_BYTES_PER_FILE = 1536


def read_log(path: StoragePath, input_config: InputConfig) -> TableSnapshot:
    """Return the snapshot `input_config.version` of the table whose root or metadata file is `path`."""
    with _translate_errors(path):
        metadata_path = path if path.name.endswith(METADATA_SUFFIXES) else _find_current_metadata(path)
        # pyiceberg recognizes only one of the two suffixes of a compressed metadata file.
        name = metadata_path.name.replace(".metadata.json.gz", ".gz.metadata.json")
        metadata = FromInputFile.table_metadata(InMemoryInputFile(name, metadata_path.read()))
    properties = {STORAGE_OPTIONS_PROPERTY: input_config.storage_options}
    relocation = _detect_relocation(metadata, metadata_path, StorageFileIO(properties))
    return read_snapshot(metadata, StorageFileIO(properties, relocation), input_config.version)


def _detect_relocation(metadata: TableMetadata, metadata_file: StoragePath, io: StorageFileIO) -> Relocation | None:
    """Return both roots if `metadata_file` is part of a copied or moved table, whose paths still name the original."""
    recorded_root = io.resolve_path(metadata.location)
    custom_directory = metadata.properties.get("write.metadata.path")
    recorded_directory = io.resolve_path(custom_directory) if custom_directory else recorded_root / "metadata"
    actual_directory = metadata_file.parent
    if not recorded_directory.location.startswith(f"{recorded_root.location}/"):
        return None
    suffix = recorded_directory.location.removeprefix(recorded_root.location)
    if not actual_directory.location.endswith(suffix):  # a metadata file that was copied alone refers to the original
        return None
    actual_root = actual_directory.with_location(actual_directory.location.removesuffix(suffix) or "/")
    return None if actual_root.resolve() == recorded_root.resolve() else Relocation(recorded_root, actual_root)


@contextmanager
def _translate_errors(table_path: StoragePath, missing_file_remedy: str = "Restore it") -> Iterator[None]:
    """Translate the I/O and parse errors of the `with` block to a DataError that names `table_path`."""
    try:
        yield
    except FileNotFoundError as error:
        raise DataError(
            f"The Iceberg table {table_path} is missing {error.filename or error}. {missing_file_remedy}."
        ) from None
    except (OSError, ValueError, LookupError, TypeError, EOFError, zlib.error, ValidationError, ResolveError) as error:
        if not is_input_error(error):
            raise
        cause = " ".join(str(error).split()[:40]).rstrip(".")
        remedy = (
            "Restore the metadata if it is corrupt. If pyiceberg does not support one of the table's features, "
            "copy the rows to a table without it"
        )
        raise build_read_error(error, f"the metadata of the Iceberg table {table_path}", remedy, cause) from None


def _find_current_metadata(root: StoragePath) -> StoragePath:
    """Return the current metadata file of the table at `root`, according to its version-hint.text.

    Without that file the highest version is not necessarily current, because a failed commit leaves its metadata file.
    """
    directory = root / "metadata"
    names = set(directory.list_names())
    if "version-hint.text" not in names:
        metadata_names = [name for name in names if name.endswith(METADATA_SUFFIXES)]
        latest_name = max(metadata_names, key=lambda name: (len(name), name))
        raise DataError(
            f"The Iceberg table {root} has no version-hint.text, so only its catalog records which metadata file is "
            f"current. Use input.table and input.catalog, or set input.path to a metadata file, such as "
            f"{directory / latest_name}"
        )
    hint = (directory / "version-hint.text").read().decode("utf-8-sig").strip()
    if re.fullmatch(r"\d+", hint):
        # In a Hadoop table, creating the metadata file is the commit. The hint is written afterwards and can be stale.
        while _find_metadata_name(f"v{int(hint) + 1}", names):
            hint = str(int(hint) + 1)
    current_name = _find_metadata_name(f"v{hint}", names) or _find_metadata_name(hint, names)
    if current_name is None:
        raise ValueError(f"version-hint.text contains {hint[:80]!r}, but there is no such metadata file")
    return directory / current_name


def _find_metadata_name(stem: str, names: Collection[str]) -> str | None:
    """Return the metadata file in `names` that is `stem` with an optional metadata suffix, or None."""
    candidates = (stem + suffix for suffix in ("", *METADATA_SUFFIXES, ".gz.metadata.json"))
    return next((name for name in candidates if name in names and name.endswith(METADATA_SUFFIXES)), None)


def read_snapshot(metadata: TableMetadata, io: StorageFileIO, version: int | None) -> TableSnapshot:
    """Return the snapshot whose id is `version`, or the current snapshot if `version` is None."""
    root = io.resolve_path(metadata.location)
    snapshot = metadata.current_snapshot() if version is None else metadata.snapshot_by_id(version)
    if snapshot is None and version is not None:
        snapshot_ids = format_names([candidate.snapshot_id for candidate in reversed(metadata.snapshots)], 4) or "none"
        raise DataError(f"input.version: the Iceberg table {root} has no snapshot {version}. It has {snapshot_ids}.")
    remedy = "Restore it"
    if io.relocation:
        remedy = (
            f"The table was copied or moved from {io.relocation.recorded_root}: complete the copy, or read the original"
        )
    with _translate_errors(root, remedy):
        if snapshot is None and metadata.current_snapshot_id is not None:
            raise ValueError(f"its current snapshot {metadata.current_snapshot_id} is not among its snapshots")
        # A snapshot that is requested by id is read with the schema that it had when it was committed.
        schema_id = snapshot.schema_id if snapshot and version is not None else None
        schemas = (schema for schema in metadata.schemas if schema.schema_id == schema_id)
        schema = next(schemas, metadata.schema())
        stored_names = dict(_flatten_name_mapping(metadata.name_mapping() or ()))
        columns = tuple(_declare_field(field, stored_names) for field in schema.fields)
        resolver = PartitionResolver(metadata, columns)
        files = []
        content_files = scan_live_files(metadata, snapshot, io) if snapshot else ()
        for file, deletes in content_files:
            partition = resolver.resolve_partition(file)
            live_file = LiveFile(
                path=io.resolve_path(file.metadata.file_path),
                extent=get_extent(file),
                commit_order=file.sequence_number or 0,
                values=partition.values,
                time_ranges=partition.time_ranges,
                columns=partition.columns,
                deletes=deletes,
            )
            files.append(live_file)
    source_info = SourceInfo("iceberg", snapshot.snapshot_id if snapshot else None)
    return TableSnapshot(root, source_info, columns, resolver.get_identity_columns(), files, _LOG_BYTES_PER_FILE)


def _flatten_name_mapping(fields: Iterable[MappedField]) -> Iterator[tuple[int | None, tuple[str, ...]]]:
    """Yield the id and the names of `fields` at any depth. The names identify columns in files without field ids."""
    for field in fields:
        yield field.field_id, tuple(field.names)
        yield from _flatten_name_mapping(field.fields)


def _declare_field(field: NestedField, stored_names: Mapping[int | None, tuple[str, ...]]) -> DeclaredColumn:
    return declare_column(
        field.name,
        schema_to_pyarrow(field.field_type, include_field_ids=False),
        tuple(_declare_field(child, stored_names) for child in _get_child_fields(field)),
        field_id=field.field_id,
        stored_names=stored_names.get(field.field_id, ()),
        default=field.initial_default,
    )


def _get_child_fields(field: NestedField) -> tuple[NestedField, ...]:
    match field.field_type:
        case StructType() as struct_type:
            return struct_type.fields
        case ListType() as list_type:
            return (list_type.element_field,)
        case MapType() as map_type:
            return (map_type.key_field, map_type.value_field)
    return ()
