"""The format-independent snapshot of a table, and its conversion to a Dataset."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa

from lda_stage.dataset.fragments import (
    Dataset,
    DeclaredColumn,
    DeletionVector,
    FileExtent,
    Fragment,
    Partition,
    PositionDeletes,
    SourceInfo,
    create_unlisted_file_info,
)
from lda_stage.dataset.partitioning import NULL_MARKERS, format_partition_directory
from lda_stage.errors import DataError
from lda_stage.filesystem import StoragePath, parse_path

_MAX_DIRECTORY_NAME_BYTES = 255
_KEY_TYPE_PREDICATES = (
    pa.types.is_string,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_date,
    pa.types.is_timestamp,
)


class LiveFile(NamedTuple):
    path: StoragePath
    extent: FileExtent
    commit_order: int  # increases with commit time. Files are sorted by it, so an append preserves existing tasks
    values: dict[str, Any]  # see `Partition.values`
    time_ranges: tuple[tuple[str, int, int], ...]
    columns: tuple[DeclaredColumn, ...]  # the table's, possibly with defaults that are specific to this file
    deletes: tuple[DeletionVector | PositionDeletes, ...]


@dataclass(frozen=True)
class TableSnapshot:
    """A table at one version."""

    root: StoragePath
    source_info: SourceInfo
    columns: tuple[DeclaredColumn, ...]
    partition_columns: list[str]  # the columns that partition any live file by identity
    files: list[LiveFile]
    log_bytes_per_file: int  # the estimated memory used to read the log, per live file


def build_dataset(snapshot: TableSnapshot) -> Dataset:
    """Group the files of `snapshot` into partitions, ordered by directory. Raise DataError if it has no files."""
    if not snapshot.files:
        version = snapshot.source_info.version
        version_clause = "" if version is None else f" at version {version}"
        raise DataError(
            f"No rows are left: the table {snapshot.root} is empty{version_clause}. Check the table and input.version."
        )
    file_groups = _group_by_partition(snapshot.files)
    first_files = [files[0] for files in file_groups]
    column_types = {column.name: column.type for column in snapshot.columns}
    directory_values = {}  # by partition key, with one string for each of `file_groups`
    for name in snapshot.partition_columns:
        if all(name in file.values for file in first_files):
            strings = _format_key_values(name, column_types[name], [file.values[name] for file in first_files])
            if strings:
                directory_values[name] = strings
    fragments = []
    for index, files in enumerate(file_groups):
        directory = format_partition_directory({name: strings[index] for name, strings in directory_values.items()})
        partition = Partition(directory, files[0].values, files[0].time_ranges)
        fragments += [_build_fragment(file, partition, snapshot.root) for file in files]
    fragments.sort(key=lambda fragment: fragment.partition.directory.split("/"))
    return Dataset(
        partition_keys={name: column_types[name] for name in directory_values},
        fragments=fragments,
        columns=snapshot.columns,
        source_info=snapshot.source_info,
        partition_columns=tuple(snapshot.partition_columns),
        log_bytes=snapshot.log_bytes_per_file * len(fragments),
    )


def _group_by_partition(files: list[LiveFile]) -> list[list[LiveFile]]:
    """Group `files` by their partition values and time ranges, in commit order."""
    groups: dict[str, list[LiveFile]] = {}
    for file in sorted(files, key=lambda file: (file.commit_order, file.path.location)):
        key = repr((file.values, file.time_ranges))  # in a repr, NaN equals itself
        groups.setdefault(key, []).append(file)
    return list(groups.values())


def _build_fragment(file: LiveFile, partition: Partition, table_root: StoragePath) -> Fragment:
    file_info = create_unlisted_file_info(file.path)
    return Fragment(file_info, partition, file.columns, file.deletes, logged_extent=file.extent, table_root=table_root)


def _format_key_values(name: str, data_type: pa.DataType, values: list[Any]) -> list[str | None] | None:
    """Return the `values` of the column `name` as strings for the output's partition directories.

    Returns None if some Hive reader would not round-trip the values. The column is then stored in the output files
    instead.
    """
    if not any(is_key_type(data_type) for is_key_type in _KEY_TYPE_PREDICATES):
        return None
    if not re.fullmatch(r"[^\W_][\w .-]*", name):  # pyarrow skips a directory such as `_day=1`
        return None
    strings = pa.array(values, data_type).cast(pa.string()).to_pylist()
    if pa.types.is_string(data_type) and _is_altered_by_type_inference(set(strings) - {None}):
        return None
    if pa.types.is_decimal(data_type):  # Arrow formats zero as 0E-18
        strings = [string and f"{Decimal(string):f}" for string in strings]
    if pa.types.is_timestamp(data_type):
        strings = [string and re.sub(r"\.0+(?=Z?$)", "", string) for string in strings]
    if any(len(format_partition_directory({name: string}).encode()) > _MAX_DIRECTORY_NAME_BYTES for string in strings):
        return None
    if "" in strings or not NULL_MARKERS.isdisjoint(strings):  # Spark fails on an empty value
        return None
    return strings


def _is_altered_by_type_inference(strings: set[str]) -> bool:
    """Return whether a Hive reader would parse `strings` as numbers that do not round-trip, such as 007 or 1.10."""
    if all(re.fullmatch("[0-9]{2}", string) for string in strings):  # months, days and hours stay partition directories
        return False
    if all(re.fullmatch("[-+]?[0-9]+", string) for string in strings):
        return any(str(int(string)) != string for string in strings)
    is_numeric = all(re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", string) for string in strings)
    return is_numeric and any(repr(float(string)) != string for string in strings)


def declare_column(
    name: str, data_type: pa.DataType, children: tuple[DeclaredColumn, ...], **attributes: Any
) -> DeclaredColumn:
    """Return a DeclaredColumn with `attributes`, whose type has no large variants, metadata or non-nullable fields.

    This makes the type independent of the library that read the log.
    """
    if pa.types.is_struct(data_type):
        data_type = pa.struct([(child.name, child.type) for child in children])
    elif pa.types.is_map(data_type):
        data_type = pa.map_(children[0].type, children[1].type)
    elif children:
        data_type = pa.list_(children[0].type)
    data_type = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(data_type, data_type)
    return DeclaredColumn(name, data_type, children=children, **attributes)


def parse_log_location(location: str, storage_options: Mapping[str, Any]) -> StoragePath:
    """Return the path of a `location` in a table's log, which may use Hadoop's `file:` and `s3n:` schemes."""
    if location.startswith("file:"):
        return parse_path(re.sub("^file:(//(localhost(?=/))?)?", "", location))
    return parse_path(location.replace("s3n://", "s3://", 1), storage_options)
