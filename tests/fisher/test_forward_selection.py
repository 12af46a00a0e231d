"""Test forward feature selection (`fit.select`)."""

import logging
from unittest import mock

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lda_stage
from lda_stage.cli.main import main
from lda_stage.parquet.reader import ParquetReader
from lda_stage.sklearn import FisherLDA
from tests.features.business import MIXED_SETTINGS, encode_reference_matrix, make_business_table
from tests.helpers import (
    assert_equal_up_to_sign,
    assert_rejected,
    compute_reference_scores,
    fit_model,
    load_dataset,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    read_manifest,
    read_output,
    read_scores,
    run_job,
    write_files,
    write_parquet,
)


def select_by_brute_force(x, y, n_steps):
    """Return Wilks' lambda by selected column index, in step order, from the determinants of every candidate."""
    residuals = x - np.array([x[y == class_index].mean(axis=0) for class_index in range(y.max() + 1)])[y]
    within = residuals.T @ residuals
    total = np.cov(x.T, ddof=0) * len(x)
    steps = {}
    for _ in range(n_steps):
        submatrices = {j: np.ix_([*steps, j], [*steps, j]) for j in range(x.shape[1]) if j not in steps}
        candidates = {j: submatrix for j, submatrix in submatrices.items() if np.linalg.cond(total[submatrix]) < 1e12}
        wilks = {
            j: np.linalg.det(within[submatrix]) / np.linalg.det(total[submatrix]) for j, submatrix in candidates.items()
        }
        best_index = min(wilks, key=lambda j: float(f"{wilks[j]:.8g}"))
        steps[best_index] = wilks[best_index]
    return steps


def get_step_values(model, key):
    return [step[key] for step in model.diagnostics["steps"]]


def test_iris_steps_match_published_values():
    model = fit_model(make_iris_table(), fit__select=4)
    assert get_step_values(model, "feature") == ["x2", "x1", "x3", "x0"]
    np.testing.assert_allclose(
        get_step_values(model, "wilks"), [0.05862828, 0.03688411, 0.02497554, 0.02343863], atol=5e-9
    )
    np.testing.assert_allclose(get_step_values(model, "F"), [1180.16, 43.04, 34.57, 4.72], atol=0.005)
    assert get_step_values(model, "p")[3] == pytest.approx(0.0103, abs=5e-5)


@settings(max_examples=25)
@given(st.integers(2, 30), st.integers(2, 9), st.integers(0, 99))
def test_steps_match_brute_force_search(n_classes, n_features, seed):
    rng = np.random.default_rng(seed)
    x, y = make_blobs(120, n_features, n_classes, seed)
    x = x @ rng.normal(size=(n_features, n_features))
    weights = rng.integers(1, 4, len(y))
    expected = select_by_brute_force(x.repeat(weights, axis=0), y.repeat(weights), n_features - 1)
    lda = FisherLDA(select=len(expected)).fit(x * 10.0 ** rng.integers(-6, 6, n_features), y, weights)
    assert lda.selected_.tolist() == list(expected)
    np.testing.assert_allclose(get_step_values(lda.to_model(), "wilks"), list(expected.values()), rtol=1e-6)


