"""Scores remain comparable between incremental runs: drift, model reuse, and the artifacts of a failed check."""

import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.cli.main import main
from lda_stage.fisher.moments import Moments
from lda_stage.steps import evaluation
from tests.helpers import (
    assert_rejected,
    fit_job,
    make_blobs,
    make_config,
    make_table,
    read_manifest,
    read_output,
    read_state,
    replace_column,
    run_job,
    write_day,
    write_parquet,
)

REUSE_SETTINGS = {"fit__align": True, "fit__keep_within": 0.02}


def write_two_classes(positive_fraction, offset=0.0):
    """Write two classes whose means are 4 standard deviations apart, and return the features."""
    generator = np.random.default_rng(int(positive_fraction * 100))
    y = (generator.random(20_000) < positive_fraction).astype(int)
    x = generator.normal(size=(len(y), 3)) + np.outer(y, [4, 0, 0]) + offset
    write_parquet(make_table(x, y))
    return x


@pytest.mark.parametrize("offset", [0, 1e9])
def test_aligned_scores_are_stable_when_class_proportions_change(offset):
    write_two_classes(0.05, offset)
    reference_model = lda_stage.load(run_job().path)
    x = write_two_classes(0.5, offset)
    assert_rejected(4, "drift is 0.2", "ld1", "'x0'", checks__max_drift=0.1)
    aligned_model = lda_stage.load(run_job(fit__align=True, checks__max_drift=0.001).path)
    score_changes = aligned_model.transform(x) - reference_model.transform(x)
    assert abs(score_changes.mean()) < 1e-6
    assert score_changes.std() < 0.1
    unaligned_model = lda_stage.load(fit_job(output__path="plain").path)
    assert_allclose(aligned_model.predict_proba(x), unaligned_model.predict_proba(x), atol=1e-5 if offset else 1e-12)


def test_align_does_not_shift_uncentered_scores():
    for positive_fraction in (0.05, 0.5):
        write_two_classes(positive_fraction)
        model = lda_stage.load(run_job(fit__align=True, fit__center=False).path)
    assert model.settings["align"]
    assert not model.center.any()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"input__positive": 0}, "max_drift"), ({"fit__center": False, "input__positive": 0}, "set fit.center: true")],
)
def test_drift_error_does_not_suggest_align_if_it_is_set(settings, expected):
    write_two_classes(0.3)
    settings = settings | {"fit__align": True, "checks__max_drift": 0.1}
    run_job(**settings | {"input__positive": 1})
    assert "set fit.align" not in assert_rejected(4, expected, **settings)


@pytest.mark.parametrize(("scale", "shift"), [(60, 0), (1 / 60, 0), (1, 3)])
def test_transform_checks_drift_of_new_rows(scale, shift):
    x = write_two_classes(0.3)
    model = lda_stage.load(run_job().path)
    fitted_scores = model.transform(x)
    new_x = x[:500] * [scale, 1, 1] + [shift, 0, 0]
    write_parquet(make_table(new_x, np.zeros(500)).drop_columns("label"))
    state_before = read_state()
    scores = model.transform(new_x)
    message = assert_rejected(4, "ld1", "'x0' (mean", command=lda_stage.transform, checks__max_drift=0.1)
    assert "'x1'" not in message
    assert read_state() == state_before
    lda_stage.transform(make_config())
    denominator = scores.var() + fitted_scores.var() + (scores.mean() - fitted_scores.mean()) ** 2
    assert read_manifest()["scores"]["drift"] == pytest.approx(1 - 2 * scores.std() * fitted_scores.std() / denominator)
    assert assert_rejected(4, command=lda_stage.transform, checks__max_drift=0.1) == message
    write_parquet(make_table(x[:500], np.zeros(500)).drop_columns("label"))
    assert lda_stage.transform(make_config(checks__max_drift=0.01)).status == "published"


def test_max_drift_fails_when_no_row_has_scores():
    write_two_classes(0.3)
    run_job(input__missing="skip")
    write_parquet(make_table(np.full((9, 3), np.nan), np.zeros(9)))
    assert_rejected(4, "No row with a positive weight has scores", command=lda_stage.transform, checks__max_drift=0.9)


