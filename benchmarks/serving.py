"""Measure a saved model, its ONNX graph and its SQL query: python -m benchmarks.serving"""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq

import lda_stage
from benchmarks.in_memory import measure_seconds
from benchmarks.measure import print_header, print_row
from lda_stage.onnx import build_onnx_model
from lda_stage.sql import build_query

_QUERY_ROW_COUNT = 100
# The number of features, whether they are one vector column, the number of classes, and the basis
_MODELS = [(20, False, 2, "linear"), (20, False, 2, "rbf"), (384, True, 33, "linear"), (1500, True, 2, "linear")]


def make_table(n_features: int, is_vector: bool, n_classes: int) -> pa.Table:
    generator = np.random.default_rng(0)
    labels = np.arange(5000) % n_classes
    x = generator.normal(size=(len(labels), n_features)) + generator.normal(0, 0.3, (n_classes, n_features))[labels]
    columns = {"x": list(x)} if is_vector else {f"x{index}": values for index, values in enumerate(x.T)}
    return pa.table(columns | {"label": labels})


def measure_query(model: lda_stage.Model, table: pa.Table) -> tuple[int, float]:
    """Return the size in bytes of the DuckDB query, and the query's CPU seconds on `table`."""
    query = build_query(model, "events", "duckdb", "ld")
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.from_arrow(table).create("events")
        start_time = time.process_time()
        connection.sql(query).to_arrow_table()
        return len(query.encode()), time.process_time() - start_time


def measure_model(directory: Path, table: pa.Table, basis: str) -> list[str]:
    pq.write_table(table, directory / "rows.parquet")
    config: dict[str, Any] = {
        "input": {"path": str(directory / "rows.parquet"), "label": "label", "features": "x*", "missing": "mean"},
        "fit": {"basis": basis},
        "output": {"path": str(directory / "out"), "report": False},
    }
    lda_stage.save(lda_stage.load(lda_stage.fit(config).path), directory / "saved")
    saved_bytes = sum(path.stat().st_size for path in (directory / "saved").iterdir())
    model = lda_stage.load(directory / "saved")
    record = table.drop_columns("label")[:1].to_pylist()[0]
    graph = build_onnx_model(model).SerializeToString()
    session = onnxruntime.InferenceSession(graph)
    inputs = {name: np.array(value).reshape(1, -1) for name, value in record.items()}
    query_bytes, query_seconds = measure_query(model, table[:_QUERY_ROW_COUNT])
    return [
        f"{saved_bytes / 1e3:,.0f}",
        f"{measure_seconds(partial(model.predict_proba, record)) * 1e6:,.0f}",
        f"{len(graph) / 1e3:,.0f}",
        f"{measure_seconds(partial(session.run, None, inputs)) * 1e6:,.0f}",
        f"{query_bytes / 1e3:,.0f}",
        f"{query_seconds:.2f}",
    ]


def main() -> None:
    print_header("Model", "Saved, kB", "One dict, µs", "ONNX, kB", "One row in ONNX, µs", "SQL, kB", "DuckDB, s")
    for n_features, is_vector, n_classes, basis in _MODELS:
        with tempfile.TemporaryDirectory() as directory:
            cells = measure_model(Path(directory), make_table(n_features, is_vector, n_classes), basis)
        columns = f"A vector of {n_features:,}" if is_vector else f"{n_features} columns"
        print_row(f"{columns}, {n_classes} classes, {basis}", *cells)


if __name__ == "__main__":
    main()
