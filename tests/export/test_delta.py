"""A Delta export is readable by deltalake, polars and the stage, and coexists with other writers of the table."""

import json
import shutil
import sys
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import deltalake
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import lda_stage
from lda_stage.cli.main import main
from lda_stage.export import delta
from lda_stage.filesystem import parse_path
from tests.export.exported_table import assert_table_ids, get_day_ids, read_exported_rows, run_export
from tests.helpers import make_config, make_iris_table, read_output, run_job, snapshot_files, write_day, write_parquet
from tests.tables.writers import Delta, make_day_rows

DELTA_OPTIONS = ("--format", "delta")
NOON = datetime(2026, 12, 1, 12)


def read_table_with_stage():
    run_job(input__path="table", input__features="ld*", output__path="again", output__prefix="z", output__keep="*")
    return read_output("again/current").sort_by("id")


def transform_job(**settings):
    lda_stage.transform(make_config(**settings))


def test_daily_exports_survive_table_maintenance():
    first_day = 1
    model_ids = set()
    table_ids = set()
    for day in range(1, 15):
        write_day(day)
        result = run_job(input__where=f"day > {day - 3}", fit__align=True, fit__keep_within=1 if day % 5 else None)
        if result.model == "new" and day > 1:
            assert run_export() == 2
            first_day = day - 2
        format_options = DELTA_OPTIONS if day == 1 else ()
        replace_options = ["--replace"] if result.model == "new" else []
        assert run_export(*format_options, *replace_options) == 0
        expected_ids = get_day_ids(*range(first_day, day + 1))
        assert_table_ids(expected_ids)
        assert read_table_with_stage()["id"].to_pylist() == expected_ids
        delta_table = deltalake.DeltaTable("table")
        assert delta_table.metadata().configuration["lda_stage.model_id"] == result.model_id
        model_ids = model_ids | {result.model_id}
        table_ids = table_ids | {delta_table.metadata().id}
        if day == 7:
            assert len(pl.read_delta("table", version=3)) == 480
            delta_table.optimize.z_order(["id"])
            delta_table.vacuum(0, dry_run=False, enforce_retention_duration=False)
            delta_table.alter.set_table_properties({"delta.logRetentionDuration": "interval 7 days"})
    assert (len(model_ids), len(table_ids)) == (3, 1)
    assert "delta.logRetentionDuration" in delta_table.metadata().configuration
    assert json.loads(Path("table/_delta_log/_last_checkpoint").read_text())["version"] >= 9


COLUMNS = {
    "u8": pa.array([200], pa.uint8()),
    "u64": pa.array([2**64 - 1], pa.uint64()),
    "half": pa.array(np.array([1.5], "f2")),
    "nanoseconds": pa.array([NOON], pa.timestamp("ns")),
    "zoned": pa.array([NOON], pa.timestamp("ms", "Asia/Tokyo")),
    "category": pa.array(["a"]).dictionary_encode(),
    "json": pa.array(["{}"], pa.json_()),
    "nested": pa.array([{"at": [NOON], "s": "a"}], pa.struct({"at": pa.list_(pa.timestamp("ns")), "s": pa.string()})),
    "a name, (odd)": pa.array([Decimal("1.50")]),
    "large": pa.array([["a"]], pa.large_list(pa.large_string())),
    "local": pa.array([NOON]),
    "pairs": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64())),
}


@pytest.mark.parametrize("names", [*([name] for name in COLUMNS), list(COLUMNS)], ids=[*COLUMNS, "all"])
def test_passthrough_columns_keep_their_values(names):
    write_parquet(make_iris_table(**{name: COLUMNS[name].take([0] * 150) for name in names}))
    run_job()
    assert run_export(*DELTA_OPTIONS) == 0
    for rows in (read_exported_rows("table"), read_table_with_stage()):
        assert [rows[name][149].as_py() for name in names] == [COLUMNS[name][0].as_py() for name in names]


