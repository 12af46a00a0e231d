"""Lazy and sparse data: Dask frames and arrays, polars lazy frames and SciPy sparse matrices."""

import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset
import pytest
from scipy import sparse

import lda_stage
from lda_stage.sklearn import FisherLDA
from tests.features.business import MIXED_SETTINGS, make_business_table
from tests.helpers import (
    compute_reference_scores,
    fit_model,
    make_blobs,
    make_config,
    make_iris_table,
    read_scores,
    run_job,
    write_files,
    write_parquet,
)

X, Y = make_blobs(600)
FEATURE_NAMES = ["x0", "x1", "x2", "x3"]
WEIGHTS = np.arange(600) % 3


def make_dask_frame(n_partitions=5):
    rows = pd.DataFrame(X, columns=FEATURE_NAMES).assign(y=[f"class {label}" for label in Y], w=WEIGHTS)
    return dd.from_pandas(rows, npartitions=n_partitions)


def read_stored_frame():
    make_dask_frame(7).to_parquet("rows", write_index=False)
    return dd.read_parquet("rows")


@pytest.mark.parametrize(
    "make_arguments",
    [
        lambda: ((rows := make_dask_frame())[FEATURE_NAMES], rows["y"], rows["w"]),
        lambda: ((rows := read_stored_frame())[FEATURE_NAMES], rows["y"], rows["w"]),
        lambda: (read_stored_frame()[FEATURE_NAMES], make_dask_frame(3)["y"], WEIGHTS),
        lambda: (
            (rows := make_dask_frame().query("w > 0").repartition(npartitions=4))[FEATURE_NAMES],
            rows["y"],
            rows["w"],
        ),
        lambda: ((rows := read_stored_frame())[FEATURE_NAMES].to_dask_array(), rows["y"].to_dask_array(), rows["w"]),
        lambda: (da.from_array(X, (110, 3)), da.from_array(Y, 250), list(WEIGHTS)),
        lambda: (da.from_array(X, ((0, 600, 0), 4)), Y, WEIGHTS),
        lambda: (
            make_dask_frame(2)[FEATURE_NAMES].clear_divisions(),
            make_dask_frame(3)["y"].repartition(npartitions=2).clear_divisions(),
            WEIGHTS,
        ),
        lambda: (sparse.dok_array(X), Y, WEIGHTS),
    ],
)
def test_estimator_matches_in_memory_fit(make_arguments):
    x, y, weights = make_arguments()
    estimator = FisherLDA().fit(x, y, weights)
    reference = FisherLDA().fit(X, Y, WEIGHTS)
    np.testing.assert_allclose(estimator.scalings_, reference.scalings_, atol=1e-12)
    scores = estimator.transform(x)
    expected_rows = X if len(scores) == 600 else X[WEIGHTS > 0]
    np.testing.assert_allclose(scores, reference.transform(expected_rows), atol=1e-11)
    assert estimator.predict(x).tolist() == estimator.classes_[reference.predict(expected_rows)].tolist()


def test_estimator_fitted_on_dask_frame_saves_column_names():
    rows = make_dask_frame()
    lda_stage.save(FisherLDA().fit(rows[FEATURE_NAMES[::-1]], rows["y"]), "saved")
    model = lda_stage.load("saved")
    assert (model.features, model.label) == (FEATURE_NAMES[::-1], "y")
    np.testing.assert_allclose(model.transform(rows).compute(), compute_reference_scores(X, Y), atol=1e-9)
    np.testing.assert_allclose(FisherLDA.load("saved").transform(rows), compute_reference_scores(X, Y), atol=1e-9)


def test_unordered_rows_keep_their_labels_or_are_rejected():
    rows = make_dask_frame().reset_index()
    merged_frame = rows[["index", *FEATURE_NAMES]].merge(rows[["index", "y", "w"]], on="index", broadcast=False)
    estimator = FisherLDA().fit(merged_frame[FEATURE_NAMES], merged_frame["y"], merged_frame["w"])
    np.testing.assert_allclose(estimator.scalings_, FisherLDA().fit(X, Y, WEIGHTS).scalings_, atol=1e-12)
    assert estimator.score(merged_frame[FEATURE_NAMES], merged_frame["y"], merged_frame["w"]) == pytest.approx(
        FisherLDA().fit(X, Y, WEIGHTS).score(X, Y, WEIGHTS)
    )
    with pytest.raises(lda_stage.DataError, match="no fixed order"):
        estimator.transform(merged_frame[FEATURE_NAMES])
    for arguments in ((merged_frame["y"], np.ones(600)), (merged_frame["y"].values,), (Y,)):
        with pytest.raises(lda_stage.DataError, match="no fixed order"):
            FisherLDA().fit(merged_frame[FEATURE_NAMES], *arguments)


