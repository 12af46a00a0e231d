"""Opening the `input` section of a config as a Dataset: plain Parquet, a Delta table or an Iceberg table."""

import importlib
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

from lda_stage.config.schema import InputConfig
from lda_stage.dataset.discovery import build_overlap_error, discover_files
from lda_stage.dataset.fragments import Dataset
from lda_stage.dataset.table_detection import (
    METADATA_SUFFIXES,
    READABLE_FORMATS,
    TABLE_MARKERS,
    find_table_roots,
    reject_empty_logs,
)
from lda_stage.errors import ConfigError
from lda_stage.filesystem import StoragePath, parse_path
from lda_stage.tables.snapshot import build_dataset


def open_dataset(input_config: InputConfig, output_directories: Sequence[StoragePath] = ()) -> Dataset:
    """Return the dataset that `input_config` specifies. Raise ConfigError if it overlaps `output_directories`."""
    paths = list(dict.fromkeys(parse_path(path, input_config.storage_options) for path in input_config.path))
    if input_config.table:
        snapshot = _import_reader("Iceberg", "iceberg_catalog").read_catalog(input_config)
    elif len(paths) == 1 and (table_format := _detect_table_format(paths[0])):
        snapshot = _import_reader(table_format, table_format.lower()).read_log(paths[0], input_config)
    else:
        dataset = discover_files(input_config.path, input_config.storage_options, output_directories)
        reject_empty_logs(fragment.file_info.path for fragment in dataset.fragments)
        if input_config.version is not None:
            raise ConfigError(
                f"input.version requires a Delta or Iceberg table, and {paths[0]} is plain Parquet. Remove "
                "input.version."
            )
        return dataset
    for directory in output_directories:
        if directory.contains(snapshot.root) or snapshot.root.contains(directory):  # VACUUM would delete the output
            raise build_overlap_error(directory, str(snapshot.root))
    return build_dataset(snapshot)


def _detect_table_format(path: StoragePath) -> str | None:
    """Return the format of the readable table whose root or metadata file is `path`, or None."""
    if path.name.endswith(METADATA_SUFFIXES) and "*" not in path.name:
        return "Iceberg"
    with suppress(OSError):
        file_info = path.stat()
        if file_info and file_info.size:  # a file's URL may have a query string, to which no marker can be appended
            return None
    with suppress(OSError):  # `discover_files` reports the error when it lists `path`
        marker_names = [name for name, table_format in TABLE_MARKERS.items() if table_format in READABLE_FORMATS]
        roots = find_table_roots(path / name for name in marker_names)
        return roots[0].table_format if roots else None
    return None


def _import_reader(table_format: str, module_name: str) -> ModuleType:
    """Import the module `module_name` of this package. Raise ConfigError if its optional dependency is missing."""
    try:
        return importlib.import_module(f"lda_stage.tables.{module_name}")
    except ImportError as error:
        raise ConfigError(
            f"The input is a table in {table_format} format, which requires {error.name or 'more packages'}. "
            f"Install lda-stage with its {table_format.lower()} extra."
        ) from None
