"""The input files that a part's rows came from, and the paths that a run's `input.path` selects."""

import hashlib
import re
from pathlib import PurePosixPath
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

from lda_stage.dataset.file_formats import is_hidden
from lda_stage.dataset.fragments import FileSplit
from lda_stage.filesystem import StoragePath
from lda_stage.redaction import SECRET_OPTION

# The parameters of a presigned URL of S3, Google Cloud Storage, CloudFront or Azure, which change with each signature.
_SIGNING_PARAMETER = re.compile(
    r"x-amz-.*|x-goog-.*|expires|policy|googleaccessid|sig|s[eprstv]|s[ipr][prt]|sk\w+", re.I
)


class InputFile(Struct, frozen=True):
    """A Parquet file of the input, or an entire Delta or Iceberg table."""

    path: str  # from `format_input_path`
    fingerprint: str = ""  # unchanged by a rename of the file's directory; empty for a table


class InputPattern(Struct, frozen=True):
    """One item of `input.path`."""

    root: str  # from `format_input_path`: a file, a directory or a table
    glob: str = ""  # relative to `root`; empty selects everything

    def matches_path(self, path: str) -> bool:
        """Return whether the run would read a file at `path`, whether or not that file exists."""
        if not f"{path}/".startswith(f"{self.root.rstrip('/')}/"):
            return False
        relative_path = PurePosixPath(self.get_relative_path(path))
        if any(map(is_hidden, relative_path.parts)):
            return False
        candidates = [relative_path, *relative_path.parents[:-1]]  # a matching directory selects all its files
        return not self.glob or any(candidate.full_match(self.glob) for candidate in candidates)

    def get_relative_path(self, path: str) -> str:
        relative_path = path.removeprefix(self.root).lstrip("/")
        return unquote(relative_path) if self.root.startswith(("http://", "https://")) else relative_path


def format_input_path(path: StoragePath) -> str:
    """Return `path` without URL secrets. Symbolic links are not resolved, as their target may change between runs."""
    display_path = str(path.normalize_scheme())
    if path.location.startswith(("http://", "https://")):
        display_path = display_path.partition("?")[0] + _hash_query(path.location.partition("?")[2])
    return display_path.encode(errors="backslashreplace").decode()


def _hash_query(query: str) -> str:
    """Return a suffix that distinguishes `?id=1` from `?id=2`, and does not change when a credential is renewed."""
    parameters = [
        (name, value)
        for name, value in parse_qsl(query, keep_blank_values=True)
        if not (SECRET_OPTION.search(name) or _SIGNING_PARAMETER.fullmatch(name))
    ]
    return f"#{hashlib.sha256(ascii(sorted(parameters)).encode()).hexdigest()[:8]}" if parameters else ""


def describe_input_file(split: FileSplit) -> InputFile:
    """Return the provenance of the file or table that `split` belongs to."""
    if table_root := split.fragment.table_root:  # compaction renames a table's files
        return InputFile(format_input_path(table_root))
    file_info = split.file_info
    attributes = ascii((file_info.size, file_info.modified, split.footer_hash))
    return InputFile(format_input_path(file_info.path), hashlib.sha256(attributes.encode()).hexdigest()[:16])
