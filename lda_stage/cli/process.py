"""Process-wide settings, signal handling and exit. Only the `lda-stage` program applies them, never the library."""

import gc
import importlib
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

from lda_stage.cli.lazy_imports import block_import, defer_numpy_submodules
from lda_stage.cli.pyarrow_compat import disable_pandas_detection
from lda_stage.cli.terminal import log
from lda_stage.config import Config
from lda_stage.errors import format_size

_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_PERIOD_SECONDS = 5
_MIN_ADDRESS_SPACE_BYTES = 4 << 30  # a small job on two cores reserves over 2 GiB
_MAX_OPEN_FILES = 1 << 16


def set_signal_handlers(handler: Any) -> None:
    """Install `handler` for SIGINT and SIGTERM, except for a signal that is ignored."""
    for signal_number in _TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # a shell ignores SIGINT for a background job
            signal.signal(signal_number, handler)


@dataclass
class SignalHandler:
    """Converts SIGINT and SIGTERM to KeyboardInterrupt, unless the command has begun to commit.

    In both cases, `force_exit` is called with the signal number after the grace period. That is as safe as SIGKILL.
    """

    force_exit: Callable[[int], NoReturn]
    is_committing: bool = False

    def begin_commit(self) -> None:
        self.is_committing = True

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        set_signal_handlers(signal.SIG_DFL)  # a second signal terminates the process immediately
        # A request to an unresponsive object store can block for minutes.
        signal.signal(signal.SIGALRM, lambda *_: self.force_exit(signal_number))
        signal.alarm(_GRACE_PERIOD_SECONDS)
        if not self.is_committing:
            raise KeyboardInterrupt(signal_number)


def configure_streams() -> None:
    """Open closed standard streams on /dev/null, and make output streams escape characters that they cannot encode.

    The next opened file would otherwise reuse the closed descriptor, and receive the messages of native libraries.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        stream = getattr(sys, name)
        is_output = name != "stdin"
        if stream is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if is_output else "r", errors="backslashreplace"))
        elif is_output:
            stream.reconfigure(errors="backslashreplace")


def warn_of_address_space_limit() -> None:
    """Log a low RLIMIT_AS in advance, because OpenBLAS, polars and the dynamic loader abort on a failed allocation."""
    limit_bytes = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit_bytes != resource.RLIM_INFINITY and limit_bytes < _MIN_ADDRESS_SPACE_BYTES:
        log.warning(
            "Virtual memory is limited to %s (ulimit -v), so a native library may abort the process. "
            "Remove the limit, and set compute.memory instead.",
            format_size(limit_bytes),
        )


def configure_process(config: Config | None) -> None:
    """Apply the settings that save time and memory, and import the modules that the command requires.

    Call this before any numerical library is imported. `config` is None for a command that takes no config file.
    """
    gc.disable()  # imports create many objects and almost no garbage
    _apply_settings(config.compute.workers if config else None, runs_tasks=config is not None)
    importlib.import_module("lda_stage.cli.commands")
    if config and config.compute.scheduler == "threads":
        from lda_stage.executor.threads import import_scheduler

        with block_import("jinja2"):  # an optional dependency of Dask, for its HTML representations
            import_scheduler()
    gc.freeze()  # later collections skip the objects that exist now
    gc.set_threshold(20_000, 100)
    gc.enable()


def _apply_settings(worker_count: int | None, runs_tasks: bool) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle OpenBLAS threads busy-wait
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")  # it logs tracebacks of errors that are handled
    logging.getLogger("distributed.client").disabled = True  # this logger has a separate level
    with suppress(ValueError, OSError):  # the spill cache opens one file per remote file, up to half of this limit
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _MAX_OPEN_FILES)), hard_limit))
    os.environ.setdefault("_RJEM_MALLOC_CONF", "narenas:1")  # a polars thread can reuse memory that another freed
    if worker_count:
        os.environ.setdefault("POLARS_MAX_THREADS", str(worker_count))
    disable_pandas_detection()
    defer_numpy_submodules()
    has_malloc_settings = any(name.startswith("MALLOC_") for name in os.environ)
    if runs_tasks and not has_malloc_settings:
        from lda_stage.executor.allocator import set_malloc_thresholds

        set_malloc_thresholds()


def exit_process(exit_code: int, skip_exit_handlers: bool = False) -> NoReturn:
    """Flush stdout and stderr, and exit with `exit_code`."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(exit_code))  # a pending alarm must not report a second outcome
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would flush again on exit, and change the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if "distributed" in sys.modules and not skip_exit_handlers:  # it registers exit handlers
        sys.exit(exit_code)
    os._exit(exit_code)  # all writes are durable, and interpreter shutdown takes a tenth of a small job's time
