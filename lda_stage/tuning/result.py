"""The result of `tune`: the score of each setting, and the selection of the recommended setting."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lda_stage.config.metric_names import MetricName
from lda_stage.errors import DataError, format_names
from lda_stage.tuning.folds import Folds
from lda_stage.tuning.grid import BASIS_NAMES, BasisName, Grid, Shrinkage
from lda_stage.tuning.scoring import MetricEvaluator, orient_score
from lda_stage.tuning.trials import Candidate, CandidateResult, FitFailure

_MIN_RECALL_LOSS = 0.4  # A note names the classes whose recall the best component count lowers by this much,
_MIN_NOTED_CLASS_ROWS = 10  # if they have this many rows.


@dataclass(frozen=True)
class Setting:
    """One point of the grid. The field names are JSON keys."""

    shrinkage: Shrinkage
    components: int
    accuracy: float | None = None
    standard_error: float | None = None  # of `score`
    error: str | None = None  # the reason why this setting cannot be fitted
    score: float | None = None  # the value of `Tuning.metric`
    basis: BasisName = "linear"

    @property
    def formatted_shrinkage(self) -> str:
        return str(self.shrinkage).removesuffix(".0")


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`. The field names are JSON keys."""

    baseline: float  # the accuracy of always predicting the majority class
    grid: list[Setting]
    best: Setting
    lines: str  # the YAML that applies `best` to a config
    label: str
    folds: int
    folds_by: str  # a description of the fold assignment key
    rows: int  # the number of rows in all folds
    classified: int  # the number of rows that were sampled and classified
    notes: list[str]
    metric: MetricName
    baseline_score: float  # the value of `metric` for a classifier that uses only the class weights

    @property
    def highest(self) -> Setting:
        """The setting with the best score, which for a loss is the lowest."""
        return _find_top_setting(self.grid, self.metric)

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints. A setting has the key `error` only if it failed."""
        return asdict(
            self, dict_factory=lambda items: {key: value for key, value in items if key != "error" or value is not None}
        )

    def html(self) -> str:
        """Return the HTML page that `-o` writes."""
        from lda_stage.tuning.rendering import render_page

        return render_page(self)

    def __str__(self) -> str:
        from lda_stage.tuning.rendering import render_text

        return render_text(self)


def summarize_trials(
    grid: Grid, component_counts: list[int], results: Mapping[Candidate, CandidateResult], evaluator: MetricEvaluator
) -> tuple[list[Setting], dict[Setting, np.ndarray]]:
    """Return the grid's settings, and the (n_classes,) recalls of the fitted settings.

    Raise DataError if every fit failed.

    `component_counts`, which the trials evaluated, extend to an upper bound. The reported counts stop at the number
    of components that the trials of each basis produced.
    """
    found_counts: dict[BasisName, int] = {}
    for (basis, _), result in results.items():
        for trial in () if isinstance(result, FitFailure) else result:
            found_counts[basis] = max(found_counts.get(basis, 0), trial.n_separating_components)
    settings = []
    recalls = {}
    for (basis, shrinkage), result in results.items():
        reported_counts = grid.list_component_counts(found_counts.get(basis, component_counts[-1]))
        if isinstance(result, FitFailure):
            settings += [Setting(shrinkage, count, error=result.message, basis=basis) for count in reported_counts]
            continue
        estimate = evaluator.estimate_metric([trial.totals for trial in result])
        max_components = max(trial.max_components for trial in result)
        for count in reported_counts:
            if count > max_components:
                error = f"The classes and the independent features allow at most {max_components:,} components."
                settings.append(Setting(shrinkage, count, error=error, basis=basis))
                continue
            index = bisect_left(component_counts, count)
            setting = Setting(
                shrinkage,
                count,
                accuracy=float(estimate.accuracies[index]),
                standard_error=float(estimate.standard_errors[index]),
                score=float(estimate.scores[index]),
                basis=basis,
            )
            settings.append(setting)
            recalls[setting] = estimate.recalls[index]
    if not recalls:
        raise DataError(f"No setting can be fitted. {settings[-1].error}")
    return settings, recalls


def _get_complexity(setting: Setting) -> tuple[int, int]:
    return BASIS_NAMES.index(setting.basis), setting.components


def _find_top_setting(settings: list[Setting], metric: MetricName) -> Setting:
    """Return the setting with the best score. Break ties by model complexity, then by lowest shrinkage."""
    fitted_settings = (setting for setting in settings if not setting.error)
    return min(fitted_settings, key=lambda setting: (-orient_score(setting.score, metric), _get_complexity(setting)))


def select_best_setting(settings: list[Setting], metric: MetricName) -> Setting:
    """Return the simplest basis, and then the fewest components, within one standard error of the best score."""
    top_setting = _find_top_setting(settings, metric)
    threshold = orient_score(top_setting.score, metric) - (top_setting.standard_error or 0)
    candidates = [
        setting for setting in settings if not setting.error and orient_score(setting.score, metric) >= threshold
    ]
    return min(candidates, key=lambda setting: (_get_complexity(setting), -orient_score(setting.score, metric)))


def format_config_lines(setting: Setting, resets_explained: bool, sets_basis: bool) -> str:
    """Return the YAML that applies `setting`. If `resets_explained`, the YAML also sets fit.explained to null."""
    lines = ["fit:", f"  components: {setting.components}", f"  shrinkage: {setting.formatted_shrinkage}"]
    if sets_basis:
        lines.append(f"  basis: {setting.basis}")
    if resets_explained:
        lines.append("  explained: null")
    return "\n".join(lines)


def build_recall_notes(best: Setting, recalls: Mapping[Setting, np.ndarray], folds: Folds) -> list[str]:
    """Return a note if the components that `best` omits are required to recognize some classes."""
    comparable_settings = (
        setting for setting in recalls if (setting.basis, setting.shrinkage) == (best.basis, best.shrinkage)
    )
    widest_setting = max(comparable_settings, key=lambda setting: setting.components)
    is_lost = (recalls[widest_setting] - recalls[best] >= _MIN_RECALL_LOSS) & (
        folds.class_row_counts >= _MIN_NOTED_CLASS_ROWS
    )
    if not is_lost.any():
        return []
    names = format_names([folds.class_names[index] for index in np.flatnonzero(is_lost)])
    return [
        f"The best setting lowers the recall of {names} to {recalls[best][is_lost].mean():.0%}, from "
        f"{recalls[widest_setting][is_lost].mean():.0%} with {widest_setting.components:,} components. "
        "Use more components if those rows matter."
    ]


def build_baseline_notes(settings: list[Setting], metric: MetricName, baseline_score: float) -> list[str]:
    """Return a note unless the best score of `settings` is two standard errors better than `baseline_score`."""
    top_setting = _find_top_setting(settings, metric)
    margin = orient_score(top_setting.score, metric) - orient_score(baseline_score, metric)
    if margin > 2 * (top_setting.standard_error or 0):
        return []
    return [f"No setting is clearly better than the baseline, so {metric} is a poor criterion for selecting one."]
