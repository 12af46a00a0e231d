"""Thresholds that make glibc's malloc reuse freed blocks. A new mmap for each block doubles the time of a task."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lda_stage.executor.process_setting import ProcessSetting

# Constants of glibc's malloc.h and malloc.c.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_DEFAULT_MMAP_THRESHOLD = 128 << 10


def set_malloc_thresholds(mmap_bytes: int = 32 << 20, trim_bytes: int = 64 << 20) -> None:
    """Set M_MMAP_THRESHOLD and M_TRIM_THRESHOLD, by default to the values that glibc adopts after freeing 32 MiB."""
    with suppress(AttributeError):  # the C library is not glibc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
        mallopt(_M_TRIM_THRESHOLD, trim_bytes)


def _read_initial_thresholds() -> tuple[int, int] | None:
    """Return the mmap and trim thresholds that the process's initial environment fixed, or None."""
    try:
        assignments = Path("/proc/self/environ").read_bytes().split(b"\0")
        environment = {name: value for name, _, value in (assignment.partition(b"=") for assignment in assignments)}
        mmap_bytes = int(environment.get(b"MALLOC_MMAP_THRESHOLD_", _DEFAULT_MMAP_THRESHOLD))
        return mmap_bytes, int(environment[b"MALLOC_TRIM_THRESHOLD_"])
    except OSError, KeyError, ValueError:
        return None


@contextmanager
def _raise_malloc_thresholds() -> Iterator[None]:
    """Temporarily raise the mmap and trim thresholds, which Dask's nanny fixes through MALLOC_TRIM_THRESHOLD_."""
    initial_thresholds = _read_initial_thresholds()
    if initial_thresholds:
        set_malloc_thresholds()
    try:
        yield
    finally:
        if initial_thresholds:
            set_malloc_thresholds(*initial_thresholds)


MALLOC_THRESHOLDS = ProcessSetting(_raise_malloc_thresholds)
