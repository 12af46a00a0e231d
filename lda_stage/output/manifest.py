"""The schema of manifest.json, which describes a run.

A field that an earlier release did not write requires a default.
"""

from typing import Any

import msgspec
from msgspec import Struct, field

from lda_stage.dataset.fragments import SourceInfo
from lda_stage.features.batches import RowCounts
from lda_stage.filesystem import StoragePath
from lda_stage.output.provenance import InputPattern
from lda_stage.output.row_predicate import RowPredicate
from lda_stage.output.runs import get_file_sizes
from lda_stage.output.validation_record import UnseenFractions, ValidationRecord


class InputSummary(Struct, frozen=True):
    fingerprint: str  # a hash of the file identities and the residual row predicates
    files: int
    bytes: int
    partitions: int  # the number of partitions that have rows


class Accuracy(Struct, frozen=True):
    fitted: float | None = None
    held_out: float | None = None


class ClassificationMetrics(Struct, frozen=True):
    """The metrics of each split by name, or None for a split without labelled rows."""

    fitted: dict[str, float | None] | None = None
    held_out: dict[str, float | None] | None = None


class TaskCounts(Struct, frozen=True):
    total: int
    accumulated: int  # the number of tasks that read their rows in pass 1
    transformed: int


class ModelComparison(Struct, frozen=True):
    """The comparison of the newly fitted model with the reference model, even if the run retained the reference."""

    model_id: str
    drift: float
    could_align: bool
    classes_added: list[str]
    classes_removed: list[str]
    # The 1-based index of the component with the largest drift, or None if the models are not comparable.
    component: int | None = field(default=None, name="axis")
    # The largest fraction of a model's rows that belongs to one added or removed class.
    changed_fraction: float = field(default=1.0, name="changed_share")


class ScoreDrift(Struct, frozen=True):
    """The drift of the written scores relative to the scores of the rows that the model was fitted on."""

    drift: float
    component: int | None = field(name="axis")  # None if no row has scores


class Part(Struct, frozen=True):
    path: str  # relative to the run directory
    rows: int
    bytes: int
    modified: float = 0.0
    origin: str = ""  # the id of the earlier run that wrote this part, if it was reused

    @property
    def directory(self) -> str:
        """The partition directory, relative to `data`."""
        return "/".join(self.path.split("/")[1:-1])


class Coverage(Struct, frozen=True):
    """The input that a run read, which `export` requires in addition to the parts.

    Directories are relative to `data`.
    """

    empty: tuple[str, ...]  # the directories that were read and produced no rows
    # For each directory in which input.where excluded rows, the predicates of all its partitions.
    filtered: dict[str, tuple[RowPredicate, ...]] = field(name="cut")
    key_types: dict[str, str]  # the partition key types that a Delta or Iceberg table declares
    input_patterns: tuple[InputPattern, ...] = ()  # release 0.2.0 did not record them
    excluded: tuple[str, ...] = ()  # directories that the input has, and that input.where excludes entirely


class RunMetrics(Struct, frozen=True, kw_only=True):
    """The measurements that the checks evaluate. They are known before the run's files are complete."""

    command: str = field(name="verb")
    source: SourceInfo = field(default_factory=SourceInfo)
    input: InputSummary
    rows: RowCounts
    accuracy: Accuracy
    classification: ClassificationMetrics = field(default=ClassificationMetrics(), name="metrics")
    tasks: TaskCounts
    reference: ModelComparison | None
    model: str = "new"  # "new" or "kept"
    first_pass: RowCounts | None = None  # pass 1 skips the partitions that fit.where excludes
    scores: ScoreDrift | None = None
    failures: tuple[str, ...] = ()  # the failed checks; it is empty except in OUTPUT/rejected
    missing: str | None = None  # the input.missing policy that was applied
    # The number of rows with a missing value, by column.
    missing_counts: dict[str, int] = field(default_factory=dict, name="gaps")
    # The number of rows whose value is not among the model's categories, by column.
    unseen_counts: dict[str, int] = field(default_factory=dict, name="unseen")
    unseen_fractions: dict[str, UnseenFractions] = field(default_factory=dict)
    validation: ValidationRecord | None = None  # set if checks.validate_partitions is
    unfitted_row_count: int = field(default=0, name="unfitted")  # scored, but skipped by the fit under fit.select


class Manifest(RunMetrics, frozen=True, kw_only=True):
    format_version: int
    run: str
    model_id: str
    timings: dict[str, float]  # in seconds
    fit_key: str | None
    data_key: str | None
    versions: dict[str, str]
    config: dict[str, Any]
    files: dict[str, int]  # the size in bytes of each file except the parts
    parts: tuple[Part, ...]
    coverage: Coverage | None = None


def read_manifest(run_path: StoragePath) -> Manifest:
    return msgspec.json.decode((run_path / "manifest.json").read(), type=Manifest)


def read_intact_manifest(run_path: StoragePath) -> Manifest | None:
    """Return the manifest of `run_path`, or None unless every file that it lists exists with the listed size."""
    try:
        manifest = read_manifest(run_path)
    except FileNotFoundError, msgspec.DecodeError:
        return None
    expected_sizes = manifest.files | {part.path: part.bytes for part in manifest.parts}
    return manifest if expected_sizes.items() <= get_file_sizes(run_path).items() else None
