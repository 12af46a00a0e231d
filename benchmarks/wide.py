"""Measure jobs and FisherLDA on fewer rows than features: python -m benchmarks.wide"""

import json
import time
from collections.abc import Callable
from functools import partial

from benchmarks.measure import build_stage_command, prepare_table, print_header, print_row, time_command, time_commands
from benchmarks.tables import TableSpec

TABLES = {
    "200 by 50,000, a vector column": TableSpec(200, 50_000, 4, 1, "float64", layout="vector"),
    "200 by 50,000, separate columns": TableSpec(200, 50_000, 4, 1, "float64"),
    "100 by 1,000,000 of float32, a vector column": TableSpec(100, 1_000_000, 2, 1, layout="vector"),
}


def benchmark_jobs() -> None:
    print_header("Table", "`run`", "Bound of `plan`")
    for name, table in TABLES.items():
        prepare_table(table)
        timing = time_commands({"stage": build_stage_command("run", table, fit__shrinkage="auto")})["stage"]
        plan = json.loads(time_command([*build_stage_command("plan", table, fit__shrinkage="auto"), "--json"]).stdout)
        print_row(name, timing, f"{plan['peak_memory'] / 2**20:,.0f} MiB")


def measure_cpu_seconds(call: Callable[[], object], repeat_count: int) -> float:
    durations = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        call()
        durations.append(time.process_time() - start_time)
    return min(durations)


def benchmark_estimator() -> None:
    """Print the CPU time on one thread. The libraries are imported late, because a job inherits this peak memory."""
    import numpy as np
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from threadpoolctl import threadpool_limits

    from lda_stage.sklearn import FisherLDA

    rng = np.random.default_rng(0)
    y = np.arange(200) % 4
    print_header("`fit` on", "scikit-learn's solver", "FisherLDA, s", "scikit-learn, s", "Times its speed")
    for n_features, solver, shrinkage, repeat_count in [(50_000, "svd", None, 3), (5000, "lsqr", "auto", 1)]:
        x = rng.standard_normal((len(y), n_features)) + rng.normal(0, 0.1, (4, n_features))[y]
        peer = LinearDiscriminantAnalysis(solver, shrinkage)
        with threadpool_limits(1):
            seconds = measure_cpu_seconds(partial(FisherLDA(shrinkage="auto").fit, x, y), 3)
            peer_seconds = measure_cpu_seconds(partial(peer.fit, x, y), repeat_count)
        speedup = peer_seconds / seconds
        print_row(f"200 by {n_features:,}", f"`{solver}`", f"{seconds:.3f}", f"{peer_seconds:.2f}", f"{speedup:.1f}")


if __name__ == "__main__":
    benchmark_jobs()
    print()
    benchmark_estimator()
