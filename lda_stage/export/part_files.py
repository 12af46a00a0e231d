"""Listing, copying and deleting the part files of an exported table."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from lda_stage.dataset.file_formats import is_hidden
from lda_stage.filesystem import LocalPath, StoragePath
from lda_stage.filesystem.lease import Lease
from lda_stage.filesystem.local import is_temporary_name
from lda_stage.output.runs import PART_NAME, get_file_sizes, get_parent_directories

_REMOTE_COPY_BYTES = 16 << 20  # large chunks require few requests
_LOCAL_COPY_BYTES = 256 << 10  # small chunks stay in the CPU cache
_TABLE_MARKERS = ("_SUCCESS", "_delta_log")


def list_table_files(table_path: StoragePath) -> dict[str, int]:
    """Return the file sizes by relative path. Hidden files are omitted, except table markers and temporary files."""

    def is_excluded(name: str) -> bool:
        return is_hidden(name) and not (is_temporary_name(name) or name in _TABLE_MARKERS)

    return get_file_sizes(table_path, is_excluded)


def select_exported_parts(paths: Collection[str]) -> list[str]:
    """Return the `paths` that exports to this table wrote, sorted.

    A part in a directory that is not `key=value`, or below the marker of a nested table, belongs to another table.
    """
    nested_delta_tables = {path.partition("/_delta_log/")[0] for path in paths if "/_delta_log/" in path}
    marked_directories = {path.removesuffix("/_SUCCESS") for path in paths if path.endswith("/_SUCCESS")}

    def is_exported_part(path: str) -> bool:
        *directory_names, name = path.split("/")
        ancestors = get_parent_directories([path]) if nested_delta_tables or marked_directories else set()
        # Some tools write a _SUCCESS file into each partition, so one beside the part does not imply a nested table.
        outer_ancestors = ancestors - {"/".join(directory_names)}
        if ancestors & nested_delta_tables or outer_ancestors & marked_directories:
            return False
        return bool(PART_NAME.fullmatch(name)) and all("=" in directory_name for directory_name in directory_names)

    return sorted(filter(is_exported_part, paths))


def delete_orphan_files(lease: Lease, valid_parts: Collection[str] | None = None) -> dict[str, int]:
    """Delete temporary files and the exported parts not in `valid_parts`. Return the sizes of the remaining files.

    No part is deleted if `valid_parts` is None, or if it names a missing part and so is stale.
    """
    table_path = lease.directory
    sizes = list_table_files(table_path)
    paths_to_delete = [
        path for path in sizes if is_temporary_name(path.rpartition("/")[2]) and ("=" in path or "/" not in path)
    ]
    if valid_parts is not None and sizes.keys() >= set(valid_parts):
        paths_to_delete += set(select_exported_parts(sizes)) - set(valid_parts)
    modify_files(lease, lambda path: (table_path / path).delete(), paths_to_delete)
    if valid_parts is not None and not table_path.is_remote:
        for name in table_path.list_names():
            if "=" in name:
                (table_path / name).remove_empty_directories()
    return {path: sizes[path] for path in sizes.keys() - set(paths_to_delete)}


def modify_files(lease: Lease, modify_file: Callable[[str], None], paths: list[str]) -> None:
    """Call `modify_file` on each of `paths` while `lease` is valid, then sync their parent directories."""

    def modify_file_under_lease(path: str) -> None:
        lease.require_valid_lease()
        modify_file(path)

    lease.directory.map_concurrently(modify_file_under_lease, paths)
    for directory in get_parent_directories(paths):
        (lease.directory / directory).sync()


def copy_file(source: StoragePath, n_bytes: int, target: StoragePath, temporary_directory: StoragePath) -> None:
    """Copy `source`, whose size is `n_bytes`, to `target` atomically.

    Within one remote protocol, the copy is server-side.
    """
    if source.is_remote and source.location.partition(":")[0] == target.location.partition(":")[0]:
        source.copy_to(target)
        return
    chunk_bytes = _REMOTE_COPY_BYTES if source.is_remote else _LOCAL_COPY_BYTES
    with target.create(temporary_directory) as file:
        for start in range(0, n_bytes, chunk_bytes):
            file.write(source.read(start, min(start + chunk_bytes, n_bytes)))


@contextmanager
def open_local_file(path: StoragePath) -> Iterator[pa.NativeFile]:
    """Open `path` for reading. A remote file is first downloaded to a temporary directory."""
    with ExitStack() as stack:
        if path.is_remote:
            file_info = path.stat()
            if file_info is None:
                raise FileNotFoundError(f"{path} was removed during the export")
            directory = LocalPath(stack.enter_context(tempfile.TemporaryDirectory(prefix="lda-stage-")))
            copy_file(path, file_info.size, directory / "part", directory)
            path = directory / "part"
        yield stack.enter_context(pa.OSFile(path.location))
