"""The baseline of checks.validate_partitions: the statistics of a bounded number of partitions, on common scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lda_stage.validation.layout import ProfileLayout, Statistic
from lda_stage.validation.profile import PartitionProfile, get_source_columns, select_spaced_indices

MIN_SAMPLE_SIZE = 30  # A statistic of fewer values is NaN, and is not compared.
MIN_BASELINE_PARTITIONS = 4  # The minimum also applies to each statistic separately.
MAX_BASELINE_PARTITIONS = 32


class Measurement(NamedTuple):
    """One statistic of one partition. Each array has one element for each column that has the statistic."""

    values: np.ndarray  # on a scale on which differences are comparable
    standard_errors: np.ndarray  # of `values`, from sampling alone


@dataclass(frozen=True)
class TypicalProfile:
    """The center of several profiles. The shapes match `PartitionProfile`. model.json stores these names."""

    observed_fractions: np.ndarray  # a median over the partitions, as are the next three
    means: np.ndarray
    standard_deviations: np.ndarray  # NaN for a column that is constant within most partitions
    kurtoses: np.ndarray
    category_fractions: np.ndarray  # a mean over the partitions, as are the next two; NaN as above
    feature_correlations: np.ndarray
    label_correlations: np.ndarray


@dataclass(frozen=True)
class Baseline:
    layout: ProfileLayout
    typical: TypicalProfile
    values: dict[Statistic, np.ndarray]  # (n_partitions, n_columns) the `Measurement.values` of its partitions

    @property
    def partition_count(self) -> int:
        return len(self.values[Statistic.ROW_COUNT])


def select_baseline_members(partition_count: int, is_verified: bool) -> list[int]:
    """Return the indices of the baseline's partitions: an evenly spaced subset, plus the most recently accepted."""
    recent_count = min(partition_count, MAX_BASELINE_PARTITIONS // 2) if is_verified else 0
    older_count = partition_count - recent_count
    older_indices = select_spaced_indices(older_count, MAX_BASELINE_PARTITIONS - recent_count)
    return [*older_indices.tolist(), *range(older_count, partition_count)]


@np.errstate(all="ignore")
def build_baseline(profiles: Sequence[PartitionProfile], layout: ProfileLayout) -> Baseline:
    sample_sizes = np.array([profile.sample_size for profile in profiles])
    labelled_sizes = np.array([profile.labelled_size for profile in profiles])
    is_large = sample_sizes >= MIN_SAMPLE_SIZE
    is_labelled = labelled_sizes >= MIN_SAMPLE_SIZE

    def stack_field(name: str, is_included: np.ndarray = is_large) -> np.ndarray:
        return np.array([getattr(profile, name) for profile in profiles])[is_included]

    standard_deviations = compute_quantiles(stack_field("standard_deviations"), 0.5)
    category_fractions = stack_field("category_fractions")
    is_constant = compute_quantiles(np.count_nonzero(category_fractions, axis=2), 0.5) <= 1
    typical_profile = TypicalProfile(
        observed_fractions=compute_quantiles(stack_field("observed_fractions"), 0.5),
        means=compute_quantiles(stack_field("means"), 0.5),
        standard_deviations=np.where(standard_deviations > 0, standard_deviations, np.nan),
        kurtoses=compute_quantiles(stack_field("kurtoses"), 0.5),
        category_fractions=np.where(is_constant[:, None], np.nan, category_fractions.sum(axis=0) / int(is_large.sum())),
        feature_correlations=stack_field("feature_correlations").sum(axis=0) / int(is_large.sum()),
        label_correlations=stack_field("label_correlations", is_labelled).sum(axis=0) / int(is_labelled.sum()),
    )
    measurements = measure_members(profiles, typical_profile)
    values = {
        statistic: np.array([measurement[statistic].values for measurement in measurements], np.float32)
        for statistic in Statistic
    }
    return Baseline(layout, typical_profile, values)


def measure_members(
    profiles: Sequence[PartitionProfile], typical_profile: TypicalProfile
) -> list[dict[Statistic, Measurement]]:
    """Measure the `profiles` that `typical_profile` was computed from, each relative to the other profiles' means."""
    large_count = sum(profile.sample_size >= MIN_SAMPLE_SIZE for profile in profiles)
    labelled_count = sum(profile.labelled_size >= MIN_SAMPLE_SIZE for profile in profiles)
    own_fractions = 1 / max(large_count, 1), 1 / max(labelled_count, 1)
    return [measure_profile(profile, typical_profile, *own_fractions) for profile in profiles]


def compute_quantiles(values: np.ndarray, fraction: float) -> np.ndarray:
    """Return the order statistic nearest to `fraction` of each column of `values` (n_partitions, n_columns).

    NaN is ignored. `np.nanquantile` would loop over the columns, and warn about all-NaN columns.
    """
    if not len(values):
        return np.full(values.shape[1], np.nan)
    indices = np.round(fraction * (np.count_nonzero(~np.isnan(values), axis=0) - 1)).astype(np.intp)
    return np.sort(values, axis=0)[indices, np.arange(values.shape[1])]


@np.errstate(all="ignore")
def measure_profile(
    profile: PartitionProfile,
    typical_profile: TypicalProfile,
    own_fraction: float = 0,
    own_labelled_fraction: float = 0,
) -> dict[Statistic, Measurement]:
    """Return each statistic of `profile`, relative to `typical_profile`.

    If `typical_profile` includes `profile`, the last two parameters are its weight in the means over all partitions and
    over the labelled partitions. `profile` is then excluded from those means, so that it is measured as a new partition
    would be.
    """
    sample_size = _require_size(np.array(profile.sample_size))
    observed_sizes = _require_size(profile.sample_size * profile.observed_fractions)
    column_sizes = np.append(observed_sizes, np.full(len(profile.category_fractions), sample_size))
    labelled_sizes = _require_size(column_sizes * profile.labelled_size / sample_size)
    source_columns = get_source_columns(len(profile.means), len(profile.category_fractions))
    ratios = profile.standard_deviations / typical_profile.standard_deviations
    kurtoses = np.fmax(profile.kurtoses, typical_profile.kurtoses)
    return {
        Statistic.ROW_COUNT: _measure_row_count(profile.row_count),
        Statistic.OBSERVED_FRACTION: _measure_observed_fractions(profile, typical_profile, sample_size),
        Statistic.MEAN: _build_measurement(
            (profile.means - typical_profile.means) / typical_profile.standard_deviations,
            np.fmax(ratios, 1) / np.sqrt(observed_sizes),
        ),
        # A ratio below 1 is not on a logarithmic scale, on which a sparse column that is all zero would be infinite.
        Statistic.STANDARD_DEVIATION: _build_measurement(
            np.where(ratios < 1, ratios - 1, np.log(ratios)), np.sqrt(np.abs(kurtoses - 1) / (4 * observed_sizes))
        ),
        Statistic.CATEGORY_DISTANCE: _measure_category_distances(profile, typical_profile, own_fraction, sample_size),
        Statistic.FEATURE_CORRELATION: _measure_correlations(
            profile.feature_correlations,
            typical_profile.feature_correlations,
            own_fraction,
            source_columns,
            column_sizes,
        ),
        Statistic.LABEL_CORRELATION: _measure_label_correlations(
            profile, typical_profile, own_labelled_fraction, source_columns, labelled_sizes
        ),
    }


def _require_size(sizes: np.ndarray) -> np.ndarray:
    return np.where(sizes >= MIN_SAMPLE_SIZE, sizes, np.nan)


def _build_measurement(values: np.ndarray, standard_errors: np.ndarray) -> Measurement:
    """Return a measurement that is NaN where `standard_errors` are, and is otherwise finite in float32."""
    return Measurement(np.where(np.isnan(standard_errors), np.nan, values.clip(-1e30, 1e30)), standard_errors)


def _compute_leave_one_out_mean(mean: np.ndarray, own_value: np.ndarray, own_fraction: float) -> np.ndarray:
    return (mean - own_fraction * own_value) / (1 - own_fraction)


def _measure_row_count(row_count: int) -> Measurement:
    return Measurement(np.log1p([row_count]), np.zeros(1))


def _measure_observed_fractions(
    profile: PartitionProfile, typical_profile: TypicalProfile, size: np.ndarray
) -> Measurement:
    """Return the logarithm of each observed fraction, with half a row added so that it is finite."""
    values = np.log((size * profile.observed_fractions + 0.5) / (size + 0.5))
    variances = np.abs(1 - typical_profile.observed_fractions) / (size * typical_profile.observed_fractions)
    return _build_measurement(values, np.sqrt(variances))


def _measure_category_distances(
    profile: PartitionProfile, typical_profile: TypicalProfile, own_fraction: float, size: np.ndarray
) -> Measurement:
    """Return the total variation distance of each categorical column, minus its expected value for a random sample."""
    expected_fractions = _compute_leave_one_out_mean(
        typical_profile.category_fractions, profile.category_fractions, own_fraction
    ).clip(0, 1)
    distances = np.abs(profile.category_fractions - expected_fractions).sum(axis=1) / 2
    # Half the mean absolute deviation of a binomial fraction p is about sqrt(p (1 - p) / (2 pi n)), and at most p.
    half_deviations = np.sqrt(expected_fractions * (1 - expected_fractions) / (2 * np.pi * size))
    chance_distances = np.minimum(half_deviations, expected_fractions).sum(axis=1)
    return _build_measurement(distances - chance_distances, np.full(len(distances), 0.3 / np.sqrt(size)))


def _measure_correlations(
    correlations: np.ndarray, mean: np.ndarray, own_fraction: float, groups: np.ndarray, sizes: np.ndarray
) -> Measurement:
    """Return the regression slope of `correlations` on their `mean`, for each of the `groups` (n_encoded,) of rows.

    The slope is about 1 for a typical column, 0 for a shuffled column and -1 for a negated column. `sizes` is
    (n_groups,).
    """
    products = np.bincount(
        groups, (correlations * _compute_leave_one_out_mean(mean, correlations, own_fraction)).sum(axis=1)
    )
    squares = np.square(mean.astype(np.float64))
    strongest_squares = np.zeros(len(sizes))
    np.maximum.at(strongest_squares, groups, squares.max(axis=1))
    # The correlations of a column are not independent, so the standard error uses only the strongest correlation.
    standard_errors = 1 / np.sqrt(strongest_squares * sizes)
    return _build_measurement(products / np.bincount(groups, squares.sum(axis=1)), standard_errors)


def _measure_label_correlations(
    profile: PartitionProfile,
    typical_profile: TypicalProfile,
    own_fraction: float,
    groups: np.ndarray,
    sizes: np.ndarray,
) -> Measurement:
    """Return the slope of each column, followed by that of all columns together, which belongs to the label."""
    arguments = profile.label_correlations, typical_profile.label_correlations, own_fraction
    by_column = _measure_correlations(*arguments, groups, sizes)
    overall_slope = _measure_correlations(
        *arguments, np.zeros_like(groups), _require_size(np.array([profile.labelled_size]))
    )
    return Measurement(*map(np.append, by_column, overall_slope, strict=True))
