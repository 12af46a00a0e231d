"""The directory of one run: its id, the names of its files, and their deletion."""

import os
import re
import time
from calendar import timegm
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from lda_stage.filesystem import StoragePath
from lda_stage.filesystem.path import NameFilter, exclude_no_names

RUN_ID = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}-[0-9a-f]{8}")
PART_NAME = re.compile(rf"part-\d+-({RUN_ID.pattern})(-[0-9a-f]{{16}})?\.parquet")  # a Delta export adds the suffix
MODEL_FILES = ("projection.parquet", "classes.parquet", "statistics.npz", "model.json")
_RUN_FILES = (*MODEL_FILES, "manifest.json", "evaluation.json", "sample.parquet", "report.html", "data/_SUCCESS")
_TIMESTAMP_FORMAT = "%Y%m%dT%H%M%SZ"


def encode_json(document: Any) -> bytes:
    """Return `document` as JSON with one line per top-level key, which remains compact when it has large arrays."""
    lines = [msgspec.json.encode(key) + b": " + msgspec.json.encode(value) for key, value in document.items()]
    return b"{\n " + b",\n ".join(lines) + b"\n}\n"


@dataclass(frozen=True)
class RunDirectory:
    output: StoragePath
    id: str  # the start time, a prefix of the model id, and a random suffix

    @classmethod
    def create(cls, output: StoragePath, model_id: str) -> Self:
        timestamp = time.strftime(_TIMESTAMP_FORMAT, time.gmtime())
        return cls(output, f"{timestamp}-{model_id[:8]}-{os.urandom(4).hex()}")

    @property
    def path(self) -> StoragePath:
        return self.output / "runs" / self.id

    @property
    def temporary_directory(self) -> StoragePath:
        """The directory of incomplete files. It is outside the run, so a killed task leaves no file in the run."""
        return self.output / "tmp"

    @property
    def age_seconds(self) -> float:
        return time.time() - timegm(time.strptime(self.id.split("-")[0], _TIMESTAMP_FORMAT))

    @property
    def model_prefix(self) -> str:
        return self.id.split("-")[1]

    def get_part_path(self, partition_directory: str, part_index: int) -> str:
        """Return the path of a part relative to the run directory."""
        return "/".join(filter(None, ["data", partition_directory, f"part-{part_index:07}-{self.id}.parquet"]))

    def write_file(self, name: str, data: bytes) -> None:
        (self.path / name).write(data, self.temporary_directory)

    def sync_directories(self, relative_paths: Iterable[str]) -> None:
        """Sync every directory from the output down to `relative_paths`. The files must already be synced."""
        for directory in get_parent_directories(relative_paths):
            (self.path / directory).sync()
        self.path.parent.sync()
        self.output.sync()

    def delete(self) -> None:
        """Delete the files of this run that lda-stage wrote. Any other file is retained."""
        (self.path / "data/_SUCCESS").delete()  # first, so that a partially deleted run never appears complete
        paths_to_delete = [self.path / path for path in get_file_sizes(self.path) if self._is_run_file(path)]
        self.path.map_concurrently(lambda path: path.delete(), paths_to_delete)
        self.path.remove_empty_directories()

    def _is_run_file(self, relative_path: str) -> bool:
        if relative_path in _RUN_FILES:
            return True
        match = PART_NAME.fullmatch(relative_path.rpartition("/")[2])
        return match is not None and match[1] == self.id and relative_path.startswith("data/")


class RejectedRunDirectory(RunDirectory):
    """The last run that failed a check, without its data."""

    @property
    def path(self) -> StoragePath:
        return self.output / "rejected"

    def delete(self) -> None:
        (self.path / "model.json").delete()  # first, because it is written last and so marks a complete model
        super().delete()


def get_parent_directories(relative_paths: Iterable[str]) -> set[str]:
    """Return every ancestor directory of `relative_paths`, including the root as an empty string."""
    directories: set[str] = set()
    for path in relative_paths:
        segments = path.split("/")
        directories.update("/".join(segments[:depth]) for depth in range(len(segments)))
    return directories


def get_file_sizes(directory: StoragePath, is_excluded: NameFilter = exclude_no_names) -> dict[str, int]:
    """Return the size in bytes of each file below `directory`, by relative path."""
    prefix = f"{directory.location}/"
    return {file_info.path.location.removeprefix(prefix): file_info.size for file_info in directory.walk(is_excluded)}
