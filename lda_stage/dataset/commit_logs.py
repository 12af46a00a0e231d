"""Commit records in plain Parquet directories: those of Databricks, Spark Structured Streaming and Hadoop committers.

A failed or retried job leaves data files that only these records distinguish from committed files.
"""

import logging
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from urllib.parse import unquote

import msgspec

from lda_stage.dataset.file_formats import is_hidden
from lda_stage.dataset.fragments import Fragment, create_unlisted_file_info
from lda_stage.dataset.table_detection import SINK_LOG
from lda_stage.errors import DataError, RetryError, format_names
from lda_stage.filesystem import FileInfo, StoragePath

log = logging.getLogger(__name__)

STAGING_DIRECTORY = "_temporary"
EXPORT_JOURNAL = "_lda-stage-export"  # while this file is not empty, a partition may contain both old and new files

_DATABRICKS_RECORD = re.compile(r"_(?P<state>started|committed)_(?P<job_id>\w+)")
_DATABRICKS_DATA_FILE = re.compile(r"-tid-(?P<job_id>\d+)-")
_SINK_BATCH = re.compile(r"(?P<batch_id>\d+)(\.compact)?")


class _SinkAction(msgspec.Struct):
    path: str
    action: str = "add"


class _DatabricksCommit(msgspec.Struct):
    added: list[str] = []
    removed: list[str] = []


def filter_committed_files(
    files: list[FileInfo], sinks: Sequence[StoragePath], root: StoragePath, is_full_listing: bool
) -> list[FileInfo]:
    """Return the committed `files`. `sinks` are the roots of the Spark streaming sinks that may contain them.

    `is_full_listing` means that `files` are all the files below `root`. Committed files that the listing omits are then
    added to the result.
    """
    committed_files = _filter_by_databricks_records(files, root, is_full_listing)
    directories = {file.path.parent for file in committed_files} if sinks else set()
    resolved_directories = {directory: directory.resolve().location for directory in directories}
    for sink in dict.fromkeys(sink.resolve() for sink in sinks):
        committed_files = _filter_by_sink_log(committed_files, resolved_directories, sink, root, is_full_listing)
    if committed_files is files:
        return files
    skipped_paths = {file.path for file in files} - {file.path for file in committed_files}
    if skipped_paths:
        log.info("Skipped uncommitted or superseded files: %s.", format_names(sorted(map(str, skipped_paths)), 3))
    if files and not committed_files:
        raise DataError(f"No input file is committed, including {files[0].path}. Wait for the writer to commit.")
    return committed_files


def find_incomplete_directories(directories: Sequence[StoragePath]) -> list[StoragePath]:
    """Return the `directories` in which a Hadoop job or an lda-stage export is in progress or has failed."""
    return [directory for directory in dict.fromkeys(directories) if _is_incomplete(directory)]


def _is_incomplete(directory: StoragePath) -> bool:
    # Hadoop committers, which Spark uses, move their files out of the staging directory and then write _SUCCESS.
    with suppress(PermissionError):  # access is often restricted to a prefix
        staged_files = (directory / STAGING_DIRECTORY).walk()
        has_staged_files = any(not file.path.name.startswith(".") for file in staged_files)
        return (has_staged_files and not (directory / "_SUCCESS").stat()) or _has_incomplete_export(directory)
    return False


def _has_incomplete_export(directory: StoragePath) -> bool:
    journal_info = (directory / EXPORT_JOURNAL).stat()
    return bool(journal_info and journal_info.size)


def require_complete_directories(incomplete_directories: Sequence[StoragePath], fragments: Sequence[Fragment]) -> None:
    """Raise RetryError if any of `fragments` is below one of `incomplete_directories`."""
    for directory in incomplete_directories:
        prefix = f"{directory.location}/"
        if not any(fragment.file_info.path.location.startswith(prefix) for fragment in fragments):
            continue
        if _has_incomplete_export(directory):
            raise RetryError(f"An export to {directory} is incomplete. Try again when an export to it has finished.")
        raise RetryError(
            f"{directory} is incomplete: it has data files, staged files in {STAGING_DIRECTORY}, and no _SUCCESS. "
            "Try again when its writer has finished. If the writer has failed, rewrite the directory or exclude it "
            f"with input.where. If the directory is complete, delete its {STAGING_DIRECTORY}."
        )


@contextmanager
def _read_record(path: StoragePath) -> Iterator[bytes]:
    """Yield the contents of the commit record at `path`. Translate read and parse errors to DataError."""
    try:
        yield path.read()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(
            f"Cannot determine which files are committed, because {path} is corrupt: {cause}. Restore it."
        ) from None


def _filter_by_databricks_records(files: list[FileInfo], root: StoragePath, is_full_listing: bool) -> list[FileInfo]:
    """Apply Databricks' commit protocol to `files`. Return `files` unchanged if their directories have no records.

    A job writes `_started_ID` to each directory. On success it lists its added and removed files in `_committed_ID`.
    """
    directories = list(dict.fromkeys(file.path.parent for file in files if "-tid-" in file.path.location))
    if directories and is_full_listing:  # a directory that has lost all its data files still has its commit records
        listing = root.walk(lambda name: is_hidden(name) and not _DATABRICKS_RECORD.fullmatch(name))
        records = (file for file in listing if _DATABRICKS_RECORD.fullmatch(file.path.name))
        directories = list(dict.fromkeys(record.path.parent for record in records))
    commit_states: dict[StoragePath, bool] = {}
    for directory_states in root.map_concurrently(_read_commit_states, directories):
        commit_states |= directory_states
    if not commit_states:
        return files
    committed_files = [file for file in files if commit_states.get(file.path, True)]
    if is_full_listing:
        # A committed file that was not listed is either newer than the listing or missing. Opening it detects which.
        committed_paths = {path for path, is_committed in commit_states.items() if is_committed}
        unlisted_paths = sorted(committed_paths - {file.path for file in files}, key=str)
        committed_files.extend(map(create_unlisted_file_info, unlisted_paths))
    return committed_files


