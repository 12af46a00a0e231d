"""The contents of a Hive or Delta table after `export`, and the exports that are rejected."""

import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import lda_stage
from lda_stage.cli.main import main
from lda_stage.dataset.fragments import Partition
from lda_stage.output.row_predicate import build_row_predicate
from tests.export.exported_table import assert_table_ids, get_day_ids, read_exported_rows, run_export
from tests.helpers import (
    ROOT,
    assert_rejected,
    fit_job,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    run_job,
    snapshot_files,
    write_day,
    write_parquet,
)
from tests.tables.writers import Iceberg, make_day_rows


@pytest.fixture(params=["parquet", "delta"])
def table_format(request):
    """Publish and export days 1 and 2, and return the table format."""
    for day in (1, 2):
        write_day(day)
    run_job()
    assert run_export("--format", request.param) == 0
    return request.param


def transform_job(**settings):
    return lda_stage.transform(make_config(**settings))


def assert_export_rejected(capsys, *substrings, options=()):
    snapshot_before = snapshot_files("table")
    capsys.readouterr()
    assert run_export(*options) == 2
    message = capsys.readouterr().err
    assert all(substring in message for substring in substrings), message
    assert snapshot_files("table") == snapshot_before


def test_later_window_copies_only_new_day(table_format):
    snapshot_before = snapshot_files("table")
    assert run_export() == 0
    assert snapshot_files("table") == snapshot_before
    write_day(3)
    transform_job(input__where="day >= 2")
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2, 3))
    changed_directories = {path.parent.name for path, _ in snapshot_files("table").items() ^ snapshot_before.items()}
    assert changed_directories == (
        {"day=3", "table"} if table_format == "parquet" else {"day=3", "_delta_log", "_lda_stage_provenance"}
    )


def test_partitions_of_other_model_require_replace(table_format, capsys):
    write_day(3)
    run_job(input__where="day >= 2")
    assert_export_rejected(capsys, "another model", "'day=1'", "--replace")
    assert run_export("--replace") == 0
    assert_table_ids(get_day_ids(2, 3))
    assert table_format == "delta" or sorted(path.name for path in Path("table").glob("day=*")) == ["day=2", "day=3"]
    run_job()  # This fits a third model, and covers every partition of the table.
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2, 3))
    assert main(["rollback", "out"]) == 0
    assert run_export("--replace") == 0
    assert_table_ids(get_day_ids(2, 3))


def test_transform_of_all_partitions_replaces_old_model(table_format):
    write_day(3)
    fit_job(input__where="day >= 2")
    transform_job()
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2, 3))


@pytest.mark.parametrize("where", ["day = 1 OR id % 2 = 0", "id < 200060", "id < 200000"])
def test_predicate_that_selects_part_of_partition_requires_replace(table_format, capsys, where):
    transform_job(input__where=where)
    assert_export_rejected(capsys, "'day=2'", "input.where")
    assert run_export("--replace") == 0
    assert_table_ids(duckdb.sql(f"SELECT id FROM 'in/*/*.parquet' WHERE {where}").fetchnumpy()["id"])


def test_predicate_may_widen_but_not_shift(table_format, capsys):
    write_day(3)
    for row_count in (10, 50):
        transform_job(input__where=f"id < {300_000 + row_count}")
        assert run_export() == 0
        assert_table_ids([*get_day_ids(1, 2), *get_day_ids(3)[:row_count]])
    transform_job(
        input__where="day = 3 AND id >= 300050"
    )  # This selects more rows of day 3 than the table has, but different ones.
    assert_export_rejected(capsys, "'day=3'")
    write_day(3, n_rows=30)
    transform_job(input__where="id < 300050 AND id != 100")
    assert run_export() == 0  # The predicate excludes no row.
    assert_table_ids([*get_day_ids(1, 2), *get_day_ids(3)[:30]])


