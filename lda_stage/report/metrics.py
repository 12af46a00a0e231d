"""The classification metrics in reports: their table, their curves, and the output of `show --json`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lda_stage.config.metric_names import METRIC_NAMES
from lda_stage.report.artifacts import RunArtifacts
from lda_stage.report.formatting import METRIC_TITLES, Table, format_metric
from lda_stage.report.plots import GRAY, Figure
from lda_stage.report.svg import Panel

_UNIT_RANGE = (-0.01, 1.01)
_CURVE_COLORS = ("#5d3a9b", "#7fcbb4")  # of the last split and the other; the two classes have other colors


def build_metric_table(artifacts: RunArtifacts) -> Table | None:
    splits = artifacts.splits
    rows = [
        [METRIC_TITLES[name], *(format_metric(name, split.metrics.get(name)) for split in splits)]
        for name in METRIC_NAMES
        if any(split.metrics.get(name) is not None for split in splits)
    ]
    notes = []
    if any("roc_auc" in split.metrics for split in splits):
        notes.append(f"The positive class is {artifacts.positive_class!r}.")
    if any(split.is_sampled for split in splits):
        notes.append("Only a sample of the fitted rows was classified; output.predict classifies all rows.")
    header = ["metric", *(split.display_name for split in splits)]
    return Table("Metrics", header, rows, " ".join(notes)) if rows else None


def build_json_summary(artifacts: RunArtifacts) -> dict[str, Any]:
    """Return the output of `show --json`. The lists of `precision` and `recall` are in the order of `classes`."""
    splits = {split.key: split for split in artifacts.splits}
    split_keys = ("fitted", "held_out")
    return {
        "model_id": artifacts.model.model_id,
        "label": artifacts.model.label,
        "classes": artifacts.class_names,
        "positive": artifacts.positive_class,
        "metrics": {key: splits[key].metrics if key in splits else None for key in split_keys},
        "precision": {key: splits[key].precisions if key in splits else None for key in split_keys},
        "recall": {key: splits[key].recalls if key in splits else None for key in split_keys},
    }


def get_curve_legend(artifacts: RunArtifacts) -> list[tuple[str, str]]:
    """Return the name and color of each split that has curves."""
    return [
        (split.display_name, color)
        for split, color in zip(artifacts.splits[::-1], _CURVE_COLORS, strict=False)
        if "curves" in split.counts
    ]


def plot_curves(artifacts: RunArtifacts) -> Iterator[Figure]:
    """Yield the ROC and precision-recall curves of two classes. The last split is drawn on top."""
    colors = dict(get_curve_legend(artifacts))
    splits = [split for split in artifacts.splits if split.display_name in colors]
    if not splits:
        return
    main_split = splits[-1]
    prevalence = main_split.class_weights[artifacts.positive_index] / main_split.class_weights.sum()
    roc_panel = Panel(_UNIT_RANGE, _UNIT_RANGE, height=340)
    precision_panel = Panel(_UNIT_RANGE, _UNIT_RANGE, height=340)
    baseline_style = f'stroke="{GRAY}" stroke-width="1.5" stroke-dasharray="5 4"'
    roc_panel.add_line(np.array([0, 1]), np.array([0, 1]), baseline_style)
    precision_panel.add_line(np.array([0, 1]), np.full(2, prevalence), baseline_style)
    for split in splits:
        curves = split.counts["curves"]
        style = f'stroke="{colors[split.display_name]}" stroke-width="2" stroke-linejoin="round"'
        recall = np.append(0, curves["recall"])
        roc_panel.add_line(np.append(0, curves["false_positive_rate"]), recall, style)
        # Precision is not linear between thresholds. The area under these steps is the average precision.
        precision_panel.add_line(recall.repeat(2)[1:-1], np.repeat(curves["precision"], 2), style)
    yield Figure("ROC curve", roc_panel.render_svg("false positive rate", "recall (true positive rate)"))
    yield Figure("Precision-recall curve", precision_panel.render_svg("recall", "precision"))
