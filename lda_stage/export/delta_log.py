"""Writing a Delta commit as specified in Delta's PROTOCOL.md. deltalake reads the log and writes the checkpoints.

deltalake 1.8 has an API that commits existing files, but it assigns a new table id when the schema changes, does not
record a change of partition keys, and rejects custom table properties.
"""

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import Schema

from lda_stage.arrow import types
from lda_stage.errors import ConfigError, StageError, format_names
from lda_stage.export.change import PartitionKey
from lda_stage.filesystem import StoragePath
from lda_stage.tables.delta import get_declared_columns, open_delta_table
from lda_stage.version import VERSION

MODEL_KEY = "lda_stage.model_id"  # a table property, because OPTIMIZE discards the model id in the part names
_PROVENANCE_APP_ID = "lda-stage.provenance"  # of the `txn` action whose version is the provenance record's id

_CHECKPOINT_INTERVAL = 10  # in commits
# A writer version below 7 implies the first _LEGACY_FEATURE_COUNTS[version] of these features; 5 and 6 imply all.
_LEGACY_FEATURES = (
    "appendOnly",
    "invariants",
    "checkConstraints",
    "changeDataFeed",
    "generatedColumns",
    "columnMapping",
)
_LEGACY_FEATURE_COUNTS = {1: 0, 2: 2, 3: 3, 4: 5}
# These features do not constrain a writer that adds and removes entire files, or do so only if the table uses them,
# which `require_writable_table` checks.
_SUPPORTED_FEATURES = {
    *_LEGACY_FEATURES[:5],
    "deletionVectors",
    "domainMetadata",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}


class LiveFile(NamedTuple):
    key: PartitionKey
    remove_fields: dict[str, Any]  # the fields of its `add` action that a `remove` action must repeat

    @property
    def has_deletes(self) -> bool:
        return "deletionVector" in self.remove_fields


class AddedFile(NamedTuple):
    path: str
    key: PartitionKey
    size: int
    n_rows: int


def _create_metadata() -> dict[str, Any]:
    return {
        "id": str(uuid.uuid4()),
        "createdTime": int(time.time() * 1000),
        "configuration": {},
        "schemaString": '{"type":"struct","fields":[]}',
        "partitionColumns": [],
    }


@dataclass(frozen=True)
class Snapshot:
    """The state of a Delta table at one version. The defaults describe a table that does not exist yet."""

    version: int | None = None
    metadata: dict[str, Any] = field(default_factory=_create_metadata)  # the fields of the `metaData` action
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    reader_features: tuple[str, ...] = ()
    writer_features: tuple[str, ...] = _LEGACY_FEATURES[:2]
    files: dict[str, LiveFile] = field(default_factory=dict)
    n_commits: int = 0  # since the last checkpoint
    record_id: int | None = None  # of the last export's provenance record

    @property
    def next_version(self) -> int:
        return 0 if self.version is None else self.version + 1

    def get_next_commit_path(self, root: StoragePath) -> StoragePath:
        return root / f"_delta_log/{self.next_version:020}.json"

    def require_writable_table(self, root: StoragePath, removes_files: bool) -> None:
        """Raise ConfigError if the table at `root` has a feature or constraint that this writer does not enforce."""
        properties = self.metadata["configuration"]
        schema_json = self.metadata["schemaString"]
        unsupported_features = sorted(set(self.writer_features) - _SUPPORTED_FEATURES)
        unsupported_features += [name for name in properties if name.startswith("delta.constraints.")]
        unsupported_features += [
            name for name in ("delta.invariants", "delta.generationExpression") if name in schema_json
        ]
        if '"nullable":false' in schema_json:
            unsupported_features.append("NOT NULL")
        if removes_files and properties.get("delta.appendOnly", "").lower() == "true":
            unsupported_features.append("delta.appendOnly")
        if unsupported_features:
            raise ConfigError(
                f"The Delta table {root} has {format_names(unsupported_features)}, which lda-stage does not support "
                "for writing. Remove the feature or constraint from the table, or export to another directory."
            )


