import gzip
import json
import os
import re
import shutil
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest
from pyiceberg import manifest as manifests
from pyiceberg import transforms
from pyiceberg.typedef import Record

from lda_stage.parquet import splits
from lda_stage.tables.snapshot import parse_log_location
from tests.helpers import (
    ROOT,
    assert_rejected,
    read_manifest,
    read_output,
    run_cli,
    run_job,
    snapshot_files,
    write_config,
    write_parquet,
)
from tests.tables.compare import assert_matches_plain_parquet
from tests.tables.writers import Iceberg, make_day_rows

START = datetime(2026, 11, 29, tzinfo=UTC)


@pytest.fixture
def source_table():
    source_table = Iceberg(make_day_rows(1), ["day"])
    source_table.append(make_day_rows(2))
    return source_table


@pytest.mark.parametrize("storage", ["parquet", "puffin"])
def test_position_deletes_and_deletion_vectors_match_pyiceberg(source_table, storage):
    source_table.append(make_day_rows(2, first_id=5000))
    source_table.mark_rows_deleted([1000, *range(2010, 2030), 5119], storage)
    if storage == "parquet":  # A data file can have many position delete files, but only one deletion vector.
        source_table.mark_rows_deleted([1000, 1001], storage)
    assert assert_matches_plain_parquet(source_table).rows["read"] == 338 - (storage == "parquet")


def test_deletes_do_not_apply_to_file_added_later():
    rows = make_day_rows(1)
    write_parquet(rows, "added.parquet")
    source_table = Iceberg(rows[:0])
    source_table.table.add_files([os.path.abspath("added.parquet")])
    source_table.mark_rows_deleted([1001])
    source_table.table.delete()
    source_table.table.add_files([os.path.abspath("added.parquet")])
    assert_matches_plain_parquet(source_table, rows)


def test_files_without_field_ids_follow_column_rename():
    rows = make_day_rows(1, name=pa.array(["a", "b"] * 60, pa.large_string()))
    write_parquet(rows, "added.parquet")
    source_table = Iceberg(rows[:0])
    source_table.table.add_files([os.path.abspath("added.parquet")])
    source_table.rename_column("x0", "x9")
    assert_matches_plain_parquet(source_table, rows.rename_columns({"x0": "x9"}))
    source_table.table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    assert_rejected(3, "added.parquet", "no name mapping", **source_table.settings)


def test_format_version_1_is_read():
    source_table = Iceberg(make_day_rows(1), ["day"], **{"format-version": "1"})
    source_table.partition_by("label")
    source_table.append(make_day_rows(2))
    assert_matches_plain_parquet(source_table)


def test_output_uses_common_partition_fields_and_all_fields_prune(source_table):
    source_table.partition_by("label", "day")
    source_table.append(make_day_rows(3))
    assert_matches_plain_parquet(source_table)
    assert sorted(os.listdir("out/current/data")) == ["_SUCCESS", "day=1", "day=2", "day=3"]
    assert source_table.run("plan", input__where="label < 2").files == 4
    assert_matches_plain_parquet(source_table, input__where="label < 2")


