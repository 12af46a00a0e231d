"""Reading of the deleted rows of a table's data files.

The driver retains only counts and hashes. Each task reads the bitmaps of its own splits again.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.dataset.fragments import DeletionVector, FileExtent, FileSplit
from lda_stage.errors import ConfigError, DataError, RetryError
from lda_stage.filesystem import StoragePath
from lda_stage.parquet.extents import require_logged_row_count, require_logged_size
from lda_stage.parquet.metadata import open_parquet, stat_logged_file, translate_read_errors

Bitmap = Any  # This is pyroaring's BitMap64, which the delta and iceberg extras install.

_MAGIC = bytes.fromhex("d1d33964")  # This precedes the bitmap in both Delta and Iceberg.
_BATCH_ROWS = 1 << 18


def count_deletes(splits: Sequence[FileSplit]) -> list[FileSplit]:
    """Return `splits` with their `group_deletes` populated."""
    bitmaps = iter(_read_bitmaps([split for split in splits if split.fragment.deletes]))
    return [
        replace(split, group_deletes=_summarize_by_row_group(split, next(bitmaps))) if split.fragment.deletes else split
        for split in splits
    ]


class DeletedRows:
    """The deleted rows of one task. Rows are numbered consecutively across its splits."""

    def __init__(self, splits: Sequence[FileSplit]) -> None:
        starts = accumulate((split.n_rows for split in splits), initial=0)
        affected_splits = [
            (split, start) for split, start in zip(splits, starts, strict=False) if split.selected_group_deletes
        ]
        # Each item has a split's start and stop row in the task, its first row in the file, and the file's bitmap.
        self._splits = []
        for (split, start), bitmap in zip(
            affected_splits, _read_bitmaps([split for split, _ in affected_splits]), strict=True
        ):
            if _summarize_by_row_group(split, bitmap) != tuple(split.selected_group_deletes):
                raise RetryError(f"The deleted rows of {split.file_info.path} changed during the run. Try again.")
            self._splits.append((start, start + split.n_rows, split.first_row, bitmap))

    def get_live_mask(self, rows: range) -> np.ndarray | None:
        """Return a mask of shape (len(rows),) that is False for deleted rows, or None if the task has no deletes."""
        if not self._splits:
            return None
        live_mask = np.ones(len(rows), bool)
        for start, stop, first_row, bitmap in self._splits:
            overlap_start = max(start, rows.start)
            overlap_stop = min(stop, rows.stop)
            if overlap_start < overlap_stop:
                deleted_rows = _slice_bitmap(
                    bitmap, overlap_start - start + first_row, overlap_stop - start + first_row
                ).to_array()
                live_mask[np.frombuffer(deleted_rows, np.int64) + (start - first_row - rows.start)] = False
        return live_mask


def _import_bitmap_class() -> Any:
    try:
        from pyroaring import BitMap64
    except ImportError:
        raise ConfigError(
            "Applying row-level deletes requires pyroaring. Install lda-stage's delta or iceberg extra on every worker."
        ) from None
    return BitMap64


def _slice_bitmap(bitmap: Bitmap, start: int, stop: int) -> Bitmap:
    range_bitmap = _import_bitmap_class()()
    range_bitmap.add_range(start, stop)
    return bitmap & range_bitmap


def _summarize_by_row_group(split: FileSplit, bitmap: Bitmap) -> tuple[tuple[int, int, bytes], ...]:
    """Return the index, deleted row count and hash of each row group of `split` that has deletes in `bitmap`."""
    row_offsets = list(accumulate(split.row_group_sizes, initial=0))
    if bitmap and bitmap.max() >= row_offsets[-1]:
        raise DataError(
            f"The table deletes row {bitmap.max() + 1:,} of {split.file_info.path}, "
            f"which has {row_offsets[-1]:,} rows. Restore the file, or its delete file."
        )
    summaries = []
    for group in split.row_groups:
        if count := bitmap.range_cardinality(row_offsets[group], row_offsets[group + 1]):
            digest = hashlib.sha256()
            for start, stop in pairwise(
                [*range(row_offsets[group], row_offsets[group + 1], _BATCH_ROWS), row_offsets[group + 1]]
            ):
                digest.update(_slice_bitmap(bitmap, start, stop).to_array())
            summaries.append((group, count, digest.digest()[:16]))
    return tuple(summaries)


def _read_bitmaps(splits: Sequence[FileSplit]) -> list[Bitmap]:
    """Return the deleted row positions in the file of each of `splits`. A shared delete file is read once."""
    if not splits:
        return []
    bitmaps = [_import_bitmap_class()() for _ in splits]
    vector_reads = []
    bitmaps_by_data_path: dict[str, list[Bitmap]] = defaultdict(list)
    data_paths_by_delete_file: dict[tuple[StoragePath, FileExtent], set[str]] = defaultdict(set)
    for split, bitmap in zip(splits, bitmaps, strict=True):
        for deletes in split.fragment.deletes:
            if isinstance(deletes, DeletionVector):
                vector_reads.append((deletes, split.file_info.path, bitmap))
                continue
            bitmaps_by_data_path[deletes.data_path].append(bitmap)
            for delete_file in zip(deletes.paths, deletes.logged_extents, strict=True):
                data_paths_by_delete_file[delete_file].add(deletes.data_path)
    map_concurrently = splits[0].file_info.path.map_concurrently
    vector_bitmaps = map_concurrently(lambda arguments: _read_deletion_vector(*arguments[:2]), vector_reads)
    for (*_, bitmap), deleted_rows in zip(vector_reads, vector_bitmaps, strict=True):
        bitmap |= deleted_rows
    position_reads = [(*delete_file, data_paths) for delete_file, data_paths in data_paths_by_delete_file.items()]
    for rows_by_data_path in map_concurrently(lambda arguments: _read_position_deletes(*arguments), position_reads):
        for data_path, deleted_rows in rows_by_data_path.items():
            for bitmap in bitmaps_by_data_path[data_path]:
                bitmap |= deleted_rows
    return bitmaps


def _read_deletion_vector(vector: DeletionVector, data_file: StoragePath) -> Bitmap:
    if isinstance(vector.source, bytes):
        try:
            return _parse_deletion_vector(vector.source[: vector.size], vector.n_rows)
        except ValueError as error:
            raise DataError(f"Cannot read the deleted rows of {data_file} from its table's log: {error}.") from None
    with translate_read_errors(stat_logged_file(vector.source), "Restore it"):
        framed_vector = vector.source.read(vector.offset, vector.offset + vector.size + 8)
        if (framed_vector[:4], framed_vector[-4:]) != (
            vector.size.to_bytes(4),
            zlib.crc32(framed_vector[4:-4]).to_bytes(4),
        ):
            raise ValueError("its deletion vector fails its checksum")
        return _parse_deletion_vector(framed_vector[4:-4], vector.n_rows)


def _parse_deletion_vector(data: bytes, n_rows: int) -> Bitmap:
    if not data.startswith(_MAGIC):
        raise ValueError("the deletion vector is not in the portable Roaring format")
    bitmap = _import_bitmap_class().deserialize(data[4:])
    if len(bitmap) != n_rows:
        raise ValueError(f"the deletion vector has {len(bitmap):,} rows but the log records {n_rows:,}")
    return bitmap


def _read_position_deletes(path: StoragePath, extent: FileExtent, data_paths: set[str]) -> dict[str, Bitmap]:
    bitmaps: dict[str, Bitmap] = defaultdict(_import_bitmap_class())
    file_info = stat_logged_file(path)
    require_logged_size(file_info, extent)
    with translate_read_errors(file_info, "Restore it"):
        file = pa.BufferReader(path.read())
        require_logged_row_count(path, open_parquet(file).metadata.num_rows, extent)
        for data_path, positions in _iterate_position_deletes(file, data_paths):
            bitmaps[data_path].update(positions.tolist())
    return bitmaps


def _iterate_position_deletes(file: pa.NativeFile, data_paths: set[str]) -> Iterator[tuple[str, np.ndarray]]:
    names = [path[0] for path in open_parquet(file).column_paths]
    if not {"file_path", "pos"} <= set(names):
        raise ValueError("it is missing the columns file_path and pos of a position delete file")
    leaves = [names.index("file_path"), names.index("pos")]
    reader = open_parquet(file, read_dictionary=leaves[:1])
    for batch in reader.iter_batches(_BATCH_ROWS, range(reader.num_row_groups), leaves, False):
        file_paths = batch.column("file_path")
        positions = batch.column("pos").cast(pa.uint64()).to_numpy()
        runs = pc.run_end_encode(file_paths.indices)  # The rows are sorted by file path.
        for path_index, run_positions in zip(
            runs.values, np.split(positions, runs.run_ends.to_numpy()[:-1]), strict=True
        ):
            data_path = file_paths.dictionary[path_index.as_py()].as_py()
            if data_path in data_paths:
                yield data_path, run_positions
