"""Access to the bytes of file splits, with one implementation for local files and one for object stores."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import pyarrow as pa

from lda_stage.dataset.fragments import FileSplit
from lda_stage.parquet import download
from lda_stage.parquet.metadata import translate_read_errors
from lda_stage.parquet.spill import SpillCache


@dataclass(frozen=True)
class LocalSource:
    """Read files in place. Decoding is the main cost, so `spill_cache` stores decoded columns."""

    spill_cache: SpillCache | None
    caches_decoded_columns: ClassVar[bool] = True

    def open_splits(
        self, splits: Sequence[FileSplit], column_names: Collection[str]
    ) -> Iterator[tuple[FileSplit, pa.NativeFile]]:
        """Yield each of `splits` with its open file."""
        for split in splits:
            with translate_read_errors(split.file_info):
                file = pa.OSFile(os.fsencode(split.file_info.path.location))  # A str path would have to be UTF-8.
            with file:
                yield split, file

    def supports_local_paths(self, splits: Sequence[FileSplit]) -> bool:
        return True

    @contextmanager
    def open_local_paths(self, splits: Sequence[FileSplit], column_names: Collection[str]) -> Iterator[list[str]]:
        """Yield the file system path of each of `splits`."""
        yield [split.file_info.path.location for split in splits]

    def estimate_download_memory(self, n_bytes: int) -> int:
        return 0


@dataclass(frozen=True)
class RemoteSource:
    """Download the requested columns. The transfer is the main cost, so `spill_cache` stores the encoded bytes."""

    spill_cache: SpillCache | None
    caches_decoded_columns: ClassVar[bool] = False

    def open_splits(
        self, splits: Sequence[FileSplit], column_names: Collection[str]
    ) -> Iterator[tuple[FileSplit, pa.NativeFile]]:
        """Yield each of `splits` with a local copy of its file, in which only `column_names` can be read."""
        download_split = partial(download.download_columns, column_names=column_names, spill_cache=self.spill_cache)
        for batch in _batch_by_size(splits, lambda split: split.file_info.size, download.MAX_IN_MEMORY_BYTES):
            files = batch[0].file_info.path.map_concurrently(download_split, batch)
            yield from zip(batch, files, strict=True)
            del files  # Free these copies before the next batch is downloaded.

    def supports_local_paths(self, splits: Sequence[FileSplit]) -> bool:
        """Return whether `splits` is a single file that is large enough to be downloaded to disk."""
        return len(splits) == 1 and splits[0].file_info.size > download.MAX_IN_MEMORY_BYTES

    @contextmanager
    def open_local_paths(self, splits: Sequence[FileSplit], column_names: Collection[str]) -> Iterator[list[str]]:
        """Yield the path of a local copy of `column_names`, valid in the context. Requires `supports_local_paths`."""
        file = download.download_columns(splits[0], column_names, self.spill_cache)
        yield [f"/dev/fd/{file.fileno()}"]

    def estimate_download_memory(self, n_bytes: int) -> int:
        """Return the peak memory, in bytes, of downloading a task of `n_bytes` stored bytes."""
        return 3 * min(n_bytes, download.MAX_IN_MEMORY_BYTES)


type FileSource = LocalSource | RemoteSource


def create_source(split: FileSplit, spill_cache: SpillCache | None = None) -> FileSource:
    """Return the source for the file system of `split`."""
    return RemoteSource(spill_cache) if split.file_info.path.is_remote else LocalSource(spill_cache)


def _batch_by_size[T](items: Sequence[T], get_size: Callable[[T], int], max_size: int) -> Iterator[list[T]]:
    """Yield consecutive `items` whose sizes sum to at most `max_size`. A larger item forms its own batch."""
    batch: list[T] = []
    batch_size = 0
    for item in items:
        if batch and batch_size + get_size(item) > max_size:
            yield batch
            batch = []
            batch_size = 0
        batch.append(item)
        batch_size += get_size(item)
    yield batch
