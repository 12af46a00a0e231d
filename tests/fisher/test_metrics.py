"""The metric functions and mergeable sums, against scikit-learn and the merge laws."""

import operator
from functools import reduce

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics

from lda_stage.fisher import ranking
from lda_stage.fisher.metric_sums import GroupSketch, MetricSums, estimate_class_sizes, estimate_group_count
from lda_stage.fisher.metrics import MAX_LOG_LOSS, compute_inverse_probabilities, select_default_metric, sum_log_losses
from lda_stage.fisher.ranking import HistogramAccumulator, ScoreHistogram
from lda_stage.fisher.uncertainty import compute_auc_error

# The positive fraction, and a function of the standard normal noise and the labels.
SCORE_DISTRIBUTIONS = {
    "gaussian": (0.025, lambda noise, labels: noise + 1.3 * labels),
    "ties": (0.1, lambda noise, labels: np.round(noise + labels)),
    "partial_ties": (0.1, lambda noise, labels: np.maximum(noise + labels, -0.0)),
    "rare_positives": (5e-5, lambda noise, labels: noise + 4 * labels),
    "majority_positive": (0.99, lambda noise, labels: noise + labels - 1),
    "saturated": (0.3, lambda noise, labels: 1e4 * (noise + 4 * labels)),
    "heavy_tail": (0.05, lambda noise, labels: np.exp(3 * noise + 2 * labels) - 90),
}


def make_scores(name, n_rows):
    generator = np.random.default_rng(0)
    positive_fraction, compute_scores = SCORE_DISTRIBUTIONS[name]
    labels = generator.permutation(n_rows) < max(positive_fraction * n_rows, 1)
    return compute_scores(generator.normal(size=n_rows), labels), labels, generator.lognormal(size=n_rows)


@pytest.mark.parametrize("name", SCORE_DISTRIBUTIONS)
@pytest.mark.parametrize(("n_rows", "is_weighted", "tolerance"), [(200, False, 1e-12), (150_000, True, 5e-4)])
def test_histogram_matches_scikit_learn(name, n_rows, is_weighted, tolerance):
    scores, labels, weights = make_scores(name, n_rows)
    weights = weights if is_weighted else None
    histogram = ScoreHistogram.from_rows(scores, labels, weights)
    curves = histogram.compute_curves()
    assert len(histogram.keys) <= ranking.MAX_BINS
    expected_auc = sklearn_metrics.roc_auc_score(labels, scores, sample_weight=weights)
    expected_precision = sklearn_metrics.average_precision_score(labels, scores, sample_weight=weights)
    assert (curves.roc_auc, curves.average_precision) == pytest.approx(
        (expected_auc, expected_precision), abs=tolerance
    )


@pytest.mark.parametrize("name", SCORE_DISTRIBUTIONS)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_histogram_is_independent_of_chunking_and_merge_order(name, is_sorted, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_BINS", 64)
    monkeypatch.setattr(ranking, "EXACT_BINS", 8)
    monkeypatch.setattr(ranking, "_BUFFER_ROWS", 100)
    scores, labels, _ = make_scores(name, 2000)
    expected = ScoreHistogram.from_rows(scores, labels)
    row_indices = np.argsort(scores) if is_sorted else np.arange(len(scores))
    generator = np.random.default_rng(1)
    for _ in range(5):
        chunks = np.split(row_indices, np.sort([0, 1, *generator.integers(0, len(scores), 40)]))
        chunks = [chunks[index] for index in generator.permutation(len(chunks))]
        histograms = [ScoreHistogram.from_rows(scores[rows], labels[rows], np.ones(len(rows))) for rows in chunks]
        accumulator = HistogramAccumulator()
        for rows in chunks:
            accumulator.add(scores[rows], labels[rows], None)
        merged_histogram = reduce(operator.add, histograms[:20]) + reduce(operator.add, histograms[20:])
        for actual in (merged_histogram, accumulator.flush()):
            np.testing.assert_array_equal(actual.keys, expected.keys)
            np.testing.assert_array_equal(actual.weights, expected.weights)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("scale", [1, 30, 1e4])
def test_log_losses_match_scikit_learn(order, scale):
    generator = np.random.default_rng(0)
    logits = np.array(scale * generator.normal(size=(500, 4)) + 1e7, order=order)
    codes = generator.integers(0, 4, 500, dtype=np.int32)
    expected = sklearn_metrics.log_loss(codes, softmax(logits, axis=1))
    assert sum_log_losses(compute_inverse_probabilities(logits, codes), None) / 500 == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(np.log(compute_inverse_probabilities(logits, np.full(500, 4))), MAX_LOG_LOSS)


@pytest.mark.parametrize("n_rows", [0, 5, 16, 1001])
def test_sum_of_maximal_log_losses_does_not_overflow(n_rows):
    assert sum_log_losses(np.full(n_rows, 2.0**52, np.float32), None) == pytest.approx(n_rows * MAX_LOG_LOSS)


@pytest.mark.parametrize(
    ("class_weights", "expected"),
    [
        ([30, 10], "accuracy"),
        ([5, 5, 9], "accuracy"),
        ([31, 10], "average_precision"),
        ([9, 9, 1], "balanced_accuracy"),
    ],
)
def test_default_metric_depends_on_class_balance(class_weights, expected):
    assert select_default_metric(np.array(class_weights)) == expected


@pytest.mark.parametrize("n_groups", [12, 400, 50_000])
def test_group_sketch_estimates_group_counts(n_groups):
    hashes = np.random.default_rng(0).integers(0, 2**64, n_groups, dtype=np.uint64).repeat(5)
    codes = (np.arange(n_groups) % 4 == 0).repeat(5).astype(np.int32)
    halves = [GroupSketch.from_rows(hashes[start::2], codes[start::2], None, 2) for start in (0, 1)]
    sketch = halves[0] + halves[1]
    class_weights = np.bincount(codes, minlength=3).astype(float)
    assert estimate_group_count(class_weights, sketch) == pytest.approx(n_groups, rel=0.1)
    assert estimate_class_sizes(class_weights, MetricSums(groups=sketch)) == pytest.approx(class_weights / 5, rel=0.1)


def test_auc_error_of_random_ranking_is_that_of_the_mann_whitney_test():
    assert compute_auc_error(0.5, 20, 300) == pytest.approx(np.sqrt((20 + 300 + 1) / (12 * 20 * 300)))
