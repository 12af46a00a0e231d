"""Test the behaviour that Delta and Iceberg tables have in common."""

import json
import os
import shutil
import sqlite3
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import WriterProperties
from pyiceberg import catalog

import lda_stage
from lda_stage.cli.main import main
from lda_stage.parquet import numeric_decoder, splits
from lda_stage.steps import fit, transform
from tests.helpers import (
    assert_rejected,
    make_config,
    read_manifest,
    read_output,
    replace_column,
    snapshot_files,
    write_config,
    write_parquet,
)
from tests.tables.compare import assert_matches_plain_parquet
from tests.tables.writers import make_day_rows

CORE_MODULES = ("lda_stage.tables.opening", "lda_stage.tables.snapshot")  # These import no optional dependency.


@pytest.fixture
def source_table(table_class):
    source_table = table_class(make_day_rows(1), ["day"])
    for day in (2, 3):
        source_table.append(make_day_rows(day))
    return source_table


def read_task_counts(link="current"):
    tasks = read_manifest(f"out/{link}")["tasks"]
    return tasks["accumulated"], tasks["transformed"]


def test_manifest_records_version_and_earlier_version_is_readable(source_table):
    earlier_version = source_table.version
    rows = source_table.read_rows()
    source_table.delete("id < 1050")
    source_table.rename_column("x0", "gone")
    assert_matches_plain_parquet(source_table)
    assert read_manifest()["source"] == {"format": source_table.format, "version": source_table.version}
    assert_matches_plain_parquet(source_table, rows, input__version=earlier_version)
    assert read_manifest()["source"]["version"] == earlier_version
    assert_rejected(3, "input.version", "77", **source_table.settings, input__version=77)


def test_incremental_run_reads_only_changed_files(source_table):
    source_table.run()
    source_table.commit_without_data_change()
    assert source_table.run().status == source_table.run(input__version=source_table.version).status == "up_to_date"
    source_table.append(make_day_rows(4))
    source_table.run("transform")
    assert read_task_counts() == (0, 1)
    source_table.mark_rows_deleted([2003])
    source_table.run("fit")
    assert read_task_counts("fitted") == (2, 0)
    source_table.append(make_day_rows(5, note=["new"] * 120))
    source_table.run("fit")
    assert read_task_counts("fitted") == (1, 0)


def test_swapping_passthrough_column_names_reuses_statistics(table_class):
    source_table = table_class(make_day_rows(1, a=np.arange(120), b=-np.arange(120)))
    source_table.run()
    for old_name, new_name in [("a", "c"), ("b", "a"), ("c", "b")]:
        source_table.rename_column(old_name, new_name)
    assert_matches_plain_parquet(source_table, output__keep=["id", "a", "b"])
    assert read_task_counts() == (0, 1)


@pytest.mark.usefixtures("each_decoder", "one_task_per_row_group")
def test_deletes_apply_across_row_groups_and_batches(table_class, monkeypatch):
    monkeypatch.setattr("lda_stage.features.batches.get_batch_row_count", lambda *_: 4000)
    rows = make_day_rows(0, 30_000)
    if table_class.format == "delta":
        source_table = table_class(rows, writer_properties=WriterProperties(max_row_group_size=10_000))
    else:
        source_table = table_class(rows, **{"write.parquet.row-group-limit": "10000"})
    deleted_ids = [0, 3999, 4000, 9999, *range(10_000, 20_000), 29_999]
    source_table.mark_rows_deleted(deleted_ids)
    assert_matches_plain_parquet(
        source_table, rows.filter(~pc.field("id").isin(deleted_ids)), input__where="id % 7 > 0"
    )
    assert source_table.run("plan").rows == 30_000 - len(deleted_ids)
    source_table.mark_rows_deleted([25_000])
    assert_matches_plain_parquet(source_table, input__where="id % 7 > 0")
    assert (read_manifest()["tasks"]["total"], read_task_counts()[0]) == (3, 1)


def test_renamed_columns_use_polars_decoder(table_class, monkeypatch):
    monkeypatch.setattr(numeric_decoder, "MIN_POLARS_COLUMNS", 1)
    monkeypatch.setattr(numeric_decoder, "MIN_POLARS_VALUES", 0)
    source_table = table_class(make_day_rows(1))
    source_table.rename_column("x0", "x9")
    source_table.mark_rows_deleted([1001])
    monkeypatch.setattr("lda_stage.parquet.reader.stream_batches", None)
    assert source_table.run().rows["written"] == 119


