import logging
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lda_stage
from lda_stage.executor import limit_blas_threads
from lda_stage.fisher import accumulator, solver
from lda_stage.sklearn import FisherLDA
from lda_stage.steps import accumulate
from tests.fisher import hard_tables
from tests.fisher.hard_tables import (
    FLOAT32_TRANSFORMS,
    OTHER_TRANSFORMS,
    REJECTED_TRANSFORMS,
    compute_errors,
    fit_in_memory,
    make_rows,
)
from tests.helpers import (
    fit_model,
    make_config,
    make_table,
    read_manifest,
    read_output,
    read_scores,
    run_job,
    write_files,
    write_parquet,
)

EIGENVALUE_TOLERANCE = 1e-6
SCORE_TOLERANCE = 2e-4


def assert_within_bound(x, y, **options):
    fast_fit, exact_fit = (fit_in_memory(x, y, precision, **options) for precision in ("auto", "float64"))
    assert not exact_fit.is_fast
    assert fast_fit.warnings == exact_fit.warnings
    if isinstance(exact_fit.model, str):
        assert fast_fit.model == exact_fit.model
        return fast_fit
    assert fast_fit.model.retained_indices.tolist() == exact_fit.model.retained_indices.tolist()
    assert fast_fit.model.features == exact_fit.model.features
    eigenvalue_error, score_error = compute_errors(
        fast_fit.model, exact_fit.model, x[:, [int(name[1:]) for name in exact_fit.model.features]]
    )
    assert eigenvalue_error <= EIGENVALUE_TOLERANCE
    assert score_error <= SCORE_TOLERANCE
    return fast_fit


@pytest.fixture(autouse=True)
def single_threaded_blas():
    with limit_blas_threads(with_scipy=True):
        yield


@pytest.fixture
def gram_dtypes(monkeypatch):
    """Return a list that records the dtype of each block of over 1000 rows that is passed to `compute_gram`."""
    dtype_names = []

    def record_dtype(x, original):
        if len(x) > 1000:
            dtype_names.append(x.dtype.name)
        return original(x)

    for module in (accumulator, accumulate):
        monkeypatch.setattr(module, "compute_gram", partial(record_dtype, original=module.compute_gram))
    return dtype_names


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "transform", FLOAT32_TRANSFORMS + OTHER_TRANSFORMS + REJECTED_TRANSFORMS, ids=lambda transform: transform.__name__
)
def test_auto_precision_stays_within_error_bound(transform, order):
    x, y = make_rows(transform)
    fast_fit = assert_within_bound(np.asarray(x, order=order), y)
    assert isinstance(fast_fit.model, str) == (transform in REJECTED_TRANSFORMS)
    assert fast_fit.is_fast or transform not in FLOAT32_TRANSFORMS


@pytest.mark.parametrize("n_rare", [0, 60], ids=["few classes", "many, some large"])
def test_sorted_classes_with_close_means_stay_within_error_bound(n_rare):
    for seed in range(17, 20):
        rng = np.random.default_rng(seed)
        y = np.sort(rng.integers(5, size=30_000))
        y[::30] = 5 + np.arange(1000) % n_rare if n_rare else y[::30]
        x = rng.normal(size=(len(y), 66)) + rng.normal(0, 0.02, (y.max() + 1, 66))[y]
        assert assert_within_bound(x.astype(np.float32), y).is_fast or n_rare


def test_skewed_weights_stay_within_error_bound():
    for seed in range(6):
        x, y = make_rows(hard_tables.keep_rows_unchanged, seed, n_rows=9000, n_features=130, n_classes=60)
        assert_within_bound(x, y, weights=np.random.default_rng(seed).lognormal(0, 3, len(y)))


def test_small_difference_exceeds_error_bound_without_component_check(monkeypatch):
    monkeypatch.setattr(solver, "exceeds_error_bound", lambda *_: False)
    tables = [make_rows(hard_tables.add_small_difference, seed) for seed in range(3)]
    errors = [
        compute_errors(*(fit_in_memory(x, y, precision).model for precision in ("auto", "float64")), x)[0]
        for x, y in tables
    ]
    assert max(errors) > EIGENVALUE_TOLERANCE


