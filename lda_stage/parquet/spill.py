"""A cache in TMPDIR for data that pass 1 of `run` reads and that is expensive to download or decode again in pass 2.

It affects only speed. Data that exceeds the limit or cannot be written is read again, with the same result.
"""

import os
import threading
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import pyarrow as pa

from lda_stage.dataset.fragments import FileSplit
from lda_stage.parquet.temporary_files import create_temporary_file

_MIN_FILE_BYTES = 4096  # A file occupies at least one block.


class _CachedFile(NamedTuple):
    column_names: frozenset[str]
    file: pa.NativeFile  # Unlinked, so that a killed process leaves no file behind.


class SpillCache:
    """A cache shared by the threads of one process. The key of each file is the identity of its first split."""

    def __init__(self, max_bytes: int, extra_column_names: Collection[str]) -> None:
        """`extra_column_names` are the columns that pass 2 reads in addition to those of pass 1."""
        self._extra_column_names = frozenset(extra_column_names)
        self._remaining_bytes = max_bytes
        self._remaining_file_count = os.sysconf("SC_OPEN_MAX") // 2
        self._accepts_files = True
        self._evicts_on_release = False
        self._files: dict[Any, _CachedFile] = {}
        self._lock = threading.Lock()

    def has_capacity(self, n_bytes: int) -> bool:
        return (
            self._accepts_files
            and max(n_bytes, _MIN_FILE_BYTES) <= self._remaining_bytes
            and self._remaining_file_count > 0
        )

    def get_column_names(self, split: FileSplit, names: Iterable[str]) -> list[str]:
        """Return the stored columns that either pass reads, in file order. `names` are those of pass 1."""
        required_names = {
            *names,
            *split.file_schema.get_top_level_columns(self._extra_column_names),
            *split.fragment.partition.values,
        }
        return [name for name in split.file_schema.leaf_indices if name in required_names]

    def reserve(self, n_bytes: int) -> bool:
        """Reserve `n_bytes` for one file, and return whether the cache had the capacity."""
        with self._lock:
            if is_reserved := self.has_capacity(n_bytes):
                self._remaining_bytes -= max(n_bytes, _MIN_FILE_BYTES)
                self._remaining_file_count -= 1
            return is_reserved

    def put_file(self, split: FileSplit, names: Iterable[str], file: pa.NativeFile) -> None:
        self._files[split.identity] = _CachedFile(frozenset(names), file)

    def get_file(self, split: FileSplit, names: Iterable[str]) -> pa.NativeFile | None:
        cached_file = self._files.get(split.identity)
        return cached_file.file if cached_file and cached_file.column_names.issuperset(names) else None

    def put_table(self, split: FileSplit, table: pa.Table) -> None:
        try:
            with ExitStack() as exit_stack:
                sink, source = create_temporary_file(exit_stack, pa.OSFile)
                with pa.ipc.new_stream(sink, table.schema) as writer:
                    writer.write_table(table)
        except OSError:
            self.close()
        else:
            self.put_file(split, table.column_names, source)

    def get_table(self, split: FileSplit, names: Iterable[str]) -> pa.Table | None:
        file = self.get_file(split, names)
        return file and pa.ipc.open_stream(file.get_stream(0, os.fstat(file.fileno()).st_size)).read_all()

    def begin_pass_2(self) -> None:
        self._accepts_files = False
        self._evicts_on_release = True

    def close(self) -> None:
        """Drop all files and reject further reservations. A file is deleted when its last reader releases it."""
        self._accepts_files = False
        self._files.clear()

    def release_splits(self, splits: Iterable[FileSplit]) -> None:
        """Evict the files of `splits` if pass 2 has begun."""
        if self._evicts_on_release and self._files:
            for split in splits:
                self._files.pop(split.identity, None)
