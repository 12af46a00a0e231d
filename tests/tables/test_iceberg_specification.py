"""Test the rules in the sections "Scan Planning" and "Column Projection" of the Iceberg specification."""

import os
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.transforms import DayTransform
from pyiceberg.typedef import Record

from tests.helpers import assert_rejected, read_output, replace_column, write_parquet
from tests.tables.compare import assert_matches_plain_parquet
from tests.tables.writers import Iceberg, make_day_rows, rewrite_manifest

# These are field indices in a version 2 manifest entry.
STATUS_INDEX = 0
SEQUENCE_NUMBER_INDEX = 2


def commit_equality_delete(source_table, spec_id, *partition):
    delete_file = DataFile.from_args(
        3,
        content=DataFileContent.EQUALITY_DELETES,
        file_path=os.path.abspath("equality.parquet"),
        file_format=FileFormat.PARQUET,
        partition=Record(*partition),
        record_count=1,
        file_size_in_bytes=1,
        equality_ids=[1],
    )
    source_table.commit_deletes({spec_id: [delete_file]})


def get_manifest_path(source_table, index):
    """Return the path of the manifest at `index`, where the newest manifest has index 0."""
    return source_table.table.current_snapshot().manifests(source_table.table.io)[index].manifest_path


def set_sequence_number(manifest_path, sequence_number, status=1):
    def update_entry(entry):
        entry[STATUS_INDEX] = status
        entry[SEQUENCE_NUMBER_INDEX] = sequence_number

    rewrite_manifest(manifest_path, update_entry)


def import_file(source_table, rows, name, *partition):
    """Commit a file without field ids or metrics, as the migration of a Hive table does."""
    write_parquet(rows, name)
    data_file = DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=os.path.abspath(name),
        file_format=FileFormat.PARQUET,
        partition=Record(*partition),
        record_count=len(rows),
        file_size_in_bytes=os.path.getsize(name),
    )
    data_file.spec_id = source_table.table.spec().spec_id
    name_mapping = source_table.table.schema().name_mapping.model_dump_json()
    with source_table.table.transaction() as transaction:
        transaction.set_properties({"schema.name-mapping.default": name_mapping})
        with transaction.update_snapshot().fast_append() as append:
            append.append_data_file(data_file)


def test_equality_delete_applies_only_to_lower_sequence_numbers():
    source_table = Iceberg(make_day_rows(1))
    commit_equality_delete(source_table, 0)
    assert_rejected(3, "equality deletes", "equality.parquet", **source_table.settings)
    set_sequence_number(get_manifest_path(source_table, 0), 1)
    assert source_table.run().rows["read"] == 120


def test_equality_delete_applies_to_its_partition_or_globally():
    source_table = Iceberg(make_day_rows(1), ["day"])
    commit_equality_delete(source_table, 1, 2)
    source_table.append(make_day_rows(2))
    assert source_table.run().rows["read"] == 240
    snapshot_id = source_table.version
    for spec_id, *partition in [(1, 2), (0,)]:
        commit_equality_delete(source_table, spec_id, *partition)
        assert_rejected(3, "equality deletes", **source_table.settings)
        source_table.table.manage_snapshots().rollback_to_snapshot(snapshot_id).commit()


@pytest.mark.parametrize(("sequence_number", "row_count"), [(0, 120), (1, 119)])
def test_position_delete_applies_to_equal_sequence_number(sequence_number, row_count):
    source_table = Iceberg(make_day_rows(1))
    source_table.mark_rows_deleted([1001])
    set_sequence_number(get_manifest_path(source_table, 0), sequence_number)
    assert source_table.run().rows["read"] == row_count


def test_existing_entry_does_not_inherit_sequence_number():
    source_table = Iceberg(make_day_rows(1))
    set_sequence_number(get_manifest_path(source_table, 0), None, status=0)
    assert source_table.run().rows["read"] == 120
    source_table.mark_rows_deleted([1001])
    assert_rejected(3, "no sequence number", **source_table.settings)


def test_deletion_vector_supersedes_position_delete_files():
    source_table = Iceberg(make_day_rows(1))
    superseded_path = source_table.mark_rows_deleted([1001])
    source_table.mark_rows_deleted([1001, 1002], "puffin")
    superseded_path.unlink()
    assert source_table.run().rows["read"] == 118


