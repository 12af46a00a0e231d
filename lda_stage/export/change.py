"""The values that describe an export to a table of either format: its source, the table's files, and the change."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import msgspec

from lda_stage.dataset.partitioning import format_partition_directory, infer_comparison_type, parse_partition_value
from lda_stage.errors import ConfigError, DataError, format_names
from lda_stage.filesystem import StoragePath
from lda_stage.output.manifest import Manifest, Part
from lda_stage.output.row_predicate import ROW_PREDICATE_KEY, RowPredicate
from lda_stage.parquet.metadata import open_footer

PartitionKey = tuple[tuple[str, str | None], ...]  # a partition's keys and percent-decoded values
Provenance = tuple[RowPredicate, ...]  # of the parts whose rows a file contains; empty if unknown

REPLACE_HINT = "Pass --replace to make the table exactly this run"


@dataclass(frozen=True)
class ExportSource:
    """The run that is exported."""

    run_path: StoragePath
    manifest: Manifest

    @cached_property
    def parts(self) -> dict[str, Part]:
        """The parts by part name, a path relative to the table. A reused part has the same name in every run."""
        run_id = self.manifest.run
        return {
            part.path.removeprefix("data/").removesuffix(f"{run_id}.parquet") + f"{part.origin or run_id}.parquet": part
            for part in self.manifest.parts
        }

    @cached_property
    def directories(self) -> list[str]:
        """The partition directories that the run read, with or without rows."""
        empty_directories = self.manifest.coverage.empty if self.manifest.coverage else ()
        return [*dict.fromkeys(part.directory for part in self.manifest.parts), *empty_directories]

    @cached_property
    def footer(self) -> Any:
        """The footer of the first part. All parts have the same schema."""
        return open_footer(self.run_path / self.manifest.parts[0].path, "Run again with --force")

    @property
    def first_score_column(self) -> str:
        output_config = self.manifest.config["output"]
        return output_config["prefix"] + ("1" if output_config["layout"] == "columns" else "")

    def get_part_path(self, part_name: str) -> StoragePath:
        return self.run_path / self.parts[part_name].path


@dataclass(frozen=True)
class TableFile:
    """A live data file of the table."""

    key: PartitionKey
    model_prefix: str  # the model id, or a prefix of it
    part_name: str  # its key in `ExportSource.parts`, if it is a copy of a part
    is_intact: bool = True
    is_unmanaged: bool = False  # it contains rows that another writer added or modified


@dataclass(frozen=True)
class TableChange:
    added_parts: list[str]  # part names
    removed_paths: list[str]  # paths relative to the table
    retained_paths: list[str]  # paths in the partitions that the run did not read
    replaces_table: bool
    n_partitions: int  # the number of partitions that the run has rows for
    n_other_partitions: int  # the number of other partitions that the table retains


class ExportTable(Protocol):
    path: StoragePath
    files: dict[str, TableFile]  # by relative path
    keys: dict[str, PartitionKey]  # by directory of the export source

    def get_provenance(self, path: str) -> Provenance: ...

    def apply_change(self, change: TableChange, before_commit: Callable[[], None]) -> None:
        """Apply `change` atomically. Any ConfigError is raised before the table is modified."""


def read_provenance(part_path: StoragePath) -> Provenance:
    """Return the provenance in the footer of `part_path`. It is empty if the part is corrupt or predates provenance."""
    try:
        metadata = open_footer(part_path, REPLACE_HINT).metadata.metadata or {}
        predicate = msgspec.json.decode(metadata.get(ROW_PREDICATE_KEY, b""), type=RowPredicate)
    except DataError, msgspec.DecodeError:
        return ()
    return (predicate,) if predicate.input_files else ()


def parse_key(key: Iterable[tuple[str, str | None]]) -> frozenset[tuple[str, Any]]:
    """Return `key` with the values that a reader infers, so that day=1 equals day=01."""
    return frozenset((name, _parse_value(raw_value)) for name, raw_value in key)


def _parse_value(raw_value: str | None) -> Any:
    if raw_value is None:
        return None
    try:
        return parse_partition_value(raw_value, infer_comparison_type({raw_value}))
    except ValueError:  # such as 2026-02-30
        return raw_value


def format_keys(keys: Iterable[PartitionKey]) -> str:
    return format_names((format_partition_directory(dict(key)) or "." for key in dict.fromkeys(keys)), 3)


def require_same_columns(table_path: StoragePath, mismatched_names: list[str]) -> None:
    """Raise ConfigError unless `mismatched_names`, the columns that differ between run and table, is empty."""
    if mismatched_names:
        raise ConfigError(
            f"The partitions that {table_path} would retain differ from this run in the type or presence of the column "
            f"{format_names(mismatched_names)}, so readers would fail. Restore the column's type, select the table's "
            "columns with output.keep, or transform those partitions too, with a less restrictive input.where. "
            f"Or: {REPLACE_HINT}."
        )