def test_f_statistics_are_accurate_after_dominant_feature():
    x, y = make_blobs()
    f_statistics = [
        get_step_values(FisherLDA(select=3).fit(x + np.outer(y, [separation, 0, 0, 0]), y).to_model(), "F")
        for separation in (1e4, 1e7)
    ]
    np.testing.assert_allclose(f_statistics[0][1:], f_statistics[1][1:], rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_redundant_columns_are_not_selected(dtype):
    x, y = make_blobs(n_classes=6)
    extended_features = np.column_stack([x, x[:, 2], 3 * x[:, 0] + 50, x[:, 1] - x[:, 3], np.ones(len(x))]).astype(
        dtype
    )
    model = fit_model(make_table(extended_features, y), fit__select=7)
    assert model.diagnostics["warnings"] == [
        "fit.select chose 4 features, not 7: on these rows, no other feature can be added."
    ]
    assert get_step_values(model, "wilks")[-1] == pytest.approx(
        list(select_by_brute_force(x, y, 4).values())[-1], rel=1e-4
    )


def test_ties_are_resolved_independently_of_file_layout():
    x, y = make_blobs()
    rows = make_table(np.column_stack([x, x * 7 + 1]), y)
    single_file_model = fit_model(rows, fit__select=3)
    write_parquet(rows[:0])
    write_files(rows[200:], rows[:70], rows[70:200])
    assert (
        fit_model(fit__select=3).features
        == single_file_model.features
        == [f"x{j}" for j in sorted(select_by_brute_force(x, y, 3))]
    )


def test_selection_works_with_fewer_rows_than_features():
    x, y = make_blobs(24, 60)
    assert FisherLDA(select=4).fit(x, y).selected_.tolist() == list(select_by_brute_force(x, y, 4))
    with pytest.warns(UserWarning, match="chose .* features, not 40"):
        assert len(FisherLDA(select=40, shrinkage=0.1).fit(x, y).selected_) <= 21


def test_leaked_label_is_rejected_or_skipped():
    x, y = make_blobs()
    write_parquet(make_table(np.column_stack([x, y]), y))
    assert_rejected(3, "'x4'", "label leakage", fit__select=2)
    write_parquet(make_table(np.column_stack([x, x[:, 0] + 30 * y]), y))
    assert_rejected(3, "'x0', 'x4'", "label leakage", fit__select=3)
    model = fit_model(fit__select=3, fit__shrinkage=0.1)
    assert (len(model.features), "x0" in model.features) == (3, False)
    assert "skipped 'x0'" in model.diagnostics["warnings"][0]
    assert_rejected(2, "more components than features", fit__select=1, fit__components=2)


def test_model_and_transform_use_only_selected_columns(monkeypatch):
    read_task = mock.create_autospec(ParquetReader.read_task, side_effect=ParquetReader.read_task)
    monkeypatch.setattr(ParquetReader, "read_task", read_task)
    write_parquet(make_iris_table())
    run_job(fit__select=2)
    x, y = load_dataset()
    _, _, column_names, *_ = read_task.call_args.args
    assert set(column_names) == {"x1", "x2", "label", "id"}
    assert (lda_stage.load("out").features, read_output().column_names) == (["x1", "x2"], ["id", "label", "ld1", "ld2"])
    np.testing.assert_allclose(read_scores(), compute_reference_scores(x[:, 1:3], y), atol=1e-9)
    lda_stage.transform(make_config(output__path="again"), model="out")
    assert read_output("again/current") == read_output()
    write_parquet(make_iris_table().drop_columns(["x0", "x3"]))
    lda_stage.transform(make_config(output__path="fewer"), model="out")
    assert read_output("fewer/current") == read_output()
    assert run_job(input__features=["x1", "x2"], checks__max_drift=1e-9).status == "published"


def test_only_selected_vector_elements_are_used(capsys):
    x, y = load_dataset()
    rows = pa.table({"id": np.arange(150), "label": y, "x": x.tolist()})
    write_parquet(rows)
    run_job(fit__select=2, output__report=True)
    model = lda_stage.load("out")
    expected = compute_reference_scores(x[:, 1:3], y)
    assert model.features == ["x[1]", "x[2]"]
    x[:, 0] = np.nan
    rows = pa.table({"x": x.tolist()})
    assert main(["sql", "out", "--table", "rows"]) == 0
    sql_scores = duckdb.sql(capsys.readouterr().out).pl().select("ld1", "ld2")
    for actual in (read_scores(), model.transform(rows), model.transform(x[:, 1:3]), sql_scores):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(("max_categories", "n_selected"), [(100, 5), (100, 8), (3, 7)])
def test_only_selected_category_indicators_are_used(max_categories, n_selected, capsys):
    rows = make_business_table()
    write_parquet(rows)
    settings = MIXED_SETTINGS | {"input__max_categories": max_categories, "fit__align": True}
    names = fit_model(**settings, output__path="all").features
    x = encode_reference_matrix(rows, max_categories=max_categories)
    y = rows["label"].to_numpy()
    run_job(**settings, fit__select=n_selected, output__report=True)
    model = lda_stage.load("out")
    selected_indices = sorted(select_by_brute_force(x, y, n_selected))
    assert model.features == [names[j] for j in selected_indices]
    assert main(["sql", "out", "--table", "rows"]) == 0
    sql_scores = duckdb.sql(capsys.readouterr().out).pl().select("ld1", "ld2")
    for actual in (read_scores(), model.transform(rows), model.transform(x[:, selected_indices]), sql_scores):
        assert_equal_up_to_sign(actual, compute_reference_scores(x[:, selected_indices], y), 1e-9)
    write_parquet(rows.take(np.arange(len(rows))[::-1]))
    run_job(**settings, fit__select=n_selected, checks__max_drift=1e-9)


@pytest.mark.parametrize("holdout", [{"share": 0.3}, {"share": 0.3, "by": "id"}])
def test_selection_does_not_change_holdout(holdout, caplog):
    rows = make_business_table()
    write_parquet(rows)
    settings = MIXED_SETTINGS | {"fit__holdout": holdout}
    run_job(**settings, output__path="all")
    run_job(**settings, fit__select=2)
    lda_stage.transform(make_config(**settings, output__path="again"), model="out")
    assert (
        read_output("all/current")["held_out"] == read_output()["held_out"] == read_output("again/current")["held_out"]
    )
    write_parquet(rows.drop_columns(["city"]))
    lda_stage.transform(make_config(**settings, output__path="fewer"), model="out")
    assert ("does not identify the rows that were held out" in caplog.text) == ("by" not in holdout)


def test_missing_value_in_unselected_feature_does_not_prevent_scoring(caplog):
    x, y = load_dataset()
    x[::5, 0] = np.nan
    write_parquet(make_table(x, y))
    with caplog.at_level(logging.WARNING):
        run_job(fit__select=2, input__missing="skip")
    assert np.isfinite(read_scores()).all()
    assert read_manifest()["rows"]["fitted"] == 120
    assert "Rows skipped by the fit: 30 that have scores" in caplog.text
    settings = {"fit__select": 2, "input__missing": "skip", "output__path": "other"}
    fit_model(**settings)
    lda_stage.transform(make_config(**settings))
    assert_rejected(4, "max_incomplete", **settings, checks__max_incomplete=0.1)


def test_estimator_takes_all_columns_and_saved_model_takes_selected_columns():
    x, y = load_dataset()
    frame = pl.DataFrame(x, schema=["a", "b", "c", "d"])
    lda = FisherLDA(select=2).fit(frame, y)
    expected = compute_reference_scores(x[:, 1:3], y)
    lda_stage.save(lda, "saved")
    loaded_estimator = FisherLDA.load("saved")
    assert (lda.selected_.tolist(), loaded_estimator.selected_.tolist(), lda.means_.shape) == ([2, 1], [1, 0], (3, 4))
    for actual in (
        lda.transform(frame),
        (x - lda.xbar_) @ lda.scalings_,
        loaded_estimator.transform(frame.select("c", "b")),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_rare_category_that_equals_small_class_is_not_leak():
    x, y = make_blobs()
    y[:2] = 9
    write_parquet(make_table(x, y, kind=np.where(y == 9, "rare", np.array(["a", "b"])[np.arange(300) % 2])))
    assert len(fit_model(input__categorical="kind", fit__select=6).features) == 5


def test_model_is_not_reused_when_infrequent_categories_change():
    y = np.arange(900) // 3 % 3 == 0
    settings = {"input__features": None, "input__categorical": "c", "input__max_categories": 4, "fit__select": 1}
    models = []
    for common_categories, rare_categories in (("abc", "defgh"), ("def", "abcgh")):
        values = [
            rare_categories[i % 5] if label != (i % 50 == 0) else common_categories[i % 3] for i, label in enumerate(y)
        ]
        write_parquet(pa.table({"label": y, "c": values}))
        models.append((run_job(**settings, fit__keep_within=0.5).model, lda_stage.load("out").features))
    assert models == [("new", ["c=(other)"])] * 2


def test_same_selection_from_different_candidates_publishes_new_run():
    write_parquet(make_iris_table())
    run_job(fit__select=2)
    fit_model(fit__select=2, input__exclude="x0")
    assert run_job(fit__select=2, input__exclude="x0").status == "published"
    assert "x0" in read_output().column_names
