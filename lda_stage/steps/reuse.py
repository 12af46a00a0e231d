"""The decision to publish the reference model again instead of the new fit (`fit.keep_within`)."""

import logging
from dataclasses import asdict
from typing import Any

from lda_stage.config.schema import FitConfig, InputConfig
from lda_stage.features.labels import get_label_values
from lda_stage.fisher.agreement import estimate_disagreement
from lda_stage.fisher.compact import has_equal_statistics
from lda_stage.fisher.comparison import compute_discordance, compute_score_moments
from lda_stage.fitting import get_input_settings
from lda_stage.model import Model
from lda_stage.output.manifest import ModelComparison
from lda_stage.steps.checks import exceeds_limit
from lda_stage.steps.reference import map_reference_features

log = logging.getLogger(__name__)

MAX_DISAGREEMENT = 0.1  # fraction of all rows that a reused model may classify differently from the new fit
MAX_CLASS_DISAGREEMENT = 0.25  # the same for the rows of any one class
# These keys relate a fit to its reference. Every other key of `fit`, including any added later, must be equal.
_COMPARISON_KEYS = ("reference", "align", "keep_within")


def should_reuse(reference: Model, new_model: Model, comparison: ModelComparison, keep_within: float | None) -> bool:
    """Return whether `reference` is published instead of `new_model`, and log the reason."""
    if keep_within is None:
        return _is_aligned_refit(reference, new_model, comparison)
    if reason := _find_replacement_reason(reference, new_model, comparison, keep_within):
        log.info("The model is new: %s.", reason)
        return False
    log.info("The model %s is reused: the drift of the new fit is %.3g.", reference.model_id, comparison.drift)
    return True


def _is_aligned_refit(reference: Model, new_model: Model, comparison: ModelComparison) -> bool:
    """Detect a fit that was aligned with an identical fit.

    Alignment changes its low-order bits, and therefore its `model_id`.
    """
    if not new_model.settings["align"] or exceeds_limit(comparison.drift, 0):
        return False
    if _find_changed_settings(reference, new_model) or new_model.labels != reference.labels:
        return False
    return has_equal_statistics(new_model.scatter, reference.scatter)


def _find_replacement_reason(
    reference: Model, new_model: Model, comparison: ModelComparison, keep_within: float
) -> str | None:
    if changed_settings := _find_changed_settings(reference, new_model):
        return f"the reference was fitted with another {changed_settings[0]}"
    labels = get_label_values(new_model.labels)
    if labels != get_label_values(reference.labels):
        return "the classes have changed"
    mapped_reference = map_reference_features(reference, new_model.encoder)
    if mapped_reference is None or reference.n_components != new_model.n_components:
        return "the features or the number of components have changed"
    if exceeds_limit(comparison.drift, keep_within):
        return f"the drift is {comparison.drift:.3g}, and fit.keep_within is {keep_within:g}"

    # checks.max_drift compares the scored rows with the published model's fitted rows, which must not be outdated.
    current_moments = compute_score_moments(mapped_reference, new_model.scatter)
    original_moments = compute_score_moments(reference.discriminant, reference.scatter)
    row_drift = float(compute_discordance(current_moments, original_moments).max())
    if exceeds_limit(row_drift, keep_within):
        return f"the drift of the fitted rows is {row_drift:.3g}, and fit.keep_within is {keep_within:g}"

    disagreement = estimate_disagreement(new_model.discriminant, mapped_reference, new_model.scatter)
    if disagreement.overall_fraction > MAX_DISAGREEMENT:
        return f"the reference predicts another class for about {disagreement.overall_fraction:.0%} of the rows"
    if disagreement.max_class_fraction > MAX_CLASS_DISAGREEMENT:
        return (
            f"the reference predicts another class for about {disagreement.max_class_fraction:.0%} of the rows "
            f"of class {labels[disagreement.class_index]!r}"
        )
    return None


def _find_changed_settings(reference: Model, new_model: Model) -> list[str]:
    reference_settings = _collect_settings(reference)
    return [key for key, value in _collect_settings(new_model).items() if value != reference_settings.get(key)]


def _collect_settings(model: Model) -> dict[str, Any]:
    """Return the settings of a fit by config key. A key that an earlier release did not store has its default."""
    fit_settings = asdict(FitConfig()) | model.settings
    input_settings = get_input_settings(InputConfig()) | fit_settings.pop("input", {})
    input_settings["label"] = model.label
    input_settings["missing"] = model.missing
    # These are the candidates of fit.select, which a hold-out without an id hashes.
    input_settings["features"] = model.candidate_schema
    fit_settings["where"] = bool(fit_settings["where"])  # the predicate may name other dates in each run
    settings = {f"fit.{key}": value for key, value in fit_settings.items() if key not in _COMPARISON_KEYS}
    settings["list of ClassLabel names"] = model.class_names  # they define what the integer codes mean
    return settings | {f"input.{key}": value for key, value in input_settings.items()}
