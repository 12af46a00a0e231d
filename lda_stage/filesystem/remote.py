"""Paths on an fsspec store. Any store can be read, but publishing requires the conditional writes of S3."""

import errno
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, Self, cast

import fsspec

from lda_stage.errors import ConfigError, RetryError, StageError
from lda_stage.filesystem.error_translation import translate_store_error
from lda_stage.filesystem.glob import match_glob
from lda_stage.filesystem.path import CLIENTS, CLIENTS_LOCK, FileInfo, NameFilter, StoragePath, exclude_no_names
from lda_stage.redaction import find_secrets

_S3_CONFIG = {"retries": {"mode": "standard", "max_attempts": 5}, "max_pool_connections": 64}
_PRECONDITION_FAILED_CODES = ("PreconditionFailed", "412", "NoSuchKey")
_CONFLICT_CODES = ("ConditionalRequestConflict", "OperationAborted", "409")
_CONFLICT_BACKOFF_SECONDS = (0.0, 0.1, 0.2, 0.4, 0.8, 1.6)  # the delay before each attempt of a conditional write
_MAX_PUT_BYTES = 5 << 30  # S3's limit for a single request
_UPLOAD_BLOCK_BYTES = 16 << 20
_MODIFICATION_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")  # the key depends on the store

_Details = dict[str, Any]  # the metadata of one object, as fsspec's `info` returns it


