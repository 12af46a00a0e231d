"""Validation of a table's data file against the size and row count in the log. Such files are immutable."""

from lda_stage.dataset.fragments import FileExtent
from lda_stage.errors import DataError
from lda_stage.filesystem import FileInfo, StoragePath


def require_logged_size(file_info: FileInfo, extent: FileExtent | None) -> None:
    if extent is not None and file_info.size != extent.size:
        raise _build_mismatch_error(file_info.path, file_info.size, extent.size, "bytes")


def require_logged_row_count(path: StoragePath, row_count: int, extent: FileExtent | None) -> None:
    if extent is not None and extent.row_count is not None and row_count != extent.row_count:
        raise _build_mismatch_error(path, row_count, extent.row_count, "rows")


def _build_mismatch_error(path: StoragePath, actual: int, expected: int, unit: str) -> DataError:
    return DataError(
        f"{path} has {actual:,} {unit}, but its table's log records {expected:,}: the file was truncated or "
        "overwritten after its commit. Restore it, or rewrite its rows through the table."
    )
