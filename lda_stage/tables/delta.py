"""Reading a Delta table's log, with deltalake, into a TableSnapshot."""

import base64
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from uuid import UUID

import msgspec
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from lda_stage.config.schema import InputConfig
from lda_stage.dataset.fragments import DeclaredColumn, DeletionVector, FileExtent, SourceInfo
from lda_stage.errors import DataError, format_names
from lda_stage.filesystem import StoragePath
from lda_stage.filesystem.error_translation import build_read_error, is_input_error
from lda_stage.parquet.temporary_files import attribute_errors_to_tmpdir
from lda_stage.tables.delta_log import copy_log
from lda_stage.tables.snapshot import LiveFile, TableSnapshot, declare_column, parse_log_location

# The reader features that lda-stage implements. deltalake accepts others, which the Parquet reader would not apply.
_SUPPORTED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
_MAX_READER_VERSION = 3
_LOG_BYTES_PER_FILE = 4608  # deltalake stores the statistics of up to 32 columns
_ADD_ACTION_FIELDS = ("path", "size_bytes", "num_records", "modification_time", "partition", "deletion_vector")
_ENCODED_UUID_LENGTH = 20  # in Z85 characters
_ANSI_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")


def read_log(root: StoragePath, input_config: InputConfig) -> TableSnapshot:
    """Return the snapshot of the table at `root` for `input_config.version`, which defaults to the latest."""
    with open_delta_table(root, input_config.version) as (table, _):
        _require_supported_protocol(table, root)
        columns = get_declared_columns(table)
        return TableSnapshot(
            root=root,
            source_info=SourceInfo("delta", table.version()),
            columns=columns,
            partition_columns=table.metadata().partition_columns,
            files=_list_live_files(table, columns, root, input_config.storage_options),
            log_bytes_per_file=_LOG_BYTES_PER_FILE,
        )


@contextmanager
def open_delta_table(root: StoragePath, version: int | None = None) -> Iterator[tuple[DeltaTable, Path]]:
    """Yield the table, opened on a temporary local copy of its log, and the directory of that copy.

    Library and I/O errors in the `with` block are translated to a DataError about the log.
    """
    with attribute_errors_to_tmpdir(), tempfile.TemporaryDirectory(prefix="lda-stage-") as local_root:
        log_directory = Path(local_root, "_delta_log")
        try:
            version = copy_log(root, version, log_directory)
            yield DeltaTable(local_root, version), log_directory
        except (DeltaError, OSError, ValueError, pa.ArrowException, msgspec.DecodeError) as error:
            if not is_input_error(error):
                raise
            first_line = _ANSI_COLOR_CODE.sub("", str(error)).partition("\n")[0]
            cause = first_line.replace(local_root, str(root)).rstrip(". ")
            remedy = (
                "Restore the log if it is corrupt. If deltalake does not support one of the table's features, "
                "copy the rows to a table without it"
            )
            raise build_read_error(error, f"the Delta log of {root}", remedy, cause) from None


def _require_supported_protocol(table: DeltaTable, root: StoragePath) -> None:
    protocol = table.protocol()
    features = {name.removesuffix("-preview") for name in protocol.reader_features or ()}
    unsupported_features = sorted(features - _SUPPORTED_FEATURES)
    if protocol.min_reader_version > _MAX_READER_VERSION or unsupported_features:
        requirement = format_names(unsupported_features) or f"version {protocol.min_reader_version}"
        raise DataError(
            f"The Delta table {root} requires the reader feature {requirement}, which lda-stage does not support. "
            "Drop the feature from the table, or copy the rows to a table without it."
        )


def _list_live_files(
    table: DeltaTable, columns: tuple[DeclaredColumn, ...], root: StoragePath, storage_options: Mapping[str, Any]
) -> list[LiveFile]:
    actions = pa.table(table.get_add_actions())
    action_columns = [
        actions[name].to_pylist() if name in actions.column_names else [None] * len(actions)
        for name in _ADD_ACTION_FIELDS
    ]
    return [
        LiveFile(
            path=_resolve_uri(uri, root, storage_options),
            extent=FileExtent(size, row_count),
            commit_order=modification_time,
            values=partition_values or {},
            time_ranges=(),
            columns=columns,
            deletes=(_parse_deletion_vector(descriptor, root, storage_options),) if descriptor else (),
        )
        for uri, size, row_count, modification_time, partition_values, descriptor in zip(*action_columns, strict=True)
    ]


def get_declared_columns(table: DeltaTable) -> tuple[DeclaredColumn, ...]:
    """Return the columns of `table`, with the field ids and physical names of its column mapping."""
    protocol = table.protocol()
    mapping_mode = "none"
    if protocol.min_reader_version == 2 or "columnMapping" in (protocol.reader_features or ()):
        mapping_mode = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
    return tuple(_declare_field(field, mapping_mode) for field in pa.schema(table.schema().to_arrow()))


def _declare_field(field: pa.Field, mapping_mode: str) -> DeclaredColumn:
    data_type = field.type
    if pa.types.is_map(data_type):
        child_fields = [data_type.key_field, data_type.item_field]
    else:
        child_fields = [data_type.field(index) for index in range(data_type.num_fields)]
    mapping = {} if mapping_mode == "none" else field.metadata or {}
    field_id = mapping.get(b"delta.columnMapping.id") if mapping_mode == "id" else None
    physical_name = mapping.get(b"delta.columnMapping.physicalName", b"").decode()
    return declare_column(
        field.name,
        data_type,
        tuple(_declare_field(child, mapping_mode) for child in child_fields),
        field_id=int(field_id) if field_id else None,
        stored_names=(physical_name or field.name,),
        ignores_case=True,  # Spark matches column names case-insensitively
    )


def _resolve_uri(uri: str, root: StoragePath, storage_options: Mapping[str, Any]) -> StoragePath:
    """Return the path of `uri`, which is relative to `root`, or absolute as in a shallow clone."""
    is_absolute = re.match(r"[a-zA-Z][\w+.-]*:/|/", uri)
    return parse_log_location(unquote(uri), storage_options) if is_absolute else root / unquote(uri)


def _parse_deletion_vector(
    descriptor: dict[str, Any], root: StoragePath, storage_options: Mapping[str, Any]
) -> DeletionVector:
    storage_type = descriptor["storageType"]
    encoded_source = descriptor["pathOrInlineDv"]
    source: StoragePath | bytes
    if storage_type == "i":  # an inline bitmap
        source = base64.z85decode(encoded_source)
    elif storage_type == "u":  # a subdirectory, followed by the UUID in the file's name
        uuid = UUID(bytes=base64.z85decode(encoded_source[-_ENCODED_UUID_LENGTH:]))
        source = root / encoded_source[:-_ENCODED_UUID_LENGTH] / f"deletion_vector_{uuid}.bin"
    else:
        source = _resolve_uri(encoded_source, root, storage_options)
    return DeletionVector(source, descriptor["offset"] or 0, descriptor["sizeInBytes"], descriptor["cardinality"])
