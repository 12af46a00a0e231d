import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lda_stage.fisher.accumulator import Accumulator
from lda_stage.fisher.sample import RowSample, compute_class_quotas, merge_samples, select_lowest_priorities
from lda_stage.fisher.statistics import merge_statistics
from tests.helpers import fit_model, load_dataset, make_blobs, make_table


def accumulate_statistics(x, y, weights=None, step=10**9, by_class=False):
    accumulator = Accumulator(x.shape[1], by_class)
    for row_slice in (slice(i, i + step) for i in range(0, len(x), step)):
        accumulator.add(
            x[row_slice],
            y[row_slice],
            None if weights is None else weights[row_slice],
            np.ones(len(x[row_slice]), bool),
        )
    return accumulator.finalize(range(1000))


def compute_exact_scatter(x, weights):
    x = x.astype(np.longdouble)
    residuals = x - np.average(x, axis=0, weights=weights)
    return (residuals.T * weights @ residuals).astype(float)


@settings(max_examples=60)
@given(
    split_points=st.lists(st.integers(0, 400), max_size=6),
    step=st.integers(1, 400),
    n_classes=st.sampled_from([2, 5, 70]),
    order=st.sampled_from("CF"),
    weighted=st.booleans(),
    rng=st.randoms(),
)
def test_statistics_are_independent_of_block_size_and_merge_order(split_points, step, n_classes, order, weighted, rng):
    x, y = make_blobs(400, 3, n_classes)
    x = np.asarray(x + 1000, order=order)
    weights = np.random.default_rng(1).uniform(0.1, 3, 400) if weighted else np.ones(400)
    boundaries = [0, *sorted(split_points), 400]
    partial_statistics = [
        accumulate_statistics(
            x[start:stop], y[start:stop], weights[start:stop] if weighted else None, step, by_class=True
        )
        for start, stop in itertools.pairwise(boundaries)
    ]
    while len(partial_statistics) > 1:
        rng.shuffle(partial_statistics)
        partial_statistics.append(merge_statistics(partial_statistics.pop(), partial_statistics.pop()))
    scatters = np.array(
        [compute_exact_scatter(x[y == class_index], weights[y == class_index]) for class_index in range(n_classes)]
    )
    assert partial_statistics[0].labels == tuple(range(n_classes))
    np.testing.assert_array_equal(partial_statistics[0].row_counts, np.bincount(y))
    np.testing.assert_allclose(partial_statistics[0].counts, np.bincount(y, weights))
    means = [
        np.average(x[y == class_index], axis=0, weights=weights[y == class_index]) for class_index in range(n_classes)
    ]
    np.testing.assert_allclose(partial_statistics[0].means, means, rtol=1e-14)
    np.testing.assert_allclose(partial_statistics[0].class_scatters, scatters, atol=1e-9)
    np.testing.assert_allclose(partial_statistics[0].within, scatters.sum(axis=0), atol=1e-9)


def test_large_offset_is_accurate_where_raw_moments_are_not():
    x, y = load_dataset()
    expected = accumulate_statistics(x, y).within
    shifted_x = x + 1e8
    sums = np.array([shifted_x[y == class_index].sum(axis=0) for class_index in range(3)])
    assert np.abs(shifted_x.T @ shifted_x - sums.T @ sums / 50 - expected).max() > 10
    np.testing.assert_allclose(accumulate_statistics(shifted_x, y, step=7).within, expected, rtol=1e-6)


@pytest.mark.parametrize("n_classes", [3, 100])
def test_within_scatter_is_accurate_for_distant_class_means(n_classes):
    x, y = make_blobs(5000, 3, n_classes)
    x += 1e6 * y[:, None]
    expected = sum(
        compute_exact_scatter(x[y == class_index], np.ones((y == class_index).sum()))
        for class_index in range(n_classes)
    )
    actual = merge_statistics(
        accumulate_statistics(x[:2000], y[:2000], step=300), accumulate_statistics(x[2000:], y[2000:])
    ).within
    assert np.abs(actual - expected).max() < 1e-9 * expected.diagonal().min()


@pytest.mark.parametrize(("n_features", "n_classes"), [(128, 3), (130, 300)])
@pytest.mark.parametrize("order", "CF")
def test_row_mask_is_applied_across_tiles(n_features, n_classes, order):
    x, y = make_blobs(3000, n_features, n_classes)
    rng = np.random.default_rng(2)
    accumulator = Accumulator(n_features)
    weights = rng.uniform(0.1, 3, len(x))
    is_selected = rng.random(len(x)) < 0.8
    accumulator.add(
        np.asarray(np.where(is_selected[:, None], x, np.nan), order=order),
        np.where(is_selected, y, -1),
        weights,
        is_selected,
    )
    expected = sum(
        compute_exact_scatter(x[is_selected & (y == class_index)], weights[is_selected & (y == class_index)])
        for class_index in range(n_classes)
    )
    np.testing.assert_allclose(accumulator.finalize(range(n_classes)).within, expected, atol=1e-9)


def test_low_weight_outlier_in_first_row_is_not_used_as_shift():
    x = np.random.default_rng(0).normal(size=(999, 1))
    y = np.zeros(999, int)
    weights = np.ones(999)
    x[0] = 1e9
    weights[0] = 1e-20
    np.testing.assert_allclose(
        accumulate_statistics(x, y, weights).within, compute_exact_scatter(x, weights), rtol=1e-12
    )


def test_f_test_is_accurate_for_large_degrees_of_freedom():
    x, y = make_blobs(300, 1)
    x -= np.array([x[y == class_index].mean() for class_index in range(3)])[y, None] - 2.5e-7 * y[:, None]
    tests = fit_model(make_table(x, y, w=np.full(300, 1e14 / 300)), input__weight="w").diagnostics["feature_tests"]
    # With three classes, the p-value tends to exp(-F).
    assert 0.01 < tests["p"][0] == pytest.approx(np.exp(-tests["F"][0]), rel=1e-6)


def test_merged_sample_equals_global_sample_and_includes_rare_class():
    rng = np.random.default_rng(0)
    groups = 2 * np.r_[rng.integers(0, 9, 9999), 9]
    priorities = rng.random(10_000, np.float32)
    quotas = compute_class_quotas(np.bincount(groups // 2), np.arange(1))
    values = np.arange(10_000.0)[:, None]
    samples = [RowSample(groups[i::3], priorities[i::3], values[i::3]) for i in range(3)]
    merged_sample = merge_samples(samples[2], merge_samples(samples[0], samples[1], quotas), quotas)
    np.testing.assert_array_equal(merged_sample.values[:, 0], select_lowest_priorities(groups, priorities, quotas))
    assert np.bincount(merged_sample.groups // 2).tolist() == [200] * 9 + [1]
