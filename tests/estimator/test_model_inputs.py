"""`Model.transform` on pandas frames that Arrow cannot match by name or convert directly."""

import numpy as np
import pandas as pd
import pytest

import lda_stage
from lda_stage.sklearn import FisherLDA
from tests.helpers import load_dataset


def test_integer_column_names_match_default_feature_names_by_position():
    features, labels = load_dataset()
    frame = pd.DataFrame(features, columns=[400, 402, 404, 406])
    estimator = FisherLDA().fit(frame, labels)
    np.testing.assert_allclose(estimator.to_model().transform(frame), estimator.transform(frame), atol=1e-12)


def test_integer_column_names_do_not_match_named_features():
    features, labels = load_dataset()
    model = FisherLDA().fit(pd.DataFrame(features, columns=list("abcd")), labels).to_model()
    with pytest.raises(lda_stage.DataError, match="'a'"):
        model.transform(pd.DataFrame(features))


@pytest.mark.parametrize("sparse_type", [pd.SparseDtype(float, 0.0), pd.SparseDtype(bool), pd.SparseDtype(int, 1)])
def test_sparse_column_scores_as_dense_column(sparse_type):
    features, labels = load_dataset()
    frame = pd.DataFrame(features, columns=list("abcd")).assign(flag=np.arange(150) % 7 == 0)
    model = FisherLDA().fit(frame, labels).to_model()
    np.testing.assert_array_equal(model.transform(frame.astype({"flag": sparse_type})), model.transform(frame))
