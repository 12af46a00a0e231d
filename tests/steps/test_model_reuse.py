"""Test the conditions for model reuse under `fit.keep_within`, and the rows and changes that the checks cover."""

from dataclasses import fields

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.config.schema import FitConfig
from lda_stage.fisher.agreement import estimate_disagreement
from tests.helpers import (
    assert_rejected,
    fit_job,
    fit_model,
    make_blobs,
    make_config,
    make_table,
    read_manifest,
    read_state,
    replace_column,
    run_job,
    write_parquet,
)

REUSE_SETTINGS = {"fit__align": True, "fit__keep_within": 0.02}


@pytest.mark.parametrize("keep_within", [0.02, 1])
@pytest.mark.parametrize("class_count", [3, 60], ids=["common classes", "rare classes"])
def test_swapped_labels_replace_model(class_count, keep_within, caplog):
    caplog.set_level("INFO")
    x, y = make_blobs(3000, 8, class_count)
    write_parquet(make_table(x, y))
    settings = REUSE_SETTINGS | {"fit__keep_within": keep_within, "checks__max_drift": 0.15}
    run_job(**settings)
    write_parquet(make_table(x, np.where(y < 2, 1 - y, y)))
    result = run_job(**settings)
    assert read_manifest()["reference"]["drift"] < 1e-9
    assert result.model == "new"
    assert "predicts another class" in caplog.text
    assert result.accuracy == run_job(output__path="independent").accuracy


def test_estimated_disagreement_matches_predictions_on_rows():
    x, y = make_blobs(20_000, 3)
    x += 2 * np.random.default_rng(1).normal(size=x.shape)
    reference = fit_model(make_table(x[:40], y[:40]))
    new_model = fit_model(make_table(x, y))
    is_different = new_model.predict(x) != reference.predict(x)
    estimate = estimate_disagreement(new_model.discriminant, reference.discriminant, new_model.scatter)
    assert is_different.mean() > 0.05
    assert estimate.overall_fraction == pytest.approx(is_different.mean(), abs=0.015)
    assert estimate.max_class_fraction == pytest.approx(
        max(is_different[y == label].mean() for label in range(3)), abs=0.05
    )


CHANGED_FIT_SETTINGS = {
    "where": "id >= 0",
    "holdout": {"share": 0.01, "by": "id"},
    "basis": "spline",
    "knots": 5,
    "centers": 16,
    "select": 4,
    "components": 2,
    "explained": 1,
    "extra_components": 1,
    "shrinkage": 1e-6,
    "priors": "equal",
    "pooling": "equal",
    "scaling": "unbiased",
    "center": False,
    "precision": "float64",
}


def test_every_fit_setting_has_a_case():
    assert {key.name for key in fields(FitConfig)} == {*CHANGED_FIT_SETTINGS, "reference", "align", "keep_within"}


@pytest.mark.parametrize(
    "change",
    [{f"fit__{key}": value} for key, value in CHANGED_FIT_SETTINGS.items()]
    + [{"input__weight": "weight"}, {"input__max_categories": 7}],
    ids=str,
)
def test_changed_setting_replaces_model(change, caplog):
    caplog.set_level("INFO")
    write_parquet(make_table(*make_blobs(), weight=np.ones(300)))
    fit_job()
    assert fit_job(fit__keep_within=1, **change).model == "new"
    assert f"another {next(iter(change)).replace('__', '.')}" in caplog.text


def test_changed_fit_predicate_keeps_model():
    write_parquet(make_table(*make_blobs(3000)))
    lda_stage.save(fit_model(fit__where="id < 2900"), "serving")
    assert fit_job(fit__where="id < 2950", fit__reference="serving", **REUSE_SETTINGS).model == "kept"


def test_changed_class_proportions_replace_model_instead_of_failing_max_drift():
    generator = np.random.default_rng(0)
    for positive_fraction in (0.05, 0.5):
        y = (generator.random(5000) < positive_fraction).astype(int)
        write_parquet(make_table(generator.normal(size=(5000, 2)) + np.outer(y, [8, 0]), y))
        assert run_job(checks__max_drift=0.05, **REUSE_SETTINGS).model == "new"
    assert read_manifest()["reference"]["drift"] < 0.02


