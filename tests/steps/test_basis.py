"""`fit.basis` in the job: quality, the defining equations, storage, the cache and errors."""

import logging
import shutil

import numpy as np
import pyarrow as pa
import pytest
import scipy.linalg
from sklearn.metrics import log_loss, roc_auc_score

import lda_stage
from lda_stage.features.category_keys import encode_categories
from lda_stage.fisher.ridge import RELATIVE_RIDGE
from lda_stage.steps.accumulate import StatisticsPass
from lda_stage.steps.basis_sample import SamplePass
from tests.helpers import (
    assert_equal_up_to_sign,
    assert_rejected,
    fit_model,
    make_blobs,
    make_config,
    make_table,
    read_manifest,
    read_scores,
    replace_column,
    run_job,
    write_day,
    write_files,
    write_parquet,
)

RBF = {"fit__basis": "rbf", "fit__centers": 24}
MIXED = RBF | {"input__features": ["x*", "vector"], "input__categorical": "color", "input__missing": "mean"}


def make_checkerboard(n_rows, seed=0):
    """Return a table whose label is an interaction of x0 and x1, with no additive effect."""
    x = np.random.default_rng(seed).normal(size=(n_rows, 3))
    return make_table(x, (x[:, 0] * x[:, 1] > 0).astype(int))


def make_mixed_table(n_rows=600, seed=0):
    generator = np.random.default_rng(seed)
    x, y = make_blobs(n_rows, 3, seed=seed)
    x[generator.random(n_rows) < 0.1 * y, 1] = np.nan
    x[:, 2] += 1e9
    vector = pa.FixedSizeListArray.from_arrays((generator.normal(size=(n_rows, 3)) + y[:, None]).ravel(), 3)
    color = np.array(["red", "green", "blue", None])[(y + generator.integers(3, size=n_rows)) % 4]
    return make_table(x, y, vector=vector, color=color, weight=generator.uniform(1, 5, n_rows))


def compute_accuracy(model, table):
    return (model.predict(table) == table["label"].to_numpy()).mean()


@pytest.fixture
def read_passes(monkeypatch):
    """A list to which each task of the sampling pass and of pass 1 appends the title of its pass."""
    titles = []
    for pass_type in (SamplePass, StatisticsPass):

        def process_task(self, task, context, original=pass_type.process_task):
            titles.append(self.title)
            return original(self, task, context)

        monkeypatch.setattr(pass_type, "process_task", process_task)
    return titles


def test_spline_fits_nonlinear_effect_and_rbf_fits_interaction():
    x = np.random.default_rng(0).normal(size=(2000, 2))
    table = make_table(x, (np.abs(x[:, 0]) > 0.7).astype(int))
    assert compute_accuracy(fit_model(table[:1000], fit__basis="spline"), table[1000:]) > 0.96
    test_table = make_checkerboard(1000, seed=1)
    assert compute_accuracy(fit_model(make_checkerboard(1500), fit__basis="spline"), test_table) < 0.6
    assert compute_accuracy(fit_model(fit__basis="rbf"), test_table) > 0.93


@pytest.mark.parametrize("basis", ["spline", "rbf"])
def test_basis_is_as_accurate_as_linear_on_few_gaussian_rows(basis):
    generator = np.random.default_rng(0)
    y = generator.integers(2, size=5300)
    table = make_table(generator.normal(size=(len(y), 10)) + 0.5 * y[:, None], y)
    linear_accuracy = compute_accuracy(fit_model(table[:300]), table[300:])
    assert compute_accuracy(fit_model(fit__basis=basis), table[300:]) > linear_accuracy - 0.01


@pytest.mark.parametrize("basis", ["spline", "rbf"])
def test_probabilities_are_calibrated(basis):
    table = make_table(*make_blobs(4000, n_features=2, n_classes=4))
    y = table["label"].to_numpy()[1500:]
    linear_loss = log_loss(y, fit_model(table[:1500]).predict_proba(table[1500:]))
    assert log_loss(y, fit_model(fit__basis=basis).predict_proba(table[1500:])) < 1.2 * linear_loss


