"""Benchmark a table with missing values and categories: python -m benchmarks.business NAME INPUT OUTPUT"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    PEERS,
    STAGE_EXECUTABLE,
    print_header,
    print_row,
    time_command,
    time_commands,
    warm_page_cache,
)
from benchmarks.tables import BENCHMARK_DIRECTORY

N_FILES = 40
FILE_ROWS = 250_000
N_CLASSES = 5
NUMERIC_FEATURES = [f"x{feature_index}" for feature_index in range(20)]
CATEGORY_COUNTS = {"plan": 4, "device": 8, "channel": 16, "country": 30, "city": 50}  # The counts exclude null.


def benchmark_business_table() -> None:
    table = BENCHMARK_DIRECTORY / "tables/business"
    if not table.exists():
        time_command(_build_command("generate", table))
    warm_page_cache(table)
    input_settings = {
        "path": str(table),
        "label": "label",
        "features": "x*",
        "categorical": list(CATEGORY_COUNTS),
        "missing": "mean",
    }
    config_path = BENCHMARK_DIRECTORY / "business.yaml"
    (config_path).write_text(json.dumps({"input": input_settings, "output": {"path": str(OUTPUT_DIRECTORY)}}))
    run_command = [STAGE_EXECUTABLE, "run", str(config_path)]
    variants = {
        "with a hold-out by the values": [*run_command, "--set=fit.holdout.share=0.2"],
        "with the id as a sixth category": [
            *run_command,
            f"--set=input.categorical={json.dumps([*CATEGORY_COUNTS, 'id'])}",
        ],
        "lda-stage": run_command,
    }
    timings = time_commands({name: _build_command(name, table) for name in PEERS} | variants)
    variance_ratios = json.loads((OUTPUT_DIRECTORY / "fitted/model.json").read_text())["explained_variance_ratio"]
    if (
        max(
            abs(actual - expected)
            for actual, expected in zip(variance_ratios, json.loads(timings["dask"].stdout), strict=True)
        )
        > 1e-7
    ):
        raise RuntimeError("The explained variance ratios of lda-stage and Dask differ by more than 1e-7.")
    best_peer_seconds = min(timings[name].seconds for name in PEERS)
    print_header("Job", "Time", "Times the faster peer")
    for name, timing in timings.items():
        print_row(name, timing, f"{best_peer_seconds / timing.seconds:.1f}")
    print_row(
        "`FisherLDA.fit` on a Dask DataFrame of the numbers, 4 times over",
        time_command(_build_command("estimator", table)),
        "",
    )


def _build_command(name: str, table: Path) -> list[str]:
    return [sys.executable, "-m", "benchmarks.business", name, str(table), str(OUTPUT_DIRECTORY)]


def generate_table(output_path: str, _: str) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    temporary_directory = Path(f"{output_path}.partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    rng = np.random.default_rng(7)
    n_rows = FILE_ROWS
    class_means = rng.normal(0, 0.3, (len(NUMERIC_FEATURES), N_CLASSES))
    for file_index in range(N_FILES):
        y = rng.integers(N_CLASSES, size=n_rows)
        columns = {"id": np.arange(file_index * n_rows, (file_index + 1) * n_rows), "label": y}
        for feature_index, name in enumerate(NUMERIC_FEATURES):
            columns[name] = pa.array(
                rng.standard_normal(n_rows) + class_means[feature_index, y],
                mask=rng.random(n_rows) < 0.01 * (feature_index + 1),
            )
        for name, n_categories in CATEGORY_COUNTS.items():
            codes = (
                (n_categories * rng.random(n_rows) ** 2).astype(int) + y * (rng.random(n_rows) < 0.2)
            ) % n_categories
            categories = pa.array([f"{name} {code}" for code in range(n_categories)])
            columns[name] = categories.take(pa.array(codes, mask=rng.random(n_rows) < 0.02))
        pq.write_table(pa.table(columns), temporary_directory / f"part-{file_index:03}.parquet")
    temporary_directory.rename(output_path)


def run_scikit_learn(input_path: str, output_path: str) -> None:
    """Use scikit-learn's fastest setup: float32 and the `eigen` solver.

    In float64 the fit would require over 24 GiB.
    """
    import numpy as np
    import polars as pl
    from sklearn.compose import make_column_transformer
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = pl.read_parquet(input_path).cast(dict.fromkeys(NUMERIC_FEATURES, pl.Float32))
    encoder = OneHotEncoder(drop="first", sparse_output=False, dtype=np.float32)
    columns = make_column_transformer((SimpleImputer(), NUMERIC_FEATURES), (encoder, list(CATEGORY_COUNTS)))
    scores = make_pipeline(columns, LinearDiscriminantAnalysis("eigen")).fit_transform(frame, frame["label"].to_numpy())
    frame.select("id", "label").hstack(pl.DataFrame(scores, orient="row")).write_parquet(
        f"{output_path}/scores.parquet"
    )


def run_dask(input_path: str, output_path: str) -> None:
    """Run three passes: for the means and categories, for the raw sums of squares, and for the scores."""
    import dask
    import dask.dataframe as dd
    import numpy as np
    import pandas as pd
    import scipy.linalg
    from threadpoolctl import threadpool_limits

    frame = dd.read_parquet(input_path)
    fill_values, *unique_values = dask.compute(
        frame[NUMERIC_FEATURES].mean(), *(frame[name].dropna().unique() for name in CATEGORY_COUNTS)
    )
    category_indexes = [pd.Index(values) for values in unique_values]
    column_offsets = np.cumsum([len(NUMERIC_FEATURES), *map(len, category_indexes)])

    def build_matrix(part: Any) -> Any:
        x = np.zeros((len(part), column_offsets[-1]))
        x[:, : len(NUMERIC_FEATURES)] = part[NUMERIC_FEATURES].fillna(fill_values)
        for name, values, start in zip(CATEGORY_COUNTS, category_indexes, column_offsets, strict=False):
            codes, partition_categories = pd.factorize(part[name])
            rows = np.flatnonzero(codes >= 0)  # Null is the reference category and has no indicator.
            x[rows, start + values.get_indexer(partition_categories)[codes[rows]]] = 1
        return x

    def compute_moments(part: Any) -> tuple[Any, Any, Any]:
        x = build_matrix(part)
        class_indicators = np.eye(N_CLASSES)[part["label"].to_numpy()]
        return class_indicators.sum(axis=0), class_indicators.T @ x, x.T @ x

    def transform_partition(part: Any, center: Any, projection: Any) -> Any:
        scores = pd.DataFrame(build_matrix(part) @ projection - center @ projection, index=part.index).add_prefix("ld")
        return pd.concat([part[["id", "label"]], scores], axis=1)

    with threadpool_limits(1):
        results = dask.compute(*map(dask.delayed(compute_moments), frame.to_delayed()))
        counts, totals, squares = (np.sum(values, axis=0) for values in zip(*results, strict=True))
        means = totals / counts[:, None]
        center = totals.sum(axis=0) / counts.sum()
        values, vectors = scipy.linalg.eigh((means - center).T * counts @ (means - center), squares - means.T @ totals)
        print(json.dumps((values[:-N_CLASSES:-1] / values.sum()).tolist()))
        projection = vectors[:, :-N_CLASSES:-1].copy()
        scores = frame.map_partitions(
            transform_partition, center, projection, meta=transform_partition(frame._meta, center, projection)
        )
        scores.to_parquet(f"{output_path}/scores", write_index=False)


def run_estimator(input_path: str, _: str) -> None:
    import dask.dataframe as dd

    from lda_stage.sklearn import FisherLDA

    frame = dd.concat([dd.read_parquet(input_path, columns=["label", *NUMERIC_FEATURES])] * 4)
    FisherLDA().fit(frame[NUMERIC_FEATURES].fillna(0), frame["label"])


if __name__ == "__main__":
    programs = {
        "generate": generate_table,
        "scikit-learn": run_scikit_learn,
        "dask": run_dask,
        "estimator": run_estimator,
    }
    programs[sys.argv[1]](*sys.argv[2:])