def format_partition_values(values: pa.Array) -> list[str | None]:
    """Return `values` in the string serialization of the Delta log."""
    strings = values.cast(pa.string()).to_pylist()
    if pa.types.is_decimal(values.type):  # Arrow uses scientific notation, such as 0E-18
        return [string and f"{Decimal(string):f}" for string in strings]
    if pa.types.is_floating(values.type):
        return [string and string.replace("inf", "Infinity").replace("nan", "NaN") for string in strings]
    if pa.types.is_timestamp(values.type) and values.type.tz:
        return [string and string.replace(" ", "T") for string in strings]
    return strings


def read_snapshot(root: StoragePath) -> Snapshot:
    """Return the latest snapshot of the Delta table at `root`."""
    with open_delta_table(root) as (table, log_directory):
        metadata = table.metadata()
        protocol = table.protocol()
        add_actions = pa.table(table.get_add_actions())
        schema = pa.schema([(column.name, column.type) for column in get_declared_columns(table)])
        if protocol.min_writer_version == 7:
            writer_features = tuple(protocol.writer_features or ())
        else:
            writer_features = _LEGACY_FEATURES[: _LEGACY_FEATURE_COUNTS.get(protocol.min_writer_version)]
        return Snapshot(
            version=table.version(),
            metadata={
                "id": metadata.id,
                "name": metadata.name,
                "description": metadata.description,
                "createdTime": metadata.created_time,
                "configuration": metadata.configuration,
                "schemaString": table.schema().to_json(),
                "partitionColumns": metadata.partition_columns,
            },
            schema=schema,
            reader_features=tuple(protocol.reader_features or ()),
            writer_features=writer_features,
            files=_parse_live_files(add_actions, schema, metadata.partition_columns),
            n_commits=len(list(log_directory.glob("*.json"))),
            record_id=table.transaction_version(_PROVENANCE_APP_ID),
        )


def _parse_live_files(add_actions: pa.Table, schema: pa.Schema, partition_names: list[str]) -> dict[str, LiveFile]:
    """Return the files of `add_actions` by their percent-decoded relative path."""
    if len(add_actions) == 0:
        return {}
    partition_columns = {
        name: format_partition_values(pc.struct_field(add_actions["partition"], [name]).cast(schema.field(name).type))
        for name in partition_names
    }
    column_names = [name for name in ("path", "size_bytes", "deletion_vector") if name in add_actions.column_names]
    files = {}
    for row_index, action in enumerate(add_actions.select(column_names).to_pylist()):
        partition_values = {name: column[row_index] for name, column in partition_columns.items()}
        remove_fields = {"path": action["path"], "size": action["size_bytes"], "partitionValues": partition_values}
        if deletion_vector := action.get("deletion_vector"):
            remove_fields["deletionVector"] = deletion_vector
        files[unquote(action["path"])] = LiveFile(tuple(partition_values.items()), remove_fields)
    return files


def write_commit(
    root: StoragePath,
    snapshot: Snapshot,
    added_files: list[AddedFile],
    removed_paths: list[str],
    schema: pa.Schema,
    partition_names: list[str],
    model_id: str,
    record_id: int,
) -> bool:
    """Commit the version that follows `snapshot`. Return False if another writer has already committed that version."""
    timestamp_ms = int(time.time() * 1000)
    commit_info = {
        "timestamp": timestamp_ms,
        "operation": "WRITE",
        "operationParameters": {"mode": "Overwrite"},
        "engineInfo": f"lda-stage/{VERSION}",
        "txnId": str(uuid.uuid4()),
    }
    actions: list[dict[str, Any]] = [{"commitInfo": commit_info}]
    if protocol := _build_protocol(snapshot, schema):
        actions.append({"protocol": protocol})
    if metadata := _build_metadata(snapshot, schema, partition_names, model_id):
        actions.append({"metaData": metadata})
    actions.append({"txn": {"appId": _PROVENANCE_APP_ID, "version": record_id}})
    deletion_fields = {"deletionTimestamp": timestamp_ms, "dataChange": True, "extendedFileMetadata": True}
    actions += [{"remove": snapshot.files[path].remove_fields | deletion_fields} for path in removed_paths]
    actions += [{"add": _build_add_fields(file, timestamp_ms)} for file in added_files]
    data = msgspec.json.Encoder().encode_lines(actions)

    commit_path = snapshot.get_next_commit_path(root)
    # If a response is lost, the client retries, and the store rejects the retry because the first attempt succeeded.
    if not commit_path.write_if_absent(data, root) and commit_path.read() != data:
        return False
    commit_path.parent.sync()
    root.sync()
    if snapshot.n_commits + 1 >= _CHECKPOINT_INTERVAL:
        with suppress(OSError, StageError):  # a checkpoint is only an optimization for readers
            _write_checkpoint(root, snapshot.next_version)
    return True


