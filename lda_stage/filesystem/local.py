"""Paths on a POSIX file system. It uses `os`, because fsspec has no fsync, locks, links or nanosecond timestamps."""

import errno
import os
import re
import shutil
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Self

from lda_stage.errors import ConfigError, RetryError
from lda_stage.filesystem.glob import DANGLING_LINK, match_glob
from lda_stage.filesystem.path import FileInfo, NameFilter, StoragePath, exclude_no_names

# Network and FUSE mounts report an unsupported operation with any of these.
UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
_TEMPORARY_NAME_PATTERN = re.compile(r"\.lda-stage-[0-9a-f]{16}\.tmp")


def is_temporary_name(name: str) -> bool:
    """Return whether `name` is the name of a file that an atomic write has not renamed yet."""
    return _TEMPORARY_NAME_PATTERN.fullmatch(name) is not None


def _generate_temporary_name() -> str:
    return f".lda-stage-{os.urandom(8).hex()}.tmp"


class LocalPath(StoragePath):
    __slots__ = ()
    is_remote = False

    def __init__(self, location: str) -> None:
        self.location = location

    def with_location(self, location: str) -> Self:
        return type(self)(location)

    def resolve(self) -> Self:
        return self.with_location(os.path.realpath(self.location))

    def stat(self) -> FileInfo | None:
        try:
            status = os.stat(self.location)
        except FileNotFoundError, NotADirectoryError:
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        return FileInfo(self, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}", status.st_mtime)

    def list_names(self) -> list[str]:
        try:
            return os.listdir(self.location)
        except FileNotFoundError, NotADirectoryError:
            return []

    def _stat_file_or_directory(self) -> FileInfo | Self | None:
        """Return a FileInfo for a file or a dangling link, this path for a directory, and otherwise None."""
        if file_info := self.stat():
            return file_info
        if os.path.isdir(self.location):
            return self
        if os.path.islink(self.location):  # it is reported, because its target may have held input rows
            return FileInfo(self, 0, DANGLING_LINK, 0.0)
        return None

    def walk(self, is_excluded: NameFilter = exclude_no_names) -> Iterator[FileInfo]:
        pending_directories = deque([self])
        visited_locations = set()
        while pending_directories:
            directory = pending_directories.pop()
            real_location = directory.resolve().location
            if real_location in visited_locations:  # symbolic links can form a cycle
                continue
            visited_locations.add(real_location)
            for name in sorted(directory.list_names(), reverse=True):
                child = None if is_excluded(name) else (directory / name)._stat_file_or_directory()
                if child is None:
                    continue
                if isinstance(child, FileInfo):
                    yield child
                elif os.path.islink(child.location):  # links go last, so a directory is listed under its real name
                    pending_directories.appendleft(child)
                else:
                    pending_directories.append(child)

    def glob(self, pattern: str, is_excluded: NameFilter) -> list[FileInfo | StoragePath]:
        return match_glob(self, pattern, is_excluded, LocalPath._stat_file_or_directory)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if stop is None:
            with open(self.location, "rb") as file:
                file.seek(start)
                return file.read()
        return self.read_ranges([(start, stop)])[0]

    def read_ranges(self, byte_ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        # `os.open` requires half as many system calls as `open`, which matters when reading many footers.
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            return [os.pread(descriptor, stop - start, start) for start, stop in byte_ranges]
        finally:
            os.close(descriptor)

    @contextmanager
    def _replace_atomically(self, temporary_directory: StoragePath | None) -> Iterator[str]:
        """Yield a unique temporary path, and rename it to this path when the block succeeds."""
        directory_location = (temporary_directory or self.parent).location
        temporary_location = f"{directory_location}/{_generate_temporary_name()}"
        os.makedirs(directory_location, exist_ok=True)
        try:
            yield temporary_location
            os.makedirs(self.parent.location, exist_ok=True)
            os.replace(temporary_location, self.location)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary_location)
            raise

    @contextmanager
    def create(self, temporary_directory: StoragePath | None = None, durable: bool = True) -> Iterator[IO[bytes]]:
        with self._replace_atomically(temporary_directory) as location, open(location, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def touch(self) -> None:
        os.makedirs(self.parent.location, exist_ok=True)
        Path(self.location).touch()

    def write_if_absent(self, data: bytes, temporary_directory: StoragePath) -> bool:
        temporary_path = temporary_directory / _generate_temporary_name()
        temporary_path.write(data)
        os.makedirs(self.parent.location, exist_ok=True)
        try:
            os.link(temporary_path.location, self.location)
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in (*UNSUPPORTED_ERRNOS, errno.EPERM):
                raise
            raise ConfigError(
                f"The file system of {self} has no hard links, which are required to create this file exclusively. "
                "Write to another disk, or to S3."
            ) from None
        finally:
            temporary_path.delete()
        return True

    def copy_to(self, target: StoragePath) -> None:
        os.makedirs(target.parent.location, exist_ok=True)
        try:
            os.link(self.location, target.location)
        except OSError:  # some network and FUSE mounts have no hard links
            with open(self.location, "rb") as source_file, target.create() as target_file:
                shutil.copyfileobj(source_file, target_file)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.location)

    def remove_empty_directories(self) -> None:
        for directory, _, _ in os.walk(self.location, topdown=False):
            with suppress(OSError):  # the directory is not empty
                os.rmdir(directory)

    def restrict_to_writers(self) -> None:
        os.makedirs(self.location, exist_ok=True)
        mode = stat.S_IMODE(os.stat(self.location).st_mode)
        restricted_mode = mode
        for write_bit, class_bits in ((stat.S_IWGRP, stat.S_IRWXG), (stat.S_IWOTH, stat.S_IRWXO)):
            if not mode & write_bit:
                restricted_mode &= ~class_bits
        if restricted_mode == mode:
            return
        try:
            os.chmod(self.location, restricted_mode)
        except OSError as error:
            # chmod fails on a mount without file modes, and on a directory that another user owns.
            if error.errno not in (*UNSUPPORTED_ERRNOS, errno.EPERM):
                raise

    def sync(self) -> None:
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # A mount that rejects fsync on a directory has its own mechanism to persist directory entries.
            if error.errno not in (*UNSUPPORTED_ERRNOS, errno.EBADF) or not os.path.isdir(self.location):
                raise
        finally:
            os.close(descriptor)

    @contextmanager
    def acquire_exclusive_lock(self) -> Iterator[None]:
        import fcntl  # imported here, so that `load` works on platforms without this module

        os.makedirs(self.parent.location, exist_ok=True)
        with open(self.location, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel releases it when the process dies
            except BlockingIOError:
                raise RetryError(
                    f"Another run holds the lock on {self.parent}. Try again when it has finished."
                ) from None
            except OSError as error:
                if error.errno not in (*UNSUPPORTED_ERRNOS, errno.ENOLCK):
                    raise
                raise ConfigError(
                    f"The file system of {self.parent} has no flock ({error.strerror}), so concurrent runs could "
                    "overwrite each other. Mount it with locks, or publish to another disk and copy the data here "
                    "with `lda-stage export`."
                ) from None
            yield

    def compare_and_swap(self, data: bytes, expected: FileInfo | None, temporary_directory: StoragePath) -> bool:
        self.write(
            data, temporary_directory
        )  # `acquire_exclusive_lock` excludes other writers, so no comparison is required
        return True

    def set_symlink(self, target: str | None, temporary_directory: StoragePath) -> bool:
        current_target = os.readlink(self.location) if os.path.islink(self.location) else None
        if current_target is None and os.path.exists(self.location):
            message = "expected a symbolic link that lda-stage manages, found a file or directory; move or delete it"
            raise FileExistsError(errno.EEXIST, message, self.location)
        if current_target == target:
            return True
        if target is None:
            self.delete()
            return True
        try:
            with self._replace_atomically(temporary_directory) as location:
                os.symlink(target, location)
        except OSError as error:
            if error.errno not in (*UNSUPPORTED_ERRNOS, errno.EPERM):
                raise
            self.delete()  # a link that was copied to this file system would otherwise stay stale permanently
            return False
        return True