def test_deleted_row_is_not_validated_or_written(table_class):
    rows = make_day_rows(1, name=["forget me"] + ["kept"] * 119, v=[[1.0]] + [[i % 7, i % 5] for i in range(119)])
    source_table = table_class(
        replace_column(replace_column(rows, "x0", [np.nan, *range(119)]), "label", [9, *rows["label"][1:].to_pylist()])
    )
    source_table.mark_rows_deleted([1000])
    assert_matches_plain_parquet(source_table, input__features=["x*", "v"], output__compression="none")
    assert not any(b"forget" in path.read_bytes() for path in Path("out/runs").rglob("*.parquet"))


def test_error_reports_physical_row_number(table_class):
    source_table = table_class(replace_column(make_day_rows(1), "x0", [*range(50), None, *range(69)]))
    source_table.mark_rows_deleted([1000, 1001])
    assert_rejected(3, f"{source_table.list_files()[0].name}, row 51", "'x0'", **source_table.settings)


def test_table_without_live_rows_is_rejected(source_table):
    source_table.mark_rows_deleted(np.arange(4000))
    assert_rejected(3, "No rows are left", **source_table.settings)
    source_table.delete("day > 0")
    assert_rejected(3, "No rows are left", **source_table.settings)


def test_dropped_and_re_added_column_is_null_in_old_files(table_class):
    first_rows = make_day_rows(1, note=["old"] * 120)
    source_table = table_class(first_rows)
    source_table.drop_column("note")
    second_rows = make_day_rows(2, note=["new"] * 120)
    source_table.append(second_rows)
    assert_matches_plain_parquet(
        source_table, pa.concat_tables([first_rows.drop_columns("note"), second_rows], promote_options="default")
    )


def test_dropped_and_re_added_list_column_is_null_in_files_without_arrow_schema(table_class):
    first_rows = make_day_rows(1, v=[[1]] * 120)
    source_table = table_class(first_rows)
    source_table.drop_column("v")
    second_rows = make_day_rows(2, v=[[2]] * 120)
    source_table.append(second_rows)
    for file in source_table.list_files():
        pq.write_table(pq.read_table(file), file, store_schema=False)
    source_table.update_logged_sizes()
    assert_matches_plain_parquet(
        source_table, pa.concat_tables([first_rows.drop_columns("v"), second_rows], promote_options="default")
    )


def test_added_feature_is_missing_in_older_rows(source_table):
    source_table.append(make_day_rows(4, x7=np.arange(120.0) % 9))
    assert_rejected(3, "'x7' is null", "input.missing", **source_table.settings)
    assert assert_matches_plain_parquet(source_table, input__missing="mean").rows["incomplete"] == 360
    assert_matches_plain_parquet(source_table, input__where="x7 IS NULL", input__exclude="x7")


def test_widened_columns_have_table_type(table_class):
    original_rows = make_day_rows(1, n=pa.array(range(120), pa.int32()), f=pa.array([0.1, 0.05] * 60, pa.float32()))
    source_table = table_class(original_rows)
    source_table.widen_column("n", "long")
    source_table.widen_column("f", "double")
    widened_rows = replace_column(
        replace_column(original_rows, "n", original_rows["n"].cast(pa.int64())),
        "f",
        original_rows["f"].cast(pa.float64()),
    )
    assert assert_matches_plain_parquet(source_table, widened_rows, input__where="f <= 0.1").rows["read"] == 60
    assert read_output().select(["n", "f"]).schema.types == [pa.int64(), pa.float64()]


@pytest.mark.usefixtures("each_decoder")
def test_nested_fields_are_renamed_in_structs_lists_and_maps(table_class):
    def make_nested_columns(first_name, second_name):
        pair_type = pa.struct([(first_name, pa.int64()), (second_name, pa.int64())])
        pairs = [None if i % 7 == 0 else {first_name: i, second_name: -i} for i in range(120)]
        null_list = None if table_class.format == "delta" else []  # pyiceberg writes a null list as an empty list.
        return {
            "s": pa.array(pairs, pair_type),
            "l": pa.array([[pair, None, pair] if pair else null_list for pair in pairs], pa.list_(pair_type)),
            "m": pa.array([[("k", pair)] if pair else null_list for pair in pairs], pa.map_(pa.string(), pair_type)),
        }

    source_table = table_class(make_day_rows(1, **make_nested_columns("a", "b")))
    for parent in ("s", "l", "m") if table_class.format == "delta" else ("s", "l.element", "m.value"):
        for old_name, new_name in [("a", "c"), ("b", "a"), ("c", "b")]:
            source_table.rename_column(f"{parent}.{old_name}", new_name)
    assert_matches_plain_parquet(source_table, make_day_rows(1, **make_nested_columns("b", "a")))


