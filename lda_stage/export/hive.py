"""Exporting to a Hive-partitioned table.

Old and new parts coexist during an export; the journal lists the valid parts.
"""

import hashlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from lda_stage.dataset.file_formats import is_hidden
from lda_stage.dataset.partitioning import parse_partition_directory
from lda_stage.errors import ConfigError, RetryError, StageError, format_names
from lda_stage.export.change import (
    REPLACE_HINT,
    ExportSource,
    PartitionKey,
    Provenance,
    TableChange,
    TableFile,
    format_keys,
    read_provenance,
)
from lda_stage.export.hive_schema import require_readable_schema
from lda_stage.export.journal import EMPTY_JOURNAL, Journal, delete_expired_journal, delete_journal, read_journal
from lda_stage.export.part_files import (
    copy_file,
    delete_orphan_files,
    list_table_files,
    modify_files,
    select_exported_parts,
)
from lda_stage.filesystem.lease import Lease, LeaseExpiredError
from lda_stage.output.runs import PART_NAME, RUN_ID, RunDirectory

_CHECKSUM_PREFIX = "_parts-"  # of an empty file whose name identifies the parts of the last completed export


def _parse_partition_key(directory: str) -> PartitionKey:
    return tuple(parse_partition_directory(directory).items())


def _compute_checksum_name(sizes: dict[str, int]) -> str:
    parts = [(path, sizes[path]) for path in select_exported_parts(sizes)]
    return _CHECKSUM_PREFIX + hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class HiveTable:
    """The ExportTable for plain Parquet. Opening it recovers from an interrupted export."""

    def __init__(self, lease: Lease, source: ExportSource) -> None:
        self.path = lease.directory
        self._lease = lease
        self._source = source
        self._success_marker = self.path / "_SUCCESS"
        journal = read_journal(self.path)
        self._sizes = self._recover_from_journal(journal) if journal else delete_orphan_files(lease)
        self.keys = {directory: _parse_partition_key(directory) for directory in source.directories}
        self.files = {path: self._describe_file(path) for path in select_exported_parts(self._sizes)}
        self.unmanaged_files = sorted(
            path for path in self._sizes.keys() - self.files.keys() if not any(map(is_hidden, path.split("/")))
        )

    def _describe_file(self, path: str) -> TableFile:
        model_prefix = RunDirectory(self.path, RUN_ID.findall(path)[-1]).model_prefix
        part = self._source.parts.get(path)
        is_intact = part is None or part.bytes == self._sizes[path]
        return TableFile(_parse_partition_key(path.rpartition("/")[0]), model_prefix, path, is_intact)

    def get_provenance(self, path: str) -> Provenance:
        return read_provenance(self.path / path)

    def _recover_from_journal(self, journal: Journal) -> dict[str, int]:
        """Reconcile the table with `journal`, delete the journal, and return the sizes of the remaining files."""
        sizes = delete_orphan_files(self._lease, journal.parts)
        if journal.is_complete and sizes.keys() >= set(journal.parts or ()):
            EMPTY_JOURNAL.write(self._lease)
            self._write_success_marker(sizes)
        delete_journal(self._lease)
        return sizes

    def _write_success_marker(self, sizes: dict[str, int]) -> None:
        self._write_checksum(sizes)
        self._lease.require_valid_lease()
        self._success_marker.touch()
        self.path.sync()

    def _write_checksum(self, sizes: dict[str, int]) -> None:
        checksum_name = _compute_checksum_name(sizes)
        existing_names = {name for name in self.path.list_names() if name.startswith(_CHECKSUM_PREFIX)}
        self._lease.require_valid_lease()
        if checksum_name not in existing_names:
            (self.path / checksum_name).touch()
        for name in existing_names - {checksum_name}:
            (self.path / name).delete()

    def _matches_completed_export(self) -> bool:
        return (self.path / _compute_checksum_name(list_table_files(self.path))).stat() is not None

    def _correct_success_marker(self) -> None:
        """Create or delete `_SUCCESS` according to whether the parts match the checksum of the last completed export.

        After the lease expired, a request of this export may have arrived after another export completed.
        """
        if self._success_marker.stat():
            if not self._matches_completed_export():
                self._success_marker.delete()
        elif self._matches_completed_export():
            with suppress(RetryError), Lease(self.path).acquire():  # an active export writes the marker itself
                if not read_journal(self.path) and self._matches_completed_export():
                    self._success_marker.touch()

    def apply_change(self, change: TableChange, before_commit: Callable[[], None]) -> None:
        self._require_no_conflicting_files(change)
        has_success_marker = self._success_marker.stat() is not None
        if change.retained_paths:
            self._require_complete_partitions(change.retained_paths, has_success_marker)
            require_readable_schema(self.path, change.retained_paths, self._source)
        try:
            if change.added_parts or change.removed_paths:
                self._swap_parts(change, Journal(list(self.files), has_success_marker), before_commit)
            elif has_success_marker:
                self._write_checksum(self._sizes)
            else:
                self._write_success_marker(self._sizes)
            self._lease.require_valid_lease()
        except LeaseExpiredError:
            delete_expired_journal(self._lease)
            self._correct_success_marker()
            raise

    def _swap_parts(self, change: TableChange, undo_journal: Journal, before_commit: Callable[[], None]) -> None:
        """Copy the new parts under `undo_journal`, commit by writing the redo journal, then delete the old parts."""
        final_paths = [*change.retained_paths, *self._source.parts]
        redo_journal = Journal(final_paths, is_complete=True)
        try:
            if undo_journal.is_complete:
                EMPTY_JOURNAL.write(self._lease)
                self._lease.require_valid_lease()
                self._success_marker.delete()
            undo_journal.write(self._lease)
            modify_files(self._lease, self._copy_part, change.added_parts)
            before_commit()
            redo_journal.write(self._lease)
        except BaseException:
            with suppress(OSError, StageError):  # if recovery fails, the next export repeats it
                self._recover_from_journal(read_journal(self.path) or undo_journal)
            raise
        sizes = self._recover_from_journal(redo_journal)
        if missing_paths := set(final_paths) - sizes.keys():
            raise RetryError(f"{self.path / min(missing_paths)} was removed during the export. Try again.")

    def _copy_part(self, part_name: str) -> None:
        n_bytes = self._source.parts[part_name].bytes
        copy_file(self._source.get_part_path(part_name), n_bytes, self.path / part_name, self.path)

    def _require_no_conflicting_files(self, change: TableChange) -> None:
        """Raise ConfigError for an unmanaged file in a partition of the run or, with --replace, in any partition."""
        run_keys = set(self.keys.values())
        key_count = len(next(iter(run_keys)))

        def is_conflicting(path: str) -> bool:
            directory, _, name = path.rpartition("/")
            is_in_run_partition = _parse_partition_key(directory)[:key_count] in run_keys
            is_data_file = "=" in directory or name.endswith(".parquet")
            return is_in_run_partition or bool(PART_NAME.fullmatch(name)) or (change.replaces_table and is_data_file)

        if conflicting_paths := list(filter(is_conflicting, self.unmanaged_files)):
            raise ConfigError(
                f"{self.path} contains files that no export to it wrote: {format_names(conflicting_paths, 3)}. "
                "Move these files, or export to another directory."
            )

    def _require_complete_partitions(self, retained_paths: list[str], has_success_marker: bool) -> None:
        """Raise ConfigError if an interrupted export of release 0.1.0, which had no journal, left `retained_paths`."""
        file_counts = Counter((self.files[path].key, (self.path / path).name.split("-")[1]) for path in retained_paths)
        if duplicated_keys := [key for (key, _), n_files in file_counts.items() if n_files > 1]:
            raise ConfigError(
                f"{self.path} contains the parts of two exports in {format_keys(duplicated_keys)}, so some rows appear "
                f"twice. Export a run that has those partitions. Or: {REPLACE_HINT}."
            )
        if not has_success_marker:
            raise ConfigError(
                f"{self.path} has no _SUCCESS, so {format_keys(key for key, _ in file_counts)} may be incomplete. "
                "Export a run that has those partitions or, if the partitions are known to be complete, create "
                f"_SUCCESS. Or: {REPLACE_HINT}."
            )
