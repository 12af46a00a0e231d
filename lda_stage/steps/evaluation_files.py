"""The metrics of an evaluation, and its files: evaluation.json and sample.parquet."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from lda_stage.features.positive_class import resolve_positive_index
from lda_stage.fisher.confusion import ConfusionCounts, select_matrix_classes
from lda_stage.fisher.metric_sums import MetricSums, compute_metrics, estimate_class_sizes, estimate_group_count
from lda_stage.fisher.metrics import compute_ratios
from lda_stage.model import Model
from lda_stage.output.manifest import ClassificationMetrics
from lda_stage.output.model_files import encode_parquet
from lda_stage.output.runs import RunDirectory, encode_json
from lda_stage.steps.evaluation import EvaluationResult

_MAX_MISCLASSIFICATION_PAIRS = 100
_MAX_CURVE_POINTS = 500
_CURVE_DECIMALS = 6


def build_classification_metrics(evaluation: EvaluationResult) -> ClassificationMetrics:
    """Return the metrics of both splits. A sample of the fitted rows is sufficient only for the accuracy."""
    fitted_metrics = (
        compute_metrics(evaluation.fitted, evaluation.fitted_sums) if evaluation.fitted.rows.any() else None
    )
    if fitted_metrics and evaluation.fitted_fraction < 1:
        fitted_metrics = dict.fromkeys(fitted_metrics) | {"accuracy": fitted_metrics["accuracy"]}
    if not evaluation.held_out.rows.any():
        return ClassificationMetrics(fitted_metrics, None)
    return ClassificationMetrics(fitted_metrics, compute_metrics(evaluation.held_out, evaluation.held_out_sums))


def write_evaluation(run: RunDirectory, model: Model, evaluation: EvaluationResult) -> None:
    document = {
        "fitted_share": evaluation.fitted_fraction,
        "pca": "standardised",
        "matrix_classes": select_matrix_classes(model.scatter.counts).tolist(),
        "positive_index": resolve_positive_index(model.positive_index, model.scatter.counts),
        "fitted": _serialize_split(evaluation.fitted, evaluation.fitted_sums),
        "held_out": _serialize_split(evaluation.held_out, evaluation.held_out_sums),
    }
    run.write_file("evaluation.json", encode_json(document))
    run.write_file("sample.parquet", encode_parquet(_build_sample_table(model, evaluation)))


def _serialize_split(confusion: ConfusionCounts, sums: MetricSums) -> dict[str, Any] | None:
    if not confusion.rows.any():
        return None
    document: dict[str, Any] = {
        "rows": _serialize_counts(confusion.rows),
        "correct": _serialize_counts(confusion.correct),
        "matrix": _serialize_counts(confusion.matrix),
        "precision": compute_ratios(confusion.correct[:-1], confusion.predicted[:-1]),
        "recall": compute_ratios(confusion.correct[:-1], confusion.rows[:-1]),
    }
    n_rows, squared_weight_sum = confusion.sizes.tolist()
    if 0 < squared_weight_sum < np.inf:
        document["n_rows"] = int(n_rows)
        document["n_effective"] = float(confusion.rows.sum() / np.sqrt(squared_weight_sum)) ** 2
    if sums.groups is not None:
        document["n_groups"] = min(
            estimate_group_count(confusion.rows, sums.groups), document.get("n_effective", n_rows)
        )
    if sums.groups is not None or sums.squared_weights is not None:
        document["n_effective_by_class"] = np.minimum(estimate_class_sizes(confusion.rows, sums), n_rows).tolist()
    if len(confusion.matrix) < len(confusion.rows):
        document["pairs"] = confusion.misclassifications.get_most_frequent_pairs(_MAX_MISCLASSIFICATION_PAIRS)
        document["pairs_are_exact"] = confusion.misclassifications.is_exact
    if sums.histogram is not None and sums.histogram.has_both_classes:
        curves = asdict(sums.histogram.compute_curves().downsample(_MAX_CURVE_POINTS))
        document["curves"] = {name: values.round(_CURVE_DECIMALS).tolist() for name, values in curves.items()}
    return document


def _serialize_counts(counts: np.ndarray) -> Any:
    """Return `counts` as nested lists, of integers if the conversion is lossless."""
    is_integral = (counts == counts.round()).all() and counts.max() < 2**53
    return (counts.astype(np.int64) if is_integral else counts).tolist()


def _build_sample_table(model: Model, evaluation: EvaluationResult) -> pa.Table:
    sample = evaluation.sample
    score_names = [f"ld{i + 1}" for i in range(min(model.n_components, 2))]
    group_columns = {"label": model.labels.take(sample.groups // 2), "held_out": sample.groups % 2 == 1}
    value_columns = dict(zip([*score_names, *evaluation.plot_column_names], sample.values.T, strict=True))
    return pa.table(group_columns | value_columns)
