"""Test that the outputs of earlier releases in tests/stored still open."""

import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lda_stage
from lda_stage.cli.main import main
from tests.export.exported_table import read_exported_rows
from tests.features.business import MIXED_SETTINGS, make_business_table
from tests.helpers import (
    ROOT,
    make_blobs,
    make_config,
    make_table,
    read_output,
    read_scores,
    replace_column,
    run_job,
    write_parquet,
)


def test_format_1_output_opens_and_accepts_new_runs(capsys):
    shutil.copytree(ROOT / "tests/stored/format-1", "out", symlinks=True)
    model = lda_stage.load("out")
    x, y = make_blobs(30)
    np.testing.assert_allclose(model.transform(x)[:, 0], read_output()["ld1"], atol=1e-12)
    for arguments in (["show", "out"], ["report", "out"], ["sql", "out", "--table", "t"], ["export", "out", "table"]):
        assert main(arguments) == 0
    write_parquet(make_table(x, y))
    run_job(checks__max_drift=1e-9, checks__same_classes=True)
    assert main(["rollback", "out"]) == 0
    assert lda_stage.load("out").model_id == model.model_id


def test_format_2_output_opens_and_accepts_new_runs():
    shutil.copytree(ROOT / "tests/stored/format-2", "out", symlinks=True)
    model = lda_stage.load("out")
    rows = make_business_table(60)
    np.testing.assert_allclose(model.transform(rows)[:, 0], read_output()["ld1"], atol=1e-12)
    for arguments in (["show", "out"], ["report", "out"], ["sql", "out", "--table", "t"], ["export", "out", "table"]):
        assert main(arguments) == 0
    held_out = read_output()["held_out"]
    write_parquet(rows)
    run_job(**MIXED_SETTINGS, input__max_categories=5, fit__holdout={"share": 0.2}, checks__max_drift=1e-9)
    assert read_output()["held_out"] == held_out


def test_format_2_model_with_selected_features_opens():
    model = lda_stage.load(ROOT / "tests/stored/format-2-selected")
    rows = make_business_table(60)
    rows = rows.append_column("v", pa.array(make_blobs(60, 3, seed=1)[0].tolist()))
    write_parquet(rows)
    settings = MIXED_SETTINGS | {"input__features": ["x*", "v"], "fit__holdout": {"share": 0.2}, "fit__select": 8}
    run_job(**settings)
    np.testing.assert_allclose(model.transform(rows)[:, 0], read_output()["ld1"], atol=1e-12)
    new_model = lda_stage.load("out")
    assert (model.candidate_schema, model.features) == (new_model.candidate_schema, new_model.features)


FORMAT_3_SETTINGS = {
    "input__derived": {"x_product": "x0 * x1"},
    "input__features": ["x0", "x1", "x_product"],
    "input__categorical": "plan",
    "input__missing": "mean",
    "input__positive": "1",
    "fit__basis": "rbf",
    "fit__knots": 3,
    "fit__centers": 4,
    "fit__extra_components": 1,
    "fit__holdout": {"share": 0.2, "by": "id"},
    "output__predict": True,
    "checks__validate_partitions": True,
}


def make_format_3_day(day):
    """Return the rows of one of the five input partitions of tests/stored/format-3."""
    x, y = make_blobs(120, n_features=2, n_classes=2, seed=day)
    x[::10, 1] = np.nan
    table = make_table(x, y, plan=["basic", "basic", "premium"] * 40)
    return replace_column(table, "id", np.arange(120) + 1000 * day)


@pytest.mark.parametrize("stored_name", ["format-3", "format-3-saved"])
def test_format_3_model_reproduces_stored_scores(stored_name):
    model = lda_stage.load(ROOT / "tests/stored" / stored_name)
    rows = pa.concat_tables(map(make_format_3_day, range(5)))
    np.testing.assert_allclose(model.transform(rows), read_scores(ROOT / "tests/stored/format-3/current"), atol=1e-9)
    assert main(["show", str(ROOT / "tests/stored" / stored_name)]) == 0


def test_format_3_partition_baseline_validates_new_partitions():
    config = make_config(checks__validate_partitions=True, input__features=None)
    write_parquet(make_format_3_day(5), "in/day=5/part.parquet")
    lda_stage.transform(config, model=ROOT / "tests/stored/format-3")
    write_parquet(replace_column(make_format_3_day(6), "x0", np.zeros(120)), "in/day=6/part.parquet")
    with pytest.raises(lda_stage.CheckError, match="day=6"):
        lda_stage.transform(config, model=ROOT / "tests/stored/format-3")


def test_format_3_output_accepts_new_runs():
    shutil.copytree(ROOT / "tests/stored/format-3", "out", symlinks=True)
    stored_model_id = lda_stage.load("out").model_id
    for day in range(5):
        write_parquet(make_format_3_day(day), f"in/day={day}/part.parquet")
    assert run_job(**FORMAT_3_SETTINGS, fit__keep_within=0.01).model_id == stored_model_id
    for arguments in (["report", "out"], ["sql", "out", "--table", "t"], ["rollback", "out"]):
        assert main(arguments) == 0


@pytest.mark.parametrize("stored_name", ["export-format-3", "export-format-3-delta"])
def test_format_3_export_is_replaced_by_its_provenance(stored_name):
    shutil.copytree(ROOT / "tests/stored" / stored_name, "table")
    assert len(read_exported_rows("table")) == 240
    for day in range(2):
        with fsspec.open(f"memory://events/day={day}/part.parquet", "wb") as file:
            pq.write_table(make_format_3_day(day)[:100], file)
    run_job(input__path="memory://events", input__missing="mean")
    fsspec.filesystem("memory").rm("/events", recursive=True)
    assert main(["export", "out", "table"]) == 0
    assert len(read_exported_rows("table")) == 200
