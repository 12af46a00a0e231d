"""FisherLDA's state, labels and integration with scikit-learn's meta-estimators."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import estimator_html_repr

from lda_stage import DataError
from lda_stage.sklearn import FisherLDA
from tests.helpers import fit_model, make_blobs, make_table

X, Y = make_blobs(300)


def copy_by_pickle(estimator):
    return pickle.loads(pickle.dumps(estimator))


@pytest.mark.parametrize("class_count", [1, 3])
@pytest.mark.parametrize("is_used", [False, True])
def test_pickle_after_partial_fit_contains_no_input_values(class_count, is_used):
    labels = Y % class_count
    estimator = FisherLDA().partial_fit(X[:100], labels[:100]).partial_fit(X[100:], labels[100:])
    if is_used:
        dir(estimator)
    payload = pickle.dumps(estimator)
    assert not any(value.tobytes() in payload for value in X.ravel())
    assert_array_equal(pickle.loads(payload).partial_fit(X, Y).scalings_, estimator.partial_fit(X, Y).scalings_)


def test_pickle_keeps_solution_that_needs_sample_rows():
    """Only sampled rows can establish that these probabilities, which span many orders of magnitude, sum to 1."""
    odds = np.exp(30 * np.random.default_rng(0).normal(size=(3000, 4)))
    probabilities = (odds / odds.sum(axis=1, keepdims=True)).astype(np.float32)
    labels = np.arange(3000) % 3
    estimator = FisherLDA().partial_fit(probabilities, labels)
    restored_estimator = copy_by_pickle(estimator)
    with pytest.warns(UserWarning, match="can be computed from the others"):
        actual = restored_estimator.transform(probabilities)
    with pytest.warns(UserWarning, match="can be computed from the others"):
        assert_array_equal(actual, estimator.transform(probabilities))


def test_unsolved_estimator_supports_introspection():
    estimator = FisherLDA().partial_fit(X, np.zeros(len(X), int), classes=[0, 1])
    assert "partial_fit" in dir(estimator)
    assert "FisherLDA" in estimator_html_repr(estimator)
    assert not hasattr(estimator, "scalings_")
    with pytest.raises(DataError, match="only one class"):
        _ = estimator.means_


def test_failed_fit_keeps_previous_model():
    frame = pd.DataFrame(X).add_prefix("x")
    estimator = FisherLDA().fit(frame, Y)
    expected = estimator.transform(frame)
    with pytest.raises(DataError, match="only one class"):
        estimator.fit(frame.iloc[:, ::-1], np.zeros(len(X)))
    assert_array_equal(estimator.transform(frame), expected)


@pytest.mark.parametrize("priors", ["proportional", [0.2, 0.4, 0.4], {1: 0.5, 2: 0.5}])
def test_zero_weight_class_keeps_its_column(priors):
    is_weighted = Y != 0
    estimator = FisherLDA(priors=priors).fit(X, Y, is_weighted.astype(float))
    expected = FisherLDA(priors="equal" if priors != "proportional" else priors).fit(X[is_weighted], Y[is_weighted])
    assert estimator.classes_.tolist() == [0, 1, 2]
    assert_allclose(estimator.predict_proba(X), np.insert(expected.predict_proba(X), 0, 0, axis=1), atol=1e-12)
    assert estimator.to_model().classes.tolist() == [1, 2]
    ensemble = VotingClassifier([("lda", estimator)], voting="soft").fit(X, Y, sample_weight=is_weighted.astype(float))
    assert_array_equal(ensemble.predict(X), expected.predict(X))


@pytest.mark.parametrize("dtype", ["Int64", "UInt64", "int64[pyarrow]"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_nullable_label_frame_stays_exact(dtype, is_lazy):
    labels = pd.DataFrame({"label": Y + 2**60}).astype(dtype)
    if is_lazy:
        labels = dd.from_pandas(labels, npartitions=2)
    estimator = FisherLDA().fit(X, labels)
    assert estimator.classes_.tolist() == [2**60, 2**60 + 1, 2**60 + 2]
    assert estimator.score(X, labels) == FisherLDA().fit(X, Y).score(X, Y)


def test_labels_without_arrow_type_are_predicted():
    labels = Y.astype("datetime64[M]")
    assert_array_equal(FisherLDA().fit(X, labels).predict(X).astype(int), FisherLDA().fit(X, Y).predict(X))


def test_integer_column_names_are_matched_in_order():
    frame = pd.DataFrame(X, columns=[400, 402, 404, 406])
    estimator = FisherLDA().fit(frame, Y)
    lazy_scores = estimator.to_model().transform(dd.from_pandas(frame, npartitions=2))
    assert_allclose(lazy_scores.compute(), estimator.transform(frame), atol=1e-12)
    for method in (estimator.transform, lambda columns: estimator.partial_fit(columns, Y)):
        with pytest.raises(DataError, match="expected the order of the fit"):
            method(frame.iloc[:, ::-1])


@pytest.mark.parametrize("select", [None, 2])
def test_estimator_equals_its_model(select):
    frame = pd.DataFrame(X).add_prefix("x")
    estimator = FisherLDA(select=select).fit(frame, Y)
    model = estimator.to_model()
    assert_allclose(estimator.transform(frame), model.transform(frame), atol=1e-13)
    assert_allclose(estimator.transform(frame), (X - estimator.xbar_) @ estimator.scalings_, atol=1e-12)
    assert_array_equal(estimator.predict(frame), model.predict(frame))
    for column in frame.columns:
        with pytest.raises(ValueError, match="Input X contains NaN"):
            estimator.transform(frame.assign(**{column: np.nan}))


def test_loaded_estimator_with_categories_names_its_outputs():
    rows = make_table(X, Y, color=["red", "green", "blue", "grey"] * 75)
    model = fit_model(rows, input__categorical=["color"])
    columns = ["x0", "x1", "x2", "x3", "color"]
    transformer = ColumnTransformer([("lda", FrozenEstimator(FisherLDA.load("out")), columns)])
    scores = transformer.set_output(transform="pandas").fit_transform(rows.to_pandas(), Y)
    assert scores.columns.tolist() == ["lda__ld1", "lda__ld2"]
    assert_allclose(scores, model.transform(rows), atol=1e-12)