def test_realigning_same_fit_keeps_model_id():
    for positive_fraction in (0.05, 0.5):
        write_two_classes(positive_fraction)
        first_run = run_job(fit__align=True)
    repeated_run = lda_stage.run(make_config(fit__align=True), force=True)
    assert (first_run.model, repeated_run.model, repeated_run.model_id) == ("new", "kept", first_run.model_id)


def test_score_drift_uses_weights_and_ignores_skipped_rows():
    x, y = make_blobs()
    x[:5, 0] = np.nan
    rows = make_table(x, y, w=1 + 50.0 * (y == 0))
    write_parquet(rows)
    run_job(input__weight="w", input__missing="skip")
    write_parquet(rows.drop_columns("label"))
    lda_stage.transform(make_config(input__weight="w", checks__max_drift=0))
    assert read_manifest()["scores"]["drift"] < 1e-12


@pytest.mark.parametrize("offset", [0, 1e9])
def test_moments_merge_for_any_split(offset):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(99, 2)) + offset
    weights = generator.integers(0, 3, 99) * 1.0
    partial_moments = [
        Moments.from_rows(x[start:stop], weights[start:stop]) for start, stop in [(0, 0), (0, 1), (1, 40), (40, 99)]
    ]
    merged_moments = sum(partial_moments, Moments.create_empty(2))
    repeated_rows = x.repeat(weights.astype(int), axis=0)
    assert_allclose(
        [merged_moments.means, merged_moments.variances],
        [repeated_rows.mean(axis=0), repeated_rows.var(axis=0)],
        rtol=1e-6,
    )


@pytest.fixture
def first_run():
    for day in range(1, 6):
        write_day(day, 600)
    return run_job(**REUSE_SETTINGS)


def test_reused_model_transforms_only_new_day(first_run):
    assert first_run.model == read_manifest()["model"] == "new"
    write_day(6, 600)
    second_run = run_job(input__where="day > 1", **REUSE_SETTINGS)
    assert (second_run.status, second_run.model, second_run.model_id) == ("published", "kept", first_run.model_id)
    assert read_manifest()["tasks"] == {"total": 5, "accumulated": 1, "transformed": 1}
    assert 0 < read_manifest()["reference"]["drift"] < 0.02
    (old_part,), (new_part,) = (list(Path(result.path, "data/day=3").iterdir()) for result in (first_run, second_run))
    assert old_part.samefile(new_part)
    repeated_run = run_job(input__where="day > 1", **REUSE_SETTINGS)
    assert (repeated_run.status, repeated_run.model) == ("up_to_date", "kept")
    assert_rejected(
        4, "max_drift", input__where="day > 1", checks__max_drift=1e-9, **REUSE_SETTINGS
    )  # This checks the new fit.
    assert run_job(input__where="day > 1", fit__align=True).model == "new"


def test_small_drifts_accumulate_against_reused_model(first_run):
    model_statuses = []
    for run_index in range(1, 9):
        x, y = make_blobs(3000)
        for day in range(1, 6):
            write_parquet(make_table(x * (1 + 0.05 * run_index), y), f"in/day={day}/part.parquet")
        model_statuses.append(run_job(**REUSE_SETTINGS).model)
    assert model_statuses == ["kept", "kept", "kept", "new"] * 2


@pytest.mark.parametrize(
    "change",
    [
        {"fit__priors": {"0": 0.5, "1": 0.25, "2": 0.25}},
        {"fit__components": 1},
        {"fit__holdout": {"share": 0.1, "by": "id"}},
        {"fit__where": "id % 9 > 0"},
        {"input__missing": "skip"},
        {"input__exclude": "x3"},
        {"input__where": "label < 2", "fit__keep_within": 1},
    ],
    ids=str,
)
def test_changed_settings_or_classes_give_new_model(first_run, change):
    result = run_job(**REUSE_SETTINGS | {"fit__keep_within": 1} | change)
    assert result.model == "new"
    assert result.model_id != first_run.model_id


def test_reused_model_matches_features_by_name(first_run):
    scores_before = read_output()["ld1"]
    assert run_job(input__features=["x3", "x1", "x0", "x2"], **REUSE_SETTINGS).model == "kept"
    assert read_output()["ld1"] == scores_before


