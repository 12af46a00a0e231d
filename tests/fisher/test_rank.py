"""Test rank detection: low-precision types and outliers must not remove a feature or cause a false warning."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigh

from lda_stage.sklearn import FisherLDA
from tests.helpers import (
    assert_rejected,
    fit_model,
    load_dataset,
    make_blobs,
    make_table,
    replace_column,
    write_files,
    write_parquet,
)


def compute_reference_eigenvalues(x, y):
    """Return the eigenvalues from a QR factorization, which does not square `x` and is accurate despite outliers."""
    x = np.asarray(x, float)
    counts = np.bincount(y)
    means = np.array([x[y == class_index].mean(axis=0) for class_index in range(len(counts))])
    mean_differences = (means - x.mean(axis=0)) * np.sqrt(counts)[:, None]
    whitened_differences = np.linalg.solve(np.linalg.qr(x - means[y]).R.T, mean_differences.T)
    return eigh(whitened_differences.T @ whitened_differences, eigvals_only=True)[::-1][: len(counts) - 1]


def assert_full_rank_fit(model, x, y, rtol=1e-7):
    assert model.diagnostics["warnings"] == []
    assert model.diagnostics["rank"] == x.shape[1]
    assert_allclose(model.eigenvalues, compute_reference_eigenvalues(x, y), rtol=rtol)


@pytest.mark.parametrize(
    "quantize",
    [
        lambda values: 1013 + 1.5 * values,
        lambda values: 2020 + values.round(),
        lambda values: 2023.0 + (values > np.quantile(values, 0.97)),
    ],
    ids=["pressure", "years", "two years, one rare"],
)
def test_float16_column_with_large_offset_is_retained(quantize):
    x, y = make_blobs()
    x[:, 0] = quantize(x[:, 0]).astype("f2")
    assert_full_rank_fit(fit_model(replace_column(make_table(x, y), "x0", x[:, 0].astype("f2"))), x, y)


def test_single_float32_row_does_not_lower_resolution_of_float64_rows():
    x, y = make_blobs()
    x[:, 0] = 1.7e9 + 200 * x[:, 0]
    x[0, 0] = np.float32(x[0, 0])
    write_files(replace_column(make_table(x, y)[:1], "x0", x[:1, 0].astype("f4")), make_table(x, y)[1:])
    assert_full_rank_fit(fit_model(), x, y, 1e-6)


def test_low_variance_float64_direction_is_retained_despite_small_float32_file():
    x, y = make_blobs(100_000)
    x[:, 1] = x[:, 0] + 2e-6 * np.random.default_rng(1).normal(size=len(x)) + 100
    x[:, 0] += 100
    x[:3] = x[:3].astype("f4")
    write_files(make_table(x[:3].astype("f4"), y[:3]), make_table(x, y)[3:])
    assert fit_model().diagnostics["rank"] == 4


def test_class_mean_differences_below_float16_resolution_are_detected():
    rng = np.random.default_rng(0)
    y = np.arange(200_000) % 4
    x = (100 + 3 * rng.normal(size=(len(y), 6)) + 0.15 * np.eye(6)[y]).astype("f2")
    model = fit_model(make_table(x, y))
    assert_full_rank_fit(model, x, y)
    assert max(test["p"] for test in model.diagnostics["axis_tests"]) < 1e-6


def test_discriminative_direction_at_rounding_level_is_retained():
    x, y = make_blobs(3000)
    x += 1000
    x[:, 3] = x[:, 0] + 1.5e-4 * (y + 0.5 * np.random.default_rng(1).normal(size=len(y)))
    assert_full_rank_fit(fit_model(make_table(x.astype("f4"), y)), x.astype("f4"), y, 1e-5)


@pytest.mark.parametrize("n_classes", [3, 1000])
@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize(("rounding_dtype", "storage_dtype"), [("f4", "f4"), ("f4", "f8"), ("f8", "f8")])
def test_rounded_sum_is_detected_as_collinear_in_any_dtype(rounding_dtype, storage_dtype, offset, n_classes):
    x, y = make_blobs(3000, 4, n_classes)
    x = (x + offset).astype(rounding_dtype)
    x = np.column_stack([x, x[:, 0] + x[:, 1]]).astype(storage_dtype)
    model = fit_model(make_table(x, y))
    assert "'x4' can be computed from the others." in model.diagnostics["warnings"][-1]
    with pytest.warns(UserWarning, match="'x4' can be computed"):
        assert_allclose(FisherLDA().fit(x, y).scalings_, model.projection, atol=1e-9)


@pytest.mark.parametrize(
    ("n_rows", "n_classes", "offset"), [(3000, 5, 0), (300, 3, 0.5), (3000, 500, 0.5), (60_000, 5, 0.5)]
)
@pytest.mark.parametrize("storage_dtype", ["f2", "f4", "f8"])
def test_layer_normalized_vectors_lose_one_rank_in_any_dtype(storage_dtype, n_rows, n_classes, offset):
    x, y = make_blobs(n_rows, 96, n_classes)
    x = (x + offset).astype("f4")
    x = ((x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)).astype(storage_dtype)
    rows = pa.table({"label": y, "x": pa.FixedSizeListArray.from_arrays(x.ravel(), 96)})
    assert fit_model(rows).diagnostics["rank"] == 95


def test_exact_integers_in_float64_are_not_treated_as_rounded():
    x, y = make_blobs(3000)
    x[:, 0] = (1e5 * x[:, 0]).round()
    x[:, 1] = x[:, 0] + (np.arange(3000) % 50 == 0)
    assert fit_model(make_table(x, y)).diagnostics["rank"] == 4


SENTINELS = [("f2", 65504), ("f4", -9999), ("f8", 99999), ("f8", -999999)]


@pytest.mark.parametrize(("storage_dtype", "sentinel"), SENTINELS)
def test_sentinel_row_within_float64_precision_gives_accurate_fit(storage_dtype, sentinel):
    x, y = make_blobs(30_000 if sentinel == -999999 else 300)
    x[7] = sentinel
    assert_full_rank_fit(fit_model(make_table(x.astype(storage_dtype), y)), x.astype(storage_dtype), y, 1e-6)


@pytest.mark.parametrize(
    ("storage_dtype", "sentinel"), [("f8", 9999999), ("f8", -2147483648), ("f4", -3.4028235e38), ("f8", 1e20)]
)
@pytest.mark.parametrize("sentinel_indices", [[7], range(7, 130)], ids=["one", "many"])
def test_dominating_sentinel_row_is_rejected_and_each_remedy_works(
    storage_dtype, sentinel, sentinel_indices, one_task_per_row_group
):
    x, y = make_blobs()
    x = x.astype(storage_dtype)
    valid_indices = np.delete(np.arange(300), sentinel_indices)
    x[list(sentinel_indices)] = sentinel
    write_parquet(make_table(x, y), row_group_size=150)
    message = assert_rejected(3, "part.parquet, row 8)", f"{float(x[7, 0]):.15g}", "fit.where", "input.missing")
    assert "computed" not in message
    with pytest.raises(ValueError, match=r"\(row 8\)"):
        FisherLDA().fit(x, y)
    assert_full_rank_fit(fit_model(fit__where="abs(x0) < 1e6"), x[valid_indices], y[valid_indices])
    assert fit_model(input__exclude=["x1", "x2", "x3"]).features == ["x0"]
    x[list(sentinel_indices)] = np.nan
    assert_full_rank_fit(fit_model(make_table(x, y), input__missing="skip"), x[valid_indices], y[valid_indices])


@pytest.mark.parametrize("n_rows", [1, 40])
def test_class_of_sentinel_rows_does_not_make_features_constant(n_rows):
    x, y = make_blobs()
    x[:n_rows] = -3.4e38
    y[:n_rows] = 3
    model = fit_model(make_table(x.astype("f4"), y))
    assert model.diagnostics["rank"] == 4
    assert not any("Dropped" in warning for warning in model.diagnostics["warnings"])


def test_copy_of_heavy_tailed_or_monotonic_column_is_detected():
    x, y = make_blobs(60_000)
    for column in (np.exp(4 * np.random.default_rng(1).normal(size=len(y))), 1.7e9 + np.arange(len(y)) ** 1.5):
        model = fit_model(make_table(np.column_stack([x, column, 8 * column]), y))
        assert "'x5' can be computed" in model.diagnostics["warnings"][0]


def test_leak_is_detected_despite_rounding_error():
    x, y = load_dataset()
    jittered_column = ((y + 1) * x[:, 0].astype("f4") * np.float32(0.1)).astype("f4") / x[:, 0].astype("f4")
    write_parquet(make_table(x, y, x4=jittered_column))
    assert_rejected(3, "'x4': constant inside each class")


def test_too_few_rows_are_not_reported_as_collinearity():
    x, y = make_blobs(12, 9, 2)
    y[:6] = 0
    y[6:] = np.arange(1, 7)
    write_parquet(make_table(x, y))
    assert_rejected(3, "Too few rows")
    assert fit_model(fit__shrinkage="auto").diagnostics["rank"] == 9


def test_collinearity_warning_mentions_exception_in_single_row_class():
    x, y = load_dataset()
    x = np.column_stack([x, x[:, 0] + (np.arange(150) == 100)])[:101]
    assert "except in classes of one row" in fit_model(make_table(x, y[:101])).diagnostics["warnings"][-1]


@pytest.mark.parametrize("storage_dtype", ["f4", "f8"])
@pytest.mark.parametrize("sharpness", [3, 40, 400])
def test_softmax_probabilities_are_detected_as_collinear(storage_dtype, sharpness):
    x, y = make_blobs(2000, 5)
    odds = np.exp(sharpness * (x - x.max(axis=1, keepdims=True))).astype(storage_dtype)
    odds[::20] = np.roll(odds[::20], 1, axis=1)
    x = odds / odds.sum(axis=1, keepdims=True)
    assert "1 direction" in fit_model(make_table(x, y)).diagnostics["warnings"][0]
    with pytest.warns(UserWarning, match="1 direction"):
        FisherLDA().partial_fit(x[:900], y[:900]).partial_fit(x[900:], y[900:]).transform(x)


@pytest.mark.parametrize("storage_dtype", ["f4", "f8"])
def test_collinear_columns_with_outliers_are_accepted(storage_dtype):
    x, y = make_blobs(3000)
    x[:, :2] = np.exp(4 * np.random.default_rng(1).normal(size=(3000, 2)))
    x[7, 2] = -2147483648
    x = x.astype(storage_dtype)
    model = fit_model(make_table(np.column_stack([x, x[:, 0] + x[:, 1], x[:, 2]]), y))
    assert "2 directions" in model.diagnostics["warnings"][0]
    assert_allclose(model.eigenvalues, compute_reference_eigenvalues(x, y), rtol=1e-4)


def test_small_difference_between_large_timestamps_is_retained_or_reported():
    x, y = make_blobs(600, 2)
    start = 1.7e9 + np.random.default_rng(1).integers(3e7, size=600)
    duration = 4 * y + np.random.default_rng(2).integers(8, size=600)
    x = np.column_stack([x, start, start + duration])
    assert_full_rank_fit(fit_model(make_table(x, y)), x, y, 0.02)
    x[:, 3] = start + 4 * y + duration / 100
    assert "too small to resolve" in fit_model(make_table(x, y)).diagnostics["warnings"][0]
