"""Division of the input into tasks. Task boundaries depend only on the input, so results do not depend on workers."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from lda_stage.dataset.fragments import FileSplit, Partition

# The target of rows times features per task. It amortizes Dask's overhead and still yields several tasks per core.
TASK_VALUE_COUNT = 1 << 23
_MAX_TASK_VALUE_COUNT = 800_000_000  # reached at 20,000 features, above which there are no dense statistics
_ROW_OVERHEAD = 8  # the fixed cost of a row, in feature values
_FILE_OVERHEAD = 1 << 14  # the cost of opening a file, in feature values
_DATA_BYTES_PER_FOOTER_BYTE = 50  # the data that a split requires in order to amortize parsing the footer
_MIN_SPLIT_LIMIT = 4  # a large footer never limits a file to fewer splits than this


@dataclass(frozen=True, slots=True)
class Task:
    """File splits of one partition, which one worker reads sequentially."""

    splits: tuple[FileSplit, ...]
    where: bool | str  # the residual of input.where after partition pruning
    fit_where: bool | str  # the residual of fit.where
    index: int = 0  # among the tasks of the same partition directory

    @property
    def partition(self) -> Partition:
        return self.splits[0].fragment.partition

    @property
    def n_rows(self) -> int:
        return sum(split.n_rows for split in self.splits)

    @property
    def n_live_rows(self) -> int:
        return sum(split.n_live_rows for split in self.splits)

    @property
    def drops_rows(self) -> bool:
        return self.where is not True or any(split.selected_group_deletes for split in self.splits)

    @property
    def n_bytes(self) -> int:
        return sum(split.n_bytes for split in self.splits)

    @property
    def identity(self) -> Any:
        """The values that determine this task's rows, for cache keys. Only the residual predicates are included."""
        partition = self.partition
        is_table = bool(self.splits[0].fragment.columns)
        # For plain files the directory determines the values, but other directories decide whether `None` means null.
        null_keys = [name for name, value in partition.values.items() if value is None]
        partition_identity = (partition.directory, partition.values if is_table else null_keys)
        return [split.identity for split in self.splits], partition_identity, self.where, self.fit_where

    @property
    def seed(self) -> int:
        """The random seed for sampling this task's rows. It does not change when the input is moved."""
        first_split = self.splits[0]
        file_name = first_split.file_info.path.name
        return _hash_name(f"{self.partition.directory}/{file_name}/{first_split.row_groups.start}")

    def format_row_location(self, row_index: int) -> str:
        """Return the path and the one-based row number of the task's stored row `row_index`, for a message."""
        for split in self.splits:
            if row_index < split.n_rows:
                break
            row_index -= split.n_rows
        return f"{split.file_info.path}, row {split.first_row + row_index + 1:,}"


def plan_tasks(partitions: Iterable[Task], n_features: int) -> list[Task]:
    """Divide `partitions`, which are tasks that each hold an entire partition, into tasks of the target size."""
    # With thousands of features a task's statistics are large, and only many rows amortize the cost of merging them.
    target_cost = max(TASK_VALUE_COUNT, min(2 * n_features**2, _MAX_TASK_VALUE_COUNT))
    index_counters: dict[str, Iterator[int]] = defaultdict(count)  # a table's partitions may share a directory
    tasks = []
    for partition_task in partitions:
        for splits in _group_files(partition_task.splits, n_features + _ROW_OVERHEAD, target_cost):
            index = next(index_counters[partition_task.partition.directory])
            tasks.append(Task(tuple(splits), partition_task.where, partition_task.fit_where, index))
    return tasks


def _group_files(files: Sequence[FileSplit], row_cost: int, target_cost: int) -> Iterator[list[FileSplit]]:
    """Yield the splits of each task, splitting large `files` and combining small ones. Costs are in feature values.

    Whether a task ends after a small file depends on a hash of that file's name, not on a running total. A new file
    therefore changes only its own task, and later tasks retain their cached statistics.
    """
    group: list[FileSplit] = []
    group_cost = 0
    for file in files:
        file_cost = file.n_rows * row_cost + _FILE_OVERHEAD
        is_large = 2 * file_cost >= target_cost
        # A task writes one output file, whose footer can declare only one calendar.
        has_other_calendar = group and file.file_schema.calendar_metadata != group[0].file_schema.calendar_metadata
        if group and (is_large or group_cost + file_cost > 3 * target_cost or has_other_calendar):
            yield group
            group = []
            group_cost = 0
        if is_large:
            for split in _split_file(file, max(target_cost // row_cost, 1)):
                yield [split]
            continue
        group.append(file)
        group_cost += file_cost
        if _hash_name(file.file_info.path.name) < file_cost / target_cost * 2**64:
            yield group
            group = []
            group_cost = 0
    if group:
        yield group


def _split_file(file: FileSplit, target_rows: int) -> Iterator[FileSplit]:
    """Yield consecutive splits of `file`, at row group boundaries. All but the last have at least `target_rows`."""
    # Every task parses the entire footer, which is large in a file with thousands of row groups.
    max_splits = max(file.file_info.size // (_DATA_BYTES_PER_FOOTER_BYTE * file.footer_bytes), _MIN_SPLIT_LIMIT)
    target_rows = max(target_rows, file.n_rows // max_splits)
    start = 0
    split_rows = 0
    remaining_rows = file.n_rows
    for row_group_index, row_count in enumerate(file.row_group_sizes):
        split_rows += row_count
        remaining_rows -= row_count
        if split_rows >= target_rows and remaining_rows > target_rows // 4:
            yield replace(file, row_groups=range(start, row_group_index + 1))
            start = row_group_index + 1
            split_rows = 0
    yield replace(file, row_groups=range(start, len(file.row_group_sizes)))


def sample_tasks(tasks: Sequence[Task], max_count: int) -> list[Task]:
    """Return at most `max_count` evenly spaced `tasks`, including the first and the last."""
    indices = {i * (len(tasks) - 1) // (max_count - 1) for i in range(max_count)}
    return [tasks[index] for index in sorted(indices)]


def _hash_name(name: str) -> int:
    """Return a 64-bit hash of `name` that is the same in every process."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:8], "little")
