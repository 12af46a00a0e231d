"""`fit.extra_components` against its definition, and through each interface."""

import pickle

import duckdb
import numpy as np
import pytest

import lda_stage
from lda_stage.cli.main import main
from lda_stage.sklearn import FisherLDA
from lda_stage.sql import build_query
from tests import helpers


def make_correlated_rows(n_rows=400, n_features=6, n_classes=2, seed=0):
    x, y = helpers.make_blobs(n_rows, n_features, n_classes, seed)
    mixing = np.random.default_rng(0).standard_normal((n_features, n_features))
    return x @ mixing * np.geomspace(0.01, 100, n_features) + 5, y


def compute_expected_components(x, scores, count, weights=None):
    """Return the whitened principal components of the standardized `x` after regressing out `scores`."""
    fractions = np.full(len(x), 1 / len(x)) if weights is None else weights / weights.sum()
    row_scales = np.sqrt(fractions)[:, None]
    standardized = (x - fractions @ x) * row_scales
    standardized /= np.linalg.norm(standardized, axis=0)
    score_basis = np.linalg.qr((scores - fractions @ scores) * row_scales).Q
    residuals = standardized - score_basis @ (score_basis.T @ standardized)
    return np.linalg.svd(residuals, full_matrices=False).U[:, :count] / row_scales


@pytest.mark.parametrize(
    "parameters", [{}, {"n_components": 1}, {"shrinkage": 0.3, "scaling": "unit", "pooling": "equal"}]
)
def test_extra_components_follow_their_definition_and_do_not_change_predictions(parameters):
    x, y = make_correlated_rows(n_classes=3)
    weights = np.random.default_rng(0).uniform(1, 3, len(x))
    plain = FisherLDA(**parameters).fit(x, y, weights)
    extended = FisherLDA(extra_components=3, **parameters).fit(x, y, weights)
    scores = extended.transform(x)

    np.testing.assert_allclose(scores[:, :-3], plain.transform(x), atol=1e-10)
    helpers.assert_equal_up_to_sign(scores[:, -3:], compute_expected_components(x, scores[:, :-3], 3, weights), 1e-8)
    np.testing.assert_allclose(extended.predict_proba(x), plain.predict_proba(x), atol=1e-10)
    np.testing.assert_allclose(extended.coef_, plain.coef_)
    np.testing.assert_array_equal(extended.eigenvalues_, plain.eigenvalues_)
    assert len(extended.get_feature_names_out()) == scores.shape[1]


def test_dependent_features_count_and_constants_do_not():
    x, y = make_correlated_rows()
    x = np.column_stack([x, x[:, 0] * 3])
    with pytest.warns(UserWarning):
        scores = FisherLDA(extra_components=5).fit_transform(np.column_stack([x, np.full(len(x), 0.1)]), y)
    helpers.assert_equal_up_to_sign(scores[:, 1:], compute_expected_components(x, scores[:, :1], 5), 1e-8)


def test_row_space_solver_gives_extra_components():
    x, y = helpers.make_blobs(30, 2100, 3)
    estimator = FisherLDA(shrinkage=0.5, extra_components=4).fit(x, y)
    scores = pickle.loads(pickle.dumps(estimator)).transform(x)
    assert not estimator.to_model().scatter.is_dense
    helpers.assert_equal_up_to_sign(scores[:, 2:], compute_expected_components(x, scores[:, :2], 4), 1e-8)


@pytest.mark.parametrize("basis", ["linear", "rbf"])
def test_job_and_saved_model_give_extra_components(basis, capsys):
    x, y = make_correlated_rows()
    rows = helpers.make_table(x, y)
    helpers.write_parquet(rows)
    settings = {"fit__basis": basis, "fit__centers": 8, "output__predict": True, "output__report": True}
    helpers.run_job(**settings, output__path="plain")
    helpers.run_job(**settings, fit__extra_components=3)
    scores = helpers.read_scores()
    helpers.assert_equal_up_to_sign(scores[:, 1:], compute_expected_components(x, scores[:, :1], 3), 1e-8)
    plain_output = helpers.read_output("plain/current")
    np.testing.assert_allclose(helpers.read_output()["probability"], plain_output["probability"])
    assert helpers.read_manifest()["accuracy"] == helpers.read_manifest("plain/current")["accuracy"]

    lda_stage.save(lda_stage.load("out"), "saved")
    model = lda_stage.load("saved")
    assert (model.n_components, model.n_discriminants) == (4, 1)
    np.testing.assert_allclose(FisherLDA.load("saved").transform(rows), scores, atol=1e-10)
    with duckdb.connect() as connection:
        connection.from_arrow(rows).create("events")
        result = connection.sql(build_query(model, "events", "duckdb", "ld", predict=True)).order("id").fetchnumpy()
    np.testing.assert_allclose(result["ld4"], scores[:, 3], atol=1e-9)
    np.testing.assert_allclose(result["probability"], plain_output["probability"])
    main(["show", "saved"])
    assert "3, from ld2" in capsys.readouterr().out


def test_vector_layout_and_plan_include_extra_components():
    helpers.write_parquet(helpers.make_table(*make_correlated_rows()))
    settings = {"fit__components": 1, "fit__extra_components": 2, "output__layout": "vector"}
    assert lda_stage.plan(helpers.make_config(**settings)).components == 3
    helpers.run_job(**settings)
    assert helpers.read_output()["ld"].type.list_size == 3


@pytest.mark.parametrize("command", [lda_stage.run, lda_stage.plan])
def test_too_many_extra_components_are_rejected(command):
    helpers.write_parquet(helpers.make_table(*make_correlated_rows()))
    helpers.assert_rejected(3, "fit.extra_components is 6", "at most 5", command=command, fit__extra_components=6)


def test_alignment_rotates_extra_components_separately():
    # The residual directions have equal variances, so their principal axes are arbitrary in each sample.
    x, y = helpers.make_blobs(4000, 5, 3)
    helpers.write_parquet(helpers.make_table(x[:2000], y[:2000]))
    helpers.run_job(fit__extra_components=3)
    helpers.write_parquet(helpers.make_table(x[2000:], y[2000:]))
    helpers.run_job(fit__extra_components=3, fit__reference="out", output__path="unaligned")
    helpers.run_job(fit__extra_components=3, fit__align=True)

    assert helpers.read_manifest()["reference"]["drift"] < 0.05
    assert helpers.read_manifest("unaligned/current")["reference"]["drift"] > 0.1
    np.testing.assert_allclose(np.cov(helpers.read_scores().T, bias=True)[2:], np.eye(5)[2:], atol=1e-9)
    aligned, unaligned = (lda_stage.load(path).predict_proba(x) for path in ("out", "unaligned"))
    np.testing.assert_allclose(aligned, unaligned, atol=1e-9)


def test_sign_is_stable_if_the_largest_loadings_are_opposite():
    correlations = []
    for seed in range(8):
        x, y = helpers.make_blobs(200, 2, 2, seed)
        indicator = np.random.default_rng(seed).integers(0, 2, len(x))
        estimator = FisherLDA(shrinkage=0.1, extra_components=1)
        scores = estimator.fit_transform(np.column_stack([indicator, 1 - indicator, x]), y)
        correlations.append(np.corrcoef(scores[:, 1], indicator)[0, 1])
    assert min(correlations) > 0.9
