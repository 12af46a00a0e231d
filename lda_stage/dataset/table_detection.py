"""Detection of tables and Spark streaming sinks, whose data files are valid only together with their log."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from lda_stage.dataset.file_formats import is_hidden
from lda_stage.dataset.partitioning import HIVE_NULL
from lda_stage.errors import ConfigError, DataError
from lda_stage.filesystem import StoragePath

SINK_FORMAT = "sink"  # the output directory of a Spark Structured Streaming query
SINK_LOG = "_spark_metadata"
METADATA_SUFFIXES = (".metadata.json", ".metadata.json.gz")  # of an Iceberg table's metadata file
# Maps a subdirectory of a table's root to the format that it indicates. With several, as under UniForm, the first wins.
TABLE_MARKERS = {"_delta_log": "Delta", "metadata": "Iceberg", ".hoodie": "Hudi", SINK_LOG: SINK_FORMAT}
# Each format has, under its name in lower case, a package extra and a module in `tables` that defines `read_log`.
READABLE_FORMATS = ("Delta", "Iceberg")

_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?")
_ICEBERG_TRANSFORM_KEY = re.compile(r"(?P<column>.+)_(year|month|day|hour|bucket|trunc)(_\d+)?")
_HIVE_ACID = re.compile(r"/(base_0\d{6}|(delete_)?delta_0\d{6}_\d{7}(_\d+)?)(_v\d+)?/")
_GENERIC_WHERE_HINT = "select rows with input.where."


@dataclass(frozen=True)
class TableRoot:
    """The root directory of a table or of a Spark streaming sink."""

    table_format: str
    path: StoragePath


def list_marker_paths(paths: Iterable[StoragePath]) -> list[StoragePath]:
    """Return every possible marker path in `paths` and their ancestors, nearest first. The markers need not exist."""
    directories = dict.fromkeys(
        directory for path in paths for directory in (*path.get_ancestors(), *path.resolve().get_ancestors())
    )
    return [directory / name for directory in directories for name in TABLE_MARKERS]


def find_table_roots(marker_paths: Iterable[StoragePath]) -> list[TableRoot]:
    """Return the root of each of `marker_paths` that contains a table's or a sink's log."""
    markers = list(dict.fromkeys(marker_paths))
    if not markers:
        return []
    log_checks = markers[0].map_concurrently(_has_log_files, markers)
    return [
        TableRoot(TABLE_MARKERS[marker.name], marker.parent)
        for marker, has_log in zip(markers, log_checks, strict=True)
        if has_log
    ]


def _has_log_files(marker: StoragePath) -> bool:
    with suppress(PermissionError):  # access is often restricted to the table's own prefix
        names = marker.list_names()
        return _is_iceberg_metadata(marker, names) if marker.name == "metadata" else bool(names)
    return False


def _is_iceberg_metadata(directory: StoragePath, names: Collection[str]) -> bool:
    """Return whether `directory`, which contains `names`, is Iceberg's. Other programs create `metadata` too."""
    if not any(map(_ICEBERG_METADATA.fullmatch, names)):
        return False
    return any(name.endswith(".avro") for name in names) or bool((directory.parent / "data").list_names())


def reject_empty_logs(files: Iterable[StoragePath]) -> None:
    """Raise DataError if one of `files` is below a local directory whose log directory exists and is empty."""
    parents = {file.parent for file in files if not file.is_remote}
    directories = {directory for parent in parents for directory in parent.resolve().get_ancestors()}
    for directory in sorted(directories, key=str):
        for name in filter(is_hidden, TABLE_MARKERS):
            log_directory = directory / name
            if os.path.isdir(log_directory.location) and _is_empty(log_directory):
                raise DataError(
                    f"The log directory {log_directory} is empty, so no file in {directory} is committed. Read as "
                    "plain Parquet, the files could include deleted and duplicate rows. Restore the log, or delete the "
                    f"empty {name} if the files do not belong to a table."
                )


def _is_empty(directory: StoragePath) -> bool:
    with suppress(PermissionError):  # an unreadable log directory is ignored, as in `find_table_roots`
        return not directory.list_names()
    return False


