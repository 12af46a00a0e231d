"""The checks that precede publishing. They read only `RunMetrics`, so changed checks apply to an up-to-date run."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from lda_stage.config import Config
from lda_stage.config.metric_names import LOSS_METRICS, MetricName
from lda_stage.config.schema import ChecksConfig
from lda_stage.errors import format_names
from lda_stage.features.batches import RowCounts
from lda_stage.output.manifest import RunMetrics
from lda_stage.steps.input_checks import describe_rejected_partitions, describe_unseen_categories

log = logging.getLogger(__name__)

type RowSet = Literal["fitted_rows", "scored_rows"]


@dataclass(frozen=True)
class CheckFailure:
    key: str  # the config key below `checks`
    reason: str
    explained_by: RowSet | None = None  # the rows whose feature moments can explain the failure

    @property
    def message(self) -> str:
        return f"checks.{self.key} failed: {self.reason}"


def find_input_failures(config: Config, metrics: RunMetrics) -> list[CheckFailure]:
    """Return the failures that are known before pass 2 when the model is given."""
    return [
        *_check_partition_count(config.checks, metrics),
        *find_partition_failures(metrics),
        *_check_reference(config, metrics),
    ]


def find_partition_failures(metrics: RunMetrics) -> list[CheckFailure]:
    return [CheckFailure("validate_partitions", reason) for reason in describe_rejected_partitions(metrics.validation)]


def find_model_failures(config: Config, metrics: RunMetrics) -> list[CheckFailure]:
    """Return the failures that are known before pass 2 when the model was fitted in pass 1."""
    return [*_check_row_count(config.checks, metrics.rows.fitted, "fitted"), *find_input_failures(config, metrics)]


def find_run_failures(config: Config, metrics: RunMetrics) -> list[CheckFailure]:
    """Return all failures of the `run` command."""
    return [
        *find_model_failures(config, metrics),
        *_check_incomplete_rows(config, metrics.rows, metrics.first_pass),
        *_check_unseen_categories(config.checks, metrics),
        *_check_score_drift(config, metrics, _compute_sampling_tolerance(metrics.rows)),
        *_check_metrics(config, metrics, "fitted_rows"),
    ]


def find_fit_failures(config: Config, metrics: RunMetrics) -> list[CheckFailure]:
    """Return all failures of the `fit` command. Its row counts are those of pass 1, even if pass 2 ran."""
    return [
        *find_model_failures(config, metrics),
        *_check_incomplete_rows(config, metrics.first_pass or metrics.rows, None),
        *_check_metrics(config, metrics, "fitted_rows"),
    ]


def find_transform_failures(config: Config, metrics: RunMetrics) -> list[CheckFailure]:
    """Return all failures of the `transform` command."""
    failures = [
        *find_input_failures(config, metrics),
        *_check_row_count(config.checks, metrics.rows.written, "written"),
        *_check_incomplete_rows(config, metrics.rows, metrics.first_pass),
        *_check_unseen_categories(config.checks, metrics),
        *_check_score_drift(config, metrics, tolerance=0),
    ]
    if not _is_accuracy_unmeasurable(config, metrics):
        failures += _check_metrics(config, metrics, "scored_rows")
    return failures


def warn_if_accuracy_unmeasurable(config: Config, metrics: RunMetrics) -> None:
    """Log a warning if `find_transform_failures` skips checks.min_accuracy or checks.min_metrics."""
    if _is_accuracy_unmeasurable(config, metrics):
        for key in get_metric_limits(config.checks):
            log.warning("checks.%s is not evaluated: the input has no labelled held-out rows.", key)


def get_metric_limits(checks: ChecksConfig) -> dict[str, dict[MetricName, float]]:
    """Return the limits on held-out metrics, by the key below `checks` that sets them."""
    limits: dict[str, dict[MetricName, float]] = {}
    if checks.min_accuracy is not None:
        limits["min_accuracy"] = {"accuracy": checks.min_accuracy}
    if checks.min_metrics:
        limits["min_metrics"] = checks.min_metrics
    return limits


def exceeds_limit(drift: float, max_drift: float | None) -> bool:
    return max_drift is not None and drift > max_drift + 1e-12  # rounding error of a model compared with itself


def allows_class_change(same_classes: bool | float, changed_fraction: float) -> bool:
    """Return whether `same_classes` is a number above `changed_fraction`, the largest changed class's row fraction."""
    return not isinstance(same_classes, bool) and changed_fraction < same_classes


def _is_accuracy_unmeasurable(config: Config, metrics: RunMetrics) -> bool:
    """Return whether the transformed input has no rows to measure the held-out metrics on."""
    if metrics.accuracy.held_out is not None:
        return False
    return bool(config.fit.holdout or config.fit.where) or metrics.rows.unlabelled == metrics.rows.read


def _check_row_count(
    checks: ChecksConfig, row_count: int, operation: Literal["fitted", "written"]
) -> Iterator[CheckFailure]:
    if checks.min_rows is not None and row_count < checks.min_rows:
        yield CheckFailure("min_rows", f"{row_count:,} rows were {operation}, expected at least {checks.min_rows:,}.")


