"""Returning freed memory to the operating system, after processing tens of thousands of columns."""

import ctypes
from contextlib import suppress

import pyarrow as pa

# A parsed footer takes 12 times its size, in small blocks that glibc retains for the thread that allocated them.
LARGE_FOOTER_BYTES = 2 << 20


def release_free_memory() -> None:
    pa.default_memory_pool().release_unused()
    with suppress(AttributeError):  # the C library is not glibc
        ctypes.CDLL(None).malloc_trim(0)