def test_kernels_do_not_degrade_ranking_of_gaussian_classes():
    generator = np.random.default_rng(0)
    y = generator.integers(2, size=6000)
    table = make_table(generator.normal(size=(len(y), 8)) + 0.8 * y[:, None], y)
    linear_auc = roc_auc_score(y[2000:], fit_model(table[:2000]).predict_proba(table[2000:])[:, 1])
    assert roc_auc_score(y[2000:], fit_model(fit__basis="rbf").predict_proba(table[2000:])[:, 1]) > linear_auc - 0.002


def test_scores_solve_the_penalized_eigenproblem():
    table = make_mixed_table()
    write_files(table[:250], table[250:])
    model = lda_stage.load(run_job(**MIXED, input__weight="weight").path)
    values = np.column_stack([*(table[f"x{j}"] for j in range(3)), np.stack(table["vector"].to_numpy())])
    categories = [encode_categories(table["color"].combine_chunks(), model.categorical[0])]
    x = model.encoder.encode_rows(values, categories)[:, 3:]
    y = table["label"].to_numpy()
    weights = table["weight"].to_numpy()
    means = np.array([np.average(x[y == k], axis=0, weights=weights[y == k]) for k in range(3)])
    mean = np.average(x, axis=0, weights=weights)
    within_scatter = (x - means[y]).T * weights @ (x - means[y])
    between_scatter = (means[y] - mean).T * weights @ (means[y] - mean)
    ridge = model.basis.get_feature_penalties(4)[3:] * weights.mean() + RELATIVE_RIDGE * within_scatter.diagonal()
    components = scipy.linalg.eigh(between_scatter, within_scatter + np.diag(ridge))[1][:, :-3:-1] * np.sqrt(
        weights.sum()
    )
    assert_equal_up_to_sign(read_scores(), (x - mean) @ components, atol=1e-7)
    assert not model.projection[:3].any()


def test_job_saved_model_and_dicts_return_equal_scores(caplog):
    table = make_mixed_table()
    write_parquet(table)
    model = lda_stage.load(run_job(**MIXED, output__report=True).path)
    assert [record.message for record in caplog.records if "Dropped" in record.message] == []
    np.testing.assert_allclose(model.transform(table), read_scores(), atol=1e-10)
    assert "basis" in model.diagnostics["tests_do_not_hold"]
    assert model.diagnostics["tests"]["wilks"]["p"] is None

    lda_stage.save(model, "saved")
    new_table = replace_column(make_mixed_table(50, seed=1), "color", ["unseen", "red"] * 25)
    write_parquet(new_table, "new/part.parquet")
    lda_stage.transform({"input": {"path": "new"}, "output": {"path": "scored"}}, model="saved")
    expected_scores = model.transform(new_table)
    np.testing.assert_allclose(read_scores("scored/current"), expected_scores, atol=1e-10)
    np.testing.assert_allclose(lda_stage.load("saved").transform(new_table.to_pylist()), expected_scores, atol=1e-10)


def test_scores_are_constant_outside_the_knots_and_null_for_skipped_rows():
    model = fit_model(make_checkerboard(400), **RBF, input__missing="skip")
    scores = model.transform(np.array([[10, 0, 0], [1e300, 0, 0], [np.nan, 0, 0]]))
    assert scores[0] == pytest.approx(scores[1])
    assert np.isnan(scores[2]).all()


def test_model_does_not_depend_on_held_out_labels_or_workers(one_task_per_row_group):
    table = make_checkerboard(600)
    write_parquet(table, row_group_size=200)
    settings = RBF | {"fit__where": "id < 500"}
    model_id = fit_model(**settings, compute__workers=1).model_id
    labels = table["label"].to_numpy()
    write_parquet(replace_column(table, "label", np.append(labels[:500], 1 - labels[500:])), row_group_size=200)
    shutil.rmtree("out")
    assert fit_model(**settings, compute__workers=3).model_id == model_id


@pytest.mark.slow
def test_process_and_thread_executors_fit_equal_models():
    write_files(make_mixed_table(), make_mixed_table(seed=1))
    model_id = run_job(**MIXED).model_id
    assert (
        run_job(**MIXED, compute__scheduler="processes", compute__workers=1, output__path="other").model_id == model_id
    )


