"""Checking that polars, pyarrow and DuckDB can read a plain table whose partitions come from different runs."""

from collections import defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lda_stage.arrow import types
from lda_stage.export.change import REPLACE_HINT, ExportSource, require_same_columns
from lda_stage.filesystem import StoragePath
from lda_stage.parquet.metadata import open_footer

ColumnTypes = dict[str, list[Any]]  # an all-null column without a type has an empty list


def require_readable_schema(table_path: StoragePath, retained_paths: list[str], source: ExportSource) -> None:
    """Raise ConfigError unless the retained partitions and the parts of `source` have compatible schemas.

    Readers use the schema of the first file by path. Every other file must have its columns, in its types or untyped.
    """
    # This selects the first file of each partition.
    first_paths = {path.rpartition("/")[0]: path for path in sorted(retained_paths, reverse=True)}

    def read_column_types(path: str) -> ColumnTypes:
        return _get_column_types(open_footer(table_path / path, REPLACE_HINT))

    paths = list(first_paths.values())
    schemas = dict(zip(paths, table_path.map_concurrently(read_column_types, paths), strict=True))
    schemas[min(source.parts)] = _get_column_types(source.footer)
    expected = schemas[min(schemas)]
    mismatches: set[str] = set()
    for actual in schemas.values():
        mismatches |= actual.keys() ^ expected.keys()
        mismatches |= {name for name, leaves in actual.items() if leaves and leaves != expected.get(name)}
    require_same_columns(table_path, sorted(mismatches))


def _get_column_types(footer: Any) -> ColumnTypes:
    """Return the Parquet types, and the Arrow attributes that polars compares. It equates all Arrow string types."""
    schema = pq.ParquetSchema(footer.metadata)
    column_types: dict[str, list[object]] = defaultdict(list)
    for index, path in enumerate(footer.column_paths):
        leaf = schema.column(index)
        column_types[path[0]].append((*path, leaf.physical_type, str(leaf.logical_type)))
    for column in footer.schema_arrow:
        for leaf_type in types.get_leaf_types(column.type).values():
            column_types[column.name].append((pa.types.is_dictionary(leaf_type), getattr(leaf_type, "tz", None)))
        column_types[column.name].append(getattr(column.type, "list_size", None))
        if column.type == pa.null():
            column_types[column.name] = []
    return dict(column_types)
