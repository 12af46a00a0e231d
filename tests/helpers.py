"""Shared table builders, configs and readers. Each test has its own directory, with input `in` and output `out`."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lda_stage

ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = Path(os.environ.get("LDA_STAGE_TEST_DATA", ROOT.parent / "shared/data"))
CLI_COMMAND = [sys.executable, "-m", "lda_stage"]
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}  # LocalCluster options
IRIS_EIGENVALUES = [32.1919292, 0.2853910]


def get_public_data(name):
    if not (DATA_DIRECTORY / name).exists():
        pytest.skip(f"the optional public data set {name} is not in {DATA_DIRECTORY}")
    return DATA_DIRECTORY / name


@cache
def _load_cached_dataset(name):
    from sklearn import datasets

    return getattr(datasets, f"load_{name}")(return_X_y=True)


def load_dataset(name="iris"):
    return tuple(array.copy() for array in _load_cached_dataset(name))


def make_blobs(n_rows=300, n_features=4, n_classes=3, seed=0):
    """Return Gaussian features and labels. The class means do not depend on `seed`, so tables can be combined."""
    generator = np.random.default_rng(seed)
    y = generator.permutation(np.arange(n_rows) % n_classes)
    means = 2 * np.random.default_rng(99).normal(size=(n_classes, n_features))
    return means[y] + generator.normal(size=(n_rows, n_features)), y


def make_table(x, y, **extra_columns):
    columns = {"id": np.arange(len(x)), "label": y} | {f"x{j}": x[:, j] for j in range(x.shape[1])}
    return pa.table(columns | extra_columns)


def make_iris_table(**extra_columns):
    return make_table(*load_dataset(), **extra_columns)


def replace_column(rows, name, values):
    return rows.set_column(
        rows.column_names.index(name), name, values if isinstance(values, pa.ChunkedArray) else pa.array(values)
    )


def write_parquet(rows, path="in/part.parquet", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows, path, **options)


def write_files(*tables, **options):
    for i, rows in enumerate(tables):
        write_parquet(rows, f"in/part-{i}.parquet", **options)


def write_day(day, n_rows=120, seed=None, name="part", row_group_size=None, **blob_options):
    rows = make_table(*make_blobs(n_rows, seed=day if seed is None else seed, **blob_options))
    rows = replace_column(rows, "id", np.arange(n_rows) + 100_000 * day)
    write_parquet(rows, f"in/day={day}/{name}.parquet", row_group_size=row_group_size)


def make_config(**settings):
    """Return the default config with `settings` applied. `fit__components=2` sets the key `fit.components`."""
    config = {"input": {"path": "in", "label": "label", "features": "x*"}, "output": {"path": "out"}}
    for setting_name, value in settings.items():
        section, key = setting_name.split("__")
        config.setdefault(section, {})[key] = value
    return config


def write_config(name="job.yaml", **settings):
    Path(name).write_text(json.dumps(make_config(**settings)))
    return name


def run_job(**settings):
    return lda_stage.run(make_config(**settings))


def fit_job(**settings):
    return lda_stage.fit(make_config(**settings))


def fit_model(rows=None, **settings):
    if rows is not None:
        write_parquet(rows)
    return lda_stage.load(fit_job(**settings).path)


def assert_rejected(exit_code, *substrings, command=lda_stage.run, **settings):
    with pytest.raises(lda_stage.StageError) as exc_info:
        command(make_config(**settings))
    assert exc_info.value.exit_code == exit_code, exc_info.value
    for substring in substrings:
        assert substring in str(exc_info.value)
    return str(exc_info.value)


def read_output(path="out/current"):
    """Return the rows of the run at `path`, in part file order and without the partition keys."""
    parts = sorted(Path(path, "data").rglob("*.parquet"))
    return pa.concat_tables(pq.ParquetFile(part).read() for part in parts)


def read_scores(path="out/current"):
    """Return the (n_rows, n_components) scores of the run at `path`, sorted by the column `id`."""
    rows = read_output(path)
    frame = pl.from_arrow(rows.select([name for name in rows.column_names if name[:2] in ("id", "ld")])).sort("id")
    return frame.select(pl.col(r"^ld\d+$")).to_numpy()


def read_manifest(path="out/current"):
    return json.loads(Path(path, "manifest.json").read_text())


def read_state(path="out"):
    return json.loads(Path(path, "state.json").read_text())


def snapshot_files(path="out"):
    """Return the size and modification time of each file and symlink below `path`."""
    return {
        file_path: (file_stat.st_size, file_stat.st_mtime_ns)
        for file_path in Path(path).rglob("*")
        for file_stat in [file_path.lstat()]
        if not file_path.is_dir() or file_path.is_symlink()
    }


def compute_reference_scores(x, y, n_components=None):
    """Return the LDA scores of `x`, computed in memory from the definitions, as an oracle for the input tests."""
    from scipy.linalg import eigh

    x = np.asarray(x, float)
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    means = np.array([x[codes == code].mean(axis=0) for code in range(len(counts))])
    residuals = x - means[codes]
    mean_offsets = means - x.mean(axis=0)
    within = residuals.T @ residuals
    directions = eigh(mean_offsets.T * counts @ mean_offsets, within / len(x))[1][:, ::-1][
        :, : n_components or min(len(counts) - 1, x.shape[1])
    ]
    standardized_directions = directions * np.sqrt(within.diagonal())[:, None]
    return (x - x.mean(axis=0)) @ (
        directions
        * np.sign(standardized_directions[np.abs(standardized_directions).argmax(axis=0), range(directions.shape[1])])
    )


def assert_iris_scores(atol=1e-9, **settings):
    run_job(**settings)
    np.testing.assert_allclose(read_scores(), compute_reference_scores(*load_dataset()), atol=atol, rtol=0)


def assert_equal_up_to_sign(actual, expected, atol):
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual * np.sign((actual * expected).sum(axis=0)), expected, atol=atol, rtol=0)


def run_cli(*arguments, **options):
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def measure_peak_memory(*arguments):
    """Run the CLI with `arguments`, and return its exit code, its stderr and its peak resident memory in bytes.

    A child process inherits the peak of its parent, so a small intermediate process starts the CLI.
    """
    script = (
        "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:]); "
        "_, status, usage = os.wait4(child.pid, 0); "
        "print(os.waitstatus_to_exitcode(status), usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"
    )
    completed_process = subprocess.run(
        [sys.executable, "-c", script, *CLI_COMMAND, *arguments], capture_output=True, text=True, timeout=120
    )
    exit_code, peak_bytes = map(int, completed_process.stdout.split()[-2:])
    return exit_code, completed_process.stderr, peak_bytes