def test_unchanged_predicate_follows_shrinking_partition(table_format):
    for ids in (np.arange(90), np.arange(20), np.arange(20) * 2 + 1):
        write_parquet(make_table(*make_blobs(len(ids))).set_column(0, "id", pa.array(ids)), "in/day=3/part.parquet")
        transform_job(input__where="day < 3 OR id % 2 = 0")
        assert run_export() == 0
        assert_table_ids([*get_day_ids(1, 2), *ids[ids % 2 == 0]])


def test_empty_partition_is_removed_and_absent_partition_is_retained(table_format):
    write_day(3)
    write_parquet(make_table(*make_blobs())[:0], "in/day=2/part.parquet")
    shutil.rmtree("in/day=1")
    transform_job()
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 3))


def test_sliding_window_over_iceberg_hidden_partitions(capsys):
    def make_rows(day):  # Each day has more rows than the previous one, so a row count cannot detect a loss.
        start = datetime(2026, 12, day, tzinfo=UTC)
        return make_day_rows(day, 60 * day, at=[start + timedelta(minutes=i) for i in range(60 * day)])

    source_table = Iceberg(make_rows(1))
    source_table.partition_by(("at", "day"))
    source_table.overwrite(make_rows(1), "day = 1")
    for day in (2, 3):
        source_table.append(make_rows(day))
        source_table.run(input__where="at >= '2026-12-02'")
        assert run_export() == 0
    source_table.append(make_rows(4))
    source_table.run(input__where="at >= '2026-12-03'")
    assert_export_rejected(capsys, "input.where")
    source_table.partition_by(("at", "month"))
    source_table.overwrite(source_table.read_rows(), "day > 0")
    source_table.run(input__where="at >= '2026-12-03'")
    assert_export_rejected(capsys, "input.where")


@pytest.mark.parametrize(
    ("old_predicate", "new_predicate", "expected"),
    [
        ("a < 9", "a < 10", True),
        ("a <= 9", "a < 9", False),
        ("a > -1.5 AND b = 'x'", "a > -2", True),
        ("a BETWEEN 2 AND 3", "a >= 1 AND a <= 3", True),
        ("a BETWEEN 2 AND 3", "a BETWEEN 3 AND 9", False),
        ("t < '2026-12-01 09:00'", "t < '2026-12-02'", True),
        ("t < '2026-12-01 09:00'", "t < '2026-12-01 10:00+05:00'", False),
        ("s < '9'", "s < '10'", False),
        ("s < '2026-12-01T12:00'", "s < '2026-12-01 13:00'", False),
        ("a > - -5", "a > - -4", False),
        ("a < 9", "b < 10", False),
        ("NOT a < 9", "NOT a < 10", False),
    ],
)
def test_predicate_inclusion(old_predicate, new_predicate, expected):
    assert (
        build_row_predicate(Partition("", {}), new_predicate).includes(
            build_row_predicate(Partition("", {}), old_predicate)
        )
        is expected
    )


def test_part_file_contains_no_predicate_literals():
    write_parquet(make_iris_table(name=["someone"] * 150))
    run_job(input__where="name NOT IN ('ada@example.org')")
    assert b"ada@" not in next(Path("out/current/data").glob("*.parquet")).read_bytes()


@pytest.mark.parametrize(
    "change", [{"output__prefix": "z"}, {"output__dtype": "float32"}, {"output__layout": "vector"}]
)
def test_retained_partitions_require_same_score_columns(table_format, capsys, change):
    transform_job(input__where="day = 2", **change)
    assert_export_rejected(capsys, "this run in the type")
    assert run_export("--replace") == 0
    assert len(read_exported_rows("table")) == 120


def test_retained_partitions_require_same_passthrough_types(table_format, capsys):
    # pandas stores an integer column with missing values as float64.
    write_parquet(make_table(*make_blobs(120), id=np.arange(120.0)), "in/day=3/part.parquet")
    transform_job(input__where="day = 3")
    assert_export_rejected(capsys, "'id'", "this run in the type")
    transform_job()
    assert run_export() == 0
    assert len(read_exported_rows("table")) == 360


