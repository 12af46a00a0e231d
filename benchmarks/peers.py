"""Run a baseline implementation: python -m benchmarks.peers NAME COMMAND TABLE INPUT OUTPUT [SCHEDULER]"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.tables import TableSpec, generate_table


def _to_dense(vectors: Any, table: TableSpec) -> Any:
    """Return an Arrow array of Spark sparse vectors as a dense matrix."""
    import numpy as np

    indices = vectors.field("indices")
    x = np.zeros((len(vectors), table.n_features))
    x[indices.value_parent_indices(), indices.flatten()] = vectors.field("values").flatten()
    return x


def run_scikit_learn(command_name: str, table: TableSpec, input_path: str, output_path: str) -> None:
    """Read the whole table with polars, and fit it with scikit-learn's faster solver."""
    import polars as pl
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    if table.has_schema_drift:
        frame = pl.concat(map(pl.read_parquet, sorted(Path(input_path).rglob("*.parquet"))), how="diagonal_relaxed")
    else:
        frame = pl.read_parquet(input_path)
    frame = frame.filter(pl.col("id") % 2 == 0) if table.has_predicate else frame
    frame = frame.drop_nulls() if table.has_nulls else frame
    if table.layout == "columns":
        x = frame.select(table.feature_names).to_numpy(order="c")
    else:
        x = frame["x"].to_numpy() if table.layout == "vector" else _to_dense(frame["x"].rechunk().to_arrow(), table)
    y = frame["label"].cast(pl.Categorical).to_physical() if table.has_string_labels else frame["label"]
    passthrough_columns = frame.drop(table.feature_names)
    del frame
    lda = LinearDiscriminantAnalysis("eigen", n_components=table.n_components).fit(x, y.to_numpy())
    if command_name == "run":
        scores = pl.DataFrame(lda.transform(x).astype(table.dtype, copy=False), orient="row")
        passthrough_columns.hstack(scores).write_parquet(f"{output_path}/scores.parquet", compression="snappy")


def run_dask(command_name: str, table: TableSpec, input_path: str, output_path: str, scheduler: str = "") -> None:
    """Fit with dask.dataframe from raw sums of squares, without validating the input."""
    import dask
    import dask.dataframe as dd
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq
    import scipy.linalg
    from threadpoolctl import threadpool_limits

    def read_selected_rows(**options: Any) -> Any:
        frame = dd.read_parquet(input_path, **options)
        frame = frame[frame["id"] % 2 == 0] if table.has_predicate else frame
        return frame.dropna() if table.has_nulls else frame

    def to_matrix(part: Any) -> Any:
        if table.layout == "sparse":
            return _to_dense(pa.array(part["x"]), table)
        x = np.stack(part["x"].to_numpy()) if table.layout == "vector" else part[table.feature_names].to_numpy()
        return np.asarray(x, np.float64)

    def compute_moments(part: Any) -> tuple[Any, Any, Any]:
        x = to_matrix(part)
        by_class = pd.DataFrame(x, part.index, copy=False).groupby(part["label"])
        return by_class.size(), by_class.sum(), x.T @ x

    def transform_partition(part: Any, center: Any, projection: Any) -> Any:
        scores = (to_matrix(part) - center) @ projection if len(part) else np.zeros((0, table.n_components))
        score_columns = pd.DataFrame(scores.astype(table.dtype), index=part.index).add_prefix("ld")
        return pd.concat([part.drop(columns=table.feature_names), score_columns], axis=1)

    if scheduler:
        import distributed

        distributed.Client(scheduler)
    converts_strings = table.layout != "sparse" and table.large_column in ("", "strings")
    with dask.config.set({"dataframe.convert-string": converts_strings}):
        predicate_columns = ["id"] if table.has_predicate else []
        parts = read_selected_rows(columns=["label", *table.feature_names, *predicate_columns]).to_delayed()
        with threadpool_limits(1):
            sizes, sums, squares = zip(
                *dask.compute(*[dask.delayed(compute_moments)(part) for part in parts]), strict=True
            )
        counts, totals = (pd.concat(partial_sums).groupby(level=0).sum().to_numpy() for partial_sums in (sizes, sums))
        means = totals / counts[:, None]
        center = totals.sum(axis=0) / counts.sum()
        between_scatter = (means - center).T * counts @ (means - center)
        eigenvalues, vectors = scipy.linalg.eigh(between_scatter, sum(squares) - means.T @ totals)
        print(json.dumps((eigenvalues[::-1][: table.n_components] / eigenvalues.sum()).tolist()))
        if command_name == "run":
            frame = read_selected_rows()
            projection = vectors[:, ::-1][:, : table.n_components].copy()
            meta = transform_partition(frame._meta, center, projection)
            schema: Any = "infer"
            if table.large_column:
                meta = meta.astype({"large": "string"})  # Dask cannot generate sample values for an object column.
                schema = {"large": pq.ParquetDataset(input_path).schema.field("large").type}
            with threadpool_limits(1):
                scores = frame.map_partitions(transform_partition, center, projection, meta=meta)
                scores.to_parquet(f"{output_path}/scores", write_index=False, schema=schema)


if __name__ == "__main__":
    name, command_name, table_json, *paths = sys.argv[1:]
    table = TableSpec(**json.loads(table_json))
    if name == "generate":
        generate_table(table)
    elif name == "dask":
        run_dask(command_name, table, *paths)
    else:
        run_scikit_learn(command_name, table, *paths)