def test_unguarded_float32_products_miss_null_direction_of_layer_norm():
    x, y = make_rows(hard_tables.apply_layer_norm)
    residuals = x - np.array([x[y == class_index].mean(axis=0) for class_index in range(5)])[y]
    assert abs(np.linalg.eigvalsh((residuals.T @ residuals).astype(float) / len(x))[0]) > 1e-10
    assert "Dropped 1 direction" in fit_in_memory(x, y, "auto").warnings[0]


@settings(max_examples=25)
@given(
    transforms=st.lists(st.sampled_from(FLOAT32_TRANSFORMS + OTHER_TRANSFORMS), min_size=1, max_size=3, unique=True),
    seed=st.integers(0, 1 << 16),
    n_rows=st.integers(8000, 14_000),
    n_features=st.sampled_from([66, 100, 128]),
    n_classes=st.sampled_from([2, 7, 60, 500]),
    weighted=st.booleans(),
    options=st.sampled_from([{}, {"shrinkage": "auto"}, {"priors": "equal"}, {"select": 10}]),
)
@example(
    transforms=[hard_tables.correlate_columns],
    seed=0,
    n_rows=13_999,
    n_features=66,
    n_classes=60,
    weighted=False,
    options={},
)
def test_combined_transforms_stay_within_error_bound(
    transforms, seed, n_rows, n_features, n_classes, weighted, options
):
    rng = np.random.default_rng(seed)
    x, y = hard_tables.make_gaussian_rows(rng, n_rows, n_features, n_classes)
    with np.errstate(all="ignore"):
        for transform in transforms:
            x = np.nan_to_num(transform(x.astype(float), y, rng).astype(np.float32), posinf=0, neginf=0)
    assert_within_bound(x, y, weights=rng.lognormal(size=n_rows) if weighted else None, **options)


def make_vector_table(x, y):
    return pa.table(
        {"id": np.arange(len(x)), "label": y, "x": pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])}
    )


@pytest.mark.parametrize("make_input_table", [make_table, make_vector_table])
@pytest.mark.parametrize(
    "transform", [hard_tables.keep_rows_unchanged, hard_tables.apply_layer_norm, hard_tables.set_degenerate_columns]
)
def test_fit_and_transform_use_float32_path(gram_dtypes, transform, make_input_table):
    x, y = make_rows(transform)
    write_parquet(make_input_table(x, y))
    exact_model = lda_stage.load(run_job(fit__precision="float64", output__dtype="float32").path)
    assert set(gram_dtypes) == {"float64"}
    exact_scores = read_scores()
    np.testing.assert_array_equal(exact_scores, exact_model.transform(x).astype(np.float32))
    gram_dtypes.clear()
    fast_model = lda_stage.load(run_job(output__dtype="float32").path)
    assert set(gram_dtypes) == {"float32"}
    assert fast_model.diagnostics["warnings"] == exact_model.diagnostics["warnings"]
    assert compute_errors(fast_model, exact_model, x)[0] <= EIGENVALUE_TOLERANCE
    assert np.abs(read_scores() - exact_scores).max() <= SCORE_TOLERANCE
    # Scores that were computed in float64 and then rounded would all be equal.
    assert (read_scores() != fast_model.transform(x).astype(np.float32)).mean() > 0.3
    lda_stage.transform(make_config(output__dtype="float32", fit__precision="float64"))
    np.testing.assert_array_equal(read_scores(), fast_model.transform(x).astype(np.float32))


@pytest.mark.parametrize("transform", [hard_tables.add_tiny_difference, hard_tables.add_large_offsets])
def test_scores_with_cancellation_are_computed_in_float64(transform):
    x, y = make_rows(transform)
    write_parquet(make_table(x, y))
    model = lda_stage.load(run_job(output__dtype="float32").path)
    np.testing.assert_allclose(read_scores(), model.transform(x), atol=2e-6, rtol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float16])
