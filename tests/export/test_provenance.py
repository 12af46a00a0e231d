"""An export removes a row only if the run replaces it, or with --replace."""

import json
import os
import shutil
from pathlib import Path

import deltalake
import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lda_stage
from lda_stage.export import hive
from lda_stage.filesystem import lease, parse_path
from lda_stage.output.provenance import InputPattern, format_input_path
from tests.export.exported_table import assert_table_ids, get_day_ids, read_exported_rows, run_export
from tests.helpers import (
    assert_rejected,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    run_job,
    snapshot_files,
    write_day,
    write_parquet,
)
from tests.tables.writers import Delta, make_day_rows


def write_ids(ids, path, **columns):
    write_parquet(make_table(*make_blobs(len(ids), seed=ids[0]), id=list(ids), **columns), path)


def transform_and_export(*options, **settings):
    lda_stage.transform(make_config(**settings))
    return run_export(*options)


def read_table_ids():
    return read_exported_rows("table")["id"].to_pylist()


def export_two_days(table_format):
    for day in (1, 2):
        write_day(day)
    run_job()
    assert run_export("--format", table_format) == 0


def compact_table():
    delta_table = deltalake.DeltaTable("table")
    delta_table.optimize.z_order(["id"])
    delta_table.vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)


def clean_up_log():
    delta_table = deltalake.DeltaTable("table")
    delta_table.create_checkpoint()
    for version in range(delta_table.version()):
        Path(f"table/_delta_log/{version:020}.json").unlink(missing_ok=True)


def append_row(day):
    deltalake.write_deltalake("table", pa.table({"id": [7], "day": [day]}), mode="append", schema_mode="merge")


@pytest.fixture(params=["parquet", "delta", "compacted"])
def exported_table(request):
    export_two_days("parquet" if request.param == "parquet" else "delta")
    if request.param == "compacted":
        compact_table()


@pytest.mark.parametrize("path", ["in/day=*/late*", "other"])
def test_run_of_other_files_is_rejected(exported_table, path, capsys):
    for root in ("in", "other"):
        write_ids(range(200), f"{root}/day=1/late.parquet")
    snapshot_before = snapshot_files("table")
    assert transform_and_export(input__path=path) == 2
    assert os.path.abspath("in/day=1/part.parquet") in capsys.readouterr().err
    assert snapshot_files("table") == snapshot_before


@pytest.mark.parametrize("path", ["in", "in/day=[12]", "in/*/*.parquet", ["in/*/part*", "in/*/late*"]], ids=str)
def test_run_follows_added_changed_and_deleted_files(exported_table, path):
    Path("in/day=1/part.parquet").unlink()
    write_ids(range(10), "in/day=1/late.parquet")
    write_day(2, n_rows=30, seed=9)
    assert transform_and_export(input__path=path) == 0
    assert_table_ids([*range(10), *get_day_ids(2)[:30]])


def test_moved_input_is_recognized_under_a_new_model(exported_table):
    os.rename("in", "moved")
    run_job(input__path="moved", fit__pooling="equal", output__keep=["id"])
    assert run_export() == 0
    assert read_table_ids() == get_day_ids(1, 2)


def test_copied_input_is_recognized_by_its_rows(exported_table):
    shutil.copytree("in", "copy", copy_function=shutil.copy)
    assert transform_and_export(input__path="copy") == 0
    assert_table_ids(get_day_ids(1, 2))


def test_other_input_with_the_same_ids_is_rejected(exported_table):
    write_parquet(make_table(*make_blobs(120, seed=5), id=get_day_ids(1)), "other/day=1/part.parquet")
    assert transform_and_export(input__path="other") == 2


def test_input_link_may_change_its_target():
    write_ids(range(30), "monday/part.parquet")
    write_ids(range(50, 80), "tuesday/part.parquet")
    for target in ("monday", "tuesday"):
        Path("in").unlink(missing_ok=True)
        Path("in").symlink_to(target)
        run_job()
        assert run_export() == 0
    assert read_table_ids() == list(range(50, 80))


