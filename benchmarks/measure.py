"""Time subprocesses in alternation. This module imports no large library: a child inherits its parent's peak memory."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tables import BENCHMARK_DIRECTORY, TableSpec

OUTPUT_DIRECTORY = BENCHMARK_DIRECTORY / "out"
REPEATS = int(os.environ.get("REPEATS", 3))
RACE_SECONDS = float(os.environ.get("RACE_SECONDS", 30))  # No round starts after this many seconds.
STAGE_EXECUTABLE = str(Path(sys.executable).with_name("lda-stage"))
PEERS = ("dask", "scikit-learn")


def get_native_environment() -> dict[str, str]:
    """Return the environment without the variables that override OpenBLAS's choice of kernels."""
    return {name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}


class Timing(NamedTuple):
    seconds: float
    peak_mib: float
    stdout: str
    timed_out: bool = False

    def __str__(self) -> str:
        if self.timed_out:
            return f"> {self.seconds:.0f} s"
        return f"{self.seconds:.2f} s, {self.peak_mib:,.0f} MiB"


def time_command(command: list[str], timeout: float = 3600) -> Timing:
    os.sync()  # Otherwise the time would include flushing the previous command's writes.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        child = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=get_native_environment())
        timer = threading.Timer(timeout, child.kill)
        timer.start()
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start_time
        child.returncode = status
        timer.cancel()
        stdout.seek(0)
        stderr.seek(0)
        if status and seconds < timeout:
            raise RuntimeError(f"{command[:5]} failed:\n{stderr.read()[-2000:]}")
        peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return Timing(seconds, peak_mib, stdout.read(), timed_out=status != 0)


def clear_output() -> None:
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    OUTPUT_DIRECTORY.mkdir(parents=True)


def time_commands(commands: Mapping[str, list[str]], set_up: Callable[[], None] = clear_output) -> dict[str, Timing]:
    """Return the median time and peak memory of each command. A peer times out at 1.5 times the other peer's time."""
    deadline = time.monotonic() + RACE_SECONDS
    samples: dict[str, list[Timing]] = {name: [] for name in commands}
    for _ in range(REPEATS):
        for name, command in commands.items():
            if any(timing.timed_out for timing in samples[name]):
                continue
            other_peer_seconds = [timing.seconds for peer in PEERS if peer != name for timing in samples.get(peer, ())]
            timeout = 1.5 * min(other_peer_seconds) if name in PEERS and other_peer_seconds else 3600
            set_up()
            samples[name].append(time_command(command, timeout))
        if time.monotonic() > deadline:
            break
    return {
        name: timings[-1]._replace(
            seconds=statistics.median(timing.seconds for timing in timings),
            peak_mib=max(timing.peak_mib for timing in timings),
        )
        for name, timings in samples.items()
    }


def prepare_table(table: TableSpec) -> TableSpec:
    """Generate `table` if it does not exist, load it into the page cache, and return it."""
    if not table.path.exists():
        time_command(build_peer_command("generate", "", table))
    warm_page_cache(table.path)
    return table


def warm_page_cache(directory: Path) -> None:
    for path in directory.rglob("*.parquet"):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 22):
                pass


def build_peer_command(name: str, command_name: str, table: TableSpec, *paths: str) -> list[str]:
    arguments = [name, command_name, json.dumps(asdict(table)), *(paths or (str(table.path), str(OUTPUT_DIRECTORY)))]
    return [sys.executable, "-m", "benchmarks.peers", *arguments]


def build_stage_command(command_name: str, table: TableSpec, **settings: Any) -> list[str]:
    """Return the lda-stage command line for `table`. The keyword `fit__components=2` sets fit.components."""
    config: dict[str, dict[str, Any]] = {
        "input": {"path": str(table.path), "label": "label", "features": "x*"},
        "fit": {"components": table.n_components},
        "output": {"path": str(OUTPUT_DIRECTORY), "dtype": table.dtype},
    }
    config["input"] |= {"missing": "skip"} if table.has_nulls else {}
    config["input"] |= {"where": "id % 2 = 0"} if table.has_predicate else {}
    path = BENCHMARK_DIRECTORY / f"{table.path.name}.yaml"
    path.write_text(json.dumps(config))
    return [
        STAGE_EXECUTABLE,
        command_name,
        str(path),
        *(f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()),
    ]


def compare_with_peers(command_name: str, table: TableSpec) -> tuple[dict[str, Timing], float]:
    """Return the timings and the speedup over the faster peer, after checking the result against Dask's."""
    peers = sorted(PEERS, reverse=table.n_files > 1000)  # The peer that is likely to be faster runs first.
    timings = time_commands(
        {name: build_peer_command(name, command_name, prepare_table(table)) for name in peers}
        | {"stage": build_stage_command(command_name, table)}
    )
    if not timings["dask"].timed_out:
        variance_ratios = json.loads((OUTPUT_DIRECTORY / "fitted/model.json").read_text())["explained_variance_ratio"]
        expected_ratios = json.loads(timings["dask"].stdout)
        if (
            max(abs(actual - expected) for actual, expected in zip(variance_ratios, expected_ratios, strict=True))
            > 1e-7
        ):
            raise RuntimeError(f"The explained variance ratios of lda-stage and Dask differ by over 1e-7 on {table}.")
    return timings, min(timings[name].seconds for name in PEERS) / timings["stage"].seconds


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
