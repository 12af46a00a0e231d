"""Write a Delta log and Iceberg metadata for a benchmark table: python -m benchmarks.logs TABLE_AS_JSON

Each day is one commit. Every file is assigned the column statistics of the first file, which have a realistic size.
"""

import json
import os
import shutil
import sys
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, Schema
from deltalake.transaction import AddAction
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import parquet_file_to_data_file
from pyiceberg.manifest import DataFile
from pyiceberg.typedef import Record

from benchmarks.tables import TableSpec

Commits = list[tuple[int, list[Path]]]


def write_logs(table: TableSpec) -> None:
    def get_day(path: Path) -> int:
        return int(path.parent.name.partition("=")[2] or 0)

    files = sorted(table.path.rglob("*.parquet"), key=lambda path: (get_day(path), path))
    commits = [(day, list(day_files)) for day, day_files in groupby(files, get_day)]
    file_schema = pq.read_schema(files[0])
    data_types = [
        pa.list_(data_type.value_type) if pa.types.is_fixed_size_list(data_type) else data_type
        for data_type in file_schema.types
    ]
    schema = pa.schema(zip(file_schema.names, data_types, strict=True))
    if table.n_days:
        schema = schema.append(pa.field("day", pa.int64()))
    _write_delta_log(table, schema, commits)
    _write_iceberg_metadata(table, schema, commits)


def _write_delta_log(table: TableSpec, schema: pa.Schema, commits: Commits) -> None:
    root = table.path.with_suffix(".delta")
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(table.path, root, copy_function=os.link)
    partition_columns = ["day"] if table.n_days else []
    first_metadata = pq.read_metadata(commits[0][1][0])
    chunks = [first_metadata.row_group(0).column(j) for j in range(min(first_metadata.num_columns, 32))]
    bounds = {chunk.path_in_schema: chunk.statistics for chunk in chunks if "." not in chunk.path_in_schema}
    stats = {
        "minValues": {name: statistics.min for name, statistics in bounds.items()},
        "maxValues": {name: statistics.max for name, statistics in bounds.items()},
        "nullCount": dict.fromkeys(bounds, 0),
    }
    DeltaTable.create(root, Schema.from_arrow(schema), partition_by=partition_columns)
    for day, files in commits:
        partition_values: dict = dict.fromkeys(partition_columns, str(day))
        add_actions: list = []
        for file in files:
            file_stats = json.dumps(stats | {"numRecords": pq.read_metadata(file).num_rows})
            add_actions.append(
                AddAction(
                    str(file.relative_to(table.path)), file.stat().st_size, partition_values, day, True, file_stats
                )
            )
        DeltaTable(root).create_write_transaction(add_actions, "append", Schema.from_arrow(schema), partition_columns)
        if day % 10 == 9:
            DeltaTable(root).create_checkpoint()


def _write_iceberg_metadata(table: TableSpec, schema: pa.Schema, commits: Commits) -> None:
    root = table.path.with_suffix(".iceberg")
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    catalog = SqlCatalog("default", uri=f"sqlite:///{root}/catalog.db", warehouse=str(root))
    catalog.create_namespace("bench")
    iceberg_table = catalog.create_table("bench.rows", schema, str(root))
    mapping = {"schema.name-mapping.default": iceberg_table.schema().name_mapping.model_dump_json()}
    iceberg_table.transaction().set_properties(mapping).commit_transaction()
    first_file = parquet_file_to_data_file(iceberg_table.io, iceberg_table.metadata, str(commits[0][1][0]))
    names = ("content", "file_format", "column_sizes", "value_counts")
    shared_fields = {
        name: getattr(first_file, name) for name in (*names, "null_value_counts", "lower_bounds", "upper_bounds")
    }
    if table.n_days:
        iceberg_table.update_spec().add_identity("day").commit()
    for day, files in commits:
        with iceberg_table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
            for file in files:
                partition = Record(day) if table.n_days else Record()
                size_fields = {
                    "record_count": pq.read_metadata(file).num_rows,
                    "file_size_in_bytes": file.stat().st_size,
                }
                append.append_data_file(
                    DataFile.from_args(file_path=str(file), partition=partition, **size_fields, **shared_fields)
                )
        shutil.copyfile(iceberg_table.metadata_location, root / f"after-{day}.metadata.json")
    shutil.copyfile(iceberg_table.metadata_location, root / "newest.metadata.json")


if __name__ == "__main__":
    write_logs(TableSpec(**json.loads(sys.argv[1])))
