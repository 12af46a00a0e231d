"""Lazy scoring of Dask collections and polars LazyFrames, through their own map methods."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lda_stage.errors import DataError
from lda_stage.features.dataframes import InputColumn, find_column_indices, get_column_names

ScoreFunction = Callable[[Any], np.ndarray]  # from rows in memory to (n_rows, n_components) scores


def is_dask(x: Any) -> bool:
    return hasattr(type(x), "__dask_graph__") and hasattr(type(x), "to_delayed") and hasattr(type(x), "ndim")


def is_lazy(x: Any) -> bool:
    return is_dask(x) or (type(x).__name__ == "LazyFrame" and type(x).__module__.startswith("polars"))


def map_lazy_input(x: Any, compute_scores: ScoreFunction, columns: Sequence[InputColumn], n_components: int) -> Any:
    """Return the lazy scores of `x`, in a frame as `ld1`, `ld2` and so on. A missing column raises immediately."""
    score_names = [f"ld{index + 1}" for index in range(n_components)]
    if not is_dask(x):
        return _map_polars_frame(x, compute_scores, columns, score_names)
    if x.ndim != 2:
        raise DataError(f"The input has {x.ndim} dimensions; expected 2, with the shape (n_rows, n_features).")
    if hasattr(type(x), "chunks"):
        return _map_dask_array(x, compute_scores, n_components)
    return _map_dask_frame(x, compute_scores, columns, score_names)


def _map_polars_frame(
    frame: Any, compute_scores: ScoreFunction, columns: Sequence[InputColumn], score_names: list[str]
) -> Any:
    import polars as pl

    column_indices = find_column_indices(frame.collect_schema().names(), columns)
    features = frame.select(pl.nth(column_indices))  # `select` would interpret some names as regular expressions
    return features.map_batches(
        partial(_score_polars_batch, compute_scores=compute_scores, score_names=score_names),
        schema=dict.fromkeys(score_names, pl.Float64),
        streamable=True,
        predicate_pushdown=False,
        projection_pushdown=False,
        slice_pushdown=True,
    )


def _map_dask_array(array: Any, compute_scores: ScoreFunction, n_components: int) -> Any:
    compute_scores(np.empty((0, array.shape[1])))  # validates the column count
    chunks = (array.chunks[0], (n_components,))
    return array.rechunk({1: -1}).map_blocks(compute_scores, chunks=chunks, meta=np.empty((0, 0)))


def _map_dask_frame(
    frame: Any, compute_scores: ScoreFunction, columns: Sequence[InputColumn], score_names: list[str]
) -> Any:
    column_indices = find_column_indices(get_column_names(frame, columns), columns)
    features = frame[[frame.columns[index] for index in column_indices]]
    score_partition = partial(_score_pandas_partition, compute_scores=compute_scores, score_names=score_names)
    return features.map_partitions(score_partition, meta=dict.fromkeys(score_names, np.float64))


def _score_polars_batch(frame: Any, compute_scores: ScoreFunction, score_names: list[str]) -> Any:
    return type(frame)(compute_scores(frame), schema=score_names, orient="row").fill_nan(None)


def _score_pandas_partition(frame: Any, compute_scores: ScoreFunction, score_names: list[str]) -> Any:
    return type(frame)(compute_scores(frame), index=frame.index, columns=score_names)
