"""Wrappers of the undocumented APIs of `distributed`. The cluster tests fail if one of these APIs changes."""

from typing import Any

# Dask's nanny sets these in the parent process, besides those in its `pre-spawn-environ` setting.
NANNY_VARIABLES = ("PYTHONHASHSEED", "__DASK_PARENT_PID")


def is_task_cancelled(worker: Any) -> bool:
    """Return whether the scheduler has cancelled the task that the current thread of `worker` is running."""
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled"


def drop_topic(topic: str, dask_scheduler: Any) -> None:
    """Remove `topic` with its subscribers and events. After `unsubscribe_topic`, the scheduler retains the events."""
    dask_scheduler._broker._topics.pop(topic, None)


def is_connection_failure(error: OSError) -> bool:
    """Return whether `error` is a failed connection. `distributed` raises a plain OSError for a connect timeout."""
    return isinstance(error, ConnectionError) or "Timed out" in str(error)
