"""The names of the classification metrics, which `checks.min_metrics` and `tune --metric` accept."""

from typing import Literal, get_args

MetricName = Literal["accuracy", "balanced_accuracy", "macro_f1", "log_loss", "roc_auc", "average_precision"]

METRIC_NAMES: tuple[MetricName, ...] = get_args(MetricName)
LOSS_METRICS: tuple[MetricName, ...] = ("log_loss",)  # lower is better
