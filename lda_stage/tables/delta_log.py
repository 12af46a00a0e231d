"""Copying the files of a Delta log that one version needs to a local directory.

deltalake has its own client for each object store, whose options, retries and errors differ from fsspec's. With a local
copy deltalake uses no such client, and no writer or log cleanup can change the log while it reads.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

import msgspec
import pyarrow.parquet as pq

from lda_stage.errors import DataError
from lda_stage.filesystem import StoragePath

_COMMIT_NAME = re.compile(r"(?P<version>\d{20})\.json")
_CHECKPOINT_NAME = re.compile(
    r"(?P<version>\d{20})\.checkpoint(?:\.\d{10}\.(?P<part_count>\d{10})|\.(?P<uuid>[0-9a-f-]{36}))?\.(?:parquet|json)"
)


def copy_log(root: StoragePath, version: int | None, destination: Path) -> int:
    """Copy the last checkpoint up to `version`, and the commits after it, to `destination`.

    Returns `version`, or the latest version if it is None.
    """
    log_directory = root / "_delta_log"
    names = log_directory.list_names()
    commit_versions = {int(match["version"]) for match in map(_COMMIT_NAME.fullmatch, names) if match}
    checkpoints = _find_complete_checkpoints(names)
    latest_version = max([*commit_versions, *checkpoints], default=None)
    if latest_version is None:
        raise DataError(f"The Delta log of {root} has no commit. Restore it, or wait for the table's first writer.")
    if version is None:
        version = latest_version
    if version > latest_version:
        raise DataError(
            f"input.version is {version}, but the newest version of {root} is {latest_version}. Lower input.version."
        )
    checkpoint_version = max((candidate for candidate in checkpoints if candidate <= version), default=-1)
    commit_names = []
    for commit_version in range(checkpoint_version + 1, version + 1):
        name = f"{commit_version:020}.json"
        # A listing can omit a concurrent commit and still include the next one.
        if commit_version not in commit_versions and not (log_directory / name).stat():
            raise _build_missing_commit_error(root, commit_version, version, checkpoints)
        commit_names.append(name)

    def copy_file(name: str) -> None:
        try:
            contents = (log_directory / name).read()
        except FileNotFoundError:
            contents = b""
        if not contents.strip():  # deltalake would treat an empty commit as one that changed nothing
            raise DataError(f"The Delta log of {root} is corrupt: {name} is empty or missing. Restore it.")
        (destination / name).write_bytes(contents)

    (destination / "_sidecars").mkdir(parents=True)
    checkpoint_names = checkpoints.get(checkpoint_version, [])
    log_directory.map_concurrently(copy_file, [*checkpoint_names, *commit_names])
    sidecar_names = [sidecar for name in checkpoint_names for sidecar in _list_sidecars(destination / name)]
    log_directory.map_concurrently(copy_file, [f"_sidecars/{name}" for name in sidecar_names])
    return version


def _build_missing_commit_error(
    root: StoragePath, missing_version: int, requested_version: int, checkpoint_versions: Iterable[int]
) -> DataError:
    next_version = min((version for version in checkpoint_versions if version > requested_version), default=None)
    if next_version is None:
        remedy = "The log is corrupt: restore it."
    else:
        remedy = f"The oldest input.version after that is {next_version}."
    return DataError(
        f"The Delta log of {root} is missing commit {missing_version}, which version {requested_version} requires. "
        f"{remedy}"
    )


def _find_complete_checkpoints(names: list[str]) -> dict[int, list[str]]:
    """Return the file names of a complete checkpoint, by version. A crashed writer may leave only some parts."""
    checkpoints = defaultdict(list)
    for match in filter(None, map(_CHECKPOINT_NAME.fullmatch, sorted(names))):
        key = (int(match["version"]), int(match["part_count"] or 1), match["uuid"])
        checkpoints[key].append(match[0])
    return {
        version: part_names
        for (version, part_count, _), part_names in checkpoints.items()
        if len(part_names) == part_count
    }


def _list_sidecars(checkpoint_path: Path) -> list[str]:
    """Return the names of the sidecar files in which a V2 checkpoint stores its file actions."""
    if checkpoint_path.suffix == ".json":
        actions = msgspec.json.Decoder(dict).decode_lines(checkpoint_path.read_bytes())
        sidecars = [action.get("sidecar") for action in actions]
    else:
        with pq.ParquetFile(checkpoint_path) as file:
            has_sidecars = "sidecar" in file.schema_arrow.names
            sidecars = file.read(["sidecar"]).column(0).drop_null().to_pylist() if has_sidecars else []
    return [unquote(sidecar["path"]).rpartition("/")[2] for sidecar in sidecars if sidecar]
