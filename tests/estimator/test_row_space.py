"""FisherLDA on fewer rows than features."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import lda_stage
from lda_stage.fisher import row_statistics
from lda_stage.sklearn import FisherLDA
from lda_stage.steps import memory
from tests.helpers import make_blobs


@pytest.mark.parametrize("pooling", ["by_size", "equal"])
@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, sparse.csc_array, lambda x: da.from_array(x, (7, -1))]
)
@pytest.mark.parametrize("n_rows", [20, 50])
def test_fit_equals_dense_fit(monkeypatch, convert, pooling, n_rows):
    x, y = make_blobs(n_rows, 40)
    weights = np.arange(n_rows) % 4
    original_x = x.copy()
    expected = FisherLDA(shrinkage="auto", pooling=pooling).fit(x, y, weights)
    monkeypatch.setattr(row_statistics, "MIN_ROW_SPACE_FEATURES", 10)
    actual = FisherLDA(shrinkage="auto", pooling=pooling).fit(convert(x), y, weights)
    assert actual.to_model().scatter.is_dense == (np.count_nonzero(weights) >= 40)
    assert_allclose(actual.transform(x), expected.transform(x), atol=1e-9)
    assert np.array_equal(x, original_x)

    new_x, new_y = make_blobs(60, 40, seed=1)
    assert_allclose(*(lda.partial_fit(new_x, new_y).transform(x) for lda in (actual, expected)), atol=1e-9)


def test_partial_fit_above_dense_limit_equals_fit():
    x, y = make_blobs(12, 20_001)
    incremental_estimator = FisherLDA(shrinkage=0.5).partial_fit(x[:5], y[:5]).partial_fit(x[5:], y[5:])
    assert_allclose(incremental_estimator.transform(x), FisherLDA(shrinkage=0.5).fit(x, y).transform(x), rtol=1e-9)


def test_pickled_estimator_and_saved_model_omit_the_rows():
    x, y = make_blobs(120, 2001, 2)
    estimator = FisherLDA(shrinkage="auto").fit(x, y)
    assert len(pickle.dumps(estimator.to_model())) < x.nbytes / 2
    data = pickle.dumps(estimator)
    assert len(data) < x.nbytes / 2
    restored_estimator = pickle.loads(data)
    assert np.array_equal(restored_estimator.predict_proba(x), estimator.predict_proba(x))
    assert restored_estimator.to_model().diagnostics == estimator.to_model().diagnostics
    lda_stage.save(restored_estimator.to_model(), "model")
    assert_allclose(lda_stage.load("model").transform(x), estimator.transform(x), rtol=1e-12)
    with pytest.raises(ValueError, match="rows are not stored"):
        restored_estimator.partial_fit(x, y)


def test_limits_are_checked_before_rows_are_copied(monkeypatch):
    with pytest.raises(ValueError, match=r"1,000,001 features\. The limit is 20,000, or 1,000,000 with fewer"):
        FisherLDA().fit(sparse.eye_array(4, 1_000_001), [0, 0, 1, 1])
    with pytest.raises(ValueError, match=r"20,001 features\. The limit is 20,000"):
        FisherLDA().fit(sparse.eye_array(20_001), np.arange(20_001) % 2)
    monkeypatch.setattr(memory, "read_machine_memory", lambda: 1 << 30)
    with pytest.raises(ValueError, match=r"Fitting 5,000 rows of 500,000 features requires .* GiB"):
        FisherLDA().fit(sparse.eye_array(5000, 500_000), np.arange(5000) % 2)
