"""Measure the error and the CPU time of the metrics. Run it with python -m benchmarks.metrics."""

import logging
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn import metrics as sklearn_metrics

import lda_stage
from benchmarks.batch import MAIN_TABLES
from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    build_stage_command,
    clear_output,
    prepare_table,
    print_header,
    print_row,
)
from lda_stage.fisher import discriminant
from lda_stage.fisher.metric_sums import MetricAccumulator

_ROWS = 2_000_000
# The positive fraction, and the feature as a function of standard normal noise and the label.
_DISTRIBUTIONS: dict[str, tuple[float, Callable[[np.ndarray, np.ndarray], np.ndarray]]] = {
    "Gaussian, 2.5% positive": (0.025, lambda noise, y: noise + 1.3 * y),
    "20 positive rows": (1e-5, lambda noise, y: noise + 4 * y),
    "Ties": (0.1, lambda noise, y: np.round(noise + y)),
    "Saturated probabilities": (0.3, lambda noise, y: noise + 50 * (y ^ (np.arange(len(y)) % 1000 == 0))),
    "Log-normal with sigma 3": (0.05, lambda noise, y: np.exp(3 * noise + 2 * y)),
}


def measure_errors(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Return the absolute differences from scikit-learn's metrics of the written columns."""
    clear_output()
    pl.DataFrame({"x": x, "y": y, "weight": weights}).write_parquet(OUTPUT_DIRECTORY / "input.parquet")
    source = {"path": str(OUTPUT_DIRECTORY / "input.parquet"), "label": "y", "features": "x", "weight": "weight"}
    output = {"path": str(OUTPUT_DIRECTORY / "run"), "predict": True}
    result = lda_stage.run({"input": source | {"positive": True}, "output": output})
    log_odds = pl.read_parquet(f"{result.path}/data")["log_odds"].to_numpy()
    expected = {
        "roc_auc": sklearn_metrics.roc_auc_score(y, log_odds, sample_weight=weights),
        "average_precision": sklearn_metrics.average_precision_score(y, log_odds, sample_weight=weights),
        "log_loss": sklearn_metrics.log_loss(y, expit(np.column_stack([-log_odds, log_odds])), sample_weight=weights),
    }
    actual: Any = result.metrics["fitted"]
    return {name: abs(actual[name] - value) for name, value in expected.items()}


def measure_cost(config_path: str) -> tuple[float, float]:
    """Return the CPU seconds of a run, and of its metric functions, which are below the variation between runs."""
    durations = []

    def add_timer(owner: Any, name: str) -> Any:
        function = getattr(owner, name)

        def call_with_timer(*arguments: Any) -> Any:
            start_time = time.thread_time()
            result = function(*arguments)
            durations.append(time.thread_time() - start_time)
            return result

        return mock.patch.object(owner, name, call_with_timer)

    clear_output()
    with (
        add_timer(discriminant, "compute_inverse_probabilities"),
        add_timer(MetricAccumulator, "add"),
        add_timer(MetricAccumulator, "finalize"),
    ):
        start_time = time.process_time()
        lda_stage.run(config_path)
        return time.process_time() - start_time, sum(durations)


def main() -> None:
    logging.disable(logging.WARNING)
    generator = np.random.default_rng(0)
    print_header(f"{_ROWS:,} weighted rows", "`roc_auc`", "`average_precision`", "`log_loss`")
    for name, (positive_fraction, compute_feature) in _DISTRIBUTIONS.items():
        y = generator.permutation(_ROWS) < positive_fraction * _ROWS
        errors = measure_errors(compute_feature(generator.normal(size=_ROWS), y), y, generator.lognormal(size=_ROWS))
        print_row(name, *(f"{error:.0e}" for error in errors.values()))
    print()
    print_header("Table", "CPU time of `run`, without imports", "Of that, the metrics")
    for name, table in MAIN_TABLES.items():
        run_seconds, metric_seconds = measure_cost(build_stage_command("run", prepare_table(table))[2])
        print_row(name, f"{run_seconds:.1f} s", f"{metric_seconds / run_seconds:.1%}")


if __name__ == "__main__":
    main()
