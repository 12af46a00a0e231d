"""The measurements and the failure messages of checks.validate_partitions and checks.max_unseen."""

import json
import shlex
from collections.abc import Iterator

from lda_stage.errors import format_names
from lda_stage.model import Model
from lda_stage.output.manifest import RunMetrics
from lda_stage.output.validation_record import PartitionDeviation, PartitionResult, UnseenFractions, ValidationRecord
from lda_stage.validation.layout import Statistic

MIN_UNSEEN_ROWS = 100
_MAX_DESCRIBED_PARTITIONS = 3
_MAX_DESCRIBED_DEVIATIONS = 3
_MAX_SUGGESTED_PARTITIONS = 10
_SUBJECTS = {
    Statistic.ROW_COUNT: "the row count",
    Statistic.OBSERVED_FRACTION: "the non-missing fraction of {column!r}",
    Statistic.MEAN: "the mean of {column!r}",
    Statistic.STANDARD_DEVIATION: "the standard deviation of {column!r}",
    Statistic.CATEGORY_DISTANCE: "the distance of the categories of {column!r} from their typical fractions",
    Statistic.FEATURE_CORRELATION: "the relative correlation of {column!r} with the other features",
    Statistic.LABEL_CORRELATION: "the relative feature-label correlation of {column!r}",
}


def describe_rejected_partitions(record: ValidationRecord | None) -> Iterator[str]:
    """Yield the failure message of checks.validate_partitions, if the check fails."""
    rejected_partitions = [result for result in record.partitions if result.status == "rejected"] if record else []
    if not rejected_partitions:
        return
    sentences = list(map(_describe_partition, rejected_partitions[:_MAX_DESCRIBED_PARTITIONS]))
    names = [result.partition for result in rejected_partitions]
    if other_names := names[_MAX_DESCRIBED_PARTITIONS:]:
        sentences.append(f"Also rejected: {format_names(other_names)}.")
    if len(names) <= _MAX_SUGGESTED_PARTITIONS:
        value = json.dumps(names, ensure_ascii=False).replace("${", "$${")
        remedy = f"run once with --set {shlex.quote(f'checks.accept_partitions={value}')}"
    else:
        remedy = "list the partitions, or a pattern, in checks.accept_partitions for one run"
    yield f"{' '.join(sentences)} If the data is correct, {remedy}."


def _describe_partition(result: PartitionResult) -> str:
    descriptions = map(_describe_deviation, result.deviations[:_MAX_DESCRIBED_DEVIATIONS])
    return f"In the partition {result.partition!r}, {'; '.join(descriptions)}."


def _describe_deviation(deviation: PartitionDeviation) -> str:
    subject = _SUBJECTS[deviation.statistic].format(column=deviation.column)
    spec = ",.0f" if deviation.statistic is Statistic.ROW_COUNT else ".4g"
    expected_range = f"{deviation.baseline_minimum:{spec}} to {deviation.baseline_maximum:{spec}}"
    return f"{subject} is {deviation.value:{spec}} (baseline: {expected_range})"


def compute_unseen_fractions(
    model: Model, unseen_weights: dict[str, float], total_weight: float
) -> dict[str, UnseenFractions]:
    """Return the fractions of each categorical column of `model` that has `unseen_weights` among the scored rows."""
    fractions = {}
    for column, indicator_slice in zip(model.categorical, model.feature_schema.indicator_slices, strict=True):
        # A column that had no values in the fit has no categories to compare with, and no effect on the scores.
        if column.is_all_null or not (total_weight and unseen_weights[column.name]):
            continue
        fitted_fraction = 0.0
        if column.has_infrequent:
            indicator_means = model.scatter.mean[indicator_slice]
            # If fit.select dropped the infrequent category, all dropped categories together are an upper bound.
            is_selected = len(column.values) in column.indicator_indices
            fitted_fraction = float(indicator_means[-1] if is_selected else 1 - indicator_means.sum())
        fractions[column.name] = UnseenFractions(min(unseen_weights[column.name] / total_weight, 1.0), fitted_fraction)
    return fractions


def describe_unseen_categories(metrics: RunMetrics, max_unseen: float) -> Iterator[str]:
    """Yield the failure message of checks.max_unseen, if the check fails."""
    skipped_count = metrics.rows.incomplete if metrics.missing == "skip" else 0
    if metrics.rows.read - skipped_count < MIN_UNSEEN_ROWS:
        return
    descriptions = [
        f"{fractions.scored:.3g} in {name!r} ({fractions.fitted:.3g} in the fitted rows)"
        for name, fractions in metrics.unseen_fractions.items()
        if fractions.scored - fractions.fitted > max_unseen + 1e-9  # the rounding error of summing weights
    ]
    if descriptions:
        yield (
            f"the fraction of rows with an unknown category is {', '.join(descriptions)}, expected an increase of at "
            f"most {max_unseen:g}. Fit a model on the new categories, or set checks.max_unseen to 1 to allow unknown "
            "categories."
        )