@pytest.mark.parametrize(
    ("is_labelled", "extra_settings"),
    [(False, {}), (False, {"fit__select": 3}), (True, {"fit__where": "day = 1"}), (True, {"fit__where": "id < 1000"})],
    ids=["unlabelled", "unlabelled with select", "excluded partition", "excluded rows"],
)
def test_run_rejects_corrupt_rows_that_are_not_fitted(is_labelled, extra_settings):
    def write_second_day(scale):
        x, y = make_blobs(100, seed=2)
        rows = make_table(x * scale, y if is_labelled else pa.nulls(100, pa.int64()))
        write_parquet(replace_column(rows, "id", np.arange(1000, 1100)), "in/day=2/part.parquet")

    settings = REUSE_SETTINGS | extra_settings
    write_parquet(make_table(*make_blobs(1000)), "in/day=1/part.parquet")
    write_second_day(1)
    run_job(checks__max_drift=0.15, **settings)
    write_second_day(100)
    published_state = read_state()
    message = assert_rejected(
        4, "drift of the scored rows", "features with the largest drift", checks__max_drift=0.15, **settings
    )
    assert read_state() == published_state
    run_job(**settings)
    assert assert_rejected(4, checks__max_drift=0.15, **settings) == message
    assert fit_job(checks__max_drift=0.15, **settings).status == "up_to_date"


def test_sampling_error_of_holdout_passes_max_drift():
    write_parquet(make_table(*make_blobs(150)))
    assert run_job(fit__holdout={"share": 0.3}, checks__max_drift=0).status == "published"
    assert read_manifest()["scores"]["drift"] > 1e-4


def test_allowed_class_may_change_component_count():
    x, y = make_blobs(3000)
    with_rare_classes = np.r_[8, 8, 9, 9, y[4:]]
    settings = REUSE_SETTINGS | {"checks__max_drift": 0.01, "checks__same_classes": 0.002}
    write_parquet(make_table(x, y))
    expected_scores = lda_stage.load(run_job(**settings).path).transform(x)
    for labels, component_count in ((with_rare_classes, 4), (y, 2)):
        write_parquet(make_table(x, labels))
        assert_rejected(4, "drift is 1,", **settings | {"checks__same_classes": False})
        model = lda_stage.load(run_job(**settings).path)
        assert model.n_components == component_count
        assert_allclose(model.transform(x)[:, :2], expected_scores, atol=0.2)
        assert_allclose(model.predict_proba(x), fit_model(output__path="unaligned").predict_proba(x), atol=1e-9)


def test_allowed_class_does_not_hide_drift_or_changed_components():
    x, y = make_blobs(3000)
    settings = {"fit__align": True, "checks__max_drift": 0.1, "checks__same_classes": 0.002}
    write_parquet(make_table(x, y))
    run_job(**settings)
    y[:2] = 9
    write_parquet(make_table(x, y))
    assert_rejected(4, "drift is 1,", fit__components=1, **settings)
    write_parquet(make_table(x * 50, y))
    assert_rejected(4, "max_drift", "component with the largest drift", **settings)


@pytest.mark.parametrize("holdout", [None, {"share": 0.2}])
@pytest.mark.parametrize("has_label_column", [False, True])
def test_transform_skips_min_accuracy_for_unlabelled_rows(holdout, has_label_column, caplog):
    x, y = make_blobs()
    write_parquet(make_table(x, y))
    fit_job(fit__holdout=holdout)
    rows = make_table(x, pa.nulls(len(x), pa.int64()))
    write_parquet(rows if has_label_column else rows.drop_columns("label"))
    assert lda_stage.transform(make_config(fit__holdout=holdout, checks__min_accuracy=0.6)).status == "published"
    assert "min_accuracy is not evaluated" in caplog.text


def test_transform_enforces_min_accuracy_for_labelled_rows():
    x, y = make_blobs()
    write_parquet(make_table(x, y))
    fit_job()
    write_parquet(make_table(x, (y + 1) % 3))
    settings = {"command": lda_stage.transform, "checks__min_accuracy": 0.6}
    assert_rejected(4, "held-out accuracy", fit__holdout={"share": 0.2}, **settings)
    assert_rejected(4, "Set fit.holdout", **settings)
