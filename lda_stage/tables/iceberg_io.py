"""A pyiceberg FileIO based on StoragePath, so that metadata and data use the same options, retries and errors."""

import io
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from pyiceberg.io import FileIO, InputFile
from pyiceberg.typedef import Properties

from lda_stage.filesystem import StoragePath
from lda_stage.tables.snapshot import parse_log_location

STORAGE_OPTIONS_PROPERTY = "lda-stage.storage-options"  # passes input.storage_options through a catalog
# Maps the suffixes of Iceberg's `s3.` and `client.` properties to s3fs options.
_S3_OPTIONS = {
    "endpoint": "endpoint_url",
    "access-key-id": "key",
    "secret-access-key": "secret",
    "session-token": "token",
    "profile-name": "profile",
}


class Relocation(NamedTuple):
    """The root that a copied or moved table's metadata records, and the table's actual root."""

    recorded_root: StoragePath
    actual_root: StoragePath


class StorageFileIO(FileIO):
    def __init__(self, properties: Properties, relocation: Relocation | None = None) -> None:
        super().__init__(properties)
        self.relocation = relocation

    def resolve_path(self, location: str) -> StoragePath:
        """Return the path of a `location` in the table's metadata, below the actual root if the table was moved."""
        catalog_options = self._catalog_s3_options if location.startswith("s3") else {}
        path = parse_log_location(location, self.properties.get(STORAGE_OPTIONS_PROPERTY) or catalog_options)
        if self.relocation is None:
            return path
        prefix = f"{_normalize_scheme(self.relocation.recorded_root)}/"
        recorded_path = _normalize_scheme(path)
        is_below_root = f"{recorded_path}/".startswith(prefix)
        return self.relocation.actual_root / recorded_path[len(prefix) :] if is_below_root else path

    @cached_property
    def _catalog_s3_options(self) -> dict[str, Any]:
        """The s3fs options that the catalog is configured with, or that it vends with a table."""
        options: dict[str, Any] = {}
        for property_name, option_name in _S3_OPTIONS.items():
            if value := self._get_s3_property(property_name):
                options[option_name] = value
        if region := self._get_s3_property("region"):
            options["client_kwargs"] = {"region_name": region}
        return options

    def _get_s3_property(self, name: str) -> str | None:
        return self.properties.get(f"s3.{name}") or self.properties.get(f"client.{name}")

    def new_input(self, location: str) -> InMemoryInputFile:
        return InMemoryInputFile(location, self.resolve_path(location).read())

    def new_output(self, location: str) -> NoReturn:
        raise PermissionError(f"lda-stage never writes to its input: {location}")

    def delete(self, location: Any) -> NoReturn:
        self.new_output(location)


def _normalize_scheme(path: StoragePath) -> str:
    """Return the location of `path` with a canonical scheme. One table's metadata can use both s3:// and s3a://."""
    return path.resolve().location if path.is_remote else path.location


class InMemoryInputFile(InputFile):
    def __init__(self, location: str, data: bytes) -> None:
        super().__init__(location)
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def exists(self) -> bool:
        return True

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self.data)
