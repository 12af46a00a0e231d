"""Fitting of a Model from statistics and the `fit` settings, shared by the batch stage and FisherLDA."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lda_stage.config.schema import FitConfig, InputConfig, redact_config
from lda_stage.errors import DataError, format_count, format_names
from lda_stage.features.basis import Basis
from lda_stage.features.effects import compute_feature_effects
from lda_stage.features.encoder import FeatureEncoder
from lda_stage.features.positive_class import parse_labels
from lda_stage.features.schema import FeatureSchema
from lda_stage.fisher.diagnostics import compute_diagnostics
from lda_stage.fisher.forward_selection import remap_error_columns, select_features_forward
from lda_stage.fisher.penalized import reject_label_leakage, solve_penalized_discriminant
from lda_stage.fisher.rank import RowSampler
from lda_stage.fisher.row_statistics import SolverStatistics, select_dense_statistics
from lda_stage.fisher.solver import Solution, SolverOptions, require_classes, solve_discriminant
from lda_stage.fisher.statistics import Statistics, select_columns
from lda_stage.model import Model

MAX_FEATURES = 20_000  # for the dense solver
MAX_ROW_SPACE_FEATURES = 1_000_000
_MAX_SINGLETON_FRACTION = 0.8  # the maximum fraction of rows that are the only row of their class
_NULL_LIKE_LABELS = ("nan", "null", "<na>", "n/a", r"\n")  # "None" and "NA" are often real classes.
# Keys of `input` that choose rows, and so may change in each run, or whose effect a model records in other fields.
_ROW_SELECTION_KEYS = ("path", "table", "catalog", "version", "where", "storage_options")
_COLUMN_SELECTION_KEYS = ("label", "features", "categorical", "exclude", "missing")


def get_input_settings(input_config: InputConfig) -> dict[str, Any]:
    """Return the keys of `input` that a model stores in its settings, such as `weight`."""
    names = [key.name for key in fields(InputConfig) if key.name not in _ROW_SELECTION_KEYS + _COLUMN_SELECTION_KEYS]
    return {name: redact_config(getattr(input_config, name)) for name in names}


def require_feature_limit(n_features: int, uses_row_space: bool = False) -> None:
    if n_features > (MAX_ROW_SPACE_FEATURES if uses_row_space else MAX_FEATURES):
        raise DataError(
            f"There are {n_features:,} features. The limit is {MAX_FEATURES:,}, or {MAX_ROW_SPACE_FEATURES:,} with "
            "fewer fitted rows than features. Select fewer features or categories, or reduce the dimensionality first."
        )


def fit_statistics(
    statistics: SolverStatistics,
    classes: list[Any],
    settings: FitConfig,
    feature_names: Sequence[str],
    eps: np.ndarray,
    sample_rows: RowSampler,
    indicator_slices: Sequence[slice] = (),
    basis: Basis | None = None,
) -> Solution:
    """Solve `statistics` under `settings`, with feature selection if `settings.select` is set.

    `classes` are the labels as displayed to users. `eps` (n_features,) is the machine epsilon of each stored type.
    With a `basis`, `statistics` also covers its terms, and the features have already been selected.
    """
    options = SolverOptions(
        components=settings.components,
        explained=settings.explained,
        shrinkage=settings.shrinkage,
        priors=resolve_priors(settings.priors, classes),
        pooling=settings.pooling,
        scaling=settings.scaling,
        center=settings.center,
        indicator_slices=indicator_slices,
    )
    _require_discrete_labels(statistics, classes)
    _reject_mixed_precision_labels(classes)
    statistics = replace(statistics, labels=tuple(classes))
    if basis:
        assert isinstance(statistics, Statistics)
        input_statistics = select_columns(statistics, np.arange(len(feature_names)))
        reject_label_leakage(input_statistics, options, feature_names, eps, sample_rows)
        penalties = basis.get_feature_penalties(len(feature_names) - len(basis.fill_values))
        all_names = [*feature_names, *basis.get_term_names(feature_names)]
        solution = solve_penalized_discriminant(statistics, options, all_names, penalties, basis.temperatures[-1])
    elif settings.select:
        solution = _solve_with_selection(settings.select, statistics, options, feature_names, eps, sample_rows)
    else:
        solution = solve_discriminant(statistics, options, feature_names, eps, sample_rows)
    return replace(solution, warnings=(*_generate_label_warnings(classes), *solution.warnings))


def _solve_with_selection(
    requested_count: int,
    statistics: SolverStatistics,
    options: SolverOptions,
    feature_names: Sequence[str],
    eps: np.ndarray,
    sample_rows: RowSampler,
) -> Solution:
    """Select up to `requested_count` features by forward selection, and solve for those features only."""
    require_classes(statistics, options)
    steps, skipped_names = select_features_forward(
        statistics, requested_count, feature_names, eps, sample_rows, options.indicator_slices, options.shrinkage != 0
    )
    selected_indices = np.sort([step.column for step in steps])
    with remap_error_columns(selected_indices):
        solution = solve_discriminant(
            select_dense_statistics(statistics, selected_indices, by_class=options.pooling == "equal"),
            replace(options, indicator_slices=()),
            [feature_names[index] for index in selected_indices.tolist()],
            eps[selected_indices],
            lambda: sample_rows()[:, selected_indices],
        )
    warnings = []
    if skipped_names:
        warnings.append(
            f"fit.select skipped {format_names(skipped_names)}: given the selected features, each is constant inside "
            "each class but different between classes, which indicates label leakage."
        )
    if len(steps) < requested_count:
        reason = (
            "on these rows, no other feature can be added" if len(steps) < len(feature_names) else "there are no more"
        )
        warnings.append(f"fit.select chose {format_count(len(steps), 'feature')}, not {requested_count:,}: {reason}.")
    return replace(solution, steps=tuple(steps), warnings=(*warnings, *solution.warnings))


def build_model(
    solution: Solution,
    settings: FitConfig,
    candidate_schema: FeatureSchema,
    label: str,
    labels: pa.Array,
    missing: str = "error",
    fill_values: np.ndarray | None = None,
    basis: Basis | None = None,
) -> Model:
    """Return the Model of `solution`. `fill_values` (n_candidates,) covers all features of `candidate_schema`."""
    eigenvalues = solution.eigenvalues[: solution.discriminant.n_discriminants]
    model_schema = candidate_schema.select_features(solution.selected_indices) if solution.steps else candidate_schema
    if basis:
        n_numeric = len(basis.fill_values)
        fill_values = np.append(basis.fill_values, solution.scatter.mean[n_numeric:])
    return Model(
        basis=basis,
        columns=model_schema.features,
        categorical=model_schema.categorical,
        candidate_schema=candidate_schema.drop_categories() if solution.steps else None,
        label=label,
        labels=labels,
        discriminant=solution.discriminant,
        scatter=solution.scatter,
        eigenvalues=eigenvalues,
        explained_variance_ratio=eigenvalues / solution.eigenvalues.sum(),
        missing=missing,
        fill_values=None if fill_values is None else fill_values[solution.selected_indices],
        settings=redact_config(settings),
        compute_diagnostics=partial(_compute_model_diagnostics, solution, FeatureEncoder(model_schema, basis)),
    )


def _compute_model_diagnostics(solution: Solution, encoder: FeatureEncoder) -> dict[str, Any]:
    diagnostics = compute_diagnostics(solution)
    return diagnostics | {"effects": compute_feature_effects(solution, encoder)} if encoder.basis else diagnostics


def _require_discrete_labels(statistics: SolverStatistics, classes: list[Any]) -> None:
    """Raise DataError if the label appears to be a continuous measurement or an id.

    Many classes of one row are valid, as in face recognition data, if enough rows belong to larger classes.
    """
    n_singletons = int(np.count_nonzero(statistics.row_counts == 1))
    n_rows = int(statistics.row_counts.sum())
    is_id_like = n_singletons > _MAX_SINGLETON_FRACTION * n_rows
    is_continuous = min(n_singletons, len(_get_fractional_labels(classes))) > max(len(classes) / 2, 10)
    if n_singletons < n_rows and (is_id_like or is_continuous):
        raise DataError(
            f"The label has {len(classes):,} classes in {n_rows:,} rows, and {n_singletons:,} of them have one row: "
            "it appears to be a measurement or an id. Choose a label that groups rows, bin this label into ranges, "
            "or exclude the rarest classes."
        )


@np.errstate(over="ignore")
def _reject_mixed_precision_labels(classes: list[Any]) -> None:
    """Raise DataError if one of `classes` equals another class rounded to float32."""
    fractional_labels = _get_fractional_labels(classes)
    for label in sorted(fractional_labels):
        rounded_label = float(np.float32(label))
        if rounded_label != label and rounded_label in fractional_labels:
            raise DataError(
                f"The labels {label!r} and {rounded_label!r} are one number, stored as float64 and as float32. "
                "Store the label in one type."
            )


def _get_fractional_labels(classes: list[Any]) -> set[float]:
    return {label for label in classes if isinstance(label, float) and label % 1 > 0}


def _generate_label_warnings(classes: list[Any]) -> Iterator[str]:
    """Yield warnings for string labels that are equal after normalization, or that may denote a missing label."""
    labels_by_key: dict[str, list[str]] = defaultdict(list)
    for label in classes:
        if isinstance(label, str):
            normalized_label = unicodedata.normalize("NFC", label).strip().casefold()
            labels_by_key[re.sub(r"^(-?\d+)\.0+$", r"\1", normalized_label)].append(label)
    if similar_groups := [labels for labels in labels_by_key.values() if len(labels) > 1]:
        yield (
            f"Labels that differ only in formatting are separate classes: {format_names(similar_groups, 4)}. "
            "Normalize the labels if they denote one class."
        )
    if null_like_labels := [label for key in _NULL_LIKE_LABELS for label in labels_by_key.get(key, ())]:
        yield f"Each of these labels is a class: {format_names(null_like_labels)}. Store a missing label as null."


def resolve_priors(priors: str | dict[str, float], classes: list[Any]) -> np.ndarray | None:
    """Return the unnormalized (n_classes,) `priors` in the order of `classes`, or None for proportional priors."""
    if isinstance(priors, str) or len(classes) < 2:  # The solver reports too few classes.
        return np.ones(len(classes)) if priors == "equal" else None
    prior_by_label = dict(zip(parse_labels(priors, classes), priors.values(), strict=True))
    missing_labels = [label for label in classes if label not in prior_by_label]
    unknown_labels = prior_by_label.keys() - set(classes)
    if missing_labels or unknown_labels or len(prior_by_label) < len(priors):
        message = "fit.priors must name each class once."
        if missing_labels:
            message += f" It is missing {format_names(missing_labels)}."
        if unknown_labels:
            message += f" No fitted row has the label {format_names(unknown_labels)}."
        raise DataError(message)
    return np.array([prior_by_label[label] for label in classes])
