"""`Model` on in-memory data, and the scikit-learn estimator `FisherLDA`."""

import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import lda_stage
from lda_stage.features import dataframes
from lda_stage.sklearn import FisherLDA
from tests.helpers import (
    assert_equal_up_to_sign,
    fit_model,
    load_dataset,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    read_scores,
    replace_column,
    run_job,
    write_parquet,
)

FRAME_CONVERTERS = {
    "arrow": lambda table: table,
    "batch": lambda table: table.to_batches()[0],
    "polars": pl.from_arrow,
    "pandas": pa.Table.to_pandas,
}


@pytest.mark.parametrize("frame_type", FRAME_CONVERTERS)
def test_tables_are_matched_by_name_and_give_batch_scores(frame_type):
    x, y = make_blobs(40_000, 6)
    rows = make_table(x[:, :3], y, emb=x[:, 3:].tolist())
    write_parquet(rows)
    model = lda_stage.load(run_job(input__features=["x*", "emb"]).path)
    assert_allclose(
        model.transform(FRAME_CONVERTERS[frame_type](rows.select(rows.column_names[::-1]))), read_scores(), atol=1e-13
    )
    assert_allclose(model.transform(x), read_scores(), atol=1e-13)
    assert model.transform(x[:0]).shape == (0, 2)
    for invalid_table, cause in [
        (rows.rename_columns({"x1": "X1"}), "does not contain the feature 'x1'. Did you mean 'X1'"),
        (replace_column(rows, "x1", ["text"] * len(x)), "'x1' is .*string"),
        (replace_column(rows, "emb", x[:, :2].tolist()), "'emb' has 2 elements, not 3"),
        (replace_column(rows, "emb", x[:, 0]), "'emb' is double"),
        (replace_column(rows, "x2", [*x[1:, 2], None]), "Row 40,000: the feature 'x2' is null"),
    ]:
        with pytest.raises(lda_stage.DataError, match=cause):
            model.transform(FRAME_CONVERTERS[frame_type](invalid_table))


@pytest.mark.parametrize("x", [np.ones(4), np.ones((2, 5)), [["a"] * 4], np.ones((1, 4), complex), [[1, 2, 3, None]]])
def test_array_with_invalid_shape_or_type_is_rejected(x):
    with pytest.raises(lda_stage.DataError):
        fit_model(make_iris_table()).transform(x)


@pytest.mark.parametrize("max_copy_value_count", [0, dataframes._MAX_COPY_VALUE_COUNT])
@pytest.mark.parametrize("frame_type", FRAME_CONVERTERS)
def test_float_tables_are_validated_with_and_without_copy(frame_type, max_copy_value_count, monkeypatch):
    monkeypatch.setattr(dataframes, "_MAX_COPY_VALUE_COUNT", max_copy_value_count)
    model = fit_model(make_iris_table())
    rows = make_iris_table().select(["x3", "label", "x1", "x2", "x0"])
    assert_allclose(model.transform(FRAME_CONVERTERS[frame_type](rows)), model.transform(load_dataset()[0]), atol=1e-13)
    with pytest.raises(lda_stage.DataError, match="Row 2: the feature 'x1' is null"):
        model.transform(FRAME_CONVERTERS[frame_type](replace_column(rows, "x1", [1.0, None] * 75)))


def test_series_of_vectors_is_treated_as_array():
    model = fit_model(make_iris_table())
    x = load_dataset()[0]
    assert_allclose(model.transform(pd.Series(list(x))), model.transform(x))


def test_transform_applies_missing_value_rule_of_model():
    x = np.array([[5.0, np.inf, 1.4, 0.2], [5.0, 3.0, 1.4, 0.2]])
    skip_model = fit_model(make_iris_table(), input__missing="skip")
    assert np.isnan(skip_model.transform(x)).tolist() == [[True, True], [False, False]]
    assert skip_model.predict(x).tolist() == [None, 0]
    imputed_values = x.copy()
    imputed_values[0, 1] = load_dataset()[0][:, 1].mean()
    assert_allclose(fit_model(input__missing="mean").transform(x), skip_model.transform(imputed_values))
    assert x[0, 1] == np.inf


def test_save_writes_only_model_files():
    model = fit_model(make_iris_table())
    lda_stage.save(model, "serving")
    assert sorted(os.listdir("serving")) == ["classes.parquet", "model.json", "projection.parquet", "statistics.npz"]
    assert lda_stage.load("serving", model_id=model.model_id).diagnostics == model.diagnostics
    old_projection = Path("serving/projection.parquet").read_bytes()
    lda_stage.save(fit_model(make_iris_table()[9:]), "serving")
    Path("serving/projection.parquet").write_bytes(old_projection)
    with pytest.raises(lda_stage.DataError, match="belong to different models"):
        lda_stage.load("serving")
    Path("serving/model.json").write_text('{"layers": []}')
    write_parquet(make_iris_table(), "unmanaged/classes.parquet")
    for occupied_path in ("unmanaged", "serving", "out/fitted", "in"):
        with pytest.raises(lda_stage.ConfigError):
            lda_stage.save(model, occupied_path)


