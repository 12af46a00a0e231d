"""Classification of the files in an input directory as Parquet, hidden, temporary or CSV."""

import logging
import re
import shlex

from lda_stage.errors import DataError, format_names
from lda_stage.filesystem import FileInfo, StoragePath
from lda_stage.filesystem.glob import DANGLING_LINK
from lda_stage.filesystem.path import SYSTEM_NAMES

log = logging.getLogger(__name__)

MAGIC = b"PAR1"
ENCRYPTED_MAGIC = b"PARE"
_TEMPORARY_NAME = re.compile(r"(\.(tmp|temp|bak|crc|part|partial|inprogress|_COPYING_)|~|_\$folder\$)$")
# Hive and Trino write numbered data files with no extension.
_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)$|^[^.]*\d{4}[^.]*$", re.IGNORECASE)
_CSV_SUFFIX = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)


def is_hidden(name: str) -> bool:
    """Return whether a file or directory called `name` is excluded from the input that contains it."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name in SYSTEM_NAMES


def filter_parquet_files(files: list[FileInfo], input_path: StoragePath) -> list[FileInfo]:
    """Return the `files` that have a Parquet file's name or magic bytes. Raise DataError if there are none.

    A file with a Parquet name is included regardless of its contents, so that corruption raises an error.
    """
    parquet_files: list[FileInfo] = []
    unclassified_files: list[FileInfo] = []
    skipped_files: list[FileInfo] = []
    for file in files:
        name = file.path.name
        if file.version == DANGLING_LINK and file.path.is_remote:
            raise DataError(
                f"{file.path} is in the server's directory listing, but a request for it returns HTTP 404 or 410. "
                "Restore it on the server, or remove it from the listing."
            )
        if file.version == DANGLING_LINK:
            raise DataError(f"{file.path} is a dangling symbolic link. Restore its target, or remove the link.")
        if not file.size and "=" in name and not name.lower().endswith(".parquet"):
            continue  # an object store's marker for a partition directory
        if _TEMPORARY_NAME.search(name):
            skipped_files.append(file)
        elif _PARQUET_NAME.search(name):
            parquet_files.append(file)
        else:
            unclassified_files.append(file)
    magic_checks = input_path.map_concurrently(_has_parquet_magic, unclassified_files)
    for file, is_parquet in zip(unclassified_files, magic_checks, strict=True):
        if is_parquet:
            parquet_files.append(file)
        else:
            skipped_files.append(file)
    if not parquet_files:
        for file in skipped_files:
            reject_csv(file.path)
        raise DataError(
            f"No Parquet files at {input_path}. Check input.path: a relative path starts at the working directory, "
            "* does not match across directories, and a variable is written ${NAME}."
        )
    if skipped_files:
        log.warning("Skipped non-Parquet files: %s.", format_names(str(file.path) for file in skipped_files))
    return parquet_files


def _has_parquet_magic(file: FileInfo) -> bool:
    return file.size >= len(MAGIC) and file.path.read(0, len(MAGIC)) in (MAGIC, ENCRYPTED_MAGIC)


def reject_csv(path: StoragePath) -> None:
    """Raise DataError, with a command that converts the file, if `path` has a CSV or TSV suffix."""
    if not _CSV_SUFFIX.search(path.name):
        return
    separator_argument = r", separator='\t'" if ".tsv" in path.name.lower() else ""
    script = (
        f"import polars, sys; polars.scan_csv(sys.argv[1]{separator_argument}, infer_schema_length=None)"
        ".sink_parquet(sys.argv[2])"
    )
    arguments = shlex.join([str(path), _CSV_SUFFIX.sub(".parquet", str(path))])
    raise DataError(f'{path} is CSV, not Parquet. Convert it: python -c "{script}" {arguments}')
