"""The grid of settings that `tune` evaluates, and the parser of its options."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal, cast, get_args

from lda_stage.config import Config
from lda_stage.config.metric_names import METRIC_NAMES, MetricName
from lda_stage.config.schema import FitConfig
from lda_stage.config.values import parse_value
from lda_stage.errors import ConfigError
from lda_stage.steps.memory import MAX_FOLDS

BasisName = Literal["linear", "spline", "rbf"]
Shrinkage = float | Literal["auto"]
GridValues = str | float | Iterable[str | float] | None  # a string may list several values, as in "0,0.1,auto"
ComponentSearch = Literal["explicit", "geometric", "all"]

BASIS_NAMES: tuple[BasisName, ...] = get_args(BasisName)  # Each basis contains the preceding bases.

_DEFAULT_FOLD_COUNT = 5
_DEFAULT_SHRINKAGES: tuple[Shrinkage, ...] = (0.0, 0.01, 0.1, 0.3, 0.7, "auto")
_MAX_SHRINKAGE_COUNT = 200
_GEOMETRIC_COMPONENT_COUNTS = (*range(1, 5), *(factor << power for power in range(1, 15) for factor in (3, 4)))
_MAX_EXHAUSTIVE_COMPONENTS = 12  # up to this limit, the geometric search evaluates every count
_FIT_FIELDS = {field.name: field for field in fields(FitConfig)}


@dataclass(frozen=True)
class Grid:
    n_folds: int  # 0 if `leave_out` is set
    leave_out: str | None
    shrinkages: tuple[Shrinkage, ...]
    requested_components: tuple[int, ...]
    component_search: ComponentSearch  # the counts to evaluate in addition to `requested_components`
    bases: tuple[BasisName, ...]  # in the order of BASIS_NAMES
    metric: MetricName | Literal["auto"]

    @property
    def has_expansion(self) -> bool:
        return self.bases != ("linear",)

    def list_component_counts(self, max_components: int) -> list[int]:
        """Return the sorted component counts to evaluate. Only an explicit search can exceed `max_components`."""
        if self.component_search == "explicit":
            return sorted(self.requested_components)
        is_exhaustive = self.component_search == "all" or max_components <= _MAX_EXHAUSTIVE_COMPONENTS
        candidates = range(1, max_components) if is_exhaustive else _GEOMETRIC_COMPONENT_COUNTS
        smaller_counts = {count for count in (*candidates, *self.requested_components) if count < max_components}
        return [*sorted(smaller_counts), max_components]


def parse_grid(
    config: Config,
    folds: int | str | None,
    leave_out: str | None,
    shrinkage: GridValues,
    components: GridValues,
    basis: GridValues,
    metric: str,
) -> Grid:
    """Validate the options of `tune` and return their grid. The defaults include the values of `config.fit`."""
    if leave_out is not None and folds is not None:
        raise ConfigError("--folds and --leave-out are mutually exclusive. Remove one of the two options.")
    if leave_out == config.input.label:
        raise ConfigError(
            f"--leave-out is the label, {leave_out!r}, so each fold's class would be missing from its training rows. "
            "Set it to a grouping column, such as a site or a day."
        )
    n_folds = _parse_fold_count(folds) if leave_out is None else 0
    shrinkages = _parse_shrinkages(shrinkage, config.fit.shrinkage)
    requested_components, component_search = _parse_components(components, config.fit.components)
    bases = tuple(sorted(_parse_values("basis", basis), key=BASIS_NAMES.index)) or (config.fit.basis,)
    return Grid(n_folds, leave_out, shrinkages, requested_components, component_search, bases, _parse_metric(metric))


def _parse_components(raw_values: GridValues, configured_count: int | None) -> tuple[tuple[int, ...], ComponentSearch]:
    if raw_values is None:
        return (configured_count,) if configured_count else (), "geometric"
    if isinstance(raw_values, str) and raw_values.strip().lower() == "all":
        return (), "all"
    return _parse_values("components", raw_values), "explicit"


def _parse_metric(metric: str) -> MetricName | Literal["auto"]:
    if metric == "auto":
        return "auto"
    if metric not in METRIC_NAMES:
        raise ConfigError(f"--metric must be one of auto, {', '.join(METRIC_NAMES)}; found {metric!r:.80}.")
    return cast(MetricName, metric)


def _parse_fold_count(folds: int | str | None) -> int:
    if folds is None:
        return _DEFAULT_FOLD_COUNT
    digits = str(folds).strip()
    if not digits.isdecimal() or not 2 <= float(digits) <= MAX_FOLDS:  # `int` rejects very long strings
        raise ConfigError(f"--folds must be an integer from 2 to {MAX_FOLDS:,}; found {folds!r:.80}.")
    return int(digits)


def _parse_shrinkages(raw_values: GridValues, configured_shrinkage: Shrinkage) -> tuple[Shrinkage, ...]:
    """Return the distinct values of --shrinkage in ascending order, with "auto" last."""
    shrinkages = set(_parse_values("shrinkage", raw_values) or (*_DEFAULT_SHRINKAGES, configured_shrinkage))
    if len(shrinkages) > _MAX_SHRINKAGE_COUNT:
        raise ConfigError(
            f"--shrinkage has {len(shrinkages):,} values, but the limit is {_MAX_SHRINKAGE_COUNT}. Use a coarser grid."
        )
    return tuple(sorted(shrinkages, key=lambda shrinkage: 2 if shrinkage == "auto" else shrinkage))


def _parse_values(option_name: str, raw_values: GridValues) -> tuple[Any, ...]:
    """Return the distinct `raw_values`, each validated like the config key `fit.<option_name>`."""
    if raw_values is None:
        return ()
    if isinstance(raw_values, str):
        raw_values = raw_values.strip("[] ").replace(",", " ").split()
    items = list(raw_values) if isinstance(raw_values, Iterable) else [raw_values]
    if not items:
        raise ConfigError(f"--{option_name} is empty. Pass comma-separated values, or omit the option.")
    field = _FIT_FIELDS[option_name]
    return tuple(dict.fromkeys(parse_value(field, item, f"Each value of --{option_name}") for item in items))
