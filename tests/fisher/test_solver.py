"""Test the defining equations of LDA, and inputs that are numerically difficult."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.covariance import oas

import lda_stage
from lda_stage.dataset import tasks
from lda_stage.features import batches
from tests.helpers import (
    IRIS_EIGENVALUES,
    assert_iris_scores,
    assert_rejected,
    compute_reference_scores,
    fit_job,
    fit_model,
    load_dataset,
    make_blobs,
    make_iris_table,
    make_table,
    read_manifest,
    read_output,
    read_scores,
    replace_column,
    run_job,
    write_files,
    write_parquet,
)


@pytest.mark.parametrize("shrinkage", [0, 0.3])
@pytest.mark.parametrize("priors", ["proportional", "equal"])
@pytest.mark.parametrize("shape", [(500, 7, 4), (900, 5, 40), (900, 150, 6)])
def test_projected_within_scatter_is_identity_and_between_scatter_is_diagonal(shrinkage, priors, shape):
    x, y = make_blobs(*shape)
    model = fit_model(make_table(x[7:], y[7:]), fit__shrinkage=shrinkage, fit__priors=priors)
    projection = model.projection
    scatter = model.scatter
    n_rows = len(x) - 7
    within = (1 - shrinkage) * scatter.within + shrinkage * np.diag(scatter.within.diagonal())
    assert_allclose(projection.T @ within @ projection / n_rows, np.eye(projection.shape[1]), atol=1e-10)
    assert_allclose(projection.T @ scatter.between @ projection / n_rows, np.diag(model.eigenvalues), atol=1e-9)
    assert (np.diff(model.eigenvalues) <= 0).all()
    assert_allclose(scatter.total, np.cov(x[7:].T, bias=True) * n_rows, atol=1e-8)
    assert_allclose(model.center, model.discriminant.priors @ scatter.means)


@settings(max_examples=20)
@given(
    split_points=st.lists(st.integers(0, 150), max_size=4),
    row_group_size=st.integers(1, 150),
    block_row_count=st.integers(3, 150),
    task_value_count=st.sampled_from([1, 40_000, 1 << 23]),
)
def test_scores_are_independent_of_files_row_groups_and_blocks(
    tmp_path_factory, split_points, row_group_size, block_row_count, task_value_count
):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("split"))
        patch.setattr(batches, "get_block_row_count", lambda n_features: block_row_count)
        patch.setattr(tasks, "TASK_VALUE_COUNT", task_value_count)
        boundaries = [0, *sorted(split_points), 150]
        write_files(
            *(make_iris_table()[start:stop] for start, stop in itertools.pairwise(boundaries)),
            row_group_size=row_group_size,
        )
        assert_iris_scores()
        assert read_output()["id"].to_pylist() == list(range(150))


def test_model_id_of_single_wide_task_is_independent_of_worker_count(monkeypatch):
    monkeypatch.setattr(batches, "get_block_row_count", lambda n_features: 100)
    write_parquet(make_table(*make_blobs(2000, 130)))
    assert len({fit_job(compute__workers=workers, output__path=f"out{workers}").model_id for workers in (1, 2, 5)}) == 1


def test_sorted_labels_in_uneven_and_empty_files_give_correct_scores(one_task_per_row_group):
    write_files(make_iris_table()[:0], make_iris_table()[:3], make_iris_table()[3:100], make_iris_table()[100:])
    assert_iris_scores()


@pytest.mark.parametrize(("scale", "offset", "atol"), [(1, 1e8, 1e-6), (1e-6, 0, 1e-9), ([1, 1e9, 1, 1], 0, 1e-9)])
def test_scores_are_invariant_to_scale_and_offset(scale, offset, atol):
    x, y = load_dataset()
    write_parquet(make_table(x * scale + offset, y))
    assert_iris_scores(atol)


def test_float32_input_with_large_offset_is_accurate():
    x, y = load_dataset()
    model = fit_model(make_table(np.tile(x + 10_000, (400, 1)).astype("float32"), np.tile(y, 400)))
    assert_allclose(model.explained_variance_ratio, [0.9912122, 0.0087878], atol=1e-7)


@pytest.mark.parametrize(
    ("make_extra_column", "logged_names"),
    [
        (lambda x: np.zeros(150), ["x4"]),
        (lambda x: np.full(150, 0.1), ["x4"]),
        (lambda x: x[:, 2], ["x2", "x4"]),
        (lambda x: x[:, 0] + x[:, 3], ["x0", "x3", "x4"]),
        (lambda x: (x[:, 0] + x[:, 3]).astype("float32"), ["x0", "x3", "x4"]),
    ],
)
def test_redundant_column_is_dropped_and_logged(make_extra_column, logged_names, caplog, one_task_per_row_group):
    write_parquet(make_iris_table(x4=make_extra_column(load_dataset()[0])), row_group_size=40)
    assert_iris_scores()
    assert [f"x{j}" for j in range(5) if f"'x{j}'" in caplog.text] == logged_names


@pytest.mark.parametrize(("n_features", "offset"), [(64, 0), (384, 0), (64, 1)])
def test_layer_normalized_float32_embeddings_lose_one_rank(n_features, offset):
    x, y = make_blobs(3000, n_features, 5)
    x = (x + offset).astype("float32")
    x = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    assert fit_model(make_table(x, y)).diagnostics["rank"] == n_features - 1


def test_component_signs_are_independent_of_row_order():
    x, y = make_blobs(600)
    rng = np.random.default_rng(0)
    flag = (rng.random(600) < 0.02 + 0.45 * y).astype(float)
    x = np.column_stack(
        [0.01 * x + rng.normal(size=x.shape), np.eye(5)[rng.integers(0, 5, 600)], flag, 1 - flag, np.arange(600) == 7]
    )
    for shrinkage in (0, 0.2):
        models = [
            fit_model(make_table(x[permutation], y[permutation]), fit__shrinkage=shrinkage)
            for permutation in (rng.permutation(600) for _ in range(5))
        ]
        for model in models:
            assert_allclose(model.projection, models[0].projection, atol=1e-9)


@pytest.mark.parametrize("factor", [1, 0.1])
@pytest.mark.parametrize("shrinkage", [0, "auto"])
def test_leaked_label_is_rejected_with_column_name(factor, shrinkage):
    write_parquet(make_iris_table(x4=load_dataset()[1] * factor))
    assert_rejected(3, "'x4'", "input.exclude", fit__shrinkage=shrinkage)


def test_label_as_feature_or_in_linear_combination_is_rejected():
    x, y = load_dataset()
    write_parquet(make_iris_table(x4=x[:, 1] + y))
    assert "'x0'" not in assert_rejected(3, "'x1', 'x4'", "input.exclude")
    assert_rejected(3, "'label'", input__features=["x0", "label"])


def test_too_few_rows_require_shrinkage_and_auto_shrinkage_matches_oas():
    x, y = make_blobs(20, 60, 2)
    x[:, 1:] += 2 * x[:, :1]
    write_parquet(make_table(x, y))
    assert_rejected(3, "Too few rows", "shrinkage")
    assert_rejected(3, "too small", fit__shrinkage=1e-17)
    model = fit_model(fit__shrinkage="auto")
    eigenvalues, eigenvectors = np.linalg.eigh(
        model.scatter.within / np.sqrt(np.outer(*[model.scatter.within.diagonal()] * 2))
    )
    equivalent_samples = (
        eigenvectors[:, -18:] * np.sqrt(18 * eigenvalues[-18:])
    ).T  # There are 20 - 2 degrees of freedom.
    assert model.diagnostics["shrinkage"] == pytest.approx(oas(equivalent_samples, assume_centered=True)[1])
    assert 0 < model.diagnostics["shrinkage"] < 1


def test_degenerate_inputs_are_rejected_with_specific_messages():
    x, y = load_dataset()
    for rows, cause in [
        (make_iris_table()[:50], "only one class"),
        (make_iris_table()[:0], "No rows"),
        (replace_column(make_iris_table(), "label", pa.nulls(150, pa.int64())), "No rows"),
        (make_iris_table().take([0, 50, 100]), "has one row"),
        (make_table(np.vstack([x, x[::-1]]), np.repeat([0, 1], 150)), "identical"),
        (make_table(np.ones_like(x), y), "constant"),
    ]:
        write_parquet(rows)
        assert_rejected(3, cause)


def test_single_row_class_is_fitted_with_warning(caplog):
    assert_allclose(fit_model(make_iris_table()[:101]).eigenvalues, [27.6430091, 0.2576772], atol=1e-7)
    assert "one row, whose means are poorly estimated: 2" in caplog.text


def test_column_that_varies_only_in_single_row_class_is_dropped(caplog):
    model = fit_model(make_iris_table(x4=(np.arange(150) == 100) * 1.0)[:101])
    assert_allclose(model.eigenvalues, [27.6430091, 0.2576772], atol=1e-7)
    assert "'x4'" in caplog.text


def test_component_count_follows_components_explained_and_rank(caplog):
    write_parquet(make_iris_table())
    assert_rejected(3, "at most 2", fit__components=3)
    assert [fit_model(fit__explained=fraction).n_components for fraction in (0.5, 0.991, 0.992, 1)] == [1, 1, 2, 2]
    x, y = load_dataset()
    write_parquet(make_table(np.tile(x[:50], (3, 1)) + y[:, None] * [0.3, 0.7, -0.1, 1.1], y))
    assert fit_model().n_components == 1
    assert fit_model(fit__components=2).eigenvalues[1] == 0
    assert "Only 1 of the 2 components" in caplog.text


def test_small_eigenvalues_are_accurate_beside_dominant_eigenvalue():
    x, y = make_blobs(4000, 3, 8)
    x[:, 0] += 1e6 * y
    small_eigenvalues = fit_model(make_table(x, y)).eigenvalues[1:]
    x[:, 0] -= (1e6 - 1e4) * y
    assert_allclose(small_eigenvalues, fit_model(make_table(x, y)).eigenvalues[1:], rtol=1e-3)


@pytest.mark.slow
def test_twenty_thousand_classes_give_correct_scores_and_small_output():
    x, y = make_blobs(60_000, 20, 20_000)
    write_parquet(make_table(x, y))
    result = run_job(fit__components=2)
    assert_allclose(read_scores(), compute_reference_scores(x, y, 2), atol=1e-7)
    assert sum(read_manifest()["files"].values()) < 8_000_000
    assert result.accuracy["fitted"] == pytest.approx((lda_stage.load("out").predict(x) == y).mean(), abs=0.01)


def test_integer_weights_equal_repeated_rows():
    x, y = load_dataset()
    weights = np.arange(150) % 3 + 1
    weighted_model = fit_model(
        make_iris_table(w=weights), input__weight="w", input__features="*", input__exclude="id", fit__scaling="unbiased"
    )
    accuracy = run_job(input__weight="w").accuracy
    assert_allclose(weighted_model.eigenvalues, [31.3142519, 0.2391119], atol=1e-7)
    repeated_model = fit_model(make_table(x.repeat(weights, axis=0), y.repeat(weights)), fit__scaling="unbiased")
    assert_allclose(weighted_model.projection, repeated_model.projection)
    assert weighted_model.diagnostics["tests"]["wilks"] == pytest.approx(repeated_model.diagnostics["tests"]["wilks"])
    assert accuracy == pytest.approx(run_job().accuracy)


def test_zero_weight_excludes_row_and_invalid_weight_is_rejected():
    rows = pa.concat_tables(
        [make_iris_table(w=np.ones(150)), make_table(np.full((2, 4), 99.0), np.array([0, 7]), w=np.zeros(2))]
    )
    assert_allclose(fit_model(rows, input__weight="w").eigenvalues, IRIS_EIGENVALUES, atol=1e-7)
    for invalid_weight in (-1.0, None, np.inf):
        write_parquet(make_iris_table(w=[1.0] * 149 + [invalid_weight]))
        assert_rejected(3, "row 150", "weight 'w'", input__weight="w")
    write_parquet(make_iris_table(w=np.full(150, 1 / 150)))
    assert_rejected(3, "sum to 1", input__weight="w", fit__scaling="unbiased")
    assert_iris_scores(input__weight="w")
    assert lda_stage.load("out").diagnostics["tests"]["wilks"]["p"] is None


def test_explicit_priors_are_applied_and_validated():
    model = fit_model(make_iris_table(), fit__priors={0: 0.05, 1: 0.05, 2: 0.9})
    assert_allclose(model.explained_variance_ratio, [0.9934426, 0.0065574], atol=1e-7)
    assert_rejected(3, "is missing 2", "'two'", fit__priors={0: 0.05, 1: 0.05, "two": 0.9})


@pytest.mark.parametrize("missing", ["error", "mean"])
def test_overflow_error_names_column(missing):
    write_parquet(make_iris_table(x4=load_dataset()[0][:, 0] * 1e160))
    assert "'x0'" not in assert_rejected(3, "'x4'", "overflow", input__missing=missing)


def test_score_overflow_is_rejected():
    fit_model(make_iris_table())
    write_parquet(replace_column(make_iris_table(), "x0", [1.0] * 149 + [1e300]))
    assert_rejected(3, "row 150", "overflow float32", command=lda_stage.transform, output__dtype="float32")


@pytest.mark.parametrize("scaling", ["unbiased", "unit", "unit_standardized"])
def test_scaling_and_centering_do_not_change_predictions(scaling):
    x, y = load_dataset()
    default_model = fit_model(make_table(x + 1e6, y))
    scaled_model = fit_model(fit__scaling=scaling, fit__center=False)
    assert not scaled_model.center.any()
    assert (scaled_model.predict(x + 1e6) == default_model.predict(x + 1e6)).all()
    if scaling != "unbiased":
        assert_allclose(scaled_model.predict_proba(x + 1e6), default_model.predict_proba(x + 1e6), atol=1e-6)


def test_diagnostics_match_their_definitions():
    x, y = make_blobs(60, 3, 2)
    x -= 0.8 * np.array([x[y == class_index].mean(axis=0) for class_index in (0, 1)])[y]
    model = fit_model(make_table(x, y), fit__scaling="unbiased")
    diagnostics = model.diagnostics
    scores = model.transform(x)[:, 0]
    anova = stats.f_oneway(x[y == 0], x[y == 1])
    t_test = stats.ttest_ind(x[y == 0], x[y == 1])
    assert_allclose(
        [diagnostics["feature_tests"]["F"], diagnostics["feature_tests"]["p"], diagnostics["two_classes"]["t"]],
        [anova[0], anova[1], t_test[0]],
    )
    assert diagnostics["canonical_correlations"][0] == pytest.approx(abs(np.corrcoef(scores, y)[0, 1]))
    residuals = x - model.scatter.means[y]
    assert_allclose(
        np.ravel(diagnostics["structure"]), np.corrcoef((residuals @ model.projection).T, residuals.T)[0, 1:]
    )
    assert_allclose(np.ravel(diagnostics["standardized"]), model.projection[:, 0] * residuals.std(axis=0, ddof=2))
    mean_difference = -np.diff(model.scatter.means, axis=0)[0]
    t_squared = 15 * mean_difference @ np.linalg.solve(residuals.T @ residuals / 58, mean_difference)
    p_value = stats.f.sf(t_squared * 56 / (58 * 3), 3, 56)
    assert diagnostics["two_classes"]["hotelling_t2"]["value"] == pytest.approx(t_squared)
    assert_allclose(
        [test["p"] for test in (diagnostics["two_classes"]["hotelling_t2"], *diagnostics["tests"].values())], p_value
    )


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"fit__shrinkage": 0.1}, "shrinkage"),
        ({"fit__priors": "equal"}, "priors"),
        ({"fit__pooling": "equal"}, "pooled"),
    ],
)
def test_p_values_are_omitted_when_test_assumptions_fail(setting, reason):
    diagnostics = fit_model(make_iris_table()[10:], **setting).diagnostics
    assert reason in diagnostics["tests_do_not_hold"]
    assert {test["p"] for test in (*diagnostics["tests"].values(), *diagnostics["axis_tests"])} == {None}


def test_model_id_is_independent_of_workers_and_memory_limit(one_task_per_row_group):
    write_parquet(make_table(*make_blobs(3000, 40, 50)), row_group_size=170)
    settings = [{"compute__workers": n_workers} for n_workers in (1, 2, 7)] + [{"compute__memory": "400MiB"}]
    assert len({fit_job(output__path=f"out{i}", **overrides).model_id for i, overrides in enumerate(settings)}) == 1
