"""The evaluation summary: the metric appropriate for the classes, its comparison with a baseline, and its biases."""

from collections.abc import Iterator

import numpy as np

from lda_stage.errors import format_names
from lda_stage.fisher.metrics import select_default_metric
from lda_stage.fisher.uncertainty import compute_auc_error, compute_balanced_accuracy_error, compute_binomial_error
from lda_stage.report.artifacts import EvaluationSplit, RunArtifacts
from lda_stage.report.formatting import METRIC_TITLES, format_metric, format_number, format_percent

_MIN_METRIC_DIFFERENCE = 0.005  # between fitted and held-out rows, to be reported
_MAX_GROUP_FRACTION = 0.8  # of the rows; with more groups, their number hardly affects a standard error
_MIN_ZERO_RECALL_ROWS = 10  # a smaller class is not reported for having zero recall


def summarize_evaluation(artifacts: RunArtifacts) -> list[str]:
    """Return the paragraphs of the summary. It describes the held-out rows if there are any."""
    if not artifacts.splits:
        return [f"Accuracy is not known: {_explain_missing_accuracy(artifacts)}"]
    split = artifacts.splits[-1]
    metric = _select_tested_metric(artifacts, split)
    return [
        *_DESCRIBERS[metric](artifacts, split),
        *_describe_groups(split),
        *_describe_zero_recall(artifacts, split),
        *_describe_optimistic_bias(artifacts, split, metric),
    ]


def _explain_missing_accuracy(artifacts: RunArtifacts) -> str:
    if not artifacts.metrics:
        return "a saved model contains no evaluation. The run that fitted it contains the evaluation."
    if artifacts.metrics.failures:
        return "a check failed before the accuracy was measured."
    if artifacts.evaluation:
        return "these rows have no labels to evaluate the model on."
    return "lda-stage fit measures it only with output.report or a check of a metric, and lda-stage run always."


def _select_tested_metric(artifacts: RunArtifacts, split: EvaluationSplit) -> str:
    """Return the metric that is compared with its baseline. ROC AUC substitutes for average precision."""
    has_several_classes = np.count_nonzero(split.class_weights[:-1]) > 1
    if select_default_metric(artifacts.model.scatter.counts) == "accuracy" or not has_several_classes:
        return "accuracy"
    return "balanced_accuracy" if split.metrics.get("roc_auc") is None else "roc_auc"


def _get_value(split: EvaluationSplit, metric: str) -> float | None:
    """Return `metric` on the classified rows of `split`, even if they are a sample."""
    return split.balanced_accuracy if metric == "balanced_accuracy" else split.metrics.get(metric)


def _is_significantly_higher(metric: str, value: float, reference_value: float, split: EvaluationSplit) -> bool:
    """Return whether `value` exceeds `reference_value` by more than two standard errors of `metric` on `split`."""
    midpoint = (value + reference_value) / 2
    class_sizes = split.effective_class_sizes
    if metric == "roc_auc":
        standard_error = compute_auc_error(midpoint, *class_sizes[:2])
    elif metric == "balanced_accuracy":
        standard_error = compute_balanced_accuracy_error(midpoint, class_sizes[class_sizes > 0])
    else:
        standard_error = float(compute_binomial_error(midpoint, split.effective_sample_size))
    return bool(value - reference_value > 2 * standard_error)


def _compare_with_baseline(
    metric: str, value: float, baseline: float, split: EvaluationSplit, baseline_name: str
) -> str | None:
    """Return a sentence if `value` is not significantly higher than `baseline`, and otherwise None."""
    if _is_significantly_higher(metric, value, baseline, split):
        return None
    comparison = "worse" if _is_significantly_higher(metric, baseline, value, split) else "not clearly better"
    return f"By {METRIC_TITLES[metric]}, the model is {comparison} than {baseline_name}."


def _format_rows(split: EvaluationSplit) -> str:
    rows = f"{format_number(split.n_rows)} {split.display_name}"
    if split.is_sampled:
        rows += " sampled at random"
    return f"{rows}, weighted" if split.is_weighted else rows


def _describe_ranking(artifacts: RunArtifacts, split: EvaluationSplit) -> Iterator[str]:
    positive_index = artifacts.positive_index
    roc_auc = split.metrics["roc_auc"]
    assert positive_index is not None
    assert roc_auc is not None
    average_precision = format_metric("average_precision", split.metrics["average_precision"])
    prevalence = format_metric("average_precision", split.class_weights[positive_index] / split.class_weights.sum())
    yield (
        f"ROC AUC is {format_metric('roc_auc', roc_auc)} and average precision is {average_precision} for "
        f"{artifacts.positive_class!r} on {_format_rows(split)}. A random ranking has 0.5 and {prevalence}."
    )
    if comparison := _compare_with_baseline("roc_auc", roc_auc, 0.5, split, "a random ranking"):
        yield comparison
    precision = split.precisions[positive_index]
    if precision is None:
        paragraph = f"No row is predicted as {artifacts.positive_class!r}."
    else:
        recall = format_percent(split.recalls[positive_index])
        paragraph = f"Its predictions have a recall of {recall} and a precision of {format_percent(precision)}."
    if comparison is None and min(recall or 0 for recall in split.recalls) < 0.5:
        paragraph += _suggest_equal_priors(artifacts)
    yield paragraph