def test_renamed_partition_is_exported_once(exported_table):
    for old_name, new_name in (("day=1", "day=01"), ("day=01", "day=1")):
        os.rename(f"in/{old_name}", f"in/{new_name}")
        assert transform_and_export() == 0
        assert_table_ids(get_day_ids(1, 2))


def test_partition_moved_to_another_key_is_rejected(exported_table, capsys):
    shutil.copytree("in/day=1", "in/day=5")
    os.rename("in/day=2", "in/day=6")
    assert transform_and_export(input__where="day = 5") == 0  # day 1 is still in the input, so this is a copy
    assert transform_and_export() == 2
    assert "Delete 'day=2'" in capsys.readouterr().err


def test_equal_key_of_other_files_is_rejected(exported_table):
    write_ids(range(200), "in/day=01/part.parquet")
    assert transform_and_export(input__path="in/day=0*") == 2
    shutil.rmtree("in/day=1")
    assert transform_and_export() == 2


def test_source_table_may_be_overwritten_but_not_exchanged():
    for first_id in (0, 500):
        deltalake.write_deltalake("in", make_day_rows(1, first_id=first_id), mode="overwrite", partition_by=["day"])
        run_job()
        assert run_export() == 0
    deltalake.write_deltalake("other", make_day_rows(1, first_id=900), partition_by=["day"])
    assert transform_and_export(input__path="other") == 2


def test_predicate_survives_compaction_and_log_cleanup():
    write_day(1)
    run_job(input__where="id < 100060")
    assert run_export("--format", "delta") == 0
    compact_table()
    write_day(2)
    assert transform_and_export(input__where="day = 2") == 0
    clean_up_log()
    assert transform_and_export(input__where="id >= 100060") == 2
    write_day(1, n_rows=30, seed=9)
    assert transform_and_export(input__where="id < 100090 AND day = 1") == 0
    assert_table_ids(get_day_ids(1)[:30] + get_day_ids(2))
    assert len(os.listdir("table/_lda_stage_provenance")) == 1


@pytest.mark.parametrize("maintenance", [(), (compact_table,), (compact_table, clean_up_log)])
def test_rows_of_other_writer_are_retained(maintenance):
    export_two_days("delta")
    append_row(day=1)
    for step in maintenance:
        step()
    assert run_export() == 2
    write_day(2, seed=9)
    assert transform_and_export(input__where="day = 2") == (2 if clean_up_log in maintenance else 0)
    assert transform_and_export(input__where="day = 1") == 2
    assert read_table_ids() == [7, *get_day_ids(1, 2)]
    assert run_export("--replace") == 0
    assert_table_ids(get_day_ids(1))


def test_update_by_other_writer_is_retained(capsys):
    export_two_days("delta")
    deltalake.DeltaTable("table").update(new_values={"ld1": 0.0}, predicate="id = 100000")
    assert run_export() == 2
    assert "Another writer" in capsys.readouterr().err


def test_column_of_other_writer_is_retained():
    export_two_days("delta")
    deltalake.DeltaTable("table").alter.add_columns(deltalake.Field("review", "string"))
    for prefix in ("y", "z"):
        assert transform_and_export(output__prefix=prefix) == 0
    assert read_exported_rows("table").column_names == ["id", "label", "z1", "z2", "day", "review"]


def test_export_after_restore():
    export_two_days("delta")
    write_day(2, n_rows=30)
    assert transform_and_export() == 0
    deltalake.DeltaTable("table").restore(0)
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2)[:150])


def test_removed_path_is_never_added_again():
    export_two_days("delta")
    compact_table()
    assert run_export() == 0
    next(Path("table/day=1").glob("part-0000000-*")).write_bytes(b"PAR1")
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2))
    lines = [line for path in Path("table/_delta_log").glob("*.json") for line in path.read_text().splitlines()]
    added_paths = [action["add"]["path"] for action in map(json.loads, lines) if action.get("add")]
    assert len(added_paths) == len(set(added_paths)) == 7


