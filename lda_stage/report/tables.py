"""The tables that the text and HTML reports share. Long tables are truncated to their most important rows."""

import numpy as np

from lda_stage.errors import format_count
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.model import Model
from lda_stage.output.manifest import RunMetrics
from lda_stage.report.artifacts import EvaluationSplit, RunArtifacts
from lda_stage.report.formatting import Table, format_number, format_p_value, format_percent
from lda_stage.report.row_notices import build_row_notices

MAX_FEATURES = 15
MAX_CLASSES = 30
_TRUNCATED_CLASS_COUNT = 10  # the number of classes shown if there are more than MAX_CLASSES
_MAX_COMPONENTS = 12
_MAX_SELECTION_STEPS = 50
_MAX_COEFFICIENT_COMPONENTS = 3
_MAX_FUNCTION_FEATURES = 13
_DRIFT_DECIMALS = 12  # a smaller drift is rounding error
_TEST_NAMES = {
    "wilks": "Wilks' lambda",
    "pillai": "Pillai's trace",
    "hotelling_lawley": "Hotelling-Lawley trace",
    "roy": "Roy's largest root",
}


def describe_truncation(shown_count: int, total_count: int, criterion: str, file_name: str) -> str:
    if shown_count >= total_count:
        return ""
    return f"The {criterion} {shown_count} of {total_count:,}; {file_name} has all. "


def _count_reference_categories(model: Model) -> int:
    """Return the number of indicators that are dropped because the other indicators of their column imply them."""
    if model.diagnostics["shrinkage"]:
        return 0
    return sum(1 for feature in model.categorical if not feature.selected_indices and feature.n_indicators > 1)


def build_overview(artifacts: RunArtifacts) -> list[tuple[str, str]]:
    """Return the names and values that describe the model and its run. The first is the label."""
    model = artifacts.model
    row_count = format_number(float(model.scatter.counts.sum()))
    overview = [
        ("Label", model.label),
        ("Rows fitted" if artifacts.is_model_new else "Rows fitted earlier", row_count),
        ("Classes", f"{len(model.labels):,}"),
        ("Features", _describe_feature_count(model)),
    ]
    if model.categorical:
        descriptions = [_describe_categorical_feature(feature) for feature in model.categorical[:MAX_FEATURES]]
        if len(model.categorical) > MAX_FEATURES:
            descriptions.append("...")
        overview.append(("Categories", ", ".join(descriptions)))
    if model.derivations:
        definitions = [f"{name} = {derivation.sql}" for name, derivation in model.derivations.items()]
        overview.append(
            ("Derived", "; ".join(definitions[:MAX_FEATURES] + ["..."] * (len(definitions) > MAX_FEATURES)))
        )
    if basis := model.basis:
        kernels = f" and {format_count(len(basis.centers), 'kernel')}" if basis.kind == "rbf" else ""
        overview.append(("Basis", f"{basis.kind}, with {format_count(basis.n_additive_terms, 'spline term')}{kernels}"))
    explained_variance = format_percent(model.explained_variance_ratio.sum())
    components = f"{model.n_discriminants:,}, with {explained_variance} of the between-class variance"
    overview.append(("Components", components))
    if extra_count := model.discriminant.n_extra_components:
        overview.append(
            ("Extra components", f"{extra_count:,}, from ld{model.n_discriminants + 1}; not used to predict")
        )
    overview.append(("Scaling", model.settings["scaling"]))
    if model.diagnostics["shrinkage"]:
        overview.append(("Shrinkage", format_number(model.diagnostics["shrinkage"])))
    overview += [(f"Accuracy, {split.display_name}", _format_accuracy(split)) for split in artifacts.splits]
    if metrics := artifacts.metrics:
        overview += [(notice.title, notice.description) for notice in build_row_notices(metrics)]
        overview += _describe_drift(metrics)
        if metrics.failures:
            overview.append(("Rejected", " ".join(metrics.failures)))
    return overview


def _describe_feature_count(model: Model) -> str:
    description = f"{model.encoder.n_input_features:,}"
    dropped_count = len(model.features) - _count_reference_categories(model) - model.diagnostics["rank"]
    if dropped_count > 0 and not model.basis:
        description += f" ({dropped_count:,} dropped)"
    if model.candidate_schema:
        description += ", selected"
    return description


def _describe_categorical_feature(feature: CategoricalFeature) -> str:
    categories = f"{len(feature.values):,}"
    if feature.selected_indices:
        categories = f"{feature.n_indicators:,} of {categories}"
    if feature.has_infrequent:
        categories += " and infrequent"
    return f"{feature.name} ({categories})"