def test_null_vectors_uuids_and_int96_timestamps_are_exported():
    key = uuid.uuid4()
    x0 = [None, *make_iris_table()["x0"].to_pylist()[1:]]
    write_parquet(
        make_iris_table(x0=x0, key=pa.array([key.bytes] * 150, pa.uuid()), at=[NOON] * 150),
        use_deprecated_int96_timestamps=True,
    )
    for layout in ("columns", "vector"):
        passthrough_names = ["id", "at", "key"] if layout == "vector" else ["id", "at"]
        run_job(output__layout=layout, input__missing="skip", output__keep=passthrough_names)
        assert run_export(*DELTA_OPTIONS) == 0
        assert read_exported_rows("table")["at"][0].as_py() == NOON.replace(tzinfo=UTC)
    assert read_exported_rows("table")["ld"].to_pylist() == read_output()["ld"].to_pylist()
    assert read_exported_rows("table")["key"][0].as_py() == key.bytes


@pytest.mark.parametrize(
    "values",
    [
        *(pa.array([1] * 150, data_type) for data_type in (pa.timestamp("ns"), pa.duration("s"))),
        [{"odd": 1, "ODD": 2}] * 150,
        pa.array([[1]] * 150, pa.list_view(pa.int64())),
    ],
)
def test_type_unsupported_by_delta_is_rejected(values, capsys):
    write_parquet(make_iris_table(odd=values))
    run_job()
    assert run_export(*DELTA_OPTIONS) == 2
    assert "'odd'" in capsys.readouterr().err
    assert snapshot_files("table") == {}


@pytest.mark.parametrize(
    ("directory_values", "expected_values"),
    [
        (["2026-12-01", "__HIVE_DEFAULT_PARTITION__"], [date(2026, 12, 1), None]),
        (["a%2Fb c", "ü+%25"], ["a/b c", "ü+%"]),
        (["007", "12"], ["007", "12"]),
        (["0.5", "2.0"], [0.5, 2.0]),
    ],
)
def test_hive_partition_values_are_exported(directory_values, expected_values):
    for i, directory_value in enumerate(directory_values):
        write_parquet(make_iris_table()[i::2], f"in/k={directory_value}/part.parquet")
    for _ in range(2):
        lda_stage.run(make_config(), force=True)
        assert run_export(*DELTA_OPTIONS) == 0
        assert read_exported_rows("table")["k"].to_pylist() == expected_values * 75
    assert len(read_table_with_stage()) == 150


@pytest.mark.parametrize("value", ["12", True, Decimal("1.50"), NOON, NOON.replace(tzinfo=UTC), NOON.date()], ids=repr)
def test_partition_keys_of_source_table_keep_their_types(value):
    delta_table = Delta(make_day_rows(1, k=[value] * 120), by=("k",), mapping=None)
    for _ in range(2):
        lda_stage.run(make_config(), force=True)
        assert run_export(*DELTA_OPTIONS) == 0
        assert read_exported_rows("table")["k"].to_pylist() == [value] * 120
    assert delta_table.table.metadata().partition_columns == deltalake.DeltaTable("table").metadata().partition_columns


@pytest.mark.parametrize(
    ("first_values", "second_values", "expected_values"),
    [
        (["09", "10"], ["10"], ["09", "10"]),
        (["11", "12"], ["12", "01"], [11, 12, 1]),
        (["1.5", "nan"], ["nan"], [1.5, None]),
        (["7", "abc", "None"], ["7", "None"], ["7", "abc", "None"]),
        (["1.1", "1.2"], ["1.10"], None),
    ],
)
def test_partition_value_does_not_depend_on_other_directories(first_values, second_values, expected_values):
    day_by_value = {directory_value: i for i, directory_value in enumerate(dict.fromkeys(first_values + second_values))}
    for command, directory_values in ((run_job, first_values), (transform_job, second_values)):
        shutil.rmtree("in", ignore_errors=True)
        for directory_value in directory_values:
            write_parquet(
                make_day_rows(day_by_value[directory_value]).drop_columns("day"), f"in/k={directory_value}/part.parquet"
            )
        command()
        exit_code = run_export(*DELTA_OPTIONS)
    assert exit_code == (0 if expected_values else 2)
    assert read_exported_rows("table")["k"].to_pylist() == [
        value for value in expected_values or [1.1, 1.2] for _ in range(120)
    ]


