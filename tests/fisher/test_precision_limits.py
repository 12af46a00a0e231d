"""Test that inputs at the limits of float64 and of the row count produce an accurate fit or a specific error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lda_stage import DataError
from lda_stage.sklearn import FisherLDA
from tests.fisher.test_rank import compute_reference_eigenvalues
from tests.helpers import assert_rejected, fit_model, make_blobs, make_table, write_parquet


@pytest.mark.parametrize("row_count", [300, 4000])
@pytest.mark.parametrize("column_count", [2, 4])
def test_outlier_row_is_rejected_or_fit_is_accurate_to_six_digits(row_count, column_count):
    x, y = make_blobs(row_count)
    errors = []
    outliers = 10 ** np.arange(4, 10, 0.25)
    for outlier in outliers:
        x[7, :column_count] = outlier
        try:
            actual = FisherLDA().fit(x, y).eigenvalues_
        except DataError as error:
            errors.append(str(error))
        else:
            assert_allclose(actual, compute_reference_eigenvalues(x, y), rtol=1e-6)
    assert 0 < len(errors) < len(outliers) - 4
    assert all("(row 8)" in message for message in errors)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("class_sizes", [(100, 2900), (49, 98), (7, 11, 13), (30, 300, 3000)], ids=str)
def test_weights_that_sum_to_class_count_leave_no_degrees_of_freedom(class_sizes, dtype):
    y = np.repeat(np.arange(len(class_sizes)), class_sizes)
    x = np.random.default_rng(0).normal(size=(len(y), 2)) + y[:, None]
    weights = (1 / np.array(class_sizes)).astype(dtype)[y]
    for parameters in ({"scaling": "unbiased"}, {"shrinkage": "auto"}, {"pooling": "equal"}):
        with pytest.raises(DataError, match="The weights sum to"):
            FisherLDA(**parameters).fit(x, y, weights)
    diagnostics = fit_model(make_table(x, y, weight=weights), input__weight="weight").diagnostics
    assert diagnostics["feature_tests"]["df2"] == 0


def test_equal_pooling_ignores_class_whose_weights_sum_to_one():
    x, y = make_blobs(300)
    actual, expected = (
        FisherLDA(pooling="equal").fit(x, y, np.where(y == 0, class_weight / 100, 1)).eigenvalues_
        for class_weight in (1 + 1e-12, 1 - 1e-12)
    )
    assert_allclose(actual, expected, rtol=1e-9)


def test_selection_that_overfits_reports_row_count():
    x = np.random.default_rng(0).normal(size=(30, 200))
    write_parquet(make_table(x, np.arange(30) % 3))
    message = assert_rejected(3, "30 rows", "Lower fit.select", fit__select=40)
    assert "leakage" not in message
    warnings = fit_model(fit__select=40, fit__shrinkage=0.1).diagnostics["warnings"]
    assert not any("leakage" in warning for warning in warnings)
