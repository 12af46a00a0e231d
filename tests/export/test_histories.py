"""Seeded random histories of inputs, exports and table maintenance, against a model of the expected rows."""

import random
import shutil
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

import deltalake
import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lda_stage
from tests.export.exported_table import read_exported_rows, run_export
from tests.helpers import fit_model, make_blobs, make_config, make_iris_table, make_table, snapshot_files, write_parquet

PREDICATES = {
    None: lambda row: True,
    "day >= 2": lambda row: row.day >= 2,
    "day <= 2": lambda row: row.day <= 2,
    "hour < 2": lambda row: row.hour < 2,
    "hour < 4": lambda row: row.hour < 4,
    "hour >= 2": lambda row: row.hour >= 2,
    "day = 3 OR hour % 2 = 0": lambda row: row.day == 3 or row.hour % 2 == 0,
}


@dataclass(frozen=True)
class Row:
    id: int
    day: int
    hour: int = 0
    source: str | None = None  # the input directory; None for another writer's row
    file_name: str = ""


@dataclass(frozen=True)
class InputFilter:
    source: str = "in"
    glob: str = "*"
    predicate: str | None = None

    def matches_file(self, source, file_name):
        return source == self.source and fnmatch(file_name, self.glob)


class History:
    def __init__(self, table_format, seed):
        self.table_format = table_format
        self.random = random.Random(seed)
        self.ids = count()
        self.model = fit_model(make_iris_table(), output__path="model")
        shutil.rmtree("in")
        self.input_files = {}  # rows by (source, day, file name)
        self.expected_rows = set()
        self.filter_by_day = {}  # the input filter of each day's last export
        self.renamed_days = set()  # since their last export
        self.input_filter = InputFilter()
        self.exit_codes = []
        for source in ("in", "other"):
            for day in (1, 2, 3):
                for file_name in ("a", "late"):
                    self.write_file(source, day, file_name)
        self.export_run()

    def get_directory(self, source, day):
        padded_directory = Path(source, f"day=0{day}")
        return padded_directory if padded_directory.exists() else Path(source, f"day={day}")

    def write_file(self, source, day, file_name):
        rows = [Row(next(self.ids), day, hour, source, file_name) for hour in range(6)]
        self.input_files[source, day, file_name] = rows
        columns = make_table(*make_blobs(6, seed=rows[0].id), id=[row.id for row in rows], hour=list(range(6)))
        write_parquet(columns, self.get_directory(source, day) / f"{file_name}.parquet")

    def change_input(self):
        source = self.input_filter.source
        day = self.random.randint(1, 3)
        if (source, day, "b") in self.input_files:
            del self.input_files[source, day, "b"]
            (self.get_directory(source, day) / "b.parquet").unlink()
        else:
            self.write_file(source, day, self.random.choice(["a", "b", "late"]))
        self.export_run()

    def rename_partition(self):
        day = self.random.randint(1, 3)
        directory = self.get_directory("in", day)
        directory.rename(f"in/day={day}" if "=0" in directory.name else f"in/day=0{day}")
        self.renamed_days.add(day)
        self.export_run()

    def change_input_filter(self):
        source = self.random.choice(["in", "in", "in", "other"])
        glob = self.random.choice(["*", "*", "late*", "[ab]*"])
        self.input_filter = InputFilter(source, glob, self.random.choice(list(PREDICATES)))
        self.export_run(replace=self.random.random() < 0.3)
        if self.exit_codes[-1]:
            self.input_filter = InputFilter()

    def optimize_table(self):
        deltalake.DeltaTable("table").optimize.z_order(["id"], max_concurrent_tasks=1)

    def vacuum_table(self):
        deltalake.DeltaTable("table").vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)

    def append_unmanaged_row(self):
        row = Row(next(self.ids), self.random.choice([1, 9]))
        columns = pa.table({"id": [row.id], "day": [row.day]})
        deltalake.write_deltalake("table", columns, mode="append", schema_mode="merge")
        self.expected_rows.add(row)

    def write_unmanaged_file(self):
        """Add an unmanaged file to the Hive table, assert that no export deletes it, and then remove it."""
        path = self.random.choice(sorted(Path("table").glob("day=*/*.parquet")))
        unmanaged_path = shutil.copy(path, path.with_name("unmanaged.parquet"))
        snapshot_before = snapshot_files("table")
        assert run_export("--replace") == 2
        assert snapshot_files("table") == snapshot_before
        Path(unmanaged_path).unlink()

    def export_run(self, replace=False):
        input_filter = self.input_filter
        path = (
            input_filter.source
            if input_filter.glob == "*"
            else f"{input_filter.source}/day=*/{input_filter.glob}.parquet"
        )
        lda_stage.transform(make_config(input__path=path, input__where=input_filter.predicate), model=self.model)
        input_rows = {row for rows in self.input_files.values() for row in rows}
        selected_rows = {row for row in input_rows if input_filter.matches_file(row.source, row.file_name)}
        run_rows = set(filter(PREDICATES[input_filter.predicate], selected_rows))
        days = {row.day for row in run_rows}
        removed_rows = {row for row in self.expected_rows - run_rows if replace or row.day in days}

        snapshot_before = snapshot_files("table")
        replace_options = ["--replace"] if replace else []
        exit_code = run_export("--format", self.table_format, *replace_options)
        self.exit_codes.append(exit_code)
        if exit_code:
            assert (exit_code, replace, snapshot_files("table")) == (2, False, snapshot_before)
            is_same_filter = all(self.filter_by_day.get(day, input_filter) == input_filter for day in days)
            has_unmanaged_rows = any(row.source is None for row in removed_rows)
            assert has_unmanaged_rows or days & self.renamed_days or not is_same_filter
            return
        if not replace:
            for row in removed_rows:  # The row must have been deleted from a file that this run selects.
                assert row not in input_rows
                assert input_filter.matches_file(row.source, row.file_name)
        self.expected_rows = (self.expected_rows - removed_rows) | run_rows
        self.filter_by_day = ({} if replace else self.filter_by_day) | dict.fromkeys(days, input_filter)
        self.renamed_days -= days

    def assert_expected_rows(self):
        if self.table_format == "delta":
            dataset = deltalake.DeltaTable("table").to_pyarrow_dataset()
            results = [read_exported_rows("table"), duckdb.from_arrow(dataset.to_table()).to_arrow_table()]
        else:
            from_duckdb = duckdb.sql("FROM 'table/**/*.parquet'").to_arrow_table()
            results = [read_exported_rows("table"), pq.read_table("table"), from_duckdb]
        expected = sorted((row.id, row.day) for row in self.expected_rows)
        for result in results:
            assert sorted((row["id"], int(row["day"])) for row in result.to_pylist()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("table_format", ["parquet", "delta"])
def test_random_history_matches_expected_rows(table_format, seed):
    history = History(table_format, seed)
    steps = [history.change_input, history.change_input_filter, history.change_input_filter] * 3 + [
        history.rename_partition
    ]
    if table_format == "delta":
        steps += [history.optimize_table] * 3 + [history.vacuum_table, history.append_unmanaged_row]
    else:
        steps += [history.write_unmanaged_file, history.rename_partition]
    history.random.shuffle(steps)
    for step in steps:
        step()
        history.assert_expected_rows()
    assert set(history.exit_codes) == {0, 2}
