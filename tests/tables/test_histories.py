"""Test that any sequence of table operations produces the result of the live rows, with and without the cache."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from lda_stage.dataset import tasks
from tests.helpers import read_output
from tests.tables.compare import assert_matches_plain_parquet
from tests.tables.writers import make_day_rows

PARTITION_COLUMNS = st.sampled_from([(), ("day",), ("site",), ("day", "site")])
PREDICATES = st.sampled_from([None, "day != 2", "site = 'a/b' OR day = 0", "id % 5 > 0"])


class TableHistoryMachine(RuleBasedStateMachine):
    """Track the expected rows in `live_rows`, independently of the table library. Most rows of day 0 remain live."""

    @initialize(partition_columns=PARTITION_COLUMNS)
    def create_table(self, partition_columns):
        for directory in ("in", "out"):
            shutil.rmtree(directory, ignore_errors=True)
        Path("catalog.db").unlink(missing_ok=True)
        self.feature_names = ["x0", "x1", "x2", "x3"]
        self.next_id = 0
        self.has_note = False
        self.live_rows = self.make_rows(0)
        self.unused_indices = itertools.count(4)
        self.source_table = self.table_class(self.live_rows, partition_columns)

    def make_rows(self, day):
        rows = make_day_rows(day, 60, self.next_id, site=["a/b", "c d", None] * 20)
        self.next_id += 60
        rows = rows.append_column("note", pc.cast(rows["id"], pa.string())) if self.has_note else rows
        return rows.rename_columns(dict(zip(["x0", "x1", "x2", "x3"], self.feature_names, strict=True)))

    def add_live_rows(self, rows):
        self.live_rows = pa.concat_tables([self.live_rows, rows], promote_options="default")

    def assert_output_matches(self, where=None):
        job_settings = {"input__where": where, "input__features": sorted(self.feature_names)}
        cached_result = assert_matches_plain_parquet(self.source_table, self.live_rows, **job_settings)
        shutil.rmtree("uncached", ignore_errors=True)
        uncached_result = self.source_table.run(**job_settings, output__path="uncached")
        assert (cached_result.model_id, read_output()) == (uncached_result.model_id, read_output("uncached/current"))

    @rule(day=st.integers(1, 3), adds_column=st.booleans())
    def append(self, day, adds_column):
        self.has_note |= adds_column
        rows = self.make_rows(day)
        self.source_table.append(rows)
        self.add_live_rows(rows)

    @precondition(lambda self: self.next_id > 60)
    @rule(start=st.integers(0, 999), n_rows=st.sampled_from([1, 25, 70]))
    def delete(self, start, n_rows):
        start = 50 + start % (self.next_id - 50)
        self.source_table.delete(f"id >= {start} AND id < {start + n_rows}")
        self.live_rows = self.live_rows.filter((pc.field("id") < start) | (pc.field("id") >= start + n_rows))

    @rule(start=st.integers(40, 70), step=st.sampled_from([1, 3, 11]))
    def delete_without_rewriting(self, start, step):
        ids = np.arange(start, self.next_id + 100, step)
        self.source_table.mark_rows_deleted(ids)
        self.live_rows = self.live_rows.filter(~pc.field("id").isin(ids))
        self.assert_output_matches()

    @rule(day=st.integers(1, 3))
    def overwrite(self, day):
        rows = self.make_rows(day)
        self.source_table.overwrite(rows, f"day = {day}")
        self.live_rows = self.live_rows.filter(pc.field("day") != day)
        self.add_live_rows(rows)

    @rule()
    def compact(self):
        self.source_table.compact()

    @rule()
    def commit_without_data_change(self):
        self.source_table.commit_without_data_change()

    @rule(partition_columns=PARTITION_COLUMNS)
    def change_partitioning(self, partition_columns):
        self.source_table.partition_by(*partition_columns)

    @rule(order=st.permutations(range(4)), swap=st.booleans())
    def rename_columns(self, order, swap):
        """Rename or swap columns. A swap changes the statistics, but no data file and not the set of names."""
        self.assert_output_matches()
        first_name = self.feature_names[order[0]]
        second_name = self.feature_names[order[1]]
        unused_name = f"x{next(self.unused_indices)}"
        for old_name, new_name in (
            [(first_name, unused_name), (second_name, first_name), (unused_name, second_name)]
            if swap
            else [(first_name, unused_name)]
        ):
            self.source_table.rename_column(old_name, new_name)
            self.live_rows = self.live_rows.rename_columns({old_name: new_name})
            self.feature_names[self.feature_names.index(old_name)] = new_name
        self.assert_output_matches()

    @rule(where=PREDICATES)
    def compare_runs(self, where):
        self.assert_output_matches(where)

    def teardown(self):
        if hasattr(self, "source_table"):
            self.assert_output_matches()


@pytest.mark.filterwarnings("ignore:Delete operation did not match")
@pytest.mark.parametrize("n_examples", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_any_operation_sequence_gives_result_of_live_rows(table_class, n_examples, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_VALUE_COUNT", 40_000)  # Each task reads two or three files.
    monkeypatch.setattr(TableHistoryMachine, "table_class", staticmethod(table_class), raising=False)
    # Shrinking a failure takes minutes.
    hypothesis_settings = settings(
        max_examples=n_examples, stateful_step_count=min(2 * n_examples, 20), phases=[Phase.generate]
    )
    run_state_machine_as_test(TableHistoryMachine, settings=hypothesis_settings)
