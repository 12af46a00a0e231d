"""Planning an export. Without --replace, a file is removed only if the run replaces each of its rows."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from lda_stage.dataset.partitioning import get_partition_directory, parse_partition_directory
from lda_stage.errors import ConfigError, format_names
from lda_stage.export.change import (
    REPLACE_HINT,
    ExportSource,
    ExportTable,
    PartitionKey,
    Provenance,
    TableChange,
    TableFile,
    format_keys,
    parse_key,
    read_provenance,
)
from lda_stage.output.manifest import Coverage
from lda_stage.output.provenance import InputFile
from lda_stage.output.row_predicate import RowPredicate


@dataclass(frozen=True)
class _PartitionChange:
    """The change to one partition that the run read."""

    key: PartitionKey
    directories: list[str] = field(default_factory=list)  # the run's directories with this key
    added_parts: list[str] = field(default_factory=list)  # part names that the table does not contain
    removed_paths: list[str] = field(default_factory=list)  # of files that are not copies of the run's parts


def plan_change(source: ExportSource, table: ExportTable, replace: bool) -> TableChange:
    """Return the change that exports `source` to `table`. Without `replace`, raise ConfigError if it is unsafe."""
    run_keys = _match_keys(source, table)
    current_paths = {
        file.part_name: path
        for path, file in table.files.items()
        if file.is_intact
        and file.part_name in source.parts
        and file.key == table.keys[source.parts[file.part_name].directory]
    }
    other_files = {path: file for path, file in table.files.items() if file.part_name not in source.parts}
    retained_files = {path: file for path, file in other_files.items() if file.key not in run_keys and not replace}
    if not replace:
        _require_same_partitioning_and_model(source, table, list(retained_files.values()))
        _require_no_moved_rows(source, table, retained_files)
        _require_replaced_rows(source, table, _group_by_partition(source, table, run_keys))
    return TableChange(
        added_parts=[name for name in source.parts if name not in current_paths],
        removed_paths=sorted(table.files.keys() - retained_files.keys() - set(current_paths.values())),
        retained_paths=list(retained_files),
        replaces_table=replace,
        n_partitions=len({table.keys[part.directory] for part in source.parts.values()}),
        n_other_partitions=len({file.key for file in retained_files.values()}),
    )


def _match_keys(source: ExportSource, table: ExportTable) -> dict[PartitionKey, PartitionKey]:
    """Map each key that the run replaces to the run's key. A new day=01 replaces the table's day=1."""
    matches = {key: key for key in table.keys.values()}
    coverage = source.manifest.coverage
    if coverage and coverage.key_types:  # a source table declares the types, so "1" and "01" are different strings
        return matches
    table_keys = {file.key for file in table.files.values()}
    new_keys = {parse_key(key): key for key in matches if key not in table_keys}
    if not new_keys:
        return matches
    for key in table_keys - matches.keys():
        new_key = new_keys.get(parse_key(key))
        if new_key is not None:
            matches[key] = new_key
    return matches


def _require_same_partitioning_and_model(
    source: ExportSource, table: ExportTable, retained_files: list[TableFile]
) -> None:
    key_names = [name for name, _ in next(iter(table.keys.values()))]
    if other_keys := [file.key for file in retained_files if [name for name, _ in file.key] != key_names]:
        raise ConfigError(
            f"{table.path} has partition keys that differ from this run's ({format_names(key_names) or 'none'}), as in "
            f"{format_keys(other_keys)}, so rows would be read twice. "
            f"{REPLACE_HINT}, or export to another directory."
        )
    if stale_files := [file for file in retained_files if not source.manifest.model_id.startswith(file.model_prefix)]:
        raise ConfigError(
            f"{table.path} would retain the scores of another model, {stale_files[0].model_prefix}, in "
            f"{format_keys(file.key for file in stale_files)}. {REPLACE_HINT}, which removes those partitions; "
            "or first transform those partitions too, with a less restrictive input.where; or export to a new table. "
            "fit.keep_within makes a model change less frequent."
        )


def _require_no_moved_rows(source: ExportSource, table: ExportTable, retained_files: dict[str, TableFile]) -> None:
    """Raise ConfigError if a retained partition's input directory was renamed to a new one, as from day=1 to day=5."""
    coverage = source.manifest.coverage
    if not coverage or coverage.key_types:  # the files of a source table have no fingerprints
        return
    sample_paths = {file.key: path for path, file in table.files.items() if not file.is_unmanaged}  # one per partition
    new_parts = [name for name, part in source.parts.items() if table.keys[part.directory] not in sample_paths]
    excluded_keys = {parse_key(parse_partition_directory(directory).items()) for directory in coverage.excluded}
    deleted_keys = [
        key for key, path in sample_paths.items() if path in retained_files and parse_key(key) not in excluded_keys
    ]
    if not (new_parts and deleted_keys):
        return

    provenances = table.path.map_concurrently(table.get_provenance, list(sample_paths.values()))
    input_files = dict(zip(sample_paths, map(_list_input_files, provenances), strict=True))
    # A fingerprint in several partitions is that of a file which is copied or linked into each, not moved.
    partition_counts = Counter(
        fingerprint for files in input_files.values() for fingerprint in {file.fingerprint for file in files}
    )
    new_fingerprints = _read_fingerprints(source, new_parts)
    for key in deleted_keys:
        for file in input_files[key]:
            is_selected = any(pattern.matches_path(file.path) for pattern in coverage.input_patterns)
            if is_selected and file.fingerprint in new_fingerprints and partition_counts[file.fingerprint] == 1:
                raise ConfigError(
                    f"{file.path} was moved to another partition of the input, and {table.path} would contain its rows "
                    f"twice. Delete {format_keys([key])} from the table. Or: {REPLACE_HINT}."
                )


