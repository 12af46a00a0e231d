"""Time `fit.basis: rbf` against scikit-learn's pipeline with equally many terms and against gradient boosting."""

import json
import os
import sys
from dataclasses import replace

from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    build_stage_command,
    clear_output,
    prepare_table,
    print_header,
    print_row,
    time_command,
)
from benchmarks.tables import TableSpec

TABLE = TableSpec(n_rows=int(os.environ.get("BASIS_ROWS", 1_000_000)), n_features=30, n_classes=2, n_files=8)
N_CENTERS = 512


def benchmark_basis() -> None:
    print_header("Job", "Rows", "Time and peak memory", "Time per row, relative to lda-stage")
    clear_output()
    stage_timing = time_command(build_stage_command("run", prepare_table(TABLE), fit__basis="rbf"))
    n_ramps = json.loads((OUTPUT_DIRECTORY / "fitted/model.json").read_text())["basis"]["ramp_features"]["shape"][0]
    print_row(f"lda-stage, {n_ramps + N_CENTERS:,} terms", f"{TABLE.n_rows:,}", stage_timing, "")
    # The pipeline would require over 20 GiB for all rows, so its input is half of the rows, and its time is doubled.
    half_table = prepare_table(replace(TABLE, n_rows=TABLE.n_rows // 2))
    for peer, table in (("pipeline", half_table), ("boosting", TABLE)):
        arguments = [peer, str(table.path), str(n_ramps // TABLE.n_features)]
        timing = time_command([sys.executable, "-m", "benchmarks.basis", *arguments])
        ratio = timing.seconds * TABLE.n_rows / table.n_rows / stage_timing.seconds
        print_row(f"scikit-learn, {peer}", f"{table.n_rows:,}", timing, f"{ratio:.1f}")
    clear_output()
    large_table = prepare_table(replace(TABLE, n_rows=10 * TABLE.n_rows, n_files=10 * TABLE.n_files))
    large_timing = time_command(build_stage_command("run", large_table, fit__basis="rbf"))
    print_row("lda-stage", f"{large_table.n_rows:,}", large_timing, "")


def run_peer(peer: str, input_path: str, knot_count: int) -> None:
    """Read the table, fit and score it in float32, and write the scores, as `lda-stage run` does."""
    import polars as pl
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.preprocessing import SplineTransformer

    table = pl.read_parquet(input_path)
    x = table.select(TABLE.feature_names).to_numpy()
    y = table["label"].to_numpy()
    if peer == "boosting":
        scores = HistGradientBoostingClassifier(early_stopping=False).fit(x, y).decision_function(x)
    else:
        splines = SplineTransformer(knot_count, degree=1, knots="quantile")
        kernels = Nystroem(n_components=N_CENTERS, random_state=0)
        # `eigen` is the faster of the two solvers that can transform.
        pipeline = make_pipeline(make_union(splines, kernels), LinearDiscriminantAnalysis("eigen", shrinkage=1e-4))
        scores = pipeline.fit_transform(x, y)[:, 0]
    table.select("id", "label", ld1=scores).write_parquet(OUTPUT_DIRECTORY / "peer.parquet")


if __name__ == "__main__":
    run_peer(sys.argv[1], sys.argv[2], int(sys.argv[3]))
