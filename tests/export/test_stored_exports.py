"""The exports that releases 0.1.0 and 0.2.0 wrote: days 1 and 2 of `write_day`, with `input.where: id < 200060`."""

import shutil

import deltalake
import pyarrow as pa
import pytest

import lda_stage
from tests.export.exported_table import assert_table_ids, get_day_ids, read_exported_rows, run_export
from tests.helpers import ROOT, make_config, run_job, snapshot_files, write_day

STORED_IDS = get_day_ids(1, 2)[:180]


@pytest.fixture(params=["export-format-1", "export-format-2", "export-format-2-delta"], autouse=True)
def stored_export(request):
    shutil.copytree(ROOT / "tests/stored" / request.param, "table")
    for day in (1, 2):
        write_day(day)


def test_stored_export_is_readable():
    assert read_exported_rows("table")["id"].to_pylist() == STORED_IDS
    result = run_job(input__path="table", input__features="ld*", output__prefix="z")
    assert result.rows["written"] == 180


def test_run_with_all_stored_rows_replaces_them_and_records_provenance():
    run_job()
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2))
    write_day(2, n_rows=30, seed=9)
    run_job()
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2)[:150])


def test_run_without_some_stored_rows_needs_replace(capsys):
    snapshot_before = snapshot_files("table")
    run_job(input__where="day = 1 OR id >= 200030")  # more rows of day 2 than the table has, but not the first 30
    assert run_export() == 2
    assert "is not recorded" in capsys.readouterr().err
    assert snapshot_files("table") == snapshot_before
    assert run_export("--replace") == 0
    assert_table_ids(get_day_ids(1) + get_day_ids(2)[30:])


def test_labels_alone_do_not_identify_rows():
    run_job(output__keep=["label"])
    assert run_export() == 2


@pytest.mark.parametrize("stored_export", ["export-format-2", "export-format-2-delta"], indirect=True)
def test_sliding_window_continues_with_the_stored_model(stored_export):
    run_job(input__where="id < 200060")
    write_day(3)
    lda_stage.transform(make_config(input__where="day >= 2"))
    assert run_export() == 0
    assert_table_ids(get_day_ids(1, 2, 3))


@pytest.mark.parametrize("stored_export", ["export-format-2-delta"], indirect=True)
@pytest.mark.parametrize("has_unmanaged_row", [False, True])
def test_compacted_stored_table_is_compared_by_rows(stored_export, has_unmanaged_row):
    if has_unmanaged_row:
        deltalake.write_deltalake("table", pa.table({"id": [7], "day": [1]}), mode="append", schema_mode="merge")
    deltalake.DeltaTable("table").optimize.z_order(["id"])
    run_job()
    assert run_export() == (2 if has_unmanaged_row else 0)
    assert read_exported_rows("table")["id"].to_pylist() == (
        [7, *STORED_IDS] if has_unmanaged_row else get_day_ids(1, 2)
    )
