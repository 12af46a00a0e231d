import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import lda_stage
from lda_stage.cli.main import main
from lda_stage.features import batches
from lda_stage.parquet.reader import ParquetReader
from lda_stage.steps import accumulate
from tests.features.business import compute_sklearn_scores, make_business_table
from tests.helpers import (
    assert_equal_up_to_sign,
    compute_reference_scores,
    fit_job,
    make_blobs,
    make_table,
    read_manifest,
    read_scores,
    replace_column,
    run_job,
    write_parquet,
)


def test_mean_imputation_reads_each_partition_once(monkeypatch):
    read_task = mock.create_autospec(ParquetReader.read_task, side_effect=ParquetReader.read_task)
    monkeypatch.setattr(ParquetReader, "read_task", read_task)
    days = [make_business_table(200, seed=day, first_id=200 * day, missing_fraction=0.2 * day) for day in range(3)]
    days[2] = replace_column(days[2], "x3", pa.nulls(200, pa.float64()))
    for day, rows in enumerate(days):
        write_parquet(rows, f"in/day={day}/part.parquet")
        fit_job(input__missing="mean")
        assert read_task.call_count == day + 1
    assert run_job(input__missing="mean").model_id == run_job(input__missing="mean", output__path="uncached").model_id
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(pa.concat_tables(days), categorical_columns=()), 1e-9)


@pytest.mark.parametrize("pooling", ["by_size", "equal"])
def test_fill_value_is_weighted_mean_of_fitted_rows(pooling):
    rows = make_business_table()
    weights = np.random.default_rng(0).random(600)
    x = np.column_stack([rows[f"x{j}"] for j in range(4)])
    x[500:] = np.where(np.isnan(x[500:]), np.nan, -2147483648)
    means = np.ma.average(np.ma.masked_invalid(x[:500]), axis=0, weights=weights[:500]).data
    options = {"input__weight": "w", "fit__where": "id < 500", "fit__pooling": pooling}
    write_parquet(make_table(np.where(np.isnan(x), means, x), rows["label"], w=weights), "imputed/part.parquet")
    for day in range(3):
        write_parquet(make_table(x, rows["label"], w=weights)[::-1][200 * day :][:200], f"in/day={day}/part.parquet")
    run_job(**options, input__path="imputed", output__path="expected")
    run_job(**options, input__missing="mean")
    np.testing.assert_allclose(read_scores(), read_scores("expected/current"), atol=1e-9, rtol=1e-9)


def test_sparse_column_with_large_offset_retains_precision(monkeypatch):
    monkeypatch.setattr(batches, "get_block_row_count", lambda n_features: 500)
    x, y = make_blobs(20_000)
    x = np.round(x * 1024) / 1024
    x[np.arange(20_000) % 997 != 900, 0] = np.nan
    rows = make_table(x + 2.0**30, y)
    for day in range(4):
        write_parquet(rows[5000 * day :][:5000], f"in/day={day}/part.parquet")
    run_job(input__missing="mean")
    assert lda_stage.load("out").fill_values[0] - 2**30 == pytest.approx(np.nanmean(x[:, 0]), abs=1e-6)
    np.testing.assert_allclose(
        read_scores(), compute_reference_scores(np.where(np.isnan(x), np.nanmean(x, axis=0), x), y), atol=1e-4
    )


def test_null_vectors_use_one_missing_indicator(monkeypatch):
    column_counts = []
    original_function = accumulate.Accumulator
    monkeypatch.setattr(
        accumulate,
        "Accumulator",
        lambda column_count, *args: column_counts.append(column_count) or original_function(column_count, *args),
    )
    x, y = make_blobs(600, 30)
    write_parquet(pa.table({"id": range(600), "label": y, "x": pa.array(list(x), mask=np.arange(600) % 7 == 0)}))
    run_job(input__missing="mean")
    assert column_counts == [31]
    assert read_manifest()["gaps"] == {"x": 86}
    x[::7] = x[np.arange(600) % 7 > 0].mean(axis=0)
    np.testing.assert_allclose(read_scores(), compute_reference_scores(x, y), atol=1e-9)


@pytest.mark.parametrize(("missing_policy", "title"), [("skip", "Rows skipped"), ("mean", "Rows imputed")])
def test_log_show_and_report_count_missing_values_by_column(missing_policy, title, caplog, capsys):
    caplog.set_level(logging.INFO)
    x, y = make_blobs(200)
    x[:30, 2] = np.nan
    x[20:40, 0] = np.inf
    write_parquet(make_table(x, y))
    expected_summary = "40 of 200 (20.0%), for missing values in 'x2' (30), 'x0' (20)"
    for command in (fit_job, run_job):
        caplog.clear()
        command(input__missing=missing_policy)
        assert f"{title}: {expected_summary}" in caplog.text
    assert main(["show", "out"]) == main(["report", "out"]) == 0
    for output in (capsys.readouterr().out, Path("report.html").read_text().replace("&#39;", "'")):
        assert title in output and expected_summary in output
