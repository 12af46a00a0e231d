"""The abstract path interface, and the process-wide cache of fsspec clients."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any, NamedTuple, Self

from lda_stage.redaction import redact_url

# File systems and operating systems create these entries even in a new directory.
SYSTEM_NAMES = ("lost+found", ".snapshot", ".snapshots", ".zfs", ".DS_Store")
_MAX_CONCURRENT_REQUESTS = 16

# The fsspec clients by process id, bucket URL and options. fsspec's cache is per thread, and an S3 client takes 0.1 s
# to create.
CLIENTS: dict[tuple[int, str, str], Any] = {}
CLIENTS_LOCK = threading.Lock()

NameFilter = Callable[[str], bool]  # returns True for the name of a file or directory that must be skipped


def exclude_no_names(name: str) -> bool:
    return False


def clear_clients() -> None:
    """Drop the cached clients and the credentials that they store. A job that is still running reconnects."""
    with CLIENTS_LOCK:
        CLIENTS.clear()


@contextmanager
def clear_clients_on_exit() -> Iterator[None]:
    try:
        yield
    finally:
        clear_clients()


class FileInfo(NamedTuple):
    """The metadata of a file at the time that it was listed."""

    path: StoragePath
    size: int  # in bytes
    version: str  # mtime and ctime in nanoseconds, or the ETag; it changes when the file is rewritten
    modified: float  # in seconds since the Unix epoch
    has_unreliable_version: bool = False  # a rewrite may keep `version`, so results for this file must not be cached


class StoragePath(ABC):
    """The path of a file or directory, which need not exist. It can be serialized and sent to a worker."""

    __slots__ = ("location",)
    location: str
    is_remote: bool

    def __str__(self) -> str:
        return redact_url(self.location) if self.is_remote else self.location

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoragePath) and self.location == other.location

    def __hash__(self) -> int:
        return hash(self.location)

    def __truediv__(self, relative_path: str) -> Self:
        return self.with_location(f"{self.location.rstrip('/')}/{relative_path}") if relative_path else self

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """The parent directory. A root is its own parent."""
        parent_location = self.location.rpartition("/")[0]
        return self if parent_location.endswith(":/") else self.with_location(parent_location or "/")

    def relative_to(self, root: StoragePath) -> str:
        """Return the part of this path that follows `root`, with any URL encoding of the protocol decoded."""
        return self.location.removeprefix(root.location)

    def get_ancestors(self) -> list[Self]:
        """Return this path and all its parent directories, innermost first."""
        return [self] if self.parent.location == self.location else [self, *self.parent.get_ancestors()]

    def contains(self, other: StoragePath) -> bool:
        """Return whether `other` is this path or a descendant of it, after resolving symbolic links."""
        return f"{other.resolve().location}/".startswith(f"{self.resolve().location.rstrip('/')}/")

    def is_file(self) -> bool:
        """Return whether this path is a file. An empty object on a remote store is a directory marker."""
        file_info = self.stat()
        return file_info is not None and (file_info.size > 0 or not self.is_remote)

    def normalize_scheme(self) -> Self:
        """Return this path with its canonical URL scheme. Unlike `resolve`, this does not follow symbolic links."""
        return self

    def map_concurrently[T, R](
        self, function: Callable[[T], R], items: Sequence[T], max_workers: int = _MAX_CONCURRENT_REQUESTS
    ) -> list[R]:
        """Return `function(item)` for each of `items`. For a remote path, up to `max_workers` calls run at a time."""
        if not self.is_remote or len(items) < 2:
            return [function(item) for item in items]
        with ThreadPoolExecutor(min(max_workers, _MAX_CONCURRENT_REQUESTS)) as pool:
            return list(pool.map(function, items))

    def write(
        self, data: bytes | bytearray, temporary_directory: StoragePath | None = None, durable: bool = True
    ) -> None:
        """Replace this file with `data` atomically. The other parameters are those of `create`."""
        with self.create(temporary_directory, durable) as file:
            file.write(data)

    def touch(self) -> None:
        """Create this file empty, or update the modification time of an empty file."""
        self.write(b"")

    @abstractmethod
    def write_if_absent(self, data: bytes, temporary_directory: StoragePath) -> bool:
        """Create this file with `data` atomically, unless it exists. Return whether it was created."""

    @abstractmethod
    def with_location(self, location: str) -> Self:
        """Return the path `location` with the storage options of this path."""

    @abstractmethod
    def resolve(self) -> Self:
        """Return the canonical form of this path, which is equal for all its aliases."""

    @abstractmethod
    def stat(self) -> FileInfo | None:
        """Return the metadata of this file, or None if this path is a directory or does not exist."""

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the names in this directory, or an empty list if this path is not a directory."""

    @abstractmethod
    def walk(self, is_excluded: NameFilter = exclude_no_names) -> Iterator[FileInfo]:
        """Yield every file below this directory, except those with a path segment that `is_excluded` accepts."""

    @abstractmethod
    def glob(self, pattern: str, is_excluded: NameFilter) -> list[FileInfo | StoragePath]:
        """Return the matches of `pattern` below this directory: a FileInfo for a file, and a path for a directory."""

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Return the bytes from offset `start` up to offset `stop`, or up to the end of the file."""

    def read_ranges(self, byte_ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return [self.read(start, stop) for start, stop in byte_ranges]

    @abstractmethod
    def create(
        self, temporary_directory: StoragePath | None = None, durable: bool = True
    ) -> AbstractContextManager[IO[bytes]]:
        """Open a file that atomically replaces this path if the block succeeds, and is discarded otherwise.

        A local file is written in `temporary_directory`, by default the parent directory, and synced if `durable`.
        """

    @abstractmethod
    def copy_to(self, target: StoragePath) -> None:
        """Copy this file to `target` on the same store, by a hard link or a server-side copy."""

    @abstractmethod
    def delete(self) -> None:
        """Delete this file if it exists."""

    def remove_empty_directories(self) -> None:
        """Remove the empty directories of this tree, including its root. An object store has no directories."""

    def restrict_to_writers(self) -> None:
        """Create this directory, and deny access to users who cannot write to it. An object store has no file modes."""

    def sync(self) -> None:
        """Make this file, or the entries of this directory, durable. Writes to an object store are already durable."""

    @abstractmethod
    def acquire_exclusive_lock(self) -> AbstractContextManager[None]:
        """Create this file if it is absent, and make `compare_and_swap` safe against other processes in the block."""

    @abstractmethod
    def compare_and_swap(self, data: bytes, expected: FileInfo | None, temporary_directory: StoragePath) -> bool:
        """Replace this file with `data` if it still matches `expected`, and return whether it was replaced.

        An `expected` of None requires that the file is absent. The caller must hold `acquire_exclusive_lock`. After a
        result of False, no attempt of this call can commit later. After an exception from an object store, an attempt
        may still commit.
        """

    def set_symlink(self, target: str | None, temporary_directory: StoragePath) -> bool:
        """Set this symbolic link to `target`, or remove the link if `target` is None. Return False if unsupported."""
        return False
