"""`tune --basis`, and `tune` on the row-space solver."""

import json

import numpy as np
import pyarrow as pa
import pytest
import yaml

from lda_stage.cli.main import main
from lda_stage.steps import solver_selection
from lda_stage.steps.accumulate import StatisticsPass
from lda_stage.tuning import cross_validation, training
from lda_stage.tuning.sample import SamplePass
from tests.features.business import MIXED_SETTINGS, make_business_table
from tests.helpers import make_blobs, make_table, run_job, write_config, write_parquet
from tests.tuning.test_tune import assert_tune_rejected, run_tune

ALL_BASES = {"basis": "rbf,linear,spline", "shrinkage": 0, "folds": 3}


def make_labelled_table(compute_labels, row_count=900):
    x = np.random.default_rng(0).normal(size=(row_count, 3))
    return make_table(x, compute_labels(x).astype(int), site=np.arange(row_count) % 3)


@pytest.mark.parametrize(
    ("expected_basis", "compute_labels"),
    [
        ("linear", lambda x: x[:, 0] + np.random.default_rng(1).normal(size=len(x)) > 0),
        ("spline", lambda x: np.abs(x[:, 0]) + 0.3 * np.random.default_rng(1).normal(size=len(x)) > 0.7),
        ("rbf", lambda x: x[:, 0] * x[:, 1] > 0),
    ],
)
def test_simplest_sufficient_basis_is_best(expected_basis, compute_labels):
    write_parquet(make_labelled_table(compute_labels))
    tuning_result = run_tune(ALL_BASES, fit__centers=32)
    assert [setting.basis for setting in tuning_result.grid] == ["linear", "spline", "rbf"]
    assert tuning_result.best.basis == yaml.safe_load(tuning_result.lines)["fit"]["basis"] == expected_basis
    assert f"and the {expected_basis} basis" in str(tuning_result)
    assert tuning_result.html().count("<table>") == 3


def test_random_labels_score_at_chance_level_with_each_basis():
    write_parquet(make_labelled_table(lambda x: np.random.default_rng(1).random(len(x)) < 0.5, 1500))
    tuning_result = run_tune(ALL_BASES | {"metric": "roc_auc"})
    assert [setting.score for setting in tuning_result.grid] == pytest.approx([0.5] * 3, abs=0.045)
    assert "No setting is clearly better" in str(tuning_result)


def test_basis_of_fold_does_not_depend_on_its_labels(monkeypatch):
    bases = []
    estimate_basis = training.estimate_basis
    monkeypatch.setattr(training, "estimate_basis", lambda *args: bases.append(estimate_basis(*args)) or bases[-1])
    for flips_first_site in (False, True):
        is_flipped = flips_first_site & (np.arange(300) % 3 == 0)
        write_parquet(make_labelled_table(lambda x, is_flipped=is_flipped: (x[:, 0] * x[:, 1] > 0) ^ is_flipped, 300))
        run_tune({"leave_out": "site", "shrinkage": 0}, fit__basis="rbf", fit__centers=8)
    assert [
        first_basis.digest == second_basis.digest
        for first_basis, second_basis in zip(bases[:3], bases[3:], strict=True)
    ] == [1, 0, 0]


def test_bases_add_no_pass_and_default_to_configured_basis(monkeypatch, capsys):
    write_parquet(make_labelled_table(lambda x: np.abs(x[:, 0]) > 0.7))
    passes = []
    for pass_type in (StatisticsPass, SamplePass):
        process_task = pass_type.process_task
        monkeypatch.setattr(
            pass_type,
            "process_task",
            lambda *args, process=process_task: passes.append(args[0].title) or process(*args),
        )
    run_tune(ALL_BASES, fit__centers=8)
    assert passes == ["accumulate", "sample"]
    assert main(["tune", write_config(fit__basis="spline"), "--json", "--shrinkage", "0"]) == 0
    tuning_result = json.loads(capsys.readouterr().out)
    assert ([point["basis"] for point in tuning_result["grid"]], "basis" in tuning_result["lines"]) == (
        ["spline"],
        False,
    )


@pytest.mark.parametrize("select", [None, 3])
def test_spline_accuracy_matches_runs_without_each_fold(select):
    rows = make_business_table(600)
    for index, noise in enumerate(4 * np.random.default_rng(0).normal(size=(4, 600))):
        rows = rows.set_column(
            rows.column_names.index(f"x{index}"), f"x{index}", [rows[f"x{index}"].to_numpy() + noise]
        )
    write_parquet(rows.append_column("site", [np.arange(600) % 2]))
    settings = MIXED_SETTINGS | {"fit__basis": "spline", "fit__select": select}
    setting = run_tune({"leave_out": "site", "shrinkage": 0}, **settings).grid[-1]
    accuracies = [run_job(**settings, fit__where=f"site <> {site}").accuracy["held_out"] for site in range(2)]
    assert setting.accuracy == pytest.approx(np.mean(accuracies), abs=0.01)


def test_basis_fitted_on_sample_is_noted(monkeypatch):
    monkeypatch.setattr(cross_validation, "MIN_SAMPLE_ROWS", 400)
    monkeypatch.setattr(cross_validation, "_MAX_EXPANDED_ROWS", 400)
    write_parquet(make_labelled_table(lambda x: np.abs(x[:, 0]) > 0.7))
    assert "sampled rows only" in run_tune({"basis": "spline", "shrinkage": 0}).notes[0]


def test_invalid_or_oversized_basis_is_rejected():
    write_parquet(make_table(*make_blobs(3000, 40)))
    assert_tune_rejected(2, "--basis", "cubic", options={"basis": "linear,cubic"})
    assert_tune_rejected(2, "the limit is 20,000", options={"basis": "spline"}, fit__knots=1000)
    assert_tune_rejected(2, "fit.knots", options={"basis": "spline"}, fit__knots=200, compute__memory="1GiB")


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({"leave_out": "site", "metric": "log_loss"}, {"input__weight": "w", "fit__priors": "equal"}),
        ({"metric": "macro_f1"}, {"fit__select": 3, "fit__pooling": "equal"}),
    ],
)
def test_row_space_result_equals_dense_result(options, settings, monkeypatch):
    generator = np.random.default_rng(0)
    x, y = make_blobs(60, 90)
    x += 8 * generator.normal(size=x.shape)
    x[generator.random(x.shape) < 0.02] = np.nan
    city = pa.array(generator.choice(list("abc"), 60), mask=np.arange(60) < 5)
    write_parquet(make_table(x, y, city=city, site=np.arange(60) % 4, w=generator.uniform(1, 3, 60)))
    settings = settings | {"input__missing": "mean", "input__categorical": "city"}
    options = options | {"shrinkage": [0, 0.3, "auto"]}
    dense_result = run_tune(options, **settings)
    monkeypatch.setattr(solver_selection, "MIN_ROW_SPACE_FEATURES", 1)
    monkeypatch.setattr(StatisticsPass, "process_task", None)
    tuning_result = run_tune(options | {"force": True}, **settings)
    assert len({setting.score for setting in dense_result.grid}) > 2
    for setting, expected in zip(tuning_result.grid, dense_result.grid, strict=True):
        assert vars(setting) == pytest.approx(vars(expected), abs=1e-6)
    assert (tuning_result.lines, tuning_result.notes, tuning_result.rows) == (
        dense_result.lines,
        dense_result.notes,
        dense_result.rows,
    )
