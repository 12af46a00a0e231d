"""The provenance of a Delta table's files, which must persist through OPTIMIZE, VACUUM and log cleanup.

Each export writes a record of all live files to `_lda_stage_provenance/`, which VACUUM skips as a hidden directory. Its
commit names that record in a `txn` action, which checkpoints retain. The next export replays the later commits.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from urllib.parse import unquote

import msgspec

from lda_stage.export.change import Provenance
from lda_stage.filesystem import StoragePath

_RECORD_DIRECTORY = "_lda_stage_provenance"


class _FileGroup(msgspec.Struct):
    paths: list[str]
    provenance: Provenance = msgspec.field(name="scopes")


class ProvenanceRecord(msgspec.Struct):
    version: int  # the table version after the export's commit
    columns: list[str]  # the columns that exports wrote; another writer added all others
    groups: list[_FileGroup]  # omits the files that hold another writer's rows


class _FileAction(msgspec.Struct, rename="camel"):
    path: str
    data_change: bool = True
    partition_values: dict[str, str | None] | None = None

    @property
    def partition(self) -> frozenset[tuple[str, str | None]] | None:
        return None if self.partition_values is None else frozenset(self.partition_values.items())


class _Action(msgspec.Struct, rename="camel"):
    add: _FileAction | None = None
    remove: _FileAction | None = None
    commit_info: dict[str, object] | None = None


@dataclass(frozen=True)
class TableProvenance:
    files: dict[str, Provenance] = field(default_factory=dict)  # omits the files that hold another writer's rows
    columns: list[str] = field(default_factory=list)  # the columns that exports wrote


def read_table_provenance(
    root: StoragePath, record_id: int | None, version: int, live_paths: list[str]
) -> TableProvenance:
    """Return the provenance of `live_paths`, the files of the table at `version`."""
    record = _read_record(root, record_id)
    if record is None:
        return TableProvenance(dict.fromkeys(live_paths, ()))
    files = {path: group.provenance for group in record.groups for path in group.paths}
    later_versions = range(record.version + 1, version + 1)
    commits = root.map_concurrently(lambda later_version: _read_commit(root, later_version), later_versions)
    for actions in filter(None, commits):
        _replay_commit(actions, files)
    if None in commits:  # log cleanup removed commits, so the writer of the other files is unknown
        files = dict.fromkeys(live_paths, ()) | files
    return TableProvenance({path: files[path] for path in live_paths if path in files}, record.columns)


def _read_record(root: StoragePath, record_id: int | None) -> ProvenanceRecord | None:
    if record_id is None:
        return None
    try:
        return msgspec.json.decode(_get_record_path(root, record_id).read(), type=ProvenanceRecord)
    except FileNotFoundError, msgspec.DecodeError:
        return None


def _read_commit(root: StoragePath, version: int) -> list[_Action] | None:
    try:
        return msgspec.json.Decoder(_Action).decode_lines((root / f"_delta_log/{version:020}.json").read())
    except FileNotFoundError, msgspec.DecodeError:
        return None


def _replay_commit(actions: list[_Action], files: dict[str, Provenance]) -> None:
    """Add to `files` each file that `actions` add and that contains only rows that exports wrote."""
    commit_info = next((action.commit_info for action in actions if action.commit_info), {})
    added_files = [action.add for action in actions if action.add and unquote(action.add.path) not in files]
    is_export = str(commit_info.get("engineInfo")).startswith("lda-stage/")  # release 0.2.0 wrote no record
    if is_export or commit_info.get("operation") == "RESTORE":
        files.update({unquote(file.path): () for file in added_files})
        return

    # A removed file whose partition values are absent, or formatted differently, may have gone into any added file.
    added_partitions = {file.partition for file in added_files}
    source_paths = defaultdict(list)
    for removed_file in (action.remove for action in actions if action.remove):
        partition = removed_file.partition if removed_file.partition in added_partitions else None
        source_paths[partition].append(unquote(removed_file.path))
    merged_provenance = {
        partition: _merge_provenance(source_paths[partition] + source_paths[None], files)
        for partition in added_partitions
    }
    for file in added_files:
        has_no_new_rows = not file.data_change or commit_info.get("operation") == "DELETE"
        provenance = merged_provenance[file.partition]
        if has_no_new_rows and provenance is not None:
            files[unquote(file.path)] = provenance


def _merge_provenance(paths: list[str], files: dict[str, Provenance]) -> Provenance | None:
    """Return the provenance of a file that was rewritten from `paths`, or None if it contains another writer's rows."""
    if not paths or not all(path in files for path in paths):
        return None
    if not all(files[path] for path in paths):
        return ()
    return tuple(dict.fromkeys(predicate for path in paths for predicate in files[path]))


def generate_record_id(previous_id: int | None) -> int:
    """Return an id above `previous_id`, as the versions of a `txn` action must increase."""
    return max(time.time_ns(), (previous_id or 0) + 1)


def _get_record_path(root: StoragePath, record_id: int) -> StoragePath:
    return root / f"{_RECORD_DIRECTORY}/record-{record_id:016x}.json"


def write_record(root: StoragePath, record_id: int, version: int, provenance: TableProvenance) -> None:
    paths_by_provenance = defaultdict(list)
    for path, file_provenance in provenance.files.items():
        paths_by_provenance[file_provenance].append(path)
    groups = [_FileGroup(paths, file_provenance) for file_provenance, paths in paths_by_provenance.items()]
    record_path = _get_record_path(root, record_id)
    record_path.write(msgspec.json.encode(ProvenanceRecord(version, provenance.columns, groups)), root)
    record_path.parent.sync()


def delete_record(root: StoragePath, record_id: int) -> None:
    _get_record_path(root, record_id).delete()
    (root / _RECORD_DIRECTORY).remove_empty_directories()


def delete_earlier_records(root: StoragePath, record_id: int) -> None:
    current_path = _get_record_path(root, record_id)
    for name in current_path.parent.list_names():
        if name < current_path.name:
            (current_path.parent / name).delete()
