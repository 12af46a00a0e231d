"""The execution of a pass over the tasks. Task results are cached, so a later run reads only new or changed input."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from lda_stage.arrow.memory import LARGE_FOOTER_BYTES, release_free_memory
from lda_stage.dataset.tasks import Task
from lda_stage.executor import Executor, TaskContext
from lda_stage.output.cache import CacheDirectory, canonicalize_value, compute_cache_key
from lda_stage.parquet.metadata import require_unchanged_files

# A task's cache entry may take a quarter of the task's input bytes, or an equal fraction of this budget. With thousands
# of features or very small partitions, statistics can be larger than the rows that they describe.
_CACHE_BUDGET_BYTES = 64 << 20


class Pass[Value](ABC):
    """One pass over the rows, as a frozen dataclass. Each field without `compare=False` is part of the cache key."""

    title: str  # the label of the progress display
    result_type: ClassVar[type]  # the runtime type of `Value`
    writes_files: ClassVar[bool] = False  # if true, each task's result is always cached, and is verified before reuse

    @abstractmethod
    def process_task(self, task: Task, context: TaskContext) -> Value: ...

    @abstractmethod
    def merge(self, left: Value, right: Value) -> Value: ...

    @property
    def cache_budget_bytes(self) -> int:
        return _CACHE_BUDGET_BYTES

    def reuse_result(self, task: Task, cached_result: Value) -> Value | None:
        """Return the result of `task` derived from `cached_result`, or None if the task must be processed again."""
        return cached_result

    def sync_files(self, result: Value) -> None:
        """Flush the files that `process_task` wrote for `result` to stable storage."""

    def compute_cache_keys(self, tasks: Sequence[Task]) -> list[str]:
        pass_key = compute_cache_key(canonicalize_value(self))
        return [compute_cache_key(pass_key, task.identity) for task in tasks]


@dataclass(frozen=True)
class PassResult[Value]:
    """The merged result of a pass, and its use of the cache."""

    value: Value
    read_task_count: int  # the number of tasks that read their rows
    cache_keys: set[str]  # of the cache entries that belong to the pass

    def include_attempt(self, earlier_attempt: PassResult[Any]) -> PassResult[Value]:
        """Return this result, counting also the tasks and cache keys of `earlier_attempt` at the same pass."""
        return replace(
            self,
            read_task_count=max(self.read_task_count, earlier_attempt.read_task_count),
            cache_keys=self.cache_keys | earlier_attempt.cache_keys,
        )


class _CacheableTask(NamedTuple):
    task: Task
    cache_key: str
    is_cached: bool  # from one listing, which avoids a request for each absent entry
    max_entry_bytes: float


def run_pass[Value](
    row_pass: Pass[Value], tasks: Sequence[Task], executor: Executor, cache: CacheDirectory, force: bool
) -> PassResult[Value]:
    """Run `row_pass` over `tasks` and cache the results. With `force`, existing cache entries are ignored."""
    task_keys = row_pass.compute_cache_keys(tasks)
    merged_key = compute_cache_key(task_keys)
    cached_keys = set() if force else cache.list_keys()
    if merged_key in cached_keys:
        merged_result = cache.get(merged_key, row_pass.result_type)
        if merged_result is not None:
            return PassResult(merged_result, 0, {*task_keys, merged_key})
    budget_per_task = float("inf") if row_pass.writes_files else row_pass.cache_budget_bytes // len(tasks)
    cacheable_tasks = [
        _CacheableTask(task, key, key in cached_keys, max(task.n_bytes // 4, budget_per_task))
        for task, key in zip(tasks, task_keys, strict=True)
    ]
    result, read_task_count = executor.reduce(
        row_pass.title, _run_task, _merge_results, cacheable_tasks, (row_pass, cache)
    )
    if not row_pass.writes_files:
        cache.put(merged_key, result)
    return PassResult(result, read_task_count, {*task_keys, merged_key})


def run_uncached_pass[Value](row_pass: Pass[Value], tasks: Sequence[Task], executor: Executor) -> Value:
    return executor.reduce(
        row_pass.title,
        lambda task, _, context: row_pass.process_task(task, context),
        lambda left, right, _: row_pass.merge(left, right),
        tasks,
        None,
    )


def _run_task[Value](
    cacheable_task: _CacheableTask, shared_arguments: tuple[Pass[Value], CacheDirectory], context: TaskContext
) -> tuple[Value, int]:
    """Return the result of one task, and 1 if its rows were read or 0 if a cached result was reused."""
    row_pass, cache = shared_arguments
    task, cache_key, is_cached, max_entry_bytes = cacheable_task
    cached_result = cache.get(cache_key, row_pass.result_type) if is_cached else None
    reused_result = cached_result and row_pass.reuse_result(task, cached_result)
    try:
        result = reused_result or row_pass.process_task(task, context)
    except LookupError, TypeError, ValueError, pa.ArrowException:
        require_unchanged_files(
            task.splits
        )  # a replaced file can cause any of these errors, and is then reported instead
        raise

    if task.splits[0].footer_bytes > LARGE_FOOTER_BYTES:
        release_free_memory()

    def cache_result() -> None:
        if not reused_result:
            row_pass.sync_files(result)
        if result is not cached_result:
            cache.put(cache_key, result, max_entry_bytes)

    if row_pass.writes_files:  # the result is small, and `sync_files` blocks on the disk
        context.run_in_background(cache_result)
    else:
        cache_result()
    return result, int(not reused_result)


def _merge_results[Value](
    left: tuple[Value, int], right: tuple[Value, int], shared_arguments: tuple[Pass[Value], CacheDirectory]
) -> tuple[Value, int]:
    row_pass, _ = shared_arguments
    left_result, left_read_count = left
    right_result, right_read_count = right
    return row_pass.merge(left_result, right_result), left_read_count + right_read_count
