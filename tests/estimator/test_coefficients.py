"""`FisherLDA.coef_` and `intercept_`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import RFE, SelectFromModel

from lda_stage.sklearn import FisherLDA
from tests.helpers import make_blobs


@pytest.mark.parametrize("n_classes", [2, 4])
def test_coefficients_equal_those_of_scikit_learn(n_classes):
    x, y = make_blobs(301, 5, n_classes)
    estimator = FisherLDA().fit(x, y)
    expected = LinearDiscriminantAnalysis(solver="svd").fit(x, y)
    assert_allclose(estimator.coef_, expected.coef_, atol=1e-9, strict=True)
    assert_allclose(estimator.intercept_, expected.intercept_, atol=1e-9, strict=True)


@pytest.mark.parametrize(
    "parameters", [{"n_components": 1}, {"select": 2}, {"scaling": "unit", "center": False}, {"shrinkage": 0.5}]
)
def test_coefficients_define_decision_function(parameters):
    x, y = make_blobs(300, 5, 4)
    estimator = FisherLDA(**parameters).fit(x, y, sample_weight=y != 1)
    assert_allclose(x @ estimator.coef_.T + estimator.intercept_, estimator.decision_function(x), atol=1e-9)
    assert estimator.intercept_[1] == -np.inf


def test_feature_selectors_find_informative_column():
    x, y = make_blobs()
    x = np.column_stack([np.random.default_rng(1).normal(size=(300, 3)), x[:, 1]])
    assert not hasattr(FisherLDA(), "coef_")
    for selector in (RFE(FisherLDA(), n_features_to_select=1), SelectFromModel(FisherLDA())):
        assert selector.fit(x, y).get_support(indices=True).tolist() == [3]
