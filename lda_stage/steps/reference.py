"""The reference model, with which fit.align, fit.keep_within and the checks compare a new model."""

import logging
from dataclasses import replace
from typing import Any

from lda_stage.config import Config
from lda_stage.errors import DataError, format_names
from lda_stage.features.encoder import FeatureEncoder
from lda_stage.features.labels import get_label_values
from lda_stage.features.numeric import get_element_names
from lda_stage.features.schema import FeatureSchema
from lda_stage.filesystem import parse_path
from lda_stage.fisher import comparison
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.solver import Solution
from lda_stage.model import Model
from lda_stage.output.directory import OutputDirectory
from lda_stage.output.lookup import find_run
from lda_stage.output.manifest import ModelComparison
from lda_stage.output.model_files import read_model
from lda_stage.output.runs import RunDirectory
from lda_stage.steps.checks import allows_class_change
from lda_stage.steps.class_codes import recode_model

log = logging.getLogger(__name__)


def depends_on_reference(config: Config) -> bool:
    return uses_reference_in_fit(config) or config.checks.max_drift is not None or bool(config.checks.same_classes)


def uses_reference_in_fit(config: Config) -> bool:
    return config.fit.align or config.fit.keep_within is not None or config.reuses_reference_basis


def load_reference(config: Config, output: OutputDirectory, warn_if_absent: bool = False) -> Model | None:
    """Return the model at fit.reference, or by default the `fitted` model of `output`, or None before the first fit.

    A model that fit.reference names must exist, or a mistyped path would disable the checks.
    """
    if config.fit.reference:
        reference_path = parse_path(config.fit.reference, config.output.storage_options)
        if output.state.history or not output.path.contains(reference_path):
            try:
                return read_model(find_run(reference_path))
            except DataError as error:
                raise DataError(f"fit.reference: {error}") from None
    elif output.state.fitted:
        try:
            return read_model(RunDirectory(output.path, output.state.fitted).path)
        except DataError as error:
            if depends_on_reference(config):
                raise DataError(
                    f"{error} That model is the reference: run once without fit.align, fit.keep_within, "
                    "checks.max_drift and checks.same_classes."
                ) from None
            log.warning("The last model is corrupt, so the new model is not compared with it.")
    if warn_if_absent and depends_on_reference(config):
        log.warning("There is no reference yet, so this fit is not compared with a reference.")
    return None


def map_reference_features(reference: Model, encoder: FeatureEncoder) -> Discriminant | None:
    """Return the reference's discriminant over the features of `encoder`, or None if the columns or bases differ.

    A category that the reference does not contain, and the infrequent category, have the reference's scores for an
    unseen value.
    """
    feature_schema = encoder.schema
    if (encoder.basis and encoder.basis.digest) != (reference.basis and reference.basis.digest):
        return None
    if _get_comparable_names(feature_schema) != _get_comparable_names(reference.feature_schema):
        return None
    reference_index_by_name = {name: j for j, name in reversed(list(enumerate(reference.features)))}
    reference_indices = [reference_index_by_name.get(name, 0) for name in encoder.feature_names]
    center = reference.center[reference_indices]
    projection = reference.projection[reference_indices]
    reference_columns = {
        column.name: (column, lookup) for column, lookup in zip(reference.categorical, reference.lookups, strict=True)
    }
    for column, indicator_slice in zip(feature_schema.categorical, feature_schema.indicator_slices, strict=True):
        if column.selected_indices:
            continue
        reference_column, lookup = reference_columns[column.name]
        lookup_indices = list(reference_column.get_category_indices(column.category_keys))
        if column.has_infrequent:
            lookup_indices.append(-1)
        projection[indicator_slice] = lookup[lookup_indices]
        center[indicator_slice] = 0  # lookups are already centered
    return replace(reference.discriminant, center=center, projection=projection)


def _get_comparable_names(feature_schema: FeatureSchema) -> set[str]:
    """Return a set of names that is equal for two schemas exactly if their models can be compared."""
    names = set(get_element_names(feature_schema.features))
    names.update(f"{name} = {derivation.sql}" for name, derivation in feature_schema.derivations.items())
    for column in feature_schema.categorical:
        names.update(column.indicator_names if column.selected_indices else [f"{column.name}=*"])
        if column.selected_indices and len(column.values) in column.selected_indices:
            # The infrequent category is selected, and its meaning depends on all other categories.
            frequent_names = replace(column, selected_indices=None).indicator_names[:-1]
            names.update(f"{name} (frequent category)" for name in frequent_names)
    return names


def align_to_reference(
    solution: Solution, encoder: FeatureEncoder, reference: Model, allow_translation: bool
) -> Discriminant | None:
    """Return the discriminant of `solution` aligned with `reference`, or None if their features differ."""
    mapped_reference = map_reference_features(reference, encoder)
    if mapped_reference is None:
        log.warning("fit.align is skipped: the reference has different features or a different basis.")
        return None
    return comparison.align_components(solution.discriminant, mapped_reference, solution.scatter, allow_translation)


def compare_models(model: Model, reference: Model | None, config: Config) -> ModelComparison | None:
    """Return the drift and the class changes of `model` from `reference`."""
    if reference is None:
        return None
    reference_id = reference.model_id
    reference = recode_model(reference, model.class_names)
    if changed_features := _get_comparable_names(model.feature_schema) ^ _get_comparable_names(
        reference.feature_schema
    ):
        log.warning("The features differ from the reference's: %s.", format_names(sorted(changed_features)))
    fractions = _compute_class_fractions(model)
    reference_fractions = _compute_class_fractions(reference)
    added_classes = sorted(map(str, fractions.keys() - reference_fractions.keys()))
    removed_classes = sorted(map(str, reference_fractions.keys() - fractions.keys()))
    all_fractions = fractions | reference_fractions
    changed_fraction = max(
        (all_fractions[label] for label in fractions.keys() ^ reference_fractions.keys()), default=0.0
    )

    mapped_reference = map_reference_features(reference, model.encoder)
    if model.n_components != reference.n_components:
        log.warning(
            "The number of components is %d; the reference's is %d.", model.n_components, reference.n_components
        )
        if not (
            allows_class_change(config.checks.same_classes, changed_fraction) and _follows_class_count(model, reference)
        ):
            mapped_reference = None
    if mapped_reference is None:
        return ModelComparison(reference_id, 1.0, False, added_classes, removed_classes, None, changed_fraction)

    common_count = min(model.n_components, reference.n_components)
    drifts = comparison.compute_drifts(
        model.discriminant.truncate_components(common_count),
        mapped_reference.truncate_components(common_count),
        model.scatter,
    )
    drift = float(drifts.max())
    could_align = not (model.settings["align"] or config.fit.align)
    if could_align and drift > 0.5:
        log.warning(
            "The components are reflected or rotated relative to the reference. "
            "Retrain downstream models, or set fit.align."
        )
    return ModelComparison(
        reference_id, drift, could_align, added_classes, removed_classes, int(drifts.argmax()) + 1, changed_fraction
    )


def _follows_class_count(model: Model, reference: Model) -> bool:
    """Return whether added or removed classes, rather than a setting, explain the different component counts."""
    if any(model.settings[key] != reference.settings[key] for key in ("components", "explained")):
        return False
    class_count_change = len(model.labels) - len(reference.labels)
    component_count_change = model.n_components - reference.n_components
    return min(class_count_change, 0) <= component_count_change <= max(class_count_change, 0)


def _compute_class_fractions(model: Model) -> dict[Any, float]:
    counts = model.scatter.counts
    return dict(zip(get_label_values(model.labels), (counts / counts.sum()).tolist(), strict=True))
