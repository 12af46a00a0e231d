"""The entries of manifest.json that checks.validate_partitions and checks.max_unseen evaluate."""

from typing import Literal

from msgspec import Struct

from lda_stage.validation.layout import Statistic

# The partitions that were accepted earlier, the model's stored baseline, all other partitions, or too few for any.
type BaselineSource = Literal["accepted", "model", "others", "none"]


class PartitionDeviation(Struct, frozen=True):
    statistic: Statistic
    column: str | None  # None for the row count
    value: float
    baseline_minimum: float
    baseline_maximum: float
    score: float  # the distance from the baseline divided by the tolerance, so above 1 for a failure


class PartitionResult(Struct, frozen=True):
    partition: str
    status: Literal["passed", "rejected", "overridden"]  # the last by checks.accept_partitions
    sample_size: int
    deviations: tuple[PartitionDeviation, ...]  # the worst column of each failed statistic, or else the worst of all


class ValidationRecord(Struct, frozen=True):
    baseline: BaselineSource
    partitions: tuple[PartitionResult, ...]  # the new or changed partitions
    accepted: tuple[str, ...]  # the fingerprints of the partitions that require no validation, oldest acceptance first


class UnseenFractions(Struct, frozen=True):
    """The weighted fractions of rows whose value in one column is not among the model's categories."""

    scored: float
    fitted: float
