"""Every config key, with its type and default. docs/config.md describes each.

msgspec validates values against these types. Each description completes the error message "KEY must be ...".
"""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from lda_stage.config.metric_names import METRIC_NAMES, MetricName
from lda_stage.redaction import REDACTED, find_secrets, redact_url

String = Annotated[str, Meta(pattern="^[^\0]*$", description="a single string")]
StringList = Annotated[
    tuple[String, ...], Meta(description="a name or a list of names (quote any that contains a colon or is named null)")
]
NonNegativeInteger = Annotated[int, Meta(ge=0, description="an integer of at least 0")]
PositiveInteger = Annotated[int, Meta(ge=1, description="an integer of at least 1")]
UnitInterval = Annotated[float, Meta(ge=0, le=1, description="a number from 0 up to 1, such as 0.25")]
OpenUnitInterval = Annotated[float, Meta(gt=0, lt=1, description="a number above 0 and below 1, such as 0.25")]
Boolean = Annotated[bool, Meta(description="true or false")]
Probabilities = Annotated[
    dict[str, Annotated[float, Meta(gt=0)]],
    Meta(description="a mapping from labels to probabilities above 0 that sum to 1"),
]
MetricLimits = Annotated[
    dict[MetricName, Annotated[float, Meta(ge=0)]],
    Meta(description=f"a mapping such as {{roc_auc: 0.8}}, from {' or '.join(METRIC_NAMES)} to numbers of at least 0"),
]
Size = Annotated[
    str, Meta(pattern=r"^(?=.*[1-9])\d+(\.\d+)? *([kKmMgGtT]i?)?[bB]?$", description="a size, such as 4GiB or 500MB")
]
SizeOrZero = Annotated[
    str, Meta(pattern=r"^\d+(\.\d+)? *([kKmMgGtT]i?)?[bB]?$", description="a size, such as 20GiB, or 0")
]
Scheduler = Annotated[
    str,
    Meta(
        pattern=r"^(threads|processes|\w+://\S+|[^\s/]+:\d+)$",
        description="threads or processes, or a Dask scheduler's address, such as tcp://host:8786",
    ),
]
Properties = Annotated[
    dict[str, str | dict[str, Any]], Meta(description="a mapping of the catalog's properties, such as {name: default}")
]
Expressions = Annotated[
    dict[String, String], Meta(description="a mapping from names to SQL expressions, such as {ratio: price / area}")
]
StorageOptions = Annotated[dict[str, Any], Meta(description="a mapping of fsspec options")]


@dataclass(frozen=True)
class InputConfig:
    path: StringList = ()
    table: String | None = None
    catalog: Properties = field(default_factory=dict, repr=False)
    version: NonNegativeInteger | None = None
    label: String | None = None
    positive: String | None = None
    derived: Expressions = field(default_factory=dict)
    features: StringList = ()
    categorical: StringList = ()
    max_categories: Annotated[int, Meta(ge=2, description="an integer of at least 2")] = 100
    exclude: StringList = ()
    weight: String | None = None
    where: String | None = None
    missing: Literal["error", "skip", "mean"] | None = None
    storage_options: StorageOptions = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class HoldoutConfig:
    share: OpenUnitInterval
    by: String | None = None


@dataclass(frozen=True)
class FitConfig:
    where: String | None = None
    holdout: HoldoutConfig | None = None
    basis: Literal["linear", "spline", "rbf"] = "linear"
    knots: Literal["auto"] | Annotated[int, Meta(ge=2, description="an integer of at least 2")] = "auto"
    centers: PositiveInteger = 512
    select: PositiveInteger | None = None
    components: PositiveInteger | None = None
    explained: Annotated[float, Meta(gt=0, le=1, description="a number above 0 up to 1, such as 0.25")] | None = None
    extra_components: NonNegativeInteger = 0
    shrinkage: Literal["auto"] | UnitInterval = 0.0
    priors: Literal["proportional", "equal"] | Probabilities = "proportional"
    pooling: Literal["by_size", "equal"] = "by_size"
    scaling: Literal["whiten", "unbiased", "unit", "unit_standardized"] = "whiten"
    center: Boolean = True
    precision: Literal["auto", "float64"] = "auto"
    reference: String | None = None
    align: Boolean = False
    keep_within: UnitInterval | None = None


