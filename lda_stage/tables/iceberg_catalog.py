"""Loading an Iceberg table from a catalog, and classifying the catalog's errors."""

import os
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from pyiceberg import exceptions
from pyiceberg.catalog import load_catalog

from lda_stage.config.schema import InputConfig
from lda_stage.errors import ConfigError, DataError, RetryError, StageError
from lda_stage.redaction import find_secrets, redact_text
from lda_stage.tables.iceberg import read_snapshot
from lda_stage.tables.iceberg_io import STORAGE_OPTIONS_PROPERTY, StorageFileIO
from lda_stage.tables.pyiceberg_compat import load_catalog_properties, load_pyiceberg_config
from lda_stage.tables.snapshot import TableSnapshot

_NOT_FOUND_ERRORS = (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError, exceptions.NoSuchIdentifierError)
_METADATA_ERRORS = (exceptions.ValidationError, FileNotFoundError, PermissionError)
_CONFIG_ERRORS = (
    ValueError,
    TypeError,
    ImportError,
    exceptions.NotInstalledError,
    exceptions.NoSuchPropertyException,
    exceptions.BadRequestError,
    exceptions.UnauthorizedError,
    exceptions.ForbiddenError,
    exceptions.OAuthError,
)
# Permanent errors of SQLAlchemy and boto3. They are matched by name because these libraries are optional.
_PERMANENT_ERROR_NAMES = (
    "ArgumentError",
    "ProgrammingError",
    "NoCredentialsError",
    "NoRegionError",
    "AccessDeniedException",
)
# Database drivers raise OperationalError for both permanent and transient failures.
_PERMANENT_ERROR_MESSAGES = ("no such table", "unable to open database", "not a database", "authentication failed")


def read_catalog(input_config: InputConfig) -> TableSnapshot:
    """Return the snapshot `input_config.version` of `input_config.table` in `input_config.catalog`."""
    io_properties: dict = {
        "py-io-impl": f"{StorageFileIO.__module__}.{StorageFileIO.__name__}",
        STORAGE_OPTIONS_PROPERTY: input_config.storage_options,
    }
    # By default a SQL catalog creates its own tables, but reading must not modify the database.
    properties = {"init_catalog_tables": "false", **input_config.catalog, **io_properties}
    catalog_name = properties.pop("name", None)
    try:
        _require_sqlite_file(properties.get("uri") or load_catalog_properties(catalog_name).get("uri", ""))
        with load_catalog(catalog_name, **properties) as catalog:
            table = catalog.load_table(input_config.table or "")
    except StageError, MemoryError:
        raise
    except Exception as error:  # each catalog implementation raises its own exception types
        table_description = f"the table {input_config.table!r} in the catalog {catalog_name or 'default'!r}"
        raise _translate_error(error, table_description, find_secrets(load_pyiceberg_config())) from None
    # The table may specify another FileIO, so only its properties are used. They include what the catalog vended.
    io = StorageFileIO({**table.io.properties, **io_properties})
    return read_snapshot(table.metadata, io, input_config.version)


def _require_sqlite_file(uri: str) -> None:
    """Raise ValueError if `uri` names a SQLite database that does not exist. Connecting would create the file."""
    if not uri.startswith("sqlite"):
        return
    from sqlalchemy import make_url

    url = make_url(uri)
    path = url.database or ":memory:"
    if path.startswith("file:") and "uri" in url.query:
        path = unquote(urlsplit(path).path)
    if not os.path.isfile(path):
        raise ValueError(f"its uri names the SQLite database {os.path.abspath(path)}, which does not exist")


def _translate_error(error: Exception, table_description: str, secrets: Iterable[str]) -> StageError:
    """Return the StageError for a catalog's `error`, with `secrets` redacted from its message."""
    cause = redact_text(str(error), secrets).partition("\n")[0].rstrip(". ") or type(error).__name__
    if isinstance(error, _NOT_FOUND_ERRORS):
        return DataError(
            f"Cannot find {table_description}: {cause}. Check input.table, as namespace.name, and the catalog's name."
        )
    if isinstance(error, _METADATA_ERRORS):
        return DataError(
            f"Cannot read the metadata of {table_description}: {cause}. Restore it, or check its permissions."
        )
    has_permanent_type = any(error_type.__name__ in _PERMANENT_ERROR_NAMES for error_type in type(error).__mro__)
    has_permanent_message = any(message in cause for message in _PERMANENT_ERROR_MESSAGES)
    if isinstance(error, _CONFIG_ERRORS) or has_permanent_type or has_permanent_message:
        return ConfigError(
            f"Cannot open {table_description}: {cause}. Check input.catalog, and input.table as namespace.name."
        )
    return RetryError(f"Cannot load {table_description}: {cause}. Try again.")
