"""Memory estimates for unusually large pages, such as those of images or of DuckDB's lists.

A page is decoded in full.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from heapq import nlargest

from lda_stage.dataset.fragments import FileSplit, LargeChunk
from lda_stage.dataset.tasks import Task
from lda_stage.parquet.batch_size import should_read_as_dictionary
from lda_stage.parquet.metadata import read_metadata, translate_read_errors
from lda_stage.parquet.pages import Page, read_pages

_SAMPLED_CHUNK_COUNT = 8  # Per leaf, this many chunks are sampled by total size, and as many by bytes per row.
_SAMPLED_PAGE_COUNT = 8  # A numeric or remote chunk is sampled if these pages are representative.
_NUMERIC_COPIES = 2  # A page is held compressed and decompressed.
_STRING_COPIES = 5  # Strings are also held in growing buffers and in the resulting batch.
_DICTIONARY_COPIES = 10  # A column that stays dictionary-encoded is hashed by both the reader and the writer.
_LONG_STRING_BYTES = 64

SplitChunk = tuple[FileSplit, LargeChunk]


def estimate_large_page_bytes(tasks: Sequence[Task], names: Collection[str]) -> tuple[dict[str, int], bool]:
    """Return the page memory in bytes of each of `names` that has large chunks, and whether any has long strings."""
    chunks_by_leaf: dict[tuple[str, int], list[SplitChunk]] = defaultdict(list)  # By column name and leaf offset.
    for split in (split for task in tasks for split in task.splits if split.large_chunks):
        leaf_keys = {
            leaf: (name, leaf_offset)
            for name in names
            for leaf_offset, leaf in enumerate(split.file_schema.leaf_indices.get(name, ()))
        }
        for chunk in split.large_chunks:
            if chunk.leaf_index in leaf_keys and chunk.row_group_index in split.row_groups:
                chunks_by_leaf[leaf_keys[chunk.leaf_index]].append((split, chunk))
    bytes_by_column: Counter[str] = Counter()
    for (name, _), split_chunks in chunks_by_leaf.items():
        sampled_chunks = nlargest(_SAMPLED_CHUNK_COUNT, split_chunks, key=lambda split_chunk: split_chunk[1].size)
        sampled_chunks += [
            split_chunk
            for split_chunk in nlargest(_SAMPLED_CHUNK_COUNT, split_chunks, key=_get_bytes_per_row)
            if split_chunk not in sampled_chunks
        ]
        bytes_by_column[name] += max(
            split_chunks[0][0].file_info.path.map_concurrently(_estimate_chunk_memory, sampled_chunks)
        )
    has_long_strings = any(
        split_chunk[1].is_string and _get_bytes_per_row(split_chunk) > _LONG_STRING_BYTES
        for split_chunks in chunks_by_leaf.values()
        for split_chunk in split_chunks
    )
    return bytes_by_column, has_long_strings


def _get_bytes_per_row(split_chunk: SplitChunk) -> float:
    split, chunk = split_chunk
    return chunk.size / max(split.row_group_sizes[chunk.row_group_index], 1)


def _estimate_chunk_memory(split_chunk: SplitChunk) -> int:
    split, large_chunk = split_chunk
    file_info = split.file_info
    chunk = read_metadata(split).row_group(large_chunk.row_group_index).column(large_chunk.leaf_index)
    dictionary = Page("dictionary", 0, 0)
    pages = []
    n_bytes = n_values = 0
    with translate_read_errors(file_info):
        for page in read_pages(chunk, lambda start, stop: file_info.path.read(start, min(stop, file_info.size))):
            n_bytes += page.n_bytes
            if page.page_type == "dictionary":
                dictionary = page
                continue
            pages.append(page)
            n_values += page.n_values
            is_representative = 2 * n_bytes * chunk.num_values > large_chunk.size * n_values
            if (
                (file_info.path.is_remote or not large_chunk.is_string)
                and len(pages) >= _SAMPLED_PAGE_COUNT
                and is_representative
            ):
                break
    if large_chunk.is_string and should_read_as_dictionary(chunk, dictionary, pages):
        return _DICTIONARY_COPIES * dictionary.n_bytes
    max_page_bytes = max(page.n_bytes for page in (dictionary, *pages))
    return dictionary.n_bytes + (_STRING_COPIES if large_chunk.is_string else _NUMERIC_COPIES) * max_page_bytes