class RemotePath(StoragePath):
    __slots__ = ("options",)
    is_remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.location = url
        self.options = options

    def with_location(self, location: str) -> Self:
        return type(self)(location, self.options)

    def normalize_scheme(self) -> Self:
        return self.with_location("s3" + self.location[3:]) if self.location.startswith("s3a://") else self

    def resolve(self) -> Self:
        return self.normalize_scheme()

    @property
    def _is_s3(self) -> bool:
        return self.location.startswith(("s3://", "s3a://"))

    def _get_client(self) -> Any:
        bucket_url = "/".join(self.location.split("/")[:3])
        cache_key = (os.getpid(), bucket_url, repr(self.options))
        with CLIENTS_LOCK:
            if cache_key not in CLIENTS:
                options = {**self.options, "use_listings_cache": False, "skip_instance_cache": True}
                if self._is_s3:
                    options["config_kwargs"] = _S3_CONFIG | options.get("config_kwargs", {})
                client = fsspec.core.url_to_fs(self.location, **options)[0]
                if self._is_s3:
                    client.retries = 2  # s3fs nests two retry loops around botocore's, so the three counts multiply
                    client.connect()
                CLIENTS[cache_key] = client
            return CLIENTS[cache_key]

    @contextmanager
    def _use_client(self) -> Iterator[Any]:
        """Yield the fsspec client, and classify any exception of the block as permanent or transient."""
        try:
            yield self._get_client()
        except StageError:
            raise
        except Exception as error:  # each store's library defines its own exception classes
            secrets = list(find_secrets([self.location, self.options]))
            raise translate_store_error(error, self, secrets, self._is_s3) from None

    def _build_file_info(self, details: _Details) -> FileInfo:
        stored_time = next((details[key] for key in _MODIFICATION_TIME_KEYS if key in details), 0)
        modification_time = stored_time.timestamp() if hasattr(stored_time, "timestamp") else stored_time
        modified_seconds = modification_time if isinstance(modification_time, float | int) else 0
        etag = details.get("ETag") or details.get("etag")
        # A recent timestamp with a resolution of one second may also be the timestamp of the next rewrite.
        is_ambiguous_time = modified_seconds % 1 == 0 and time.time() - modified_seconds < 2
        has_unreliable_version = not etag and (not modification_time or is_ambiguous_time)
        return FileInfo(
            self, details["size"], str(etag or modification_time), float(modified_seconds), has_unreliable_version
        )

    def _relativize_listing(self, listing: dict[str, _Details]) -> list[tuple[str, _Details]]:
        """Return the items of `listing` below this path, by relative path and without directory marker objects."""
        prefix = fsspec.core.strip_protocol(self.location).rstrip("/") + "/"
        parent_prefixes = {key.rpartition("/")[0] + "/" for key in listing}
        directories = {parent[:i] for parent in parent_prefixes for i in _find_slash_indices(parent)}
        items = []
        for key, details in listing.items():
            is_marker = key.endswith("/") or (key in directories and details["type"] == "file" and not details["size"])
            if key.startswith(prefix) and not is_marker:
                items.append((key.removeprefix(prefix), details))
        return items

    def stat(self) -> FileInfo | None:
        try:
            with self._use_client() as client, suppress(FileNotFoundError):
                details = client.info(self.location)
                return self._build_file_info(details) if details["type"] == "file" else None
        except PermissionError:
            if not self._is_absent_from_listing():
                raise
        return None

    def _is_absent_from_listing(self) -> bool:
        """Return whether listings show that this path is not a file.

        If a policy allows listing only some prefixes, S3 returns 403 instead of 404 for a key that does not exist.
        """
        is_listable = False
        with suppress(PermissionError):
            if self.list_names():
                return True
            is_listable = True
        try:
            return self.name not in self.parent.list_names()
        except PermissionError:
            return is_listable

    def list_names(self) -> list[str]:
        with self._use_client() as client, suppress(FileNotFoundError):
            listing = {details["name"]: details for details in client.ls(self.location, detail=True)}
            return [name for name, _ in self._relativize_listing(listing)]
        return []

    def walk(self, is_excluded: NameFilter = exclude_no_names) -> Iterator[FileInfo]:
        items = []
        with self._use_client() as client, suppress(FileNotFoundError):
            items = self._relativize_listing(client.find(self.location, detail=True))
        for relative_path, details in items:
            if not any(map(is_excluded, relative_path.split("/"))):
                yield (self / relative_path)._build_file_info(details)

    def glob(self, pattern: str, is_excluded: NameFilter) -> list[FileInfo | StoragePath]:
        try:
            with self._use_client() as client:
                items = self._relativize_listing(client.glob((self / pattern).location, detail=True))
        except PermissionError:  # fsspec first requests this directory's key, which a policy for its prefix denies
            return match_glob(self, pattern, is_excluded, lambda path: path.stat() or path)
        matches: list[FileInfo | StoragePath] = []
        for relative_path, details in items:
            if not any(map(is_excluded, relative_path.split("/"))):
                path = self / relative_path
                matches.append(path._build_file_info(details) if details["type"] == "file" else path)
        return matches

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        try:
            with self._use_client() as client:
                if stop is None and self._is_s3:  # without max_concurrency=1, s3fs first requests the size
                    return client.cat_file(self.location, start=start or None, max_concurrency=1)
                return client.cat_file(self.location, start=start, end=stop)
        except PermissionError:
            if self._is_absent_from_listing():
                raise FileNotFoundError(errno.ENOENT, "No such file", str(self)) from None
            raise

    def write(
        self, data: bytes | bytearray, temporary_directory: StoragePath | None = None, durable: bool = True
    ) -> None:
        with self._use_client() as client:
            client.pipe_file(self.location, bytes(data))

    @contextmanager
    def create(self, temporary_directory: StoragePath | None = None, durable: bool = True) -> Iterator[IO[bytes]]:
        with self._use_client() as client:
            # An S3 upload is always atomic, and with autocommit a small object requires one request instead of three.
            file = client.open(self.location, "wb", autocommit=self._is_s3, block_size=_UPLOAD_BLOCK_BYTES)
        try:
            yield cast(IO[bytes], _UploadFile(self, file))
            with self._use_client():
                file.close()
                if not self._is_s3:
                    file.commit()
        except BaseException:
            with suppress(Exception):  # the original error may be a failure of the store
                file.closed = True  # otherwise garbage collection would upload the buffered bytes
                file.discard()
            raise

    def copy_to(self, target: StoragePath) -> None:
        with self._use_client() as client:
            client.cp_file(self.location, target.location)

    def delete(self) -> None:
        with self._use_client() as client, suppress(FileNotFoundError):
            client.rm_file(self.location)

    @contextmanager
    def acquire_exclusive_lock(self) -> Iterator[None]:
        """Verify on this file that the store rejects a write whose precondition fails. Object stores have no locks."""
        if self._is_s3 and not self.stat():
            self.write(b"")
        stale_info = FileInfo(self, 0, f'"{"0" * 32}"', 0.0)
        if not self._is_s3 or self.compare_and_swap(b"", None, self) or self.compare_and_swap(b"", stale_info, self):
            raise self._build_unsupported_store_error()
        yield

    def write_if_absent(self, data: bytes, temporary_directory: StoragePath) -> bool:
        return self.compare_and_swap(data, None, temporary_directory)

    def compare_and_swap(self, data: bytes, expected: FileInfo | None, temporary_directory: StoragePath) -> bool:
        precondition = {"IfMatch": expected.version} if expected else {"IfNoneMatch": "*"}
        if len(data) >= _MAX_PUT_BYTES:
            raise ConfigError(f"Cannot write {self} conditionally: it has {len(data):,} bytes, and S3 allows 5 GiB.")
        for backoff_seconds in _CONFLICT_BACKOFF_SECONDS:
            time.sleep(backoff_seconds)
            with self._use_client() as client:
                try:
                    # From twice `chunksize` on, s3fs makes a multipart upload, which it completes unconditionally.
                    client.pipe_file(self.location, data, chunksize=_MAX_PUT_BYTES, **precondition)
                    return True
                except OSError as error:
                    error_code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                    if error_code in _PRECONDITION_FAILED_CODES:
                        return False
                    if error_code in ("NotImplemented", "501"):
                        raise self._build_unsupported_store_error() from None
                    # A 409 is inconclusive: the write in progress may fail, or be a timed-out attempt of this call.
                    if error_code not in _CONFLICT_CODES:
                        raise
        raise RetryError(
            f"The store returned 409 Conflict to {len(_CONFLICT_BACKOFF_SECONDS)} attempts to write {self}: "
            "another write to it is in progress. Try again."
        )

    def _build_unsupported_store_error(self) -> ConfigError:
        return ConfigError(
            f"The store of {self.parent} does not enforce S3's conditional writes, so concurrent runs could overwrite "
            "each other. Publish to a local disk or to a store that enforces them, then copy the data to this store "
            "with `lda-stage export`."
        )


def _find_slash_indices(key: str) -> list[int]:
    return [i for i, character in enumerate(key) if character == "/"]


class _UploadFile:
    """A wrapper of a writable fsspec file that classifies its errors like those of any other request."""

    closed = False

    def __init__(self, path: RemotePath, file: Any) -> None:
        self._path = path
        self._file = file

    def write(self, data: bytes) -> int:
        with self._path._use_client():
            return self._file.write(data)

    def flush(self) -> None:
        """No-op, because fsspec uploads each block when it is full."""
