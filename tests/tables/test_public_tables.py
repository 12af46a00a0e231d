"""Test the tables from the delta-rs and duckdb-iceberg test suites, written by Spark, Databricks and others."""

import shutil

import deltalake
import pyarrow as pa
import pytest
from pyiceberg.table import StaticTable

import lda_stage
from lda_stage.config import load_config
from lda_stage.executor.threads import ThreadExecutor
from lda_stage.parquet.reader import ParquetReader
from lda_stage.steps.callbacks import NO_CALLBACKS
from lda_stage.steps.scan import scan_dataset
from lda_stage.tables.opening import open_dataset
from tests.helpers import assert_rejected, get_public_data, make_config
from tests.tables.writers import read_delta_rows, update_manifest_sizes

DEFAULTS_TABLE_PATH = "add_columns_with_defaults/default.db/add_columns_with_defaults"


def read_table_rows(**settings):
    """Return the rows that the reader yields. Most public tables have no label or features, so no model is fitted."""
    config = load_config(make_config(**settings))
    scan = scan_dataset(open_dataset(config.input), config, ThreadExecutor(1, NO_CALLBACKS.progress))
    schema = pa.schema([(name, scan.schema.unify_types(name)) for name in scan.schema.names])
    tables = [batch.table for task in scan.partitions for batch in ParquetReader().read_task(task, schema.names, 1000)]
    return pa.concat_tables(table.select(schema.names).cast(schema) for table in tables)


def assert_same_rows(actual, expected, n_rows):
    assert (actual.column_names, len(actual)) == (expected.column_names, n_rows)
    assert sorted(map(repr, actual.to_pylist())) == sorted(map(repr, expected.to_pylist()))


@pytest.mark.parametrize(
    ("name", "n_rows"),
    [
        ("table-with-dv-small", 8),
        ("table_with_column_mapping", 5),
        ("table_with_partitioning_mapping", 2),
        ("checkpoint-v2-table", 44),
        ("delta-0.8.0-null-partition", 2),
        ("delta-0.8.0-special-partition", 2),
    ],
)
def test_delta_table_rows_match_deltalake(name, n_rows):
    path = str(get_public_data(f"delta/{name}"))
    assert_same_rows(read_table_rows(input__path=path), read_delta_rows(deltalake.DeltaTable(path)), n_rows)


def test_each_version_with_sidecar_checkpoints_matches_deltalake():
    path = str(get_public_data("delta/checkpoint-v2-table"))
    for version in range(1, deltalake.DeltaTable(path).version() + 1):
        expected = read_delta_rows(deltalake.DeltaTable(path, version))
        assert_same_rows(read_table_rows(input__path=path, input__version=version), expected, len(expected))


@pytest.fixture
def iceberg_directory():
    """Copy the Iceberg tables to the working directory, because their metadata contains relative paths."""
    shutil.copytree(get_public_data("iceberg/data"), "data")
    return "data/persistent"


def test_iceberg_table_with_defaults_matches_pyiceberg(iceberg_directory):
    path = f"{DEFAULTS_TABLE_PATH}/metadata/00003-3f1801a5-7dfb-4072-b14a-39cd12f9279b.metadata.json"
    expected = StaticTable.from_metadata(f"{iceberg_directory}/{path}").scan().to_arrow()
    assert_same_rows(read_table_rows(input__path=f"{iceberg_directory}/{path}"), expected, 3)
    shutil.move(iceberg_directory, "moved")
    assert_same_rows(read_table_rows(input__path=f"moved/{path}"), expected, 3)


@pytest.mark.parametrize(
    ("name", "row_count"), [("name_mapping/warehouse_1/mydb/t1", 10_000), ("hive_partitioned_table", 6)]
)
def test_iceberg_table_with_replaced_files_matches_pyiceberg_once_sizes_are_corrected(
    iceberg_directory, name, row_count
):
    """The data files of these tables do not have the sizes that their manifests record."""
    path = f"{iceberg_directory}/{name}"
    table = StaticTable.from_metadata(path)
    expected = table.scan().to_arrow()
    assert_rejected(3, "bytes, but its table's log records", input__path=path)
    update_manifest_sizes(table)
    assert_same_rows(read_table_rows(input__path=path), expected, row_count)


def test_unsupported_iceberg_tables_are_rejected_with_cause(iceberg_directory):
    assert_rejected(3, "equality deletes", input__path=f"{iceberg_directory}/equality_deletes/warehouse/mydb/mytable")
    message = assert_rejected(
        3,
        "which metadata file is current",
        command=lda_stage.plan,
        input__path=f"{iceberg_directory}/{DEFAULTS_TABLE_PATH}",
    )
    assert len(read_table_rows(input__path=message.rpartition(" ")[2])) == 3
