"""Mutual exclusion of the writers to one directory, on any store. A killed process does not block later writers.

Each writer creates an empty lease file and then lists the directory, so of any two writers at least one detects the
other. The writer with the later token fails. The lease of a terminated process is removed: on the same machine a file
lock in TMPDIR detects the termination immediately, and otherwise the heartbeat times out.
"""

import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Self

from lda_stage.errors import RetryError, StageError
from lda_stage.filesystem.path import StoragePath

HEARTBEAT_SECONDS = 2.0
LEASE_TIMEOUT_SECONDS = 15.0

# Earlier releases look for these file name suffixes, so they must not change.
_LEASE_SUFFIX = "claim"
_HEARTBEAT_SUFFIX = "pulse"
_FILE_NAME_PATTERN = re.compile(rf"\.lda-stage-([0-9a-f]{{32}})\.({_LEASE_SUFFIX}|{_HEARTBEAT_SUFFIX})")


class LeaseExpiredError(RetryError):
    """This process sent no heartbeat for LEASE_TIMEOUT_SECONDS, and another process removed its lease."""


class _ObservedHeartbeat(NamedTuple):
    version: tuple[str, float] | None  # the heartbeat file's version and modification time; None if it is absent
    first_observed_time: float  # from `time.monotonic`


class Lease:
    def __init__(self, directory: StoragePath) -> None:
        self.directory = directory
        self.token = f"{time.time_ns():016x}{os.urandom(8).hex()}"  # tokens sort by creation time
        self.file = self._get_path(self.token, _LEASE_SUFFIX)
        self._last_heartbeat_time = time.time()

    def _get_path(self, token: str, suffix: str) -> StoragePath:
        return self.directory / f".lda-stage-{token}.{suffix}"

    @contextmanager
    def acquire(self) -> Iterator[Self]:
        """Hold the lease for the block. Raise RetryError if a live process has an earlier lease."""
        with ExitStack() as stack:
            _acquire_liveness_lock(self.token, stack)
            stack.callback(self._release_lease)
            self.file.touch()
            stop_event = threading.Event()
            heartbeat_thread = threading.Thread(target=self._send_heartbeats_until, args=(stop_event,), daemon=True)
            heartbeat_thread.start()
            stack.callback(heartbeat_thread.join)
            stack.callback(stop_event.set)
            self._wait_for_other_leases()
            yield self

    def require_valid_lease(self) -> None:
        """Raise LeaseExpiredError if the lease was removed. Call this before each modification of the directory.

        It accesses the store only if the last heartbeat is older than half of LEASE_TIMEOUT_SECONDS.
        """
        if time.time() - self._last_heartbeat_time > LEASE_TIMEOUT_SECONDS / 2:
            self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        start_time = time.time()
        # The heartbeat has its own file, because a delayed write to the lease file would recreate a removed lease.
        self._get_path(self.token, _HEARTBEAT_SUFFIX).touch()
        if not self.file.stat():
            raise LeaseExpiredError(
                f"The lease on {self.directory} expired after {LEASE_TIMEOUT_SECONDS:g} seconds without a heartbeat, "
                "and another process acquired it. Try again."
            )
        self._last_heartbeat_time = start_time

    def _send_heartbeats_until(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, StageError):  # `require_valid_lease` raises the error if it persists
                self._send_heartbeat()

    def _delete_lease_files(self, token: str) -> None:
        self._get_path(token, _HEARTBEAT_SUFFIX).delete()
        self._get_path(token, _LEASE_SUFFIX).delete()
        with suppress(OSError):
            _get_liveness_lock_path(token).unlink()

    def _release_lease(self) -> None:
        with suppress(OSError, StageError):  # the next writer deletes the remaining files
            self._delete_lease_files(self.token)

    def _wait_for_other_leases(self) -> None:
        """Return when every other lease is released or expired. Raise RetryError if an earlier lease is in use."""
        heartbeats: dict[str, _ObservedHeartbeat] = {}
        while True:
            matches = map(_FILE_NAME_PATTERN.fullmatch, self.directory.list_names())
            other_files = {(match[1], match[2]) for match in matches if match and match[1] != self.token}
            must_wait = False
            for token in {token for token, _ in other_files}:
                is_alive = (token, _LEASE_SUFFIX) in other_files and _check_liveness_lock(token)
                if is_alive is None:
                    is_alive = self._poll_heartbeat(token, heartbeats)
                if is_alive is False:
                    self._delete_lease_files(token)
                elif is_alive and token < self.token:
                    raise RetryError(f"Another process is writing to {self.directory}. Try again when it has finished.")
                else:
                    must_wait = True
            if not must_wait:
                return
            time.sleep(HEARTBEAT_SECONDS / 8)

    def _poll_heartbeat(self, token: str, heartbeats: dict[str, _ObservedHeartbeat]) -> bool | None:
        """Update `heartbeats`. Return True if the heartbeat of `token` changed, False if it timed out, else None."""
        file_info = self._get_path(token, _HEARTBEAT_SUFFIX).stat()
        version = None if file_info is None else (file_info.version, file_info.modified)
        current_heartbeat = _ObservedHeartbeat(version, time.monotonic())
        previous_heartbeat = heartbeats.setdefault(token, current_heartbeat)
        if previous_heartbeat.version != current_heartbeat.version:
            heartbeats[token] = current_heartbeat
            return True
        has_timed_out = (
            current_heartbeat.first_observed_time - previous_heartbeat.first_observed_time > LEASE_TIMEOUT_SECONDS
        )
        return False if has_timed_out else None


def _get_liveness_lock_path(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"lda-stage-{token}.lock")


def _lock_file(file: IO[bytes]) -> None:
    import fcntl  # imported here, so that `save` works on platforms without this module

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _acquire_liveness_lock(token: str, stack: ExitStack) -> None:
    """Lock a file in TMPDIR until `stack` exits. The kernel releases the lock if this process terminates."""
    with suppress(OSError):
        try:
            lock_file = stack.enter_context(_get_liveness_lock_path(token).open("xb"))
            _lock_file(lock_file)
        except OSError, ImportError:
            _get_liveness_lock_path(token).unlink()  # an unlocked file would indicate that this process is dead


def _check_liveness_lock(token: str) -> bool | None:
    """Return whether the holder of `token` is alive, or None if this machine has no liveness lock for it."""
    try:
        with _get_liveness_lock_path(token).open("rb") as file:
            _lock_file(file)
    except BlockingIOError:
        return True
    except OSError, ImportError:
        return None
    return False
