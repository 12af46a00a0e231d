"""Conversion of fragments to file splits, by reading their footers and their deletes."""

from collections.abc import Sequence
from dataclasses import replace

from lda_stage.dataset.fragments import FileSchema, FileSplit, Fragment
from lda_stage.parquet.deletes import count_deletes
from lda_stage.parquet.extents import require_logged_row_count, require_logged_size
from lda_stage.parquet.metadata import read_footers, stat_logged_file, translate_read_errors
from lda_stage.parquet.schema_evolution import map_file_schema


def open_fragments(fragments: Sequence[Fragment]) -> list[FileSplit]:
    """Return one split for each of `fragments`, mapped to the table schema if there is one."""
    if any(fragment.is_unlisted for fragment in fragments):
        fragments = fragments[0].file_info.path.map_concurrently(stat_fragment, fragments)
    splits = read_footers(fragments)
    if not fragments[0].columns:
        return splits
    file_schemas: dict[tuple[FileSchema, int, tuple[str, ...]], FileSchema] = {}
    for index, split in enumerate(splits):
        fragment = split.fragment
        require_logged_row_count(split.file_info.path, split.n_rows, fragment.logged_extent)
        constant_names = tuple(fragment.partition.values)
        # `id` is used because hashing the columns of a wide table is slow.
        cache_key = split.file_schema, id(fragment.columns), constant_names
        if cache_key not in file_schemas:
            with translate_read_errors(split.file_info, "Repair the table"):
                file_schemas[cache_key] = map_file_schema(split.file_schema, fragment.columns, constant_names)
        splits[index] = replace(split, file_schema=file_schemas[cache_key])
    return count_deletes(splits)


def stat_fragment(fragment: Fragment) -> Fragment:
    """Return `fragment` with its file's current size and version. A log records no version."""
    if not fragment.is_unlisted:
        return fragment
    file_info = stat_logged_file(fragment.file_info.path, is_table_file=bool(fragment.columns))
    require_logged_size(file_info, fragment.logged_extent)
    return replace(fragment, file_info=file_info)
