"""The executor on Dask's `distributed`: a new local cluster, a running scheduler, or a caller's client."""

import importlib.metadata
import logging
import os
import pickle
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lda_stage.errors import ConfigError, RetryError, StageError
from lda_stage.executor import distributed_compat
from lda_stage.executor.allocator import MALLOC_THRESHOLDS
from lda_stage.executor.graph import Executor, ProgressCallback, Reduction, TaskCancelledError, TaskContext, build_graph
from lda_stage.filesystem import clear_clients
from lda_stage.version import VERSION

try:
    import dask
    import distributed
    from distributed.comm import CommClosedError
    from distributed.core import Status
except ImportError:
    raise ConfigError(
        "compute.scheduler requires Dask's distributed. Install lda-stage with its cluster extra."
    ) from None

_CONNECTION_LOST_MESSAGE = (
    "Lost the connection to the Dask scheduler. Retry when the scheduler is reachable: completed tasks are cached."
)


def _get_connect_timeout() -> float:
    """Return the seconds to wait for a scheduler or a worker: Dask's connection timeout, which users can configure."""
    return dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))


@contextmanager
def connect_cluster(scheduler: str, worker_count: int, progress: ProgressCallback, client: Any) -> Iterator[Executor]:
    """Yield an executor on `client` or, if that is None, on a new client of `scheduler` that is closed on exit."""
    with ExitStack() as stack:
        local_cluster = None
        if client is None:
            if scheduler == "processes":
                stack.callback(_restore_environment, dict(os.environ))
                local_cluster = stack.enter_context(_start_local_cluster(worker_count))
            client = _connect_client(scheduler, local_cluster)
            stack.callback(_close_client, client)
        executor = ClusterExecutor(client, local_cluster, progress)
        stack.callback(_clear_worker_clients, client)
        stack.callback(executor.keepalive_future.release)  # otherwise it is released only by the garbage collector
        yield executor


def _start_local_cluster(worker_count: int) -> Any:
    try:
        return distributed.LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            # The HTTP server runs even without a dashboard, and by default listens on all interfaces.
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,  # the job plan bounds memory, so pausing or restarting a worker would only cost time
            env={"POLARS_MAX_THREADS": "1"},
            silence_logs=logging.CRITICAL,
        )
    except (RuntimeError, OSError) as error:  # Dask wraps the cause in a RuntimeError
        raise ConfigError(
            f"compute.scheduler is processes, but the local cluster cannot start: {error.__cause__ or error}. The "
            "cluster requires a writable TMPDIR, /dev/shm and a port on 127.0.0.1. Provide these resources, or use "
            "threads."
        ) from None


def _connect_client(scheduler: str, local_cluster: Any) -> Any:
    try:
        return distributed.Client(local_cluster or scheduler, timeout=_get_connect_timeout(), set_as_default=False)
    except OSError:
        raise RetryError(f"No Dask scheduler responded at {scheduler}. Check that it is running.") from None
    except ValueError as error:
        raise ConfigError(f"compute.scheduler: {error}. Expected an address such as tcp://host:8786.") from None


def _restore_environment(previous_environment: dict[str, str]) -> None:
    """Restore the variables that Dask's nannies set in this process for their workers to inherit."""
    for name in (*dask.config.get("distributed.nanny.pre-spawn-environ"), *distributed_compat.NANNY_VARIABLES):
        if name in previous_environment:
            os.environ[name] = previous_environment[name]
        else:
            os.environ.pop(name, None)


def _clear_worker_clients(client: Any) -> None:
    """Discard the file system clients that the workers have cached."""
    with suppress(OSError, CancelledError):  # the scheduler may be unreachable
        if client.status == "running":
            client.run(clear_clients, on_error="ignore")


def _close_client(client: Any) -> None:
    with suppress(OSError, CancelledError):  # the scheduler may be unreachable
        client.close(timeout=5)


def _build_no_workers_error() -> RetryError:
    return RetryError(
        f"The Dask cluster has had no workers for {_get_connect_timeout():.0f} s. Start workers with `dask worker`."
    )


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    """Convert the loss of workers or of the scheduler to RetryError."""
    try:
        yield
    except distributed.KilledWorker:
        raise RetryError(
            "Dask workers terminated repeatedly on the same task. Check their logs and their memory."
        ) from None
    except (CancelledError, CommClosedError, distributed.client.ClosedClientError) as error:
        raise RetryError(_CONNECTION_LOST_MESSAGE) from error
    except OSError as error:
        if distributed_compat.is_connection_failure(error):
            raise RetryError(_CONNECTION_LOST_MESSAGE) from error
        raise


