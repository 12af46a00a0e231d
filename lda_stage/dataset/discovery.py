"""Expansion of `input.path` into an ordered list of Parquet files and their Hive partitions."""

import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from lda_stage.dataset.commit_logs import (
    EXPORT_JOURNAL,
    STAGING_DIRECTORY,
    filter_committed_files,
    find_incomplete_directories,
)
from lda_stage.dataset.file_formats import filter_parquet_files, is_hidden, reject_csv
from lda_stage.dataset.fragments import Dataset, Fragment
from lda_stage.dataset.partitioning import get_partition_directory, infer_partition_types, parse_partition_directory
from lda_stage.dataset.table_detection import (
    SINK_FORMAT,
    TABLE_MARKERS,
    TableRoot,
    build_rejection_error,
    find_table_roots,
    list_marker_paths,
    reject_hive_acid,
)
from lda_stage.errors import ConfigError, DataError, describe_encoding_remedy, format_names, is_valid_unicode
from lda_stage.filesystem import FileInfo, StoragePath, parse_path

_WILDCARD = re.compile(r"[*?\[]")
_IN_PROGRESS_MARKERS = (STAGING_DIRECTORY, EXPORT_JOURNAL)
_ALL_MARKERS = (*TABLE_MARKERS, *_IN_PROGRESS_MARKERS)
_HIDDEN_MARKERS = "|".join(re.escape(name) for name in _ALL_MARKERS if is_hidden(name))
_MARKER_IN_PATH = re.compile(
    rf"/({_HIDDEN_MARKERS})(?=/)|/{EXPORT_JOURNAL}$|/metadata(?=/[^/]*\.metadata\.json(\.gz)?$)"
)

type _FilesByPartition = dict[str, list[FileInfo]]  # keyed by partition directory


class _ExpandedPath(NamedTuple):
    root: StoragePath  # Hive partition keys are parsed from the directories below this one
    files: list[FileInfo]
    incomplete_directories: list[StoragePath]


def discover_files(
    paths: Sequence[str], storage_options: Mapping[str, Any], output_directories: Sequence[StoragePath] = ()
) -> Dataset:
    """Return the dataset of the files, directories and glob patterns in `paths`, with each file included once.

    Raises ConfigError if a path overlaps one of `output_directories`.
    """
    files_by_partition: _FilesByPartition = {}
    resolved_locations: set[str] = set()
    directory_cache: dict[str, str] = {}
    incomplete_directories: list[StoragePath] = []
    for path in paths:
        try:
            expanded_path = _expand_path(path, storage_options, output_directories)
        except OSError as error:
            raise DataError(f"Cannot list {parse_path(path)}: {error}. Check the path and its permissions.") from None
        incomplete_directories += expanded_path.incomplete_directories
        for file in sorted(expanded_path.files, key=_compute_sort_key):
            location = _resolve_location(file.path, directory_cache)
            if location not in resolved_locations:
                resolved_locations.add(location)
                partition_directory = get_partition_directory(file.path.relative_to(expanded_path.root))
                files_by_partition.setdefault(partition_directory, []).append(file)
    _reject_links_into_outputs(resolved_locations, output_directories)
    _require_utf8_partitions(files_by_partition)
    _require_same_keys(files_by_partition)
    key_types, sql_types, partitions = infer_partition_types(list(files_by_partition))
    fragments = [
        Fragment(file, partition) for partition in partitions for file in files_by_partition[partition.directory]
    ]
    return Dataset(
        key_types, fragments, inferred_key_types=sql_types, incomplete_directories=tuple(incomplete_directories)
    )


def _compute_sort_key(file: FileInfo) -> list[str]:
    """Return a key that sorts by path, with counters in numeric order: Dask writes part.10 after part.9."""
    padded_location = re.sub(r"(?<=[._-])\d+(?=\.[^/]*$)", lambda match: match[0].zfill(20), file.path.location)
    return padded_location.split("/")


def _resolve_location(path: StoragePath, directory_cache: dict[str, str]) -> str:
    """Return the location of `path` with symbolic links resolved, and add its directory to `directory_cache`."""
    if path.is_remote or os.path.islink(path.location):
        return path.resolve().location
    directory, _, name = path.location.rpartition("/")
    if directory not in directory_cache:  # resolving costs one system call per path segment
        directory_cache[directory] = path.parent.resolve().location
    return f"{directory_cache[directory]}/{name}"


