"""The executor interface, the context of a running task, and the reduction graph that every scheduler runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from lda_stage.executor.blas import limit_blas_threads

# Takes a title and an item count. The value of the returned context takes the number of newly completed items.
ProgressCallback = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]

# Takes the items of a leaf, and returns a function that restores them on the worker.
ItemPacker = Callable[[Sequence[Any]], Callable[[], Sequence[Any]]]

MAX_LEAVES = 2048  # per graph; each costs Dask kilobytes of memory and up to a millisecond


class TaskCancelledError(Exception):
    """The run failed or was interrupted, so the result of this task is not required."""


class TaskContext:
    """The interface from a running task to its executor. This base class is for code that runs without an executor."""

    def apply_process_settings(self) -> AbstractContextManager[None]:
        """Return a context in which the worker process is configured for running tasks."""
        return nullcontext()

    def report_progress(self, n_items: int) -> None:
        """Report that `n_items` more items are complete."""

    def raise_if_cancelled(self) -> None:
        """Raise TaskCancelledError if the run has ended. Long tasks call this often, so that they stop promptly."""

    def run_in_background(self, function: Callable[[], None]) -> None:
        """Run the I/O-bound `function`, possibly concurrently. The reduction waits for it, and fails if it fails."""
        function()

    def count_idle_workers(self) -> int:
        """Return the number of idle workers that this task may use: an equal fraction for each running task."""
        return 0


@dataclass(frozen=True)
class Reduction:
    """The functions that the nodes of a reduction graph run."""

    process_item: Callable[[Any, Any, TaskContext], Any]
    merge_values: Callable[[Any, Any, Any], Any]
    context: TaskContext

    def run_leaf(self, unpack_items: Callable[[], Sequence[Any]], shared: Any) -> Any:
        """Reduce the items of one leaf node, in the same merge order as a graph with one node per item."""
        with self.context.apply_process_settings(), limit_blas_threads():
            items = unpack_items()
            value = self._reduce_items(items, shared)
        self.context.report_progress(len(items))
        return value

    def _reduce_items(self, items: Sequence[Any], shared: Any) -> Any:
        def process_leaf(leaf_items: Sequence[Any]) -> Any:
            self.context.raise_if_cancelled()
            return self.process_item(leaf_items[0], shared, self.context)

        return reduce_tree(items, process_leaf, lambda left, right: self.merge_values(left, right, shared))

    def run_merge(self, left: Any, right: Any, shared: Any) -> Any:
        with limit_blas_threads():
            return self.merge_values(left, right, shared)


def reduce_tree[Item, Value](
    items: Sequence[Item],
    process_leaf: Callable[[Sequence[Item]], Value],
    merge: Callable[[Value, Value], Value],
    max_leaf_size: int = 1,
) -> Value:
    """Bisect `items` into leaves of at most `max_leaf_size` items, and merge the leaves' values from left to right.

    The tree's shape depends only on `len(items)`, so floating-point results do not depend on the scheduler.
    """
    if len(items) <= max_leaf_size:
        return process_leaf(items)
    midpoint = len(items) // 2
    left = reduce_tree(items[:midpoint], process_leaf, merge, max_leaf_size)
    right = reduce_tree(items[midpoint:], process_leaf, merge, max_leaf_size)
    return merge(left, right)


def build_graph(
    name: str, reduction: Reduction, items: Sequence[Any], shared: Any, pack_items: ItemPacker
) -> tuple[dict[Any, Any], Any]:
    """Return the Dask graph of `reduction` and the key of its root. Its shape depends only on `len(items)`."""
    from dask.task_spec import DataNode, Task, TaskRef

    shared_key = f"shared-{name}"  # a separate node, so that each worker receives `shared` once
    graph: dict[Any, Any] = {shared_key: DataNode(shared_key, shared)}
    max_leaf_size = math.ceil(2 * len(items) / MAX_LEAVES)

    def add_task(prefix: str, function: Callable[..., Any], *dependencies: TaskRef) -> TaskRef:
        key = (prefix, len(graph))
        graph[key] = Task(key, function, *dependencies, TaskRef(shared_key))
        return TaskRef(key)

    def add_leaf(leaf_items: Sequence[Any]) -> TaskRef:
        return add_task(name, partial(reduction.run_leaf, pack_items(leaf_items)))

    add_merge = partial(add_task, f"merge-{name}", reduction.run_merge)
    root = reduce_tree(items, add_leaf, add_merge, max_leaf_size)
    return graph, root.key


class Executor(ABC):
    worker_count: int  # the number of tasks that may run concurrently
    is_local: bool  # whether this process started the workers, which then share this machine's memory

    @abstractmethod
    def reduce[Item, Shared, Value](
        self,
        title: str,
        process_item: Callable[[Item, Shared, TaskContext], Value],
        merge_values: Callable[[Value, Value, Shared], Value],
        items: Sequence[Item],
        shared: Shared,
    ) -> Value:
        """Apply `process_item` to each of the non-empty `items`, and merge the values in order, in a fixed tree.

        Both functions must be idempotent, because any call may run twice.
        """

    @abstractmethod
    def limit_workers(self, max_workers: int) -> None:
        """Run at most `max_workers` tasks concurrently, if the workers are local."""

    def require_worker_access(self, is_accessible: Callable[[], object], resource_name: str) -> None:
        """Raise unless `is_accessible()` is true on every worker. Local workers require no check."""

    def map[Item, Value](self, title: str, function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
        return self.reduce(title, _apply_function, _concatenate_lists, items, function) if items else []


def _apply_function[Item, Value](item: Item, function: Callable[[Item], Value], _: TaskContext) -> list[Value]:
    return [function(item)]


def _concatenate_lists[Value](left: list[Value], right: list[Value], _: object) -> list[Value]:
    return left + right
