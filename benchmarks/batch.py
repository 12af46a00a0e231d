"""Benchmark the command line on one machine."""

import json
import os
import shutil
import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    PEERS,
    STAGE_EXECUTABLE,
    build_peer_command,
    build_stage_command,
    clear_output,
    compare_with_peers,
    prepare_table,
    print_header,
    print_row,
    time_command,
    time_commands,
)
from benchmarks.tables import BENCHMARK_DIRECTORY, TableSpec

MAIN_TABLES = {
    "tall": TableSpec(4_000_000, 64, 10, 8, "float64"),
    "embeddings": TableSpec(400_000, 768, 1000, 8, layout="vector"),
    "narrow": TableSpec(24_000_000, 8, 3, 24, n_days=12, has_string_labels=True),
    "wide": TableSpec(400_000, 1000, 20, 16, rounded=True, codec="zstd"),
    "small files": TableSpec(1_000_000, 32, 10, 2000, "float64", n_days=20),
}
DAILY_TABLE = TableSpec(31 * 250_000, 64, 10, 31, "float64", n_days=31)
BASE_TABLE = TableSpec(4_000_000, 48, 10, 16)
HARD_TABLES = {
    "100,000 files": TableSpec(5_000_000, 16, 3, 100_000, "float64"),
    "brotli": replace(BASE_TABLE, codec="brotli"),
    "20,000 classes": TableSpec(1_000_000, 200, 20_000, 10),
    "20 passthrough string columns": TableSpec(1_000_000, 48, 10, 8, n_passthrough_columns=20),
    "4,000 features": TableSpec(32_000, 4000, 10, 4),
}
SHAPE_TABLES = {
    "base": BASE_TABLE,
    "drifting schemas": replace(BASE_TABLE, has_schema_drift=True),
    "nulls": replace(BASE_TABLE, has_nulls=True),
    "row predicate": replace(BASE_TABLE, has_predicate=True),
    "page checksums": replace(BASE_TABLE, checksums=True),
    "sorted string labels": replace(BASE_TABLE, is_sorted=True, has_string_labels=True),
    "dictionary pages": replace(BASE_TABLE, rounded=True),
    **{codec: replace(BASE_TABLE, codec=codec) for codec in ("none", "lz4", "zstd", "gzip")},
    "one row group": replace(BASE_TABLE, n_files=1, row_group_size=BASE_TABLE.n_rows),
    "one row group, 1,000 features": TableSpec(300_000, 1000, 20, 1),
    "one row group of 768-vectors": TableSpec(300_000, 768, 50, 1, layout="vector"),
    "2,000 row groups": replace(BASE_TABLE, n_files=1, row_group_size=2000),
    "passthrough: 100 strings of 20 kB": TableSpec(100_000, 48, 10, 1, large_column="strings"),
    "passthrough: the same in a struct": TableSpec(100_000, 48, 10, 1, large_column="nested strings"),
    "passthrough: images in the last 2% of rows": TableSpec(100_000, 48, 10, 1, large_column="last images"),
    "passthrough: two files of images": TableSpec(4000, 48, 10, 2, large_column="images"),
    "sparse vectors": TableSpec(500_000, 300, 10, 8, "float64", layout="sparse"),
    "2 classes, 4 features": TableSpec(20_000_000, 4, 2, 20),
    "iris-sized": TableSpec(150, 4, 3, 1, "float64"),
}


def _format_planned_memory(table: TableSpec) -> str:
    """Return the memory bound that `plan` reports, adjusted to the actual class count of `table`."""
    clear_output()
    plan = json.loads(time_command([*build_stage_command("plan", table), "--json"]).stdout)
    n_extra_classes = max(table.n_classes - plan["assumed_classes"], 0)
    return f"{(plan['peak_memory'] + n_extra_classes * plan['memory_per_class']) / 2**20:,.0f} MiB"


def benchmark_main_tables() -> None:
    print_header("Workload", "Command", "lda-stage", "Dask job", "scikit-learn", "Speedup", "Planned memory")
    for command_name in ("run", "fit"):
        ratios = []
        for name, table in MAIN_TABLES.items():
            timings, ratio = compare_with_peers(command_name, table)
            ratios.append(ratio)
            cells = (timings[program] for program in ("stage", "dask", "scikit-learn"))
            print_row(
                name,
                f"`{command_name}`",
                *cells,
                f"{ratio:.2f}",
                _format_planned_memory(table) if command_name == "run" else "",
            )
        print_row(
            "**geometric mean**", f"`{command_name}`", "", "", "", f"**{statistics.geometric_mean(ratios):.2f}**", ""
        )


def benchmark_tables(tables: dict[str, TableSpec]) -> None:
    print_header("Shape", "lda-stage", "Dask job", "scikit-learn", "Speedup", "Planned memory")
    for name, table in tables.items():
        timings, ratio = compare_with_peers("run", table)
        print_row(
            name,
            *(timings[program] for program in ("stage", "dask", "scikit-learn")),
            f"{ratio:.2f}",
            _format_planned_memory(table),
        )


