"""The comparison of a partition with a baseline.

A statistic fails if its distance from the nearest partition of the baseline exceeds a tolerance, which is the sum of a
constant, the spread of the baseline, and the sampling error. benchmarks/validation.py measures the resulting rates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lda_stage.validation.baseline import (
    MIN_BASELINE_PARTITIONS,
    Baseline,
    Measurement,
    compute_quantiles,
    measure_members,
    measure_profile,
)
from lda_stage.validation.layout import Statistic
from lda_stage.validation.profile import PartitionProfile

_CONSTANT_TOLERANCES = {
    Statistic.ROW_COUNT: np.log(2),
    Statistic.OBSERVED_FRACTION: np.log(3),
    Statistic.MEAN: 0.3,
    Statistic.STANDARD_DEVIATION: 0.2,
    Statistic.CATEGORY_DISTANCE: 0.1,
    Statistic.FEATURE_CORRELATION: 0.25,
    Statistic.LABEL_CORRELATION: 0.25,
}
_NEVER_MISSING_TOLERANCE = 0.1  # for the observed fraction of a column that has no missing value in the baseline
_SPREAD_MULTIPLE = 1.5  # of the range from the 10th to the 90th percentile
_SMALL_BASELINE_MULTIPLE = 50  # is divided by the squared partition count and added: a few partitions understate it
_STANDARD_ERROR_MULTIPLE = 3.0
_MAX_UNVERIFIED_FRACTION = 1 / 8  # of the partitions of an unverified baseline that may be corrupt in the same way


@dataclass(frozen=True)
class Deviation:
    """The column in which one statistic of a partition is furthest from the baseline."""

    statistic: Statistic
    column_index: int  # among the columns that have `statistic`
    value: float
    baseline_minimum: float
    baseline_maximum: float
    score: float  # the distance from the baseline divided by the tolerance, so above 1 for a failure


def find_deviations(profile: PartitionProfile, baseline: Baseline, is_verified: bool) -> list[Deviation]:
    """Return the largest deviation of `profile` in each statistic that can be compared, by descending score.

    Unless the partitions of `baseline` have passed the check (`is_verified`), several of those partitions must be near
    `profile`.
    """
    return _compare_measurements(measure_profile(profile, baseline.typical), baseline, is_verified)


def find_member_deviations(members: Sequence[PartitionProfile], baseline: Baseline) -> Iterator[list[Deviation]]:
    """Yield the deviations of each of the unverified `members` of `baseline` from the other members."""
    for index, measurements in enumerate(measure_members(members, baseline.typical)):
        other_values = {statistic: np.delete(values, index, axis=0) for statistic, values in baseline.values.items()}
        yield _compare_measurements(measurements, replace(baseline, values=other_values), is_verified=False)


@np.errstate(all="ignore")
def _compare_measurements(
    measurements: dict[Statistic, Measurement], baseline: Baseline, is_verified: bool
) -> list[Deviation]:
    ignored_count = 0 if is_verified else int(_MAX_UNVERIFIED_FRACTION * baseline.partition_count)
    deviations = []
    for statistic, measurement in measurements.items():
        baseline_values = baseline.values[statistic].astype(np.float64)
        distances = _compute_distances(statistic, measurement.values, baseline_values, ignored_count)
        scores = distances / _compute_tolerances(statistic, measurements, baseline, baseline_values)
        if np.isnan(scores).all():
            continue
        index = int(np.nanargmax(scores))
        column_values = baseline_values[:, index]
        figures = np.array([measurement.values[index], np.nanmin(column_values), np.nanmax(column_values)])
        value, minimum, maximum = _restore_units(statistic, figures, baseline, index).tolist()
        deviations.append(Deviation(statistic, index, value, minimum, maximum, float(scores[index])))
    return sorted(deviations, key=lambda deviation: -deviation.score)


def _compute_distances(
    statistic: Statistic, values: np.ndarray, baseline_values: np.ndarray, ignored_count: int
) -> np.ndarray:
    """Return the distances of `values` (n_columns,) from their nearest `baseline_values`, after `ignored_count`."""
    differences = values - baseline_values
    if statistic in (Statistic.OBSERVED_FRACTION, Statistic.FEATURE_CORRELATION, Statistic.LABEL_CORRELATION):
        differences = np.minimum(differences, 0)  # only a decrease is a fault
    elif statistic is Statistic.CATEGORY_DISTANCE:
        differences = np.maximum(differences, 0)
    distances = np.sort(np.abs(differences), axis=0)
    return np.where(np.isnan(distances[MIN_BASELINE_PARTITIONS - 1]), np.nan, distances[ignored_count])


def _compute_tolerances(
    statistic: Statistic, measurements: dict[Statistic, Measurement], baseline: Baseline, baseline_values: np.ndarray
) -> np.ndarray:
    constant = _CONSTANT_TOLERANCES[statistic]
    if statistic is Statistic.OBSERVED_FRACTION:
        constant = np.where((baseline_values < -1e-6).any(axis=0), constant, _NEVER_MISSING_TOLERANCE)
    elif statistic in (Statistic.MEAN, Statistic.STANDARD_DEVIATION):
        if statistic is Statistic.MEAN:  # in the larger of the typical and the partition's standard deviation
            constant = constant * np.exp(np.fmax(measurements[Statistic.STANDARD_DEVIATION].values, 0))
        # If more values are missing than usual, the others are not a random sample.
        typical_values = np.log(baseline.typical.observed_fractions)
        decreases = np.fmax(typical_values - measurements[Statistic.OBSERVED_FRACTION].values, 0)
        constant = constant + decreases
    spreads = compute_quantiles(baseline_values, 0.9) - compute_quantiles(baseline_values, 0.1)
    spread_multiples = _SPREAD_MULTIPLE + _SMALL_BASELINE_MULTIPLE / np.sum(~np.isnan(baseline_values), axis=0) ** 2
    if statistic is Statistic.STANDARD_DEVIATION:
        # A constant column has the lowest possible value, -1, which the margin for a small baseline could include.
        spread_multiples = np.where(measurements[statistic].values <= -1 + 1e-6, _SPREAD_MULTIPLE, spread_multiples)
    return constant + spread_multiples * spreads + _STANDARD_ERROR_MULTIPLE * measurements[statistic].standard_errors


def _restore_units(statistic: Statistic, values: np.ndarray, baseline: Baseline, column_index: int) -> np.ndarray:
    """Convert `values` of one column from the scale of `measure_profile` to the units of the column."""
    typical_profile = baseline.typical
    match statistic:
        case Statistic.ROW_COUNT:
            return np.expm1(values).round()
        case Statistic.OBSERVED_FRACTION:
            return np.exp(values).round(2)
        case Statistic.MEAN:
            return typical_profile.means[column_index] + values * typical_profile.standard_deviations[column_index]
        case Statistic.STANDARD_DEVIATION:
            return np.where(values < 0, values + 1, np.exp(values)) * typical_profile.standard_deviations[column_index]
    return values
