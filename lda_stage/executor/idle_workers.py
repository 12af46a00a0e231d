"""Parallelism within one task, used when workers are idle: a table has one row group, or a pass is nearly complete."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from lda_stage.executor.blas import limit_blas_threads
from lda_stage.executor.graph import TaskContext

_MAX_CONCURRENT_CALLS = 32  # one task cannot produce arrays fast enough for more


def map_on_idle_workers[Value](
    function: Callable[[np.ndarray], Value], arrays: Iterable[np.ndarray], context: TaskContext
) -> Iterator[Value]:
    """Yield `function(array)` for each of `arrays`, which may share one buffer.

    The results and their order do not depend on the number of idle workers.
    """
    pending_futures: deque[Future[Value]] = deque()
    with ThreadPoolExecutor(_MAX_CONCURRENT_CALLS) as pool:  # it starts threads on demand
        for array in arrays:
            idle_worker_count = min(context.count_idle_workers(), _MAX_CONCURRENT_CALLS - 1)
            while pending_futures and (len(pending_futures) > idle_worker_count or pending_futures[0].done()):
                yield pending_futures.popleft().result()
            if idle_worker_count:
                pending_futures.append(pool.submit(limit_blas_threads()(function), array.copy("K")))
            else:
                yield function(array)
        while pending_futures:
            yield pending_futures.popleft().result()