def _group_by_partition(
    source: ExportSource, table: ExportTable, run_keys: dict[PartitionKey, PartitionKey]
) -> list[_PartitionChange]:
    """Return the changes to the partitions that lose a file."""
    partitions = {key: _PartitionChange(key) for key in table.keys.values()}
    for directory, key in table.keys.items():
        partitions[key].directories.append(directory)
    exported_parts = {file.part_name for file in table.files.values()}
    for name, part in source.parts.items():
        if name not in exported_parts:
            partitions[table.keys[part.directory]].added_parts.append(name)
    for path, file in table.files.items():
        if file.key in run_keys and file.part_name not in source.parts:
            partitions[run_keys[file.key]].removed_paths.append(path)
    return [partition for partition in partitions.values() if partition.removed_paths]


def _require_replaced_rows(source: ExportSource, table: ExportTable, partitions: list[_PartitionChange]) -> None:
    """Raise ConfigError if `partitions` remove a row that another writer added or that the run does not replace."""
    removed_paths = [path for partition in partitions for path in partition.removed_paths]
    if unmanaged_keys := [table.files[path].key for path in removed_paths if table.files[path].is_unmanaged]:
        raise ConfigError(
            f"Another writer added or modified rows in {format_keys(unmanaged_keys)} of {table.path}, and this export "
            "would remove them. Move those rows to another partition or table, and delete that partition. "
            f"Or: {REPLACE_HINT}."
        )
    removed_provenances = table.path.map_concurrently(table.get_provenance, removed_paths)
    provenances = dict(zip(removed_paths, removed_provenances, strict=True))
    for partition in partitions:
        conflicts = _find_conflicts(source, partition, {path: provenances[path] for path in partition.removed_paths})
        is_unknown = not any(provenances[path] for path in conflicts)
        if conflicts and not _are_rows_in_run(source, table, partition, list(conflicts), match_by_id=is_unknown):
            path, conflict = next(iter(conflicts.items()))
            raise ConfigError(
                f"This export would remove rows from {format_keys([table.files[path].key])} of {table.path} that the "
                f"run does not replace: {conflict}. If those rows are obsolete, delete that partition from the table. "
                f"Or: {REPLACE_HINT}."
            )


