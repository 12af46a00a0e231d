"""The output of `show`: the summary and tables of a run, as text."""

from lda_stage.report import effects, misclassifications, tables
from lda_stage.report.artifacts import RunArtifacts
from lda_stage.report.console import TextReport
from lda_stage.report.metrics import build_metric_table
from lda_stage.report.summary import summarize_evaluation


def render_text(artifacts: RunArtifacts) -> str:
    report = TextReport()
    for paragraph in summarize_evaluation(artifacts):
        report.add_line(paragraph)
    report.add_heading(f"Model {artifacts.model.model_id}")
    report.add_pairs(tables.build_overview(artifacts))
    for note in tables.build_drift_notes(artifacts):
        report.add_line(f"  {note}", "dim")
    for warning in artifacts.model.diagnostics["warnings"]:
        report.add_line(f"  Warning: {warning}")
    if metric_table := build_metric_table(artifacts):
        report.add_table(metric_table)
    if functions := tables.format_discriminant_functions(artifacts):
        report.add_heading("Discriminant functions")
        for function in functions:
            report.add_line(f"  {function}", wrap=False)
    report.add_table(tables.build_spectrum_table(artifacts))
    report.add_table(tables.build_test_table(artifacts))
    if selection_table := tables.build_selection_table(artifacts):
        report.add_table(selection_table)
    model = artifacts.model
    report.add_table(effects.build_importance_table(model) if model.basis else tables.build_feature_table(artifacts))
    if curve_table := effects.build_curve_table(model):
        report.add_table(curve_table)
    report.add_table(tables.build_class_table(artifacts))
    if len(artifacts.class_names) <= misclassifications.MAX_TEXT_MATRIX_CLASSES:
        for table, _ in misclassifications.build_confusion_matrices(artifacts):
            report.add_table(table)
    else:
        for table in misclassifications.build_rankings(artifacts):
            report.add_table(table)
    return str(report)
