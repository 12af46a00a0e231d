"""The step of checks.validate_partitions: compare each new or changed partition with a baseline.

The manifests of the published runs list the accepted partitions. A partition is new if no manifest lists it.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import msgspec

from lda_stage.config import Config
from lda_stage.executor import Executor
from lda_stage.features.numeric import get_element_names
from lda_stage.model import Model
from lda_stage.output.manifest import RunMetrics, read_manifest
from lda_stage.output.runs import RunDirectory
from lda_stage.output.state import read_state
from lda_stage.output.validation_record import BaselineSource, PartitionDeviation, PartitionResult, ValidationRecord
from lda_stage.steps.paths import get_output_path
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.profiling import InputPartition, Profiler, observe_uncached_tasks, plan_profiles
from lda_stage.validation.baseline import MIN_BASELINE_PARTITIONS, Baseline, build_baseline, select_baseline_members
from lda_stage.validation.deviations import Deviation, find_deviations, find_member_deviations
from lda_stage.validation.layout import ProfileLayout, Statistic
from lda_stage.validation.profile import PartitionProfile

log = logging.getLogger(__name__)


def enable_sampling(job: JobPlan, config: Config, force: bool, baseline_model: Model | None) -> JobPlan:
    """Return `job` such that its next pass also samples the partitions. `force` first deletes their cached samples."""
    profiler, partitions = plan_profiles(job, config)
    if profiler.cache is None:
        return job
    if force:
        keys = profiler.cache.list_keys() & _get_cache_keys(partitions)
        profiler.cache.path.map_concurrently(profiler.cache.delete, list(keys))
    if len(partitions) <= MIN_BASELINE_PARTITIONS and not (baseline_model and baseline_model.partition_baseline):
        return job
    return observe_uncached_tasks(job, profiler, partitions)


def validate_partitions(
    job: JobPlan, config: Config, executor: Executor, metrics: RunMetrics, model: Model, baseline_model: Model | None
) -> tuple[RunMetrics, Model]:
    """Return `metrics` with the result of the validation, and `model` with the baseline of the accepted partitions.

    `baseline_model` is the reference, or under `transform` the model itself, whose baseline is then unchanged.
    """
    profiler, all_partitions = plan_profiles(job, config)
    validator = _Validator(profiler, executor, _build_layout(profiler, job), config.checks.accept_partitions)
    stored_baseline = baseline_model.partition_baseline if baseline_model else None
    if stored_baseline and not stored_baseline.layout.has_same_columns(validator.layout):
        stored_baseline = None
    is_fitting = metrics.command != "transform"

    partitions = all_partitions
    if stored_baseline or len(partitions) > MIN_BASELINE_PARTITIONS:
        partitions = validator.drop_unselected_partitions(partitions)
    unaccepted_partitions = {partition.fingerprint: partition for partition in partitions}
    accepted_partitions = [
        unaccepted_partitions.pop(key) for key in _read_accepted_fingerprints(config) if key in unaccepted_partitions
    ]
    changed_partitions = list(unaccepted_partitions.values())

    source = _select_baseline_source(len(accepted_partitions), len(partitions), stored_baseline is not None, is_fitting)
    results: list[PartitionResult] = []
    if source == "none":
        _warn_of_too_few_partitions(len(partitions), is_fitting)
    elif changed_partitions:
        if source == "others":
            results = list(validator.compare_partitions(changed_partitions, partitions))
        else:
            baseline = (
                stored_baseline
                if stored_baseline and source == "model"
                else validator.build_baseline(accepted_partitions)
            )
            results = list(validator.compare_with_baseline(changed_partitions, baseline))
        accepted_partitions += [
            partition
            for partition, result in zip(changed_partitions, results, strict=True)
            if result.status != "rejected"
        ]

    statuses = {result.status for result in results}
    if is_fitting and "rejected" not in statuses:
        # With too few partitions, retain the stored baseline unless the user declared it outdated.
        new_baseline = None if "overridden" in statuses else stored_baseline
        if len(accepted_partitions) >= MIN_BASELINE_PARTITIONS:
            new_baseline = validator.build_baseline(accepted_partitions)
        get_diagnostics = partial(getattr, model, "diagnostics")  # they may already be computed
        model = replace(model, partition_baseline=new_baseline, compute_diagnostics=get_diagnostics)
    if profiler.cache:
        profiler.cache.evict_unused_entries(_get_cache_keys(all_partitions))
    record = ValidationRecord(source, tuple(results), tuple(partition.fingerprint for partition in accepted_partitions))
    return replace(metrics, validation=record), model


@dataclass(frozen=True)
class _Validator:
    profiler: Profiler
    executor: Executor
    layout: ProfileLayout
    accepted_patterns: tuple[str, ...]

    def drop_unselected_partitions(self, partitions: list[InputPartition]) -> list[InputPartition]:
        """Exclude from `partitions` each partition in which a row predicate of input.where selects no row."""
        filtered_partitions = [
            partition for partition in partitions if any(task.where is not True for task in partition.tasks)
        ]
        unselected_names = {
            partition.name for partition, profile in self._load_profiles(filtered_partitions) if not profile.sample_size
        }
        return [partition for partition in partitions if partition.name not in unselected_names]

    def build_baseline(self, accepted: Sequence[InputPartition]) -> Baseline:
        members = [accepted[index] for index in select_baseline_members(len(accepted), is_verified=True)]
        return build_baseline([profile for _, profile in self._load_profiles(members)], self.layout)

    def compare_with_baseline(self, changed: Sequence[InputPartition], baseline: Baseline) -> Iterator[PartitionResult]:
        has_same_keys = baseline.layout.partition_keys == self.layout.partition_keys
        for partition, profile in self._load_profiles(changed):
            deviations = find_deviations(profile, baseline, is_verified=True)
            if not has_same_keys:
                deviations = [deviation for deviation in deviations if deviation.statistic is not Statistic.ROW_COUNT]
            yield self._build_result(partition, profile, deviations)

    def compare_partitions(
        self, changed: Sequence[InputPartition], partitions: Sequence[InputPartition]
    ) -> Iterator[PartitionResult]:
        members = [partitions[index] for index in select_baseline_members(len(partitions), is_verified=False)]
        profiles = list(self.profiler.iterate_profiles(members, self.executor))
        baseline = build_baseline(profiles, self.layout)
        member_names = [member.name for member in members]
        member_deviations = dict(zip(member_names, find_member_deviations(profiles, baseline), strict=True))
        for partition, profile in self._load_profiles(changed):
            deviations = member_deviations.get(partition.name) or find_deviations(profile, baseline, is_verified=False)
            yield self._build_result(partition, profile, deviations)

    def _load_profiles(self, partitions: Sequence[InputPartition]) -> Iterator[tuple[InputPartition, PartitionProfile]]:
        return zip(partitions, self.profiler.iterate_profiles(partitions, self.executor), strict=True)

    def _build_result(
        self, partition: InputPartition, profile: PartitionProfile, deviations: list[Deviation]
    ) -> PartitionResult:
        failures = [deviation for deviation in deviations if deviation.score > 1]
        figures = tuple(map(self._describe_deviation, failures or deviations[:1]))
        result = PartitionResult(partition.name, "passed", round(profile.sample_size), figures)
        if not failures:
            return result
        name = partition.name
        if any(name == pattern or fnmatchcase(name, pattern) for pattern in self.accepted_patterns):
            log.warning("The partition %r fails validation, but checks.accept_partitions accepts it.", name)
            return replace(result, status="overridden")
        return replace(result, status="rejected")

    def _describe_deviation(self, deviation: Deviation) -> PartitionDeviation:
        label = self.profiler.columns.label
        column_names = self.layout.get_column_names(deviation.statistic, label.name if label else None)
        return PartitionDeviation(
            statistic=deviation.statistic,
            column=column_names[deviation.column_index],
            value=deviation.value,
            baseline_minimum=deviation.baseline_minimum,
            baseline_maximum=deviation.baseline_maximum,
            score=round(deviation.score, 3),
        )


def _select_baseline_source(
    accepted_count: int, partition_count: int, has_stored_baseline: bool, is_fitting: bool
) -> BaselineSource:
    """Prefer any verified baseline, so that rejected partitions cannot become the majority as a window moves on."""
    has_enough_accepted = accepted_count >= MIN_BASELINE_PARTITIONS
    if has_stored_baseline and not (is_fitting and has_enough_accepted):
        return "model"
    if has_enough_accepted:
        return "accepted"
    return "others" if partition_count > MIN_BASELINE_PARTITIONS else "none"


def _warn_of_too_few_partitions(partition_count: int, is_fitting: bool) -> None:
    remedy = "" if is_fitting else " The model has no baseline: fit it with checks.validate_partitions to store one."
    log.warning(
        "checks.validate_partitions is not evaluated: it requires %d partitions, and the input has %d.%s",
        MIN_BASELINE_PARTITIONS + 1,
        partition_count,
        remedy,
    )


def _build_layout(profiler: Profiler, job: JobPlan) -> ProfileLayout:
    schema = profiler.columns.schema
    label = profiler.columns.label
    hidden_keys = sorted({name for task in job.tasks for name, _, _ in task.partition.time_ranges})
    return ProfileLayout(
        numeric_names=tuple(get_element_names(schema.features)),
        categorical_names=tuple(column.name for column in schema.categorical),
        partition_keys=tuple(name for name in [*job.partition_keys, *hidden_keys] if not label or name != label.name),
    )


def _read_accepted_fingerprints(config: Config) -> list[str]:
    """Return the fingerprints that the `fitted` and `current` runs accepted. A corrupt manifest accepts none."""
    output_path = get_output_path(config)
    state = read_state(output_path)
    fingerprints: list[str] = []
    for run_id in dict.fromkeys(filter(None, (state.fitted, state.current))):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            record = read_manifest(RunDirectory(output_path, run_id).path).validation
            fingerprints += record.accepted if record else ()
    return fingerprints


def _get_cache_keys(partitions: Sequence[InputPartition]) -> set[str]:
    return {key for partition in partitions for key in partition.cache_keys}
