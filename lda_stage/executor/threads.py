"""The executor on Dask's threaded scheduler, which requires no server."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from lda_stage.executor.graph import Executor, ProgressCallback, Reduction, TaskCancelledError, TaskContext, build_graph

_MAX_PENDING_PER_WORKER = 4  # background calls; a low limit surfaces failures early, and bounds what a kill loses


def get_cpu_count() -> int:
    """Return the number of usable CPUs, limited by the process's CPU affinity and cgroup quota."""
    from dask.system import CPU_COUNT

    return CPU_COUNT


def import_scheduler() -> ModuleType:
    """Return Dask's threaded scheduler. It is imported on first use, because some commands run no tasks."""
    import dask.threaded

    return dask.threaded


@dataclass
class _ThreadContext(TaskContext):
    advance_progress: Callable[[int], None]
    worker_count: int
    remaining_item_count: int
    background_pool: ThreadPoolExecutor
    pending_futures: deque[Future[None]] = field(default_factory=deque)
    is_cancelled: bool = False

    def run_in_background(self, function: Callable[[], None]) -> None:
        self.pending_futures.append(self.background_pool.submit(function))
        self.wait_for_background_tasks(max_pending=_MAX_PENDING_PER_WORKER * self.worker_count)

    def wait_for_background_tasks(self, max_pending: int) -> None:
        while len(self.pending_futures) > max_pending:
            self.pending_futures.popleft().result()

    def report_progress(self, n_items: int) -> None:
        self.remaining_item_count -= n_items
        self.advance_progress(n_items)

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise TaskCancelledError

    def count_idle_workers(self) -> int:
        return max(self.worker_count // self.remaining_item_count - 1, 0)


class ThreadExecutor(Executor):
    is_local = True

    def __init__(self, worker_count: int, progress: ProgressCallback) -> None:
        self.worker_count = worker_count
        self._progress = progress

    def reduce(self, title: str, process_item: Any, merge_values: Any, items: Sequence[Any], shared: Any) -> Any:
        scheduler = import_scheduler()
        # Exiting the pools joins their threads, so no task is still writing when the caller cleans up.
        with (
            self._progress(title, len(items)) as advance_progress,
            ThreadPoolExecutor(self.worker_count) as background_pool,
            ThreadPoolExecutor(self.worker_count) as task_pool,
        ):
            context = _ThreadContext(advance_progress, self.worker_count, len(items), background_pool)
            reduction = Reduction(process_item, merge_values, context)
            try:
                graph, root_key = build_graph(title, reduction, items, shared, _pack_by_reference)
                value = scheduler.get(graph, root_key, pool=task_pool)
                context.wait_for_background_tasks(max_pending=0)
                return value
            finally:
                context.is_cancelled = True

    def limit_workers(self, max_workers: int) -> None:
        self.worker_count = min(self.worker_count, max_workers)


def _pack_by_reference(items: Sequence[Any]) -> Callable[[], Sequence[Any]]:
    return lambda: items
