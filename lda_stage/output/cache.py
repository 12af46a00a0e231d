"""The cache of task results between runs. An entry that is deleted or corrupt is a cache miss."""

import hashlib
import re
import time
import zlib
from collections.abc import Collection
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from lda_stage.filesystem import FileInfo, StoragePath
from lda_stage.filesystem.local import is_temporary_name
from lda_stage.version import FORMAT_VERSION, VERSION

_ENTRY_NAME_PATTERN = re.compile(r"([0-9a-f]{32})\.entry")
_CHECKSUM_BYTES = 4
_DISK_BLOCK_BYTES = 4096
_MIN_UNUSED_BUDGET_BYTES = 16 << 20  # the minimum size budget for entries that the last run did not use
_MAX_TEMPORARY_FILE_AGE_SECONDS = 24 * 3600


def compute_cache_key(*values: object) -> str:
    """Return a hash of `values` and the package version. The `repr` of each value must be complete and stable."""
    return hashlib.sha256(ascii((VERSION, FORMAT_VERSION, values)).encode()).hexdigest()[:32]


def canonicalize_value(value: Any) -> Any:
    """Return `value` in a form for `compute_cache_key`. The `repr` of an array or a schema is truncated."""
    if is_dataclass(value):
        field_values = [canonicalize_value(getattr(value, field.name)) for field in fields(value) if field.compare]
        return type(value).__name__, field_values
    if isinstance(value, np.ndarray):
        return value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, pa.Array):
        return value.type, value.to_string(window=len(value), element_size_limit=1 << 30)
    if isinstance(value, pa.Schema):
        return value.serialize().to_pybytes()
    return [canonicalize_value(item) for item in value] if isinstance(value, tuple) else value


@dataclass(frozen=True)
class CacheDirectory:
    """A directory of cache entries of one type. Each file is a CRC-32 followed by a MessagePack value."""

    path: StoragePath

    def get[Value](self, key: str, value_type: type[Value]) -> Value | None:
        """Return the value of `key` decoded as `value_type`, or None on a cache miss."""
        try:
            data = memoryview((self.path / f"{key}.entry").read())
            payload = data[_CHECKSUM_BYTES:]
            if data[:_CHECKSUM_BYTES] == _compute_checksum(key, payload):
                return msgspec.msgpack.decode(payload, type=value_type, dec_hook=_decode_array)
        except OSError, msgspec.DecodeError:
            pass
        return None

    def put(self, key: str, value: object, max_bytes: float = float("inf")) -> None:
        """Store `value` under `key`, unless its arrays are larger than `max_bytes`."""
        if _count_array_bytes(value) > max_bytes:
            return
        data = bytearray(_CHECKSUM_BYTES)
        msgspec.msgpack.Encoder(enc_hook=_encode_array).encode_into(value, data, _CHECKSUM_BYTES)
        data[:_CHECKSUM_BYTES] = _compute_checksum(key, memoryview(data)[_CHECKSUM_BYTES:])
        self.path.restrict_to_writers()  # entries contain input values, such as infrequent categories
        (self.path / f"{key}.entry").write(data, durable=False)  # the checksum detects a torn write

    def delete(self, key: str) -> None:
        (self.path / f"{key}.entry").delete()

    def list_keys(self) -> set[str]:
        try:
            names = self.path.list_names()
        except PermissionError:  # `plan` may run without write access, and only writers can read the cache
            return set()
        return {match[1] for match in map(_ENTRY_NAME_PATTERN.fullmatch, names) if match}

    def evict_unused_entries(self, used_keys: Collection[str]) -> None:
        """Delete abandoned temporary files, and the oldest entries that are not in `used_keys`.

        Other configs or outputs may share the cache, so unused entries are retained up to _UNUSED_BYTES or twice the
        size of the used entries, whichever is larger.
        """
        used_bytes = 0
        unused_files = []
        abandoned_files = []
        cutoff_time = time.time() - _MAX_TEMPORARY_FILE_AGE_SECONDS
        for file_info in sorted(self.path.walk(), key=lambda file_info: -file_info.modified):
            match = _ENTRY_NAME_PATTERN.fullmatch(file_info.path.name)
            if match and match[1] in used_keys:
                used_bytes += _estimate_disk_bytes(file_info)
            elif match:
                unused_files.append(file_info)
            elif is_temporary_name(file_info.path.name) and file_info.modified < cutoff_time:
                abandoned_files.append(file_info)

        remaining_bytes = max(_MIN_UNUSED_BUDGET_BYTES, 2 * used_bytes)
        evicted_files = []
        for file_info in unused_files:
            remaining_bytes -= _estimate_disk_bytes(file_info)
            if remaining_bytes < 0:
                evicted_files.append(file_info)
        self.path.map_concurrently(lambda file_info: file_info.path.delete(), evicted_files + abandoned_files)


def _estimate_disk_bytes(file_info: FileInfo) -> int:
    return max(file_info.size, _DISK_BLOCK_BYTES)


def _compute_checksum(key: str, payload: memoryview) -> bytes:
    """Return the CRC-32 of `key` and `payload`. Including `key` makes an entry invalid under any other file name."""
    return zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)


def _count_array_bytes(value: Any) -> int:
    """Return the total size of the arrays in `value`, recursing into dataclasses and collections of dataclasses."""
    if isinstance(value, np.ndarray | pa.Array):
        return value.nbytes
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple) and value and is_dataclass(value[0]):
        return sum(map(_count_array_bytes, value))
    return sum(map(_count_array_bytes, vars(value).values())) if is_dataclass(value) else 0


def _encode_array(array: np.ndarray | pa.BinaryArray) -> Any:
    if not isinstance(array, np.ndarray):
        return array.to_pylist()
    return array.dtype.str, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _decode_array(array_type: type, encoded_array: Any) -> np.ndarray | pa.BinaryArray:
    if array_type is pa.Array:
        return pa.array(encoded_array, pa.binary())
    dtype, shape, data = encoded_array
    return np.frombuffer(data, dtype).reshape(shape)