def _format_accuracy(split: EvaluationSplit) -> str:
    counts = f"{format_number(split.correct_weights.sum())} of {format_number(split.class_weights.sum())}"
    if split.is_sampled:
        counts += " sampled at random"
    if split.is_weighted:
        counts += ", weighted"
    return f"{format_percent(split.accuracy)} ({counts})"


def _describe_drift(metrics: RunMetrics) -> list[tuple[str, str]]:
    overview = []
    if reference := metrics.reference:
        drift = round(reference.drift, _DRIFT_DECIMALS)
        if metrics.model == "kept" and metrics.command != "transform":
            overview.append(("Model kept", f"a new fit would drift {format_number(drift)} from it"))
        else:
            component = f", on ld{reference.component}" if reference.component and drift else ""
            overview.append(("Drift", f"{format_number(drift)} from {reference.model_id}{component}"))
    if metrics.scores and metrics.scores.component and metrics.command == "transform":
        drift = round(metrics.scores.drift, _DRIFT_DECIMALS)
        overview.append(("Drift of the rows", f"{format_number(drift)}, on ld{metrics.scores.component}"))
    return overview


def build_drift_notes(artifacts: RunArtifacts) -> list[str]:
    """Return a definition of each drift value in the overview."""
    metrics = artifacts.metrics
    notes = []
    if metrics and metrics.reference:
        notes.append(
            "Drift is the discordance between the scores and the reference model's scores, on the component that "
            "differs most: 0 if all scores are equal, and 1 if they are uncorrelated, have the opposite sign, or use "
            "other features or components. A downstream model that was trained on the reference scores requires a "
            "drift near 0."
        )
    if metrics and metrics.scores and metrics.scores.component and metrics.command == "transform":
        notes.append(
            "The drift of the rows compares the mean and variance of their scores with those of the training rows: "
            "0 if they are equal, and near 1 if the distributions barely overlap."
        )
    return notes


def build_spectrum_table(artifacts: RunArtifacts) -> Table:
    model = artifacts.model
    diagnostics = model.diagnostics
    eigenvalues = diagnostics["eigenvalues"]
    rows = [
        [
            f"ld{index + 1}" if index < model.n_discriminants else f"({index + 1})",
            format_number(eigenvalue, 6),
            format_percent(diagnostics["share"][index]),
            format_percent(diagnostics["cumulative_share"][index]),
            f"{diagnostics['canonical_correlations'][index]:.4f}",
            format_number(test["value"]),
            format_number(test["F"]),
            format_p_value(test["p"]),
        ]
        for index, (eigenvalue, test) in enumerate(
            zip(eigenvalues[:_MAX_COMPONENTS], diagnostics["axis_tests"], strict=False)
        )
    ]
    note = describe_truncation(len(rows), len(eigenvalues), "first", "model.json")
    if model.n_discriminants < len(rows):
        note += "Components in parentheses are not retained. "
    if model.settings["align"]:
        note += "The components are rotated by align, so these values describe their span. "
    note += _explain_invalid_tests(model) or (
        "Wilks, F and p test whether this component and the later ones separate the classes."
    )
    header = ["component", "eigenvalue", "variance ratio", "cumulative", "correlation", "Wilks", "F", "p"]
    return Table("Spectrum", header, rows, note)


def _explain_invalid_tests(model: Model) -> str:
    reason = model.diagnostics["tests_do_not_hold"]
    return f"The tests are invalid, because {reason}, so there is no F or p." if reason else ""


def build_test_table(artifacts: RunArtifacts) -> Table:
    diagnostics = artifacts.model.diagnostics
    tests = {name: diagnostics["tests"][key] for key, name in _TEST_NAMES.items()}
    if "two_classes" in diagnostics:
        tests["Hotelling's T squared"] = diagnostics["two_classes"]["hotelling_t2"]
    rows = [
        [
            name,
            format_number(test["value"], 6),
            *(format_number(test[key]) for key in ("F", "df1", "df2")),
            format_p_value(test["p"]),
        ]
        for name, test in tests.items()
    ]
    note = _explain_invalid_tests(artifacts.model) or (
        "The tests assume normally distributed classes with a common covariance. Roy's F is an upper bound."
    )
    return Table("Tests of equal class means", ["test", "value", "F", "df1", "df2", "p"], rows, note)


