"""`tune --metric`: scores against scikit-learn, standard errors, and the sampling of rare classes."""

import json

import numpy as np
import pytest
from sklearn import metrics

from lda_stage.cli.main import main
from lda_stage.sklearn import FisherLDA
from lda_stage.tuning import cross_validation
from lda_stage.tuning.result import Setting, select_best_setting
from lda_stage.tuning.sample import compute_class_fractions
from tests.helpers import make_table, write_config, write_parquet
from tests.tuning.test_tune import assert_tune_rejected, make_overlapping_classes, run_tune


def make_rare_class(row_count, rare_fraction, seed=0):
    generator = np.random.default_rng(seed)
    y = (generator.random(row_count) < rare_fraction).astype(int)
    return generator.normal(size=(row_count, 3)) + y[:, None], y, generator.integers(4, size=row_count)


def predict_out_of_fold(x, y, site, weights, setting):
    probabilities = np.empty((len(y), y.max() + 1))
    for is_tested in (site == site_index for site_index in np.unique(site)):
        estimator = FisherLDA(setting.components, shrinkage=setting.shrinkage)
        estimator.fit(x[~is_tested], y[~is_tested], weights[~is_tested])
        probabilities[is_tested] = estimator.predict_proba(x[is_tested])
    return probabilities


def compute_expected_score(metric, y, probabilities, weights, positive=1):
    predictions = probabilities.argmax(axis=1)
    function, actual, predicted_labels, options = {
        "accuracy": (metrics.accuracy_score, y, predictions, {}),
        "balanced_accuracy": (metrics.balanced_accuracy_score, y, predictions, {}),
        "macro_f1": (metrics.f1_score, y, predictions, {"average": "macro"}),
        "log_loss": (metrics.log_loss, y, probabilities, {}),
        "roc_auc": (metrics.roc_auc_score, y == positive, probabilities[:, positive], {}),
        "average_precision": (metrics.average_precision_score, y == positive, probabilities[:, positive], {}),
    }[metric]
    return pytest.approx(function(actual, predicted_labels, sample_weight=weights, **options), abs=1e-4)


@pytest.mark.parametrize(
    ("metric", "positive"),
    [
        ("balanced_accuracy", None),
        ("macro_f1", None),
        ("log_loss", None),
        ("roc_auc", 1),
        ("average_precision", 1),
        ("average_precision", 0),
    ],
)
def test_weighted_score_matches_scikit_learn(metric, positive):
    x, y, site = make_overlapping_classes() if positive is None else make_rare_class(600, 0.1)
    weights = np.random.default_rng(1).uniform(0.5, 3, len(y))
    write_parquet(make_table(x, y, site=site, w=weights))
    options = {"leave_out": "site", "shrinkage": [0, 0.5], "metric": metric}
    tuning_result = run_tune(options, input__weight="w", input__positive="0" if positive == 0 else None)
    assert tuning_result.metric == metric
    for setting in tuning_result.grid:
        probabilities = predict_out_of_fold(x, y, site, weights, setting)
        assert setting.score == compute_expected_score(metric, y, probabilities, weights, positive or 0)
        assert setting.accuracy == compute_expected_score("accuracy", y, probabilities, weights)
    class_fractions = np.tile(np.bincount(y, weights) / weights.sum(), (len(y), 1))
    assert tuning_result.baseline_score == compute_expected_score(metric, y, class_fractions, weights, positive or 0)
    select_top = min if metric == "log_loss" else max
    assert tuning_result.highest.score == select_top(setting.score for setting in tuning_result.grid)
    assert "clearly better" not in str(tuning_result)
    assert "<svg" in tuning_result.html()


def test_best_log_loss_is_within_one_standard_error_of_lowest():
    points = [(1, 0.9, 0.01), (2, 0.51, 0.01), (3, 0.5, 0.02)]
    grid = [Setting(0, count, score=score, standard_error=error) for count, score, error in points]
    assert select_best_setting(grid, "log_loss") == grid[1]


def test_auto_metric_retains_component_of_rare_class(capsys):
    y = np.repeat([0, 1, 2], [3000, 3000, 20])
    x = np.random.default_rng(0).normal(size=(len(y), 2)) + np.array([[0, 0], [2, 0], [0, 7]])[y]
    write_parquet(make_table(x, y))
    assert main(["tune", write_config(), "--json", "--shrinkage", "0"]) == 0
    tuning_result = json.loads(capsys.readouterr().out)
    assert (tuning_result["metric"], tuning_result["best"]["components"], tuning_result["notes"]) == (
        "balanced_accuracy",
        2,
        [],
    )
    by_accuracy = run_tune({"metric": "accuracy", "shrinkage": 0})
    assert by_accuracy.best.components == 1
    assert "lowers the recall of 2 to 0%, from 100% with 2 components" in by_accuracy.notes[0]


def test_sample_retains_rare_class_and_is_reweighted(monkeypatch, one_task_per_row_group):
    x, y, _ = make_rare_class(12_000, 0.01)
    write_parquet(make_table(x, y), row_group_size=4000)
    unsampled_result = run_tune({"shrinkage": 0})
    monkeypatch.setattr(cross_validation, "MIN_SAMPLE_ROWS", 3000)
    monkeypatch.setattr(cross_validation, "MAX_SAMPLE_ROWS", 3000)
    sampled_result = run_tune({"shrinkage": 0})
    assert (sampled_result.metric, sampled_result.classified) == ("average_precision", pytest.approx(3000, abs=150))
    assert sampled_result.best.accuracy == pytest.approx(unsampled_result.best.accuracy, abs=0.002)
    assert sampled_result.best.score == pytest.approx(unsampled_result.best.score, abs=0.04)
    fractions = compute_class_fractions(np.array([10**7, 10**6, 50]), 6000)
    assert (fractions * [10**7, 10**6, 50]).round().tolist() == [4950, 1000, 50]


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["balanced_accuracy", "macro_f1", "log_loss", "roc_auc", "average_precision"])
def test_standard_error_matches_variation_between_tables(metric):
    settings = []
    for seed in range(16):
        write_parquet(make_table(*make_rare_class(800, 0.1, seed)[:2]))
        settings.append(run_tune({"shrinkage": 0, "metric": metric}).best)
    mean_error = np.mean([setting.standard_error for setting in settings])
    assert 0.6 < mean_error / np.std([setting.score for setting in settings], ddof=1) < 1.8


def test_invalid_metric_and_positive_class_are_rejected():
    write_parquet(make_table(*make_overlapping_classes()[:2]))
    assert_tune_rejected(2, "--metric", "'auc'", "roc_auc", options={"metric": "auc"})
    assert_tune_rejected(3, "--metric", "requires 2 classes", options={"metric": "roc_auc"})
    write_parquet(make_table(*make_rare_class(100, 0.3)[:2]))
    assert_tune_rejected(3, "input.positive is 'fraud'", input__positive="fraud")
