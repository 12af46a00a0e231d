"""`save`. The four model files cannot be replaced atomically, so an archive of them exists until all are replaced."""

import logging
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import msgspec

from lda_stage.dataset.table_detection import require_path_outside_tables
from lda_stage.errors import ConfigError
from lda_stage.filesystem import StoragePath, parse_path
from lda_stage.filesystem.error_translation import translate_errors
from lda_stage.filesystem.lease import Lease
from lda_stage.filesystem.local import is_temporary_name
from lda_stage.fisher.compact import compress_scatter
from lda_stage.model import Model
from lda_stage.output.directory import require_path_outside_outputs
from lda_stage.output.model_files import STAGING_ARCHIVE, PathLike, parse_description, write_model_file
from lda_stage.output.runs import MODEL_FILES
from lda_stage.redaction import find_secrets

log = logging.getLogger(__name__)


def save(
    model: Any, path: PathLike, *, statistics: bool = False, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Write `model`, a Model or a fitted FisherLDA, to `path`: a new directory or one that `save` wrote before.

    The size is linear in the number of features, unless `statistics` adds the dense scatter matrices.
    The replacement is atomic: during the call and after any interruption, `load` returns the old or the new model.
    """
    directory = parse_path(path, storage_options)
    if hasattr(model, "to_model"):
        model = model.to_model()
    if not isinstance(model, Model):
        raise TypeError(f"save takes a model from lda_stage.load or a fitted FisherLDA, not a {type(model).__name__}.")
    if not statistics:
        model = replace(model, scatter=compress_scatter(model.scatter, model.projection, model.discriminant.priors))
    elif not model.scatter.is_dense:
        log.warning("statistics=True has no effect: this model was saved without its matrices, or fitted in row space.")
    secrets = list(find_secrets([directory.location, storage_options]))
    with translate_errors(directory, secrets):
        _require_model_directory(directory)
        with Lease(directory).acquire() as lease:
            for name in filter(is_temporary_name, directory.list_names()):
                (directory / name).delete()
            _write_staging_archive(model, directory)
            _replace_model_files(model, lease)
            lease.require_valid_lease()
            (directory / STAGING_ARCHIVE).delete()


def _require_model_directory(directory: StoragePath) -> None:
    """Raise ConfigError if saving to `directory` would modify an output or a table, or overwrite unrelated files."""
    require_path_outside_outputs(directory)
    require_path_outside_tables(directory)
    names = directory.list_names()
    if any("=" in name or (name.endswith(".parquet") and name not in MODEL_FILES) for name in names):
        raise ConfigError(
            f"{directory} contains a table, whose readers would also read the model's Parquet files. "
            "Save to a separate directory."
        )
    existing_names = sorted({*names} & {*MODEL_FILES})
    if existing_names and STAGING_ARCHIVE not in names and not _has_saved_model(directory):
        raise ConfigError(
            f"{directory} contains a {existing_names[0]} that does not belong to an lda-stage model. "
            "Save to a separate directory."
        )


def _has_saved_model(directory: StoragePath) -> bool:
    try:
        return "model_id" in parse_description((directory / "model.json").read(), directory)
    except FileNotFoundError, IsADirectoryError, msgspec.DecodeError:
        return False


def _write_staging_archive(model: Model, directory: StoragePath) -> None:
    with (directory / STAGING_ARCHIVE).create() as file, zipfile.ZipFile(file, "w") as archive:
        for name in MODEL_FILES:
            with archive.open(name, "w", force_zip64=True) as member:
                write_model_file(model, name, member)
    directory.sync()
    with suppress(PermissionError):  # the parent of a writable directory may be unreadable
        directory.parent.sync()


def _replace_model_files(model: Model, lease: Lease) -> None:
    """Write all model files before renaming any, so that a full disk leaves the old files intact."""
    with ExitStack() as stack:
        for name in reversed(MODEL_FILES):  # the stack renames them in the order of MODEL_FILES
            file = stack.enter_context((lease.directory / name).create())
            write_model_file(model, name, file)
            file.flush()
        lease.require_valid_lease()
    lease.directory.sync()