def build_selection_table(artifacts: RunArtifacts) -> Table | None:
    """Return the steps of forward selection, or None if the model was fitted without `fit.select`."""
    steps = artifacts.model.diagnostics.get("steps")
    if not steps:
        return None
    rows = [
        [
            step["feature"],
            str(number),
            format_number(step["wilks"]),
            format_number(step["F"]),
            format_p_value(step["p"]),
        ]
        for number, step in enumerate(steps[:_MAX_SELECTION_STEPS], start=1)
    ]
    note = describe_truncation(len(rows), len(steps), "first", "model.json")
    note += (
        "Each step adds the feature that lowers Wilks' lambda most: 1 is no separation, and 0 is perfect. F and p test "
        "its contribution given the earlier features. Selection biases p downward."
    )
    return Table("Selected features", ["feature", "step", "Wilks", "F", "p"], rows, note)


def build_feature_table(artifacts: RunArtifacts) -> Table:
    model = artifacts.model
    diagnostics = model.diagnostics
    components = range(min(model.n_discriminants, _MAX_COEFFICIENT_COMPONENTS))
    two_class_diagnostics = diagnostics.get("two_classes")
    header = ["feature", "F", "p"]
    if two_class_diagnostics:
        header += ["t", "Fisher"]
    header += [f"{prefix} ld{i + 1}" for prefix in ("std", "corr") for i in components]
    rows = []
    for index in model.feature_ranking[:MAX_FEATURES]:
        row = [
            model.features[index],
            format_number(diagnostics["feature_tests"]["F"][index]),
            format_p_value(diagnostics["feature_tests"]["p"][index]),
        ]
        if two_class_diagnostics:
            row.append(format_number(two_class_diagnostics["t"][index], 3))
            row.append(format_number(two_class_diagnostics["fisher_function"][index]))
        row += [f"{diagnostics[key][index][i]:.3f}" for key in ("standardized", "structure") for i in components]
        rows.append(row)
    note = describe_truncation(len(rows), len(model.features), "strongest", "model.json")
    note += (
        "F and p are univariate. std is the standardized coefficient, and corr is the within-class correlation with "
        "the component."
    )
    if _count_reference_categories(model):
        note += " Each categorical feature has a reference category with the coefficient 0."
    if two_class_diagnostics:
        note += f" t and Fisher's function are for {artifacts.class_names[0]} minus {artifacts.class_names[1]}."
    return Table("Features", header, rows, note)


def format_discriminant_functions(artifacts: RunArtifacts) -> list[str]:
    """Return an equation for each of the first components, unless the model has a basis or too many features."""
    model = artifacts.model
    if model.basis or len(model.features) > _MAX_FUNCTION_FEATURES:
        return []
    equations = []
    for number, coefficients in enumerate(model.projection.T[:_MAX_COMPONENTS], start=1):
        terms = [(coefficient, f" {name}") for coefficient, name in zip(coefficients, model.features, strict=True)]
        terms.append((-model.center @ coefficients, ""))
        expression = " ".join(f"{'-' if value < 0 else '+'} {abs(value):.3g}{name}" for value, name in terms if value)
        leading_sign = "-" if expression[0] == "-" else ""
        equations.append(f"ld{number} = {leading_sign}{expression[2:]}")
    return equations


def build_class_table(artifacts: RunArtifacts) -> Table:
    model = artifacts.model
    class_counts = model.scatter.counts
    components = range(min(model.n_discriminants, 2))
    max_rows = MAX_CLASSES if len(class_counts) <= MAX_CLASSES else _TRUNCATED_CLASS_COUNT
    rows = [
        [
            artifacts.class_names[index],
            format_number(class_counts[index]),
            format_number(model.discriminant.priors[index], 3),
            *(format_number(model.discriminant.centroids[index, i]) for i in components),
            *(format_percent(split.recalls[index]) for split in artifacts.splits),
            *(format_percent(split.precisions[index]) for split in artifacts.splits[-1:]),
        ]
        for index in np.sort(np.argsort(-class_counts, kind="stable")[:max_rows])
    ]
    header = ["class", "rows", "prior"]
    header += [f"ld{i + 1}" for i in components]
    header += [f"recall, {split.display_name}" for split in artifacts.splits]
    header += [f"precision, {split.display_name}" for split in artifacts.splits[-1:]]
    note = describe_truncation(len(rows), len(class_counts), "largest", "classes.parquet")
    return Table("Classes", header, rows, note.strip())
