"""The `checks` section, drift from the reference model, and `fit.align`."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lda_stage
from tests.helpers import (
    assert_rejected,
    fit_job,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    read_manifest,
    read_state,
    replace_column,
    run_job,
    write_day,
    write_parquet,
)

HOLDOUT = {"fit__where": "id % 2 = 0"}


@pytest.mark.parametrize(
    ("check_name", "passing_threshold", "failing_threshold", "substrings", "extra_settings"),
    [
        ("min_rows", 150, 151, ["150", "151"], {}),
        ("min_partitions", 1, 2, ["1 were", "2"], {}),
        (
            "max_incomplete",
            0.03,
            0.01,
            ["0.02", "0.01"],
            {"input__missing": "mean", "input__features": ["x*", "incomplete"]},
        ),
        ("min_accuracy", 0.9, 0.99, ["0.96", "0.99"], HOLDOUT),
    ],
)
@pytest.mark.parametrize("command", [lda_stage.run, lda_stage.fit, lda_stage.transform])
def test_failed_check_reports_value_and_threshold(
    check_name, passing_threshold, failing_threshold, substrings, extra_settings, command
):
    write_parquet(make_iris_table(incomplete=[None] * 3 + [i % 7 for i in range(147)]))
    if command is lda_stage.transform:
        fit_job(**extra_settings)
    assert_rejected(
        4, check_name, *substrings, command=command, **{f"checks__{check_name}": failing_threshold}, **extra_settings
    )
    assert len(os.listdir("out/runs") if os.path.exists("out/runs") else ()) == (command is lda_stage.transform)
    assert command(make_config(**{f"checks__{check_name}": passing_threshold}, **extra_settings)).status == "published"
    state_before = read_state()
    assert_rejected(
        4, check_name, *substrings, command=command, **{f"checks__{check_name}": failing_threshold}, **extra_settings
    )  # The run is otherwise up to date.
    assert command(make_config(**extra_settings)).status == "up_to_date"
    assert read_state() == state_before


def test_min_accuracy_requires_held_out_rows_and_is_measured_on_demand():
    write_parquet(make_iris_table())
    assert_rejected(4, "no labelled rows are held out", checks__min_accuracy=0.1)
    fit_job(**HOLDOUT)
    assert_rejected(4, "0.96", command=lda_stage.fit, checks__min_accuracy=0.99, **HOLDOUT)


def test_same_classes_rejects_new_class(caplog):
    write_day(1)
    run_job(checks__same_classes=True)
    assert "no reference yet" in caplog.text
    write_day(2, n_classes=4)
    assert_rejected(4, "added classes are '3'", checks__same_classes=True)
    assert_rejected(4, "drift is 1,", checks__max_drift=0.9)
    assert "number of components is 3" in caplog.text
    assert_rejected(3, "fit.reference", fit__reference="yesterdya", checks__same_classes=True)


def make_datasets_with_swapped_components():
    """Return two feature matrices and their labels. Two components with close eigenvalues swap order between them."""
    noise = np.random.default_rng(0).normal(size=(4000, 3))
    y = np.arange(4000) % 4
    corners = np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])[y]
    return [noise + corners * separations for separations in ([3.2, 3, 0], [3, 3.2, 0])], y


def test_drift_is_one_minus_minimum_concordance_of_scores():
    write_parquet(make_table(*make_blobs(seed=1)))
    reference_model = lda_stage.load(fit_job().path)
    x, y = make_blobs(seed=2)
    write_parquet(make_table(x, y))
    new_model = lda_stage.load(fit_job(input__features=["x3", "x2", "x1", "x0"]).path)
    reference_scores = reference_model.transform(x)
    new_scores = new_model.transform(x[:, ::-1])
    covariances = ((reference_scores - reference_scores.mean(axis=0)) * (new_scores - new_scores.mean(axis=0))).mean(
        axis=0
    )
    concordances = (
        2
        * covariances
        / (reference_scores.var(axis=0) + new_scores.var(axis=0) + (reference_scores - new_scores).mean(axis=0) ** 2)
    )
    comparison = read_manifest("out/fitted")["reference"]
    assert (comparison["drift"], comparison["axis"]) == (
        pytest.approx(1 - concordances.min()),
        concordances.argmin() + 1,
    )


def test_align_preserves_reference_scores_and_predictions():
    (first_x, second_x), y = make_datasets_with_swapped_components()
    write_parquet(make_table(first_x, y))
    reference_model = lda_stage.load(run_job(fit__components=2).path)
    write_parquet(make_table(second_x, y))
    assert_rejected(4, "max_drift", fit__components=2, checks__max_drift=0.1)
    aligned_model = lda_stage.load(run_job(fit__components=2, fit__align=True, checks__max_drift=0.001).path)
    unaligned_model = lda_stage.load(fit_job(fit__components=2, output__path="plain").path)
    assert np.abs(aligned_model.transform(second_x) - reference_model.transform(second_x)).max() < 0.1
    assert_allclose(aligned_model.predict_proba(second_x), unaligned_model.predict_proba(second_x), atol=1e-12)
    assert_allclose(*(np.linalg.norm(model.transform(second_x), axis=1) for model in (aligned_model, unaligned_model)))


def test_changed_reference_model_triggers_new_fit(caplog):
    (first_x, second_x), y = make_datasets_with_swapped_components()
    write_parquet(make_table(first_x, y))
    settings = {"fit__components": 2, "fit__align": True, "fit__reference": "golden"}
    lda_stage.save(lda_stage.load(fit_job(fit__components=2, output__path="a").path), "golden")
    assert [fit_job(**settings).status for _ in range(2)] == ["published", "up_to_date"]
    write_parquet(make_table(second_x, y), "other.parquet")
    lda_stage.save(
        lda_stage.load(fit_job(fit__components=2, input__path="other.parquet", output__path="a").path), "golden"
    )
    assert fit_job(**settings).status == "published"
    write_parquet(replace_column(make_table(first_x, y), "x2", np.arange(4000) % 9).rename_columns({"x2": "x9"}))
    assert not lda_stage.load(fit_job(**settings).path).settings["align"]
    assert "fit.align is skipped" in caplog.text


@pytest.mark.parametrize("reference", [None, "serving"])
def test_published_change_passes_later_drift_check(reference):
    (first_x, second_x), y = make_datasets_with_swapped_components()
    write_parquet(make_table(first_x, y))
    lda_stage.save(lda_stage.load(run_job(fit__components=2).path), "serving")
    write_parquet(make_table(second_x, y))
    settings = {"fit__components": 2, "fit__reference": reference}
    assert_rejected(4, "max_drift", "fit.align", checks__max_drift=0.1, **settings)
    lda_stage.save(lda_stage.load(run_job(**settings).path), "serving")
    assert run_job(checks__max_drift=0.1, **settings).status == "up_to_date"