def _describe_balanced_accuracy(artifacts: RunArtifacts, split: EvaluationSplit) -> Iterator[str]:
    balanced_accuracy = split.balanced_accuracy
    baseline = 1 / np.count_nonzero(split.class_weights)
    yield (
        f"Balanced accuracy (mean recall of the classes) is {format_percent(balanced_accuracy)} on "
        f"{_format_rows(split)}. The baseline (always predicting one class) is {format_percent(baseline)}."
    )
    if comparison := _compare_with_baseline("balanced_accuracy", balanced_accuracy, baseline, split, "the baseline"):
        yield comparison + _suggest_equal_priors(artifacts)


def _suggest_equal_priors(artifacts: RunArtifacts) -> str:
    is_proportional = artifacts.model.settings["priors"] == "proportional"
    return " To predict a rare class more often, set fit.priors: equal." if is_proportional else ""


def _describe_accuracy(artifacts: RunArtifacts, split: EvaluationSplit) -> Iterator[str]:
    accuracy_sentence = f"Accuracy is {format_percent(split.accuracy)} on {_format_rows(split)}."
    class_weights = split.class_weights[:-1]
    if not class_weights.any():
        yield accuracy_sentence
        return
    baseline = class_weights.max() / split.class_weights.sum()
    majority_class = repr(artifacts.class_names[class_weights.argmax()])
    if split.class_weights[-1]:
        majority_class += ", the largest known class"
    yield (
        f"{accuracy_sentence} "
        f"The majority-class baseline (always predicting {majority_class}) is {format_percent(baseline)}."
    )
    if np.count_nonzero(class_weights) == 1:
        yield "These rows have only one class, so the comparison is uninformative."
    elif comparison := _compare_with_baseline("accuracy", split.accuracy, baseline, split, "the baseline"):
        balanced_baseline = 1 / np.count_nonzero(split.class_weights)
        yield (
            f"{comparison} Its balanced accuracy (mean recall of the classes) is "
            f"{format_percent(split.balanced_accuracy)}, and the baseline's is {format_percent(balanced_baseline)}."
        )


_DESCRIBERS = {
    "accuracy": _describe_accuracy,
    "balanced_accuracy": _describe_balanced_accuracy,
    "roc_auc": _describe_ranking,
}


def _describe_groups(split: EvaluationSplit) -> Iterator[str]:
    if split.effective_sample_size < _MAX_GROUP_FRACTION * split.counts.get("n_effective", split.n_rows):
        group_count = format_number(float(f"{round(split.effective_sample_size):.2g}"))
        yield f"Standard errors count the groups of fit.holdout.by, not the rows: effectively about {group_count}."


def _describe_zero_recall(artifacts: RunArtifacts, split: EvaluationSplit) -> Iterator[str]:
    has_enough_rows = split.class_weights[:-1] >= _MIN_ZERO_RECALL_ROWS * split.mean_weight
    class_indices = np.flatnonzero(has_enough_rows & (split.correct_weights[:-1] == 0))
    if len(class_indices):
        yield f"Recall is zero for these classes: {format_names((artifacts.class_names[i] for i in class_indices), 5)}."
    if unknown_weight := split.class_weights[-1]:
        if split.is_weighted:
            formatted_weight = format_percent(unknown_weight / split.class_weights.sum())
        else:
            formatted_weight = format_number(unknown_weight)
        yield f"The model has no class for the label of {formatted_weight} of the rows, which count as misclassified."


def _describe_optimistic_bias(artifacts: RunArtifacts, split: EvaluationSplit, metric: str) -> Iterator[str]:
    title = METRIC_TITLES[metric]
    value = _get_value(split, metric)
    fitted_value = _get_value(artifacts.splits[0], metric)
    if not artifacts.is_model_new:
        yield f"This run did not fit the model. If any of these rows were in that fit, the {title} is optimistic."
    elif split.key == "fitted":
        yield (
            f"No labelled rows are held out, so that is optimistic: it is the training {title}. "
            "For an unbiased estimate, set fit.holdout or use lda-stage tune."
        )
    elif (
        value is not None
        and fitted_value is not None
        and fitted_value - value > _MIN_METRIC_DIFFERENCE
        and _is_significantly_higher(metric, fitted_value, value, split)
    ):
        paragraph = (
            f"The {format_metric(metric, fitted_value)} on fitted rows is optimistic: the model overfits, or the "
            "held-out rows have a different distribution. Validate a downstream model of these scores on the held-out "
            "rows only."
        )
        if not artifacts.model.settings["shrinkage"]:
            paragraph += " To test whether shrinkage helps, use lda-stage tune."
        yield paragraph