@dataclass(frozen=True)
class OutputConfig:
    path: String
    keep: StringList | None = None
    prefix: String = "ld"
    layout: Literal["columns", "vector"] = "columns"
    dtype: Literal["float64", "float32"] = "float64"
    compression: Literal["snappy", "zstd", "gzip", "lz4", "brotli", "none"] = "snappy"
    predict: Boolean = False
    report: Boolean = False
    keep_runs: PositiveInteger = 3
    cache: String | None = None
    storage_options: StorageOptions = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class ChecksConfig:
    min_rows: NonNegativeInteger | None = None
    min_partitions: NonNegativeInteger | None = None
    max_incomplete: UnitInterval | None = None
    min_accuracy: UnitInterval | None = None
    min_metrics: MetricLimits | None = None
    max_drift: UnitInterval | None = None
    same_classes: Boolean | OpenUnitInterval = False
    max_unseen: UnitInterval = 0.5
    validate_partitions: Boolean = False
    accept_partitions: StringList = ()


@dataclass(frozen=True)
class ComputeConfig:
    scheduler: Scheduler = "threads"
    workers: PositiveInteger | None = None
    memory: Size | None = None
    spill: SizeOrZero | None = None

    @property
    def memory_bytes(self) -> int | None:
        return _parse_size(self.memory)

    @property
    def spill_bytes(self) -> int | None:
        return _parse_size(self.spill)


def _parse_size(size: str | None) -> int | None:
    """Return the number of bytes in a `size` such as "4GiB" or "500MB"."""
    if size is None:
        return None
    number = size.lower().rstrip("kmgtib ")
    unit = size.lower().removeprefix(number).strip("b ")
    base = 1024 if "i" in unit else 1000
    exponent = " kmgt".index(unit[:1])
    return int(float(number) * base**exponent)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A job for lda-stage."""

    input: InputConfig
    fit: FitConfig = FitConfig()
    output: OutputConfig
    checks: ChecksConfig = ChecksConfig()
    compute: ComputeConfig = ComputeConfig()

    @property
    def reuses_reference_basis(self) -> bool:
        """Whether a fit reuses the basis of the reference, without which the scores of the two cannot be compared."""
        compares_scores = self.fit.align or self.fit.keep_within is not None or self.checks.max_drift is not None
        return self.fit.basis != "linear" and compares_scores

    @property
    def secrets(self) -> list[str]:
        urls = [self.input.path, self.fit.reference, self.output.path, self.output.cache, self.compute.scheduler]
        options = [self.input.catalog, self.input.storage_options, self.output.storage_options]
        return list(find_secrets([urls, options]))


def get_section_type(config_field: Field[Any]) -> Any:
    """Return the dataclass of `config_field` if it is a section, or None if it is a single value."""
    return next(filter(is_dataclass, (config_field.type, *get_args(config_field.type))), None)


def iterate_keys(section_type: type = Config, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """Yield the dotted name and the field of each key in `section_type` and its subsections."""
    for config_field in fields(section_type):
        if subsection_type := get_section_type(config_field):
            yield from iterate_keys(subsection_type, f"{prefix}{config_field.name}.")
        else:
            yield prefix + config_field.name, config_field


def redact_config(value: Any) -> Any:
    """Return `value`, a config or a part of one, as JSON-compatible data without secrets."""
    if is_dataclass(value):
        redacted_mapping = {}
        for config_field in fields(value):
            child = getattr(value, config_field.name)
            redacted_mapping[config_field.name] = (
                redact_config(child) if config_field.repr else dict.fromkeys(child, REDACTED)
            )
        return redacted_mapping
    if isinstance(value, dict):
        return {name: redact_config(child) for name, child in value.items()}
    if isinstance(value, tuple | list):
        return [redact_config(child) for child in value]
    return redact_url(value) if isinstance(value, str) else value