def benchmark_options() -> None:
    table = prepare_table(replace(BASE_TABLE, weighted=True))
    variants: dict[str, dict[str, object]] = {
        "none": {},
        "`weight`": {"input__weight": "weight"},
        "`holdout`": {"fit__holdout": "{share: 0.2, by: id}"},
        "`report`": {"output__report": True},
        "`predict`": {"output__predict": True},
        "`missing: mean`": {"input__missing": "mean"},
        "`pooling: equal`": {"fit__pooling": "equal"},
        "`shrinkage: auto`": {"fit__shrinkage": "auto"},
        "`layout: vector`": {"output__layout": "vector"},
    }
    timings = time_commands(
        {name: build_stage_command("run", table, **settings) for name, settings in variants.items()}
    )
    print_header("Option", "`run`", "Added")
    for name, timing in timings.items():
        print_row(name, timing, f"{timing.seconds / timings['none'].seconds - 1:+.0%}")
    commands = {
        "--help": [STAGE_EXECUTABLE, "--help"],
        "plan": build_stage_command("plan", table),
        "init": [STAGE_EXECUTABLE, "init", str(table.path), "--label", "label"],
        "show": [STAGE_EXECUTABLE, "show", str(OUTPUT_DIRECTORY)],
        "report": [STAGE_EXECUTABLE, "report", str(OUTPUT_DIRECTORY), "-o", str(BENCHMARK_DIRECTORY / "report.html")],
        "export": [STAGE_EXECUTABLE, "export", str(OUTPUT_DIRECTORY), str(BENCHMARK_DIRECTORY / "exported")],
        "export --format delta": [
            STAGE_EXECUTABLE,
            "export",
            str(OUTPUT_DIRECTORY),
            str(BENCHMARK_DIRECTORY / "exported"),
            "--format",
            "delta",
        ],
        "transform": [*build_stage_command("transform", table), "--force"],
    }
    print()
    print_header("Command", "Time")
    for name, timing in time_commands(
        commands, lambda: shutil.rmtree(BENCHMARK_DIRECTORY / "exported", ignore_errors=True)
    ).items():
        print_row(f"`{name}`", f"{timing.seconds:.2f} s")


def benchmark_incremental_runs() -> None:
    table = prepare_table(DAILY_TABLE)
    month_settings = {"input__where": "day <= 30"}

    def fit_first_30_days() -> None:
        clear_output()
        time_command(build_stage_command("fit", table, **month_settings))

    cold_timings = time_commands(
        {
            "dask": build_peer_command("dask", "fit", table),
            "fit": build_stage_command("fit", table),
            "run": build_stage_command("run", table, **month_settings),
        }
    )
    cache_bytes = sum(path.stat().st_size for path in (OUTPUT_DIRECTORY / "cache").rglob("*.entry"))
    unchanged_timing = time_commands({"run": build_stage_command("run", table, **month_settings)}, lambda: None)["run"]
    incremental_timing = time_commands({"fit": build_stage_command("fit", table)}, fit_first_30_days)["fit"]
    reuse_rows = _measure_model_reuse(table)
    print_header("Job", "Time", "Against")
    print_row("Cold `run`, 30 days", cold_timings["run"], "")
    print_row(
        "`run` with no change",
        unchanged_timing,
        f"{unchanged_timing.seconds / cold_timings['run'].seconds:.1%} of the cold run",
    )
    print_row("Cold `fit`, 31 days", cold_timings["fit"], "")
    print_row("The Dask job's refit", cold_timings["dask"], "")
    comparison = f"{incremental_timing.seconds / cold_timings['fit'].seconds:.0%} of the cold fit"
    print_row(
        "`fit` after day 31",
        incremental_timing,
        f"{comparison}; {cold_timings['dask'].seconds / incremental_timing.seconds:.1f} times the Dask job",
    )
    print_row(
        "Cache after the run",
        f"{cache_bytes / 2**20:.1f} MiB",
        f"{cache_bytes / _get_table_bytes(table):.2%} of the input",
    )
    for cells in reuse_rows:
        print_row(*cells)


