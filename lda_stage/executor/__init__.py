"""Map-reduce on Dask, with a fixed merge tree. Only this package imports Dask, and it does not depend on LDA."""

from collections.abc import Iterator
from contextlib import contextmanager

from lda_stage.executor.blas import limit_blas_threads
from lda_stage.executor.graph import Executor, ProgressCallback, TaskContext
from lda_stage.executor.idle_workers import map_on_idle_workers
from lda_stage.executor.threads import ThreadExecutor, get_cpu_count

__all__ = [
    "Executor",
    "ProgressCallback",
    "TaskContext",
    "get_cpu_count",
    "limit_blas_threads",
    "map_on_idle_workers",
    "open_executor",
]


@contextmanager
def open_executor(
    scheduler: str, worker_count: int, progress: ProgressCallback, client: object = None
) -> Iterator[Executor]:
    """Yield an executor for `scheduler`, which is "threads", "processes" or an address.

    A `distributed.Client` given as `client` overrides `scheduler`, and is left open.
    """
    if scheduler == "threads" and client is None:
        yield ThreadExecutor(worker_count, progress)
    else:
        from lda_stage.executor.cluster import connect_cluster

        with connect_cluster(scheduler, worker_count, progress, client) as executor:
            yield executor
