"""Profiles, baselines and deviations, on arrays."""

from dataclasses import replace

import numpy as np
import pytest

from lda_stage.features.partition_sample import hash_keys
from lda_stage.validation.baseline import build_baseline, select_baseline_members
from lda_stage.validation.deviations import find_deviations
from lda_stage.validation.layout import ProfileLayout, Statistic
from lda_stage.validation.profile import PartitionSample, compute_profile

KEY_HASHES = hash_keys(bytes([index]) for index in range(6))
LAYOUT = ProfileLayout(("x0", "x1", "x2", "x3"), ("c",), ("day",))


def make_sample(seed, row_count=1000):
    """Return rows of 3 classes. x0 and x1 are correlated through the class, x2 is noise and x3 is sparse."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(0, 3, row_count)
    values = rng.normal(size=(row_count, 4)) + classes[:, None] * [3, -2, 0, 0] + [5, 0, 0, 0]
    values[:, 3] = rng.exponential(size=row_count) * (rng.random(row_count) < 0.004)
    categories = np.where(rng.random(row_count) < 0.8, classes, rng.integers(0, 3, row_count))
    return PartitionSample(values, KEY_HASHES[categories, None], KEY_HASHES[classes], np.ones(row_count))


def profile_sample(sample):
    return compute_profile(sample, len(sample.weights))


def map_first_feature(function):
    return lambda sample: replace(sample, values=np.column_stack([function(sample.values[:, 0]), sample.values[:, 1:]]))


def find_failures(sample, baseline, is_verified=True):
    deviations = find_deviations(profile_sample(sample), baseline, is_verified)
    return {deviation.statistic: deviation for deviation in deviations if deviation.score > 1}


@pytest.fixture(scope="module")
def baseline():
    return build_baseline([profile_sample(make_sample(seed)) for seed in range(10)], LAYOUT)


def test_partitions_of_the_same_distribution_pass(baseline):
    assert [find_failures(make_sample(seed), baseline) for seed in range(100, 140)] == [{}] * 40


@pytest.mark.parametrize(
    ("corrupt", "statistic", "column"),
    [
        (map_first_feature(lambda x: x * 1000), Statistic.MEAN, "x0"),
        (map_first_feature(lambda x: x * 1e200), Statistic.STANDARD_DEVIATION, "x0"),
        (map_first_feature(lambda x: x * 1.6), Statistic.STANDARD_DEVIATION, "x0"),
        (map_first_feature(lambda x: x + x.std()), Statistic.MEAN, "x0"),
        (map_first_feature(np.zeros_like), Statistic.STANDARD_DEVIATION, "x0"),
        (map_first_feature(lambda x: 2 * x.mean() - x), Statistic.FEATURE_CORRELATION, "x0"),
        (map_first_feature(lambda x: x[::-1]), Statistic.FEATURE_CORRELATION, "x0"),
        (map_first_feature(lambda x: x * np.nan), Statistic.OBSERVED_FRACTION, "x0"),
        (map_first_feature(lambda x: np.where(x > 8, np.inf, x)), Statistic.OBSERVED_FRACTION, "x0"),
        (lambda rows: replace(rows, category_hashes=rows.category_hashes + 1), Statistic.CATEGORY_DISTANCE, "c"),
        (lambda rows: replace(rows, category_hashes=rows.category_hashes[::-1]), Statistic.FEATURE_CORRELATION, "c"),
        (lambda rows: rows.select_rows(np.arange(100)), Statistic.ROW_COUNT, None),
    ],
)
def test_fault_is_attributed_to_its_statistic_and_column(baseline, corrupt, statistic, column):
    deviation = find_failures(corrupt(make_sample(100)), baseline)[statistic]
    assert LAYOUT.get_column_names(statistic, "label")[deviation.column_index] == column


def test_shuffled_labels_fail_and_missing_labels_pass(baseline):
    sample = make_sample(100)
    assert set(find_failures(replace(sample, label_hashes=sample.label_hashes[::-1]), baseline)) == {
        "label_correlation"
    }
    assert not find_failures(replace(sample, label_hashes=np.zeros(1000, np.uint64)), baseline)


def test_one_outlier_does_not_fail_a_partition(baseline):
    sample = make_sample(100)
    sample.values[0, 0] = 1e12
    assert not find_failures(sample, baseline)


def test_measurements_are_in_column_units(baseline):
    failures = find_failures(map_first_feature(lambda x: x * 10)(make_sample(100)), baseline)
    mean = failures[Statistic.MEAN]
    assert [mean.value, mean.baseline_minimum, mean.baseline_maximum] == pytest.approx([80, 8, 8], rel=0.05)
    assert failures[Statistic.STANDARD_DEVIATION].value == pytest.approx(10 * np.sqrt(7), rel=0.05)


@pytest.mark.parametrize("row_count", [0, 1, 29])
def test_only_the_row_count_of_a_tiny_partition_is_compared(baseline, row_count):
    deviations = find_deviations(profile_sample(make_sample(100, row_count)), baseline, is_verified=True)
    assert [(deviation.statistic, deviation.value) for deviation in deviations] == [(Statistic.ROW_COUNT, row_count)]


def test_baseline_of_tiny_partitions_has_only_row_counts():
    tiny_baseline = build_baseline([profile_sample(make_sample(seed, 20)) for seed in range(5)], LAYOUT)
    assert not find_failures(map_first_feature(np.zeros_like)(make_sample(100, 35)), tiny_baseline)


def test_new_value_is_accepted_in_column_constant_within_partitions():
    def make_constant_sample(seed, value_index):
        sample = map_first_feature(lambda x: np.full_like(x, value_index + 0.1))(make_sample(seed))
        return replace(sample, category_hashes=np.full((1000, 1), KEY_HASHES[value_index]))

    constant_baseline = build_baseline([profile_sample(make_constant_sample(seed, 0)) for seed in range(5)], LAYOUT)
    assert not find_failures(make_constant_sample(100, 5), constant_baseline)


def test_one_similar_partition_suffices_only_in_a_verified_baseline():
    corrupt_sample = map_first_feature(lambda x: x * 1000)
    samples = [*map(make_sample, range(12)), corrupt_sample(make_sample(12))]
    mixed_baseline = build_baseline(list(map(profile_sample, samples)), LAYOUT)
    similar_sample = corrupt_sample(make_sample(13))
    assert not find_failures(similar_sample, mixed_baseline, is_verified=True)
    assert Statistic.MEAN in find_failures(similar_sample, mixed_baseline, is_verified=False)


def test_integer_weights_equal_repeated_rows():
    sample = make_sample(0, 40)  # so few rows that no value is winsorized, except in the repeated rows
    repeat_counts = np.arange(40) % 3
    weighted_profile = profile_sample(replace(sample, weights=repeat_counts * 1e200))
    repeated_profile = profile_sample(sample.select_rows(np.arange(40).repeat(repeat_counts)))
    for name in ("means", "standard_deviations", "category_fractions", "feature_correlations", "label_correlations"):
        np.testing.assert_allclose(getattr(weighted_profile, name), getattr(repeated_profile, name), atol=1e-6)
    np.testing.assert_allclose(weighted_profile.means, np.average(sample.values, axis=0, weights=repeat_counts))


def test_baseline_members_are_bounded_and_include_the_last_accepted():
    assert select_baseline_members(7, is_verified=True) == list(range(7))
    members = select_baseline_members(10_000, is_verified=True)
    assert (len(set(members)), members[0], members[16:]) == (32, 0, list(range(9984, 10_000)))
