"""The size of the spill cache, in which pass 1 retains data for pass 2, and its lifetime."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from lda_stage.config import Config
from lda_stage.executor import Executor
from lda_stage.executor.threads import ThreadExecutor
from lda_stage.parquet.estimates import estimate_spilled_bytes
from lda_stage.parquet.reader import ParquetReader
from lda_stage.parquet.spill import SpillCache
from lda_stage.steps.memory import MemoryEstimate, get_memory_limit
from lda_stage.steps.plan import JobPlan

_MAX_DEFAULT_SPILL_BYTES = 4 << 30


def get_spill_limit(config: Config, peak_memory_bytes: int) -> int:
    """Return the capacity in bytes. The default is also bounded by unused memory, because TMPDIR may be a tmpfs."""
    if config.compute.spill_bytes is not None:
        return config.compute.spill_bytes
    try:
        free_disk_bytes = shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:  # no temporary directory is writable
        return 0
    free_memory_bytes = get_memory_limit(config) - peak_memory_bytes
    return max(min(_MAX_DEFAULT_SPILL_BYTES, free_disk_bytes // 4, free_memory_bytes // 2), 0)


def estimate_spill_bytes(job: JobPlan) -> int:
    """Return the bytes that pass 1 would spill without a limit, extrapolated from the task with the most rows."""
    longest_task = max(job.tasks, key=lambda task: task.n_rows)
    column_names = [*job.read_spec.get_column_names(longest_task), *job.passthrough_schema.names]
    n_rows = sum(task.n_rows for task in job.fit_tasks)
    return estimate_spilled_bytes(longest_task, column_names) * n_rows // longest_task.n_rows


@contextmanager
def enable_spill(job: JobPlan, config: Config, executor: Executor, estimate: MemoryEstimate) -> Iterator[JobPlan]:
    """Yield `job` with a reader that spills, and is closed on exit, if `executor` runs its tasks in this process."""
    if not isinstance(executor, ThreadExecutor):  # on a cluster, the two passes of a task may run on different machines
        yield job
        return
    max_bytes = get_spill_limit(config, estimate.compute_peak_bytes(executor.worker_count, n_classes=2))
    with closing(ParquetReader(SpillCache(max_bytes, job.passthrough_schema.names))) as reader:
        yield replace(job, reader=reader)
