"""Classification of operating system and object store errors into StageError types, which set the exit code."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lda_stage.errors import (
    DISK_FULL_ERRNOS,
    ConfigError,
    DataError,
    RetryError,
    StageError,
    describe_encoding_remedy,
    format_size,
)
from lda_stage.filesystem.local import UNSUPPORTED_ERRNOS
from lda_stage.filesystem.path import StoragePath, clear_clients
from lda_stage.redaction import find_secrets, redact_text

_PERMANENT_ERRNOS = (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)
_PERMANENT_ERROR_TYPES = (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError)
# These are matched by name, because botocore is an optional dependency.
_BOTOCORE_CONFIG_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "ProfileNotFound")
# The dynamic loader, CPython and Arrow report these failures by message only.
_THREAD_FAILURES = ("can't start new thread", "Failed to launch worker thread")
_ALLOCATION_FAILURES = ("failed to map segment", "cannot map zero-fill", "bad_alloc", os.strerror(errno.ENOMEM))


@contextmanager
def translate_errors(destination: object, secrets: Sequence[str] = ()) -> Iterator[None]:
    """Re-raise an environment error as a StageError, redact `secrets` from its message, and clear the store clients.

    Readers translate their own errors, so an OSError that reaches this block is a failure to write to `destination`.
    """
    try:
        yield
    except Exception as error:
        stage_error = translate_environment_error(error) or _translate_write_error(error, destination)
        if stage_error is None:
            raise
        stage_error.args = (redact_text(str(stage_error), [*secrets, *find_secrets(destination)]),)
        raise stage_error from None
    finally:
        clear_clients()


def _translate_write_error(error: Exception, destination: object) -> StageError | None:
    """Return the StageError for `error`, or None if `error` is neither an OSError nor a StageError and so is a bug."""
    if not isinstance(error, OSError):
        return error if isinstance(error, StageError) else None
    cause = f"{error.filename2 or error.filename or destination}: {error.strerror or error}"
    if is_disk_full(error):
        return RetryError(f"The disk is full at {cause}. Free disk space, then try again.")
    if (
        isinstance(error, _PERMANENT_ERROR_TYPES)
        or error.errno in _PERMANENT_ERRNOS
        or "bucket does not exist" in cause
    ):
        return ConfigError(f"Cannot write to {cause}. Check the path and its permissions.")
    if error.errno in UNSUPPORTED_ERRNOS:
        return ConfigError(
            f"The file system does not support a required operation at {cause}. Write to another disk, or to S3."
        )
    return RetryError(f"I/O error at {cause}. Try again.")


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS


def is_input_error(error: BaseException) -> bool:
    """Return whether a reader may attribute `error` to its input. Otherwise it must re-raise `error` unchanged.

    A StageError is already classified. A full temporary directory and a MemoryError are not caused by the input.
    """
    return not (isinstance(error, StageError | MemoryError) or is_disk_full(error))


def build_read_error(error: BaseException, subject: object, remedy: str, cause: str | None = None) -> DataError:
    """Return the DataError for a failed read of `subject`. `cause` defaults to the message of `error`."""
    if cause is None:
        cause = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
    if isinstance(error, PermissionError):
        remedy = "Check its permissions"
    return DataError(f"Cannot read {subject}: {cause}. {remedy}.")


def translate_store_error(error: Exception, path: StoragePath, secrets: Sequence[str], is_s3: bool) -> Exception:
    """Return the exception to raise, without `secrets`, for `error` from the fsspec client of `path`.

    The client has already exhausted its retries. FileNotFoundError and PermissionError keep their types, because their
    exit code depends on whether `path` is an input or an output.
    """
    for error_type in (FileNotFoundError, PermissionError):
        if isinstance(error, error_type):
            return error_type(redact_text(str(error), secrets))
    if isinstance(error, ImportError):
        if is_s3:
            return ConfigError("Paths on S3 require s3fs. Install lda-stage with its s3 extra.")
        return ConfigError(f"Cannot access {path}: {error}. Install the fsspec package for its protocol.")
    cause = redact_text(f"{type(error).__name__}: {error}", secrets)
    if isinstance(error, TypeError | ValueError) or type(error).__name__ in _BOTOCORE_CONFIG_ERRORS:
        hint = ", which use s3fs's parameter names, such as key, secret and endpoint_url" if is_s3 else ""
        return ConfigError(f"Cannot use {path} ({cause}). Check the URL and storage_options{hint}.")
    return RetryError(f"A request to the store failed for {path} ({cause}). Try again.")


def translate_environment_error(error: Exception) -> StageError | None:
    """Return the StageError for a resource limit or locale of this process, or None if `error` has another cause."""
    message = str(error)
    # EMFILE is matched by message, because polars, the import system and our readers wrap it in other exception types.
    if os.strerror(errno.EMFILE) in message:
        return RetryError("Too many open files. Raise the limit (ulimit -n), or lower compute.workers, and try again.")
    is_thread_failure = any(pattern in message for pattern in _THREAD_FAILURES)
    is_allocation_failure = isinstance(error, MemoryError) or any(
        pattern in message for pattern in _ALLOCATION_FAILURES
    )
    if (is_thread_failure or is_allocation_failure) and (limit_message := _describe_memory_limit()):
        return ConfigError(limit_message)
    if is_thread_failure:
        return RetryError("Cannot start a thread. Raise the process limit (ulimit -u), or lower compute.workers.")
    if isinstance(error, MemoryError):
        return DataError("The job ran out of memory. Set compute.memory to the memory that is available to the job.")
    if "No usable temporary directory" in message:
        return ConfigError("No temporary directory is writable. Set TMPDIR to a writable directory.")
    if isinstance(error, UnicodeEncodeError):
        return ConfigError(f"Cannot encode {error.object[:200]!a} as {error.encoding}. {describe_encoding_remedy()}")
    return None


def _describe_memory_limit() -> str | None:
    """Return an error message that names the virtual memory limit of this process, or None if it has none."""
    import resource  # imported here, so that `save` works on platforms without this module

    for resource_id, ulimit_option in ((resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")):
        limit_bytes = resource.getrlimit(resource_id)[0]
        if limit_bytes != resource.RLIM_INFINITY:
            return (
                f"The process reached its virtual memory limit of {format_size(limit_bytes)} (ulimit {ulimit_option}). "
                "Libraries reserve more virtual memory than they use: remove the limit, and set compute.memory instead."
            )
    return None
