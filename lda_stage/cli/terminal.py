"""Logging and progress on stderr: progress bars on a terminal, and timestamped lines otherwise."""

import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lda_stage.errors import format_count
from lda_stage.redaction import escape_control_characters

log = logging.getLogger("lda_stage")

_PROGRESS_INTERVAL_SECONDS = 10


class _RedactingHandler(logging.Handler):
    def __init__(self, redact_message: Callable[[str], str], level: int = logging.NOTSET) -> None:
        super().__init__(level)
        self._redact_message = redact_message

    def emit(self, record: logging.LogRecord) -> None:
        timestamp = "" if sys.stderr.isatty() else time.strftime("%Y-%m-%dT%H:%M:%S%z ")
        level_prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        message = escape_control_characters(self._redact_message(record.getMessage()))
        with suppress(OSError):  # a full or closed stderr must not fail the run
            print(f"{timestamp}{level_prefix}{message}", file=sys.stderr, flush=True)


@contextmanager
def log_to_stderr(redact_message: Callable[[str], str]) -> Iterator[None]:
    """Write the package's log and the libraries' warnings to stderr, each passed through `redact_message`."""
    previous_level = log.level
    previous_last_resort = logging.lastResort
    handler = _RedactingHandler(redact_message)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    logging.lastResort = _RedactingHandler(redact_message, logging.WARNING)  # a library's warning may contain a URL
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        logging.lastResort = previous_last_resort


def print_json_result(result: dict[str, Any]) -> None:
    """Print `result` as the line of --json. A failure to print it does not change the exit code."""
    try:
        print(json.dumps(result), flush=True)
    except OSError as error:
        log.warning("Could not print the result: %s.", error.strerror)


@contextmanager
def show_progress(title: str, task_count: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of newly completed tasks, and log the elapsed time at the end."""
    start_time = time.monotonic()
    open_display = _show_progress_bar if sys.stderr.isatty() else _log_progress
    with open_display(title, task_count) as advance_progress:
        yield advance_progress
    log.info("%s: %s in %.1f s", title, format_count(task_count, "task"), time.monotonic() - start_time)


@contextmanager
def _show_progress_bar(title: str, task_count: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        bar_id = progress.add_task(title, total=task_count)
        yield lambda increment: progress.advance(bar_id, increment)


@contextmanager
def _log_progress(title: str, task_count: int) -> Iterator[Callable[[int], None]]:
    completed_count = 0
    last_log_time = time.monotonic()
    lock = threading.Lock()

    def advance_progress(increment: int) -> None:
        nonlocal completed_count, last_log_time
        with lock:
            completed_count = min(completed_count + increment, task_count)  # a task may run twice
            if time.monotonic() - last_log_time >= _PROGRESS_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                log.info("%s: %s of %s tasks", title, f"{completed_count:,}", f"{task_count:,}")

    yield advance_progress