def _expand_path(
    raw_path: str, storage_options: Mapping[str, Any], output_directories: Sequence[StoragePath]
) -> _ExpandedPath:
    """Return the committed Parquet files of one item of `input.path`."""
    input_path = parse_path(raw_path, storage_options)
    root, pattern = _split_glob(raw_path, input_path)
    for output_directory in output_directories:
        if output_directory.contains(root) or _can_match_inside(root, pattern, output_directory):
            raise build_overlap_error(output_directory, str(input_path))
    single_file = None if pattern else _stat_file(input_path)
    if single_file:
        root = input_path.parent
    sinks = _require_sinks(find_table_roots(list_marker_paths([root])), input_path)
    if single_file:
        reject_csv(input_path)
        files = [single_file]
        incomplete_directories = []
    else:
        files, markers = _list_files(root, pattern, input_path)
        table_markers = [marker for marker in markers if marker.name in TABLE_MARKERS]
        sinks += _require_sinks(find_table_roots(table_markers), input_path)
        incomplete_directories = find_incomplete_directories(_list_job_directories(root, pattern, markers))
        files = filter_parquet_files(files, input_path)
    for file in files:
        reject_hive_acid(file.path)
    committed_files = filter_committed_files(files, sinks, root, is_full_listing=not (single_file or pattern))
    return _ExpandedPath(root, committed_files, incomplete_directories)


def _stat_file(path: StoragePath) -> FileInfo | None:
    """Return the FileInfo of `path`, or None if it is not a file or is an object store's empty directory marker."""
    file_info = path.stat()
    is_directory_marker = file_info and not file_info.size and path.list_names()
    return None if is_directory_marker else file_info


def _list_job_directories(root: StoragePath, pattern: str, markers: Sequence[StoragePath]) -> list[StoragePath]:
    """Return the directories in which a job that writes the input could have a staging directory or a journal."""
    directories = [root] if pattern else []
    # A job that writes partitions stages its files in the parent of the top-level partition directories.
    partition_directories = takewhile(lambda ancestor: "=" in ancestor.name, root.get_ancestors())
    directories += [directory.parent for directory in partition_directories]
    directories += [marker.parent for marker in markers if marker.name in _IN_PROGRESS_MARKERS]
    return directories


def _require_sinks(roots: list[TableRoot], input_path: StoragePath) -> list[StoragePath]:
    """Return the paths of `roots`. Raise DataError if one is a table rather than a Spark streaming sink."""
    for root in roots:
        if root.table_format != SINK_FORMAT:
            raise build_rejection_error(root, input_path)
    return [root.path for root in roots]


def _list_files(root: StoragePath, pattern: str, input_path: StoragePath) -> tuple[list[FileInfo], list[StoragePath]]:
    """Return the files below `root` that match `pattern`, and the candidate marker paths in their directories."""

    def is_excluded(name: str, allowed_names: Collection[str] = ()) -> bool:
        if name == ".lda-stage":
            raise DataError(
                f"{input_path} contains an lda-stage output directory with all its runs. Read its current/data instead."
            )
        return is_hidden(name) and name not in allowed_names

    files = []
    markers = []
    intermediate_directories = set()  # between `root` and a match; globbing does not check these for markers
    for match in root.glob(pattern, is_excluded) if pattern else [root]:
        if isinstance(match, StoragePath):
            ancestor = match.parent
            matched_files = match.walk(partial(is_excluded, allowed_names=_ALL_MARKERS))
        else:
            ancestor = match.path.parent
            matched_files = iter([match])
        while ancestor not in intermediate_directories and len(ancestor.location) > len(root.location):
            intermediate_directories.add(ancestor)
            ancestor = ancestor.parent
        for file in matched_files:
            marker_match = _MARKER_IN_PATH.search(file.path.location, len(root.location))
            if marker_match:
                markers.append(root.with_location(file.path.location[: marker_match.end()]))
            if (not marker_match or marker_match[0] == "/metadata") and not is_hidden(file.path.name):
                files.append(file)
    markers += _find_markers(root, sorted(intermediate_directories, key=str))
    if not root.is_remote:  # a symbolic link may point into a table
        markers += list_marker_paths(_find_link_targets(root, files))
    return files, markers


