"""The tree reduction on the threaded executor."""

import threading
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from lda_stage.executor import graph, map_on_idle_workers, open_executor
from lda_stage.steps.callbacks import NO_CALLBACKS


def run_reduction(process_item, merge, items, n_workers=2):
    with open_executor("threads", n_workers, NO_CALLBACKS.progress) as executor:
        return executor.reduce("test", process_item, merge, items, None)


def test_merge_tree_does_not_depend_on_max_leaves(monkeypatch):
    trees = set()
    for max_leaves in (2, 7, 2048):
        monkeypatch.setattr(graph, "MAX_LEAVES", max_leaves)
        trees.add(run_reduction(lambda item, *_: item, lambda left, right, _: (left, right), list(range(37))))
    assert len(trees) == 1
    assert run_reduction(lambda item, *_: item, lambda left, right, _: (left, right), list(range(5))) == (
        (0, 1),
        (2, (3, 4)),
    )


def test_number_of_unmerged_results_is_bounded():
    pending_results = []
    pending_counts = []

    def process_item(item, _, context):
        pending_results.append(item)
        pending_counts.append(len(pending_results))

    run_reduction(process_item, lambda left, right, _: pending_results.pop(), list(range(1000)))
    assert max(pending_counts) <= 16


def test_failure_cancels_other_tasks_before_it_is_raised():
    running_event = threading.Event()
    cancelled_tasks = []

    def process_item(item, _, context):
        if item:
            running_event.wait(30)
            raise KeyError(item)
        try:
            running_event.set()
            for _ in range(30_000):
                context.raise_if_cancelled()
                time.sleep(0.001)
        except graph.TaskCancelledError:
            cancelled_tasks.append("stopped")

    with pytest.raises(KeyError):
        run_reduction(process_item, lambda left, right, _: None, [0, 1])
    assert cancelled_tasks == ["stopped"]


def test_tasks_use_one_blas_thread_and_caller_setting_is_restored():
    def get_blas_thread_counts(*_):
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    thread_counts_before = get_blas_thread_counts()
    assert run_reduction(get_blas_thread_counts, lambda left, right, _: left | right, [0, 1, 2]) == {1}
    assert get_blas_thread_counts() == thread_counts_before


@pytest.mark.parametrize(
    ("n_workers", "n_items", "uses_idle_workers"), [(1, 1, False), (2, 1, True), (8, 3, True), (2, 2, False)]
)
def test_idle_workers_share_task_and_preserve_result_order(n_workers, n_items, uses_idle_workers):
    barrier = threading.Barrier(n_items, timeout=30)

    def get_value_and_thread(array):
        time.sleep(0.002 * (array[0] % 3))
        return array[0], threading.get_ident()

    def process_item(item, _, context):
        buffer = np.zeros(1)
        values, thread_ids = zip(
            *map_on_idle_workers(get_value_and_thread, (np.add(buffer, 1, out=buffer) for _ in range(20)), context),
            strict=True,
        )
        barrier.wait()
        return [(values, threading.get_ident() not in thread_ids)]

    assert (
        run_reduction(process_item, lambda left, right, _: left + right, range(n_items), n_workers)
        == [(tuple(range(1, 21)), uses_idle_workers)] * n_items
    )
