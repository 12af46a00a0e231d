"""Immutable descriptions of an input in any format: the dataset, its partitions, fragments and file splits."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from lda_stage.arrow.class_labels import ClassNames, CodeMaps, format_leaf_name, get_class_names
from lda_stage.arrow.column_metadata import ColumnMetadata
from lda_stage.arrow.structs import StructField, get_struct_fields
from lda_stage.filesystem import FileInfo, StoragePath

UNNAMED_INDEX = "__index_level_0__"  # the column in which pandas stores an unnamed index


@dataclass(frozen=True)
class SourceInfo:
    format: str = "parquet"  # "parquet", "delta" or "iceberg"
    version: int | None = None  # a Delta version, or an Iceberg snapshot id


@dataclass(frozen=True)
class DeclaredColumn:
    """A column declaration in a table's log. A file may store it under another name or type, or omit it."""

    name: str
    type: pa.DataType
    field_id: int | None  # identifies the column in a file that has field ids
    stored_names: tuple[str, ...]  # identify the column in a file without field ids
    children: tuple[DeclaredColumn, ...] = ()  # a struct's fields, a list's element, or a map's key and value
    default: Any = None  # the value in a file that omits the column
    ignores_case: bool = False


@dataclass(frozen=True)
class Operand:
    """The type of a column that a predicate references."""

    type: pa.DataType
    is_partition_key: bool = False  # a Hive key of plain files, which can also be compared as its directory value
    inferred_sql_type: str | None = None  # for a string key, the SQL type that all its values parse as

    def __str__(self) -> str:
        return self.inferred_sql_type.lower() if self.inferred_sql_type else str(self.type)


@dataclass(frozen=True, slots=True)
class Partition:
    directory: str  # such as "year=2026/month=12", in both the input and the output; empty without keys
    values: dict[str, Any]  # the columns that are constant in the partition: the keys, and in a table possibly others
    time_ranges: tuple[tuple[str, int, int], ...] = ()  # (column name, minimum, maximum), in the column's time unit


class FileExtent(NamedTuple):
    """The size in bytes and the row count that a table's log records for a file."""

    size: int
    row_count: int | None  # optional in a Delta log


@dataclass(frozen=True, slots=True)
class DeletionVector:
    """A bitmap of a file's deleted rows."""

    source: StoragePath | bytes  # the file that contains the bitmap, or the inline bitmap
    offset: int
    size: int
    n_rows: int


@dataclass(frozen=True, slots=True)
class PositionDeletes:
    """Parquet files that list the deleted rows of a data file, and possibly those of other data files."""

    paths: tuple[StoragePath, ...]
    data_path: str  # the data file's path as the delete files record it
    logged_extents: tuple[FileExtent, ...] = ()  # one for each of `paths`


@dataclass(frozen=True, slots=True)
class Fragment:
    """One Parquet file of an input."""

    file_info: FileInfo  # from `create_unlisted_file_info` if only a log has named the file
    partition: Partition
    columns: tuple[DeclaredColumn, ...] = ()  # the table's columns; empty for a plain file
    deletes: tuple[DeletionVector | PositionDeletes, ...] = ()
    logged_extent: FileExtent | None = None  # None for a plain file
    table_root: StoragePath | None = None  # of its Delta or Iceberg table

    @property
    def is_unlisted(self) -> bool:
        return not self.file_info.version


def create_unlisted_file_info(path: StoragePath) -> FileInfo:
    """Return a placeholder for a file listed in a log, whose size and version are not known yet."""
    return FileInfo(path, 0, "", 0.0)


@dataclass(frozen=True)
class Dataset:
    """An input at one version, before any of its Parquet files is opened."""

    partition_keys: dict[str, pa.DataType]
    fragments: list[Fragment]  # grouped by partition, in input order
    columns: tuple[DeclaredColumn, ...] = ()
    source_info: SourceInfo = SourceInfo()
    partition_columns: tuple[str, ...] = ()  # the table columns that partition any file; a superset of the keys
    log_bytes: int = 0  # the estimated memory used to read the table's log
    inferred_key_types: dict[str, str] = field(default_factory=dict)  # `Operand.inferred_sql_type`, by key
    incomplete_directories: tuple[StoragePath, ...] = ()  # those whose writer is running or has failed

    @property
    def operands(self) -> dict[str, Operand]:
        """The columns whose types are known before any file is opened."""
        keys = {
            name: Operand(data_type, is_partition_key=True, inferred_sql_type=self.inferred_key_types.get(name))
            for name, data_type in self.partition_keys.items()
        }
        return keys | {column.name: Operand(column.type) for column in self.columns}