def test_float32_products_agree_with_float64():
    table = make_checkerboard(4000)
    scores = fit_model(table, fit__basis="rbf", fit__centers=200).transform(table)
    exact_scores = fit_model(fit__basis="rbf", fit__centers=200, fit__precision="float64").transform(table)
    assert 1e-12 < np.abs(scores - exact_scores).max() < 1e-3


@pytest.mark.parametrize("setting", [{"fit__align": True}, {"fit__keep_within": 0.1}, {"checks__max_drift": 0.1}])
def test_new_day_reuses_the_basis_and_reads_only_that_day(setting, read_passes):
    for day in range(3):
        write_day(day)
    first_model = lda_stage.load(run_job(**RBF, **setting).path)
    write_day(3)
    assert lda_stage.plan(make_config(**RBF, **setting)).cached_tasks == 3
    read_passes.clear()
    second_model = lda_stage.load(run_job(**RBF, **setting).path)
    assert read_passes == ["accumulate"]
    assert second_model.basis.digest == first_model.basis.digest
    assert read_manifest()["reference"]["drift"] < 0.02


def test_changed_solver_setting_reads_no_rows_and_changed_centers_resample(read_passes):
    fit_model(make_checkerboard(400), **RBF, fit__align=True)
    read_passes.clear()
    fit_model(**RBF, fit__priors="equal", fit__shrinkage=0.1)
    assert read_passes == []
    assert len(fit_model(fit__basis="rbf", fit__centers=5, fit__align=True).basis.centers) == 5


def test_reused_basis_is_remapped_to_reordered_features():
    table = make_checkerboard(400)
    expected_scores = fit_model(table, **RBF, fit__align=True).transform(table)
    run_job(**RBF, fit__align=True, input__features=["x2", "x1", "x0"])
    np.testing.assert_allclose(read_scores(), expected_scores, atol=1e-8)


def test_select_retains_a_feature_without_linear_effect():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(800, 5))
    color = generator.choice(["red", "blue"], len(x))
    table = make_table(x, (x[:, 3] ** 2 + (color == "red") > 1.2).astype(int), color=color)
    write_parquet(table)
    result = run_job(**RBF, input__categorical="color", fit__select=2, fit__holdout={"share": 0.2}, output__report=True)
    assert lda_stage.load(result.path).feature_schema.column_names == ["x3", "color"]
    assert result.accuracy["held_out"] > 0.9


@pytest.mark.parametrize("layout", ["categorical", "vector", "constant", "equal pooling", "six rows"])
def test_degenerate_inputs_fit_without_rank_warnings(layout, caplog):
    table = make_mixed_table(200).append_column("constant", pa.array([0.1] * 200))
    table = table.append_column("copy", table["x0"]).append_column("empty", pa.nulls(200, pa.float64()))
    settings = {
        "categorical": {"input__features": []},
        "vector": {"input__features": "vector", "input__categorical": []},
        "constant": {"input__features": ["x0", "copy", "constant", "empty"]},
        "equal pooling": {"fit__pooling": "equal", "fit__scaling": "unit", "fit__center": False},
        "six rows": {"fit__where": "id < 6", "input__features": ["x0", "vector"], "input__categorical": []},
    }[layout]
    with caplog.at_level(logging.WARNING):
        model = fit_model(table, **MIXED | settings)
    assert np.isfinite(model.transform(table)).all()
    assert "Dropped" not in caplog.text


@pytest.mark.parametrize("is_combination", [False, True])
def test_leaked_label_is_an_error(is_combination):
    table = make_checkerboard(2500)
    leaked_feature = table["label"].to_numpy() + is_combination * table["x0"].to_numpy()
    write_parquet(table.append_column("x_leak", pa.array(leaked_feature)))
    assert_rejected(3, "x_leak", "label leakage", fit__basis="rbf", fit__centers=200)


def test_oversized_basis_is_rejected_before_reading(read_passes):
    write_parquet(make_checkerboard(20_000))
    assert_rejected(2, "fit.knots", "20,000", fit__basis="spline", fit__knots=10_000)
    assert_rejected(2, "fit.knots", "memory", fit__basis="spline", fit__knots=3000, compute__memory="1GiB")
    assert read_passes == []
