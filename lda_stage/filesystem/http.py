"""Read-only paths on an HTTP server. A directory is an HTML page that links to its files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from lda_stage.errors import DataError
from lda_stage.filesystem.glob import DANGLING_LINK, match_glob
from lda_stage.filesystem.path import FileInfo, NameFilter, StoragePath, exclude_no_names
from lda_stage.filesystem.remote import RemotePath

# The size limit for a file whose server answers each range request with the entire file.
MAX_FULL_DOWNLOAD_BYTES = 64 << 20


class HttpPath(RemotePath):
    __slots__ = ()

    @contextmanager
    def _use_client(self) -> Iterator[Any]:
        with super()._use_client() as client:
            try:
                yield client
            except Exception as error:
                # fsspec wraps every failed request in a FileNotFoundError, regardless of its HTTP status.
                cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
                status = getattr(cause, "status", None)
                if cause is None or status in (404, 410):
                    raise FileNotFoundError(str(self)) from None
                if status and 400 <= status < 500 and status not in (408, 429):
                    raise PermissionError(f"the server returned {status} {getattr(cause, 'message', '')}") from None
                raise cause from None

    def _is_absent_from_listing(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return self.location.partition("?")[0].rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self.with_location(self.location.partition("?")[0]).parent if "?" in self.location else super().parent

    def relative_to(self, root: StoragePath) -> str:
        return unquote(super().relative_to(root).partition("?")[0])

    def _stat_file_or_directory(self) -> FileInfo | Self | None:
        """Return a FileInfo for a file, this path for a directory, or None if the URL does not exist."""
        with suppress(FileNotFoundError), self._use_client() as client:
            details = client.info(self.location)
            if details.get("mimetype") == "text/html":
                has_trailing_slash = urlsplit(details["url"]).path.endswith("/")
                if has_trailing_slash or ("." not in self.name and self.list_names()):
                    return self
            if details["size"] is None:
                raise DataError(
                    f"The server of {self} does not report its size. Download the file, and read the local copy."
                )
            with suppress(KeyError, ValueError):
                details["mtime"] = parsedate_to_datetime(details["Last-Modified"])
            return self._build_file_info(details)
        return None

    def _stat_link_target(self) -> FileInfo | Self | None:
        """Stat a URL from a directory page.

        A broken link or an index.html is reported, because rows could be omitted.
        """
        target = self._stat_file_or_directory()
        if isinstance(target, FileInfo):
            return target
        if self.list_names():
            return self
        if target and (self / "index.html").stat():
            raise DataError(
                f"{self} serves its index.html instead of a directory listing. List the files in input.path."
            )
        return target or FileInfo(self, 0, DANGLING_LINK, 0.0)

    def stat(self) -> FileInfo | None:
        target = self._stat_file_or_directory()
        return target if isinstance(target, FileInfo) else None

    def list_names(self) -> list[str]:
        links = []
        with suppress(FileNotFoundError), self._use_client() as client:
            links = client.ls(self.location + "/", detail=False)
        names = {link.removeprefix(self.location + "/").removeprefix("./").removesuffix("/") for link in links}
        return sorted(name for name in names - {"", ".", ".."} if not re.search(r"[/?#]|^[a-z]+:", name))

    def walk(self, is_excluded: NameFilter = exclude_no_names) -> Iterator[FileInfo]:
        for child in self.glob("*", is_excluded):
            if isinstance(child, FileInfo):
                yield child
            else:
                yield from child.walk(is_excluded)

    def glob(self, pattern: str, is_excluded: NameFilter) -> list[FileInfo | StoragePath]:
        return match_glob(self, unquote(pattern), is_excluded, HttpPath._stat_link_target)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        with self._use_client() as client:
            if stop is not None:
                # Unlike `cat_file`, `read` raises ValueError if the server ignores the Range header.
                with suppress(ValueError), client.open(self.location, size=stop, cache_type="none") as file:
                    file.seek(start)
                    return file.read(stop - start)
                if stop > MAX_FULL_DOWNLOAD_BYTES:
                    raise DataError(
                        f"The server of {self} does not support range requests. "
                        "Download the file, and read the local copy."
                    )
            return client.cat_file(self.location)[start:stop]
