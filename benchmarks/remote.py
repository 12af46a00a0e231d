"""Benchmark the command line on a Dask cluster and on S3, both served on 127.0.0.1."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.batch import BASE_TABLE, MAIN_TABLES, replicate_table
from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    build_peer_command,
    build_stage_command,
    clear_output,
    get_native_environment,
    prepare_table,
    print_header,
    print_row,
    time_command,
    time_commands,
)
from benchmarks.tables import BENCHMARK_DIRECTORY, TableSpec

_DASK = sys.executable, "-m", "dask"
_UPLOAD = (
    "import s3fs, sys; fs = s3fs.S3FileSystem(); fs.mkdir('bench'); fs.put(sys.argv[1], 'bench/in', recursive=True)"
)


@contextmanager
def _run_server(*arguments: str) -> Iterator[None]:
    with subprocess.Popen(
        arguments, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=get_native_environment()
    ) as child:
        try:
            yield
        finally:
            child.terminate()


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _wait_for_port(port: int) -> None:
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise RuntimeError(f"No server accepted a connection on port {port} within 60 seconds.")


def benchmark_cluster() -> None:
    print_header("Job", "Time", "Against")
    large_table = replicate_table(TableSpec(25_000, 1000, 20, 1, rounded=True, codec="zstd"), 64)
    timings = time_commands(
        {
            str(n_workers): build_stage_command(
                "run", large_table, compute__scheduler="processes", compute__workers=n_workers
            )
            for n_workers in (1, 2)
        }
    )
    print_row("1,600,000 by 1,000, one process", timings["1"], "")
    print_row("The same, two processes", timings["2"], f"{timings['1'].seconds / timings['2'].seconds:.2f} times one")

    port = _find_free_port()
    loopback_options = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as servers:
        servers.enter_context(_run_server(*_DASK, "scheduler", "--port", str(port), *loopback_options))
        _wait_for_port(port)
        servers.enter_context(
            _run_server(*_DASK, "worker", address, "--nworkers", "2", "--nthreads", "1", *loopback_options)
        )
        for name in ("tall", "narrow"):
            table = prepare_table(MAIN_TABLES[name])
            dask_job = build_peer_command("dask", "run", table, str(table.path), str(OUTPUT_DIRECTORY), address)
            timings = time_commands(
                {"stage": build_stage_command("run", table, compute__scheduler=address), "job": dask_job}
            )
            ratio = timings["job"].seconds / timings["stage"].seconds
            print_row(
                f"{name}, on a running cluster", timings["stage"], f"{ratio:.2f} times the Dask job ({timings['job']})"
            )


def benchmark_many_tasks() -> None:
    """Time a run on 100,000 partitions, each of which is one task."""
    table = replicate_table(TableSpec(12, 4, 3, 1, "float64", n_days=1), 100_000)
    print_header("Job", "Time and the driver's memory")
    clear_output()
    print_row(
        "`run` of 100,000 tasks, `scheduler: processes`",
        time_command(build_stage_command("run", table, compute__scheduler="processes")),
    )


def benchmark_s3() -> None:
    """Time runs with input and output on MinIO, whose executable must be on the PATH."""
    if not (minio := shutil.which("minio")):
        print("This suite requires MinIO: install the conda-forge package minio-server.")
        return
    print_header("Table", "lda-stage", "With `compute.spill: 0`", "Dask job", "Times its speed", "Input fetched")
    tables = {name: MAIN_TABLES[name] for name in ("tall", "embeddings", "wide")} | {"4,000,000 by 48": BASE_TABLE}
    for name, table in (tables | {"400 small files": TableSpec(200_000, 32, 10, 400, n_days=8)}).items():
        with _run_minio(minio) as url:
            time_command([sys.executable, "-c", _UPLOAD, str(prepare_table(table).path)])
            stage_command = [
                *build_stage_command("run", table, input__path="s3://bench/in", output__path="s3://bench/out"),
                "--force",
            ]
            time_command(stage_command)
            download_ratio = _fetch_sent_bytes(url) / sum(path.stat().st_size for path in table.path.rglob("*.parquet"))
            dask_command = build_peer_command("dask", "run", table, "s3://bench/in", "s3://bench/dask")
            timings = time_commands(
                {"stage": stage_command, "twice": [*stage_command, "--set=compute.spill=0"], "job": dask_command}
            )
        print_row(
            name,
            *timings.values(),
            f"{timings['job'].seconds / timings['stage'].seconds:.2f}",
            f"{download_ratio:.2f} times",
        )


@contextmanager
def _run_minio(program: str) -> Iterator[str]:
    port = _find_free_port()
    for variable in [variable for variable in os.environ if variable.startswith(("AWS_", "MINIO_"))]:
        del os.environ[variable]
    os.environ.update(
        AWS_ACCESS_KEY_ID="made-up",
        AWS_SECRET_ACCESS_KEY="made-up-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_EC2_METADATA_DISABLED="true",
        MINIO_ROOT_USER="made-up",
        MINIO_ROOT_PASSWORD="made-up-secret",
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        MINIO_PROMETHEUS_AUTH_TYPE="public",
    )
    with (
        tempfile.TemporaryDirectory(dir=BENCHMARK_DIRECTORY) as directory,
        _run_server(
            program,
            "server",
            "--address",
            f"127.0.0.1:{port}",
            "--certs-dir",
            f"{directory}/certs",
            f"{directory}/data",
        ),
    ):
        _wait_for_port(port)
        yield os.environ["AWS_ENDPOINT_URL"]


def _fetch_sent_bytes(url: str) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"{url}/minio/metrics/v3/api/requests"
    ) as response:
        return sum(
            float(line.split()[-1]) for line in response if line.startswith(b"minio_api_requests_traffic_sent_bytes")
        )
