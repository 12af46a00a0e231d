"""The library does not modify the process state of its caller, and requires optional modules only when it uses them."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pyarrow as pa
import pytest
from threadpoolctl import threadpool_info

import lda_stage
from lda_stage.dataset.fragments import DeclaredColumn, Operand
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.features.numeric import NumericFeature
from lda_stage.features.read_spec import KeyColumn, ReadSpec
from lda_stage.features.schema import FeatureSchema
from lda_stage.output.cache import canonicalize_value, compute_cache_key
from lda_stage.parquet.writer import PartWriter
from lda_stage.steps.accumulate import StatisticsPass
from tests.helpers import ROOT, make_iris_table, run_job, write_config, write_parquet

MALLOPT_AUDIT_HOOK = """
import sys
calls = []
sys.addaudithook(lambda event, arguments: event == "ctypes.dlsym" and calls.append(arguments[1]))
"""


def run_python(script, **variables):
    default_environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    completed_process = subprocess.run(
        [sys.executable, "-c", script], env=default_environment | variables, capture_output=True, text=True
    )
    assert completed_process.returncode == 0, completed_process.stderr
    return completed_process.stdout.strip()


@pytest.mark.parametrize("scheduler", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_run_does_not_modify_process_settings(scheduler):
    def get_process_settings():
        thread_counts = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        return dict(os.environ), gc.get_threshold(), signal.getsignal(signal.SIGTERM), pa.cpu_count(), thread_counts

    write_parquet(make_iris_table())
    run_job(output__path="loads_every_library")
    settings_before = get_process_settings()
    run_job(compute__scheduler=scheduler, compute__workers=1)
    assert get_process_settings() == settings_before


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallopt"), reason="the allocator is not glibc's")
@pytest.mark.slow
def test_only_cli_tunes_allocator_unless_user_has_tuned_it():
    write_parquet(make_iris_table())
    config_path = write_config()
    script_template = MALLOPT_AUDIT_HOOK + "{}; print('mallopt' in calls)"
    library_script = script_template.format(f"import lda_stage; lda_stage.run({config_path!r})")
    cli_script = script_template.format(
        f"from lda_stage.cli.main import main; main(['run', {config_path!r}, '--force'], True)"
    )
    assert run_python(library_script) == "False"
    assert run_python(cli_script) == "True"
    assert run_python(cli_script, MALLOC_ARENA_MAX="2") == "False"


def test_model_and_estimator_work_without_fcntl():
    write_parquet(make_iris_table())
    model_id = run_job().model_id
    script = (
        "import sys; sys.modules['fcntl'] = None; import lda_stage; from lda_stage.sklearn import FisherLDA; "
        "FisherLDA.load('out').transform([[1, 2, 3, 4]]); print(lda_stage.load('out').model_id)"
    )
    assert run_python(script) == model_id == lda_stage.load("out").model_id


def test_aborted_part_is_not_closed_again_on_garbage_collection():
    """`PartWriter.abort` sets an undocumented attribute of pyarrow's writer, so this test fails if that changes."""

    class FullDiskFile:
        closed = False
        write_count = 0
        is_full = False

        def write(self, data):
            self.write_count += 1
            if self.is_full:
                raise OSError("full")

    file = FullDiskFile()
    writer = PartWriter(file, pa.schema([("a", pa.int64())], {"k": "v"}), {}, "none", {})
    writer.write({"a": pa.array([1])})
    assert vars(writer._writer)["is_open"] is True
    file.is_full = True
    writer.abort()
    write_count = file.write_count
    del writer
    gc.collect()
    assert file.write_count == write_count


def test_cache_key_covers_every_read_spec_field():
    label = KeyColumn("y", pa.int64())
    base_spec = ReadSpec((NumericFeature("x"),), label, None, None, {}, {}, "error")
    changed_fields = {
        "features": (NumericFeature("x", 2),),
        "label": KeyColumn("y", pa.int32()),
        "weight": "w",
        "holdout": (label, 0.5),
        "predicate_columns": {"t": Operand(pa.date32())},
        "missing": "skip",
        "declared_columns": (DeclaredColumn("x", pa.float64(), 7, ()),),
        "fill_values": np.zeros(2000),
        "categorical": (CategoricalFeature("c", "text"),),
        "basis": lda_stage.load(ROOT / "tests/stored/format-3").basis,
        "sample_fraction": 0.5,
        "hashed_schema": FeatureSchema((NumericFeature("x"), NumericFeature("z"))),
        "n_folds": 5,
        "folds_by_position": True,
        "leave_out": label,
    }
    # `predicates` is derived from `predicate_columns`. `FileSplit.identity` covers the effect of `class_names`.
    # `row_observer` does not change the rows.
    assert list(changed_fields) == [
        field.name for field in fields(ReadSpec) if field.name not in ("predicates", "class_names", "row_observer")
    ]
    read_specs = [base_spec, *(replace(base_spec, **{name: value}) for name, value in changed_fields.items())]
    read_specs.append(replace(base_spec, fill_values=np.eye(2000)[1000]))  # The repr of the array omits this element.
    passes = [StatisticsPass(read_spec, by_class, 100) for read_spec in read_specs for by_class in (False, True)]
    assert len({compute_cache_key(canonicalize_value(statistics_pass)) for statistics_pass in passes}) == len(passes)
    assert canonicalize_value(StatisticsPass(base_spec, False, 100, is_within_limits=max)) == canonicalize_value(
        passes[0]
    )


def test_missing_sklearn_extra_is_named():
    script = "import sys; sys.modules['sklearn'] = None; import lda_stage.sklearn"
    assert "its sklearn extra" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