def test_smaller_dtypes_use_float32_path(gram_dtypes, dtype):
    x, y = make_rows(hard_tables.keep_rows_unchanged)
    x = (x * 8 + 60).astype(dtype)
    fast_model = fit_model(make_vector_table(x, y))
    assert set(gram_dtypes) == {"float32"}
    assert compute_errors(fast_model, fit_model(fit__precision="float64"), x)[0] <= EIGENVALUE_TOLERANCE


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda x: x.astype(float), {}),
        (lambda x: x[:, :64], {}),
        (lambda x: x[:7000], {}),
        (lambda x: x, {"fit__pooling": "equal"}),
        (lambda x: x, {"input__categorical": "kind"}),
    ],
)
def test_ineligible_inputs_use_float64(gram_dtypes, transform, options):
    x, y = make_rows(hard_tables.keep_rows_unchanged)
    x = transform(x)
    assert fit_model(make_table(x, y[: len(x)], kind=np.arange(len(x)) % 3), **options).n_components == 4
    assert set(gram_dtypes) == {"float64"}


def test_only_task_that_exceeds_error_bound_is_retried_in_float64(gram_dtypes, one_task_per_row_group, monkeypatch):
    write_files(
        make_table(*make_rows(hard_tables.keep_rows_unchanged)), make_table(*make_rows(hard_tables.add_late_overflow))
    )
    fast_model = fit_model(compute__workers=1)
    assert sorted(gram_dtypes) == ["float32"] * 6 + ["float64"] * 3
    np.testing.assert_allclose(
        fast_model.eigenvalues, fit_model(fit__precision="float64").eigenvalues, rtol=EIGENVALUE_TOLERANCE
    )


def test_precision_loss_refits_in_float64_and_caches_both_attempts(caplog):
    write_parquet(make_table(*make_rows(hard_tables.add_small_difference)))
    with caplog.at_level(logging.INFO):
        fast_model = fit_model()
    assert "The components require float64" in caplog.text
    assert fast_model.model_id == fit_model(fit__precision="float64", output__path="exact").model_id
    fit_model(fit__scaling="unit")
    assert read_manifest("out/fitted")["tasks"]["accumulated"] == 0


def test_float32_path_supports_missing_values_weights_and_holdout(gram_dtypes):
    x, y = make_rows(hard_tables.apply_layer_norm, n_rows=20_000)
    x[::50, :4] = np.nan
    options = {"input__missing": "mean", "input__weight": "w", "fit__holdout": {"share": 0.2, "by": "id"}}
    fast_model = fit_model(make_table(x, y, w=np.arange(len(x)) % 4 * 0.3), **options)
    assert gram_dtypes[0] == "float32"
    exact_model = fit_model(fit__precision="float64", **options)
    assert compute_errors(fast_model, exact_model, x)[0] <= EIGENVALUE_TOLERANCE
    np.testing.assert_allclose(fast_model.fill_values, exact_model.fill_values, atol=1e-7)


@pytest.mark.slow
def test_float32_output_is_independent_of_workers_scheduler_and_cache(one_task_per_row_group):
    write_files(
        *(make_vector_table(*make_rows(hard_tables.apply_layer_norm, seed, n_features=200)) for seed in range(3))
    )
    compute_settings = [
        {"compute__workers": 1},
        {"compute__workers": 8},
        {"compute__scheduler": "processes", "compute__workers": 2},
    ]
    results = [
        run_job(output__path=f"out{i}", output__dtype="float32", **overrides)
        for i, overrides in enumerate(compute_settings)
    ]
    run_job(output__path="cached", fit__scaling="unit")
    results.append(run_job(output__path="cached", output__dtype="float32"))
    assert read_manifest("cached/current")["tasks"]["accumulated"] == 0
    assert len({result.model_id for result in results}) == 1
    assert all(read_output(result.path).equals(read_output(results[0].path)) for result in results)


def test_partial_fit_uses_float64(gram_dtypes):
    FisherLDA().partial_fit(*make_rows(hard_tables.keep_rows_unchanged))
    assert set(gram_dtypes) == {"float64"}