PARTITION_CASES = {
    "date": ([date(2026, 12, 1), date(2026, 12, 2)], "k > '2026-12-01'"),
    "local time": ([datetime(2026, 12, 1), datetime(2026, 12, 1, 8, 30, 0, 5)], "k > '2026-12-01 08:30'"),
    "instant": ([datetime(2026, 12, 1, hour, tzinfo=UTC) for hour in (7, 8)], "k = '2026-12-01 09:00+01:00'"),
    "padded string": (["11", "06"], "k = '06'"),
    "special characters": (["Zürich", "a/b=c %41 +:#"], "k LIKE 'a/b=c %'"),
    "bool": ([False, True], "k"),
    "decimal": ([Decimal("1.50"), Decimal("10.25")], "k > 2"),
    "float": ([np.float32(-0.1), np.float32(1e20)], "k > 0"),
    "integer": ([9, 10], "k > 9"),
}


@pytest.mark.parametrize("type_name", PARTITION_CASES)
def test_typed_partitions_are_pruned_and_preserved_in_output(table_class, type_name, monkeypatch):
    (values, predicate) = PARTITION_CASES[type_name]
    opened_fragments = []
    original_function = splits.read_footers
    rows = make_day_rows(1, 180, k=pa.array([*values, None] * 60))
    source_table = table_class(rows, ["k"])
    assert_matches_plain_parquet(source_table, rows)
    assert len(os.listdir("out/current/data")) == 4 and "k" not in read_output().column_names
    output_frame = pl.scan_parquet("out/current/data", hive_schema=pl.from_arrow(rows.select(["k"])).schema).collect()
    assert output_frame.sort("id")["k"].to_list() == rows["k"].to_pylist()
    monkeypatch.setattr(
        splits, "read_footers", lambda fragments: opened_fragments.extend(fragments) or original_function(fragments)
    )
    assert (
        source_table.run(input__where=predicate, input__features="*", input__exclude=["id", "day"]).rows["read"] == 60
    )
    assert (read_output()["id"].to_pylist(), len(opened_fragments)) == (list(range(1001, 1180, 3)), 1)
    assert lda_stage.load("out").features == ["x0", "x1", "x2", "x3"]


def test_double_partition_values_retain_precision(table_class):
    rows = make_day_rows(1, k=[0.1, 1e20] * 60)
    source_table = table_class(rows, ["k"])
    assert_matches_plain_parquet(source_table, rows, input__where="k = 0.1")
    assert source_table.run("plan", input__features="[kx]*").features == 4


@pytest.mark.parametrize(("name", "special_value"), [("_k", "b"), ("k", "NULL"), ("k", "")])
def test_partition_that_cannot_round_trip_as_directory_stays_column(table_class, name, special_value):
    source_table = table_class(make_day_rows(1, **{name: ["a", special_value] * 60}), [name])
    is_null = (source_table.format, special_value) == ("delta", "")  # The Delta protocol reads "" as null.
    assert_matches_plain_parquet(
        source_table, make_day_rows(1, **{name: ["a", None if is_null else special_value] * 60})
    )
    assert pq.read_table("out/current/data").num_rows == 120
    assert name in read_output().column_names or is_null


def test_duckdb_reads_output_partition_keys(table_class):
    rows = make_day_rows(1, d=[date(2026, 12, 1)] * 120, t=["Zürich/1 %", None] * 60)
    table_class(rows, ["d", "t"]).run()
    actual = duckdb.sql("SELECT d, t FROM read_parquet('out/current/data/**/*.parquet') ORDER BY id").fetchall()
    assert actual == list(zip(*rows.select(["d", "t"]).to_pydict().values(), strict=True))


def test_partition_columns_can_be_label_and_holdout_id(table_class):
    source_table = table_class(make_day_rows(1, 600, shop=[str(i % 12) for i in range(600)]), ["label", "shop"])
    assert assert_matches_plain_parquet(source_table, fit__holdout={"share": 0.4, "by": "shop"}).rows["held_out"]
    assert source_table.run("plan", output__path="other").classes == 3


def test_concurrent_commit_does_not_affect_run(source_table, monkeypatch):
    earlier_version = source_table.version
    rows = source_table.read_rows()
    original_function = fit.fit_model

    def commit_and_fit(*arguments):
        monkeypatch.setattr(fit, "fit_model", original_function)
        source_table.append(make_day_rows(2, first_id=7000))
        source_table.mark_rows_deleted([1001])
        source_table.delete("id < 3050 AND id > 3000")
        source_table.rename_column("x0", "y0")
        source_table.compact()
        return original_function(*arguments)

    monkeypatch.setattr(fit, "fit_model", commit_and_fit)
    assert_matches_plain_parquet(source_table, rows)
    assert read_manifest()["source"]["version"] == earlier_version != source_table.version