def _measure_model_reuse(table: TableSpec) -> list[tuple[object, ...]]:
    """Return result rows for a run that adds day 31 and reuses the model, against the peers' full runs on 30 days."""
    growing_directory = BENCHMARK_DIRECTORY / "growing"
    window_directory = BENCHMARK_DIRECTORY / "window"
    saved_output = BENCHMARK_DIRECTORY / "previous-output"
    peer_output = BENCHMARK_DIRECTORY / "peer-output"
    for directory in (growing_directory, window_directory, saved_output):
        shutil.rmtree(directory, ignore_errors=True)
    for directory, excluded_partition in ((growing_directory, "day=31"), (window_directory, "day=1")):
        shutil.copytree(
            table.path, directory, copy_function=os.symlink, ignore=shutil.ignore_patterns(excluded_partition)
        )
    build_run_command = partial(
        build_stage_command, "run", table, input__path=growing_directory, fit__align=True, fit__keep_within=0.02
    )
    clear_output()
    time_command(build_run_command())
    OUTPUT_DIRECTORY.rename(saved_output)
    shutil.copytree(table.path / "day=31", growing_directory / "day=31", copy_function=os.symlink)

    def restore_previous_output() -> None:
        for directory in (OUTPUT_DIRECTORY, peer_output):
            shutil.rmtree(directory, ignore_errors=True)
        peer_output.mkdir()
        shutil.copytree(saved_output, OUTPUT_DIRECTORY, symlinks=True, copy_function=os.link)

    stage_commands = {
        "31 days": build_run_command(),
        "a window of 30 by `input.where`": build_run_command(input__where="day > 1"),
    }
    peer_commands = {
        name: build_peer_command(name, "run", table, str(window_directory), str(peer_output)) for name in PEERS
    }
    timings = time_commands(
        peer_commands | {name: [*command, "--json"] for name, command in stage_commands.items()},
        restore_previous_output,
    )
    if any(json.loads(timings[name].stdout)["model"] != "kept" for name in stage_commands):
        raise RuntimeError("Expected the run to reuse the model, but the run fitted a new model.")
    written_bytes = sum(
        size
        for inode, size in _get_sizes_by_inode(OUTPUT_DIRECTORY).items()
        if inode not in _get_sizes_by_inode(saved_output)
    )
    new_partition_bytes = sum(_get_sizes_by_inode(OUTPUT_DIRECTORY / "current/data/day=31").values())
    peer_timing = min(timings[name] for name in PEERS)
    rows: list[tuple[object, ...]] = [("The faster peer's full run, 30 days", peer_timing, "")]
    for name in stage_commands:
        speedup = peer_timing.seconds / timings[name].seconds
        rows.append((f"`run` after day 31, model reused: {name}", timings[name], f"{speedup:.1f} times that peer"))
    comparison = f"day 31's parts are {new_partition_bytes / 2**20:.1f} MiB"
    return [*rows, ("New bytes of such a run", f"{written_bytes / 2**20:.1f} MiB", comparison)]


def _get_sizes_by_inode(directory: Path) -> dict[int, int]:
    """Return the file sizes in `directory` by inode, so that a hard-linked part is not counted as written."""
    file_stats = [path.stat() for path in directory.rglob("*") if path.is_file()]
    return {stat.st_ino: stat.st_size for stat in file_stats}


def _get_table_bytes(table: TableSpec) -> int:
    return sum(path.stat().st_size for path in table.path.rglob("*.parquet"))


def benchmark_growth() -> None:
    """Measure time and memory against input size. The largest table exceeds the memory of a 24 GiB machine."""
    tall_tables = [replicate_table(TableSpec(250_000, 64, 10, 1, "float64"), n_copies) for n_copies in (2, 20, 200)]
    many_file_tables = [replicate_table(TableSpec(50, 16, 3, 1, "float64"), n_copies) for n_copies in (10_000, 100_000)]
    print_header("Rows", "Files", "Input", "`run`", "Cache")
    points = []
    for table in (*tall_tables, *many_file_tables):
        timing = time_commands(
            {"stage": build_stage_command("run", table)},
            partial(_evict_from_page_cache, table) if table in tall_tables else clear_output,
        )["stage"]
        cache_bytes = sum(path.stat().st_size for path in (OUTPUT_DIRECTORY / "cache").rglob("*.entry"))
        print_row(
            f"{table.n_rows:,}",
            f"{table.n_files:,}",
            f"{_get_table_bytes(table) / 2**30:.2f} GiB",
            timing,
            f"{cache_bytes / 2**20:.1f} MiB",
        )
        if table in tall_tables:
            points.append(("lda-stage", table.n_rows, timing.seconds, timing.peak_mib))
    for table in tall_tables[:2]:
        for name in ("dask", "scikit-learn"):
            _evict_from_page_cache(table)
            points.append((name, table.n_rows, *time_command(build_peer_command(name, "run", table))[:2]))
    shutil.rmtree(tall_tables[-1].path)
    time_command([sys.executable, "-m", "benchmarks.plot", json.dumps(points), "docs/growth.png"])


def _evict_from_page_cache(table: TableSpec) -> None:
    """Clear the output and evict `table`, so that small tables are read from disk, like the largest table."""
    clear_output()
    os.sync()
    if sys.platform != "linux":
        return
    for path in table.path.rglob("*.parquet"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def replicate_table(single_file_table: TableSpec, n_copies: int) -> TableSpec:
    """Return a table of `n_copies` copies of one file. Hard links would share their pages in the page cache."""
    table = replace(single_file_table, n_rows=single_file_table.n_rows * n_copies, n_files=n_copies)
    if not table.path.exists():
        (input_path,) = prepare_table(single_file_table).path.rglob("*.parquet")
        temporary_directory = table.path.with_suffix(".partial")
        for file_index in range(n_copies):
            directory = temporary_directory / f"day={file_index}" if single_file_table.n_days else temporary_directory
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(input_path, directory / f"part-{file_index:06}.parquet")
        temporary_directory.rename(table.path)
    return table