def _find_conflicts(
    source: ExportSource, partition: _PartitionChange, provenances: dict[str, Provenance]
) -> dict[str, str]:
    """Return, for each path whose provenance does not prove that the run replaces its rows, the cause and remedy."""
    coverage = source.manifest.coverage or Coverage((), {}, {})
    unselected_files = {
        input_file
        for provenance in provenances.values()
        for input_file in _list_input_files(provenance)
        if not _is_selected(input_file, coverage, partition.directories)
    }
    if unselected_files:  # the run may have read them under another path
        fingerprints = _read_fingerprints(source, partition.added_parts)
        unselected_files = {file for file in unselected_files if file.fingerprint not in fingerprints}

    conflicts = {}
    for path, provenance in provenances.items():
        unread_paths = [file.path for file in _list_input_files(provenance) if file in unselected_files]
        if not provenance:
            conflicts[path] = (
                f"the input of {path} is not recorded, and its rows were not found in the run. "
                "Export a run whose input.path and input.where select all of those rows"
            )
        elif unread_paths:
            conflicts[path] = (
                f"the rows were read from {format_names(unread_paths, 3)}, which this run's input.path does not "
                "select for that partition. Select all of the partition's files in input.path"
            )
        elif not all(_satisfies_predicate(predicate, coverage, partition.directories) for predicate in provenance):
            conflicts[path] = (
                "input.where excludes rows that the partition may contain. Select entire partitions by their keys"
            )
    return conflicts


def _list_input_files(predicates: Iterable[RowPredicate]) -> list[InputFile]:
    return [input_file for predicate in predicates for input_file in predicate.input_files]


def _is_selected(input_file: InputFile, coverage: Coverage, directories: list[str]) -> bool:
    """Return whether the run read `input_file` into one of `directories`, or would have if it still existed."""
    partitions = [parse_partition_directory(directory) for directory in directories]
    for pattern in coverage.input_patterns:
        if pattern.matches_path(input_file.path):
            relative_path = pattern.get_relative_path(input_file.path)
            if not relative_path or parse_partition_directory(get_partition_directory(relative_path)) in partitions:
                return True
    return False


def _read_fingerprints(source: ExportSource, part_names: list[str]) -> set[str]:
    paths = [source.get_part_path(name) for name in part_names]
    provenances = source.run_path.map_concurrently(read_provenance, paths)
    return {file.fingerprint for provenance in provenances for file in _list_input_files(provenance)} - {""}


def _satisfies_predicate(exported_predicate: RowPredicate, coverage: Coverage, directories: list[str]) -> bool:
    """Return whether every row that satisfies `exported_predicate` satisfies the run's predicate in `directories`."""
    return all(
        any(
            predicate.partition == exported_predicate.partition and predicate.includes(exported_predicate)
            for predicate in coverage.filtered[directory]
        )
        for directory in directories
        if directory in coverage.filtered
    )


def _are_rows_in_run(
    source: ExportSource, table: ExportTable, partition: _PartitionChange, paths: list[str], match_by_id: bool
) -> bool:
    """Return whether the run contains each row of `paths`. With `match_by_id`, a row may have new scores."""
    from lda_stage.export.row_matching import contains_rows  # imports polars

    old_files = [table.path / path for path in paths]
    new_files = [source.get_part_path(name) for name in partition.added_parts]
    config = source.manifest.config
    model_columns = re.compile(rf"{re.escape(config['output']['prefix'])}\d*|held_out|prediction|probability")
    if match_by_id and contains_rows(new_files, old_files, model_columns, config["input"]["label"]):
        return True
    return contains_rows(new_files, old_files)