@pytest.mark.parametrize("timing", ["before", "between the passes"])
@pytest.mark.parametrize("file_type", ["data", "deletes"])
def test_vacuumed_file_exits_5_and_leaves_output_unchanged(source_table, timing, file_type, monkeypatch):
    source_table.run()
    delete_path = source_table.mark_rows_deleted([2001])
    files_before = snapshot_files("out/current/")
    original_function = transform.score_rows
    vacuumed_path = delete_path if file_type == "deletes" else source_table.list_files()[0]
    if timing == "before":
        vacuumed_path.unlink()
    else:
        monkeypatch.setattr(
            transform, "score_rows", lambda *arguments: vacuumed_path.unlink() or original_function(*arguments)
        )
    assert_rejected(5, vacuumed_path.name, **source_table.settings)
    assert snapshot_files("out/current/") == files_before


@pytest.mark.parametrize("corruption", ["truncated", "flipped"])
def test_corrupt_delete_file_is_rejected(source_table, corruption):
    delete_path = source_table.mark_rows_deleted([2001, 2005])
    data = (delete_path).read_bytes()
    delete_path.write_bytes(data[:-3] if corruption == "truncated" else data[:-6] + b"\xff" + data[-5:])
    assert_rejected(3, delete_path.name, **source_table.settings)


def test_init_plan_and_transform_accept_table(source_table, capsys, monkeypatch):
    source_table.mark_rows_deleted([1001])
    table_arguments = ["in"] if source_table.format == "delta" else ["lake.events", "--catalog", "mine"]
    if source_table.format == "iceberg":
        shutil.copy("catalog.db", "mine.db")
        with sqlite3.connect("mine.db") as database:
            database.execute("UPDATE iceberg_tables SET catalog_name = 'mine'")
        monkeypatch.setattr(catalog._ENV_CONFIG, "config", {"catalog": {"mine": {"uri": "sqlite:///mine.db"}}})
    assert main(["init", *table_arguments, "--label", "label"]) == 0
    Path("job.yaml").write_text(capsys.readouterr().out)
    assert main(["plan", "job.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"rows": 359, "features": 4, "partitions": 3}.items()
    assert lda_stage.run("job.yaml").rows["written"] == 359
    assert main(["transform", write_config(**source_table.settings), "--model", "build/lda"]) == 0
    assert read_output() == read_output("build/lda/current").drop_columns("held_out")


@pytest.mark.slow
def test_process_scheduler_gives_identical_output(source_table):
    source_table.mark_rows_deleted([1001, 3005])
    source_table.rename_column("x0", "x9")
    assert (
        source_table.run(compute__scheduler="processes").model_id == source_table.run(output__path="threads").model_id
    )
    assert read_output() == read_output("threads/current")


@pytest.mark.parametrize("suffix", ["", "/*.parquet", "*", "/FILE", "?"])
def test_path_inside_table_is_rejected_with_working_remedy(table_class, suffix):
    options = {"mapping": None} if table_class.format == "delta" else {}
    source_table = table_class(pa.concat_tables([make_day_rows(1), make_day_rows(27)]), ["day"], **options)
    file = next(file for file in source_table.list_files() if "day=27" in str(file))
    path = f"{file.parent}"[: -1 if suffix == "?" else None] + suffix.replace("FILE", file.name)
    remedy = f"Set input.path to {os.path.abspath('in')}," if source_table.format == "delta" else "input.table"
    message = assert_rejected(3, f"table {os.path.abspath('in')}.", remedy, input__path=path)
    assert source_table.run(input__where=message.partition("input.where to: ")[2]).rows["read"] == 120


def test_table_with_other_inputs_or_containing_output_is_rejected(source_table):
    write_parquet(make_day_rows(9), "more/part.parquet")
    assert_rejected(3, "table alone", input__path=["more", "in"])
    assert_rejected(2, "overlaps", **source_table.settings, output__path="in/_scores")
    assert_rejected(2, "input.version", "plain Parquet", input__path="more", input__version=0)
    assert not os.path.exists("in/_scores")


def test_missing_dependency_error_names_extra(source_table, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("lda_stage.tables.") and name not in CORE_MODULES]:
        monkeypatch.delitem(sys.modules, name)
    for name in [name for name in sys.modules if name.startswith(("deltalake", "pyiceberg"))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert_rejected(2, f"its {source_table.format} extra", **source_table.settings)


def test_tune_leaves_out_partitions_and_reflects_deletes(source_table):
    def run_tune():
        return lda_stage.tune(make_config(**source_table.settings), leave_out="day", shrinkage=0)

    first_result = run_tune()
    source_table.delete("day = 3")
    assert (first_result.folds, run_tune().folds, run_tune().rows) == (3, 2, first_result.rows * 2 // 3)


def test_string_partition_values_that_parse_as_one_number_stay_column(table_class):
    rows = make_day_rows(1, k=["6", "06"] * 60)
    source_table = table_class(rows, ["k"])
    assert assert_matches_plain_parquet(source_table, rows, input__where="k = '06'").rows["read"] == 60
    assert set(read_output()["k"].to_pylist()) == {"06"}
