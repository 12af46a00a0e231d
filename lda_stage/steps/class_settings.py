"""Validation and application of the class-dependent settings `input.positive` and `checks.min_metrics`."""

from lda_stage.config import Config
from lda_stage.errors import ConfigError
from lda_stage.features.labels import build_label_array, get_label_values
from lda_stage.features.positive_class import find_positive_index
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.metrics import require_defined_metrics
from lda_stage.fisher.row_statistics import RowStatistics
from lda_stage.fisher.statistics import Statistics
from lda_stage.model import Model


def resolve_class_settings(statistics: Statistics | RowStatistics, read_spec: ReadSpec, config: Config) -> int | None:
    """Validate the settings against the classes of `statistics`, and return the index of input.positive, if set."""
    assert read_spec.label
    if len(statistics.labels) < 2:  # The solver reports that.
        return None
    require_defined_metrics(config.checks.min_metrics or (), len(statistics.labels), "checks.min_metrics")
    if config.input.positive is None:
        return None
    classes = get_label_values(build_label_array(statistics.labels, read_spec.label.type))
    return find_positive_index(config.input.positive, classes, read_spec.class_names.get(read_spec.label.name, ()))


def require_compatible_classes(model: Model, config: Config) -> None:
    """Validate the settings against `model`, which `transform` applies unchanged."""
    require_defined_metrics(config.checks.min_metrics or (), len(model.labels), "checks.min_metrics")
    if config.input.positive is None:
        return
    classes = get_label_values(model.labels)
    positive_index = find_positive_index(config.input.positive, classes, model.class_names.get(model.label, ()))
    if positive_index != model.positive_index:
        fitted_with = "none" if model.positive_index is None else repr(classes[model.positive_index])
        raise ConfigError(
            f"input.positive is {config.input.positive!r}, but the model {model.model_id} was fitted with "
            f"{fitted_with}. Fit it again with that setting, or remove input.positive."
        )


def orient_discriminant(discriminant: Discriminant, positive_index: int | None) -> Discriminant:
    """Return `discriminant` with its first component increasing toward the class `positive_index`, if that is set."""
    if positive_index is None or discriminant.increases_toward(positive_index):
        return discriminant
    return discriminant.reflect_first_component()
