"""The profiles of the input's partitions, for checks.validate_partitions.

A pass that reads a task also samples it, and caches the sample. A task that no pass has read is read separately. Both
methods produce the same sample, so the profiles do not depend on the cache. The cache keys of the passes are not
affected.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import NamedTuple

import pyarrow as pa

from lda_stage.config import Config
from lda_stage.dataset.fragments import Partition
from lda_stage.dataset.rows import RowBatch
from lda_stage.dataset.tasks import Task
from lda_stage.executor import Executor, TaskContext
from lda_stage.features.batches import get_batch_row_count, read_selected_rows
from lda_stage.features.partition_sample import SampledColumns, TaskSampler
from lda_stage.features.read_spec import ReadSpec
from lda_stage.output.cache import CacheDirectory, canonicalize_value, compute_cache_key
from lda_stage.steps.paths import get_cache_directory
from lda_stage.steps.plan import JobPlan
from lda_stage.validation.profile import PartitionProfile, PartitionSample, compute_profile, concatenate_samples

_PARTITIONS_PER_BATCH = 128  # the number of profiles that the driver keeps in memory


class SampleRequest(NamedTuple):
    cache_key: str
    max_row_count: int
    # If the task is the entire partition, its sample would be a copy of many of its rows, so its profile is cached.
    is_entire_partition: bool


@dataclass(frozen=True)
class InputPartition:
    """The unit of validation: a partition, or all partitions that differ only in the label."""

    name: str  # the directory without the label's key, and the start of each hidden time range of an Iceberg table
    fingerprint: str  # of its files
    tasks: tuple[Task, ...]
    requests: tuple[SampleRequest, ...]  # one for each of `tasks`

    @property
    def profile_key(self) -> str:
        return self.requests[0].cache_key if len(self.requests) == 1 else compute_cache_key(self.requests)

    @property
    def cache_keys(self) -> list[str]:
        return [self.profile_key, *(request.cache_key for request in self.requests)]

    @property
    def row_count(self) -> int:
        """The row count before input.where, which may select only a part of the oldest partition of a window."""
        return sum(task.n_live_rows for task in self.tasks)


@dataclass(frozen=True)
class Profiler:
    read_spec: ReadSpec
    columns: SampledColumns
    cache: CacheDirectory | None  # None for the row-space solver, whose few rows must not be stored in any form
    pending_requests: dict[str, SampleRequest] = field(default_factory=dict)  # by `_hash_task`

    def observe_rows(self, task: Task, read_spec: ReadSpec, batches: Iterable[RowBatch]) -> Iterable[RowBatch]:
        """Return `batches`, which another pass reads with `read_spec`. They are sampled if `task` is pending."""
        request = self.pending_requests.get(_hash_task(task))
        has_all_columns = set(self.columns.schema.column_names) <= set(read_spec.feature_schema.column_names)
        if request is None or read_spec.sample_fraction < 1 or not has_all_columns:
            return batches
        return self._sample_batches(task, request, batches)

    def _sample_batches(self, task: Task, request: SampleRequest, batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
        sampler = TaskSampler(task, self.columns, request.max_row_count)
        for rows in batches:
            yield rows  # first, so that the pass reports an invalid value as it does without validation
            sampler.add_rows(rows)
        self._cache_sample(task, request, sampler)

    def read_sample(self, task: Task, request: SampleRequest, context: TaskContext) -> PartitionSample:
        sampler = TaskSampler(task, self.columns, request.max_row_count)
        batch_row_count = get_batch_row_count(self.read_spec.row_width)
        for rows in read_selected_rows(task, self.read_spec, (), batch_row_count):
            context.raise_if_cancelled()
            sampler.add_rows(rows)
        return self._cache_sample(task, request, sampler)

    def _cache_sample(self, task: Task, request: SampleRequest, sampler: TaskSampler) -> PartitionSample:
        sample = sampler.build_sample()
        if self.cache:
            entry = compute_profile(sample, task.n_live_rows) if request.is_entire_partition else sample
            self.cache.put(request.cache_key, entry)
        return sample

    def load_profile(self, partition: InputPartition, context: TaskContext) -> PartitionProfile:
        """Return the profile of `partition`. A task whose cache entry is missing or corrupt is read."""
        if self.cache and (profile := self.cache.get(partition.profile_key, PartitionProfile)):
            return profile
        samples = [self.columns.create_empty_sample()]
        for task, request in zip(partition.tasks, partition.requests, strict=True):
            sample = self.cache.get(request.cache_key, PartitionSample) if self.cache else None
            samples.append(sample or self.read_sample(task, request, context))
        profile = compute_profile(concatenate_samples(samples), partition.row_count)
        if self.cache and len(partition.tasks) > 1:
            self.cache.put(partition.profile_key, profile)
        return profile

    def iterate_profiles(self, partitions: Sequence[InputPartition], executor: Executor) -> Iterator[PartitionProfile]:
        """Yield the profile of each of `partitions`, which the workers compute."""
        if uncached_requests := self.find_uncached_requests(partitions):  # the tasks of a partition run in parallel
            executor.reduce("sample", _read_request, lambda *_: None, uncached_requests, self)
        for partition_batch in batched(partitions, _PARTITIONS_PER_BATCH):
            yield from executor.reduce("validate", _load_profile, _concatenate_profiles, partition_batch, self)

    def find_uncached_requests(self, partitions: Iterable[InputPartition]) -> list[tuple[Task, SampleRequest]]:
        if self.cache is None:
            return []
        cached_keys = self.cache.list_keys()
        return [
            (task, request)
            for partition in partitions
            for task, request in zip(partition.tasks, partition.requests, strict=True)
            if request.cache_key not in cached_keys
        ]


def plan_profiles(job: JobPlan, config: Config) -> tuple[Profiler, list[InputPartition]]:
    """Return the profiler of the features of `job`, and its partitions, including those without rows."""
    read_spec = replace(job.read_spec, row_observer=None)
    columns = SampledColumns.from_read_spec(read_spec)
    stored_names = [*columns.schema.stored_names, *columns.key_names, *read_spec.predicate_columns]
    declared_columns = job.scan.schema.get_declared_columns(stored_names)
    spec_key = compute_cache_key(canonicalize_value((columns, read_spec.predicate_columns, declared_columns)))
    file_hashes: dict[str, list[str]] = defaultdict(list)
    for task in job.scan.partitions:
        file_hashes[_format_name(task.partition, job)].append(
            compute_cache_key([split.identity for split in task.splits])
        )
    tasks_by_name: dict[str, list[Task]] = {name: [] for name in file_hashes}
    tasks_by_name |= {_format_name(partition, job): [] for partition in job.scan.empty_partitions}
    for task in job.tasks:
        tasks_by_name[_format_name(task.partition, job)].append(replace(task, fit_where=True))
    partitions = [
        InputPartition(
            name=name,
            fingerprint=compute_cache_key(name, file_hashes[name])[:16],
            tasks=tuple(tasks),
            requests=_build_requests(tasks, columns.max_row_count, spec_key),
        )
        for name, tasks in tasks_by_name.items()
    ]
    cache = get_cache_directory(config, "profiles") if job.row_space_rows is None else None
    return Profiler(read_spec, columns, cache), partitions


def observe_uncached_tasks(job: JobPlan, profiler: Profiler, partitions: Sequence[InputPartition]) -> JobPlan:
    """Return `job` such that its passes sample the tasks of `partitions` that have no cache entry."""
    pending_requests = {_hash_task(task): request for task, request in profiler.find_uncached_requests(partitions)}
    row_observer = replace(profiler, pending_requests=pending_requests).observe_rows if pending_requests else None
    return replace(job, read_spec=replace(job.read_spec, row_observer=row_observer))


def _build_requests(tasks: list[Task], max_row_count: int, spec_key: str) -> tuple[SampleRequest, ...]:
    """Divide `max_row_count` among `tasks`, in powers of two, so that a new file rarely changes the other requests."""
    row_count = sum(task.n_live_rows for task in tasks)
    is_entire_partition = len(tasks) == 1
    requests = []
    for task in tasks:
        quota = max(max_row_count * task.n_live_rows // row_count, 1)
        quota = quota if is_entire_partition else 1 << (quota.bit_length() - 1)
        cache_key = compute_cache_key(spec_key, _hash_task(task), quota, is_entire_partition)
        requests.append(SampleRequest(cache_key, quota, is_entire_partition))
    return tuple(requests)


def _hash_task(task: Task) -> str:
    return compute_cache_key(replace(task, fit_where=True).identity)


def _format_name(partition: Partition, job: JobPlan) -> str:
    label = job.read_spec.label
    segments = partition.directory.split("/")
    if label and label.name in job.partition_keys:
        del segments[job.partition_keys.index(label.name)]
    for name, start, _ in partition.time_ranges:
        start_time = pa.scalar(start, job.scan.schema.unify_types(name)).cast(pa.string())
        segments.append(f"{name}={start_time.as_py()}")
    return "/".join(filter(None, segments)) or "."


def _read_request(item: tuple[Task, SampleRequest], profiler: Profiler, context: TaskContext) -> None:
    profiler.read_sample(*item, context)


def _load_profile(partition: InputPartition, profiler: Profiler, context: TaskContext) -> list[PartitionProfile]:
    return [profiler.load_profile(partition, context)]


def _concatenate_profiles(
    left: list[PartitionProfile], right: list[PartitionProfile], _: Profiler
) -> list[PartitionProfile]:
    return left + right
