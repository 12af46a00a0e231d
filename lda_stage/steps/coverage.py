"""The coverage of a run: the partition directories that it read, and the predicates that filtered their rows."""

import re
from collections import defaultdict
from collections.abc import Sequence

from lda_stage.dataset.tasks import Task
from lda_stage.filesystem import parse_path
from lda_stage.output.manifest import Coverage, Part
from lda_stage.output.provenance import InputPattern, format_input_path
from lda_stage.output.row_predicate import RowPredicate, build_row_predicate
from lda_stage.output.runs import RunDirectory
from lda_stage.steps.plan import JobPlan


def compute_coverage(job: JobPlan, run: RunDirectory, parts: tuple[Part, ...], input_paths: Sequence[str]) -> Coverage:
    scan = job.scan
    written_row_counts = {part.path: part.rows for part in parts}
    read_directories = {partition.directory for partition in scan.empty_partitions}
    read_directories |= {task.partition.directory for task in job.tasks}
    predicates_by_directory: dict[str, dict[str, RowPredicate]] = defaultdict(dict)
    for task in job.tasks:
        if written_row_counts.get(run.get_part_path(task.partition.directory, task.index), 0) < task.n_live_rows:
            predicate = build_row_predicate(task.partition, task.where)
            predicates_by_directory[task.partition.directory][predicate.partition] = predicate
    for partition in scan.pruned_partitions:
        if partition.directory in read_directories:
            predicate = build_row_predicate(partition, False)
            predicates_by_directory[partition.directory][predicate.partition] = predicate
    for partition in (*scan.empty_partitions, *(task.partition for task in scan.partitions)):
        if partition.directory in predicates_by_directory:
            predicate = build_row_predicate(partition, True)
            predicates_by_directory[partition.directory].setdefault(predicate.partition, predicate)
    declared_key_types = {} if scan.source_info.format == "parquet" else scan.schema.partition_keys
    return Coverage(
        empty=tuple(sorted(read_directories - {part.directory for part in parts})),
        filtered={directory: tuple(predicates.values()) for directory, predicates in predicates_by_directory.items()},
        key_types={name: str(data_type) for name, data_type in declared_key_types.items()},
        input_patterns=_build_input_patterns(job.tasks, input_paths),
        excluded=tuple(sorted({partition.directory for partition in scan.pruned_partitions} - read_directories)),
    )


def _build_input_patterns(tasks: list[Task], input_paths: Sequence[str]) -> tuple[InputPattern, ...]:
    if table_root := tasks[0].splits[0].fragment.table_root:
        return (InputPattern(format_input_path(table_root)),)
    return tuple(_parse_input_path(path, tasks) for path in input_paths)


def _parse_input_path(path: str, tasks: list[Task]) -> InputPattern:
    """Split `path` at its first wildcard, unless `tasks` read it as a literal path."""
    literal_pattern = InputPattern(format_input_path(parse_path(path)))
    wildcard = re.search(r"[*?\[]", path)
    if not wildcard or (wildcard[0] == "?" and path.startswith(("http://", "https://"))):
        return literal_pattern
    read_paths = (format_input_path(split.file_info.path) for task in tasks for split in task.splits)
    if any(map(literal_pattern.matches_path, read_paths)):
        return literal_pattern
    glob_start = path.rfind("/", 0, wildcard.start()) + 1
    return InputPattern(format_input_path(parse_path(path[:glob_start] or ".")), path[glob_start:].rstrip("/"))
