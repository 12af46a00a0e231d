"""The scan step: read the footers of a dataset. Partitions that input.where excludes are never opened."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched, groupby, islice

from lda_stage.config import Config
from lda_stage.dataset.commit_logs import require_complete_directories
from lda_stage.dataset.fragments import Dataset, FileSchema, FileSplit, Fragment, Partition, SourceInfo
from lda_stage.dataset.tasks import Task
from lda_stage.errors import DataError
from lda_stage.executor import Executor
from lda_stage.output.cache import compute_cache_key
from lda_stage.output.manifest import InputSummary
from lda_stage.parquet.splits import open_fragments, stat_fragment
from lda_stage.schema.dataset_schema import DatasetSchema

_FILES_PER_BATCH = 256


@dataclass(frozen=True)
class DatasetScan:
    """The contents of the input, independent of the features and the model."""

    partitions: list[Task]  # one task for each selected partition that has rows
    schema: DatasetSchema
    input_summary: InputSummary
    source_info: SourceInfo
    log_bytes: int  # the memory that reading a table's log took
    empty_partitions: list[Partition]  # selected by input.where, but without rows
    pruned_partitions: list[Partition]  # excluded by input.where


def scan_dataset(dataset: Dataset, config: Config, executor: Executor) -> DatasetScan:
    fragment_groups = [list(group) for _, group in groupby(dataset.fragments, lambda fragment: id(fragment.partition))]
    partitions = [group[0].partition for group in fragment_groups]
    input_predicates = _get_residual_predicates(config.input.where, "input.where", dataset, partitions)
    fit_predicates = _get_residual_predicates(config.fit.where, "fit.where", dataset, partitions)
    selected_indices = [i for i, predicate in enumerate(input_predicates) if predicate]
    if not selected_indices:
        raise DataError(
            f"No rows are left: input.where excludes all {len(partitions):,} partitions. Check input.where."
        )

    fragments = [fragment for index in selected_indices for fragment in fragment_groups[index]]
    require_complete_directories(dataset.incomplete_directories, fragments)
    executor.require_worker_access(stat_fragment(fragments[0]).file_info.path.stat, str(fragments[0].file_info.path))
    all_splits = _read_footers(fragments, executor)

    tasks = []
    empty_partitions = []
    partition_hashes = []
    n_bytes = 0
    for index in selected_indices:
        splits = list(islice(all_splits, len(fragment_groups[index])))
        n_bytes += sum(split.n_bytes for split in splits)
        file_hashes = [
            compute_cache_key([split.identity for split in split_batch])
            for split_batch in batched(splits, _FILES_PER_BATCH)
        ]
        predicates = input_predicates[index], fit_predicates[index]
        partition_hashes.append(compute_cache_key(partitions[index], *predicates, file_hashes))
        if nonempty_splits := tuple(split for split in splits if split.n_live_rows):
            tasks.append(Task(nonempty_splits, *predicates))
        else:
            empty_partitions.append(partitions[index])
    if not tasks:
        raise DataError(f"No rows are left: the {len(fragments):,} input files are all empty. Check input.path.")

    n_partitions = len({(task.partition.directory, task.partition.time_ranges) for task in tasks})
    fingerprint = compute_cache_key(
        dataset.partition_keys, dataset.inferred_key_types, dataset.columns, dataset.partition_columns, partition_hashes
    )
    return DatasetScan(
        partitions=tasks,
        schema=DatasetSchema([split for task in tasks for split in task.splits], dataset),
        input_summary=InputSummary(fingerprint, len(fragments), n_bytes, n_partitions),
        source_info=dataset.source_info,
        log_bytes=dataset.log_bytes,
        empty_partitions=empty_partitions,
        pruned_partitions=[partitions[i] for i, predicate in enumerate(input_predicates) if not predicate],
    )


def _read_footers(fragments: list[Fragment], executor: Executor) -> Iterator[FileSplit]:
    """Yield one split for each of `fragments`. Equal file schemas from different workers become one object."""
    split_batches = executor.map("footers", open_fragments, list(batched(fragments, _FILES_PER_BATCH)))
    unique_schemas: dict[FileSchema, FileSchema] = {}
    while split_batches:
        for split in split_batches.pop(0):  # removed from the list, so that its copies of the schemas are released
            yield replace(split, file_schema=unique_schemas.setdefault(split.file_schema, split.file_schema))


def _get_residual_predicates(
    sql: str | None, config_key: str, dataset: Dataset, partitions: list[Partition]
) -> list[bool | str]:
    """Return for each partition the SQL that its rows must satisfy, or a bool if its keys determine `sql`."""
    if sql is None:
        return [True] * len(partitions)
    from lda_stage.predicates.pruning import prune_partitions  # deferred: sqlglot is slow to import

    return prune_partitions(sql, config_key, dataset, partitions)
