"""FisherLDA skips scikit-learn's array conversion only for arrays that require none."""

from unittest.mock import patch

import numpy as np
import pytest
from sklearn.datasets import load_iris

from lda_stage.sklearn import FisherLDA

X, Y = load_iris(return_X_y=True)


@pytest.mark.parametrize("y", [Y, Y.astype(str), Y > 0])
def test_valid_arrays_skip_conversion_with_the_same_model(y):
    expected = FisherLDA().fit(X.tolist(), y.tolist())
    with patch("sklearn.utils.validation.check_X_y", side_effect=AssertionError):
        actual = FisherLDA().fit(X, y)
    assert actual.to_model().model_id == expected.to_model().model_id
    assert actual.n_features_in_ == 4


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.where(X > 7, np.nan, X), Y, "contains NaN"),
        (np.where(X > 7, np.inf, X), Y, "contains infinity"),
        (X, Y[1:], "inconsistent numbers of samples"),
        (X[:, 0], Y, "Expected 2D array"),
        (X[:, :0], Y, "0 feature"),
        (X.astype(complex), Y, "Complex data"),
        (X, np.where(Y > 0, Y, np.nan), "y contains NaN"),
    ],
)
def test_invalid_arrays_are_rejected(x, y, message):
    with pytest.raises(ValueError, match=message):
        FisherLDA().fit(x, y)