@pytest.mark.parametrize("inner_format", ["parquet", "delta"])
def test_nested_tables_are_rejected(inner_format, capsys):
    write_day(1)
    run_job()
    assert run_export("--format", inner_format, destination="table/model=a") == 0
    assert_export_rejected(capsys, "model=a/day=1", options=["--replace"])
    assert run_export(destination="table/model=a/copy") == 2


def test_changed_partition_keys_require_replace(table_format, capsys):
    transform_job(input__path="in/day=1")
    assert_export_rejected(capsys, "partition keys that differ")
    assert run_export("--replace") == 0
    assert_table_ids(get_day_ids(1))
    assert "day" not in read_exported_rows("table").column_names


def test_deleted_table_file_is_copied_again(table_format):
    next(Path("table/day=1").iterdir()).unlink()
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2))


def test_unmanaged_files_are_never_modified(capsys):
    write_day(1)
    run_job()
    write_parquet(make_iris_table(), "table/day=1/unmanaged.parquet")
    assert_export_rejected(capsys, "unmanaged.parquet")
    os.rename("table/day=1", "table/day=7")
    assert_export_rejected(capsys, "unmanaged.parquet", options=["--replace"])
    assert_export_rejected(capsys, "not a Delta table", options=["--format", "delta"])
    assert run_export() == 0
    shutil.rmtree("table")
    assert main(["export", "out", "table/one"]) == 0
    assert_export_rejected(capsys, "one/day=1", options=["--replace"])
    assert main(["export", "out", "out/current/data"]) == 2
    assert main(["report", "out", "-o", "out/current/report.html"]) == 2
    assert main(["export", fit_job(fit__components=1).path, "third"]) == 2


def test_format_1_table_and_run_are_supported(capsys):
    """The release with format 1 exported by copying the `data` directory of a run unchanged."""
    shutil.copytree(ROOT / "tests/stored/format-1", "out", symlinks=True)
    shutil.copytree("out/current/data", "table")
    snapshot_before = snapshot_files("table")
    assert run_export() == 0
    assert snapshot_files("table").items() >= snapshot_before.items()
    assert main(["export", "out", "lake", "--format", "delta"]) == 0
    assert len(read_exported_rows("lake")) == 30
    write_parquet(make_table(*make_blobs(90)))
    run_job(input__where="id < 20")
    assert_export_rejected(capsys, "input.where")
    run_job(input__where="id < 60")
    assert_export_rejected(capsys, "is not recorded")
    assert run_export("--replace") == 0
    assert_table_ids(range(60))


def test_duplicate_format_1_parts_must_be_replaced(capsys):
    for day in (1, 2):
        write_day(day)
    for _ in range(2):
        shutil.copytree(Path(lda_stage.run(make_config(), force=True).path, "data"), "table", dirs_exist_ok=True)
    transform_job(input__where="day = 2")
    assert_export_rejected(capsys, "'day=1'", "twice")
    transform_job()
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2))


def test_incomplete_format_1_table_must_be_replaced(capsys):
    for day in (1, 2):
        write_day(day)
    shutil.copytree(Path(run_job().path, "data"), "table", ignore=lambda *_: ["_SUCCESS"])
    transform_job(input__where="day = 2")
    assert_export_rejected(capsys, "'day=1'", "may be incomplete")
    transform_job()
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2))


@pytest.mark.parametrize("path", ["table", "table/day=1", "table/*/*.parquet"])
def test_partially_exported_table_is_rejected_as_input(path):
    write_parquet(make_iris_table(), "table/day=1/part.parquet")
    Path("table/_lda-stage-export").write_text('{"parts": []}')
    assert_rejected(5, "An export to", input__path=path)