def require_path_outside_tables(
    output_path: StoragePath, include_streams: bool = False, allowed_root: TableRoot | None = None
) -> None:
    """Raise ConfigError if `output_path` is in a table other than `allowed_root`, or in a sink if `include_streams`.

    Table maintenance deletes the files that the log does not list, unless they are in a hidden directory.
    """
    for root in find_table_roots(list_marker_paths([output_path])):
        resolved_root = root.path.resolve()
        if (
            allowed_root
            and root.table_format == allowed_root.table_format
            and resolved_root == allowed_root.path.resolve()
        ):
            continue
        is_sink = root.table_format == SINK_FORMAT
        segments = output_path.resolve().location.removeprefix(resolved_root.location).split("/")
        if (is_sink and not include_streams) or any(map(is_hidden, segments)):
            continue
        description = "Spark streaming sink" if is_sink else f"{root.table_format} table"
        raise ConfigError(
            f"{output_path} is in the {description} {root.path}, whose readers would ignore the output files and "
            "whose maintenance may delete them. Choose a path outside it."
        )


def build_rejection_error(root: TableRoot, input_path: StoragePath) -> DataError:
    """Return the error for an `input_path` that includes files of an unsupported table, or is not a table's `root`."""
    consequence = "Reading it as plain Parquet would return deleted and duplicate rows."
    if root.table_format not in READABLE_FORMATS:
        return DataError(
            f"{root.path} is a {root.table_format} table, which lda-stage cannot read. {consequence} "
            "Write its rows to a new directory as Parquet, or as a Delta or Iceberg table, and read that."
        )
    table = f"the {root.table_format} table {root.path}"
    locations = (input_path.location, input_path.resolve().location)
    inner_location = next((location for location in locations if location.startswith(f"{root.path.location}/")), None)
    if inner_location is None:
        return DataError(f"input.path includes files of {table}. {consequence} Set input.path to that table alone.")
    if root.table_format == "Delta" or (root.path / "metadata/version-hint.text").stat():
        remedy = f"Set input.path to {root.path}"
    else:
        remedy = "Specify the table with input.table or by its current metadata file"
    where_hint = _format_where_hint(inner_location.removeprefix(root.path.location), root.table_format)
    return DataError(f"{input_path} is inside {table}. {consequence} {remedy}, and {where_hint}")


def _format_where_hint(relative_path: str, table_format: str) -> str:
    """Return a clause that describes how `input.where` selects the `key=value` directories in `relative_path`."""
    predicates = []
    for segment in relative_path.split("/"):
        key, separator, value = segment.partition("=")
        if not separator or value == "*":
            continue
        transform_match = _ICEBERG_TRANSFORM_KEY.fullmatch(key)
        if table_format == "Iceberg" and transform_match:
            column = transform_match["column"]
            return (
                f"{_GENERIC_WHERE_HINT} If {key} is not a column but a partition transform of {column}, "
                f"filter on that column, as in {column} >= '2026-12-01' AND {column} < '2026-12-02'."
            )
        if "[" in value:
            return _GENERIC_WHERE_HINT
        predicates.append(_format_partition_predicate(key, value, table_format))
    return f"input.where to: {' AND '.join(predicates)}" if predicates else _GENERIC_WHERE_HINT


def _format_partition_predicate(key: str, value: str, table_format: str) -> str:
    """Return the SQL predicate for the percent-encoded directory `key=value`. `value` may contain * and ?."""
    identifier = key if re.fullmatch(r"[a-z]\w*", key) else '"' + unquote(key).replace('"', '""') + '"'
    literal = unquote(value).replace("'", "''")
    if re.search(r"[*?]", value):
        like_pattern = literal.replace("?", "_").replace("*", "%")
        return f"CAST({identifier} AS TEXT) LIKE '{like_pattern}'"
    null_markers = (HIVE_NULL, "") if table_format == "Delta" else ("null",)
    return f"{identifier} IS NULL" if value in null_markers else f"{identifier} = '{literal}'"


def reject_hive_acid(path: StoragePath) -> None:
    """Raise DataError if `path` is in a base or delta directory of a Hive ACID table."""
    if match := _HIVE_ACID.search(path.location):
        root = TableRoot("Hive ACID", path.with_location(path.location[: match.start()]))
        raise build_rejection_error(root, path)