def make_hourly_rows(n_hours, zone=UTC):
    """Return rows at the first and last microsecond of each of `n_hours` hours, and six rows with a null time."""
    times = [START + timedelta(hours=i // 2, microseconds=(i % 2) * 3_599_999_999) for i in range(2 * n_hours)]
    return make_day_rows(0, len(times) + 6, at=[timestamp.replace(tzinfo=zone) for timestamp in times] + [None] * 6)


@pytest.mark.parametrize(
    ("predicate", "n_files"),
    [
        ("at >= '2026-12-01'", 2),
        ("at > '2026-12-01'", 2),
        ("at < '2026-12-01'", 2),
        ("at <= '2026-12-01'", 3),
        ("'2026-12-01 23:59:59.999999' < at", 1),
        ("at BETWEEN '2026-11-30 06:00' AND '2026-11-30 18:00'", 1),
        ("at NOT BETWEEN '2026-11-30 06:00' AND '2026-11-30 18:00'", 4),
        ("at != '2026-11-30 06:00'", 4),
        ("at >= '2026-12-02 01:00+01:00' OR at IS NULL", 5),
        ("at >= '2026-11-30' AND at < '2026-12-01' AND id > 50", 1),
        ("CAST(at AS DATE) = '2026-12-01'", 1),
        ("CAST(at AS DATE) != '2026-12-01'", 3),
        ("at::date BETWEEN '2026-11-30' AND '2026-12-01'", 2),
        ("DATE_PART('month', at) = 12", 4),
    ],
)
@pytest.mark.parametrize("zone", [UTC, None])
@pytest.mark.slow
def test_day_transform_prunes_by_source_column(predicate, n_files, zone):
    rows = make_hourly_rows(96, zone)
    source_table = Iceberg(rows, [("at", transforms.DayTransform())])
    assert_matches_plain_parquet(source_table, rows, input__where=predicate)
    assert read_manifest()["input"]["files"] == n_files


@pytest.mark.parametrize(
    ("transform", "is_date", "n_files"),
    [("year", False, 1), ("month", False, 1), ("hour", False, 24), ("month", True, 1), ("day", True, 1)],
)
def test_year_month_and_hour_transforms_prune(transform, is_date, n_files):
    rows = make_hourly_rows(72)
    rows = rows.set_column(rows.num_columns - 1, "at", rows["at"].cast(pa.date32())) if is_date else rows
    source_table = Iceberg(rows, [("at", transforms.parse_transform(transform))])
    assert_matches_plain_parquet(source_table, rows, input__where="at >= '2026-12-01'")
    assert read_manifest()["input"]["files"] == n_files


def test_sliding_window_accumulates_only_new_day(monkeypatch):
    rows = make_hourly_rows(120)
    opened_fragments = []
    original_function = splits.read_footers
    source_table = Iceberg(rows[:192], [("at", transforms.DayTransform())])
    source_table.run("fit", input__where="at >= '2026-11-30'", checks__min_partitions=3)
    source_table.append(rows[192:])
    monkeypatch.setattr(
        splits, "read_footers", lambda fragments: opened_fragments.extend(fragments) or original_function(fragments)
    )
    source_table.run("fit", input__where="at >= '2026-12-01'")
    assert (read_manifest("out/fitted")["tasks"]["accumulated"], len(opened_fragments)) == (1, 3)


def test_bucket_truncate_and_pre_epoch_partitions_are_read():
    rows = make_day_rows(1, name=["abc", "abd", "x"] * 40, born=[date(1969, 12, 31), date(1970, 1, 1)] * 60)
    partition_fields = [("id", transforms.BucketTransform(2)), ("name", transforms.TruncateTransform(2))]
    source_table = Iceberg(rows, [*partition_fields, ("born", transforms.MonthTransform())])
    assert_matches_plain_parquet(source_table, input__where="name != 'abc' AND born < '1970-01-01' OR id > 1100")
    assert read_output().column_names[:5] == ["id", "label", "day", "name", "born"]


def test_root_path_requires_version_hint_and_metadata_path_does_not(source_table):
    model_id = source_table.run().model_id
    metadata_path = Path(source_table.table.metadata_location)
    assert_rejected(3, "which metadata file is current", "input.table", metadata_path.name)
    assert run_job(input__path=str(metadata_path)).model_id == model_id
    Path("in/metadata/v9.metadata.json").write_text("the hint lags behind the commit of v10")
    for name in ("v10.gz.metadata.json", "v11.metadata.json.gz"):
        Path("in/metadata", name).write_bytes(gzip.compress(metadata_path.read_bytes()))
        for hint in ("9\r\n", metadata_path.name, metadata_path.name.removesuffix(".metadata.json")):
            Path("in/metadata/version-hint.text").write_text(hint)
            assert run_job().status == "up_to_date"
    for hint in ("", "4"):
        Path("in/metadata/version-hint.text").write_text(hint)
        assert_rejected(3, "version-hint.text")


def test_moved_table_is_read_by_path_and_missing_from_its_catalog(source_table):
    name = Path(source_table.table.metadata_location).name
    shutil.move("in", "moved")
    assert run_job(input__path=f"moved/metadata/{name}").rows["read"] == 240
    assert_rejected(3, name, **source_table.settings)


@pytest.mark.parametrize("file_type", ["metadata", "manifest list", "manifest"])
def test_corrupt_metadata_is_rejected_and_output_is_unchanged(source_table, file_type):
    source_table.run()
    files_before = snapshot_files("out/runs")
    snapshot = source_table.table.current_snapshot()
    paths = [
        source_table.table.metadata_location,
        snapshot.manifest_list,
        snapshot.manifests(source_table.table.io)[0].manifest_path,
    ]
    file = Path(paths[["metadata", "manifest list", "manifest"].index(file_type)])
    data = file.read_bytes()
    for length in sorted({*np.linspace(0, len(data) - 1, 12).astype(int), *range(len(data) - 200, len(data), 23)}):
        file.write_bytes(data[:length])
        assert_rejected(3, "Restore", **source_table.settings)
    file.unlink()
    assert_rejected(3, file.name, **source_table.settings)
    assert snapshot_files("out/runs") == files_before


def test_manifest_truncated_at_block_boundary_is_rejected(source_table):
    file = Path(source_table.table.current_snapshot().manifests(source_table.table.io)[0].manifest_path)
    data = file.read_bytes()
    file.write_bytes(data[: data.index(data[-16:]) + 16])
    assert_rejected(3, "lists 0 files", **source_table.settings)


def test_equality_deletes_and_non_parquet_files_are_rejected():
    source_table = Iceberg(make_day_rows(1))
    earlier_version = source_table.version
    file_fields = {"partition": Record(), "record_count": 1, "file_size_in_bytes": 9}
    with source_table.table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(
            manifests.DataFile.from_args(content=0, file_path="/a.orc", file_format="ORC", **file_fields)
        )
    assert_rejected(3, "ORC", "a.orc", **source_table.settings)
    file_fields |= {"content": 2, "file_path": "/e.parquet", "file_format": "PARQUET", "equality_ids": [1]}
    source_table.table.manage_snapshots().rollback_to_snapshot(earlier_version).commit()
    source_table.commit_deletes({0: [manifests.DataFile.from_args(3, **file_fields)]})
    assert_rejected(3, "equality deletes", **source_table.settings)
    assert source_table.run(input__version=earlier_version).rows["read"] == 120


def test_catalog_errors_have_exit_code_and_hide_secrets(source_table):
    catalog_bytes = Path("catalog.db").read_bytes()
    for exit_code, expected_message, settings in [
        (3, "Cannot find the table 'lake.event'", {"input__table": "lake.event"}),
        (3, "catalog 'other'", {"input__catalog": source_table.properties | {"name": "other"}}),
        (2, "input.catalog", {"input__catalog": None}),
        (2, "input.catalog", {"input__catalog": {"type": "nosuch"}}),
        (2, "input.catalog", {"input__catalog": {"uri": "sqlite:///no/such/folder.db"}}),
        (5, "Try again", {"input__catalog": {"uri": "postgresql://me:hunter22@127.0.0.1:9/db"}}),
        (5, "Try again", {"input__catalog": {"uri": "http://127.0.0.1:9", "token": "hunter22"}}),
        (2, "Set only one", {"input__path": "in"}),
        (2, "input.catalog requires input.table", {"input__path": "in", "input__table": None}),
    ]:
        assert "hunter22" not in assert_rejected(exit_code, expected_message, **source_table.settings | settings)
    assert Path("catalog.db").read_bytes() == catalog_bytes


def test_catalog_properties_are_redacted(source_table):
    properties = source_table.properties | {"s3.secret-access-key": "hunter22", "s3.connect-timeout": 60, "echo": False}
    process = run_cli("run", write_config(**source_table.settings | {"input__catalog": properties}))
    assert (process.returncode, "hunter22" in process.stderr) == (0, False), process.stderr
    assert set(read_manifest()["config"]["input"]["catalog"].values()) == {"***"}
    assert "hunter22" not in json.dumps(read_manifest())


def test_documented_example_runs(source_table):
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/delta-and-iceberg.md").read_text(), re.DOTALL)
    Path("job.yaml").write_text(example)
    assert run_cli("run", "job.yaml").returncode == 0
    assert len(read_output("build/lda/current")) == 240


@pytest.mark.parametrize(("value", "data_type"), [(np.nan, pa.float32()), (UUID(int=7).bytes, pa.uuid())])
def test_deletes_apply_in_nan_and_uuid_partitions(value, data_type):
    rows = make_day_rows(1, k=pa.array([value] * 120, data_type))
    source_table = Iceberg(rows)
    file = next(iter(source_table.table.scan().plan_files())).file
    source_table.table.delete()
    source_table.partition_by("k")
    file[3] = Record(value)
    file.spec_id = source_table.table.spec().spec_id
    with source_table.table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)
    source_table.mark_rows_deleted([1005])
    assert (
        source_table.run(input__where="k IS NULL" if data_type == pa.float32() else f"k = '{UUID(int=7)}'").rows["read"]
        == 119
    )
    assert data_type == pa.float32() or read_output()["k"] == rows["k"][1:]


@pytest.mark.parametrize("bound_length", [None, 9, 10_000])
def test_position_deletes_apply_with_full_or_truncated_path_bounds(source_table, bound_length):
    """Equal bounds identify one data file. A writer that truncates the bounds increments the upper bound."""
    source_table.append(make_day_rows(2, first_id=5000))
    source_table.mark_rows_deleted([1001, 2001, 5001], bound_length=bound_length)
    assert assert_matches_plain_parquet(source_table).rows["read"] == 357


def test_new_partition_column_stops_matching_patterns_even_if_its_files_are_pruned():
    source_table = Iceberg(make_day_rows(1, x9=np.arange(120) % 2), ["day"])
    source_table.run(input__where="day = 1")
    source_table.partition_by("day", "x9")
    source_table.append(make_day_rows(2, x9=np.arange(120) % 2))
    assert (
        source_table.run(input__where="day = 1").model_id
        == source_table.run(input__where="day = 1", output__path="uncached").model_id
    )


def test_table_with_custom_file_io_property_is_read():
    assert_matches_plain_parquet(Iceberg(make_day_rows(1), **{"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}))


@pytest.mark.parametrize("is_in_config", [True, False])
def test_token_with_trailing_newline_is_redacted(is_in_config):
    catalog = {"uri": "http://127.0.0.1:9"} | ({"token": "hunter22\n"} if is_in_config else {})
    config_path = write_config(input__path=None, input__table="lake.events", input__catalog=catalog)
    process = run_cli(
        "run",
        config_path,
        env=os.environ | ({} if is_in_config else {"PYICEBERG_CATALOG__DEFAULT__TOKEN": "hunter22\n"}),
    )
    assert (process.returncode, "Bearer ***" in process.stderr, "hunter22" in process.stderr) == (2, True, False)


@pytest.mark.parametrize("root", ["file://in", "file://./in", "file:HERE/in", "file://HERE/in"])
def test_file_uri_variants_resolve_to_local_path(root):
    assert parse_log_location(root.replace("HERE", os.getcwd()), {}).location == os.path.abspath("in")


def test_month_transform_prunes_date_casts_conservatively():
    rows = make_hourly_rows(96)
    source_table = Iceberg(rows, [("at", transforms.MonthTransform())])
    for predicate in (
        "CAST(at AS DATE) = '2026-12-02'",
        "CAST(at AS DATE) != '2026-12-01'",
        "CAST(at AS DATE) < '2026-11-30' OR id < 9",
    ):
        assert_matches_plain_parquet(source_table, rows, input__where=predicate)
