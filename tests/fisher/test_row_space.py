"""The row-space solver against the dense solver, on the same rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lda_stage.config.schema import FitConfig
from lda_stage.errors import DataError
from lda_stage.fisher.accumulator import Accumulator
from lda_stage.fisher.compact import compress_scatter, get_stored_arrays
from lda_stage.fisher.comparison import compute_principal_components
from lda_stage.fisher.diagnostics import compute_diagnostics
from lda_stage.fisher.gram_matrix import GramMatrix
from lda_stage.fisher.row_statistics import merge_row_statistics, summarize_matrix
from lda_stage.fitting import fit_statistics
from tests.helpers import make_blobs

LABELS = [0, 1, 2, 3]


def make_wide_rows(seed=0, n_rows=30, n_features=90):
    """Return correlated features of different scales and offsets, and labels of unequal class sizes."""
    generator = np.random.default_rng(seed)
    y = np.append(np.repeat(LABELS, 2), generator.choice(LABELS, n_rows - 8, p=[0.5, 0.25, 0.15, 0.1]))
    x = generator.normal(size=(n_rows, n_features)) + generator.normal(size=(4, n_features))[y]
    x += generator.normal(size=(n_rows, 3)) @ generator.normal(size=(3, n_features))
    return (x + generator.normal(0, 100, n_features)) * 10 ** generator.uniform(-3, 3, n_features), y


def solve_rows(x, y, solver, weights=None, eps=2.0**-52, **settings):
    if solver == "dense":
        accumulator = Accumulator(x.shape[1], by_class=True)
        accumulator.add(x, y, weights, np.ones(len(x), bool))
        statistics = accumulator.finalize(range(y.max() + 1))
    else:
        statistics = summarize_matrix(x.copy(), y, weights, range(y.max() + 1))
    names = [f"x{index}" for index in range(x.shape[1])]
    classes = list(statistics.labels)
    return fit_statistics(statistics, classes, FitConfig(**settings), names, np.full(len(names), eps), lambda: x)


def assert_json_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_json_close(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_json_close(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-8, abs=1e-9)
    else:
        assert actual == expected


def assert_solvers_agree(x, y, weights=None, **settings):
    expected = solve_rows(x, y, "dense", weights, **settings)
    actual = solve_rows(x, y, "row_space", weights, **settings)
    assert actual.warnings == expected.warnings
    assert actual.retained_indices.tolist() == expected.retained_indices.tolist()
    assert actual.selected_indices.tolist() == expected.selected_indices.tolist()
    new_rows = (x + x.std(axis=0) * np.random.default_rng(0).normal(size=x.shape))[:, expected.selected_indices]
    expected_scores = expected.discriminant.transform(new_rows)
    tolerance = 1e-9 * np.abs(expected_scores).max()
    assert_allclose(actual.discriminant.transform(new_rows), expected_scores, rtol=0, atol=tolerance)
    assert_json_close(compute_diagnostics(actual), compute_diagnostics(expected))
    return actual


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shrinkage": 1e-4},
        {"shrinkage": 0.3, "components": 2},
        {"shrinkage": 1.0, "explained": 0.6},
        {"priors": "equal", "scaling": "unbiased"},
        {"priors": {"0": 0.1, "1": 0.2, "2": 0.3, "3": 0.4}, "scaling": "unit_standardized", "center": False},
        {"pooling": "equal", "scaling": "unit"},
        {"select": 6},
        {"select": 6, "shrinkage": 0.0, "pooling": "equal"},
        {"select": 20},
    ],
    ids=str,
)
def test_solution_equals_dense_solution(settings, is_weighted):
    x, y = make_wide_rows()
    x[:, 5] = 0.1
    x[:, 9] = x[:, 8]
    weights = np.random.default_rng(1).uniform(0.5, 3, len(x)) if is_weighted else None
    solution = assert_solvers_agree(x, y, weights, **{"shrinkage": "auto"} | settings)
    assert solution.scatter.is_dense == ("select" in settings)


@pytest.mark.parametrize("pooling", ["by_size", "equal"])
def test_singleton_class_equals_dense_solution(pooling):
    x, y = make_wide_rows()
    y[-1] = 4
    assert "Classes of one row" in assert_solvers_agree(x, y, shrinkage="auto", pooling=pooling).warnings[0]


@pytest.mark.parametrize("seed", range(4))
def test_dependent_features_are_dropped_as_by_dense_solver(seed):
    latent, y = make_blobs(30, 6, 4, seed)
    mixing_matrix = np.random.default_rng(seed).normal(size=(6, 120))
    mixing_matrix[4:, :100] = 0  # Only the last columns determine two of the directions.
    mixing_matrix[5, :-3] = 0
    solution = assert_solvers_agree(latent @ mixing_matrix, y)
    assert "Dropped 114 directions without variance" in solution.warnings[0]


def test_dependent_float32_features_are_dropped_as_by_dense_solver():
    latent, y = make_blobs(40, 3, 3)
    x = (latent @ np.random.default_rng(0).normal(size=(3, 60))).astype(np.float32).astype(np.float64)
    assert len(assert_solvers_agree(x, y, eps=2.0**-23).retained_indices) == 3


def test_mostly_constant_features_need_no_shrinkage():
    x, y = make_wide_rows()
    x[:, 10:] = 3.3
    assert len(assert_solvers_agree(x, y).retained_indices) == 10


@pytest.mark.parametrize(
    ("replace_column", "settings", "cause"),
    [
        (None, {}, "Too few rows: 30 rows in 4 classes"),
        (None, {"shrinkage": 1e-15}, "too small to make W invertible"),
        (None, {"shrinkage": "auto", "components": 4}, "at most 3"),
        (lambda y: y * 0.1, {"shrinkage": "auto"}, "'x7': constant inside each class"),
        (lambda y: 1e200 * (-1.0) ** np.arange(len(y)), {"shrinkage": "auto"}, "'x7' overflow float64"),
    ],
)
def test_error_equals_dense_error(replace_column, settings, cause):
    x, y = make_wide_rows()
    if replace_column:
        x[:, 7] = replace_column(y)
    messages = []
    for solver in ("dense", "row_space"):
        with pytest.raises(DataError, match=cause) as exc_info:
            solve_rows(x, y, solver, **settings)
        messages.append(str(exc_info.value))
    assert messages[0] == messages[1]


def test_outlier_error_equals_dense_error():
    x, y = make_wide_rows()
    x[3, :3] = -2147483648 * x[:, :3].std(axis=0)
    for solver in ("dense", "row_space"):
        with pytest.raises(DataError, match="Outliers in 'x0', 'x1', 'x2' are so large"):
            solve_rows(x, y, solver)


def test_merged_statistics_equal_statistics_of_all_rows():
    x, y = make_wide_rows()
    weights = np.linspace(1, 2, len(x))
    parts = (slice(5), slice(5, None), slice(None))
    first_statistics, second_statistics, expected = (
        summarize_matrix(x[rows].copy(), y[rows], weights[rows], LABELS) for rows in parts
    )
    merged_statistics = merge_row_statistics(first_statistics, second_statistics)
    assert_allclose(merged_statistics.means, expected.means, rtol=1e-12)
    for class_index in LABELS:
        actual_scatter, expected_scatter = (
            statistics.within.scale_factor_rows(statistics.factor_classes == class_index) @ np.diag(1 / x.std(axis=0))
            for statistics in (merged_statistics, expected)
        )
        assert_allclose(actual_scatter / x.std(axis=0)[:, None], expected_scatter / x.std(axis=0)[:, None], atol=1e-9)


def test_gram_matrix_behaves_as_its_array():
    generator = np.random.default_rng(0)
    factor = generator.normal(size=(7, 20))
    matrix = GramMatrix((factor[:4],)) + GramMatrix((factor[4:],))
    expected = factor.T @ factor
    vectors = generator.normal(size=(20, 2))
    assert_allclose(matrix.diagonal(), expected.diagonal())
    assert_allclose(matrix[3], expected[3])
    assert_allclose(vectors.T @ matrix @ vectors, vectors.T @ expected @ vectors)
    assert_allclose(matrix @ vectors[:, 0], expected @ vectors[:, 0])

    indices = np.arange(1, 20)
    scales = generator.uniform(1, 2, 19)
    products = expected @ vectors
    residual = (expected - products @ np.linalg.solve(vectors.T @ products, products.T))[1:, 1:]
    residual /= np.outer(scales, scales)
    eigenvalues, eigenvectors = matrix.compute_leading_eigenvectors(indices, scales, 10, vectors)
    assert_allclose(eigenvalues, np.linalg.eigvalsh(residual)[::-1][:5])
    assert_allclose(residual @ eigenvectors, eigenvectors * eigenvalues, atol=1e-12)


@pytest.mark.parametrize("solver", ["dense", "row_space"])
def test_compact_scatter_is_exact_on_the_projection(solver):
    x, y = make_wide_rows()
    solution = solve_rows(x, y, solver, shrinkage="auto", priors="equal", pooling="equal")
    scatter = solution.scatter
    projection = solution.discriminant.projection
    compact_scatter = compress_scatter(scatter, projection, solution.discriminant.priors)
    other_projection = np.random.default_rng(0).normal(size=projection.shape) / x.std(axis=0)[:, None]
    for name in ("within", "between", "total"):
        actual, expected = getattr(compact_scatter, name), getattr(scatter, name)
        assert_allclose(actual.diagonal(), expected.diagonal())
        assert_allclose(projection.T @ (actual @ other_projection), projection.T @ expected @ other_projection)
        assert_allclose(other_projection.T @ (actual @ projection), other_projection.T @ expected @ projection)
    all_indices = np.arange(x.shape[1])
    assert_allclose(
        *(compute_principal_components(scatter_form, all_indices, 2) for scatter_form in (compact_scatter, scatter))
    )
    stored_again = get_stored_arrays(compact_scatter, projection, compact=False)
    for key, array in get_stored_arrays(scatter, projection, compact=True).items():
        assert np.array_equal(stored_again[key], array)
        assert array.size <= len(LABELS) * x.shape[1]
