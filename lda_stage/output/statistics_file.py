"""statistics.npz. Its dense (n_features, n_features) matrices can be read lazily, after the other model files."""

import io
import zipfile
from collections.abc import Mapping
from functools import cached_property
from typing import IO, Any

import numpy as np

from lda_stage.errors import DataError
from lda_stage.filesystem import StoragePath, clear_clients_on_exit
from lda_stage.fisher.compact import restore_scatter
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.statistics import Scatter

_HEADER_REQUEST_BYTES = 1 << 20
_MATRIX_REQUEST_BYTES = 1 << 24
CORRUPT_ARCHIVE_ERRORS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


def write_statistics(arrays: Mapping[str, np.ndarray], file: IO[bytes]) -> None:
    """Write `arrays` as a stream. np.savez requires a seekable file, and the arrays are too large to buffer."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def open_statistics(path: StoragePath, request_bytes: int = _HEADER_REQUEST_BYTES) -> zipfile.ZipFile:
    """Open `path` for reading in requests of `request_bytes`. No file descriptor remains open between requests."""
    file_info = path.stat()
    if file_info is None or file_info.size <= request_bytes:
        return zipfile.ZipFile(io.BytesIO(path.read()))
    return zipfile.ZipFile(io.BufferedReader(_RangeReader(path, file_info.size), request_bytes))


def read_scatter(archive: zipfile.ZipFile, discriminant: Discriminant, deferred_path: StoragePath | None) -> Scatter:
    """Return the scatter in `archive`. With `deferred_path`, its path, dense matrices are read on first use."""
    if deferred_path and "total.npy" in archive.namelist():
        return _DeferredScatter(archive, deferred_path)
    return restore_scatter(_read_arrays(archive), discriminant.projection, discriminant.priors)


class _DeferredScatter(Scatter):
    """A dense Scatter that reads its matrices on first use, if the file is unchanged since the model was loaded."""

    _path: StoragePath | None
    _checksums: dict[str, int]

    def __init__(self, archive: zipfile.ZipFile, path: StoragePath) -> None:
        class_arrays = {key: _read_array(archive, f"{key}.npy") for key in ("counts", "means")}
        vars(self).update(class_arrays, _path=path, _checksums=_get_checksums(archive))  # Scatter is frozen

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in ("within", "between", "total"):
            raise AttributeError(name)
        return self._arrays[name]

    def __getstate__(self) -> dict[str, Any]:
        """Omit a remote path, whose storage options may contain credentials."""
        return vars(self) | {"_path": None if self._path is None or self._path.is_remote else self._path}

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        if self._path is None:
            raise DataError("A pickled copy of a remote model cannot read its statistics.npz. Load the model again.")
        try:
            with clear_clients_on_exit(), open_statistics(self._path, _MATRIX_REQUEST_BYTES) as archive:
                if _get_checksums(archive) != self._checksums:
                    raise ValueError("its checksums have changed")
                return _read_arrays(archive)
        except CORRUPT_ARCHIVE_ERRORS as error:
            raise DataError(
                f"Cannot read the scatter matrices in {self._path}: {error}. The file is corrupt, or was replaced or "
                "deleted after the model was loaded. Load the model again, with statistics=True to read the matrices "
                "eagerly."
            ) from None


class _RangeReader(io.RawIOBase):
    """A seekable file that makes one range request for each read."""

    def __init__(self, path: StoragePath, size: int) -> None:
        self._path = path
        self._size = size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}[whence]
        self._offset = origin + offset
        return self._offset

    def readinto(self, buffer: Any) -> int:
        stop = min(self._offset + len(buffer), self._size)
        data = self._path.read(self._offset, stop) if self._offset < stop else b""
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _get_checksums(archive: zipfile.ZipFile) -> dict[str, int]:
    """Return the CRC-32 of each member, which `ZipFile` verifies when it has read that member."""
    return {member.filename: member.CRC for member in archive.infolist()}


def _read_arrays(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    return {name.removesuffix(".npy"): _read_array(archive, name) for name in archive.namelist()}


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)
