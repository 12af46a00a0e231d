"""One path interface for local file systems and fsspec stores."""

import os
from collections.abc import Mapping
from typing import Any

from lda_stage.errors import ConfigError
from lda_stage.filesystem.local import LocalPath
from lda_stage.filesystem.path import FileInfo, StoragePath, clear_clients, clear_clients_on_exit
from lda_stage.redaction import parse_url

__all__ = ["FileInfo", "LocalPath", "StoragePath", "clear_clients", "clear_clients_on_exit", "parse_path"]


def parse_path(path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> StoragePath:
    """Return `path` as a StoragePath. A local path is made absolute, as workers have their own working directory."""
    location = os.fspath(path).removeprefix("file://")
    if "://" not in location:
        try:
            return LocalPath(os.path.abspath(os.path.expanduser(location)))
        except FileNotFoundError:
            raise ConfigError(
                f"Cannot resolve {location}: the working directory was deleted. Change to an existing directory."
            ) from None
    url = parse_url(location)
    if url.is_malformed:
        raise ConfigError(
            f"The URL {url} has an unescaped / ? # [ or ] in its user name or password. "
            "Percent-encode it, as %2F for /, or pass the credentials in storage_options."
        )
    from lda_stage.filesystem.http import HttpPath  # these modules import fsspec, which a local job does not require
    from lda_stage.filesystem.remote import RemotePath

    path_class = HttpPath if location.startswith(("http://", "https://")) else RemotePath
    return path_class(location.rstrip("/"), storage_options or {})
