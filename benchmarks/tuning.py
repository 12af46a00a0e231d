"""Benchmark `tune` against one run and against scikit-learn's grid search, and benchmark `fit.select`."""

import json
import sys
import time

from benchmarks.batch import MAIN_TABLES
from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    build_stage_command,
    clear_output,
    prepare_table,
    print_header,
    print_row,
    time_command,
    time_commands,
)

N_FOLDS = 5
TIMED_SHRINKAGES = {None: 1, 0.1: 4, "auto": 1}  # Each timed value represents this many of the six defaults.


def benchmark_tuning() -> None:
    print_header(
        "Workload", "`run`", "`tune`", "`tune --components all`", "Times a run", "scikit-learn", "Times as fast"
    )
    for name in ("tall", "embeddings"):
        table = prepare_table(MAIN_TABLES[name])
        tune_command = build_stage_command("tune", table)
        timings = time_commands(
            {
                "run": build_stage_command("run", table),
                "tune": tune_command,
                "all": [*tune_command, "--components", "all"],
            }
        )
        sklearn_seconds = float(time_command([sys.executable, "-m", "benchmarks.tuning", name]).stdout)
        run_seconds = timings["run"].seconds
        tune_seconds = timings["all"].seconds
        print_row(
            name,
            *timings.values(),
            f"{tune_seconds / run_seconds:.1f}",
            f"{sklearn_seconds:,.0f} s",
            f"{sklearn_seconds / tune_seconds:.0f}",
        )
    print()
    print_header("`run` on wide", "Whole", "Selecting and solving", "Second pass")
    for name, settings in {"All 1,000 features": {}, "`select: 20`": {"fit__select": 20}}.items():
        clear_output()
        timing = time_command(build_stage_command("run", prepare_table(MAIN_TABLES["wide"]), **settings))
        step_seconds = json.loads((OUTPUT_DIRECTORY / "current/manifest.json").read_text())["timings"]
        print_row(name, timing, f"{step_seconds['solve']:.2f} s", f"{step_seconds['transform']:.2f} s")


def estimate_search_seconds(name: str) -> float:
    """Return the time of one read and 30 fits, extrapolated from three fits.

    Each fit is scored only with all components, which favours scikit-learn.
    """
    start_time = time.perf_counter()
    import numpy as np
    import polars as pl
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    table = MAIN_TABLES[name]
    frame = pl.read_parquet((table).path)
    x = frame.select(table.feature_names).to_numpy(order="c") if table.layout == "columns" else frame["x"].to_numpy()
    y = frame["label"].to_numpy()
    seconds = time.perf_counter() - start_time
    for fold, (shrinkage, n_represented) in enumerate(TIMED_SHRINKAGES.items()):
        start_time = time.perf_counter()
        is_in_fold = np.arange(len(y)) % N_FOLDS == fold
        LinearDiscriminantAnalysis("eigen", shrinkage).fit(x[~is_in_fold], y[~is_in_fold]).score(
            x[is_in_fold], y[is_in_fold]
        )
        seconds += N_FOLDS * n_represented * (time.perf_counter() - start_time)
    return seconds


if __name__ == "__main__":
    print(estimate_search_seconds(sys.argv[1]))
