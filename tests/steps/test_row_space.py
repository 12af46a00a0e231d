"""Jobs with fewer rows than features. Most tests lower the threshold, so that the dense solver is a cheap oracle."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.fisher.row_statistics import MIN_ROW_SPACE_FEATURES
from lda_stage.parquet import column_groups, wide_files
from lda_stage.steps import solver_selection
from tests.helpers import (
    assert_rejected,
    make_blobs,
    make_config,
    make_table,
    measure_peak_memory,
    read_manifest,
    read_output,
    read_scores,
    run_job,
    write_config,
    write_parquet,
)


def make_vector_table(x, y, **extra_columns):
    vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
    return pa.table({"id": np.arange(len(x)), "label": y, "x": vectors} | extra_columns)


def write_wide_day(day, missing_fraction=0.0):
    generator = np.random.default_rng(day)
    x, y = make_blobs(18, 70, seed=day)
    x[:, 3] = 0.1
    x[generator.random(x.shape) < missing_fraction] = np.nan
    rows = make_vector_table(
        x,
        pa.array(y.astype(str), mask=np.arange(18) == 4),
        id=np.arange(18) + 100 * day,
        weight=generator.choice([0, 0.5, 1, 3], 18),
        color=generator.choice(["red", "green", "blue", "grey", "pink"], 18),
        size=pa.array(generator.integers(3, size=18), mask=generator.random(18) < 0.2),
    )
    write_parquet(rows, f"in/day={day}/part.parquet")


@pytest.fixture
def run_both_solvers(monkeypatch, caplog):
    """Return a function that runs a job with each solver, in the outputs `dense` and `row_space`, and compares them."""

    def compare_runs(**settings):
        warnings = {}
        for solver, threshold in (("dense", MIN_ROW_SPACE_FEATURES), ("row_space", 10)):
            monkeypatch.setattr(solver_selection, "MIN_ROW_SPACE_FEATURES", threshold)
            config = make_config(**{"fit__shrinkage": "auto", "output__path": solver} | settings)
            assert lda_stage.plan(config).solver == solver
            caplog.clear()
            lda_stage.run(config)
            warnings[solver] = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
        assert warnings["row_space"] == warnings["dense"]
        assert lda_stage.load("row_space").features == lda_stage.load("dense").features
        assert_allclose(read_scores("row_space/current"), read_scores("dense/current"), rtol=0, atol=1e-9)
        actual, expected = read_manifest("row_space/current"), read_manifest("dense/current")
        for key in ("rows", "accuracy", "model"):
            assert actual[key] == expected[key]
        return actual, expected

    return compare_runs


CATEGORIES = {"input__categorical": ["color", "size"], "input__max_categories": 4}


@pytest.mark.parametrize(
    ("missing_fraction", "settings"),
    [
        (0, {"input__weight": "weight", "fit__pooling": "equal", "fit__priors": "equal", "output__report": True}),
        (0, {"fit__holdout": {"share": 0.3}, "fit__where": "id % 7 != 0", "input__where": "day < 2"}),
        (0, {"fit__extra_components": 3, "input__weight": "weight"}),
        (0.005, {"input__missing": "skip", "fit__select": 4}),
        (0.1, {"input__missing": "mean", "input__weight": "weight", **CATEGORIES}),
        (0.1, {"input__missing": "mean", "fit__select": 8, "fit__holdout": {"share": 0.2, "by": "id"}, **CATEGORIES}),
    ],
)
def test_run_equals_dense_run(run_both_solvers, missing_fraction, settings):
    for day in range(3):
        write_wide_day(day, missing_fraction)
    run_both_solvers(**settings)


@pytest.mark.parametrize(("keep_within", "model"), [(0.5, "kept"), (1e-6, "new")])
def test_comparison_with_reference_equals_dense_comparison(run_both_solvers, keep_within, model):
    settings = {"fit__align": True, "fit__keep_within": keep_within, "checks__max_drift": 0.9}
    write_wide_day(0)
    write_wide_day(1)
    run_both_solvers(**settings)
    write_wide_day(2)
    actual, expected = run_both_solvers(**settings)
    assert actual["model"] == model
    assert actual["reference"]["drift"] == pytest.approx(expected["reference"]["drift"], abs=1e-9)


def test_no_file_grows_with_the_rows_and_the_stored_model_transforms():
    x, y = make_blobs(60, 2001, 2)
    write_parquet(make_vector_table(x, y))
    result = run_job(fit__shrinkage="auto", output__report=True, checks__validate_partitions=True)
    assert {path.parent.name for path in Path("out").rglob("*.entry")} == {"receipts"}
    with np.load(Path(result.path, "statistics.npz")) as arrays:
        assert sum(array.size for array in arrays.values()) < 10 * x.shape[1]
    scores = read_scores()
    assert_allclose(lda_stage.load("out").transform(x), scores, rtol=1e-9)
    lda_stage.transform(make_config(output__report=True, checks__max_drift=0.01))
    assert_allclose(read_scores(), scores, rtol=1e-9)
    aligned_ids = {
        lda_stage.run(make_config(fit__shrinkage="auto", fit__align=True), force=True).model_id for _ in "ab"
    }
    assert len(aligned_ids) == 1


@pytest.mark.parametrize(
    ("n_rows", "n_features", "where", "solver"),
    [
        (10, 2000, None, "dense"),
        (10, 2001, None, "row_space"),
        (2001, 2001, None, "dense"),
        (2001, 2001, "id < 9", "row_space"),
    ],
)
def test_plan_names_the_solver(n_rows, n_features, where, solver):
    write_parquet(make_vector_table(np.zeros((n_rows, n_features), np.int8), np.arange(n_rows) % 2))
    plan = lda_stage.plan(make_config(fit__where=where))
    assert plan.solver == solver
    assert f"solver       {solver.replace('_', ' ')}" in str(plan)


def test_unlabelled_rows_do_not_count_against_the_limit(monkeypatch):
    monkeypatch.setattr(solver_selection, "MIN_ROW_SPACE_FEATURES", 10)
    monkeypatch.setattr(solver_selection, "MAX_FEATURES", 20)
    x, y = make_blobs(100, 30)
    write_parquet(make_vector_table(x, pa.array(y, mask=np.arange(100) >= 29)))
    assert lda_stage.plan(make_config()).solver == "row_space"


def test_limits_are_named():
    write_parquet(make_vector_table(np.zeros((4, 1_000_001), np.int8), [0, 0, 1, 1]))
    assert_rejected(3, "1,000,001 features", "20,000, or 1,000,000 with fewer fitted rows than features")
    write_parquet(make_vector_table(np.zeros((100, 100_000), np.int8), np.arange(100) % 2))
    assert_rejected(2, "compute.memory allows 300 MiB", "fewer fitted rows", compute__memory="300MiB")


def test_unusable_input_is_rejected_as_by_dense_solver():
    x, y = make_blobs(12, 2001)
    write_parquet(make_vector_table(x, y))
    assert_rejected(3, "Too few rows: 12 rows in 3 classes", "Set fit.shrinkage: auto")
    assert_rejected(3, "No rows are left to fit", fit__where="id < 0")
    x[:, 5] = np.nan
    write_parquet(make_vector_table(x, y))
    assert_rejected(3, "No fitted row has a value of 'x[5]'", input__missing="mean")


@pytest.mark.parametrize("max_bytes", [column_groups.COLUMN_GROUP_BYTES, 0])
def test_files_with_many_columns_are_read_in_column_groups(monkeypatch, max_bytes):
    x, y = make_blobs(90, 7)
    tags = pa.array([["a", None], None, []] * 30)
    names = pa.array(["u", "v", None] * 30).dictionary_encode()
    write_parquet(make_table(x, y.astype(str), tags=tags, name=names), row_group_size=40)
    run_job(output__path="expected")
    group_counts = []

    def count_joined_groups(batches, join_columns=column_groups.join_columns):
        group_counts.append(len(batches))
        return join_columns(batches)

    for module in (column_groups, wide_files):
        monkeypatch.setattr(module, "MAX_STREAMED_COLUMNS", 5)
        monkeypatch.setattr(module, "MAX_GROUP_COLUMNS", 3)
        monkeypatch.setattr(module, "COLUMN_GROUP_BYTES", max_bytes)
        monkeypatch.setattr(module, "join_columns", count_joined_groups)
    run_job()
    assert min(group_counts) >= 3
    assert_allclose(read_scores(), read_scores("expected/current"), atol=1e-12)
    passthrough_names = ["id", "label", "tags", "name"]
    assert read_output().select(passthrough_names) == read_output("expected/current").select(passthrough_names)


@pytest.mark.slow
def test_peak_memory_is_within_target_and_plan():
    write_parquet(make_vector_table(*make_blobs(200, 50_000, 4)))
    exit_code, stderr, peak_bytes = measure_peak_memory("run", write_config(fit__shrinkage="auto"))
    assert exit_code == 0, stderr
    assert peak_bytes < min(600 << 20, lda_stage.plan("job.yaml").peak_memory)
