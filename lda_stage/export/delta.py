"""Exporting to a Delta table. The new parts are copied first, and one commit adds them to the table."""

import os
from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from lda_stage.errors import ConfigError, RetryError, StageError
from lda_stage.export.change import (
    ExportSource,
    PartitionKey,
    Provenance,
    TableChange,
    TableFile,
    read_provenance,
    require_same_columns,
)
from lda_stage.export.delta_log import (
    MODEL_KEY,
    AddedFile,
    Snapshot,
    format_partition_values,
    read_snapshot,
    write_commit,
)
from lda_stage.export.delta_partitions import build_partition_columns
from lda_stage.export.delta_parts import convert_part_schema, require_distinct_names, rewrite_part
from lda_stage.export.delta_provenance import (
    TableProvenance,
    delete_earlier_records,
    delete_record,
    generate_record_id,
    read_table_provenance,
    write_record,
)
from lda_stage.export.journal import Journal, delete_journal, read_journal
from lda_stage.export.part_files import copy_file, delete_orphan_files, modify_files, select_exported_parts
from lda_stage.filesystem.lease import Lease
from lda_stage.output.runs import PART_NAME, RunDirectory


class DeltaTable:
    """The ExportTable for Delta. Opening it recovers from an interrupted export."""

    def __init__(self, lease: Lease, source: ExportSource, exists: bool) -> None:
        self.path = lease.directory
        self._lease = lease
        self._source = source
        snapshot = read_snapshot(self.path) if exists else Snapshot()
        self._snapshot = snapshot
        table_model_id = snapshot.metadata["configuration"].get(MODEL_KEY)
        if snapshot.files and not table_model_id:
            raise ConfigError(
                f"{self.path} is a Delta table that lda-stage did not write. Export to another directory."
            )
        if journal := read_journal(self.path):
            # After a later commit, older versions may reference the other parts, so only VACUUM may delete them.
            delete_orphan_files(lease, journal.parts if journal.version == snapshot.version else None)
            delete_journal(lease)
        self._sizes = delete_orphan_files(lease)
        self._provenance = read_table_provenance(
            self.path, snapshot.record_id, snapshot.version or 0, list(snapshot.files)
        )
        self.files = {path: self._describe_file(path, table_model_id) for path in snapshot.files}
        self._partition_columns = build_partition_columns(source, snapshot.schema)
        formatted_columns = {name: format_partition_values(column) for name, column in self._partition_columns.items()}
        self.keys: dict[str, PartitionKey] = {
            directory: tuple((name, values[index]) for name, values in formatted_columns.items())
            for index, directory in enumerate(source.directories)
        }

    def _describe_file(self, path: str, table_model_id: str) -> TableFile:
        live_file = self._snapshot.files[path]
        is_intact = not live_file.has_deletes and self._sizes.get(path) == live_file.remove_fields["size"]
        is_unmanaged = path not in self._provenance.files
        match = PART_NAME.fullmatch(path.rpartition("/")[2])
        if match is None:
            return TableFile(live_file.key, table_model_id, path, is_intact, is_unmanaged)
        part_name = path.removesuffix(f"{match[2] or ''}.parquet") + ".parquet"
        model_prefix = RunDirectory(self.path, match[1]).model_prefix
        return TableFile(live_file.key, model_prefix, part_name, is_intact, is_unmanaged)

    def get_provenance(self, path: str) -> Provenance:
        return self._provenance.files[path] or read_provenance(self.path / path)

    def apply_change(self, change: TableChange, before_commit: Callable[[], None]) -> None:
        part_schema, must_rewrite = convert_part_schema(self._source.footer)
        partition_fields = [(name, column.type) for name, column in self._partition_columns.items()]
        run_schema = pa.schema([*part_schema, *partition_fields])
        schema = self._merge_schema(run_schema, change)
        require_distinct_names(schema.names)
        if not (change.added_parts or change.removed_paths):
            return
        self._snapshot.require_writable_table(self.path, removes_files=bool(change.removed_paths))
        self._require_conditional_writes()

        # A VACUUM in progress may delete any path that was ever removed from the table, so every path is new.
        suffix = f"-{os.urandom(8).hex()}.parquet"
        part_names = {name.removesuffix(".parquet") + suffix: name for name in change.added_parts}  # by new path
        new_paths = list(part_names)
        record_id = generate_record_id(self._snapshot.record_id)
        provenance = self._build_provenance(change, part_names, run_schema, schema)
        journal = Journal(select_exported_parts(self._sizes), version=self._snapshot.version)
        is_commit_sent = False

        def copy_part(path: str) -> None:
            self._copy_part(part_names[path], path, part_schema, must_rewrite)

        try:
            journal.write(self._lease)
            modify_files(self._lease, copy_part, new_paths)
            write_record(self.path, record_id, self._snapshot.next_version, provenance)
            added_files = self.path.map_concurrently(
                lambda path: self._describe_added_file(part_names[path], path), new_paths
            )
            self._lease.require_valid_lease()
            before_commit()
            is_commit_sent = True
            is_committed = write_commit(
                self.path,
                self._snapshot,
                added_files,
                change.removed_paths,
                schema,
                list(self._partition_columns),
                self._source.manifest.model_id,
                record_id,
            )
        except BaseException:
            # A failed request to a remote store may still arrive, and its commit would then require the new parts.
            may_commit = is_commit_sent and (
                self.path.is_remote or self._snapshot.get_next_commit_path(self.path).stat()
            )
            if not may_commit:
                self._delete_uncommitted_files(journal, record_id)
            raise
        if not is_committed:
            self._delete_uncommitted_files(journal, record_id)
            raise RetryError(f"Another writer committed to {self.path} first. Try again.")
        with suppress(OSError, StageError):  # the next export repeats this cleanup
            delete_journal(self._lease)
            delete_earlier_records(self.path, record_id)

    def _build_provenance(
        self, change: TableChange, part_names: dict[str, str], run_schema: pa.Schema, schema: pa.Schema
    ) -> TableProvenance:
        """Return the table's provenance after `change`, which adds the paths of `part_names`."""
        removed_paths = set(change.removed_paths)
        files = {path: provenance for path, provenance in self._provenance.files.items() if path not in removed_paths}
        source_paths = [self._source.get_part_path(name) for name in part_names.values()]
        new_provenances = self._source.run_path.map_concurrently(read_provenance, source_paths)
        files.update(zip(part_names, new_provenances, strict=True))
        exported_columns = {*run_schema.names, *self._provenance.columns}
        return TableProvenance(files, [name for name in schema.names if name in exported_columns])

    def _delete_uncommitted_files(self, journal: Journal, record_id: int) -> None:
        with suppress(OSError, StageError):
            delete_record(self.path, record_id)
            delete_orphan_files(self._lease, journal.parts)
            delete_journal(self._lease)

    def _copy_part(self, part_name: str, path: str, schema: pa.Schema, must_rewrite: bool) -> None:
        source_path = self._source.get_part_path(part_name)
        if must_rewrite:
            compression = self._source.manifest.config["output"]["compression"]
            rewrite_part(source_path, schema, compression, self.path / path, self.path)
        else:
            copy_file(source_path, self._source.parts[part_name].bytes, self.path / path, self.path)

    def _describe_added_file(self, part_name: str, path: str) -> AddedFile:
        file_info = (self.path / path).stat()
        if file_info is None:
            raise RetryError(f"{self.path / path} was removed during the export. Try again.")
        part = self._source.parts[part_name]
        return AddedFile(path, self.keys[part.directory], file_info.size, part.rows)

    def _require_conditional_writes(self) -> None:
        """Raise ConfigError unless the store rejects `write_if_absent` on the lease file, which exists."""
        with suppress(ConfigError):
            if not self.path.is_remote or not self._lease.file.write_if_absent(b"", self.path):
                return
        raise ConfigError(
            f"The store of {self.path} does not enforce S3's conditional writes, so concurrent Delta writers could "
            "overwrite each other's commits. Export plain Parquet to this store."
        )

    def _merge_schema(self, run_schema: pa.Schema, change: TableChange) -> pa.Schema:
        """Return the table's schema after `change`. A column missing from a file is null, except a score column."""
        table_schema = self._snapshot.schema
        if change.replaces_table:
            return run_schema
        if not change.retained_paths:  # of the old columns, only those that another writer added are retained
            exported_columns = {*run_schema.names, *self._provenance.columns}
            return pa.schema([*run_schema, *(field for field in table_schema if field.name not in exported_columns)])
        mismatched_names = [
            field.name
            for field in run_schema
            if field.name in table_schema.names and table_schema.field(field.name).type != field.type
        ]
        if self._source.first_score_column not in table_schema.names:
            mismatched_names.append(self._source.first_score_column)
        require_same_columns(self.path, mismatched_names)
        return pa.schema([*table_schema, *(field for field in run_schema if field.name not in table_schema.names)])
