"""Test that files are validated against the table's log, and that a copied table is read from the copy."""

import os
import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.helpers import assert_rejected, run_job, snapshot_files, write_parquet
from tests.tables.writers import Delta, Iceberg, make_day_rows, rewrite_manifest

RECORD_COUNT_INDEX = 4  # This indexes the data_file record of a version 2 manifest entry.


def test_overwritten_file_is_rejected_and_output_is_unchanged(table_class):
    source_table = table_class(make_day_rows(1), ["day"])
    source_table.append(make_day_rows(2))
    source_table.run()
    runs_before = snapshot_files("out/runs")
    path = source_table.list_files()[0]
    logged_size = path.stat().st_size
    pq.write_table(pq.ParquetFile(path).read(), path, row_group_size=7)
    assert_rejected(
        3, path.name, f"has {path.stat().st_size:,} bytes", f"records {logged_size:,}", **source_table.settings
    )
    assert snapshot_files("out/runs") == runs_before


def test_delta_row_count_is_checked_if_log_has_one():
    source_table = Delta(make_day_rows(1), mapping=None)
    add_action = source_table.read_actions("add")[0]
    source_table.commit({"add": add_action | {"stats": '{"numRecords": 121}'}})
    assert_rejected(3, "has 120 rows", "records 121")
    source_table.commit({"add": add_action | {"stats": None}})
    assert source_table.run().rows["read"] == 120


@pytest.mark.parametrize(("manifest_index", "actual_count"), [(0, 2), (1, 120)], ids=["deletes", "data"])
def test_iceberg_row_count_is_checked(manifest_index, actual_count):
    source_table = Iceberg(make_day_rows(1))
    source_table.mark_rows_deleted([1001, 1002])
    manifest = source_table.table.current_snapshot().manifests(source_table.table.io)[manifest_index]
    rewrite_manifest(manifest.manifest_path, lambda entry: entry[4].__setitem__(RECORD_COUNT_INDEX, 500))
    assert_rejected(3, f"has {actual_count} rows", "records 500", **source_table.settings)


def test_overwritten_position_delete_file_is_rejected():
    source_table = Iceberg(make_day_rows(1))
    path = source_table.mark_rows_deleted([1001, 1002])
    pq.write_table(pq.read_table(path)[:1], path)
    assert_rejected(3, path.name, "bytes", **source_table.settings)


@pytest.mark.parametrize("delete_format", ["parquet", "puffin"])
@pytest.mark.parametrize("is_named_by_root", [False, True])
def test_copied_iceberg_table_is_read_from_copy(delete_format, is_named_by_root):
    source_table = Iceberg(make_day_rows(1), ["day"])
    source_table.mark_rows_deleted([1001, 1002], delete_format)
    metadata_name = Path(source_table.table.metadata_location).name
    Path("in/metadata/version-hint.text").write_text(metadata_name)
    shutil.copytree("in", "copy")
    for path in Path("in").rglob("*.*"):
        path.write_bytes(b"corrupt")
    input_path = "copy" if is_named_by_root else f"copy/metadata/{metadata_name}"
    assert run_job(input__path=input_path).rows["read"] == 118


def test_incomplete_copy_does_not_fall_back_to_original():
    source_table = Iceberg(make_day_rows(1))
    input_path = f"copy/metadata/{Path(source_table.table.metadata_location).name}"
    shutil.copytree("in", "copy")
    shutil.rmtree("copy/data")
    assert_rejected(5, os.path.abspath("copy/data"), input__path=input_path)
    Path("copy/metadata", Path(source_table.table.current_snapshot().manifest_list).name).unlink()
    assert_rejected(3, os.path.abspath("copy/metadata"), f"from {os.path.abspath('in')}:", input__path=input_path)


def test_copy_with_custom_metadata_directory_and_external_file():
    source_table = Iceberg(make_day_rows(1), **{"write.metadata.path": os.path.abspath("in/log/iceberg")})
    write_parquet(make_day_rows(2), "in-external/part.parquet")
    source_table.table.add_files([os.path.abspath("in-external/part.parquet")])
    shutil.move("in", "moved")
    assert (
        run_job(input__path=f"moved/log/iceberg/{Path(source_table.table.metadata_location).name}").rows["read"] == 240
    )


def test_symbolic_link_and_single_metadata_file_refer_to_original():
    metadata_path = Path(Iceberg(make_day_rows(1)).table.metadata_location)
    model_id = run_job(input__path=str(metadata_path)).model_id
    os.symlink("in", "link")
    shutil.copy(metadata_path, "pinned.metadata.json")
    for input_path in (f"link/metadata/{metadata_path.name}", "pinned.metadata.json"):
        assert run_job(input__path=input_path).model_id == model_id


@pytest.mark.parametrize(
    "uri", ["sqlite:///typo.db", "sqlite+pysqlite:///typo.db?timeout=1", "sqlite:///file:typo.db?uri=true"]
)
@pytest.mark.parametrize("is_in_environment", [False, True])
def test_missing_sqlite_catalog_is_not_created(uri, is_in_environment, monkeypatch):
    if is_in_environment:
        monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", uri)
    catalog = {"name": "lake"} if is_in_environment else {"uri": uri}
    settings = {"input__path": None, "input__table": "lake.events", "input__catalog": catalog}
    assert_rejected(2, os.path.abspath("typo.db"), "does not exist", **settings)
    assert not list(Path().glob("*typo*"))


def test_sqlite_catalog_can_be_named_by_file_uri():
    source_table = Iceberg(make_day_rows(1))
    assert source_table.run(input__catalog={"uri": "sqlite:///file:catalog.db?mode=ro&uri=true"}).rows["read"] == 120


def test_delta_input_without_writable_temporary_directory_exits_2(monkeypatch):
    Delta(make_day_rows(1))
    monkeypatch.setattr(tempfile, "tempdir", None)
    # Permissions do not restrict root, so the candidate is a directory that does not exist.
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: [os.path.abspath("missing")])
    assert_rejected(2, "TMPDIR")
