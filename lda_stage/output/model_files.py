"""Reading and writing the four files of a model."""

import io
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lda_stage.config.schema import redact_config
from lda_stage.errors import DataError
from lda_stage.filesystem import FileInfo, StoragePath, clear_clients_on_exit, parse_path
from lda_stage.fisher.compact import get_stored_arrays
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.model import Model
from lda_stage.output.baseline_schema import decode_baseline, encode_baseline
from lda_stage.output.lookup import find_run
from lda_stage.output.model_schema import decode_basis, decode_feature_schema, encode_basis, encode_feature_schema
from lda_stage.output.runs import MODEL_FILES, encode_json
from lda_stage.output.state import require_known_format
from lda_stage.output.statistics_file import CORRUPT_ARCHIVE_ERRORS, open_statistics, read_scatter, write_statistics
from lda_stage.parquet.metadata import open_parquet
from lda_stage.redaction import REDACTED
from lda_stage.version import FORMAT_VERSION

PathLike = str | os.PathLike[str]

STAGING_ARCHIVE = ".lda-stage-saving.zip"  # contains the four files while `save` replaces them
_CORRUPT_FILE_ERRORS = (*CORRUPT_ARCHIVE_ERRORS, TypeError, msgspec.DecodeError)


@clear_clients_on_exit()
def load(
    path: PathLike,
    *,
    model_id: str | None = None,
    statistics: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Model:
    """Load the model of a run, of OUTPUT/current or OUTPUT/fitted, of an OUTPUT, or of a directory that `save` wrote.

    With `model_id`, search all retained runs of an OUTPUT, and raise DataError if the model has a different id.
    Scoring does not use the dense scatter matrices, so without `statistics` they are read only on first use.
    """
    model = read_model(find_run(parse_path(path, storage_options), model_id), defer_matrices=not statistics)
    if model_id is not None and model.model_id != model_id:
        raise DataError(
            f"{parse_path(path)} contains the model {model.model_id}, not {model_id}. Check path and model_id."
        )
    return model


def write_model(model: Model, directory: StoragePath, temporary_directory: StoragePath | None = None) -> None:
    for name in MODEL_FILES:
        with (directory / name).create(temporary_directory) as file:
            write_model_file(model, name, file)


def write_model_file(model: Model, name: str, file: IO[bytes]) -> None:
    """Write the contents of `name`, one of MODEL_FILES, to `file`."""
    discriminant = model.discriminant
    component_names = [f"ld{i + 1}" for i in range(model.n_components)]
    match name:
        case "projection.parquet":
            columns = {"feature": model.features, "center": discriminant.center}
            columns.update(zip(component_names, discriminant.projection.T, strict=True))
            file.write(encode_parquet(pa.table(columns)))
        case "classes.parquet":
            columns = {"label": model.labels, "count": model.scatter.counts, "prior": discriminant.priors}
            columns.update(zip(component_names, discriminant.centroids.T, strict=True))
            file.write(encode_parquet(pa.table(columns)))
        case "statistics.npz":
            write_statistics(get_stored_arrays(model.scatter, model.projection, compact=False), file)
        case "model.json":
            file.write(encode_json(_build_description(model)))


def _build_description(model: Model) -> dict[str, Any]:
    """Return the contents of model.json."""
    stored_schema = encode_feature_schema(model.feature_schema)
    return {
        "format_version": FORMAT_VERSION,
        "model_id": model.model_id,
        "label": model.label,
        "positive_index": model.positive_index,
        "eigenvalues": model.eigenvalues.tolist(),
        "explained_variance_ratio": model.explained_variance_ratio.tolist(),
        "within_sd": model.discriminant.within_sd.tolist(),
        "settings": _redact_settings(model.settings),
        "missing": model.missing,
        "fill": None if model.fill_values is None else model.fill_values.tolist(),
        "features": model.features,
        "columns": stored_schema.features,
        "categorical": stored_schema.categorical,
        "offered": model.candidate_schema and encode_feature_schema(model.candidate_schema),
        **({"class_names": model.class_names} if model.class_names else {}),
        **({"basis": encode_basis(model.basis)} if model.basis else {}),
        **({"partition_baseline": encode_baseline(model.partition_baseline)} if model.partition_baseline else {}),
        "diagnostics": model.diagnostics,
    }


def _redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with fit.where replaced by a placeholder, because its literals may be personal data."""
    # A model of an earlier release may have credentials in `reference`.
    redacted_settings = redact_config(dict(settings))
    if redacted_settings.get("where"):
        redacted_settings["where"] = REDACTED
    return redacted_settings


def encode_parquet(table: pa.Table) -> bytes:
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, use_dictionary=False, write_page_checksum=True)
    return buffer.getvalue().to_pybytes()


def parse_table(data: bytes) -> pa.Table:
    return open_parquet(pa.BufferReader(data)).read_all(use_threads=False)


def parse_description(data: bytes, directory: StoragePath) -> dict[str, Any]:
    description = msgspec.json.decode(data, type=dict)
    require_known_format(description, directory / "model.json")
    return description


def read_model(directory: StoragePath, defer_matrices: bool = False) -> Model:
    """Return the model in `directory`. With `defer_matrices`, its dense scatter matrices are read on first use.

    During a `save`, or after one was killed, the files may belong to two models. The staging archive is then complete.
    """
    deferred_path = directory / "statistics.npz" if defer_matrices else None
    failed_versions: list[FileInfo | None] = []
    while True:
        try:
            return _parse_model_files(lambda name: (directory / name).read(), directory, deferred_path)
        except DataError:
            raise
        except _CORRUPT_FILE_ERRORS as error:
            cause = str(error)
        with suppress(*_CORRUPT_FILE_ERRORS):
            archive_bytes = (directory / STAGING_ARCHIVE).read()
            with zipfile.ZipFile(io.BytesIO(archive_bytes)) as archive:
                return _parse_model_files(archive.read, directory)
        # A `save` deletes its archive when it completes, so retry until model.json is the same after three failures.
        with suppress(OSError):
            current_version = (directory / "model.json").stat()
            if failed_versions[-2:] != [current_version, current_version]:
                failed_versions.append(current_version)
                continue
        raise DataError(f"Cannot read the model at {directory}: {cause}. Restore it, or fit again with --force.")


def _parse_model_files(
    read_file: Callable[[str], bytes], directory: StoragePath, deferred_path: StoragePath | None = None
) -> Model:
    """Read the model files with `read_file`, and raise ValueError if they belong to different models.

    They are read in the reverse of the write order. The model id does not cover the within-class scatter, but in this
    order a newer statistics.npz implies a newer projection, which the id covers.
    """
    description = parse_description(read_file("model.json"), directory)
    if deferred_path:  # Opening it reads its checksums, so a later read from a replaced file fails.
        statistics = open_statistics(deferred_path)
    else:
        statistics = zipfile.ZipFile(io.BytesIO(read_file("statistics.npz")))
    classes = parse_table(read_file("classes.parquet"))
    projection = parse_table(read_file("projection.parquet"))
    discriminant = Discriminant(
        center=projection["center"].to_numpy(),
        projection=np.column_stack([column.to_numpy() for column in projection.columns[2:]]),
        centroids=np.column_stack([column.to_numpy() for column in classes.columns[3:]]),
        priors=classes["prior"].to_numpy(),
        within_sd=np.array(description["within_sd"]),
        n_extra_components=len(description["within_sd"]) - len(description["eigenvalues"]),
    )
    categorical_columns = description.get("categorical", ())  # absent in format 1
    feature_schema = decode_feature_schema({"features": description["columns"], "categorical": categorical_columns})
    model = Model(
        columns=feature_schema.features,
        categorical=feature_schema.categorical,
        candidate_schema=decode_feature_schema(description["offered"]) if description.get("offered") else None,
        class_names=msgspec.convert(description.get("class_names", {}), dict[str, tuple[str, ...]]),
        basis=decode_basis(description["basis"]) if "basis" in description else None,
        partition_baseline=decode_baseline(description.get("partition_baseline")),
        label=description["label"],
        positive_index=description.get("positive_index"),
        labels=classes["label"].combine_chunks(),
        discriminant=discriminant,
        scatter=read_scatter(statistics, discriminant, deferred_path),
        eigenvalues=np.array(description["eigenvalues"]),
        explained_variance_ratio=np.array(description["explained_variance_ratio"]),
        missing=description["missing"],
        fill_values=None if description["fill"] is None else np.array(description["fill"]),
        settings=description["settings"],
        compute_diagnostics=partial(dict, description["diagnostics"]),
    )
    if model.model_id != description["model_id"]:
        raise ValueError("its files belong to different models")
    return model
