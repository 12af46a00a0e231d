"""The `export` command: validate the destination, acquire its lease, plan the change and apply it."""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from types import ModuleType

from lda_stage.dataset.file_formats import is_hidden
from lda_stage.dataset.table_detection import TableRoot, find_table_roots, require_path_outside_tables
from lda_stage.errors import ConfigError, DataError
from lda_stage.export.change import ExportSource, ExportTable, TableChange
from lda_stage.export.hive import HiveTable
from lda_stage.export.part_files import list_table_files, select_exported_parts
from lda_stage.export.replacement import plan_change
from lda_stage.filesystem import LocalPath, StoragePath
from lda_stage.filesystem.lease import Lease
from lda_stage.output.directory import require_path_outside_outputs
from lda_stage.output.manifest import Manifest, read_intact_manifest
from lda_stage.output.provenance import InputPattern, format_input_path


def export_run(
    run_path: StoragePath,
    destination: StoragePath,
    replace: bool,
    table_format: str | None,
    before_commit: Callable[[], None],
) -> TableChange:
    """Export the parts of `run_path` to the table at `destination`, and return the applied change.

    `table_format` is "parquet", "delta", or None for the format of `destination`. With `replace`, the partitions that
    the run did not read are removed. `before_commit` is called immediately before the commit point.
    """
    manifest = read_intact_manifest(run_path)
    if manifest is None:
        raise DataError(
            f"{run_path} is not a complete run: manifest.json or a file that it lists is missing or corrupt. "
            "Export a published run."
        )
    if not manifest.parts:
        raise ConfigError(f"{run_path} contains a model and no data. Export OUTPUT/current after a run or a transform.")
    if destination.is_file():
        raise ConfigError(f"{destination} is a file. Export to a directory.")
    require_path_outside_outputs(destination)
    require_path_outside_tables(destination, include_streams=True, allowed_root=TableRoot("Delta", destination))
    _require_path_outside_exports(destination)
    _require_path_outside_input(destination, manifest)
    if table_format == "delta":
        _import_delta_module()  # report a missing dependency before the lease creates the destination
    source = ExportSource(run_path, manifest)
    with Lease(destination).acquire() as lease:
        table = _open_table(lease, source, table_format)
        change = plan_change(source, table, replace)
        table.apply_change(change, before_commit)
    return change


def _require_path_outside_input(destination: StoragePath, manifest: Manifest) -> None:
    """Raise ConfigError if the next run would read the exported parts as input."""
    if manifest.coverage is None:
        return
    part_path = format_input_path(destination.resolve() / manifest.parts[0].path.removeprefix("data/"))
    for pattern in manifest.coverage.input_patterns:
        root = pattern.root if "://" in pattern.root else format_input_path(LocalPath(pattern.root).resolve())
        if InputPattern(root, pattern.glob).matches_path(part_path):
            raise ConfigError(
                f"{destination} is inside input.path ({pattern.root}), so the next run would read the exported rows. "
                "Export to a directory outside it."
            )


def _require_path_outside_exports(destination: StoragePath) -> None:
    """Raise ConfigError if `destination` is inside an exported table, whose readers would also read the new rows."""
    for child, parent in pairwise(destination.resolve().get_ancestors()):
        if is_hidden(child.name):
            return
        with suppress(PermissionError):  # a policy often grants access only below a prefix
            if (parent / "_SUCCESS").stat() and select_exported_parts(list_table_files(parent)):
                raise ConfigError(f"{destination} is inside the exported table {parent}. Choose a path outside it.")


def _open_table(lease: Lease, source: ExportSource, table_format: str | None) -> ExportTable:
    """Return the table in the directory of `lease`, after recovering from any interrupted export."""
    directory = lease.directory
    if find_table_roots([directory / "_delta_log"]):
        if table_format == "parquet":
            raise ConfigError(
                f"{directory} is a Delta table, but --format is parquet. Omit --format, or export to another directory."
            )
        return _import_delta_module().DeltaTable(lease, source, exists=True)
    hive_table = HiveTable(lease, source)
    if table_format != "delta":
        return hive_table
    if hive_table.files or hive_table.unmanaged_files:
        raise ConfigError(f"{directory} contains files and is not a Delta table. Export to a new directory.")
    return _import_delta_module().DeltaTable(lease, source, exists=False)


def _import_delta_module() -> ModuleType:
    try:
        from lda_stage.export import delta
    except ModuleNotFoundError as error:
        raise ConfigError(f"A Delta table requires {error.name}. Install lda-stage with its delta extra.") from None
    return delta