def test_explicit_reference_is_reused_and_its_changes_are_followed(first_run):
    settings = REUSE_SETTINGS | {"fit__reference": "serving", "output__path": "other"}
    for predicate in ("day < 5", "day > 1"):
        model = lda_stage.load(fit_job(input__where=predicate).path)
        lda_stage.save(model, "serving")
        results = [run_job(**settings) for _ in range(2)]
        assert [(result.status, result.model_id) for result in results] == [
            ("published", model.model_id),
            ("up_to_date", model.model_id),
        ]


def test_same_classes_threshold_ignores_rare_classes(first_run):
    x, y = make_blobs(600)
    write_parquet(
        replace_column(make_table(x, y), "label", np.where(np.arange(600) < 2, 7, y)), "in/day=6/part.parquet"
    )
    assert_rejected(4, "'7'", "0.000556", fit__components=2, checks__same_classes=0.0005)
    assert run_job(fit__components=2, checks__same_classes=0.001).status == "published"
    assert_rejected(
        4, "removed classes are '2'", input__where="label != 2", fit__components=2, checks__same_classes=0.001
    )


def test_rejected_model_is_retained_for_inspection(first_run, capsys):
    x, y = make_blobs(600)
    write_parquet(make_table(x * [1, 1, 60, 1], y), "in/day=6/part.parquet")
    state_before = read_state()
    message = assert_rejected(
        4, "features with the largest drift are 'x2' (mean", "out/rejected", checks__max_drift=0.1, **REUSE_SETTINGS
    )
    assert f"is ld{read_manifest('out/rejected')['reference']['axis']}." in message
    assert lda_stage.load("out/rejected").scatter.counts.sum() == 3600
    assert (read_state(), lda_stage.load("out").model_id) == (state_before, first_run.model_id)

    assert_rejected(4, fit__where="day < 6", checks__min_accuracy=0.99)
    assert [main([command, "out/rejected"]) for command in ("show", "report")] == [0, 0]
    for rendered_report in (capsys.readouterr().out, Path("report.html").read_text()):
        assert "checks.min_accuracy failed" in rendered_report
        assert "Confusion matrix, held-out rows" in rendered_report
    assert main(["export", "out/rejected", "table"]) == 2
    assert_rejected(4, command=lda_stage.transform, checks__min_rows=10**6)
    lda_stage.transform(make_config())
    assert read_manifest("out/rejected")["verb"] == "run"
    run_job()
    assert not os.path.exists("out/rejected")


def test_rejected_model_is_retained_on_s3(bucket):
    bucket.put_days([1, 2])
    assert_rejected(4, "rejected", checks__min_rows=999, **bucket.settings)
    assert lda_stage.load(f"{bucket.out}/rejected").scatter.counts.sum() == 240
    bucket.run_job()
    assert bucket.list_keys("out/rejected") == []


@pytest.mark.parametrize("extra_settings", [{}, {"output__report": True}])
def test_check_result_of_fit_is_unchanged_after_run(extra_settings):
    write_day(1)
    x, y = make_blobs()
    x[0, 0] = np.nan
    write_parquet(make_table(x, y), "in/day=2/part.parquet")
    settings = {"input__missing": "skip", "fit__where": "day = 1"} | extra_settings
    assert fit_job(checks__max_incomplete=0, **settings).status == "published"
    assert_rejected(4, "max_incomplete", checks__max_incomplete=0, **settings)
    lda_stage.run(make_config(**settings), force=True)
    assert fit_job(checks__max_incomplete=0, **settings).status == "up_to_date"


def test_parts_are_reused_when_evaluation_samples_rows(monkeypatch):
    monkeypatch.setattr(evaluation, "_MAX_TOTAL_MULTIPLICATIONS", 1 << 24)
    for day in range(1, 6):
        write_day(day, 3000, n_features=8, n_classes=1000)
        if day == 1:
            run_job()
        else:
            lda_stage.transform(make_config())
        assert read_manifest()["tasks"]["transformed"] == 1
    assert '"fitted_share": 0.6' in Path("out/current/evaluation.json").read_text()
