"""Measure the drift that configs/nightly.yaml reports on a year of flights, with and without injected faults."""

import logging
import shutil
import subprocess
import sys
from collections.abc import Iterator
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import lda_stage
from benchmarks.measure import OUTPUT_DIRECTORY, clear_output, print_header, print_row
from benchmarks.tables import BENCHMARK_DIRECTORY
from lda_stage.config import load_config
from lda_stage.filesystem import parse_path
from lda_stage.output.manifest import read_manifest

CONFIG_PATH = Path(__file__).parents[1] / "configs/nightly.yaml"
FEATURES = "[dep_time, sched_dep_time, dep_delay, arr_time, sched_arr_time, arr_delay, air_time, distance, minute]"
FAULTS = {
    "`air_time` in seconds": pl.col("air_time") * 60,
    "`distance` in kilometres": pl.col("distance") * 1.609,
    "`dep_time` all zero": pl.col("dep_time") * 0,
    "United under a new code": pl.col("carrier").replace("UA", "U2"),
}


def run_window(
    table: Path, output: Path, last_day: date, n_days: int = 14, command_name: str = "run", **overrides: Any
) -> dict[str, Any]:
    """Run the config on the `n_days` up to `last_day`. Return the drift and the outcome: new, kept or stopped."""
    window = f"day BETWEEN '{last_day - timedelta(n_days - 1)}' AND '{last_day}'"
    settings = {"input__path": table, "input__label": "carrier", "input__features": FEATURES, "input__where": window}
    settings |= {"input__missing": "skip", "fit__holdout__by": "tailnum", "output__path": output} | overrides
    config = load_config(CONFIG_PATH, [f"{key.replace('__', '.')}={value}" for key, value in settings.items()])
    try:
        manifest = read_manifest(parse_path(getattr(lda_stage, command_name)(config).path))
    except lda_stage.CheckError:
        manifest = read_manifest(parse_path(output / "rejected"))
    comparison = manifest.scores if command_name == "transform" else manifest.reference
    return {
        "drift": comparison.drift if comparison else 0,
        "outcome": "stopped" if manifest.failures else manifest.model,
    }


def iterate_days(first_day: date, last_day: date) -> Iterator[date]:
    return (first_day + timedelta(offset) for offset in range((last_day - first_day).days + 1))


def copy_with_fault(table: Path, day: date, fault: pl.Expr, destination: Path) -> Path:
    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(table, destination)
    part = destination / f"day={day}/part-0.parquet"
    pl.read_parquet(part, hive_partitioning=False).with_columns(fault).write_parquet(part)
    return destination


def main() -> None:
    logging.disable(logging.WARNING)
    if not (table := BENCHMARK_DIRECTORY / "flights").exists():
        subprocess.run([sys.executable, "-m", "pipeline.prepare", "flights", table], check=True)
    year = list(iterate_days(date(2013, 1, 14), date(2013, 12, 31)))
    day = date(2013, 4, 10)

    measure_drift = partial(run_window, checks__validate_partitions=False)

    def format_drift_quantiles(results: list[dict[str, Any]]) -> list[str]:
        return [f"{value:.3f}" for value in np.quantile([result["drift"] for result in results], [0.5, 0.99, 1])]

    print_header(
        "Components", "`keep_within`", "Median drift", "99th percentile", "Maximum", "Runs over 0.15", "New models"
    )
    for n_components, keep_within in ((1, 0.02), (2, 0), (2, 0.02), (2, 0.05), (3, 0.02), (8, 0.02)):
        clear_output()
        settings: dict[str, Any] = {
            "fit__components": n_components,
            "fit__keep_within": keep_within,
            "checks__max_drift": 1,
        }
        results = [
            measure_drift(table, OUTPUT_DIRECTORY, last_day, command_name="fit", **settings) for last_day in year
        ][1:]
        outcomes = [result["outcome"] for result in results]
        assert "stopped" not in outcomes
        print_row(
            n_components,
            keep_within,
            *format_drift_quantiles(results),
            sum(result["drift"] > 0.15 for result in results),
            outcomes.count("new"),
        )

    def reset_output() -> None:
        clear_output()
        run_window(table, OUTPUT_DIRECTORY, day - timedelta(1))

    reset_output()
    transform_results = [
        measure_drift(table, OUTPUT_DIRECTORY, last_day, 1, "transform", checks__min_rows=0)
        for last_day in iterate_days(day, day + timedelta(29))
    ]
    print(
        "\n`transform` of each of 30 ordinary days (median, 99th percentile, greatest):",
        *format_drift_quantiles(transform_results),
        "\n",
    )
    print_header("One day has", "`run`, 14 days", "`transform`, that day", "`run` with `validate_partitions`")
    for name, fault in FAULTS.items():
        faulty_table = copy_with_fault(table, day, fault, BENCHMARK_DIRECTORY / "faulty flights")
        reset_output()
        transform_result = measure_drift(faulty_table, OUTPUT_DIRECTORY, day, 1, "transform", checks__min_rows=0)
        validated_result = run_window(
            faulty_table, OUTPUT_DIRECTORY, day, checks__max_drift=1, checks__same_classes=False
        )
        reset_output()
        run_result = measure_drift(faulty_table, OUTPUT_DIRECTORY, day)
        drifts = [f"{result['drift']:.2f}, {result['outcome']}" for result in (run_result, transform_result)]
        print_row(name, *drifts, validated_result["outcome"])


if __name__ == "__main__":
    main()
