"""Compare the Python API with scikit-learn's faster solver in one process: python -m benchmarks.in_memory"""

import tempfile
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import lda_stage
from benchmarks.measure import print_header, print_row
from lda_stage.sklearn import FisherLDA


def measure_seconds(call: Callable[[], object]) -> float:
    n_calls, total_seconds = timeit.Timer(call).autorange()
    return min([total_seconds, *timeit.repeat(call, number=n_calls, repeat=2 if total_seconds < 1 else 0)]) / n_calls


def print_comparison(name: str, stage_call: Callable[[], object], sklearn_calls: list[Callable[[], object]]) -> None:
    stage_seconds = measure_seconds(stage_call)
    sklearn_seconds = min(map(measure_seconds, sklearn_calls))
    print_row(
        name, f"{stage_seconds * 1e3:,.3f}", f"{sklearn_seconds * 1e3:,.3f}", f"{sklearn_seconds / stage_seconds:.2f}"
    )


def main() -> None:
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=1_000_000)
    x = rng.standard_normal((len(y), 64)) + rng.normal(0, 0.3, (10, 64))[y]
    solvers = [LinearDiscriminantAnalysis(solver) for solver in ("svd", "eigen")]
    print_header("Call", "lda-stage, ms", "scikit-learn, ms", "Times its speed")
    vectors = x.astype(np.float32).reshape(-1, 640), y[::10]
    tables = {"iris": load_iris(return_X_y=True), "100,000 by 640 of float32": vectors, "1,000,000 by 64": (x, y)}
    for name, data in tables.items():
        print_comparison(
            f"`FisherLDA.fit`, {name}",
            partial(FisherLDA().fit, *data),
            [partial(solver.fit, *data) for solver in solvers],
        )
    frame = pl.DataFrame(x)
    with tempfile.TemporaryDirectory() as directory:
        frame.head(50_000).with_columns(label=y[:50_000]).write_parquet(f"{directory}/rows.parquet")
        config = {"input": {"path": f"{directory}/rows.parquet", "label": "label", "features": "*"}}
        model = lda_stage.load(lda_stage.fit(config | {"output": {"path": f"{directory}/out"}}).path)
    for method, n_rows in [("transform", 1), ("transform", 1000), ("transform", len(x)), ("predict_proba", len(x))]:
        sklearn_calls: list[Callable[[], object]] = [partial(getattr(solver, method), x[:n_rows]) for solver in solvers]
        print_comparison(
            f"`model.{method}`, {n_rows:,} by 64", partial(getattr(model, method), x[:n_rows]), sklearn_calls
        )
    dataframe_lda = LinearDiscriminantAnalysis("eigen").fit(frame.head(50_000), y[:50_000])
    for rows in (frame.head(1), frame, frame.head(1).to_pandas(), frame.to_pandas()):
        name = f"`model.transform`, {len(rows):,} by 64 in {type(rows).__module__.split('.')[0]}"
        print_comparison(name, partial(model.transform, rows), [partial(dataframe_lda.transform, rows)])


if __name__ == "__main__":
    main()
