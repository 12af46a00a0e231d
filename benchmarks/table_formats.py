"""Benchmark the same files as plain Parquet, as a Delta table and as an Iceberg table."""

import json
import sys
from dataclasses import asdict
from functools import partial

from benchmarks.batch import DAILY_TABLE, MAIN_TABLES, SHAPE_TABLES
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
from benchmarks.tables import TableSpec

MANY_FILES = TableSpec(5_000_000, 32, 3, 100_000, "float64", n_days=100)


def _prepare_inputs(table: TableSpec, n_days: int | None = None) -> dict[str, dict[str, object]]:
    """Return the settings that read `table` in each format, limited to its first `n_days` unless that is None."""
    delta_path, iceberg_path = (prepare_table(table).path.with_suffix(suffix) for suffix in (".delta", ".iceberg"))
    if not (iceberg_path / "newest.metadata.json").exists():
        time_command([sys.executable, "-m", "benchmarks.logs", json.dumps(asdict(table))])
    return {
        "plain": {"input__where": f"day <= {n_days}"} if n_days else {},
        "Delta": {"input__path": delta_path, "input__version": n_days or "null"},
        "Iceberg": {"input__path": iceberg_path / f"{f'after-{n_days}' if n_days else 'newest'}.metadata.json"},
    }


def benchmark_table_formats() -> None:
    print_header("Cold `run`", "Plain", "Delta", "Added", "Iceberg", "Added")
    for name, table in (
        MAIN_TABLES | {"31 days": DAILY_TABLE, "100,000 files": MANY_FILES, "iris-sized": SHAPE_TABLES["iris-sized"]}
    ).items():
        timings = time_commands(
            {
                table_format: build_stage_command("run", table, **settings)
                for table_format, settings in _prepare_inputs(table).items()
            }
        )
        plain_timing = timings.pop("plain")
        print_row(
            name,
            plain_timing,
            *(
                cell
                for timing in timings.values()
                for cell in (timing, f"{timing.seconds / plain_timing.seconds - 1:+.0%}")
            ),
        )

    def fit_first_30_days(table_format: str) -> None:
        clear_output()
        time_command(build_stage_command("fit", DAILY_TABLE, **_prepare_inputs(DAILY_TABLE, 30)[table_format]))

    print()
    print_header("`fit` after day 31", "Time", "Tasks read")
    for table_format, settings in _prepare_inputs(DAILY_TABLE).items():
        timing = time_commands(
            {table_format: build_stage_command("fit", DAILY_TABLE, **settings)},
            partial(fit_first_30_days, table_format),
        )[table_format]
        tasks = json.loads((OUTPUT_DIRECTORY / "fitted/manifest.json").read_text())["tasks"]
        print_row(table_format, timing, f"{tasks['accumulated']} of {tasks['total']}")
