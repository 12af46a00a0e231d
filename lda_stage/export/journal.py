"""The export journal: the list of valid parts, by which the next export completes or reverts an interrupted one.

polars cannot read a directory that has a non-empty file other than Parquet. So immediately before `_SUCCESS` is deleted
and before it is recreated, the journal is an empty file, which means that the table is complete with its current files.
"""

from copy import replace

import msgspec
from msgspec import Struct, field

from lda_stage.dataset.commit_logs import EXPORT_JOURNAL
from lda_stage.errors import DataError
from lda_stage.filesystem import StoragePath
from lda_stage.filesystem.lease import Lease


class Journal(Struct, frozen=True):
    parts: list[str] | None  # the paths of the valid parts; None means all existing parts
    is_complete: bool = field(default=False, name="is_whole")  # `parts` form a complete Hive table
    version: int | None = None  # the Delta table version for which `parts` is valid
    lease_token: str = field(default="", name="writer")

    def write(self, lease: Lease) -> None:
        """Write this journal durably, after syncing the earlier changes to the directory of `lease`."""
        lease.require_valid_lease()
        lease.directory.sync()
        data = b"" if self == EMPTY_JOURNAL else msgspec.json.encode(replace(self, lease_token=lease.token))
        (lease.directory / EXPORT_JOURNAL).write(data)
        lease.directory.sync()


EMPTY_JOURNAL = Journal(None, is_complete=True)  # it is stored as an empty file


def read_journal(table_path: StoragePath) -> Journal | None:
    if EXPORT_JOURNAL not in table_path.list_names():
        return None
    journal_path = table_path / EXPORT_JOURNAL
    data = journal_path.read()
    try:
        return msgspec.json.decode(data, type=Journal) if data else EMPTY_JOURNAL
    except msgspec.DecodeError as error:
        raise DataError(f"{journal_path} is corrupt: {error}. Delete it, and export with --replace.") from None


def delete_journal(lease: Lease) -> None:
    lease.require_valid_lease()
    (lease.directory / EXPORT_JOURNAL).delete()


def delete_expired_journal(lease: Lease) -> None:
    """Delete the journal of the expired `lease`. If its write was delayed, it would revert another export."""
    journal = read_journal(lease.directory)
    if journal and journal.lease_token in (lease.token, ""):
        (lease.directory / EXPORT_JOURNAL).delete()