def _build_add_fields(file: AddedFile, timestamp_ms: int) -> dict[str, Any]:
    return {
        "path": quote(file.path, safe="/="),
        "partitionValues": dict(file.key),
        "size": file.size,
        "modificationTime": timestamp_ms,
        "dataChange": True,
        "stats": f'{{"numRecords":{file.n_rows}}}',
    }


def _build_protocol(snapshot: Snapshot, schema: pa.Schema) -> dict[str, Any] | None:
    """Return the fields of the `protocol` action, or None if the protocol of `snapshot` supports `schema`."""
    has_naive_timestamps = any(pa.timestamp("us") in types.get_leaf_types(column.type).values() for column in schema)
    if has_naive_timestamps and "timestampNtz" not in snapshot.reader_features:
        return {
            "minReaderVersion": 3,
            "readerFeatures": [*snapshot.reader_features, "timestampNtz"],
            "minWriterVersion": 7,
            "writerFeatures": [*snapshot.writer_features, "timestampNtz"],
        }
    return {"minReaderVersion": 1, "minWriterVersion": 2} if snapshot.version is None else None


def _build_metadata(
    snapshot: Snapshot, schema: pa.Schema, partition_names: list[str], model_id: str
) -> dict[str, Any] | None:
    """Return the fields of the `metaData` action, or None if the metadata of `snapshot` is unchanged."""
    configuration = snapshot.metadata["configuration"] | {MODEL_KEY: model_id}
    metadata = snapshot.metadata | {"partitionColumns": partition_names, "configuration": configuration}
    if schema == snapshot.schema and metadata == snapshot.metadata:
        return None
    return metadata | {
        "format": {"provider": "parquet", "options": {}},
        "schemaString": _encode_schema(snapshot, schema),
    }


def _encode_schema(snapshot: Snapshot, schema: pa.Schema) -> str:
    """Return `schema` as Delta's JSON. A column whose type is unchanged since `snapshot` retains its comment."""
    old_fields = msgspec.json.decode(snapshot.metadata["schemaString"])["fields"]
    old_fields_by_name = {old_field["name"]: old_field for old_field in old_fields}
    old_types = dict(zip(snapshot.schema.names, snapshot.schema.types, strict=True))
    new_fields = msgspec.json.decode(Schema.from_arrow(schema).to_json())["fields"]
    merged_fields = [
        old_fields_by_name[column.name] if old_types.get(column.name) == column.type else new_field
        for column, new_field in zip(schema, new_fields, strict=True)
    ]
    return msgspec.json.encode({"type": "struct", "fields": merged_fields}).decode()


def _write_checkpoint(root: StoragePath, version: int) -> None:
    """Create the checkpoint of `version` in a local copy of the log, and copy it to the table at `root`."""
    with open_delta_table(root, version) as (table, log_directory):
        table.create_checkpoint()
        for local_path in (*log_directory.glob(f"{version:020}.checkpoint*"), log_directory / "_last_checkpoint"):
            (root / "_delta_log" / local_path.name).write(local_path.read_bytes(), root)