def test_deletes_apply_to_double_partition_that_pyiceberg_has_rounded():
    rows = make_day_rows(1, rate=[0.1] * 120)
    source_table = Iceberg(rows[:0], ["rate"])
    import_file(source_table, rows, "a.parquet", 0.1)
    source_table.mark_rows_deleted([1000])  # This copies the partition tuple, which pyiceberg rounds to float32.
    assert_matches_plain_parquet(source_table, rows[1:])


@pytest.mark.parametrize("values", [(0.1, 1e300), (0.1, 0.1 + 1e-12), (7, None), ("a", "b")])
def test_column_absent_from_file_takes_exact_partition_value(values):
    rows = make_day_rows(1, key=[values[0]] * 60 + [values[1]] * 60)
    source_table = Iceberg(rows[:0], ["key"])
    import_file(source_table, rows[:60].drop_columns("key"), "a.parquet", values[0])
    import_file(source_table, rows[60:].drop_columns("key"), "b.parquet", values[1])
    assert_matches_plain_parquet(source_table, rows)
    assert assert_matches_plain_parquet(source_table, rows, input__where=f"key = {values[0]!r}").rows["read"] == 60


def test_struct_field_absent_from_file_takes_partition_value():
    rows = make_day_rows(1, site=[{"floor": 3, "region": region} for region in ["eu"] * 60 + ["us"] * 60])
    source_table = Iceberg(rows[:0], ["site.region"])
    stored_rows = replace_column(rows, "site", pa.array([{"floor": 3}] * 120))
    import_file(source_table, stored_rows[:60], "a.parquet", "eu")
    import_file(source_table, stored_rows[60:], "b.parquet", "us")
    assert_matches_plain_parquet(source_table, rows)


def test_name_mapping_finds_columns_without_ids_beside_columns_with_ids():
    rows = make_day_rows(1)
    source_table = Iceberg(rows[:0])
    id_index = rows.schema.get_field_index("id")
    field_id = str(source_table.table.schema().find_field("id").field_id)
    schema = rows.schema.set(id_index, rows.schema.field("id").with_metadata({"PARQUET:field_id": field_id}))
    import_file(source_table, pa.table(rows.columns, schema=schema), "a.parquet")
    assert_matches_plain_parquet(source_table, rows)


@pytest.mark.parametrize(
    ("key", "partition_field", "has_statistics", "predicate"),
    [
        ([1] * 90 + [None] * 30, "key", True, "key IS NULL"),
        ([1] * 90 + [None] * 30, "key", True, "key = 1"),
        ([1] * 60 + [2] * 60, "key", False, "key = 2"),
        (np.float32([1] * 90 + [np.nan] * 30), "key", True, "key = 1"),
        ([datetime(2026, 12, 1)] * 90 + [None] * 30, ("key", DayTransform()), True, "key > '2026-01-01'"),
    ],
    ids=["null", "value", "no_statistics", "nan", "day_transform"],
)
def test_add_files_partition_value_is_not_applied_to_other_rows(key, partition_field, has_statistics, predicate):
    rows = make_day_rows(1, key=key)
    source_table = Iceberg(rows[:0], [partition_field])
    pq.write_table(rows, "a.parquet", write_statistics=has_statistics)
    source_table.table.add_files([os.path.abspath("a.parquet")])
    assert assert_matches_plain_parquet(source_table, rows, input__where=predicate).rows["read"] < 120
    source_table.run()
    assert read_output()["key"].null_count == rows["key"].null_count


def test_add_files_with_uniform_values_keeps_output_partitions():
    rows = make_day_rows(1, key=[1] * 60 + [None] * 60)
    source_table = Iceberg(rows[:0], ["key"])
    write_parquet(rows[:60], "a.parquet")
    write_parquet(rows[60:], "b.parquet")
    source_table.table.add_files([os.path.abspath("a.parquet"), os.path.abspath("b.parquet")])
    assert_matches_plain_parquet(source_table, rows)
    assert len(list(Path("out/current/data").glob("key=*"))) == 2