def _read_commit_states(directory: StoragePath) -> dict[StoragePath, bool]:
    """Return, for each file that the Databricks records in `directory` cover, whether it is committed."""
    try:
        names = set(directory.list_names())
    except PermissionError:  # the credentials may allow reading a single file only
        return {}
    job_ids = set()  # VACUUM removes the records of old jobs, so files of other jobs are not covered
    added_names = set()
    removed_names = set()
    for match in filter(None, map(_DATABRICKS_RECORD.fullmatch, names)):
        job_ids.add(match["job_id"])
        if match["state"] == "committed":
            with _read_record(directory / match[0]) as contents:
                commit = msgspec.json.decode(contents, type=_DatabricksCommit)
            added_names.update(commit.added)
            removed_names.update(commit.removed)
    committed_names = added_names - removed_names
    # If the input is the entire directory and selects a missing file, opening that file raises an error later.
    if missing_names := committed_names - names:
        log.warning(
            "Files that were committed to %s are missing: %s.", directory, format_names(sorted(missing_names), 3)
        )
    data_file_matches = filter(None, map(_DATABRICKS_DATA_FILE.search, names))
    written_names = {match.string for match in data_file_matches if match["job_id"] in job_ids}
    return {directory / name: name in committed_names for name in written_names | added_names | removed_names}


def _filter_by_sink_log(
    files: list[FileInfo],
    resolved_directories: Mapping[StoragePath, str],
    sink: StoragePath,
    root: StoragePath,
    is_full_listing: bool,
) -> list[FileInfo]:
    """Remove the `files` below `sink` that its log does not list, and add the logged files that a full listing omits.

    `resolved_directories` maps the parent directory of each file to its location with symbolic links resolved.
    """
    sink_prefix = sink.location + "/"
    root_prefix = root.resolve().location + "/"
    if root_prefix.startswith(sink_prefix):
        subdirectory_names = root_prefix.removeprefix(sink_prefix).split("/")[:-1]
        if not all("=" in name for name in subdirectory_names):  # a stream writes only to partition directories
            return files
    relative_paths = {}
    for file in files:
        location = f"{resolved_directories.get(file.path.parent)}/{file.path.name}"
        if location.startswith(sink_prefix):
            relative_paths[file.path] = location.removeprefix(sink_prefix)
    logged_paths = _make_logged_paths_relative(_read_sink_log(sink / SINK_LOG), relative_paths)
    committed_files = [
        file for file in files if file.path not in relative_paths or relative_paths[file.path] in logged_paths
    ]
    if is_full_listing:
        for relative_path in logged_paths - set(relative_paths.values()):
            location = sink_prefix + relative_path
            if location.startswith(root_prefix):
                committed_files.append(create_unlisted_file_info(root / location.removeprefix(root_prefix)))
    return committed_files


def _make_logged_paths_relative(logged_uris: set[str], listed_paths: Mapping[StoragePath, str]) -> set[str]:
    """Return `logged_uris` relative to the sink's root. `listed_paths` maps each listed file to its relative path.

    The log stores absolute URIs, but the sink may have been moved since. The most common partition depth of the listed
    files therefore determines how many trailing `key=value` segments of a URI are below the root.
    """
    split_uris = [unquote(uri).split("/") for uri in logged_uris]
    logged_names = {segments[-1] for segments in split_uris}
    depths = [relative_path.count("=") for path, relative_path in listed_paths.items() if path.name in logged_names]
    partition_depth = statistics.mode(depths) if depths else None
    relative_paths = set()
    for *directory_names, file_name in split_uris:
        partition_segments = list(takewhile(lambda name: "=" in name, reversed(directory_names)))[:partition_depth]
        relative_paths.add("/".join([*reversed(partition_segments), file_name]))
    return relative_paths


def _read_sink_log(log_directory: StoragePath) -> set[str]:
    """Return the URIs of the committed files in the log of a Spark streaming sink.

    Each batch has one record, named by its id. A record with the suffix `.compact` includes all earlier batches.
    """
    matches = filter(None, map(_SINK_BATCH.fullmatch, sorted(log_directory.list_names())))
    record_names = {int(match["batch_id"]): match[0] for match in matches}
    first_id = max((batch_id for batch_id, name in record_names.items() if name.endswith(".compact")), default=0)
    batch_ids = range(first_id, max(record_names, default=-1) + 1)
    for batch_id in batch_ids:
        if batch_id not in record_names:
            raise DataError(
                f"Cannot determine which files are committed, because batch {batch_id} is missing from "
                f"{log_directory}. Restore it."
            )
    record_paths = [log_directory / record_names[batch_id] for batch_id in batch_ids]
    batches = log_directory.map_concurrently(_read_sink_batch, record_paths)
    last_actions = {action.path: action.action for batch in batches for action in batch}
    return {uri for uri, action in last_actions.items() if action == "add"}


def _read_sink_batch(path: StoragePath) -> list[_SinkAction]:
    with _read_record(path) as contents:
        version, _, json_lines = contents.partition(b"\n")
        if version.strip() != b"v1":
            raise ValueError("its first line is not the format version v1")
        return msgspec.json.Decoder(_SinkAction).decode_lines(json_lines)
