"""A buffer for the rows of the next output row group, filled from batches that may omit columns."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.arrow import types
from lda_stage.arrow.dictionaries import compact_dictionary, map_dictionaries

ROW_GROUP_BYTES = 32 << 20  # The decoded size at which a buffered row group is full.
_MAX_DICTIONARY_GROWTH_BYTES = 8 << 20  # Concatenating and writing dictionaries makes several copies of them.
_LARGE_DICTIONARY_BYTES = 1 << 16  # Unused values are removed from a dictionary above this size.


class CategoryOrderError(Exception):
    """The files order the categories of a column inconsistently. The argument is the column name."""


class RowGroupBuffer:
    """Buffer columns until they fill a row group.

    `dictionary_paths` has a key for each column that contains a dictionary. Its value lists the leaves that are
    dictionary-encoded only for writing, and are plain in the declared type.
    """

    def __init__(self, schema: pa.Schema, dictionary_paths: Mapping[str, Collection[types.FieldPath]]) -> None:
        self.n_rows = 0
        self._schema = schema
        self._dictionary_paths = dictionary_paths
        self._chunks: dict[str, list[tuple[int, pa.Array]]] = {}  # Each chunk is stored with its first row.
        self._last_dictionaries: dict[tuple[str, types.FieldPath], pa.Array] = {}
        self._plain_bytes = 0
        self._first_dictionary_bytes = 0  # These do not count toward a limit, as the next row group would repeat them.
        self._added_dictionary_bytes = 0

    def add_columns(self, columns: Mapping[str, pa.ChunkedArray]) -> None:
        for name, column in columns.items():
            start = self.n_rows
            chunks = self._chunks.setdefault(name, [])
            for chunk in column.chunks:
                self._plain_bytes += chunk.nbytes
                buffered_chunk = (
                    map_dictionaries(chunk, partial(self._deduplicate_dictionary, name))
                    if name in self._dictionary_paths
                    else chunk
                )
                chunks.append((start, buffered_chunk))
                start += len(chunk)
        self.n_rows = start

    def _deduplicate_dictionary(self, name: str, path: types.FieldPath, leaf: pa.DictionaryArray) -> pa.DictionaryArray:
        """Return `leaf` with the previous dictionary if it is equal, because pyarrow copies it for each batch."""
        last_dictionary = self._last_dictionaries.get((name, path))
        size = leaf.dictionary.nbytes
        self._plain_bytes -= size
        if last_dictionary is not None and last_dictionary.equals(leaf.dictionary):
            return pa.DictionaryArray.from_arrays(leaf.indices, last_dictionary, ordered=leaf.type.ordered, safe=False)
        if last_dictionary is None:
            self._first_dictionary_bytes += size
        else:
            self._added_dictionary_bytes += size
        self._last_dictionaries[name, path] = leaf.dictionary
        return leaf

    def is_full(self) -> bool:
        if self._added_dictionary_bytes > _MAX_DICTIONARY_GROWTH_BYTES:
            # The dictionaries may overlap, so measure their union.
            concatenated_leaves = {
                name: self._pop_column(name) for name in self._dictionary_paths if name in self._chunks
            }
            self._chunks |= {name: [(0, column)] for name, column in concatenated_leaves.items()}
            leaves = [
                leaf for column in concatenated_leaves.values() for leaf in types.get_leaf_arrays(column).values()
            ]
            size = sum(leaf.dictionary.nbytes for leaf in leaves if pa.types.is_dictionary(leaf.type))
            self._added_dictionary_bytes = size - self._first_dictionary_bytes
            if 2 * self._added_dictionary_bytes > _MAX_DICTIONARY_GROWTH_BYTES:
                return True
        return self._plain_bytes >= ROW_GROUP_BYTES

    def to_table(self, drops_rows: bool) -> pa.Table:
        build_nulls = cache(partial(pa.nulls, self.n_rows))

        def drop_unused_values(name: str, path: types.FieldPath, leaf: pa.DictionaryArray) -> pa.DictionaryArray:
            # A dictionary is written in full, so it must not hold the values of excluded rows. The values of an
            # ordered one are a declared scale, and part of its type.
            has_excluded_values = drops_rows and not leaf.type.ordered
            is_large = path in self._dictionary_paths[name] and leaf.dictionary.nbytes > _LARGE_DICTIONARY_BYTES
            return compact_dictionary(leaf) if has_excluded_values or is_large else leaf

        columns = [
            map_dictionaries(self._pop_column(name), partial(drop_unused_values, name))
            if name in self._dictionary_paths
            else pa.chunked_array(self._pop_chunks(name, build_nulls), self._schema.field(name).type)
            for name in self._schema.names
        ]
        return pa.Table.from_arrays(columns, schema=self._schema)

    def _pop_chunks(self, name: str, build_nulls: Callable[[pa.DataType], pa.Array]) -> list[pa.Array]:
        """Remove and return the chunks of the column `name`, with nulls for the rows of batches that omitted it."""
        data_type = self._schema.field(name).type
        chunks: list[pa.Array] = []
        row = 0
        for start, chunk in self._chunks.pop(name, ()):
            chunks += [build_nulls(data_type)[row:start], chunk] if start > row else [chunk]
            row = start + len(chunk)
        return [*chunks, build_nulls(data_type)[row:]] if row < self.n_rows else chunks

    def _pop_column(self, name: str) -> pa.Array:
        """Remove the column `name` and return it as one array.

        Arrow falls back to plain encoding when a chunk has a different dictionary.
        """
        chunks = self._pop_chunks(name, cache(partial(pa.nulls, self.n_rows)))
        if len(chunks) == 1:
            return chunks[0]
        is_ordered = pa.types.is_dictionary(chunks[0].type) and chunks[0].type.ordered
        return pa.concat_arrays([_find_superset_chunk(chunks, name)[:0], *chunks] if is_ordered else chunks)


def _find_superset_chunk(chunks: list[pa.DictionaryArray], name: str) -> pa.DictionaryArray:
    """Return the chunk whose categories include those of all `chunks` in order, or raise `CategoryOrderError`."""
    superset_chunk = max(chunks, key=lambda chunk: len(chunk.dictionary))
    for chunk in chunks:
        indices = pc.index_in(chunk.dictionary, superset_chunk.dictionary)
        if indices.null_count or (np.diff(indices.to_numpy()) <= 0).any():
            raise CategoryOrderError(name)
    return superset_chunk