@pytest.mark.parametrize("is_untyped", [False, True])
def test_new_column_is_null_in_older_partitions(is_untyped):
    write_parquet(
        make_day_rows(1, **{"at": pa.nulls(120)} if is_untyped else {}).drop_columns("day"), "in/day=1/part.parquet"
    )
    run_job()
    assert run_export(*DELTA_OPTIONS) == 0
    write_parquet(make_day_rows(2, first_id=200_000, at=[NOON] * 120).drop_columns("day"), "in/day=2/part.parquet")
    transform_job(input__where="day = 2")
    assert run_export() == 0
    assert read_exported_rows("table")["at"].to_pylist() == [None] * 120 + [NOON] * 120


def test_export_restores_rows_removed_by_deletion_vector():
    write_day(1)
    run_job()
    assert run_export(*DELTA_OPTIONS) == 0
    delta_table = Delta(make_day_rows(1), root="elsewhere")
    delta_table.root = "table"
    delta_table.table.alter.set_table_properties({"delta.enableDeletionVectors": "true"})
    delta_table.mark_rows_deleted(get_day_ids(1)[:7])
    assert len(read_table_with_stage()) == 113
    assert run_export() == 0
    assert_table_ids(get_day_ids(1))


def test_export_adopts_empty_table_but_rejects_constraints(capsys):
    write_day(1)
    run_job()
    delta_table = deltalake.DeltaTable.create("table", pa.schema([("id", pa.int64())]), description="scores")
    assert run_export("--format", "parquet") == 2
    assert run_export() == 0
    assert_table_ids(get_day_ids(1))
    delta_table.update_incremental()
    assert delta_table.metadata().description == "scores"
    delta_table.alter.add_constraint({"small": "id < 200000"})
    write_day(2)
    run_job()
    assert run_export() == 2
    assert "delta.constraints.small" in capsys.readouterr().err
    assert len(read_exported_rows("table")) == 120


def test_concurrent_commit_exits_5(monkeypatch):
    write_day(1)
    run_job()
    assert run_export(*DELTA_OPTIONS) == 0
    write_day(2)
    run_job()
    original_function = delta.write_commit
    with monkeypatch.context() as patch:
        patch.setattr(
            delta,
            "write_commit",
            lambda *arguments: (deltalake.DeltaTable("table").delete("id = 100000"), original_function(*arguments))[1],
        )
        assert run_export() == 5
    assert len(read_exported_rows("table")) == 119
    assert not Path("table/day=2").exists()
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2))


def test_export_from_s3_to_s3_rewrites_parts(bucket):
    bucket.put_days([1, 2])
    bucket.run_job(output__layout="vector")
    table_url = f"s3://{bucket.name}/lake"
    assert main(["export", bucket.out, table_url, *DELTA_OPTIONS]) == 0
    result = run_job(input__path=table_url, input__features="ld", output__prefix="z")
    assert result.rows["written"] == 240


def test_store_without_conditional_writes_accepts_only_parquet_format(capsys):
    write_day(1)
    run_job()
    assert run_export(*DELTA_OPTIONS, destination=f"memory://{uuid.uuid4().hex}") == 2
    assert "conditional writes" in capsys.readouterr().err
    table_url = f"memory://{uuid.uuid4().hex}"
    assert run_export(destination=table_url) == 0
    assert sorted(name.partition("-")[0] for name in parse_path(table_url).list_names()) == [
        "_SUCCESS",
        "_parts",
        "day=1",
    ]


def test_missing_delta_extra_is_named(monkeypatch, capsys):
    write_day(1)
    run_job()
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.delattr("lda_stage.export.delta")
    for name in ("delta", "delta_log"):
        monkeypatch.delitem(sys.modules, f"lda_stage.export.{name}")
    assert run_export(*DELTA_OPTIONS) == 2
    assert "delta extra" in capsys.readouterr().err
    assert not Path("table").exists()