@pytest.mark.parametrize(
    ("notes", "is_accepted"),
    [
        ([[1], [None], [2]], True),
        ([[1], [None], ["a"]], False),
        ([[None], ["a"]], False),
        ([None, ["a"]], False),
        ([["a"], None], False),
        ([["a"], pa.array(["a"]).dictionary_encode()], False),
    ],
)
def test_hive_table_remains_readable_after_schema_change(notes, is_accepted):
    for day, note in enumerate(notes, 1):
        columns = {} if note is None else {"note": pa.array(note).take([0] * 120)}
        write_ids(get_day_ids(day), f"in/day={day}/part.parquet", **columns)
        command = lda_stage.run if day == 1 else lda_stage.transform
        command(make_config(input__where=f"day = {day}"))
        assert run_export() == (0 if is_accepted or day < len(notes) else 2)
    row_count = 120 * (len(notes) - (not is_accepted))
    assert len(pl.read_parquet("table")) == len(pq.read_table("table")) == row_count
    assert len(duckdb.sql("FROM 'table/**/*.parquet'").fetchall()) == row_count


@pytest.mark.parametrize(
    ("path", "destination", "exit_code"),
    [
        ("in", "in/scores", 2),
        ("link", "in/scores", 2),
        ("in", "link/scores", 2),
        ("in/**/*.parquet", "in/scores", 2),
        ("in/day=*", "in/scores", 0),
        ("in", "in/_scores", 0),
    ],
)
def test_destination_must_not_be_input(path, destination, exit_code):
    write_day(1)
    Path("link").symlink_to("in")
    run_job(input__path=path)
    assert run_export(destination=destination) == exit_code
    assert run_job(input__path=path).status == "up_to_date"


@pytest.mark.parametrize(
    ("glob", "path", "expected"),
    [
        ("", "/in/day=1/a.parquet", True),
        ("", "/input/a.parquet", False),
        ("", "/in/_staging/a.parquet", False),
        ("day=*", "/in/day=1/x/a.parquet", True),
        ("*/a*", "/in/day=1/x/a.parquet", False),
        ("**/a*", "/in/a.parquet", True),
    ],
)
def test_input_pattern_matches_path(glob, path, expected):
    assert InputPattern("/in", glob).matches_path(path) is expected


def test_input_path_omits_url_credentials():
    def format_url(password, query):
        return format_input_path(parse_path(f"http://user:{password}@127.0.0.1/a.parquet?{query}"))

    path = format_url("hunter2", "id=1&token=hunter2&X-Amz-Date=1")
    assert "hunter2" not in path
    assert path == format_url("renewed", "id=1&token=renewed&X-Amz-Date=2")
    assert path != format_url("hunter2", "id=2&token=hunter2&X-Amz-Date=1")


@pytest.mark.parametrize("late_request", ["none", "delete_marker", "delete_part"])
def test_export_with_expired_lease_keeps_marker_of_complete_table(monkeypatch, late_request):
    export_two_days("parquet")
    write_day(3)
    lda_stage.transform(make_config())

    def suspend_export(self, *arguments):
        patch.undo()
        self._lease.file.delete()  # The next export deletes the lease file after the timeout.
        assert run_export() == 0
        if late_request != "none":
            next(Path("table").glob("_SUCCESS" if late_request == "delete_marker" else "day=1/*")).unlink()
        raise lease.LeaseExpiredError("The lease expired.")

    with monkeypatch.context() as patch:
        patch.setattr(hive.HiveTable, "_swap_parts", suspend_export)
        assert run_export() == 5
    assert Path("table/_SUCCESS").exists() == (late_request != "delete_part")


@pytest.mark.parametrize("values", [["01", "1", "007"], ["1.1", "1.10", "2"]])
def test_string_partition_values_of_a_table_are_not_read_as_numbers(values):
    Delta(make_day_rows(1, code=values * 40), by=("code",), mapping=None)
    run_job()
    assert run_export() == 0
    for path in ("out/current/data", "table"):
        assert pl.read_parquet(path).sort("id")["code"].to_list() == values * 40
        assert pq.read_table(path).sort_by("id")["code"].to_pylist() == values * 40


def test_output_column_names_must_differ_by_more_than_case():
    write_parquet(make_iris_table(LD1=[0] * 150))
    assert_rejected(2, "two columns named", "'LD1'", "'ld1'")
