"""The HTML report: a self-contained page without scripts or external resources."""

from typing import Any

import jinja2
import numpy as np

from lda_stage.report import effects, metrics, misclassifications, plots, tables
from lda_stage.report.artifacts import RunArtifacts
from lda_stage.report.summary import summarize_evaluation


def render_template(template_name: str, **variables: Any) -> str:
    loader = jinja2.PackageLoader("lda_stage.report", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(template_name).render(variables)


def render_page(artifacts: RunArtifacts) -> str:
    model = artifacts.model
    n_classes = len(artifacts.class_names)
    class_colors = plots.get_class_colors(artifacts)
    legend = [(artifacts.class_names[class_index], color) for class_index, color in class_colors.items()]
    if n_classes > len(class_colors):
        legend.append((f"{n_classes - len(class_colors):,} other classes", plots.GRAY))
    confusion_matrices = []
    if n_classes <= tables.MAX_CLASSES:
        for table, counts in misclassifications.build_confusion_matrices(artifacts):
            confusion_matrices.append((table, _normalize_rows(counts)))
    rankings = []
    if n_classes > misclassifications.MAX_TEXT_MATRIX_CLASSES:
        rankings = misclassifications.build_rankings(artifacts)
    return render_template(
        "report.html",
        model=model,
        summary=summarize_evaluation(artifacts),
        overview=tables.build_overview(artifacts),
        drift_notes=tables.build_drift_notes(artifacts),
        metric_table=metrics.build_metric_table(artifacts),
        positive_class=artifacts.positive_class,
        curve_legend=metrics.get_curve_legend(artifacts),
        curve_plots=list(metrics.plot_curves(artifacts)),
        legend=legend,
        has_gray_classes=n_classes > len(class_colors),
        has_sample=bool(artifacts.sample),
        score_plots=list(plots.plot_scores(artifacts)),
        rankings=rankings,
        confusion_matrices=confusion_matrices,
        variance_plot=plots.plot_explained_variance(artifacts),
        spectrum_table=tables.build_spectrum_table(artifacts),
        pca_plots=list(plots.plot_pca_comparison(artifacts)),
        feature_pair_plots=list(plots.plot_feature_pairs(artifacts)),
        functions=tables.format_discriminant_functions(artifacts),
        coefficient_bars=[] if model.basis else list(plots.compute_coefficient_bars(artifacts)),
        category_bars=list(effects.compute_category_bars(model)),
        effect_legend=effects.get_curve_legend(model),
        effect_plots=effects.plot_curves(model),
        effect_note=effects.describe_curves(model),
        selection_table=tables.build_selection_table(artifacts),
        feature_table=effects.build_importance_table(model) if model.basis else tables.build_feature_table(artifacts),
        test_table=tables.build_test_table(artifacts),
        class_table=tables.build_class_table(artifacts),
    )


def _normalize_rows(counts: np.ndarray) -> list[list[float]]:
    row_totals = counts.sum(axis=1, keepdims=True)
    return (counts / np.where(row_totals > 0, row_totals, 1)).tolist()