def _find_markers(root: StoragePath, directories: list[StoragePath]) -> list[StoragePath]:
    """Return the markers that are direct children of `directories`, which are below `root`."""
    listings = root.map_concurrently(lambda directory: directory.list_names(), directories)
    markers = []
    for directory, names in zip(directories, listings, strict=True):
        markers += [directory / name for name in _ALL_MARKERS if name in names]
    return markers


def _find_link_targets(root: StoragePath, files: list[FileInfo]) -> list[StoragePath]:
    """Return the resolved parent directories of `files` that are outside `root`."""
    root_prefix = root.resolve().location + "/"
    parents = {file.path.parent for file in files}
    targets = (parent.resolve() for parent in parents)
    return sorted((target for target in targets if not f"{target.location}/".startswith(root_prefix)), key=str)


def _split_glob(raw_path: str, input_path: StoragePath) -> tuple[StoragePath, str]:
    """Return the directory before the first wildcard of `raw_path` and the pattern below it, which may be empty.

    Wildcard characters are literal in a path that exists, and in the name of the working directory.
    """
    # A password or an IPv6 address may contain wildcard characters too.
    authority = re.match(r"\w+://[^/?]*[@:][^/?]*", raw_path)
    wildcard = _WILDCARD.search(raw_path, authority.end() if authority else 0)
    if not wildcard:
        return input_path, ""
    if raw_path.startswith(("http://", "https://")) and wildcard[0] == "?":  # the start of a query string
        return input_path, ""
    with suppress(PermissionError):  # an object store may deny access to a key that does not exist
        if input_path.stat() or input_path.list_names():
            return input_path, ""
    pattern_start = raw_path.rfind("/", 0, wildcard.start()) + 1
    prefix = raw_path[:pattern_start]
    root = input_path.with_location(prefix.rstrip("/")) if input_path.is_remote else parse_path(prefix or ".")
    return root, raw_path[pattern_start:].rstrip("/")


def _can_match_inside(root: StoragePath, pattern: str, directory: StoragePath) -> bool:
    """Return whether `pattern`, relative to `root`, can match a file in `directory`."""
    if not root.contains(directory):
        return False
    segments = directory.resolve().location.removeprefix(root.resolve().location).strip("/").split("/")
    segment_patterns = pattern.split("/") if pattern else []
    for segment, segment_pattern in zip(segments, segment_patterns, strict=False):
        if segment_pattern == "**":
            break
        if not fnmatchcase(segment, segment_pattern):
            return False
    return True


def build_overlap_error(output_directory: StoragePath, input_path: str) -> ConfigError:
    return ConfigError(
        f"The output {output_directory} overlaps the input {input_path}. "
        "Set output.path and output.cache to directories outside the input."
    )


def _reject_links_into_outputs(resolved_locations: set[str], output_directories: Sequence[StoragePath]) -> None:
    for output_directory in output_directories:
        prefix = output_directory.resolve().location + "/"
        for location in resolved_locations:
            if location.startswith(prefix):
                raise build_overlap_error(output_directory, location)


def _require_utf8_partitions(files_by_partition: _FilesByPartition) -> None:
    """Reject local partition directories whose non-ASCII names were not decoded as valid UTF-8."""
    for partition_directory, files in files_by_partition.items():
        path = files[0].path.parent
        if partition_directory.isascii() or path.is_remote:
            continue
        if sys.getfilesystemencoding() != "utf-8":
            raise ConfigError(f"Cannot decode the partition values of {path}. {describe_encoding_remedy()}")
        if not is_valid_unicode(partition_directory):
            raise DataError(f"The partition directory {path} has a name that is not valid UTF-8. Rename it.")


def _require_same_keys(files_by_partition: _FilesByPartition) -> None:
    paths_by_keys = {
        tuple(parse_partition_directory(directory)): files[0].path for directory, files in files_by_partition.items()
    }
    if len(paths_by_keys) > 1:
        examples = [f"{path} has {format_names(keys) or 'none'}" for keys, path in paths_by_keys.items()]
        raise DataError(
            f"The files have different partition keys: {examples[0]}, but {examples[1]}. "
            "Move the inconsistent files into a partition, or exclude them with a glob pattern."
        )