@pytest.mark.parametrize("labels", [np.array([3, 5, 7], "i1"), np.array(["b", "é", "Z"]), np.array([1.0, 2.0, 3.0])])
def test_save_accepts_fitted_estimator(labels):
    x, y = load_dataset()
    frame = make_iris_table().to_pandas()
    for features in (x, frame[["x3", "x1", "x0"]]):
        estimator = FisherLDA(1, priors=[0.5, 0.3, 0.2]).fit(features, labels[y]).set_params(shrinkage=0.5)
        lda_stage.save(estimator, "serving")
        model = lda_stage.load("serving")
        assert_allclose(model.predict_proba(frame), estimator.predict_proba(features), atol=1e-12)
        assert (model.predict(frame) == estimator.predict(features)).all()
        assert model.settings["shrinkage"] == 0
    write_parquet(replace_column(make_iris_table(), "label", labels[y]))
    result = lda_stage.transform(make_config(output__report=True), model="serving")
    assert result.accuracy["fitted"] == estimator.score(features, labels[y])
    lda_stage.save(FisherLDA.load("serving"), "again")
    assert lda_stage.load("again").model_id == model.model_id
    lda_stage.save(FisherLDA().fit(x, frame["label"].rename(np.str_("kind"))), "again")
    assert lda_stage.load("again").label == "kind"
    with pytest.raises(ValueError, match="not fitted"):
        lda_stage.save(FisherLDA(), "serving")


LABEL_LEAKAGE_CHECKS = dict.fromkeys(
    ["check_sample_weights_shape", "check_sample_weights_not_overwritten"], "a feature of its data is the label itself"
)
SINGULAR_COVARIANCE_CHECKS = {
    f"check_sample_weight_equivalence_on_{storage}_data": "its 15 rows do not determine the covariance of 30 features"
    for storage in ("dense", "sparse")
}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [FisherLDA(), FisherLDA(shrinkage=0.1)],
    expected_failed_checks=lambda estimator: (
        LABEL_LEAKAGE_CHECKS if estimator.shrinkage else LABEL_LEAKAGE_CHECKS | SINGULAR_COVARIANCE_CHECKS
    ),
)
def test_sklearn_estimator_checks_pass(estimator, check):
    check(estimator)


def test_estimator_matches_sklearn_and_batch_job():
    x, y = load_dataset("wine")
    priors = [0.2, 0.1, 0.7]
    estimator = FisherLDA(priors=priors).fit(x, y)
    reference = LinearDiscriminantAnalysis(priors=priors).fit(x, y)
    assert_equal_up_to_sign(estimator.transform(x), reference.transform(x), 1e-8)
    assert_allclose(estimator.predict_proba(x), reference.predict_proba(x), atol=1e-8)
    assert_allclose(estimator.explained_variance_ratio_, reference.explained_variance_ratio_)
    fit_model(make_table(x, y), fit__priors=dict(enumerate(priors)))
    loaded_estimator = FisherLDA.load("out").set_output(transform="pandas")
    assert_allclose(loaded_estimator.transform(make_table(x, y).to_pandas()), estimator.transform(x), atol=1e-11)
    assert (pickle.loads(pickle.dumps(loaded_estimator)).predict(x) == estimator.predict(x)).all()


def test_partial_fit_defers_errors_until_first_use():
    x, y = load_dataset()
    names = np.array(["a", "bb", "ccc"])[y]
    weights = np.arange(150) % 3 + 1
    estimator = FisherLDA().partial_fit(x[:40], names[:40], sample_weight=weights[:40])
    with pytest.raises(ValueError, match="only one class"):
        estimator.transform(x)
    for row_slice in (slice(40, 110), slice(110, None)):
        estimator.partial_fit(x[row_slice], names[row_slice], sample_weight=weights[row_slice])
    assert_allclose(estimator.eigenvalues_, [31.3142519, 0.2391119], atol=1e-7)
    assert estimator.predict(x[[0, 149]]).tolist() == ["a", "ccc"]


def test_estimator_works_in_pipeline_and_grid_search():
    x, y = load_dataset("wine")
    frame = pd.DataFrame(x).add_prefix("f")
    pipeline = make_pipeline(FisherLDA(), LogisticRegression()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"fisherlda__n_components": [1, 2], "fisherlda__shrinkage": [0, "auto"]}).fit(
        frame, y
    )
    assert search.best_score_ > 0.97
    assert list(search.best_estimator_[0].transform(frame).columns) == ["ld1", "ld2"]
    with pytest.raises(ValueError, match="'f13'"):
        FisherLDA().fit(frame.assign(f13=y), y)
    with pytest.raises(ValueError, match="scaling must be"):
        FisherLDA(scaling="white").fit(x, y)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, lambda frame: pl.from_arrow(pa.table(frame))])
def test_estimator_uses_resolution_of_each_column(convert):
    x, y = make_blobs()
    frame = pd.DataFrame((x + 100).astype("float32"), columns=list("abcd"))
    with pytest.warns(UserWarning, match="'sum' can be computed"):
        estimator = FisherLDA().fit(convert(frame.assign(sum=frame.a + frame.b, n=np.arange(300) % 7)), y)
    assert not estimator.scalings_[4].any()