def measure_peak_allocation(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_dask_frame_and_sparse_matrix_are_not_materialized():
    created_seeds = []

    def make_partition(seed):
        created_seeds.append(seed)
        x, y = make_blobs(20_000, 20, seed=seed)
        return pd.DataFrame(x).add_prefix("x").assign(y=y)

    rows = dd.from_map(make_partition, range(40), meta=make_partition(0)[:0])
    with dask.config.set(num_workers=2):
        assert (
            measure_peak_allocation(lambda: FisherLDA().fit(rows.drop(columns="y"), rows["y"]))
            < 40 * 20_000 * 20 * 8 / 3
        )
    assert sorted(created_seeds[1:]) == list(range(40))

    x = sparse.random_array((100_000, 200), density=0.01, rng=0).tocsr()
    y = np.arange(100_000) % 3
    assert measure_peak_allocation(lambda: FisherLDA().fit_transform(x, y)) < 100_000 * 200 * 8 / 3


def test_model_scores_lazy_frames_lazily():
    rows = make_business_table()
    write_files(rows[:200], rows[200:])
    run_job(**MIXED_SETTINGS | {"input__missing": "skip"})
    model = lda_stage.load("out")
    dask_scores = model.transform(dd.read_parquet("in"))
    polars_scores = model.transform(pl.scan_parquet("in"))
    assert isinstance(dask_scores, dd.DataFrame) and isinstance(polars_scores, pl.LazyFrame)
    assert list(dask_scores.columns) == polars_scores.collect_schema().names() == ["ld1", "ld2"]
    for scores in (dask_scores.compute(), polars_scores.collect(), polars_scores.collect(engine="streaming")):
        np.testing.assert_allclose(scores, read_scores(), atol=1e-12)
    np.testing.assert_allclose(dask_scores["ld2"].compute(), read_scores()[:, 1], atol=1e-12)
    assert polars_scores.filter(pl.col("ld1") > 0).select("ld2").collect().height == (read_scores()[:, 0] > 0).sum()
    assert polars_scores.null_count().collect().row(0) == (np.isnan(read_scores()[:, 0]).sum(),) * 2
    assert polars_scores.select(pl.len()).collect().item() == 600
    for incomplete_frame in (dd.read_parquet("in").drop(columns="city"), pl.scan_parquet("in").drop("city")):
        with pytest.raises(lda_stage.DataError, match="does not contain the feature 'city'"):
            model.transform(incomplete_frame)


def test_model_scores_dask_arrays_and_sparse_matrices():
    model = fit_model(make_iris_table())
    np.testing.assert_allclose(model.transform(da.from_array(X, (100, 2))).compute(), model.transform(X), atol=1e-12)
    np.testing.assert_allclose(model.transform(sparse.coo_array(X)), model.transform(X), atol=1e-12)


def test_unsupported_data_type_raises_data_error():
    model = fit_model(make_iris_table())
    lazy_frame = pl.scan_parquet("in")
    for invalid_data in (pyarrow.dataset.dataset("in"), "in", iter(X), None, make_dask_frame()["x0"], {"x0": [1]}):
        for call in (model.transform, lambda x: FisherLDA().fit(x, Y)):
            with pytest.raises(lda_stage.DataError):
                call(invalid_data)
    with pytest.raises(lda_stage.DataError, match="LazyFrame"):
        FisherLDA().fit(lazy_frame, Y)
    with pytest.raises(lda_stage.DataError, match="Collect or compute"):
        model.predict(lazy_frame)
    with pytest.raises(lda_stage.DataError, match="600 rows"):
        FisherLDA().fit(make_dask_frame()[FEATURE_NAMES], Y[1:])


def test_data_instead_of_path_raises_config_error():
    write_parquet(make_iris_table())
    tables = [
        make_iris_table(),
        make_iris_table().to_pandas(),
        pl.from_arrow(make_iris_table()),
        pl.scan_parquet("in"),
        pyarrow.dataset.dataset("in"),
    ]
    for data in (
        *tables,
        X,
        sparse.csr_array(X),
        make_dask_frame(),
        da.from_array(X),
        make_iris_table().to_batches()[0],
    ):
        for config in (data, make_config(input__path=data), make_config(input__path=[data])):
            with pytest.raises(lda_stage.ConfigError, match="Write data as Parquet"):
                lda_stage.run(config)


def test_partial_fit_has_column_for_each_declared_class():
    class_names = np.array(["b", "a", "c"])
    is_first_batch = Y != 0
    estimator = FisherLDA(priors=[0.25, 0.5, 0.25]).partial_fit(
        X[is_first_batch], class_names[Y[is_first_batch]], classes=["c", "a", "b"]
    )
    two_class_estimator = FisherLDA(priors="equal").fit(X[is_first_batch], class_names[Y[is_first_batch]])
    assert estimator.classes_.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(
        estimator.predict_proba(X), np.insert(two_class_estimator.predict_proba(X), 1, 0, axis=1), atol=1e-12
    )
    np.testing.assert_allclose(np.exp(estimator.predict_log_proba(X)), estimator.predict_proba(X), atol=1e-12)
    assert (estimator.classes_[estimator.decision_function(X).argmax(axis=1)] == estimator.predict(X)).all()
    assert estimator.priors_.tolist() == [0.5, 0, 0.5] and np.isnan(estimator.means_[1]).all()
    with pytest.raises(ValueError, match="y contains 'd'"):
        estimator.partial_fit(X[:2], ["a", "d"])
    with pytest.raises(ValueError, match="must equal its value"):
        estimator.partial_fit(X[:2], ["a", "c"], classes=["a", "c"])
    full_estimator = FisherLDA(priors=[0.25, 0.5, 0.25]).fit(X, class_names[Y])
    np.testing.assert_allclose(
        estimator.partial_fit(X[~is_first_batch], class_names[Y[~is_first_batch]]).predict_proba(X),
        full_estimator.predict_proba(X),
        atol=1e-9,
    )


def test_pandas_nullable_labels_stay_integers():
    assert FisherLDA().fit(X, pd.Series(Y + 2**60, dtype="Int64")).classes_.tolist() == [2**60, 2**60 + 1, 2**60 + 2]