@dataclass(frozen=True)
class _WorkerContext(TaskContext):
    progress_topic: str

    def apply_process_settings(self) -> AbstractContextManager[None]:
        return MALLOC_THRESHOLDS.apply()

    def report_progress(self, n_items: int) -> None:
        distributed.get_worker().log_event(self.progress_topic, n_items)

    def raise_if_cancelled(self) -> None:
        worker = distributed.get_worker()
        if distributed_compat.is_task_cancelled(worker) or worker.status in (Status.closing, Status.closed):
            raise TaskCancelledError


class ClusterExecutor(Executor):
    def __init__(self, client: Any, local_cluster: Any, progress: ProgressCallback) -> None:
        """`local_cluster` is the cluster that this process started for `client`, or None."""
        self._client = client
        self._local_cluster = local_cluster
        self._progress = progress
        self.is_local = local_cluster is not None
        with _translate_cluster_errors():
            # An adaptive cluster starts a worker only for a task, and retains a worker that stores a result.
            self.keepalive_future = client.submit(int, pure=False)
            try:
                client.wait_for_workers(1, timeout=_get_connect_timeout())
            except TimeoutError:
                raise _build_no_workers_error() from None
            self.worker_count = max(sum(client.nthreads().values()), 1)
            self._require_package_version()

    def _require_package_version(self) -> None:
        # This runs a standard library function, because a node without lda-stage could not unpickle one of its own.
        worker_versions = self._client.run(importlib.metadata.version, "lda-stage", on_error="return")
        versions = {f"worker {address}": version for address, version in worker_versions.items()}
        try:  # the scheduler requires the package to unpickle the graph
            versions["scheduler"] = self._client.run_on_scheduler(importlib.metadata.version, "lda-stage")
        except importlib.metadata.PackageNotFoundError as error:
            versions["scheduler"] = error
        for node, version in versions.items():
            if isinstance(version, OSError):  # the worker has just died, which the scheduler handles
                continue
            if version != VERSION:
                problem = "cannot import lda-stage" if isinstance(version, Exception) else f"has lda-stage {version}"
                raise ConfigError(
                    f"The Dask {node} {problem}. Install version {VERSION} on the scheduler and every worker."
                )

    def require_worker_access(self, is_accessible: Callable[[], object], resource_name: str) -> None:
        if self.is_local:
            return
        with _translate_cluster_errors():
            results = self._client.run(_check_access, is_accessible, on_error="ignore")
        for address, result in results.items():
            if isinstance(result, RetryError):
                raise result
            if result is not True:
                cause = f" ({result})" if result else ""
                raise ConfigError(
                    f"The Dask worker {address} cannot access {resource_name}{cause}. Use an object store, or a file "
                    "system that every worker mounts at the same path, and give the workers the credentials."
                )

    def limit_workers(self, max_workers: int) -> None:
        if self.is_local and max_workers < self.worker_count:
            self._local_cluster.scale(max_workers)
            while len(self._client.nthreads()) > max_workers:  # `scale` is asynchronous
                time.sleep(0.01)
            self.worker_count = max_workers

    def reduce(self, title: str, process_item: Any, merge_values: Any, items: Sequence[Any], shared: Any) -> Any:
        name = f"{title}-{os.urandom(8).hex()}"
        reduction = Reduction(process_item, merge_values, _WorkerContext(progress_topic=name))
        graph, root_key = build_graph(name, reduction, items, shared, _pack_items)
        with self._progress(title, len(items)) as advance_progress, _translate_cluster_errors():
            self._client.subscribe_topic(name, lambda event: advance_progress(event[1]))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")  # it contains the file list and the model
                future = self._client.get(graph, root_key, sync=False)
            del graph
            try:
                return self._wait_for_result(future)
            finally:
                if self._client.status == "running":
                    future.release()
                    self._client.run_on_scheduler(distributed_compat.drop_topic, name)

    def _wait_for_result(self, future: Any) -> Any:
        """Return the result of `future`. Unlike `future.result()`, time out if the cluster has no workers."""
        last_time_with_workers = time.monotonic()
        while True:
            with suppress(TimeoutError):
                future.exception(timeout=1)
            if future.done():
                return future.result()
            if self._client.status != "running":
                raise RetryError(_CONNECTION_LOST_MESSAGE)
            if self._client.nthreads():
                last_time_with_workers = time.monotonic()
            elif time.monotonic() - last_time_with_workers > _get_connect_timeout():
                raise _build_no_workers_error()


def _pack_items(items: Sequence[Any]) -> Callable[[], Sequence[Any]]:
    """Serialize `items` to opaque bytes, so that the scheduler does not deserialize the metadata of every file."""
    return partial(_unpack_items, zlib.compress(pickle.dumps(items), 1))


def _unpack_items(packed_items: bytes) -> Sequence[Any]:
    return pickle.loads(zlib.decompress(packed_items))


def _check_access(is_accessible: Callable[[], object]) -> object:
    """Return `is_accessible()` as a bool, or the error that it raised."""
    try:
        return bool(is_accessible())
    except (StageError, OSError) as error:
        return error
