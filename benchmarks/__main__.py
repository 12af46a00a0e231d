"""Print the tables of docs/benchmarks.md: python -m benchmarks [SUITE ...]"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial

from benchmarks import basis, batch, business, remote, table_formats, tuning
from benchmarks.measure import get_native_environment
from benchmarks.tables import BENCHMARK_DIRECTORY


def _run_in_subprocess(module_name: str) -> None:
    subprocess.run([sys.executable, "-m", f"benchmarks.{module_name}"], check=True, env=get_native_environment())


SUITES: dict[str, Callable[[], None]] = {
    "peers": batch.benchmark_main_tables,
    "hard": partial(batch.benchmark_tables, batch.HARD_TABLES),
    "shapes": partial(batch.benchmark_tables, batch.SHAPE_TABLES),
    "precision": partial(_run_in_subprocess, "precision"),
    "metrics": partial(_run_in_subprocess, "metrics"),
    "options": batch.benchmark_options,
    "business": business.benchmark_business_table,
    "basis": basis.benchmark_basis,
    "tuning": tuning.benchmark_tuning,
    "nightly": batch.benchmark_incremental_runs,
    "drift": partial(_run_in_subprocess, "drift"),
    "validation": partial(_run_in_subprocess, "validation"),
    "growth": batch.benchmark_growth,
    "tables": table_formats.benchmark_table_formats,
    "in_memory": partial(_run_in_subprocess, "in_memory"),
    "wide": partial(_run_in_subprocess, "wide"),
    "serving": partial(_run_in_subprocess, "serving"),
    "cluster": remote.benchmark_cluster,
    "many_tasks": remote.benchmark_many_tasks,
    "s3": remote.benchmark_s3,
}

if __name__ == "__main__":
    if unknown_names := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"Unknown suite {unknown_names.pop()!r}. Expected one of: {', '.join(SUITES)}.")
    BENCHMARK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or SUITES:
        print(f"\n## {name}\n", flush=True)
        SUITES[name]()
