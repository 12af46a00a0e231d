"""FisherLDA with a basis."""

import pickle

import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import lda_stage
from lda_stage.sklearn import FisherLDA


def make_checkerboard(n_rows=1200, seed=0):
    """The label is the sign of x0 * x1, which no additive model predicts. x2 is noise."""
    x = np.random.default_rng(seed).standard_normal((n_rows, 3))
    return x, np.where(x[:, 0] * x[:, 1] > 0, "same", "opposite")


def test_kernels_fit_interaction_and_round_trip_through_storage():
    x, y = make_checkerboard()
    estimator = FisherLDA(basis="rbf", centers=32).fit(x, y)
    new_x, new_y = make_checkerboard(seed=1)
    assert estimator.score(new_x, new_y) > 0.9
    assert estimator.feature_importances_[:2].min() > 3 * estimator.feature_importances_[2]
    assert estimator.means_.shape == (2, 3)
    assert not hasattr(estimator, "coef_")
    assert not hasattr(FisherLDA().fit(x, y), "feature_importances_")

    lda_stage.save(estimator, "saved")
    loaded_estimator = FisherLDA.load("saved")
    assert (loaded_estimator.basis, loaded_estimator.centers, loaded_estimator.n_features_in_) == ("rbf", 32, 3)
    for restored_estimator in (loaded_estimator, pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_allclose(restored_estimator.predict_proba(new_x), estimator.predict_proba(new_x), atol=1e-12)


def test_dask_and_sparse_input_match_dense_spline():
    x, _ = make_checkerboard()
    y = np.abs(x[:, 0]) > 1
    weights = np.arange(len(x)) % 3
    expected = FisherLDA(basis="spline", knots=8).fit(x, y, weights).transform(x)
    assert np.corrcoef(expected[:, 0], y)[0, 1] ** 2 > 0.6
    for matrix in (da.from_array(x, (500, 3)), sparse.csr_array(x)):
        estimator = FisherLDA(basis="spline", knots=8).fit(matrix, y, weights)
        np.testing.assert_allclose(estimator.transform(matrix), expected, atol=1e-8)


def test_partial_fit_reuses_basis_of_first_batch():
    x, y = make_checkerboard()
    estimator = FisherLDA(basis="rbf", centers=32).partial_fit(x[:600], y[:600])
    digest = estimator.to_model().basis.digest
    model = estimator.partial_fit(x[600:], y[600:]).to_model()
    assert (model.basis.digest, model.scatter.counts.sum()) == (digest, len(x))
    assert estimator.score(*make_checkerboard(seed=1)) > 0.85
    with pytest.raises(ValueError, match="basis cannot change"):
        estimator.set_params(basis="linear").partial_fit(x, y)


def test_invalid_use_of_a_basis_is_rejected():
    x, y = make_checkerboard(100)
    with pytest.raises(ValueError, match="contain 1 class"):
        FisherLDA(basis="spline").partial_fit(x[y == "same"], y[y == "same"])
    with pytest.raises(ValueError, match="contain no row of 'other'"):
        FisherLDA(basis="spline").partial_fit(x, y, classes=["same", "opposite", "other"])
    with pytest.raises(ValueError, match="select requires"):
        FisherLDA(basis="spline", select=1).fit(x, y)
    with pytest.raises(ValueError, match="basis must be"):
        FisherLDA(basis="cubic").fit(x, y)