def _check_partition_count(checks: ChecksConfig, metrics: RunMetrics) -> Iterator[CheckFailure]:
    if checks.min_partitions is not None and metrics.input.partitions < checks.min_partitions:
        reason = f"{metrics.input.partitions:,} were read, expected at least {checks.min_partitions:,}."
        yield CheckFailure("min_partitions", reason)


def _check_reference(config: Config, metrics: RunMetrics) -> Iterator[CheckFailure]:
    checks = config.checks
    comparison = metrics.reference
    if comparison is None:
        return
    if exceeds_limit(comparison.drift, checks.max_drift):
        cause = _format_drifted_component(config.output.prefix, comparison.component)
        cause = cause or "The reference has different features or a different number of components."
        reason = f"{_format_drift('the drift', comparison.drift, checks)} {cause}"
        if comparison.could_align:
            reason += " If the components are only reflected, rotated or translated, set fit.align: true."
        elif config.fit.align and not config.fit.center:
            reason += " With fit.center: false, fit.align cannot remove a translation; set fit.center: true."
        yield CheckFailure("max_drift", reason, "fitted_rows")
    if not (checks.same_classes and (comparison.classes_added or comparison.classes_removed)):
        return
    if not allows_class_change(checks.same_classes, comparison.changed_fraction):
        added_classes = format_names(comparison.classes_added) or "none"
        removed_classes = format_names(comparison.classes_removed) or "none"
        yield CheckFailure(
            "same_classes",
            f"added classes are {added_classes}, and removed classes are {removed_classes}. "
            f"The largest has a fraction of {comparison.changed_fraction:.3g} of the rows.",
        )


def _check_incomplete_rows(config: Config, rows: RowCounts, pass_1_rows: RowCounts | None) -> Iterator[CheckFailure]:
    fraction = rows.incomplete / rows.read
    if config.fit.select and pass_1_rows:  # pass 2 counts missing values only in the selected features
        fraction = max(fraction, pass_1_rows.incomplete / pass_1_rows.read)
    max_fraction = config.checks.max_incomplete
    if max_fraction is not None and fraction > max_fraction:
        reason = f"a fraction of {fraction:.6g} of the rows have a missing feature, expected at most {max_fraction:g}."
        yield CheckFailure("max_incomplete", reason)


def _check_unseen_categories(checks: ChecksConfig, metrics: RunMetrics) -> list[CheckFailure]:
    return [CheckFailure("max_unseen", reason) for reason in describe_unseen_categories(metrics, checks.max_unseen)]


def _check_score_drift(config: Config, metrics: RunMetrics, tolerance: float) -> Iterator[CheckFailure]:
    """Compare all scored rows, including unlabelled and held-out ones, with the fitted rows of the model."""
    scores = metrics.scores
    if scores is not None and exceeds_limit(scores.drift - tolerance, config.checks.max_drift):
        summary = _format_drift("the drift of the scored rows from the fitted ones", scores.drift, config.checks)
        cause = _format_drifted_component(config.output.prefix, scores.component)
        cause = cause or "No row with a positive weight has scores."
        yield CheckFailure("max_drift", f"{summary} {cause}", "scored_rows")


def _compute_sampling_tolerance(rows: RowCounts) -> float:
    """Return the drift that the rows outside the fit can cause by chance, as a random hold-out of a small table does.

    For Gaussian scores its expected value is about 0.75 * unfitted_fraction / fitted_row_count.
    """
    unfitted_fraction = 1 - rows.fitted / rows.read
    return 10 * unfitted_fraction / rows.fitted


def _check_metrics(config: Config, metrics: RunMetrics, explained_by: RowSet) -> Iterator[CheckFailure]:
    values = (metrics.classification.held_out or {}) | {"accuracy": metrics.accuracy.held_out}
    for key, limits in get_metric_limits(config.checks).items():
        if metrics.accuracy.held_out is None:
            has_split = config.fit.holdout or config.fit.where
            remedy = (
                "Change fit.holdout or fit.where so that labelled rows are held out."
                if has_split
                else "Set fit.holdout or fit.where."
            )
            yield CheckFailure(key, f"no labelled rows are held out. {remedy}")
            continue
        reasons = [
            reason for name, limit in limits.items() if (reason := _compare_metric(name, values.get(name), limit))
        ]
        if reasons and metrics.model == "kept" and explained_by == "fitted_rows":  # the reference replaced a new fit
            subject = "accuracy" if key == "min_accuracy" else "evaluation"
            reasons.append(
                f"That is the {subject} of the reused model; --set fit.keep_within=null evaluates a new model."
            )
        if reasons:
            yield CheckFailure(key, " ".join(reasons), explained_by)


def _compare_metric(name: str, value: float | None, limit: float) -> str | None:
    """Return the reason why the held-out `value` of the metric `name` violates `limit`, or None."""
    if value is None:
        return f"held-out {name} is undefined, because the held-out rows have only one of the two classes."
    if name in LOSS_METRICS:
        return f"held-out {name} is {value:.6g}, expected at most {limit:g}." if value > limit else None
    return f"held-out {name} is {value:.6g}, expected at least {limit:g}." if value < limit else None


def _format_drift(subject: str, drift: float, checks: ChecksConfig) -> str:
    return f"{subject} is {drift:.6g}, expected at most {checks.max_drift:g}."


def _format_drifted_component(prefix: str, component_number: int | None) -> str:
    return f"The component with the largest drift is {prefix}{component_number}." if component_number else ""