@dataclass(frozen=True)
class FileSchema:
    """A file's columns, under the names that a config uses. Files with equal columns share one instance."""

    digest: bytes
    schema: pa.Schema = field(compare=False)
    leaf_indices: dict[str, list[int]] = field(compare=False)  # each stored column's Parquet leaf columns
    index_columns: frozenset[str] = field(compare=False)  # a pandas index
    column_metadata: dict[str, ColumnMetadata] = field(default_factory=dict, compare=False)
    # The name of a pandas RangeIndex, which is in `schema` but is not stored.
    range_index_name: str | None = field(default=None, compare=False)
    is_written_by_spark: bool = field(default=False, compare=False)
    # The footer metadata that declares the calendar of dates, which the output files must repeat.
    calendar_metadata: tuple[tuple[bytes, bytes], ...] = field(default=(), compare=False)
    stored_names: dict[str, str] = field(default_factory=dict, compare=False)  # the stored name, where it differs
    # In a table: the columns that the file stores in another type, and those that are not read from it.
    cast_columns: dict[str, DeclaredColumn] = field(default_factory=dict, compare=False)
    constant_columns: dict[str, DeclaredColumn] = field(default_factory=dict, compare=False)
    column_errors: dict[str, str] = field(default_factory=dict, compare=False)  # an error message, raised on use
    code_maps: dict[str, CodeMaps] = field(default_factory=dict, compare=False)  # for Hugging Face class codes
    conversion_digest: bytes = b""  # of a plain file's `stored_names` and `code_maps`, which depend on other files

    @cached_property
    def fields(self) -> dict[str, StructField]:
        return get_struct_fields(self.schema)

    @cached_property
    def class_names(self) -> ClassNames:
        """The class names of each Hugging Face ClassLabel, by leaf column name."""
        return {
            format_leaf_name(name, path): class_names
            for name, metadata in self.column_metadata.items()
            for path, class_names in get_class_names(metadata.huggingface).items()
        }

    def has_column(self, name: str) -> bool:
        """Return whether `name` is a stored column, a struct field or the pandas RangeIndex."""
        return name in self.leaf_indices or name == self.range_index_name or name in self.fields

    def get_type(self, name: str) -> pa.DataType:
        """Return the type of a column or a struct field."""
        return self.fields[name].type if name in self.fields else self.schema.field(name).type

    def find_parent(self, name: str) -> str | None:
        """Return the stored column or struct field that the dotted `name` is nested in, if `name` itself is absent."""
        if "." not in name or self.has_column(name):
            return None
        while name := name.rpartition(".")[0]:
            if self.has_column(name):
                return name
        return None

    def get_top_level_columns(self, names: Iterable[str]) -> list[str]:
        """Return the top-level column of each of `names`. For a struct field, this is its outermost struct."""
        return [
            name if name in self.leaf_indices or name not in self.fields else self.fields[name].path[0]
            for name in names
        ]


class LargeChunk(NamedTuple):
    """A large column chunk, which contains the values of one leaf column in one row group."""

    leaf_index: int
    row_group_index: int
    size: int  # bytes, decompressed
    is_string: bool


@dataclass(frozen=True, slots=True)
class FileSplit:
    """Consecutive row groups of a fragment, with the metadata from the file's footer."""

    fragment: Fragment
    file_schema: FileSchema
    row_group_sizes: tuple[int, ...]  # the row count of each row group in the file
    row_groups: range
    footer_hash: bytes
    footer_bytes: int
    is_recent: bool  # modified so recently that a rewrite could have the same timestamps
    may_have_checksums: bool
    group_deletes: tuple[tuple[int, int, bytes], ...] = ()  # (row group index, deleted row count, hash of the rows)
    range_index: range | None = None  # the values of the pandas RangeIndex, for the entire file
    large_chunks: tuple[LargeChunk, ...] = ()
    has_slow_codec: bool = False  # the first column is compressed with gzip or brotli

    @property
    def file_info(self) -> FileInfo:
        return self.fragment.file_info

    @property
    def identity(self) -> tuple[Any, ...]:
        """The values that determine this split's rows, for cache keys."""
        file_info = self.file_info
        contents = (file_info.size, file_info.version, self.footer_hash, self.file_schema.conversion_digest)
        return file_info.path.location, *contents, self.row_groups, *self.selected_group_deletes

    def replace_file_schema(self, replacements: dict[FileSchema, FileSchema]) -> FileSplit:
        return replace(self, file_schema=replacements[self.file_schema]) if self.file_schema in replacements else self

    @property
    def selected_group_deletes(self) -> list[tuple[int, int, bytes]]:
        """The items of `group_deletes` for this split's row groups."""
        return [deletes for deletes in self.group_deletes if deletes[0] in self.row_groups]

    @property
    def n_live_rows(self) -> int:
        return self.n_rows - sum(count for _, count, _ in self.selected_group_deletes)

    @property
    def n_rows(self) -> int:
        """The number of stored rows. It includes deleted rows, which are decoded too."""
        return sum(self.row_group_sizes[self.row_groups.start : self.row_groups.stop])

    @property
    def first_row(self) -> int:
        return sum(self.row_group_sizes[: self.row_groups.start])

    @property
    def is_entire_file(self) -> bool:
        return len(self.row_groups) == len(self.row_group_sizes)

    @property
    def n_bytes(self) -> int:
        """The file's size in bytes, scaled by the fraction of its rows that are in this split."""
        if self.is_entire_file:
            return self.file_info.size
        return self.file_info.size * self.n_rows // sum(self.row_group_sizes)
